#!/usr/bin/env python3
"""Give the settings of `dovetail layout` to Megatron-Core and torchtitan themselves.

Each must accept them, and what it makes of them must equal the layout. Settings that were spoiled
on purpose must be refused or found to differ. Both trainers are installed beside the dovetail
binary if they are missing. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import io
import logging
import multiprocessing
import subprocess
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from _usage import run_json
from _verdict import Verdict

Columns = dict[str, Any]

# Only what their configuration needs. Megatron-Core is published for Python 3.12 alone.
PACKAGES = {
    "megatron": [
        *("megatron-core==0.21.0", "einops==0.8.2"),
        *("--python-version=3.12", "--ignore-requires-python"),
    ],
    "torchtitan": [
        *("torchtitan==0.4.0", "spmd_types==0.3.1", "torch_remat==0.2.2"),
        *("torch_checkpointing==0.1.1", "attn-gym==0.0.17", "einops==0.8.2"),
    ],
}

SMALL = "llama3-8b --gpus 32 --seq-len 4096 --global-batch 64"
LARGE = "llama3-70b --gpus 128 --seq-len 4096 --global-batch 256"
EXPERTS = "qwen3-30b-a3b --gpus 64 --seq-len 4096 --global-batch 128"
LATENT = "deepseek-v2-lite --gpus 32 --seq-len 4096 --global-batch 64"
UNEVEN = "--pp 4 --virtual-stages 2 --first-stage-layers 1 --last-stage-layers 0"
# The first of each trainer gets every feature that SPOILED needs.
CASES = {
    "megatron": [
        f"{SMALL} --tp 2 --cp 1 {UNEVEN} --zero 1 --sequence-parallel --async-tp --recompute full",
        SMALL,
        LARGE,
        f"{EXPERTS} --virtual-stages 1,2",
        f"{LATENT} --virtual-stages 1,2",
        "deepseek-v3 --gpus 1024 --seq-len 4096 --global-batch 4096 --pp 16 --ep 64 --tp 1",
        "mixtral-8x7b --gpus 64 --seq-len 4096 --global-batch 128 --tp 2 --expert-tp 2 --ep 4 "
        "--pp 4 --virtual-stages 2",
        "--layers 40 --hidden 5120 --heads 40 --gated false --gpus 64 --seq-len 2048 "
        "--global-batch 256 --precision fp16",
        "qwen3-4b --gpus 16 --seq-len 4096 --global-batch 64 --pp 2 --virtual-stages 3 "
        "--precision fp8",
        f"{LARGE} --tp 16 --pp 2 --virtual-stages 2 --recompute-layers 3",
        f"{LARGE} --tp 8 --pp 8 --virtual-stages 1 --first-stage-layers 0 --last-stage-layers 9",
        f"{SMALL} --tp 4 --cp 2 --cp-exchange ring --attention flash2 --reduce-precision bf16",
        f"{SMALL} --tp 2 --cp 4 --cp-exchange all-to-all --loss eager",
        f"{SMALL} --tp 8 --recompute attention --attention unfused",
        f"{SMALL} --tp 4 --pp 1 --cp 1 --zero 1 --dp-shard 4 --dp-replicate 2",
        f"{SMALL} --tp 1 --pp 1 --cp 1 --zero 3 --dp-shard 8 --dp-replicate 4",
        f"{SMALL} --tp 2 --pp 1 --zero 2 --reduce-precision bf16",
        f"{SMALL} --tp 8 --zero 0 --optimizer momentum --precision fp16 --reduce-precision fp32",
        f"{SMALL} --tp 8 --zero 0 --optimizer sgd",
        f"{EXPERTS} --tp 2 --expert-tp 1 --ep 16 --pp 2 --cp 1 --zero 1",
        f"{EXPERTS} --tp 1 --ep 8 --pp 2 --cp 1 --zero 1 --dp-shard 16 --dp-replicate 2",
    ],
    "torchtitan": [
        f"{SMALL} --tp 2 --cp 1 {UNEVEN} --schedule 1f1b --async-tp --recompute full",
        SMALL,
        LARGE,
        EXPERTS,
        LATENT,
        f"{SMALL} --pp 4 --virtual-stages 1 --schedule 1f1b --first-stage-layers 0",
        f"{SMALL} --pp 2 --virtual-stages 1 --schedule gpipe --recompute full",
        f"{SMALL} --pp 2 --virtual-stages 4 --schedule gpipe --recompute full --loss fused",
        "llama3-8b --gpus 16 --seq-len 4096 --global-batch 10 --tp 4 --cp 1 --pp 4 "
        "--virtual-stages 2 --schedule 1f1b --microbatch 1",
        f"{SMALL} --tp 2 --cp 2 --cp-exchange all-to-all --kernels fused --loss eager",
        f"{SMALL} --tp 4 --pp 1 --sequence-parallel false --zero 2 --reduce-precision bf16",
        f"{SMALL} --tp 1 --pp 1 --cp 1 --dp-shard 8 --dp-replicate 4 --kernels fused",
        f"{SMALL} --tp 8 --pp 1 --cp 1 --zero 0",
        f"{EXPERTS} --tp 2 --expert-tp 1 --ep 8 --pp 2 --cp 1",
        f"{LATENT} --tp 1 --ep 8 --pp 1 --cp 2 --cp-exchange all-to-all",
    ],
}
# Each replaces a part of the first case's settings.
SPOILED = {
    "megatron": [
        ("--bf16", "--bfloat16"),
        ("--sequence-parallel", ""),
        ("--recompute-granularity full", "--recompute-granularity selective"),
        ("Et|", "Et*2|"),
        ("Et|", "E|t"),
        ("--use-distributed-optimizer", "--use-megatron-fsdp"),
        ("--tp-comm-overlap", ""),
        ("--global-batch-size 64", "--global-batch-size 128"),
    ],
    "torchtitan": [
        ("num_pp_microbatches", "pipeline_parallel_microbatches"),
        ("Interleaved1F1B", "interleaved-1f1b"),
        ("Interleaved1F1B", "LoopedBFS"),
        ("tensor_parallel_degree=2", "tensor_parallel_degree=4"),
        ('"lm_head"', '"output"'),
        ('"layers.7"', '"layers.6"'),
        ("FullActivationRematConfig()", "None"),
    ],
}


def import_parser(trainer: str, build: Path) -> str:
    folder = build / "trainers" / PACKAGES[trainer][0].replace("==", "-")
    if not folder.exists():
        options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"]
        install = [sys.executable, "-m", "pip", "install", *options, f"--target={folder}"]
        subprocess.run([*install, *PACKAGES[trainer]], check=True)
    sys.path.insert(0, str(folder))
    return importlib.import_module(f"_{trainer}_parser").__name__


def find_layouts(dovetail: Path, trainer: str, case: str, *options: str | Path) -> list[Columns]:
    command = [*case.split(), "--device", "H100", "--trainer", trainer, *options]
    layouts: list[Columns] = run_json(dovetail, "layout", *command).report["layouts"]
    return layouts


def expected_columns(run: Columns) -> Columns:
    data_ranks = run["dp_shard"] * run["dp_replicate"]
    shards = (run["dp_shard"] if run["dp_shard"] > 1 else data_ranks) * run["cp"]
    return run | {"data_ranks": data_ranks, "shards": shards if run["zero"] else 1}


def stages_agree(run: Columns, stages: list[list[int]]) -> bool:
    """All layers are in order, the ends have what the layout says, and the rest are even."""
    counts = [len(stage) for stage in stages]
    for end, column in ((0, "first_stage_layers"), (-1, "last_stage_layers")):
        if run["pp"] > 1 and run[column] is not None and counts.pop(end) != run[column]:
            return False
    is_even = max(counts, default=0) - min(counts, default=0) <= 1
    return is_even and [layer for stage in stages for layer in stage] == [*range(run["layers"])]


def read_back(parser: str, run: Columns, settings: Columns) -> str | None:
    """The trainer's refusal, or a column that it reads otherwise. A set is any of its members."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            found = sys.modules[parser].read(run, settings)
    except SystemExit:
        return f"refused: {printed.getvalue().splitlines()[-1]}"
    except Exception as error:
        place = Path(traceback.extract_tb(error.__traceback__)[-1].filename).name
        return f"refused in {place}: {error!r}"
    if not stages_agree(run, stages := found.pop("stages")):
        return f"differs: the stages have {stages}"
    for column, value in found.items():
        wanted = expected_columns(run)[column]
        if wanted not in (value if isinstance(value, set) else [value]):
            return f"differs: {column} is {value}, not {wanted}"
    return None


