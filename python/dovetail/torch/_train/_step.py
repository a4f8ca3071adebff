"""train_step(), and the module that it returns."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..._library import StrPath
from ..._options import Option
from ..._step import StepPlan
from .._job._job import Example, Job, job_fields
from .._pass._settings import Settings
from . import _batch, _calibration
from ._parameters import Parameters
from ._planning import Planned, Planner
from ._program import Program
from ._world import World

_MOST_PLANS = 16


def train_step(
    stages: Iterable[nn.Module] | Mapping[Any, nn.Module] | nn.Module,
    *,
    inputs: Any,
    loss: Callable[..., Any] | None = None,
    targets: Any = (),
    keywords: Mapping[str, Any] | None = None,
    microbatches: int,
    ranks: int | None = None,
    stages_per_rank: int | None = None,
    placement: str | Sequence[int] | None = None,
    shard: Any = None,
    dtype: torch.dtype | None = None,
    fusion: bool = True,
    gpus: int | None = None,
    ranks_per_host: int | None = None,
    unknown_size: int | None = None,
    device: StrPath | None = None,
    network: StrPath | None = None,
    memory_bytes: float | None = None,
    optimizer_bytes_per_parameter: float | None = None,
    model_flops: float | None = None,
    name: str | None = None,
    memory_limit: Option = None,
    recompute: bool = False,
    db: Option = None,
    effort: Option = 1,
    save: StrPath | None = None,
    timeout_s: float = 600,
) -> TrainStep:
    """Plans a whole training step, and returns a module that runs this rank's part of it.

    Call it on every rank, with all the stages and the same arguments. Those up to `name` are as in
    `export_job`, with one microbatch as the example. `shard` shards the parameters in place.

    Args:
        fusion: Whether Inductor compiles the work between collectives.
        device, network, db, effort: Where costs come from and how long to search, as in `enable`.
        memory_limit: For each GPU, with its parameters, gradients and optimizer state: a size such
            as "70GiB", or a change to the peak of 1F1B such as "+10%". By default 85% of the GPU.
        recompute: Also choose what each stage computes again in its backward, where that meets the
            limit or shortens the step. Such a step cannot be calibrated.
        save: A folder for the job and its plan, which `dovetail report` explains.
        timeout_s: How long a rank waits for another, here and in every step.
    """
    if isinstance(timeout_s, bool) or not isinstance(timeout_s, int | float) or not timeout_s > 0:
        raise ValueError(f"timeout_s must be a number above 0, not {timeout_s!r}")
    world = World(timeout_s)
    with world.together("plan the step"):
        if gpus not in (None, world.size):
            raise ValueError(f"gpus is {gpus}, but the default process group has {world.size}")
        settings = Settings.read(
            save=save,
            ranks_per_host=ranks_per_host,
            device=device,
            network=network,
            memory_limit=memory_limit,
            recompute=recompute,
            db=db,
            effort=effort,
        )
        fields = job_fields(
            name=name,
            device=None,
            network=None,
            memory_bytes=memory_bytes,
            optimizer_bytes_per_parameter=optimizer_bytes_per_parameter,
            model_flops=model_flops,
        )
        job = Job(
            stages,
            loss=loss,
            microbatches=microbatches,
            ranks=ranks,
            stages_per_rank=stages_per_rank,
            placement=placement,
            shard=shard,
            dtype=dtype,
            fusion=fusion,
            gpus=world.size,
            ranks_per_host=settings.ranks_per_host,
            unknown_size=unknown_size,
            fits_ranks=True,
        )
        example = _batch.normalised(inputs, targets, keywords or {})
        world.width, world.device = job.width, _find_device(job, example)
        given = job.layout | {"gpus_per_host": None, "fusion": fusion, "dtype": dtype}
        given["stages_per_rank"] = stages_per_rank
        world.require_alike("arguments", [f"has {key}={given[key]}" for key in sorted(given)])
        step = TrainStep(job, Planner(job, fields, settings, world, fusion), world, example)
        step._start(stages if isinstance(stages, nn.Module) else None)
    return step


class TrainStep(nn.Module):  # type: ignore[misc]
    """This rank's stages, and the plan that runs them. `train_step` makes one."""

    plan: StepPlan  # of the latest kind of batch that was trained on
    stage_to_rank: list[int]

    def __init__(self, job: Job, planner: Planner, world: World, example: Example) -> None:
        super().__init__()
        self._job, self._planner, self._world, self._example = job, planner, world, example
        self._plans: dict[tuple[str, ...], Planned] = {}
        self._modules_of_job = [part for stage in job.stages for part in stage.modules().values()]

    def _start(self, model: nn.Module | None) -> None:
        world = self._world
        self._modules_of_job += [model] if model is not None else []
        world.require_alike("example", self._facts(self._example, trains=True))
        planned = self._planner.plan(self._example, trains=True)  # it divides a whole model
        self._plans[self._facts(self._example, trains=True)] = planned
        self.plan, self.stage_to_rank = planned.plan, list(world.stage_to_rank)
        world.combine("compilation", None, lambda _: None)  # no module changes unless all succeed
        self._own = [stage for stage in self._job.stages if world.holds(stage.index)]
        for stage in self._own:
            for path, module in stage.modules().items():
                _attach(self, path, module)
        self._sharded = Parameters(self._job, world)
        self.training = any(module.training for module in self._modules_of_job)

    def forward(self, inputs: Any, targets: Any = (), **keywords: Any) -> Tensor:
        """Runs this process's whole batch, and adds the gradients of the mean loss to `.grad`.

        It returns that mean over microbatches and data-parallel ranks. Under torch.no_grad() it
        computes no gradients.
        """
        trains, world = torch.is_grad_enabled(), self._world
        microbatches, facts = self._agree(inputs, targets, keywords, trains)
        plan, program = self._plans[facts]
        with self._running(program):
            values = self._values(program, microbatches)
            for instruction in program.instructions:
                instruction.run(values)
            loss = _mean(program.losses(values), world)
            if trains:
                self.plan, gradients = plan, program.gradients(values)
                del values
                self._sharded.accumulate(gradients)
        return loss

    def calibrate(self, inputs: Any, targets: Any = (), **keywords: Any) -> StepPlan:
        """Times the step's parts on this batch, and plans again with those costs.

        It takes about as long as five steps, and changes no gradient, buffer or random state.
        """
        trains, world = torch.is_grad_enabled(), self._world
        microbatches, facts = self._agree(inputs, targets, keywords, trains)
        program = self._plans[facts].program
        devices = [] if world.device.type == "cpu" else [world.device]
        with self._running(program), torch.random.fork_rng(devices, device_type=world.device.type):
            own = _calibration.measure(
                program, lambda: self._values(program, microbatches, is_trial=True), world
            )
        with world.together("calibrate the step"):
            measurements = world.combine("measurements", own, _calibration.merge)
            planned = self._planner.plan(microbatches[0], trains, measurements)
        self._plans[facts] = planned
        self.plan = planned.plan if trains else self.plan
        return planned.plan

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As torch.nn.utils.clip_grad_norm_, over the parameters of all ranks."""
        with self._world.limited(()):
            return self._sharded.clip_grad_norm_(max_norm, norm_type)

    def train(self, mode: bool = True) -> TrainStep:
        """Other ranks' stages change too, since every rank traces them all."""
        super().train(mode)
        for module in self._modules_of_job:
            module.train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> TrainStep:
        """Each parameter stays the same object, so that to_empty() leaves tied ones tied."""
        before = torch.__future__.get_swap_module_params_on_conversion()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            super()._apply(fn, recurse)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(before)
        return self

    def _facts(self, microbatch: Example, trains: bool) -> tuple[str, ...]:
        """All that calls for another plan, as ends of sentences."""
        facts = ["computes gradients" if trains else "is under no_grad"]
        kind = self._world.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        facts += [f"has autocast to {autocast}" if autocast else "has no autocast"]
        for stage in self._job.stages:
            parts = stage.modules().values()
            modes = [each.training for part in parts for each in part.modules()]
            facts.append(f"has {_tally(modes)} modules of stage {stage.index} in training mode")
            wanted = [trains and p.requires_grad for part in parts for p in part.parameters()]
            facts.append(f"trains {_tally(wanted)} parameters of stage {stage.index}")
        return (*facts, *_batch.describe(microbatch))

    def _agree(
        self, inputs: Any, targets: Any, keywords: Mapping[str, Any], trains: bool
    ) -> tuple[list[Example], tuple[str, ...]]:
        """Returns once all ranks have the same kind of batch, and a plan for it."""
        world, count = self._world, self._job.layout["microbatches"]
        refusal = None
        facts: tuple[str, ...] = ("cannot cut its batch",)
        try:
            batch = _batch.normalised(inputs, targets, keywords)
            microbatches = _batch.split(batch, self._example, count)
            _batch.require_data(microbatches[0], world.holds(0), world.holds(-1))
            facts = self._facts(microbatches[0], trains)
        except ValueError as error:
            refusal = error
        if world.agrees_on(facts) and facts in self._plans:
            return microbatches, facts
        with world.together("run the step"):
            if refusal:
                raise refusal
            world.require_alike("batch", facts)
            self._admit(facts, trains)
            planned = self._planner.plan(microbatches[0], trains)
        self._plans[facts] = planned
        return microbatches, facts

    def _admit(self, facts: tuple[str, ...], trains: bool) -> None:
        first = next(iter(self._plans))
        change = " and ".join(fact for fact in facts if fact not in first) or "has fewer arguments"
        if len(self._plans) == _MOST_PLANS:
            raise ValueError(
                f"the step {change}, and {_MOST_PLANS} other kinds of batch have been planned "
                "already; pad the batches to a few shapes"
            )
        if trains and self._world.rank == 0:
            warnings.warn(f"dovetail plans the step anew, as it {change}", stacklevel=6)

    @contextmanager
    def _running(self, program: Program) -> Iterator[None]:
        """The graphs hold the backward and autocast's casts already."""
        autocast = torch.autocast(self._world.device.type, enabled=False)
        with torch.no_grad(), autocast, self._world.limited(program.groups):
            yield

    def _values(
        self, program: Program, microbatches: list[Example], is_trial: bool = False
    ) -> list[Any]:
        held = {stage.index: self._sharded.inputs(stage, program.updated) for stage in self._own}
        for index, name in program.updated if is_trial else ():
            held[index][name] = held[index][name].clone()
        last, device = len(self._job.stages) - 1, self._world.device
        data = {
            index: [_batch.tensors_for(m, index == 0, index == last, device) for m in microbatches]
            for index in held
        }
        return program.start(held, data)


