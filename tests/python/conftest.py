import gc
import gzip
import json
import logging
import os
import subprocess
from pathlib import Path

import pytest


def _make_pytorch_quick():
    """PyTorch reads these when it is imported, here and in each process that a test starts."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Scalar kernels compile several times faster, and need no trial of each instruction set.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    compiler = str(Path(__file__).with_name("compiler") / "clang++")
    trial = [compiler, "-shared", "-fopenmp", "-include", "omp.h", "-xc++", "-o", os.devnull, "-"]
    if subprocess.run(trial, input=b"", capture_output=True).returncode == 0:
        os.environ.setdefault("CXX", compiler)
    # Importing and tracing make millions of objects, which each collection would visit.
    gc.set_threshold(100_000)


_make_pytorch_quick()


class Exported:
    """A graph file, with its nodes at hand by name."""

    def __init__(self, path):
        data = path.read_bytes()
        self.document = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)
        self.nodes = self.document["nodes"]

    def __getitem__(self, name):
        return {node["name"]: node for node in self.nodes}[name]

    def with_op(self, op):
        return [node for node in self.nodes if node["op"] == op]

    def output(self, name):
        (only,) = self[name]["outputs"]
        return only

    def after(self):
        return {node["name"]: node["after"] for node in self.nodes if "after" in node}

    def kept(self):
        return [node["name"] for node in self.nodes if node.get("keep")]


@pytest.fixture
def load():
    return Exported


@pytest.fixture
def export(tmp_path):
    """Export a graph and read it back."""
    import dovetail.torch

    def run(graph, **options):
        dovetail.torch.export(graph, tmp_path / "graph.json", **options)
        return Exported(tmp_path / "graph.json")

    return run


@pytest.fixture
def trace(export):
    """Trace a function with make_fx, export it and read it back."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def run(function, *inputs, mode="fake", **options):
        return export(make_fx(function, tracing_mode=mode)(*inputs), **options)

    return run


@pytest.fixture
def uncached_compiler(monkeypatch, caplog):
    """torch.compile compiles anew, and `caplog` gets what enable() logs."""
    import torch
    from torch._inductor import config

    import dovetail.torch

    monkeypatch.setenv("DOVETAIL_DB", "none")
    caplog.set_level(logging.INFO, "dovetail")
    torch.compiler.reset()
    options = {"compile_threads": 1, "cpp.vec_isa_ok": False, "fx_graph_cache": False}
    with config.patch(options), torch._functorch.config.patch(enable_autograd_cache=False):
        yield
        dovetail.torch.disable()


@pytest.fixture
def world():
    """The name of a fake process group of 16 ranks, in which this is rank 0."""
    import torch.distributed as dist

    dist.init_process_group("fake", rank=0, world_size=16)
    yield dist.group.WORLD.group_name
    if dist.is_initialized():
        dist.destroy_process_group()
