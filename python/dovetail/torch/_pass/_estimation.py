"""dovetail's estimator, in the shape that PyTorch's own overlap scheduler asks for."""

from __future__ import annotations

import json
import math
import operator
from typing import Any

import torch
from torch.fx import Graph as FxGraph
from torch.fx import Node

from ..._costs import Estimator
from ..._graph import Graph
from ..._graph_file import Record
from ..._library import StrPath
from ..._options import Option
from .._base._values import Values, tensors_of, value_of
from .._export._graph import DEFAULT_UNKNOWN_SIZE, describe
from ._hardware import options_for
from ._log import warn_once
from ._settings import Settings

_CALL = "call"


class RuntimeEstimator:
    """Gives a node's duration in milliseconds, or None if it cannot be described.

    For `torch._inductor.config.aten_distributed_optimizations.custom_runtime_estimation`. The
    keywords are those of `enable`. The database is read once, at the first call.
    """

    def __init__(
        self,
        db: StrPath | None = None,
        *,
        ranks_per_host: int | None = None,
        unknown_size: int | None = None,
        **options: Option,
    ) -> None:
        settings = Settings.read(
            collective_order="keep",
            save=None,
            bucket=False,
            recompute=False,
            pure=None,
            db=db,
            ranks_per_host=ranks_per_host,
            unknown_size=unknown_size,
            **options,
        )
        self.__setstate__((settings, settings.digest()))

    # Inductor pickles its configuration for the cache key, so the state names the costs exactly.
    def __getstate__(self) -> tuple[Settings, str]:
        return self._settings, self._digest

    def __setstate__(self, state: tuple[Settings, str]) -> None:
        self._settings, self._digest = state
        self._estimators: dict[torch.device, Estimator] = {}
        self._known_ms: dict[tuple[torch.device, str], float] = {}

    def __deepcopy__(self, _memo: Any) -> RuntimeEstimator:
        return self

    def __repr__(self) -> str:
        return f"<dovetail.torch.RuntimeEstimator {self._digest}>"

    def __call__(self, node: Node, override_size: int | None = None) -> float | None:
        """`override_size` replaces a collective's bytes, counted as PyTorch does: in plus out."""
        if node.op != "call_function" or node.target is operator.getitem:
            return 0.0
        settings = self._settings
        try:
            file, device = describe(
                _alone(node), node.name, settings.ranks_per_host, None, settings.unknown_size
            )
        except ValueError as error:
            warn_once(
                f"PyTorch's own estimate is used for {node.target}: {error}", str(node.target)
            )
            return None
        call = file.nodes[-1]
        if call["op"] == "_c10d_functional.wait_tensor.default":
            return 0.0
        if override_size is not None and "group" in call:
            _scale(file.nodes, override_size / max(1, _traffic_bytes(node)))
        document = {"groups": file.groups, "nodes": file.nodes}
        key = device, json.dumps(document)
        if key not in self._known_ms:
            if device not in self._estimators:
                self._estimators[device] = Estimator(**options_for(device, settings))
            graph = Graph.from_dict({"name": node.name, **document})
            self._known_ms[key] = self._estimators[device].estimate(graph)[_CALL] / 1e6
        return self._known_ms[key]


def _alone(node: Node) -> FxGraph:
    """The node in a graph of its own, under names that equal calls share."""
    graph = FxGraph()
    inputs = {}
    for number, source in enumerate(node.all_input_nodes):
        inputs[source] = graph.placeholder(f"input_{number}")
        inputs[source].meta["val"] = value_of(source)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), inputs.__getitem__)
    call = graph.create_node(node.op, node.target, args, kwargs, name=_CALL)
    if "val" in node.meta or value_of(node) is not None:
        call.meta["val"] = value_of(node)
    return graph


def _traffic_bytes(node: Node) -> int:
    sources = [source for source in node.all_input_nodes if source is not node.kwargs.get("out")]
    values = Values(DEFAULT_UNKNOWN_SIZE)
    return sum(values.tensor(t)[1] for holder in (node, *sources) for t in tensors_of(holder))


def _scale(nodes: list[Record], factor: float) -> None:
    nodes[-1].get("attrs", {}).pop("input_split_sizes", None)
    nodes[-1].get("attrs", {}).pop("output_split_sizes", None)
    for record in nodes:
        record["outputs"] = [
            tensor
            and {"dtype": tensor["dtype"], "shape": [round(math.prod(tensor["shape"]) * factor)]}
            for tensor in record["outputs"]
        ]
