"""How train_step stores parameters, and what becomes of their gradients.

The reference is always the same model in one process, on the batches of all data-parallel ranks.
"""

import contextlib
import copy
import functools
import math
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import parameter_models as models
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import training_models
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from train_ranks import on_ranks

from dovetail.torch import train_step
from dovetail.torch._job import _shard

V = {"ranks": 2, "placement": [0, 1, 1, 0]}


@functools.cache
def meshes():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    line = init_device_mesh("cpu", (4,), mesh_dim_names=("all",))
    return SimpleNamespace(
        rank=dist.get_rank(), all=line, grid=grid, outer=grid["outer"], inner=grid["inner"]
    )


def in_float64(test):
    """Adam would make much of the rounding in a gradient that is nearly 0."""

    @functools.wraps(test)
    def run(**arguments):
        torch.set_default_dtype(torch.float64)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "dovetail plans the step anew")
                test(**arguments)
        finally:
            torch.set_default_dtype(torch.float32)

    return run


class Run:
    """A step beside its reference. This process takes its part of the batch along `data`."""

    def __init__(self, stages, data, reference=None, microbatches=1, **options):
        stages = stages if isinstance(stages, list) else [stages]
        self.stages, self.data = stages, data
        self.reference = nn.Sequential(*(reference or copy.deepcopy(stages)))
        x, y = (whole.chunk(microbatches)[0] for whole in self.own(self.batch(0)))
        options = {"ranks": 1, "shard": data, "fusion": False, "timeout_s": 60} | options
        self.step = train_step(
            stages, inputs=x, targets=y, loss=models.loss, microbatches=microbatches, **options
        )

    def batch(self, seed):
        return torch.randn(2, 8, 4, models.WIDTH, generator=torch.Generator().manual_seed(seed))

    def own(self, batch):
        if self.data is None:
            return batch
        return batch.chunk(self.data.size(), 1)[self.data.get_local_rank()]

    def backward(self, seed=0):
        x, y = batch = self.batch(seed)
        expected = models.loss(self.reference(x), y)
        expected.backward()
        assert_close(self.step(*self.own(batch)), expected.detach(), check_dtype=False)

    def pairs(self):
        return [(p, self.reference.get_parameter(n)) for n, p in self.step.named_parameters()]

    def check(self):
        for own, expected in self.pairs():
            assert_close(whole(own), expected)
            assert_close(whole(own.grad), expected.grad)
            if isinstance(own.grad, DTensor):
                assert own.grad.placements == own.placements

    def clip(self):
        for order, most in ((2, 1e3), (math.inf, 0.05), (1, 0.2), (2, 0.01)):
            expected = nn.utils.clip_grad_norm_(self.reference.parameters(), most, order)
            assert_close(self.step.clip_grad_norm_(most, order), expected)
        self.check()

    def optimizers(self, kind=torch.optim.AdamW, **options):
        return [kind(each.parameters(), lr=0.05, **options) for each in (self.step, self.reference)]

    def train(self, optimizers, seeds=(1, 2)):
        for seed in seeds:
            for optimizer in optimizers:
                optimizer.zero_grad()
            self.backward(seed)
            for optimizer in optimizers:
                optimizer.step()
        self.check()

    def resume(self, earlier, optimizers, folder):
        """Goes on from a checkpoint of the earlier run, beside that run's own reference."""
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        dcp.save(state_of(earlier.step, optimizers[0], options), checkpoint_id=folder)
        optimizer = self.optimizers()[0]
        state = state_of(self.step, optimizer, options)
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            self.step,
            optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=options,
        )
        self.reference = earlier.reference
        self.train([optimizer, optimizers[1]], seeds=(3, 4))
        return optimizer, optimizers[1]


def state_of(step, optimizer, options):
    model, state = get_state_dict(step, optimizer, options=options)
    return {"model": model, "optimizer": state}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def first_rank_warns(text):
    return contextlib.nullcontext() if dist.get_rank() else pytest.warns(match=text)


def on_meta(build):
    with torch.device("meta"):
        return build()


@on_ranks(4)
@in_float64
def test_shards_with_few_rows_or_none_train_as_one_process_does():
    ranks = meshes()
    model = models.Odd()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
    stale = torch.optim.Adagrad(model.parameters())  # which has state from the start
    old, storage = model.up.weight, StorageWeakRef(model.up.weight.untyped_storage())
    lender = nn.ParameterList([old])
    run = Run(model, ranks.all, microbatches=2)
    assert storage.expired()
    assert lender[0] is model.up.weight
    with pytest.raises(RuntimeError, match="replaced this parameter by its shard"):
        stale.step()
    assert model.up.weight.device_mesh is ranks.all
    assert model.up.weight.to_local().shape == ((2, 2, 1, 0)[ranks.rank], 6)
    run.backward(0)
    run.backward(1)
    run.clip()
    norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.001) for m in (run.step, run.reference)]
    assert_close(whole(norms[0]), norms[1])
    run.train([optimizer, run.optimizers()[1]])
    run.train(run.optimizers(foreach=True))
    run.train(run.optimizers(torch.optim.SGD, momentum=0.9, foreach=True))
    model.gain.grad.to_local().fill_(math.nan if ranks.rank == 0 else 0)
    assert run.step.clip_grad_norm_(1, math.inf).isnan()
    with pytest.raises(ValueError, match="an earlier train_step has spread stage 0"):
        Run(model, ranks.all, reference=[nn.Identity()])


