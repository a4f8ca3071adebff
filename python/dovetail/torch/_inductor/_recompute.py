"""Meets the memory limit by recomputing, with the same collectives on all ranks.

The library chooses by its model of fusion. Inductor lowers each choice on trial, and if its buffers
pass the limit, the library chooses again with less memory. The first rank to have a choice offers
it to the job. The others take it, and add to it only if their sizes need that.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx import GraphModule

from ..._errors import Error
from .._agreement._decisions import Agreement, Decision, own_rank
from .._agreement._skeleton import Skeleton
from .._base._values import Values, tensors_of
from .._pass._log import inform, warn_once
from .._pass._planner import TOLERATED_LOSS, rearrange
from .._pass._reorder import REMEDY, speaks_for
from ._compiled_planner import CompiledPlanner, allocation_limit, allow
from ._lowering import duplicate
from ._partition import Choice, Halves, Joint

# After a choice that Inductor's buffers do not fit, the next aims lower by the excess and by this
# share of stock's peak. The last takes the least memory.
_MARGINS = (0.0, 0.0, 0.02, 0.06, 1.0)
_NO_LIMIT = 2**62
_MIB = 2**20


@dataclass(frozen=True)
class _Cut:
    choice: Choice
    halves: Halves
    peak_bytes: int  # that the step allocates


class _Fitter:
    """Finds cuts of one joint graph that fit. Its figures leave out the forward's inputs."""

    def __init__(self, joint: Joint) -> None:
        self.joint = joint
        self.as_stock = joint.choose(_NO_LIMIT)
        self.input_bytes: int = self.as_stock["input_bytes"]
        self._modelled_bytes: int = self.as_stock["original"]["peak_bytes"] - self.input_bytes
        forward, backward = map(self._planner, joint.stock)
        values = Values(forward.unknown_size)
        made = {node for node in joint.outputs if node.op != "placeholder"}
        self._output_bytes = sum(values.tensor(t)[1] for node in made for t in tensors_of(node))
        peak_bytes = self._of_both(forward.stock_peak_bytes, backward.stock_peak_bytes)
        self.stock_bytes = self._modelled_bytes if peak_bytes is None else peak_bytes
        limit = joint.settings.options.get("memory_limit")
        self.limit_bytes = allocation_limit(limit, self.stock_bytes, self.input_bytes)

    def _of_both(self, forward_bytes: int | None, backward_bytes: int | None) -> int | None:
        """The caller holds the forward's outputs while the backward runs."""
        if forward_bytes is None or backward_bytes is None:
            return None
        return max(forward_bytes, backward_bytes + self._output_bytes)

    def _in_model(self, allocated_bytes: int) -> int:
        """The library's limit for these bytes of Inductor's, by how the two see stock's peak."""
        scaled_bytes = max(0, allocated_bytes) * self._modelled_bytes // max(self.stock_bytes, 1)
        return min(_NO_LIMIT, self.input_bytes + scaled_bytes)

    def _planner(self, half: GraphModule) -> CompiledPlanner:
        """For a copy, prepared as Inductor prepares a graph that it compiles."""
        copy = duplicate(half.graph)
        view_to_reshape(copy)
        copy.graph.output_node().meta.setdefault("user_visible_output_idxs", [])
        settings = self.joint.settings
        return CompiledPlanner(copy.graph, Skeleton(copy.graph, settings.pure), "trial", settings)

    def hold(self, halves: Halves, limit_bytes: int) -> None:
        allow(halves[0].graph, limit_bytes)
        allow(halves[1].graph, limit_bytes - self._output_bytes)

    def measure(self, choice: Choice, halves: Halves) -> _Cut:
        """Where Inductor cannot lower the halves, the library's figure stands."""
        if halves is self.joint.stock and self.stock_bytes <= self.limit_bytes:
            return _Cut(choice, halves, self.stock_bytes)
        self.hold(halves, self.limit_bytes)
        peak_bytes = self._of_both(*(self._planner(half).least_peak_bytes() for half in halves))
        if peak_bytes is None:
            peak_bytes = choice["peak_bytes"] - self.input_bytes
        return _Cut(choice, halves, peak_bytes)

    def fit(self, start: _Cut | None = None, sequence: list[int] | None = None) -> _Cut:
        """The first cut that fits, or else the smallest. `sequence` fixes the collectives."""
        names = start.choice["recomputed"] if start else None
        tried = {tuple(start.choice["recomputed"]): start} if start else {}
        aim_bytes = self.limit_bytes
        for margin in _MARGINS:
            if any(cut.peak_bytes <= self.limit_bytes for cut in tried.values()):
                break
            aim_bytes -= int(margin * max(self.stock_bytes, self.limit_bytes))
            choice = self.joint.choose(
                self._in_model(aim_bytes), start=names, keeps_collectives=sequence is not None
            )
            if (key := tuple(choice["recomputed"])) not in tried:
                is_stock = start is None and not choice["changed"]
                halves = self.joint.stock if is_stock else self.joint.cut(key)
                if sequence is not None and not _put_in_sequence(self.joint, halves[1], sequence):
                    continue
                tried[key] = self.measure(choice, halves)
            aim_bytes -= tried[key].peak_bytes - self.limit_bytes
            if not choice["fits"] or (start is None and self.stock_bytes <= self.limit_bytes):
                break
        best = min(tried.values(), key=lambda cut: cut.peak_bytes, default=None)
        if best and (start or best.peak_bytes <= max(self.limit_bytes, self.stock_bytes)):
            return best
        return self.measure(self.as_stock, self.joint.stock)

    def could_do_better(self, cut: _Cut) -> bool:
        """Whether a choice of this rank's own would fit where the cut does not, or be faster."""
        limit = self._in_model(self.limit_bytes)
        taken = self.joint.choose(limit, start=cut.choice["recomputed"], keeps_collectives=True)
        own_us = self.joint.choose(limit)["step_us"]
        return cut.peak_bytes > self.limit_bytes or taken["step_us"] > TOLERATED_LOSS * own_us

    def follow(self, decision: Decision) -> _Cut | None:
        """Takes the decided nodes, or in a graph that is too unlike the first only the gathers."""
        joint = self.joint
        own = joint.sequence(joint.stock[1])
        if not decision.recomputed and not decision.binds_peers:
            return self.fit(sequence=own)
        sequence = decision.sequence if decision.binds_peers else own
        gathers = {joint.skeleton.collectives[number].name for number in sequence}
        decided = joint.names(decision.recomputed)
        for names in (decided, [*self.as_stock["recomputed"], *gathers.intersection(decided)]):
            choice = joint.choose(_NO_LIMIT, start=names)
            halves = joint.cut(choice["recomputed"])
            if _put_in_sequence(joint, halves[1], sequence):
                return self.fit(self.measure(choice, halves), sequence)
        return None


