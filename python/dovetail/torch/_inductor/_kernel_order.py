"""Carries an FX graph's order through Inductor's fusion and its later reordering passes.

Inductor's passes stay on. They respect ordering edges that keep no buffer alive, which is how
Inductor itself holds collectives in sequence. Graphs that carry no mark get no such edges.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch._inductor.codegen.segmented_tree import SegmentedTree
from torch._inductor.dependencies import WeakDep
from torch._inductor.virtualized import V
from torch.fx import Graph

from ._kernels import communicates, origins_of

_MARK = "dovetail_holds"

# Naming a buffer as mutated would make fusion look for that mutation, so these name none. An edge
# that only guides fusion is taken away after it.
_GUIDE, _LASTING = "dovetail guide", "dovetail edge"


@dataclass
class Hold:
    """What to do with one graph's kernels. By default, only communication keeps its order."""

    may_communicate: set[str] = field(default_factory=set)  # nodes besides collectives and waits
    # By name, the nodes that must precede a node although it does not read them.
    edges: dict[str, list[str]] = field(default_factory=dict)
    # Given the fused kernels in their planned order, returns their final order, and the bytes
    # that are allocated while each runs, if those are known.
    settle: Callable[[list[Any]], tuple[list[Any], list[int] | None]] | None = None
    ancestors: dict[Any, Any] = field(default_factory=dict)  # as they were without the guides


def hold(graph: Graph, how: Hold) -> None:
    graph.output_node().meta[_MARK] = how


def before_fusion(kernels: list[Any]) -> list[Any]:
    """Ties library calls to their collectives. Only fusions that would move one are refused."""
    how = _current_hold()
    if how is None or not kernels:
        return kernels
    scheduler = kernels[0].scheduler
    for earlier, later in _kernel_edges(kernels, how.edges):
        _add_edge(earlier, later, _LASTING)
    if how.settle is None:
        hiding = {k for k in kernels if k.is_extern() and origins_of(k) & how.may_communicate}
        _chain(k for k in kernels if k in hiding or communicates(k))
    else:
        how.ancestors = {part: part.ancestors for part in _with_parts(kernels)}
        _guide(k for k in kernels if communicates(k) or k.is_extern())
    scheduler.compute_ancestors()
    # Inductor sorts by recursion along the edges, and raises this limit itself.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 2000 + len(kernels)))
    return kernels


def after_fusion(kernels: list[Any]) -> list[Any]:
    """Puts each fused kernel where its last part was planned, settles the order, and fixes it."""
    how = _current_hold()
    if how is None or how.settle is None or not kernels:
        return kernels
    places = {node.name: place for place, node in enumerate(V.graph.module.graph.nodes)}
    planned, place = {}, 0
    for kernel in kernels:
        origins = (places[name] for name in origins_of(kernel) if name in places)
        place = planned[kernel] = max(origins, default=place)
    order: list[Any] = kernels[0].scheduler.topological_sort_schedule(
        sorted(kernels, key=planned.__getitem__)
    )
    _remove_guides(order, how.ancestors)
    order, live_bytes = how.settle(order)
    _chain(order)
    # Autotuning replaces a product's kernel by one without these edges.
    scheduler = kernels[0].scheduler
    _then(scheduler, "finalize_multi_template_buffers", lambda: _chain(scheduler.nodes))
    if live_bytes is not None:
        pairs = zip(order, live_bytes, strict=True)
        by_result = {name: size for kernel, size in pairs for name in kernel.get_buffer_names()}
        _limit_reuse(by_result)
        # Each part of a CUDA graph gets a wrapper of its own.
        _then(V.graph, "init_wrapper_code", lambda: _limit_reuse(by_result))
    return order


