from pathlib import Path

import pytest
from cli_support import (
    OVERLAPPED,
    ROOMY,
    figures,
    graph,
    load,
    node,
    refusal,
    report,
    rows,
    table,
    write,
    write_order,
)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("dw reduce wait dx", (100, 50, 220)),
        ("dw reduce dx wait", (70, 20, 260)),
        ("dx dw reduce wait", (100, 50, 250)),
        ("grad weight dw reduce dx wait", (70, 20, 260)),
    ],
)
def test_any_valid_order_is_scored(names, wanted):
    result = report("check", "graph.json", write_order(*names.split()))
    assert figures(result) == wanted
    assert (result["original_step_us"], result["lower_bound_us"]) == (100, 70)
    assert result["memory_limit_bytes"] is None


def test_the_table_gives_the_gap_to_the_bound():
    lines = rows(table("check", "graph.json", write_order("dx", "dw", "reduce", "wait")))
    assert lines[0].endswith("The order is valid.")
    assert "peak memory 220 B 250 B" in lines
    assert "lower bound 70.0 us the step is 42.86% above it" in lines


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_order_saved_on_windows_is_read(encoding):
    Path("order.csv").write_bytes('"dw",\r\nreduce,\r\n,\r\ndx,\r\nwait,\r\n'.encode(encoding))
    assert figures(report("check", "graph.json", "order.csv")) == (70, 20, 260)


def test_an_order_may_be_json_or_piped():
    assert report("check", "graph.json", write("o", {"order": OVERLAPPED}))["step_us"] == 70
    assert report("check", "graph.json", "/dev/stdin", input="\n".join(OVERLAPPED))["step_us"] == 70


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("dw reduce wait", "node 'dx' is missing"),
        ("dw reduce wait dx dx", "node 'dx' is repeated"),
        ("reduce dw wait dx", "'reduce' (entry 1) comes before 'dw'"),
        ("dw reduce wait dy", "line 4: unknown node 'dy'"),
    ],
)
def test_an_invalid_order_is_refused(names, cause):
    message = refusal("check", "graph.json", write_order(*names.split()), "--trace", "trace.json")
    assert message.startswith("dovetail: order.txt")
    assert cause in message


def test_the_memory_limit_is_checked():
    order = write_order(*OVERLAPPED)
    assert report("check", "graph.json", order, *ROOMY)["memory_limit_bytes"] == 260
    assert "peak is 260 bytes" in refusal("check", "graph.json", order, "--memory-limit", "259")


def roomy_plan():
    table("schedule", "graph.json", *ROOMY, "-o", "plan.json")
    return "plan.json"


def test_a_plan_stands_alone_or_serves_as_an_order_or_a_graph():
    alone = report("check", roomy_plan())
    assert (figures(alone), alone["memory_limit_bytes"]) == ((70, 20, 260), 260)
    assert report("check", "graph.json", "plan.json") == alone
    assert report("schedule", "plan.json") == report("schedule", "graph.json")


def test_a_plans_figures_are_simulated_anew():
    write("edited.json", load(roomy_plan()) | {"step_us": 1, "peak_bytes": 1})
    assert figures(report("check", "edited.json")) == (70, 20, 260)


def test_a_plans_own_limit_holds_unless_the_flag_is_given():
    write("edited.json", load(roomy_plan()) | {"memory_limit_bytes": 259})
    assert "limit of 259 bytes" in refusal("check", "edited.json")
    assert report("check", "edited.json", "--memory-limit", "300")["memory_limit_bytes"] == 300


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"order": OVERLAPPED[::-1]}, "'wait' (entry 1) comes before 'reduce'"),
        ({"order": None}, '"order" must be a list'),
        ({"version": 2}, "version 2 is newer"),
    ],
)
def test_a_broken_plan_is_refused(change, cause):
    message = refusal("check", write("edited.json", load(roomy_plan()) | change))
    assert "edited.json" in message
    assert cause in message


def test_a_graph_is_not_taken_for_an_order():
    assert "this is a graph" in refusal("check", "graph.json")
    assert "this is a graph" in refusal("check", "graph.json", "graph.json")


def test_an_early_read_of_a_host_copy_is_noted():
    on_host = [{"dtype": "int8", "shape": [1], "bytes": 0}]
    copy = "aten._to_copy.default"
    nodes = [
        node("x", "input", [], 1),
        node("copy", copy, ["x"], 1, outputs=on_host, attrs={"non_blocking": True}),
        node("sync", copy, ["x"], 1, outputs=on_host),
        node("item", "aten._local_scalar_dense.default", ["copy"], 1, outputs=[None]),
    ]
    write("graph.json", graph(nodes, []))
    early = report("check", "graph.json", write_order("copy", "item", "sync"))["notes"]
    safe = report("check", "graph.json", write_order("copy", "sync", "item"))["notes"]
    assert early[:-1] == safe
    assert "'item' now reads the non-blocking copy 'copy'" in early[-1]
