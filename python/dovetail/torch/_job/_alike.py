"""Runs only the first of several modules that are sure to do the same.

A run can depend only on what it reads. So it is watched, and another module is alike if it has the
same structure and an equal value for every attribute that was read. Layers that merely store their
index are alike; layers that scale by it are not. State outside the modules is taken to be constant.
"""

from __future__ import annotations

import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from unittest import mock

from torch import Tensor, nn

T = TypeVar("T")
_ABSENT, _EMPTY_CELL = object(), types.CellType()
_DEEPEST = 12  # values that are nested further, or in a cycle, count as different
# PyTorch reads these through the module's __dict__, where no read can be seen.
_STRUCTURE = frozenset(("_modules", "_parameters", "_buffers"))
_HOOKS = frozenset(name for name in vars(nn.Module()) if "hooks" in name)


@dataclass
class _Run(Generic[T]):
    call: Any
    modules: list[nn.Module]
    read: list[dict[str, Any]]  # of each of those, the attributes as they were before the run
    outcome: T


class Runs(Generic[T]):
    """Remembers outcomes for as long as no module changes."""

    def __init__(self) -> None:
        self._runs: list[_Run[T]] = []

    def once(self, module: nn.Module, call: Any, run: Callable[[], T]) -> T:
        """`call` holds all else that `run` depends on, with Slots in place of tensors."""
        modules = list(module.modules())
        attributes = [_attributes(each) for each in modules]
        for earlier in self._runs:
            if _is_alike(earlier, call, modules, attributes):
                return earlier.outcome
        with _watching_reads() as names:
            outcome = run()
        read = [
            {name: own.get(name, _ABSENT) for name in names[id(each)] | _STRUCTURE}
            for each, own in zip(modules, attributes, strict=True)
        ]
        self._runs.append(_Run(call, modules, read, outcome))
        return outcome


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Hooks are registered under serial numbers, of which only the order matters."""
    attributes = dict(vars(module))
    numbers = sorted({number for name in _HOOKS for number in attributes[name]})
    for name in _HOOKS:
        attributes[name] = [(numbers.index(k), hook) for k, hook in attributes[name].items()]
    return attributes


@contextmanager
def _watching_reads() -> Iterator[dict[int, set[str]]]:
    names: dict[int, set[str]] = defaultdict(set)

    def read(module: nn.Module, name: str) -> Any:
        names[id(module)].add(name)
        return object.__getattribute__(module, name)

    with mock.patch.object(nn.Module, "__getattribute__", read):
        yield names


def _is_alike(
    run: _Run[Any], call: Any, modules: list[nn.Module], attributes: list[dict[str, Any]]
) -> bool:
    if [type(each) for each in run.modules] != [type(each) for each in modules]:
        return False
    match = _Match({id(a): b for a, b in zip(run.modules, modules, strict=True)})
    for earlier, own in zip(run.read, attributes, strict=True):
        for held in ("_parameters", "_buffers"):
            match.pair_tensors(earlier[held], own[held])
        match.pair_tensors(earlier, own)
    return match.equal(run.call, call) and all(
        match.equal(value, own.get(name, _ABSENT))
        for earlier, own in zip(run.read, attributes, strict=True)
        for name, value in earlier.items()
    )


@dataclass
class _Match:
    """Compares the values of two modules, whose own submodules and tensors stand for each other."""

    partners: dict[int, Any]

    def pair_tensors(self, first: dict[str, Any], second: dict[str, Any]) -> None:
        for name, tensor in first.items():
            if isinstance(tensor, Tensor) and isinstance(second.get(name), Tensor):
                self.partners.setdefault(id(tensor), second[name])

    def equal(self, a: Any, b: Any, depth: int = 0) -> bool:
        if id(a) in self.partners:
            return bool(self.partners[id(a)] is b)
        if type(a) is not type(b) or depth > _DEEPEST:
            return False
        if isinstance(a, list | tuple):
            pairs = zip(a, b, strict=False)
            return len(a) == len(b) and all(self.equal(x, y, depth + 1) for x, y in pairs)
        if isinstance(a, dict):
            return self.equal([*a, *a.values()], [*b, *b.values()], depth)
        if a is b and not isinstance(a, types.MethodType | functools.partial):
            return True
        if isinstance(a, float):
            return bool(a.hex() == b.hex())
        if (contents := _contents(a)) is not None:
            return self.equal(contents, _contents(b), depth)
        try:
            return not isinstance(a, Tensor) and (a == b) is True
        except Exception:  # a comparison may raise anything
            return False


def _contents(value: Any) -> list[Any] | None:
    """All that makes up a function or a plain object, such as a hook of tensor parallelism."""
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY_CELL]
        defaults = [value.__defaults__, value.__kwdefaults__]
        return [id(value.__code__), id(value.__globals__), *cells, *defaults, vars(value)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ and kind.__eq__ is object.__eq__
    if is_plain and not getattr(kind, "__slots__", ()):
        return [getattr(value, "__dict__", id(value))]
    return None
