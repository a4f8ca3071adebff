"""Gives flags to Megatron-Core's parser, validation and process groups, and reads back the run.

There is no GPU and no Transformer Engine, so their versions and kernels have stand-ins. No layer is
built, so the checks within layers and schedules do not run.
"""

from __future__ import annotations

import os
import sys
import typing
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import typing_extensions

vars(typing).setdefault("override", typing_extensions.override)  # all that it needs of Python 3.12

from megatron.core import parallel_state, utils
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.moe import moe_utils
from megatron.training import argument_utils, arguments

Columns = dict[str, Any]
SIZES = {
    "layers": "num-layers",
    "hidden": "hidden-size",
    "ffn": "ffn-hidden-size",
    "heads": "num-attention-heads",
    "head_dim": "kv-channels",
    "vocab": "vocab-size",
    "seq_len": "max-position-embeddings",
    "experts": "num-experts",
    "top_k": "moe-router-topk",
    "expert_ffn": "moe-ffn-hidden-size",
    "shared_expert_ffn": "moe-shared-expert-intermediate-size",
    "q_lora_rank": "q-lora-rank",
    "kv_lora_rank": "kv-lora-rank",
    "qk_nope_head_dim": "qk-head-dim",
    "qk_rope_head_dim": "qk-pos-emb-head-dim",
    "v_head_dim": "v-head-dim",
}
ZERO_OF_STRATEGY = {"optim_grads": 2, "optim_grads_params": 3}
NAME_OF_TYPE = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}

utils._te_version = utils.PkgVersion("2.19.0")
rope_utils.fused_apply_rotary_pos_emb = mock.Mock()
for kernel in vars(moe_utils):
    if kernel.startswith("fused_") and getattr(moe_utils, kernel) is None:
        setattr(moe_utils, kernel, mock.Mock())
arguments.get_device_arch_version = lambda: 9


def users_flags(run: Columns) -> list[str]:
    """Those of the model, the data and the learning rate."""
    flags = [f"--{flag}={run[column]}" for column, flag in SIZES.items() if run[column]]
    switches = {
        "--swiglu": run["gated"],
        "--untie-embeddings-and-output-weights": not run["tied"],
        "--normalization=RMSNorm": not run["layer_norm"],
        "--position-embedding-type=rope": run["rope"],
        "--disable-bias-linear": not run["bias"],
        "--multi-latent-attention": run["kv_lora_rank"],
        "--group-query-attention": not run["kv_lora_rank"],
        f"--num-query-groups={run['kv_heads']}": not run["kv_lora_rank"],
    }
    flags += [flag for flag, is_given in switches.items() if is_given]
    return [*flags, "--mock-data", "--tokenizer-type=NullTokenizer", "--lr=1e-4", "--train-iters=9"]


def configure(run: Columns, flags: list[str], notes: list[str]) -> Any:
    environment = {"WORLD_SIZE": str(run["gpus"]), "RANK": "0"}
    if any("CUDA_DEVICE_MAX_CONNECTIONS=1" in note for note in notes):
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *users_flags(run), *flags]),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
    ):
        parsed = arguments.validate_args(arguments.parse_args())
        config = argument_utils.pretrain_cfg_container_from_args(parsed)
        config.finalize()
    return parsed, config


def read_groups(gpus: int, model: Any, instances: int) -> Columns:
    dist.init_process_group("fake", rank=0, world_size=gpus)
    parallel_state.initialize_model_parallel(
        model.tensor_model_parallel_size,
        model.pipeline_model_parallel_size,
        model.virtual_pipeline_model_parallel_size,
        context_parallel_size=model.context_parallel_size,
        expert_model_parallel_size=model.expert_model_parallel_size,
        expert_tensor_parallel_size=model.expert_tensor_parallel_size,
        num_distributed_optimizer_instances=instances,
        create_gloo_process_groups=False,
    )
    return {
        "tp": parallel_state.get_tensor_model_parallel_world_size(),
        "cp": parallel_state.get_context_parallel_world_size(),
        "pp": parallel_state.get_pipeline_model_parallel_world_size(),
        "ep": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tp": parallel_state.get_expert_tensor_parallel_world_size(),
        "data_ranks": parallel_state.get_data_parallel_world_size(),
        "shards": parallel_state.get_data_parallel_world_size(
            with_context_parallel=True, partial_data_parallel=True
        ),
    }


def read_stages(model: Any) -> list[list[int]]:
    """Megatron's validation has seen to the embedding and the loss."""
    layout = model.pipeline_model_parallel_layout
    if layout is None:
        assert model.pipeline_model_parallel_size == 1
        return [list(range(model.num_layers))]
    stages, first = [], 0
    for chunk in range(layout.virtual_pipeline_model_parallel_size):
        for rank in range(model.pipeline_model_parallel_size):
            count = layout.layout[rank][chunk].count(LayerType.decoder)
            stages.append(list(range(first, first + count)))
            first += count
    return stages


def read_recomputation(model: Any) -> Columns:
    if model.recompute_granularity == "selective":
        assert model.recompute_modules == ["core_attn"]
        return {"recompute": "attention"}
    if model.recompute_method == "block":
        return {"recompute": "full", "recompute_layers": model.recompute_num_layers}
    assert model.recompute_num_layers in (None, 1)
    return {"recompute": model.recompute_granularity or "none", "recompute_layers": None}


def read(run: Columns, settings: Columns) -> Columns:
    parsed, config = configure(run, settings["arguments"], settings["notes"])
    model, ddp = config.model.transformer, config.ddp
    found = read_groups(run["gpus"], model, ddp.num_distributed_optimizer_instances)
    zero = int(config.optimizer.use_distributed_optimizer)
    if ddp.use_megatron_fsdp:
        zero = ZERO_OF_STRATEGY[ddp.data_parallel_sharding_strategy]
    else:
        found["overlap_grad_reduce"] = ddp.overlap_grad_reduce
        found["overlap_param_gather"] = ddp.overlap_param_gather
    if model.context_parallel_size > 1:
        found["cp_exchange"] = {"p2p": "ring", "a2a": "all-to-all"}[model.cp_comm_type]
    if model.pipeline_model_parallel_size > 1:
        found["schedule"] = "1f1b"
    backend = model.attention_backend.name + str(model.flash_attention_version or "")
    optimizer = config.optimizer
    return found | {
        **read_recomputation(model),
        "zero": zero,
        "shards": found["shards"] if zero else 1,
        "stages": read_stages(model),
        "virtual_stages": model.virtual_pipeline_model_parallel_size or 1,
        "sequence_parallel": model.sequence_parallel,
        "async_tp": model.tp_comm_overlap,
        "seq_len": parsed.seq_length,
        "microbatch": config.train.micro_batch_size,
        "global_batch": config.train.global_batch_size,
        "dropout": model.attention_dropout > 0 or model.hidden_dropout > 0,
        "attention": {"fused": {"flash", "cudnn"}}.get(backend, backend),
        "loss": {"te": "fused"}[model.cross_entropy_fusion_impl]
        if model.cross_entropy_loss_fusion
        else "eager",
        "precision": "fp8" if model.fp8 else NAME_OF_TYPE[model.params_dtype],
        "reduce_precision": "fp32" if ddp.grad_reduce_in_fp32 else NAME_OF_TYPE[model.params_dtype],
        "optimizer": "momentum"
        if optimizer.optimizer == "sgd" and optimizer.sgd_momentum
        else optimizer.optimizer,
    }
