#!/usr/bin/env python3
"""Check `dovetail explain`: its steps, its replay, its findings, its speed and its memory.

SHARED holds real traces and an independent count of their steps, in traces/. The speed is compared
with HolisticTraceAnalysis, which is taken from the interpreter that HTA_PYTHON names, else this
one. The gloo job needs PyTorch, iproute2, and leave to make a network namespace.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from _usage import run_json
from _verdict import Verdict

Report = dict[str, Any]

PARTS = ["compute", "exposed_communication", "copies"]
PARTS += ["idle_loader", "idle_sync", "idle_host", "idle_unknown"]
INCOMPLETE = ["a100-graphs-triton", "sampled-128"]
MBIT_PER_S = [100, 200, 400, 800]  # much faster, and the cores limit gloo rather than the link
LARGE_RANKS, LARGE_BYTES = 64, 10**8
ROUNDS = 2

# Prints the seconds from the files to the breakdown, without Python's start or its imports.
HTA_BREAKDOWN = """
import json, logging, os, sys, time
from hta.trace_analysis import TraceAnalysis
logging.disable(logging.CRITICAL)
seconds = {}
for job, paths in json.loads(sys.argv[1]).items():
    start = time.perf_counter()
    try:
        it = TraceAnalysis(trace_files=dict(enumerate(paths)), trace_dir=os.path.dirname(paths[0]))
        it.get_temporal_breakdown(visualize=False)
    except Exception:
        continue
    seconds[job] = time.perf_counter() - start
print(json.dumps(seconds))
"""


class Bench:
    def __init__(self, binary: str, folder: Path) -> None:
        self.binary, self.folder, self.verdict = binary, folder.resolve(), Verdict()
        with (folder / "steps.csv").open(encoding="utf-8") as file:
            self.rows = list(csv.DictReader(file))
        self.jobs: dict[str, list[str]] = {}
        for path in sorted(self.folder.glob("*.json.gz")):
            self.jobs.setdefault(job_of(path.name), []).append(str(path))

    def explain(self, *words: str | Path) -> Report:
        return run_json(self.binary, "explain", *words, takes_database=False).report


def job_of(file: str) -> str:
    return file.removesuffix(".json.gz").split("-rank")[0]


def what_if(report: Report, change: str) -> Report:
    return dict(next(row for row in report["what_if"] if row["change"] == change))


def check_steps(bench: Bench) -> None:
    """Each file alone, and then among the other ranks of its job."""
    agreeing, adding_up = [], []
    for file, group in itertools.groupby(bench.rows, lambda row: row["file"]):
        alone = bench.explain(bench.folder / file)["steps"]
        together = bench.explain(*bench.jobs[job_of(file)])["steps"]
        for row in group:
            key = (alone[0]["rank"], int(row["step"]))
            found = [it for it in alone + together if (it["rank"], it["step"]) == key]
            columns = ["step_us", "compute_us", "exposed_communication_us"]
            errors = [abs(it[column] - float(row[column])) for it in found for column in columns]
            agreeing.append(len(found) == 2 and max(errors) <= 1)
            sums = [sum(it[f"{part}_us"] for part in PARTS) - it["step_us"] for it in found]
            adding_up.append(bool(sums) and all(abs(off) < 0.001 for off in sums))
            if not agreeing[-1]:
                print(f"{file}, step {row['step']}: {found}")
    bench.verdict.all_hold("Rows of steps.csv that agree within 1 us", agreeing, "measured")
    bench.verdict.all_hold("Steps whose parts add up", adding_up, "measured")


def check_replay(bench: Bench) -> None:
    print(f"{'unchanged replay':<26}{'mean error':>11}{'worst':>8}{'unexplained':>13}")
    errors, refusals, acceptances = [], [], []
    for job in sorted({job_of(row["file"]) for row in bench.rows} | set(INCOMPLETE)):
        # The ranks of a job are replayed together, and each alone.
        runs = [bench.jobs[job], *([path] for path in bench.jobs[job] if bench.jobs[job] != [path])]
        for paths in runs:
            report = bench.explain(*paths)
            refusal = report["replay"]["refusal"]
            off = [abs(it["replayed_us"] / it["step_us"] - 1) for it in report["steps"]]
            unexplained = report["replay"]["unexplained_us"] / report["step_us"]
            name = job if len(paths) > 1 else Path(paths[0]).name.removesuffix(".json.gz")
            print(f"{name:<26}{statistics.mean(off):>11.2%}{max(off):>8.2%}{unexplained:>13.2%}")
            if job in INCOMPLETE:
                withheld = {bool(it["withheld"]) for it in report["what_if"]}
                refusals.append(bool(refusal) and withheld == {True})
            else:
                acceptances.append(not refusal)
                errors.append(100 * statistics.mean(off))
    what = "Mean error of an unchanged replay on the worst trace, %"
    bench.verdict.at_most(what, max(errors), 3, "measured")
    bench.verdict.all_hold("Complete traces that get what-ifs", acceptances, "measured")
    what = "Incomplete traces that say why they cannot be replayed"
    bench.verdict.all_hold(what, refusals, "measured")


def check_findings(bench: Bench) -> None:
    verdict = bench.verdict
    ddp, dlrm = (bench.explain(*bench.jobs[job]) for job in ("a100-ddp", "v100-dlrm"))
    verdict.all_hold("a100-ddp is limited by its host", [ddp["limit"] == "host"], "measured")
    for name, report in (("a100-ddp", ddp), ("dlrm", dlrm)):
        gain = 100 * what_if(report, "link=0")["most_gain"]
        verdict.at_most(f"Most that a free link gains on {name}, %", gain, 2, "simulated")
    late = [(row["rank"], row["cause"]) for row in dlrm["late_ranks"][:1]]
    verdict.all_hold("dlrm's rank 7 starts late", [late == [(7, "starts late")]], "measured")

    (fast,), (slow,) = bench.jobs["v100-resnet-2021"], bench.jobs["v100-resnet-no-workers"]
    forth, back = bench.explain(slow, "--against", fast), bench.explain(fast, "--against", slow)
    blames = ["data loader" in report["conclusions"][0] for report in (forth, back)]
    verdict.all_hold("The loader is blamed between the ResNet runs, both ways", blames, "measured")
    # The median is judged. In two of the faster run's six steps the host loses about 40 and 55 ms
    # outside the loader, which nothing in the slower run foretells.
    predicted, measured = what_if(forth, "loader=0"), forth["against"]
    errors = {key: predicted[key] / measured[key] - 1 for key in ("median_step_us", "step_us")}
    print("\nResNet without its loader's time, against the run with workers:")
    for key, error in errors.items():
        print(f"{key:<16}{predicted[key]:>10.0f}{measured[key]:>10.0f}{error:>+8.1%}")
    mean = f"its mean, not judged: {errors['step_us']:+.1%}"
    what = f"Error of the faster ResNet run's median step, from the slower, % ({mean})"
    verdict.at_most(what, 100 * abs(errors["median_step_us"]), 10, "measured")


def marked_step_us(folder: Path) -> float:
    """The median of the profiler's own marks, which on CPUs are the steps."""
    traces = [json.loads(path.read_text())["traceEvents"] for path in folder.glob("*.json")]
    events = itertools.chain.from_iterable(traces)
    return float(statistics.median(e["dur"] for e in events if "ProfilerStep#" in e["name"]))


