"""Writes the job that `dovetail plan` reads, from stage modules or a whole model."""

from __future__ import annotations

import json
import math
import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from ..._graph_file import Record
from ..._options import Option
from .._export._graph import DEFAULT_UNKNOWN_SIZE, first_guessed_shape, require_count
from ._alike import Runs
from ._balance import Balancer
from ._decoder import Decoder
from ._model import is_language_model
from ._stage import Stage, as_data, as_tuple
from ._trace import Purpose, Trace
from ._writer import GraphWriter, NodeTest

_WRAPPERS = (FSDPModule, FullyShardedDataParallel, nn.parallel.DistributedDataParallel)
_PLAIN_FORWARDS = (nn.Module.forward, nn.Sequential.forward)


class Example(NamedTuple):
    """What a job is called with, as `export_job` takes it."""

    inputs: Any
    targets: Any
    keywords: Mapping[str, Any]


def export_job(
    stages: Iterable[nn.Module] | Mapping[Any, nn.Module] | nn.Module,
    path: str | os.PathLike[str],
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
    fusion: bool = False,
    gpus: int | None = None,
    ranks_per_host: int = 8,
    unknown_size: int | None = None,
    device: str | None = None,
    network: str | None = None,
    memory_bytes: float | None = None,
    optimizer_bytes_per_parameter: float | None = None,
    model_flops: float | None = None,
    name: str | None = None,
) -> Path:
    """Trace a pipeline's stages for one microbatch, and write the job and its graphs.

    Only shapes and types are read, so modules and tensors may be on the meta device, and process
    groups may be fake. Nothing is computed or communicated, and the modules are left as they were.

    Args:
        stages: In model order. Each is called with what the one before returned, a tuple being
            unpacked. Or a whole language model, such as one of Hugging Face's, which is split at
            its layers: `inputs` are then its token ids, `targets` its labels, and `loss` takes its
            logits or is left to the model.
        path: The job file, which is returned. The graphs go beside it, in a folder that is made if
            it is missing.
        inputs: The first stage's argument for one microbatch, or a tuple of them.
        loss: Called with the last stage's result and `targets`. If None, that result is the loss.
        targets: A tensor for one microbatch, or a tuple of them.
        keywords: Keyword arguments of every stage, such as positions.
        microbatches: How many make a step.
        ranks: The length of the pipeline. By default each stage has a rank of its own, and a
            whole model has one rank.
        stages_per_rank: For a whole model. By default 1, or as `placement` needs.
        placement: "loop", "v", "consecutive" or each stage's rank. By default the planner
            chooses.
        shard: Shards parameters as FSDP does, over a process group or a DeviceMesh. The first of a
            mesh's two dimensions replicates. A function from a parameter's name to one of these, or
            to None, chooses for each.
        dtype: Parameters and `inputs` are cast to it for computing. Gradients are reduced and kept
            in the parameters' own types.
        fusion: Whether the stages will run under torch.compile, which fuses elementwise work.
        gpus: All processes of the job. By default the size of the default process group, if any.
        ranks_per_host: How many consecutive processes share a machine.
        unknown_size: What to assume for a size that depends on data, as in `export`.
        device, network, memory_bytes, optimizer_bytes_per_parameter, model_flops, name: The job's
            fields of these names.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, or a stage cannot be traced or exported.
        OSError: The files cannot be written.
    """
    target = Path(path)
    fields = job_fields(
        name=target.name.removesuffix(".json") if name is None else name,
        device=device,
        network=network,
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
        gpus=gpus,
        ranks_per_host=ranks_per_host,
        unknown_size=unknown_size,
    )
    hardware = {key: _beside(target, fields.get(key)) for key in ("device", "network")}
    balancer = Balancer(lambda: {"db": "none"} | hardware)
    job.trace(Example(inputs, targets, keywords or {}), Purpose(is_compiled=fusion), balancer)
    job.write(target, fields)
    return target


def _beside(job: Path, name: str | None) -> Option:
    """A job's device or network is a file relative to the job's, or else a built-in name."""
    return job.parent / name if name and (job.parent / name).is_file() else name


