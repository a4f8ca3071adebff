"""Turns the pieces that the planner cut from a stage into functions, made of this rank's own trace.

The planner's template has the traced nodes, and adds messages and the sums of gradients. As in its
model of memory, views and fusion's temporaries are not kept: each function makes those it reads.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator
from torch.fx import Node

from ..._graph_file import Record
from .._base._values import SYMBOLIC, leaves, tensors_of, value_of
from .._export._calls import read_call
from .._job._stage import Stage
from ._functions import Attribute, Body, Call, Function, Functions, Layout, Ref

_aten = torch.ops.aten
RECEIVE, SEND = "_c10d_functional.irecv.default", "_c10d_functional.isend.default"

# Inductor would turn addmm_ into a product in new memory, with a copy before it and one after.
_library = torch.library.Library("dovetail_train", "DEF")
_library.define("add_product_(Tensor(a!) total, Tensor left, Tensor right) -> ()")


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    total.addmm_(left, right)


_library.impl("add_product_", _add_product, "CompositeExplicitAutograd")


def depends_on_values(node: Node) -> bool:
    """Whether a call has a size or a number that only the data tells, or moves data to the host.

    Inductor compiles for one shape and one device here, so such a call runs on eager kernels.
    """
    values = [leaf for each in (node, *node.all_input_nodes) for leaf in leaves(value_of(each))]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    sizes = (size for tensor in tensors for size in (*tensor.shape, *tensor.stride()))
    return (
        any(isinstance(value, SYMBOLIC) for value in itertools.chain(values, sizes))
        or len({tensor.device for tensor in tensors if tensor.dim()}) > 1
        or read_call(node).downloads
    )


@dataclass
class TemplateNode:
    record: Record  # as the library lists it
    origin: Node  # the traced node that it is, or was added for
    call: Call | None = None  # None for an input, a receive and the wait for a message
    layout: Layout | None = None  # of its result, if that is one tensor
    is_eager: bool = False
    is_view: bool = False
    is_remade: bool = False  # by each function that reads it
    is_collective: bool = False
    items: list[int] = field(default_factory=list)  # the getitems that its function also runs

    @property
    def role(self) -> str:
        return str(self.record["role"])

    @functools.cached_property
    def sources(self) -> list[int]:
        found: list[int] = []
        if self.call:
            self.call.map(Ref, lambda ref: found.append(ref.number))
        return found


class Run(NamedTuple):
    """A function, and the template's nodes that it takes and gives."""

    function: Function
    reads: Sequence[int]
    writes: Sequence[int]


