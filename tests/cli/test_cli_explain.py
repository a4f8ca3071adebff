"""`dovetail explain`: where a step goes, who is late, and what changed."""

import contextlib
import sqlite3
from decimal import Decimal
from pathlib import Path

import pytest
from cli_support import refusal, rows, table
from explain_support import SIDE, Trace, data_parallel, explain, predictions

PARTS = [
    "compute",
    "transfer",
    "waiting",
    "copies",
    "idle_loader",
    "idle_sync",
    "idle_host",
    "idle_unknown",
]


def parts(step):
    return {part: step[f"{part}_us"] for part in PARTS if step[f"{part}_us"] != 0}


def notes(result):
    return " ".join(result["notes"])


def every_part():
    trace = Trace(0).step(3, 0, 7000).loader(0, 1000).copy(1000, 1000, 1200)
    trace.kernel(1100, 1200, 3000).collective(2500, 2500, 4000).sync(2600, 4000)
    return trace.kernel(4500, 4500, 5000).kernel(6000, 6400, 7500)


def test_each_moment_has_one_cause():
    result = explain(every_part())
    [step] = result["steps"]
    assert (step["rank"], step["step"], step["step_us"]) == (0, 3, 7500)
    assert step["exposed_communication_us"] == 1000
    assert parts(step) == {
        "compute": 1800 + 500 + 1100,
        "transfer": 1000,
        "waiting": None,
        "copies": 200,
        "idle_loader": 1000,
        "idle_sync": 500,
        "idle_host": 1000,
        "idle_unknown": 400,
    }
    assert (step["replayed_us"], result["replay"]["unexplained_us"]) == (7100, 400)
    assert "cover 1 of 2 ranks" in notes(result)


def test_the_text_shows_an_unknown_wait_as_unknown():
    lines = rows(table("explain", every_part().save()))
    assert "waiting for a later rank unknown" in lines
    assert "0 3 7.500 3.400 1.000 unknown 0.200 1.000 0.500 1.000 0.400" in lines
    assert "0 all_reduce 2 1.0 1.000 ms 1.500 ms unknown 976.56 KiB 0.667" in lines


def test_a_step_ends_with_the_work_that_it_launched():
    trace = Trace().step(1, 0, 100).step(2, 100, 200).step(3, 200, 9000).step(4, 9000, 9001)
    trace.kernel(0, 0, 3000).kernel(150, 3000, 5000).kernel(250, 5000, 6000)
    result = explain(trace)
    assert [step["step_us"] for step in result["steps"]] == [3000, 2000, 4000, 1]
    assert (result["step_us"], result["median_step_us"]) == (3000, 3000)
    assert "nothing was launched" in notes(result)


