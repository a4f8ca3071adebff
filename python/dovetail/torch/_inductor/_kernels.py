"""Reads Inductor's kernels after fusion, and the buffers that its generated code will allocate."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch._inductor import config, ir, memory
from torch._inductor.codegen.wrapper import buffer_reuse_key, can_match_buffer_size
from torch._inductor.dependencies import WeakDep
from torch._inductor.scheduler import NopKernelSchedulerNode, SchedulerNode
from torch._inductor.utils import contains_collective, contains_wait
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet


@dataclass
class Kernel:
    """A generated kernel, a library call, a collective or a wait."""

    origins: set[str]  # the FX nodes that it was made from
    needs: set[int]  # kernels that must run before it
    buffers: set[str]  # that it reads or writes
    is_call: bool  # to a library, a collective or a wait
    communicates: bool
    # Inductor joins neighbouring loops for a CPU into one function, and frees nothing inside it.
    is_cpu_loop: bool
    # For each result, the operands whose memory it takes if no later kernel needs them.
    overwrites: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Kernels:
    """Kernels are numbered in the order in which they were read."""

    items: list[Kernel]
    sizes: dict[str, int]  # of the buffers that the graph allocates on its device
    results: set[str]  # buffers that outlive the graph


@dataclass
class Pool:
    """Left to itself, Inductor holds a freed buffer for the next one of its kind and size.

    It does so if its own estimate of the memory in between stays within that of its peak.
    """

    kinds: dict[str, object]  # of the buffers that can go into the pool
    takers: set[str]  # those that can come from it
    estimates: list[int]  # by kernel
    peak_bytes: int


def communicates(kernel: Any) -> bool:
    return bool(contains_collective(kernel) or contains_wait(kernel))


def origins_of(kernel: Any) -> set[str]:
    return {origin.name for part in kernel.get_nodes() for origin in part.node.origins}


def read_kernels(kernels: list[Any], device_type: str, unknown_size: int) -> Kernels:
    """Call it while Inductor has the graph."""
    reader = _Reader(kernels)
    sizes = {}
    for name, buffer in reader.buffers.items():
        if reader.storages(name) == {name} and buffer.node.get_device().type == device_type:
            elements = V.graph.get_allocation_storage_size(buffer.node)
            count = V.graph.sizevars.optimization_hint(elements, fallback=unknown_size)
            sizes[name] = max(0, count) * buffer.node.get_dtype().itemsize
    results = {storage for name in V.graph.get_output_names() for storage in reader.storages(name)}
    return Kernels([reader.read(kernel, results) for kernel in kernels], sizes, results)


def read_pool(kernels: list[Any]) -> Pool:
    """For kernels in Inductor's final order."""
    if not config.allow_buffer_reuse:
        return Pool({}, set(), [], 0)
    inputs = memory.get_freeable_input_buf(kernels, OrderedSet(V.graph.graph_inputs))
    results = OrderedSet(V.graph.get_output_names())
    peak_bytes, estimates = memory.estimate_peak_memory(kernels, inputs, results)
    buffers = [buffer.node for kernel in kernels for buffer in kernel.get_outputs()]
    dense = [node for node in buffers if isinstance(node.get_output_spec(), ir.Layout)]
    kinds = {node.get_name(): buffer_reuse_key(node) for node in dense}
    takers = {node.get_name() for node in dense if node.should_allocate()}
    return Pool(kinds, takers, estimates, peak_bytes)


class _Reader:
    def __init__(self, kernels: list[Any]) -> None:
        self._scheduler = V.graph.scheduler
        self.buffers = {b.get_name(): b for kernel in kernels for b in kernel.get_outputs()}
        self._makers = {
            name: number
            for number, kernel in enumerate(kernels)
            for name in kernel.get_buffer_names()
        }
        self._storages: dict[str, set[str]] = {
            name: set() for kernel in kernels for name in self._kept_in_registers(kernel)
        }

    def _kept_in_registers(self, kernel: Any) -> list[str]:
        # Loops that share only their outer dimension still pass their results through memory.
        loops = kernel.get_outer_nodes() if hasattr(kernel, "get_outer_nodes") else [kernel]
        return [
            name
            for loop in loops
            for part in loop.get_nodes()
            if isinstance(part, SchedulerNode)
            for name in part.get_buffer_names()
            if self._scheduler.can_buffer_be_removed_through_fusion(
                name, loop.get_operation_names()
            )
        ]

    def storages(self, name: str) -> set[str]:
        """The buffers or inputs whose memory a name stands for."""
        if name not in self._storages:
            self._storages[name] = set()
            self._storages[name] = self._find_storages(name)
        return self._storages[name]

    def _find_storages(self, name: str) -> set[str]:
        if name not in self.buffers:
            return {name}
        buffer = self.buffers[name]
        if bases := [*buffer.get_mutations(), *buffer.get_aliases()]:
            return {storage for base in bases for storage in self.storages(base)}
        layout = buffer.node.get_output_spec()
        if isinstance(layout, ir.MultiOutputLayout):  # a tuple holds all of its items
            users = (getattr(user.node, "node", None) for user in buffer.users)
            items = (user.get_name() for user in users if isinstance(user, ir.MultiOutput))
            return {storage for item in items for storage in self.storages(item)}
        return {name} if isinstance(layout, ir.Layout) else set()

    def read(self, kernel: Any, results: set[str]) -> Kernel:
        # An edge that only orders kernels keeps no buffer alive.
        reads = (d for d in kernel.read_writes.reads if not (isinstance(d, WeakDep) and d.is_fake))
        names = {dependency.name for dependency in reads} | set(kernel.get_buffer_names())
        needs = {self._makers[d.name] for d in kernel.unmet_dependencies if d.name in self._makers}
        needs -= {self._makers[name] for name in kernel.get_buffer_names()}
        loops = [part for part in kernel.get_nodes() if isinstance(part, SchedulerNode)]
        # A cat whose parts were written in place runs nothing, and so parts no loops.
        joins_loops = bool(loops) or isinstance(kernel, NopKernelSchedulerNode)
        return Kernel(
            origins=origins_of(kernel),
            needs=needs,
            buffers={storage for name in names for storage in self.storages(name)},
            is_call=kernel.is_extern() and not isinstance(kernel.node, ir.MultiOutput),
            communicates=communicates(kernel),
            is_cpu_loop=joins_loops and kernel.get_device().type == "cpu",
            overwrites={
                result.get_name(): operands
                for part in loops
                for result in part.get_outputs()
                if self.storages(result.get_name()) == {result.get_name()}
                and (operands := self._overwritable(kernel, part, result, results))
            },
        )

    def _overwritable(self, kernel: Any, part: Any, result: Any, results: set[str]) -> list[str]:
        """The conditions of Inductor's decide_inplace_update() that do not depend on the order."""
        found = []
        parts = list(kernel.get_nodes())
        rivals = [p for p in parts if p is not part and p.get_name() not in part.ancestors]
        for read in part.read_writes.reads if config.inplace_buffers else ():
            name = read.name
            operand = self._scheduler.name_to_donated_buffer.get(name) or self.buffers.get(name)
            if operand is None or name in results or self.storages(name) != {name}:
                continue
            accesses = {d for p in parts for d in p.read_writes.reads if d.name == name}
            if (
                len(accesses) == 1
                and name not in V.graph.never_reuse_buffers
                and not isinstance(operand.node, ir.NopKernel)
                and any(user.node is part and user.can_inplace for user in operand.users)
                and not any(user.node in rivals for user in operand.users)
                and can_match_buffer_size(operand.node, result.node)
            ):
                found.append(name)
        return found
