"""Writes the graph files of a job."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch.fx import Graph, Node

from ..._graph_file import Record
from .._export._graph import describe
from .._export._groups import members_of

NodeTest = Callable[[Node], bool]


@dataclass(frozen=True)
class GraphWriter:
    folder: Path
    stem: str
    ranks_per_host: int
    width: int  # the processes that share a rank of the pipeline
    unknown_size: int | None
    fusion: bool
    is_eager: NodeTest | None = None  # whether a call runs uncompiled in spite of `fusion`

    def write(self, graph: Graph, label: str, keep: list[Node]) -> str:
        """Returns the file's name."""
        name, kept = f"{self.stem}.{label}", [node.name for node in keep]
        contents, _ = describe(graph, name, self.ranks_per_host, kept, self.unknown_size)
        nodes = {node.name: node for node in graph.nodes}
        for record in contents.nodes:
            if self.is_eager and record["op"] != "input" and self.is_eager(nodes[record["name"]]):
                record["eager"] = True
        users = {record["group"]: record["name"] for record in contents.nodes if "group" in record}
        for group, user in users.items():
            contents.groups[group] |= self._place(nodes[user])
        replace(contents, fusion=self.fusion).write(self.folder / f"{name}.json.gz")
        return f"{name}.json.gz"

    def _place(self, collective: Node) -> Record:
        """A run deals out the other groups of this kind by the spacing of these members."""
        members = members_of(collective)
        if self.width % len(members):
            raise ValueError(
                f"'{collective.name}' runs over {len(members)} processes, but each rank of the "
                f"pipeline has {self.width}. Set ranks to the length of the pipeline, which by "
                "default has a rank for each stage, and keep each group within one of its ranks"
            )
        if len({member // self.width for member in members}) > 1:
            return {}
        return {"members": [member % self.width for member in members]}
