"""A process group for two forked ranks that is gloo behind a simulated slow link.

Data really moves through gloo. A wait then sleeps until the collective would have ended on a link
that carries one collective at a time, starts it once both ranks have issued it, and takes a latency
plus the bytes that a rank sends over a bandwidth. Messages queue likewise, in each direction.
"""

from __future__ import annotations

import math
import multiprocessing
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

RANKS = 2
_MOST_IN_FLIGHT = 4096


class Queue:
    """Transfers that both ranks issue in one order, and that run one at a time."""

    def __init__(self) -> None:
        self._issued_s = multiprocessing.RawArray("d", RANKS * _MOST_IN_FLIGHT)
        self._durations_s: list[float] = []
        self._ends_s: list[float] = []

    def issue(self, rank: int, duration_s: float) -> int:
        number = len(self._durations_s)
        self._issued_s[number % _MOST_IN_FLIGHT * RANKS + rank] = time.monotonic()
        self._durations_s.append(duration_s)
        return number

    def end_s(self, number: int) -> float:
        """When a transfer ends. Both ranks must have issued it."""
        for earlier in range(len(self._ends_s), number + 1):
            slot = earlier % _MOST_IN_FLIGHT * RANKS
            start_s = max(*self._issued_s[slot : slot + RANKS], *self._ends_s[-1:])
            self._ends_s.append(start_s + self._durations_s[earlier])
        return self._ends_s[number]


class Link:
    """Make it before forking. Both ranks must give it the same speed, while it is idle."""

    def __init__(self) -> None:
        self.lift()
        self.collectives = Queue()
        self.messages = [Queue() for _ in range(RANKS)]  # by sender

    def lift(self) -> None:
        """Removes the delay, and starts counting bytes afresh."""
        self.latency_s, self.bytes_per_s = 0.0, math.inf
        self.sent_bytes = 0

    def duration_s(self, size_bytes: int) -> float:
        self.sent_bytes += size_bytes
        return self.latency_s + size_bytes / self.bytes_per_s


class _Work(dist.Work):  # type: ignore[misc]
    def __init__(self, queue: Queue, number: int, real: Any) -> None:
        super().__init__()
        self.queue, self.number, self.real = queue, number, real

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.real is not None:
            self.real.wait()
            remaining_s = self.queue.end_s(self.number) - time.monotonic()
            if remaining_s > 0:
                time.sleep(remaining_s)
            # By now gloo's thread has let go, so the profiler sees this one free the buffers.
            self.real = None
        return True


class _Group(dist.ProcessGroup):  # type: ignore[misc]
    """Sizes are what one of two ranks sends in a ring."""

    def __init__(self, link: Link, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self.link, self.gloo = link, dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self) -> str:
        return "slow"

    def _get_backend(self, device: torch.device) -> Any:
        """PyTorch's pipelines ask it whether messages can be batched."""
        return self.gloo

    @property
    def group_name(self) -> str:
        return str(dist.distributed_c10d._world.pg_names[self])

    def _start(
        self, size_bytes: int, call: Any, *arguments: Any, sender: int | None = None
    ) -> _Work:
        queue = self.link.collectives if sender is None else self.link.messages[sender]
        # The time is noted first, so that it is there when the other rank's real wait ends.
        number = queue.issue(self.rank(), self.link.duration_s(size_bytes))
        return _Work(queue, number, call(*arguments))

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int) -> _Work:
        return self._start(
            tensors[0].nbytes, self.gloo.send, tensors, peer, tag, sender=self.rank()
        )

    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int) -> _Work:
        return self._start(tensors[0].nbytes, self.gloo.recv, tensors, peer, tag, sender=peer)

    def broadcast(self, tensors: list[torch.Tensor], opts: Any) -> _Work:
        return self._start(tensors[0].nbytes, self.gloo.broadcast, tensors, opts)

    def allreduce(self, tensors: list[torch.Tensor], opts: Any) -> _Work:
        return self._start(tensors[0].nbytes, self.gloo.allreduce, tensors, opts)

    def all_gather_single(self, whole: torch.Tensor, part: torch.Tensor, opts: Any) -> _Work:
        return self._start(part.nbytes, self.gloo.all_gather_single, whole, part, opts)

    def reduce_scatter_single(self, part: torch.Tensor, whole: torch.Tensor, opts: Any) -> _Work:
        return self._start(part.nbytes, self.gloo.reduce_scatter_single, part, whole, opts)

    def all_gather_single_coalesced(self, wholes: Any, parts: Any, opts: Any) -> _Work:
        (whole,), (part,) = wholes, parts
        return self.all_gather_single(whole, part, opts)

    def reduce_scatter_single_coalesced(self, parts: Any, wholes: Any, opts: Any) -> _Work:
        (part,), (whole,) = parts, wholes
        return self.reduce_scatter_single(part, whole, opts)

    def all_to_all_single(self, output: torch.Tensor, sent: torch.Tensor, *rest: Any) -> _Work:
        return self._start(sent.nbytes // RANKS, self.gloo.all_to_all_single, output, sent, *rest)


def register(link: Link) -> None:
    dist.Backend.register_backend("slow", lambda *given: _Group(link, *given), devices=["cpu"])


def join(store: Any, rank: int, timeout: timedelta) -> Any:
    """Makes the slowed group the default one. Returns a plain gloo group, for keeping in step."""
    dist.init_process_group("slow", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    return dist.new_group(backend="gloo", timeout=timeout)
