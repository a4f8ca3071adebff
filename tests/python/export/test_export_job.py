"""What export_job writes, and what it refuses."""

import json
from functools import partial

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
import torch.nn.functional as F
from job_support import fake_world, job_models, transformer
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dovetail.torch import export_job

GATHER = "_c10d_functional.all_gather_into_tensor.default"
X = torch.ones(3, 4)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, *arguments, **keywords):
        return self.function(self, *arguments, **keywords)


@pytest.fixture
def job(tmp_path, load):
    """Exports, and gives the job with the graphs in place of their files' names."""

    def run(stages, **options):
        options = {"inputs": X, "microbatches": 2, **options}
        document = json.loads(export_job(stages, tmp_path / "job.json", **options).read_text())
        for stage in document["stages"]:
            stage |= {half: load(tmp_path / stage[half]) for half in ("forward", "backward")}
        return document

    return run


def test_meta_modules_give_sharded_graphs_with_the_operators_of_a_gpu(job):
    with torch.device("meta"):
        stages = transformer([1, 1], job_models.Sizes(2, 4096, 14336, 32, 8, 128, 128256, 8192))
        tokens = torch.empty(1, 8192, dtype=torch.int64)
    stages[1].head.weight = stages[0].embedding.weight
    stages[1].recompute = True
    with fake_world(512):
        mesh = init_device_mesh("cpu", (2, 256), mesh_dim_names=("pp", "dp"))
        options = {"shard": mesh["dp"], "dtype": torch.bfloat16, "device": "B200"}
        found = job(stages, inputs=tokens, loss=job_models.cross_entropy, targets=tokens, **options)
    assert (found["gpus"], found["ranks"], found["device"]) == (512, 2, "B200")
    assert found["tied"] == [["0.embedding.weight", "1.head.weight"]]
    assert stages[0].embedding.weight.is_meta
    first, last = found["stages"]
    assert (first["data"], last["inputs"], last["data"]) == (["input"], ["input"], ["target"])
    assert first["gradients"].keys() == stages[0].state_dict().keys()
    assert first["gradients"]["rotations"] is None

    forward, backward = first["forward"], first["backward"]
    group = forward.document["groups"]["mesh_dp"]
    assert (group["size"], group["hosts"]) == (256, 32)
    name, shard = "layers.0.mlp.up.weight", {"dtype": "float32", "shape": [56, 4096]}
    assert forward.output(name) == backward.output(name) == shard
    assert name in backward.kept()
    assert backward.output(f"{name}.gradient.scatter") == shard
    for graph in (forward, backward):
        assert graph.output(f"{name}.gather") == {"dtype": "bfloat16", "shape": [14336, 4096]}
    assert (len(forward.with_op(GATHER)), len(backward.with_op(GATHER))) == (10, 9)

    attention, norm = "aten._scaled_dot_product_flash_attention", "aten._fused_rms_norm"
    ops = [f"{op}{half}.default" for op in (attention, norm) for half in ("", "_backward")]
    assert [len(forward.with_op(op)) for op in ops] == [1, 0, 2, 0]
    assert [len(backward.with_op(op)) for op in ops] == [0, 1, 0, 2]
    assert [len(last["forward"].with_op(op)) for op in ops] == [1, 0, 3, 0]
    assert [len(last["backward"].with_op(op)) for op in ops] == [1, 1, 2, 3]


def test_a_selective_checkpoint_recomputes_what_its_policy_says(job):
    def block(module, x):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(
            lambda x: module.linear(x).sin().sin(), x, use_reentrant=False, context_fn=contexts
        )

    backward = job([Calls(block)])["stages"][0]["backward"]
    assert len(backward.with_op("aten.sin.default")) == 1
    assert not backward.with_op("aten.addmm.default")


def test_keywords_constants_and_a_loss_with_a_buffer_are_inputs(job):
    def scaled(module, x, scale, twice):
        return module.linear(x * torch.tensor([1.0, 2.0, 3.0, 4.0])) * scale * (1 + twice)

    stages = [Calls(scaled), Calls(scaled)]
    stages[0].input = nn.Parameter(torch.ones(1))
    first, last = job(
        stages,
        keywords={"scale": torch.ones(3, 1), "twice": True},
        loss=nn.CrossEntropyLoss(torch.ones(4)),
        targets=torch.zeros(3, dtype=torch.int64),
    )["stages"]
    assert (first["data"], last["data"]) == (["input_", "scale"], ["scale", "target"])
    unchanging = {name for name, gradient in last["gradients"].items() if gradient is None}
    assert unchanging == {"loss.weight", "_tensor_constant0"}


