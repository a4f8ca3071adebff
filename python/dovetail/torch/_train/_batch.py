"""Cuts a step's batch into microbatches, and describes it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import Enum
from numbers import Number
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .._base._restore import local
from .._job._job import Example
from .._job._stage import as_tuple
from .._job._trace import Slot

# Any other object may hold tensors, or change, without its text showing it.
_PLAIN = (NoneType, Number, str, bytes, Enum, slice, range, torch.dtype, torch.device)


def normalised(inputs: Any, targets: Any, keywords: Mapping[str, Any]) -> Example:
    return Example(as_tuple(inputs), as_tuple(targets), dict(sorted(keywords.items())))


def _named(batch: Example) -> Iterator[tuple[str, Any]]:
    """Each leaf, as the user would write it."""
    parts = {"inputs": batch.inputs, "targets": batch.targets}
    trees = {name: tree[0] if len(tree) == 1 else tree for name, tree in parts.items()}
    for name, tree in (*trees.items(), *batch.keywords.items()):
        for path, leaf in pytree.tree_leaves_with_path(tree):
            yield name + pytree.keystr(path), leaf


def describe(microbatch: Example) -> list[str]:
    """All that a trace takes from it, as ends of sentences."""

    def text(name: str, leaf: Any) -> str:
        if isinstance(leaf, _PLAIN):
            return repr(leaf)
        if not isinstance(leaf, Tensor):
            raise ValueError(
                f"{name} is of the type {type(leaf).__name__}, which a step cannot look into; "
                "give tensors, numbers and strings, alone or in tuples, lists and dicts"
            )
        slot = Slot.of(leaf)
        return f"{slot} placed as {slot.spread.placements}" if slot.spread else str(slot)

    return [f"has {name} = {text(name, x)} in a microbatch" for name, x in _named(microbatch)]


def _rows(tree: Any) -> int | None:
    tensors = (leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor))
    return next((len(tensor) for tensor in tensors if tensor.dim()), None)


def split(batch: Example, example: Example, count: int) -> list[Example]:
    """A keyword is cut only if it has a row for each sample, here and in the example."""
    rows, example_rows = _rows(batch.inputs), _rows(example.inputs)
    shared = {
        name: value
        for name, value in batch.keywords.items()
        if _rows(value) != rows or _rows(example.keywords.get(name, example.inputs)) != example_rows
    }
    for name, value in example.keywords.items():
        if name not in batch.keywords and (_rows(value) or -1) == example_rows:
            raise ValueError(
                f"{name} has a row for each sample of the example, so each batch must give its own"
            )
    cut = batch._replace(keywords={k: v for k, v in batch.keywords.items() if k not in shared})
    for name, leaf in _named(cut):
        if isinstance(leaf, Tensor) and leaf.dim() and (len(leaf) % count or not len(leaf)):
            raise ValueError(
                f"{name} has the shape {list(leaf.shape)}, whose first dimension cannot be cut "
                f"into {count} equal microbatches; give whole batches, and pad or drop a short one"
            )
    leaves, structure = pytree.tree_flatten(cut)
    columns = [x.chunk(count) if isinstance(x, Tensor) and x.dim() else [x] * count for x in leaves]
    parts = (
        pytree.tree_unflatten([column[k] for column in columns], structure) for k in range(count)
    )
    return [
        normalised(p.inputs, p.targets, {**example.keywords, **shared, **p.keywords}) for p in parts
    ]


def _taken(microbatch: Example, is_first: bool, is_last: bool) -> Example:
    return Example(
        microbatch.inputs if is_first else (),
        microbatch.targets if is_last else (),
        microbatch.keywords,
    )


def require_data(microbatch: Example, is_first: bool, is_last: bool) -> None:
    """The flags tell whether this rank has the first stage, and the last."""
    for name, leaf in _named(_taken(microbatch, is_first, is_last)):
        if isinstance(leaf, Tensor) and leaf.is_meta:
            raise ValueError(f"{name} is on the meta device, but this rank needs its values")
        if isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but a step gives gradients only to its stages' "
                "parameters; detach it, or make what computes it a part of a stage"
            )


def tensors_for(
    microbatch: Example, is_first: bool, is_last: bool, device: torch.device
) -> list[Tensor]:
    """What one stage takes, in the order of `Stage.data_inputs`."""
    taken = _taken(microbatch, is_first, is_last)
    leaves = pytree.tree_leaves((taken.inputs, taken.keywords, taken.targets))
    tensors = (local(leaf).detach() for leaf in leaves if isinstance(leaf, Tensor))
    return [x.to(device, non_blocking=x.is_cpu).contiguous() for x in tensors]