@on_ranks(4)
@in_float64
def test_a_checkpoint_moves_from_shards_of_columns_to_shards_of_rows(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 1), nn.Tanh(), nn.Linear(1, 6))

    ranks = meshes()
    with mock.patch.object(_shard, "_MOST_PADDING_BYTES", 0), pytest.warns(match="by rows pads"):
        run = Run(build(), ranks.all)
    assert run.stages[0][1].weight.placements == (Shard(1),)
    optimizers = run.optimizers()
    run.train(optimizers)
    Run(build(), ranks.all, shard=ranks.grid).resume(run, optimizers, tmp_path)


@on_ranks(4)
@in_float64
def test_muon_steps_as_under_fully_shard():
    """Its rounding depends on the layout, so the reference is under fully_shard."""
    ranks = meshes()
    run = Run(models.Twins(), ranks.all, shard=dist.group.WORLD)
    twin = fully_shard(copy.deepcopy(run.reference), mesh=ranks.all)
    x, y = run.own(run.batch(0))
    run.step(x, y)
    models.loss(twin(x), y).backward()
    for model in (run.step, twin):
        torch.optim.Muon(model.parameters(), lr=0.05).step()
    for own, expected in zip(run.step.parameters(), twin.parameters(), strict=True):
        assert_close(whole(own), whole(expected))


@on_ranks(4)
@in_float64
def test_replicas_start_from_the_first_ones_values():
    ranks = meshes()
    run = Run(on_meta(models.Odd), ranks.all, [models.Odd()], shard=ranks.grid)
    with pytest.raises(ValueError, match=r"'gain' is on the meta device; call step\.to_empty"):
        run.step(*run.own(run.batch(0)))
    run.step.to_empty(device="cpu")
    for own, expected in run.pairs():
        assert own.placements == (Replicate(), Shard(0) if own.dim() else Replicate())
        own.to_local().detach().normal_(ranks.rank / 4)
        values = whole(own).detach().clone()
        dist.broadcast(values, 0)
        expected.data = values
    run.backward()
    run.clip()
    run.step.float()
    with pytest.raises(ValueError, match=r"'gain' is torch\.float32 .* planned for torch\.float64"):
        run.backward()


@on_ranks(4)
@in_float64
def test_tensor_parallel_parameters_lie_as_under_fully_shard(tmp_path):
    ranks = meshes()
    model = models.Block()
    reference, twin = copy.deepcopy(model), copy.deepcopy(model).split(ranks.inner)
    fully_shard(twin, mesh=ranks.outer)
    model.split(ranks.inner).plain.weight.data += ranks.inner.get_local_rank()
    run = Run(model, ranks.outer, [reference])
    for name in ("norm.weight", "up.weight", "up.bias", "down.weight", "down.bias"):
        own, expected = model.get_parameter(name), twin.get_parameter(name)
        assert own.placements == expected.placements
        assert_close(own.to_local(), expected.to_local())
    run.backward()
    run.clip()
    norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.001) for m in (run.step, run.reference)]
    assert_close(whole(norms[0]), norms[1])
    optimizers = run.optimizers(fused=True)
    run.train(optimizers)
    Run(models.Block(), ranks.all).resume(run, optimizers, tmp_path)


@on_ranks(4)
@in_float64
def test_tied_parameters_are_one_across_ranks_and_checkpoints(tmp_path):
    ranks = meshes()
    run = Run(on_meta(models.tied_stages), ranks.inner, models.tied_stages(), **V)
    is_first = ranks.rank < 2
    other = run.stages[1 if is_first else 0][0].bias
    assert type(other) is nn.Parameter
    run.step.to_empty(device="cpu")
    for own, expected in run.pairs():
        is_copy = own is run.stages[2][0].weight and not is_first
        own.to_local().detach().copy_(expected.detach().chunk(2)[ranks.rank % 2] + is_copy)
    run.backward()
    run.clip()
    optimizers = run.optimizers()
    run.train(optimizers)
    later = Run(on_meta(models.tied_stages), ranks.inner, models.tied_stages(), **V)
    later.step.to_empty(device="cpu")
    later.resume(run, optimizers, tmp_path)


@on_ranks(4)
@in_float64
def test_ties_hold_after_an_evaluation_and_when_frozen():
    """The latest trace, an evaluation's, has no ties; and a frozen one has no gradient."""
    ranks = meshes()
    run = Run(models.tied_stages(), ranks.inner, **V)
    with torch.no_grad():
        run.step(*run.own(run.batch(0)))
    run.backward()
    run.check()
    for stages in (run.stages, run.reference):
        stages[0][0].weight.requires_grad_(False)
    run.train(run.optimizers())


