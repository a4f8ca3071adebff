"""A decoder in the style of Llama 3, dense or with experts, as the stages of a pipeline.

These are ordinary modules. Only the exchange of tokens between experts is written out; FSDP comes
from `export_job`, and tensor parallelism from PyTorch's DTensor.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    mlp_width: int  # of each expert, if there are any
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    sequence: int
    experts: int = 0
    experts_per_token: int = 0


class Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head_width = sizes.head_width
        self.query = nn.Linear(sizes.width, sizes.heads * sizes.head_width, bias=False)
        self.key = nn.Linear(sizes.width, sizes.key_heads * sizes.head_width, bias=False)
        self.value = nn.Linear(sizes.width, sizes.key_heads * sizes.head_width, bias=False)
        self.merge = nn.Linear(sizes.heads * sizes.head_width, sizes.width, bias=False)

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        q, k, v = (
            linear(x).unflatten(-1, (-1, self.head_width))
            for linear in (self.query, self.key, self.value)
        )
        heads = (t.transpose(1, 2) for t in (rotate(q, rotations), rotate(k, rotations), v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return self.merge(mixed.transpose(1, 2).flatten(2))


def rotate(x: Tensor, rotations: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.gate = nn.Linear(sizes.width, sizes.mlp_width, bias=False)
        self.up = nn.Linear(sizes.width, sizes.mlp_width, bias=False)
        self.down = nn.Linear(sizes.mlp_width, sizes.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """This rank's experts. Each has an even share of places for every rank's tokens and drops those
    that come later, so no size depends on the data."""

    def __init__(self, sizes: Sizes, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.sizes, self.group = sizes, group
        self.ranks = group.size() if group else 1
        self.router = nn.Linear(sizes.width, sizes.experts, bias=False)
        own, wide, narrow = sizes.experts // self.ranks, sizes.width, sizes.mlp_width
        self.expert_gate = nn.Parameter(torch.randn(own, wide, narrow) / wide**0.5)
        self.expert_up = nn.Parameter(torch.randn(own, wide, narrow) / wide**0.5)
        self.expert_down = nn.Parameter(torch.randn(own, narrow, wide) / narrow**0.5)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        shares, places, sources = self.route(tokens)
        arrived = self.exchange(tokens.index_select(0, sources))
        own, width = len(self.expert_gate), self.sizes.width
        by_expert = arrived.view(self.ranks, own, -1, width).transpose(0, 1).flatten(1, 2)
        hidden = F.silu(by_expert.bmm(self.expert_gate)) * by_expert.bmm(self.expert_up)
        by_rank = hidden.bmm(self.expert_down).view(own, self.ranks, -1, width).transpose(0, 1)
        returned = self.exchange(by_rank.reshape(-1, width))
        answers = returned.index_select(0, places).view(len(tokens), -1, width)
        return shares[:, None].bmm(answers).view_as(x)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The share and the place of each token's choices, and the token in each place."""
        count, per_token = self.sizes.experts, self.sizes.experts_per_token
        scores, chosen = self.router(tokens).topk(per_token)
        choices = chosen.flatten()
        capacity = len(choices) // count
        experts = torch.arange(count, device=tokens.device)
        queues = (choices == experts[:, None]).cumsum(1, dtype=torch.int32)
        turn = queues.gather(0, choices[None])[0] - 1
        places = torch.where(turn < capacity, choices * capacity + turn, count * capacity)
        sources = choices.new_zeros(count * capacity + 1)  # the extra place takes the dropped
        owners = torch.arange(len(choices), device=tokens.device) // per_token
        sources = sources.scatter(0, places, owners)[:-1]
        shares = scores.float().softmax(-1) * (turn < capacity).view_as(scores)
        return shares.to(tokens.dtype), places.clamp(max=count * capacity - 1), sources

    def exchange(self, rows: Tensor) -> Tensor:
        if self.group is None:
            return rows
        return collectives.all_to_all_single(rows, None, None, self.group)


class Block(nn.Module):
    def __init__(self, sizes: Sizes, expert_group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.attention = Attention(sizes)
        self.mlp_norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.mlp = Experts(sizes, expert_group) if sizes.experts else MLP(sizes)

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotations)
        return x + self.mlp(self.mlp_norm(x))


class Stage(nn.Module):
    def __init__(
        self,
        sizes: Sizes,
        layers: range,
        expert_group: dist.ProcessGroup | None = None,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        first, last = layers.start == 0, layers.stop == sizes.layers
        self.recompute = recompute
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width) if first else None
        self.layers = nn.ModuleDict({str(n): Block(sizes, expert_group) for n in layers})
        self.norm = nn.RMSNorm(sizes.width, eps=1e-5) if last else None
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False) if last else None
        speeds = 500_000 ** (torch.arange(0, sizes.head_width, 2) / -sizes.head_width)
        angles = torch.arange(sizes.sequence)[:, None, None] * speeds
        self.register_buffer("rotations", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x: Tensor) -> Tensor:
        if self.embedding is not None:
            x = self.embedding(x)
        for block in self.layers.values():
            if self.recompute:
                x = checkpoint(block, x, self.rotations, use_reentrant=False)
            else:
                x = block(x, self.rotations)
        return x if self.head is None or self.norm is None else self.head(self.norm(x))


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def split_tensors(stage: Stage, mesh: DeviceMesh) -> None:
    """Megatron's tensor parallelism, with the sequence split outside attention and the MLP.

    The logits stay split by vocabulary, so the loss needs `tp.loss_parallel()`.
    """
    split, whole = Shard(1), Replicate()
    plan: dict[str, tp.ParallelStyle] = {
        "layers.*.*_norm": tp.SequenceParallel(),
        "layers.*.attention": tp.PrepareModuleInput(
            input_layouts=(split, None), desired_input_layouts=(whole, None)
        ),
        "layers.*.mlp": tp.PrepareModuleInput(input_layouts=split, desired_input_layouts=whole),
    }
    for name in ("attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up"):
        plan[f"layers.*.{name}"] = tp.ColwiseParallel()
    for name in ("attention.merge", "mlp.down"):
        plan[f"layers.*.{name}"] = tp.RowwiseParallel(output_layouts=split)
    if stage.embedding is not None:
        plan["embedding"] = tp.RowwiseParallel(input_layouts=whole, output_layouts=split)
    if stage.head is not None:
        plan["norm"] = tp.SequenceParallel()
        plan["head"] = tp.ColwiseParallel(input_layouts=split, use_local_output=False)
    tp.parallelize_module(stage, mesh, plan, src_data_rank=None)
