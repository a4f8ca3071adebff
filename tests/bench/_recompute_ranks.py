"""Trains small models on two gloo ranks under stock torch.compile, and under lower caps."""

from __future__ import annotations

import importlib
import re
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config

import dovetail.torch

sys.path.append(str(Path(__file__).parents[1] / "python"))
models = importlib.import_module("training_models")
memory = importlib.import_module("memory_support")
support: Any = importlib.import_module("enable_support")

support.TIMEOUT_S = 1800  # for all the compilations of a model
SIZE = models.Size(layers=3, width=64, heads=2, sequence=64, batch=4, vocabulary=64)


@dataclass
class Run:
    percent: int
    cap_bytes: int
    least_bytes: int | None  # that dovetail named, if it found the cap too low
    peak_bytes: int  # with the parameters and the batch
    error: float  # the largest difference from a gradient of stock's, over its largest element
    compile_ratio: float  # of CPU time, to stock's


def with_dropout(size: Any) -> torch.nn.Module:
    return torch.nn.Sequential(models.Perceptron(size), torch.nn.Dropout(0.1))


def build(name: str) -> Any:
    """The model with dropout has no collectives. The dynamic one is FSDP with symbolic sizes."""
    if name != "dropout":
        return memory.build(name.replace("dynamic", "fsdp"), SIZE)
    torch.manual_seed(0)
    return models.Transformer(SIZE, with_dropout)


def step(name: str, rank: int) -> tuple[list[torch.Tensor], int, int, float]:
    """The gradients, the bytes of the inputs and the bytes allocated, and the time to compile."""
    torch.compiler.reset()
    size = replace(SIZE, batch=SIZE.batch + rank) if name == "dynamic" else SIZE
    model, batch = build(name), models.make_batch(name, size)
    for tensor in batch if name == "dynamic" else ():
        torch._dynamo.mark_dynamic(tensor, 0)
    compiled = torch.compile(model, fullgraph=True)
    start_s = time.process_time()
    torch.manual_seed(1)
    compiled(*batch).backward()
    compile_s = time.process_time() - start_s
    gradients = models.gradients(model)
    model.zero_grad()
    input_bytes = sum(tensor.nbytes for tensor in (*gradients, *batch))
    return gradients, input_bytes, memory.peak_bytes(lambda: compiled(*batch).backward()), compile_s


def train(rank: Any, name: str, percents: list[int]) -> list[Run]:
    rank.join()
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    wanted, input_bytes, stock_bytes, stock_s = step(name, rank.number)
    runs = []
    for percent in percents:
        cap_bytes = (input_bytes + stock_bytes) * percent // 100
        rank.report.messages.clear()
        dovetail.torch.enable("none", cap_bytes, device="H100", recompute=True)
        got, _, allocated_bytes, compile_s = step(name, rank.number)
        least = re.search(r"the least that fits is (\d+)", "\n".join(rank.report.messages))
        pairs = zip(got, wanted, strict=True)
        error = max(float((a - b).abs().max() / b.abs().max()) for a, b in pairs)
        figures = input_bytes + allocated_bytes, error, compile_s / stock_s
        runs.append(Run(percent, cap_bytes, int(least[1]) if least else None, *figures))
    return runs


def run_model(name: str, percents: list[int], folder: Path) -> list[list[Run]]:
    """Each rank's runs."""
    reports = support.run_ranks(train, folder, name=name, percents=percents)
    return [report.value for report in reports]
