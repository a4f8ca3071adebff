"""Plans for a whole training step, and the rewrites of graphs that such a plan uses."""

from __future__ import annotations

import json
from ctypes import c_char_p, c_void_p
from dataclasses import dataclass, field
from typing import Any

from ._command import output_of
from ._library import StrPath, TextFunction, encode
from ._options import Option, command_options, database_of, flag_value, without_false
from ._sqlite_guard import is_locked_here, using_sqlite

_plan_step = TextFunction("dt_plan_step", c_char_p, c_void_p)
_split = TextFunction("dt_split", c_char_p, c_void_p)
_multiplex = TextFunction("dt_multiplex", c_char_p, c_char_p, c_void_p)


@dataclass(frozen=True)
class StepPlan:
    """The simulated figures of a planned step."""

    step_ns: int
    lower_bound_ns: int
    mfu: float  # model flops utilisation, from 0 to 1
    peak_bytes: int  # on the fullest GPU
    stage_to_rank: list[int]
    report: dict[str, Any] = field(repr=False)  # all that `dovetail plan --json` prints


def plan(job: StrPath, output: StrPath | None = None, **options: Option) -> StepPlan:
    """Plans the step of a job file, as `dovetail plan` does, and writes the plan to `output`."""
    if options.get("fusion") is not None:  # the flag takes a value, so False is not its absence
        options["fusion"] = flag_value(options["fusion"])
    options = {"output": output} | without_false(options)
    if is_locked_here(database_of(options)):
        report = json.loads(output_of("plan", [job], options))
    else:
        with using_sqlite(database_of(options)):
            report = json.loads(_plan_step(encode(job), command_options(options)))
    return step_plan(report)


def step_plan(report: dict[str, Any]) -> StepPlan:
    return StepPlan(
        step_ns=round(report["step_us"] * 1000),
        lower_bound_ns=round(report["lower_bound_us"] * 1000),
        mfu=report["mfu"],
        peak_bytes=report["peak_bytes"],
        stage_to_rank=report["stage_to_rank"],
        report=report,
    )


def split(path: StrPath, output: StrPath | None = None, **options: Option) -> dict[str, Any]:
    """Cuts a backward graph, or a job's `stage`, as `dovetail split` does, and returns its JSON."""
    return dict(json.loads(_split(encode(path), command_options({"output": output, **options}))))


def multiplex(
    forward: StrPath, backward: StrPath, output: StrPath | None = None, **options: Option
) -> dict[str, Any]:
    """Joins two microbatches' graphs, as `dovetail multiplex` does, and returns its JSON."""
    flags = command_options({"output": output, **options})
    return dict(json.loads(_multiplex(encode(forward), encode(backward), flags)))
