import json
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from cli_support import (
    BINARY,
    EXAMPLE,
    HANG_S,
    backward_graph,
    folder_contents,
    refusal,
    run,
    table,
    write,
)


@pytest.fixture(autouse=True)
def _an_earlier_plan(_work_beside_a_graph):
    Path("plan.json").write_text("an earlier plan")


def test_success_leaves_the_outputs_and_nothing_else():
    table("schedule", "graph.json", "-o", "plan.json", "--order", "order", "--trace", "trace")
    assert set(map(str, folder_contents())) == {"graph.json", "plan.json", "order", "trace"}
    assert json.loads(Path("plan.json").read_text())["step_us"] == 100


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent/trace.json", "No such file"),
        (".", "Is a directory"),
        ("graph.json/trace.json", "Not a directory"),
        pytest.param("n" * 300, "too long", id="long"),
        ("/dev/full", "No space left"),
        ("./graph.json", "would overwrite the input"),
        ("./plan.json", "two outputs"),
        ("./order.txt", "two outputs"),
    ],
)
def test_one_bad_output_stops_them_all(path, cause):
    outputs = ["-o", "plan.json", "--order", "order.txt", "--trace", path]
    message = refusal("schedule", "graph.json", *outputs)
    assert message.startswith(f"dovetail: {path}: ")
    assert cause in message


def test_a_missing_folder_is_found_before_the_graph_is_read():
    assert "absent/plan" in refusal("schedule", "no-graph.json", "-o", "absent/plan")


@pytest.mark.parametrize("kind", ["device", "network"])
def test_a_hardware_file_is_not_overwritten(kind):
    path = write("mine.json", json.loads(table("devices", "--json"))[f"{kind}s"][0])
    assert "overwrite the input" in refusal("schedule", "graph.json", f"--{kind}", path, "-o", path)


def test_a_write_that_fails_halfway_leaves_nothing():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    outputs = ["-o", "plan.json", "--order", "order.txt"]
    message = refusal("schedule", EXAMPLE, "--effort", "0", *outputs, preexec_fn=limit_file_size)
    assert "plan.json: cannot write: File too large" in message


def test_being_killed_while_writing_leaves_nothing():
    os.mkfifo("pipe")  # has no reader, so the command stops there with the plan half done
    before = folder_contents()
    process = subprocess.Popen(
        [BINARY, "schedule", "graph.json", "-o", "plan.json", "--trace=pipe"]
    )
    try:
        while not any(path.stat().st_size for path in Path().glob(".dovetail-*")):
            assert process.poll() is None
            time.sleep(0.005)
        process.terminate()
        assert process.wait(HANG_S) == -signal.SIGTERM
    finally:
        process.kill()
    assert folder_contents() == before


def test_a_closed_pipe_leaves_nothing():
    before = folder_contents()
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = run(
        "schedule", "graph.json", "-o", "plan.json", "--order=/dev/stdout", stdout=write_end
    )
    os.close(write_end)
    assert result.returncode == -signal.SIGPIPE
    assert folder_contents() == before


def test_an_order_on_redirected_standard_output_precedes_the_table():
    with Path("log.txt").open("w") as log:
        table("schedule", "graph.json", "--order", "/dev/stdout", stdout=log)
    assert Path("log.txt").read_text() == "dw\nreduce\nwait\ndx\n" + table("schedule", "graph.json")


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_full_standard_output_is_a_failure(form):
    with Path("/dev/full").open("w") as full:
        result = run("estimate", "graph.json", *form, stdout=full)
    assert result.returncode == 1
    assert "standard output: cannot write" in result.stderr


def test_a_name_with_a_line_break_cannot_go_in_an_order_file():
    write("graph.json", backward_graph(names=("d\nw", "reduce", "wait", "dx")))
    assert "line break" in refusal("schedule", "graph.json", "-o", "plan.json", "--order", "o")
