#!/usr/bin/env python3
"""Time `costs get`, `costs top` and `schedule` with a million measurements stored.

The measurements are generated, in three ways that strain different tables. SHARED holds the graphs
to schedule, in graphs/. Times are the whole command's, on the clock, with a warm file cache. The
exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from _usage import run_json
from _verdict import Verdict

Writer = Callable[[Path, random.Random], None]

MEASUREMENTS = 1_000_000
RANKS = 64
TIMING_RUNS = 9
QUERY_TARGET_MS = 100
SCHEDULE_TARGET = 2
GROWTH_TARGET = 1.5
DEVICE = "NVIDIA H100 80GB HBM3"
SIZES = (1024, 2048, 4096, 6144, 8192, 14336, 16384)
CALL = (
    '{"ph":"X","cat":"cpu_op","name":"%s","pid":1,"tid":1,"ts":%d,"dur":8,"args":{%s}},\n'
    '{"ph":"X","cat":"cuda_runtime","name":"cudaLaunchKernel","pid":1,"tid":1,"ts":%d,"dur":2,'
    '"args":{"correlation":%d}},\n'
    '{"ph":"X","cat":"kernel","name":"%s","pid":0,"tid":7,"ts":%d,"dur":%.3f,'
    '"args":{"device":0,"correlation":%d}}'
)


def matmul_us(rng: random.Random, m: int, n: int, k: int) -> float:
    return (4 + 2 * m * n * k / 650e6) * rng.uniform(0.97, 1.03)


def write_job(folder: Path, rng: random.Random) -> None:
    """Traces of 64 ranks: 343 shapes, 300 kernels, and a collective in every 20 calls."""
    shapes = [[rng.choice(SIZES) for _ in "mnk"] for _ in range(MEASUREMENTS // RANKS)]
    for rank in range(RANKS):
        calls = []
        for number, (m, n, k) in enumerate(shapes, 1):
            at = 1_700_000_000_000_000 + 20_000 * number
            name, kernel, time_us = "aten::mm", f"gemm_{number % 300}", matmul_us(rng, m, n, k)
            args = f'"Input Dims":[[{m},{k}],[{k},{n}]],'
            args += '"Input type":["c10::BFloat16","c10::BFloat16"]'
            if number % 20 == 0:
                name, kernel, time_us = "record_param_comms", "ncclKernel", 60 + m * n / 1e5
                args = f'"Collective name":"allreduce","In msg nelems":{m * n},"dtype":"Float",'
                args += f'"Group size":{RANKS},"Process Group Name":"0"'
            calls.append(CALL % (name, at, args, at + 2, number, kernel, at + 9, time_us, number))
        (folder / f"rank{rank}.json").write_text(
            f'{{"deviceProperties":[{{"id":0,"name":"{DEVICE}"}}],'
            f'"distributedInfo":{{"rank":{rank},"world_size":{RANKS}}},'
            f'"traceEvents":[{",".join(calls)}]}}'
        )


def write_matmuls(folder: Path, rng: random.Random) -> None:
    lines = ["device,dtype,m,n,k,time_us"]
    for number in range(MEASUREMENTS):
        m, n, k = (128 * (1 + number // 100**axis % 100) for axis in range(3))
        lines.append(f"{DEVICE},bf16,{m},{n},{k},{matmul_us(rng, m, n, k):.3f}")
    (folder / "matmuls.csv").write_text("\n".join(lines) + "\n")


def write_collectives(folder: Path, rng: random.Random) -> None:
    lines = ["device,collective,ranks,hosts,bytes,dtype,time_us"]
    for number in range(MEASUREMENTS):
        name = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")[number % 4]
        hosts = 2 ** (number // 4 % 5)
        size = 16384 * (1 + number // 20)
        time_us = (20 * hosts + size / 300e3) * rng.uniform(0.97, 1.03)
        lines.append(f"{DEVICE},{name},{8 * hosts},{hosts},{size},bf16,{time_us:.3f}")
    (folder / "collectives.csv").write_text("\n".join(lines) + "\n")


def wall_ms(command: list[str]) -> float:
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"failed: {' '.join(command)}\n{result.stderr}")
    return 1e3 * (time.perf_counter() - start)


def schedule_ratio(dovetail: str, graph: Path, database: str) -> float:
    """The two are timed in turn, so that a change in the machine's speed touches both."""
    command = [dovetail, "schedule", str(graph), "--costs", "model", "--device", "H100", "--db"]
    pairs = [
        (wall_ms([*command, database]), wall_ms([*command, "none"])) for _ in range(TIMING_RUNS)
    ]
    return statistics.median(with_it / without for with_it, without in pairs)


def measure(verdict: Verdict, dovetail: str, graphs: list[Path], title: str, write: Writer) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, database = Path(scratch, "in"), Path(scratch, "costs.db")
        folder.mkdir()
        write(folder, random.Random(0))
        flags = ["--db", str(database)]
        import_s = wall_ms([dovetail, "import", str(folder), *flags]) / 1e3
        size_mib = database.stat().st_size / 2**20
        print(f"{title}: imported in {import_s:.1f} s into {size_mib:.0f} MiB", flush=True)
        for query in (
            "get aten.mm 4096x1024 1024x2048 --dtype bf16",
            "get aten.mm 4000x1000 1000x2000 --dtype bf16",
            "get all_reduce --bytes 64MiB --ranks 64",
            "top",
            "top --by kernel",
            "top --by collective",
        ):
            command = [dovetail, "costs", *query.split(), *flags]
            time_ms = statistics.median(wall_ms(command) for _ in range(TIMING_RUNS))
            verdict.at_most(f"{title}: {query}, ms", time_ms, QUERY_TARGET_MS, "measured")
        worst = max(schedule_ratio(dovetail, graph, str(database)) for graph in graphs)
        what = f"{title}: schedule, with / without, worst graph"
        verdict.at_most(what, worst, SCHEDULE_TARGET, "measured")


def measure_growth(verdict: Verdict, dovetail: str) -> None:
    """Each rank imports its own trace, as `trace_handler` has it. Times are CPU times."""
    with tempfile.TemporaryDirectory() as scratch:
        write_job(Path(scratch), random.Random(0))
        command = [dovetail, "import", "--db", f"{scratch}/costs.db"]
        times_ms = [
            1e3 * run_json(*command, f"{scratch}/rank{rank}.json", takes_database=False).cpu_s
            for rank in range(RANKS)
        ]
    early_ms, late_ms = statistics.median(times_ms[8:16]), statistics.median(times_ms[-8:])
    print(f"One more rank: {early_ms:.0f} ms for ranks 8 to 15, {late_ms:.0f} ms for the last 8")
    verdict.at_most("One more rank, late / early", late_ms / early_ms, GROWTH_TARGET, "measured")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("dovetail", type=Path)
    args = parser.parse_args()
    graphs = sorted((args.shared / "graphs").glob("*.json.gz"))
    if not graphs:
        sys.exit(f"{args.shared} holds no graphs")
    verdict = Verdict()
    for title, write in (
        (f"Traces of {RANKS} ranks", write_job),
        ("Matmuls, all different", write_matmuls),
        ("Collectives, all different", write_collectives),
    ):
        measure(verdict, str(args.dovetail.resolve()), graphs, title, write)
    measure_growth(verdict, str(args.dovetail.resolve()))
    return verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
