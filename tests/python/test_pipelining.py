"""dovetail.torch.pipelining on two gloo ranks. pipelining_worker.py holds the cases."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from dovetail.torch import pipelining
from dovetail.torch._base import _version

HERE = Path(__file__).resolve().parent
BINARY = Path(os.environ.get("DOVETAIL", HERE.parents[1] / "build/dovetail")).resolve()
HANG_S = 600
TOLERANCE = 1e-12  # in double precision; only the order of the sums differs
SLEEP_US = 20_000
ACTIVATION_BYTES = 2 * 6 * 8

PLACEMENTS = {
    "single": [0, 1],
    "loop": [0, 1, 0, 1],
    "v": [0, 1, 1, 0],
    "uneven": [1, 1, 0, 1, 0],
    "zbv": [0, 1, 1, 0],
    "whole": [0, 1, 1, 0],
    "view": [0, 1, 1, 0],
    "compiled": [0, 1],
    "fsdp": [0, 0],
    "resharded": [0, 0],
    "ddp": [0, 0],
    "eval": [0, 1, 1, 0],
    "eval first": [0, 1, 1, 0],
    "eval fsdp": [0, 0],
    "afterwards": [0, 1, 1, 0],  # after all the failures below
}
FAILURES = {
    "stage twice": ("ValueError", "stage 2 is on rank 0 and on rank 1"),
    "stage missing": ("ValueError", "hold stages [0, 1], but num_stages is 3"),
    "no stage": ("ValueError", "Rank 1 reports: it has no stage"),
    "stage counts": ("ValueError", "num_stages is 2 on rank 0 but 4 on rank 1"),
    "groups": ("ValueError", "rank 1 takes no part in the pipeline of ranks [0, 1]"),
    "microbatches": ("ValueError", "n_microbatches is 2 on rank 0 but 4 on rank 1"),
    "no microbatch": ("ValueError", "n_microbatches must be a whole number from 1 up"),
    "remainder": ("ValueError", "args does not divide into 4 equal microbatches"),
    "few rows": ("ValueError", "args does not divide into 4 equal microbatches"),
    "no input": ("ValueError", "Rank 0 reports: it has the first stage, so it needs args"),
    "no target": ("ValueError", "Rank 1 reports: it has the last stage, so it needs a target"),
    "no loss": ("ValueError", "Rank 0 reports: every rank needs loss_fn"),
    "not a tensor": ("ValueError", "output 1 of stage 0 must be a tensor, not int"),
    "strided": ("ValueError", "output 0 of stage 0 is not contiguous"),
    "raises": ("RuntimeError", "Rank 1 reports: ZeroDivisionError"),
    "pattern": ("InputError", "zbv needs a V with two stages per rank"),
    "memory": ("InfeasibleError", "no schedule fits in 1 bytes"),
    "late": ("TimeoutError", "waited 0.1 s for the stages of rank 1"),
}


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """A case's result on each rank. All cases run in one go."""
    folder = tmp_path_factory.mktemp("pipelining")
    command = [sys.executable, HERE / "pipelining_worker.py", folder]
    environment = {**os.environ, "PYTHONPATH": str(HERE.parents[1] / "python")}
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as worker:
        try:
            _, complaints = worker.communicate(timeout=HANG_S)
        except subprocess.TimeoutExpired:
            os.killpg(worker.pid, signal.SIGKILL)
            pytest.fail("the ranks hung")
    assert worker.returncode == 0, complaints[-4000:]
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return lambda name: [own[name] for own in results]


@pytest.fixture
def agreed(on_ranks):
    """A case's schedule, which must be the same on both ranks."""

    def result(name):
        first, second = ({**own, "error": None} for own in on_ranks(name))
        assert "raised" not in first, first
        assert first == second
        return first

    return result


def split_stages(result):
    return {int(stage) for stage in re.findall(r"(\d+)[IW]\d", result["csv"])}


