"""Reorders one FX graph: plans it, settles its collectives with the other ranks, and follows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, GraphModule

from ..._errors import Error, InfeasibleError, InputError
from ..._library import StrPath
from ..._options import Option
from ..._plan import Plan
from .._agreement._decisions import Agreement, Decision, live_job, members_of, own_rank
from .._agreement._record import Record
from .._agreement._skeleton import Skeleton
from ._bucket import Merger
from ._log import Figures, inform, release_warnings, warn_once
from ._planner import TOLERATED_LOSS, Planner, Report, rearrange
from ._settings import Settings

REMEDY = 'for ranks that differ, pass collective_order="group" on all, without bucket=True'

_LASTING = (ValueError, InfeasibleError)
_graph_numbers = itertools.count()


class _CannotFollow(Error):
    """This rank cannot issue its collectives in the order that the ranks agreed."""


@dataclass(frozen=True)
class Leeway:
    """How far a graph's collectives may move."""

    freedom: str
    obstacle: str = ""  # why that is not "any", for a user who left the choice to dovetail
    may_be_early: bool = False  # the obstacle may be only that a peer is late


@dataclass(frozen=True)
class Outcome:
    """What became of a graph."""

    decision: Decision
    plan: Plan | None = None  # None after a failure here or on the first rank
    own_step_ns: int = 0  # what this rank would have reached with its own sequence
    failure_recurs: bool = False  # this rank failed, as it would again with this graph and settings


def schedule_graph(
    gm: GraphModule,
    example_inputs: Sequence[Any] | None = None,
    *,
    bucket: bool = False,
    collective_order: str = "any",
    save: StrPath | None = None,
    ranks_per_host: int | None = None,
    unknown_size: int | None = None,
    pure: Iterable[object] | None = None,
    **options: Option,
) -> GraphModule:
    """Reorder an ATen-level graph in place, so that its collectives overlap with compute.

    The keywords are those of `enable`; bind them with functools.partial. Every rank that shares a
    process group with this one must pass its own copy of the graph, unless `collective_order` is
    "group" or "keep". `example_inputs` is not used: sizes come from the nodes' meta["val"].

    Returns `gm`. Its meta["dovetail"] holds the simulated figures, or None if there is no plan.
    """
    if not isinstance(gm, GraphModule):
        raise TypeError(f"expected a torch.fx.GraphModule, not {type(gm).__name__}")
    if options.pop("recompute", False):
        raise InputError("recompute=True needs the forward and its backward; use enable() for it")
    settings = Settings.read(
        recompute=False,
        bucket=bucket,
        collective_order=collective_order,
        save=save,
        ranks_per_host=ranks_per_host,
        unknown_size=unknown_size,
        pure=pure,
        **options,
    )
    gm.meta["dovetail"] = None
    skeleton = Skeleton(gm.graph, settings.pure)
    if not skeleton.collectives:
        warn_once("schedule_graph() left a graph as it was, because it holds no collective")
        return gm
    freedom = collective_order.replace("auto", "any" if bucket else "group")
    agreement = Agreement.of_job(Record()) if live_job() and freedom != "keep" else None
    plan = reorder(gm.graph, skeleton, settings, agreement, lambda: Leeway(freedom)).plan
    if plan is not None:
        gm.meta["dovetail"] = {k: v for k, v in vars(plan).items() if k.endswith(("_ns", "_bytes"))}
    gm.recompile()
    return gm


