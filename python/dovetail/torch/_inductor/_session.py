"""What happens to compiled graphs between enable() and disable()."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._inductor import config
from torch._inductor.debug import DebugContext
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

from ..._errors import Error
from .._agreement import _dynamo_state
from .._agreement._decisions import Agreement, live_job, members_of, own_rank
from .._agreement._record import Record
from .._agreement._rounds import Rounds, rounds_of
from .._agreement._skeleton import Skeleton
from .._base._values import trace_new_nodes
from .._pass._log import release_warnings, warn_once
from .._pass._planner import TOLERATED_LOSS
from .._pass._reorder import REMEDY, Leeway, Outcome, reorder
from .._pass._settings import Settings
from . import _kernel_order
from ._buffers import mark_views_of_primals
from ._compiled_planner import CompiledPlanner, allowance_of
from ._partition import Halves, Joint
from ._recompute import recompute

_PROGRAM = "dovetail_program"
_MAY_LEAVE = (
    "a rank could break the graph or turn eager alone. Compile with fullgraph=True and without "
    'suppress_errors, or pass collective_order="any" if none ever does'
)
_NOT_SHARED = (
    'not all peers have traced the same graph yet. Pass collective_order="any" if all ranks run '
    f"the same graphs; {REMEDY}"
)

# These run after dovetail's pass, and move or merge collectives by where the other nodes stand.
_RIVAL_PASSES = {
    "aten_distributed_optimizations.enable_overlap_scheduling": False,
    "reorder_for_compute_comm_overlap": False,
    "bucket_all_gathers_fx": "none",
    "bucket_all_reduces_fx": "none",
    "bucket_reduce_scatters_fx": "none",
    "dedup_reduce_scatters": False,
}


class Session:
    """Joins the job at the first compilation, since enable() may come before the job exists."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._job: Any = None
        self._agreement: Agreement | None = None
        self._rounds: Rounds | None = None
        self._binding_functions: set[int | None] = set()
        self._may_turn_eager = False
        self._saw_graph = self._saw_collective = False
        self._count_round()

    def cache_key(self) -> str:
        """Also joins the job: Inductor calls this before it looks up any cached graph."""
        agreement = self._join()
        identity = agreement.record.identity if agreement else "alone"
        return f"{self.settings.digest()}-{identity}-{self._round()}-{self._stays_in_graph()}"

    def close(self) -> None:
        self.note_if_idle()
        self._count_round()
        release_warnings()
        if self._agreement:
            self._agreement.record.close()

    def note_if_idle(self) -> None:
        has_cached = self._agreement is not None and self._agreement.inherited
        is_idle = self._saw_graph and not self._saw_collective and not self.settings.recompute
        if is_idle and not has_cached:
            warn_once(
                "no graph compiled so far holds a collective, so there is nothing to overlap. "
                "FSDP2 (fully_shard) and DistributedDataParallel communicate outside the compiled "
                "graphs. For FSDP2, call dovetail.torch.tune_fsdp() instead. Or compile the whole "
                "model with its collectives inside, as SimpleFSDP, DTensor and "
                "torch.distributed._functional_collectives do"
            )

    def announce(self, joint: Graph) -> None:
        """Tells the peers what this rank traced, well before its backward graph is compiled."""
        stable_topological_sort(joint)
        skeleton = Skeleton(joint, self.settings.pure)
        self._saw_collective |= bool(skeleton.collectives)
        if not skeleton.collectives or not skeleton.tangents:
            return
        mark_views_of_primals(joint)
        if self.settings.collective_order != "auto":
            return
        agreement = self._join()
        program = f"{skeleton.program()}-{self._round()}-{self._stays_in_graph()}"
        if agreement:
            agreement.announce(program, [members_of(group) for group in skeleton.groups])
        for tangent in skeleton.tangents:  # the backward graph inherits these
            tangent.meta[_PROGRAM] = program

    def partition(
        self, gm: GraphModule, inputs: Sequence[object], kwargs: dict[str, Any]
    ) -> Halves:
        """Cuts a joint graph so that both halves fit the limit, with the peers' collectives."""
        joint = Joint(gm, inputs, kwargs, self.settings)
        agreement = self._join() if joint.skeleton.collectives else None
        may_bind = self.settings.collective_order in ("auto", "any") and self._stays_in_graph()
        joint.skeleton.set_apart(f"recompute-{self._round()}-{may_bind}")
        try:
            with DebugContext():  # which a trial lowering needs, and a partitioner is not given
                halves, is_lasting = recompute(joint, agreement, may_bind=may_bind)
        except (dist.DistError, OSError) as error:
            raise Error(
                f"dovetail: rank {own_rank()} cannot learn what its peers recompute from the "
                f"job's store: {error}"
            ) from error
        if not is_lasting and (agreement := self._join()):
            with contextlib.suppress(OSError):
                agreement.record.retire()
        return halves

    def reorder(self, graph: Graph) -> None:
        stable_topological_sort(graph)  # earlier passes may count on Inductor to do this next
        skeleton = Skeleton(graph, self.settings.pure)
        if self._must_not_bind(skeleton):
            skeleton.set_apart("unbound")
        self._saw_graph = True
        self._saw_collective |= bool(skeleton.collectives)
        if not skeleton.collectives and allowance_of(graph) is None:
            if skeleton.tangents:  # by now every forward graph has been compiled
                self.note_if_idle()
            return
        for name, off in _RIVAL_PASSES.items():
            if getattr(config, name, off) != off:
                warn_once(f"graphs are left to Inductor, because its {name} is on")
                return
        trace_new_nodes(graph, V.fake_mode)
        agreement = self._join() if skeleton.collectives else None
        skeleton.set_apart(str(self._round()))
        is_from_before = agreement and self._rounds and self._round() < self._rounds.latest
        if is_from_before:
            warn_once(
                "a function that was compiled before the latest enable() keeps the order and the "
                "buckets that were agreed for it then; call torch.compiler.reset() on all ranks"
            )
        try:
            outcome = reorder(
                graph,
                skeleton,
                self.settings,
                agreement,
                lambda: self._leeway(skeleton),
                CompiledPlanner,
            )
        except (dist.DistError, OSError) as error:
            if agreement is None or self._may_bind(skeleton):
                raise Error(
                    f"dovetail: rank {own_rank()} cannot learn its peers' order of collectives "
                    f"from the job's store: {error}"
                ) from error
            warn_once(f"a graph keeps its original order; the job's store failed: {error}", "store")
            agreement.record.retire()
            return
        hiding = {node.name for node in skeleton.untrusted | skeleton.blocking}
        if outcome.plan is None and (outcome.decision.reorders or hiding):
            _kernel_order.hold(graph, _kernel_order.Hold(may_communicate=hiding))
        _after_backward(release_warnings)
        if agreement is None:
            return
        if outcome.decision.binds_peers:
            self._binding_functions.add(_dynamo_state.function_number())
        self._may_turn_eager |= _dynamo_state.is_last_recompilation()
        # Running eagerly, this rank alone would go back to the original order.
        must_stop = self._may_turn_eager and self._is_on_trust() and agreement.binds_peers()
        if must_stop:
            torch._dynamo.config.fail_on_recompile_limit_hit = True
        # A run from the cache would not come here, and so would not stop.
        if (
            must_stop
            or is_from_before
            or _is_outdated(outcome, skeleton.key in agreement.inherited)
        ):
            with contextlib.suppress(OSError):
                agreement.record.retire()

    def _is_on_trust(self) -> bool:
        """Whether the user has promised that all ranks run the same graphs."""
        if torch._dynamo.config.suppress_errors:  # by which a rank falls back to eager mode alone
            return False
        return self.settings.bucket or self.settings.collective_order == "any"

    def _stays_in_graph(self) -> bool:
        """Whether ranks that have the same graph now can be counted on to keep it."""
        if torch._dynamo.config.suppress_errors:
            return False
        return self._is_on_trust() or _dynamo_state.is_fullgraph()

    def _may_bind(self, skeleton: Skeleton) -> bool:
        """Whether a rank may have reordered within a group, which all its peers must then do."""
        if self.settings.collective_order != "auto":
            return self.settings.collective_order == "any"
        return bool(skeleton.tangents or self.settings.bucket) and self._stays_in_graph()

    def _must_not_bind(self, skeleton: Skeleton) -> bool:
        """Whether such an order, from another run or other options, would be unsafe here."""
        if self.settings.collective_order != "auto":
            return self.settings.collective_order == "group"
        return bool(skeleton.tangents or self.settings.bucket) and not self._stays_in_graph()

    def _join(self) -> Agreement | None:
        job = None if self.settings.collective_order == "keep" else live_job()
        if job is not self._job:
            if self._agreement:
                self._agreement.record.close()
            self._job, self._agreement = job, None
            if job is not None:
                self._count_round()
                self._agreement = Agreement.of_job(Record(self._record_stem()))
                self._agreement.replay()
        return self._agreement

    def _count_round(self) -> None:
        """Starts a round even if this rank compiles nothing, so that all ranks count alike."""
        if (job := live_job()) is not None and (rounds := rounds_of(job)) is not self._rounds:
            self._rounds = rounds
            rounds.latest += 1

    def _round(self) -> int:
        return self._rounds.current() if self._rounds and self._agreement else 0

    def _record_stem(self) -> Path | None:
        if config.force_disable_caches or not config.fx_graph_cache:
            return None
        name = f"{self.settings.digest()}-rank{own_rank()}-of-{dist.get_world_size()}"
        return Path(cache_dir(), "dovetail", name)

    def _leeway(self, skeleton: Skeleton) -> Leeway:
        """How far the first rank to compile a graph may move its collectives."""
        if self.settings.collective_order != "auto":
            return Leeway(self.settings.collective_order)
        if not skeleton.tangents:
            return Leeway("any" if self._may_bind(skeleton) else "group")
        program, agreement = skeleton.tangents[0].meta.get(_PROGRAM), self._agreement
        if program is None:
            return Leeway("group")
        if not self._stays_in_graph():
            return Leeway("group", _MAY_LEAVE)
        if agreement is None or agreement.is_shared(program):
            return Leeway("any")
        peers = {rank for group in skeleton.groups for rank in members_of(group)}
        has_bound = _dynamo_state.function_number() in self._binding_functions
        if has_bound or any(map(agreement.runs_from_cache, peers)):
            _confirm_after_backward(agreement, skeleton.outline, peers)
        return Leeway("group", _NOT_SHARED, may_be_early=True)


