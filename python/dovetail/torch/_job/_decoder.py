"""Splits a whole language model into stages, at its layers.

Each stage computes again what the model derives from the keywords alone, such as masks and rotary
positions. Whatever else a later stage needs is passed along the pipeline.
"""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .._export._calls import read_call
from ._graphs import StageGraphs
from ._join import Part, join
from ._model import Model, Unsplittable
from ._parts import KEYWORDS, TARGETS, TOKENS, Parts, PartTracer
from ._stage import Stage, blamed
from ._trace import Purpose, Slot, StageCall, Trace, held_by, slots_in

Balance = Callable[[Sequence[StageGraphs]], list[int]]  # gives the number of parts in each stage


class Decoder:
    """Its one stage holds the whole model, until the first `trace` divides that for good."""

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[..., Any] | None,
        count: int,
        dtype: torch.dtype | None,
        shard: Any,
    ) -> None:
        self._model = model = Model(module, loss)
        self._count, self._label = count, f"the model ({type(module).__name__})"
        if count > len(model.layers) + 2:
            raise ValueError(
                f"{len(model.layers)} layers, the embedding and the head cannot make {count} stages"
            )
        if own := [name for name in model.loose if "." not in name]:
            raise ValueError(f"{self._label} holds '{own[0]}' itself; move that into a submodule")
        self._whole = Stage(0, module, dtype, is_last=True, holders=model.children)
        self._whole.choose_storage(shard)
        names = {identity: name for name, identity in self._whole.identities.items()}
        tensors = held_by(model.children) | held_by(model.units)
        self._first_names = {name: names[id(tensor)] for name, tensor in tensors.items()}
        self.stages, self._spans = [self._whole], [slice(None)]

    def trace(
        self,
        inputs: tuple[Any, ...],
        targets: tuple[Any, ...],
        keywords: dict[str, Any],
        purpose: Purpose,
        balance: Balance,
    ) -> None:
        """Takes nests of Slots."""
        _check_example(inputs, targets, keywords, self._model.loss)
        whole = self._whole.held_for(purpose)
        held = {name: whole[first] for name, first in self._first_names.items()}
        try:
            with blamed(f"trace {self._label}", inputs, passing=Unsplittable), _naming_branches():
                parts = self._trace_parts(held, (inputs[0], targets, keywords), purpose)
            if len(self.stages) < self._count:
                self._divide(parts.parts, balance([part.graphs for part in parts.parts]))
            self._assemble(parts, targets, keywords, purpose)
        except Unsplittable as error:
            raise ValueError(
                f"cannot split {self._label} into {self._count} stages, since {error}"
            ) from None

    def _trace_parts(self, held: Mapping[str, Slot], example: Any, purpose: Purpose) -> Parts:
        try:
            if self._model.loose:
                raise Unsplittable(f"'{self._model.loose[0]}' is in no module beside the layers")
            parts = PartTracer(self._model, held, example, purpose).split()
            self._check_updates(parts.parts)
        except Exception:  # a module may raise anything
            if self._count > 1:
                raise
            return PartTracer(self._model, held, example, purpose).whole()
        return parts

    def _check_updates(self, parts: list[Part]) -> None:
        takers = Counter(key for part in parts for key in self._renamed(part).takes)
        for part in map(self._renamed, parts):
            own = 1 if part.is_whole else 2  # the first and the last part hold the same modules
            for key, node in zip(part.takes, part.graphs.inputs, strict=True):
                if node in part.graphs.updates and takers[key] > own:
                    raise Unsplittable(f"it updates '{key}', which a layer shares")

    def _renamed(self, part: Part) -> Part:
        """A tied tensor is one value, whichever name a part has for it."""
        names: Mapping[Any, Hashable] = self._first_names
        return replace(part, takes=[names.get(key, key) for key in part.takes])

    def _divide(self, parts: list[Part], counts: list[int]) -> None:
        self._spans = [slice(*pair) for pair in pairwise(accumulate(counts, initial=0))]
        places = self._places(parts)
        self.stages = []
        for index, span in enumerate(self._spans):
            own = set(range(len(parts))[span])
            holders = {
                prefix: unit for prefix, unit in self._model.units.items() if places[prefix] & own
            }
            is_last = index + 1 == self._count
            self.stages.append(self._whole.share(index, is_last, holders, self._first_names))

    def _places(self, parts: list[Part]) -> dict[str, set[int]]:
        """For each module, the parts whose stages hold it."""
        model, last = self._model, len(parts) - 1
        reads = {place: set(parts[place].reads()) for place in (0, last)}
        places, passed = {}, 0
        for prefix, unit in model.units.items():
            if prefix not in model.others:
                passed += 1
                places[prefix] = {passed}
            elif _is_shared(unit) and unit is not model.loss:
                places[prefix] = set(range(len(parts)))
            else:
                readers = {k for k in reads if not reads[k].isdisjoint(held_by({prefix: unit}))}
                places[prefix] = readers or {last if passed else 0}
        return places

    def _assemble(
        self, traced: Parts, targets: tuple[Any, ...], keywords: dict[str, Any], purpose: Purpose
    ) -> None:
        """Goes back from the last stage, since each passes on what the later ones need."""
        parts = [self._renamed(part) for part in traced.parts]
        data = {kind: traced.data(kind) for kind in (TOKENS, KEYWORDS, TARGETS)}
        derived = self._derived(parts[0], data[KEYWORDS]) if self._count > 1 else set()
        outputs, trained = list(parts[-1].gives), traced.trained
        for stage, span in reversed(list(zip(self.stages, self._spans, strict=True))):
            own, is_last = parts[span], stage is self.stages[-1]
            if self._count > 1:
                own = _with_prologue(own, parts[0], _wanted(own, outputs), derived)
            held = {self._first_names[name]: name for name in stage.identities}
            given = [*data[KEYWORDS], *(data[TARGETS] if is_last else ())]
            at_hand = {*held, *given, *(key for part in own for key in part.gives)}
            received = [key for key in _wanted(own, outputs) if key not in at_hand]
            if stage.index == 0:
                _require_only(received, data[TOKENS])
                received = data[TOKENS]
            inputs = {key: traced.slots[key] for key in (*held, *received, *given)}
            graphs = join(own, inputs, outputs, trained, purpose.device)
            arguments = tuple(inputs[key] for key in received)
            result = traced.result if is_last else tuple(traced.slots[key] for key in outputs)
            slots = {name: inputs[key] for key, name in held.items()}
            taken = targets if is_last else ()
            stage.adopt(
                StageCall(self._model.module, slots, arguments, keywords, targets=taken),
                Trace(graphs, result, masks=sum(traced.masks[span]), doubt=traced.doubt),
            )
            outputs = received
            trained = {key for key, node in zip(inputs, graphs.gradients, strict=True) if node}

    def _derived(self, prologue: Part, keywords: list[Hashable]) -> set[Hashable]:
        """The results of the first part that any stage can compute for itself."""
        others = self._model.others.items()
        shared = held_by({p: u for p, u in others if _is_shared(u) and u is not self._model.loss})
        at_hand = {*keywords, *(self._first_names[name] for name in shared)}
        derived = set()
        for key, position in prologue.gives.items():
            one = replace(prologue, gives={key: position})
            calls = [node for node in one.needed() if node.op == "call_function"]
            is_repeatable = not one.has_backward() and not any(read_call(n).random for n in calls)
            if is_repeatable and at_hand.issuperset(one.reads()):
                derived.add(key)
        return derived


