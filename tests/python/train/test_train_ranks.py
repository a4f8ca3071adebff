"""What train_step must get right between ranks, on models of a few small layers."""

import copy
import os
import signal
import time
import warnings
from contextlib import closing
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import layout_settings
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from train_ranks import HANG_S, Ranks, on_ranks
from train_support import (
    SLOW,
    WIDTH,
    Lambda,
    Twins,
    linear,
    mesh_of,
    mlp,
    no_warnings,
    planned_anew,
    random_twins,
    vectors,
    with_linear,
)

from dovetail.torch import train_step
from dovetail.torch._base._restore import local
from dovetail.torch._train import _messages


@on_ranks(2)
def test_absent_gradients_and_integers_cross_ranks():
    stages = [
        linear().requires_grad_(False),
        with_linear(lambda m, x: (m.inner(x), m.ignored(x), x.argmax(1), x > 0), ignored=linear()),
        Lambda(
            lambda m, x, _, top, mask: x * mask + m.table(top),
            table=nn.Embedding(WIDTH, WIDTH),
            unused=linear(),
        ),
    ]
    twins = Twins(stages, ranks=2, placement=[1, 0, 1], microbatches=3)
    twins.train(3)
    twins.run()
    assert stages[1].ignored.weight.grad is None


@on_ranks(2)
def test_memory_decides_how_often_shards_are_gathered_and_reduced():
    def start(**options):
        stages = [nn.Sequential(*(linear(bias=False) for _ in range(6)))]
        return Twins(stages, data=mesh, microbatches=3, rows=64, network=network, **options)

    mesh, network = mesh_of(dp=2), SLOW["network"].with_name("slower_network.json")
    roomy, tight = start(), start(memory_limit="+0%")
    counts = [[t.calls(op) for op in ("all_gather", "reduce_scatter")] for t in (roomy, tight)]
    assert counts[0] == [6, 6], counts
    assert min(counts[1]) > 6, counts
    assert tight.step.plan.peak_bytes < roomy.step.plan.peak_bytes
    for twins in (roomy, tight):
        twins.train(3)


@on_ranks(2)
def test_the_pipeline_is_as_long_as_sharding_allows():
    x = torch.zeros(2, WIDTH)
    given = {"inputs": x, "targets": x, "loss": nn.MSELoss(), "microbatches": 2, "fusion": False}
    sharded = train_step([linear(), linear()], shard=mesh_of(dp=2), **given)
    assert sharded.stage_to_rank == [0, 0]
    assert set(train_step([linear() for _ in range(3)], **given).stage_to_rank) == {0, 1}


@on_ranks(2)
def test_sharded_parameters_in_mixed_precision():
    twins = Twins([mlp(), mlp()], data=mesh_of(dp=2), dtype=torch.bfloat16)
    twins.run()
    twins.run()


class Routed(nn.Module):
    """Each row goes to the expert that the sign of its first number names, and none is dropped."""

    def __init__(self):
        super().__init__()
        self.before, self.group = linear(), None
        self.experts = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / 4)

    def forward(self, x):
        choices, rows = (x[:, 0] > 0).long(), self.before(x)
        if self.group is None:
            return rows[:, None].bmm(self.experts[choices])[:, 0].tanh()
        order, counts = choices.argsort(), torch.stack([(choices == k).sum() for k in range(2)])
        arriving = collectives.all_to_all_single(counts, None, None, self.group).tolist()
        leaving = counts.tolist()
        exchange = collectives.all_to_all_single_autograd
        arrived = exchange(rows[order], arriving, leaving, self.group)
        returned = exchange((arrived @ self.experts[0]).tanh(), leaving, arriving, self.group)
        return returned[order.argsort()]


