"""predict() calls the library, and must agree with the command."""

import json
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import dovetail
from dovetail import _locate

SMALL = {"layers": 2, "hidden": 256, "ffn": 512, "heads": 4, "vocab": 1024, "seq_len": 128}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOVETAIL_DB", "none")


def printed(*words):
    sizes = [f"--{name}={size}" for name, size in SMALL.items()]
    command = [_locate.command_path(), "predict", *sizes, *words, "--json"]
    return json.loads(subprocess.check_output(command))


def test_one_run_equals_the_commands(monkeypatch):
    wanted = printed("mine", "--tp=2", "--sequence-parallel=0", "--kernels=fused", "--effort=0")
    monkeypatch.delattr(subprocess, "Popen")
    flags = {"tp": 2, "sequence_parallel": False, "kernels": "fused", "effort": 0, "cp": None}
    it = dovetail.predict("mine", **SMALL, **flags)
    assert it.report == wanted
    assert it.low_ns < it.step_ns == round(1000 * wanted["step_us"]) < it.high_ns
    assert (it.fits, it.reserved_bytes) == (True, wanted["reserved_bytes"])


def test_a_job_is_written_for_plan():
    it = dovetail.predict(**SMALL, gpus=2, job=Path("job"))
    assert dovetail.plan(it.report["job"]).report["gpus"] == 2


def test_a_table_is_a_file_or_a_list_of_rows():
    Path("runs.csv").write_text("gpus,tp\n2,\n4,2\n")
    wanted = printed("--table=runs.csv")
    for table in (Path("runs.csv"), [{"gpus": 2}, {"gpus": 4, "tp": 2}]):
        rows = dovetail.predict(table=table, **SMALL)
        assert (rows, rows.notes) == (wanted["rows"], wanted["notes"])
    assert dovetail.predict(table=[]) == []


def test_an_empty_row_is_the_defaults_and_notes_name_rows_by_index():
    (alone,) = dovetail.predict(table=[{}], **SMALL)
    rows = dovetail.predict(table=[{}, {"device": "V100"}, {"device": None}], **SMALL)
    assert rows[0]["predicted_step_s"] == rows[2]["predicted_step_s"] == alone["predicted_step_s"]
    assert any(note.startswith("table[1]: The V100") for note in rows.notes)


def test_a_database_that_this_process_has_locked_is_read_by_the_command():
    Path("matmuls.csv").write_text("device,dtype,m,n,k,time_us\nH100,bf16,64,64,64,3\n")
    database = dovetail.Database("costs.db")
    database.import_files("matmuls.csv")
    wanted = dovetail.predict(**SMALL, tied=False, db=database)
    with closing(sqlite3.connect("costs.db")) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert dovetail.predict(**SMALL, tied=False, db=database) == wanted


def test_db_false_leaves_the_default_database_unread(monkeypatch):
    Path("broken.db").write_text("not a database, though long enough to have a header\n" * 4)
    monkeypatch.setenv("DOVETAIL_DB", "broken.db")
    with pytest.raises(dovetail.Error, match=r"broken\.db"):
        dovetail.predict(**SMALL)
    job = dovetail.predict(**SMALL, db=False, job="job").report["job"]
    assert dovetail.plan(job, db=False).step_ns > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"num_gpus": 2}, "did you mean gpus"),
        ({"tp": 3}, "heads"),
        ({"device": ""}, "device needs a value"),
        ({"job": True}, "--job needs a value"),
        ({"table": [{"tp": 1}, {"tp": 3}]}, r"^table\[1\]: tp 3"),
        ({"table": [{"id": "a\nb", "tp": 3}, {}, {"tp": 5}]}, r"table\[0\]: .*\n  table\[2\]: "),
        ({"model": {"hidden_size": 8}}, "model cannot be a dict; give a name, or save it"),
        ({"table": [{"device": {"base": "H100"}}]}, "device cannot be a dict"),
        ({"table": [{"tp": 1}], "job": "job"}, "does not go with"),
    ],
)
def test_bad_input_raises(flags, words):
    with pytest.raises(dovetail.InputError, match=words):
        dovetail.predict(**SMALL, **flags)


def test_layouts_equal_the_commands():
    flags = ["--gpus=4", "--tp=1,2", "--cp=1", "--top=2", "--memory-limit=1GiB", "--json"]
    sizes = [f"--{name}={size}" for name, size in SMALL.items()]
    wanted = json.loads(subprocess.check_output([_locate.command_path(), "layout", *sizes, *flags]))
    it = dovetail.layout(**SMALL, gpus=4, tp=[1, 2], cp=1, top=2, memory_limit="1GiB")
    assert it.report == wanted
    assert (len(it.layouts), it.fewest_gpus) == (2, None)