def _put_in_sequence(joint: Joint, backward: GraphModule, sequence: list[int]) -> bool:
    """Whether the backward has just these collectives, and can issue them in this order."""
    own = joint.sequence(backward)
    if own == sequence or sorted(own) != sorted(sequence):
        return own == sequence
    skeleton = Skeleton(backward.graph, joint.settings.pure)
    place = {number: place for place, number in enumerate(own)}
    wanted = skeleton.chain(place[number] for number in sequence)
    if (order := skeleton.order_under(skeleton.cautious_edges(), wanted)) is None:
        return False
    rearrange(backward.graph, order)
    backward.recompile()
    return True


def recompute(joint: Joint, agreement: Agreement | None, *, may_bind: bool) -> tuple[Halves, bool]:
    """The halves to compile, and whether a later run may take them from the cache.

    With `may_bind`, the backward's collectives may change, and then all peers have to follow.
    """
    stock_sequence = joint.sequence(joint.stock[1])
    decision = agreement.lookup(joint.skeleton.key) if agreement else None
    offer, cut, failure = Decision("keep", stock_sequence), None, None
    try:
        fitter = _Fitter(joint)
        if decision is None:
            cut = fitter.fit(sequence=None if may_bind else stock_sequence)
            offer = _offer(joint, cut, stock_sequence)
    except Exception as error:
        failure = error
    decision = agreement.settle(joint.skeleton.key, decision or offer) if agreement else offer
    if failure is None and (cut is None or decision != offer):
        try:
            cut = fitter.follow(decision)
        except Exception as error:
            failure = error
    if failure is None and cut is not None:
        _report(fitter, cut, may_bind=may_bind)
        fitter.hold(cut.halves, max(fitter.limit_bytes, cut.peak_bytes))
        is_inherited = agreement is not None and joint.skeleton.key in agreement.inherited
        return cut.halves, not (is_inherited and fitter.could_do_better(cut))
    reason = failure or "its backward needs other collectives than theirs"
    if decision.binds_peers:
        raise Error(
            f"dovetail: rank {own_rank()} cannot recompute what its peers do: {reason}; {REMEDY}"
        ) from failure
    warn_once(f"dovetail recomputes nothing in a graph, which may pass its limit: {reason}")
    return joint.stock, False


def _offer(joint: Joint, cut: _Cut, stock_sequence: list[int]) -> Decision:
    sequence = joint.sequence(cut.halves[1])
    labels = [] if cut.halves is joint.stock else joint.labels(cut.choice["recomputed"])
    return Decision("keep" if sequence == stock_sequence else "any", sequence, recomputed=labels)


def _report(fitter: _Fitter, cut: _Cut, *, may_bind: bool) -> None:
    before, after = fitter.as_stock["original"], cut.choice
    stock, peak, limit = (
        size_bytes + fitter.input_bytes
        for size_bytes in (fitter.stock_bytes, cut.peak_bytes, fitter.limit_bytes)
    )
    inform(
        f"the backward repeats {after['products']} products and {after['gathers']} gathers: "
        f"saved {before['saved_bytes'] / _MIB:.2f} -> {after['saved_bytes'] / _MIB:.2f} MiB, "
        f"simulated compute {before['compute_us'] / 1e3:.3f} -> {after['compute_us'] / 1e3:.3f} "
        f"ms; with the inputs, stock takes {stock / _MIB:.2f} MiB, limit {limit / _MIB:.2f} MiB",
        is_speaker=speaks_for(fitter.joint.skeleton),
    )
    if peak > limit:
        advice = (
            '. Gathering again needs collective_order="any", or "auto" with fullgraph=True'
            if fitter.joint.skeleton.collectives and not may_bind
            else ""
        )
        warn_once(
            f"the memory limit of {limit} bytes is too low even with recomputation; the least that "
            f"fits is {peak} bytes ({peak / _MIB:.2f} MiB), which is used instead{advice}",
            is_urgent=True,
        )
