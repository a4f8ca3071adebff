#!/usr/bin/env python3
"""Score `dovetail pipeline` beside PyTorch's schedules and those of the Zero Bubble authors.

SHARED holds the cases with the peers' results, in pipelines/, and the independent scorer,
referee/pipeline.py. Every step below is that scorer's simulation of the CSV that dovetail wrote,
at default effort. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import csv
import importlib
import json
import random
import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from _usage import Run, run_json
from _verdict import Verdict

ROUNDING_US = 0.002
VARIED_CASES = 40
LARGE_CASES = (("loop", 0.55), ("loop", 1.0), ("v", 0.55), ("v", 2.0))
LONG_CASES = 20
# The peak is divided by each in turn, to give the limits under which a case is run again.
SAVINGS = (1.03, 1.06, 1.101, 1.2, 1.4, 2, 3, 5, 10, 20, 40)
# Llama 3 405B's depth, on ranks x stages on each x microbatches, with a transfer time.
LAYERS = """\
name,count,forward_us,backward_input_us,backward_weight_us,activation_mib,weight_grad_mib
embedding,1,300,0,1200,64,64
block,126,9000,10000,8000,560,280
loss,1,8000,8200,7800,1100,500
"""
LAYER_CASES = ((16, 2, 128, 300), (16, 1, 64, 0), (8, 4, 128, 300), (8, 2, 1024, 0))


@dataclass
class Result:
    name: str
    step_us: float
    own_bound_us: float
    referee_bound_us: float
    cpu_s: float

    @property
    def over_referee(self) -> float:
        return self.step_us / self.referee_bound_us

    @property
    def over_own(self) -> float:
        return self.step_us / self.own_bound_us

    def row(self) -> str:
        ratios = f"{self.over_referee:>9.4f} {self.over_own:>9.4f}"
        return f"{self.name:<34} {self.step_us:>11.0f} {ratios} {self.cpu_s:>6.2f}"


HEADING = f"{'Case':<34} {'Step, us':>11} {'/ referee':>9} {'/ own':>9} {'CPU, s':>6}"


@dataclass
class Bench:
    dovetail: Path
    scratch: Path
    referee: Any
    verdict: Verdict = field(default_factory=Verdict)

    def schedule(self, path: Path) -> Result:
        """Exits if the command fails, or if the referee rejects or disputes its schedule."""
        output = self.scratch / "schedule.csv"
        run = run_json(self.dovetail, "pipeline", path, "-o", output, takes_database=False)
        report = run.report
        case = self.referee.read_case(str(path))
        try:
            score = self.referee.score(case, self.referee.read_schedule(str(output)))
        except self.referee.Rejected as error:
            sys.exit(f"{case.name}: {error}")
        if (
            abs(score["step_us"] - report["step_us"]) > ROUNDING_US
            or score["peak_bytes"] != report["peak_bytes"]
        ):
            sys.exit(f"{case.name}: dovetail reports {report}, but the referee finds {score}")
        bound_us = self.referee.lower_bound(case)
        return Result(case.name, score["step_us"], report["lower_bound_us"], bound_us, run.cpu_s)

    def schedule_all(self, cases: list[dict[str, Any]]) -> list[Result]:
        path = self.scratch / "case.json"
        results = []
        for case in cases:
            path.write_text(json.dumps(case))
            results.append(self.schedule(path))
        return results

    def judge_bounds_and_time(self, label: str, results: list[Result], most_cpu_s: float) -> None:
        self.verdict.all_hold(
            f"{label}: own bound between the referee's and the step",
            (r.referee_bound_us - ROUNDING_US <= r.own_bound_us <= r.step_us for r in results),
            "simulated",
        )
        worst_s = max(result.cpu_s for result in results)
        self.verdict.at_most(f"{label}: CPU seconds, worst", worst_s, most_cpu_s, "measured")


def judge_shared_cases(bench: Bench, folder: Path) -> None:
    with (folder / "baseline.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    results = [bench.schedule(folder / "cases" / f"{row['case']}.json") for row in rows]
    peers = [float(row["best_peer_step_us"]) for row in rows]
    print(f"{HEADING} {'/ best peer':>11}")
    for result, peer_us in zip(results, peers, strict=True):
        print(f"{result.row()} {result.step_us / peer_us:>11.4f}")
    proven = sum(result.step_us == result.own_bound_us for result in results)
    own = statistics.geometric_mean(result.over_own for result in results)
    rival = statistics.geometric_mean(
        p / r.referee_bound_us for r, p in zip(results, peers, strict=True)
    )
    print(f"\nAll {len(results)} are valid, and {proven} proven optimal.")
    print(f"Step / own bound: mean {own:.4f}. Best peer / referee's bound: mean {rival:.4f}.")

    verdict = bench.verdict
    no_slower = (r.step_us <= peer for r, peer in zip(results, peers, strict=True))
    verdict.all_hold("No slower than the best peer", no_slower, "simulated")
    optima = [(r.step_us, row["optimum_step_us"]) for r, row in zip(results, rows, strict=True)]
    optimal = (step == float(best) for step, best in optima if best)
    verdict.all_hold("Equal to the proven optimum", optimal, "simulated")
    mean = statistics.geometric_mean(result.over_referee for result in results)
    verdict.at_most("Step / referee's bound, mean", mean, 1.006, "simulated")
    worst = max(r.step_us / max(r.referee_bound_us, r.own_bound_us) for r in results)
    verdict.at_most("Step / the tighter of the two bounds, worst", worst, 1.05, "simulated")
    bench.judge_bounds_and_time("Shared cases", results, most_cpu_s=1)


def place(placement: str, ranks: int, each: int, rng: random.Random) -> list[int]:
    stage_ranks = [stage % ranks for stage in range(ranks * each)]
    if placement == "v":
        return [ranks - 1 - r if s // ranks % 2 else r for s, r in enumerate(stage_ranks)]
    if placement == "shuffled":
        rng.shuffle(stage_ranks)
    return stage_ranks


def make_case(
    placement: str, shape: tuple[int, int, int], memory: float, rng: random.Random
) -> dict[str, Any]:
    """`shape` is ranks, stages on each, and microbatches; `memory` is in whole models."""
    ranks, each, microbatches = shape
    spread, kept = rng.choice((0, 0.1, 0.3)), rng.choice((0.43, 0.75))
    stages = []
    held = [0] * ranks
    for rank in place(placement, ranks, each, rng):
        size = 1 + spread * rng.uniform(-1, 1)
        stage = {
            "rank": rank,
            "forward_us": round(10000 * size),
            "backward_input_us": round(10800 * size),
            "backward_weight_us": round(8000 * size),
            "activation_bytes": round(2**28 * size),
            "weight_grad_bytes": round(2**28 * size * kept),
        }
        stages.append(stage)
        held[rank] += stage["activation_bytes"]
    return {
        "format": "dovetail-pipeline",
        "version": 1,
        "name": f"{placement}-p{ranks}x{each}-m{microbatches}-{memory:g}x",
        "ranks": ranks,
        "microbatches": microbatches,
        "transfer_us": rng.choice((0, 300, 500, 2000)),
        "memory_limit_bytes": max(*held, round(memory * sum(held))),
        "stages": stages,
    }


def varied_case(seed: int, memories: tuple[float, ...]) -> dict[str, Any]:
    rng = random.Random(seed)
    ranks = rng.choice((2, 3, 4, 6, 8, 12, 16))
    microbatches = max(2, ranks * rng.randint(1, 4) + rng.choice((-1, 0, 0, 1)))
    shape = (ranks, rng.choice((1, 2, 2, 2, 3, 4)), microbatches)
    placement = rng.choice(("loop", "loop", "v", "v", "shuffled"))
    return make_case(placement, shape, rng.choice(memories), rng)


def judge_varied_cases(bench: Bench) -> None:
    everything = []
    print()
    for memories in ((1, 1.25, 1.5, 2), (0.4, 0.5, 0.6, 0.75)):
        results = bench.schedule_all([varied_case(seed, memories) for seed in range(VARIED_CASES)])
        own = [result.over_own for result in results]
        print(
            f"{len(results)} generated cases with memory of {memories[0]}x to {memories[-1]}x: "
            f"step / own bound has mean {statistics.geometric_mean(own):.4f} and worst "
            f"{max(own):.4f}; {own.count(1)} are proven optimal."
        )
        everything += results
    bench.judge_bounds_and_time("Generated cases", everything, most_cpu_s=1)


def judge_large_cases(bench: Bench) -> None:
    results = bench.schedule_all(
        [
            make_case(placement, (64, 2, 512), memory, random.Random(seed))
            for seed, (placement, memory) in enumerate(LARGE_CASES)
        ]
    )
    print("", HEADING, *(result.row() for result in results), sep="\n")
    bench.judge_bounds_and_time("64 ranks x 2 stages x 512 microbatches", results, most_cpu_s=10)


def long_case(seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    ranks = rng.choice((2, 4, 4, 8, 8, 16))
    shape = (ranks, rng.randint(1, 4), ranks * rng.choice((4, 8, 16, 32)))
    return make_case(rng.choice(("loop", "loop", "v")), shape, 1, rng)


@dataclass
class Thrift:
    name: str
    is_optimal: bool
    over_least: float
    cpu_s: float


def measure_thrift(bench: Bench, name: str, *words: str | Path) -> Thrift:
    """Sets the peak against the least that any run under a lower limit needs for the same step."""

    def run(*limit: str) -> Run:
        return run_json(bench.dovetail, "pipeline", *words, *limit, takes_database=False)

    case = bench.scratch / "written.json"
    free = run("--write-case", str(case))
    step_us, peak_bytes = free.report["step_us"], free.report["peak_bytes"]
    held: Counter[int] = Counter()
    for stage in json.loads(case.read_text())["stages"]:
        held[stage["rank"]] += stage["activation_bytes"]
    least_bytes = peak_bytes
    for limit_bytes in (int(peak_bytes / saving) for saving in SAVINGS):
        if limit_bytes < max(held.values()):
            break
        report = run("--memory-limit", str(limit_bytes)).report
        if report["step_us"] <= step_us:
            least_bytes = min(least_bytes, report["peak_bytes"])
        if report["lower_bound_us"] > step_us:
            break
    is_optimal = step_us == free.report["lower_bound_us"]
    return Thrift(name, is_optimal, peak_bytes / least_bytes, free.cpu_s)


def judge_memory(bench: Bench, folder: Path) -> None:
    cases = [json.loads(path.read_text()) for path in sorted(folder.glob("cases/*.json"))]
    path = bench.scratch / "case.json"
    results = []
    for case in cases + [long_case(seed) for seed in range(LONG_CASES)]:
        case.pop("memory_limit_bytes", None)
        path.write_text(json.dumps(case))
        results.append(measure_thrift(bench, case["name"], path))
    layers = bench.scratch / "layers.csv"
    layers.write_text(LAYERS)
    for ranks, each, microbatches, transfer_us in LAYER_CASES:
        flags = f"--ranks {ranks} --stages-per-rank {each} --microbatches {microbatches}"
        words = *flags.split(), "--transfer-us", str(transfer_us), "--layers", str(layers)
        results.append(measure_thrift(bench, f"layers-p{ranks}x{each}-m{microbatches}", *words))

    optimal = sum(result.is_optimal for result in results)
    print(f"\n{len(results)} cases without a limit, of which {optimal} are proven optimal.")
    print(f"{'Case':<34} {'Peak / least':>12} {'CPU, s':>6}")
    for result in results:
        if result.over_least > 1:
            print(f"{result.name:<34} {result.over_least:>12.3f} {result.cpu_s:>6.2f}")
    mean = statistics.geometric_mean(result.over_least for result in results)
    what = f"No limit: peak / the least that gives its step, worst (mean {mean:.3f})"
    bench.verdict.at_most(what, max(result.over_least for result in results), 1.1, "simulated")
    worst_s = max(result.cpu_s for result in results)
    bench.verdict.at_most("No limit: CPU seconds, worst", worst_s, 10, "measured")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, metavar="SHARED")
    parser.add_argument("dovetail", type=Path, metavar="DOVETAIL", help="the built command")
    parser.add_argument("--only-shared", action="store_true", help="skip the generated cases")
    arguments = parser.parse_args()
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(arguments.shared / "referee"))
    with tempfile.TemporaryDirectory() as scratch:
        referee = importlib.import_module("pipeline")
        bench = Bench(arguments.dovetail.resolve(), Path(scratch), referee)
        print("All steps are simulated. Means are geometric.\n")
        judge_shared_cases(bench, arguments.shared / "pipelines")
        if not arguments.only_shared:
            judge_varied_cases(bench)
            judge_large_cases(bench)
            judge_memory(bench, arguments.shared / "pipelines")
    return bench.verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
