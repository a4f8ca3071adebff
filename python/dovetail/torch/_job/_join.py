"""Makes the graphs of a stage by copying those of its parts, one after another.

A trace that stands for many layers is copied once for each. The forwards are connected by the
values that the parts take and give, and the backwards by the sums of those values' gradients.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node

from .._base._values import tensors_of
from ._fakes import Copier
from ._graphs import StageGraphs, add_call
from ._trace import Slot

_aten = torch.ops.aten


@dataclass(frozen=True)
class Part:
    name: str  # goes in front of its nodes' names
    graphs: StageGraphs
    takes: Sequence[Hashable]  # a value for each input of the graphs
    gives: Mapping[Hashable, int]  # the outputs that are wanted, with their positions
    is_whole: bool = True  # or else only what those outputs need is copied

    def needed(self) -> set[Node]:
        """The nodes of the forward that are copied, and the inputs that they read."""
        graphs = self.graphs
        roots = [graphs.outputs[position] for position in self.gives.values()]
        roots += graphs.saved if self.has_backward() else ()
        if self.is_whole:
            roots += [node for node in graphs.forward.graph.nodes if node.op == "call_function"]
            roots += [*graphs.updates, *graphs.updates.values()]
        return ancestors(roots)

    def has_backward(self) -> bool:
        return any(self.graphs.output_gradients[position] for position in self.gives.values())

    def reads(self) -> list[Hashable]:
        needed = self.needed()
        return [key for key, n in zip(self.takes, self.graphs.inputs, strict=True) if n in needed]


def ancestors(roots: Iterable[Node]) -> set[Node]:
    """With the roots themselves."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node._input_nodes
    return found


def join(
    parts: Sequence[Part],
    inputs: Mapping[Hashable, Slot],
    outputs: Sequence[Hashable],
    trained: Collection[Hashable],
    device: torch.device | None,
) -> StageGraphs:
    """Gradients come back for the `outputs` that are in `trained`."""
    largest = max((part.graphs.forward.graph for part in parts), key=lambda graph: len(graph.nodes))
    values = (tensor for node in largest.nodes for tensor in tensors_of(node))
    mode = next(tensor.fake_mode for tensor in values if isinstance(tensor, FakeTensor))
    with unset_fake_temporarily(), torch.no_grad():
        joiner = _Joiner(mode, device or torch.device("cpu"))
        sources = [joiner.add_input(key, slot) for key, slot in inputs.items()]
        copies = [joiner.add_forward(part) for part in parts]
        results = [joiner.add_output(key) for key in outputs]
        tangents = [joiner.add_tangent(key) if key in trained else None for key in outputs]
        for copy in reversed(copies):
            joiner.add_backward(copy)
        gradients = [joiner.gradients.get(key) for key in inputs]
    forward, backward = joiner.forward, joiner.backward
    forward.graph.output(())
    backward.graph.output(())
    return StageGraphs(
        forward, backward, sources, gradients, results, tangents, joiner.saved, joiner.updates
    )


def copy_of(
    graphs: StageGraphs, inputs: Sequence[Slot], device: torch.device | None
) -> StageGraphs:
    takes: dict[Hashable, Slot] = {("input", k): slot for k, slot in enumerate(inputs)}
    gives: dict[Hashable, int] = {("output", k): k for k in range(len(graphs.outputs))}
    trained = [key for key, position in gives.items() if graphs.output_gradients[position]]
    return join([Part("", graphs, list(takes), gives)], takes, list(gives), trained, device)


class _Copy:
    """One copy of a part."""

    def __init__(self, part: Part, mode: FakeTensorMode) -> None:
        self.part, self._values = part, Copier(mode)
        self.nodes: dict[Node, Node] = {}

    def connect(self, placeholder: Node, node: Node) -> None:
        self.nodes[placeholder] = node
        for old, new in zip(tensors_of(placeholder), tensors_of(node), strict=True):
            self._values.connect(old, new)

    def add(self, old: Node, source: GraphModule, module: GraphModule) -> None:
        name, target = f"{self.part.name}.{old.name}".lstrip("."), old.target
        if old.op == "get_attr":
            target = f"_constant{len(module.graph.nodes)}"
            setattr(module, target, getattr(source, old.target))
        args, kwargs = torch.fx.map_arg((old.args, old.kwargs), self.nodes.__getitem__)
        node = self.nodes[old] = module.graph.create_node(old.op, target, args, kwargs, old.name)
        node.name, node.meta = name, dict(old.meta)
        if "val" in old.meta:
            node.meta["val"] = self._values.copy(old.meta["val"])


