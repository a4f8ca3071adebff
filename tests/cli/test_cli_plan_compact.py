"""The compact form of a whole step's plan: it stands for the unrolled one, and is checked."""

import json
from pathlib import Path

import pytest
from cli_support import load, refusal, report, table, write
from plan_support import run_plan, write_job, write_stage

COSTS_US = {"product": 100, "gather": 10, "reduce": 30, "mix": 20}
QUICK = "--costs", "given", "--effort", "0"


def two_stages(microbatches=3, layers=1, **settings):
    stages = [write_stage(s, layers, cost=COSTS_US.get) for s in range(2)]
    return write_job(stages, microbatches=microbatches, **settings)


def both_forms(*flags):
    job = two_stages(layers=2, tied=[["0.w0", "1.w0"]])
    forms = "unrolled", "compact"
    return [report("plan", job, *QUICK, *flags, "--form", it, "-o", f"{it}.json") for it in forms]


def without(result, *keys):
    if isinstance(result, list):
        return [without(item, *keys) for item in result]
    if isinstance(result, dict):
        return {key: without(it, *keys) for key, it in result.items() if key not in keys}
    return result


@pytest.mark.parametrize("flags", [(), ("--cuts", "coarse"), ("--overlap-slowdown", "1.3")])
def test_both_forms_give_the_same_figures(flags):
    unrolled, compact = both_forms(*flags)
    assert (load("unrolled.json")["version"], load("compact.json")["version"]) == (1, 2)
    assert any("--form unrolled" in note for note in compact["notes"])
    varying = "notes", "lower_bound_us", "costs"
    assert without(compact, *varying) == without(unrolled, *varying)
    checked = [without(report("check", f"{it}.json"), *varying) for it in ("unrolled", "compact")]
    assert checked[0] == checked[1]


def test_a_report_and_a_trace_are_those_of_the_unrolled_plan():
    both_forms()
    reports = [report("report", f"{it}.json") for it in ("unrolled", "compact")]
    assert without(reports[0], "name", "step") == without(reports[1], "name", "step")
    for form in ("unrolled", "compact"):
        table("check", f"{form}.json", "--trace", f"{form}.trace")
    assert load("unrolled.trace") == load("compact.trace")


def test_a_compact_plan_runs():
    """The loss is x * w0 * w1, and each of two processes adds its gradients for 1, 2 and 3."""
    table("plan", two_stages(), *QUICK, "--form", "compact", "-o", "plan.json")
    values = {"0.w0": [2], "1.w0": [5]} | {f"0.x.{m}": [m + 1] * 2 for m in range(3)}
    outputs = run_plan(4, values)
    assert (outputs[0]["0.w0.grad"], outputs[2]["1.w0.grad"]) == (2 * 6 * 5, 2 * 6 * 2)
    assert [outputs[2][f"1.y0.{m}"] for m in range(3)] == [10, 20, 30]


@pytest.mark.parametrize(("microbatches", "layers", "version"), [(512, 4, 2), (512, 1, 1)])
def test_a_long_step_is_compact_unless_it_is_small(microbatches, layers, version):
    table("plan", two_stages(microbatches, layers), *QUICK, "-o", "plan.json")
    assert Path("plan.json").read_text(encoding="utf-8").split(",")[1] == f'"version":{version}'


def test_a_step_that_is_too_large_to_unroll_says_what_to_do():
    job = two_stages(100_000, layers=2)
    for flags in (("--form", "unrolled"), ("--trace", "t.json")):
        message = refusal("plan", job, *flags)
        assert f"limit of 4000000 for {flags[0]}" in message
        assert "--microbatches can be at most" in message
    assert "check PLAN --trace" in refusal("plan", job, "--form", "compact", "--trace", "t.json")


def spell_out(plan, key="compact_order"):
    """Follows docs/reference/formats.md. Gives each entry as [node, microbatch]."""
    order, entries, done = plan[key], [], []
    for back, count in zip(order["runs"][::2], order["runs"][1::2], strict=True):
        action = len(done) - back
        done += [0] * (back == 0)
        sequence, microbatch = order["actions"][2 * action : 2 * action + 2]
        nodes = order["sequences"][sequence][done[action] : done[action] + count]
        entries += [[node, microbatch] for node in nodes]
        done[action] += count
    return entries


def name_of(plan, entry):
    return plan["nodes"][entry[0]]["name"].replace("{m}", str(entry[1]), 1)


