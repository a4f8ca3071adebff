"""Shards a rank's parameters, hands them to the graphs, and gives them their gradients."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from .._job._job import Job
from .._job._stage import Stage
from ._world import World


class Parameters:
    def __init__(self, job: Job, world: World) -> None:
        """All processes call this together, once the stages have been placed."""
        self._job, self._world = job, world

    def inputs(self, stage: Stage) -> dict[str, Tensor]:
        """A stage's parameters and buffers by name, as the plain tensors that its graphs take."""
        return {name: tensor.detach() for name, tensor in stage.tensors().items()}

    def accumulate(self, gradients: Mapping[tuple[int, str], Tensor]) -> None:
        """Takes over what a step's graphs gave, by stage and name, and adds it to `.grad`."""
        for (index, name), gradient in gradients.items():
            parameter = self._job.stages[index].tensors()[name]
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
