"""Tiny models, each with a kind of parameter that is easy to get wrong."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp

WIDTH = 6


class Odd(nn.Module):
    """Over 4 ranks, its 5 rows leave the third rank one and the last none."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 5), nn.Linear(5, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.down(self.up(x).tanh()) * self.gain


class Twins(nn.Module):
    """Autograd gives both terms of the sum one tensor as their gradient."""

    def __init__(self):
        super().__init__()
        self.one, self.other = (nn.Parameter(torch.randn(WIDTH, WIDTH)) for _ in range(2))

    def forward(self, x):
        return x @ (self.one + self.other)


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.register_buffer("calls", torch.zeros(2, 3).t())

    def forward(self, x):
        self.calls += 1
        return self.convolution(x.view(-1, 2, 2, WIDTH)).reshape_as(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 10), nn.Linear(10, WIDTH)
        self.plain = nn.Linear(WIDTH, WIDTH, bias=False)
        self.take_part = nn.Identity()

    def forward(self, x):
        return self.plain(self.down(self.up(self.norm(self.take_part(x))).tanh()))

    def split(self, mesh, ends_whole=True):
        """Unless it ends whole, `plain` sees only a part of the sequence on each rank."""
        plan = {
            "take_part": tp.PrepareModuleOutput(
                output_layouts=Replicate(), desired_output_layouts=Shard(1)
            ),
            "norm": tp.SequenceParallel(),
            "up": tp.ColwiseParallel(input_layouts=Shard(1)),
            "down": tp.RowwiseParallel(output_layouts=None if ends_whole else Shard(1)),
        }
        return tp.parallelize_module(self, mesh, plan, src_data_rank=None)


class SplitByHand(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.slice, self.group = nn.Linear(WIDTH, WIDTH), group

    def forward(self, x):
        own = self.slice(x)
        return own + (collectives.all_reduce(own.detach(), "sum", self.group) - own.detach())


class Experts(nn.Module):
    """Token k of each sequence goes to expert k. No residual passes them by."""

    def __init__(self):
        super().__init__()
        self.before, self.after = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.experts = nn.Parameter(torch.randn(4, WIDTH, WIDTH))
        self.register_buffer("scales", torch.rand(4, 1, 1))
        self.group = None

    def forward(self, x):
        ranks = self.group.size() if self.group else 1
        weights = self.experts.to_local() if isinstance(self.experts, DTensor) else self.experts
        tokens = self.exchange(self.before(x).transpose(0, 1)).unflatten(0, (ranks, -1))
        answers = self.exchange((tokens @ (weights * self.scales)).tanh().flatten(0, 1))
        return self.after(answers.transpose(0, 1))

    def exchange(self, rows):
        if self.group is None:
            return rows
        return collectives.all_to_all_single_autograd(rows.contiguous(), None, None, self.group)

    def split(self, mesh, as_dtensor=False):
        self.group = mesh.get_group()
        own, self.scales = (
            whole.detach().chunk(mesh.size())[mesh.get_local_rank()].clone()
            for whole in (self.experts, self.scales)
        )
        own = DTensor.from_local(own, mesh, [Shard(0)]) if as_dtensor else own
        self.experts = nn.Parameter(own)
        return self


class GatheringExperts(Experts):
    """Every expert sees every token, and their answers are summed."""

    def forward(self, x):
        x = self.before(x)
        if self.group:
            x = collectives.all_gather_tensor_autograd(x, 0, self.group)
        x = (x[:, None] @ (self.experts * self.scales)).tanh().sum(1)
        if self.group:
            x = collectives.reduce_scatter_tensor_autograd(x, "sum", 0, self.group)
        return self.after(x)


def tied_stages():
    """In a V, the first rank holds one weight twice, and the second rank a third copy."""
    stages = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)]
    stages[2][0].weight = stages[3][0].weight = stages[0][0].weight
    return stages


def loss(result, target):
    return F.mse_loss(result, target[:, : result.size(1)])
