"""Turns traced values into plain numbers, without adding guards to the traced program."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node

from ..._graph_file import Record
from ._version import size_hint

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_FINDS_SIZES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_PLAIN = frozenset((bool, int, str))
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)


def leaves(tree: Any) -> Iterator[Any]:
    """The items of nested lists, tuples and dicts, in order."""
    if isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def nodes_in(tree: Any) -> list[Node]:
    """The nodes among some arguments, in order and with repeats."""
    if type(tree) is Node:
        return [tree]
    found: list[Node] = []
    torch.fx.map_arg(tree, found.append)
    return found


def value_of(argument: Any) -> Any:
    """What a node held when it was traced; any other argument is its own value."""
    if not isinstance(argument, Node):
        return argument
    if (value := argument.meta.get("val")) is not None:
        return value
    if argument.op == "get_attr":
        value = argument.graph.owning_module
        for part in argument.target.split("."):
            value = getattr(value, part, None)
        return value
    if "val" in argument.meta:
        return None
    # Activation checkpointing wraps random operators in these two, and records no value.
    if argument.target is run_and_save_rng_state:
        items = {user.args[1]: value_of(user) for user in argument.users}
        return items.get(0), items.get(1)
    if argument.target is run_with_rng_state:
        return _retrace(argument)
    return None


def _retrace(node: Node) -> Any:
    (_, op, *args), kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
    # The forward pass made the same call, so any guard that it needs exists already.
    with detect_fake_mode([args, kwargs]) or FakeTensorMode():
        return op(*args, **kwargs)


def trace_new_nodes(graph: Graph, mode: FakeTensorMode) -> None:
    """Gives a value to each operator that a pass added without one, as Inductor would later."""
    for node in graph.nodes:
        if "val" in node.meta or node.op != "call_function" or not node.users:
            continue
        if isinstance(node.target, _OPERATORS) or node.target is operator.getitem:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
            if _FINDS_SIZES.isdisjoint(getattr(node.target, "tags", ())):
                with contextlib.suppress(Exception), mode:
                    if (value := node.target(*args, **kwargs)) is not None:
                        node.meta["val"] = value


def tensors_of(node: Node) -> list[torch.Tensor]:
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


class Values:
    """Describes tensors and arguments, reading each symbolic size as its example value."""

    def __init__(self, unknown_size: int) -> None:
        self._unknown_size = unknown_size
        self._hints: dict[Any, int] = {}
        self._tensors: dict[Any, tuple[Record, int]] = {}

    def integer(self, size: int | torch.SymInt) -> int:
        if not isinstance(size, torch.SymInt):
            return size
        symbol = size.node  # int(size) would specialise the program to this one size
        if symbol.hint is not None:
            return int(symbol.hint)
        key = (symbol.shape_env, symbol.expr)
        if key not in self._hints:
            self._hints[key] = size_hint(symbol.shape_env, symbol.expr, self._unknown_size)
        return self._hints[key]

    def tensor(self, tensor: torch.Tensor) -> tuple[Record, int]:
        """The dtype, the shape and any strides that are not contiguous; and the dense size.

        Equal tensors share the record, so it must not be changed.
        """
        key = dtype, shape, stride = tensor.dtype, tensor.shape, tensor.stride()
        try:
            known = self._tensors.get(key)
        except TypeError:  # a symbolic size has no hash
            key = dtype, shape, stride = dtype, self._extents(shape), self._extents(stride)
            known = self._tensors.get(key)
        if known is None:
            record: Record = {"dtype": _short_name(dtype), "shape": list(shape)}
            if not _is_contiguous(shape, stride):
                record["stride"] = list(stride)
            known = self._tensors[key] = record, math.prod(shape) * int(dtype.itemsize)
        return known

    def attribute(self, argument: Any) -> Any:
        """An argument as a JSON value, or None for tensors and what has no such form."""
        if isinstance(argument, list) and _PLAIN.issuperset(map(type, argument)):
            return argument
        value = value_of(argument)
        if type(value) in _PLAIN:
            return value
        if isinstance(value, torch.SymInt):
            return self.integer(value)
        if isinstance(value, SYMBOLIC):
            value = value.node.hint
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)  # JSON has no token for inf, -inf or nan
        if isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, (complex, *_ENUMS)):
            return _short_name(value)
        if isinstance(value, torch.device):
            return value.type  # the index would make the ranks' files differ
        if isinstance(value, dict):  # such as a collective's `config`; as text, it can be compared
            fields = sorted((str(key), self.attribute(item)) for key, item in value.items())
            return ", ".join(f"{key}={item}" for key, item in fields if item is not None) or None
        if isinstance(value, (list, tuple)):
            items = [self.attribute(item) for item in value]
            return None if None in items else items
        return None

    def _extents(self, sizes: Sequence[int | torch.SymInt]) -> tuple[int, ...]:
        # A difference of two guessed sizes can come out negative.
        return tuple(max(0, self.integer(size)) for size in sizes)


def has_guessed_shape(tensor: torch.Tensor) -> bool:
    """Whether a size depends on data and the program gave no hint for it."""
    for size in tensor.shape:
        if isinstance(size, torch.SymInt) and size.node.hint is None:
            env = size.node.shape_env
            for symbol in size.node.expr.free_symbols:
                if symbol not in env.backed_var_to_val and symbol not in env.var_to_hint_override:
                    return True
    return False


def _short_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _is_contiguous(shape: Sequence[int], stride: Sequence[int]) -> bool:
    if 0 in shape:
        return True
    expected = 1
    for size, step in zip(reversed(shape), reversed(stride), strict=True):
        if size != 1 and step != expected:
            return False
        expected *= size
    return True
