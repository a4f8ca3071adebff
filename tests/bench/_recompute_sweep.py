"""Cuts one joint graph by PyTorch's budgets and by dovetail's choice, and judges all alike."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from _llama_layers import Variant
from _recompute_layers import trace
from torch._functorch import config

import dovetail
from dovetail.torch._base._values import tensors_of
from dovetail.torch._export._graph import describe
from dovetail.torch._inductor._partition import Halves, Joint, partition_as_tagged
from dovetail.torch._pass._settings import Settings

HARDWARE: dict[str, Any] = {"db": "none", "device": "H100"}


class Pair:
    """A forward and its backward. The forward's inputs and outputs last through both."""

    def __init__(self, halves: Halves, outputs: int) -> None:
        forward, backward = (half.graph for half in halves)
        lasting = [*forward.find_nodes(op="placeholder"), *forward.output_node().args[0][:outputs]]
        sizes = {storage: storage.nbytes() for node in lasting for storage in storages(node)}
        inputs = backward.find_nodes(op="placeholder")
        keep = [n.name for n in inputs if "tangents_" in n.name or sizes.keys() & storages(n)]
        taken = {storage for node in inputs for storage in storages(node)}
        self.outside_bytes = 0, sum(size for key, size in sizes.items() if key not in taken)
        files = [describe(g, "half", 8, k, None)[0] for g, k in ((forward, None), (backward, keep))]
        self.documents = [vars(file) | {"fusion": True} for file in files]

    def plans(self, cap_bytes: int | None) -> list[dovetail.Plan]:
        return [
            dovetail.schedule(
                dovetail.Graph.from_dict(document),
                memory_limit=None if cap_bytes is None else max(0, cap_bytes - outside_bytes),
                **HARDWARE,
            )
            for document, outside_bytes in zip(self.documents, self.outside_bytes, strict=True)
        ]

    def traced_peak_bytes(self) -> int:
        both = zip(self.plans(None), self.outside_bytes, strict=True)
        return max(plan.original_peak_bytes + outside_bytes for plan, outside_bytes in both)

    def step_ns(self, cap_bytes: int) -> int | None:
        try:
            return sum(plan.step_ns for plan in self.plans(cap_bytes))
        except dovetail.InfeasibleError:
            return None


def storages(node: Any) -> set[Any]:
    return {tensor.untyped_storage() for tensor in tensors_of(node)}


@dataclass
class Row:
    percent: int
    ours_ns: int | None
    theirs_ns: int | None
    budget: float | None
    products: int
    gathers: int
    cpu_s: float  # of dovetail's choice


def compare(variant: Variant, dp: int, tp: int, percents: list[int], budgets: int) -> list[Row]:
    rows: list[Row] = []

    def use(gm: Any, inputs: Any, kwargs: dict[str, Any]) -> None:
        outputs = kwargs["num_fwd_outputs"]
        joint = Joint(gm, inputs, kwargs, Settings.read(**HARDWARE))
        theirs: dict[tuple[str, ...], tuple[float, Pair]] = {}
        for budget in (step / (budgets - 1) for step in reversed(range(budgets))):
            with config.patch(activation_memory_budget=budget):
                halves = partition_as_tagged(gm, inputs, kwargs)
            if (key := tuple(node.name for node in halves[1].graph.nodes)) not in theirs:
                theirs[key] = budget, Pair(halves, outputs)
        peak_bytes = Pair(joint.stock, outputs).traced_peak_bytes()
        for percent in percents:
            cap_bytes = peak_bytes * percent // 100
            steps = [(pair.step_ns(cap_bytes), budget) for budget, pair in theirs.values()]
            best_ns, best = min(
                ((ns, b) for ns, b in steps if ns is not None), default=(None, None)
            )
            start_s = time.process_time()
            choice = joint.choose(cap_bytes)
            cpu_s = time.process_time() - start_s
            ours_ns = Pair(joint.cut(choice["recomputed"]), outputs).step_ns(cap_bytes)
            counts = choice["products"], choice["gathers"]
            rows.append(Row(percent, ours_ns, best_ns, best, *counts, cpu_s))

    dist.init_process_group("fake", rank=0, world_size=dp * tp)
    try:
        trace(variant, tp, use)
    finally:
        dist.destroy_process_group()
    return rows
