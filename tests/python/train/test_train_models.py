"""Twenty steps of a Llama and of a mixture of experts on gloo ranks, against one plain process.

Each case also asserts that its plan has what the case is there for.
"""

import copy
import sys
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch.distributed.tensor.parallel import loss_parallel
from train_ranks import on_ranks
from train_support import Twins, mesh_of

from dovetail.torch._train import _planning, _step
from dovetail.torch._train._program import Program

sys.path.append(str(Path(__file__).parents[3] / "examples"))
import job_models

STEPS = 20
LLAMA = job_models.Sizes(2, 16, 24, 4, 2, 4, vocabulary=21, sequence=4)  # 21 rows split unevenly
EXPERTS = replace(LLAMA, mlp_width=8, experts=4, experts_per_token=2)


def stages_of(sizes, layers, **options):
    """A stage without layers holds the embedding or the head."""
    torch.manual_seed(0)
    ends = list(pairwise(accumulate(layers, initial=0)))
    stages = [
        job_models.Stage(replace(sizes, layers=sum(layers)), range(*e), **options) for e in ends
    ]
    for stage in stages[1:]:
        stage.embedding = None
    for stage in stages[:-1]:
        stage.norm = stage.head = None
    return stages


def tokens(rows):
    return tuple(torch.randint(LLAMA.vocabulary, (2, rows, LLAMA.sequence)))


def twins_of(stages, **options):
    return Twins(stages, tokens, rows=1, loss=job_models.cross_entropy, **options)


def with_split_tensors(stages, mesh, **options):
    reference = copy.deepcopy(stages)
    for stage in stages:
        job_models.split_tensors(stage, mesh)
    with loss_parallel():
        return twins_of(stages, reference=reference, **options)


def with_split_experts(layers, mesh, **options):
    """Each process takes its own part of the batch, and its own experts."""
    reference = stages_of(EXPERTS, layers)
    stages = stages_of(EXPERTS, layers, expert_group=mesh.get_group())
    for stage, complete in zip(stages, reference, strict=True):
        for name, tensor in complete.named_parameters():
            part = tensor.chunk(mesh.size())[mesh.get_local_rank()] if "expert_" in name else tensor
            stage.get_parameter(name).detach().copy_(part)

    def shard(name):
        return None if "expert_" in name else mesh

    return twins_of(stages, reference=reference, data=mesh, shard=shard, **options)


def in_lockstep(job, listing, *others):
    """The program of one stage in which all F come first, then all I, and then all W.

    A lone rank gains nothing by that order, so no costs would make the planner choose it.
    """
    (stage,), order, seen = listing["stages"], [], set()
    for piece, members in enumerate(stage["pieces"]):
        if seen.isdisjoint(members):  # the pieces of a fused backward are listed last
            count = 1 if stage["nodes"][members[0]]["once"] else job.layout["microbatches"]
            order += [(0, microbatch, piece) for microbatch in range(count)]
        seen.update(members)
    assert sum(microbatch == 1 for _, microbatch, _ in order) >= 3
    return Program(job, listing | {"orders": [order]}, *others)


@on_ranks(1)
def test_one_rank_with_one_stage_and_separate_f_i_and_w():
    with mock.patch.object(_planning, "Program", in_lockstep):
        twins = twins_of(stages_of(LLAMA, [1]), data=mesh_of(dp=1))
    turns = [k for k, _ in groupby(each.place.microbatch for each in twins.program().instructions)]
    assert turns[:4] == [0, 1, 0, 1]
    twins.train(STEPS)


@on_ranks(1)
def test_one_rank_with_experts():
    twins_of(stages_of(EXPERTS, [1])).train(STEPS)


@on_ranks(2)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_pipeline_with_a_split_backward(recompute):
    stages = stages_of(LLAMA, [1, 1], recompute=recompute)
    twins = twins_of(stages, ranks=2, microbatches=3, network="dgx-h100")
    assert twins.is_split()
    assert twins.calls("silu.") == 3 * (1 + recompute)
    twins.train(STEPS)


@on_ranks(2)
def test_a_v_placement():
    twins = twins_of(stages_of(EXPERTS, [0, 1, 1, 0]), ranks=2, placement="v")
    assert twins.step.stage_to_rank == [0, 1, 1, 0]
    assert [name for name, _ in twins.step.named_children()] == [["0", "3"], ["1", "2"]][
        dist.get_rank()
    ]
    twins.train(STEPS)


@on_ranks(2)
def test_tensor_parallelism_on_one_stage():
    twins = with_split_tensors(stages_of(LLAMA, [1]), mesh_of(tp=2), microbatches=3)
    assert twins.is_interleaved()
    twins.train(STEPS)


@on_ranks(2)
def test_split_experts_on_one_stage():
    twins = with_split_experts([1], mesh_of(dp=2))
    assert twins.is_interleaved()
    twins.train(STEPS)


@on_ranks(4)
def test_a_sharded_pipeline_of_experts():
    twins = with_split_experts([1, 1], mesh_of(pp=2, dp=2)["dp"], ranks=2)
    assert twins.step.stage_to_rank == [0, 1]
    twins.train(STEPS)


@on_ranks(4)
def test_a_pipeline_with_tensor_parallelism():
    twins = with_split_tensors(stages_of(LLAMA, [1, 0]), mesh_of(pp=2, tp=2)["tp"], ranks=2)
    assert twins.step.stage_to_rank == [0, 1]
    twins.train(STEPS)


@on_ranks(4)
def test_sharding_with_tensor_parallelism():
    mesh = mesh_of(dp=2, tp=2)
    twins = with_split_tensors(stages_of(LLAMA, [1]), mesh["tp"], data=mesh["dp"])
    assert twins.stages[0].head.weight.to_local().numel() <= 6 * LLAMA.width
    twins.train(STEPS)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a PyTorch built for CUDA")
def test_an_evaluation_is_traced_and_planned_for_a_gpu():
    """Its tensors are fake. Autograd would need a real GPU, and so would compiling."""
    stages = [stage.to("meta") for stage in stages_of(EXPERTS, [1, 0])]
    plan, gpu = _planning.Planner.plan, torch.device("cuda", 0)
    with (
        mock.patch.object(_step, "_find_device", return_value=gpu),
        mock.patch.object(_planning.Planner, "plan", lambda self, x, trains: plan(self, x, False)),
        mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(total_memory=10**9)),
    ):
        twins = twins_of(stages)
    assert twins.step.plan.report["memory_bytes"] == 0.85e9
    nodes = [node for pieces in twins.program().pieces.values() for node in pieces.nodes]
    assert {node.layout.device for node in nodes if node.layout and node.layout.shape} == {gpu}


@pytest.mark.parametrize(
    ("backends", "place", "wanted"),
    [
        ("cuda:nccl", "meta", "cuda:3"),
        ("cuda:nccl", "cpu", "cuda:3"),
        ("cpu:gloo,cuda:nccl", "meta", "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:gloo", "meta", "cpu"),
    ],
)
def test_the_process_group_chooses_the_device_if_no_tensor_does(backends, place, wanted):
    job = mock.Mock(
        stages=[mock.Mock(tensors=torch.nn.Linear(1, 1, device=place)._parameters.copy)]
    )
    accelerator = mock.Mock(current_device_index=lambda: 3)
    accelerator.current_accelerator.return_value = torch.device("cuda")
    with (
        mock.patch.object(torch, "accelerator", accelerator),
        mock.patch.object(_step, "dist", mock.Mock(get_backend_config=lambda: backends)),
    ):
        assert _step._find_device(job, tokens(1)) == torch.device(wanted)
