"""dovetail's CSV files on PyTorch's real runtime: every gradient equals one process's."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch.distributed.pipelining import schedules

HERE = Path(__file__).resolve().parent
BINARY = str(Path(os.environ.get("DOVETAIL", HERE.parents[1] / "build/dovetail")).resolve())
HANG_S = 600
TOLERANCE = 1e-12  # in double precision; only the order of the sums differs

NAMED = [
    "gpipe",
    "1f1b",
    "interleaved-1f1b",
    "looped-bfs",
    "zb-h1",
    "zb-h2",
    "interleaved-zb",
    "zbv",
    "dualpipev",
]
SEARCHED = "--costs 10,12,7 --transfer-us 3 --bytes 4,1 --memory-limit +0%"


def requests():
    """Flags by name. The counts are one, fewer than the ranks, undivided, and many."""
    for ranks, counts in {1: [2], 2: [1, 5], 4: [3, 9]}.items():
        for count in counts:
            size = f"--ranks {ranks} --microbatches {count}"
            for name in NAMED:
                yield f"{name}-p{ranks}-m{count}", f"{size} --schedule {name}"
            for name, layout in [
                ("single", ""),
                ("loop", "--stages-per-rank 2"),
                ("v", "--placement v"),
            ]:
                yield f"auto-{name}-p{ranks}-m{count}", f"{size} {layout} {SEARCHED}"
    yield "auto-explicit", f"--ranks 2 --microbatches 4 --placement 1,1,0,1,0 {SEARCHED}"
    yield "auto-checkpointed", "checkpointed.json"


FORMS = {"plain": "compute_only", "lowered": "compute_comms"}
NAMES = [f"{name}-{form}" for name, _ in requests() for form in FORMS]


def dovetail(folder, *arguments):
    result = subprocess.run(
        [BINARY, *arguments, "--json"], cwd=folder, capture_output=True, text=True, timeout=HANG_S
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def write_checkpointed_case(folder):
    """Splitting is ruinous on the odd stages, and free on the others."""
    stage = {"forward_us": 10, "backward_input_us": 12, "backward_weight_us": 12}
    stages = [stage | ({"backward_us": 13} if number % 2 else {}) for number in range(4)]
    case = {"format": "dovetail-pipeline", "version": 1, "microbatches": 6, "stages": stages}
    (folder / "checkpointed.json").write_text(json.dumps(case))


def edited(folder, job, name, pattern, replacement):
    text, count = re.subn(pattern, replacement, (folder / f"{job['name']}.csv").read_text())
    assert count > 0
    (folder / f"{name}.csv").write_text(text)
    return job | {"name": name}


def write_jobs(folder):
    write_checkpointed_case(folder)
    jobs = {}
    for request, flags in requests():
        for form, pytorch_format in FORMS.items():
            name = f"{request}-{form}"
            lower = ["--lower", "--pytorch", torch.__version__] if form == "lowered" else []
            report = dovetail(folder, "pipeline", *flags.split(), *lower, "-o", f"{name}.csv")
            jobs[name] = report | {"name": name, "format": pytorch_format}
    # DualPipeV splits a stage's first and last backwards; this splits every other one.
    fuse_odd = r"(\d+)I(\d*[13579]),\1W\2\b", r"\1B\2"
    extras = [
        edited(folder, jobs["zbv-p4-m9-plain"], "mixed", *fuse_odd),
        edited(folder, jobs["1f1b-p2-m5-lowered"], "unreduced", r",\d(WAIT_)?REDUCE_GRAD", ""),
        edited(folder, jobs["gpipe-p2-m5-lowered"], "swapped", r"1RECV_F([01])", swap_0_and_1),
    ]
    (folder / "jobs.json").write_text(json.dumps([*jobs.values(), *extras]))
    return {job["name"]: job["ranks"] for job in [*jobs.values(), *extras]}


def swap_0_and_1(match):
    return f"1RECV_F{1 - int(match[1])}"


@pytest.fixture(scope="module")
def error_of(tmp_path_factory):
    """The largest error in any gradient of a schedule. All of them run in one go."""
    folder = tmp_path_factory.mktemp("runtime")
    ranks = write_jobs(folder)
    command = [sys.executable, str(HERE / "pipeline_runtime_worker.py"), str(folder)]
    environment = {**os.environ, "PYTHONPATH": str(HERE.parents[1] / "python")}
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as worker:
        try:
            _, complaints = worker.communicate(timeout=HANG_S)
        except subprocess.TimeoutExpired:
            os.killpg(worker.pid, signal.SIGKILL)
            complaints = "the ranks hung"

    def largest(name):
        files = [folder / f"{name}.{rank}" for rank in range(ranks[name])]
        assert all(file.exists() for file in files), complaints[-4000:]
        return max(float(file.read_text()) for file in files)

    return largest


@pytest.mark.parametrize("name", [*NAMES, "mixed"])
def test_gradients_equal_those_of_one_process(error_of, name):
    assert error_of(name) < TOLERANCE


@pytest.mark.parametrize("name", ["unreduced", "swapped"])
def test_the_faults_that_check_reports_do_give_wrong_gradients(error_of, name):
    assert error_of(name) > 1e-4


@pytest.mark.parametrize("name", NAMED)
def test_pytorchs_own_lowering_passes_the_check(tmp_path, name):
    flags = f"--ranks 4 --microbatches 9 --schedule {name} --write-case case.json -o plain.csv"
    report = dovetail(tmp_path, "pipeline", *flags.split())
    rank_of = report["stage_to_rank"]
    rows = {}
    for rank, line in enumerate((tmp_path / "plain.csv").read_text().splitlines()):
        actions = [schedules._Action.from_str(cell) for cell in line.split(",")]
        rows[rank] = schedules._add_reduce_grad(schedules._add_unshard_reshard(actions), 9)
    rows = schedules._add_send_recv(rows, rank_of.__getitem__, len(rank_of))
    if hasattr(schedules, "_add_wait_send"):
        rows = schedules._add_wait_send(rows)
    lines = [",".join(map(str, rows[rank])) + "\n" for rank in range(4)]
    (tmp_path / "lowered.csv").write_text("".join(lines))
    checked = dovetail(tmp_path, "check", "case.json", "lowered.csv")
    assert checked["step_us"] == report["step_us"] <= checked["lowered_step_us"]
