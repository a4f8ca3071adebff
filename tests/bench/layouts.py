#!/usr/bin/env python3
"""Time `dovetail layout` at full size, and compare its best with `predict` on every layout.

SHARED holds runs/runs.csv, whose measured runs show which differences a prediction can rank. The
exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import csv
import itertools
import math
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from _usage import run_json
from _verdict import Verdict

Row = dict[str, str | int]

LARGE_JOBS = [
    ("llama3-70b --gpus 512 --device H100 --seq-len 8192 --global-batch 1024", 5),
    ("llama3-405b --gpus 16384 --device H100 --seq-len 8192 --global-batch 2048", 30),
    ("deepseek-v3 --gpus 2048 --device H100 --seq-len 4096 --global-batch 15360", 30),
]
RESOLUTION = 1.05  # below which `layout` calls two layouts indistinguishable


class Space(NamedTuple):
    model: str
    layers: int
    gpus: int
    batch: int
    fixed: str
    lists: dict[str, list[str | int]]
    memories_gb: list[int]


SPACES = [
    Space(
        *("llama3-8b", 6, 4, 8, "--framework megatron --cp 1 --zero 1 --overlap-param-gather"),
        {"tp": [1, 2, 4], "microbatch": [1, 2], "recompute": ["none", "attention", "full"]},
        [80, 24, 16, 13],
    ),
    Space(
        *("llama3-8b", 4, 8, 16, "--gpus-per-host 4 --kernels compiled --zero 3 --microbatch 1"),
        {"tp": [1, 2], "cp": [1, 2], "recompute": ["none", "selective-op", "selective-layer"]},
        [80, 16, 10],
    ),
    Space(
        *("mixtral-8x7b", 4, 8, 8, "--framework megatron --cp 1 --zero 1 --microbatch 1"),
        {"tp": [1, 2], "ep": [1, 2, 4, 8], "recompute": ["none", "full"]},
        [80, 18, 16],
    ),
]


def predict(dovetail: Path, rows: list[Row], flags: list[str]) -> list[dict[str, str]]:
    with tempfile.NamedTemporaryFile("w", newline="", suffix=".csv") as table:
        writer = csv.DictWriter(table, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        table.flush()
        command = [str(dovetail), "predict", "--table", table.name, *flags, "--csv", "--db", "none"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return list(csv.DictReader(result.stdout.splitlines()))


def stages(space: Space, pp: int, microbatches: int) -> Iterator[Row]:
    """Every schedule, number of virtual stages, and division of the layers."""
    if pp == 1:
        yield {
            "schedule": "",
            "virtual_stages": 1,
            "first_stage_layers": "",
            "last_stage_layers": "",
        }
        return
    ends = itertools.product(range(space.layers + 1), repeat=2)
    chunks = range(1, (space.layers + 2) // pp + 1)
    for schedule, virtual, (first, last) in itertools.product(("1f1b", "gpipe"), chunks, ends):
        middles, rest = pp * virtual - 2, space.layers - first - last
        rounds = pp if "megatron" in space.fixed else max(microbatches // pp, 1)
        if schedule == "1f1b" and virtual > 1 and microbatches % rounds:
            continue
        if rest >= middles if middles else rest == 0:
            ends_row: Row = {"first_stage_layers": first, "last_stage_layers": last}
            yield {"schedule": schedule, "virtual_stages": virtual, **ends_row}


def every_layout(space: Space) -> Iterator[Row]:
    for values in itertools.product(*space.lists.values()):
        row = dict(zip(space.lists, values, strict=True))
        tp, cp, ep, size = (int(row.get(name, 1)) for name in ("tp", "cp", "ep", "microbatch"))
        for pp in (count for count in (1, 2, 4, 8) if space.gpus % (tp * cp * count) == 0):
            ranks = space.gpus // (tp * cp * pp)
            if space.batch % (ranks * size):
                continue
            expert_tps = [it for it in {tp, 1 if ep > 1 else tp} if ranks * cp * tp // it % ep == 0]
            counts = ["", *range(1, space.layers)] if row["recompute"] == "full" else [""]
            stagings = stages(space, pp, space.batch // (ranks * size))
            for expert_tp, count, staging in itertools.product(expert_tps, counts, stagings):
                more = {"pp": pp, "dp_shard": ranks, "expert_tp": expert_tp}
                yield {**row, **more, "recompute_layers": count, **staging}


def judge_space(dovetail: Path, space: Space) -> Iterator[bool]:
    flags = [space.model, f"--layers={space.layers}", f"--gpus={space.gpus}", "--seq-len=4096"]
    flags += [f"--global-batch={space.batch}", *space.fixed.split()]
    flags += ["--dp-replicate=1", "--sequence-parallel", "--cp-exchange=ring"]
    flags += [] if "overlap" in space.fixed else ["--overlap-grad-reduce=0"]
    lists = [f"--{name}={','.join(map(str, values))}" for name, values in space.lists.items()]
    rows = list(every_layout(space))
    for memory_gb in space.memories_gb:
        memory = f"--memory-gb={memory_gb}"
        every = predict(dovetail, rows, [*flags, memory])
        steps = [float(it["predicted_step_s"]) for it in every if it["predicted_fits"] == "true"]
        found = run_json(dovetail, "layout", *flags, *lists, memory, "--trainer=none").report
        best = found["layouts"][0]["predicted_step_s"] if found["layouts"] else None
        print(
            f"{space.model}, {memory_gb} GB: {len(steps)} of {len(rows)} layouts fit, the best in "
            f"{min(steps, default=None)} s; the search gives {best} s"
        )
        yield best == min(steps, default=None)


def rankings(args: argparse.Namespace) -> dict[bool, list[bool]]:
    """For pairs of layouts of one job: was the one that is predicted faster measured faster?"""
    with (args.shared / "runs" / "runs.csv").open(newline="") as file:
        rows = predict(args.dovetail, list(csv.DictReader(file)), [])
    same = (
        "source layers hidden ffn experts device memory_gb power_w gpus seq_len precision kernels"
    )
    jobs = defaultdict(list)
    for row in rows:
        times = (
            float(row[name]) / int(row["global_batch"]) for name in ("predicted_step_s", "step_s")
        )
        jobs[tuple(row[name] for name in [*same.split(), "attention"])].append(tuple(times))
    by_distance: dict[bool, list[bool]] = {False: [], True: []}
    for a, b in (pair for job in jobs.values() for pair in itertools.combinations(job, 2)):
        predicted, measured = math.log(a[0] / b[0]), math.log(a[1] / b[1])
        by_distance[abs(predicted) >= math.log(RESOLUTION)].append(predicted * measured > 0)
    return by_distance


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, metavar="SHARED")
    parser.add_argument("dovetail", type=lambda path: Path(path).resolve(), metavar="DOVETAIL")
    args = parser.parse_args()
    verdict = Verdict()
    for (job, most_s), framework in itertools.product(LARGE_JOBS, ("megatron", "torchtitan")):
        run = run_json(args.dovetail, "layout", *job.split(), "--framework", framework)
        name, best = f"{job.split()[0]}, {framework}", run.report["layouts"][0]
        print(
            f"{name}: {run.cpu_s:.1f} s, {run.resident_bytes >> 20} MiB, "
            f"{run.report['predictions']} predictions; MFU {best['predicted_mfu']:.1%}"
        )
        is_whole = not any("search stopped" in note for note in run.report["notes"])
        verdict.at_most(f"CPU s, {name}", run.cpu_s if is_whole else math.inf, most_s, "measured")
    checks = [is_equal for space in SPACES for is_equal in judge_space(args.dovetail, space)]
    verdict.all_hold("the best equals that of all layouts", checks, "simulated")

    pairs = rankings(args)
    for is_apart, words in ((False, "within 5%"), (True, "further apart")):
        print(f"Pairs {words}: {sum(pairs[is_apart])} of {len(pairs[is_apart])} in the right order")
    right = 100 * sum(pairs[True]) / len(pairs[True])
    verdict.at_least("pairs 5% apart in the measured order, %", right, 90, "measured")
    return verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
