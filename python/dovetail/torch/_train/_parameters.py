"""Shards a rank's parameters, hands them to the graphs, and gives them their gradients."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._base._restore import local as local_part
from .._job._job import Job
from .._job._stage import TAKEN, Stage
from ._layouts import Layout, Layouts
from ._replace import replace_tensors
from ._world import World

# Kernels that add in no fixed order leave a gradient's copies closer than this share of its norm.
_ROUNDING = 0.02

Updated = Container[tuple[int, str]]  # the buffers that a step writes, by stage and name


@dataclass(eq=False)
class _Held:
    """A parameter, buffer or tensor attribute, which several stages may share."""

    tensor: Tensor  # as the latest step found it
    layout: Layout
    place: str
    stages: list[int] = field(default_factory=list)
    peers: dist.ProcessGroup | None = None  # which hold it on other pipeline ranks

    def __post_init__(self) -> None:
        self.is_parameter = isinstance(self.tensor, nn.Parameter)
        self.shape = self.layout.local_shape()

    def copies(self) -> list[dist.ProcessGroup]:
        """The groups in which every process holds the same values."""
        groups = [axis.group for axis in self.layout.axes if axis.holds_copies()]
        return [*groups, self.peers] if self.peers else groups


class Parameters:
    def __init__(self, job: Job, world: World) -> None:
        """All processes call this together, once the stages have been placed."""
        self._job, self._world = job, world
        self._stages = [stage for stage in job.stages if world.holds(stage.index)]
        layouts = Layouts(job, world)
        self._is_split_by_hand = bool(layouts.by_hand)
        by_identity: dict[int, _Held] = {}
        self._held: list[dict[str, _Held]] = [{} for _ in job.stages]
        for stage in job.stages:
            for name, tensor in stage.tensors().items():
                key, place = stage.identities[name], f"stage {stage.index}, '{name}'"
                held = by_identity.setdefault(key, _Held(tensor, layouts.by_identity[key], place))
                held.stages.append(stage.index)
                self._held[stage.index][name] = held
        parameters = [held for held in by_identity.values() if held.is_parameter]
        self._faulty = [held for held in parameters if held.layout.fault]
        self._refuse_faults()
        for doubt in layouts.doubts.values() if world.rank == 0 else ():
            warnings.warn(doubt, stacklevel=4)
        self._own = [held for held in parameters if any(map(world.holds, held.stages))]
        is_double = any(held.tensor.dtype.to_real() == torch.float64 for held in parameters)
        self._norm_type = torch.float64 if is_double else torch.float32
        world.combine("layouts", None, lambda _: None)  # no module changes unless all succeed
        for held in parameters:
            held.peers = world.group_across(held.stages)
        self._shard()
        self._watch_other_stages()
        self._are_copies_equal = False
        self._checks_copies = any(held.layout.assumed for held in parameters)

    def _refuse_faults(self) -> None:
        for held in self._faulty:
            if held.tensor.requires_grad:
                raise ValueError(held.layout.fault)

    def _shard(self) -> None:
        for module in _modules_in(self._stages):
            if self._world.size > 1 and list(module.parameters(recurse=False)):
                setattr(module, TAKEN, True)
        conversions = {
            id(held.tensor): held.layout.distribute
            for stage in self._stages
            for held in self._held[stage.index].values()
            if held.layout.mesh is not None
        }
        parts = (part for stage in self._job.stages for part in stage.modules().values())
        replace_tensors(parts, conversions)
        for stage in self._stages:
            for name, tensor in stage.tensors().items():
                self._held[stage.index][name].tensor = tensor

    def _watch_other_stages(self) -> None:
        """The user's model still has them, and would save them with their first values."""
        own = set(map(id, _modules_in(self._stages)))
        for module in _modules_in(self._job.stages):
            if id(module) not in own and list(module.parameters(recurse=False)):
                module.register_state_dict_pre_hook(_warn_of_stale_parameters)

    def inputs(self, stage: Stage, updated: Updated) -> dict[str, Tensor]:
        """A stage's parameters and buffers by name, as the plain tensors that its graphs take.

        All processes make the first call together.
        """
        if not self._are_copies_equal:
            with self._world.together("start the step"):
                for each in self._stages:
                    self._take(each, updated)
            self._broadcast()
        self._refuse_faults()
        return self._take(stage, updated)

    def _take(self, stage: Stage, updated: Updated) -> dict[str, Tensor]:
        tensors, expected = stage.tensors(), self._held[stage.index]
        if changed := sorted(tensors.keys() ^ expected.keys()):
            raise ValueError(
                f"stage {stage.index}, '{changed[0]}' was added, removed, tied or untied after "
                "train_step; step.to_empty() keeps ties, but a module's own to_empty() does not"
            )
        inputs = {}
        for name, tensor in tensors.items():
            held = expected[name]
            if tensor is not held.tensor and held.is_parameter:
                first = next(filter(self._world.holds, held.stages))
                if first != stage.index:
                    raise ValueError(
                        f"stage {stage.index}, '{name}' is no longer tied to stage {first}; change "
                        "parameters in place, as step.to_empty() and load_state_dict() do"
                    )
            held.tensor = tensor
            inputs[name] = self._as_input(stage, name, held, (stage.index, name) in updated)
        return inputs

    def _as_input(self, stage: Stage, name: str, held: _Held, is_written: bool) -> Tensor:
        local, sharding = local_part(held.tensor).detach(), held.layout.sharding
        place, device = f"stage {stage.index}, '{name}'", self._world.device
        if local.device != device:
            if held.is_parameter or local.dim() or not local.is_cpu or is_written:
                raise ValueError(f"{place} {_misplaced(local, device)}")
            local = local.to(device, non_blocking=True)
        if local.shape != held.shape or local.dtype != sharding.dtype:
            raise ValueError(
                f"{place} is {local.dtype} {list(local.shape)} on this rank, but the step was "
                f"planned for {sharding.dtype} {list(held.shape)}; change it before train_step"
            )
        if not local.is_contiguous():
            local = local.contiguous()
            if is_written:
                local_part(held.tensor).data = local
        if sharding.shards and (missing := sharding.shard_shape()[0] - len(local)):
            return torch.cat([local, local.new_zeros(missing, *local.shape[1:])])
        return local if sharding.shape else local.view(())

    def _broadcast(self) -> None:
        """Ranks that initialise at random start from different values, and the first one's win."""
        with self._limited():
            for held in self._own:
                local = local_part(held.tensor).detach()
                for group in held.copies() if local.numel() else ():
                    dense = local.contiguous()
                    dist.broadcast(dense, group=group, group_src=0)
                    local.copy_(dense)
        self._are_copies_equal = True

    def _limited(self) -> AbstractContextManager[None]:
        groups = dict.fromkeys(group for held in self._own for group in held.copies())
        context: AbstractContextManager[None] = self._world.limited(groups)
        return context

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def accumulate(self, gradients: Mapping[tuple[int, str], Tensor]) -> None:
        """Takes over what a step's graphs gave, by stage and name, and adds it to `.grad`."""
        sums: dict[_Held, Tensor] = {}
        for held, gradient in self._without_aliases(gradients):
            sums[held] = sums[held].add_(gradient) if held in sums else gradient
        self._sum_across_ranks(sums)
        if self._checks_copies:
            self._require_equal_copies(sums)
        for held, gradient in sums.items():
            parameter, local = held.tensor, local_part(held.tensor)
            if held.layout.scale != 1:
                gradient.mul_(held.layout.scale)
            if parameter.grad is not None:
                local_part(parameter.grad).add_(gradient)
                continue
            if gradient.stride() != local.stride():  # fused optimizers take them to be equal
                gradient = torch.empty_like(local).copy_(gradient)
            if isinstance(parameter, DTensor):
                gradient = DTensor(gradient, parameter._spec, requires_grad=False)
            parameter.grad = gradient

    def _without_aliases(
        self, gradients: Mapping[tuple[int, str], Tensor]
    ) -> list[tuple[_Held, Tensor]]:
        """Without padding, too. Two terms of a sum get one tensor as their gradient."""
        seen, pairs = set(), []
        for (index, name), gradient in gradients.items():
            held, address = self._held[index][name], gradient.untyped_storage().data_ptr()
            if gradient.shape != held.shape:
                gradient = gradient[: held.shape[0]] if gradient.dim() else gradient[None]
            pairs.append((held, gradient.clone() if address in seen else gradient))
            seen.add(address)
        return pairs

    def _sum_across_ranks(self, sums: dict[_Held, Tensor]) -> None:
        """Some holders of a tied parameter may have no gradient. If none has, it keeps none."""
        for held in self._own:
            if held.peers is None or not held.tensor.requires_grad:
                continue
            count = torch.full((), int(held in sums), device=self._world.device)
            total = sums[held] if held in sums else local_part(held.tensor).new_zeros(held.shape)
            total = total.contiguous()
            dist.all_reduce(count, group=held.peers)
            dist.all_reduce(total, group=held.peers)
            if held in sums or count.item():
                sums[held] = total

    def _require_equal_copies(self, sums: dict[_Held, Tensor]) -> None:
        """A plain parameter beside tensor-parallel ones is taken for a copy. One step tells."""
        differing = []
        with self._limited():
            for held in self._own:
                for axis in held.layout.assumed if held in sums else ():
                    first = sums[held].clone(memory_format=torch.contiguous_format)
                    dist.broadcast(first, group=axis.group, group_src=0)
                    if (first - sums[held]).norm() > _ROUNDING * first.norm():
                        differing.append(held.place)
        with self._world.together("train"):
            if differing:
                raise ValueError(
                    f"{differing[0]} is no DTensor, so tensor-parallel ranks hold copies of it, "
                    "but their gradients differ. Give those ranks the same batch and seed; if each "
                    "sees a part of the sequence, apply SequenceParallel to its module"
                )
        self._checks_copies = False

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """All processes call this together, and get the norm of the whole model's gradients."""
        order, world = float(norm_type), self._world
        if not order > 0 or not float(max_norm) >= 0:
            raise ValueError(
                f"norm_type must be above 0 and max_norm at least 0, not {norm_type} and {max_norm}"
            )
        if self._is_split_by_hand and order != math.inf:
            raise ValueError(
                "the norm would count copies of a parameter twice, or its slices not at all: "
                "make the parameters that the model splits DTensors, or leave that to shard"
            )
        graded = [held for held in self._own if held.tensor.grad is not None]
        counted = [held for held in graded if not any(group.rank() for group in held.copies())]
        norms = [torch.zeros((), dtype=self._norm_type, device=world.device)]
        for gradients in _gradients_by_type(counted):
            wide = torch.promote_types(gradients[0].dtype, torch.float32)
            norms += torch._foreach_norm(gradients, order, dtype=wide)
        total = torch.linalg.vector_norm(torch.stack(norms), order)
        if world.size > 1:  # a reduction would lose a NaN under MAX, and overflow sooner under SUM
            by_rank = total.new_empty(world.size)
            dist.all_gather(list(by_rank.unbind()), total)
            total = torch.linalg.vector_norm(by_rank, order)
        factor = (float(max_norm) / (total + 1e-6)).clamp(max=1)
        for gradients in _gradients_by_type(graded):
            torch._foreach_mul_(gradients, factor)
        return total


def _modules_in(stages: list[Stage]) -> list[nn.Module]:
    parts = (part for stage in stages for part in stage.modules().values())
    return [module for part in parts for module in part.modules()]


def _warn_of_stale_parameters(*_: object) -> None:
    warnings.warn(
        "this state_dict holds parameters that only another rank's stages train, with their old "
        "values; save step.state_dict() with torch.distributed.checkpoint on all ranks",
        stacklevel=2,
    )


def _gradients_by_type(parameters: list[_Held]) -> Iterator[list[Tensor]]:
    lists = defaultdict(list)
    for held in parameters:
        if (gradient := local_part(held.tensor.grad)).numel():
            lists[gradient.dtype].append(gradient)
    return iter(lists.values())


def _misplaced(tensor: Tensor, device: torch.device) -> str:
    if tensor.is_meta:
        remedy = f"call step.to_empty(device='{device}'), and then initialise or load it"
    else:
        remedy = f"call step.to('{device}')"
    return (
        f"is on the {tensor.device} device; {remedy}. "
        "That moves parameters and buffers, but no other attribute"
    )
