"""Traces one pipeline stage into a forward and a backward graph, on fake tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch import config as aot_config
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree

from .._base._version import compiling, tracing_without_dynamo
from ._constants import Constants
from ._draws import Draws
from ._graphs import StageGraphs, partition
from ._kernels import GpuKernels, replace_stand_ins


@dataclass(frozen=True)
class Slot:
    """A tensor without its values. Of a DTensor, this is the rank's own part."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    spread: Any = None  # a DTensor's mesh, placements and whole shape

    @staticmethod
    def of(tensor: Tensor) -> Slot:
        if isinstance(tensor, DTensor):
            local = tensor._local_tensor
            return Slot(tuple(local.shape), tensor.dtype, tensor.requires_grad, tensor._spec)
        return Slot(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(
            self.shape, dtype=self.dtype, device=device, requires_grad=self.requires_grad
        )

    def fake(self, device: torch.device | None) -> Tensor:
        """Call it where tensors are fake."""
        return self.wrap(self.empty(device or "cpu"))

    def wrap(self, local: Tensor) -> Tensor:
        spec = self.spread
        if spec is None:
            return local
        return DTensor.from_local(
            local, spec.mesh, spec.placements, run_check=False, shape=spec.shape, stride=spec.stride
        )


def slots_in(tree: Any) -> list[Slot]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Slot)]


