import math
import random
import re
from decimal import Decimal
from pathlib import Path

import pytest
from cli_support import load, refusal, report, rows, run, table, write
from launch_support import needs_host
from plan_support import run_plan, steps, write_job, write_stage

GIVEN = ["--costs", "given"]
QUICK = [*GIVEN, "--effort", "0"]
COARSE = ["--cuts", "coarse"]


def costs(**times_us):
    return lambda kind: times_us.get(kind, 0)


def plan(*flags):
    """Whatever is planned, `check` finds the same step in the file, but for the host's time."""
    result = report("plan", "job.json", "-o", "plan.json", *flags)
    checked = report("check", "plan.json")
    assert result["step_us"] == steps(result)["multiplexed"]
    if "coarse" in flags:
        assert checked["step_us"] < result["step_us"]
    else:
        assert checked["step_us"] == result["step_us"]
    assert result["comparison"][-1]["peak_bytes"] == result["peak_bytes"]
    assert load("plan.json")["step"] == result
    assert sum(result["breakdown"].values()) == result["step_us"]
    return result


def test_1f1b_and_the_plan_match_hand_calculation():
    """Unscheduled, F takes 10 + 100. B takes 10 + 100 + 30, and 100 more on the second stage, which
    sends last. 1F1B is F0, then four F1 B1, then B0. A gather needs no message, so the first of F1
    and the last of B0 come free.

    At best the second rank starts after one gather and one product, and computes 12 products. Its
    last W hides the first rank's, and then only a reduction is left."""
    cost = costs(product=100, gather=10, reduce=30)
    write_job([write_stage(s, cost=cost) for s in range(2)], microbatches=4)
    result = plan(*GIVEN)
    assert steps(result)["1f1b"] == 110 + 4 * (110 + 240) + 140 - 2 * 10
    assert result["step_us"] == 110 + 12 * 100 + 30
    assert result["gpus"] == 4
    assert result["ranks"][1]["breakdown"]["other_compute_us"] == 1200


def test_multiplexing_hides_what_no_order_of_one_microbatch_can():
    """A microbatch has 11 products and 8 mixes. Alone, only its 4 weight gradients hide a mix."""
    cost = costs(product=100, mix=100)
    write_job([write_stage(0, layers=4, cost=cost, mixes=True)], microbatches=8)
    found = steps(plan(*GIVEN))
    assert found["1f1b"] == 8 * 1900
    assert found["named_once"] >= 8 * 1500
    assert 8 * 1100 <= found["multiplexed"] <= 8 * 1100 + 300


@pytest.mark.slow
def test_a_job_whose_baselines_use_up_the_effort_is_multiplexed_as_well():
    """The added nodes take no time, but count as work. Without them the ratio is 0.73."""
    cost = costs(product=100, mix=130, gather=60, reduce=60)
    stages = [write_stage(s, layers=4, cost=cost, mixes=True) for s in range(8)]
    write_job(stages, ranks=4, microbatches=8, gpus=16)
    size = {"op": "aten.sym_size.int", "inputs": ["x"], "outputs": [None], "cost_us": 0}
    for stage in stages:
        graph = load(stage["forward"])
        graph["nodes"] += [{"name": f"size{k}", **size} for k in range(8000)]
        write(stage["forward"], graph)
    found = steps(report("plan", "job.json", *GIVEN))
    assert found["multiplexed"] <= found["named_once"] * Decimal("0.75")


def count_collectives(op):
    return [
        sum(op in node["op"] for node in entry["nodes"]) for entry in load("plan.json")["plans"]
    ]


def least_cap(*flags):
    message = refusal("plan", "job.json", "--memory-limit", "1", "-o", "plan.json", *flags)
    return int(re.search(r"the least that one needs is (\d+) bytes", message)[1])


