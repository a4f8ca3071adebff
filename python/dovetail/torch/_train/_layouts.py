"""Works out what each process of a pipeline rank holds of each parameter, as a DTensor's layout.

`shard` names some of those processes. The others must hold other experts, other slices of a
DTensor, or copies that see the same data. Anything else would drift apart, and is a fault.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from .._base._restore import local as local_part
from .._export._groups import group_of
from .._job._job import Job
from .._job._shard import Sharding
from .._job._stage import Stage
from .._job._trace import Slot
from ._experts import Traffic, kind_of
from ._world import World


@dataclass(frozen=True)
class Axis:
    """One dimension of a mesh, and how a tensor is placed along it."""

    ranks: tuple[int, ...]
    placement: Any
    group: dist.ProcessGroup = field(compare=False)
    name: str = field(compare=False)

    @staticmethod
    def over(group: dist.ProcessGroup, name: str, placement: Any = None) -> Axis:
        ranks = tuple(dist.get_process_group_ranks(group))
        return Axis(ranks, placement or Replicate(), group, name)

    def holds_copies(self) -> bool:
        return len(self.ranks) > 1 and self.placement.is_replicate()


@dataclass(frozen=True)
class Layout:
    """How this process stores a tensor. Without a mesh, it stays a plain one."""

    sharding: Sharding
    axes: tuple[Axis, ...]
    shape: tuple[int, ...]  # of the whole, with all ranks' experts
    mesh: DeviceMesh | None
    scale: float  # from the graphs' gradient to that of the mean loss
    assumed: tuple[Axis, ...] = ()  # where nothing but equal gradients keeps the copies equal
    fault: str = ""  # why it cannot be trained

    def rows(self) -> tuple[int, int]:
        """The start and length of this process's part, along the dimension that is sharded."""
        sharding = self.sharding
        assert sharding.shards
        size, most = sharding.shape[sharding.dim], sharding.shard_shape()[sharding.dim]
        start = min(sharding.shards.rank() * most, size)
        return start, min(most, size - start)

    def local_shape(self) -> tuple[int, ...]:
        shape = list(self.sharding.shape)
        if self.sharding.shards:
            shape[self.sharding.dim] = self.rows()[1]
        return tuple(shape or [1] * len(self.shape))  # each expert's number is a row of the whole

    def distribute(self, tensor: Tensor) -> DTensor:
        """This process's part of what the model held, in memory of its own."""
        local = local_part(tensor.detach())
        if self.sharding.shards:
            local = local.narrow(self.sharding.dim, *self.rows())
            local = local.clone(memory_format=torch.contiguous_format)
        return DTensor.from_local(
            local.contiguous().view(self.local_shape()),
            self.mesh,
            [axis.placement for axis in self.axes],
            shape=torch.Size(self.shape),
            stride=make_contiguous_strides_for(self.shape),
        )


@dataclass
class _Given:
    """What the arguments and the graphs say about a tensor, which several stages may hold."""

    place: str
    slot: Slot
    sharding: Sharding
    is_parameter: bool
    is_saved: bool  # in a state_dict
    data: list[Axis]  # from `shard`
    own: list[Axis]  # of the DTensor that it is
    experts: list[Axis] = field(default_factory=list)


