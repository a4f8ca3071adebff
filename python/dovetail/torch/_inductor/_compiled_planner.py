"""Plans a graph that Inductor will compile, within the memory that stock torch.compile takes.

Inductor lowers a copy of the graph as it came, which gives stock's order and peak. A plan is tried
on another copy before it is offered to the other ranks, since none can take an offer back. What the
real compilation then makes is checked once more.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch.fx import Graph

from ..._errors import InfeasibleError, InputError
from ..._graph import Graph as LibraryGraph
from ..._options import Option
from ..._plan import Plan, check
from .._agreement._decisions import Decision
from .._agreement._skeleton import Edges, Skeleton
from .._pass._bucket import Merger
from .._pass._log import Figures, warn_once
from .._pass._planner import Planner, Report, rearrange
from .._pass._settings import Settings
from ._fitting import Fit, Fitter
from ._kernel_order import Hold, after_fusion, before_fusion, hold
from ._lowering import duplicate, lowered

_ALLOWANCE = "dovetail_allowance"


def allow(graph: Graph, allocated_bytes: int) -> None:
    """Gives a graph a limit of its own, on what it allocates. Its copies inherit that."""
    graph.output_node().meta[_ALLOWANCE] = allocated_bytes


def allowance_of(graph: Graph) -> int | None:
    allowance: int | None = graph.output_node().meta.get(_ALLOWANCE)
    return allowance


class CompiledPlanner(Planner):
    """If Inductor cannot lower the trial copy, this warns and plans as a plain Planner does."""

    def __init__(self, graph: Graph, skeleton: Skeleton, name: str, settings: Settings) -> None:
        super().__init__(graph, skeleton, name, settings)
        self._stock: Fit | None = None
        self._trials: dict[str, tuple[Plan, Fit]] = {}
        fitter = Fitter(self, skeleton.nodes, self.edges)
        self.lasting_bytes = fitter.inputs.lasting_bytes
        allowance = allowance_of(graph)
        self._has_allowance = allowance is not None
        if allowance is not None:
            self._options["memory_limit"] = max(0, allowance + self.lasting_bytes)
        elif settings.recompute and str(self._options.get("memory_limit")).startswith("-"):
            del self._options["memory_limit"]  # a graph without a backward has saved nothing
        try:
            with lowered(duplicate(graph)) as kernels:
                stock = fitter.measure(kernels)
        except Exception as error:
            warn_once(
                "Inductor's buffers cannot be checked, so the memory limit holds only for the "
                f"simulated peak of the traced order: {error!r}",
                "no trial",
            )
            return
        self._stock = stock
        # Inductor knows nothing of what these operators hide, so its order may be wrong.
        self._may_stay = stock.keeps_edges and not (skeleton.untrusted or skeleton.blocking)
        limit = self._options.get("memory_limit")
        self._limit_bytes = allocation_limit(limit, stock.peak_bytes, self.lasting_bytes)
        self.start_from(stock.nodes, self._limit_bytes - stock.peak_bytes)
        self._stock_plan = self.score(stock.nodes)

    @property
    def stock_peak_bytes(self) -> int | None:
        """What the graph allocates in Inductor's own order, if that could be checked."""
        return None if self._stock is None else self._stock.peak_bytes

    def least_peak_bytes(self) -> int | None:
        """Likewise in any order with these collectives in turn, but only down to the limit."""
        if self._stock is None or self._stock.peak_bytes <= self._limit_bytes:
            return self.stock_peak_bytes
        return min(self._try(self._in_turn())[1].peak_bytes, self._stock.peak_bytes)

    def _in_turn(self, freedom: str = "keep") -> Decision:
        return Decision(freedom, list(range(len(self.skeleton.collectives))))

    def propose(self, freedom: str) -> Decision:
        """The first order of collectives that fits in a trial lowering and beats stock's step."""
        if self._stock is None:
            return super().propose(freedom)
        for decision in self._sequences(freedom, self._stock):
            if not decision.reorders or self._pays(decision):
                break
        if not decision.reorders and self._stock.peak_bytes > self._limit_bytes:
            least_bytes = min(self._try(decision)[1].peak_bytes, self._stock.peak_bytes)
            if least_bytes > self._limit_bytes and self._has_allowance:
                # The recomputation was chosen by a trial of this order.
                return min(decision, self._in_turn(), key=lambda d: self._try(d)[1].peak_bytes)
            if least_bytes > self._limit_bytes:
                raise InfeasibleError(
                    f"the memory limit of {self._limit_bytes + self.lasting_bytes} bytes is too "
                    f"low: the smallest peak found is {least_bytes + self.lasting_bytes} bytes, "
                    "the graph's inputs included"
                )
        return decision

    def _sequences(self, freedom: str, stock: Fit) -> Iterator[Decision]:
        yield (decision := super().propose(freedom))
        # The model of fusion saw room that Inductor's buffers do not leave.
        if (excess_bytes := self._try(decision)[1].peak_bytes - self._limit_bytes) > 0:
            self.start_from(stock.nodes, self._limit_bytes - stock.peak_bytes - excess_bytes)
            yield super().propose(freedom)
        yield self._in_turn(freedom)

    def _pays(self, decision: Decision) -> bool:
        assert self._stock
        plan, fit = self._try(decision)
        is_needed = not self._may_stay or self._stock.peak_bytes > self._limit_bytes
        is_faster = plan.step_ns < self._stock_plan.step_ns
        if self._has_allowance and not decision.reorders and fit.peak_bytes > self._limit_bytes:
            return fit.peak_bytes < self._stock.peak_bytes  # the nearest that it gets
        return fit.peak_bytes <= self._limit_bytes and (is_needed or is_faster)

    def _try(self, decision: Decision) -> tuple[Plan, Fit]:
        """What Inductor makes of a copy of the graph that follows the decision."""
        plan = self.bucketed_plan if decision.buckets else self.follow(decision)
        key = repr((decision.freedom, plan.order))
        if key not in self._trials:
            module = duplicate(self.graph)
            final = self._arrange(module.graph, decision, plan)
            found: list[tuple[Plan, Fit]] = []
            self._hold(module.graph, final, decision, lambda *result: found.append(result))
            with lowered(module, before_fusion, after_fusion):
                self._trials[key] = found[0]
        return self._trials[key]

    def _arrange(self, copy: Graph, decision: Decision, plan: Plan) -> Planner:
        """Puts the copy in the plan's order, with its buckets. Returns a planner for the result."""
        twins = {node.name: node for node in copy.nodes}
        if not decision.buckets:
            rearrange(copy, [twins[name] for name in plan.order])
            return self
        edges = {twins[n.name]: [twins[e.name] for e in needs] for n, needs in self.edges.items()}
        merger = Merger(copy, Skeleton(copy, self.settings.pure), decision, edges)
        rearrange(copy, merger.order(plan.order))
        return self.of_merged(copy)

    def leave_as_is(self, decision: Decision, report: Report) -> bool:
        stock = self._stock
        if stock is None or decision.reorders or not self._may_stay:
            return False
        may_gain = self.follow(decision).step_ns < self._stock_plan.step_ns
        if (may_gain or stock.peak_bytes > self._limit_bytes) and self._pays(decision):
            return False
        plan = self._stock_plan
        with contextlib.suppress(InputError):  # stock need not keep to the rules
            plan = self.score(stock.nodes, decision.freedom)
        self._report(report, plan, stock)
        return True

    def carry_out(self, final: Planner, decision: Decision, plan: Plan, report: Report) -> None:
        if self._stock is None:
            edges = _names(_firm_edges(final, decision, self.graph))
            _store_readers(self.graph, final)
            hold(self.graph, Hold(edges=edges, settle=lambda kernels: (kernels, None)))
            report(plan, Figures.of(plan))
            return

        def on_settled(fitted: Plan, fit: Fit) -> None:
            # Only the library's plan has the figures from before the merging.
            is_as_merged = decision.buckets and fit.kernels == sorted(fit.kernels)
            self._report(report, plan if is_as_merged else fitted, fit)

        self._hold(self.graph, final, decision, on_settled)

    def _report(self, report: Report, plan: Plan, fit: Fit) -> None:
        assert self._stock
        figures = replace(
            Figures.of(plan),
            original_step_ns=self._stock_plan.step_ns,
            original_peak_bytes=self._stock.peak_bytes,
            peak_bytes=fit.peak_bytes,
            excess_bytes=max(0, fit.peak_bytes - self._limit_bytes),
        )
        report(plan, figures)

    def _hold(
        self,
        graph: Graph,
        final: Planner,
        decision: Decision,
        on_settled: Callable[[Plan, Fit], None],
    ) -> None:
        """Makes Inductor keep the planned order of `graph`, which is `final`'s graph or a copy."""
        edges = _firm_edges(final, decision, graph)
        order = final.nodes_named([node.name for node in graph.nodes if node.op != "output"])
        fitter = Fitter(final, order, edges)

        def settle(kernels: list[Any]) -> tuple[list[Any], list[int]]:
            fit = fitter.fit(kernels, self._limit_bytes)
            on_settled(final.score(fit.nodes, None if decision.buckets else decision.freedom), fit)
            return [kernels[number] for number in fit.kernels], fit.live_bytes

        _store_readers(graph, final)
        hold(graph, Hold(edges=_names(edges), settle=settle))


