"""The training part of gpu-check: a rehearsal on the CPU, its verdicts, and the kit's script."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests/gpu"))
import training

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="needs PyTorch")


def start(*words, **variables):
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "python"), **variables}
    return subprocess.run(words, capture_output=True, text=True, env=variables, check=False)


@needs_torch
def test_a_rehearsal_trains_predicts_and_saves(tmp_path):
    result = start(sys.executable, training.__file__, tmp_path, "--rehearse", "--seconds=1200")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("This is a rehearsal on the CPU")
    assert "9 passed, 1 skipped, 0 failed" in result.stdout
    assert (tmp_path / "training.txt").read_text() == result.stdout
    pattern = r"shown +(.*): predicted ([\d.]+) \w+, measured ([\d.]+)"
    shown = {name: (float(a), float(b)) for name, a, b in re.findall(pattern, result.stdout)}
    assert len(shown) == 9
    for mode in training.MODES.values():
        assert (
            shown[f"{mode}, step from its profile"][0] != shown[f"{mode}, step from the model"][0]
        )
    predicted_mib, measured_mib = shown["eager, peak"]
    assert predicted_mib == pytest.approx(measured_mib, rel=0.1)
    with tarfile.open(tmp_path / "training.tar.gz") as archive:
        names = archive.getnames()
    endings = ("profile.json", ".graph.json", ".plan.json")
    assert [sum(name.endswith(ending) for name in names) for ending in endings] == [3, 3, 2]


@needs_torch
def test_without_a_gpu_it_fails_and_does_not_rehearse(tmp_path):
    result = start(sys.executable, training.__file__, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert result.stdout.startswith("FAILED   PyTorch's GPU: ")
    assert "0 passed, 0 skipped, 1 failed" in result.stdout


@pytest.fixture
def check(tmp_path):
    return training.Check(tmp_path, is_rehearsal=False, limit_s=600)


def leave_figures(check, mode, **figures):
    (check.folder / mode).mkdir()
    (check.folder / mode / "figures.json").write_text(json.dumps(figures))


@pytest.mark.parametrize(
    ("loss", "norm", "word"),
    [
        (10.01, 1.02, "passed"),
        (10.03, 1, "FAILED"),
        (10, 1.04, "FAILED"),
        (10, float("nan"), "FAILED"),
    ],
)
def test_training_that_differs_fails(check, loss, norm, word):
    leave_figures(check, "compiled", losses=[11, 10], gradient_norms=[1, 1])
    leave_figures(check, "enabled", losses=[11, loss], gradient_norms=[1, norm])
    assert check.same_training("enabled", "compiled")[0] == word


def test_each_peak_is_held_to_its_side_of_the_log(check):
    leave_figures(check, "compiled", peak_bytes=100 * 2**20)
    leave_figures(check, "enabled", peak_bytes=103 * 2**20, losses=[])
    log = "peak 60.00 -> 70.00 MiB\npeak 109.00 -> 92.00 MiB\n"
    (check.folder / "enabled/log.txt").write_text(log)
    for mode, word, error in (("compiled", "passed", "+9.0%"), ("enabled", "FAILED", "-10.7%")):
        got, text = check.peak(mode)
        assert (got, error in text) == (word, True)
    assert check.same_peak()[0] == "FAILED"


def test_a_run_that_crashes_or_hangs_hides_no_other_figure(check):
    leave_figures(check, "compiled", step_ns=5e6)
    check.report("crash", check.run, "enabled", sys.executable, "-c", "raise MemoryError('full')")
    check.report("step", check.step, "compiled", False)
    check.start_s -= check.limit_s - 0.2
    check.report("hang", check.run, "eager", "sleep", "600")
    crash, step, hang = check.lines
    assert re.match("FAILED +crash: .*MemoryError: full; see enabled/log.txt", crash)
    assert re.match("SKIPPED +step: measured 5.00 ms, but there is no prediction", step)
    assert re.match("FAILED +hang: TimeoutError", hang)


@pytest.mark.parametrize(
    ("words", "printed", "status"),
    [
        ([], ["C", "training there"], 1),
        (["clocks", "--small"], ["C clocks --small"], 1),
        (["training"], ["training there"], 0),
        (["training", "ranks"], ["C ranks", "training there"], 1),
        (["--rehearse"], ["training there --rehearse"], 0),
    ],
)
def test_the_kit_runs_the_parts_named_even_after_a_failure(tmp_path, words, printed, status):
    shutil.copy(ROOT / "tests/gpu/check", tmp_path)
    (tmp_path / "gpu-check").write_text('#!/bin/sh\necho C "$@"; exit 1\n')
    (tmp_path / "gpu-check").chmod(0o755)
    (tmp_path / "training.py").write_text("import sys; print('training', *sys.argv[1:])")
    result = start(tmp_path / "check", *words, OUT="there", PYTHON=sys.executable)
    assert (result.stdout.splitlines(), result.returncode) == (printed, status)