class _Joiner:
    def __init__(self, mode: FakeTensorMode, device: torch.device) -> None:
        self._mode, self._device = mode, device
        self.forward, self.backward = GraphModule({}, Graph()), GraphModule({}, Graph())
        self._values: dict[Hashable, Node] = {}
        self.gradients: dict[Hashable, Node] = {}
        self.saved: dict[Node, Node] = {}
        self.updates: dict[Node, Node] = {}
        self._counts: dict[str, int] = defaultdict(int)

    def _placeholder(self, graph: Graph, word: str, value: Any) -> Node:
        self._counts[word] += 1
        node = graph.placeholder(f"{word}_{self._counts[word]}")
        node.meta["val"] = value
        return node

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return FakeTensor(self._mode, torch.empty(shape, dtype=dtype, device="meta"), self._device)

    def add_input(self, key: Hashable, slot: Slot) -> Node:
        value = self._empty(slot.shape, slot.dtype)
        self._values[key] = self._placeholder(self.forward.graph, "primals", value)
        return self._values[key]

    def add_forward(self, part: Part) -> _Copy:
        graphs, copy, needed = part.graphs, _Copy(part, self._mode), part.needed()
        for key, placeholder in zip(part.takes, graphs.inputs, strict=True):
            if placeholder in needed:
                copy.connect(placeholder, self._values[key])
        for node in graphs.forward.graph.nodes:
            if node in needed and node.op != "placeholder":
                copy.add(node, graphs.forward, self.forward)
        for key, position in part.gives.items():
            self._values[key] = copy.nodes[graphs.outputs[position]]
        if part.is_whole:
            self.updates |= {copy.nodes[a]: copy.nodes[b] for a, b in graphs.updates.items()}
        return copy

    def add_output(self, key: Hashable) -> Node:
        """What a stage only passes on needs memory of its own."""
        node = self._values[key]
        return add_call(node.graph, _aten.clone.default, node) if node.op == "placeholder" else node

    def add_tangent(self, key: Hashable) -> Node:
        value = self._values[key].meta["val"]
        empty = self._empty(value.shape, value.dtype)
        self.gradients[key] = self._placeholder(self.backward.graph, "tangents", empty)
        return self.gradients[key]

    def add_backward(self, copy: _Copy) -> None:
        part, graphs, graph = copy.part, copy.part.graphs, self.backward.graph
        if not part.has_backward():
            return
        for original, placeholder in graphs.saved.items():
            if (node := copy.nodes[original]) not in self.saved:
                with graph.inserting_before():
                    self.saved[node] = self._placeholder(graph, "saved", node.meta["val"])
            copy.nodes[placeholder] = self.saved[node]
        for key, position in part.gives.items():
            if tangent := graphs.output_gradients[position]:
                copy.connect(tangent, _dense(self.gradients.pop(key)))
        for node in graphs.backward.graph.nodes:
            if node.op not in ("placeholder", "output"):
                copy.add(node, graphs.backward, self.backward)
        for key, gradient in zip(part.takes, graphs.gradients, strict=True):
            if gradient is not None:
                node = copy.nodes[gradient]
                if key in self.gradients:
                    node = add_call(graph, _aten.add.Tensor, self.gradients[key], node)
                self.gradients[key] = node


def _dense(gradient: Node) -> Node:
    """As every backward was traced to receive it."""
    if gradient.meta["val"].is_contiguous() and not gradient.meta["val"].storage_offset():
        return gradient
    dense = torch.contiguous_format
    return add_call(gradient.graph, _aten.clone.default, gradient, memory_format=dense)
