import gzip
import json
from pathlib import Path

import pytest
from cli_support import OVERLAPPED, backward_graph, refusal, report, write, write_order


def message_of_every_command():
    """Each command refuses graph.json in the same words, and keeps an existing output."""
    Path("plan.json").write_text("an earlier plan")
    messages = {
        refusal("schedule", "graph.json", "-o", "plan.json", "--order", "o", "--trace", "t"),
        refusal("estimate", "graph.json", "--json"),
        refusal("check", "graph.json", write_order(*OVERLAPPED), "--trace", "t"),
    }
    assert len(messages) == 1
    message = messages.pop()
    assert message.startswith("dovetail: graph.json: ")
    return message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"after": ["wait"]}, "'dw' -> 'reduce' -> 'wait' -> 'dw'"),
        ({"inputs": ["gard"]}, "unknown node 'gard'"),
        ({"group": "tp"}, "unknown group 'tp'"),
        ({"outputs": [{"dtype": "float7", "shape": [1]}]}, "unknown dtype 'float7'"),
        ({"outputs": [{"dtype": "int8", "shape": [2**32, 2**32]}]}, "overflows"),
        ({"cost_us": -1}, "negative"),
        ({"cost_us": float("nan")}, "not finite"),
        ({"cost_us": float("inf")}, "not finite"),
        ({"attrs": json.loads("[" * 70 + "]" * 70)}, "deeper than the limit"),
    ],
)
def test_a_bad_node_is_named_with_the_cause(change, cause):
    document = backward_graph()
    document["nodes"][2] |= change
    write("graph.json", document)
    message = message_of_every_command()
    assert "'dw'" in message
    assert cause in message


def test_a_repeated_name():
    write("graph.json", backward_graph(names=("dw", "reduce", "wait", "dw")))
    assert "'dw' is repeated" in message_of_every_command()


def test_costs_that_overflow_together():
    document = backward_graph()
    document["nodes"][2]["cost_us"] = 1e12
    write("graph.json", document)
    assert "node 'reduce': the time overflows" in message_of_every_command()


def test_a_newer_version():
    write("graph.json", backward_graph() | {"version": 2})
    assert "version 2 is newer" in message_of_every_command()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_off_file(pack):
    path = Path("graph.json")
    path.write_bytes(pack(path.read_bytes())[:-4])
    assert "cut off" in message_of_every_command()


def test_a_missing_file():
    Path("graph.json").unlink()
    assert "No such file" in message_of_every_command()


def test_unknown_fields_change_nothing():
    document = backward_graph() | {"exporter": {"nodes": 3}}
    for entry in document["nodes"]:
        entry["stack"] = ["model.py:7"]
        entry["outputs"][0]["device"] = "cuda:0"
    assert report("schedule", write("more.json", document)) == report("schedule", "graph.json")