@contextmanager
def _naming_branches() -> Iterator[None]:
    """The user has not written the model, and so needs to be told where it cannot be traced."""
    try:
        yield
    except GuardOnDataDependentSymNode as error:
        callers = [
            frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
        ]
        kinds = [type(caller).__name__ for caller in callers if isinstance(caller, nn.Module)]
        raise ValueError(
            f"{kinds[-1] if kinds else 'it'} branches on its data. Experts need an implementation "
            "that does not, such as grouped_mm; a rotary embedding may need position_ids left out"
        ) from error


def _is_shared(unit: nn.Module) -> bool:
    return next(unit.parameters(), None) is None


def _wanted(parts: list[Part], outputs: list[Hashable]) -> dict[Hashable, None]:
    return dict.fromkeys([*(key for part in parts for key in part.reads()), *outputs])


def _with_prologue(
    parts: list[Part], prologue: Part, wanted: Mapping[Hashable, None], derived: set[Hashable]
) -> list[Part]:
    """A stage starts with as much of the model's first part as it needs and can compute."""
    is_first = parts[0] is prologue
    keys = [key for key in prologue.gives if key in wanted and (is_first or key in derived)]
    gives = {key: prologue.gives[key] for key in keys}
    return [replace(prologue, gives=gives), *parts[is_first:]]


def _require_only(received: list[Hashable], tokens: list[Hashable]) -> None:
    for key in received:
        if key not in tokens:
            raise Unsplittable(f"a stage that does not hold '{key}' would need it")


def _check_example(inputs: Any, targets: Any, keywords: Mapping[str, Any], loss: Any) -> None:
    if len(inputs) != 1 or not isinstance(inputs[0], Slot):
        raise TypeError(
            "a whole model's inputs must be one tensor of token ids; give all else in keywords"
        )
    if loss is None and len(slots_in(targets)) + ("labels" in keywords) != 1:
        raise ValueError("the model's own loss needs its labels as targets, in one tensor")
    if keywords.get("use_cache") or not keywords.get("return_dict", True):
        raise ValueError("keywords cannot set use_cache or unset return_dict")
