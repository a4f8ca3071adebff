"""The benchmark's simulated link, on a clock that the test sets."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")


@pytest.fixture
def end_times():
    """Each collective's end, given its bytes and when each rank issues it."""
    path = Path(__file__).parents[1] / "bench" / "_slow_link.py"
    spec = importlib.util.spec_from_file_location("slow_link", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def run(*collectives):
        links = module.Link(), module.Link()
        links[1].collectives._issued_s = links[0].collectives._issued_s  # as after a fork
        for rank, link in enumerate(links):
            link.latency_s, link.bytes_per_s = 1, 100
            for size_bytes, issued_s in collectives:
                module.time = SimpleNamespace(monotonic=lambda now=issued_s[rank]: now)
                link.collectives.issue(rank, link.duration_s(size_bytes))
        last_first = reversed(range(len(collectives)))
        first, second = zip(
            *([link.collectives.end_s(n) for link in links] for n in last_first), strict=True
        )
        assert first == second
        return list(reversed(first))

    return run


def test_a_collective_starts_when_both_ranks_have_issued_it(end_times):
    assert end_times((200, (10, 14)), (0, (30, 20))) == [14 + 1 + 2, 30 + 1]


def test_collectives_queue(end_times):
    assert end_times((500, (0, 0)), (100, (1, 2)), (100, (20, 20))) == [6, 8, 22]
