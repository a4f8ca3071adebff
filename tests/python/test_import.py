"""The package on a machine without PyTorch."""

import subprocess
import sys
from pathlib import Path


def run_without_site_packages(code):
    return subprocess.run(
        [sys.executable, "-B", "-E", "-S", "-c", code],
        cwd=Path(__file__).parents[2] / "python",
        capture_output=True,
        text=True,
    )


def test_dovetail_imports_without_torch():
    result = run_without_site_packages("import dovetail")
    assert (result.returncode, result.stderr) == (0, "")


def test_dovetail_torch_says_what_is_missing():
    result = run_without_site_packages("import dovetail.torch")
    assert "ModuleNotFoundError: dovetail.torch needs PyTorch" in result.stderr
