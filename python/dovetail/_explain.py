"""Why a recorded run's steps take as long as they do, and what would help."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass, field
from typing import Any

from ._command import output_of
from ._library import StrPath, TextFunction, encode_all
from ._options import command_options

_explain = TextFunction("dt_explain", c_void_p, c_size_t, c_void_p)


@dataclass(frozen=True)
class Explanation:
    """What `dovetail explain` finds. As text, it is its conclusions."""

    limit: str  # such as "host", "loader", "communication" or "compute"
    step_ns: int  # the measured mean
    unexplained_ns: int  # of that, by the replay
    conclusions: list[str] = field(repr=False)
    steps: list[dict[str, Any]] = field(repr=False)  # one for each step of each rank
    what_if: list[dict[str, Any]] = field(repr=False)  # the greatest gain first
    notes: list[str] = field(repr=False)
    report: dict[str, Any] = field(repr=False)  # all that `dovetail explain --json` prints

    def __str__(self) -> str:
        return "\n".join(self.conclusions)


def explain(
    *traces: StrPath | Iterable[StrPath],
    what_if: str | Sequence[str] | None = None,
    against: StrPath | None = None,
    device: StrPath | None = None,
    output: StrPath | None = None,
) -> Explanation:
    """Explains the traces, or folders of traces, of one run, and writes the page to `output`.

    For example explain("traces", what_if=["link=2x", "device=B200"]).
    """
    paths = [
        path
        for each in traces
        for path in ([each] if isinstance(each, str | os.PathLike) else each)
    ]
    options = {"what_if": what_if or None, "against": against, "device": device}
    if output is None:
        text = _explain(encode_all(paths), len(paths), command_options(options))
    else:
        text = output_of("explain", paths, {**options, "output": output})
    report = json.loads(text)
    return Explanation(
        limit=report["limit"],
        step_ns=round(report["step_us"] * 1000),
        unexplained_ns=round(report["replay"]["unexplained_us"] * 1000),
        conclusions=report["conclusions"],
        steps=report["steps"],
        what_if=report["what_if"],
        notes=report["notes"],
        report=report,
    )
