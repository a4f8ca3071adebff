"""One stage of a job, from its module to its two graph files and its entry in the job file."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..._graph_file import Record
from ._alike import Runs
from ._graphs import StageGraphs
from ._join import copy_of
from ._shard import Sharding, shard_parameter
from ._trace import (
    Purpose,
    Slot,
    StageCall,
    Trace,
    by_first_name,
    held_by,
    parts,
    slots_in,
    trace_stage,
)
from ._writer import GraphWriter

# An attribute of the modules of which a train_step has left this process only its own part.
TAKEN = "_dovetail_is_distributed"


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def as_data(tree: Any) -> Any:
    """Slots for tensors that come from outside the model, and so need no gradient."""
    return pytree.tree_map_only(Tensor, lambda x: replace(Slot.of(x), requires_grad=False), tree)


class Stage:
    """Call `choose_storage` first, and then `trace` and `write` for each example."""

    _call: StageCall
    graphs: StageGraphs
    traced: Trace

    def __init__(
        self,
        index: int,
        module: nn.Module,
        dtype: torch.dtype | None,
        is_last: bool = False,
        loss: Callable[..., Any] | None = None,
        holders: Mapping[str, nn.Module] | None = None,
    ) -> None:
        """`holders` are the submodules that it runs, if `module` is a whole model."""
        self.index, self._module, self._dtype = index, module, dtype
        self._is_last, self._loss = is_last, loss
        self._held: dict[str, Slot] = {}  # as they were before anything sharded them
        self._holders = parts(module, loss) if holders is None else holders
        self._is_of_model = holders is not None
        self.identities = {name: id(tensor) for name, tensor in self.tensors().items()}
        self.shardings: dict[str, Sharding] = {}

    def modules(self) -> dict[str, nn.Module]:
        """What a rank must hold to run this stage, under names that no other module has."""
        own = self._holders.items()
        return {prefix.removesuffix(".") or str(self.index): part for prefix, part in own}

    def tensors(self) -> dict[str, Tensor]:
        """What those modules hold at present, by the names of the forward's inputs."""
        tensors = held_by(self._holders)
        return by_first_name(tensors.items()) if self._is_of_model else tensors

    def choose_storage(self, shard: Any) -> None:
        if any(TAKEN in vars(each) for part in self.modules().values() for each in part.modules()):
            raise ValueError(
                f"an earlier train_step has spread stage {self.index} over the ranks; go on with "
                "that step, or build the model anew and load a checkpoint of it"
            )
        for name, tensor in self.tensors().items():
            place = f"stage {self.index}, '{name}'"
            if ":" in name:
                raise ValueError(f"{place}: a name in a graph cannot hold ':'")
            if isinstance(tensor, nn.parameter.UninitializedTensorMixin):
                raise ValueError(f"{place}: it has no shape yet; call the lazy module once first")
            self._held[name] = slot = Slot.of(tensor)
            if not isinstance(tensor, nn.Parameter):
                continue
            try:
                sharding = Sharding.over(shard(name) if callable(shard) else shard, slot)
            except TypeError as error:
                raise TypeError(f"{place}: shard: {error}") from None
            self.shardings[name] = sharding

    def share(
        self, index: int, is_last: bool, holders: Mapping[str, nn.Module], names: Mapping[str, str]
    ) -> Stage:
        """A stage of some of this one's modules. `names` leads from its tensors' to this one's."""
        stage = Stage(index, self._module, self._dtype, is_last, holders=holders)
        for name in stage.identities:
            stage._held[name] = self._held[names[name]]
            if names[name] in self.shardings:
                stage.shardings[name] = self.shardings[names[name]]
        return stage

    def held_for(self, purpose: Purpose) -> dict[str, Slot]:
        """Its tensors as they are traced: whole, and in the type that it computes in."""
        tensors, held = self.tensors(), {}
        for name, slot in self._held.items():
            held[name] = replace(slot, requires_grad=purpose.trains and tensors[name].requires_grad)
            if self._dtype is not None and name in self.shardings and slot.dtype.is_floating_point:
                held[name] = replace(held[name], dtype=self._dtype)
        return held

    def adopt(self, call: StageCall, traced: Trace) -> None:
        """In place of `trace`."""
        self._call, self.traced, self.graphs = call, traced, traced.graphs

    def trace(
        self,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        targets: tuple[Any, ...],
        purpose: Purpose,
        earlier: Runs[Trace],
    ) -> Any:
        """Takes and returns nests of Slots. Only the last stage uses the targets."""
        held, cast = self.held_for(purpose), self._dtype if self.index == 0 else None
        targets = targets if self._is_last else ()
        self._call = StageCall(
            self._module, held, arguments, keywords, cast, self._loss, targets, purpose
        )
        return self.retrace_without((), earlier)

    def retrace_without(self, unneeded: Collection[int], earlier: Runs[Trace]) -> Any:
        """No gradient will come back for the outputs at these positions."""
        call, made = self._call, []

        def run() -> Trace:
            made.append(trace_stage(call, unneeded))
            return made[0]

        with self._blamed("trace"):
            facts = vars(call) | {"module": None, "loss": id(call.loss), "unneeded": set(unneeded)}
            self.traced = earlier.once(self._module, facts, run)
        if not made:  # `write` changes the graphs, so each stage needs its own
            graphs = copy_of(self.traced.graphs, call.slots(), call.purpose.device)
            self.traced = replace(self.traced, graphs=graphs)
        self.graphs, result = self.traced.graphs, self.traced.result
        if not slots_in(result):
            raise ValueError(f"stage {self.index} returns no tensor, but {result!r}")
        return result

    def input_gradients(self) -> list[Node | None]:
        start = len(self._held)
        return self.graphs.gradients[start : start + len(slots_in(self._call.arguments))]

    def processes(self) -> int:
        """How many share a parameter of this stage, by sharding and tensor parallelism."""
        sizes = [1]
        for name, sharding in self.shardings.items():
            spread = self._held[name].spread
            meshes = filter(None, (sharding.shards, *sharding.replicas, spread and spread.mesh))
            sizes.append(math.prod(mesh.size() for mesh in meshes))
        return max(sizes)

    def data_inputs(self) -> list[Node]:
        """The tensors of the first stage's arguments, the keywords, and the last one's targets."""
        received = len(self.input_gradients()) if self.index else 0
        return self.graphs.inputs[len(self._held) + received :]

    def trained(self) -> list[str]:
        pairs = zip(self._held, self.graphs.gradients, strict=False)
        return [name for name, gradient in pairs if gradient is not None]

    def write(self, writer: GraphWriter) -> Record:
        graphs = self.graphs
        held = graphs.inputs[: len(self._held)]
        graphs.save_inputs_for_their_views(held)
        for position, name in enumerate(self._held):
            if name in self.shardings:
                shard_parameter(graphs, position, name, self.shardings[name])
        graphs.finish(self._names())
        saved = [graphs.saved[node] for node in held if node in graphs.saved]
        with self._blamed("export"):
            forward = writer.write(graphs.forward.graph, f"forward{self.index}", held)
            backward = writer.write(graphs.backward.graph, f"backward{self.index}", saved)
        return {"forward": forward, "backward": backward} | self._ports()

    def _names(self) -> dict[Node, str]:
        call, graphs = self._call, self.graphs
        counts = {"input": len(slots_in(call.arguments))}
        counts |= {key: len(slots_in(value)) for key, value in call.keywords.items()}
        ports = [*counts.items(), ("target", len(slots_in(call.targets)))]
        ports.append(("loss" if self._is_last else "output", len(graphs.outputs)))
        names = list(self._held)
        for word, count in ports:
            for name in [word] if count == 1 else [f"{word}_{k}" for k in range(count)]:
                while name in names:
                    name += "_"
                names.append(name)
        return dict(zip([*graphs.inputs, *graphs.outputs], names, strict=True))

    def _ports(self) -> Record:
        graphs, start = self.graphs, len(self._held)
        end = start + (len(self.input_gradients()) if self.index else 0)
        constants = [
            node
            for module in (graphs.forward, graphs.backward)
            for node in module.graph.find_nodes(op="get_attr")
        ]
        gradients = dict(zip(graphs.inputs[:end], graphs.gradients, strict=False))
        tangents = zip(graphs.outputs, graphs.output_gradients, strict=True)
        return {
            "inputs": [node.name for node in graphs.inputs[start:end]],
            "data": [node.name for node in self.data_inputs()],
            "outputs": [node.name for node in graphs.outputs],
            "output_gradients": {node.name: tangent.name for node, tangent in tangents if tangent},
            "gradients": {
                node.name: gradient and gradient.name
                for node, gradient in (gradients | dict.fromkeys(constants)).items()
            },
        }

    def _blamed(self, action: str) -> Any:
        kind = type(self._module).__name__
        return blamed(f"{action} stage {self.index} ({kind})", self._call.arguments)


@contextmanager
def blamed(action: str, arguments: Any, passing: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except (OSError, passing):
        raise
    except Exception as error:  # a module may raise anything
        taken = ", ".join(map(str, slots_in(arguments))) or "no tensor"
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"cannot {action}, which takes {taken}: {type(error).__name__}: {cause}"
        ) from error
