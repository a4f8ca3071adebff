"""Shards a traced stage's parameters as FSDP does, by adding collectives to its graphs.

A parameter is gathered just before its first use in each graph, and its gradient is reduced as soon
as it exists. Nothing overlaps or is kept between microbatches: those are the planner's choices.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.fx import Node

from ._graphs import StageGraphs, add_call, first_user
from ._trace import Slot

_aten, _c10d = torch.ops.aten, torch.ops._c10d_functional
# Any dimension but the first costs a copy on each side, which less padding than this is not worth.
_MOST_PADDING_SHARE = 0.125
_MOST_PADDING_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Sharding:
    """How one parameter is stored. Each group is None if it would have one rank."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: dist.ProcessGroup | None = None
    replicas: tuple[dist.ProcessGroup, ...] = ()
    dim: int = 0  # the one that is split
    # Tensor-parallel ranks hold parts of different shapes, yet need graphs of the same operators.
    always_pads: bool = False
    mesh: Any = field(default=None, compare=False)  # what `shard` gave

    @staticmethod
    def over(mesh: Any, parameter: Slot) -> Sharding:
        if isinstance(mesh, DeviceMesh) and mesh.ndim <= 2:
            groups = mesh.get_all_groups()
        elif mesh is None or isinstance(mesh, dist.ProcessGroup):
            groups = [mesh]
        else:
            raise TypeError(
                f"expected a process group, a DeviceMesh of 1 or 2 dimensions or None, not {mesh!r}"
            )
        if not parameter.shape:  # it has no rows to deal out
            groups = [*groups, None]
        *replicas, shards = (group if group and group.size() > 1 else None for group in groups)
        copies = tuple(filter(None, replicas))
        by_rows = Sharding(parameter.shape, parameter.dtype, shards, copies, mesh=mesh)
        if shards and (spec := parameter.spread) and spec.shape[0] % spec.num_shards_map[0]:
            return replace(by_rows, always_pads=True)
        if shards is None or not by_rows.is_wasteful():
            return by_rows
        # FSDP2 pads only rows, so another dimension must divide evenly.
        even = (dim for dim, size in enumerate(parameter.shape) if size % shards.size() == 0)
        return replace(by_rows, dim=next(even, 0))

    def shard_shape(self) -> list[int]:
        shape = list(self.shape)
        if self.shards:
            shape[self.dim] = -(shape[self.dim] // -self.shards.size())
        return shape

    def padded_rows(self) -> int:
        """How many rows the shards would have in all, if it were split by rows."""
        return self.shape[0] + (-self.shape[0] % self.shards.size() if self.shards else 0)

    def is_wasteful(self) -> bool:
        if self.dim or not self.shards:
            return False
        rows = self.padded_rows() - self.shape[0]
        size_bytes = rows * math.prod(self.shape[1:]) * self.dtype.itemsize
        return rows > _MOST_PADDING_SHARE * self.shape[0] and size_bytes > _MOST_PADDING_BYTES


def shard_parameter(graphs: StageGraphs, position: int, name: str, sharding: Sharding) -> None:
    """The input at `position` was traced whole, in the type that the stage computes in."""
    parameter = graphs.inputs[position]
    whole = parameter.meta["val"]
    if sharding.shards or sharding.dtype != whole.dtype:
        with whole.fake_mode, torch.no_grad():
            stored = whole.new_empty(sharding.shard_shape(), dtype=sharding.dtype)
        for node in filter(None, (parameter, graphs.saved.get(parameter))):
            node.meta = {"val": stored}
            _gather_for_users(_Chain(node, name), whole, sharding)
    gradient = graphs.gradients[position]
    if gradient is not None:
        place = gradient.next
        while place.op == "placeholder":
            place = place.next
        with gradient.graph.inserting_before(place):
            chain = _Chain(gradient, f"{name}.gradient")
            _reduce(chain, sharding)
        graphs.gradients[position] = chain.end


@dataclass
class _Chain:
    """Calls that each take the one before. They are named after the parameter, for reports."""

    end: Node
    name: str

    def add(self, suffix: str, op: Any, *args: Any, **kwargs: Any) -> None:
        self.end = add_call(self.end.graph, op, self.end, *args, **kwargs)
        self.end.name = f"{self.name}.{suffix}"

    def make_dense(self, dtype: torch.dtype, suffix: str = "cast") -> None:
        value = self.end.meta["val"]
        if value.dtype != dtype or not value.is_contiguous():
            dense = torch.contiguous_format
            self.add(suffix, _aten._to_copy.default, dtype=dtype, memory_format=dense)

    def exchange(self, suffix: str, op: Any, group: dist.ProcessGroup, *args: Any) -> None:
        self.add(suffix, op.default, *args, group.group_name)
        self.add(f"{suffix}.wait", _c10d.wait_tensor.default)


def _gather_for_users(chain: _Chain, whole: torch.Tensor, sharding: Sharding) -> None:
    node = chain.end
    users = [user for user in node.users if user.op != "output"]
    if not users:
        return
    with node.graph.inserting_before(first_user(node)):
        chain.make_dense(whole.dtype)
        if group := sharding.shards:
            chain.exchange("gather", _c10d.all_gather_into_tensor, group, group.size())
            if dim := sharding.dim:  # the shards arrive one after another
                chain.add("shards", _aten.view.default, [group.size(), *sharding.shard_shape()])
                order = [*range(1, dim + 1), 0, *range(dim + 1, whole.dim() + 1)]
                chain.add("interleave", _aten.permute.default, order)
                chain.make_dense(whole.dtype, "copy")
                chain.add("whole", _aten.view.default, list(whole.shape))
        if chain.end.meta["val"].shape != whole.shape or sharding.always_pads:
            chain.add("trim", _aten.slice.Tensor, 0, 0, whole.size(0))
    for user in users:
        user.replace_input_with(node, chain.end)


def _reduce(chain: _Chain, sharding: Sharding) -> None:
    shape, dim, group = sharding.shard_shape(), sharding.dim, sharding.shards
    if group and dim:
        chain.add("split", _aten.view.default, [*shape[:dim], group.size(), *shape[dim:]])
        order = [dim, *range(dim), *range(dim + 1, len(shape) + 1)]
        chain.add("shards", _aten.permute.default, order)
    chain.make_dense(sharding.dtype)
    if group:
        if dim:
            chain.add("rows", _aten.view.default, [group.size() * shape[0], *shape[1:]])
        elif (missing := sharding.padded_rows() - sharding.shape[0]) or sharding.always_pads:
            padding = [0] * (2 * len(shape) - 1) + [missing]
            chain.add("pad", _aten.constant_pad_nd.default, padding)
        chain.exchange("scatter", _c10d.reduce_scatter_tensor, group, "avg", group.size())
    for k, group in enumerate(sharding.replicas):
        chain.exchange(f"average{k or ''}", _c10d.all_reduce, group, "avg")
