"""`dovetail pipeline --layers`. Six blocks, and a loss that costs as much as four of them."""

import pytest
from cli_support import load, refusal, report, table, write
from pipeline_support import stage, write_text

HEADER = "name,count,forward_us,backward_input_us,backward_weight_us,activation_bytes\n"
LAYERS = HEADER + "block,6,1500,1500,1500,2048\nloss,1,6000,6000,6000,1024\n"
FLAGS = ["--ranks", "2", "--microbatches", "8", "--schedule", "1f1b"]


def split(name):
    result = report("pipeline", "--layers", name, *FLAGS)
    return result["layers_per_stage"], result["step_us"], result["peak_bytes"]


# Each stage gets 5 blocks' worth. 1F1B takes 8 + 1 turns, and holds two microbatches on rank 0.
BALANCED = ([5, 2], 9 * 5 * 4500, 2 * 5 * 2048)


@pytest.mark.parametrize(
    "text",
    [
        LAYERS,
        "\ufeffMy model\r\n\r\n" + LAYERS.upper().replace("\n", ",\r\n") + ",,,\r\n",
        LAYERS + "Total,7,15000,15000,15000,13312\n",
        LAYERS + "Grand Total:,7,15000,15000,15000,13312\n",
        LAYERS.replace("count", "num_layers").replace("loss", "loss_sum"),
        LAYERS.replace("activation_bytes", "Activation memory (B)"),
        "Layer;Fwd (ms);Bwd (ms);Activations [KiB];Notes\n" + "b;1,5;3;2;x\n" * 6 + "l;6;12;1;\n",
        "forward time (µs)\tbackward (s)\tactivation_bytes\tcount\n1500\t0.003\t2,048\t6\n"
        "6000\t0.012\t1,024\t\n",
    ],
)
def test_csv_as_people_keep_it(text):
    assert split(write_text("layers.csv", text)) == BALANCED


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (LAYERS.replace("count", "copies"), "not understood, and change nothing: copies."),
        (LAYERS + "Summe,1,15000,15000,15000,13312\n", "Line 4 is the sum of the rows above"),
        ("f_us,b_us\n1,2\n2,3\n", "the peak is not known"),
    ],
)
def test_what_is_skipped_or_doubtful_is_noted(text, note):
    assert note in table("pipeline", "--layers", write_text("layers.csv", text), *FLAGS)


def test_json():
    layers = [stage(1500, 1500, 1500, 2048, count=6), stage(6000, 6000, 6000, 1024)]
    document = {"format": "dovetail-layers", "version": 1, "layers": layers}
    assert split(write("layers.json", document)) == BALANCED


def test_the_boundaries_are_shown_and_the_case_can_be_checked():
    flags = ["--layers", write_text("layers.csv", LAYERS), *FLAGS]
    text = table("pipeline", *flags, "-o", "out.csv", "--write-case", "case.json")
    assert "0 (block) to 4 (block)\n" in text
    assert "5 (block) to 6 (loss)\n" in text
    first = load("case.json")["stages"][0]
    assert (first["backward_input_us"], first["backward_weight_us"]) == (0, 5 * 3000)
    assert report("check", "case.json", "out.csv")["step_us"] == BALANCED[1]


def test_compare_gives_each_schedule_the_stages_that_it_needs():
    flags = ["--layers", write_text("layers.csv", LAYERS), "--compare", "--effort", "0"]
    listed = report("pipeline", *flags, "--ranks", "2")["schedules"]
    stages = {row["schedule"]: row["stages"] for row in listed}
    assert (stages["1f1b"], stages["looped-bfs"], stages["zbv"]) == (2, 4, 4)
    listed = report("pipeline", *flags, "--ranks", "4")["schedules"]
    assert listed[-1]["note"] == "needs 8 layers"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "block,1,1,1,1,1\n", "2 stages need as many layers, but there are 1"),
        (HEADER, "it lists no layers"),
        ("a,b\n1,2\n", "found no header"),
        ("name,forward,backward\n", "line 1: the column 'forward' needs a unit"),
        ("forward_us,forward_ms\n", "give the same thing"),
        (LAYERS + "x,1,-5,1,1,1\n", "line 4: forward_us must not be negative"),
        (LAYERS + "x,1,fast,1,1,1\n", "line 4: forward_us must be a number, but is fast"),
        (LAYERS + "x,1,1,,1,1\n", "line 4: backward_input_us is missing"),
        (LAYERS + "x,1.5,1,1,1,1\n", "line 4: count must be a whole number"),
        (LAYERS + "x,1,1,5,1,1,1\n", "line 4: the row has more cells"),
        (LAYERS + "x,1,1,1,1", "line 4: the file ends in the middle of a row"),
        (LAYERS + 'x,1,"1,500",1,1,1\n', "could be a fraction or thousands"),
        ('f_us,b_us,activation_mb,weight_grad_mb\n1,1,"1,100",500\n', "fraction or thousands"),
        ("f_us;b_us\n150;600\n1.500;2.900\n", 'line 3: "1.500" could be a fraction'),
        (LAYERS + "x,5000,1,1,1,1\n", "at most 4096 layers"),
        (LAYERS + "x,4000,9e7,1,1,1\n", "the layers add up to"),
        ('{"format": "dovetail-layers", "version": 1}', '"layers" must be a list'),
        ('{"format": "dovetail-layers", "version": 1, "layers": [{}]}', "layers[0]: forward_us"),
    ],
)
def test_bad_layers_are_refused_with_their_place(text, message):
    refused = refusal("pipeline", "--layers", write_text("layers.csv", text), *FLAGS)
    assert refused.startswith("dovetail: layers.csv: ")
    assert message in refused


def test_the_least_limit_is_over_all_boundaries():
    """Rank 0 holds two microbatches under 1F1B, so it gets two blocks; under auto, three."""
    flags = ["pipeline", "--layers", write_text("layers.csv", LAYERS), *FLAGS, "--memory-limit"]
    message = refusal(*flags, "100")
    assert f"1f1b needs a memory limit of {4 * 2048 + 1024} bytes" in message
    assert f"auto needs {3 * 2048 + 1024} bytes" in message
    assert "what fits as it is: auto" in refusal(*flags, "7168")
    assert report(*flags, "9216")["layers_per_stage"] == [2, 5]
