"""What the two ranks of the benchmark of train_step do for each case."""

from __future__ import annotations

import argparse
import os
import pickle
import re
import statistics
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import _slow_link
import torch
import torch.distributed as dist
from _planned_step_trainers import (
    SCHEDULES,
    Accumulating,
    Pipelined,
    Planned,
    Stepper,
    UnderDdp,
    cross_entropy,
    cut,
)
from _pytorch_ranks import LATENCY_S, TIMEOUT, models, write_hardware
from _pytorch_steps import interleave, slow_down

SIZE = models.Size(layers=4, width=256, heads=4, sequence=128, batch=4, vocabulary=512)
STAGE_LAYERS = (1, 2, 1, 2)
SPLITTING = re.compile("ZeroBubble|DualPipe")  # PyTorch refuses compiled stages under these


@dataclass
class Result:
    name: str
    baseline: str = ""  # the variant that "train_step" is judged against
    free_s: float = 0  # a step without the link's delay
    free_cpu_s: float = 0  # the training thread's share of that
    link_bytes_per_s: float = 0
    seconds: dict[str, list[float]] = field(default_factory=dict)  # by variant, round by round
    peak_bytes: dict[str, int] = field(default_factory=dict)  # likewise, on the fuller rank
    trials: dict[str, float] = field(
        default_factory=dict
    )  # the step of each of PyTorch's schedules
    limit_bytes: int = 0
    modelled_ns: int = 0  # the prediction before calibration
    plan: Any = None
    start_s: float = 0


class Case:
    def __init__(
        self, name: str, rank: int, link: _slow_link.Link, given: Any, folder: Path
    ) -> None:
        self.result, self.link, self.given, self.folder = Result(name), link, given, folder
        store = dist.FileStore(str(folder / f"{name}.store"), _slow_link.RANKS)
        self.plain_group = _slow_link.join(store, rank, TIMEOUT)
        self.trainers: dict[str, Stepper] = {}

    def slow_down(self, trainer: Stepper, share: float) -> None:
        self.result.free_s, self.result.free_cpu_s = slow_down(
            self.link, trainer, self.plain_group, latency_s=LATENCY_S, share=share
        )
        self.result.link_bytes_per_s = self.link.bytes_per_s

    def add(self, name: str, trainer: Stepper) -> None:
        self.trainers[name] = trainer
        self.result.peak_bytes[name] = trainer.peak_bytes(self.plain_group)

    def finish(self, stages: list[Any], extra_percent: int, **options: Any) -> Result:
        """Sets train_step against the first variant, within that one's peak and so much more."""
        result, given = self.result, self.given
        result.baseline, baseline = next(iter(self.trainers.items()))
        result.limit_bytes = result.peak_bytes[result.baseline] * (100 + extra_percent) // 100
        options |= write_hardware(self.link, self.folder, self.plain_group)
        start_s = time.monotonic()
        planned = Planned(
            stages,
            baseline.batch,
            baseline.microbatches,
            memory_limit=result.limit_bytes,
            **options,
        )
        result.start_s, result.modelled_ns = time.monotonic() - start_s, planned.module.plan.step_ns
        result.plan = planned.module.calibrate(*planned.arguments)
        self.add("train_step", planned)
        losses = torch.tensor([each.losses for each in self.trainers.values()])
        dist.all_reduce(losses, group=self.plain_group)
        torch.testing.assert_close(losses, losses[:1].expand_as(losses))
        rounds = given.runs * given.rounds
        result.seconds = interleave({**self.trainers}, self.plain_group, rounds)
        dist.destroy_process_group()
        return result


def one_stage(case: Case) -> Result:
    name, count = case.result.name, case.given.microbatches
    batch = models.make_batch(name, replace(SIZE, batch=count * SIZE.batch))
    stock = Accumulating(torch.compile(models.build(name, SIZE), fullgraph=True), batch, count)
    case.slow_down(stock, case.given.share)
    case.add("stock", stock)
    if name == "moe":
        case.add("DDP with no_sync", UnderDdp(SIZE, batch, count))
    return case.finish([models.build(name, SIZE)], case.given.extra_memory)


def pipeline(case: Case) -> Result:
    """Every schedule of PyTorch's gets a trial, eager and compiled, and the fastest two go on."""
    count, size = 2 * case.given.microbatches, replace(SIZE, layers=sum(STAGE_LAYERS), batch=2)
    batch = models.make_batch("tp", replace(size, batch=count * size.batch))  # alike on both ranks
    stages = cut(size, STAGE_LAYERS)
    torch._dynamo.config.recompile_limit = 64
    trainers: dict[str, Stepper] = {
        f"{name}, {'compiled' if compiles else 'eager'}": Pipelined(
            stages, batch, count, name, compiles
        )
        for name in SCHEDULES
        for compiles in (False, True)
        if not (compiles and SPLITTING.search(name))
    }
    case.slow_down(trainers["1F1B, compiled"], case.given.pipeline_share)
    for name, seconds in interleave({**trainers}, case.plain_group, 3).items():
        case.result.trials[name] = statistics.median(seconds)
    for name in sorted(trainers, key=case.result.trials.__getitem__)[:2]:
        case.add(name, trainers[name])
    return case.finish(stages, 0, loss=cross_entropy, ranks=_slow_link.RANKS)


def run_rank(
    rank: int, name: str, link: _slow_link.Link, given: argparse.Namespace, folder: Path
) -> None:
    _slow_link.register(link)
    result = (pipeline if name == "pipeline" else one_stage)(Case(name, rank, link, given, folder))
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


def run(name: str, given: argparse.Namespace, folder: Path) -> Result:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    arguments = (name, _slow_link.Link(), given, folder)
    torch.multiprocessing.start_processes(
        run_rank, arguments, _slow_link.RANKS, start_method="fork"
    )
    result: Result = pickle.loads((folder / "result").read_bytes())
    return result
