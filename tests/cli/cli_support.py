"""Runs the command, and builds small graphs whose figures can be worked out by hand."""

import gzip
import json
import os
import subprocess
from decimal import Decimal
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = str(Path(os.environ.get("DOVETAIL", ROOT / "build/dovetail")).resolve())
EXAMPLE = str(ROOT / "examples/transformer_fsdp_tp.json.gz")
HANG_S = 300

REDUCE = "_c10d_functional.reduce_scatter_tensor.default"
WAIT = "_c10d_functional.wait_tensor.default"


def run(*arguments, **options):
    """Output that is not UTF-8 fails the test."""
    options.setdefault("stdout", subprocess.PIPE)
    return subprocess.run(
        [BINARY, *arguments], stderr=subprocess.PIPE, encoding="utf-8", timeout=HANG_S, **options
    )


def table(*arguments, **options):
    result = run(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def rows(text):
    """The lines, without the padding between columns."""
    return [" ".join(line.split()) for line in text.splitlines()]


def report(*arguments, **options):
    return json.loads(table(*arguments, "--json", **options), parse_float=Decimal)


def folder_contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refusal(*arguments, status=1, **options):
    """The message of a command that must fail without printing a result or changing a file."""
    before = folder_contents()
    result = run(*arguments, **options)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert result.stderr.startswith("dovetail: ")
    assert folder_contents() == before
    return result.stderr


def write(name, document):
    Path(name).write_text(json.dumps(document), encoding="utf-8")
    return name


def load(name):
    data = Path(name).read_bytes()
    return json.loads(gzip.decompress(data) if name.endswith(".gz") else data, parse_float=Decimal)


def write_order(*names):
    Path("order.txt").write_text("".join(f"{name}\n" for name in names), encoding="utf-8")
    return "order.txt"


def node(name, op, inputs, size_bytes, **fields):
    tensor = {"dtype": "int8", "shape": [size_bytes]}
    if op == WAIT:
        tensor["view_of"] = inputs[0]
    return {"name": name, "op": op, "inputs": inputs, "outputs": [tensor], **fields}


def graph(nodes, outputs, group="dp"):
    return {
        "format": "dovetail-graph",
        "version": 1,
        "name": "small",
        "groups": {group: {"size": 4, "hosts": 1}},
        "nodes": nodes,
        "outputs": outputs,
    }


def backward_graph(names=("dw", "reduce", "wait", "dx"), group="dp"):
    """As written: 20 + 50 + 30 = 100 us, and 220 bytes at dx (100 + 10 + 10 + 100).

    With dx before the wait: 20 + 50 = 70 us, and 260 bytes, since dw is still being sent.
    """
    dw, reduce, wait, dx = names
    nodes = [
        node("grad", "input", [], 100),
        node("weight", "input", [], 10, keep=True),
        node(dw, "aten.sum.default", ["grad"], 40, cost_us=20),
        node(reduce, REDUCE, [dw], 10, cost_us=50, group=group),
        node(wait, WAIT, [reduce], 10, cost_us=0),
        node(dx, "aten.mul.Tensor", ["grad", "weight"], 100, cost_us=30),
    ]
    return graph(nodes, [wait, dx], group)


OVERLAPPED = ["dw", "reduce", "dx", "wait"]
ROOMY = ["--memory-limit", "260"]


def figures(result):
    return result["step_us"], result["exposed_us"], result["peak_bytes"]
