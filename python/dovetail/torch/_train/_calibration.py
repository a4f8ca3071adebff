"""Times a program's pieces, collectives and messages, each by itself."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._graph_file import Record
from .._base._values import leaves
from . import _messages
from ._pieces import RECEIVE, SEND
from ._program import Place, Program
from ._world import World

_ROUNDS = 3  # after one that warms up


def measure(program: Program, start: Callable[[], list[Any]], world: World) -> Record:
    """This rank's times. `start` gives a table of values that a trial step may change."""
    samples: dict[tuple[int, int], list[int]] = defaultdict(list)
    _time_pieces(program, start(), world.device)
    for _ in range(_ROUNDS):
        for place, time_ns in _time_pieces(program, start(), world.device).items():
            samples[place.stage, place.piece].append(time_ns)
    pieces = {
        (stage, tuple(program.pieces[stage].names(piece))): (
            program.pieces[stage].is_collective(piece),
            times_ns,
        )
        for (stage, piece), times_ns in samples.items()
    }
    return {"pieces": pieces, "messages": _time_messages(program, world)}


def merge(by_rank: dict[int, Record]) -> Record:
    """Compute takes as long as on the slowest rank. Only the last to join a collective waits for no
    other, so that takes as long as on the fastest."""
    found: dict[str, dict[Any, list[Any]]] = {kind: defaultdict(list) for kind in by_rank[0]}
    for own in by_rank.values():
        for kind, table in own.items():
            for key, value in table.items():
                found[kind][key].append(value)

    def typical(rows: list[tuple[bool, list[int]]]) -> int:
        choose = min if rows[0][0] else max
        columns = zip(*(times_ns for _, times_ns in rows), strict=True)
        return int(statistics.median(map(choose, columns)))

    return {
        "pieces": [
            {"stage": stage, "nodes": names, "ns": typical(rows)}
            for (stage, names), rows in found["pieces"].items()
        ],
        "messages": [
            {"stage": stage, "port": port, "ns": min(times_ns)}
            for (stage, port), times_ns in found["messages"].items()
        ],
    }


def _now_ns(device: torch.device) -> int:
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
    return time.perf_counter_ns()


def _time_pieces(program: Program, values: list[Any], device: torch.device) -> dict[Place, int]:
    times_ns: dict[Place, int] = defaultdict(int)
    for instruction in program.instructions:
        start_ns, place = _now_ns(device), instruction.place
        instruction.run(values)
        if place is None:
            continue
        if program.pieces[place.stage].is_collective(place.piece):
            _complete([values[slot] for slot in instruction.writes])
        times_ns[place] += _now_ns(device) - start_ns
    return times_ns


def _complete(results: list[Any]) -> None:
    for result in leaves(results):
        if isinstance(result, Tensor):
            torch.ops._c10d_functional.wait_tensor(result)


def _time_messages(program: Program, world: World) -> dict[tuple[int, int], int]:
    """Each activation goes there and back. All ranks take the boundaries in one order."""
    times_ns = {}
    for stage, pieces in program.pieces.items():
        for node in pieces.nodes:
            op, peer = node.record.get("op"), node.record.get("peer", stage)
            if (op, peer) not in ((RECEIVE, stage - 1), (SEND, stage + 1)):
                continue
            if not (link := program.link(stage, peer)):
                continue
            assert node.layout
            layout, trips_ns = node.layout.contiguous(), []
            for _ in range(1 + _ROUNDS):
                start_ns = _now_ns(world.device)
                for sends in (op == SEND, op != SEND):
                    _messages.wait(
                        link.send([layout.empty()]) if sends else link.receive(layout, [])
                    )
                trips_ns.append(_now_ns(world.device) - start_ns)
            if op == SEND:
                times_ns[stage, node.record["port"]] = min(trips_ns) // 2
    return times_ns
