"""Everything that differs between the supported releases of PyTorch.

Each function looks for the feature and not for a version number, so that releases between the
tested ones and nightly builds get the right answer. Inductor and the pipelining package take
seconds to import, so they are imported only by the functions that ask about them.
"""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest import mock

import torch

OLDEST, NEWEST = (2, 11), (2, 16)
SUPPORTED = "PyTorch {}.{} to {}.{}".format(*OLDEST, *NEWEST)


def warn_if_untested() -> None:
    version = str(torch.__version__)
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not OLDEST <= release <= NEWEST:
        warnings.warn(
            f"dovetail is tested with {SUPPORTED}, and this is {version}; "
            "compare a few steps' losses with and without it",
            stacklevel=3,
        )


def takes_lists_of_passes() -> bool:
    """In 2.11, each of Inductor's graph hooks holds a single pass."""
    from torch._inductor import custom_graph_pass

    return hasattr(custom_graph_pass, "get_custom_graph_passes")


def scheduler_pass_class() -> Any:
    """The class that a pass over Inductor's kernels must have for its graphs to be cached."""
    from torch._inductor import custom_graph_pass

    return getattr(custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass)


def size_hint(shape_env: Any, expression: Any, unknown_size: int) -> int:
    """A value for a size that depends on data, within its known range. It adds no guard."""
    if not hasattr(shape_env, "optimization_hint"):  # in 2.11 only Inductor has it
        from torch._inductor.sizevars import SizeVarAllocator

        shape_env = SizeVarAllocator(shape_env)
    return int(shape_env.optimization_hint(expression, unknown_size))


def compiling() -> Any:
    """Makes torch.compiler.is_compiling() true."""
    if hasattr(torch.compiler, "_compile_session_context"):
        return torch.compiler._compile_session_context()
    return mock.patch.object(torch.compiler, "_is_compiling_flag", True)


def tracing_without_dynamo() -> Any:
    """Selective checkpoints then recompute as in eager mode, and leave nothing to a partitioner."""
    if hasattr(torch.compiler, "_non_strict_tracing_context"):
        return torch.compiler._non_strict_tracing_context()
    return mock.patch("torch.utils.checkpoint._is_compiling", return_value=False)


def redispatch_function(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function of torch.autograd without handing it to the active function mode again."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(func, types, args, kwargs)
    with mock.patch.object(torch.autograd, "has_torch_function", return_value=False):
        return func(*args, **kwargs)


def schedule_file_release() -> str:
    """A value for the option `pytorch` that gives a lowered schedule which this PyTorch loads."""
    from torch.distributed.pipelining import schedules

    return "2.15" if hasattr(schedules, "WAIT_REDUCE_GRAD") else "2.14"


def split_batch(
    runtime: Any, args: tuple[Any, ...], kwargs: dict[str, Any], target: torch.Tensor | None
) -> Any:
    """The microbatches of each of the three, as the pipeline runtime's step() would cut them."""
    if hasattr(runtime, "_get_microbatch_inputs"):
        return runtime._get_microbatch_inputs(args, kwargs, target, None, None, None)
    targets = None if target is None else target.tensor_split(runtime._n_microbatches)
    return *runtime._split_inputs(args, kwargs), targets


def step_takes_loss_kwargs(runtime: Any) -> bool:
    return "loss_kwargs" in inspect.signature(runtime.step).parameters


def stages_pass_any_tensor() -> bool:
    """In 2.11, what one stage hands to the next must be a plain floating-point tensor."""
    from torch.distributed.pipelining import _utils

    return hasattr(_utils, "extract_tensor_meta")


def describe_activation(tensor: torch.Tensor) -> Any:
    """All but the values of a stage's output, in a form that can be pickled."""
    from torch.distributed.pipelining import _utils

    if stages_pass_any_tensor():
        return _utils.extract_tensor_meta(tensor)
    return tensor.detach().to("meta")


def empty_activation(stage: Any, description: Any) -> torch.Tensor:
    """An input for the stage like the output that `describe_activation` was given."""
    if stages_pass_any_tensor():
        return stage._to_tensor(description)
    return torch.empty_like(description, device=stage.device, requires_grad=True)


def defer_fsdp_finalization(module: torch.nn.Module) -> None:
    """What 2.16's runtime does before a stage's forward. Earlier ones see to it in the backward."""
    if hasattr(module, "set_manual_backward_finalization"):
        module.set_manual_backward_finalization(True)


def skip_warm_up_sends_to_self(stage: Any) -> None:
    """2.11 opens a link to both neighbouring stages, even on the same rank, which gloo refuses."""
    if warm_up := getattr(stage, "_get_init_p2p_neighbors_ops", None):
        own_rank = stage.group_rank
        stage._get_init_p2p_neighbors_ops = lambda: [
            op for op in warm_up() if op.group_peer != own_rank
        ]


def ready_to_train(stage: Any) -> None:
    """2.11 makes a stage's receive buffers once, and without gradients if eval() comes first."""
    if not stages_pass_any_tensor() and not stage.is_first:
        for received in stage.args_recv_info.values():
            for each in received:
                each.buffer.requires_grad_(True)


def fsdp_parameter_groups(state: Any) -> list[Any]:
    """In 2.11 a unit has one group of parameters at most. Later it has one for each mesh."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


@contextmanager
def backend_timeouts(
    groups: Iterable[Any], device: torch.device, timeout: timedelta
) -> Iterator[None]:
    """Gives these groups a timeout for a while. One written in Python has no such setting."""
    kind = torch.device(device.type)
    backends = [group._get_backend(kind) for group in groups if kind in group._device_types]
    before = [(each, each.options._timeout) for each in backends if hasattr(each, "options")]

    def give(backend: Any, value: timedelta) -> None:
        (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(value)

    for backend, _ in before:
        give(backend, timeout)
    try:
        yield
    finally:
        for backend, own in before:
            give(backend, own)