@pytest.mark.parametrize(
    ("numbers", "pause", "counted"),
    [((0, 1, 50, 51), 48000, False), ((0, 1, 2, 3), 48000, True), ((0, 8, 16, 24), 100, True)],
)
def test_steps_that_were_not_recorded_are_not_the_hosts_time(numbers, pause, counted):
    trace = Trace()
    for number, at in zip(numbers, (0, 1000, 2000 + pause, 3000 + pause), strict=True):
        trace.step(number, at, at + 1000).kernel(at, at, at + 1000)
    result = explain(trace)
    assert [step["in_means"] for step in result["steps"]] == [True, True, counted, True]
    assert result["step_us"] == 1000 + (pause // 4 if counted else 0)
    assert ("were not recorded" in notes(result)) != counted


def test_what_may_inflate_the_hosts_time_is_named():
    trace = Trace().step(1, 0, 9000).kernel(8000, 8000, 9000)
    plain = explain(trace)
    assert "shows no DataLoader" in plain["conclusions"][1]
    assert "with_stack" not in notes(plain)
    assert "DataLoader" not in explain(trace.loader(0, 10))["conclusions"][1]
    traced = explain(trace.span("python_function", "train.py(1): main", 0, 9000))
    assert "with_stack" in traced["conclusions"][1]
    assert "with_stack" in notes(traced)


def test_ranks_without_a_common_step_get_a_note():
    def rank(number, step):
        return Trace(number).step(step, 0, 100).kernel(0, 0, 100)

    assert "no step in common" in notes(explain(rank(0, 1), rank(1, 2)))
    assert "no step in common" not in notes(explain(rank(0, 1), rank(1, 1)))


def test_an_unknown_group_is_shown_as_unknown():
    lines = rows(table("explain", Trace().kernel(0, 0, 100, "ncclKernel_AllReduce").save()))
    assert any(line.startswith("unknown all_reduce unknown 1.0 ") for line in lines)


def test_a_recording_without_marks_is_one_step():
    result = explain(Trace().kernel(100, 100, 400).kernel(900, 900, 1100))
    [step] = result["steps"]
    assert (step["step"], parts(step)) == (None, {"compute": 500, "idle_host": 500})
    assert "no step marks" in notes(result)


def test_ranks_with_different_clocks_tell_waiting_from_transferring():
    early, late = data_parallel(0, peer_ready=7000), data_parallel(1, delay=3000, clock=987_654)
    result = explain(late, early)
    assert [parts(step) for step in result["steps"]] == [
        {"compute": 5000, "transfer": 2000, "waiting": 3000},
        {"compute": 5000, "transfer": 2000, "idle_host": 3000},
    ]
    assert [step["replayed_us"] for step in result["steps"]] == [10000, 10000]
    [row] = result["collectives"]
    assert (row["exposed_us"], row["waiting_us"], row["bus_gb_per_s"]) == (3500, 1500, 0.5)
    assert predictions(result)["straggler=0"] == 7000
    assert result["limit"] == "straggler"


@pytest.mark.parametrize(
    ("late", "cause", "column"),
    [
        (lambda: data_parallel(1, delay=3000), "starts late", "later_start_us"),
        (lambda: data_parallel(1, delay=3000).loader(0, 3000), "data loader", "loader_us"),
        (lambda: data_parallel(1, compute=7000), "computes slower", "slower_us"),
        (lambda: data_parallel(1, compute=7000, name="other"), "has more work", "more_work_us"),
    ],
)
def test_why_a_rank_is_late(late, cause, column):
    result = explain(data_parallel(0, peer_ready=7000), late())
    [row] = result["late_ranks"]
    assert (row["rank"], row["cause"], row["awaited_us"], row[column]) == (1, cause, 3000, 3000)
    assert any(text.startswith("Rank 1 ") for text in result["conclusions"])


def test_a_slow_rank_is_named_although_the_waits_for_it_are_hidden():
    def rank(number, layer):
        trace = Trace(number).step(1, 0, 100)
        for k in range(1, 21):
            trace.kernel(2 * k, layer * (k - 1), layer * k)
            trace.collective(2 * k + 1, layer * k, 1040 * k + 100)
        return trace.kernel(50, 20900, 21000, "update")

    [row] = explain(rank(0, 1000), rank(1, 1040))["late_ranks"]
    assert (row["rank"], row["cause"], row["slower_us"]) == (1, "computes slower", 800)
    assert row["awaited_us"] == 40 * sum(range(1, 21))


def test_more_work_is_doubted_where_kernels_are_missing():
    sampled = Trace(0).step(1, 0, 100).kernel(0, 0, 1000).kernel(5, 6000, 6500)
    sampled.collective(10, 6500, 9000).kernel(20, 9000, 10000, "update")
    result = explain(sampled, data_parallel(1, compute=7000, name="other"))
    [sentence] = [text for text in result["conclusions"] if "has more work" in text]
    assert "the other traces lack" in sentence


def test_even_ranks_are_not_late():
    assert explain(data_parallel(0), data_parallel(1))["late_ranks"] == []


def test_collectives_that_never_ran_at_once_are_not_matched():
    def rank(number, last):
        trace = Trace(number).step(1, 0, 9000)
        return trace.collective(0, 0, 100).collective(200, 200, 300).collective(*last)

    result = explain(rank(0, (1000, 1000, 3000)), rank(1, (8000, 8000, 8100)))
    assert [step["waiting_us"] for step in result["steps"]] == [0, 0]
    assert "could not be matched" in notes(result)


def test_a_pipelines_waits_are_no_rank_s_fault():
    first = Trace(0).step(1, 0, 100).kernel(0, 0, 5000).collective(10, 5000, 5100, "send")
    second = Trace(1).step(1, 0, 100).collective(0, 0, 5100, "recv").kernel(10, 5100, 9000)
    result = explain(first, second)
    assert (result["limit"], result["late_ranks"]) == ("pipeline", [])
    assert explain(first, second, "--what-if", "compute=2x")["what_if"][0]["step_us"] == 3575


def test_what_changed_includes_idle_time():
    def run(loading, kernel):
        trace = Trace().step(1, 0, loading + 10).loader(0, loading)
        return trace.product(loading + 2, loading + 2, loading + kernel + 2, 64)

    slow_loader, slow_kernel = run(5000, 1100).save("a.json"), run(100, 3000).save("b/0.json")
    result = explain(run(100, 1000), "--against", slow_loader)
    assert "because of the data loader: 4.900 ms more" in result["conclusions"][0]
    assert result["against"]["step_us"] == 6102
    assert result["operator_changes"] == [
        {"operator": "aten.mm", "before_us": 1000, "after_us": 1100, "change_us": 100}
    ]
    headline = explain(slow_kernel, "--against", run(100, 1000).save())["conclusions"][0]
    assert "because of compute: 2.000 ms less, led by aten.mm" in headline
    assert "offset" not in headline
    headline = explain(slow_kernel, "--against", slow_loader)["conclusions"][0]
    assert headline.endswith("That is partly offset by compute: 1.900 ms less.")


def test_a_rank_that_became_late_is_named():
    data_parallel(0, peer_ready=7000).save("after/0.json")
    data_parallel(1, compute=7000).save("after/1.json")
    result = explain(data_parallel(0), data_parallel(1), "--against", "after")
    assert result["conclusions"][1].startswith("After the change, rank 1 computes slower")


def test_slow_kernels_come_by_the_time_lost():
    # 2 x 8192^3 flops take an H100 1.1 ms at its peak, and the small product a few microseconds.
    trace = Trace().product(2, 2, 1502, 8192).product(10, 1502, 1802, 64)
    trace.product(20, 1802, 2102, 64).product(30, 2102, 7102, 4096)
    slowest, small = explain(trace)["slow_kernels"]
    assert (slowest["time_us"], slowest["kernel"]) == (5000, "gemm")
    assert (small["operator"], small["calls"]) == ("aten.mm bfloat16 64x64 64x64", 2)
    assert 580 < small["lost_us"] < 600


def test_an_unknown_device_can_be_named():
    trace = Trace(device="Mystery").product(2, 2, 1002, 64)
    result = explain(trace, "--what-if", "device=B200")
    assert "--device" in result["what_if"][0]["withheld"]
    assert (result["slow_kernels"], result["what_if"][0]["step_us"]) == ([], None)
    assert len(explain(trace, "--device", "A100")["slow_kernels"]) == 1


def test_a_job_on_cpus_waits_for_gloo():
    def rank(number):
        trace = Trace(number).step(1, 0, 9000).span("cpu_op", "aten::mm", 0, 2000)
        # Two reductions share the link for 4 ms, beside 1 ms of compute.
        for thread in (2, 3):
            size = {"Input Dims": [[250_000]], "Input type": ["float"]}
            trace.span("user_annotation", "gloo:all_reduce", 2000, 6000, thread, **size)
        return trace.span("cpu_op", "aten::mm", 2001, 3000).span("cpu_op", "aten::add_", 6000, 9000)

    result = explain(rank(0), rank(1), "--what-if", "link=2x,link=0.5x,link=0")
    assert parts(result["steps"][0]) == {"compute": 5999, "transfer": 3001}
    assert result["collectives"][0]["bus_gb_per_s"] == 0.5
    assert predictions(result) == {"link=0": 6000, "link=2x": 7000, "link=0.5x": 13000}


def test_an_export_of_nsight_has_a_rank_for_each_process():
    with contextlib.closing(sqlite3.connect("run.sqlite")) as export, export:
        export.executescript("""
            create table StringIds (id, value);
            insert into StringIds values (1, 'gemm'), (2, 'ncclDevKernel_AllReduce_Sum_f32'),
                (3, 'cudaLaunchKernel_v7000'), (4, 'cudaDeviceSynchronize_v3020');
            create table CUPTI_ACTIVITY_KIND_KERNEL
                (start, end, globalPid, deviceId, streamId, correlationId, demangledName);
            create table CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
            create table NVTX_EVENTS (start, end, globalTid, text);""")
        for device, ready in enumerate((1_000_000, 3_000_000)):
            process = (100 + device) << 24
            kernels = [(1000, ready, 7, 1, 1), (ready, 4_000_000, SIDE, 2, 2)]
            calls = [(1000, 1000, 1, 3), (2000, 2000, 2, 3), (3000, 4_000_000, 3, 4)]
            columns = f"?, ?, {process}, {device}, ?, ?, ?"
            export.executemany(
                f"insert into CUPTI_ACTIVITY_KIND_KERNEL values ({columns})", kernels
            )
            export.executemany(
                f"insert into CUPTI_ACTIVITY_KIND_RUNTIME values (?, ?, {process + 1}, ?, ?)", calls
            )
            export.execute(
                f"insert into NVTX_EVENTS values (1000, 4500000, {process + 1}, 'step 8')"
            )
    result = explain("run.sqlite")
    assert [(step["rank"], step["step"], parts(step)) for step in result["steps"]] == [
        (0, 8, {"compute": 999, "transfer": 1000, "waiting": 2000, "idle_sync": 500}),
        (1, 8, {"compute": 2999, "transfer": 1000, "idle_sync": 500}),
    ]
    assert result["late_ranks"][0]["cause"] == "computes slower"
    assert "no recorded size" in notes(result)


def test_a_recording_of_the_collector_has_streams_and_synchronisations():
    def record(kind, *numbers, text=""):
        def varint(n):
            return bytes([n & 127 | 128]) + varint(n >> 7) if n > 127 else bytes([n])

        return (
            bytes([kind, len(numbers)])
            + b"".join(map(varint, (*numbers, len(text))))
            + text.encode()
        )

    ms, process, name, kernel, launch, push, pop, end, wait = 10**6, 1, 4, 5, 8, 9, 10, 13, 14
    records = [
        record(process, 1, 77),
        record(name, text="gemm"),
        record(push, ms, 5, text="iteration 2"),
        *(record(launch, ms, 0, call, 5, 2) for call in (1, 2)),
        *(record(kernel, ms, 2 * ms, call, 0, 0, 0, 7 + call) for call in (1, 2)),
        record(wait, ms + 1000, 2 * ms - 1000, 3, 5, text="cudaDeviceSynchronize_v3020"),
        record(pop, 4 * ms, 5),
        record(end),
    ]
    Path("a.cupti").write_bytes(b"dovetail-cupti\n" + b"".join(records))
    result = explain("a.cupti", "--what-if", "compute=2x")
    assert parts(result["steps"][0]) == {"compute": 2000, "idle_sync": 1000}
    assert (result["steps"][0]["step"], predictions(result)) == (2, {"compute=2x": 2000})


def test_a_folder_may_hold_other_files_and_an_earlier_page():
    data_parallel(0).save("run/0.json")
    data_parallel(1).save("run/1.json")
    for _ in range(2):
        result = explain("run", "-o", "run/page.html")
    assert result["ranks"] == 2
    assert "run/page.html: skipped, as it is no trace." in result["notes"]
    assert "run/1.json" in refusal("explain", "run", "-o", "run/1.json")


def test_names_reach_the_terminal_as_text():
    trace = Trace().collective(0, 0, 100, **{"Process Group Name": "\x1b[31mred"})
    assert "?[31mred" in table("explain", trace.save())


def test_a_time_that_was_not_collected_is_left_out_with_a_note():
    trace = data_parallel(0)
    result = explain(trace.kernel(None, -trace.clock, 5 - trace.clock))
    assert result["step_us"] == Decimal(7000)
    assert "left out" in notes(result)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["graph.json"], 1, "graph.json: this is no trace"),
        (["a.nsys-rep"], 1, "a.nsys-rep: export it first: nsys export --type sqlite"),
        (["missing.json"], 1, "missing.json"),
        (["cut.json"], 1, "cut.json: "),
        (["empty.json"], 1, "empty.json: the trace holds neither kernels nor operators"),
        (["merged.json"], 1, "merged.json: this joins the traces of several processes"),
        (["blind.json"], 1, "blind.json: kernels were launched, but none was recorded"),
        (["nothing"], 1, "nothing holds no trace"),
        (["0.json", "0.json"], 1, "are both of rank 0"),
        (["0.json", "--against", "0.json", "0.json"], 1, "--against takes only one path"),
        (["instant.json"], 1, "instant.json: the steps take no time"),
        (["0.json", "large.json"], 1, "of a job of 2 ranks, but large.json of one of 8"),
        (["0.json", "--against", "graph.json"], 1, "graph.json: this is no trace"),
        (["0.json", "-o", "0.json"], 1, "0.json"),
        (["0.json", "--what-if", "device=Abacus"], 1, "Abacus"),
        (["0.json", "--what-if", "link=2"], 2, "'link=2': expected a speed"),
        (["0.json", "--what-if", "link=-2x"], 2, "expected a speed"),
        (["0.json", "--what-if", "straggler=2x"], 2, "expected straggler=0"),
        (["0.json", "--what-if", "link=2x,"], 2, "expected link=2x, compute=2x"),
        (["0.json", "--what-if", ",".join(["host=0"] * 17)], 2, "more than 16"),
    ],
)
def test_bad_input_is_refused(words, status, message):
    Path("cut.json").write_text(Path(data_parallel(0).save("0.json")).read_text()[:-50])
    Trace().step(1, 0, 5).save("empty.json")
    Trace(1, ranks=8).kernel(0, 0, 5).save("large.json")
    merged = Trace().kernel(0, 0, 5)
    merged.span("cuda_runtime", "cudaLaunchKernel", 1, 2, 9, correlation=1).save("merged.json")
    Trace().span("cpu_op", "aten::mm", 0, 9).sync(1, 2, "cudaLaunchKernel").save("blind.json")
    Trace().kernel(0, 0, 0).save("instant.json")
    Path("a.nsys-rep").write_bytes(bytes(64))
    Path("nothing").mkdir()
    assert message in refusal("explain", *words, status=status)
