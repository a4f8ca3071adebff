"""Cuts a stage's joint graph into a forward and a backward, and names what connects them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import (
    InputMutationAOTOutput,
    PlainAOTOutput,
)
from torch._functorch.partitioners import default_partition
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from .._base._values import tensors_of
from ._fakes import Copier

_aten = torch.ops.aten
_ALIASES = (_aten.alias.default, _aten.detach.default, _aten.view.default)
_SPLITS = (_aten.split.Tensor, _aten.split_with_sizes.default, _aten.unbind.int)


@dataclass
class StageGraphs:
    """Both graphs of a stage. Their output nodes are out of date until `finish`."""

    forward: GraphModule
    backward: GraphModule
    inputs: list[Node]  # the forward's placeholders
    gradients: list[Node | None]  # of the backward, for each of `inputs`
    outputs: list[Node]  # of the forward
    output_gradients: list[Node | None]  # placeholders of the backward, for each of `outputs`
    saved: dict[Node, Node]  # from a node of the forward to the backward's placeholder for it
    updates: dict[Node, Node]  # from one of `inputs` to the value that the forward leaves in it

    def save_inputs_for_their_views(self, inputs: list[Node]) -> None:
        """The backward takes these as they are, and makes its own views of them."""
        bases = set(inputs)
        for node in list(self.saved):
            chain = [node]
            while _is_view(chain[-1]):
                chain.append(chain[-1].args[0])
            if len(chain) == 1 or chain[-1] not in bases:
                continue
            graph, placeholder = self.backward.graph, self.saved.pop(node)
            view = self._saved_input(chain.pop())
            with graph.inserting_before(first_user(placeholder)):
                for link in reversed(chain):
                    view = graph.node_copy(link, lambda _, source=view: source)
            self.replace(placeholder, view)
            graph.erase_node(placeholder)

    def _saved_input(self, node: Node) -> Node:
        if node not in self.saved:
            graph = self.backward.graph
            with graph.inserting_before():
                self.saved[node] = graph.placeholder(node.name)
            self.saved[node].meta["val"] = node.meta["val"]
        return self.saved[node]

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.gradients = [new if node is old else node for node in self.gradients]

    def finish(self, names: Mapping[Node, str]) -> None:
        """Gives these nodes of the forward their names, and the backward's placeholders theirs."""
        forward, backward = self.forward.graph, self.backward.graph
        with forward.inserting_before(forward.output_node()):
            written = [add_call(forward, _aten.copy_.default, *u) for u in self.updates.items()]
        forward.output_node().args = ([*self.outputs, *self.saved, *written],)
        backward.output_node().args = (self.gradients,)
        _drop_unused(forward, self.inputs)
        tangents = {node: node.name for node in self.output_gradients if node is not None}
        _rename(forward, _names_of_parts(forward) | dict(names))
        saved = {own: node.name for node, own in self.saved.items()}
        _rename(backward, _names_of_parts(backward) | tangents | saved)