def job_fields(
    *, name: Any, device: Any, network: Any, memory_bytes: Any, **amounts: Any
) -> Record:
    """The fields of a job's file that do not bear on its graphs."""
    memory = {key: int(size) for key, size in _amounts(memory_bytes=memory_bytes).items()}
    return _texts(name=name, device=device, network=network) | memory | _amounts(**amounts)


class Job:
    """A pipeline's stages and how they are laid out. Each `trace` may be followed by one `write`.

    A whole model is one stage until its first `trace`, which divides it.
    """

    def __init__(
        self,
        stages: Any,
        *,
        loss: Callable[..., Any] | None,
        microbatches: int,
        ranks: int | None,
        placement: str | Sequence[int] | None,
        shard: Any,
        dtype: torch.dtype | None,
        fusion: bool,
        gpus: int | None,
        ranks_per_host: int,
        unknown_size: int | None,
        stages_per_rank: int | None = None,
        fits_ranks: bool = False,
    ) -> None:
        """With `fits_ranks`, a list of stages gets the longest pipeline that `gpus` allow."""
        stages = getattr(stages, "_orig_mod", stages)  # what torch.compile has wrapped
        is_whole = is_language_model(stages)
        *early, last = _listed_modules([stages] if is_whole else stages)
        if placement is not None and not isinstance(placement, str):
            placement = list(placement)
        self._count = len(early) + 1
        if is_whole:
            self._count, ranks = _count_stages(ranks, stages_per_rank, placement)
        elif stages_per_rank is not None:
            raise ValueError("stages_per_rank is for a whole model; for a list of stages set ranks")
        fits_ranks &= ranks is None and not isinstance(placement, list)
        ranks = 1 if fits_ranks else ranks
        self.layout = _layout(self._count, microbatches, ranks, placement, gpus, ranks_per_host)
        if unknown_size is not None:
            require_count("unknown_size", unknown_size, least=0)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        if not isinstance(fusion, bool):
            raise TypeError(f"fusion must be True or False, not {fusion!r}")
        if loss is not None and not callable(loss):
            raise TypeError(f"loss must be a function or a module, not {type(loss).__name__}")
        self._loss, self._fusion, self._unknown_size = loss, fusion, unknown_size
        self._decoder = Decoder(last, loss, self._count, dtype, shard) if is_whole else None
        if self._decoder:
            self.stages = self._decoder.stages
            return
        self.stages = [Stage(index, module, dtype) for index, module in enumerate(early)]
        self.stages.append(Stage(len(early), last, dtype, is_last=True, loss=loss))
        for stage in self.stages:
            stage.choose_storage(shard)
        if fits_ranks:
            room = self.layout["gpus"] // max(stage.processes() for stage in self.stages)
            self.layout["ranks"] = max(n for n in range(1, self._count + 1) if room % n == 0)

    @property
    def width(self) -> int:
        """How many processes share each rank of the pipeline."""
        return int(self.layout["gpus"] // self.layout["ranks"])

    def trace(self, example: Example, purpose: Purpose, balancer: Balancer | None = None) -> None:
        inputs, targets = as_data(as_tuple(example.inputs)), as_data(as_tuple(example.targets))
        keywords = as_data(dict(example.keywords))
        if self._decoder:
            writer = self._writer(Path(), "layer")
            balance = partial((balancer or Balancer()).choose, self._count, self.layout, writer)
            self._decoder.trace(inputs, targets, keywords, purpose, balance)
            self.stages = self._decoder.stages
        elif self._loss is None and targets:
            raise ValueError(
                "targets are given, but no loss to take them; to use a language model's own, "
                "pass that model without a list"
            )
        else:
            _trace_all(self.stages, inputs, targets, keywords, purpose)
        if purpose.trains and not any(self.stages[-1].graphs.output_gradients):
            raise ValueError("the loss depends on no parameter that requires a gradient")
        if self._unknown_size is None:
            _warn_of_guessed_sizes(self.stages)
        _warn_of_masks(self.stages, purpose.is_compiled)
        _warn_of_uneven_rows(self.stages)

    def ties(self) -> list[list[tuple[int, str]]]:
        """Each parameter that several stages train, as those stages and its name in each."""
        holders = defaultdict(list)
        for stage in self.stages:
            for name in stage.trained():
                holders[stage.identities[name]].append((stage.index, name))
        return [copies for copies in holders.values() if len(copies) > 1]

    def write(self, target: Path, fields: Record, is_eager: NodeTest | None = None) -> None:
        """An earlier job of this name stays whole unless every stage can be exported."""
        stem = target.name.removesuffix(".json")
        job: Record = {"format": "dovetail-stages", "version": 1, "name": stem}
        job |= self.layout | fields
        if ties := self.ties():
            job["tied"] = [[f"{stage}.{name}" for stage, name in copies] for copies in ties]
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{stem}.") as folder:
            writer = self._writer(Path(folder), stem, is_eager)
            job["stages"] = [stage.write(writer) for stage in self.stages]
            Path(folder, target.name).write_text(json.dumps(job, indent=1) + "\n")
            graphs = [entry[half] for entry in job["stages"] for half in ("forward", "backward")]
            for file in (*graphs, target.name):
                Path(folder, file).replace(target.with_name(file))

    def _writer(self, folder: Path, stem: str, is_eager: NodeTest | None = None) -> GraphWriter:
        hosts, size = self.layout["gpus_per_host"], self._unknown_size
        return GraphWriter(folder, stem, hosts, self.width, size, self._fusion, is_eager)


def _listed_modules(stages: Any) -> list[nn.Module]:
    # A container's own forward would be dropped if its children were taken for the stages.
    is_model = isinstance(stages, nn.Module) and type(stages).forward not in _PLAIN_FORWARDS
    if is_model or not isinstance(stages, Iterable):
        raise TypeError(
            f"stages must be a list of modules, not {type(stages).__name__}; pass [model] for one "
            "stage. Only a model with a ModuleList of layers, whose forward takes input_ids and "
            "labels, is split for you"
        )
    modules = list(stages.values() if isinstance(stages, Mapping | nn.ModuleDict) else stages)
    if not modules:
        raise ValueError("stages is empty")
    for index, module in enumerate(modules):
        if not isinstance(module, nn.Module):
            raise TypeError(f"stage {index} must be a torch.nn.Module, not {type(module).__name__}")
        if any(isinstance(part, _WRAPPERS) for part in module.modules()):
            raise TypeError(
                f"stage {index} is wrapped by FSDP or DDP, whose collectives cannot be traced; "
                "give the plain module, and its mesh as shard"
            )
    return modules


def _count_stages(ranks: Any, per_rank: Any, placement: Any) -> tuple[int, int | None]:
    """How many stages a whole model is split into, and over how many ranks."""
    for key, value in (("ranks", ranks), ("stages_per_rank", per_rank)):
        if value is not None:
            require_count(key, value, least=1)
    if isinstance(placement, list):
        if per_rank is not None or not placement:
            raise ValueError(
                "placement as a list needs a rank for each stage, and no stages_per_rank"
            )
        return len(placement), ranks
    return (ranks or 1) * (per_rank or (2 if placement in ("v", "V") else 1)), ranks or 1


def _layout(
    stage_count: int, microbatches: int, ranks: Any, placement: Any, gpus: Any, ranks_per_host: int
) -> Record:
    if placement is not None and not isinstance(placement, str):
        owners = list(placement)
        for owner in owners:
            require_count("a rank in placement", owner, least=0)
        if len(owners) != stage_count:
            raise ValueError(f"placement has {len(owners)} ranks for {stage_count} stages")
        ranks = max(owners) + 1 if ranks is None else ranks
        placement = ",".join(map(str, owners))
    ranks = stage_count if ranks is None else ranks
    if gpus is None:
        gpus = dist.get_world_size() if dist.is_initialized() else ranks
    counts = {"ranks": ranks, "microbatches": microbatches, "gpus": gpus}
    for key, value in (counts | {"ranks_per_host": ranks_per_host}).items():
        require_count(key, value, least=1)
    if ranks > stage_count:
        raise ValueError(f"{ranks} ranks need as many stages, but there are {stage_count}")
    if gpus % ranks:
        raise ValueError(
            f"{gpus} GPUs cannot be shared equally by {ranks} ranks; set ranks to the length of "
            "the pipeline, which by default has a rank for each stage"
        )
    return counts | {"gpus_per_host": ranks_per_host} | _texts(placement=placement)


def _texts(**settings: Any) -> Record:
    given = {key: value for key, value in settings.items() if value is not None}
    for key, value in given.items():
        if not isinstance(value, str):
            raise TypeError(f"{key} must be a string, not {value!r}")
    return given


def _amounts(**settings: Any) -> Record:
    given = {key: value for key, value in settings.items() if value is not None}
    for key, value in given.items():
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise TypeError(f"{key} must be a number, not {value!r}")
        if not 0 <= value < math.inf:
            raise ValueError(f"{key} must be finite and at least 0, not {value!r}")
    return given


def _trace_all(
    stages: list[Stage], arguments: Any, targets: Any, keywords: dict[str, Any], purpose: Purpose
) -> None:
    earlier: Runs[Trace] = Runs()
    for stage in stages:
        arguments = as_tuple(stage.trace(arguments, keywords, targets, purpose, earlier))
    # A stage that ignores an input sends no gradient back, which may leave others without one.
    for stage, following in zip(stages[-2::-1], stages[::-1], strict=False):
        unneeded = {k for k, node in enumerate(following.input_gradients()) if node is None}
        if any(stage.graphs.output_gradients[k] for k in unneeded):
            stage.retrace_without(unneeded, earlier)


def _warn_of_guessed_sizes(stages: list[Stage]) -> None:
    for stage in stages:
        if guessed := first_guessed_shape(stage.graphs.forward.graph):
            warnings.warn(
                f"in stage {stage.index}, the shape of node '{guessed.name}' depends on data; "
                f"assuming {DEFAULT_UNKNOWN_SIZE} for each such size (set unknown_size to choose)",
                stacklevel=4,
            )
            return


def _warn_of_masks(stages: list[Stage], is_compiled: bool) -> None:
    masked = [stage for stage in stages if stage.traced.masks]
    if not masked:
        return
    stage = max(masked, key=lambda stage: bool(stage.traced.doubt))
    text = (
        f"in stage {stage.index}, attention has a mask, so it is costed for every query and key: "
        "twice the work of is_causal=True"
    )
    if stage.traced.doubt:
        text += (
            f". Whether eager mode would drop the mask cannot be known, as {stage.traced.doubt}; "
            "if batches are neither padded nor packed, give the stage no mask and no positions"
        )
    elif is_compiled:
        text += ". Some libraries build that mask only under torch.compile; compare fusion=False"
    warnings.warn(text, stacklevel=4)


def _warn_of_uneven_rows(stages: list[Stage]) -> None:
    """One warning of each kind, since a model repeats its layers."""
    stored = [
        (f"stage {stage.index}, '{name}'", sharding)
        for stage in stages
        for name, sharding in stage.shardings.items()
    ]
    for is_padded in (False, True):
        found = [pair for pair in stored if (pair[1].is_wasteful() if is_padded else pair[1].dim)]
        if not found:
            continue
        place, sharding = max(found, key=lambda pair: math.prod(pair[1].shape))
        others = f" (and {len(found) - 1} more)" if found[1:] else ""
        outcome = (
            "No dimension divides evenly, so all of that is stored and sent; "
            "shard it over a smaller group"
            if is_padded
            else f"It is sharded along dimension {sharding.dim} instead; fully_shard does so if "
            f"its shard_placement_fn returns Shard({sharding.dim})"
        )
        warnings.warn(
            f"{place}{others}: sharding {list(sharding.shape)} by rows pads it to "
            f"{sharding.padded_rows()} rows. {outcome}",
            stacklevel=4,
        )
