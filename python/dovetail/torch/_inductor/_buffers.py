"""Describes Inductor's kernels and buffers to the library, which finds their peak and their order.

The peak is of what a step allocates: saved activations count, and parameters and a forward graph's
inputs do not.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph as FxGraph
from torch.fx import Node

from ..._graph import Graph
from ..._graph_file import Record
from .._base._values import Values, tensors_of
from ._kernels import Kernels, Pool

_OF_PRIMAL = "dovetail_of_primal"
_GLOO_THREADS = 2
_KERNEL, _WAIT = "aten.clone.default", "_c10d_functional.wait_tensor.default"


def mark_views_of_primals(joint: FxGraph) -> None:
    """Marks views of the inputs, so that the backward can tell a weight from an activation."""
    primals = [node for node in joint.find_nodes(op="placeholder") if "tangents_" not in node.name]
    storages = {storage for node in primals for storage in storages_of(node)}
    for node in joint.nodes:
        if not storages.isdisjoint(storages_of(node)):
            node.meta[_OF_PRIMAL] = True


def storages_of(node: Node) -> list[object]:
    return [t.untyped_storage() for t in tensors_of(node) if t.layout is torch.strided]


class Inputs:
    """What a graph's inputs hold on its device."""

    def __init__(self, records: Mapping[Node, Record], device_type: str, unknown_size: int) -> None:
        self.lasting_bytes = 0  # that are there before the step, and after it
        self.sizes: dict[str, int] = {}  # of the others
        self.owners: dict[str, str] = {}  # the first input with the same memory
        self.kept: set[str] = set()
        values = Values(unknown_size)
        owners: dict[object, str] = {}
        for node, record in records.items():
            tensors = tensors_of(node) if record["op"] == "input" else []
            if len(tensors) != 1 or tensors[0].device.type != device_type:
                continue
            storage = tensors[0].untyped_storage()
            self.owners[node.name] = owners.setdefault(storage, node.name)
            if self.owners[node.name] != node.name:
                continue
            size_bytes = max(0, values.integer(storage.nbytes()))
            if record.get("keep") or node.meta.get(_OF_PRIMAL):
                self.lasting_bytes += size_bytes
                continue
            self.sizes[node.name] = size_bytes
            if "tangents_" in node.name:  # autograd holds these until the graph returns
                self.kept.add(node.name)


@dataclass
class Role:
    """A kernel's cost and communication, taken from the FX nodes that it was made of."""

    cost_ns: int = 0
    record: Record | None = None  # of the collective that it issues
    awaits: int | None = None  # a kernel
    is_fence: bool = False
    workspace_bytes: int = 0  # that the process group holds until the wait
    is_workspace_brief: bool = False  # it is held only while one of gloo's threads has the call


