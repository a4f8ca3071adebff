"""Has the library cost a model's parts, and choose how many of them each stage gets."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..._costs import Estimator
from ..._graph_file import Record
from ..._options import Option
from ..._pipeline import pipeline
from ._graphs import StageGraphs
from ._writer import GraphWriter


@dataclass(frozen=True)
class Balancer:
    options: Callable[[], Mapping[str, Option]] = lambda: {"db": "none"}  # of the estimator
    # Calls a function on one process, and gives all of them its result.
    agreed: Callable[[Callable[[], list[int]]], list[int]] = lambda choose: choose()

    def choose(
        self, stages: int, layout: Record, writer: GraphWriter, parts: Sequence[StageGraphs]
    ) -> list[int]:
        """Graphs that are the same object are costed once."""
        return self.agreed(lambda: self._ask(stages, layout, writer, parts))

    def _ask(
        self, stages: int, layout: Record, writer: GraphWriter, parts: Sequence[StageGraphs]
    ) -> list[int]:
        estimator = Estimator(**self.options())
        with tempfile.TemporaryDirectory(prefix="dovetail.") as folder:
            writer = replace(writer, folder=Path(folder))
            distinct = {id(graphs): graphs for graphs in parts}
            costs = {key: _times(graphs, estimator, writer) for key, graphs in distinct.items()}
            layers = [costs[id(graphs)] for graphs in parts]
            path = Path(folder, "layers.json")
            path.write_text(
                json.dumps({"format": "dovetail-layers", "version": 1, "layers": layers})
            )
            # Without a placement the planner will choose one, which hardly bears on the balance.
            placement = layout.get("placement", "loop")
            is_listed = placement[0].isdigit()
            plan = pipeline(
                layers=path,
                ranks=layout["ranks"],
                stages_per_rank=None if is_listed else stages // layout["ranks"],
                microbatches=layout["microbatches"],
                placement=placement,
                effort=0,
            )
        return list(plan.report["layers_per_stage"])


def _times(graphs: StageGraphs, estimator: Estimator, writer: GraphWriter) -> Record:
    times = {}
    for half, module in (("forward", graphs.forward), ("backward", graphs.backward)):
        costs = estimator.estimate(writer.folder / writer.write(module.graph, half, []))
        times[f"{half}_us"] = sum(costs.values()) / 1000
    return times