class Layouts:
    """Those of all stages, so that every process finds the same faults."""

    def __init__(self, job: Job, world: World) -> None:
        self._world = world
        self.doubts: dict[str, str] = {}  # the first warning of each kind
        self._meshes: dict[tuple[tuple[int, ...], ...], DeviceMesh] = {}
        self._given: dict[int, _Given] = {}
        for stage in job.stages:
            self._read(stage)
        traffic = [(stage, each) for stage in job.stages for each in Traffic.of(stage)]
        for stage, each in traffic:
            if "all_to_all" in each.kinds:
                self._mark_experts(stage, each)
        dense = [g for g in self._given.values() if g.is_parameter and not g.experts]
        self._data = _largest(g.data for g in dense)
        self._tensor = _largest(g.own for g in dense if self._are_crossed([*self._data, *g.own]))
        self.by_hand = self._find_split_by_hand(job)
        if self.by_hand:
            self.doubts["by hand"] = (
                f"the stages sum results or gradients over {_name(self.by_hand)}, where the "
                "parameters are no DTensors, so nothing tells slices from copies: clip_grad_norm_ "
                "refuses, and torch.distributed.checkpoint keeps only one rank's. Make the slices "
                "DTensors"
            )
        self._same_data = [*self._tensor, *self.by_hand]
        for stage, each in traffic:
            if "reduce_scatter" in each.kinds and self._mixes_data(Axis.over(each.group, "")):
                self._mark_experts(stage, each)
        self.by_identity = {key: self._lay_out(given) for key, given in self._given.items()}

    def _read(self, stage: Stage) -> None:
        parts = stage.modules().values()
        saved = {id(each) for part in parts for each in part.state_dict(keep_vars=True).values()}
        for name, tensor in stage.tensors().items():
            place, slot = f"stage {stage.index}, '{name}'", Slot.of(tensor)
            sharding = stage.shardings.get(name) or Sharding(slot.shape, slot.dtype)
            data, own = self._axes_of(sharding.mesh, "dp"), []
            if data and slot.shape:
                data[-1] = replace(data[-1], placement=Shard(sharding.dim))
            if spec := slot.spread:
                pairs = zip(self._axes_of(spec.mesh, "tp"), spec.placements, strict=True)
                own = [replace(axis, placement=placement) for axis, placement in pairs]
            if not self._are_crossed([*data, *own]):
                raise ValueError(
                    f"{place} is a DTensor over {_name(own)}, so shard must give it other ranks "
                    f"or None, not {_name(data)}"
                )
            is_parameter = isinstance(tensor, nn.Parameter)
            given = _Given(place, slot, sharding, is_parameter, id(tensor) in saved, data, own)
            first = self._given.setdefault(stage.identities[name], given)
            if first.data != data:
                raise ValueError(
                    f"{first.place} is tied to {place}, but shard gives the one "
                    f"{_name(first.data)} and the other {_name(data)}"
                )

    def _axes_of(self, mesh: Any, name: str) -> list[Axis]:
        if not isinstance(mesh, DeviceMesh):
            return [] if mesh is None else [Axis.over(mesh, name)]
        names = mesh.mesh_dim_names or [name] * mesh.ndim
        axes = [Axis.over(*pair) for pair in zip(mesh.get_all_groups(), names, strict=True)]
        self._meshes.setdefault(tuple(axis.ranks for axis in axes), mesh)
        return axes

    def _mark_experts(self, stage: Stage, traffic: Traffic) -> None:
        axis = Axis.over(traffic.group, "ep", Shard(0))
        for name in traffic.served():
            given = self._given[stage.identities[name]]
            if self._are_crossed([*given.data, *given.experts, axis]):
                given.experts.append(axis)
            elif len(given.slot.shape) > 1 and not self._are_crossed([*given.data, axis]):
                self.doubts.setdefault(
                    "shared",
                    f"{given.place} serves the tokens of {_name([axis])}, as an expert's weight "
                    "does, but shard makes it one tensor for them all. If each has experts of its "
                    "own, give as their shard the ranks that hold the same ones, or None",
                )

    def _find_split_by_hand(self, job: Job) -> list[Axis]:
        """Tensor or data parallelism that a model does on plain tensors shows only in its sums.

        The model is trusted there, so its gradients are left as its own backward gives them.
        """
        halves = (half for s in job.stages for half in (s.graphs.forward, s.graphs.backward))
        nodes = (node for half in halves for node in half.graph.nodes)
        sums = (node for node in nodes if kind_of(node) in ("all_reduce", "reduce_scatter"))
        sharded = {axis.ranks for given in self._given.values() for axis in given.data}
        found: list[Axis] = []
        for axis in (Axis.over(group, "tp") for group in dict.fromkeys(map(group_of, sums))):
            is_own = len(axis.ranks) > 1 and axis.ranks not in sharded
            if is_own and self._are_crossed([*self._data, *self._tensor, *found, axis]):
                found.append(axis)
        return found

    def _lay_out(self, given: _Given) -> Layout:
        if self.by_hand and not self._data and not self._tensor and not given.own:
            given = replace(given, experts=[])  # an optimizer cannot mix DTensors and plain tensors
        experts = [axis for axis in given.experts if self._are_crossed([*given.own, axis])]
        data, own, spec = list(given.data), given.own, given.slot.spread
        shape = tuple(spec.shape) if spec else given.slot.shape
        if experts:
            shape = (_size(experts) * (shape or (1,))[0], *shape[1:])
        if not given.is_parameter:
            return self._lay_out_buffer(given, experts, shape)
        if data and spec and shape and (count := spec.num_shards_map[given.sharding.dim]) > 1:
            strided = _StridedShard(given.sharding.dim, split_factor=count)
            data[-1] = replace(data[-1], placement=strided)
        named = [*experts, *data, *own]
        assumed = self._copies_along(self._tensor, named)
        fault = self._find_fault(given, [*named, *assumed])
        axes = [*self._copies_along(self._data, [*named, *assumed]), *named, *assumed]
        scale = _size(data) * _size(self._same_data) / self._world.width
        layout = Layout(given.sharding, tuple(axes), shape, self._mesh(axes), scale)
        return replace(layout, assumed=tuple(filter(Axis.holds_copies, assumed)), fault=fault)

    def _lay_out_buffer(self, given: _Given, experts: list[Axis], shape: tuple[int, ...]) -> Layout:
        """It stays as it is, unless it is an expert's, which a checkpoint must keep for each."""
        weights = (g for g in self._given.values() if g.is_parameter)
        is_own = experts and any(g.experts == experts for g in weights)
        if is_own and given.is_saved and not given.own:
            return Layout(given.sharding, tuple(experts), shape, self._mesh(experts), 1)
        return Layout(given.sharding, (), given.slot.shape, None, 1)

    def _copies_along(self, candidates: list[Axis], axes: list[Axis]) -> list[Axis]:
        taken = {axis.ranks for axis in axes}
        free = (a for a in candidates if a.ranks not in taken and self._are_crossed([*axes, a]))
        return [replace(axis, placement=Replicate()) for axis in free]

    def _find_fault(self, given: _Given, axes: list[Axis]) -> str:
        for axis in given.own:
            if axis.holds_copies() and self._mixes_data(axis):
                return (
                    f"{given.place} is a DTensor with copies on {_name([axis])}, which work on "
                    "different data; leave it a plain tensor, and give those ranks as shard"
                )
        count = _size(axes) * _size(self._copies_along(self.by_hand, axes))
        if count == self._world.width:
            return ""
        if given.experts:
            remedy = "Give as its shard the ranks that hold the same experts"
        else:
            remedy = (
                "Give all data-parallel ranks as its shard, or freeze it. If it is an expert's, "
                "make it a DTensor with Shard(0) over the expert ranks"
            )
        return (
            f"{given.place} would drift apart: {self._world.width} processes hold its stage, but "
            f"shard, tensor and expert parallelism account for {count}. {remedy}"
        )

    def _grid(self, axes: Sequence[Axis]) -> list[int]:
        """The ranks of the mesh with these axes, in its order. Its ranks are evenly spaced."""
        ranks = [self._world.rank]
        for axis in axes:
            ranks = [rank + other - self._world.rank for rank in ranks for other in axis.ranks]
        return ranks

    def _are_crossed(self, axes: Sequence[Axis]) -> bool:
        """Whether they can be the dimensions of one mesh."""
        return _size(axes) <= self._world.width and len(set(self._grid(axes))) == _size(axes)

    def _mixes_data(self, axis: Axis) -> bool:
        return not set(axis.ranks) <= set(self._grid(self._same_data))

    def _mesh(self, axes: Sequence[Axis]) -> DeviceMesh | None:
        key = tuple(axis.ranks for axis in axes)
        if axes and key not in self._meshes:
            names = [axis.name for axis in axes]
            names = [f"{n}{k}" if names.count(n) > 1 else n for k, n in enumerate(names)]
            ranks = torch.tensor(self._grid(axes), device="cpu").view(list(map(len, key)))
            self._meshes[key] = DeviceMesh.from_group(
                [axis.group for axis in axes],
                self._world.device.type,
                ranks,
                mesh_dim_names=tuple(names),
            )
        return self._meshes.get(key)


def _size(axes: Iterable[Axis]) -> int:
    return math.prod(len(axis.ranks) for axis in axes)


def _largest(meshes: Iterable[list[Axis]]) -> list[Axis]:
    return max(meshes, key=lambda axes: (_size(axes), len(axes)), default=[])


def _name(axes: Sequence[Axis]) -> str:
    lists = (", ".join(map(str, a.ranks[:4])) + (", ..." if a.ranks[4:] else "") for a in axes)
    return "ranks " + " by ".join(f"[{text}]" for text in lists) if axes else "None"
