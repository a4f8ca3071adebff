#!/usr/bin/env python3
"""Check that `dovetail schedule` has no cliff under tight memory.

Each graph is scheduled at 15 limits, from the least that fits to 25% over the input's peak. They
lie closer together at the tight end. The graphs are those in SHARED/graphs, the HSDP step in
SHARED/failing/search, and generated ones. All steps are dovetail's own simulation, on the graphs'
own costs. The exit status is 1 if a target is missed.

Effort 100 takes seconds. It is left out where the lower bound shows that it cannot gain 2%, unless
--all is given.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

from _sharded_graphs import Shape, sharded_graph
from _usage import run_json
from _verdict import Verdict

LIMITS = 15
MOST_GAIN = 1.02
SHAPES = {
    "hsdp": Shape(),
    "hsdp_saved": Shape(recomputes=False),
    "hsdp_kept": Shape(regathers=False, clips=False),
    "hsdp_bw": Shape(part="backward", clips=False),
    "hsdp_ep_bw": Shape(inner="ep", part="backward", recomputes=False, clips=False),
    "fsdp": Shape(replicates=False, clips=False),
    "fsdp_tp_bw": Shape(replicates=False, inner="tp", part="backward", recomputes=False),
    "fsdp_tp_fw": Shape(replicates=False, inner="tp", part="forward", recomputes=False),
}
Report = dict[str, Any]


@dataclass
class Point:
    limit_bytes: int
    default: Report
    thorough: Report | None

    @property
    def gap(self) -> float:
        return float(self.default["step_us"] / self.default["lower_bound_us"])

    @property
    def gain(self) -> float:
        """The default step over that of effort 100, or a figure that this cannot exceed."""
        if self.thorough is None:
            return self.gap
        return float(self.default["step_us"] / self.thorough["step_us"])


class Case:
    def __init__(self, dovetail: Path, graph: Path, runs_all: bool) -> None:
        self.name = graph.name.split(".")[0]
        self.command: list[str | Path] = [dovetail, "schedule", graph, "--costs", "given"]
        self.own_peak = run_json(*self.command, "--effort", "0").report["original_peak_bytes"]
        least = self.least_limit()
        span = self.own_peak * 5 // 4 - least
        self.points = [
            self.point(least + int(span * (k / (LIMITS - 1)) ** 1.5), runs_all)
            for k in range(LIMITS)
        ]

    def least_limit(self) -> int:
        command = [*self.command, "--db", "none", "--memory-limit", "0"]
        refusal = subprocess.run(command, capture_output=True, text=True, check=False).stderr
        found = re.search(r"smallest\s+peak\s+found\s+is\s+(\d+)", refusal)
        if not found:
            sys.exit(f"{self.name}: a limit of 0 was not refused with a peak: {refusal}")
        return int(found[1])

    def point(self, limit_bytes: int, runs_all: bool) -> Point:
        command = [*self.command, "--memory-limit", str(limit_bytes)]
        point = Point(limit_bytes, run_json(*command).report, None)
        if runs_all or point.gap > MOST_GAIN:
            point.thorough = run_json(*command, "--effort", "100").report
        return point

    def worst_rise(self) -> float:
        steps = [float(point.default["step_us"]) for point in self.points]
        return max(higher / lower for lower, higher in combinations_with_replacement(steps, 2))

    def best_within(self, limit_bytes: int) -> float:
        """The shortest step that any run found in so much memory."""
        reports = [r for point in self.points for r in (point.default, point.thorough) if r]
        return min(float(r["step_us"]) for r in reports if r["peak_bytes"] <= limit_bytes)

    def bounds_hold(self) -> Iterator[bool]:
        for point in self.points:
            yield point.default["lower_bound_us"] <= self.best_within(point.limit_bytes)

    def advice_holds(self) -> Iterator[bool]:
        for point in self.points:
            if point.default["limited_by"] == "memory":
                yield point.default["step_with_more_memory_us"] < self.best_within(
                    point.limit_bytes
                )


def graphs(shared: Path, scratch: Path, seeds: range) -> Iterator[Path]:
    yield from sorted((shared / "graphs").glob("*.json.gz"))
    yield shared / "failing" / "search" / "hsdp.json.gz"
    for number, (name, shape) in enumerate(SHAPES.items()):
        for seed in seeds:
            path = scratch / f"{name}_{seed}.json"
            path.write_text(json.dumps(sharded_graph(shape, seed * len(SHAPES) + number)))
            yield path


def print_case(case: Case) -> None:
    points = case.points
    gains = [point.gain for point in points if point.thorough]
    print(
        f"{case.name:<20} {points[0].limit_bytes / case.own_peak - 1:+7.1%}",
        f"{points[0].gap:8.4f} {points[-1].gap:8.4f}",
        f"{max(gains):12.4f}" if gains else f"{'not run':>12}",
        f"{case.worst_rise():12.4f}",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, metavar="SHARED")
    parser.add_argument("dovetail", type=Path, metavar="DOVETAIL", help="the built command")
    parser.add_argument("--seeds", type=int, default=1, help="generated graphs of each shape")
    parser.add_argument("--all", action="store_true", help="run effort 100 at every limit")
    arguments = parser.parse_args()
    print(f"{'':<20} {'least':>7} {'step / bound':^17} {'step / that':>12} {'step / that':>12}")
    print(f"{'graph':<20} {'limit':>7} {'there':>8} {'at +25%':>8} {'of effort 100':>12}", end="")
    print(f" {'with less':>11}")
    cases = []
    with tempfile.TemporaryDirectory() as scratch:
        for graph in graphs(arguments.shared, Path(scratch), range(arguments.seeds)):
            cases.append(Case(arguments.dovetail.resolve(), graph, arguments.all))
            print_case(cases[-1])
    verdict = Verdict()
    gain = max(point.gain for case in cases for point in case.points)
    verdict.at_most("Step / that of effort 100, or the bound: worst", gain, MOST_GAIN, "simulated")
    rise = max(case.worst_rise() for case in cases)
    verdict.at_most("Step / that with a lower limit: worst", rise, 1.005, "simulated")
    bounds = (holds for case in cases for holds in case.bounds_hold())
    verdict.all_hold("No order that fits beats the bound", bounds, "simulated")
    advice = (holds for case in cases for holds in case.advice_holds())
    verdict.all_hold("No order that fits matches the advice on memory", advice, "simulated")
    return verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
