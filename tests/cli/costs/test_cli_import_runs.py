"""Measured training runs in the database, and the migration of a database of version 1."""

import gzip
import json
from pathlib import Path

import costs_support
import pytest
from cli_support import EXAMPLE, ROOT, refusal, report, rows, table, write
from import_support import DB, MATMULS, imported, query, save

HEADER = "model,device,gpus,tp,seq_len,global_batch,step_s,peak_gib,peak_kind\n"
FIRST = "llama3-8b,A100,8,1,2048,16,1.5,40.25,reserved\n"
SECOND = "llama3-70b,A100,64,8,4096,64,12,,\n"
RUNS = HEADER + FIRST + SECOND
FIGURES = "SELECT model, settings ->> 'tp', step_s, peak_gib, peak_kind FROM training_runs"
STORED = [("llama3-8b", 1, 1.5, 40.25, "reserved"), ("llama3-70b", 8, 12, None, None)]
VERSION_1 = ROOT / "tests/cli/version1"


def test_runs_are_stored_reported_and_listed():
    (line,), warnings = imported(save("runs.csv", RUNS))
    assert (line["format"], line["training_runs"], line["new"]) == ("training-runs", 2, True)
    assert (line["operators"], line["collectives"], warnings) == (0, 0, "")
    assert costs_support.query(FIGURES, *DB) == STORED
    settings = json.loads(query("SELECT settings FROM training_runs")[0][0])
    assert (settings["layers"], settings["gated"], settings["device"]) == (32, True, "A100")
    (listed,) = report("costs", "runs", *DB)["runs"]
    assert (listed["name"], listed["devices"], listed["training_runs"]) == ("runs", "A100", 2)
    assert report("costs", "runs", "runs", *DB)["recordings"][0]["training_runs"] == 2
    assert rows(table("import", "runs.csv", "--db", "other.db"))[1:] == [
        "runs.csv training-runs A100 0 0 runs yes",
        "",
        "runs.csv holds 2 training runs, which 'dovetail predict' learns from.",
        "Added 2 measurements from 1 file to other.db.",
    ]


def test_the_same_runs_are_known_however_they_are_saved():
    imported(save("runs.csv", RUNS))
    text = "Our runs\n" + (HEADER.upper() + SECOND + "\n" + FIRST).replace(",", ";")
    for name, contents in ("a.txt", text.encode("utf-16")), ("b", gzip.compress(text.encode())):
        assert not imported(save(name, contents))[0][0]["new"]
    assert not imported("-", input=RUNS)[0][0]["new"]
    assert imported(save("slower.csv", RUNS.replace("1.5", "1.6")))[0][0]["new"]
    assert imported(save("wider.csv", RUNS.replace("64,8", "64,4")))[0][0]["new"]


def test_runs_are_merged_and_forgotten():
    imported(save("runs.csv", RUNS))
    merge = "costs", "merge", "costs.db", "--db", "all.db"
    assert [rows(table(*merge))[1] for _ in range(2)] == ["costs.db 1 0 2", "costs.db 0 1 0"]
    assert query(FIGURES, "all.db") == STORED
    assert rows(table("costs", "forget", "runs", *DB))[1] == "1 runs 1 2"
    assert query("SELECT * FROM training_samples") == query("SELECT * FROM devices") == []


def test_flags_fill_in_what_a_row_leaves_out():
    flags = "--device", "B200", "--system", "it's ours", "--ranks-per-host", "4", "--run", "june"
    imported(save("runs.csv", RUNS.replace("A100,8", ",8")), *flags)
    hosts = "SELECT run, device, cluster, settings ->> 'gpus_per_host' FROM training_runs"
    assert query(hosts) == [("june", "B200", "it's ours", 4), ("june", "A100", "it's ours", 4)]


