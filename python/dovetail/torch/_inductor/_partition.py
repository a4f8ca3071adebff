"""Cuts a joint graph into a forward and a backward, with the recomputation that the library chose.

PyTorch's partitioner does the cutting. Its own cut is what the library starts from, and tags on the
joint graph's nodes then make it follow the library's choice.
"""

from __future__ import annotations

import functools
import json
import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from ctypes import c_char_p, c_void_p
from typing import Any

import torch
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph as FxGraph
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..._graph import Graph
from ..._library import TextFunction, encode
from ..._options import Option, database_of, make_options
from ..._sqlite_guard import using_sqlite
from .._agreement._skeleton import Skeleton
from .._base._values import nodes_in, tensors_of
from .._export._graph import describe
from .._pass._hardware import options_for
from .._pass._settings import Settings
from ._buffers import mark_views_of_primals, storages_of

Halves = tuple[GraphModule, GraphModule]
Choice = dict[str, Any]  # as dt_choose_recomputation() gives it

_TAG = "recompute"
_RECOMPUTING = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)

_recompute = TextFunction("dt_choose_recomputation", c_void_p, c_void_p, c_char_p, c_void_p)


def partition_as_tagged(gm: GraphModule, inputs: Any, kwargs: Mapping[str, Any]) -> Halves:
    forward, backward = min_cut_rematerialization_partition(gm, inputs, **kwargs)
    return forward, backward


class Joint:
    """A joint graph, which can be cut any number of times. Its halves keep its nodes' names."""

    def __init__(
        self, gm: GraphModule, inputs: Sequence[object], kwargs: dict[str, Any], settings: Settings
    ) -> None:
        self._gm, self._inputs, self._kwargs, self.settings = gm, inputs, kwargs, settings
        mark_views_of_primals(gm.graph)
        given = {node.name: node.meta.get(_TAG) for node in gm.graph.nodes}
        self.stock = partition_as_tagged(gm, inputs, kwargs)
        self.skeleton = Skeleton(gm.graph, settings.pure)
        forward = self.stock[0].graph
        self.outputs = nodes_in(forward.output_node().args[0][: kwargs["num_fwd_outputs"]])
        names = {node.name for node in forward.nodes if node.op == "call_function"}
        nodes = [node for node in gm.graph.nodes if node.name in names and tensors_of(node)]
        self._labels = _label(nodes, set(self.skeleton.collectives))
        tags = {node.name: _firm_tag(node, given.get(node.name)) for node in nodes}
        self._firm = dict.fromkeys(_early_readers(gm.graph, nodes), CheckpointPolicy.MUST_SAVE)
        self._firm |= {name: tag for name, tag in tags.items() if tag is not None}

    def labels(self, names: Collection[str]) -> list[str]:
        """What other ranks know these nodes by. Names differ once sizes are symbolic."""
        return [self._labels[name] for name in names if name in self._labels]

    def names(self, labels: Collection[str]) -> list[str]:
        wanted = set(labels)
        return [name for name, label in self._labels.items() if label in wanted]

    def sequence(self, backward: GraphModule) -> list[int]:
        """A backward's collectives, as the joint graph numbers them."""
        numbers = {node.name: number for number, node in enumerate(self.skeleton.collectives)}
        return [numbers[node.name] for node in backward.graph.nodes if node.name in numbers]

    @functools.cached_property
    def _exported(self) -> tuple[list[Graph], torch.device]:
        settings, graphs, devices = self.settings, [], []
        for half, name in zip(self.stock, ("forward", "backward"), strict=True):
            # Autograd holds the incoming gradients until the backward returns.
            inputs = (node.name for node in half.graph.find_nodes(op="placeholder"))
            keep = [name for name in inputs if name.startswith(("primals_", "tangents_"))]
            file, device = describe(
                half.graph,
                name,
                settings.ranks_per_host,
                keep,
                settings.unknown_size,
                settings.pure,
            )
            graphs.append(Graph.from_dict(vars(file) | {"fusion": True}))
            devices.append(device)
        return graphs, devices[0]

    def choose(
        self, limit: Option, *, start: list[str] | None = None, keeps_collectives: bool = False
    ) -> Choice:
        """The library's choice for this limit. `start` replaces what PyTorch itself recomputes."""
        graphs, device = self._exported
        rules = {
            "outputs": [node.name for node in self.outputs],
            "saved": [name for name, tag in self._firm.items() if tag not in _RECOMPUTING],
            "recomputed": [name for name, tag in self._firm.items() if tag in _RECOMPUTING],
            "start": start,
            "keeps_collectives": keeps_collectives,
        }
        options = options_for(device, self.settings) | {"memory_limit": limit}
        with using_sqlite(database_of(options)):
            handles = (graph._handle for graph in graphs)
            text = _recompute(*handles, encode(json.dumps(rules)), make_options(options))
        return dict(json.loads(text))

    def cut(self, recomputed: Collection[str]) -> Halves:
        """Every node gets a tag, which leaves the partitioner nothing to decide."""
        again = set(recomputed)
        for node in self._gm.graph.nodes:
            if node.name in self._firm:
                node.meta[_TAG] = self._firm[node.name]
            elif node.name in self._labels:
                node.meta[_TAG] = (
                    _RECOMPUTING[0] if node.name in again else CheckpointPolicy.MUST_SAVE
                )
        with config.patch(activation_memory_budget=1.0):
            return partition_as_tagged(self._gm, self._inputs, self._kwargs)


def _firm_tag(node: Node, users_tag: CheckpointPolicy | None) -> CheckpointPolicy | None:
    """The tag that the user or the partitioner insists on, once that has seen the node.

    It saves every collective only because it cannot tell what other ranks do.
    """
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_communication = getattr(source.target, "namespace", "") == "_c10d_functional"
    tag = users_tag if is_communication and users_tag not in _RECOMPUTING else node.meta.get(_TAG)
    return None if tag is CheckpointPolicy.PREFER_SAVE else tag


def _early_readers(joint: FxGraph, nodes: list[Node]) -> list[str]:
    """The readers of inputs that AOTAutograd overwrites after the forward, outside any graph."""
    results = map(_whole, joint.output_node().meta.get("desc", ()))
    written = [_whole(it.mutated_input) for it in results if isinstance(it, InputMutationAOTOutput)]
    inputs = (
        n for n in joint.find_nodes(op="placeholder") if _whole(n.meta.get("desc")) in written
    )
    storages = {storage for node in inputs for storage in storages_of(node)}
    aliases = {node for node in joint.nodes if not storages.isdisjoint(storages_of(node))}
    return [n.name for n in nodes if n not in aliases and not aliases.isdisjoint(n.all_input_nodes)]


def _whole(descriptor: Any) -> Any:
    """For a part of a tensor subclass, such as a DTensor's shard, the descriptor of that tensor."""
    return _whole(descriptor.base) if hasattr(descriptor, "base") else descriptor


def _label(nodes: list[Node], collectives: set[Node]) -> dict[str, str]:
    """Counts each operator's calls anew after each collective, so that a difference stays local."""
    labels, issued = {}, 0
    calls: Counter[tuple[int, str]] = Counter()
    for node in nodes:
        issued += node in collectives
        kind = issued, getattr(node.target, "__name__", "call").partition(".")[0]
        calls[kind] += 1
        labels[node.name] = f"{kind[0]} {kind[1]} {calls[kind]}"
    return labels
