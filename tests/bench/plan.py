#!/usr/bin/env python3
"""Score `dovetail plan` on the example jobs, against the baselines that it also simulates.

The jobs are exported once into bench-jobs/ beside the command, which needs PyTorch. Each plan's
order and peak are checked by SHARED's referee, and its step, its 1F1B baseline and its flops are
worked out anew. Long steps are timed, and read back by `check`. The exit status is 1 if a target
is missed.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import _replay
from _usage import run_json
from _verdict import Verdict

ROOT = Path(__file__).resolve().parents[2]
OVER_1F1B_TARGET, CPU_TARGET_S = 1.25, 10.0
EXISTING = ("1f1b", "scheduled", "named", "named_once", "overlapped", "megatron")
ROWS = (*EXISTING, "searched", "multiplexed")
NO_ROW = {"step_us": None, "fits": True}  # Megatron cannot run the job
ONCE_A_STEP = re.compile(r"\.(cast|gather|scatter|pad|average)$")  # what export_job adds
GIB = 2**30

# The jobs that are judged, each with the least speed of its plan over the best named schedule.
JUDGED = {"llama": 1.05, "llama_x2": 1.0, "moe": 1.05, "moe_x2": 1.05}
# With coarse cuts: the most that the step may be of the usual plan's, and the most distinct pieces.
COARSE, COARSE_JOBS = ("--cuts", "coarse"), ("moe_x2", "llama_x2", "llama_tp_x2")
COARSE_STEP_TARGET, DISTINCT_TARGET = 1.03, 100
VARIANTS = (
    ("llama_tp", ()),
    ("llama_tp_x2", ()),
    ("llama_recompute", ()),
    ("moe_local_x2", ()),
    ("llama", ("--memory-limit", "+0%")),
    ("llama_x2", ("--memory-limit", "+0%")),
    ("moe_x2", ("--memory-limit", "+0%")),
    ("moe_x2", ("--memory-limit", "47GiB")),  # what Megatron's overlap takes
    ("llama_x2", ("--microbatches", "8")),
    ("llama_x2", ("--microbatches", "64")),
    ("moe_x2", ("--microbatches", "16")),
    ("llama_x2", ("--network", "aws-p4d")),
    ("moe_x2", ("--network", "gcp-a3-mega")),
    ("moe_x2", ("--links", "separate")),
)

# Long steps of 16 ranks, 32 stages and 128 microbatches: the example made deeper, with and without
# memory to spare, and jobs that `predict` writes.
LONG_RANKS, LONG_STAGES, LONG_MICROBATCHES = 16, 32, 128
LONG_RESIDENT_TARGET_MB, LONG_FILE_TARGET_MB = 500, 20
LONG_LAYOUT = "--pp 16 --virtual-stages 2 --seq-len 8192 --global-batch 8192 --tp 8"
PREDICTED = {
    "405B, Megatron": "--gpus 8192 --framework megatron --sequence-parallel",
    "405B, torchtitan": "--gpus 16384 --cp 2 --framework torchtitan --recompute full",
}


def flops_by_hand(job: str, microbatches: int) -> int:
    """Six for each weight that a token meets, and the causal half of attention, in both passes."""
    if job.startswith("llama"):
        layers, width, vocabulary, sequence, keys = 32, 4096, 128256, 8192, 1024
        mlp, samples = 3 * 14336, 16 if "_tp" in job else 32
    else:
        layers, width, vocabulary, sequence, keys = 48, 2048, 151936, 4096, 512
        mlp, samples = 8 * 3 * 768 + 128, 32
    queries = 4096
    weights = width * (layers * (2 * queries + 2 * keys + mlp) + vocabulary)
    return (6 * weights + 6 * layers * queries * sequence) * sequence * samples * microbatches


def export_jobs(folder: Path) -> None:
    """Anew only if the exporter has changed."""
    script = ROOT / "examples/export_jobs.py"
    sources = [
        script,
        script.with_name("job_models.py"),
        *ROOT.glob("python/dovetail/torch/**/*.py"),
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    stamp = folder / "digest"
    if stamp.exists() and stamp.read_text() == digest:
        return
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    if subprocess.run([sys.executable, script, folder], env=environment).returncode:
        sys.exit("the jobs could not be exported; this benchmark needs a PYTHON that has PyTorch")
    stamp.write_text(digest)


@dataclass
class Case:
    job: str
    flags: tuple[str, ...]
    report: dict[str, Any]
    cpu_s: float
    replayed_us: float = 0  # the plan's step with separate links
    plain_us: float = 0  # 1F1B from the sums of the graphs' costs
    free_us: float = 0  # the same, with gathers and reductions for free
    faults: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return " ".join((self.job, *self.flags))

    def row(self, key: str) -> dict[str, Any]:
        rows: list[dict[str, Any]] = self.report["comparison"]
        return next((row for row in rows if row["key"] == key), NO_ROW)

    def step_us(self, key: str) -> float:
        """Not a number where no such schedule fits."""
        return float(self.row(key)["step_us"] or math.nan)

    def gain(self, key: str) -> float:
        return self.step_us(key) / float(self.report["step_us"])

    def expect(self, holds: bool, fault: str) -> None:
        if not holds:
            self.faults.append(f"{self.label}: {fault}")


@dataclass
class Bench:
    dovetail: Path
    jobs: Path
    scratch: Path
    referee: Any

    def run(self, job: str, flags: tuple[str, ...] = ()) -> Case:
        path, output = self.jobs / f"{job}.json", self.scratch / "plan.json"
        run = run_json(self.dovetail, "plan", path, *flags, "-o", output)
        case = Case(job, flags, run.report, run.cpu_s)
        self.check_plan(case, json.loads(output.read_text()))
        if flags != COARSE:  # those cuts group the gathers of even an unscheduled stage
            self.check_baseline(case, json.loads(path.read_text())["stages"])
        ratio = case.report["model_flops"] / flops_by_hand(job, case.report["microbatches"])
        case.expect(abs(ratio - 1) < 0.01, f"its model flops are {ratio:.3f} of a count by hand")
        return case

    def check_plan(self, case: Case, plan: dict[str, Any]) -> None:
        report = case.report
        width = report["gpus"] // report["pipeline_ranks"]
        ranks = [_replay.Rank(plan, gpu, self.referee) for gpu in range(0, report["gpus"], width)]
        pairs = zip(ranks, report["ranks"], strict=True)
        peak = max(rank.peak_bytes + stated["optimizer_bytes"] for rank, stated in pairs)
        case.expect(peak == report["peak_bytes"], f"the referee finds a peak of {peak} bytes")
        case.expect(peak <= report["memory_bytes"], "it does not fit")
        case.replayed_us = _replay.step_us(ranks)
        share = case.replayed_us / report["step_us"]
        least = 1 - 1e-6 if "separate" in case.flags else 0
        case.expect(least <= share <= 1 + 1e-6, f"its replay takes {share:.6f} of its step")
        case.expect(report["lower_bound_us"] <= report["step_us"], "it beats its lower bound")
        fitting = [row for row in report["comparison"] if row["fits"]]
        fastest_us = min(row["step_us"] for row in fitting)
        case.expect(report["step_us"] == fastest_us, "a baseline that fits is faster")
        best_us = min(row["step_us"] for row in fitting if row["key"] in EXISTING)
        case.expect(report["baseline_step_us"] == best_us, "it is not compared with the best")

    def check_baseline(self, case: Case, stages: list[dict[str, Any]]) -> None:
        """Consecutive stages share a rank, and every collective is waited for at once."""
        network = case.flags if "--network" in case.flags else ()
        ranks, microbatches = case.report["pipeline_ranks"], case.report["microbatches"]
        plain, free = ([[0.0] * ranks, [0.0] * ranks] for _ in range(2))
        for s, stage in enumerate(stages):
            for half, key in enumerate(("forward", "backward")):
                estimate = run_json(self.dovetail, "estimate", self.jobs / stage[key], *network)
                for node in estimate.report["nodes"]:
                    plain[half][s * ranks // len(stages)] += node["cost_us"]
                    if not ONCE_A_STEP.search(node["name"]):
                        free[half][s * ranks // len(stages)] += node["cost_us"]
        case.plain_us = _replay.one_f_one_b_us(plain[0], plain[1], microbatches)
        case.free_us = _replay.one_f_one_b_us(free[0], free[1], microbatches)
        ratio = case.step_us("1f1b") / case.plain_us
        case.expect(0.999 < ratio < 1.1, f"its 1F1B takes {ratio:.3f} of one worked out by hand")


def write_deep_job(path: Path) -> Path:
    folder = ROOT / "examples/jobs"
    job = json.loads((folder / "llama_x2.json").read_text())
    first, middle, last = (
        stage | {side: str(folder / stage[side]) for side in ("forward", "backward")}
        for stage in (job["stages"][k] for k in (0, 3, -1))
    )
    job["stages"] = [first, *[middle] * (LONG_STAGES - 2), last]
    job.update(ranks=LONG_RANKS, microbatches=LONG_MICROBATCHES, gpus=32 * LONG_RANKS)
    path.write_text(json.dumps(job))
    return path


def judge_long_steps(verdict: Verdict, dovetail: Path, scratch: Path) -> None:
    deep = write_deep_job(scratch / "deep.json")
    jobs: dict[str, tuple[str | Path, ...]] = {
        "deep llama_x2": (deep,),
        "deep llama_x2, 400 GiB": (deep, "--memory-limit", "400GiB"),
    }
    for number, (name, flags) in enumerate(PREDICTED.items()):
        folder = scratch / f"predicted{number}"
        words = f"predict llama3-405b {LONG_LAYOUT} {flags}".split()
        run_json(dovetail, *words, "--job", folder)
        jobs[name] = (folder / "job.json",)
    heads = ("step, ms", "bound, ms", "CPU, s", "MB", "file, MB", "check, s", "check, MB")
    print(f"\n{'Long steps':<32}", *(f"{head:>10}" for head in heads))
    output, agreements = scratch / "long.json", []
    for name, job in jobs.items():
        run = run_json(dovetail, "plan", *job, "-o", output)
        check = run_json(dovetail, "check", output)
        report, file_mb = run.report, output.stat().st_size / 1e6
        size = report["pipeline_ranks"], len(report["stage_to_rank"]), report["microbatches"]
        assert size == (LONG_RANKS, LONG_STAGES, LONG_MICROBATCHES)
        agreements.append(check.report["step_us"] == report["step_us"])
        figures = (
            *(report["step_us"] / 1000, report["lower_bound_us"] / 1000),
            *(run.cpu_s, run.resident_bytes / 1e6, file_mb),
            *(check.cpu_s, check.resident_bytes / 1e6),
        )
        print(f"{name:<32}", *(f"{figure:>10.1f}" for figure in figures))
        verdict.at_most(f"{name}: CPU seconds", run.cpu_s, CPU_TARGET_S, "measured")
        resident_mb = run.resident_bytes / 1e6
        verdict.at_most(f"{name}: MB of memory", resident_mb, LONG_RESIDENT_TARGET_MB, "measured")
        verdict.at_most(f"{name}: MB of file", file_mb, LONG_FILE_TARGET_MB, "measured")
    verdict.all_hold("Long steps that `check` finds again in their files", agreements, "simulated")


def print_tables(cases: list[Case]) -> None:
    print("Simulated step in ms, as each technique is added; * does not fit the memory")
    print(f"{'':<32}", *(f"{key:>12}" for key in ROWS), f"{'bound':>8}  best existing")
    for case in cases:
        marks = {key: " " if case.row(key)["fits"] else "*" for key in ROWS}
        steps = (f"{case.step_us(key) / 1000:>11.0f}{mark}" for key, mark in marks.items())
        bound = f"{case.report['lower_bound_us'] / 1000:>8.0f}"
        print(f"{case.label:<32}", *steps, f"{bound}  {case.report['baseline']}")
    print("\nThe plan's speed over baselines; 'free' is 1F1B by hand with no cost for sharding")
    heads = (
        "1f1b",
        "by hand",
        "free",
        "named_once",
        "existing",
        "MFU",
        "GiB",
        "its GiB",
        "replay",
        "CPU, s",
    )
    print(f"{'':<32}", *(f"{head:>10}" for head in heads))
    for case in cases:
        report = case.report
        best = report["baseline_key"]
        figures = (
            case.gain("1f1b"),
            *(case.plain_us / report["step_us"], case.free_us / report["step_us"]),
            *map(case.gain, ("named_once", best)),
            report["mfu"],
            *(report["peak_bytes"] / GIB, case.row(best)["peak_bytes"] / GIB),
            *(case.replayed_us / report["step_us"], case.cpu_s),
        )
        print(f"{case.label:<32}", *(f"{figure:>10.3f}" for figure in figures))


def judge_coarse(verdict: Verdict, cases: list[Case]) -> None:
    fine_us = {case.job: case.report["step_us"] for case in cases if not case.flags}
    print("\nCoarse cuts; the pieces are those of the rank that has most")
    print(f"{'':<32}", *(f"{head:>10}" for head in ("over fine", "pieces", "distinct", "host, ms")))
    for case in (case for case in cases if case.flags == COARSE):
        ratio, ranks = case.report["step_us"] / fine_us[case.job], case.report["ranks"]
        calls, distinct = (max(it[key] for it in ranks) for key in ("pieces", "distinct_pieces"))
        host_ms = case.report["breakdown"]["host_us"] / 1000
        print(f"{case.label:<32} {ratio:>10.3f} {calls:>10} {distinct:>10} {host_ms:>10.1f}")
        verdict.at_most(f"{case.label}: step over fine", ratio, COARSE_STEP_TARGET, "simulated")
        verdict.at_most(f"{case.label}: distinct pieces", distinct, DISTINCT_TARGET, "simulated")
        verdict.at_most(f"{case.label}: CPU seconds", case.cpu_s, CPU_TARGET_S, "measured")


def judge(verdict: Verdict, cases: list[Case]) -> None:
    for case in cases[: len(JUDGED)]:
        for key, target in (("1f1b", OVER_1F1B_TARGET), ("named_once", JUDGED[case.job])):
            verdict.at_least(f"{case.job}: speed over {key}", case.gain(key), target, "simulated")
        verdict.at_most(f"{case.job}: CPU seconds", case.cpu_s, CPU_TARGET_S, "measured")
    for case in cases:
        for fault in case.faults:
            print(fault)
    undisputed = (not case.faults for case in cases)
    verdict.all_hold("Plans whose figures pass the independent checks", undisputed, "simulated")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, metavar="SHARED")
    parser.add_argument("dovetail", type=Path, metavar="DOVETAIL", help="the built command")
    parser.add_argument("--jobs", type=Path, help="a folder that export_jobs.py has filled")
    parser.add_argument("--quick", action="store_true", help="leave out the variants")
    arguments = parser.parse_args()
    jobs = arguments.jobs or arguments.dovetail.parent / "bench-jobs"
    if not arguments.jobs:
        export_jobs(jobs)
    sys.path.insert(0, str(arguments.shared / "referee"))
    verdict = Verdict()
    with tempfile.TemporaryDirectory() as scratch:
        # These go first, since a child's peak memory counts that of this process.
        judge_long_steps(verdict, arguments.dovetail, Path(scratch))
        bench = Bench(arguments.dovetail, jobs, Path(scratch), importlib.import_module("stage"))
        cases = [bench.run(job) for job in JUDGED]
        cases += [bench.run(*variant) for variant in VARIANTS if not arguments.quick]
        planned = {case.job for case in cases}
        cases += [bench.run(job, COARSE) for job in COARSE_JOBS if job in planned]
    print_tables(cases)
    judge_coarse(verdict, cases)
    judge(verdict, cases)
    return verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