def _confirm_after_backward(agreement: Agreement, key: str, peers: set[int]) -> None:
    """Checks after the backward pass that the peers were only late, and not in an older graph."""

    def confirm() -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        if not agreement.all_follow(key, peers):
            raise Error(
                f"dovetail: rank {own_rank()} alone compiled other collectives than before, while "
                "its peers ran the earlier graph with its collectives reordered, so this step's "
                f"gradients may be wrong; {REMEDY}"
            )

    warn_once(
        "this rank has a new backward graph that its peers have not traced yet. That is harmless "
        f"if they are only late. If they stay with the earlier graph, the job will fail; {REMEDY}",
        is_urgent=True,
    )
    _after_backward(confirm)


def _after_backward(action: Callable[[], None]) -> None:
    """Does nothing outside a backward pass, as where symbolic sizes have that compiled ahead."""
    with contextlib.suppress(RuntimeError):
        torch.autograd.Variable._execution_engine.queue_callback(action)


def _is_outdated(outcome: Outcome, is_inherited: bool) -> bool:
    """Whether the next run should not reuse this compilation.

    Its failure may have passed by then, its peers may be on time, or it follows a sequence that
    was made for other sizes.
    """
    if outcome.decision.is_provisional:
        return True
    if outcome.plan is None:
        return not outcome.failure_recurs
    return is_inherited and outcome.plan.step_ns > TOLERATED_LOSS * outcome.own_step_ns
