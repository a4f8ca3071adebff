"""An exchange between ranks through the store, in which no rank waits for ever.

An exchange has one outcome, and the first rank to write it decides it. So either all ranks go on
with the same result, or all raise with the same cause, even those that arrive after a timeout.
"""

from __future__ import annotations

import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from ... import Error

_OUTCOME = "outcome"
_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.001, 0.2
_PART_BYTES = 4 * 2**20  # TCPStore drops a client that sets a value of more than 8 MiB


class _Ended(Exception):
    """Another rank has called the exchange off."""


class Exchange:
    def __init__(self, group: dist.ProcessGroup, timeout_s: float, purpose: str) -> None:
        """`purpose` completes "dovetail cannot" in the message of a failure."""
        self.rank: int = dist.get_rank()
        self.ranks: list[int] = dist.get_process_group_ranks(group)
        self.timeout_s, self._purpose = timeout_s, purpose
        # A process group that is written in Python has no store of its own.
        shared = group.get_group_store() or dist.distributed_c10d._get_process_group_store(group)
        store = dist.PrefixStore("dovetail/exchange", shared)
        number = store.add(f"exchanges/{self.rank}", 1)
        self._store = dist.PrefixStore(str(number), store)

    def post(self, key: str, value: object) -> None:
        """It is compressed, since all ranks may read a large model's plan from one server."""
        data = zlib.compress(pickle.dumps(value), level=1)
        first, *rest = (data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES))
        for number, part in enumerate(rest):
            self._store.set(f"{key}/part {number}", part)
        self._store.set(key, pickle.dumps((first, len(rest))))

    def read(self, key: str, awaited: str) -> Any:
        """`awaited` names the value in the message of a timeout."""
        deadline = time.monotonic() + self.timeout_s
        pause_s = _SHORTEST_POLL_S
        while not self._store.check([key]):
            if self._store.check([_OUTCOME]) and not self._store.check([key]):
                raise _Ended
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {self.timeout_s:g} s for {awaited}")
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_POLL_S)
        first, count = pickle.loads(self._store.get(key))
        rest = (self._store.get(f"{key}/part {number}") for number in range(count))
        return pickle.loads(zlib.decompress(b"".join((first, *rest))))

    def combine(self, topic: str, own: object, merge: Callable[[dict[int, Any]], Any]) -> Any:
        """The first rank merges all ranks' values, so that reads grow only with their number."""
        self.post(f"{topic}/{self.rank}", own)
        if self.rank == self.ranks[0]:
            values = {r: self.read(f"{topic}/{r}", f"the {topic} of rank {r}") for r in self.ranks}
            self.post(topic, merge(values))
        try:
            return self.read(topic, f"the {topic} of all ranks")
        except TimeoutError:
            for rank in self.ranks:
                if not self._store.check([f"{topic}/{rank}"]):
                    message = f"waited {self.timeout_s:g} s for the {topic} of rank {rank}"
                    raise TimeoutError(message) from None
            raise

    def _decide(self, failure: tuple[type[Exception], str] | None) -> Any:
        return pickle.loads(self._store.compare_set(_OUTCOME, "", pickle.dumps(failure)))

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Runs a block that must succeed on every rank. A failure is raised on all of them."""
        cause = None
        try:
            yield
            self.combine("confirmation", None, lambda _: None)
            failure = self._decide(None)
        except _Ended:
            failure = self._decide(None)
        except Exception as error:
            kind, text = type(error), str(error)
            if not isinstance(error, Error) and kind not in (ValueError, TimeoutError):
                kind, text = RuntimeError, f"{kind.__name__}: {text}"  # others may not unpickle
            failure, cause = self._decide((kind, f"Rank {self.rank} reports: {text}")), error
        if failure is not None:
            kind, text = failure
            raise kind(f"dovetail cannot {self._purpose}. {text}") from cause
