"""One rank's part of a planned step, as a list of calls on a table of values."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ..._graph_file import Record
from .._export._calls import read_call
from .._export._groups import group_of
from .._job._job import Job
from . import _messages
from ._functions import Function, Functions
from ._pieces import RECEIVE, SEND, Pieces, Run, attribute_of
from ._world import World


class Place(NamedTuple):
    """What an instruction is part of."""

    stage: int
    microbatch: int
    piece: int


@dataclass(slots=True)
class Instruction:
    function: Function
    reads: Sequence[int]
    writes: Sequence[int]
    place: Place | None  # None for a message
    frees: list[int] = field(default_factory=list)  # read here for the last time
    drops: list[int] = field(default_factory=list)  # written here, and never read

    def run(self, values: list[Any]) -> None:
        inputs = [values[slot] for slot in self.reads]
        for slot in self.frees:
            values[slot] = None
        for slot, value in zip(self.writes, self.function(inputs), strict=True):
            values[slot] = value
        for slot in self.drops:
            values[slot] = None


class Program:
    """All processes make theirs together, after the job was traced and written for this plan."""

    def __init__(
        self, job: Job, listing: Record, world: World, functions: Functions, compiles: bool
    ) -> None:
        self._world, self._microbatches = world, job.layout["microbatches"]
        own = [stage for stage in job.stages if world.holds(stage.index)]
        self.pieces = {
            stage.index: Pieces(
                stage, listing["stages"][stage.index], self._microbatches, functions, compiles
            )
            for stage in own
        }
        self.updated = {(s.index, node.name) for s in own for node in s.graphs.updates}
        self.groups = self._find_groups()
        self.instructions: list[Instruction] = []
        self._slots: dict[tuple[int, int, int], int] = {}
        self._constants: dict[int, Any] = {}
        self._held: dict[int, tuple[int, str]] = {}
        self._data: dict[int, tuple[int, int, int]] = {}
        self._gradients: dict[tuple[int, str], int] = {}
        self._losses: list[int] = []
        for stage in own:
            self._find_ends(stage.index, stage.data_inputs())
        for call in listing["orders"][world.pipeline_rank]:
            place = Place(*call)
            for part in self.pieces[place.stage].parts(place.piece):
                self._add_part(place, part)
        self._find_last_uses()

    def start(
        self,
        held: Mapping[int, Mapping[str, Tensor]],
        data: Mapping[int, Sequence[Sequence[Tensor]]],
    ) -> list[Any]:
        """The table of values. Both are by stage, and `data` then by microbatch."""
        values: list[Any] = [None] * len(self._slots)
        for slot, constant in self._constants.items():
            values[slot] = constant
        for slot, (stage, name) in self._held.items():
            values[slot] = held[stage][name]
        for slot, (stage, microbatch, position) in self._data.items():
            values[slot] = data[stage][microbatch][position]
        return values

    def losses(self, values: list[Any]) -> list[Tensor]:
        return [values[slot] for slot in self._losses]

    def gradients(self, values: list[Any]) -> dict[tuple[int, str], Tensor]:
        return {key: values[slot] for key, slot in self._gradients.items()}

    def link(self, stage: int, peer: int) -> _messages.Link | None:
        """None if both stages are on this rank."""
        group = self._world.group_across((stage, peer))
        return None if group is None else _messages.Link(group, self._world.peer(peer))

    def _find_groups(self) -> list[dist.ProcessGroup]:
        world, groups = self._world, {}
        for stage, pieces in self.pieces.items():
            for node in pieces.nodes:
                if not node.is_collective or read_call(node.origin).group is None:
                    continue
                group = group_of(node.origin)
                if group not in groups:
                    groups[group] = members = dist.get_process_group_ranks(group)
                    if any(member // world.width != world.pipeline_rank for member in members):
                        raise ValueError(
                            f"in stage {stage}, '{node.origin.name}' runs over ranks {members}, "
                            f"but each stage has {world.width} consecutive ranks; "
                            "make the pipeline the first dimension of the mesh"
                        )
        return list(groups)

    def _slot(self, stage: int, microbatch: int, number: int) -> int:
        is_shared = self.pieces[stage].nodes[number].record["once"]
        key = stage, 0 if is_shared else microbatch, number
        return self._slots.setdefault(key, len(self._slots))

    def _find_ends(self, stage: int, data_inputs: Sequence[Any]) -> None:
        for number, node in enumerate(self.pieces[stage].nodes):
            if node.role == "parameter" and node.origin.op == "get_attr":
                self._constants[self._slot(stage, 0, number)] = attribute_of(node.origin)
            elif node.role == "parameter":
                self._held[self._slot(stage, 0, number)] = stage, node.origin.name
            elif node.role == "gradient":
                self._gradients[stage, node.record["parameter"]] = self._slot(stage, 0, number)
            elif node.role == "loss":
                self._losses += [self._slot(stage, k, number) for k in range(self._microbatches)]
            elif node.role == "data":
                position = data_inputs.index(node.origin)
                for k in range(self._microbatches):
                    self._data[self._slot(stage, k, number)] = stage, k, position

    def _add(self, run: Run, place: Place, *, is_message: bool, source: int | None = None) -> None:
        """`source` is the stage that it reads from, if that is another."""
        stage, microbatch, _ = place
        reads = [self._slot(stage if source is None else source, microbatch, n) for n in run.reads]
        writes = [self._slot(stage, microbatch, number) for number in run.writes]
        self.instructions.append(
            Instruction(run.function, reads, writes, None if is_message else place)
        )

    def _add_part(self, place: Place, part: tuple[int, ...]) -> None:
        pieces = self.pieces[place.stage]
        node = pieces.nodes[part[0]]
        if node.role == "message":
            self._add_message(place, part[0])
        elif node.call is None:
            self._add_wait(place, part[0])
        else:
            self._add(pieces.run(part), place, is_message=False)

    def _add_message(self, place: Place, number: int) -> None:
        pieces = self.pieces[place.stage]
        node = pieces.nodes[number]
        peer, port = node.record["peer"], node.record["port"]
        link = self.link(place.stage, peer)
        if link and node.record["op"] == RECEIVE:
            assert node.layout
            receive = functools.partial(link.receive, node.layout)
            self._add(Run(receive, [], [number]), place, is_message=True)
        elif link:
            self._add(pieces.run((number,)), place, is_message=True)
            self._add(Run(link.send, [number], [number]), place, is_message=True)
        elif node.record["op"] == RECEIVE:  # on one rank, the receiver takes the sender's tensor
            sends = enumerate(each.record for each in self.pieces[peer].nodes)
            wanted = {"op": SEND, "peer": place.stage, "port": port}
            send = next(n for n, record in sends if wanted.items() <= record.items())
            run = self.pieces[peer].run((send,))._replace(writes=[number])
            self._add(run, place, is_message=True, source=peer)

    def _add_wait(self, place: Place, number: int) -> None:
        nodes = self.pieces[place.stage].nodes
        (message,) = nodes[number].record["inputs"]
        if self.link(place.stage, nodes[message].record["peer"]):
            self._add(Run(_messages.wait, [message], [number]), place, is_message=True)
        elif nodes[message].record["op"] == RECEIVE:
            self._add(Run(tuple, [message], [number]), place, is_message=True)

    def _find_last_uses(self) -> None:
        live = {*self._losses, *self._gradients.values()}
        for instruction in reversed(self.instructions):
            instruction.drops = [slot for slot in instruction.writes if slot not in live]
            live.difference_update(instruction.writes)
            instruction.frees = [slot for slot in instruction.reads if slot not in live]
            live.update(instruction.reads)