def test_experts_without_a_capacity_get_the_size_that_is_assumed(job):
    def dropless(module, x):
        counts, group = (x[:2, 0] > 0).long().tolist(), dist.group.WORLD
        arrived = collectives.all_to_all_single(module.linear(x), counts, [1, 2], group)
        return collectives.all_to_all_single(module.linear(arrived), [1, 2], counts, group)

    with fake_world(2):
        with pytest.warns(UserWarning, match="in stage 0, .* depends on data"):
            job([Calls(dropless)])
        (stage,) = job([Calls(dropless)], unknown_size=7)["stages"]
    for half in ("forward", "backward"):
        exchanges = stage[half].with_op("_c10d_functional.all_to_all_single.default")
        assert [node["outputs"][0]["shape"] for node in exchanges] == [[14, 4], [3, 4]]


def test_real_and_fake_modules_give_equal_files(tmp_path):
    for folder, mode in (("a", torch.no_grad()), ("b", FakeTensorMode())):
        with mode:
            export_job([nn.Linear(4, 4)], tmp_path / folder / "job.json", inputs=X, microbatches=1)
    files = [{path.name: path.read_bytes() for path in (tmp_path / f).iterdir()} for f in "ab"]
    assert files[0] == files[1]
    assert files[0].keys() == {"job.json", "job.forward0.json.gz", "job.backward0.json.gz"}


LINEAR = nn.Linear(4, 4)


def test_stages_in_a_dictionary_and_amounts_as_floats(job):
    amounts = {"memory_bytes": 80e9, "model_flops": 1.9e17, "optimizer_bytes_per_parameter": 2.5}
    document = job(nn.ModuleDict({"z": nn.Linear(4, 4, bias=False), "a": LINEAR}), **amounts)
    assert ["bias" in stage["gradients"] for stage in document["stages"]] == [False, True]
    assert {key: document[key] for key in amounts} == amounts


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("stages", "options", "error", "message"),
    [
        (LINEAR, {}, TypeError, "must be a list of modules, not Linear"),
        (Residual(LINEAR), {}, TypeError, r"not Residual; pass \[model\]"),
        ([], {}, ValueError, "stages is empty"),
        ([LINEAR, F.relu], {}, TypeError, "stage 1 must be a torch.nn.Module"),
        ([LINEAR], {"microbatches": 0}, ValueError, "microbatches must be at least 1"),
        ([LINEAR], {"ranks": 2, "gpus": 2}, ValueError, "2 ranks need as many stages"),
        ([LINEAR] * 3, {"gpus": 4}, ValueError, "4 GPUs cannot be shared equally by 3 ranks"),
        ([LINEAR] * 2, {"placement": [0]}, ValueError, "placement has 1 ranks for 2 stages"),
        ([LINEAR], {"targets": X}, ValueError, "no loss to take them"),
        ([LINEAR], {"memory_bytes": "80GB"}, TypeError, "memory_bytes must be a number"),
        ([LINEAR], {"model_flops": float("nan")}, ValueError, "model_flops must be finite"),
        ([LINEAR], {"dtype": "bfloat16"}, TypeError, "dtype must be"),
        ([LINEAR], {"shard": 8}, TypeError, "stage 0, 'weight': shard: expected a process group"),
        ([nn.LazyLinear(4)], {}, ValueError, "call the lazy module once"),
        ([nn.ReLU()], {}, ValueError, "depends on no parameter"),
        ([Calls(lambda module, x: None)], {}, ValueError, "stage 0 returns no tensor"),
        ([LINEAR, nn.Linear(5, 4)], {}, ValueError, r"stage 1 \(Linear\), which takes float32 \[3"),
        ([Calls(lambda m, x: m.linear(x) if x.sum() else x)], {}, ValueError, "trace stage 0"),
    ],
)
def test_a_refusal_says_why_and_keeps_the_earlier_job(tmp_path, stages, options, error, message):
    path = tmp_path / "job.json"
    path.write_text("earlier")
    with pytest.raises(error, match=message):
        export_job(stages, path, **{"inputs": X, "microbatches": 2, **options})
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
    assert type(LINEAR.weight) is nn.Parameter


def test_a_module_that_fsdp_has_wrapped_is_refused(job):
    with fake_world(2), pytest.raises(TypeError, match="give the plain module"):
        job([nn.Sequential(fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,))))])


def test_a_group_wider_than_a_rank_of_the_pipeline_is_refused(job):
    with fake_world(8), pytest.raises(ValueError, match=r"over 8 processes, but .* has 4"):
        job([LINEAR, LINEAR], shard=dist.group.WORLD)
