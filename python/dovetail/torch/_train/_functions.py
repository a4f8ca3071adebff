"""Makes a function of a list of calls, compiled by Inductor or not. Equal lists share one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._guards import TracingContext, tracing
from torch._prims_common import is_non_overlapping_and_dense_or_false, make_contiguous_strides_for
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate

# It empties the list that it is given, so that each input is freed after its last use.
Function = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Ref:
    """The result of the call with this number."""

    number: int


@dataclass(frozen=True, repr=False)
class Attribute:
    """An argument that cannot be written as code, such as the body of a higher-order operator."""

    value: Any

    def __repr__(self) -> str:
        return f"<{id(self.value)}>"


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def contiguous(self) -> Layout:
        return self._replace(stride=make_contiguous_strides_for(self.shape))

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


class Call(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def map(self, kind: type, change: Callable[[Any], Any]) -> Call:
        """With `change` applied to each argument of this type."""
        args, kwargs = map_aggregate(
            (self.args, dict(self.kwargs)), lambda x: change(x) if isinstance(x, kind) else x
        )
        return Call(self.target, args, kwargs)


class Body(NamedTuple):
    """The inputs are numbered from 0, and then the calls."""

    input_count: int
    calls: Sequence[Call]
    outputs: Sequence[int]


class Functions:
    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], tuple[Function, Body]] = {}  # a body keeps its ids taken
        self.compiled_count = 0

    def make(self, body: Body, layouts: Sequence[Layout] | None) -> Function:
        """It is compiled if it has `layouts`: those of its inputs, and then of its outputs."""
        # Text tells 1 from 1.0 and from True.
        key = tuple(call.target for call in body.calls), repr(body), repr(layouts)
        if key not in self._known:
            function = _module(body).forward if layouts is None else _compile(body, layouts)
            self._known[key] = function, body
            self.compiled_count += layouts is not None
        return self._known[key][0]


def _module(body: Body) -> GraphModule:
    graph = Graph()
    attributes: dict[str, Any] = {}

    def fetch(attribute: Attribute) -> Node:
        name = f"attribute_{len(attributes)}"
        attributes[name] = attribute.value
        return graph.get_attr(name)

    inputs = graph.placeholder("inputs")
    inputs.meta["steal_arg"] = True  # Inductor's wrapper then empties the caller's list
    nodes = [graph.call_method("pop", (inputs, 0)) for _ in range(body.input_count)]
    for call in body.calls:
        nodes.append(
            graph.call_function(*call.map(Ref, lambda r: nodes[r.number]).map(Attribute, fetch))
        )
    graph.output(tuple(nodes[number] for number in body.outputs))
    return GraphModule(attributes, graph)


def _compile(body: Body, layouts: Sequence[Layout]) -> Function:
    from torch._inductor import compile as inductor_compile
    from torch._inductor.inductor_prims import force_stride_order

    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with mode:
        examples = [layout.empty() for layout in layouts]
    # Later pieces take views of the outputs, so those must have the strides that were traced.
    calls, outputs = list(body.calls), list(body.outputs)
    for place, example in enumerate(examples[body.input_count :]):
        if is_non_overlapping_and_dense_or_false(example):
            calls.append(Call(force_stride_order, (Ref(outputs[place]), example.stride()), {}))
            outputs[place] = body.input_count + len(calls) - 1
    module = _module(Body(body.input_count, calls, outputs))
    with tracing(TracingContext(mode)):
        # A CUDA graph would overwrite one microbatch's results with the next one's.
        options = {"triton.cudagraphs": False}
        function: Function = inductor_compile(module, [examples[: body.input_count]], options)
    return function