def test_the_documented_rules_give_the_unrolled_order():
    both_forms()
    plans = [load(f"{it}.json")["plans"] for it in ("compact", "unrolled")]
    for compact, unrolled in zip(*plans, strict=True):
        assert [name_of(compact, it) for it in spell_out(compact)] == unrolled["order"]


@pytest.fixture
def document():
    table("plan", two_stages(), *QUICK, "--form", "compact", "-o", "plan.json")
    return json.loads(Path("plan.json").read_text(encoding="utf-8"))


def reorder(plan, change, key="compact_order"):
    """`change` edits the list of names."""
    entries = {name_of(plan, it): it for it in spell_out(plan, key)}
    names = list(entries)
    change(names)
    plan[key] = {
        "sequences": [[node] for node in range(len(plan["nodes"]))],
        "actions": [number for name in names for number in entries[name]],
        "runs": [0, 1] * len(names),
    }
    for sequence, node in zip(plan[key]["sequences"], plan["nodes"], strict=True):
        del sequence[: node["op"] == "input"]


def move(name, before):
    def change(names):
        names.remove(name)
        names.insert(names.index(before), name)

    return change


def swap_microbatches(names):
    """Stage 0 then runs the forward of microbatch 1 first, and sends it as the first."""
    swaps = {"0F0.": "0F1.", "0F1.": "0F0.", "0to1.0.": "0to1.1.", "0to1.1.": "0to1.0."}
    for at, name in enumerate(names):
        names[at] = next((name.replace(a, b) for a, b in swaps.items() if name.startswith(a)), name)


@pytest.mark.parametrize(
    ("rank", "change", "words"),
    [
        (0, lambda names: names.remove("0F1.y0"), "node '0F1.y0' is missing from the order"),
        (1, lambda names: names.append("1F2.y0"), "node '1F2.y0' is repeated"),
        (1, move("1F2.y0", "1F0.y0"), "comes before '0to1.2.x.wait'"),
        (0, swap_microbatches, "microbatches are swapped"),
        (0, move("1to0.0.x", "0to1.0.x"), "the orders disagree"),
    ],
)
@pytest.mark.parametrize("key", ["compact_order", "compact_input_order"])
def test_a_wrong_order_is_refused_by_name(document, rank, change, words, key):
    document["plans"][rank]["memory_limit_bytes"] = None
    reorder(document["plans"][rank], change, key)
    message = refusal("check", write("bad.json", document))
    assert words in message
    assert ("the input order" in message) == (key == "compact_input_order")


def test_gradients_are_added_in_the_order_of_their_microbatches(document):
    plan = document["plans"][1]
    add = plan["nodes"][plan["accumulators"][0]]["name"]
    first, second = add.replace("{m}", "0"), add.replace("{m}", "1")
    reorder(plan, lambda names: (names.remove(first), names.append(first)))
    message = refusal("check", write("bad.json", document))
    assert f"node '{second}'" in message
    assert f"comes before '{first}'" in message


def test_the_memory_limit_is_enforced(document):
    peak_bytes = report("check", "plan.json")["ranks"][0]["peak_bytes"]
    document["plans"][0]["memory_limit_bytes"] = peak_bytes
    table("check", write("tight.json", document))
    document["plans"][0]["memory_limit_bytes"] -= 1
    message = refusal("check", write("bad.json", document))
    assert f"{peak_bytes} bytes are live" in message
    assert "that is node '" in message
    assert f"the order's peak is {peak_bytes} bytes" in message


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("microbatches", 10**12, "times the microbatches pass the limit"),
        ("microbatches", 100_000, "100000 microbatches, but only"),
        ("microbatches", 4, 'other "microbatches"'),
        ("microbatches", 2, "a microbatch's number below 2"),
        ("accumulators", [0], "an accumulator repeats"),
        ("accumulators", [10**6], "accumulators[0]: expected a node's index"),
        ("compact_input_order", None, '"compact_input_order" must be an object'),
        ("compact_order", None, 'version 2 needs a "compact_order"'),
        ("compact_order.sequences", [[0]], "is an input"),
        ("compact_order.actions", [0], "pairs of numbers"),
        ("compact_order.actions", [], "no further action"),
        ("compact_order.runs", [1, 1], "runs[0]: expected a distance back"),
        ("compact_order.runs", [0, 10**6], "past the end of sequence"),
    ],
)
def test_a_broken_field_is_named(document, path, value, words):
    *parents, key = path.split(".")
    target = document["plans"][1]
    for parent in parents:
        target = target[parent]
    target[key] = value
    assert words in refusal("check", write("bad.json", document))


