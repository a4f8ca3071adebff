"""`plan --recompute`, on layers y = x * w that each save one tensor of 4,000 bytes."""

import re

from cli_support import refusal, report, run
from launch_support import needs_host
from plan_support import run_plan, write_job, write_stage

FLAGS = ["--costs", "given", "--effort", "0", "--db", "none"]


def write_layers(stages, layers, size=1000, microbatches=4):
    def cost(kind):
        return 10 if kind == "product" else 1

    graphs = [write_stage(s, layers, size, cost) for s in range(stages)]
    write_job(graphs, ranks=stages, microbatches=microbatches)


def refused(*flags):
    message = refusal("plan", "job.json", *FLAGS, "--memory-limit", "1", *flags)
    return int(re.search(r"the least that one needs is (\d+) bytes", message)[1]), message


def plan(limit_bytes, *flags):
    return report("plan", "job.json", *FLAGS, "--memory-limit", str(limit_bytes), *flags)


def test_the_refusal_names_the_flag_and_with_it_a_lower_cap_that_fits():
    write_layers(stages=1, layers=16)
    plain_bytes, message = refused()
    assert "--recompute" in message
    least_bytes, message = refused("--recompute")
    assert "the most recomputation" in message
    assert least_bytes < plain_bytes
    result = plan(least_bytes, "--recompute", "-o", "plan.json")
    assert result["peak_bytes"] <= least_bytes
    assert report("check", "plan.json")["step_us"] == result["step_us"]
    assert result["recomputation"]["step_without_us"] is None
    (stage,) = result["recomputation"]["stages"]
    products = [name for name in stage["nodes"] if name.startswith("y")]
    assert stage["original_saved_bytes"] - stage["saved_bytes"] == 4000 * len(products)
    assert stage["compute_us"] - stage["original_compute_us"] == 10 * len(products)


def test_early_stages_recompute_where_memory_keeps_the_pipeline_from_filling():
    write_layers(stages=4, layers=8, microbatches=8)
    limit_bytes = refused()[0] + 8 * 4000
    plain, result = plan(limit_bytes), plan(limit_bytes, "--recompute")
    assert result["step_us"] < plain["step_us"] == result["recomputation"]["step_without_us"]
    saved = {stage["stage"]: stage["saved_bytes"] for stage in result["recomputation"]["stages"]}
    assert saved[0] < saved.get(3, 8 * 4000)
    text = run("plan", "job.json", *FLAGS, "--memory-limit", str(limit_bytes), "--recompute").stdout
    assert "Without recomputation the step takes" in text


def test_with_memory_to_spare_the_plan_stays_as_it_is():
    write_layers(stages=2, layers=2)
    plain, result = plan(10**9), plan(10**9, "--recompute")
    assert "Nothing is recomputed" in " ".join(result.pop("notes"))
    assert result == {key: value for key, value in plain.items() if key != "notes"}


@needs_host
def test_a_plan_that_recomputes_gives_each_gradient():
    write_layers(stages=1, layers=12, size=2, microbatches=2)
    assert plan(refused("--recompute")[0], "--recompute", "-o", "plan.json")["recomputation"]
    weights = {f"0.w{k}": 1 + k % 2 for k in range(12)}
    samples = {f"0.x.{k}": [10**k] * 2 for k in range(2)}
    outputs = run_plan(2, {name: [value] for name, value in weights.items()} | samples)
    for name, value in weights.items():
        assert outputs[0][f"{name}.grad"] == 2 * 11 * 2**6 / value