class Pieces:
    def __init__(
        self, stage: Stage, listing: Record, microbatches: int, functions: Functions, compiles: bool
    ) -> None:
        self._pieces: list[list[int]] = listing["pieces"]
        self._functions, self._compiles, self._microbatches = functions, compiles, microbatches
        graphs = {"forward": stage.graphs.forward, "backward": stage.graphs.backward}
        traced = {
            (half, node.name): node
            for half, module in graphs.items()
            for node in module.graph.nodes
        }
        self.nodes: list[TemplateNode] = []
        self._sum_of: dict[int, int] = {}  # from an add to the accumulator that it writes
        self._changing: set[int] = set()  # buffers that the stage writes, and views of them
        self._followers: set[int] = set()
        for number, record in enumerate(listing["nodes"]):
            self.nodes.append(
                node := TemplateNode(record, traced[record["graph"], record["origin"]])
            )
            if isinstance(value := value_of(node.origin), torch.Tensor):
                node.layout = Layout.of(value)
            if node.origin in stage.graphs.updates:
                self._changing.add(number)
            if node.role in ("parameter", "data"):
                continue
            if "op" in record:
                self._read_added(number, node)
            else:
                self._read_traced(number, node)
        self._readers: dict[int, list[int]] = defaultdict(list)
        for number, node in enumerate(self.nodes):
            for source in () if node.is_remade else self._expand([number])[0]:
                self._readers[source].append(number)
        self._runs: dict[tuple[int, ...], Run] = {}

    def _inputs(self, node: TemplateNode) -> list[Ref]:
        return [Ref(self._sum_of.get(number, number)) for number in node.record["inputs"]]

    def _read_traced(self, number: int, node: TemplateNode) -> None:
        origin, effects = node.origin, read_call(node.origin)
        refs = dict(zip(node.record["arguments"], self._inputs(node), strict=True))

        def argument(source: Node) -> Ref | Attribute:
            if source.op == "get_attr" and not tensors_of(source):
                return Attribute(attribute_of(source))
            return refs[source.name]

        node.call = Call(origin.target, origin.args, origin.kwargs).map(Node, argument)
        node.is_collective = effects.group is not None or effects.blocks_on is not None
        has_effects = effects.is_asynchronous or effects.waits or effects.pinned
        node.is_eager = (
            node.is_collective or has_effects or not tensors_of(origin) or depends_on_values(origin)
        )
        if origin.target is operator.getitem:
            whole = self.nodes[node.sources[0]]
            node.is_view, node.is_remade = True, whole.is_remade
            if not whole.is_remade:
                whole.items.append(number)
                self._followers.add(number)
        else:
            node.is_view = bool(effects.views) and not (effects.writes or has_effects)
        reads_changing = not self._changing.isdisjoint(node.sources)
        if node.is_view and reads_changing:
            self._changing.add(number)
        elif reads_changing and node.layout:
            node.is_eager = True  # Inductor would hand on the buffer itself in place of a copy
        if origin.target is not operator.getitem:
            is_repeatable = not (
                effects.random or effects.writes or reads_changing or node.is_eager
            )
            node.is_remade = node.is_view or (node.record["temporary"] and is_repeatable)

    def _read_added(self, number: int, node: TemplateNode) -> None:
        assert node.layout
        op, inputs = node.record["op"], tuple(self._inputs(node))
        layout = node.layout._replace(dtype=getattr(torch, node.record["dtype"]))
        node.layout = layout = layout.contiguous() if node.record["contiguous"] else layout
        like = {"dtype": layout.dtype, "device": layout.device}
        if node.role == "add":
            node.call = Call(_aten.add_.Tensor, inputs, {})
            self._sum_of[number] = inputs[0].number
        elif node.role == "loss":
            node.call = Call(_aten.clone.default, inputs, {})
        elif op == "aten.ones.default":  # the loss's own gradient, which makes the sums means
            node.call = Call(_aten.full.default, (layout.shape, 1 / self._microbatches), like)
            node.is_remade = True
        elif op == "aten._to_copy.default":
            node.call = Call(_aten._to_copy.default, inputs, like)
        else:
            node.is_eager = True
            if op == "aten.zeros.default":
                node.call = Call(_zeros, (layout.shape, layout.stride), like)
            elif node.role == "gradient":
                node.call = Call(_aten.alias.default, inputs, {})
            elif op == SEND:
                node.call = Call(_aten.contiguous.default, inputs, {})

    def _expand(self, members: Sequence[int]) -> tuple[list[int], list[int]]:
        """What these nodes read from outside; and they in order, with what is remade for them."""
        reads: list[int] = []
        calls, seen, pending = [], set(members), list(reversed(members))
        while pending:
            source = next((n for n in self.nodes[pending[-1]].sources if n not in seen), None)
            if source is None:
                calls.append(pending.pop())
            else:
                seen.add(source)
                (pending if self.nodes[source].is_remade else reads).append(source)
        return reads, calls

    def names(self, piece: int) -> list[str]:
        return [self.nodes[number].record["name"] for number in self._pieces[piece]]

    def is_collective(self, piece: int) -> bool:
        return any(self.nodes[number].is_collective for number in self._pieces[piece])

    def parts(self, piece: int) -> Iterator[tuple[int, ...]]:
        """A piece's nodes, in runs that are all compiled or all not. A message stands alone."""

        def kind(number: int) -> tuple[bool, int]:
            node = self.nodes[number]
            is_alone = node.call is None or node.role == "message"
            return node.is_eager or not self._compiles, number if is_alone else -1

        kept = (n for n in self._pieces[piece] if not self.nodes[n].is_remade)
        for _, part in itertools.groupby((n for n in kept if n not in self._followers), kind):
            yield tuple(part)

    def run(self, part: tuple[int, ...]) -> Run:
        if part not in self._runs:
            self._runs[part] = self._build(part)
        return self._runs[part]

    def _with_items(self, number: int) -> Iterator[int]:
        yield number
        for item in self.nodes[number].items:
            yield from self._with_items(item)

    def _with_sums_in_products(self, numbers: Sequence[int]) -> dict[int, Call]:
        """These nodes' calls. A product that is only added to a gradient is computed into that."""
        calls = {number: call for number in numbers if (call := self.nodes[number].call)}
        for number in [number for number in calls if self.nodes[number].role == "add"]:
            total, term = calls[number].args
            product = calls.get(term.number)
            if (
                product is not None
                and product.target is _aten.mm.default
                and self._readers[term.number] == [number]
                and self.nodes[term.number].layout == self.nodes[total.number].layout
            ):
                fused = torch.ops.dovetail_train.add_product_.default
                calls[term.number] = Call(fused, (total, *product.args), {})
                del calls[number]
        return calls

    def _build(self, part: tuple[int, ...]) -> Run:
        members = [each for number in part for each in self._with_items(number)]
        inside, nodes = set(members), self.nodes
        reads, numbers = self._expand(members)
        calls = self._with_sums_in_products(numbers)
        writes = [
            number
            for number in members
            if nodes[number].role in ("loss", "gradient", "message")
            or not inside.issuperset(self._readers[number])
        ]
        places = {number: place for place, number in enumerate([*reads, *calls])}
        body = Body(
            len(reads),
            [call.map(Ref, lambda r: Ref(places[r.number])) for call in calls.values()],
            [places[number] for number in writes],
        )
        layouts = [layout for number in (*reads, *writes) if (layout := nodes[number].layout)]
        # One kernel has nothing to be fused with, but flex_attention is one only if compiled.
        has_body = any(isinstance(call.target, HigherOrderOperator) for call in body.calls)
        is_compiled = (
            self._compiles
            and not nodes[part[0]].is_eager
            and (has_body or sum(not nodes[number].is_view for number in calls) > 1)
            and len(layouts) == len(reads) + len(writes)
        )
        return Run(self._functions.make(body, layouts if is_compiled else None), reads, writes)


def attribute_of(node: Node) -> Any:
    value = operator.attrgetter(node.target)(node.graph.owning_module)
    return getattr(value, "real_obj", value)  # tracing wraps objects in FakeScriptObject


def _zeros(shape: Sequence[int], stride: Sequence[int], **like: Any) -> torch.Tensor:
    return torch.empty_strided(shape, stride, **like).zero_()
