"""How train_step stores parameters and their gradients. parameters_worker.py has the cases."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

HERE = Path(__file__).resolve().parent
CASES = [
    "uneven_rows",
    "muon",
    "replicas",
    "tensor_parallel",
    "ties",
    "ties_after_other_steps",
    "experts",
    "unsharded_parameters",
    "refusals",
    "split_by_hand",
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """A case that fails ends the run, so those after it have no outcome."""
    folder = tmp_path_factory.mktemp("parameters")
    environment = {**os.environ, "PYTHONPATH": str(HERE.parents[2] / "python")}
    command = [sys.executable, "-B", HERE / "parameters_worker.py", folder, *CASES]
    subprocess.run(command, env=environment, check=False, timeout=600)
    return lambda case: [path.read_text() for path in sorted(folder.glob(f"{case}.?"))]


def test_one_process(outcomes):
    assert outcomes("alone") == ["passed"]


@pytest.mark.parametrize("case", CASES)
def test_four_ranks(outcomes, case):
    assert outcomes(case) == ["passed"] * 4, "\n".join(outcomes(case)) or "it did not run"
