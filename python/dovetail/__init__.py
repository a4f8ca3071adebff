"""Overlap scheduling and runtime estimation for distributed training.

This package imports without PyTorch; whatever needs PyTorch is in `dovetail.torch`.
"""

from ._costs import Costs, Estimator, estimate
from ._database import Database, Rows, devices
from ._errors import Error, FileError, InfeasibleError, InputError, OutOfMemoryError
from ._explain import Explanation, explain
from ._graph import Graph
from ._pipeline import PipelinePlan, pipeline
from ._plan import Plan, check, schedule
from ._predict import Layouts, Prediction, layout, predict
from ._step import StepPlan, multiplex, plan, split

__version__ = "0.1.0"

__all__ = [
    "Costs",
    "Database",
    "Error",
    "Estimator",
    "Explanation",
    "FileError",
    "Graph",
    "InfeasibleError",
    "InputError",
    "Layouts",
    "OutOfMemoryError",
    "PipelinePlan",
    "Plan",
    "Prediction",
    "Rows",
    "StepPlan",
    "check",
    "devices",
    "estimate",
    "explain",
    "layout",
    "multiplex",
    "pipeline",
    "plan",
    "predict",
    "schedule",
    "split",
]
