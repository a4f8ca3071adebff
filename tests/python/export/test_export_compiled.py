"""Graphs as torch.compile hands them over, and the example."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils.checkpoint import checkpoint

c10d = torch.ops._c10d_functional
ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    torch.compiler.reset()


@pytest.fixture
def recorder(export):
    """A compile backend that exports each graph, and the list that it fills."""
    graphs = []

    def record(module, example_inputs):
        graphs.append(export(module))
        return make_boxed_func(module)

    return aot_autograd(fw_compiler=record, bw_compiler=record), graphs


def test_backward_graph_may_free_activations_but_not_weights(recorder):
    backend, graphs = recorder
    weight = torch.nn.Parameter(torch.ones(4))
    step = torch.compile(lambda x: (x.exp() * weight).relu(), backend=backend)
    step(torch.ones(4, requires_grad=True)).sum().backward()
    forward, backward = graphs
    assert forward.kept() == ["primals_1", "primals_2"]
    assert backward.kept() == ["primals_2"]
    assert {"exp", "tangents_1"} <= {node["name"] for node in backward.with_op("input")}


def test_exporting_causes_no_recompilation(recorder):
    backend, graphs = recorder
    step = torch.compile(lambda x: x.t().reshape(-1).sin(), backend=backend, dynamic=True)
    for rows in (5, 6, 7):
        step(torch.ones(rows, 3))
    (graph,) = graphs
    assert graph.output("sin")["shape"] == [15]


def test_checkpointed_dropout_has_its_shapes(recorder):
    backend, graphs = recorder

    def layer(x):
        return torch.nn.functional.dropout(x.sin()).sin()

    step = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), backend=backend)
    step(torch.ones(4, requires_grad=True)).sum().backward()
    forward, backward = graphs
    dropout = [{"dtype": "float32", "shape": [4]}, {"dtype": "bool", "shape": [4]}]
    assert forward["run_and_save_rng_state"]["outputs"][1:] == dropout
    assert backward["run_with_rng_state"]["outputs"] == dropout


def test_inductor_post_grad_graph(export, world):
    graphs = []

    class Exported(Exception):
        """Stops the compiler before it needs a C++ toolchain."""

    def post_pass(graph):
        graphs.append(export(graph))
        raise Exported

    def step(x, shard, count):
        weight = c10d.wait_tensor(c10d.all_gather_into_tensor(shard, 16, world))
        y = torch.nn.functional.dropout(x.view(6, 32) @ weight) * count
        count.add_(1)
        return y

    compiled = torch.compile(step, options={"post_grad_custom_post_pass": post_pass})
    with pytest.raises(Exception, match="Exported"):
        compiled(torch.ones(2, 3, 32), torch.ones(2, 8), torch.ones(1))
    (graph,) = graphs
    (reshape,) = graph.with_op("aten.reshape.default")
    (update,) = graph.with_op("aten.copy_.default")
    assert reshape["outputs"][0]["view_of"] == reshape["inputs"][0]
    assert graph.output("wait_tensor")["view_of"] == "all_gather_into_tensor"
    assert update["after"] == graph.document["outputs"]  # the product that reads the old count


def test_example_script_reproduces_the_example_graph(tmp_path, load):
    path = tmp_path / "example.json.gz"
    script = ROOT / "examples" / "export_transformer.py"
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    subprocess.run([sys.executable, script, path], env=environment, check=True)
    graph = load(path)

    def count(collective, group):
        nodes = graph.with_op(f"_c10d_functional.{collective}.default")
        return sum(node["group"] == group for node in nodes)

    weights = 4 * 9 + 3
    assert count("all_gather_into_tensor", "mesh_dp") == 2 * weights - 1  # the embedding: once
    assert count("reduce_scatter_tensor", "mesh_dp") == weights
    assert count("all_gather_into_tensor", "mesh_tp") == 2 * (4 * 2 + 1)
    if torch.__version__.startswith("2.14."):  # other versions may decompose differently
        committed = script.with_name("transformer_fsdp_tp.json.gz")
        assert gzip.decompress(path.read_bytes()) == gzip.decompress(committed.read_bytes())
