#!/usr/bin/env python3
"""Score `dovetail schedule` on real graphs, beside PyTorch's OverlapScheduler.

SHARED holds the graphs with PyTorch's orders and scores, in graphs/, and the independent scorer,
referee/stage.py. Every step and peak below is that scorer's simulation of the order that dovetail
wrote, at default effort, on the graphs' own costs. The exit status is 1 if a target is missed.

PyTorch's steps are those of its recorded orders. Its CPU time is taken in this run, in turns with
dovetail's, so that target is judged only where PyTorch is installed.
"""

from __future__ import annotations

import argparse
import copy
import csv
import gzip
import importlib.metadata
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from _usage import Run, run_json
from _verdict import Judge, Verdict

PYTORCH_ORDERS = ("default", "roomy", "tuned")
COLLECTIVE_SCALES = (0.67, 1.0, 1.5)
NOISE_SEEDS = range(5)
TIMING_RUNS = 7
CONTENTION = ("--links", "shared", "--overlap-slowdown", "1.2")
LARGE_NODES = 1_000_000


@dataclass
class Bench:
    shared: Path
    dovetail: Path
    scratch: Path
    referee: Any
    verdict: Verdict = field(default_factory=Verdict)

    @property
    def order_path(self) -> Path:
        return self.scratch / "order.txt"

    def run(self, graph: Path, *flags: str) -> Run:
        outputs = "--order", self.order_path
        return run_json(self.dovetail, "schedule", graph, "--costs", "given", *outputs, *flags)


@dataclass
class Schedule:
    order: list[int]
    step_us: float
    peak_bytes: int
    own_bound_us: float