def test_gathers_and_reductions_run_once_as_far_as_memory_allows():
    cost = costs(product=10, gather=100, reduce=100)
    write_job([write_stage(0, layers=6, size=1000, cost=cost)], microbatches=4)
    roomy = plan(*GIVEN)
    assert count_collectives("all_gather") == count_collectives("reduce_scatter") == [6]
    assert roomy["ranks"][0]["gathered_bytes"] == roomy["ranks"][0]["gradient_bytes"] == 6 * 4000
    least = least_cap(*GIVEN)
    middle = plan(*GIVEN, "--memory-limit", str(least + 16000))
    assert 12 < count_collectives("all_gather")[0] + count_collectives("reduce_scatter")[0] < 4 * 18
    tight = plan(*GIVEN, "--memory-limit", str(least))
    assert roomy["step_us"] < middle["step_us"] < tight["step_us"]
    assert tight["peak_bytes"] <= least


def test_the_cap_counts_a_reserve_for_the_optimizer():
    stages = [write_stage(0, layers=2, size=1000)]
    write_job(stages, optimizer_bytes_per_parameter=0)
    bare = least_cap()
    write_job(stages, memory_bytes=10**6)
    assert least_cap() == bare + 8 * 1000
    result = plan()
    assert (result["memory_bytes"], result["ranks"][0]["optimizer_bytes"]) == (10**6, 8000)
    assert load("plan.json")["plans"][0]["memory_limit_bytes"] == 10**6 - 8000


def test_a_limit_in_percent_goes_by_1f1b():
    write_job([write_stage(s, size=1000) for s in range(3)], microbatches=5)
    result = plan("--memory-limit", "+0%", "--effort", "0")
    assert result["comparison"][0]["fits"]
    assert result["comparison"][0]["peak_bytes"] == result["memory_bytes"]


def write_random_job(rng):
    ranks = rng.randint(1, 4)
    count = ranks * rng.choice([1, 2]) + rng.choice([0, 0, 1])
    mixes = rng.random() < 0.5

    def cost(_):
        return rng.choice([0, 5, 20, 100, 400])

    stages = [write_stage(s, rng.randint(1, 3), 1000, cost, mixes) for s in range(count)]
    settings = {"ranks": ranks, "microbatches": rng.randint(1, 7)}
    if rng.random() < 0.3:
        places = [*range(ranks), *(rng.randrange(ranks) for _ in range(count - ranks))]
        settings["placement"] = ",".join(map(str, rng.sample(places, count)))
    if count > 1 and rng.random() < 0.4:
        settings["tied"] = [[f"{s}.w0" for s in rng.sample(range(count), min(count, 3))]]
    write_job(stages, **settings)
    return settings


@pytest.mark.parametrize("seed", range(30))
def test_random_jobs_fit_any_cap_from_the_least_and_beat_their_baselines(seed):
    rng = random.Random(seed)
    settings = write_random_job(rng)
    flags = rng.choice([[], ["--links", "shared"], ["--effort", "0"]])
    flags += COARSE if seed >= 24 else []
    least = least_cap(*flags)
    for cap in (least, least + rng.randrange(60000)):
        result = plan(*flags, "--memory-limit", str(cap))
        assert result["peak_bytes"] <= cap
        assert result["lower_bound_us"] <= result["step_us"]
        for row in result["comparison"]:
            if row["fits"] and (
                "placement" not in settings or row["placement"] == result["placement"]
            ):
                assert result["step_us"] <= row["step_us"]
                assert row["peak_bytes"] <= cap


def test_a_placement_is_kept_even_if_another_is_faster():
    stages = [write_stage(s, cost=costs(product=100 if s % 2 else 1)) for s in range(4)]
    write_job(stages, ranks=2, microbatches=8, placement="loop")
    result = plan(*QUICK)
    assert result["stage_to_rank"] == [0, 1, 0, 1]
    assert any("Consecutive stages would be faster" in note for note in result["notes"])
    write_job(stages, ranks=2, microbatches=8)
    assert plan(*QUICK)["step_us"] < result["step_us"] * Decimal("0.6")


def test_equal_jobs_give_equal_bytes():
    write_random_job(random.Random(5))
    table("plan", "job.json", "-o", "a.json")
    table("plan", "job.json", "-o", "b.json")
    assert Path("a.json").read_bytes() == Path("b.json").read_bytes()


