"""Names are users' text, and stay text wherever they go."""

import os
import shutil
import unicodedata
from pathlib import Path

import pytest
from cli_support import ROOMY, backward_graph, figures, load, refusal, report, table, write

AWKWARD = [
    'say "hi"\\',
    "%s%n%d",
    "é漢😀",
    "\x1b[31m\t\x7f\x9b",
    " {padded}, ",
    "# no comment",
    pytest.param("€" * 340, id="long"),
]


def has_controls(text):
    return any(unicodedata.category(c) == "Cc" for c in text.replace("\n", ""))


@pytest.mark.parametrize("text", AWKWARD)
def test_files_and_json_keep_a_name_exactly(text):
    names = [text, f"{text}r", f"{text}w", f"{text}x"]
    write("graph.json", backward_graph(names, group=text) | {"name": text})
    outputs = ["-o", "plan.json", "--order", "order.txt", "--trace", "trace.json"]
    result = report("schedule", "graph.json", *ROOMY, *outputs)
    assert result["name"] == result["limiting_group"] == text
    assert result["most_exposed"][0]["name"] == names[1]
    order = [names[k] for k in (0, 1, 3, 2)]
    assert load("plan.json")["order"] == order
    assert Path("order.txt").read_bytes().decode().split("\n") == [*order, ""]
    assert {text, names[1]} <= {event["name"] for event in load("trace.json")["traceEvents"]}
    assert [entry["name"] for entry in report("estimate", "plan.json")["nodes"]] == names
    assert figures(report("check", "plan.json", "order.txt")) == (70, 20, 260)


@pytest.mark.parametrize("text", AWKWARD)
def test_tables_and_messages_cannot_drive_the_terminal(text):
    write("graph.json", backward_graph((f"{text}d", text, "wait", f"{text}x"), group=text))
    shown = "".join("?" if has_controls(c) else c for c in text)[:30]
    for output in (
        table("schedule", "graph.json"),
        table("estimate", "graph.json"),
        refusal("schedule", "graph.json", "--memory-limit", "1"),
    ):
        assert shown in output
        assert not has_controls(output)


def test_bytes_that_are_not_utf8_do_not_reach_the_output():
    path = os.fsdecode(b"caf\xe9.json")
    shutil.copy("graph.json", path)
    assert table("schedule", path).startswith("caf?.json: 6 nodes")
    Path("order.txt").write_bytes(b"dw\nr\xe9duire\n")
    assert "unknown node 'r?duire'" in refusal("check", "graph.json", "order.txt")
