#!/usr/bin/env python3
"""Set train_step()'s steps and peaks against what PyTorch offers, and against its own prediction.

Two ranks train a transformer over a simulated slow link. docs/benchmarks.md gives the method.
The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from _verdict import Verdict
from fsdp import STEP_TOLERANCE
from pytorch import PEAK_TOLERANCE, ROOT, gains, print_table, spread, was_busy

GAIN_TARGETS = {"tp": 1.35, "moe": 1.5, "pipeline": 1.0}


def mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.1f}"


def report(verdict: Verdict, result: Any, runs: int) -> None:
    name, plan = result.name, result.plan
    if result.trials:
        rows = [[key, f"{s * 1e3:.0f}"] for key, s in result.trials.items()]
        print_table("A trial of PyTorch's schedules", ["", "step, ms"], rows)
    steps_s = {variant: statistics.median(seconds) for variant, seconds in result.seconds.items()}
    over = {v: gains(result, "train_step", v, runs) for v in steps_s if v != "train_step"}
    rows = [
        [v, f"{step_s * 1e3:.0f}", spread(over[v]) if v in over else "", mib(result.peak_bytes[v])]
        for v, step_s in steps_s.items()
    ]
    print_table(
        f"{name}, measured over a simulated link of {result.link_bytes_per_s / 1e6:.0f} MB/s. "
        f"Without its delay, PyTorch takes {result.free_s * 1e3:.0f} ms.",
        ["", "step, ms", "train_step's gain", "peak, MiB"],
        rows,
    )
    print(
        f"Predicted: {plan.step_ns / 1e6:.0f} ms, or {result.modelled_ns / 1e6:.0f} before "
        f"calibration, and {mib(plan.peak_bytes)} MiB of {mib(result.limit_bytes)}. The stages are "
        f"on ranks {plan.stage_to_rank}. Planning and two steps took {result.start_s:.0f} s."
    )
    if was_busy(result):
        print("Other work held the cores, so distrust the steps.")

    rivals = list(over) if result.trials else [result.baseline]
    gain, rival = min((statistics.median(over[v]), v) for v in rivals)
    verdict.at_least(f"{name}: speed over {rival}", gain, GAIN_TARGETS[name], "measured")
    peak = result.peak_bytes["train_step"] / result.limit_bytes
    verdict.at_most(f"{name}: peak / limit", peak, 1 + PEAK_TOLERANCE, "measured")
    ratio = steps_s["train_step"] * 1e9 / plan.step_ns
    bounds = 1 - STEP_TOLERANCE, 1 + STEP_TOLERANCE
    verdict.between(f"{name}: step / predicted one", ratio, *bounds, "measured")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="not read")
    parser.add_argument("dovetail", type=Path, help="the command, with the library beside it")
    parser.add_argument("--cases", nargs="+", choices=GAIN_TARGETS, default=list(GAIN_TARGETS))
    parser.add_argument("--microbatches", type=int, default=4, help="the pipeline has twice that")
    parser.add_argument("--share", type=float, default=0.75, help="link time over compute time")
    parser.add_argument("--pipeline-share", type=float, default=0.25, help="the same, under 1F1B")
    parser.add_argument("--extra-memory", type=int, default=100, help="percent over stock's peak")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3, help="steps of each variant in a run")
    return parser.parse_args()


def main() -> int:
    given = parse_arguments()
    verdict = Verdict()
    if find_spec("torch") is None:
        verdict.not_judged("Every target", f"{sys.executable} has no torch")
        return verdict.conclude()
    os.environ["DOVETAIL"] = str(given.dovetail.resolve())
    sys.path.insert(0, str(ROOT / "python"))
    from _planned_step_ranks import run

    with tempfile.TemporaryDirectory() as folder:
        for name in given.cases:
            report(verdict, run(name, given, Path(folder)), given.runs)
    return verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
