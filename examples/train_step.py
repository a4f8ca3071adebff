"""Trains a Hugging Face Llama with a planned step, on GPUs if there are any and else on the CPU.

torchrun --standalone --nproc-per-node 4 train_step.py [--eager]
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import dovetail.torch

STEPS, MICROBATCHES, VOCABULARY = 6, 4, 512

device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
ranks = 1 if dist.get_world_size() % 2 else 2  # of the pipeline; each is sharded over the rest
shape = (ranks, dist.get_world_size() // ranks)
mesh = dist.init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp"))

torch.manual_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
config = AutoConfig.for_model("llama", num_hidden_layers=4, vocab_size=VOCABULARY, **sizes)
model = AutoModelForCausalLM.from_config(config).to(device)

torch.manual_seed(1 + mesh["dp"].get_local_rank())  # the ranks of one pipeline share a batch
batch = torch.randint(VOCABULARY, (MICROBATCHES, 64), device=device)

step = dovetail.torch.train_step(
    model,
    inputs=batch[:1],  # one microbatch
    targets=batch[:1],  # the model shifts its labels
    microbatches=MICROBATCHES,
    ranks=ranks,
    shard=mesh["dp"],
    fusion="--eager" not in sys.argv,
)
optimizer = torch.optim.AdamW(step.parameters(), lr=1e-3)

for number in range(1, STEPS + 1):
    start = time.perf_counter()
    loss = step(batch, batch).item()
    step.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {number}   loss {loss:.6f}   {(time.perf_counter() - start) * 1e3:8.1f} ms")
dist.destroy_process_group()
