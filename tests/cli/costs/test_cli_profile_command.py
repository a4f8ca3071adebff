"""`profile -- COMMAND` and the collector, over tests/collector/stand_in."""

import gzip
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from cli_support import BINARY, HANG_S, refusal, run
from costs_support import query

STAND_IN = Path(BINARY).parent / "tests/collector"
PROGRAM = str(STAND_IN / "program")
DB = ["--db", "costs.db"]
KILLED = "the process was killed or is still running"

pytestmark = pytest.mark.skipif(not Path(PROGRAM).exists(), reason="needs CUDA and `make test-c`")


@pytest.fixture(autouse=True)
def _use_the_stand_in(monkeypatch, tmp_path):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN))
    # LeakSanitizer misjudges where a loaded library's thread-local data lies, and crashes.
    monkeypatch.setenv("ASAN_OPTIONS", os.getenv("ASAN_OPTIONS", "") + ":intercept_tls_get_addr=0")
    for name in ("RANK", "WORLD_SIZE", "CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"):
        monkeypatch.delenv(name, raising=False)


def profile(deeds, *flags, status=0):
    result = run("profile", *DB, *flags, "--", PROGRAM, *deeds.split())
    assert result.returncode == status, result.stderr
    return result


def stored(sql):
    return query(sql, *DB)


def operators():
    return stored("select operator, shapes, time_us from operators order by start_ns")


def recordings():
    return sorted(Path().rglob("*.cupti"))


MATMUL = ("aten.mm", "[[64,32],[32,8]]", 32)


def test_work_goes_to_the_operator_that_launched_it():
    result = profile("start mm copy", "--run", "mine")
    (warning,) = result.stderr.splitlines()
    assert "at least 10% of the compute time gives no costs" in warning  # 5 of its 35 us
    assert operators() == [MATMUL, ("aten.copy_", "[[8],[8]]", 3)]
    assert stored("select kernel, operator, total_us from kernels order by 3") == [
        ("plain", None, 5),
        ("void gemm<float>(float*)", "aten.mm", 30),
    ]
    [(name, device, versions)] = stored("select run, device, versions from ranks")
    assert (name, device) == ("mine", "Stand-in A")
    assert json.loads(versions)["driver"] == "13.2"
    assert json.loads(versions)["nccl"].startswith("2.")
    assert list(Path("tmp").iterdir()) == []


def test_sizes_come_from_the_payloads_of_the_real_nccl():
    profile("start nccl")
    assert stored("select collective, bytes, time_us from collectives order by start_ns") == [
        ("all_reduce", 1000 * 4, 11),
        ("broadcast", 300 * 2, 12),
        ("send_recv", 100 + 50, 13),
    ]


def test_forked_workers_make_one_run_whose_waiting_is_found():
    profile("worker start gather")
    assert stored("select count(distinct run) from ranks") == [(1,)]
    assert stored("select rank, device, bytes, ranks, wait_us from collectives order by 1") == [
        (0, "Stand-in A", 2 * 512, 2, 0),
        (1, "Stand-in B", 2 * 512, 2, 5),
    ]


def test_a_launcher_gives_ranks_and_hosts_and_records_nothing_itself():
    script = (
        'cd /; "$0" start; export WORLD_SIZE=2 LOCAL_WORLD_SIZE=2;'
        'for k in 0 1; do RANK=$k LOCAL_RANK=$k "$0" start mm gather & done; wait'
    )
    result = run("profile", *DB, "--", "sh", "-c", script, PROGRAM)
    assert (result.returncode, result.stderr) == (0, "")
    assert stored("select rank, world_size from ranks order by 1") == [(0, 2), (1, 2)]
    assert stored("select distinct hosts from collectives") == [(1,)]


def test_a_child_forked_after_cuda_started_adds_nothing(monkeypatch):
    # In the child, LeakSanitizer would complain that it cannot stop the parent's threads.
    monkeypatch.setenv("LSAN_OPTIONS", "detect_leaks=0")
    assert profile("start mm loader mm", "--keep", "kept").stderr == ""
    assert operators() == [MATMUL, MATMUL]
    [path] = recordings()
    assert b"aten::stack" not in path.read_bytes()