@on_ranks(2)
@pytest.mark.parametrize("fusion", [False, True])
def test_experts_whose_sizes_depend_on_the_data(fusion):
    def for_one_expert(rows):
        x, y = vectors(rows)
        return x.abs(), y

    mesh, model = mesh_of(dp=2), Routed()
    reference = copy.deepcopy(model)
    model.group = mesh.get_group()
    model.experts = nn.Parameter(model.experts.detach()[dist.get_rank()][None].clone())
    twins = Twins(
        model,
        reference=[reference],
        data=mesh,
        shard=lambda name: None if name == "experts" else mesh,
        unknown_size=2,
        fusion=fusion,
    )
    twins.train(3)
    twins.draw = for_one_expert
    twins.run()
    assert bool(model.experts.grad.to_local().any()) == (dist.get_rank() == 1)
    assert bool(twins.compiled_count()) == fusion


@on_ranks(4)
def test_a_sharded_pipeline_evaluates_calibrates_and_takes_other_shapes():
    twins = Twins([mlp(), mlp()], ranks=2, data=mesh_of(pp=2, dp=2)["dp"])
    twins.run()
    _, (x, y, _) = twins.batch()
    modelled = twins.step.plan
    assert twins.step.calibrate(x, y).step_ns != modelled.step_ns
    twins.compare()
    twins.train(1)
    with torch.no_grad(), no_warnings():
        twins.step.eval()
        twins.run()
    twins.step.train()
    twins.rows = 1
    with planned_anew(r"inputs = float32 \[1, 8\]"):
        twins.train(3)


@on_ranks(2)
def test_saving_another_ranks_stage_warns():
    twins, rank = Twins([mlp(), mlp()], ranks=2, placement=[0, 1]), dist.get_rank()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(twins.step.state_dict()) == len(twins.stages[rank].state_dict())
    with pytest.warns(UserWarning, match="only another rank's stages train"):
        twins.stages[1 - rank].state_dict()


@on_ranks(2)
def test_a_batch_that_is_wrong_on_one_rank_is_refused_on_all():
    twins = Twins([linear(), linear()], ranks=2)
    (x, y), is_odd = vectors(6), dist.get_rank() == 1
    for wrong, message in [
        ((x[:4], y[:4]), r"rank 0 has inputs = float32 \[3, 8\] .* rank 1 has inputs = .*\[2, 8\]"),
        ((x[:5], y[:5]), r"Rank 1 reports: inputs has the shape \[5, 8\]"),
        ((x, y.to("meta")), "Rank 1 reports: targets is on the meta device"),
    ]:
        with pytest.raises(ValueError, match=message):
            twins.step(*(wrong if is_odd else (x, y)))
    with torch.set_grad_enabled(is_odd), pytest.raises(ValueError, match="0 is under no_grad"):
        twins.step(x, y)
    twins.run()


@on_ranks(2)
def test_ranks_that_differ_are_refused_before_any_collective():
    rank, mesh = dist.get_rank(), mesh_of(dp=2)
    before = dist.group.WORLD._get_sequence_number_for_group(), dist.get_pg_count()
    with pytest.raises(
        ValueError, match=r"0 has aten.tanh.* forward of stage 1, but rank 1 has aten.relu"
    ):
        Twins([linear(), (nn.Tanh, nn.ReLU)[rank]()], ranks=2)
    with pytest.raises(
        ValueError, match="rank 0 has microbatches=2, but rank 1 has microbatches=3"
    ):
        Twins(linear(), data=mesh, microbatches=2 + rank)
    with pytest.raises(ValueError, match="Rank 1 reports: cannot trace stage 0"):
        Twins([nn.Linear(WIDTH + rank, WIDTH), linear()], ranks=2)
    with pytest.raises(ValueError, match=r"rank 1 gets float32 \[3, 5\] from stage 0"):
        Twins([nn.Linear(WIDTH, 4 + rank), nn.Linear(4 + rank, WIDTH)], ranks=2)
    with pytest.raises(ValueError, match=r"rank 1 shards 'weight' of stage 0 as .* \[5, 8\]"):
        Twins([nn.Linear(WIDTH, 4 + rank), nn.Linear(4 + rank, WIDTH)], data=mesh)
    assert (dist.group.WORLD._get_sequence_number_for_group(), dist.get_pg_count()) == before


@on_ranks(4)
def test_the_pipeline_must_be_the_first_dimension_of_the_mesh():
    stages = [linear(), linear()]
    with pytest.raises(ValueError, match=r"make the pipeline the .*first dimension"):
        Twins(stages, ranks=2, data=mesh_of(dp=2, pp=2)["dp"])
    assert all(type(stage.weight) is nn.Parameter for stage in stages)


