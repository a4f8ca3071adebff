"""`make install`, and programs built against what it installs."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("DOVETAIL", ROOT / "build" / "dovetail")).resolve().parent
GRAPH = ROOT / "examples" / "transformer_fsdp_tp.json.gz"
CC = shlex.split(os.environ.get("CC", "cc"))
CXX = shlex.split(os.environ.get("CXX", "c++"))
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
MODES = {
    "bin/dovetail": 0o755,
    "include/dovetail.h": 0o644,
    "lib/libdovetail.a": 0o644,
    "lib/libdovetail.so": 0o755,
    "lib/libdovetail.so.0": 0o755,
    "lib/pkgconfig/dovetail.pc": 0o644,
    **{f"lib/dovetail/{plugin.name}": 0o755 for plugin in BUILD.glob("libdovetail-*.so")},
}
# Inherited from a calling make, these would send the files out of the test's folder.
MAKE_SETTINGS = {"MAKEFLAGS", "MFLAGS", "DESTDIR", "PREFIX", "BINDIR", "LIBDIR", "INCLUDEDIR"}


def attempt(*command, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in MAKE_SETTINGS}
    return subprocess.run(
        command, env=inherited | variables, capture_output=True, text=True, cwd=ROOT, umask=0o077
    )


def run(*command, **variables):
    result = attempt(*command, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def make(target, **settings):
    settings.setdefault("BUILD", os.path.relpath(BUILD, ROOT))
    return ["make", "-s", target, *(f"{name}={value}" for name, value in settings.items())]


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def pkg_config(libdir, *options):
    path = str(libdir / "pkgconfig")
    return shlex.split(run("pkg-config", *options, "dovetail", PKG_CONFIG_PATH=path))


def symbols(library, *options):
    listing = run("nm", "--defined-only", "--extern-only", *options, library)
    return set(re.findall(r"^[0-9a-f]+ \w (\S+)$", listing, re.MULTILINE))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install") / "R&D's two  spaces"
    run(*make("install", PREFIX=folder))
    return folder


@pytest.fixture(scope="module", params=["shared", "static"])
def example(request, prefix):
    """examples/schedule.c, built with nothing but the flags that pkg-config gives."""
    program = prefix.parent / request.param
    if request.param == "static":
        flags = ["-static", *pkg_config(prefix / "lib", "--cflags", "--libs", "--static")]
        if "-lyajl" in flags:
            pytest.skip("this system has no static yajl")
    else:
        flags = [f"-Wl,-rpath,{prefix / 'lib'}", *pkg_config(prefix / "lib", "--cflags", "--libs")]
    run(*CC, "-std=c99", *STRICT, "examples/schedule.c", *flags, "-o", program)
    needs_library = "[libdovetail.so.0]" in run("readelf", "--dynamic", program)
    assert needs_library == (request.param == "shared")
    return program


def test_example_agrees_with_the_command(prefix, example, tmp_path):
    figures, order = run(example, GRAPH, "+10%").split("\n\n")
    flags = ["--memory-limit", "+10%", "--order", tmp_path / "order.txt", "--json"]
    report = json.loads(run(prefix / "bin" / "dovetail", "schedule", GRAPH, *flags))

    assert {name: int(value) for name, value in map(str.split, figures.splitlines())} == {
        "original_step_ns": round(report["original_step_us"] * 1000),
        "step_ns": round(report["step_us"] * 1000),
        "lower_bound_ns": round(report["lower_bound_us"] * 1000),
        "peak_bytes": report["peak_bytes"],
    }
    assert order == (tmp_path / "order.txt").read_text()


@pytest.mark.parametrize(
    ("graph", "limit", "message"),
    [
        (GRAPH, "plenty", "memory-limit 'plenty'"),
        ("absent.json", "+0%", "absent.json: cannot open"),
        (GRAPH, "1", "the smallest peak found"),
    ],
)
def test_example_reports_errors(example, graph, limit, message):
    result = attempt(example, graph, limit)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_shared_library_exports_the_header_and_no_more(prefix):
    header = (prefix / "include" / "dovetail.h").read_text()
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    declared = set(re.findall(r"\b(dt_\w+)\(", re.sub(r"typedef int .*", "", code)))
    assert "dt_schedule" in declared
    assert symbols(prefix / "lib" / "libdovetail.so", "--dynamic") == declared


def test_static_library_keeps_to_its_prefix(prefix):
    names = symbols(prefix / "lib" / "libdovetail.a")
    assert "dt_schedule" in names
    assert {name for name in names if not name.startswith("dt_")} == set()


def test_cxx_program_sees_the_version_that_pkg_config_gives(prefix, tmp_path):
    source, program = tmp_path / "version.cpp", tmp_path / "version"
    source.write_text(
        "#include <dovetail.h>\n#include <cstdio>\nint main() { std::puts(dt_version()); }\n"
    )
    flags = pkg_config(prefix / "lib", "--cflags", "--libs")
    run(*CXX, "-std=c++11", *STRICT, source, *flags, "-o", program)
    printed = run(program, LD_LIBRARY_PATH=str(prefix / "lib"))
    assert printed.split() == pkg_config(prefix / "lib", "--modversion")


def test_everyone_can_read_the_files_whatever_the_umask(prefix):
    assert {name: (prefix / name).stat().st_mode & 0o777 for name in files_under(prefix)} == MODES
    assert (prefix / "lib" / "pkgconfig").stat().st_mode & 0o777 == 0o755


def test_destdir_stages_the_files_and_is_not_recorded(tmp_path):
    stage, prefix = tmp_path / "staging area", tmp_path / "final"
    # Another LIBDIR links the command again, which must not happen to the one that tests are using.
    build = tmp_path / "build"
    shutil.copytree(BUILD / "obj", build / "obj")
    run(*make("install", BUILD=build, DESTDIR=stage, PREFIX=prefix, LIBDIR=prefix / "lib64"))
    staged = Path(f"{stage}{prefix}")

    assert not prefix.exists()
    assert files_under(staged) == {name.replace("lib/", "lib64/") for name in MODES}
    assert (staged / "lib64" / "libdovetail.so").readlink() == Path("libdovetail.so.0")
    flags = pkg_config(staged / "lib64", "--cflags", "--libs")
    assert flags == [f"-I{prefix}/include", f"-L{prefix}/lib64", "-ldovetail"]


def test_uninstall_removes_only_its_own_files(tmp_path):
    settings = {"DESTDIR": tmp_path, "PREFIX": "/my tools"}
    run(*make("install", **settings))
    (tmp_path / "my tools" / "lib" / "libother.a").touch()
    run(*make("uninstall", **settings))
    assert files_under(tmp_path) == {"my tools/lib/libother.a"}


def test_relative_prefix_is_refused(tmp_path):
    result = attempt(*make("install", DESTDIR=f"{tmp_path}/", PREFIX="local"))
    assert result.returncode != 0
    assert "PREFIX must be an absolute path" in result.stderr
    assert files_under(tmp_path) == set()


@pytest.mark.parametrize(
    ("header", "package"), [("yajl/yajl_parse.h", "libyajl-dev"), ("zlib.h", "zlib1g-dev")]
)
def test_missing_header_names_its_package(tmp_path, header, package):
    (tmp_path / "yajl").mkdir()
    (tmp_path / header).write_text("#error not installed\n")
    result = attempt(*make("all", BUILD=tmp_path / "build", CPPFLAGS=f"-I{tmp_path}"))
    assert result.returncode != 0
    assert f"cannot include {header}: install {package}" in result.stderr.splitlines()[0]


@pytest.mark.skipif("lib/dovetail/libdovetail-host.so" not in MODES, reason="no host backend")
def test_installed_command_and_library_find_the_backend(prefix, tmp_path):
    program, graph, outputs = tmp_path / "own", "examples/own_operator.json", tmp_path / "outputs"
    command = [prefix / "bin" / "dovetail", "run", graph, "--backend", "host", "--db", "none"]
    assert json.loads(run(*command, "--replay", "--json"))["replayed_nodes"] == 1

    flags = [f"-Wl,-rpath,{prefix / 'lib'}", *pkg_config(prefix / "lib", "--cflags", "--libs")]
    run(*CC, "-std=c99", *STRICT, "examples/own_operator.c", *flags, "-o", program)
    assert f"peak_bytes {4 * (64 * 32 + 32 * 16 + 64 * 16)}" in run(program, graph, outputs)
    values = memoryview(outputs.read_bytes()[-2 * 4 * 64 * 16 :]).cast("f").tolist()
    products, cubes = values[: 64 * 16], values[64 * 16 :]
    assert all(products)
    assert cubes == pytest.approx([product**3 for product in products], rel=1e-5)
