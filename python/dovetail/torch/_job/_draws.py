"""Gives a checkpoint's recomputation the random numbers that its forward drew.

In eager mode a checkpoint rewinds the generator, which no trace shows. So while a stage is traced,
each random operator is numbered by the CPU generator's seed, which the checkpoint rewinds too.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode

from .._base._values import tensors_of
from .._export._calls import read_call

_aten = torch.ops.aten


class Draws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[str, int] = {}  # by the name of the node

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo skips the bodies of flex_attention and torch.cond, which need it."""
        return True

    @contextmanager
    def watch(self) -> Iterator[None]:
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(0)
        try:
            with self:
                yield
        finally:
            torch.set_rng_state(state)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        tracing = get_proxy_mode() if is_seeded else None
        if tracing is None:
            return func(*args, **(kwargs or {}))
        graph = tracing.tracer.graph
        earlier = len(graph.nodes)
        result = func(*args, **(kwargs or {}))
        added = list(itertools.islice(reversed(graph.nodes), len(graph.nodes) - earlier))
        for node in reversed(added):
            if node.op == "call_function" and read_call(node).random:
                self._numbers[node.name] = number = torch.default_generator.initial_seed()
                torch.default_generator.manual_seed(number + 1)
        return result

    def reuse_in_backward(self, joint: Graph) -> None:
        """Replaces each repeated draw by the first, which the forward then saves."""
        firsts: dict[int, Node] = {}
        for node in list(joint.nodes):
            number = self._numbers.get(node.name)
            if number is None or (first := firsts.setdefault(number, node)) is node:
                continue
            if _describe(first) != _describe(node):
                raise ValueError(
                    f"a checkpoint recomputes {node.target} from the random numbers that its "
                    f"forward gave {first.target}; let it save all its random operators or none"
                )
            if node.target is _aten.native_dropout.default:
                _apply_mask(node, first)
            else:
                node.replace_all_uses_with(first)
            joint.erase_node(node)


def _describe(node: Node) -> str:
    return str((node.target, [tensor.shape for tensor in tensors_of(node)]))


def _apply_mask(dropout: Node, first: Node) -> None:
    """The mask is smaller than the result, so only that is saved."""
    graph, (source, rate, *_) = dropout.graph, dropout.args
    with graph.inserting_after(first):
        mask = graph.call_function(operator.getitem, (first, 1))
    mask.meta = first.meta | {"val": first.meta["val"][1]}
    for item in list(dropout.users):
        if item.args[1] == 0:
            item.target = _aten.native_dropout_backward.default
            item.args = (source, mask, 1 / (1 - rate) if rate < 1 else 0.0)
        else:
            item.replace_all_uses_with(mask)
            graph.erase_node(item)
