"""Seeded graphs of sharded training, in the order of a trace, which overlaps nothing.

A layer is a chain of norms and matrix products, each with a weight of its own. Sizes and costs are
drawn around those of a transformer on H100s; they are plausible, and were not measured.
"""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

MIB = 2**20
SHARDS = 8
Node = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    replicates: bool = True  # HSDP: gradients are also all-reduced across replicas
    inner: str | None = None  # "tp" or "ep": collectives on the activations of each layer
    recomputes: bool = True
    regathers: bool = True  # weights are freed after the forward
    clips: bool = True  # the update waits for the norm of all gradients
    part: str = "step"  # or "forward" or "backward"


@dataclass(frozen=True)
class Operator:
    weight_bytes: int
    output_bytes: int
    cost_us: float
    communicates: bool


class Builder:
    def __init__(self, shape: Shape, seed: int) -> None:
        draw = random.Random(seed)
        self.shape = shape
        self.nodes: list[Node] = []
        self.layers = draw.choice((8, 12, 16, 24, 32))
        self.hidden_bytes = draw.choice((16, 32, 48, 96)) * MIB
        self.us_per_mib = {
            "shard": draw.uniform(1.5, 6),
            "replicate": draw.uniform(15, 60),
            "inner": draw.uniform(2, 8),
        }
        unit_bytes, product_us = draw.choice((8, 18, 32)) * MIB, draw.uniform(4, 14)
        self.operators = []
        for _ in range(2):
            self.operators.append(Operator(8192, self.hidden_bytes, 20, False))
            for left in reversed(range(draw.randint(2, 3))):
                weight = unit_bytes * draw.randint(1, 4)
                output = self.hidden_bytes * (draw.choice((1, 2, 4, 8)) if left else 4) // 4
                self.operators.append(Operator(weight, output, weight / MIB * product_us, not left))

    def add(self, op: str, inputs: list[str], size: int, cost_us: float = 0, **more: Any) -> str:
        name = f"n{len(self.nodes)}"
        output = {"dtype": "uint8", "shape": [size], **more.pop("output", {})}
        node = {"name": name, "op": op, "inputs": inputs, "outputs": [output], **more}
        self.nodes.append(node if op == "input" else {**node, "cost_us": round(cost_us, 1)})
        return name

    def compute(self, inputs: list[str], size: int, cost_us: float) -> str:
        return self.add("aten.mul.Tensor", inputs, size, cost_us)

    def collective(self, op: str, group: str, source: str, size: int, moved: int) -> str:
        cost_us = (80 if group == "replicate" else 12) + moved / MIB * self.us_per_mib[group]
        sent = self.add(f"_c10d_functional.{op}.default", [source], size, cost_us, group=group)
        wait = "_c10d_functional.wait_tensor.default"
        return self.add(wait, [sent], size, output={"view_of": sent})

    def gather(self, shard: str, size: int) -> str:
        cast = self.compute([shard], size // SHARDS, 3 + size / MIB / 8)
        return self.collective("all_gather_into_tensor", "shard", cast, size, size)

    def exchange(self, operator: Operator, source: str) -> str:
        if not (self.shape.inner and operator.communicates):
            return source
        op = "all_reduce" if self.shape.inner == "tp" else "all_to_all_single"
        return self.collective(op, "inner", source, self.hidden_bytes, self.hidden_bytes)

    def forward(self, x: str, shards: list[str], weights: list[str]) -> tuple[list[str], list[str]]:
        """Returns the layer's input and each operator's result, and the gathered weights."""
        results, gathered = [x], list(weights)
        for k, operator in enumerate(self.operators):
            if not weights:
                gathered.append(self.gather(shards[k], operator.weight_bytes))
            y = self.compute([results[-1], gathered[k]], operator.output_bytes, operator.cost_us)
            results.append(self.exchange(operator, y))
        return results, gathered

    def reduce(self, gradient: str, size: int) -> str:
        wide, part = 2 * size, 2 * size // SHARDS
        cast = self.compute([gradient], wide, 3 + size / MIB)
        reduced = self.collective("reduce_scatter_tensor", "shard", cast, part, wide)
        if self.shape.replicates:
            return self.collective("all_reduce", "replicate", reduced, part, part)
        return reduced

    def backward(
        self, dy: str, shards: list[str], saved: list[str], weights: list[str]
    ) -> tuple[str, list[tuple[str, int]]]:
        """Returns the gradient of the layer's input, and its reduced gradients with their sizes."""
        if self.shape.recomputes:
            saved, weights = self.forward(saved[0], shards, weights)
        gradients = []
        for k, operator in reversed(list(enumerate(self.operators))):
            size = operator.weight_bytes
            weight = weights[k] if weights else self.gather(shards[k], size)
            dy = self.exchange(operator, dy)
            dw = self.compute([dy, saved[k]], size, operator.cost_us)
            dy = self.compute([dy, weight], self.operators[k - 1].output_bytes, operator.cost_us)
            gradients.append((self.reduce(dw, size), 2 * size // SHARDS))
        return dy, gradients

    def clip(self, gradients: list[tuple[str, int]]) -> list[str]:
        squares = [self.compute([name], 4, 5) for name, _ in gradients]
        norm = self.collective("all_reduce", "shard", self.compute(squares, 4, 5), 4, 4)
        return [self.compute([name, norm], size, 5 + size / MIB) for name, size in gradients]

    def build(self) -> list[str]:
        """Returns the graph's outputs."""
        shape = self.shape
        shards = [
            [
                self.add("input", [], 2 * op.weight_bytes // SHARDS, keep=True)
                for op in self.operators
            ]
            for _ in range(self.layers)
        ]
        x = self.add("input", [], self.hidden_bytes)
        kept = []
        for own in shards:
            if shape.part == "backward":
                sizes = [self.hidden_bytes, *(op.output_bytes for op in self.operators[:-1])]
                sizes = sizes[:1] if shape.recomputes else sizes
                kept.append(([self.add("input", [], size) for size in sizes], list[str]()))
                continue
            results, weights = self.forward(x, own, [])
            x = results.pop()
            kept.append(
                (results[:1] if shape.recomputes else results, weights * (not shape.regathers))
            )
        if shape.part == "forward":
            return [x, *(name for saved, weights in kept for name in saved + weights)]
        dy, gradients = self.compute([x], self.hidden_bytes, 50), []
        for own, (saved, weights) in zip(reversed(shards), reversed(kept), strict=True):
            dy, reduced = self.backward(dy, own, saved, weights)
            gradients += reduced
        return [dy, *(self.clip(gradients) if shape.clips else (name for name, _ in gradients))]


def sharded_graph(shape: Shape, seed: int) -> dict[str, Any]:
    builder = Builder(shape, seed)
    outputs = builder.build()
    groups = {
        "shard": {"size": SHARDS, "hosts": 1},
        "replicate": {"size": 8, "hosts": 8},
        "inner": {"size": 8, "hosts": 1},
    }
    head = {"format": "dovetail-graph", "version": 1, "groups": groups}
    return {**head, "nodes": builder.nodes, "outputs": outputs}