@on_ranks(2)
def test_other_ranks_stages_and_data_may_be_on_the_meta_device():
    rank, reference = dist.get_rank(), [mlp(nn.BatchNorm1d(WIDTH)), mlp()]
    stages = copy.deepcopy(reference)
    stages[1 - rank].to("meta")
    twins = Twins(stages, reference=reference, ranks=2, placement=[0, 1])
    parts, (x, y, _) = twins.batch()
    loss = twins.step(x.to("meta"), y) if rank else twins.step(x, y.to("meta"))
    torch.testing.assert_close(loss, twins.run_reference(parts))
    twins.compare()
    assert stages[1 - rank][0].weight.is_meta


@on_ranks(4)
@pytest.mark.parametrize("seed", range(2))
def test_random_pipelines_end_even_if_every_message_blocks(seed):
    """NCCL blocks the host in a link's first message, and so does a kernel that tunes itself."""

    def blocking(start):
        def call(*arguments):
            start(*arguments).wait()
            return mock.Mock()

        return call

    twins = random_twins(seed, ranks=4, timeout_s=60)
    calls = mock.Mock(isend=blocking(dist.isend), irecv=blocking(dist.irecv))
    with mock.patch.object(_messages, "dist", calls):
        twins.train(2)


@torch.library.custom_op("dovetail_train_test::signal", mutates_args=())
def signal_self(x: torch.Tensor, number: torch.Tensor) -> torch.Tensor:
    if number:
        os.kill(os.getpid(), int(number))
    return x.clone()


signal_self.register_fake(lambda x, number: torch.empty_like(x))
signal_self.register_autograd(lambda ctx, gradient: (gradient, None))


def lose_a_rank(number, is_pipeline):
    last = with_linear(lambda m, x: m.inner(signal_self(x, m.number)), number=torch.tensor(0))
    options = {"ranks": 2} if is_pipeline else {"data": mesh_of(dp=2)}
    twins = Twins([linear(), last], timeout_s=3, **options)
    twins.run()
    if dist.get_rank() == 1:
        local(last.number).fill_(number)
    start_s = time.monotonic()
    with pytest.raises(RuntimeError, match=r"(?i)timed out|timeout|closed|reset"):
        twins.run()
    return time.monotonic() - start_s


@pytest.mark.parametrize(
    ("number", "is_pipeline"),
    [(signal.SIGKILL, True), (signal.SIGSTOP, True), (signal.SIGSTOP, False)],
)
def test_a_lost_rank_ends_the_others(number, is_pipeline):
    """The default group would wait for minutes."""
    with closing(Ranks(2)) as ranks:
        (waited_s,) = ranks.run(lose_a_rank, [0], number=number, is_pipeline=is_pipeline)
    assert waited_s < HANG_S / 10


# The last column is the part of each such weight that one rank holds.
@pytest.mark.parametrize(
    ("choices", "stages", "shares"),
    [
        ("--pp 2 --virtual-stages 2", 4, {"up": 1}),
        ("--dp-replicate 2 --zero 0", 1, {"up": 1}),
        ("--tp 2 --sequence-parallel false", 1, {"up": 1 / 2}),
        ("--dp-shard 2 --zero 3 --experts 2 --ep 2", 1, {"up": 1 / 2, "experts": 1 / 2}),
    ],
)
@on_ranks(2)
def test_the_settings_of_a_layout_build_a_step(choices, stages, shares):
    layout = layout_settings.layout_of(choices)
    step = layout_settings.step_of(layout)
    sequences = layout["global_batch"] // (layout["dp_shard"] * layout["dp_replicate"])
    batch = torch.randint(layout["vocab"], (sequences, layout["seq_len"]))
    assert step(batch, batch).isfinite()
    assert len(step.stage_to_rank) == stages
    for name, weight in step.named_parameters():
        assert weight.grad is not None, name
        if name.endswith(".weight") and (share := shares.get(name.split(".")[-2])):
            assert local(weight).numel() == share * weight.numel(), name
