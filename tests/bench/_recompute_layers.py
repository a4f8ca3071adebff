"""Llama layers under FSDP, and under tensor and sequence parallelism, as a joint graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from _llama_layers import HEAD_WIDTH, Layer, Variant, rotate
from torch import Tensor, nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.joint_graph import joint_graph_passes
from torch._subclasses import FakeTensorMode

c10d = torch.ops._c10d_functional


@dataclass(frozen=True)
class Group:
    size: int
    name: str

    def gather(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        whole: Tensor = c10d.wait_tensor(c10d.all_gather_into_tensor(x, self.size, self.name))
        return whole

    def scatter(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        part: Tensor = c10d.wait_tensor(c10d.reduce_scatter_tensor(x, "sum", self.size, self.name))
        return part


class ShardedLayer(nn.Module):
    """Its tokens lie along the first dimension, which sequence parallelism divides."""

    def __init__(self, variant: Variant, data: Group, tensor: Group) -> None:
        super().__init__()
        self.variant, self.data, self.tensor = variant, data, tensor
        width, share = variant.width, variant.width // tensor.size
        kv, mlp = variant.kv_heads * HEAD_WIDTH // tensor.size, variant.mlp_width // tensor.size
        shapes: list[tuple[int, ...]]
        shapes = [(share, width), (kv, width), (kv, width), (width, share)]
        shapes += [(mlp, width), (mlp, width), (width, mlp), (width,), (width,)]
        self.shards = nn.ParameterList(torch.empty(n // data.size, *rest) for n, *rest in shapes)

    def times(self, x: Tensor, number: int) -> Tensor:
        return x @ self.data.gather(self.shards[number]).t()

    def normed(self, x: Tensor, number: int) -> Tensor:
        return self.tensor.gather(Layer.norm(self, x, self.data.gather(self.shards[number])))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        whole, shape = (
            self.normed(x, 7),
            (self.variant.batch, self.variant.sequence, -1, HEAD_WIDTH),
        )
        q, k, v = (self.times(whole, number).view(shape).transpose(1, 2) for number in range(3))
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        k, v = (part.repeat_interleave(q.size(1) // part.size(1), 1) for part in (k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.tensor.scatter(self.times(mixed.transpose(1, 2).reshape(len(whole), -1), 3))
        whole = self.normed(x, 8)
        hidden = F.silu(self.times(whole, 4)) * self.times(whole, 5)
        return x + self.tensor.scatter(self.times(hidden, 6))


class _Traced(Exception):
    """Ends the compilation, of which only the joint graph was wanted."""


def trace(variant: Variant, tp: int, use: Callable[[Any, Any, dict[str, Any]], None]) -> None:
    """Gives `use` what Inductor would give a partitioner, for rank 0 of the fake job."""
    ranks = dist.get_world_size()
    data, tensor = (
        Group(len(members), dist.new_group(members).group_name)
        for members in (list(range(0, ranks, tp)), list(range(tp)))
    )

    def partition(gm: Any, inputs: Any, **kwargs: Any) -> Any:
        joint_graph_passes(gm)
        use(gm, inputs, kwargs | {"compiler": "inductor"})
        raise _Traced

    def run(layers: nn.ModuleList, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, cos, sin)
        return x

    backend = aot_autograd(
        fw_compiler=None, decompositions=select_decomp_table(), partition_fn=partition
    )
    torch.compiler.reset()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            layers = nn.ModuleList(
                ShardedLayer(variant, data, tensor) for _ in range(variant.layers)
            )
            x = torch.empty(
                variant.batch * variant.sequence // tp, variant.width, requires_grad=True
            )
            angles = [torch.empty(variant.sequence, HEAD_WIDTH) for _ in range(2)]
            torch.compile(run, backend=backend, fullgraph=True)(layers, x, *angles)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, _Traced):
            raise
    finally:
        torch.set_default_dtype(torch.float32)
