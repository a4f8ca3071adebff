"""Copies traced values, which is many times quicker than running operators on fake tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode


class Copier:
    """Its copies share memory as their originals do, and with no other tensor.

    Use it where tensors are not made fake.
    """

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._memory: dict[Any, Any] = {}
        self._tensors: dict[int, Tensor] = {}

    def connect(self, old: Tensor, new: Tensor) -> None:
        """Views of `old` will be copied as views of `new`."""
        self._memory[old.untyped_storage()] = new.untyped_storage()

    def copy(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.copy, value))
        if not isinstance(value, FakeTensor):
            return value
        if id(value) not in self._tensors:
            self._tensors[id(value)] = self._tensor(value)
        return self._tensors[id(value)]

    def _tensor(self, old: FakeTensor) -> Tensor:
        memory = old.untyped_storage()
        if old._has_symbolic_sizes_strides or not isinstance(memory.nbytes(), int):
            with old.fake_mode:  # the schemas of its operators say what it is a view of
                return old.new_empty_strided(old.shape, old.stride())
        if memory not in self._memory:
            self._memory[memory] = torch.UntypedStorage(memory.nbytes(), device="meta")
        meta = torch.empty(0, dtype=old.dtype, device="meta")
        meta.set_(self._memory[memory], old.storage_offset(), old.shape, old.stride())
        return FakeTensor(self._mode, meta, old.fake_device)
