"""A train_step beside the same model in plain PyTorch, and what its plan and program show."""

import copy
import gc
import itertools
import random
import re
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from dovetail.torch import train_step

WIDTH = 8
# On these, a tiny model's costs stand to each other and to the host's as a large model's do.
SLOW = {
    "device": Path(__file__).with_name("slow_device.json"),
    "network": Path(__file__).with_name("slow_network.json"),
}


class Lambda(nn.Module):
    """Calls `function(self, ...)`. Plain tensors among `parts` become buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *arguments, **keywords):
        return self.function(self, *arguments, **keywords)


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def mlp(*middle):
    return nn.Sequential(linear(), *middle, nn.Tanh(), linear())


def with_linear(function, **parts):
    return Lambda(function, inner=linear(), **parts)


def checkpointed(module):
    return Lambda(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=module)


def frozen(module):
    return module.requires_grad_(False)


def decaying(m, x):
    """The backward needs the scale as it was before the next microbatch's forward."""
    scale = m.scale.clone()
    m.scale.mul_(0.5)
    return m.inner(x) * scale


def mesh_of(**sizes):
    return dist.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def vectors(rows):
    return torch.randn(rows, WIDTH), torch.randn(rows, WIDTH)


def squared_error(result, target):
    return F.mse_loss(result.float(), target)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def require_close(got, wanted, tolerance, name):
    assert (got is None) == (wanted is None), f"{name} is {got}, not {wanted}"
    if got is not None:
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        error, size = (got - wanted).abs().double().norm(), wanted.abs().double().norm()
        assert error <= tolerance * (size + 0.02), f"{name} is off by {error:.3g} in {size:.3g}"


class Twins:
    """`draw(rows)` makes a microbatch: inputs, targets and perhaps keywords. The reference takes
    all microbatches of all ranks along the mesh `data`, and the step takes this rank's."""

    def __init__(self, stages, draw=vectors, *, reference=None, data=None, rows=3, **options):
        self.stages = stages = stages if isinstance(stages, list) else [stages]
        self.reference = nn.ModuleList(reference or copy.deepcopy(stages))
        self.draw, self.rows, self.tolerance = draw, rows, options.pop("tolerance", 1e-4)
        self.lane, self.lanes = (data.get_local_rank(), data.size()) if data else (0, 1)
        options = {"loss": squared_error, "microbatches": 2, "ranks": 1, "shard": data} | options
        self.loss, self.count = options["loss"], options["microbatches"]
        self.dtype, self._seeds = options.get("dtype"), itertools.count()
        self.reference_context = nullcontext
        inputs, targets, keywords = self._microbatch()
        options = {"fusion": False, "timeout_s": 120, "keywords": keywords, **SLOW} | options
        self.step = train_step(stages, inputs=inputs, targets=targets, **options)

    def _microbatch(self):
        with torch.random.fork_rng([]):
            torch.manual_seed(next(self._seeds))
            return (*self.draw(self.rows), {})[:3]

    def batch(self):
        """All ranks' microbatches, and this rank's as one batch."""
        parts = [self._microbatch() for _ in range(self.lanes * self.count)]
        own = parts[self.lane * self.count : (self.lane + 1) * self.count]
        return parts, pytree.tree_map(
            lambda *xs: torch.cat(xs) if torch.is_tensor(xs[0]) else xs[0], *own
        )

    def run_reference(self, parts):
        total = 0
        for x, targets, keywords in parts:
            with self.reference_context():
                for stage in self.reference:
                    x = self._call(stage, x if isinstance(x, tuple) else (x,), keywords)
                loss = self.loss(x, targets) / len(parts)
            if loss.requires_grad:
                with torch.autocast("cpu", enabled=False):
                    loss.backward()
            total += loss.detach().float()
        return total

    def _call(self, stage, arguments, keywords):
        if self.dtype is None:
            return stage(*arguments, **keywords)
        cast = {name: tensor.to(self.dtype) for name, tensor in stage.named_parameters()}
        arguments = tuple(x.to(self.dtype) for x in arguments)
        return torch.func.functional_call(stage, cast, arguments, keywords)

    def run(self):
        """One call of each, after which the losses, gradients and buffers must be equal."""
        parts, (inputs, targets, keywords) = self.batch()
        loss = self.step(inputs, targets, **keywords)
        require_close(loss, self.run_reference(parts), self.tolerance, "the loss")
        self.compare()
        return loss

    def compare(self):
        for name, own in self.step.named_parameters():
            wanted = self.reference.get_parameter(name).grad
            require_close(whole(own.grad), wanted, self.tolerance, f"the gradient of {name}")
        for name, own in self.step.named_buffers():
            require_close(whole(own), self.reference.get_buffer(name), self.tolerance, name)

    def train(self, steps):
        """Nothing may be left over from a step, even for the collector of cycles."""
        models = (self.step, self.reference)
        optimizers = [torch.optim.SGD(model.parameters(), 0.05, 0.5) for model in models]
        for number in range(steps):
            self.run()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            assert torch._C._distributed_c10d._get_work_registry_size() == 0
            if steps > 2 and number == 1:
                before = count_storages()
        if steps > 2:
            deadline = (
                time.monotonic() + 5
            )  # gloo's threads let go of a finished work in their time
            while (after := count_storages(False)) > before and time.monotonic() < deadline:
                time.sleep(0.05)
            assert after <= before, f"{before} storages have become {after}"

    def program(self):
        return next(p.program for p in self.step._plans.values() if p.plan is self.step.plan)

    def compiled_count(self):
        return self.step._planner.functions.compiled_count

    def figures(self):
        """Those of this process's pipeline rank."""
        return self.step.plan.report["ranks"][self.step._world.pipeline_rank]

    def is_split(self):
        """Whether some rank does other compute between a backward's I and its W."""
        for rank in self.step.plan.report["ranks"]:
            row = [action for action in rank["actions"] if re.fullmatch(r"\d+[FIW]\d+", action)]
            for before, action in itertools.pairwise(row):
                partner = action.replace("W", "I")
                if "W" in action and partner in row and before != partner:
                    return True
        return False

    def calls(self, operator):
        """How often a step of this rank calls the operators whose names hold this word."""
        program = self.program()
        places = dict.fromkeys(each.place for each in program.instructions if each.place)
        return sum(
            operator in str(node.call and node.call.target)
            for stage, _, piece in places
            for node in program.pieces[stage].nodes
            if node.record["name"] in program.pieces[stage].names(piece)
        )

    def is_interleaved(self):
        """Whether one microbatch computes between another's collective and the wait for it."""
        program, pending = self.program(), {}
        for each in program.instructions:
            for slot in each.reads:
                pending.pop(slot, None)
            if each.place is None:
                continue
            if program.pieces[each.place.stage].is_collective(each.place.piece):
                pending |= dict.fromkeys(each.writes, each.place.microbatch)
            elif set(pending.values()) - {each.place.microbatch}:
                return True
        return False