@on_ranks(4)
@in_float64
def test_experts_are_scaled_counted_and_saved(tmp_path):
    ranks = meshes()

    def start(mesh, copies, as_dtensor=False):
        model = models.Experts()
        reference = copy.deepcopy(model)
        return Run(
            model.split(mesh, as_dtensor),
            ranks.all,
            [reference],
            shard=lambda name: copies if name == "experts" else ranks.all,
        )

    warnings.filterwarnings("error", ".* serves the tokens")
    run = start(ranks.all, None)
    run.backward()
    run.clip()
    optimizers = run.optimizers(fused=True)
    run.train(optimizers)
    for as_dtensor in (False, True):
        later = start(ranks.inner, ranks.outer, as_dtensor)
        optimizers = later.resume(run, optimizers, tmp_path / f"experts{as_dtensor}")
        later.clip()
        run = later
    with pytest.raises(ValueError, match=r"'experts' would drift .* that hold the same experts"):
        start(ranks.inner, None)
    with pytest.raises(ValueError, match=r"'experts' is a DTensor over ranks .* other ranks"):
        start(ranks.inner, ranks.all, as_dtensor=True)
    with first_rank_warns(r"'experts' serves the tokens of ranks \[0, 1\]"):
        start(ranks.inner, ranks.all)


@on_ranks(4)
@in_float64
def test_experts_are_found_between_an_all_gather_and_a_reduce_scatter():
    ranks = meshes()
    model = models.GatheringExperts()
    reference = copy.deepcopy(model)
    run = Run(
        model.split(ranks.all),
        ranks.all,
        [reference],
        shard=lambda name: None if name == "experts" else ranks.all,
    )
    run.backward()
    run.clip()


@on_ranks(4)
@in_float64
def test_only_a_frozen_parameter_may_stay_unsharded():
    ranks = meshes()

    def shard(name):
        return None if name == "up.bias" else ranks.all

    model = models.Odd()
    with pytest.raises(ValueError, match=r"'up\.bias' would drift apart: 4 processes .* for 1\."):
        Run(model, ranks.all, shard=shard)
    model.up.bias.requires_grad_(False)
    run = Run(model, ranks.all, shard=shard)
    model.up.bias.to_local().add_(ranks.rank)
    run.train(run.optimizers(foreach=True))
    model.up.bias.requires_grad_(True)
    with pytest.raises(ValueError, match=r"'up\.bias' would drift"):
        run.backward()


@on_ranks(4)
@in_float64
def test_what_would_drift_apart_is_refused():
    ranks = meshes()
    with pytest.raises(ValueError, match="'weight' would drift apart"):
        Run(nn.Linear(6, 6), ranks.all, shard=None)
    run = Run(models.Block().split(ranks.inner, ends_whole=False), ranks.outer, [models.Block()])
    with pytest.raises(ValueError, match=r"'plain\.weight' is no DTensor.* gradients differ"):
        run.step(*run.own(run.batch(0)))


@on_ranks(4)
@in_float64
def test_slices_made_by_hand_are_not_taken_for_copies():
    ranks = meshes()
    model = models.SplitByHand(ranks.inner.get_group())
    model.slice.bias.data.fill_(ranks.inner.get_local_rank())
    with first_rank_warns("checkpoint keeps only one rank's"):
        run = Run(model, ranks.outer, [nn.Identity()])
    run.step(*run.own(run.batch(0)))
    assert whole(model.slice.bias).tolist() == [ranks.inner.get_local_rank()] * 6
    with pytest.raises(ValueError, match="the model splits DTensors"):
        run.step.clip_grad_norm_(1)


@pytest.mark.parametrize("name", ["fsdp", "moe"])
@on_ranks(4)
def test_a_model_that_reduces_its_own_gradients_keeps_them(name):
    size = training_models.Size(layers=1)
    model, reference = (training_models.build(name, size) for _ in range(2))
    batch = training_models.make_batch(name, size)
    microbatches = list(zip(*(x.chunk(2) for x in batch), strict=True))
    with first_rank_warns("sum results or gradients"):
        step = train_step([model], inputs=microbatches[0], microbatches=2, fusion=False)
    step(batch)
    for microbatch in microbatches:
        (reference(*microbatch) / 2).backward()
    assert_close(training_models.gradients(model), training_models.gradients(reference))


@in_float64
def test_plain_parameters_keep_their_strides_and_share_no_gradient():
    stages = [models.Image(), models.Twins(), nn.Linear(6, 6)]
    stages[2].weight = stages[1].one
    run = Run(stages, None, microbatches=2)
    run.backward(0)
    run.backward(1)
    run.clip()
    run.train(run.optimizers(fused=True))
    assert stages[0].calls.tolist() == [[8, 8]] * 3
    assert stages[0].convolution.weight.grad.is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(ValueError, match="norm_type must be above 0"):
        run.step.clip_grad_norm_(1, 0)
    stages[2].weight = nn.Parameter(torch.ones(6, 6))
    with pytest.raises(ValueError, match="stage 2, 'weight' is no longer tied to stage 1"):
        run.backward()