@pytest.mark.parametrize(
    ("text", "flags", "warning"),
    [
        (RUNS, ["--device", "B200"], "--device is not used"),
        (RUNS + "llama3-8b,A100,8,1,1024,16,,,\n", [], "no step_s and no peak_gib: 1"),
        (RUNS.replace("A100", "Z9"), [], "some runs cannot be predicted"),
        (RUNS.replace("\n", ",slip\n").replace("slip", "network", 1), [], "network 'slip'"),
        (RUNS.replace("A100,8", "A100,"), [], "are taken to have no data parallelism: 1"),
        (RUNS.replace("global_batch", "samples"), [], "to have pp microbatches a step: 2"),
    ],
)
def test_nothing_is_dropped_in_silence(text, flags, warning):
    assert warning in imported(save("runs.csv", text), *flags)[1]
    assert query(FIGURES) == STORED


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (RUNS.replace("64,8", "64,3"), [], "runs.csv: line 3"),
        (RUNS.replace("64,8", "64,3").replace("1.5", "?"), [], "runs.csv: 2 rows are bad"),
        (RUNS.replace(",12,", ",fast,"), [], "step_s"),
        (RUNS.replace("A100,64", ",64"), [], "line 3: the run names no device"),
        (HEADER + "llama3-8b,A100,8,1,1024,16,,,\n", [], "has a measured step_s or peak_gib"),
        (RUNS.replace("step_s,peak_gib", "seconds,most"), [], "change nothing: seconds, most"),
        (RUNS, ["--hosts", "2"], "--hosts describes collectives"),
    ],
)
def test_a_bad_table_adds_nothing(text, flags, cause):
    imported(save("times.csv", MATMULS))
    assert cause in refusal("import", save("runs.csv", text), *flags, *DB)


def test_runs_leave_other_costs_and_the_default_device_alone():
    imported(save("runs.csv", RUNS))
    assert report("estimate", EXAMPLE, *DB) == report("estimate", EXAMPLE, "--db", "none")


def test_runs_do_not_hide_a_traced_device_of_a_longer_name():
    imported(*costs_support.job("a", [100, 100]), save("runs.csv", RUNS.replace("A100", "H100")))
    assert report("costs", "top", "--device", "H100", *DB)["top"][0]["name"] == "aten.mm"


def test_a_device_s_file_is_kept_by_its_whole_path():
    write("ours.json", {"format": "dovetail-device", "version": 1, "name": "X", "base": "H100"})
    imported(save("runs.csv", RUNS.replace("A100", "ours.json")))
    assert query("SELECT DISTINCT device FROM training_runs") == [(str(Path.cwd() / "ours.json"),)]


@pytest.fixture
def old():
    save("costs.db", gzip.decompress((VERSION_1 / "costs.db.gz").read_bytes()))
    save("runs.csv", RUNS)
    return Path("costs.db").read_bytes()


def test_a_version_1_database_is_read_without_a_change(old):
    assert costs_support.query(FIGURES, *DB) == []
    assert [run["training_runs"] for run in report("costs", "runs", *DB)["runs"]] == [0, 0]
    table("costs", "merge", "costs.db", "--db", "new.db")
    assert query("SELECT count(*) FROM ranks", "new.db") == [(3,)]
    assert not imported(str(VERSION_1 / "all_reduce.log"))[0][0]["new"]
    refusal("costs", "forget", "no such run", *DB)
    refusal("costs", "merge", "new.db", "missing.db", *DB)
    assert Path("costs.db").read_bytes() == old


@pytest.mark.usefixtures("old")
def test_a_migrated_database_keeps_all_and_is_like_a_new_one():
    views = "operators", "collectives", "kernels", "operator_costs", "collective_costs"
    before = [query(f"SELECT * FROM {view}") for view in views]
    imported("runs.csv")
    assert [query(f"SELECT * FROM {view}") for view in views] == before
    assert (query("PRAGMA user_version"), query(FIGURES)) == ([(3,)], STORED)
    table("import", "runs.csv", "--db", "new.db")
    schema = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert query(schema) == query(schema, "new.db")


@pytest.mark.usefixtures("old")
def test_a_migration_keeps_the_user_s_own_tables():
    query("CREATE TABLE training_runs AS SELECT 'mine' AS note")
    query("CREATE TABLE Training_Samples (note)")
    assert costs_support.query("SELECT * FROM training_runs", *DB) == [("mine",)]
    assert "your own 'training_samples'; rename" in refusal("import", "runs.csv", *DB)
    query("ALTER TABLE Training_Samples RENAME TO samples")
    imported("runs.csv")
    assert query("SELECT * FROM training_runs") == [("mine",)]
    assert query("SELECT count(*) FROM training_samples") == [(2,)]
