"""A whole language model is split at its layers, and its stages compute what it computes."""

import json
import runpy
import sys
from collections import defaultdict

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from job_support import fake_world
from run_support import ROOT
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.utils import _pytree as pytree

import dovetail
from dovetail.torch import export_job
from dovetail.torch._job import _parts, _stage
from dovetail.torch._job._job import Example, Job
from dovetail.torch._job._trace import Purpose

pytestmark = pytest.mark.filterwarnings("ignore:in stage [0-9]")
CPU = torch.device("cpu")
TOKENS = torch.randint(3, 32, (2, 8), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
ALTERNATING = {
    "sliding_window": 3,
    "layer_types": [f"{k}_attention" for k in ("full", "sliding", "full")],
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


def hugging_face(family, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def job_of(model, stages, loss=None):
    unset = dict.fromkeys(("placement", "shard", "dtype", "gpus", "unknown_size"))
    fixed = {"microbatches": 4, "fusion": False, "ranks_per_host": 8}
    return Job(model, loss=loss, ranks=stages, **unset, **fixed)


def interpret(graph_module, values):
    interpreter = torch.fx.Interpreter(graph_module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(initial_env=values, enable_io_processing=False)
    return interpreter.env


def run(job, example, folder):
    """The loss, and the gradients by the id of the parameter, from the graphs that were written."""
    job.write(folder / "job.json", {})
    passed, forwards, gradients = [example.inputs], [], defaultdict(int)
    for stage in job.stages:
        data = pytree.tree_leaves([example.keywords, example.targets])
        inputs = zip(stage.graphs.inputs, [*stage.tensors().values(), *passed, *data], strict=False)
        forwards.append(interpret(stage.graphs.forward, dict(inputs)))
        passed = [forwards[-1][node] for node in stage.graphs.outputs]
    (loss,), passed = passed, [torch.ones(())]
    for stage, forward in zip(job.stages[::-1], forwards[::-1], strict=True):
        graphs = stage.graphs
        taken = {own: forward[node] for node, own in graphs.saved.items()}
        taken |= {n: t for n, t in zip(graphs.output_gradients, passed, strict=True) if n}
        backward = interpret(graphs.backward, taken)
        for tensor, node in zip(stage.tensors().values(), graphs.gradients, strict=False):
            if node:
                gradients[id(tensor)] += backward[node]
        passed = [node and backward[node].contiguous() for node in stage.input_gradients()]
    return loss, gradients


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Compares a job with the eager model. Its `traces` counts the layers that were traced."""
    traced, trace_stage = [], _parts.trace_stage
    monkeypatch.setattr(_parts, "trace_stage", lambda *a: traced.append(a) or trace_stage(*a))

    def compare(model, stages, loss=None, job=None, tokens=TOKENS, **keywords):
        job, example = job or job_of(model, stages, loss), Example(tokens, tokens, keywords)
        traced.clear()
        job.trace(example, Purpose(device=CPU))
        job.traces = len(traced)
        torch.manual_seed(1)
        got, gradients = run(job, example, tmp_path)
        model.zero_grad()
        torch.manual_seed(1)
        output = model(input_ids=tokens, labels=tokens, use_cache=False, **keywords)
        wanted = output["loss"] if loss is None else loss(output["logits"], tokens)
        wanted.backward()
        torch.testing.assert_close(got, wanted)
        own = {id(p): p.grad for p in model.parameters() if p.grad is not None}
        torch.testing.assert_close(dict(gradients), own, rtol=1e-4, atol=1e-5)
        assert len(job.stages) == stages
        held = {f"{path}.{key}" for path, m in modules_of(job).items() for key in m.state_dict()}
        assert held == model.state_dict().keys()
        return job

    compare.traced = traced
    return compare


def modules_of(job):
    return {path: module for stage in job.stages for path, module in stage.modules().items()}


@pytest.mark.parametrize(
    ("family", "settings", "kinds"),
    [
        ("gemma3_text", {"final_logit_softcapping": 2.0, **ALTERNATING}, 2),
        ("gpt2", {"attn_pdrop": 0, "pad_token_id": None}, 1),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 4}, 1),
        ("mixtral", EXPERTS, 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_stages_give_the_models_loss_and_gradients(check, family, settings, kinds):
    assert check(hugging_face(family, **settings), 2).traces == kinds


def test_modules_keep_their_names_and_tied_ones_are_listed(check):
    model = hugging_face("llama", tie_word_embeddings=True)
    job = check(model, 2)
    assert list(job.stages[0].modules())[:2] == ["model.embed_tokens", "model.layers.0"]
    assert list(job.stages[1].modules())[-3:] == ["model.norm", "model.rotary_emb", "lm_head"]
    assert all(model.get_submodule(path) is module for path, module in modules_of(job).items())
    assert job.ties() == [[(0, "model.embed_tokens.weight"), (1, "lm_head.weight")]]
    assert job.traces == 1


def test_a_tie_within_a_stage_gets_the_sum(check):
    model = Toy()
    model.head.weight = model.embedding.weight
    assert check(model, 1).ties() == []


def test_keywords_reach_every_stage_and_a_loss_takes_the_logits(check):
    padded = (torch.arange(8) < torch.tensor([[8], [5]])).long()
    keywords = {"attention_mask": padded, "position_ids": (torch.arange(8) * 2).expand(2, 8)}
    job = check(hugging_face("llama"), 2, lambda x, y: F.cross_entropy(x.mT, y), **keywords)
    assert [[node.name for node in stage.data_inputs()] for stage in job.stages] == [
        ["input", "attention_mask", "position_ids"],
        ["attention_mask", "position_ids", "target"],
    ]
    assert [len(stage.graphs.outputs) for stage in job.stages] == [1, 1]


def test_later_traces_keep_the_split(check):
    model = Toy()
    job = check(model, 3)
    names = [list(stage.modules()) for stage in job.stages]
    for frozen in (model.embedding, *model.layers[:2]):
        frozen.requires_grad_(False)
    check(model, 3, job=job, tokens=TOKENS[:1, :6])
    job.trace(Example(TOKENS, TOKENS, {}), Purpose(device=CPU, trains=False))
    assert [stage.trained() for stage in job.stages] == [[], [], []]
    assert [list(stage.modules()) for stage in job.stages] == names


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_checkpointed_layers_are_recomputed(check):
    model = hugging_face("llama")
    model.gradient_checkpointing_enable()
    model.model.embed_tokens.requires_grad_(False)  # a hook still asks for its result's gradient
    (stage,) = check(model, 1).stages
    silu = torch.ops.aten.silu.default
    assert len(stage.graphs.backward.graph.find_nodes(op="call_function", target=silu)) == 3


def test_tensor_parallel_layers_are_alike_and_keep_their_collectives(check, tmp_path):
    model = Toy()
    with fake_world(4):
        mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))
        for layer in model.layers:
            style = RowwiseParallel(input_layouts=Replicate())
            parallelize_module(layer, mesh["tp"], {"linear": style})
        job = job_of(model, 2)
        job.trace(Example(TOKENS, TOKENS, {}), Purpose())
        job.write(tmp_path / "job.json", {})
    nodes = [node for stage in job.stages for node in stage.graphs.forward.graph.nodes]
    sums = [node.name for node in nodes if "all_reduce" in str(node.target)]
    assert sums == [f"layers.{k}.all_reduce" for k in range(3)]
    assert len(check.traced) == 1


def test_experts_that_branch_on_their_data_are_named(check):
    with pytest.raises(ValueError, match=r"MixtralExperts branches on its data.* grouped_mm"):
        check(hugging_face("mixtral", experts_implementation="eager", **EXPERTS), 2)


def test_an_auxiliary_loss_is_kept_in_one_stage_and_refused_in_two(check):
    model = hugging_face("mixtral", num_hidden_layers=1, output_router_logits=True, **EXPERTS)
    check(model, 1)
    with pytest.raises(ValueError, match=r"2 stages, since its loss .* \(output_router_logits\)"):
        check(model, 2)
    with pytest.raises(ValueError, match="computes aux_loss, which `loss` would drop"):
        check(model, 1, lambda logits, _: logits.sum())


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.linear = index, nn.Linear(4, 4)

    def forward(self, x, *context):
        return sum(context, self.linear(x))


class Toy(nn.Module):
    """`body` runs the layers."""

    def __init__(self, body=None, layer=Layer, layers=3, vocabulary=32):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(vocabulary, 4)
        self.layers = nn.ModuleList(map(layer, range(layers)))
        self.head, self.body = nn.Linear(4, vocabulary), body or in_turn

    def forward(self, input_ids, labels=None, **_):
        logits = self.head(self.body(self, self.embedding(input_ids)))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def in_turn(model, x, *context, between=lambda x: x):
    for layer in model.layers:
        x = between(layer(x, *context))
    return x


class Scaled(Layer):
    def forward(self, x):
        return self.linear(x) / (self.index + 1)


class Optional(Layer):
    def __init__(self, index):
        super().__init__(index)
        if index == 1:
            self.scale = 3

    def forward(self, x):
        return self.linear(x) * getattr(self, "scale", 1)


def hooked(index):
    layer, scale = Layer(index), 1 + index // 2
    layer.linear.register_forward_hook(lambda _, __, result: result * scale)
    return layer


@pytest.mark.parametrize(("layer", "kinds"), [(Layer, 1), (Scaled, 3), (Optional, 2), (hooked, 2)])
def test_layers_are_alike_only_if_all_that_they_read_is(check, layer, kinds):
    assert check(Toy(layer=layer), 1).traces == kinds


class Penalized(Layer):
    def forward(self, x):
        return self.linear(x), x.square().mean(), x.sin()


def with_penalties(model, x):
    penalties = []
    for layer in model.layers:
        x, penalty, _ = layer(x)
        penalties.append(penalty)
    return x * sum(penalties)


@pytest.mark.parametrize(
    ("body", "layer"),
    [
        (lambda model, x: in_turn(model, x, x), Layer),
        (lambda model, x: in_turn(model, x, torch.rand(4)), Layer),
        (lambda model, x: in_turn(model, x) + x, Layer),
        (with_penalties, Penalized),
    ],
    ids=["embedding to each layer", "random", "embedding to the head", "results"],
)
def test_what_a_stage_cannot_compute_is_passed_along(check, body, layer):
    check(Toy(body, layer), 4)


def without_gradients(model, x):
    with torch.no_grad():
        return in_turn(model, x)


def with_noise(model, x):
    noise = torch.rand(4)
    return in_turn(model, x, noise) * noise


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            lambda m, x: in_turn(m, x, between=torch.tanh),
            "computes an argument of layers.1 between",
        ),
        (lambda m, x: in_turn(m, x, between=torch.relu_), "argument of layers.1 is written to"),
        (lambda m, x: in_turn(m, in_turn(m, x)), "does not call each of its layers once"),
        (lambda m, x: m.layers[0](x), "does not call layers.1"),
        (lambda m, x: in_turn(m, x) + m.layers[0].linear.bias, "uses 'layers.0.linear.bias'"),
        (without_gradients, "under its own autocast, no_grad or checkpoint"),
        (with_noise, "random numbers that are drawn before the layers"),
    ],
    ids=["computes", "writes", "twice", "skips", "borrows", "no_grad", "random"],
)
def test_what_cannot_be_split_is_refused(check, body, cause):
    with pytest.raises(ValueError, match=f"cannot split the model .Toy. into 2 stages.*{cause}"):
        check(Toy(body), 2)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        return x * self.calls.add_(1)


def test_a_buffer_that_is_updated_beside_the_layers_is_refused(check):
    model = Toy(lambda model, x: in_turn(model, model.counter(x)))
    model.counter = Counting()
    with pytest.raises(ValueError, match=r"updates 'counter\.calls' outside its layers"):
        check(model, 2)


def layers_of(path):
    stages = json.loads(path.read_text())["stages"]
    return [sum(name.endswith("up_proj.weight") for name in s["gradients"]) for s in stages]


def test_a_large_head_takes_the_place_of_layers(tmp_path):
    """A layer has 16.8 million weights, and the head as many as four layers, besides its loss."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 512, "vocab_size": 65536}
    with fake_world(4):
        with torch.device("meta"):
            model = hugging_face("llama", num_hidden_layers=12, **sizes)
            tokens = torch.empty(32, 128, dtype=torch.int64)
        group, names = torch.distributed.new_group([0, 1]), []
        path = export_job(
            model,
            tmp_path / "job.json",
            inputs=tokens,
            targets=tokens,
            microbatches=16,
            ranks=2,
            shard=lambda name: names.append(name) or group,
            dtype=torch.bfloat16,
        )
    first, last = layers_of(path)
    assert first + last == 12 and 2 <= last <= 4
    assert names == [name for name, _ in model.named_parameters()]
    assert dovetail.plan(path, effort=0).stage_to_rank == [0, 1]


@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({}, 1),
        ({"ranks": 2, "placement": "v"}, 4),
        ({"stages_per_rank": 3}, 3),
        ({"placement": [0, 1, 0]}, 3),
    ],
)
def test_the_number_of_stages(tmp_path, options, stages):
    example = {"inputs": TOKENS, "targets": TOKENS, "microbatches": 2}
    assert len(layers_of(export_job(Toy(), tmp_path / "job.json", **example | options))) == stages


def test_a_compiled_model_is_split_as_the_plain_one(tmp_path):
    example = {"inputs": TOKENS, "targets": TOKENS, "microbatches": 2, "ranks": 2}
    compiled = torch.compile(Toy(), backend="eager")
    assert len(layers_of(export_job(compiled, tmp_path / "job.json", **example))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 6}, "3 layers, the embedding and the head cannot make 6 stages"),
        ({"stages_per_rank": 0}, "stages_per_rank must be at least 1"),
        ({"placement": [0], "stages_per_rank": 1}, "no stages_per_rank"),
        ({"targets": ()}, "needs its labels as targets"),
        ({"inputs": (TOKENS, TOKENS)}, "one tensor of token ids"),
        ({"keywords": {"use_cache": True}}, "cannot set use_cache"),
    ],
)
def test_bad_arguments_are_named(tmp_path, options, message):
    example = {"inputs": TOKENS, "targets": TOKENS, "microbatches": 2}
    with pytest.raises((TypeError, ValueError), match=message):
        export_job(Toy(), tmp_path / "job.json", **example | options)


