"""Predictions of whole training runs from their sizes, and the choice of their layouts."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass, field
from typing import Any, overload

from ._command import output_of
from ._database import Rows, Table, answer_for_table, refuse_documents
from ._library import StrPath, TextFunction, encode_all
from ._options import Option, command_options, database_of, flag_value
from ._sqlite_guard import is_locked_here, using_sqlite

_predict = TextFunction("dt_predict", c_void_p, c_size_t, c_void_p)
_layout = TextFunction("dt_choose_layout", c_void_p, c_size_t, c_void_p)

# Any other keyword describes the run.
_SHARED_OPTIONS = ("db", "effort", "links", "overlap_slowdown")
_COMMANDS = {
    "predict": (_predict, ("job", "table")),
    "layout": (_layout, ("memory_limit", "schedule_file", "top", "trainer")),
}


@dataclass(frozen=True)
class Prediction:
    """One run's predicted step, and the peak memory of its fullest GPU."""

    step_ns: int
    low_ns: int  # this and the next are the ends of the step's 90% interval
    high_ns: int
    tokens_per_s: float
    mfu: float | None  # of the dense 16-bit peak, from 0 to 1; None if that is not known
    allocated_bytes: int
    reserved_bytes: int
    fits: bool | None  # None if the device's memory size is not known
    notes: list[str] = field(repr=False)
    report: dict[str, Any] = field(repr=False)  # all that `dovetail predict --json` prints


@overload
def predict(model: StrPath | None = None, *, table: None = None, **flags: Option) -> Prediction: ...
@overload
def predict(model: StrPath | None = None, *, table: Table, **flags: Option) -> Rows: ...
def predict(
    model: StrPath | None = None, *, table: Table | None = None, **flags: Option
) -> Prediction | Rows:
    """Predicts a run as `dovetail predict` does, or each row of a CSV file or a list of rows.

    For example predict("llama3-8b", gpus=8, device="H100", seq_len=8192, recompute="full").
    """
    flags["model"] = model
    refuse_documents(flags)
    if table is not None:
        return answer_for_table(
            table, lambda path: Rows(**_report("predict", {**flags, "table": path}))
        )
    report = _report("predict", flags)
    return Prediction(
        step_ns=round(report["step_us"] * 1000),
        low_ns=round(report["low_us"] * 1000),
        high_ns=round(report["high_us"] * 1000),
        tokens_per_s=report["tokens_per_s"],
        mfu=report["mfu"],
        allocated_bytes=report["allocated_bytes"],
        reserved_bytes=report["reserved_bytes"],
        fits=report["fits"],
        notes=report["notes"],
        report=report,
    )


@dataclass(frozen=True)
class Layouts:
    """What `dovetail layout` finds."""

    layouts: list[dict[str, Any]]  # those that fit, best first, each with its trainer's "settings"
    fewest_gpus: int | None  # on which one would fit, if none does
    notes: list[str] = field(repr=False)
    report: dict[str, Any] = field(repr=False)  # all that `dovetail layout --json` prints


def layout(model: StrPath | None = None, **flags: Option | Sequence[int | str]) -> Layouts:
    """Finds the fastest layouts that fit, as `dovetail layout` does. A list narrows a choice.

    For example layout("llama3-70b", gpus=512, seq_len=8192, global_batch=1024, tp=[4, 8]).
    """
    joined: dict[str, Any] = {
        name: ",".join(map(flag_value, value)) if isinstance(value, list | tuple | range) else value
        for name, value in {**flags, "model": model}.items()
    }
    refuse_documents(joined)
    report = _report("layout", joined)
    return Layouts(report["layouts"], report["fewest_gpus"], report["notes"], report)


def _report(command: str, flags: Mapping[str, Option]) -> dict[str, Any]:
    function, own_options = _COMMANDS[command]
    options = {
        name: value for name, value in flags.items() if name in _SHARED_OPTIONS + own_options
    }
    fields = {
        name: flag_value(value)
        for name, value in flags.items()
        if name not in options and value is not None
    }
    database = database_of(options)
    if is_locked_here(database):
        return dict(json.loads(output_of(command, [], {**fields, **options, "db": database})))
    texts = encode_all([f"{name}={value}" for name, value in fields.items()])
    with using_sqlite(database):
        return dict(json.loads(function(texts, len(fields), command_options(options))))