def test_stage_to_rank_needs_no_process_group():
    assert pipelining.stage_to_rank(3) == [0, 1, 2]
    assert pipelining.stage_to_rank(3, 2) == [0, 1, 2, 0, 1, 2]
    assert pipelining.stage_to_rank(2, 3, "v") == [0, 1, 1, 0, 0, 1]
    with pytest.raises(ValueError, match="spiral"):
        pipelining.stage_to_rank(2, 2, "spiral")


@pytest.mark.parametrize("name", PLACEMENTS)
def test_gradients_equal_those_of_one_process(on_ranks, agreed, name):
    assert agreed(name)["stage_to_rank"] == PLACEMENTS[name]
    assert max(own["error"] for own in on_ranks(name)) < TOLERANCE


@pytest.mark.parametrize("name", PLACEMENTS)
def test_the_loaded_order_passes_the_validator(agreed, tmp_path, name):
    (tmp_path / "case.json").write_text(json.dumps(agreed(name)["case"]))
    (tmp_path / "order.csv").write_text(agreed(name)["csv"])
    subprocess.run([BINARY, "check", "case.json", "order.csv"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("name", "stages"), [("zbv", {1, 2, 3}), ("fsdp", {1})])
def test_backwards_are_split_where_pytorch_can(agreed, name, stages):
    assert split_stages(agreed(name)) == stages


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("whole", "split_backward is off"),
        ("compiled", "donated_buffer"),
        ("resharded", "W would drop the gradient"),
        ("ddp", "DistributedDataParallel"),
        ("reentrant", "use_reentrant"),
    ],
)
def test_a_backward_that_cannot_split_stays_whole(agreed, name, reason):
    assert reason in agreed(name)["fused"]["1"]
    assert 1 not in split_stages(agreed(name))


def test_an_output_that_is_a_view_is_split_only_where_pytorch_can(agreed):
    if torch.__version__ >= (2, 16):
        assert split_stages(agreed("view")) == {1, 2, 3}
    else:
        assert split_stages(agreed("view")) == {2, 3}
        assert "views" in agreed("view")["fused"]["1"]


def test_measuring_leaves_no_trace(on_ranks):
    for own in on_ranks("state"):
        assert own["after"] == own["before"]


def test_each_time_includes_its_own_work(agreed):
    case = agreed("costs")["case"]
    sleeps = {"forward_us": 1, "backward_input_us": 2, "backward_weight_us": 3, "backward_us": 5}
    for field, count in sleeps.items():
        assert case["stages"][1][field] >= count * SLEEP_US
    assert case["transfer_us"] > 0
    assert agreed("own weight pass")["case"]["stages"][1]["backward_weight_us"] >= SLEEP_US


def test_bytes_are_what_autograd_keeps(agreed):
    first, middle, _, last = agreed("v")["case"]["stages"]
    assert first["activation_bytes"] == 2 * ACTIVATION_BYTES  # the input, and tanh's result
    assert middle["weight_grad_bytes"] == 3 * ACTIVATION_BYTES  # and the product's gradient
    loss = torch.nn.functional.mse_loss(*torch.ones(2, 2, 6, dtype=torch.double))
    loss_bytes = loss.untyped_storage().nbytes()  # before 2.16, that of the unreduced loss
    assert last["activation_bytes"] == 3 * ACTIVATION_BYTES + loss_bytes  # with the target


@pytest.mark.parametrize("name", ["indices", "dtensor"])
def test_later_stages_get_inputs_like_their_real_ones(on_ranks, agreed, name):
    if _version.stages_pass_any_tensor():
        assert len(agreed(name)["case"]["stages"]) == 2
    else:
        assert "must be a plain floating-point tensor" in on_ranks(name)[0]["message"]


def test_loss_kwargs_are_refused_only_where_step_lacks_them(on_ranks, agreed):
    if _version.step_takes_loss_kwargs(pipelining.Schedule):
        assert agreed("loss_kwargs")["stage_to_rank"] == [0, 1]
    else:
        assert "bind them to loss_fn" in on_ranks("loss_kwargs")[0]["message"]


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_raised_on_every_rank(on_ranks, name):
    kind, cause = FAILURES[name]
    first, second = on_ranks(name)
    assert first == second
    assert first["raised"] == kind
    assert cause in first["message"]
