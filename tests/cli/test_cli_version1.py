"""Released files must open in every later release: never regenerate those in version1/.

In the graph's own order nothing overlaps: 40 + 12.5 + 20.25 + 10 + 1 = 83.75 us. In the plan's,
"norm" hides behind "gather": 71.25 us. "log" is a fence, so it cannot hide behind "sum".
Both peak at "y": 32 (shards) + 512 (gather) + 64 (norm) + 256 (y) = 864 bytes.
"""

import gzip
import json
from pathlib import Path

import pytest
from cli_support import figures, refusal, report, run, write
from costs_support import job, load, query

FOLDER = Path(__file__).resolve().parent / "version1"


@pytest.mark.parametrize(
    "arguments",
    ["schedule graph.json", "check plan.json", "check graph.json order.txt", "schedule plan.json"],
)
def test_a_version_1_file_gives_its_figures(arguments):
    result = report(*arguments.split(), cwd=FOLDER)
    assert figures(result) == (71.25, 37.5, 864)
    assert (result["original_step_us"], result["original_peak_bytes"]) == (83.75, 864)
    assert (result["name"], result["nodes"], result["collectives"]) == ("first release", 12, 2)


def test_a_version_1_plan_keeps_its_limit():
    assert report("check", "plan.json", cwd=FOLDER)["memory_limit_bytes"] == 1024


def test_a_version_1_job_and_its_plan_give_their_step():
    """One gather, 13 products and one reduction: 10 + 1300 + 30 us."""
    planned = report("plan", str(FOLDER / "job/job.json"), "--costs", "given")
    stored = report("check", str(FOLDER / "job/step.json.gz"))
    assert planned["step_us"] == stored["step_us"] == 1340
    assert planned["gpus"] == len(stored["ranks"]) == 4


def test_a_compact_plan_of_that_job_gives_its_step():
    """It is of version 2 of the job plan's format."""
    for command in ("check", "report"):
        assert (
            report(command, str(FOLDER.with_name("version2") / "step.json.gz"))["step_us"] == 1340
        )


def test_a_version_1_pipeline_and_its_schedules_give_their_figures():
    """On rank 1, F and B run from 1.5 to 7.5 and the next F and I until 12.5. Stage 0's second
    backward follows from 13 to 15."""
    for schedule in ("pipeline.csv", "pipeline_lowered.csv"):
        result = report("check", "pipeline.json", schedule, cwd=FOLDER)
        assert (result["step_us"], result["peak_bytes"]) == (15, 200)
        assert (result["name"], result["memory_limit_bytes"]) == ("first release", 256)


def test_version_1_layers_give_their_figures():
    result = report("pipeline", "--layers", "layers.json", "--ranks", "1", cwd=FOLDER)
    assert (result["step_us"], result["peak_bytes"], result["layers_per_stage"]) == (16, 70, [4])


def test_a_version_1_device_and_network_are_used():
    flags = "--device", "device.json", "--network", "network.json", "--costs", "model"
    result = report("plan", "job/job.json", *flags, cwd=FOLDER)
    assert result["peak_flops_per_s"] == 400 * 10**12
    assert (result["device"], result["network"]) == ("first device", "first network")


@pytest.mark.parametrize("kind", ["device", "network"])
def test_each_field_of_version_1_hardware_is_still_read(kind):
    """Unknown fields are ignored, so only the refusal of a bad value shows that one is known."""
    document = json.loads((FOLDER / f"{kind}.json").read_text())
    for field in document.keys() - {"format", "version"}:
        path = write("bad.json", {**document, field: []})
        assert f'"{field}" must be' in refusal("estimate", "graph.json", f"--{kind}", path)


def test_a_version_1_recording_keeps_its_measurements(monkeypatch):
    """The collector wrote it for the program in tests/collector/stand_in, which sets the times."""
    monkeypatch.setenv("DOVETAIL_DB", "costs.db")
    assert run("import", FOLDER / "recording.cupti").returncode == 0
    assert query("SELECT device, operator, shapes, time_us FROM operators ORDER BY start_ns") == [
        ("Stand-in A", "aten.mm", "[[64,32],[32,8]]", 32),
        ("Stand-in A", "aten.copy_", "[[8],[8]]", 3),
    ]
    assert query("SELECT collective, bytes, time_us FROM collectives ORDER BY start_ns") == [
        ("all_reduce", 1000 * 4, 11),
        ("broadcast", 300 * 2, 12),
        ("send_recv", 100 + 50, 13),
        ("all_gather", 2 * 512, 20),
    ]


def test_a_version_1_database_keeps_its_measurements_and_knows_its_files(monkeypatch):
    """It holds all_reduce.log, and the traces of job("a", [100, 400])."""
    monkeypatch.setenv("DOVETAIL_DB", "costs.db")
    Path("costs.db").write_bytes(gzip.decompress((FOLDER / "costs.db.gz").read_bytes()))
    for _ in range(2):
        assert query("SELECT operator, samples, time_us FROM operator_costs") == [
            ("aten.mm", 6, 250)
        ]
        assert query("SELECT ranks, bytes, time_us FROM collective_costs ORDER BY 1, 2") == [
            (2, 1024, 10),
            (4, 1000000, 50),
            (4, 2000000, 80),
        ]
        assert query("SELECT count(*) FROM ranks") == [(3,)]
        load(*job("a", [100, 400]), str(FOLDER / "all_reduce.log"))
    assert (
        report("costs", "get", "aten.mm", "64x32", "32x16", "--dtype", "float32")["costs"][0][
            "origin"
        ]
        == "measured"
    )
