"""The one line in a training script. Inductor is imported only when that line runs."""

from __future__ import annotations

import atexit
import importlib
from collections.abc import Iterable

import torch

from ..._errors import Error
from ..._library import StrPath
from ..._options import Option
from .._base._version import SUPPORTED
from .._pass._log import forget_warnings, warn_once
from .._pass._settings import Settings

_NEEDED = {
    "torch._dynamo.symbolic_convert": ("tls",),
    "torch._functorch._aot_autograd.descriptors": ("InputMutationAOTOutput",),
    "torch._inductor.codegen.segmented_tree": ("SegmentedTree",),
    "torch._inductor.config": (
        "joint_custom_post_pass",
        "custom_partitioner_fn",
        "post_grad_custom_pre_pass",
        "post_grad_custom_post_pass",
        "_pre_fusion_custom_pass",
        "_post_fusion_custom_pass",
    ),
    "torch._inductor.custom_graph_pass": ("CustomGraphPass", "CustomPartitionerFn"),
    "torch._inductor.dependencies": ("WeakDep",),
    "torch._inductor.pattern_matcher": ("stable_topological_sort",),
    "torch._inductor.runtime.cache_dir_utils": ("cache_dir",),
    "torch._inductor.utils": ("contains_collective", "contains_wait"),
    "torch.distributed.distributed_c10d": ("_get_default_store", "_resolve_process_group"),
}


def enable(
    db: StrPath | None = None,
    memory_limit: str | int | None = None,
    *,
    device: StrPath | None = None,
    network: StrPath | None = None,
    bucket: bool = False,
    recompute: bool = False,
    collective_order: str = "auto",
    save: StrPath | None = None,
    ranks_per_host: int | None = None,
    unknown_size: int | None = None,
    pure: Iterable[object] | None = None,
    **options: Option,
) -> None:
    """Reorder every graph that torch.compile makes from now on, to overlap its collectives.

    Call it on all ranks, in the thread that runs the model, before or after init_process_group().
    It communicates nothing. A second call replaces the first, and must be made on all ranks.

    Args:
        db: The cost database. By default that of the `dovetail` command; "none" for no database.
        memory_limit: A change to what a step allocates under stock torch.compile, such as "+10%".
            Or, for each graph with its inputs, bytes or a size such as "40GiB". By default, no
            more than under stock torch.compile.
        device: A built-in device, a device file, or a device in the database. By default the
            device that the graph's tensors are on.
        network: Likewise a network.
        bucket: Also merge collectives, where that shortens the step. All ranks that share a group
            must then run the same program. See docs/guides/pytorch.md.
        recompute: Also choose what each backward computes or gathers again, to meet `memory_limit`.
            That limit is then for a forward and its backward together, and a size includes all
            of the forward's inputs. See docs/guides/pytorch.md.
        collective_order: How far collectives may pass each other: "auto", "any", "group" or
            "keep". It must be the same on all ranks. "auto" goes further in graphs that are
            compiled with fullgraph=True. See docs/guides/pytorch.md.
        save: A folder for each graph, its plan and its timeline.
        ranks_per_host: By default what torchrun, mpirun or srun says, or else 8.
        unknown_size: What to assume for a size that depends on data. By default 1024.
        pure: Your operators that have no hidden effects, as operators or as names such as
            "mylib::op" and "mylib". It must be the same on all ranks.
        options: Other flags of `dovetail schedule`, with underscores, such as `effort`.

    Raises:
        dovetail.InputError: An option is unknown or malformed, or `recompute` meets a partitioner
            of your own.
        dovetail.Error: This PyTorch lacks a hook.
    """
    _require_hooks()
    settings = Settings.read(
        db=db,
        memory_limit=memory_limit,
        device=device,
        network=network,
        bucket=bucket,
        recompute=recompute,
        collective_order=collective_order,
        save=save,
        ranks_per_host=ranks_per_host,
        unknown_size=unknown_size,
        pure=pure,
        **options,
    )
    from . import _hooks
    from ._session import Session

    _hooks.install(Session(settings))
    forget_warnings()
    atexit.unregister(_hooks.remove)
    atexit.register(_hooks.remove)
    if db is not None and settings.options["db"] != "none" and not settings.has_database:
        warn_once(f"the database {settings.options['db']} does not exist yet")


def disable() -> None:
    """Undo `enable`. Graphs compiled so far keep their order until torch.compiler.reset().

    Call it on all ranks at the same point of the program.
    """
    from . import _hooks

    _hooks.remove()


def _require_hooks() -> None:
    for module_name, names in _NEEDED.items():
        try:
            module = importlib.import_module(module_name)
        except ImportError:
            module = None
        for name in names:
            if not hasattr(module, name):
                raise Error(
                    f"PyTorch {torch.__version__} has no {module_name}.{name}, which "
                    f"dovetail.torch.enable() needs; it is tested with {SUPPORTED}"
                )