def count_storages(collects=True):
    if collects:
        gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    return len({tensor.untyped_storage()._cdata for tensor in tensors})


@contextmanager
def planned_anew(change):
    """Only the first rank warns."""
    if dist.is_initialized() and dist.get_rank():
        yield
    else:
        with pytest.warns(UserWarning, match=f"plans the step anew, as it .*{change}"):
            yield


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "dovetail")
        yield


LAYERS = [
    linear,
    nn.Tanh,
    nn.Identity,
    lambda: frozen(linear()),
    lambda: nn.LayerNorm(WIDTH),
    lambda: checkpointed(mlp()),
    lambda: with_linear(lambda m, x: x + m.inner(m.inner(x).sin())),
    lambda: with_linear(lambda m, x: torch.cat(m.inner(x).chunk(2, 1)[::-1], 1)),
    lambda: with_linear(lambda m, x: (m.inner.weight @ x.T).T * x.detach()),
    lambda: with_linear(lambda m, x: m.inner(x).sort(1).values + m.inner.bias.sum()),
    lambda: with_linear(decaying, scale=torch.ones(WIDTH)),
]


def random_twins(seed, ranks=1, **options):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    count = choose.randint(ranks, ranks + 2)
    stages = [
        nn.Sequential(*(make() for make in choose.choices(LAYERS, k=choose.randint(1, 3))))
        for _ in range(count)
    ]
    choose.choice(stages).append(linear())
    placement = [*range(ranks), *choose.choices(range(ranks), k=count - ranks)]
    choose.shuffle(placement)
    return Twins(
        stages,
        ranks=ranks,
        placement=placement,
        microbatches=choose.randint(1, 5),
        rows=choose.randint(1, 3),
        memory_limit=choose.choice([None, "+0%", "+30%"]),
        **options,
    )
