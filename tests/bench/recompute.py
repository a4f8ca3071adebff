#!/usr/bin/env python3
"""Set dovetail's choice of what to recompute against PyTorch's activation_memory_budget.

The first part judges both on fake tensors, by simulation. The second trains small models through
torch.compile on two gloo ranks, and measures their peaks. docs/benchmarks.md gives the method. The
exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from _verdict import Verdict

ROOT = Path(__file__).resolve().parents[2]
PERCENTS = [85, 70, 55, 45]
# The degrees of FSDP and of tensor parallelism, and the sequences of 8,192 tokens in a batch.
MESHES = {"fsdp8-tp8": (8, 8, 2), "fsdp16-tp4": (16, 4, 4), "fsdp64": (64, 1, 1), "one": (1, 1, 8)}
# Each cap costs a compilation on two ranks, so most models get only two.
MODELS = {"fsdp": PERCENTS} | dict.fromkeys(("tp", "moe", "dropout", "dynamic"), PERCENTS[1::2])
GRADIENT_TOLERANCE = 1e-5


def milliseconds(time_ns: int | None) -> str:
    return "-" if time_ns is None else f"{time_ns / 1e6:.2f}"


def simulate(verdict: Verdict, options: argparse.Namespace) -> None:
    from _llama_layers import Variant
    from _recompute_sweep import compare

    print("mesh         cap  PyTorch ms  budget  dovetail ms  products  gathers  CPU s")
    ratios, fits = [], []
    for name in options.meshes:
        dp, tp, batch = MESHES[name]
        variant = Variant(batch=batch, layers=6)
        for row in compare(variant, dp, tp, PERCENTS, options.budgets):
            budget = "-" if row.budget is None else f"{row.budget:.3f}"
            print(
                f"{name:11} {row.percent:3}% {milliseconds(row.theirs_ns):>11} {budget:>7} "
                f"{milliseconds(row.ours_ns):>12} {row.products:9} {row.gathers:8} "
                f"{row.cpu_s:6.2f}",
                flush=True,
            )
            if row.theirs_ns is not None:
                fits.append(row.ours_ns is not None)
                ratios.append((row.ours_ns or 0) / row.theirs_ns)
    verdict.all_hold("fits wherever a budget does", fits, "simulated")
    verdict.at_most("worst step over the best budget's", max(ratios, default=0), 1, "simulated")


def train(verdict: Verdict, options: argparse.Namespace) -> None:
    from _recompute_ranks import run_model

    print("\nmodel     cap  rank  cap MiB  least MiB  peak MiB  gradients  compile time")
    runs = []
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            by_rank = run_model(name, MODELS[name], Path(folder))
        for rank, run in ((rank, run) for rank, own in enumerate(by_rank) for run in own):
            least = "" if run.least_bytes is None else f"{run.least_bytes / 2**20:.3f}"
            print(
                f"{name:8} {run.percent:3}% {rank:5} {run.cap_bytes / 2**20:8.3f} {least:>10} "
                f"{run.peak_bytes / 2**20:9.3f} {run.error:10.1e} {run.compile_ratio:12.1f}x",
                flush=True,
            )
            runs.append(run)
    worst = max(run.peak_bytes / (run.least_bytes or run.cap_bytes) for run in runs)
    verdict.at_most("peak over the cap, or over the least that was named", worst, 1, "measured")
    error = max(run.error for run in runs)
    verdict.at_most("gradients' difference from stock's", error, GRADIENT_TOLERANCE, "measured")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", nargs="?", help="not used")
    parser.add_argument("dovetail", nargs="?", default=ROOT / "build/dovetail", help="the command")
    parser.add_argument("--meshes", nargs="*", default=list(MESHES), choices=list(MESHES))
    parser.add_argument("--models", nargs="*", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--budgets", type=int, default=41, help="from 0 to 1, evenly spaced")
    options = parser.parse_args()
    verdict = Verdict()
    if not find_spec("torch"):
        verdict.not_judged("recomputation", "PyTorch is not installed")
        return verdict.conclude()
    os.environ["DOVETAIL"] = str(Path(options.dovetail).resolve())
    sys.path.insert(0, str(ROOT / "python"))
    if options.meshes:
        simulate(verdict, options)
    if options.models:
        with tempfile.TemporaryDirectory() as cache:
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
            train(verdict, options)
    return verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
