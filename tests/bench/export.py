#!/usr/bin/env python3
"""Time the export of Hugging Face's Llama 3 70B, as a whole model and as hand-written stages.

Both make 8 stages, each sharded over 16 GPUs, from the meta device and a fake process group. Every
rank of `train_step` does the same when it starts. The exit status is 1 if the target is missed.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from _verdict import Verdict

ROOT = Path(__file__).resolve().parents[2]
TARGET = "CPU time of the hand-written stages over the whole model's"
STAGES, WIDTH, LAYERS, TOKENS = 8, 16, 80, 8192
SIZES = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
SIZES |= {"num_hidden_layers": LAYERS, "num_attention_heads": 64, "num_key_value_heads": 8}


def by_hand(model: Any) -> list[Any]:
    """The layers keep their numbers, as checkpoints need, so no two stages are equal."""
    import torch

    class Stage(torch.nn.Module):  # type: ignore[misc]
        def __init__(self, numbers: range) -> None:
            super().__init__()
            self.embedding = model.model.embed_tokens if numbers.start == 0 else None
            self.rotary = model.model.rotary_emb
            self.layers = torch.nn.ModuleDict({str(k): model.model.layers[k] for k in numbers})
            ends = torch.nn.Sequential(model.model.norm, model.lm_head)
            self.head = ends if numbers.stop == LAYERS else None

        def forward(self, x: Any) -> Any:
            x = self.embedding(x) if self.embedding else x
            angles = self.rotary(x, torch.arange(TOKENS)[None])
            for layer in self.layers.values():
                x = layer(x, position_embeddings=angles)
            return self.head(x) if self.head else x

    each = LAYERS // STAGES
    return [Stage(range(start, start + each)) for start in range(0, LAYERS, each)]


def cpu_s() -> float:
    """With that of the command which chooses the stages' boundaries."""
    return sum(os.times()[:4])


def measure(folder: Path) -> tuple[float, float]:
    import torch
    import torch.distributed as dist
    from transformers import AutoConfig, AutoModelForCausalLM

    from dovetail.torch import export_job

    dist.init_process_group("fake", rank=0, world_size=STAGES * WIDTH)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES))
        tokens = torch.empty(1, TOKENS, dtype=torch.int64)
    options = {"inputs": tokens, "targets": tokens, "microbatches": 32, "ranks": STAGES}
    options |= {"shard": dist.new_group(range(WIDTH)), "dtype": torch.bfloat16}

    def loss(logits: Any, labels: Any) -> Any:
        return model.loss_function(logits, labels, SIZES["vocab_size"])

    start = cpu_s()  # the whole model goes first, and so pays for what PyTorch sets up on first use
    export_job(model, folder / "whole.json", **options)
    middle = cpu_s()
    export_job(by_hand(model), folder / "by_hand.json", loss=loss, **options)
    return middle - start, cpu_s() - middle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("unused", nargs="*", help="what `make bench` gives every benchmark")
    parser.parse_args()
    verdict = Verdict()
    if find_spec("torch") and find_spec("transformers"):
        sys.path.insert(0, str(ROOT / "python"))
        with tempfile.TemporaryDirectory() as folder:
            whole_s, by_hand_s = measure(Path(folder))
        print(f"whole model {whole_s:.1f} s, hand-written stages {by_hand_s:.1f} s")
        verdict.at_least(TARGET, by_hand_s / whole_s, 3, "measured")
    else:
        verdict.not_judged(TARGET, "PyTorch or Transformers is not installed")
    return verdict.conclude()


if __name__ == "__main__":
    sys.exit(main())
