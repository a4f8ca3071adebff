"""Released files must open in every later release: never regenerate those in version1/.

In the graph's own order nothing overlaps: 40 + 12.5 + 20.25 + 10 + 1 = 83.75 us. In the plan's,
"norm" hides behind "gather": 71.25 us. "log" is a fence, so it cannot hide behind "sum".
Both peak at "y": 32 (shards) + 512 (gather) + 64 (norm) + 256 (y) = 864 bytes.
"""

from pathlib import Path

import pytest
from cli_support import figures, report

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