def reorder(
    graph: Graph,
    skeleton: Skeleton,
    settings: Settings,
    agreement: Agreement | None,
    choose_leeway: Callable[[], Leeway],
    planner_class: type[Planner] = Planner,
) -> Outcome:
    """Reorders the graph. Raises only if this rank's collectives could differ from its peers'."""
    release_warnings()
    number, kind = next(_graph_numbers), "backward" if skeleton.tangents else "forward"
    title, name = f"graph {number} ({kind})", f"rank{own_rank()}-{number}-{kind}"
    known = agreement.lookup(skeleton.key) if agreement else None
    earlier = agreement.lookup(skeleton.outline) if agreement and not known else None

    planner, failure, recurs = None, None, False
    try:
        planner = planner_class(graph, skeleton, name, settings)
    except Exception as error:
        failure, recurs = _reason(error, name), isinstance(error, _LASTING)
    # Peers may be running a graph of this outline, whose collectives pair with these.
    if earlier and _can_follow(skeleton, planner, earlier):
        known = earlier
    leeway = Leeway(known.freedom) if known else choose_leeway()
    try:
        offer = _propose(planner, leeway) if planner else None
    except Exception as error:
        failure, recurs = _reason(error, name), isinstance(error, _LASTING)
        offer = None
    unchanged = skeleton.sequence(skeleton.collectives)
    proposal = offer or Decision("keep", unchanged, f"on rank {own_rank()}: {failure}")
    decision = known or proposal
    if agreement:
        first = agreement.settle(skeleton.outline, decision)
        if first != decision and _can_follow(skeleton, planner, first):
            decision = first
        decision = agreement.settle(skeleton.key, decision)
    if decision.obstacle:
        warn_once(
            f"{title} keeps the order of each group's collectives, and so forgoes a "
            f"simulated saving of {decision.forgone:.0%}, because {decision.obstacle}",
            decision.obstacle,
        )
    if decision.failure:
        warn_once(f"{title} keeps its original order; {decision.failure}", decision.failure)
        _save(settings, planner, None)
        return Outcome(decision, failure_recurs=recurs)

    plan = None
    try:
        if planner and not failure:
            _tell_of_untrusted(planner, decision, title)
            plan = _follow(planner, decision, decision == proposal, title)
    except _CannotFollow:
        raise
    except Exception as error:
        failure, recurs = _reason(error, name), isinstance(error, _LASTING)
    if planner and plan:
        own_step_ns = plan.step_ns if decision.buckets else planner.own_step_ns(decision.freedom)
        return Outcome(decision, plan, own_step_ns)
    _save(settings, planner, None)
    _follow_without_plan(graph, skeleton, planner, decision, title)
    if decision.buckets:
        what = "takes its peers' buckets, but is not reordered, and may exceed its memory limit"
    elif decision.reorders:
        what = (
            "keeps its original order, but for the collectives that its peers moved, and may "
            "exceed its memory limit"
        )
    else:
        what = "keeps its original order"
    warn_once(f"{title} {what}; {failure}", failure, is_urgent=True)
    return Outcome(decision, failure_recurs=recurs)


def _follow(planner: Planner, decision: Decision, is_own: bool, title: str) -> Plan:
    """Puts the graph in the best order that obeys the decision."""
    graph, skeleton = planner.graph, planner.skeleton
    report = _reporter(planner, decision, title)
    if not decision.buckets:
        plan = planner.follow(decision)
        if not planner.leave_as_is(decision, report):
            rearrange(graph, planner.nodes_named(plan.order))
            planner.carry_out(planner, decision, plan, report)
        return plan
    planned = planner.bucketed_plan if is_own else None
    _merge(graph, skeleton, planner, decision, planned.order if planned else (), title)
    final = planner.of_merged(graph)
    if planned is None:  # the buckets are another rank's
        planned = final.follow(final.propose("keep"))
        rearrange(graph, final.nodes_named(planned.order))
    planner.carry_out(final, decision, planned, report)
    return planned


def speaks_for(skeleton: Skeleton) -> bool:
    """One rank speaks for all that the graph's groups link, such as a pipeline stage's."""
    firsts = (members_of(group)[0] for group in skeleton.groups) if skeleton.groups else [0]
    return not live_job() or all(first == own_rank() for first in firsts)


def _reporter(planner: Planner, decision: Decision, title: str) -> Report:
    """A callback that logs the result, since Inductor's figures are known only after fusion."""
    counts = f"{len(planner.skeleton.collectives)} collectives"
    counts += f" merged into {len(decision.sequence)}" if decision.buckets else ""
    is_speaker = speaks_for(planner.skeleton)

    def report(plan: Plan, figures: Figures) -> None:
        _save(planner.settings, planner, plan)
        inform(f"{title}, {counts}: {figures}", is_speaker=is_speaker)
        if figures.excess_bytes:
            warn_once(
                f"{title} exceeds its memory limit by {figures.excess_bytes / 2**20:.2f} MiB, "
                "since no smaller peak was found with the sequence of collectives that the ranks "
                'agreed on; give all ranks the same limit, or pass collective_order="keep"',
                is_urgent=True,
            )

    return report


