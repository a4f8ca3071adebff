"""Puts shards in the place of whole tensors, in the modules and optimizers that hold them.

A Parameter cannot become a DTensor and stay the same object: torch.utils.swap_tensors refuses, as
their classes have different slots.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


class _Replaced(nn.Parameter):  # type: ignore[misc]
    """What is left of a whole parameter. Whoever still holds one would silently train nothing."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            "train_step has replaced this parameter by its shard; take parameters from "
            "step.parameters(), and make the optimizer, or load its state, after train_step"
        )

    def __repr__(self) -> str:
        return "Parameter that train_step has replaced by its shard"


def replace_tensors(
    roots: Iterable[nn.Module], conversions: Mapping[int, Callable[[Tensor], Tensor]]
) -> None:
    """Converts the tensors with these ids, and frees each before it starts on the next."""
    if not conversions:
        return
    # Optimizers, and a model that lent the stages its parameters, can be found in no other way.
    found = [o for o in gc.get_objects() if issubclass(type(o), nn.Module | torch.optim.Optimizer)]
    found += [module for root in roots for module in root.modules()]
    owners: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
    lists: dict[int, list[tuple[list[Tensor], int]]] = defaultdict(list)
    for holder in {id(each): each for each in found}.values():
        fields = vars(holder)  # one whose constructor raised lacks some
        for kind in ("_parameters", "_buffers"):
            for name, tensor in fields.get(kind, {}).items():
                owners[id(tensor)].append((holder, name))
        for group in () if isinstance(holder, nn.Module) else fields.get("param_groups", ()):
            for position, tensor in enumerate(group["params"]):
                # State of the old shape is of no use, so its optimizer is left to raise.
                if id(tensor) in conversions and not fields.get("state", {}).get(tensor):
                    lists[id(tensor)].append((group["params"], position))
    for key, convert in conversions.items():
        new = _converted(getattr(*owners[key][0]), convert)
        for module, name in owners[key]:
            setattr(module, name, new)
        for parameters, position in lists[key]:
            parameters[position] = new


def _converted(old: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    if not isinstance(old, nn.Parameter):
        return convert(old)
    new = nn.Parameter(convert(old), old.requires_grad)
    vars(new).update(vars(old))
    gradient, old.grad = None if old.grad is None else convert(old.grad), None
    if isinstance(old, DTensor):
        torch.utils.swap_tensors(old, new)
        new = old
    else:
        old.data = old.new_empty(0)
        old.__class__ = _Replaced
    new.grad = gradient
    return new
