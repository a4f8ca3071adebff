"""Nothing that a file holds is dropped, and nothing is assumed, in silence."""

import gzip
import json
import os
import pty
import sqlite3
from contextlib import closing

import pytest
from cli_support import refusal, report, run, table, write
from costs_support import Trace, columns, load, query
from import_support import LOG, MATMULS, imported, save


@pytest.fixture(autouse=True)
def _use_a_database_here(monkeypatch):
    monkeypatch.setenv("DOVETAIL_DB", "costs.db")


def test_time_that_no_operator_owns_is_in_the_total():
    trace = Trace().matmul(0, 10).matmul(100, 30, operator="").all_reduce(200, 900)
    (line,), _ = imported(trace.save("t.json"))
    assert line["notes"][0].startswith("at least 70% of the compute time gives no costs")
    top = report("costs", "top")["top"]
    assert columns(top, "name total_us percent") == [("(no operator)", 30, 75), ("aten.mm", 10, 25)]


def test_a_trace_without_kernels_says_so_and_makes_no_run():
    trace = Trace().matmul(0, 10)
    del trace.events[1:]
    (line,), errors = imported(trace.save("t.json"))
    assert "no kernels were recorded" in errors
    assert (line["run"], report("costs", "runs")["runs"]) == (None, [])


def test_merged_traces_say_why_they_give_no_costs():
    trace = Trace().matmul(0, 10)
    trace.events += [{**event, "pid": 2} for event in trace.events]
    assert "share correlation ids" in imported(trace.save("t.json"))[1]


def test_a_collective_without_a_size_is_mentioned():
    trace = Trace().call("nccl:all_reduce", {}, "nccl", 9, 0, 5)
    assert "all of the collectives have no recorded size" in table("import", trace.save("t.json"))


def test_a_library_that_only_its_calls_show_is_no_compute():
    for rank, time_us in enumerate([100, 400]):
        trace = Trace(rank).matmul(0, time_us).all_reduce(time_us, 410)
        trace.events[-1]["name"] = "ring_step"
        load(trace.save(f"a-rank{rank}.json"))
    ranks = report("costs", "stragglers")["ranks"]
    assert columns(ranks, "rank compute_us late_us") == [(1, 400, 300), (0, 100, 0)]


def test_processes_without_ranks_have_a_straggler():
    kernels = [(1, 9, 0, 7 << 24, 1), (6, 9, 1, 8 << 24, 1)]
    with closing(sqlite3.connect("report.sqlite")) as export, export:
        export.executescript(
            "CREATE TABLE StringIds (id, value);"
            "INSERT INTO StringIds VALUES (1, 'ncclDevKernel_AllReduce');"
            "CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId);"
            "CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL"
            " (start, end, deviceId, globalPid, shortName, correlationId)"
        )
        for start, end, device, process, name in kernels:
            row = 1000 * start, 1000 * end, device, process, name
            export.execute("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (?,?,?,?,?,1)", row)
            export.execute("INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (1,2,?,1)", [process])
    imported("report.sqlite")
    found = report("costs", "stragglers")
    assert columns(found["ranks"], "rank late_us")[0] == (None, 5)
    assert found["notes"] == ["In run 'report', the others wait for process 8 on device 1."]


@pytest.mark.parametrize("kind", ["log", "trace"])
def test_the_flag_wins_over_a_placeholder_but_not_over_a_name(kind):
    def file_on(device):
        if kind == "log":
            return save("a.log", LOG.replace("Big GPU", device))
        return Trace(device=device).matmul(0, 5).save("t.json")

    load(file_on("AMD Radeon Graphics"), "--device", "MI300X")
    assert query("SELECT device FROM ranks") == [("MI300X",)]
    assert "names no model" in imported(file_on("NVIDIA Graphics Device"))[1]
    assert "--device is not used" in imported(file_on("Big GPU"), "--device", "MI300X")[1]
    load(file_on("NVIDIA H100 80GB HBM3"), "--device", "H100")


def test_all_commands_take_the_same_names_for_a_device():
    load(Trace().matmul(0, 5).save("a.json"))
    load(Trace(device="H100").matmul(0, 6).save("b.json"))
    load(Trace(device="Acme Z100 PCIe").matmul(0, 7).save("c.json"))
    for name, total_us in (("H100-SXM", 11), ("z100", 7)):
        assert report("costs", "top", "--device", name)["top"][0]["total_us"] == total_us
        assert report("costs", "get", "aten.mm", "--device", name)["costs"]
        assert report("costs", "diff", name, "a")["changes"]
    rows = save("rows.csv", "dtype,m,n,k\nfp32,64,16,32\n")
    assert report("costs", "predict", rows, "--device", "z100")["rows"][0]["estimate_us"] == 7
    assert "unknown device 'Z10'" in refusal("costs", "predict", rows, "--device", "Z10")


def test_skipped_columns_and_the_defaults_in_their_place_are_named():
    path = save(
        "a.csv", "device,dtype,heads,seq,head_dim,Mask,split,time_us\nX,bf16,8,64,64,1,a,9\n"
    )
    (line,), errors = imported(path)
    assert errors.endswith("not understood, and change nothing: Mask.\n")
    assert line["notes"][1].endswith("batch is 1, kv_heads is heads, causal is 0.")
    assert len(report("costs", "predict", path)["notes"]) == 2


def test_a_device_s_file_of_any_name_is_found_beside_a_table():
    save("in/runs.csv", "model,device,gpus,global_batch,seq_len,step_s\nllama3-8b,ours,8,8,512,1\n")
    save("in/more.csv", "model,device,gpus,global_batch,seq_len,step_s\nllama3-8b,H100,8,8,512,1\n")
    write("in/ours", {"format": "dovetail-device", "version": 1, "base": "H100"})
    save("in/H100", LOG)
    load("in/runs.csv", "in/more.csv")
    stored = query("SELECT device FROM training_runs")
    assert sorted(stored) == [(os.path.realpath("in/ours"),), ("H100",)]


def test_a_trace_is_no_graph():
    path = Trace().matmul(0, 5).save("t.json")
    for command in ("schedule", "estimate", "check"):
        message = refusal(command, path)
        assert "'dovetail explain'" in message
        assert "'dovetail import'" in message


@pytest.mark.parametrize(
    ("command", "start", "repeated"),
    [
        ("import", '{"traceEvents":[', '{"ph":"i","name":"' + "x" * 200 + '"},'),
        ("pipeline --ranks 2 --layers", "forward_us,backward_us\n", " " * 200 + "\n"),
    ],
    ids=["events", "blank lines"],
)
def test_a_small_gzip_of_endless_text_is_refused(command, start, repeated):
    member = gzip.compress(repeated.encode() * 20_000)
    path = save("endless.gz", gzip.compress(start.encode()) + member * 100)
    assert "limit of 100 times its size" in refusal(*command.split(), path)


@pytest.mark.parametrize("form", ["--csv", "--json"])
def test_no_form_of_output_sends_control_characters_to_a_terminal(form):
    load(save("a.csv", MATMULS.replace("X1", "X\x1b[2J\x7f\x9b")))
    terminal, other_end = pty.openpty()
    run("costs", "runs", form, stdout=other_end)
    shown = os.read(terminal, 4096).decode()
    os.close(terminal)
    os.close(other_end)
    assert not set(shown) & set("\x1b\x7f\x9b")
    if form == "--json":
        assert json.loads(shown)["runs"][0]["devices"] == "X\x1b[2J\x7f\x9b"
    else:
        assert "X?[2J??" in shown
