#!/usr/bin/env python3
"""Draw a trace from `dovetail schedule --trace` as an SVG picture."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

Event = dict[str, Any]

WIDTH, LEFT, RIGHT = 900, 84, 20
ROW, GAP, MEMORY_HEIGHT = 18, 4, 40
COMPUTE_COLOUR, STALL_COLOUR, MEMORY_COLOUR = "#3b75af", "#f4d3d0", "#b9c0c9"
GROUP_COLOURS = ("#e08a2e", "#4c9f70", "#8e6bbf", "#a0785a")


@dataclass
class Scale:
    step_us: float
    peak_bytes: int

    def x(self, time_us: float) -> float:
        return LEFT + time_us / self.step_us * (WIDTH - LEFT - RIGHT)


def label(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def bars(slices: list[Event], scale: Scale, y: int, colour: str) -> str:
    """Slices that touch are drawn as one, which keeps the file small."""
    spans: list[list[float]] = []
    for event in sorted(slices, key=lambda event: event["ts"]):
        start, end = scale.x(event["ts"]), scale.x(event["ts"] + event["dur"])
        if spans and start - spans[-1][1] < 0.05:
            spans[-1][1] = end
        else:
            spans.append([start, end])
    path = "".join(f"M{start:.1f} {y}H{end:.1f}v{ROW}H{start:.1f}z" for start, end in spans)
    return f'<path fill="{colour}" d="{path}"/>'


def memory_area(events: list[Event], end_us: float, scale: Scale, base: int) -> str:
    steps = "".join(
        f"H{scale.x(event['ts']):.1f}"
        f"V{base - event['args']['bytes'] / scale.peak_bytes * MEMORY_HEIGHT:.1f}"
        for event in events
        if event["ph"] == "C"
    )
    return f'<path fill="{MEMORY_COLOUR}" d="M{LEFT} {base}{steps}H{scale.x(end_us):.1f}V{base}z"/>'


def end_of(events: list[Event]) -> float:
    return max((event["ts"] + event["dur"] for event in events if event["ph"] == "X"), default=1.0)


def peak_of(events: list[Event]) -> int:
    return max(1, *(int(event["args"]["bytes"]) for event in events if event["ph"] == "C"))


def draw_order(events: list[Event], scale: Scale, y: int, parts: list[str]) -> int:
    """Append one order's rows, starting at `y`. Returns where they end."""
    title, *tracks = (event for event in events if event["ph"] == "M")
    figures = f"{end_of(events) / 1000:.1f} ms, peak {peak_of(events) / 2**30:.2f} GiB"
    parts.append(label(LEFT, y + 12, f"{title['args']['name']}, {figures}", 'font-weight="bold"'))
    y += ROW + GAP

    def slices(track: Event) -> list[Event]:
        return [event for event in events if event["ph"] == "X" and event["tid"] == track["tid"]]

    compute, stalls, *groups = tracks
    parts.append(bars(slices(stalls), scale, y, STALL_COLOUR))
    for k, track in enumerate([compute, *groups]):
        colour = GROUP_COLOURS[(k - 1) % len(GROUP_COLOURS)] if k else COMPUTE_COLOUR
        parts.append(label(LEFT - 8, y + 13, track["args"]["name"], 'text-anchor="end"'))
        parts.append(bars(slices(track), scale, y, colour))
        y += ROW + GAP
    parts.append(label(LEFT - 8, y + MEMORY_HEIGHT - 4, "memory", 'text-anchor="end"'))
    parts.append(memory_area(events, end_of(events), scale, y + MEMORY_HEIGHT))
    return y + MEMORY_HEIGHT + ROW


def time_axis(scale: Scale, y: int) -> Iterator[str]:
    decade = 10 ** math.floor(math.log10(scale.step_us / 8))
    tick_us = next(k * decade for k in (1, 2, 5, 10) if scale.step_us <= 8 * k * decade)
    yield f'<path stroke="#555" d="M{LEFT} {y}H{WIDTH - RIGHT}"/>'
    for k in range(int(scale.step_us // tick_us) + 1):
        x = scale.x(k * tick_us)
        yield f'<path stroke="#555" d="M{x:.1f} {y}v4"/>'
        yield label(x, y + 17, f"{k * tick_us / 1000:g} ms", 'text-anchor="middle"')


def draw(events: list[Event]) -> str:
    scale = Scale(end_of(events), peak_of(events))
    parts: list[str] = []
    y = 12
    for process in sorted({event["pid"] for event in events}):
        y = draw_order([event for event in events if event["pid"] == process], scale, y, parts)
    parts += time_axis(scale, y - 8)
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 20}" '
        'font-family="sans-serif" font-size="12" fill="#222">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="not gzipped")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    events = json.loads(arguments.trace.read_bytes())["traceEvents"]
    arguments.picture.write_text(draw(events), encoding="utf-8")


if __name__ == "__main__":
    main()
