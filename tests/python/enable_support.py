"""Runs real gloo ranks under enable(), and reads back what they planned and generated.

Ranks are forked from one server that has imported PyTorch and warmed up Inductor, so that each
job is a new set of processes and yet starts at once.
"""

import json
import logging
import multiprocessing
import os
import pickle
import re
import time
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._inductor.graph import GraphLowering

TIMEOUT_S = 240
PRODUCTS = ("mm", "addmm", "bmm")


@dataclass
class Report:
    """What one rank did."""

    value: object = None
    error: str = ""
    messages: list = field(default_factory=list)
    code: list = field(default_factory=list)  # for each graph, its events
    cache_hits: int = 0

    def said(self, text):
        return [message for message in self.messages if text in message]


class Rank(logging.Handler):
    """Given to the function that a rank runs."""

    def __init__(self, number, size, folder):
        super().__init__()
        self.number, self.size, self.folder = number, size, folder
        self.report = Report()

    def emit(self, record):
        self.report.messages.append(record.getMessage())
        self.signal(record.getMessage())

    def signal(self, text):
        with (self.folder / f"said{self.number}").open("a") as file:
            file.write(text + "\n")

    def await_signal(self, peer, text):
        """Waits until the peer has logged or signalled the text."""
        path = self.folder / f"said{peer}"
        deadline = time.monotonic() + TIMEOUT_S
        while not (path.exists() and text in path.read_text()):
            assert time.monotonic() < deadline, f"rank {peer} never said {text!r}"
            time.sleep(0.02)

    def join(self):
        store = dist.FileStore(str(self.folder / "store"), -1)
        dist.init_process_group(
            "gloo",
            store=store,
            rank=self.number,
            world_size=self.size,
            timeout=timedelta(seconds=TIMEOUT_S),
        )


def _main(function, number, size, folder, arguments, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    rank = Rank(number, size, folder)
    logging.getLogger("dovetail").addHandler(rank)
    logging.getLogger("dovetail").setLevel(logging.DEBUG)  # so that every rank says everything
    counters.clear()
    GraphLowering.save_output_code = lambda code: rank.report.code.append(generated_events(code))
    try:
        rank.report.value = function(rank, **arguments)
    except Exception:
        rank.report.error = traceback.format_exc()
    rank.report.cache_hits = counters["inductor"]["fxgraph_cache_hit"]
    draft = folder / f"draft{number}"
    draft.write_bytes(pickle.dumps(rank.report))
    draft.rename(folder / f"report{number}")
    if rank.report.error:
        (folder / "failed").touch()


def fork(target, *arguments):
    """Starts a process from the server that enable_warm_up.py has prepared."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["enable_warm_up"])
    process = context.Process(target=target, args=arguments)
    here = Path(__file__).parent
    paths = [str(here), str(here.parents[1] / "python"), os.environ.get("PYTHONPATH", "")]
    server = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with mock.patch.dict(os.environ, server, PYTHONPATH=os.pathsep.join(filter(None, paths))):
        process.start()
    return process


def run_ranks(function, folder, *, size=2, may_fail=False, **arguments):
    """Each rank's report. As under torchrun, when one rank fails the others are stopped."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = {"XDG_DATA_HOME": str(folder), "DOVETAIL_DB": ""}
    ranks = []
    try:
        for k in range(size):
            ranks.append(fork(_main, function, k, size, folder, arguments, environment))
        deadline = time.monotonic() + TIMEOUT_S
        while any(rank.is_alive() for rank in ranks) and not (folder / "failed").exists():
            assert time.monotonic() < deadline, "the ranks hang"
            time.sleep(0.05)
    finally:
        for rank in ranks:
            if rank.is_alive():
                rank.kill()
    paths = [folder / f"report{k}" for k in range(size)]
    reports = [
        pickle.loads(path.read_bytes()) if path.exists() else Report(error="it did not finish")
        for path in paths
    ]
    errors = [report.error for report in reports if report.error]
    assert may_fail or not errors, "\n".join(errors)
    return reports


def generated_events(code):
    """The collectives, waits and products of Inductor's code. A wait names what it waits for."""
    events, issued = [], {}
    for line in code[code.index("def call(") :].splitlines():
        call = re.match(
            r"\s*(?:(\w+) = )?(?:torch\.ops\._c10d_functional|extern_kernels)\.(\w+)(.*)", line
        )
        if not call:
            continue
        result, name, arguments = call.groups()
        first = re.search(r"(?<=\()\w+\b(?!\()", arguments)
        assert first, line
        if name == "wait_tensor":
            events.append(f"wait {issued[first.group()]}")
        elif "extern_kernels" not in line:
            issued[result or first.group()] = len(collectives(events))
            events.append(name.rstrip("_"))
        elif name in PRODUCTS:
            events.append("product")
    return events


def planned_events(path, *, original=False):
    plan = json.loads(path.read_text())
    nodes = {node["name"]: node for node in plan["nodes"]}
    events, issued = [], {}
    for name in nodes if original else plan["order"]:
        node = nodes[name]
        operator = [*node["op"].split("."), ""][1]
        if "group" in node:
            issued[name] = len(issued)
            events.append(operator)
        elif operator == "wait_tensor":
            events.append(f"wait {issued[node['inputs'][0]]}")
        elif operator in PRODUCTS:
            events.append("product")
    return events


def collectives(events):
    return [event for event in communication(events) if not event.startswith("wait")]


def communication(events):
    return [event for event in events if event != "product"]


def saved_plans(folder, rank):
    return sorted(folder.glob(f"rank{rank}-*.plan.json"), key=lambda p: int(p.name.split("-")[1]))


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