def as_slots(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, Slot.of, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def held_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain tensor attributes. A tied one has only its first name."""
    named = [*module.named_parameters(), *module.named_buffers()]
    for prefix, part in module.named_modules():
        named += [
            (f"{prefix}.{name}".lstrip("."), value)
            for name, value in vars(part).items()
            if isinstance(value, Tensor)
        ]
    return by_first_name(named)


def by_first_name(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in named:
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def held_by(holders: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """Each module is under the prefix of its tensors' names."""
    return {
        prefix + name: tensor
        for prefix, module in holders.items()
        for name, tensor in held_tensors(module).items()
    }


def parts(module: Any, loss: object) -> dict[str, nn.Module]:
    """The modules of one stage, by the prefix of their tensors' names."""
    return {"": module, "loss.": loss} if isinstance(loss, nn.Module) else {"": module}


@dataclass(frozen=True)
class Purpose:
    """What a trace is for. Without a device it stands for a GPU's, and will not be run."""

    is_compiled: bool = False  # the user's torch.compile will trace the stages too
    device: torch.device | None = None
    trains: bool = True


@dataclass(frozen=True)
class StageCall:
    """A module and what it is called with, as nests of Slots and other values."""

    module: Callable[..., Any]
    held: Mapping[str, Slot]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    cast: torch.dtype | None = None  # for the real numbers among `arguments`
    loss: Callable[..., Any] | None = None
    targets: tuple[Any, ...] = ()
    purpose: Purpose = Purpose()
    holders: Mapping[str, nn.Module] | None = None  # of `held`, if not `parts(module, loss)`

    def modules(self) -> Mapping[str, nn.Module]:
        return self.holders or parts(self.module, self.loss)

    def slots(self) -> list[Slot]:
        """In the order of the forward graph's placeholders."""
        return [*self.held.values(), *slots_in((self.arguments, self.keywords, self.targets))]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """What came of running a module in one of the two modes of `as_it_will_run`."""

    masks: int  # how many calls of attention have one
    doubt: str = ""  # why the masks may not be there when the stage runs


@dataclass(frozen=True)
class Trace(Attempt):
    graphs: StageGraphs
    result: Any  # what the stage returns, as a nest of Slots


Mode = Callable[[], Any]  # makes a context
A = TypeVar("A", bound=Attempt)


def as_it_will_run(attempt: Callable[[Mode], A], purpose: Purpose) -> A:
    # Libraries keep from reading values and from caching tensors while they are compiled. So they
    # also build masks that in eager mode they would find needless, and leave to `is_causal`.
    try:
        compiled = attempt(compiling)
    except GuardOnDataDependentSymNode:
        if not purpose.is_compiled:
            with contextlib.suppress(Exception):  # it may branch only on its own positions
                return attempt(Constants)
        raise
    if not compiled.masks or purpose.is_compiled:
        return compiled
    try:
        eager = attempt(Constants)
    except Exception as error:  # a module may raise anything
        if isinstance(error, GuardOnDataDependentSymNode):
            return replace(compiled, doubt="the stage branches on its data")
        return replace(compiled, doubt=f"tracing it raises {type(error).__name__}")
    return eager if eager.masks < compiled.masks else compiled


def trace_stage(call: StageCall, unneeded: Collection[int] = ()) -> Trace:
    """`unneeded` are the positions of the outputs for which no gradient will come back."""
    return as_it_will_run(lambda mode: trace_in(mode, call, unneeded), call.purpose)


@contextlib.contextmanager
def holding(holders: Mapping[str, nn.Module], held: Mapping[str, Tensor]) -> Iterator[None]:
    """Gives modules other tensors for a while, under the names of `held_by`."""
    with contextlib.ExitStack() as stack:
        for prefix, module in holders.items():
            own = {name: held[prefix + name] for name in held_tensors(module)}
            for part in module.modules():
                for fields in (vars(part), part._buffers):
                    stack.callback(_restore_tensors, fields, dict(fields))
            stack.enter_context(_reparametrize_module(module, own, tie_weights=True))
        yield


def _restore_tensors(fields: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    """Takes back the fake tensors that a module has cached."""
    for name in [name for name, value in fields.items() if isinstance(value, Tensor)]:
        if name in earlier:
            fields[name] = earlier[name]
        else:
            del fields[name]


def _assigned(holders: Mapping[str, nn.Module], held: Mapping[str, Tensor]) -> dict[str, bool]:
    """The held tensors that a forward has put others in the place of, and which are buffers."""
    found = {}
    for prefix, module in holders.items():
        buffers = dict(module.named_buffers())
        for name, tensor in held_tensors(module).items():
            if held.get(prefix + name, tensor) is not tensor:
                found[prefix + name] = name in buffers
    return found


def _refuse_assignments(assigned: Mapping[str, bool], inputs: Mapping[str, Node]) -> None:
    """Another attribute may just keep a result. It matters only if the outputs depend on it."""
    for name, is_buffer in assigned.items():
        if is_buffer or inputs[name].users:
            raise ValueError(
                f"it assigns to the {'buffer' if is_buffer else 'tensor'} '{name}', which no graph "
                "would repeat; change it in place, as with copy_()"
            )


def _refuse_captures(joint: GraphModule, held: Mapping[str, Tensor]) -> None:
    """A tensor that a stage reaches through a closure or a list is a constant of its graphs."""
    names = {id(tensor): name for name, tensor in held.items()}
    for node in joint.graph.find_nodes(op="get_attr"):
        value = getattr(joint, node.target, None)
        if id(value) in names:
            raise ValueError(
                f"it reaches '{names[id(value)]}' through a closure or a container, where a step "
                "cannot follow it; read it as an attribute of its module"
            )
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(
                f"it uses a tensor of {Slot.of(value)} that it does not hold, and that would get "
                "no gradient; freeze that, or make its module a part of this stage or of the loss"
            )


def trace_in(mode: Mode, call: StageCall, unneeded: Collection[int]) -> Trace:
    device = call.purpose.device
    kernels, draws = GpuKernels(stands_in=device is None), Draws()
    flat, real = _FlatStage(call, unneeded), held_by(call.modules())
    with contextlib.ExitStack() as stack:
        stack.enter_context(unset_fake_temporarily())
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            tensors = tuple(slot.empty(device or "cpu") for slot in call.slots())
        for context in (torch.enable_grad(), kernels, flat.swap, mode(), tracing_without_dynamo()):
            stack.enter_context(context)
        if device is not None:
            # A backward is called outside autocast, and must see the forward's random numbers.
            stack.enter_context(aot_config.patch(backward_pass_autocast="off"))
            stack.enter_context(draws.watch())
        joint = aot_export_joint_with_descriptors(stack, flat, tensors).graph_module
        if device is not None:
            inputs = joint.graph.find_nodes(op="placeholder")
            _refuse_assignments(flat.assigned, dict(zip(call.held, inputs, strict=False)))
            _refuse_captures(joint, real)
        draws.reuse_in_backward(joint.graph)
        replace_stand_ins(joint.graph)
        return Trace(partition(joint, device is not None), flat.result, masks=kernels.masks)


class _FlatStage(nn.Module):
    """A stage as a function from plain tensors to plain tensors, each with memory of its own."""

    def __init__(self, call: StageCall, unneeded: Collection[int]) -> None:
        super().__init__()
        self.call, self.unneeded = call, unneeded
        self.result: Any = None
        self.assigned: dict[str, bool] = {}
        # Stays open after `forward`, since a checkpoint reads the parameters again in the backward.
        self.swap = contextlib.ExitStack()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Checkpoints work by these hooks, which AOTAutograd turns off until it has finished.
        torch._C._autograd._saved_tensors_hooks_set_tracing(False)
        call, remaining = self.call, iter(tensors)
        held = {name: slot.wrap(next(remaining)) for name, slot in call.held.items()}
        self.swap.close()
        holders = call.modules()
        self.swap.enter_context(holding(holders, held))
        arguments, keywords, targets = pytree.tree_map_only(
            Slot,
            lambda slot: slot.wrap(next(remaining).clone()),  # a stage may write to its inputs
            (call.arguments, call.keywords, call.targets),
        )
        if call.cast is not None:
            arguments = pytree.tree_map_only(
                Tensor, lambda x: x.to(call.cast) if x.is_floating_point() else x, arguments
            )
        result = call.module(*arguments, **keywords)
        if call.loss is not None:
            result = call.loss(result, *targets)
            if isinstance(result, DTensor):  # it may be a partial sum
                result = result.full_tensor()
        self.result, self.assigned = as_slots(result), _assigned(holders, held)
        outputs = [
            out.to_local() if isinstance(out, DTensor) else out for out in tensors_in(result)
        ]
        return tuple(
            (out.detach() if k in self.unneeded else out).clone(
                memory_format=torch.contiguous_format
            )
            for k, out in enumerate(outputs)
        )
