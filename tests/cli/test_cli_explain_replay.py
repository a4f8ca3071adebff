"""`dovetail explain`: what a change would gain."""

import random
from collections import defaultdict

import pytest
from explain_support import MAIN, SIDE, Trace, data_parallel, explain, predictions


def test_changes_are_ranked_by_their_gain():
    result = explain(data_parallel(0), data_parallel(1))
    assert list(predictions(result).items()) == [
        ("compute=2x", 4500),
        ("link=0", 5000),
        ("link=2x", 6000),
        ("host=0", 7000),
        ("straggler=0", 7000),
    ]
    assert result["conclusions"][0].startswith("Communication limits this job")
    assert "about 29%" in result["conclusions"][1]


def test_changes_can_be_joined_and_repeated():
    flags = ["--what-if", "link=2x+compute=2x", "--what-if", "link=0.5x,device=H100"]
    result = explain(data_parallel(0), data_parallel(1), *flags)
    assert predictions(result) == {
        "link=2x+compute=2x": 3500,
        "device=H100": 7000,
        "link=0.5x": 9000,
    }


def test_another_device_scales_each_kernel_by_the_model():
    # A large product follows the matrix units: 312 against 989 TFLOPS.
    trace = Trace().product(1, 1, 2001, 8192)
    [row] = explain(trace, "--what-if", "device=A100")["what_if"]
    assert 2 * 2000 < row["step_us"] < 4 * 2000
    assert row["low_us"] < row["step_us"] < row["high_us"]


def test_exposed_time_is_no_gain_while_the_host_is_late():
    def rank(number):
        trace = Trace(number).step(1, 0, 9100).kernel(0, 0, 100).collective(200, 200, 5000)
        return trace.kernel(9000, 9000, 9100)

    result = explain(rank(0), rank(1))
    assert result["steps"][0]["exposed_communication_us"] == 4800
    assert (result["limit"], predictions(result)["link=0"]) == ("host", 9100)


@pytest.mark.parametrize(("launch", "gain"), [(7000, "about 20%"), (8999, "less than 1%")])
def test_a_gain_far_below_the_exposed_time_is_explained(launch, gain):
    def rank(number):
        trace = Trace(number).step(1, 0, launch + 1).collective(0, 0, 9000)
        return trace.kernel(launch, 9000, 10000)

    sentence = explain(rank(0), rank(1))["conclusions"][1]
    assert f"{gain}, as the host or a late rank would then limit it" in sentence


def test_one_rank_cannot_tell_a_slow_link_from_a_late_peer():
    # The second megabyte shows that the link needs 100 us for one.
    trace = Trace(0).step(1, 0, 100).collective(0, 0, 5000).collective(10, 5000, 5100)
    result = explain(trace.kernel(20, 5100, 6000), "--what-if", "link=0,straggler=0")
    free, even = result["what_if"]
    assert (free["low_us"], free["step_us"], free["high_us"]) == (920, 5800, 5800)
    assert "two ranks" in even["withheld"]
    assert result["limit"] == "missing ranks"


def test_a_stage_alone_expects_its_peers_to_change_with_it():
    # The send shows that the receive is 4 ms of waiting.
    trace = Trace(1, ranks=4).step(1, 0, 100).collective(0, 0, 4100, "recv", stream=MAIN)
    trace.kernel(10, 4100, 8100).collective(20, 8100, 8200, "send", stream=MAIN)
    [row] = explain(trace, "--what-if", "compute=2x")["what_if"]
    assert (row["low_us"], row["step_us"], row["high_us"]) == (4200, 4200, 6200)


def test_a_copy_from_pageable_memory_holds_the_host_up():
    trace = Trace().step(1, 0, 7100).kernel(0, 0, 4000).copy(10, 4000, 4100, "Pageable", back=4100)
    result = explain(trace.kernel(7000, 7000, 8000))
    assert result["limit"] == "sync"
    assert (predictions(result)["sync=0"], predictions(result)["compute=2x"]) == (5100, 5500)