class KernelGraph:
    """Builds a dovetail graph for one order of kernels, since buffer reuse depends on the order."""

    def __init__(
        self, kernels: Kernels, roles: Sequence[Role], inputs: Inputs, groups: dict[str, Record]
    ) -> None:
        self._kernels, self._roles, self._inputs, self._groups = kernels, roles, inputs, groups
        self._sizes = inputs.sizes | kernels.sizes
        self._sizes |= {_workspace(n): role.workspace_bytes for n, role in enumerate(roles)}
        self._uses = [self._counted(kernel.buffers) for kernel in kernels.items]
        self._results = self._counted(kernels.results) | inputs.kept

    def _counted(self, buffers: set[str]) -> set[str]:
        return {self._inputs.owners.get(name, name) for name in buffers} & self._sizes.keys()

    @staticmethod
    def order_of(names: Sequence[str]) -> list[int]:
        return [int(name) for name in names if name.isdecimal()]

    def describe(self, order: Sequence[int], *, is_final: bool, pool: Pool | None = None) -> Graph:
        """The graph for this order. Only with `is_final` do neighbouring CPU loops share buffers.

        A `pool` is given for stock's order. That peak becomes the limit, so it must not be too
        high, and workspaces that may be gone already are left out.
        """
        memory, after = self._share_memory(order)
        uses = self._in_use(order, memory, is_final=is_final, brief_too=pool is None)
        results = {memory.get(name, name) for name in self._results}
        reused = self._reuse(uses, results, pool) if pool else {}
        nodes = [_input(name, size) for name, size in self._inputs.sizes.items()]
        allocated = set(self._inputs.sizes)
        for number, names in zip(order, uses, strict=True):
            own = {reused.get(name, name) for name in names}
            kernel, *items = self._nodes(number, sorted(own & allocated), sorted(own - allocated))
            needs = self._kernels.items[number].needs | after[number]
            nodes += [kernel | {"after": list(map(str, sorted(needs)))}, *items]
            allocated |= own
        outputs = sorted({reused.get(name, name) for name in results} & allocated)
        return Graph.from_dict({"groups": self._groups, "nodes": nodes, "outputs": outputs})

    def live_bytes(self, order: Sequence[int]) -> list[int]:
        """What is allocated while each kernel of a final order runs, if no freed buffer is held."""
        memory, _ = self._share_memory(order)
        uses = self._in_use(order, memory, is_final=True, brief_too=True)
        firsts = {name: at for at, names in reversed(list(enumerate(uses))) for name in names}
        firsts |= dict.fromkeys(self._inputs.sizes, 0)
        ends = {name: at + 1 for at, names in enumerate(uses) for name in names}
        ends |= {memory.get(name, name): len(uses) for name in self._results}
        changes = [0] * (len(uses) + 1)
        for name, first in firsts.items():
            changes[first] += self._sizes[name]
            changes[ends.get(name, 0)] -= self._sizes[name]
        return list(itertools.accumulate(changes[:-1]))

    def _in_use(
        self, order: Sequence[int], memory: dict[str, str], *, is_final: bool, brief_too: bool
    ) -> list[set[str]]:
        """For each place in the order, the buffers and workspaces that have to exist there."""
        workspaces = self._workspaces(order, brief_too=brief_too)
        uses: list[set[str]] = []
        held: set[str] = set()
        for number in order:
            own = {memory.get(name, name) for name in self._uses[number]}
            held = held | own if is_final and self._kernels.items[number].is_cpu_loop else set()
            uses.append(own | held | workspaces[number])
        return uses

    def _workspaces(self, order: Sequence[int], *, brief_too: bool) -> dict[int, set[str]]:
        """The workspaces that each kernel allocates or ends."""
        uses: dict[int, set[str]] = defaultdict(set)
        brief: list[int] = []
        live: set[int] = set()
        for number in order:
            role = self._roles[number]
            ended = set() if role.awaits is None else {role.awaits}
            if role.workspace_bytes and (brief_too or not role.is_workspace_brief):
                if role.is_workspace_brief:
                    brief.append(number)
                    ended.update(brief[-_GLOO_THREADS - 1 : -_GLOO_THREADS])
                uses[number].add(_workspace(number))
                live.add(number)
            uses[number].update(map(_workspace, ended & live))
            live -= ended
        return uses

    def _reuse(self, uses: list[set[str]], results: set[str], pool: Pool) -> dict[str, str]:
        """The memory that buffers take from the pool, as Inductor's memory_plan_reuse() decides."""
        last_use = {name: at for at, names in enumerate(uses) for name in names}
        estimates = list(pool.estimates)
        freed: dict[object, list[str]] = defaultdict(list)
        reused: dict[str, str] = {}
        seen: set[str] = set()
        for at, names in enumerate(uses):
            for name in sorted((names - seen) & pool.takers):
                if not (spare := freed[pool.kinds[name]]):
                    continue
                idle, size_bytes = slice(last_use[spare[-1]] + 1, at), self._sizes[name]
                if all(estimate + size_bytes <= pool.peak_bytes for estimate in estimates[idle]):
                    estimates[idle] = [estimate + size_bytes for estimate in estimates[idle]]
                    old = spare.pop()
                    reused[name] = reused.get(old, old)
            seen |= names
            for name in sorted((names & pool.kinds.keys()) - results):
                if last_use[name] == at:
                    freed[pool.kinds[name]].append(name)
        return reused

    def _share_memory(self, order: Sequence[int]) -> tuple[dict[str, str], dict[int, set[int]]]:
        """Finds results that overwrite an operand, and that operand's readers, which come first."""
        users = defaultdict(list)
        for number in order:
            for name in self._uses[number]:
                users[name].append(number)
        memory: dict[str, str] = {}
        after: dict[int, set[int]] = defaultdict(set)
        for number in order:
            for result, operands in self._kernels.items[number].overwrites.items():
                spent = next((name for name in operands if users[name][-1:] == [number]), None)
                if spent is not None and spent not in self._results:
                    memory[result] = memory.get(spent, spent)
                    after[number].update(users.pop(spent)[:-1])
        return memory, after

    def _nodes(self, number: int, reads: list[str], allocates: list[str]) -> list[Record]:
        """A kernel, then a node for each new buffer, so that each is freed by itself."""
        role, name = self._roles[number], str(number)
        node: Record = {"name": name, "op": _KERNEL, "inputs": reads, "cost_us": role.cost_ns / 1e3}
        node["outputs"] = [_tensor(self._sizes[buffer]) for buffer in allocates]
        if role.record is not None:
            node |= {"op": role.record["op"], "group": role.record["group"]}
        if role.awaits is not None:
            node |= {"op": _WAIT, "inputs": [str(role.awaits), *reads]}
        if not role.is_fence:  # a node without a tensor would count as one
            node["outputs"].append(_tensor(0))
        items = [
            {
                "name": buffer,
                "op": "getitem",
                "inputs": [name],
                "outputs": [_tensor(self._sizes[buffer]) | {"view_of": f"{name}:{position}"}],
                "cost_us": 0,
            }
            for position, buffer in enumerate(allocates)
        ]
        return [node, *items]


def _workspace(number: int) -> str:
    return f"workspace {number}"


def _tensor(size_bytes: int) -> Record:
    return {"dtype": "uint8", "shape": [size_bytes]}


def _input(name: str, size_bytes: int) -> Record:
    return {"name": name, "op": "input", "outputs": [_tensor(size_bytes)]}