def _kernel_edges(kernels: list[Any], edges: dict[str, list[str]]) -> Iterator[tuple[Any, Any]]:
    """A node without a kernel, such as a view, passes its edges on to the nodes that follow it."""
    made_of = defaultdict(list)
    for number, kernel in enumerate(kernels):
        for name in origins_of(kernel) if edges and kernel.get_buffer_names() else ():
            made_of[name].append(number)
    passed_on: dict[str, set[int]] = {}
    for node in V.graph.module.graph.nodes if edges else ():
        earlier = edges.get(node.name, ())
        before = {number for name in earlier for number in made_of.get(name, ())}
        for name in (*earlier, *(source.name for source in node._input_nodes)):
            before |= passed_on.get(name, set())
        if node.name not in made_of:
            passed_on[node.name] = before
        for later in made_of.get(node.name, ()):
            yield from ((kernels[k], kernels[later]) for k in sorted(before) if k < later)


def _chain(kernels: Iterable[Any]) -> None:
    for earlier, later in itertools.pairwise(k for k in kernels if k.get_buffer_names()):
        _add_edge(earlier, later, _LASTING)


def _guide(kernels: Iterable[Any]) -> None:
    """Keeps collectives and waits in sequence, and each other kernel between the same two."""
    last = None
    since: list[Any] = []
    for kernel in (k for k in kernels if k.get_buffer_names()):
        if last is not None:
            _add_edge(last, kernel, _GUIDE)
        if communicates(kernel):
            for earlier in since:
                _add_edge(earlier, kernel, _GUIDE)
            last, since = kernel, []
        else:
            since.append(kernel)


def _remove_guides(kernels: list[Any], ancestors: dict[Any, Any]) -> None:
    """Inductor overwrites a buffer once a kernel's ancestors have read it, so those go back too."""
    for part in _with_parts(kernels):
        for edge in [d for d in part.read_writes.reads if getattr(d, "mutating_buf", "") == _GUIDE]:
            part.read_writes.reads.discard(edge)
            part.unmet_dependencies.discard(edge)
        part.ancestors = ancestors.get(part, part.ancestors)


def _then(owner: Any, method: str, action: Callable[[], None]) -> None:
    """Calls the action after a method of this compilation's object, where Inductor has no hook."""
    original = getattr(owner, method)

    def extended(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        action()

    setattr(owner, method, extended)


def _limit_reuse(live_bytes: dict[str, int]) -> None:
    """Inductor holds a freed buffer for later wherever its estimate leaves room under the peak.

    That estimate is too low in places, as where it joins a CPU's loops. So it gets the bytes that
    were counted at each kernel, which is known here by its results.
    """
    peak_bytes = max(live_bytes.values(), default=0)
    wrapper = V.graph.wrapper_code
    plan_reuse = wrapper.memory_plan_reuse

    def plan_under_peak() -> None:
        if estimate := getattr(wrapper, "estimate_peak", None):
            results = (kernel.get_buffer_names() for kernel in V.graph.scheduler.nodes)
            sizes = [
                max((live_bytes.get(name, peak_bytes) for name in names), default=peak_bytes)
                for names in results
            ]
            estimate.overall_peak_memory = peak_bytes
            estimate.segmented_tree = SegmentedTree(sizes, operator.add, max, 0)
        plan_reuse()

    wrapper.memory_plan_reuse = plan_under_peak


def _with_parts(kernels: list[Any]) -> Iterator[Any]:
    for kernel in kernels:
        yield kernel
        yield from _with_parts(getattr(kernel, "snodes", []))


def _current_hold() -> Hold | None:
    how: Hold | None = V.graph.module.graph.output_node().meta.get(_MARK)
    return how


def _add_edge(earlier: Any, later: Any, kind: str) -> None:
    # A second edge to an operand would keep the kernel from writing over it.
    if any(
        dependency.name in earlier.get_buffer_names() for dependency in later.unmet_dependencies
    ):
        return
    edge = WeakDep(next(iter(earlier.get_buffer_names())), mutating_buf=kind, is_fake=True)
    # Not add_fake_dep(), which fused kernels lack and which works out all other edges anew.
    later.read_writes = later.read_writes.with_read(edge)
    later.unmet_dependencies.add(edge)