def _tell_of_untrusted(planner: Planner, decision: Decision, title: str) -> None:
    if not planner.untrusted:
        return
    held_ns = planner.own_step_ns(decision.freedom)
    trusting_ns = planner.trusting_step_ns(decision.freedom)
    names = ", ".join(sorted({name for names in planner.untrusted.values() for name in names}))
    if trusting_ns < held_ns:
        warn_once(
            f"{title} moves no collective past {names}, since an operator that dovetail does not "
            "know may communicate or reuse memory. That costs a simulated "
            f"{(held_ns - trusting_ns) / 1e6:.3f} ms, or {1 - trusting_ns / held_ns:.1%} of the "
            "graph's time. Name those that do neither in pure=[...]",
            names,
        )


def _propose(planner: Planner, leeway: Leeway) -> Decision:
    proposal = planner.propose(leeway.freedom)
    if not leeway.obstacle:
        return proposal
    held_ns, free_ns = planner.own_step_ns(leeway.freedom), planner.best_step_ns()
    if held_ns <= TOLERATED_LOSS * free_ns:
        return proposal
    forgone = round(1 - free_ns / held_ns, 2)
    return replace(
        proposal, obstacle=leeway.obstacle, forgone=forgone, is_provisional=leeway.may_be_early
    )


def _can_follow(skeleton: Skeleton, planner: Planner | None, decision: Decision) -> bool:
    """Members of a bucket must not depend on each other, so they must fit in both directions."""
    effects = planner.edges if planner else skeleton.cautious_edges()
    rules = {} if decision.binds_peers else skeleton.rules(decision.freedom)
    buckets = {bucket[0]: bucket for bucket in decision.buckets}
    steps = [buckets.get(number, [number]) for number in decision.sequence]
    sequences = ([n for step in steps for n in step[::way]] for way in (1, -1))
    return all(skeleton.order_under(effects, rules, skeleton.chain(s)) for s in sequences)


def _reason(error: Exception, name: str) -> str:
    text = str(error).removeprefix(f"{name}: ")  # one cause is told once, whatever the graph
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


def _follow_without_plan(
    graph: Graph, skeleton: Skeleton, planner: Planner | None, decision: Decision, title: str
) -> None:
    if decision.buckets and set(skeleton.collectives).issubset(graph.nodes):  # not merged yet
        _merge(graph, skeleton, planner, decision, (), title)
    if decision.buckets or not decision.reorders:
        return
    effects = planner.edges if planner else skeleton.cautious_edges()
    agreed = skeleton.chain(decision.sequence)
    order = skeleton.order_under(effects, agreed, skeleton.rules(decision.freedom))
    if order is None and decision.binds_peers:  # it was made under another graph's rules
        order = skeleton.order_under(effects, agreed)
    if order is not None:
        rearrange(graph, order)
    elif decision.binds_peers:
        raise Error(
            f"dovetail: rank {own_rank()} cannot issue the collectives of {title} in the order "
            f"that its peers took, because of its side effects; {REMEDY}"
        )


def _merge(
    graph: Graph,
    skeleton: Skeleton,
    planner: Planner | None,
    decision: Decision,
    planned: Sequence[str],
    title: str,
) -> None:
    try:
        effects = planner.edges if planner else skeleton.cautious_edges()
        rearrange(graph, Merger(graph, skeleton, decision, effects).order(planned))
    except Exception as error:
        raise _CannotFollow(
            f"dovetail: rank {own_rank()} cannot merge the collectives of {title} as its peers "
            f"do: {error}; {REMEDY}"
        ) from error


def _save(settings: Settings, planner: Planner | None, plan: Plan | None) -> None:
    if settings.save is None or planner is None:
        return
    stem = settings.save / planner.file.name
    try:
        settings.save.mkdir(parents=True, exist_ok=True)
        planner.file.write(stem.with_suffix(".graph.json"))
        if plan is not None:
            plan.save(stem.with_suffix(".plan.json"))
            plan.save_trace(stem.with_suffix(".trace.json"))
    except Exception as error:
        warn_once(f"cannot save to {settings.save}: {error}", "save")
