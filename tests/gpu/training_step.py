"""python training_step.py cuda|cpu FOLDER: train_step() on one rank, for training.py.

It tries the trace on the device's own operators, the compiled pieces and the plan's memory. With
one rank nothing is sent. A rehearsal compiles nothing, as the tests of train_step do that.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import dovetail.torch

HEADS, MICROBATCHES, STEPS = 16, 3, 3


class Layer(nn.Module):
    def __init__(self, width: int, recomputes: bool) -> None:
        super().__init__()
        self.recomputes, self.norm = recomputes, nn.RMSNorm(width)
        self.split, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def attend(self, x: Tensor) -> Tensor:
        heads = self.split(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.merge(mixed.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        return (
            checkpoint(self.attend, x, use_reentrant=False) if self.recomputes else self.attend(x)
        )


def train(device: torch.device, is_planned: bool) -> dict[str, object]:
    is_on_gpu = device.type == "cuda"
    width, rows = (2048, 16) if is_on_gpu else (32, 1)
    torch.manual_seed(0)
    model = nn.Sequential(Layer(width, False), Layer(width, True)).to(device)
    x, y = torch.randn(2, MICROBATCHES * rows, width, width, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def plain(x: Tensor, y: Tensor) -> Tensor:
        loss = F.mse_loss(model(x), y)
        with torch.autocast(device.type, enabled=False):
            loss.backward()
        return loss

    step, figures, losses = plain, {}, []
    with torch.autocast(device.type, torch.bfloat16, enabled=is_on_gpu, cache_enabled=False):
        if is_planned:
            step = planned = dovetail.torch.train_step(
                list(model),
                inputs=x[:rows],
                targets=y[:rows],
                loss=F.mse_loss,
                microbatches=MICROBATCHES,
                ranks=1,
                fusion=is_on_gpu,
                optimizer_bytes_per_parameter=0,
                db="none",
            )
            figures["predicted_bytes"] = planned.plan.peak_bytes
        for _ in range(STEPS):
            if is_on_gpu:  # in the first step, kernels tune themselves on copies
                torch.cuda.reset_peak_memory_stats()
            losses.append(step(x, y).item())
            optimizer.step()
            optimizer.zero_grad()
    peak_bytes = torch.cuda.max_memory_allocated() if is_on_gpu else None
    return {**figures, "losses": losses, "peak_bytes": peak_bytes}


def main(kind: str, folder: str) -> None:
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    figures = train(torch.device(kind), is_planned=True)
    figures["default_losses"] = train(torch.device(kind), is_planned=False)["losses"]
    Path(folder, "figures.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