def test_equal_stages_of_a_list_are_traced_once(tmp_path, monkeypatch):
    traced, trace_stage = [], _stage.trace_stage
    monkeypatch.setattr(_stage, "trace_stage", lambda *a: traced.append(a) or trace_stage(*a))
    stages = [Layer(0), Layer(1), Layer(2), Scaled(3), Scaled(4), Layer(5)]
    x = torch.randn(2, 4)
    job, example = job_of(stages, 6, F.mse_loss), Example(x, x, {})
    job.trace(example, Purpose(device=CPU))
    assert len(traced) == 5  # the input of the first needs no gradient, and the last has the loss
    loss, gradients = run(job, example, tmp_path)
    wanted = F.mse_loss(nn.Sequential(*stages)(x), x)
    wanted.backward()
    own = {id(p): p.grad for stage in stages for p in stage.parameters()}
    torch.testing.assert_close((loss, dict(gradients)), (wanted, own))


def test_the_example_learns(monkeypatch, capsys):
    pytest.importorskip("transformers")
    launcher = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}
    for name, value in (launcher | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("DOVETAIL_DB", "none")
    monkeypatch.setattr(sys, "argv", ["train_step.py", "--eager"])
    runpy.run_path(str(ROOT / "examples/train_step.py"))
    losses = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 6 and losses == sorted(set(losses), reverse=True)