def test_stages_of_equal_shapes_keep_their_own_costs():
    write_job([write_stage(s, cost=costs(product=100 * 3**s)) for s in range(3)], microbatches=1)
    assert plan(*QUICK)["step_us"] == (100 + 300 + 900) + 900 + 900


def test_hundreds_of_gpus_share_one_entry_for_each_rank():
    write_job([write_stage(s, mixes=True) for s in range(4)], gpus=512, tied=[["0.w0", "3.w0"]])
    plan("--effort", "0")
    document = load("plan.json")
    assert [rank["plan"] for rank in document["ranks"]] == [k // 128 for k in range(512)]
    groups = document["ranks"][5]["groups"].items()
    members = {name: document["communicators"][k]["members"] for name, k in groups}
    assert members == {"tp": [4, 5], "dp": [5, 7], "pipeline 0-1": [5, 133], "tied 0-3": [5, 389]}


@pytest.mark.parametrize(("per_host", "hosts"), [(2, 2), (4, 1)])
def test_a_link_spans_hosts_only_if_its_ranks_do(per_host, hosts):
    write_job([write_stage(s) for s in range(2)], gpus_per_host=per_host)
    plan("--effort", "0")
    assert load("plan.json")["plans"][0]["groups"]["pipeline 0-1"]["hosts"] == hosts


@pytest.mark.parametrize(("gpus", "hosts", "domains"), [(4, 1, 1), (64, 2, 1), (144, 2, 2)])
def test_messages_within_a_rack_stay_on_its_links(gpus, hosts, domains):
    write_job([write_stage(s) for s in range(2)], gpus=gpus, device="GB200")
    plan("--effort", "0")
    group = load("plan.json")["plans"][0]["groups"]["pipeline 0-1"]
    assert (group["hosts"], group["domains"]) == (hosts, domains)


@needs_host
@pytest.mark.parametrize(
    ("count", "ranks", "settings", "is_tight"),
    [
        (2, 2, {}, False),
        (2, 2, {"tied": [["0.w0", "1.w1"]]}, True),
        (4, 2, {"placement": "v", "tied": [["0.w0", "3.w1", "1.w0"], ["1.w1", "2.w1"]]}, False),
        (3, 1, {}, True),
    ],
)
def test_a_plan_gives_each_gradient(count, ranks, settings, is_tight):
    cost = costs(product=10, gather=30, reduce=30)
    stages = [write_stage(s, layers=2, cost=cost) for s in range(count)]
    write_job(stages, ranks=ranks, microbatches=3, **settings)
    plan(*GIVEN, *(["--memory-limit", str(least_cap(*GIVEN) + 8)] if is_tight else []))
    weights = {f"{s}.w{k}": [2, 3, 5][(2 * s + k) % 3] for s in range(count) for k in range(2)}
    samples = {f"0.x.{k}": [10**k] * 2 for k in range(3)}
    outputs = run_plan(2 * ranks, {name: [value] for name, value in weights.items()} | samples)
    product = math.prod(weights.values())
    own = {name: 2 * 111 * product / value for name, value in weights.items()}
    tied = {name: sum(map(own.get, tie)) for tie in settings.get("tied", []) for name in tie}
    expected = {f"{name}.grad": value for name, value in (own | tied).items()}
    expected |= {f"{count - 1}.y1.{k}": product * 10**k for k in range(3)}
    assert outputs[0::2] == outputs[1::2]
    assert {name: value for each in outputs for name, value in each.items()} == expected


def matrix(name, op="input", inputs=()):
    tensor = {"dtype": "bfloat16", "shape": [1000, 1000]}
    cost = {"cost_us": 10} if inputs else {}
    return {"name": name, "op": op, "inputs": list(inputs), "outputs": [tensor], **cost}


def write_matrix_job(**settings):
    """Two products of 2e9 flops, and a third that only recomputes."""
    header = {"format": "dovetail-graph", "version": 1}
    forward = [matrix("x"), matrix("w"), matrix("y", "aten.mm.default", "xw")]
    backward = [*forward, matrix("g"), matrix("dw", "aten.mm.default", "yg")]
    stage = {
        "forward": write("f.json", {**header, "nodes": forward, "outputs": []}),
        "backward": write("b.json", {**header, "nodes": backward, "outputs": ["dw"]}),
        "data": ["x"],
        "outputs": ["y"],
        "output_gradients": {"y": "g"},
        "gradients": {"w": "dw"},
    }
    write_job([stage], microbatches=2, gpus=3, **settings)


def test_utilisation_leaves_out_recomputation():
    write_matrix_job(device="A100")
    result = plan(*QUICK)
    assert (result["step_us"], result["model_flops"]) == (60, 3 * 2 * 4e9)
    assert float(result["mfu"]) == pytest.approx(8e9 / 312e12 / 60e-6)
    assert result["breakdown"]["flops_us"] == Decimal("25.641")
    assert result["memory_bytes"] == 80 * 10**9
    assert "model flops utilisation 42.7%" in rows(table("plan", "job.json", *QUICK))
    assert plan(*QUICK, "--device", "H100")["peak_flops_per_s"] == 989e12
    write_matrix_job(device="A100", model_flops=12e9)
    assert float(plan(*QUICK)["mfu"]) == pytest.approx(4e9 / 312e12 / 60e-6)


def test_a_device_file_is_found_beside_the_job(monkeypatch):
    figures = {"tflops_16bit": 400, "tflops_fp32": 1, "memory_gb_per_s": 1000}
    write("mine.json", {"format": "dovetail-device", "version": 1, "name": "mine", **figures})
    write_matrix_job(device="mine.json")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    result = report("plan", "../job.json", *QUICK)
    assert (result["peak_flops_per_s"], result["memory_bytes"]) == (400e12, None)
    assert any("there is no cap" in note for note in result["notes"])


def test_only_compare_prints_the_baselines():
    cost = costs(product=100, gather=10, reduce=30)
    write_job([write_stage(s, cost=cost) for s in range(2)], microbatches=1)
    assert "unscheduled" not in table("plan", "job.json", *QUICK)
    lines = rows(table("plan", "job.json", *QUICK, "--compare", "--microbatches", "4"))
    assert any(line.startswith("1F1B, unscheduled stages 1f1b 1.630 ms 0.") for line in lines)


def test_coarse_cuts_report_their_pieces_and_the_host():
    """One piece zeroes the gradient, and each microbatch calls every other once."""
    write_job([write_stage(0, cost=costs(product=1000))], microbatches=5)
    result = plan(*GIVEN, *COARSE)
    calls, distinct = (result["ranks"][0][key] for key in ("pieces", "distinct_pieces"))
    assert 3 <= distinct <= 4
    assert calls == 1 + 5 * (distinct - 1)
    assert result["step_us"] == 10000 + result["breakdown"]["host_us"] > 10000
    printed = table("plan", "job.json", *GIVEN, *COARSE)
    assert re.search(rf"pieces distinct\n.* {calls} +{distinct}\n", printed)
    fine = plan(*GIVEN, "--cuts", "fine")
    assert fine == plan(*GIVEN)
    assert "pieces" not in fine["ranks"][0]
    assert "host_us" not in fine["breakdown"]
    assert "expected fine or coarse" in run("plan", "job.json", "--cuts", "few").stderr


@pytest.mark.parametrize("device", [{"name": "CPU"}, {"name": "a core", "compute_units": 1}])
def test_a_cpu_hides_no_launch(device):
    """A piece takes 40 us, and the one gather and the one reduction 110 us with their waits."""
    rates = {"tflops_16bit": 1, "tflops_fp32": 1, "memory_gb_per_s": 10}
    write("cpu.json", {"format": "dovetail-device", "version": 1, **rates, **device})
    write_job([write_stage(0, cost=costs(product=1000))], microbatches=5)
    result = plan(*GIVEN, *COARSE, "--device", "cpu.json")
    assert result["step_us"] == 10000 + (1 + 2 * 5) * 40 + 2 * 110


@pytest.mark.parametrize("flags", [[], COARSE])
def test_a_stage_with_a_fence_is_planned_but_not_multiplexed(flags):
    stages = [write_stage(s, 2, cost=costs(product=10, mix=10), mixes=True) for s in range(2)]
    forward = load("f1.json")
    forward["nodes"].insert(7, {"name": "barrier", "op": "c10d.barrier.default"})
    write("f1.json", forward)
    write_job(stages, microbatches=4)
    result = plan(*GIVEN, *flags)
    assert result["step_us"] == steps(result)["searched"]
    assert any("nothing is multiplexed" in note for note in result["notes"])


def test_microbatches_take_turns_at_a_buffer_that_they_change():
    stage = write_stage(0, 2, cost=costs(product=10, mix=50), mixes=True)
    forward = load("f0.json")
    tensor = {"dtype": "float32", "shape": [2]}
    store = {"op": "aten.copy_.default", "outputs": [{**tensor, "view_of": "total"}]}
    forward["nodes"][1:1] = [
        {"name": "total", "op": "input", "outputs": [tensor]},
        {"name": "read", "op": "aten.add.Tensor", "inputs": ["total", "x"], "outputs": [tensor]},
    ]
    forward["nodes"] += [
        {"name": "store", "inputs": ["total", "read"], "after": ["m1.wait"], **store}
    ]
    write("f0.json", forward)
    write_job([{**stage, "gradients": {**stage["gradients"], "total": None}}], microbatches=4)
    plan(*GIVEN)
    order = [n for n in load("plan.json")["plans"][0]["order"] if n.endswith((".read", ".store"))]
    assert order == [f"0F{k}.{name}" for k in range(4) for name in ("read", "store")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpus": 5}, '"gpus" is 5, which is no multiple of the 2 "ranks"'),
        ({"gpus": 6}, "3 ranks cannot make up the groups"),
        ({"gpus": "many"}, "gpus"),
        ({"memory_bytes": -1}, "memory_bytes"),
        ({"optimizer_bytes_per_parameter": "adam"}, "must be a number from 0 to 1024"),
        ({"memory_limit": "40GiB"}, 'is it meant as "memory_bytes"?'),
        ({"name": "a\0b"}, "a string with a NUL character"),
        ({"device": 100}, '"device" must be a string'),
        ({"device": "H999"}, "H999"),
        ({"tied": ["0.w0", "1.w0"]}, "must be a list of 2 to"),
        ({"tied": [["0.w0", "2.w0"]]}, "'2.w0' is not STAGE.PARAMETER"),
        ({"tied": [["0.w0", "1.x"]]}, "'1.x' is not STAGE.PARAMETER"),
        ({"tied": [["0.w0", "1.w0"], ["1.w0", "0.w0"]]}, "'1.w0' is listed twice"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    write_job([write_stage(s) for s in range(2)], **settings)
    text = refusal("plan", "job.json", "-o", "plan.json")
    assert "job.json" in text
    assert message in text


def test_a_field_that_was_not_used_gets_a_note():
    stages = [write_stage(s) for s in range(4)]
    write_job(stages, ranks=2, placement="consecutive", micro_batches=8)
    result = plan(*QUICK)
    assert result["stage_to_rank"] == [0, 0, 1, 1]
    assert any('"micro_batches" is unknown' in note for note in result["notes"])


def test_a_file_of_another_kind_is_sent_to_its_command():
    write_job([write_stage(s) for s in range(2)])
    plan(*QUICK)
    assert "'dovetail plan' takes a job" in refusal("report", "job.json")
    assert "'dovetail schedule' takes a graph" in refusal("plan", "f0.json")
    assert "'run' and 'report' take a plan" in refusal("plan", "plan.json")


def test_outputs_overwrite_no_input_and_large_steps_are_refused():
    write_job([write_stage(s, layers=2) for s in range(2)])
    assert "f1.json" in refusal("plan", "job.json", *QUICK, "-o", "f1.json")
    assert "limit" in refusal("plan", "job.json", "--microbatches", "131072")
    assert run("plan", "job.json", "--microbatches", "0").returncode == 2
    for stage in ({"size": 2**50}, {"cost": costs(gather=10**11)}):
        write_job([write_stage(0, **stage)], microbatches=1000)
        assert "b0.json: with its forward, it passes the limit" in refusal("plan", "job.json")
