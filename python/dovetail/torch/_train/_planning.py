"""Makes the program for one kind of batch: all ranks trace, the first plans, and all compile."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Mapping
from ctypes import c_char_p, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch

from ..._graph_file import Record
from ..._library import TextFunction, encode
from ..._options import Option, command_options, database_of
from ..._sqlite_guard import using_sqlite
from ..._step import StepPlan, step_plan
from .._job._balance import Balancer
from .._job._job import Example, Job
from .._job._stage import Stage
from .._job._trace import Purpose, slots_in
from .._pass._hardware import options_for
from .._pass._settings import Settings
from ._functions import Functions
from ._pieces import depends_on_values
from ._program import Program
from ._world import World

# The rest is for the driver, NCCL's buffers, workspaces and the allocator's fragments.
_USABLE_SHARE = 0.85

_plan_training = TextFunction("dt_plan_training", c_char_p, c_char_p, c_void_p)


class Planned(NamedTuple):
    plan: StepPlan
    program: Program


class Planner:
    def __init__(
        self, job: Job, fields: Record, settings: Settings, world: World, compiles: bool
    ) -> None:
        self._job, self._fields, self._settings = job, fields, settings
        self._world, self._compiles = world, compiles
        self.functions = Functions()
        self._first: StepPlan | None = None

    def plan(self, example: Example, trains: bool, measurements: Record | None = None) -> Planned:
        """Call it inside `World.together`. Later plans keep the first one's placement."""
        job, world = self._job, self._world
        balancer = Balancer(
            lambda: options_for(world.device, self._settings),
            lambda choose: world.combine("stages", None, lambda _: choose()),
        )
        job.trace(example, Purpose(device=world.device, trains=trains), balancer)
        _require_one_loss(job.stages[-1])
        with tempfile.TemporaryDirectory(prefix="dovetail.") as temporary:
            is_saved = self._settings.save and world.rank == 0 and trains
            path = Path((is_saved and self._settings.save) or temporary, "job.json")
            job.write(path, self._job_fields(), depends_on_values)
            world.require_alike("trace", [_describe(stage) for stage in job.stages])
            answer = world.combine(
                "plan", None, lambda _: self._ask(path, trains, bool(is_saved), measurements)
            )
        report = json.loads(answer)
        listing, plan = report.pop("program"), step_plan(report)
        if self._first is None:
            self._first, world.stage_to_rank = plan, plan.stage_to_rank
            world.start()
        with torch.no_grad(), torch.autocast(world.device.type, enabled=False):
            return Planned(plan, Program(job, listing, world, self.functions, self._compiles))

    def _job_fields(self) -> Record:
        fields, device = dict(self._fields), self._world.device
        if self._first:
            fields["placement"] = ",".join(map(str, self._first.stage_to_rank))
        if device.type != "cpu":
            whole = torch.get_device_module(device).get_device_properties(device).total_memory
            fields.setdefault("memory_bytes", int(_USABLE_SHARE * whole))
        return fields

    def _ask(self, path: Path, trains: bool, is_saved: bool, measurements: Record | None) -> str:
        options: Mapping[str, Option] = {
            **options_for(self._world.device, self._settings),
            "cuts": "coarse",
            "output": path.with_name("plan.json") if is_saved else None,
        }
        if not trains and self._first and (cap := self._first.report["memory_bytes"]):
            # A job without gradients reserves nothing for the optimizer, whose state still exists.
            held = max(rank["optimizer_bytes"] for rank in self._first.report["ranks"])
            options = {**options, "memory_limit": cap - held}
        timed = None if measurements is None else json.dumps(measurements).encode()
        with using_sqlite(database_of(options)):
            return _plan_training(encode(path), timed, command_options(options))


def _require_one_loss(last: Stage) -> None:
    results = slots_in(last.traced.result)
    if len(results) != 1 or any(size != 1 for size in results[0].shape):
        raise ValueError(f"the loss must be one number, but it is {', '.join(map(str, results))}")


def _describe(stage: Stage) -> str:
    """Sizes and constants may differ between ranks, since each runs its own nodes."""
    nodes = [*stage.graphs.forward.graph.nodes, *stage.graphs.backward.graph.nodes]
    calls = [node for node in nodes if node.op == "call_function"]
    text = repr([(node.name, str(node.target), node.all_input_nodes) for node in calls])
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"traces stage {stage.index} to {len(calls)} operators with the digest {digest}"
