"""enable(recompute=True): real steps against stock's gradients and the allocator's peak."""

import os
import re

import pytest

torch = pytest.importorskip("torch")

from enable_support import assert_same, collectives, run_ranks
from memory_support import peak_bytes
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy

import dovetail
from dovetail.torch import disable, enable, schedule_graph
from dovetail.torch._inductor._partition import Joint
from dovetail.torch._pass._settings import Settings

c10d = torch.ops._c10d_functional
KIB = 1024
pytestmark = pytest.mark.usefixtures("uncached_compiler")


def layers(x, shards, group=None):
    """Only products, so that Inductor has no kernel to build."""
    for up, down in zip(shards[::2], shards[1::2], strict=True):
        if group:
            up, down = (
                c10d.wait_tensor(c10d.all_gather_into_tensor(shard, 2, group))
                for shard in (up, down)
            )
        x = x @ up @ down
    return x


def make_inputs(rows, ranks=1, seed=0):
    """Of 1,024 rows, an activation takes 64 KiB and a layer's inner one 256. A weight takes 4."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(16 // ranks, 64), (64 // ranks, 16)] * 3
    weights = [(torch.randn(shape, generator=generator) / 6).requires_grad_() for shape in shapes]
    return torch.randn(rows, 16, generator=generator, requires_grad=True), weights


def gradients(function, x, weights, *rest):
    return torch.autograd.grad(function(x, weights, *rest), [x, *weights], x.detach())


def test_a_limit_that_is_too_low_gives_the_least_that_fits_and_the_step_keeps_to_that(caplog):
    x, weights = make_inputs(1024)
    enable(device="H100", recompute=True, memory_limit="100KiB")
    compiled = torch.compile(layers, fullgraph=True)
    assert_same(gradients(compiled, x, weights), gradients(layers, x, weights))
    least_bytes = int(re.search(r"the least that fits is (\d+) bytes", caplog.text)[1])
    input_bytes = sum(tensor.nbytes for tensor in (x, *weights))
    assert peak_bytes(lambda: gradients(compiled, x, weights)) + input_bytes <= least_bytes
    # Saving everything takes 896 KiB, and one inner gradient and the output beside it 320.
    assert least_bytes - input_bytes < 750 * KIB


def _train(rank, caches, first):
    """The second rank has other costs and more rows. The other rank starts after `first`."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(caches[rank.number])
    rank.join()
    group = torch.distributed.group.WORLD.group_name
    x, weights = make_inputs(8 + 8 * rank.number, ranks=2, seed=rank.number)
    enable(device=("H100", "A100")[rank.number], recompute=True, memory_limit="-30%")
    if rank.number != first:
        rank.await_signal(first, "the backward repeats")
    compiled = torch.compile(layers, fullgraph=True, dynamic=bool(rank.number))
    return gradients(compiled, x, weights, group), gradients(layers, x, weights, group)


def train_together(folder, caches, first):
    reports = run_ranks(_train, folder, caches=caches, first=first)
    for report in reports:
        assert_same(*report.value)
    backwards = [collectives(report.code[-1]) for report in reports]
    assert backwards[0] == backwards[1]
    return reports, backwards[0].count("all_gather_into_tensor")


def test_ranks_with_other_sizes_costs_and_caches_gather_the_same_weights_again(tmp_path):
    reports, gathers = train_together(tmp_path / "cold", [tmp_path / "0", tmp_path / "1"], first=0)
    assert gathers > 0
    assert all(report.said(f"and {gathers} gathers") for report in reports)
    # A rank without a cache decides before its peer can offer what that has cached.
    assert train_together(tmp_path / "mixed", [tmp_path / "0", tmp_path / "2"], first=1)[1] > 0


def test_nothing_is_made_again_from_an_input_that_the_forward_overwrites(caplog):
    def overwriting(x, weights):
        return x.copy_(layers(x, [weights[0].detach(), *weights[1:]]))

    def step(function):
        return torch.autograd.grad(function(x.clone(), weights), [x, *weights[1:]], x.detach())

    x, weights = make_inputs(1024)
    enable(device="H100", recompute=True, memory_limit=1)
    assert_same(step(torch.compile(overwriting, fullgraph=True)), step(overwriting))
    assert re.search(r"the backward repeats [1-9]", caplog.text)


def test_tags_and_random_draws_are_left_as_they_are():
    def step(primals_1, tangents_1):
        inner = [primals_1 @ primals_1]
        for _ in range(3):
            inner.append(inner[-1] @ primals_1)
        noise = torch.rand_like(primals_1)
        loss = (inner[-1] * noise).sum()
        gradient = tangents_1.expand(64, 64, 64).sin().sum(0) @ noise
        for saved in reversed(inner):
            gradient = gradient @ saved
        return loss, gradient

    inputs = torch.ones(64, 64), torch.ones(())
    gm = make_fx(step, tracing_mode="fake")(*inputs)
    for node, name in zip(gm.graph.nodes, ("primals_1", "tangents_1"), strict=False):
        node.name = node.target = name
    nodes = {node.name: node for node in gm.graph.nodes}
    nodes["mm"].meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
    nodes["mm_1"].meta["recompute"] = CheckpointPolicy.MUST_SAVE
    joint = Joint(gm, inputs, {"num_fwd_outputs": 1}, Settings.read(device="H100"))
    for limit in (1, 2**40):
        backward = joint.cut(joint.choose(limit)["recomputed"])[1]
        kinds = {node.name: node.op for node in backward.graph.nodes}
        assert kinds["mm"] == "call_function"
        assert kinds["mm_1"] == kinds["rand_like"] == "placeholder"


def test_it_is_refused_where_it_cannot_work():
    class Own(CustomPartitionerFn):
        def __call__(self, gm, joint_inputs, **kwargs):
            raise NotImplementedError

        def uuid(self):
            return "own"

    refusal = pytest.raises(dovetail.InputError, match="custom_partitioner_fn, which is taken")
    with config.patch(custom_partitioner_fn=Own()), refusal:
        enable(recompute=True)
    with pytest.raises(dovetail.InputError, match="expected True or False"):
        enable(recompute="full")
    with pytest.raises(dovetail.InputError, match=r"use enable\(\)"):
        schedule_graph(make_fx(torch.sin)(torch.ones(1)), recompute=True)
    enable(recompute=True)
    disable()
    assert config.custom_partitioner_fn is None
