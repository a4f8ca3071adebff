"""Agrees on each graph's sequence of collectives through the job's store, where the first writer
wins and nobody waits. docs/internals/scheduler.md gives the argument."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch.distributed as dist

from ._record import Record

_PREFIX = "dovetail/1/"


@dataclass(frozen=True)
class Decision:
    """The order of collectives that all ranks use for graphs with one `Skeleton.key`."""

    freedom: str  # the `collective_order` whose rules the sequence obeys
    sequence: list[int]
    failure: str | None = None  # why the first rank had no plan; all then keep their order
    # Collectives that become one, for which the first of each list stands in the sequence.
    buckets: list[list[int]] = field(default_factory=list)
    obstacle: str = ""  # why the freedom is not "any", where that would have paid
    forgone: float = 0.0  # the share of the step that it would have saved
    is_provisional: bool = False  # the obstacle may be only that a peer was late
    # For a joint graph: what its backward makes again. The sequence is then that backward's.
    recomputed: list[str] = field(default_factory=list)

    @property
    def reorders(self) -> bool:
        return bool(self.buckets or self.recomputed) or self.sequence != sorted(self.sequence)

    @property
    def binds_peers(self) -> bool:
        """Whether a rank that did not follow it would exchange the wrong data, or hang."""
        return self.freedom == "any" and self.reorders

    def encode(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def decode(cls, text: str | bytes) -> Decision:
        return cls(**json.loads(text))


def own_rank() -> int:
    return int(dist.get_rank()) if dist.is_available() and dist.is_initialized() else 0


def live_job() -> Any:
    """The default process group, or None if no other process runs this job."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    return None if dist.get_world_size() == 1 or dist.get_backend() == "fake" else dist.group.WORLD


def members_of(group_name: str) -> list[int]:
    group = dist.distributed_c10d._resolve_process_group(group_name)
    return sorted(dist.get_process_group_ranks(group))


class Agreement:
    """One rank's access to the job's decisions, which are kept in the store."""

    def __init__(self, store: Any, rank: int, record: Record) -> None:
        self._store = store
        self._rank = rank
        self.record = record
        self.inherited: set[str] = set()  # keys that this rank decided in an earlier run

    @classmethod
    def of_job(cls, record: Record) -> Agreement:
        return cls(dist.distributed_c10d._get_default_store(), own_rank(), record)

    def replay(self) -> None:
        """Publishes the decisions of this rank's cached graphs, or drops them if they conflict."""
        try:
            binds_peers = self.binds_peers()  # first, as it finds a damaged decision
            for key, text in self.record.decisions.items():
                if self._first_written(key, text) != text:
                    self.record.restart()
                    return
            self.inherited = set(self.record.decisions)
            if binds_peers:
                self._store.set(f"{_PREFIX}warm/{self._rank}", "1")
        except Exception:  # what the peers were not told must not be used
            self.record.restart()

    def binds_peers(self) -> bool:
        decisions = list(map(Decision.decode, self.record.decisions.values()))
        return any(decision.binds_peers for decision in decisions)

    def lookup(self, key: str) -> Decision | None:
        if not self._has(f"graph/{key}"):
            return None
        return Decision.decode(self._store.get(f"{_PREFIX}graph/{key}"))

    def settle(self, key: str, proposal: Decision) -> Decision:
        """The job's decision, which is the proposal if there was none."""
        text = self._first_written(key, proposal.encode())
        self.record.add(key, text)
        self._store.set(f"{_PREFIX}follows/{key}/{self._rank}", "1")
        return Decision.decode(text)

    def all_follow(self, key: str, ranks: Iterable[int]) -> bool:
        return bool(self._store.check([f"{_PREFIX}follows/{key}/{rank}" for rank in ranks]))

    def announce(self, program: str, groups: Sequence[Sequence[int]]) -> None:
        """Says that this rank traced the program, whose groups have these members.

        One counter tells any number of ranks whether all are there: a group's first member adds
        what the others take away, in a unit that no other group is likely to have.
        """
        self._store.set(f"{_PREFIX}traced/{self._rank}", "1")
        units = [_unit(number, members) for number, members in enumerate(groups)]
        if self._store.add(f"{_PREFIX}program/{program}/{self._rank}/{sum(units)}", 1) == 1:
            share = sum(
                unit * (len(members) - 1 if members[0] == self._rank else -1)
                for unit, members in zip(units, groups, strict=True)
            )
            self._store.add(f"{_PREFIX}program/{program}", share)

    def is_shared(self, program: str) -> bool:
        """After `announce`: whether all ranks that its groups link to this one announced it too."""
        return bool(self._store.add(f"{_PREFIX}program/{program}", 0) == 0)

    def runs_from_cache(self, rank: int) -> bool:
        """Whether a rank runs only cached graphs, whose order its peers have to follow."""
        return self._has(f"warm/{rank}") and not self._has(f"traced/{rank}")

    def _has(self, name: str) -> bool:
        return bool(self._store.check([_PREFIX + name]))

    def _first_written(self, key: str, text: str) -> str:
        return str(self._store.compare_set(f"{_PREFIX}graph/{key}", "", text).decode())


def _unit(number: int, members: Sequence[int]) -> int:
    digest = hashlib.sha256(repr((number, list(members))).encode()).digest()
    return 1 + int.from_bytes(digest[:5], "little")
