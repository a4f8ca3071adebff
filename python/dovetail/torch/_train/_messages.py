"""Passes tensors between stages on different ranks.

These use torch.distributed's own calls, since gloo never frees the buffer of a functional send.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ._functions import Layout


@dataclass(frozen=True)
class Link:
    """Both ends issue their messages in the same order, so none needs a tag."""

    group: dist.ProcessGroup
    peer: int

    def send(self, inputs: list[Any]) -> list[Any]:
        tensor = inputs.pop()
        return [(tensor, dist.isend(tensor, self.peer, self.group))]

    def receive(self, layout: Layout, _: list[Any]) -> list[Any]:
        tensor = layout.empty()
        return [(tensor, dist.irecv(tensor, self.peer, self.group))]


def wait(inputs: list[Any]) -> list[Any]:
    tensor, work = inputs.pop()
    work.wait()
    return [tensor]
