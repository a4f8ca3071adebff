"""What `layout` makes of its flags, and how it reports. tests/api/ checks the search itself."""

import csv
import io
import itertools
import shlex
from decimal import Decimal
from pathlib import Path

import pytest
from cli_support import refusal, report, run, table

SIZES = "--layers 6 --hidden 2048 --ffn 8192 --heads 8 --vocab 32768 --seq-len 2048"
JOB = [*SIZES.split(), "--gpus", "4", "--global-batch", "8"]
LAYOUT = ["layout", *JOB, "--cp", "1"]
OWN_MEMBERS = {"settings", "indistinguishable", "loses_because", "predicted_tokens_per_s"}


def predicted(rows, *flags):
    with Path("runs.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return report("predict", "--table", "runs.csv", *flags)["rows"]


def degrees(layout):
    return tuple(layout[name] for name in ("tp", "cp", "pp", "ep"))


def test_each_layout_is_a_row_that_predict_agrees_with():
    layouts = report(*LAYOUT, "--framework", "megatron")["layouts"]
    assert len(layouts) == len({degrees(it) for it in layouts}) == 5
    steps = [it["predicted_step_s"] for it in layouts]
    assert steps == sorted(steps)
    rows = [{name: it[name] for name in it if name not in OWN_MEMBERS} for it in layouts]
    for it, again in zip(layouts, predicted(rows), strict=True):
        figures = [name for name in again if name.startswith("predicted_")]
        assert [it[name] for name in figures] == [again[name] for name in figures]
        is_close = it["predicted_step_s"] < Decimal("1.05") * steps[0]
        assert it["indistinguishable"] == (is_close and it is not layouts[0])
        assert f"--micro-batch-size {it['microbatch']}" in it["settings"]["text"]
    assert layouts[0]["loses_because"] is None
    assert all("more" in it["loses_because"] for it in layouts[1:])


def test_measured_runs_decide_as_they_do_in_predict():
    fixed = ["--pp=1", "--zero=3", "--dp-replicate=1", "--recompute=none", "--sequence-parallel"]
    rows = [{"tp": tp, "microbatch": size} for tp, size in itertools.product((1, 2, 4), (1, 2))]
    before = report(*LAYOUT, *fixed, "--microbatch=1,2")["layouts"][0]
    # The cluster runs tp 4 in a third of the predicted time, and the others as predicted.
    measured = predicted(rows, *JOB, *fixed)
    lines = [
        f"6,2048,8192,8,32768,2048,4,8,H100,{row['tp']},{row['microbatch']},"
        f"{it['predicted_step_s'] / (3 if row['tp'] == 4 else 1):.6f}\n"
        for row, it in zip(rows, measured, strict=True)
    ]
    headings = "layers,hidden,ffn,heads,vocab,seq_len,gpus,global_batch,device,tp,microbatch,step_s"
    Path("measured.csv").write_text(f"{headings}\n{''.join(lines)}")
    assert run("import", "measured.csv", "--db", "costs.db").returncode == 0
    after = report(*LAYOUT, *fixed, "--microbatch=1,2", "--db", "costs.db")["layouts"][0]
    best = min(it["predicted_step_s"] for it in predicted(rows, *JOB, *fixed, "--db", "costs.db"))
    assert (before["tp"], after["tp"], after["predicted_step_s"]) == (1, 4, best)


def test_flags_fix_and_narrow_the_choices():
    flags = ["--tp", "2, 3", "--schedule", "interleaved-1f1b", "--recompute-layers", "1"]
    it = report(*LAYOUT, *flags, "--last-stage-layers", "0", "--framework", "megatron")
    (only,) = it["layouts"]
    assert (degrees(only), only["recompute"]) == ((2, 1, 2, 1), "full")
    assert (only["recompute_layers"], only["last_stage_layers"]) == (1, 0)
    assert only["virtual_stages"] > 1
    assert any("No layout is possible with --tp 3" in note for note in it["notes"])
    assert {other["change"].split()[0] for other in it["alternatives"]} == {"microbatch"}


def test_listed_values_are_tried_beyond_the_first():
    flags = [*LAYOUT, "--tp=1", "--framework=torchtitan"]
    for counts in ("1,6", "6,1"):
        best = report(*flags, "--pp=1", "--recompute-layers", counts)["layouts"][0]
        assert best["recompute_layers"] == 6
    best = report(*flags, "--pp=2", "--virtual-stages=1", "--first-stage-layers=6")["layouts"][0]
    assert best["last_stage_layers"] == 0


def test_a_measured_layout_is_known_under_any_description():
    fixed = "--framework=megatron --tp=2 --pp=2 --microbatch=1 --recompute=none --sequence-parallel"
    described = [*JOB, *fixed.split(), "--device=H100", "--virtual-stages=1"]
    step_s = 2 * report("predict", *described, "--effort=0")["step_us"] / 10**6
    flags = [*described, "--first-stage-layers=3", "--zero=1", "--overlap-param-gather"]
    run_fields = report("predict", *described, "--effort=0")["run"]
    predicted([{**run_fields, "step_s": step_s}])
    assert run("import", "runs.csv", "--db", "costs.db").returncode == 0
    it = report("layout", *flags, "--db", "costs.db")
    assert it["layouts"][0]["predicted_step_s"] == pytest.approx(step_s, rel=Decimal("1e-4"))
    assert any("This very run was measured" in note for note in it["notes"])


def test_less_memory_takes_more_recomputation_and_says_why():
    flags = [*LAYOUT, "--framework", "megatron", "--tp", "1", "--pp", "1", "--zero", "1"]
    free = report(*flags, "--microbatch", "2")["layouts"][0]
    limit = free["predicted_allocated_gib"] - Decimal("0.4")
    it = report(*flags, "--microbatch", "2", "--memory-limit", f"{limit}GiB")
    tight = it["layouts"][0]
    assert (free["recompute"], tight["recompute"]) == ("none", "full")
    assert 0 < tight["recompute_layers"] < 6
    assert tight["predicted_allocated_gib"] <= limit
    (other,) = it["alternatives"]
    assert (other["change"], other["fits"]) == ("recompute none", False)
    assert other["allocated_bytes"] / 2**30 == pytest.approx(
        float(free["predicted_allocated_gib"]), abs=0.001
    )


def test_if_nothing_fits_the_fewest_gpus_are_given():
    flags = ["layout", *SIZES.split(), "--global-batch=24", "--memory-gb=4", "--gpus-per-host=2"]
    flags += ["--cp=1", "--pp=1", "--tp=1"]
    it = report(*flags, "--gpus", "1")
    fewest = it["fewest_gpus"]
    assert (it["layouts"], it["on_fewest_gpus"]["gpus"]) == ([], fewest)
    assert report(*flags, "--gpus", str(fewest))["layouts"] == [it["on_fewest_gpus"]]
    assert fewest > 2
    for gpus in (count for count in range(2, fewest, 2) if 24 % count == 0):
        assert report(*flags, "--gpus", str(gpus))["fewest_gpus"] == fewest
    assert f"The fewest GPUs on which there is one are {fewest}" in table(*flags, "--gpus", "1")


def test_the_printed_flags_give_the_printed_step():
    text = table("layout", *SIZES.split(), "--gpus", "4", "--cp", "1", "--top", "1")
    assert "global-batch 4" in text.split("\n\n")[0]
    flags = text.split("flags of 'predict':")[1].split("\n\n")[0].replace("\\\n", "")
    again = report("predict", *SIZES.split(), "--gpus", "4", "--effort", "0", *shlex.split(flags))
    assert f" {again['step_us'] / 10**6:.3f} " in text


def test_the_schedule_file_is_the_bests():
    it = report(*LAYOUT, "--pp", "2", "--tp", "1", "--schedule-file", "plan.csv")
    best = it["layouts"][0]
    assert 'schedule_csv="plan.csv"' in best["settings"]["text"]
    ranks = list(csv.reader(io.StringIO(Path(it["schedule_file"]).read_text())))
    forwards = sum("F" in cell for row in ranks for cell in row)
    assert (len(ranks), forwards) == (2, 2 * best["virtual_stages"] * 4 // best["microbatch"])
    it = report(*LAYOUT, "--pp", "1", "--tp", "1", "--schedule-file", "none.csv")
    assert (it["schedule_file"], Path("none.csv").exists()) == (None, False)


def test_a_trainer_that_was_not_named_gives_way():
    flags = [*LAYOUT, "--tp", "1", "--pp", "1", "--optimizer", "sgd"]
    it = report(*flags)
    assert it["layouts"][0]["settings"] is None
    assert any("no settings" in note and "SGD" in note for note in it["notes"])
    assert "--trainer none" in refusal(*flags, "--framework", "torchtitan")


def test_a_trainers_rules_are_named_if_only_they_keep_a_layout_from_fitting():
    flags = [*LAYOUT, "--tp=1", "--pp=1", "--microbatch=2", "--recompute=none,selective-layer"]
    free = report(*flags, "--zero=3", "--dp-replicate=1")["layouts"][0]
    flags += ["--memory-limit", f"{free['predicted_allocated_gib'] - Decimal('0.2')}GiB"]
    it = report(*flags)
    assert (it["layouts"][0]["recompute"], it["layouts"][0]["settings"]) == (
        "selective-layer",
        None,
    )
    assert any("torchtitan cannot run recompute" in note for note in it["notes"])


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--tp", "3"], 1, "no layout is possible on 4 GPUs with tp 3"),
        (["--gpus", "3", "--tp", "3"], 1, "tp 3 does not divide heads 8"),
        (["--ep", "2"], 1, "the model has no experts"),
        (["--framework=megatron", "--pp=2", "--schedule=gpipe"], 1, "it has only 1F1B"),
        (["--recompute=none", "--recompute-layers=2"], 1, "goes only with recompute full"),
        (["--global-batch", "64250746560"], 1, "it counts sequences, not tokens"),
        (["--memory-limit", "70"], 2, "is 70 bytes"),
        (["--tp", "2,,4"], 2, "values between commas"),
        (["--tp", "2,x"], 2, "tp: expected a whole number"),
        (["--seq-len", "128,256"], 2, "seq_len: expected a whole number"),
        (["--trainer", "deepspeed"], 2, "expected megatron, torchtitan, train_step or none"),
        (["--trainer", "megatron", "--framework", "fsdp2"], 2, "does not go with"),
        (["--framework", "megatron", "--schedule-file", "x.csv"], 2, "only with the trainer"),
        (["--top", "0"], 2, "from 1 to 50"),
    ],
)
def test_bad_flags_are_refused(flags, status, words):
    assert words in refusal(*LAYOUT, *flags, status=status)