def judge_links(bench: Bench, folder: Path, what: str) -> None:
    print(f"\n{'gloo':<7}{'Mbit/s':>14}{'predicted':>12}{'range':>16}{'measured':>12}{'error':>8}")
    for style in ("ddp", "fsdp2"):
        errors = []
        for recorded, other in itertools.permutations(MBIT_PER_S, 2):
            change = f"link={other / recorded}x"
            (row,) = bench.explain(folder / f"{style}-{recorded}", "--what-if", change)["what_if"]
            measured_ms = marked_step_us(folder / f"{style}-{other}") / 1000
            if row["withheld"]:
                print(f"{style:<7}{recorded:>6} to {other:>4}  withheld: {row['withheld']}")
                errors.append(float("inf"))
                continue
            step_ms, low_ms, high_ms = (row[k] / 1000 for k in ("step_us", "low_us", "high_us"))
            errors.append(abs(step_ms / measured_ms - 1))
            print(
                f"{style:<7}{recorded:>6} to {other:>4}{step_ms:>9.0f} ms{low_ms:>8.0f} to"
                f"{high_ms:>5.0f}{measured_ms:>9.0f} ms{step_ms / measured_ms - 1:>+8.1%}"
            )
        bench.verdict.at_most(f"{what}: {style}", 100 * statistics.median(errors), 15, "measured")


def check_links(bench: Bench) -> None:
    what = "Median error of a gloo job's step at other link speeds, %"
    private = ["unshare", "--map-root-user", "--net"]
    probe = " ".join(private) + " tc qdisc add dev lo root tbf rate 1gbit burst 96kb latency 1s"
    if find_spec("torch") is None:
        bench.verdict.not_judged(what, f"{sys.executable} has no PyTorch")
    elif subprocess.run(["sh", "-c", probe], capture_output=True, check=False).returncode:
        bench.verdict.not_judged(what, "tc cannot slow the link of a new network namespace")
    else:
        with tempfile.TemporaryDirectory() as folder:
            job = [sys.executable, str(Path(__file__).with_name("_gloo_job.py")), folder]
            result = subprocess.run(
                [*private, *job, *map(str, MBIT_PER_S)], capture_output=True, text=True, check=False
            )
            if result.returncode:
                sys.exit(f"the gloo job failed:\n{result.stderr}")
            judge_links(bench, Path(folder), what)


