"""Runs a model's forward once on fake tensors, to learn what passes between its layers.

Only the first of each kind of layer really runs. Every tensor is marked with where its values came
from, so that a model whose layers are connected in any other way than by their arguments and
results is refused.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .._base._values import leaves
from .._base._version import tracing_without_dynamo
from ._alike import Runs
from ._kernels import GpuKernels
from ._model import Model, Unsplittable
from ._trace import Attempt, Mode, Purpose, Slot, as_slots, held_tensors, holding, tensors_in

# A tensor that layers take: the index of the layer that returns it, and its place in that result.
Value = tuple[int, int]
BEFORE = -1  # in place of that index, for what the model computes for its layers
_PLAIN = (Slot, type(None), bool, int, float, str, torch.dtype, torch.device)
_DRAWN = "random numbers that are drawn before the layers"


@dataclass(frozen=True)
class LayerCall:
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # as nests of Slots, like `result`
    sources: list[Value]  # for each of those Slots
    result: Any


@dataclass(frozen=True)
class Survey(Attempt):
    mode: Mode
    calls: list[LayerCall]
    ends: list[Value]  # the layers' results that the loss is computed from


def survey(
    mode: Mode, model: Model, held: Mapping[str, Slot], example: Any, purpose: Purpose
) -> Survey:
    """`example` has the model's arguments as Slots."""
    surveyor = _Surveyor(model, held, purpose)
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with (
        unset_fake_temporarily(),
        fake_mode,
        FunctionalTensorMode(),  # libraries look for fake tensors, which a trace wraps in this way
        torch.enable_grad(),
        tracing_without_dynamo(),
        surveyor.kernels,
        mode(),
        surveyor.marks,
    ):
        ends = surveyor.run(example)
    return Survey(mode, surveyor.calls, ends, masks=surveyor.kernels.masks)


class _Surveyor:
    def __init__(self, model: Model, held: Mapping[str, Slot], purpose: Purpose) -> None:
        self._model, self._held, self._device = model, held, purpose.device
        self.kernels = GpuKernels(stands_in=purpose.device is None)
        self.marks = _Marks(held_tensors(model.module))
        self.calls: list[LayerCall] = []
        self._runs: Runs[Any] = Runs()
        self._values: dict[int, tuple[Value, Tensor, int]] = {}  # by id, with the version
        self._given = 0
        self._state: Hashable = None

    def run(self, example: Any) -> list[Value]:
        self._state = _ambient_state()
        with self._holding(self._model.others), self._model.replacing_layers(self._layer):
            loss = self._model(*self._fakes(example))
        sources = self.marks.of(loss)
        if causes := sorted(source for source in sources if isinstance(source, str)):
            hint = (
                "" if causes == [_DRAWN] else ", as an auxiliary loss (output_router_logits) does"
            )
            raise Unsplittable(f"its loss depends on {causes[0]}{hint}")
        return sorted(source for source in sources if isinstance(source, tuple))

    def _fakes(self, tree: Any) -> Any:
        return pytree.tree_map_only(Slot, lambda slot: slot.fake(self._device), tree)

    def _slots(self, prefix: str) -> dict[str, Slot]:
        return {name: self._held[prefix + name] for name in held_tensors(self._model.units[prefix])}

    def _holding(self, units: Mapping[str, Any]) -> Any:
        slots = {prefix + name: s for prefix in units for name, s in self._slots(prefix).items()}
        return holding(units, self._fakes(slots))

    def _layer(self, index: int, args: Any, kwargs: Any, call: Any) -> Any:
        name, layer = self._model.layer_names[index], self._model.layers[index]
        if _ambient_state() != self._state:
            raise Unsplittable(f"it calls {name} under its own autocast, no_grad or checkpoint")
        arguments = _described((args, kwargs), f"it passes {name}")
        sources = [self._source(tensor, name) for tensor in tensors_in((args, kwargs))]

        def run() -> Any:
            with self._holding({f"{name}.": layer}):
                self.marks.current = f"what is computed inside {name} and not returned"
                result = call()
            if as_slots((args, kwargs)) != arguments:
                raise Unsplittable(f"{name} changes a list or dictionary that it is passed")
            return _described(result, f"{name} returns")

        result = self._runs.once(layer, (arguments, self._slots(f"{name}.")), run)
        self.marks.current, self.marks.draws_count = None, index + 1 < len(self._model.layers)
        self.calls.append(LayerCall(arguments, sources, result))
        # Like a real result, none is a leaf, so that the model may write to it.
        tensors = pytree.tree_map_only(Tensor, torch.clone, self._fakes(result))
        for position, tensor in enumerate(tensors_in(tensors)):
            self._values[id(tensor)] = (index, position), tensor, tensor._version
            self.marks.add(tensor, {(index, position)})
        return tensors

    def _source(self, tensor: Tensor, taker: str) -> Value:
        if id(tensor) not in self._values:
            if any(source != _DRAWN for source in self.marks.of(tensor)):
                raise Unsplittable(f"it computes an argument of {taker} between its layers")
            self._values[id(tensor)] = (BEFORE, self._given), tensor, tensor._version
            self._given += 1
        value, _, version = self._values[id(tensor)]
        if tensor._version != version:
            raise Unsplittable(f"an argument of {taker} is written to between the layers")
        return value


def _described(tree: Any, subject: str) -> Any:
    slots = as_slots(tree)
    for leaf in pytree.tree_leaves(slots):
        if not isinstance(leaf, _PLAIN):
            raise Unsplittable(f"{subject} a {type(leaf).__name__}, which stages cannot share")
        spread = leaf.spread if isinstance(leaf, Slot) else None
        if spread and any(place.is_partial() for place in spread.placements):
            raise Unsplittable(f"{subject} a partial sum")
    return slots


def _ambient_state() -> Hashable:
    """What bears on a layer besides its arguments. A checkpoint works by the hooks."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    casts = [(torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in ("cpu", "cuda")]
    return torch.is_grad_enabled(), hooks, *casts


class _Marks(TorchDispatchMode):
    """Passes the marks of each operator's arguments on to the memory that it writes."""

    supports_higher_order_operators = True

    def __init__(self, real: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.current: str | None = None  # the mark of all that is computed
        self.draws_count = True
        self._real = {id(tensor): name for name, tensor in real.items()}
        self._marks: dict[Any, set[Any]] = {}

    def of(self, tree: Any) -> set[Any]:
        found = [self._marks.get(_memory(t), ()) for t in leaves(tree) if isinstance(t, Tensor)]
        return set().union(*found)

    def add(self, tensor: Tensor, marks: set[Any]) -> None:
        self._marks.setdefault(_memory(tensor), set()).update(marks)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for leaf in leaves((args, kwargs)):
            if name := self._real.get(id(leaf)):
                raise Unsplittable(f"it uses '{name}' outside the layer or module that holds it")
        if DTensor in types:
            return NotImplemented  # the operators on its local tensors come back here
        result = func(*args, **(kwargs or {}))
        marks = self.of((args, kwargs))
        if self.current:
            marks.add(self.current)
        elif self.draws_count and torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            marks.add(_DRAWN)
        if marks and not getattr(func, "is_view", False):
            for tensor in (leaf for leaf in leaves(result) if isinstance(leaf, Tensor)):
                self.add(tensor, marks)
        return result


def _memory(tensor: Tensor) -> Any:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()
