"""Export rank 0's share of a Llama-style training step on 64 GPUs, without any GPU.

    PYTHONPATH=python python examples/export_transformer.py [OUTPUT]

Each machine of 8 GPUs is a tensor-parallel group, with the sequence split between its ranks
outside attention and the MLP. Across the 8 machines, weights are sharded as FSDP does it:
gathered in bfloat16 for forward, dropped, gathered again for backward, and their gradients
reduce-scattered in float32. Every collective is waited for at once, so nothing overlaps yet.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import Function
from torch.distributed.device_mesh import init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx

import dovetail.torch

DP, TP = 8, 8
LAYERS, BATCH, SEQUENCE = 4, 2, 8192  # the batch is that of one tensor-parallel group
WIDTH, MLP_WIDTH, VOCABULARY = 4096, 14336, 128256
HEADS, KV_HEADS, HEAD_WIDTH = 32, 8, 128

# A fake process group has ranks and shapes its results, but talks to nobody.
dist.init_process_group("fake", rank=0, world_size=DP * TP)
mesh = init_device_mesh("cpu", (DP, TP), mesh_dim_names=("dp", "tp"))
dp_group, tp_group = mesh.get_group("dp"), mesh.get_group("tp")
c10d = torch.ops._c10d_functional


def all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return c10d.wait_tensor(c10d.all_gather_into_tensor(x, group.size(), group.group_name))


def reduce_scatter(x: Tensor, op: str, group: dist.ProcessGroup) -> Tensor:
    return c10d.wait_tensor(c10d.reduce_scatter_tensor(x, op, group.size(), group.group_name))


def all_reduce(x: Tensor, op: str, group: dist.ProcessGroup) -> Tensor:
    return c10d.wait_tensor(c10d.all_reduce(x, op, group.group_name))


# FSDP: the three kinds of weight.


def sharded_weight(rows: int, *columns: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows // DP, *columns))


def unshard(shard: Tensor) -> Tensor:
    return all_gather(shard.bfloat16(), dp_group)


def shard_gradient(gradient: Tensor) -> Tensor:
    return reduce_scatter(gradient.float(), "avg", dp_group)


class Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shard: Tensor) -> Tensor:
        ctx.save_for_backward(x, shard)
        return x @ unshard(shard).t()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, shard = ctx.saved_tensors
        return grad @ unshard(shard), shard_gradient(grad.t() @ x)


class RMSNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shard: Tensor) -> Tensor:
        scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)
        ctx.save_for_backward(x, scale, shard)
        return (x * scale).bfloat16() * unshard(shard)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, scale, shard = ctx.saved_tensors
        unit, grad_unit = x * scale, grad * unshard(shard)
        grad_x = (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)) * scale
        # Each tensor-parallel rank has seen only its own part of the sequence.
        grad_weight = all_reduce((grad * unit).sum(0), "sum", tp_group)
        return grad_x.bfloat16(), shard_gradient(grad_weight)


class Embedding(Function):
    """This rank holds the first rows of the table, and gives zeros for other tokens."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, shard: Tensor) -> Tensor:
        rows, foreign = own_rows(tokens)
        ctx.save_for_backward(rows, foreign)
        return F.embedding(rows, unshard(shard)).masked_fill(foreign[:, None], 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        rows, foreign = ctx.saved_tensors
        grad = grad.masked_fill(foreign[:, None], 0)
        table = torch.ops.aten.embedding_dense_backward(grad, rows, VOCABULARY // TP, -1, False)
        return None, shard_gradient(table)


# Tensor parallelism. Activations are [sequence * batch, width], so ranks split dimension 0.


def own_rows(tokens: Tensor) -> tuple[Tensor, Tensor]:
    foreign = tokens >= VOCABULARY // TP
    return tokens.masked_fill(foreign, 0), foreign


class GatherSequence(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return all_gather(x, tp_group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return reduce_scatter(grad, "sum", tp_group)


class ScatterSequence(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return reduce_scatter(x, "sum", tp_group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return all_gather(grad, tp_group)


class SumOverRanks(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return all_reduce(x, "sum", tp_group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss, from logits that are split by vocabulary."""
    logits = logits.float()
    logits = logits - all_reduce(logits.detach().amax(-1, keepdim=True), "max", tp_group)
    rows, foreign = own_rows(targets)
    chosen = logits.gather(1, rows[:, None]).squeeze(1).masked_fill(foreign, 0)
    return (SumOverRanks.apply(logits.exp().sum(-1)).log() - SumOverRanks.apply(chosen)).mean()


# The model.


def rotate(x: Tensor, rotations: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).bfloat16()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = sharded_weight(WIDTH)
        self.query = sharded_weight(HEADS // TP * HEAD_WIDTH, WIDTH)
        self.key = sharded_weight(KV_HEADS // TP * HEAD_WIDTH, WIDTH)
        self.value = sharded_weight(KV_HEADS // TP * HEAD_WIDTH, WIDTH)
        self.merge = sharded_weight(WIDTH, HEADS // TP * HEAD_WIDTH)
        self.mlp_norm = sharded_weight(WIDTH)
        self.gate = sharded_weight(MLP_WIDTH // TP, WIDTH)
        self.up = sharded_weight(MLP_WIDTH // TP, WIDTH)
        self.down = sharded_weight(WIDTH, MLP_WIDTH // TP)

    def attention(self, x: Tensor, rotations: Tensor) -> Tensor:
        q, k, v = (
            Linear.apply(x, weight).view(SEQUENCE, BATCH, -1, HEAD_WIDTH)
            for weight in (self.query, self.key, self.value)
        )
        heads = (t.permute(1, 2, 0, 3) for t in (rotate(q, rotations), rotate(k, rotations), v))
        # Named outright: for CPU tensors, F.scaled_dot_product_attention picks a CPU kernel.
        mixed = torch.ops.aten._scaled_dot_product_flash_attention(*heads, is_causal=True)[0]
        return Linear.apply(mixed.permute(2, 0, 1, 3).reshape(SEQUENCE * BATCH, -1), self.merge)

    def mlp(self, x: Tensor) -> Tensor:
        hidden = F.silu(Linear.apply(x, self.gate)) * Linear.apply(x, self.up)
        return Linear.apply(hidden, self.down)

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        whole = GatherSequence.apply(RMSNorm.apply(x, self.attention_norm))
        x = x + ScatterSequence.apply(self.attention(whole, rotations))
        whole = GatherSequence.apply(RMSNorm.apply(x, self.mlp_norm))
        return x + ScatterSequence.apply(self.mlp(whole))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = sharded_weight(VOCABULARY // TP, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = sharded_weight(WIDTH)
        self.head = sharded_weight(VOCABULARY // TP, WIDTH)

    def forward(self, tokens: Tensor, targets: Tensor, rotations: Tensor) -> Tensor:
        x = ScatterSequence.apply(Embedding.apply(tokens, self.embedding))
        for block in self.blocks:
            x = block(x, rotations)
        whole = GatherSequence.apply(RMSNorm.apply(x, self.norm))
        return cross_entropy(Linear.apply(whole, self.head), targets)


def trace_step() -> torch.fx.GraphModule:
    """Record forward and backward as one graph, whose first inputs are the weights."""
    with FakeTensorMode():
        model = Transformer()
        tokens, targets = (torch.empty(SEQUENCE * BATCH, dtype=torch.int64) for _ in range(2))
        rotations = torch.empty(SEQUENCE, 1, 1, HEAD_WIDTH // 2, dtype=torch.complex64)

    def step(weights: dict[str, Tensor], batch: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        loss = torch.func.functional_call(model, weights, batch)
        return loss, *torch.autograd.grad(loss, list(weights.values()))

    weights = dict(model.named_parameters())
    traced = make_fx(step, tracing_mode="fake")(weights, (tokens, targets, rotations))
    traced.graph.eliminate_dead_code()
    return traced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = Path(__file__).with_name("transformer_fsdp_tp.json.gz")
    parser.add_argument("output", nargs="?", default=default, help="default: %(default)s")
    output = parser.parse_args().output
    dovetail.torch.export(trace_step(), output, name="transformer_fsdp_tp", ranks_per_host=TP)
    dist.destroy_process_group()
    print(f"wrote {output}")


if __name__ == "__main__":
    main()