def test_a_full_queue_is_not_the_hosts_own_time():
    trace, depth, count = Trace(), 300, 1500
    for k in range(count):
        call, back = (k, k) if k <= depth else (max(100 * (k - depth - 1), k), 100 * (k - depth))
        trace.kernel(call, 100 * k, 100 * k + 100, back=back)
    result = explain(trace.step(1, 0, 100 * (count - depth)))
    assert result["limit"] == "compute"
    assert predictions(result)["compute=2x"] == pytest.approx(50 * count, rel=0.01)


def test_a_backlog_neither_counts_nor_lets_the_device_outrun_its_host():
    trace = Trace().kernel(None, 0, 9000)
    for k in range(3):
        trace.step(k, 1000 * k, 1000 * k + 1000).kernel(1000 * k, 9000 + 1200 * k, 10200 + 1200 * k)
    result = explain(trace)
    assert [step["in_means"] for step in result["steps"]] == [False, True, True]
    assert (result["step_us"], predictions(result)["compute=2x"]) == (1200, 1000)


@pytest.mark.parametrize(
    ("call", "reason"), [(10, "the trace shows nothing running"), (None, "has no launches")]
)
def test_what_ifs_are_withheld_where_much_is_unexplained(call, reason):
    result = explain(Trace().kernel(call and 0, 0, 1000).kernel(call, 5000, 6000))
    assert reason in result["replay"]["refusal"]
    assert reason in result["conclusions"][-1]
    assert (result["limit"], result["replay"]["unexplained_us"]) == ("unknown", 4000)
    assert set(predictions(result).values()) == {None}


def random_step(rng):
    """Layers with prefetched gathers, blocking or overlapped reductions, and perhaps an item()."""
    pace = rng.choice([50, 400, 2000])
    program, overlaps = [], rng.random() < 0.7
    for _ in range(rng.randint(2, 6)):
        program += [("host", rng.randint(20, pace)), ("kernel", rng.randint(200, 2000))]
        program += [("host", 20), ("collective", rng.randint(200, 3000))]
        if not overlaps or rng.random() < 0.2:
            program.append(("wait", 0))
        if rng.random() < 0.1:
            program += [("host", 20), ("kernel", 100), ("host", 20), ("sync", 0)]
    return [*program, ("host", 20), ("wait", 0), ("kernel", 500), ("host", 20), ("sync", 0)]


def record(program, link=1, compute=1, host=1):
    """Runs two steps as CUDA would, with every wait known. Returns two traces and a step."""
    traces, now, free = [Trace(0), Trace(1)], 0, defaultdict(int)
    for step in range(2):
        start = now
        for what, amount in program:
            if what == "host":
                now += amount * host
            elif what == "wait":
                free[MAIN] = max(free[MAIN], free[SIDE])
            elif what == "sync":
                for trace in traces:
                    trace.sync(now, max(now, free[MAIN]))
                now = max(now, free[MAIN])
            elif what == "kernel":
                begin = max(now, free[MAIN])
                free[MAIN] = begin + amount * compute
                for trace in traces:
                    trace.kernel(now, begin, free[MAIN])
            else:
                begin = max(now, free[MAIN], free[SIDE])
                free[SIDE] = begin + amount * link
                for trace in traces:
                    trace.collective(now, begin, free[SIDE], size=1000 * amount)
        for trace in traces:
            trace.step(step, start, now)
    return traces, now / 2


@pytest.mark.parametrize("seed", range(40))
def test_the_true_step_lies_in_the_range(seed):
    program = random_step(random.Random(seed))
    traces, step = record(program)
    changes = {
        "link=2x": {"link": 0.5},
        "link=0.25x": {"link": 4},
        "compute=4x": {"compute": 0.25},
        "host=0": {"host": 0},
    }
    result = explain(*traces, "--what-if", ",".join(changes))
    assert float(result["replay"]["step_us"]) == pytest.approx(step, rel=0.01)
    for row in result["what_if"]:
        _, true_step = record(program, **changes[row["change"]])
        assert 0.98 * float(row["low_us"]) <= true_step <= 1.02 * float(row["high_us"]), row
