import re
import shlex
import shutil
from pathlib import Path

import pytest
from cli_support import ROOT, refusal, run, table, write_order
from costs_support import job, load

COSTS = "--costs --device --network --db --require-measured --sustained --align --kernels"
SIMULATION = f"{COSTS} --fusion --links --overlap-slowdown --memory-limit --trace"
FLAGS = {
    "explain": "--what-if --against --device --output",
    # Besides a run's fields, which test_cli_predict.py holds to the table's columns.
    "predict": "--table --job --list-models --db --links --overlap-slowdown --effort --csv",
    "layout": "--trainer --top --memory-limit --schedule-file --db --links --overlap-slowdown "
    "--effort",
    "schedule": f"{SIMULATION} --effort --output --order --bucket --graph",
    "estimate": f"{COSTS} --fusion",
    "check": f"{SIMULATION} --ranks --pairs",
    "pipeline": "--schedule --memory-limit --ranks --microbatches --stages-per-rank --placement "
    "--costs --bytes --transfer-us --layers --output --lower --trace --write-case --compare "
    "--sweep-memory --effort --csv --pytorch",
    "split": "--output --stage --input-gradients --parameters --data --no-gather --no-weight "
    "--no-reduce",
    "multiplex": "--output --parameters --data --forward-first",
    "plan": f"{SIMULATION} --effort --output --compare --microbatches --cuts --form --recompute",
    "report": f"{COSTS} --fusion --links --overlap-slowdown --output --reschedule --job --effort",
    "run": f"{COSTS} --backend --steps --compare --inputs --outputs --seed --replay --cuda-graph "
    "--slow-link --timeout --ranks --schedule --trace",
    "profile": "--backend --slow-link --timeout --ranks --calibrate --run --keep --db",
    "devices": "",
    "import": "--run --device --system --collective --ranks --hosts --ranks-per-host --db",
    "costs runs": "--db --csv",
    "costs top": "--db --csv --by --run --device --limit",
    "costs get": "--dtype --bytes --ranks --hosts --limit --device --sustained --network --db "
    "--align --csv",
    "costs diff": "--db --csv --limit",
    "costs stragglers": "--db --csv",
    "costs predict": "--spread --device --sustained --network --db --align --csv",
    "costs sql": "--db --csv",
    "costs merge": "--db --csv",
    "costs forget": "--db --csv",
}


def listed_commands(text):
    return re.findall(r"^  (\w+(?: \w+)?)  ", text, re.MULTILINE)


def test_the_overview_lists_each_command():
    text = table("--help")
    assert listed_commands(text) == list(FLAGS)
    assert table("-h") == table("help") == text
    bare = run()
    assert (bare.returncode, bare.stdout, bare.stderr) == (2, "", text)


def test_a_family_lists_its_own_commands():
    text = table("costs", "--help")
    assert listed_commands(text) == [name[6:] for name in FLAGS if name.startswith("costs ")]
    assert table("help", "costs") == text
    bare = run("costs")
    assert (bare.returncode, bare.stdout) == (2, "")
    assert bare.stderr.startswith(text)


def test_the_version_is_the_headers():
    version = re.search(r'DT_VERSION "(.*)"', (ROOT / "include/dovetail.h").read_text())[1]
    assert table("--version") == f"dovetail {version}\n"


@pytest.mark.parametrize("command", FLAGS)
def test_help_lists_each_flag(command):
    words = command.split()
    text = table(*words, "--help")
    assert text.startswith(f"Usage: dovetail {command} ")
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text.split("\nOptions:")[1], re.MULTILINE)
    assert sorted(listed) == sorted([*FLAGS[command].split(), "--json", "--help"])
    assert table(*words, "-h") == table("help", *words) == text


def make_what_the_examples_name():
    Path("examples").symlink_to(ROOT / "examples")
    for name in ("graph.json.gz", "forward.json", "backward.json"):
        shutil.copy("graph.json", name)
    write_order("dw", "reduce", "wait", "dx")
    table("schedule", "graph.json", "-o", "plan.json")
    Path("traces").mkdir()
    load(*job("traces/a", [100, 200]), *job("traces/b", [100, 300], day=1))
    load("traces", "--db", "costs.db")
    for folder, letter in (("run", "a"), ("later_run", "b")):
        shutil.copytree("traces", folder, ignore=shutil.ignore_patterns(f"[!{letter}]*"))
    Path("matmuls.csv").write_text("device,dtype,m,n,k,time_us\nH100,bf16,64,64,64,3\n")
    Path("shapes.csv").write_text("dtype,m,n,k\nbf16,64,64,64\n")
    shutil.copy(ROOT / "tests/cli/version1/all_reduce.log", ".")


# Those two need launchers and GPUs; their own tests run each form.
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("layout", "plan")))
        for name in FLAGS
        if name not in ("run", "profile")
    ],
)
def test_the_examples_in_the_help_run(command):
    make_what_the_examples_name()
    examples = table(*command.split(), "--help").split("Examples:\n")[1].splitlines()
    assert examples
    for example in examples:
        result = run(*shlex.split(re.split(" [|>] ", example)[0])[1:])
        assert result.returncode == 0, result.stderr
        assert result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("shedule graph.json", "unknown command 'shedule'"),
        ("help shedule", "unknown command 'shedule'"),
        ("--json devices", "options go after the command"),
        ("schedule", "expected GRAPH"),
        ("check", "expected GRAPH ORDER | PLAN"),
        ("estimate graph.json plan.json", "unexpected argument 'plan.json'"),
        ("costs best", "unknown command 'best'"),
        ("costs top --by speed", "operator, kernel or collective"),
        ("costs top --limit -1", "a whole number from 0"),
        ("costs top --csv --json", "do not go together"),
        ("costs diff 1", "expected BEFORE AFTER"),
        ("costs runs --db --json", "--db needs a file's name"),
        ("devices H100", "unexpected argument 'H100'"),
        ("schedule graph.json --fast", "unknown option '--fast'"),
        ("schedule graph.json -x", "unknown option '-x'"),
        ("schedule graph.json -é", "unknown option"),
        ("estimate graph.json --effort 2", "unknown option '--effort'"),
        ("schedule graph.json --effort", "--effort needs a value"),
        ("schedule graph.json --json=yes", "--json takes no value"),
        ("schedule graph.json --effort many", "effort 'many'"),
        ("schedule graph.json --costs measured", "auto, given or model"),
        ("schedule graph.json --memory-limit 40G", "40GiB or 40GB"),
        ("schedule graph.json -o --json", "--output needs a file's name, not '--json'"),
        ("schedule graph.json --trace=", "--trace needs a file's name"),
        ("schedule graph.json --order -", "/dev/stdout"),
    ],
)
def test_bad_usage_exits_with_2(arguments, cause):
    message = refusal(*arguments.split(), status=2)
    assert cause in message
    assert message.endswith("--help'.\n")


def test_flags_may_come_first_and_a_graph_may_look_like_one():
    shutil.copy("graph.json", "-g")
    wanted = table("schedule", "graph.json", "--memory-limit", "+25%", "--json")
    assert table("schedule", "--json", "--memory-limit=+25%", "--", "-g") == wanted
