"""Finds the layers of a whole language model, and runs its own forward with others in their place.

The model is known by its structure alone: a forward that takes `input_ids` and `labels`, as those
of Hugging Face do, and a list of layers.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Layer = Callable[[int, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


class Unsplittable(Exception):
    """Its text says what the model does that stages could not do."""


def is_language_model(module: Any) -> bool:
    if not isinstance(module, nn.Module):
        return False
    arguments = inspect.signature(module.forward).parameters
    return "input_ids" in arguments and "labels" in arguments and bool(_lists(module))


class Model:
    def __init__(self, module: nn.Module, loss: Callable[..., Any] | None) -> None:
        self.module, self.loss = module, loss
        lists = _lists(module)
        path = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
        self.layers = list(lists[path])
        self.layer_names = [f"{path}.{k}" for k in range(len(self.layers))]
        # The layers and all the modules beside them, by the prefix of their tensors' names.
        self.units: dict[str, nn.Module] = {}
        self.loose: list[str] = []  # what a checkpoint has that is in none of those
        self._add_units(module, "", path.split("."))
        self.children = {
            f"{name}.": child for name, child in module._modules.items() if child is not None
        }
        if isinstance(loss, nn.Module):
            self.units["loss."] = self.children["loss."] = loss
        layers = {f"{name}." for name in self.layer_names}
        self.others = {prefix: unit for prefix, unit in self.units.items() if prefix not in layers}

    def _add_units(self, module: nn.Module, prefix: str, path: list[str]) -> None:
        saved = module._buffers.keys() - module._non_persistent_buffers_set
        own = module._parameters | {name: module._buffers[name] for name in sorted(saved)}
        self.loose += [prefix + name for name, tensor in own.items() if tensor is not None]
        for name, child in module._modules.items():
            if path[:1] == [name]:
                self._add_units(child, f"{prefix}{name}.", path[1:])
            elif child is not None:
                self.units[f"{prefix}{name}."] = child

    def __call__(
        self, tokens: Tensor, targets: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> Any:
        """Returns the loss."""
        labels = {"labels": targets[0]} if targets and self.loss is None else {}
        settings = {"use_cache": False, "return_dict": True}
        output = self.module(input_ids=tokens, **(settings | dict(keywords) | labels))
        if self.loss is None:
            loss = output["loss"]
        elif dropped := [key for key in output if key.endswith("loss")]:
            raise ValueError(
                f"the model computes {dropped[0]}, which `loss` would drop; "
                "leave `loss` out to use the model's own"
            )
        else:
            loss = self.loss(output["logits"], *targets)
        return loss.full_tensor() if isinstance(loss, DTensor) else loss

    @contextmanager
    def replacing_layers(self, replacement: Layer) -> Iterator[None]:
        """It gets a layer's index, its arguments, and a function that makes the real call."""
        known, called = {id(layer) for layer in self.layers}, 0

        def intercept(real: Any) -> Any:
            def call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
                nonlocal called
                if id(layer) not in known:
                    return real(layer, *args, **kwargs)
                if called == len(self.layers) or layer is not self.layers[called]:
                    raise Unsplittable("it does not call each of its layers once, in order")
                called += 1
                known.remove(id(layer))  # its class may pass the call on to another layer's class
                try:
                    return replacement(
                        called - 1, args, kwargs, lambda: real(layer, *args, **kwargs)
                    )
                finally:
                    known.add(id(layer))

            return call

        with ExitStack() as stack:
            for kind, real in {type(layer): type(layer).__call__ for layer in self.layers}.items():
                stack.enter_context(mock.patch.object(kind, "__call__", intercept(real)))
            yield
        if called < len(self.layers):
            raise Unsplittable(f"it does not call {self.layer_names[called]}")


def _lists(module: nn.Module, prefix: str = "") -> dict[str, nn.ModuleList]:
    """The outermost lists of modules, by name."""
    found: dict[str, nn.ModuleList] = {}
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            found |= _lists(child, f"{prefix}{name}.")
        elif len(child):
            found[prefix + name] = child
    return found
