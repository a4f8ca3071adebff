"""Finds the storage behind every tensor of a graph.

Traced values show most aliasing, since fake views share a fake storage. Schemas supply the rest:
a trace of real tensors gives each value a storage of its own, and so does the fake wait_tensor.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ._calls import Call
from ._errors import refusal
from ._values import leaves, value_of


@dataclass(eq=False)
class Storage:
    """One allocation, made by one output of one node."""

    node: Node
    position: int
    _tied_to: Storage | None = None

    @property
    def label(self) -> str:
        return f"{self.node.name}:{self.position}" if self.position else str(self.node.name)

    @property
    def region(self) -> Storage:
        """The same object for all storages that might be the same memory at run time."""
        storage = self
        while storage._tied_to is not None:
            storage = storage._tied_to
        return storage

    def tie(self, other: Storage) -> None:
        if self.region is not other.region:
            self.region._tied_to = other.region


@dataclass(frozen=True)
class Result:
    """One output of a node. A non-tensor has neither a tensor nor a storage."""

    position: int
    tensor: torch.Tensor | None = None
    storage: Storage | None = None


class Storages:
    """The results of all nodes, added in graph order."""

    def __init__(self) -> None:
        self._trees: dict[Node, Any] = {}  # a node's value, with a Result for each leaf
        self._inputs: dict[StorageWeakRef, Storage] = {}

    def results(self, node: Node) -> list[Result]:
        return list(leaves(self._trees[node]))

    def held_by(self, node: Node) -> list[Storage]:
        return [result.storage for result in self.results(node) if result.storage]

    def item_position(self, getitem: Node) -> int:
        """Where the item starts among the flattened outputs of its container."""
        return next((result.position for result in leaves(self._item(getitem))), 0)

    def add_input(self, node: Node) -> None:
        results = []
        for position, leaf in enumerate(leaves(value_of(node))):
            if isinstance(leaf, torch.Tensor):
                storage = self._inputs.setdefault(_identity(node, leaf), Storage(node, position))
                results.append(Result(position, leaf, storage))
            else:
                results.append(Result(position))
        self._trees[node] = _nest(value_of(node), results)

    def add_call(self, node: Node, call: Call) -> None:
        if call.op == "getitem":
            item = self._item(node)
            results = [Result(k, r.tensor, r.storage) for k, r in enumerate(leaves(item))]
            self._trees[node] = _nest(item, results)
            return
        self._trees[node] = _nest(value_of(node), self._call_results(node, call))
        if call.changes_layout:  # after x.set_(y), the node x stands for y's memory too
            for written in call.writes:
                for old, new in zip(self.held_by(written), self.held_by(node), strict=False):
                    old.tie(new)

    def _item(self, getitem: Node) -> Any:
        container, index = getitem.args
        try:
            return self._trees[container][index]
        except (LookupError, TypeError):
            raise refusal(getitem, f"'{container}' has no item {index!r}") from None

    def _call_results(self, node: Node, call: Call) -> list[Result]:
        # Only the node's own arguments count: passes copy meta["val"] between unrelated nodes.
        shared = {
            _identity(argument, result.tensor): result.storage
            for argument in node.all_input_nodes
            for result in self.results(argument)
            if result.tensor is not None
        }
        declared = self._declared_bases(node, call)
        fresh: dict[StorageWeakRef, Storage] = {}
        results = []
        for position, leaf in enumerate(leaves(value_of(node))):
            if not isinstance(leaf, torch.Tensor):
                results.append(Result(position))
                continue
            identity, base = _identity(node, leaf), declared.get(position)
            storage = base if base and not call.may_copy else shared.get(identity)
            if storage is None:
                storage = Storage(node, position)
                storage.tie(fresh.setdefault(identity, base or storage))
            results.append(Result(position, leaf, storage))
        return results

    def _declared_bases(self, node: Node, call: Call) -> dict[int, Storage]:
        """By flattened output, the storage that the schema says it aliases."""
        value = value_of(node)
        returns = value if len(call.views) > 1 else [value]
        bases: dict[int, Storage] = {}
        position = 0
        for returned, aliased in zip(returns, call.views, strict=False):
            sources = [storage for base in aliased for storage in self.held_by(base)]
            for k, _ in enumerate(leaves(returned)):
                if sources:  # a list of views has one base, or one base for each item
                    bases[position] = sources[min(k, len(sources) - 1)]
                position += 1
        return bases


def _identity(node: Node, tensor: torch.Tensor) -> StorageWeakRef:
    if is_traceable_wrapper_subclass(tensor):
        kind = type(tensor).__name__
        raise refusal(node, f"it holds a {kind}; trace plain tensors, or go through AOTAutograd")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise refusal(node, "only dense tensors are supported")
    return StorageWeakRef(tensor.untyped_storage())


def _nest(model: Any, results: list[Result]) -> Any:
    """Arrange a flat list of results as the leaves of `model` are arranged."""
    remaining = iter(results)

    def build(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: build(item) for key, item in part.items()}
        if isinstance(part, (list, tuple)):
            return [build(item) for item in part]
        return next(remaining)

    return build(model)
