"""Makes a trace on the CPU hold the fused operators that PyTorch would choose on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from .._base._version import redispatch_function

_aten = torch.ops.aten
_FLASH_TYPES = (torch.float16, torch.bfloat16)
_FLASH_WIDEST_HEAD = 256

# On the CPU PyTorch takes its fused RMS norm apart, so these two stand in for it during a trace.
_library = torch.library.Library("dovetail_job", "DEF")
_library.define("rms_norm(Tensor x, int[] shape, Tensor? weight, float? eps) -> (Tensor, Tensor)")
_library.define(
    "rms_norm_backward(Tensor gradient, Tensor x, int[] shape, Tensor scale, Tensor? weight, "
    "bool[] wanted) -> (Tensor, Tensor)"
)
_norm = torch.ops.dovetail_job.rms_norm.default
_norm_backward = torch.ops.dovetail_job.rms_norm_backward.default


def _norm_results(x: Tensor, shape: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    rows = [*x.shape[: -len(shape)], *[1] * len(shape)]
    return x.new_empty(x.shape), x.new_empty(rows, dtype=torch.promote_types(x.dtype, torch.float))


def _norm_gradients(
    _: Tensor, x: Tensor, shape: Sequence[int], scale: Tensor, weight: Any, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    return x.new_empty(x.shape) if wanted[0] else None, x.new_empty(shape) if wanted[1] else None


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, ctx.shape, weight, _ = inputs
    ctx.save_for_backward(x, output[1], weight)


def _differentiate_norm(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, scale, weight = ctx.saved_tensors
    wanted = [ctx.needs_input_grad[0], weight is not None and ctx.needs_input_grad[2]]
    of_x, of_weight = _norm_backward(gradient, x, ctx.shape, scale, weight, wanted)
    return of_x, None, of_weight, None


torch.library.register_fake(_norm, _norm_results, lib=_library)
torch.library.register_fake(_norm_backward, _norm_gradients, lib=_library)
torch.library.register_autograd(_norm, _differentiate_norm, setup_context=_save_norm, lib=_library)


def replace_stand_ins(graph: Graph) -> None:
    for stand_in, fused in (
        (_norm, _aten._fused_rms_norm.default),
        (_norm_backward, _aten._fused_rms_norm_backward.default),
    ):
        for node in [node for node in graph.nodes if node.target is stand_in]:
            node.target = fused


def _fused_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor | None:
    if weight is not None and weight.dtype != input.dtype:
        return None
    if not isinstance(input, DTensor):
        return _norm(input, list(normalized_shape), weight, eps)[0]
    rows = [Replicate(), *map(Shard, range(input.dim() - len(normalized_shape)))]
    if not all(place in rows for place in input.placements):
        return None
    if weight is not None:
        if not isinstance(weight, DTensor) or set(weight.placements) != {Replicate()}:
            return None
        sums = [Partial() if place.is_shard() else place for place in input.placements]
        weight = weight.to_local(grad_placements=sums)
    local = _norm(input.to_local(), list(normalized_shape), weight, eps)[0]
    stride = make_contiguous_strides_for(input.shape)
    mesh, places = input.device_mesh, input.placements
    return DTensor.from_local(local, mesh, places, shape=input.shape, stride=stride)


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if (
        attn_mask is not None
        or not query.dtype == key.dtype == value.dtype in _FLASH_TYPES
        or not query.dim() == key.dim() == value.dim() == 4
        or not query.size(3) == key.size(3) == value.size(3) <= _FLASH_WIDEST_HEAD
        or (query.size(1) != key.size(1) and not enable_gqa)
        or (query.size(2) != key.size(2) and is_causal)
    ):
        return None
    flash = _aten._scaled_dot_product_flash_attention
    return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]


# Each gives None where a GPU would not use the fused operator either.
_FUSED: dict[Any, Callable[..., Tensor | None]] = {
    F.rms_norm: _fused_norm,
    torch.rms_norm: _fused_norm,
    F.scaled_dot_product_attention: _flash_attention,
}


class GpuKernels(TorchFunctionMode):
    """Active around a whole trace. Call `replace_stand_ins` on the graphs that come of it."""

    def __init__(self, stands_in: bool) -> None:
        """Unless the trace `stands_in` for a GPU's, it keeps its own device's operators."""
        super().__init__()
        self._fused = _FUSED if stands_in else {}
        self.masks = 0  # how many calls of attention had one

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            with self:  # a checkpoint must recompute with the operators that it first ran
                return redispatch_function(func, types, args, kwargs)
        if func is F.scaled_dot_product_attention:
            self.masks += (args[3] if len(args) > 3 else kwargs.get("attn_mask")) is not None
        fused = self._fused[func](*args, **kwargs) if func in self._fused else None
        return func(*args, **kwargs) if fused is None else fused
