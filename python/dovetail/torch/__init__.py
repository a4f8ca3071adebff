"""The parts of dovetail that need PyTorch."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

if _find_spec("torch") is None:
    raise ModuleNotFoundError("dovetail.torch needs PyTorch: pip install torch", name="torch")

from ._base._version import warn_if_untested as _warn_if_untested

# First, so that it is seen even if an import below fails on that version.
_warn_if_untested()

from ._export._graph import export
from ._inductor._enable import disable, enable
from ._pass._estimation import RuntimeEstimator
from ._pass._reorder import schedule_graph
from ._profiler import trace_handler

__all__ = [
    "FsdpSettings",
    "RuntimeEstimator",
    "TrainStep",
    "disable",
    "enable",
    "export",
    "export_job",
    "schedule_graph",
    "trace_handler",
    "train_step",
    "tune_fsdp",
]

# These need parts of PyTorch that take seconds to import, and that a script may do without.
if TYPE_CHECKING:
    from ._fsdp._settings import FsdpSettings
    from ._fsdp._tune import tune_fsdp
    from ._job._job import export_job
    from ._train._step import TrainStep, train_step
else:
    _LATE = {
        "FsdpSettings": "._fsdp._settings",
        "tune_fsdp": "._fsdp._tune",
        "export_job": "._job._job",
        "TrainStep": "._train._step",
        "train_step": "._train._step",
    }

    def __getattr__(name):
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(_LATE[name], __name__), name)
