"""The cases of test_parameters.py, which 4 gloo ranks go through in turn.

The reference is always the same model in one process, on the batches of all data-parallel ranks.
"""

import copy
import gc
import math
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import parameter_models as models
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from dovetail.torch import train_step

V = [0, 1, 1, 0]


class Ranks:
    def __init__(self, folder):
        self.folder, self.rank = folder, dist.get_rank()
        self.all = init_device_mesh("cpu", (4,), mesh_dim_names=("all",))
        self.grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        self.outer, self.inner = self.grid["outer"], self.grid["inner"]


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


def on_meta(build):
    with torch.device("meta"):
        return build()


def uneven_rows(ranks):
    model = models.Odd()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
    old, storage = model.up.weight, StorageWeakRef(model.up.weight.untyped_storage())
    lender = nn.ParameterList([old])
    run = Run(model, ranks.all, microbatches=2)
    assert storage.expired()
    assert lender[0] is model.up.weight
    with pytest.raises(RuntimeError, match="replaced this parameter by its shard"):
        torch.optim.SGD([old])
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


def muon(ranks):
    """Its rounding depends on the layout, so the reference is under fully_shard."""
    run = Run(models.Twins(), ranks.all, shard=dist.group.WORLD)
    twin = fully_shard(copy.deepcopy(run.reference), mesh=ranks.all)
    x, y = run.own(run.batch(0))
    run.step(x, y)
    models.loss(twin(x), y).backward()
    for model in (run.step, twin):
        torch.optim.Muon(model.parameters(), lr=0.05).step()
    for own, expected in zip(run.step.parameters(), twin.parameters(), strict=True):
        assert_close(whole(own), whole(expected))


def replicas(ranks):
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


def tensor_parallel(ranks):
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
    Run(models.Block(), ranks.all).resume(run, optimizers, ranks.folder / "tensor")


def ties(ranks):
    options = {"ranks": 2, "placement": V}
    run = Run(on_meta(models.tied_stages), ranks.inner, models.tied_stages(), **options)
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
    later = Run(on_meta(models.tied_stages), ranks.inner, models.tied_stages(), **options)
    later.step.to_empty(device="cpu")
    later.resume(run, optimizers, ranks.folder / "ties")


def ties_after_other_steps(ranks):
    """The latest trace, an evaluation's, has no ties; and a frozen one has no gradient."""
    run = Run(models.tied_stages(), ranks.inner, ranks=2, placement=V)
    with torch.no_grad():
        run.step(*run.own(run.batch(0)))
    run.backward()
    run.check()
    for stages in (run.stages, run.reference):
        stages[0][0].weight.requires_grad_(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "dovetail plans the step anew")
        run.train(run.optimizers())


def experts(ranks):
    def start(mesh, copies, as_dtensor=False):
        model = models.Experts()
        reference = copy.deepcopy(model)
        return Run(
            model.split(mesh, as_dtensor),
            ranks.all,
            [reference],
            shard=lambda name: copies if name == "experts" else ranks.all,
        )

    run = start(ranks.all, None)
    run.backward()
    run.clip()
    optimizers = run.optimizers(fused=True)
    run.train(optimizers)
    for as_dtensor in (False, True):
        later = start(ranks.inner, ranks.outer, as_dtensor)
        optimizers = later.resume(run, optimizers, ranks.folder / f"experts{as_dtensor}")
        later.clip()
        run = later
    with pytest.raises(ValueError, match=r"'experts' would drift .* that hold the same experts"):
        start(ranks.inner, None)


def unsharded_parameters(ranks):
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
    with warnings.catch_warnings(), pytest.raises(ValueError, match=r"'up\.bias' would drift"):
        warnings.filterwarnings("ignore", "dovetail plans the step anew")
        run.backward()


def refusals(ranks):
    with pytest.raises(ValueError, match="'weight' would drift apart"):
        Run(nn.Linear(6, 6), ranks.all, shard=None)
    run = Run(models.Block().split(ranks.inner, ends_whole=False), ranks.outer, [models.Block()])
    with pytest.raises(ValueError, match=r"'plain\.weight' is no DTensor.* gradients differ"):
        run.step(*run.own(run.batch(0)))


def split_by_hand(ranks):
    """The ranks' slices must not be taken for copies, and overwritten by the first one's."""
    model = models.SplitByHand(ranks.inner.get_group())
    model.slice.bias.data.fill_(ranks.inner.get_local_rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = Run(model, ranks.outer, [nn.Identity()])
    assert any("would keep only one rank's" in str(w.message) for w in caught) == (ranks.rank == 0)
    run.step(*run.own(run.batch(0)))
    assert whole(model.slice.bias).tolist() == [ranks.inner.get_local_rank()] * 6
    with pytest.raises(ValueError, match="tensor parallelism splits DTensors"):
        run.step.clip_grad_norm_(1)


def alone(_):
    """Without a process group, and so with plain parameters."""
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


def run_case(name, folder, rank, ranks=None):
    torch.manual_seed(0)
    try:
        globals()[name](ranks)
    except BaseException:
        (folder / f"{name}.{rank}").write_text(traceback.format_exc())
        raise
    (folder / f"{name}.{rank}").write_text("passed")


def run_rank(rank, folder, names):
    store = dist.FileStore(str(folder / "store"), 4)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=4, timeout=timedelta(seconds=120)
    )
    ranks = Ranks(folder)
    for name in names:
        run_case(name, folder, rank, ranks)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        run_case("alone", folder, rank)


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.optim.SGD([torch.zeros(1)])  # It imports Dynamo, once for all ranks.
    gc.freeze()
    arguments = (Path(sys.argv[1]), sys.argv[2:])
    torch.multiprocessing.start_processes(run_rank, arguments, 4, start_method="fork")
