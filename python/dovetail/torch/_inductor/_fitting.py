"""Checks a planned order against Inductor's own buffers, and has the library tighten it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.fx import Node

from ..._errors import InfeasibleError
from ..._plan import check, schedule
from .._agreement._skeleton import Edges
from .._base._values import Values, tensors_of
from .._export._groups import group_of
from .._pass._planner import TOLERATED_LOSS, Planner
from ._buffers import Inputs, KernelGraph, Role
from ._kernels import Kernels, Pool, read_kernels, read_pool

_ATTEMPTS = 6
_WAITS = ("_c10d_functional.wait_tensor.", "_c10d_functional.wait_tensors.", "ao.wait_tensor.")


@dataclass(frozen=True)
class Fit:
    """An order of Inductor's kernels."""

    kernels: list[int]
    nodes: list[Node]  # the same order, of the FX graph
    peak_bytes: int
    live_bytes: list[int]  # while each of `kernels` runs
    keeps_edges: bool  # false if a call in `nodes` had to stand later than its kernel does


class Fitter:
    """Orders the kernels of one FX graph within a limit. Its orders all keep `edges`."""

    def __init__(self, planner: Planner, order: Sequence[Node], edges: Edges) -> None:
        self.planner, self.order = planner, order
        self.inputs = Inputs(planner.records, planner.device.type, planner.unknown_size)
        self._position = {node.name: position for position, node in enumerate(order)}
        # Inductor's later passes rewrite the nodes, so all that is needed of them is read now.
        self.needs = {node: [*node._input_nodes, *edges.get(node, ())] for node in order}
        self.workspaces = {
            node: _workspace_bytes(node, planner.unknown_size)
            for node in order
            if "group" in planner.records[node]
        }

    def measure(self, inductor_kernels: list[Any]) -> Fit:
        """The kernels as Inductor has ordered them, and would allocate for them."""
        order = range(len(inductor_kernels))
        return _Search(self, inductor_kernels).measure(order, read_pool(inductor_kernels))

    def fit(self, inductor_kernels: list[Any], limit_bytes: int) -> Fit:
        """The fastest order found within the limit, or else the one with the lowest peak."""
        search = _Search(self, inductor_kernels)
        given = latest = search.measure(range(len(inductor_kernels)))
        smallest, target_bytes = given, limit_bytes
        for _ in range(_ATTEMPTS):
            try:
                latest = search.measure(search.reorder(latest.kernels, target_bytes))
            except InfeasibleError:
                target_bytes = (target_bytes + smallest.peak_bytes) // 2
                continue
            smallest = min(smallest, latest, key=lambda fit: fit.peak_bytes)
            if latest.peak_bytes <= max(limit_bytes, target_bytes):
                break
            target_bytes -= latest.peak_bytes - max(limit_bytes, target_bytes)
        if latest.peak_bytes > limit_bytes:
            return smallest
        if given.peak_bytes > limit_bytes:
            return latest
        # The planned order has slack for wrong costs, which a slight gain is not worth.
        given_ns, latest_ns = (self.planner.score(fit.nodes).step_ns for fit in (given, latest))
        return latest if TOLERATED_LOSS * latest_ns < given_ns else given

    def latest_origin(self, origins: set[str]) -> Node | None:
        known = (self._position[name] for name in origins if name in self._position)
        position = max(known, default=None)
        return None if position is None else self.order[position]


class _Search:
    def __init__(self, fitter: Fitter, inductor_kernels: list[Any]) -> None:
        self._fitter, planner = fitter, fitter.planner
        self._kernels = read_kernels(inductor_kernels, planner.device.type, planner.unknown_size)
        self._calls = self._find_calls(self._kernels)
        self._makers: dict[str, list[int]] = defaultdict(list)
        for number, kernel in enumerate(self._kernels.items):
            for name in kernel.origins:
                self._makers[name].append(number)
        roles = self._roles(self._places(range(len(inductor_kernels))))
        self._graph = KernelGraph(self._kernels, roles, fitter.inputs, planner.file.groups)

    def _find_calls(self, kernels: Kernels) -> dict[Node, int]:
        """The kernel of each node that became a call. Copies of its operands share its origins."""
        calls = {}
        for number, kernel in enumerate(kernels.items):
            node = self._fitter.latest_origin(kernel.origins) if kernel.is_call else None
            if node is not None and (kernel.communicates or node not in calls):
                calls[node] = number
        return calls

    def _places(self, order: Sequence[int]) -> dict[Node, int]:
        """For each node, the position in `order` at which it has been computed, or -1."""
        position = {number: at for at, number in enumerate(order)}
        places: dict[Node, int] = {}
        for node in self._fitter.order:
            own = [self._calls[node]] if node in self._calls else self._makers.get(node.name, ())
            first = min(map(position.__getitem__, own), default=-1)
            needed = (places[need] for need in self._fitter.needs[node])
            places[node] = -1 if node.op == "placeholder" else max([first, *needed])
        return places

    def _roles(self, places: dict[Node, int]) -> list[Role]:
        planner = self._fitter.planner
        roles = [Role() for _ in self._kernels.items]
        for node, place in places.items():
            if roles and "group" not in planner.records[node]:
                roles[max(place, 0)].cost_ns += planner.costs[node.name]
        for node, number in self._calls.items():
            record, role = planner.records[node], roles[number]
            role.is_fence = "outputs" not in record and "group" not in record
            if "group" in record:
                role.record, role.cost_ns = record, planner.costs[node.name]
                role.workspace_bytes = self._fitter.workspaces[node]
                role.is_workspace_brief = "all_gather" in record["op"]
            elif record["op"].startswith(_WAITS):
                source = self._fitter.needs[node][0]
                while planner.records[source]["op"] == "getitem":
                    source = self._fitter.needs[source][0]
                if "group" in planner.records[source]:
                    role.awaits = self._calls.get(source)
        return roles

    def measure(self, order: Sequence[int], pool: Pool | None = None) -> Fit:
        graph = self._graph.describe(order, is_final=True, pool=pool)
        peak_bytes = check(graph, graph.names, db="none", costs="given").peak_bytes
        places = self._places(order)
        keeps_edges = all(order[places[node]] == own for node, own in self._calls.items())
        nodes = sorted(self._fitter.order, key=places.__getitem__)
        return Fit(list(order), nodes, peak_bytes, self._graph.live_bytes(order), keeps_edges)

    def reorder(self, order: Sequence[int], limit_bytes: int) -> list[int]:
        graph = self._graph.describe(order, is_final=False)
        options = self._fitter.planner.search_options | {"memory_limit": max(limit_bytes, 0)}
        return self._graph.order_of(schedule(graph, db="none", costs="given", **options).order)


def _workspace_bytes(collective: Node, unknown_size: int) -> int:
    """Gloo scatters from a copy of the whole tensor, and gathers into one."""
    if "all_gather" in str(collective.target):
        wholes = tensors_of(collective)
    elif "reduce_scatter" in str(collective.target):
        wholes = [tensor for source in collective.all_input_nodes for tensor in tensors_of(source)]
    else:
        return 0
    backend = dist.get_backend(group_of(collective))
    if backend == "fake" or not (backend == "gloo" or wholes[0].is_cpu):
        return 0
    return sum(Values(unknown_size).tensor(tensor)[1] for tensor in wholes)
