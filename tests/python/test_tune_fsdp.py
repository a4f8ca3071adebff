"""dovetail.torch.tune_fsdp() on two gloo ranks. tune_fsdp_worker.py holds the cases."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import dovetail
from dovetail.torch import FsdpSettings, tune_fsdp

HERE = Path(__file__).resolve().parent
FAILURES = {
    "plain": "Rank 1 reports: Tanh is not the root of a model that fully_shard has wrapped",
    "layer": "is not the root of a model that fully_shard has wrapped",
    "limit": "no settings meet the memory limit of 1.00 KiB: the step needs",
    "bad limit": "'plenty'",
    "limits": "rank 0 has memory_limit=1GiB, but rank 1 has memory_limit=2GiB",
    "skips": "run_step skips 'layers.0' in microbatch 1",
    "one skips": "'layers.0' in microbatch 1, but rank 1 runs the forward of 'layers.1'",
    "no backward": "run_step has no backward",
    "no call": "run_step never calls the model",
    "two forwards": "must follow each forward of the model with its backward",
    "optimizer": "run_step steps an optimizer",
    "microbatches": "rank 0 ends the step, but rank 1 runs the forward of the root in microbatch 3",
    "raises": "Rank 0 reports: ZeroDivisionError",
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune_fsdp")
    environment = {**os.environ, "PYTHONPATH": str(HERE.parents[1] / "python")}
    command = [sys.executable, HERE / "tune_fsdp_worker.py", folder]
    subprocess.run(command, env=environment, check=True, timeout=600)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


# By default each of 3 microbatches gathers the root once, and any other unit twice.
@pytest.mark.parametrize(
    ("model", "steps", "units", "gathers"), [("plain", 20, 4, 7), ("titan", 3, 5, 10)]
)
def test_steps_are_the_same_with_one_gather_for_each_unit(ranks, model, steps, units, gathers):
    for untuned, tuned in (rank[model] for rank in ranks):
        assert tuned["seen"] == untuned["seen"]
        assert (untuned["gathers"], tuned["gathers"]) == (steps * 3 * gathers, steps * units)
        assert tuned["growth_bytes"] == 0
        assert tuned["settings"] == ranks[0][model][1]["settings"]
        assert FsdpSettings(**tuned["settings"]).gain > 1


@pytest.mark.parametrize("case", ["irregular", "swapped"])
def test_no_loop_sees_stale_weights(ranks, case):
    for untuned, tuned in (rank[case] for rank in ranks):
        assert tuned == untuned


def test_saved_and_pasted_settings_do_the_same(ranks):
    for rank in ranks:
        defaults, applied, pasted = rank["reused"].values()
        assert applied == pasted
        # Two units are gathered once a step, one again in each backward, one in each forward.
        assert applied == [defaults[0], 2 * (2 + 4 + 3)]


def test_the_peak_grows_no_more_than_predicted(ranks):
    for rank in ranks:
        settings = FsdpSettings(**rank["limited"]["settings"])
        before, after = rank["limited"]["measured"]
        assert settings.gain > 1
        assert settings.peak_bytes <= 1.1 * settings.default_peak_bytes
        assert after - before <= settings.peak_bytes * 1.02 - settings.default_peak_bytes


@pytest.mark.parametrize("case", FAILURES)
def test_all_ranks_raise_the_same(ranks, case):
    first, second = (rank["failures"]["messages"][case] for rank in ranks)
    assert first == second
    assert first[0] == {"limit": "InfeasibleError", "raises": "RuntimeError"}.get(
        case, "InputError"
    )
    assert first[1].startswith("dovetail cannot tune FSDP2. ")
    assert FAILURES[case] in first[1]


def test_failures_leave_the_model_as_it_was(ranks):
    for rank in ranks:
        assert rank["failures"]["afterwards"] == rank["failures"]["untouched"]


def test_without_a_job_it_asks_for_fully_shard():
    with pytest.raises(dovetail.InputError, match="call fully_shard on its layers"):
        tune_fsdp(torch.nn.Linear(2, 2), lambda: None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "[", "not FSDP2's settings"),
        ("dovetail-fsdp", "dovetail-graph", '"format" is not'),
        ('"version": 1', '"version": 2', 'only "version" 1'),
        ('"microbatches": 4', '"microbatches": "4"', "microbatches must be a whole number"),
        ("true", '"yes"', "unit 'a': reshard_after_forward must be true or false"),
        ("[]", '["b"]', "unit 'a': forward_prefetch must be a list of the units' names"),
        ("backward_prefetch", "prefetch", "unit 'a' must have"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, old, new, message):
    unit = {"reshard_after_forward": True, "reshard_after_backward": False}
    settings = FsdpSettings(
        {"a": unit | {"forward_prefetch": [], "backward_prefetch": ["a"]}}, 4, 10, 20, 30, 40
    )
    path = tmp_path / "settings.json"
    settings.save(path)
    assert FsdpSettings.load(path) == settings
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(dovetail.InputError, match=rf"settings\.json: .*{message}"):
        FsdpSettings.load(path)
