"""Traces a model in parts: what comes before its layers, each kind of layer, and what comes after.

The first and the last part are the model's own forward, with stand-ins for the layers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from ._alike import Runs
from ._join import Part
from ._model import Model, Unsplittable
from ._survey import BEFORE, Survey, Value, survey
from ._trace import (
    Purpose,
    Slot,
    StageCall,
    Trace,
    as_it_will_run,
    as_slots,
    held_by,
    held_tensors,
    slots_in,
    tensors_in,
    trace_in,
    trace_stage,
)

# Parts also take held tensors, by name, and the tensors of the example, as (kind, position).
TOKENS, TARGETS, KEYWORDS, LOSS = "inputs", "targets", "keywords", "loss"


@dataclass
class Parts:
    parts: list[Part]  # in model order
    slots: dict[Hashable, Slot]  # of every value that they take or give
    trained: set[Hashable]  # the values that get a gradient
    result: Any  # the loss, as a nest of Slots
    masks: list[int]  # of each part, as in a Trace
    doubt: str

    def data(self, kind: str) -> list[Hashable]:
        return [key for key in self.slots if isinstance(key, tuple) and key[0] == kind]


@dataclass
class _Traced:
    name: str
    trace: Callable[[tuple[int, ...]], Trace]  # for the outputs that get no gradient
    takes: list[Hashable]
    gives: list[Hashable]
    first: Trace  # with a gradient for every output


class _Stop(Exception):
    """The last layer has been reached."""


class PartTracer:
    """Call either `split` or `whole`, once."""

    def __init__(
        self, model: Model, held: Mapping[str, Slot], example: Any, purpose: Purpose
    ) -> None:
        """`example` has the model's arguments as Slots."""
        self._model, self._held, self._example, self._purpose = model, held, example, purpose
        self._slots: dict[Hashable, Slot] = dict(held.items())
        self._data: list[Hashable] = []
        for kind, tree in zip((TOKENS, TARGETS, KEYWORDS), example, strict=True):
            for position, slot in enumerate(slots_in(tree)):
                self._slots[kind, position] = slot
                self._data.append((kind, position))
        self._traced: list[_Traced] = []
        self._layers: Runs[Trace] = Runs()

    def whole(self) -> Parts:
        call = self._call(self._model, self._model.children, ())
        self._add("", lambda _: trace_stage(call), [*call.held, *self._data], LOSS)
        return self._finish("", is_split=False)

    def split(self) -> Parts:
        model, purpose = self._model, self._purpose
        found = as_it_will_run(
            lambda mode: survey(mode, model, self._held, self._example, purpose), purpose
        )
        self._add_outer("before", found, self._before, [], BEFORE)
        for index in range(len(model.layers)):
            self._add_layer(index, found)
        self._add_outer("after", found, self._after, found.ends, LOSS)
        return self._finish(found.doubt, is_split=True)

    def _call(
        self, function: Any, holders: Mapping[str, Any], extra: tuple[Slot, ...]
    ) -> StageCall:
        held = {name: self._held[name] for name in held_by(holders)}
        arguments = (*self._example, *extra)
        return StageCall(function, held, arguments, {}, purpose=self._purpose, holders=holders)

    def _add(self, name: str, trace: Any, takes: list[Hashable], giver: Hashable) -> None:
        first = trace(())
        gives: list[Hashable] = [(giver, k) for k in range(len(first.graphs.outputs))]
        self._slots.update(zip(gives, slots_in(first.result), strict=True))
        self._traced.append(_Traced(name, trace, takes, gives, first))

    def _add_outer(
        self, name: str, found: Survey, method: Any, ends: list[Value], giver: Hashable
    ) -> None:
        extra = tuple(self._slots[value] for value in ends)
        call = self._call(functools.partial(method, found), self._model.others, extra)
        trace = functools.partial(trace_in, found.mode, call)
        self._add(name, trace, [*call.held, *self._data, *ends], giver)
        graphs = self._traced[-1].first.graphs
        for buffer, node in zip(call.held, graphs.inputs, strict=False):
            # Such an update is left out, which shows only if the buffer is saved or read again.
            if node in graphs.updates and (
                not _is_only_overwritten(node) or buffer in self._model.module.state_dict()
            ):
                raise Unsplittable(f"it updates '{buffer}' outside its layers")

    def _add_layer(self, index: int, found: Survey) -> None:
        name, layer = self._model.layer_names[index], self._model.layers[index]
        sources = found.calls[index].sources
        slots = (self._slots[value] for value in sources)
        args, kwargs = pytree.tree_map_only(
            Slot, lambda _: next(slots), found.calls[index].arguments
        )
        held = {own: self._held[f"{name}.{own}"] for own in held_tensors(layer)}
        call = StageCall(layer, held, args, kwargs, purpose=self._purpose)

        def trace(unneeded: tuple[int, ...]) -> Trace:
            run = functools.partial(trace_stage, call, unneeded)
            return self._layers.once(layer, (held, args, kwargs, unneeded), run)

        self._add(name, trace, [*(f"{name}.{own}" for own in held), *sources], index)

    def _before(self, found: Survey, *example: Any) -> list[Tensor]:
        """Returns each tensor that the model computes for a layer."""
        given: dict[Value, Tensor] = {}
        stand_in = self._stand_ins(found, {})

        def layer(index: int, args: Any, kwargs: Any, _: Any) -> Any:
            if _outline((args, kwargs)) != _outline(found.calls[index].arguments):
                raise Unsplittable("it does not call its layers in the same way each time")
            tensors = zip(found.calls[index].sources, tensors_in((args, kwargs)), strict=True)
            given.update({value: tensor for value, tensor in tensors if value[0] == BEFORE})
            if index + 1 == len(found.calls):
                raise _Stop
            return stand_in(index)

        with contextlib.suppress(_Stop), self._model.replacing_layers(layer):
            self._model(*example)
        return [given[value] for value in sorted(given)]

    def _after(self, found: Survey, tokens: Any, targets: Any, keywords: Any, *ends: Tensor) -> Any:
        stand_in = self._stand_ins(found, dict(zip(found.ends, ends, strict=True)))
        with self._model.replacing_layers(lambda index, *_: stand_in(index)):
            return self._model(tokens, targets, keywords)

    def _stand_ins(self, found: Survey, known: Mapping[Value, Tensor]) -> Callable[[int], Any]:
        """The survey has shown that nothing which is kept depends on the other results."""

        @functools.cache
        def unread(slot: Slot) -> Tensor:
            return replace(slot, requires_grad=False).fake(self._purpose.device)

        def result_of(index: int) -> Any:
            result = found.calls[index].result
            slots = enumerate(slots_in(result))
            tensors = (known[index, k] if (index, k) in known else unread(s) for k, s in slots)
            return pytree.tree_map_only(Slot, lambda _: next(tensors), result)

        return result_of

    def _finish(self, doubt: str, is_split: bool) -> Parts:
        """Goes back from the loss, since a result that no later part trains gets no gradient."""
        last = self._traced[-1]
        trained: set[Hashable] = {key for key in last.gives if self._slots[key].requires_grad}
        parts = []
        for traced in reversed(self._traced):
            graphs = traced.first.graphs
            unneeded = tuple(k for k, key in enumerate(traced.gives) if key not in trained)
            if any(graphs.output_gradients[k] for k in unneeded):
                graphs = traced.trace(unneeded).graphs
            pairs = zip(traced.takes, graphs.gradients, strict=True)
            trained |= {key for key, gradient in pairs if gradient is not None}
            gives = {key: position for position, key in enumerate(traced.gives)}
            is_outer = is_split and (traced is last or traced is self._traced[0])
            parts.append(Part(traced.name, graphs, traced.takes, gives, is_whole=not is_outer))
        masks = [traced.first.masks for traced in self._traced]
        doubt = max([doubt, *(traced.first.doubt for traced in self._traced)])
        return Parts(parts[::-1], self._slots, trained, last.first.result, masks, doubt)


def _is_only_overwritten(buffer: Node) -> bool:
    copy = torch.ops.aten.copy.default
    return all(user.target is copy and user.args[1] is not buffer for user in buffer.users)


def _outline(tree: Any) -> Any:
    return pytree.tree_map_only(Slot, lambda slot: (slot.shape, slot.dtype), as_slots(tree))
