"""Runs settings in one of torchtitan's recipes, builds a rank as its trainer does, and reads back
the run. The model is on the meta device, the process group is fake, and no data is loaded.
"""

from __future__ import annotations

import csv
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, cast
from unittest import mock

import torch
import torch.distributed as dist


class StandIn(type):
    """A class in which every public name is another such class."""

    def __getattr__(cls, name: str) -> StandIn:
        if name.startswith("_"):
            raise AttributeError(name)
        return StandIn(name, (), {"__init__": lambda *_, **__: None})

    def __getitem__(cls, _: Any) -> StandIn:
        return cls


# These serve only the data and the logs.
for absent in (
    *("grain", "grain.python", "datasets", "datasets.distributed"),
    *("renderers", "renderers.configs", "torch.utils.tensorboard"),
):
    sys.modules[absent] = cast(ModuleType, StandIn(absent, (), {"__path__": [], "__spec__": None}))

with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
    from torchtitan.distributed import pipeline_parallel
    from torchtitan.distributed.fsdp import get_fsdp_reshard_after_forward_policy
    from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext
    from torchtitan.models.common.attention.cp_attention import Ulysses
    from torchtitan.models.common.linear.async_linear import AsyncColumnParallelLinear
    from torchtitan_recipes.models.llama3 import llama3_70b

Columns = dict[str, Any]
FLAVORS = {
    "llama3-8b": ("llama3", "8B"),
    "llama3-70b": ("llama3", "70B"),
    "qwen3-30b-a3b": ("qwen3", "30B-A3B"),
    "deepseek-v2-lite": ("deepseek_v3", "16B"),
    "deepseek-v3": ("deepseek_v3", "671B"),
}
SCHEDULES = {"1F1B": "1f1b", "Interleaved1F1B": "1f1b", "GPipe": "gpipe", "LoopedBFS": "gpipe"}
NAME_OF_TYPE = {"float32": "fp32", "bfloat16": "bf16"}


def configure(run: Columns, text: str) -> Any:
    """The recipe has tensor parallelism, checkpointing and a chunked loss, which must all go."""
    family, flavor = FLAVORS[run["model"]]
    build = importlib.import_module(f"torchtitan.models.{family}").build_model_config
    names = {"config": llama3_70b(), "flavor": flavor, "build_model_config": build}
    exec(text, names)
    names["config"].__post_init__()
    return names["config"]


def read_stages(model: Any, names: list[list[str]] | None) -> list[list[int]]:
    """Every parameter must be on one stage, and the embedding and the head on the two ends."""
    if names is None:
        return [list(map(int, model.layers))]
    modules = [name for stage in names for name in stage]
    for name in modules:
        model.get_submodule(name)
    for parameter, _ in model.named_parameters():
        assert sum(parameter.startswith(f"{name}.") for name in modules) == 1, parameter
    assert names[0][0] == "tok_embeddings" and names[-1][-2:] == ["norm", "lm_head"]
    return [[int(n.split(".")[1]) for n in stage if n.startswith("layers.")] for stage in names]


def computations(row: list[Any]) -> list[str]:
    return [str(action) for action in row if action and action.computation_type.value in ("F", "B")]


def turns(row: list[str]) -> list[str]:
    """Microbatches are alike, and PyTorch's schedules take them in several orders."""
    return [action.rstrip("0123456789") for action in row]


def check_schedule_file(config: Any, loaded: Any) -> None:
    """PyTorch's loader took the file, which must give the order of the schedule that is named."""
    parallelism = config.parallelism
    rows = list(csv.reader(Path(parallelism.pipeline_parallel_schedule_csv).read_text().split()))
    parallelism.pipeline_parallel_schedule_csv = ""
    named = pipeline_parallel._build_pipeline_schedule(
        parallelism=parallelism,
        num_microbatches=parallelism.num_pp_microbatches,
        stages=loaded._stages,
        loss_fn=mock.Mock(),
    )
    assert len(rows) == parallelism.pipeline_parallel_degree
    for rank, row in enumerate(rows):
        assert computations(loaded.pipeline_order_with_comms[rank]) == row
        assert turns(computations(named.pipeline_order[rank])) == turns(row), f"on rank {rank}"


def build_rank(config: Any, gpus: int) -> Columns:
    parallelism = config.parallelism
    context = ParallelismContext.from_config(parallelism, DistributedTopology(gpus), dump_folder="")
    with context.activate_spmd(), torch.device("meta"):
        model = config.model.build()
    stages = read_stages(model, parallelism.pipeline_parallel_module_fqns_per_model_part)
    given = {
        "parallelism_context": context,
        "training": config.training,
        "parallelism": parallelism,
        "activation_remat": config.activation_remat,
        "local_compile_regions": config.model.local_compile_regions,
        "dump_folder": "",
    }
    if context.pp_enabled:
        schedule, *_ = model.pipeline(
            device=torch.device("meta"),
            model_config=config.model,
            loss_fn=config.loss.build(),
            **given,
        )
        if parallelism.pipeline_parallel_schedule_csv:
            check_schedule_file(config, schedule)
    else:
        model.parallelize(**given)
    found = {
        name: getattr(context, name) for name in ("dp_shard", "dp_replicate", "tp", "cp", "pp")
    }
    return found | {"ep": context.ep, "stages": stages, "virtual_stages": len(stages) // context.pp}


def read_step(config: Any, data_ranks: int) -> Columns:
    training, regions = config.training, config.model.local_compile_regions
    microbatch = training.num_tokens_per_microbatch_per_dp_rank / training.max_context_length
    global_batch = training.num_tokens_per_train_step / training.max_context_length
    if config.parallelism.pipeline_parallel_degree > 1:
        assert global_batch == microbatch * config.parallelism.num_pp_microbatches * data_ranks
    assert type(config.loss).__qualname__ == "CrossEntropyLoss.Config"
    policy = type(config.activation_remat).__name__
    return {
        "seq_len": training.max_context_length,
        "microbatch": microbatch,
        "global_batch": global_batch,
        "recompute": {"NoneType": "none", "FullActivationRematConfig": "full"}[policy],
        "kernels": "fused" if set(regions) - {"loss"} else "eager",
        "loss": "fused" if "loss" in regions else "eager",
        "precision": NAME_OF_TYPE[training.mixed_precision_param],
        "reduce_precision": NAME_OF_TYPE[training.mixed_precision_reduce],
    }


def read(run: Columns, settings: Columns) -> Columns:
    config = configure(run, settings["text"])
    parallelism = config.parallelism
    dist.init_process_group("fake", rank=0, world_size=run["gpus"])
    found = build_rank(config, run["gpus"])
    if found["pp"] > 1:
        found["schedule"] = SCHEDULES[parallelism.pipeline_parallel_schedule]
    reshards = get_fsdp_reshard_after_forward_policy(
        parallelism.fsdp_reshard_after_forward, found["pp"] > 1
    )
    if found["dp_shard"] * found["cp"] > 1:
        found["zero"] = 3 if reshards else 2 if found["pp"] == 1 else {2, 3}
    if found["cp"] > 1:
        is_ulysses = any(config.model.traverse(Ulysses.Config))
        found["cp_exchange"] = "all-to-all" if is_ulysses else "all-gather"
    if config.model.first_moe:
        found["expert_tp"] = 1
    return found | {
        **read_step(config, found["dp_shard"] * found["dp_replicate"]),
        "sequence_parallel": parallelism.enable_sequence_parallel and found["tp"] > 1,
        "async_tp": any(config.model.traverse(AsyncColumnParallelLinear.Config)),
    }