def find_fault(parser: str, run: Columns, settings: Columns) -> str | None:
    """Both trainers keep their process groups in global state, so each run gets a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(read_back, parser, run, settings).result()


def judge(trainer: str, dovetail: Path, schedule: Path, verdict: Verdict) -> None:
    parser = import_parser(trainer, dovetail.parent)
    with_file = ["--schedule-file", str(schedule)] * (trainer == "torchtitan")
    results = []
    for case in reversed(CASES[trainer]):
        layouts = find_layouts(dovetail, trainer, case, "--top", "2", *with_file)
        faults = [find_fault(parser, layout, layout["settings"]) for layout in layouts]
        faults = faults or ["no layout fits"]
        print(f"{trainer}: {case}: {'; '.join(fault or 'equal' for fault in faults)}")
        results += [fault is None for fault in faults]
    verdict.all_hold(f"{trainer}: layouts accepted, and read back equal", results, "measured")

    results, settings = [], layouts[0]["settings"]
    for old, new in SPOILED[trainer]:
        spoiled = settings | {"text": settings["text"].replace(old, new)}
        spoiled["arguments"] = " ".join(settings["arguments"]).replace(old, new).split()
        fault = find_fault(parser, layouts[0], spoiled)
        print(f"{trainer}: with '{new}' for '{old}': {(fault or 'NOT NOTICED')[:150]}")
        results.append(fault is not None and faults[0] is None)
    verdict.all_hold(f"{trainer}: spoiled settings noticed", results, "measured")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="not read; `make bench` gives it to all")
    parser.add_argument("dovetail", type=Path)
    parser.add_argument("--trainer", choices=PACKAGES, help="only this one")
    arguments = parser.parse_args()
    if not arguments.trainer:
        # PyTorch looks for a trainer's packages only as it is imported, so each needs a process.
        commands = [[sys.executable, "-B", *sys.argv, f"--trainer={name}"] for name in PACKAGES]
        return max(subprocess.run(command, check=False).returncode for command in commands)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    verdict = Verdict()
    with tempfile.TemporaryDirectory() as folder:
        schedule = Path(folder) / 'a "schedule\'s" \\ file.csv'
        if importlib.util.find_spec("torch"):
            judge(arguments.trainer, arguments.dovetail, schedule, verdict)
        else:
            verdict.not_judged(arguments.trainer, "PyTorch is not installed")
    return verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
