from collections import defaultdict
from itertools import pairwise

from cli_support import EXAMPLE, OVERLAPPED, ROOMY, load, report, table, write_order


def timelines(path):
    """For "before" and "after": each track's (name, start, end), and the memory's (time, bytes)."""
    events = load(path)["traceEvents"]
    labels = [event for event in events if event["ph"] == "M"]
    processes = {e["pid"]: e["args"]["name"] for e in labels if e["name"] == "process_name"}
    threads = {e["tid"]: e["args"]["name"] for e in labels if e["name"] == "thread_name"}
    found = defaultdict(lambda: defaultdict(list))
    for event in events:
        tracks = found[processes[event["pid"]].split(":")[0]]
        if event["ph"] == "X":
            span = (event["name"], event["ts"], event["ts"] + event["dur"])
            tracks[threads[event["tid"]]].append(span)
        elif event["ph"] == "C":
            tracks[event["name"]].append((event["ts"], event["args"]["bytes"]))
        else:
            assert event["ph"] == "M"
    return found


def test_the_trace_shows_both_timelines():
    table("schedule", "graph.json", *ROOMY, "--trace", "trace.json")
    assert timelines("trace.json") == {
        "before": {
            "compute": [("dw", 0, 20), ("dx", 70, 100)],
            "dp": [("reduce", 20, 70)],
            "stalls": [("reduce", 20, 70)],
            "memory": [(0, 150), (20, 160), (70, 220)],
        },
        "after": {
            "compute": [("dw", 0, 20), ("dx", 20, 50)],
            "dp": [("reduce", 20, 70)],
            "stalls": [("reduce", 50, 70)],
            "memory": [(0, 150), (20, 260), (50, 160)],
        },
    }


def test_check_traces_the_order_that_it_is_given():
    table("schedule", "graph.json", *ROOMY, "--trace", "scheduled.json")
    table("check", "graph.json", write_order(*OVERLAPPED), "--trace", "checked.json.gz")
    assert timelines("checked.json.gz") == timelines("scheduled.json")


def test_the_examples_trace_agrees_with_its_figures():
    result = report("schedule", EXAMPLE, "--memory-limit", "+10%", "--trace", "trace.json")
    found = timelines("trace.json")
    for process, prefix in [("before", "original_"), ("after", "")]:
        tracks = found[process]
        memory = tracks.pop("memory")
        assert all(early[0] < late[0] for early, late in pairwise(memory))
        assert max(size for _, size in memory) == result[f"{prefix}peak_bytes"]
        assert max(spans[-1][2] for spans in tracks.values()) == result[f"{prefix}step_us"]
        for stream in result["streams"]:
            spans = tracks[stream["group"] or "compute"]
            assert sum(end - start for _, start, end in spans) == stream["busy_us"]
        tracks["compute"] = sorted(tracks["compute"] + tracks.pop("stalls"), key=lambda s: s[1])
        for spans in tracks.values():
            assert all(early[2] <= late[1] for early, late in pairwise(spans))