class Case:
    """One graph, with dovetail's schedules at each memory limit."""

    def __init__(self, bench: Bench, row: dict[str, str]) -> None:
        self.bench = bench
        self.name = row["graph"]
        self.baseline = {key: float(value) for key, value in row.items() if key != "graph"}
        self.path = bench.shared / "graphs" / f"{self.name}.json.gz"
        self.graph = bench.referee.load_graph(self.path)
        self.bound_us = self.baseline["lower_bound_us"]
        own_peak = int(row["original_peak_bytes"])
        self.tight = self.schedule(own_peak)
        self.roomy = self.schedule(own_peak * 5 // 4)
        self.matched = {
            label: self.schedule(int(row[f"{label}_peak_bytes"])) for label in PYTORCH_ORDERS
        }

    def schedule(self, limit_bytes: int) -> Schedule:
        referee = self.bench.referee
        report = self.bench.run(self.path, "--memory-limit", str(limit_bytes)).report
        names = referee.load_order(self.bench.order_path)
        score = referee.score(self.graph, names)
        if score["peak_bytes"] > limit_bytes:
            sys.exit(f"{self.name}: the peak {score['peak_bytes']} is over {limit_bytes}")
        if any(abs(report[figure] - value) > 0.002 for figure, value in score.items()):
            sys.exit(f"{self.name}: dovetail reports {report}, but the referee {score}")
        order = referee.check_order(self.graph, names)
        return Schedule(order, score["step_us"], score["peak_bytes"], report["lower_bound_us"])

    def against_pytorch(self) -> float:
        """The worst ratio of our step to PyTorch's, each time within PyTorch's peak."""
        return max(
            self.matched[label].step_us / self.baseline[f"{label}_step_us"]
            for label in PYTORCH_ORDERS
        )

    def with_wrong_costs(self, scale: float) -> tuple[float, float]:
        """Our steps over that of PyTorch's roomy order: with 25% more memory, and in its peak."""
        referee = self.bench.referee
        theirs = self.path.parent / "pytorch" / f"{self.name}.roomy.order.gz"
        orders = [
            referee.check_order(self.graph, referee.load_order(theirs)),
            self.roomy.order,
            self.matched["roomy"].order,
        ]
        steps = []
        for seed in NOISE_SEEDS:
            noise = random.Random(seed)
            wrong = copy.copy(self.graph)
            wrong.cost = [
                cost * noise.uniform(0.8, 1.2) * (scale if stream else 1)
                for cost, stream in zip(self.graph.cost, self.graph.stream, strict=True)
            ]
            steps.append([referee.step_time(wrong, order) for order in orders])
        pytorch, roomy, matched = (statistics.fmean(column) for column in zip(*steps, strict=True))
        return roomy / pytorch, matched / pytorch


def repeated_nodes(document: dict[str, Any], copies: int) -> Iterator[dict[str, Any]]:
    """The graph several times over, as consecutive microbatches with weights of their own."""
    nodes = document["nodes"]
    activations = {n["name"] for n in nodes if n["op"] == "input" and not n.get("keep")}
    for k in range(copies):
        for node in nodes:
            renamed = {**node, "name": f"m{k}_{node['name']}"}
            for key in ("inputs", "after"):
                if key in node:
                    renamed[key] = [f"m{k}_{name}" for name in node[key]]
            if k and not activations.isdisjoint(node.get("inputs", ())):
                renamed["after"] = [*renamed.get("after", ()), f"m{k - 1}_{nodes[-1]['name']}"]
            renamed["outputs"] = [
                {**out, "view_of": f"m{k}_{out['view_of']}"} if out and "view_of" in out else out
                for out in node.get("outputs", ())
            ]
            yield renamed


def write_repeated(source: Path, copies: int, target: Path) -> None:
    with gzip.open(source) as file:
        document = json.load(file)
    head = {key: value for key, value in document.items() if key != "nodes"}
    head["outputs"] = [f"m{k}_{name}" for k in range(copies) for name in document["outputs"]]
    with gzip.open(target, "wt", compresslevel=6) as text:
        text.write(json.dumps(head)[:-1] + ',"nodes":[')
        for index, node in enumerate(repeated_nodes(document, copies)):
            text.write(",\n" * bool(index) + json.dumps(node, separators=(",", ":")))
        text.write("]}")


def print_cases(cases: list[Case]) -> None:
    print(f"{'':<20} {'step / referee bound':^26} {'step / own':>10} {'peak used':>10}", end="")
    print(f" {'step /':>9}")
    print(f"{'graph':<20} {'PyTorch':>8} {'own peak':>8} {'+25%':>8} {'bound':>10}", end="")
    print(f" {'of +25%':>10} {'PyTorch':>9}")
    for case in cases:
        print(
            f"{case.name:<20} {case.baseline['default_step_us'] / case.bound_us:8.4f}",
            f"{case.tight.step_us / case.bound_us:8.4f} {case.roomy.step_us / case.bound_us:8.4f}",
            f"{case.roomy.step_us / case.roomy.own_bound_us:10.4f}",
            f"{case.roomy.peak_bytes / case.baseline['original_peak_bytes'] - 1:+10.1%}",
            f"{case.against_pytorch():9.6f}",
        )
    print()


def judge_quality(verdict: Verdict, cases: list[Case]) -> None:
    mean = statistics.geometric_mean
    worst = max(case.against_pytorch() for case in cases)
    verdict.at_most("Step / PyTorch's, within its peak: worst", worst, 1, "simulated")
    tight = mean(case.tight.step_us / case.bound_us for case in cases)
    verdict.at_most("Step / referee's bound, own peak: mean", tight, 1.02, "simulated")
    roomy = mean(case.roomy.step_us / case.bound_us for case in cases)
    verdict.at_most("Step / referee's bound, +25% memory: mean", roomy, 1.01, "simulated")
    gap = max(case.tight.step_us / case.tight.own_bound_us for case in cases)
    verdict.at_most("Step / own bound, own peak: worst", gap, 1.015, "simulated")
    gap = max(case.roomy.step_us / case.roomy.own_bound_us for case in cases)
    verdict.at_most("Step / own bound, +25% memory: worst", gap, 1.02, "simulated")
    for scale in COLLECTIVE_SCALES:
        columns = zip(*(case.with_wrong_costs(scale) for case in cases), strict=True)
        for memory, ratios in zip(("+25% memory", "its peak"), columns, strict=True):
            what = f"Wrong costs, collectives x{scale:g}: step / PyTorch's roomy, {memory}"
            verdict.at_most(what, mean(ratios), 1, "simulated")


def judge_contention(bench: Bench, cases: list[Case]) -> None:
    """The referee has no contention, so these steps are from dovetail's own simulator."""
    gains, gaps, times = [], [], []
    for case in cases:
        pairs = [(bench.run(case.path, *CONTENTION), bench.run(case.path)) for _ in range(3)]
        aware = pairs[0][0].report
        files = case.path, bench.order_path
        blind = run_json(bench.dovetail, "check", *files, "--costs", "given", *CONTENTION).report
        gains.append(aware["step_us"] / blind["step_us"])
        gaps.append(aware["step_us"] / aware["lower_bound_us"])
        times.append(statistics.median(contended.cpu_s / plain.cpu_s for contended, plain in pairs))
    targets: list[tuple[str, list[float], float, Judge]] = [
        ("step / that of the order made without", gains, 1, "simulated"),
        ("step / own bound", gaps, 1.05, "simulated"),
        ("CPU time / that without", times, 2, "measured"),
    ]
    for what, ratios, target, judge in targets:
        name = f"Contention: {what}: mean (worst {max(ratios):.3f})"
        bench.verdict.at_most(name, statistics.geometric_mean(ratios), target, judge)


def judge_scaling(bench: Bench, cases: list[Case]) -> None:
    larger = bench.scratch / "larger.json.gz"
    growths = []
    for case in cases:
        write_repeated(case.path, 10, larger)
        # In alternation, so that a change in the machine's speed touches both alike.
        growths.append(
            statistics.median(
                bench.run(larger).cpu_s / bench.run(case.path).cpu_s for _ in range(TIMING_RUNS)
            )
        )
    what = f"Time for ten times the nodes: worst (mean {statistics.geometric_mean(growths):.1f})"
    bench.verdict.at_most(what, max(growths), 15, "measured")

    case = max(cases, key=lambda case: case.baseline["nodes"])
    write_repeated(case.path, -(-LARGE_NODES // int(case.baseline["nodes"])), larger)
    run = bench.run(larger)
    what = f"MiB for {run.report['nodes']:,} nodes, in {run.cpu_s:.1f} s of CPU"
    bench.verdict.at_most(what, run.resident_bytes / 2**20, 1024, "measured")


def judge_speed(bench: Bench, cases: list[Case]) -> None:
    """dovetail's time includes starting and reading the file. PyTorch's is its scheduler's alone.

    The last column sets the step of PyTorch's order in this run against that of its recorded one.
    """
    what = "OverlapScheduler's CPU time / the whole command's: mean"
    if find_spec("torch") is None:
        bench.verdict.not_judged(what, f"{sys.executable} has no PyTorch")
        return
    from _rebuilt_graph import Rebuilt

    print(f"CPU time in ms, side by side with PyTorch {importlib.metadata.version('torch')}")
    print(f"{'graph':<20} {'dovetail':>9} {'PyTorch':>9} {'ratio':>7} {'its step / recorded':>20}")
    ratios = []
    for case in cases:
        rebuilt = Rebuilt(json.loads(gzip.decompress(case.path.read_bytes())))
        # PyTorch takes seconds, so it runs once, with dovetail's short runs on either side.
        ours = [bench.run(case.path).cpu_s for _ in range(TIMING_RUNS)]
        try:
            theirs_s, order = rebuilt.time_reordering()
        except RecursionError:  # a fault of PyTorch 2.14
            print(f"{case.name:<20} left out: PyTorch's scheduler recurses without end")
            continue
        ours += [bench.run(case.path).cpu_s for _ in range(TIMING_RUNS)]
        ours_s = statistics.median(ours)
        ratios.append(theirs_s / ours_s)
        step_us = bench.referee.score(case.graph, order)["step_us"]
        print(
            f"{case.name:<20} {ours_s * 1e3:9.1f} {theirs_s * 1e3:9.0f} {ratios[-1]:7.1f}",
            f"{step_us / case.baseline['default_step_us']:20.4f}",
            flush=True,
        )
    mean = statistics.geometric_mean(ratios)
    bench.verdict.at_least(f"{what} of {len(ratios)} graphs", mean, 100, "measured")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, metavar="SHARED")
    parser.add_argument("dovetail", type=Path, metavar="DOVETAIL", help="the built command")
    parser.add_argument("--no-scaling", action="store_true", help="skip the enlarged graphs")
    arguments = parser.parse_args()
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(arguments.shared / "referee"))
    with tempfile.TemporaryDirectory() as scratch:
        referee = importlib.import_module("stage")
        bench = Bench(arguments.shared, arguments.dovetail.resolve(), Path(scratch), referee)
        with (arguments.shared / "graphs" / "baseline.csv").open(newline="") as file:
            cases = [Case(bench, row) for row in csv.DictReader(file)]
        print("All steps are simulated. Means are geometric.\n")
        print_cases(cases)
        judge_quality(bench.verdict, cases)
        judge_contention(bench, cases)
        if not arguments.no_scaling:
            judge_scaling(bench, cases)
        # Last, because a child's peak memory counts its parent's, and PyTorch makes that large.
        judge_speed(bench, cases)
    return bench.verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
