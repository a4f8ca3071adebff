"""Puts a session into Inductor's extension points, beside the user's own passes."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch.fx import Graph, GraphModule

from ..._errors import InputError
from .._base import _version
from .._pass._log import warn_once
from . import _kernel_order
from ._partition import Halves, partition_as_tagged
from ._session import Session

_GRAPH_HOOKS = ("joint_custom_post_pass", "post_grad_custom_pre_pass", "post_grad_custom_post_pass")
_KERNEL_HOOKS = {
    "_pre_fusion_custom_pass": _kernel_order.before_fusion,
    "_post_fusion_custom_pass": _kernel_order.after_fusion,
}

_SchedulerPass = _version.scheduler_pass_class()

# Not held by the hooks, because PyTorch copies and pickles its configuration.
_session: Session | None = None


class _Announce(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        if _session is None:
            return
        if not any(isinstance(hook, _OURS) for name in _GRAPH_HOOKS[1:] for hook in _passes(name)):
            warn_once(
                f"Inductor's {' and '.join(_GRAPH_HOOKS[1:])} were both replaced after enable(), "
                "so nothing is reordered; set one in torch._inductor.config before calling enable()"
            )
            return
        if _session.settings.recompute and not isinstance(config.custom_partitioner_fn, _Partition):
            warn_once(
                "Inductor's custom_partitioner_fn was replaced, so dovetail recomputes nothing"
            )
        try:
            _session.announce(graph)
        except Exception as error:  # the peers then move no collective out of its group's turn
            warn_once(f"cannot tell the other ranks what was traced: {error}")

    def uuid(self) -> str:
        return "dovetail"


class _Keyed(CustomGraphPass):
    def uuid(self) -> str:
        return "dovetail" if _session is None else _session.cache_key()


class _Rejoin(_Keyed):
    """Puts dovetail's pass last again, if others were set after enable() or in `options`."""

    def __call__(self, graph: Graph) -> None:
        if _session is not None:
            _put_last(_GRAPH_HOOKS[2], _Reorder())


class _Reorder(_Keyed):
    def __call__(self, graph: Graph) -> None:
        if _session is not None:
            _wrap_kernel_hooks()
            _session.reorder(graph)


class _Partition(CustomPartitionerFn):
    def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Halves:
        if _session is None:
            return partition_as_tagged(gm, joint_inputs, kwargs)
        return _session.partition(gm, joint_inputs, kwargs)

    def uuid(self) -> str:
        return "dovetail" if _session is None else _session.cache_key()


class _Chain(CustomGraphPass):
    """Stands for a list of passes, where a hook takes only one."""

    def __init__(self, passes: list[Any]) -> None:
        self.passes = passes

    def __call__(self, graph: Graph) -> None:
        for hook in self.passes:
            hook(graph)

    def uuid(self) -> Any:
        return tuple(_cache_key(hook, CustomGraphPass) for hook in self.passes)


class _HoldOrder(_SchedulerPass):  # type: ignore[misc, valid-type]
    """These hooks take one pass, so this calls the user's first."""

    def __init__(self, own: Callable[[list[Any]], list[Any]], users: Any) -> None:
        self._own = own
        self.users = users

    def __call__(self, kernels: list[Any]) -> list[Any]:
        if self.users is not None:
            kernels = self.users(kernels)
        try:
            return self._own(kernels)
        except Exception as error:  # Inductor itself still holds the collectives in sequence
            warn_once(
                "Inductor may move compute and waits from their planned places, and pass the "
                f"memory limit: {error!r}",
                is_urgent=True,
            )
            return kernels

    def uuid(self) -> Any:
        if self.users is None:
            return "dovetail"
        return "dovetail", _cache_key(self.users, _SchedulerPass)


_OURS = (_Announce, _Keyed, _HoldOrder)


def _cache_key(hook: Any, cacheable: type[Any]) -> Any:
    """A pass without a key of its own gets one that is never found in the cache."""
    return (hook.uuid() if isinstance(hook, cacheable) else None) or uuid.uuid4().hex


def install(session: Session) -> None:
    global _session
    users = config.custom_partitioner_fn
    if session.settings.recompute and users is not None and not isinstance(users, _Partition):
        raise InputError("recompute=True needs Inductor's custom_partitioner_fn, which is taken")
    remove()
    _session = session
    if session.settings.recompute:
        config.custom_partitioner_fn = _Partition()
    for name, hook in zip(_GRAPH_HOOKS, (_Announce(), _Rejoin(), _Reorder()), strict=True):
        _put_last(name, hook)
    _wrap_kernel_hooks()


def _put_last(name: str, hook: CustomGraphPass) -> None:
    passes = [*_users_passes(name), hook]
    setattr(config, name, passes if _version.takes_lists_of_passes() else _Chain(passes))


def _wrap_kernel_hooks() -> None:
    for name, own in _KERNEL_HOOKS.items():
        if not isinstance(getattr(config, name), _HoldOrder):
            setattr(config, name, _HoldOrder(own, getattr(config, name)))


def remove() -> None:
    global _session
    if _session is None:
        return
    _session.close()
    _session = None
    if isinstance(config.custom_partitioner_fn, _Partition):
        config.custom_partitioner_fn = None
    for name in _GRAPH_HOOKS:
        others = _users_passes(name)
        setattr(config, name, others if len(others) > 1 else next(iter(others), None))
    for name in _KERNEL_HOOKS:
        if isinstance(getattr(config, name), _HoldOrder):
            setattr(config, name, getattr(config, name).users)


def _users_passes(name: str) -> list[Any]:
    return [hook for hook in _passes(name) if not isinstance(hook, _OURS)]


def _passes(name: str) -> list[Any]:
    setting = getattr(config, name)
    if isinstance(setting, _Chain):
        return setting.passes
    if isinstance(setting, (list, tuple)):
        return list(setting)
    return [] if setting is None else [setting]
