"""Makes the program for one kind of batch: all ranks trace, the first plans, and all compile."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_char_p, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch
from torch.fx import Graph

from ..._errors import Error
from ..._graph_file import Record
from ..._library import TextFunction, encode
from ..._options import Option, command_options, database_of
from ..._sqlite_guard import using_sqlite
from ..._step import StepPlan, step_plan
from .._export._trust import name_of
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
        _check_updates(job.stages)
        if self._first is None:
            world.require_alike("parameters", list(_sharded_shapes(job)))
        with tempfile.TemporaryDirectory(prefix="dovetail.") as temporary:
            is_saved = self._settings.save and world.rank == 0 and trains
            path = Path((is_saved and self._settings.save) or temporary, "job.json")
            job.write(path, self._job_fields(), depends_on_values)
            _match_traces(job.stages, world)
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

    def _ask(self, path: Path, trains: bool, is_saved: bool, measurements: Record | None) -> bytes:
        options: Mapping[str, Option] = {
            **options_for(self._world.device, self._settings),
            "cuts": "coarse",
            "recompute": self._settings.recompute and trains,
            "output": path.with_name("plan.json") if is_saved else None,
        }
        if not trains and self._first and (cap := self._first.report["memory_bytes"]):
            # A job without gradients reserves nothing for the optimizer, whose state still exists.
            held = max(rank["optimizer_bytes"] for rank in self._first.report["ranks"])
            options = {**options, "memory_limit": cap - held}
        timed = None if measurements is None else json.dumps(measurements).encode()
        with using_sqlite(database_of(options)):
            try:
                return _plan_training(encode(path), timed, command_options(options))
            except Error as error:  # the user knows nothing of a temporary file
                raise type(error)(str(error).removeprefix(f"{path}: ")) from None


def _require_one_loss(last: Stage) -> None:
    results = slots_in(last.traced.result)
    if len(results) != 1 or any(size != 1 for size in results[0].shape):
        raise ValueError(f"the loss must be one number, but it is {', '.join(map(str, results))}")


def _check_updates(stages: Sequence[Stage]) -> None:
    for stage in stages:
        for (name, key), node in zip(stage.identities.items(), stage.graphs.inputs, strict=False):
            if node not in stage.graphs.updates:
                continue
            write, stored = f"stage {stage.index} writes to '{name}'", stage.shardings.get(name)
            if stored and (stored.shards or stored.dtype != node.meta["val"].dtype):
                raise ValueError(
                    f"{write}, of which it has only a gathered or cast copy; change that "
                    "parameter between steps"
                )
            for other in stages:
                if other is not stage and key in other.identities.values():
                    raise ValueError(
                        f"{write}, which stage {other.index} also holds, so its value there would "
                        "depend on the plan; give each stage its own, or pass it on as a result"
                    )


def _sharded_shapes(job: Job) -> Iterator[str]:
    for stage in job.stages:
        tensors = stage.tensors()
        for name, sharding in stage.shardings.items():
            if sharding.shards or sharding.replicas:
                whole = f"{sharding.dtype} {list(tensors[name].shape)}"
                yield f"shards '{name}' of stage {stage.index} as {whole}"


def _match_traces(stages: Sequence[Stage], world: World) -> None:
    """Gives each node its name on the first rank, whose trace is planned.

    Names, sizes and constants may differ, as where each rank takes its own slice of a tensor.
    """
    graphs = {
        f"the {half} of stage {stage.index}": getattr(stage.graphs, half).graph
        for stage in stages
        for half in ("forward", "backward")
    }
    world.require_alike("trace", [fact for pair in graphs.items() for fact in _describe(*pair)])
    results = (
        f"gets {slot} from stage {s.index}" for s in stages for slot in slots_in(s.traced.result)
    )
    world.require_alike("stages' results", list(results), only_peers=True)
    nodes = [node for graph in graphs.values() for node in graph.nodes]
    names = world.combine("names", None, lambda _: [node.name for node in nodes])
    for node, name in zip(nodes, names, strict=True):
        node.name = name


def _describe(label: str, graph: Graph) -> Iterator[str]:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    for node, number in numbers.items():
        kind = name_of(node.target) if node.op == "call_function" else node.op
        sources = [numbers[source] for source in node.all_input_nodes]
        yield f"has {kind} of nodes {sources} as node {number} in {label}"
