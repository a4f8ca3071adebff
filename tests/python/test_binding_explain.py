"""dovetail.explain()."""

import json

import pytest

import dovetail


@pytest.fixture
def trace(tmp_path):
    """The host takes 3 ms to launch a kernel of 1 ms."""
    spans = [("user_annotation", "ProfilerStep#1", 0, 3001), ("kernel", "gemm", 3000, 1000)]
    spans.append(("cuda_runtime", "cudaLaunchKernel", 3000, 0))
    events = [
        {"ph": "X", "cat": category, "name": name, "ts": at, "dur": us, "args": {"correlation": 1}}
        for category, name, at, us in spans
    ]
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"traceEvents": events}))
    return path


def test_it_names_the_limit_and_predicts(trace):
    result = dovetail.explain(trace, what_if=["host=0", "host=3x"], against=trace)
    assert (result.limit, result.step_ns, result.unexplained_ns) == ("host", 4_000_000, 0)
    assert [row["step_us"] for row in result.what_if] == [1000, 2000]
    assert result.steps[0]["idle_host_us"] == 3000
    assert str(result).startswith("The step has hardly changed")


def test_the_page_comes_with_the_same_result(trace, tmp_path):
    assert dovetail.explain(trace, output=tmp_path / "page.html") == dovetail.explain([trace])
    assert "The host limits this job" in (tmp_path / "page.html").read_text()


def test_bad_input_raises(trace, tmp_path):
    with pytest.raises(dovetail.InputError, match="expected a speed"):
        dovetail.explain(trace, what_if="link=fast")
    with pytest.raises(dovetail.InputError, match="expected a trace"):
        dovetail.explain()
    with pytest.raises(dovetail.FileError, match="missing"):
        dovetail.explain(tmp_path / "missing.json")
