"""The ways in which the benchmark of train_step runs a step of several microbatches."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from _pytorch_ranks import memory, models
from _pytorch_steps import Trainer
from _slow_link import RANKS
from torch import nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel

import dovetail.torch

# Each of PyTorch's schedules, with the stages that each rank runs. An inner list is run as one.
CONSECUTIVE, LOOP, V = [[[0, 1]], [[2, 3]]], [[[0], [2]], [[1], [3]]], [[[0], [3]], [[1], [2]]]
SCHEDULES = {
    "GPipe": CONSECUTIVE,
    "1F1B": CONSECUTIVE,
    "Interleaved1F1B": LOOP,
    "LoopedBFS": LOOP,
    "InterleavedZeroBubble": LOOP,
    "ZBVZeroBubble": V,
    "DualPipeV": V,
}


class Stepper(Trainer):
    """SGD on what `run` leaves in the gradients of `module`."""

    def __init__(self, module: nn.Module, batch: list[torch.Tensor], microbatches: int) -> None:
        self.module, self.batch, self.microbatches = module, batch, microbatches
        self.optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
        self.losses = [self.step() for _ in range(2)]

    def run(self) -> float:
        """This rank's share of the mean loss."""
        raise NotImplementedError

    def step(self) -> float:
        loss = self.run()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def peak_bytes(self, plain_group: Any) -> int:
        """On the fuller rank. It is the least of three, since the profiler misses gloo's frees."""
        own = (getattr(each, "_local_tensor", each) for each in self.module.parameters())
        step_bytes = min(memory.peak_bytes(self.step) for _ in range(3))
        peak = torch.tensor(sum(each.nbytes for each in own) + step_bytes)
        dist.all_reduce(peak, dist.ReduceOp.MAX, plain_group)
        return int(peak)


class Accumulating(Stepper):
    def run(self) -> float:
        total, count = 0.0, self.microbatches
        for k, microbatch in enumerate(zip(*(x.chunk(count) for x in self.batch), strict=True)):
            with self.around(is_last=k + 1 == count):
                loss = self.module(*microbatch) / count
                loss.backward()
            total += loss.item()
        return total / RANKS

    @contextlib.contextmanager
    def around(self, is_last: bool) -> Iterator[None]:
        yield


class UnderDdp(Accumulating):
    """Experts in compiled blocks. DDP reduces the other weights beside the last backward."""

    def __init__(self, size: Any, batch: list[torch.Tensor], microbatches: int) -> None:
        torch.manual_seed(0)
        model = models.Transformer(size, models.Experts)
        routed = [name for name, _ in model.named_parameters() if "routed" in name]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, routed)
        for block in model.blocks:
            block.compile(fullgraph=True)
        wrapped = DistributedDataParallel(
            model, init_sync=False, bucket_cap_mb=1, gradient_as_bucket_view=True
        )
        self.pending: list[Any] = []

        # The slowed group has no futures, so the step awaits the buckets, which its gradients view.
        def start(_, bucket):  # type: ignore[no-untyped-def] # DDP refuses annotations that are text
            self.pending.append(dist.all_reduce(bucket.buffer().div_(RANKS), async_op=True))
            future = torch.futures.Future()
            future.set_result(bucket.buffer())
            return future

        wrapped.register_comm_hook(None, start)
        super().__init__(wrapped, batch, microbatches)

    @contextlib.contextmanager
    def around(self, is_last: bool) -> Iterator[None]:
        with contextlib.nullcontext() if is_last else self.module.no_sync():
            yield
        while self.pending:
            self.pending.pop().wait()


class Planned(Stepper):
    """A model that gives its own loss takes the targets among its inputs."""

    def __init__(
        self, stages: list[nn.Module], batch: list[torch.Tensor], microbatches: int, **options: Any
    ) -> None:
        self.arguments = batch if "loss" in options else [batch, ()]
        example = [x.chunk(microbatches)[0] for x in batch]
        inputs, targets = example if "loss" in options else (example, ())
        step = dovetail.torch.train_step(
            stages,
            inputs=inputs,
            targets=targets,
            microbatches=microbatches,
            optimizer_bytes_per_parameter=0,
            **options,
        )
        super().__init__(step, batch, microbatches)

    def run(self) -> float:
        return float(self.module(*self.arguments)) / RANKS


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def cut(size: Any, layers: Sequence[int]) -> list[nn.Module]:
    torch.manual_seed(0)
    model = models.Transformer(size)
    parts = [list(model.blocks[a:b]) for a, b in pairwise(accumulate(layers, initial=0))]
    parts[0].insert(0, model.embedding)
    parts[-1].append(model.head)
    return [nn.Sequential(*part) for part in parts]


class Pipelined(Stepper):
    def __init__(
        self,
        stages: list[nn.Module],
        batch: list[torch.Tensor],
        microbatches: int,
        schedule: str,
        is_compiled: bool,
    ) -> None:
        by_rank = SCHEDULES[schedule]
        runs = sorted(run for own in by_rank for run in own)
        own = by_rank[dist.get_rank()]
        modules = [nn.Sequential(*(copy.deepcopy(stages[k]) for k in run)) for run in own]
        parts = [
            pipelining.PipelineStage(
                torch.compile(module, fullgraph=True) if is_compiled else module,
                runs.index(run),
                len(runs),
                torch.device("cpu"),
            )
            for run, module in zip(own, modules, strict=True)
        ]
        self.is_first = runs[0] in own
        kind = getattr(pipelining, f"Schedule{schedule}")
        loss = torch.compile(cross_entropy) if is_compiled else cross_entropy
        self.schedule = kind(parts if parts[1:] else parts[0], microbatches, loss_fn=loss)
        super().__init__(nn.ModuleList(modules), batch, microbatches)

    def run(self) -> float:
        tokens, targets = self.batch
        losses: list[torch.Tensor] = []
        inputs = [tokens] if self.is_first else []
        self.schedule.step(*inputs, target=targets, losses=losses, return_outputs=False)
        return sum(loss.item() for loss in losses) / self.microbatches
