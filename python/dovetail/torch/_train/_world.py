"""The processes of a job: where this one stands, and how they keep in step with each other."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._base._exchange import Exchange
from .._base._version import backend_timeouts

_T = TypeVar("_T")


class World:
    """Process p belongs to pipeline rank p // width. It also works without a process group."""

    def __init__(self, timeout_s: float) -> None:
        is_joined = dist.is_initialized()
        self.rank: int = dist.get_rank() if is_joined else 0
        self.size: int = dist.get_world_size() if is_joined else 1
        self.width = self.size
        self.stage_to_rank: list[int] = []
        self.device = torch.device("cpu")
        self._timeout = timedelta(seconds=timeout_s)
        self._groups: dict[tuple[int, ...], dist.ProcessGroup | None] = {}
        self._on_host: dist.ProcessGroup | None = None
        self._exchange: Exchange | None = None
        self._topics = itertools.count()

    @property
    def pipeline_rank(self) -> int:
        return self.rank // self.width

    def holds(self, stage: int) -> bool:
        return self.stage_to_rank[stage] == self.pipeline_rank

    def peer(self, stage: int) -> int:
        """The process that holds this stage, and works on the same data as this one."""
        return self.stage_to_rank[stage] * self.width + self.rank % self.width

    def group_across(self, stages: Iterable[int]) -> dist.ProcessGroup | None:
        """This process's peers for these stages, or None if it is not among two or more.

        The first call for a set of pipeline ranks makes their groups, so every process makes it.
        """
        ranks = tuple(sorted({self.stage_to_rank[stage] for stage in stages}))
        if len(ranks) > 1 and ranks not in self._groups:
            members = [[r * self.width + k for r in ranks] for k in range(self.width)]
            self._groups[ranks], _ = dist.new_subgroups_by_enumeration(members, self._timeout)
        return self._groups.get(ranks)

    @contextmanager
    def together(self, purpose: str) -> Iterator[None]:
        """A block that succeeds on all processes, or fails on all with the same cause."""
        if self.size == 1:
            yield
            return
        self._exchange = Exchange(dist.group.WORLD, self._timeout.total_seconds(), purpose)
        self._topics = itertools.count()
        with self._exchange.all_or_none():
            yield

    def combine(self, topic: str, own: Any, merge: Callable[[dict[int, Any]], _T]) -> _T:
        """Inside `together`: the first process merges every one's value, and all get the result."""
        if self._exchange is None:
            return merge({0: own})
        result: _T = self._exchange.combine(f"{topic} ({next(self._topics)})", own, merge)
        return result

    def require_alike(self, topic: str, facts: Sequence[str], *, only_peers: bool = False) -> None:
        """Inside `together`. Each fact completes a sentence that starts with a rank."""
        period = self.width if only_peers else 1

        def first_pair(digests: dict[int, int]) -> tuple[int, int] | None:
            pairs = ((rank % period, rank) for rank in digests)
            return next(((a, b) for a, b in pairs if digests[a] != digests[b]), None)

        if pair := self.combine(topic, _digest(facts), first_pair):
            own = facts if self.rank in pair else None
            self.combine(topic, own, lambda by_rank: _name_difference(by_rank, *pair))

    def start(self) -> None:
        """Makes the groups between neighbouring stages, once those have been placed."""
        for pair in itertools.pairwise(range(len(self.stage_to_rank))):
            self.group_across(pair)
        if self.size > 1:  # `agrees_on` works on the CPU, so that no GPU has to catch up
            self._on_host = dist.new_group(backend="gloo", timeout=self._timeout)

    def agrees_on(self, facts: Sequence[str]) -> bool:
        """Whether all processes have these facts. It is quick enough for every step."""
        if self._on_host is None:
            return True
        number = _digest(facts)
        extremes = torch.tensor([number, -number], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._on_host)
        return bool(extremes.tolist() == [number, -number])

    def limited(self, groups: Iterable[dist.ProcessGroup]) -> Any:
        """A context in which no wait in these groups, or the default one, outlasts the timeout."""
        default = [dist.group.WORLD] if self.size > 1 else []
        return backend_timeouts({*groups, *default}, self.device, self._timeout)


def _digest(facts: Sequence[str]) -> int:
    return int.from_bytes(hashlib.blake2b("\n".join(facts).encode(), digest_size=7).digest(), "big")


def _name_difference(facts: dict[int, Sequence[str]], a: int, b: int) -> None:
    for one, other in itertools.zip_longest(facts[a], facts[b], fillvalue="has nothing more"):
        if one != other:
            raise ValueError(f"the ranks differ: rank {a} {one}, but rank {b} {other}")