def add_call(graph: Graph, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a node at the graph's insertion point, with the value that tracing would give it."""
    node = graph.call_function(op, args, kwargs)
    values = torch.fx.map_arg(args, lambda source: source.meta["val"])
    # A model's layers repeat the same few calls, of which only the first is run.
    earlier = graph.owning_module.meta.setdefault("added_calls", {})
    key = str([op, kwargs, *(_layout(a) if isinstance(a, Node) else a for a in args)])
    if key not in earlier:
        with values[0].fake_mode, torch.no_grad():
            earlier[key] = values, op(*values, **kwargs)
    copier, (olds, result) = Copier(values[0].fake_mode), earlier[key]
    for old, new in zip(olds, values, strict=True):
        if isinstance(old, torch.Tensor):
            copier.connect(old, new)
    with unset_fake_temporarily():
        node.meta["val"] = copier.copy(result)
    return node


def first_user(node: Node) -> Node:
    return min(node.users, default=node.graph.output_node())


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return getattr(node.target, "is_view", False) and len(node.all_input_nodes) == 1


def _names_of_parts(graph: Graph) -> dict[Node, str]:
    """Each rank takes its own part of a split, which must have one name on all ranks."""
    splits = (node for node in graph.nodes if node.target in _SPLITS and len(node.users) == 1)
    return {next(iter(split.users)): f"{split.name}_part" for split in splits}


def _rename(graph: Graph, names: Mapping[Node, str]) -> None:
    wanted = set(names.values())
    taken = wanted | {node.name for node in graph.nodes}
    for node in graph.nodes:
        if node in names:
            node.name = names[node]
        elif node.name in wanted:
            while node.name in taken:
                node.name += "_"
            taken.add(node.name)


def partition(joint: GraphModule, will_run: bool) -> StageGraphs:
    """Splits as autograd would: the forward keeps what the backward reads."""
    _inline_numbers(joint, will_run)
    _drop_copies(joint.graph)
    placeholders = joint.graph.find_nodes(op="placeholder")
    _drop_unused(joint.graph, set(placeholders))  # the partitioner fails on an unused dropout
    tangents = {n.meta["desc"].output: n.name for n in placeholders if n.meta["desc"].is_tangent()}
    roles = pytree.tree_leaves(joint.graph.output_node().meta["desc"])
    roles = [role for role in roles if isinstance(role, (InputMutationAOTOutput, PlainAOTOutput))]
    if tangents:
        forward, backward = default_partition(joint, None, num_fwd_outputs=len(roles))
        gradients = list(backward.graph.output_node().args[0])
        nodes = backward.graph.nodes
        _drop_unused(backward.graph, [node for node in nodes if node.name in tangents.values()])
    else:  # nothing here is trained, so AOTAutograd traced the forward alone
        forward, backward = joint, GraphModule({}, Graph())
        backward.graph.output(())
        gradients = [None] * len(placeholders)
    inputs = list(forward.graph.find_nodes(op="placeholder"))
    results = dict(zip(roles, forward.graph.output_node().args[0], strict=False))
    outputs = {role: node for role, node in results.items() if isinstance(role, PlainAOTOutput)}
    taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    return StageGraphs(
        forward,
        backward,
        inputs,
        gradients,
        list(outputs.values()),
        [taken.get(tangents.get(role, "")) for role in outputs],
        {node: taken[node.name] for node in forward.graph.nodes if node.name in taken},
        {inputs[r.mutated_input.idx]: node for r, node in results.items() if r not in outputs},
    )


def _inline_numbers(joint: GraphModule, will_run: bool) -> None:
    """A graph file holds no values, so a constant such as torch.tensor(5) becomes a fill."""
    graph = joint.graph
    for node in graph.find_nodes(op="get_attr"):
        if will_run and any(
            user.target is not _aten.lift_fresh_copy.default for user in node.users
        ):
            continue  # it was made outside the stage, and may change between steps
        value: Any = getattr(joint, node.target, None)
        if type(value) is torch.Tensor and value.numel() == 1 and not value.is_meta:
            with unset_fake_temporarily():
                arguments = (list(value.shape), value.item())
            like = {"dtype": value.dtype} | ({} if value.is_cpu else {"device": value.device})
            with graph.inserting_before(node):
                fill = graph.call_function(_aten.full.default, arguments, like)
            node.replace_all_uses_with(fill, propagate_meta=True)
            graph.erase_node(node)


def _drop_copies(graph: Graph) -> None:
    """Tracing adds aliases, and a clone of each input and output. Few of them change anything."""
    output = graph.output_node()
    placeholders = graph.find_nodes(op="placeholder")
    inputs = {_storage(node) for node in placeholders}
    # A buffer's copy keeps its value for the backward, while later forwards write to the buffer.
    written = {
        placeholders[role.mutated_input.idx]
        for role in pytree.tree_leaves(output.meta["desc"])
        if isinstance(role, InputMutationAOTOutput)
    }
    for node in list(graph.nodes):
        if node.target is _aten.clone.default:
            source = node.args[0]
            if output in node.users:
                is_idle = output not in source.users and _storage(source) not in inputs
                # The first part of a split has a clone's layout, but holds all the others too.
                is_idle &= _size(node) == _size(source)
            else:
                is_idle = source.op == "placeholder" and source not in written
            is_idle &= _layout(node) == _layout(source)
            if is_idle and source.op == "placeholder":
                inputs.add(_storage(node))  # the views of the clone become the input's
        else:
            is_idle = node.target in _ALIASES and _layout(node) == _layout(node.args[0])
        if is_idle:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target is _aten.t.default and node.args[0].target is _aten.t.default:
            node.replace_all_uses_with(node.args[0].args[0])
            graph.erase_node(node)


def _drop_unused(graph: Graph, kept: Collection[Node]) -> None:
    """The partitioner leaves each graph copies of the other's attention, taking it for random."""
    for node in reversed(graph.nodes):
        is_mutable = hasattr(node.target, "_schema") and node.target._schema.is_mutable
        if not node.users and tensors_of(node) and not is_mutable and node not in kept:
            graph.erase_node(node)


def _storage(node: Node) -> StorageWeakRef | None:
    return next((StorageWeakRef(tensor.untyped_storage()) for tensor in tensors_of(node)), None)


def _size(node: Node) -> str:
    return str(node.meta["val"].untyped_storage().nbytes())


def _layout(node: Node) -> str:
    """As text, since comparing sizes that depend on data would raise."""
    value = node.meta["val"]
    return str((value.shape, value.stride(), value.storage_offset(), value.dtype, value.device))