def test_a_message_that_only_one_side_repeats_is_refused(document):
    text = json.dumps(document["plans"][1]).replace('"0to1.{m}.x"', '"0to1.x"')
    document["plans"][1] = json.loads(text)
    assert "0to1." in refusal("check", write("bad.json", document))


def test_a_report_follows_messages_between_unlike_places(document):
    """Process 0 sends to 3, and 1 to 2, so processes 0 and 2 cannot stand for all."""
    step_us = report("check", "plan.json")["step_us"]
    links = [it for it in document["communicators"] if it["name"] == "pipeline 0-1"]
    links[0]["members"], links[1]["members"] = [0, 3], [1, 2]
    third, fourth = document["ranks"][2:]
    document["ranks"][2:] = fourth, third
    assert report("report", write("crossed.json", document))["step_us"] == step_us


def one_template(nodes, outputs=(), **fields):
    """A job of one rank, which runs two microbatches in turn. A node is (name, op, inputs), makes 8
    floats, and may have further fields in a fourth item."""
    tensor = {"dtype": "float32", "shape": [8]}
    listed = [
        {"name": name, "op": op, "inputs": inputs, "outputs": [tensor], "cost_us": 0, **dict(*more)}
        for name, op, inputs, *more in nodes
    ]
    steps = [k for k, node in enumerate(nodes) if node[1] != "input"]
    repeated = [k for k in steps if "{m}" in nodes[k][0]]
    before, after = steps[: steps.index(repeated[0])], steps[steps.index(repeated[-1]) + 1 :]
    order = {
        "sequences": [before + repeated, repeated + after],
        "actions": [0, 0, 1, 1],
        "runs": [0, len(before + repeated), 0, len(repeated + after)],
    }
    plan = {"format": "dovetail-graph", "version": 1, "nodes": listed, "outputs": list(outputs)}
    plan |= {"microbatches": 2, "accumulators": [], **fields}
    plan |= {"compact_order": order, "compact_input_order": order}
    job = {"plans": [plan], "communicators": [], "ranks": [{"plan": 0, "groups": {}}]}
    return write("own.json", {"format": "dovetail-job-plan", "version": 2, **job})


@pytest.mark.parametrize(("outputs", "more"), [(["last"], {}), ([], {"keep": True})])
def test_only_a_node_that_repeats_can_keep_a_tensor_that_does(outputs, more):
    view = {"outputs": [{"dtype": "float32", "shape": [8], "view_of": "y{m}"}], **more}
    nodes = [("x", "input", []), ("y{m}", "aten.neg.default", ["x"])]
    job = one_template([*nodes, ("last", "aten.alias.default", ["y{m}"], view)], outputs)
    assert "node 'last' runs once, but keeps a tensor that repeats" in refusal("check", job)


def test_a_fused_result_that_every_microbatch_reads_takes_memory():
    """Five inputs, their sum, and a result of each microbatch have 32 bytes each."""
    nodes = [(name, "input", [], {"keep": True}) for name in "abcde"]
    for total, parts in {"ab": "a b", "abc": "ab c", "abcd": "abc d", "sum": "abcd e"}.items():
        nodes.append((total, "aten.add.Tensor", parts.split()))
    job = one_template([*nodes, ("y{m}", "aten.neg.default", ["sum"])], ["y{m}"], fusion=True)
    for flags in ((), ("--trace", "unrolled.trace")):
        assert report("check", job, *flags)["peak_bytes"] == 8 * 32


def test_a_row_that_is_extended_from_a_sample_says_so():
    job = two_stages(2048, layers=12)
    lines = table("plan", job, *QUICK, "--compare", "-o", "plan.json").splitlines()
    step = load("plan.json")["step"]
    estimated = {row["key"]: row["estimated"] for row in step["comparison"]}
    assert estimated["1f1b"]
    assert not estimated[step["baseline_key"]]
    assert not estimated["multiplexed"]
    for row in step["comparison"]:
        [line] = (line for line in lines if line.startswith(row["label"]))
        assert line.endswith("  estimated") == row["estimated"]
    assert any("the first 32 microbatches" in line for line in lines)
