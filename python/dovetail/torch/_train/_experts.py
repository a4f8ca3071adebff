"""Tells from a stage's forward graph which of its tensors serve other ranks' tokens.

Tokens leave their rank by one collective and come back by another. So the shortest way from an
expert's weight to the stage's outputs passes an odd number of them, and from any other weight an
even number. Only all-to-alls, and all-gathers paired with reduce-scatters, are seen as such.
"""

from __future__ import annotations

from collections import defaultdict

import torch.distributed as dist
from torch.fx import Node

from .._base._values import tensors_of
from .._export._groups import group_of
from .._job._stage import Stage

_KINDS = ("all_to_all", "all_gather", "reduce_scatter", "all_reduce")


class Traffic:
    """The collectives by which a stage's forward moves activations among one set of ranks."""

    def __init__(self, stage: Stage, group: dist.ProcessGroup, kinds: dict[Node, str]) -> None:
        self.group, self.kinds = group, set(kinds.values())
        self._stage = stage
        self._moves = {node for node, kind in kinds.items() if kind != "all_reduce"}

    @staticmethod
    def of(stage: Stage) -> list[Traffic]:
        groups, kinds = {}, defaultdict[tuple[int, ...], dict[Node, str]](dict)
        of_tokens = set(stage.graphs.inputs[len(stage.identities) :])
        for node in stage.graphs.forward.graph.nodes:
            if of_tokens.isdisjoint(node.all_input_nodes):  # such as the gather of a weight
                continue
            of_tokens.add(node)
            if kind := kind_of(node):
                group = group_of(node)
                ranks = tuple(dist.get_process_group_ranks(group))
                groups[ranks], kinds[ranks][node] = group, kind
        return [Traffic(stage, groups[ranks], kinds[ranks]) for ranks in groups if len(ranks) > 1]

    def served(self) -> list[str]:
        """The names of the tensors that are used while the tokens are away."""
        graphs = self._stage.graphs
        fewest = dict.fromkeys(graphs.outputs, 0)
        for node in reversed(graphs.forward.graph.nodes):
            if node not in fewest:
                continue
            count = fewest[node] + (node in self._moves)
            for source in node.all_input_nodes:
                # A router's choices also travel, but they come back as sizes and indices.
                if _is_continuous(node) or not _is_continuous(source):
                    fewest[source] = min(count, fewest.get(source, count))
        held = zip(self._stage.identities, graphs.inputs, strict=False)
        return [name for name, node in held if fewest.get(node, 0) % 2]


def kind_of(node: Node) -> str | None:
    """Which collective it is, if any."""
    if not getattr(node.target, "namespace", "").startswith("_c10d_functional"):
        return None
    return next((kind for kind in _KINDS if kind in node.target.name()), None)


def _is_continuous(node: Node) -> bool:
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_of(node))