def _tally(flags: list[bool]) -> str:
    if all(flags) or not any(flags):
        return "all" if any(flags) else "none of the"
    return f"{sum(flags)} (pattern {hashlib.sha256(bytes(flags)).hexdigest()[:6]})"


def _attach(root: nn.Module, path: str, module: nn.Module) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if parent not in root._modules:
            root.add_module(parent, nn.Module())
        root = root._modules[parent]
    root.add_module(name, module)


def _find_device(job: Job, example: Example) -> torch.device:
    """That of the tensors, or of the default process group if none is on an accelerator."""
    held = [tensor for stage in job.stages for tensor in stage.tensors().values()]
    for leaf in (*pytree.tree_leaves(example), *held):
        if isinstance(leaf, Tensor) and leaf.device.type not in ("cpu", "meta"):
            return leaf.device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and dist.is_initialized():
        # Gloo alone serves both kinds of device. Beside NCCL, it leaves the choice to the model.
        backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
        is_on_cpu = any(isinstance(each, nn.Parameter) and each.is_cpu for each in held)
        if backends.get(accelerator.type, "gloo") != "gloo" and not (
            is_on_cpu and "cpu" in backends
        ):
            return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


def _mean(losses: list[Tensor], world: World) -> Tensor:
    """Only the last stage's processes have losses."""
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    if losses:
        total = torch.stack(losses).to(total).mean() / world.width
    if world.size > 1:
        dist.all_reduce(total)
    return total.float()
