"""An import is all or nothing, whatever happens around it."""

import contextlib
import ctypes
import gzip
import os
import pty
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cli_support import BINARY, HANG_S, ROOT, refusal, report, run
from import_support import DB, LOG, MATMULS, imported, many_matmuls, query, save


def start_import(*files, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([BINARY, "import", *files, *DB], **options)


@contextlib.contextmanager
def import_held_after(first, **options):
    """The importer has stored `first`, without a commit, and is reading the pipe yielded."""
    os.mkfifo("pipe")
    with start_import(first, "pipe", **options) as process:
        try:
            with Path("pipe").open("w", encoding="utf-8") as pipe:
                yield process, pipe
            process.communicate(timeout=HANG_S)
        finally:
            process.kill()


def test_a_long_import_lets_readers_in_and_can_be_killed():
    imported(save("old.log", LOG))
    before = Path("costs.db").read_bytes()
    # More than SQLite's cache of pages that were read holds.
    rows = "".join(f"fp16,{i:0250},2,2,1\n" for i in range(70000))
    with import_held_after(save("big.csv", "dtype,op,rows,cols,time_us\n" + rows)) as (process, _):
        assert [it["name"] for it in report("costs", "runs", *DB)["runs"]] == ["old"]
        process.kill()
        assert process.stdout.read() == b""
    (line,), _ = imported("old.log")
    assert not line["new"]
    assert Path("costs.db").read_bytes() == before


def test_a_batch_that_shrinks_as_it_is_stored_loses_no_sample():
    rows = "".join(f"bf16,2,2,2,{i}\n" for i in range(1, 60_001))
    imported(save("big.csv", "dtype,m,n,k,time_us\n" + rows))
    stored = "SELECT count(*) FROM operator_samples WHERE time_ns = 1000 * (position + 1)"
    assert query(stored) == [(60_000,)]


def test_kill_during_the_first_import_leaves_no_measurement():
    with import_held_after(save("a.log", LOG)) as (process, _):
        process.kill()
    imported(save("times.csv", MATMULS))
    assert query("SELECT format FROM files") == [("table",)]


def test_a_full_disk_leaves_the_database_as_it_was():
    imported(save("old.log", LOG))
    files = [save("small.csv", MATMULS), save("big.csv", many_matmuls(20000))]
    room = Path("costs.db").stat().st_size + 100_000

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    message = refusal("import", *files, *DB, preexec_fn=limit_files)
    assert "costs.db" in message
    assert message.endswith("Nothing was imported.\n")


@pytest.fixture
def obey_permissions():
    """Makes a command obey them, even as root."""

    def give_up_override():
        drop_from_bounding_set, override_permissions = 24, 1
        ctypes.CDLL(None).prctl(drop_from_bounding_set, override_permissions, 0, 0, 0)

    Path("probe").mkdir(0o555)
    if subprocess.run(["test", "-w", "probe"], preexec_fn=give_up_override).returncode == 0:
        pytest.skip("permissions do not bind this user")
    return give_up_override


@pytest.mark.parametrize("name", ["locked/costs.db", "locked/new/costs.db"])
def test_a_folder_that_cannot_be_written_is_the_cause_given(name, obey_permissions):
    Path("locked").mkdir(0o555)
    message = refusal("import", save("a.log", LOG), "--db", name, preexec_fn=obey_permissions)
    assert f"{name}: cannot create the cost database: Permission denied" in message


def test_a_read_only_database_answers_unless_an_import_was_killed(obey_permissions):
    imported(save("old.log", LOG))
    more = save("more.csv", MATMULS)
    Path("costs.db").chmod(0o444)
    assert run("costs", "runs", *DB, preexec_fn=obey_permissions).returncode == 0
    assert "cannot be written" in refusal("import", more, *DB, preexec_fn=obey_permissions)
    Path("costs.db").chmod(0o644)
    # An import writes to the file only as it commits, so another writer stands in for it.
    killed_writer = (
        "import os, sqlite3; database = sqlite3.connect('costs.db');"
        "database.execute('PRAGMA cache_size = 1');"
        "database.execute('INSERT INTO fits VALUES (1, zeroblob(1000000))'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed_writer], check=True)
    Path("costs.db").chmod(0o444)
    assert "must be undone first" in refusal("costs", "runs", *DB, preexec_fn=obey_permissions)


def test_a_read_only_database_of_version_1_answers(obey_permissions):
    save("old/costs.db", gzip.decompress((ROOT / "tests/cli/version1/costs.db.gz").read_bytes()))
    Path("old/costs.db").chmod(0o444)
    Path("old").chmod(0o555)
    listed = report("costs", "runs", "--db", "old/costs.db", preexec_fn=obey_permissions)
    assert [it["training_runs"] for it in listed["runs"]] == [0, 0]


def test_sixteen_importers_at_once_lose_nothing():
    shared = save("shared.log", LOG)
    names = [save(f"{i}.csv", many_matmuls(100, first=1 + 100 * i)) for i in range(16)]
    processes = [start_import(name, shared) for name in names]
    results = [(process.communicate(timeout=HANG_S)[1], process.wait()) for process in processes]
    assert results == [(b"", 0)] * 16
    assert query("SELECT count(*), count(DISTINCT shapes) FROM operators") == [(1600, 1600)]
    assert query("SELECT count(*) FROM operator_costs") == [(1600,)]
    assert query("SELECT count(*) FROM files") == [(17,)]


def test_a_newer_release_s_database_is_refused_untouched():
    imported(save("old.log", LOG))
    query("PRAGMA user_version = 1000")
    assert "newer" in refusal("import", save("times.csv", MATMULS), *DB)


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_another_program_s_database_is_refused_untouched(journal):
    query(f"PRAGMA journal_mode = {journal}")
    query("CREATE TABLE recipes (name)")
    assert "costs.db" in refusal("import", save("times.csv", MATMULS), *DB)


def test_a_profile_is_not_taken_for_the_database():
    assert "times.csv" in refusal("import", save("a.log", LOG), "--db", save("times.csv", MATMULS))


def read_until_closed(terminal):
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(terminal, 4096):
            shown += chunk
    os.close(terminal)
    return shown


def test_a_long_import_shows_progress_on_a_terminal_and_wipes_it():
    terminal, other_end = pty.openpty()
    with import_held_after(save("a.log", LOG), stderr=other_end) as (_, pipe):
        os.close(other_end)
        time.sleep(0.6)
        pipe.write(MATMULS)
    shown = read_until_closed(terminal)
    assert b"\rImporting file 2 of 2" in shown
    assert shown.endswith(b"\r" + b" " * 60 + b"\r")


def test_a_long_import_shows_no_progress_in_a_file():
    with (
        Path("errors").open("wb") as errors,
        import_held_after(save("a.log", LOG), stderr=errors) as (process, pipe),
    ):
        time.sleep(0.6)
        pipe.write(MATMULS)
    assert (process.returncode, Path("errors").read_bytes()) == (0, b"")


def test_output_that_cannot_be_written_is_an_error():
    with Path("/dev/full").open("wb") as full:
        result = run("import", save("a.log", LOG), *DB, "--json", stdout=full)
    assert result.returncode == 1
    assert "standard output" in result.stderr


@pytest.mark.parametrize("unit", ["ms", "[ms]", "(NS)", "s"])
def test_a_row_of_units_that_contradicts_the_header_is_refused(unit):
    path = save("times.csv", f"dtype,m,n,k,time_us\n,,,,{unit}\nbf16,8,8,8,1.5\n")
    assert "times.csv: line 2: time_us is in microseconds" in refusal("import", path, *DB)