def allocation_limit(option: Option, stock_bytes: int, lasting_bytes: int) -> int:
    """A percentage is of what stock allocates. A size also covers the graph's inputs."""
    if option is None:
        return stock_bytes
    if str(option).endswith("%"):
        return int(stock_bytes * (1 + float(str(option)[:-1]) / 100))
    empty = LibraryGraph.from_dict({"nodes": []})
    size_bytes = check(empty, [], db="none", memory_limit=option).memory_limit_bytes
    return (size_bytes or 0) - lasting_bytes


def _firm_edges(final: Planner, decision: Decision, arranged: Graph) -> Edges:
    """The edges that any order of the kernels must keep, for side effects and for the peers."""
    skeleton = final.skeleton
    agreed = (
        [skeleton.rules("keep")]
        if decision.buckets
        else [skeleton.chain(decision.sequence), skeleton.rules(decision.freedom)]
    )
    place = {node.name: place for place, node in enumerate(arranged.nodes)}
    firm: Edges = defaultdict(list)
    for edges in (final.edges, *agreed):
        for node, earlier in edges.items():
            firm[node] += [need for need in earlier if place[need.name] < place[node.name]]
    return firm


def _names(edges: Edges) -> dict[str, list[str]]:
    return {node.name: [need.name for need in needs] for node, needs in edges.items() if needs}


def _store_readers(graph: Graph, final: Planner) -> None:
    """Stores what is read before an unknown operator, so that fusion cannot delay the read."""
    readers = {need.name for node in final.untrusted for need in final.edges.get(node, ())}
    for node in graph.nodes:
        if node.name in readers and final.allocates(node.name):
            node.meta["inductor_realize_to_strides"] = True
