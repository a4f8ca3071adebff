"""plan(), split() and multiplex() call the library, and must agree with the command."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import dovetail
from dovetail import _locate


@pytest.fixture(autouse=True)
def in_a_copy_of_a_small_job(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "cli/version1/job", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOVETAIL_DB", "none")


def take_outputs():
    paths = list(Path().glob("out*"))
    contents = {path.name: path.read_bytes() for path in paths}
    for path in paths:
        path.unlink()
    return contents


@pytest.mark.parametrize(
    ("words", "options", "file_count"),
    [
        ("plan job.json --trace out.trace", {"trace": Path("out.trace"), "effort": None}, 2),
        ("plan job.json --compare --microbatches 2", {"compare": True, "microbatches": 2}, 1),
        ("plan job.json --fusion false", {"fusion": False, "require_measured": False}, 1),
        ("plan job.json --db absent.db", {"db": "absent.db"}, 1),
        ("split job.json --stage 1 --no-gather", {"stage": 1, "no_gather": True}, 5),
        ("split b1.json --input-gradients dx0", {"input_gradients": ["dx0"]}, 4),
        ("multiplex f1.json b1.json --forward-first", {"forward_first": True}, 1),
    ],
)
def test_json_and_files_equal_the_commands(words, options, file_count, monkeypatch):
    command = [_locate.command_path(), *words.split(), "-o", "out.json", "--json"]
    printed = json.loads(subprocess.check_output(command))
    written = take_outputs()
    assert len(written) == file_count
    monkeypatch.delattr(subprocess, "Popen")
    name, *operands = words.partition(" --")[0].split()
    result = getattr(dovetail, name)(*operands, "out.json", **options)
    assert (result.report if name == "plan" else result) == printed
    assert take_outputs() == written


@pytest.mark.parametrize(
    ("name", "operands", "options", "kind", "words"),
    [
        ("plan", ["absent.json"], {}, dovetail.FileError, "absent.json"),
        ("plan", ["job.json"], {"memory_limit": 1}, dovetail.InfeasibleError, "job.json"),
        ("plan", ["job.json"], {"microbatches": 0}, dovetail.InputError, "--microbatches '0'"),
        ("plan", ["job.json"], {"bucket": True}, dovetail.InputError, "unknown option"),
        ("plan", ["job.json"], {"trace": ""}, dovetail.InputError, "expected a file's name"),
        ("plan", ["job.json"], {"trace": "-"}, dovetail.InputError, "expected a file's name"),
        ("plan", ["job.json"], {"trace": True}, dovetail.InputError, "--trace needs a value"),
        ("split", ["job.json"], {}, dovetail.InputError, "choose one with --stage"),
        ("split", ["b1.json"], {"no_weight": "yes"}, dovetail.InputError, "false or true"),
        ("multiplex", ["f1.json", "absent.json"], {}, dovetail.FileError, "absent.json"),
    ],
)
def test_a_failure_raises_and_writes_nothing(name, operands, options, kind, words):
    with pytest.raises(kind, match=words):
        getattr(dovetail, name)(*operands, "out.json", **options)
    assert not take_outputs()


def test_split_refuses_an_empty_output():
    with pytest.raises(dovetail.InputError, match="expected a file's name"):
        dovetail.split("b1.json", "")


def test_only_a_database_that_was_named_is_missed(monkeypatch):
    monkeypatch.setenv("DOVETAIL_DB", "absent.db")
    assert "--db" not in str(dovetail.plan("job.json").report["notes"])
    assert "--db" in str(dovetail.plan("job.json", db="absent.db").report["notes"])


def test_plan_reads_a_database_that_python_has_locked():
    with closing(sqlite3.connect("costs.db")) as connection:
        want = dovetail.plan("job.json", db="costs.db")
        connection.execute("BEGIN IMMEDIATE")
        assert dovetail.plan("job.json", db="costs.db") == want


def test_plan_takes_the_option_to_recompute():
    command = [_locate.command_path(), "plan", "job.json", "--recompute", "--json"]
    wanted = json.loads(subprocess.check_output(command))
    assert dovetail.plan("job.json", recompute=True).report == wanted
    assert wanted != dovetail.plan("job.json").report
