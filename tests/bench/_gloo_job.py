"""Records two ranks that train over gloo, with DDP and with FSDP2, at several link speeds.

Usage: unshare --map-root-user --net python _gloo_job.py FOLDER MBIT_PER_S...

The kernel's token bucket slows the loopback device of that private network, so gloo really waits
for its bytes. The traces go to FOLDER/STYLE-SPEED/rankN.json.
"""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler import ProfilerActivity, profile, schedule

RANKS, LAYERS, WIDTH, BATCH, STEPS = 2, 6, 512, 256, 5


def build(style: str) -> torch.nn.Module:
    layers = [
        torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()) for _ in range(LAYERS)
    ]
    model = torch.nn.Sequential(*layers)
    if style == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def set_speed(mbit_per_s: str) -> None:
    bucket = f"tbf rate {mbit_per_s}mbit burst 96kb latency 2s"
    subprocess.run(f"tc qdisc replace dev lo root {bucket}".split(), check=True)


def record(model: torch.nn.Module, path: Path) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.randn(BATCH, WIDTH)
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=0, warmup=2, active=STEPS, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
        record_shapes=True,
    ) as profiler:
        for _ in range(2 + STEPS):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            profiler.step()


def run_rank(rank: int, folder: Path, speeds: list[str]) -> None:
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=2)
    )
    for style in ("ddp", "fsdp2"):
        model = build(style)
        for speed in speeds:
            if rank == 0:
                set_speed(speed)
                (folder / f"{style}-{speed}").mkdir()
            dist.barrier()
            record(model, folder / f"{style}-{speed}" / f"rank{rank}.json")
            dist.barrier()
    dist.destroy_process_group()


def main() -> int:
    devices = subprocess.run(["ip", "-o", "link"], capture_output=True, text=True, check=True)
    if ",UP" in devices.stdout:
        sys.exit("this would slow a network that is in use; run it under unshare --net")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=run_rank, args=(rank, Path(sys.argv[1]), sys.argv[2:]))
        for rank in range(RANKS)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return int(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    sys.exit(main())