def test_threads_and_full_buffers_lose_nothing():
    assert profile("start much threads").stderr == ""
    assert stored("select count(*), min(time_us), max(time_us) from operators") == [(30000, 32, 32)]


def test_a_device_reset_loses_nothing():
    profile("start mm reset mm")
    assert operators() == [MATMUL, MATMUL]


def test_what_was_flushed_survives_a_kill():
    result = profile("start mm copy flushed die", status=128 + signal.SIGKILL)
    assert KILLED in result.stderr
    assert operators()[0] == MATMUL
    assert stored("select device from ranks") == [("Stand-in A",)]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 128 + signal.SIGTERM), (signal.SIGINT, -signal.SIGINT)]
)
def test_a_signal_is_passed_on_and_the_files_are_imported(number, status):
    with subprocess.Popen(
        [BINARY, "profile", *DB, "--", PROGRAM, "start", "mm", "copy", "flushed", "hang"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert KILLED in process.communicate(timeout=HANG_S)[1]
    assert process.returncode == status
    assert operators()[0] == MATMUL


def test_the_exit_status_is_the_commands():
    profile("start mm fail", status=3)
    assert operators() == [MATMUL]
    assert "nothing was recorded" in profile("fail", status=3).stderr
    assert "nothing was recorded" in profile("start", status=1).stderr
    assert "cannot run ./absent: No such" in refusal("profile", *DB, "--", "./absent", status=127)
    assert "Permission denied" in refusal("profile", *DB, "--", "./graph.json", status=126)


def test_losses_are_reported_and_shorten_no_operator():
    warnings = profile("start mm lose lose").stderr
    assert "dropped records, so some operators may seem too short (14 of them)" in warnings
    assert "never got their times are left out (2 of them)" in warnings
    assert operators() == [MATMUL]


def test_a_record_that_cupti_cannot_walk_is_reported():
    assert "CUPTI_ERROR_INVALID_KIND" in profile("start mm spoil").stderr
    assert operators() == [MATMUL]


@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        ("taken", "another profiler or a debugger is using CUPTI"),
        ("refuses", "cuptiActivityEnable failed with CUPTI_ERROR_INSUFFICIENT_PRIVILEGES"),
        ("old", "and the program has 26"),
    ],
)
def test_the_collector_stands_down_and_the_program_runs_on(monkeypatch, mode, reason):
    monkeypatch.setenv("STAND_IN", mode)
    assert reason in profile("start mm nccl fail", status=3).stderr
    assert reason in profile("start mm", status=1).stderr
    assert not Path("costs.db").exists()


def test_a_folder_that_is_gone_does_not_stop_the_program():
    script = 'rmdir "$DOVETAIL_RECORD_FOLDER"; "$0" start mm fail'
    result = run("profile", *DB, "--", "sh", "-c", script, PROGRAM)
    assert result.returncode == 3
    assert "not recorded, since no file can be made" in result.stderr


def test_files_are_kept_when_the_import_fails():
    script = '"$0" start mm; echo spoilt > costs.db'
    result = run("profile", *DB, "--", "sh", "-c", script, PROGRAM)
    [path] = recordings()
    assert result.returncode == 1
    assert f"kept in {path.parent.resolve()}," in result.stderr
    Path("costs.db").unlink()
    Path("renamed").write_bytes(gzip.compress(path.read_bytes()))
    assert run("import", *DB, "renamed").returncode == 0
    assert operators() == [MATMUL]


def test_the_command_does_not_start_if_it_would_be_in_vain(monkeypatch):
    command = ["--", "touch", "started"]
    assert "graph.json" in refusal("profile", "--db", "graph.json", *command)
    assert "cannot record in a/b" in refusal("profile", *DB, "--keep", "a/b", *command)
    monkeypatch.setenv("STAND_IN", "no-gpu")
    assert refusal("profile", *DB, *command) == (
        "dovetail: profiling a command needs a GPU, and the NVIDIA driver finds none\n"
    )
    monkeypatch.setenv("CUDA_INJECTION64_PATH", "other.so")
    assert "another profiler is in use" in refusal("profile", *DB, *command)
