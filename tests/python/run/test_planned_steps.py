"""Steps planned by `dovetail plan` and run on the host backend give PyTorch's gradients."""

import json
import re
from dataclasses import replace
from itertools import groupby

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
import torch.nn.functional as F
from job_support import SIZES, Step, fake_world, job_models, rows, token_batches, transformer
from run_support import needs_host_backend
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

import dovetail
import dovetail.torch

pytestmark = needs_host_backend
MICROBATCHES = 6


def export(stages, folder, loss, batches, **options):
    inputs, targets = batches[0][0]
    options |= {"inputs": inputs, "targets": targets, "microbatches": len(batches[0])}
    return dovetail.torch.export_job(stages, folder / "job.json", loss=loss, **options)


class Planned:
    """A plan that has been run."""

    def __init__(self, step, **options):
        path = step.path.with_name("plan.json")
        self.plan = dovetail.plan(step.path, path, **options)
        _, self.outputs = step.run(path, self.plan.stage_to_rank, "--steps", 2)
        self.entries = json.loads(path.read_text())["plans"]

    def actions(self, pattern):
        """For each rank, the matching actions in order. One that is interrupted comes again."""
        orders = ((name.partition(".")[0] for name in entry["order"]) for entry in self.entries)
        return [[a for a, _ in groupby(filter(re.compile(pattern).fullmatch, o))] for o in orders]

    def collectives(self, kind):
        """The actions that hold such a collective, once for each."""
        nodes = [node for entry in self.entries for node in entry["nodes"]]
        return [node["name"].partition(".")[0] for node in nodes if kind in node["op"]]


def fsdp_step(stages, folder):
    batches, loss = token_batches(2, MICROBATCHES), job_models.cross_entropy
    with fake_world(4):
        path = export(stages, folder, loss, batches, ranks=2, shard=dist.new_group([0, 1]))
    return Step(path, stages, loss, batches, lambda _, tensor, lane: rows(tensor, lane, 2))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Sharded, with tied, frozen and unused parameters, and two stages that recompute."""
    stages = transformer([1, 1, 1, 1])
    stages[3].head.weight = stages[0].embedding.weight
    mlp = stages[1].layers["1"].mlp
    mlp.up.weight = mlp.gate.weight
    stages[2].layers["2"].attention.key.requires_grad_(False)
    stages[2].unused = nn.Parameter(torch.ones(6, 3))
    stages[0].recompute = stages[2].recompute = True
    return fsdp_step(stages, tmp_path_factory.mktemp("dense"))


def test_a_step_with_split_and_hoisted_actions(dense):
    planned = Planned(dense)
    dense.check(planned.outputs)
    assert any(planned.actions(r"\dW\d"))
    assert any(action.endswith("UNSHARD") for action in planned.collectives("all_gather"))
    assert any(action.endswith("REDUCE_GRAD") for action in planned.collectives("reduce_scatter"))


def test_a_step_with_too_little_memory_to_keep_everything_gathered(dense):
    planned = Planned(dense, memory_limit="-10%")
    dense.check(planned.outputs)
    assert any(re.fullmatch(r"\d[FBIW]\d", action) for action in planned.collectives("all_gather"))


def test_a_step_with_coarse_cuts(dense):
    dense.check(Planned(dense, cuts="coarse", memory_limit="-10%").outputs)


def test_experts_whose_exchanges_hide_behind_other_microbatches(tmp_path):
    sizes = replace(SIZES, layers=2, experts=4, experts_per_token=2)
    batches, loss = token_batches(2, MICROBATCHES), job_models.cross_entropy
    with fake_world(4):
        group = dist.new_group([0, 1])
        path = export(
            transformer([1, 1], sizes, expert_group=group),
            *(tmp_path, loss, batches),
            shard=lambda name: None if ".expert_" in name else group,
            ranks_per_host=1,
        )
    step = Step(path, transformer([1, 1], sizes), loss, batches, lambda _, x, k: rows(x, k, 2))
    planned = Planned(step)
    # An expert sums over both lanes' tokens, where FSDP averages.
    step.check(planned.outputs, scale=lambda name: 2 if ".expert_" in name else 1)
    assert any(len(row) > len(set(row)) for row in planned.actions(r"\d[FBI]\d"))


def test_tensor_parallel_stages_with_replicas(tmp_path):
    def make_stages():
        torch.manual_seed(0)
        return [nn.Sequential(nn.RMSNorm(32, 1e-5), job_models.MLP(SIZES)) for _ in range(2)]

    def share(name, tensor, lane):
        return tensor.detach().chunk(2, int("down" in name))[lane % 2] if name[0] == "1" else tensor

    batches = torch.randn(2, 3, 2, 5, 32).repeat_interleave(2, dim=0)
    styles = {"1.gate": parallel.ColwiseParallel(), "1.up": parallel.ColwiseParallel()}
    styles["1.down"] = parallel.RowwiseParallel()
    with fake_world(8):
        mesh = init_device_mesh("cpu", (2, 2, 1, 2), mesh_dim_names=("pp", "copies", "dp", "tp"))
        split = [parallel.parallelize_module(s, mesh["tp"], styles) for s in make_stages()]
        path = export(split, tmp_path, F.mse_loss, batches, shard=mesh["copies", "dp"])
    step = Step(path, make_stages(), F.mse_loss, batches, share)
    step.check(Planned(step).outputs)


class Fork(nn.Module):
    """Counts its calls, and hands on tensors of which one is ignored and one is a mask."""

    def __init__(self):
        super().__init__()
        self.main, self.skip, self.ignored = (nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.main(x).t(), self.skip(x) * self.calls, self.ignored(x), x > 0


class Middle(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, main, skip, ignored, mask):
        main[0] = 5
        return {"main": main.t() * self.gain, "again": main, "skip": skip, "mask": mask}


class Join(nn.Module):
    def forward(self, parts):
        return parts["main"] * parts["mask"] + parts["skip"] * parts["again"].t()


def test_several_tensors_between_stages_that_are_frozen_or_have_no_parameters(tmp_path):
    torch.manual_seed(0)
    stages = [nn.Linear(4, 4).requires_grad_(False), Fork(), Middle(), Join()]
    batches = torch.randn(2, 3, 2, 5, 4)
    with fake_world(4):
        group = dist.new_group([0, 1])
        path = export(stages, tmp_path, F.mse_loss, batches, ranks=2, shard=group)
    step = Step(
        path, stages, F.mse_loss, batches, lambda _, x, lane: rows(x, lane, 2) if x.dim() else x
    )
    step.check(Planned(step).outputs)
