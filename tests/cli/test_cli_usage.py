import re
import shlex
import shutil

import pytest
from cli_support import ROOT, refusal, run, table, write_order

COSTS = {"--costs", "--device", "--network"}
FLAGS = {
    "schedule": COSTS | {"--memory-limit", "--effort", "--output", "--order", "--trace"},
    "estimate": COSTS,
    "check": COSTS | {"--memory-limit", "--trace"},
    "devices": set(),
}


def test_the_overview_lists_each_command():
    text = table("--help")
    assert re.findall(r"^  (\w+)  ", text, re.MULTILINE) == list(FLAGS)
    assert table("-h") == table("help") == text
    bare = run()
    assert (bare.returncode, bare.stdout, bare.stderr) == (2, "", text)


def test_the_version_is_the_headers():
    version = re.search(r'DT_VERSION "(.*)"', (ROOT / "include/dovetail.h").read_text())[1]
    assert table("--version") == f"dovetail {version}\n"


@pytest.mark.parametrize("command", FLAGS)
def test_help_lists_each_flag(command):
    text = table(command, "--help")
    assert text.startswith(f"Usage: dovetail {command} ")
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    assert set(listed) == FLAGS[command] | {"--json", "--help"}
    assert table(command, "-h") == table("help", command) == text


@pytest.mark.parametrize("command", FLAGS)
def test_the_examples_in_the_help_run(command):
    shutil.copy("graph.json", "graph.json.gz")
    write_order("dw", "reduce", "wait", "dx")
    table("schedule", "graph.json", "-o", "plan.json")
    examples = table(command, "--help").split("Examples:\n")[1].splitlines()
    assert examples
    for example in examples:
        assert table(*shlex.split(example.split("|")[0])[1:])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("shedule graph.json", "unknown command 'shedule'"),
        ("help shedule", "unknown command 'shedule'"),
        ("--json devices", "options go after the command"),
        ("schedule", "expected GRAPH"),
        ("check", "expected GRAPH ORDER | PLAN"),
        ("schedule graph.json plan.json", "unexpected argument 'plan.json'"),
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