def check_speed(bench: Bench) -> None:
    what = "The time to explain the traces / HolisticTraceAnalysis's for its breakdown"
    python = os.environ.get("HTA_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import hta"], capture_output=True, check=False).returncode:
        bench.verdict.not_judged(what, f"{python} has no HolisticTraceAnalysis (see HTA_PYTHON)")
        return
    theirs: dict[str, float] = {}
    ours: dict[str, float] = {}
    for _ in range(ROUNDS):
        command = [python, "-c", HTA_BREAKDOWN, json.dumps(bench.jobs)]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        for job, seconds in json.loads(printed.splitlines()[-1]).items():
            theirs[job] = min(seconds, theirs.get(job, seconds))
            start = time.perf_counter()
            bench.explain(*bench.jobs[job])
            ours[job] = min(time.perf_counter() - start, ours.get(job, float("inf")))
    if not theirs:
        sys.exit("HolisticTraceAnalysis broke none of the traces down")
    print(f"\n{'job':<24}{'HTA':>10}{'dovetail':>10}{'ratio':>8}")
    for job in sorted(bench.jobs.keys() - theirs.keys()):
        print(f"{job:<24}{'fails':>10}")
    theirs["all"], ours["all"] = sum(theirs.values()), sum(ours.values())
    for job, seconds in theirs.items():
        print(f"{job:<24}{seconds:>8.3f} s{ours[job]:>8.3f} s{ours[job] / seconds:>8.3f}")
    bench.verdict.at_most(what, ours["all"] / theirs["all"], 0.1, "measured")


def dense_events(steps: int) -> str:
    """Far more kernels for each byte than a real trace has, with a collective after each 20."""
    lines = []
    for n in range(1000 * steps):
        at, is_collective = 50 * n, n % 21 == 20
        kernel = "ncclDevKernel_AllReduce_Sum_f32_RING_LL" if is_collective else "sm90_xmma_gemm"
        ids = f'"External id": {n + 1}, "correlation": {2 * n + 5}'
        spans = [
            ("cpu_op", "c10d::allreduce_" if is_collective else "aten::mm", 1, at, 20, ids),
            ("cuda_runtime", "cudaLaunchKernel", 1, at + 5, 5, ids),
            ("kernel", kernel, 0, at + 15, 40, f'{ids}, "stream": {7 + is_collective}'),
        ]
        if n % 1000 == 0:
            spans.append(("user_annotation", f"ProfilerStep#{n // 1000}", 1, at, 50000, ""))
        lines += [
            f'{{"ph": "X", "cat": "{category}", "name": "{name}", "pid": {place}, "tid": {place}, '
            f'"ts": {1700000000000000 + start}, "dur": {length}, "args": {{{arguments}}}}}'
            for category, name, place, start, length, arguments in spans
        ]
    return ",\n".join(lines)


def check_memory(bench: Bench) -> None:
    """A gzip file may have several members, so the ranks share the one that holds the events."""
    steps = LARGE_BYTES // len(dense_events(1)) + 1
    events = gzip.compress(f"{dense_events(steps)}]}}".encode(), compresslevel=1)
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(LARGE_RANKS):
            info = json.dumps({"rank": rank, "world_size": LARGE_RANKS})
            start = gzip.compress(f'{{"distributedInfo": {info}, "traceEvents": ['.encode())
            Path(folder, f"{rank}.json.gz").write_bytes(start + events)
        run = run_json(bench.binary, "explain", folder, takes_database=False)
    mib = run.resident_bytes / 2**20
    print(f"\n{LARGE_RANKS} ranks of {1000 * steps} kernels: {run.cpu_s:.0f} s, {mib:.0f} MiB")
    bench.verdict.at_most(f"MiB for {LARGE_RANKS} ranks of 100 MB", mib, 1024, "measured")
    is_whole = len(run.report["steps"]) == LARGE_RANKS * steps
    is_replayed = not run.report["replay"]["refusal"]
    bench.verdict.all_hold(
        "Runs with every step, and a replay", [is_whole and is_replayed], "measured"
    )


def main() -> int:
    checks: dict[str, Callable[[Bench], None]] = {
        "steps": check_steps,
        "replay": check_replay,
        "findings": check_findings,
        "links": check_links,
        "speed": check_speed,
        "memory": check_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("binary")
    parser.add_argument("--only", choices=checks, nargs="+")
    arguments = parser.parse_args()
    bench = Bench(arguments.binary, arguments.shared / "traces")
    for name in arguments.only or checks:
        checks[name](bench)
    return bench.verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
