"""Operators that do more than their schemas say: no order may change what a program computes."""

import pickle
import random
import warnings
from dataclasses import dataclass, field

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._higher_order_ops.effects import with_effects
from torch.fx.experimental.proxy_tensor import make_fx

import dovetail.torch
from dovetail.torch._agreement._skeleton import Skeleton
from dovetail.torch._export import _trust
from dovetail.torch._export._graph import describe

c10d = torch.ops._c10d_functional
WIDTH = 16


@dataclass
class State:
    """What the operators below share behind the graph's back."""

    ring: list = field(default_factory=lambda: [torch.zeros(WIDTH, WIDTH) for _ in range(2)])
    kept: list = field(default_factory=list)
    calls: int = 0
    issued: int = 0
    in_flight: dict = field(default_factory=dict)


state = State()


def communicate(x):
    """What it receives depends on which collectives came before."""
    return x + state.issued / 8 + len(state.in_flight) / 64


def receive(x):
    state.ring.reverse()
    return state.ring[0].copy_(x.cos())


def consume(x):
    result = x.sin()
    x.fill_(0.25)
    return result


def keep_until_next(x):
    for earlier in state.kept:
        earlier.mul_(0.5)
    state.kept = [x]
    return x.sin()


def count(x):
    state.calls += 1
    return x + state.calls / 8


def draw(x):
    return x + torch.rand(WIDTH, WIDTH)


EFFECTS = [f.__name__ for f in (communicate, receive, consume, keep_until_next, count, draw)]
library = torch.library.Library("hidden", "DEF")
for effect in EFFECTS:
    library.define(f"{effect}(Tensor x) -> Tensor")
    library.impl(effect, globals()[effect], "CPU")
    library.impl(effect, torch.empty_like, "Meta")
library.define("update(Tensor(a!) x) -> ()")
library.impl("update", lambda x: None, "CompositeExplicitAutograd")
hidden = torch.ops.hidden


class Run(torch.fx.Interpreter):
    """A collective reads its input as late as it may: at its wait."""

    def call_function(self, target, args, kwargs):
        if target is c10d.all_reduce.default:
            result = torch.zeros(WIDTH, WIDTH)
            state.issued += 1
            state.in_flight[result] = args[0]
            return result
        if target is c10d.wait_tensor.default:
            return args[0].copy_(state.in_flight.pop(args[0]).sin())
        return super().call_function(target, args, kwargs)


def inputs():
    return [torch.linspace(-k, 1, WIDTH * WIDTH).view(WIDTH, WIDTH).cos() for k in range(1, 4)]


def results(module):
    vars(state).update(vars(State()))
    torch.manual_seed(0)
    return [value.tolist() for value in Run(module).run(*inputs())]


def random_module(seed, effects, groups):
    def program(*given):
        rng = random.Random(seed)
        values, pending = list(given), []
        for _ in range(50):
            a, b, choice = rng.choice(values), rng.choice(values[-4:]), rng.random()
            if choice < 0.2:
                pending.append(c10d.all_reduce(a, "sum", rng.choice(groups)))
            elif choice < 0.5 and pending:
                values.append(c10d.wait_tensor(pending.pop(rng.randrange(len(pending)))))
            elif choice < 0.65:
                values.append(getattr(hidden, rng.choice(effects))(a))
            elif choice < 0.72:
                values.append(b.t())
            elif choice < 0.78:
                values.append(a + torch.rand(WIDTH, WIDTH))
            else:
                values.append((a @ b).sin())
        return values + [c10d.wait_tensor(collective) for collective in pending]

    return make_fx(program, tracing_mode="fake")(*inputs())


@pytest.fixture
def groups(world):
    return [world, dist.new_group([0, 1]).group_name]


def schedule(module):
    """Whether the order changed."""
    before = list(module.graph.nodes)
    dovetail.torch.schedule_graph(module, db="none", device="H100", memory_limit="+100%")
    assert module.meta["dovetail"]
    return list(module.graph.nodes) != before


@pytest.mark.parametrize("effects", [*([effect] for effect in EFFECTS), EFFECTS], ids="+".join)
def test_a_scheduled_graph_gives_the_results_of_the_programs_order(groups, effects, monkeypatch):
    modules = [random_module(seed, effects, groups) for seed in range(6)]
    expected = [results(module) for module in modules]
    assert sum(map(schedule, modules)) > len(modules) / 2
    assert [results(module) for module in modules] == expected

    # The programs must be ones that go wrong if the operators are taken to be pure.
    monkeypatch.setattr(_trust, "_if_untrusted", lambda name, pure: ())
    for module in modules:
        schedule(module)
    assert [results(module) for module in modules] != expected


def shuffle(graph, edge_sets, rng):
    """Takes a random order among those that the edges allow."""
    *nodes, output = graph.nodes
    needs = {n: {*n.all_input_nodes, *(m for e in edge_sets for m in e.get(n, ()))} for n in nodes}
    done = {node for node in nodes if node.op == "placeholder"}
    while ready := [node for node in nodes if node not in done and needs[node] <= done]:
        done.add(node := rng.choice(ready))
        output.prepend(node)
    assert len(done) == len(nodes)


def after_edges(graph, pure=()):
    nodes = {node.name: node for node in graph.nodes}
    file, _ = describe(graph, "graph", 8, None, None, pure)
    return {nodes[r["name"]]: [nodes[n] for n in r["after"]] for r in file.nodes if "after" in r}


@pytest.mark.parametrize("seed", range(10))
def test_every_allowed_order_is_right_and_can_be_followed_without_the_exporter(groups, seed):
    module, rng = random_module(seed, EFFECTS, groups), random.Random(seed)
    expected, skeleton = results(module), Skeleton(module.graph)
    exact, cautious = after_edges(module.graph), skeleton.cautious_edges()
    for _ in range(5):
        shuffle(module.graph, [exact], rng)
        assert results(module) == expected
        agreed = skeleton.chain(skeleton.sequence(module.graph.nodes))
        shuffle(module.graph, [cautious, agreed], rng)
        assert results(module) == expected


def all_reduce(x, group):
    return c10d.wait_tensor(c10d.all_reduce(x, "sum", group))


def between_collectives(call, group):
    def program(x, y):
        return all_reduce(x, group), call(y), all_reduce(x, group)

    return make_fx(program, tracing_mode="fake")(torch.ones(2), torch.ones(2)).graph


def in_a_branch(x):
    branches = (lambda x: (hidden.count(x),)), (lambda x: (x.neg(),))
    return torch.ops.higher_order.cond(x.sum() > 0, *branches, (x,))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (hidden.count, "hidden.count"),
        (in_a_branch, "hidden.count"),
        (lambda x: auto_functionalized(hidden.update.default, x=x), "hidden.update"),
    ],
)
def test_an_operator_holds_collectives_back_unless_it_is_declared_pure(world, call, name):
    graph = between_collectives(call, world)
    description = describe(graph, "graph", 8, None, None)
    ((node, names),) = description.untrusted.items()
    skeleton = Skeleton(graph)
    assert (names, skeleton.untrusted) == ((name,), {node})
    for edges in (after_edges(graph), skeleton.cautious_edges()):
        assert skeleton.order_under(edges, skeleton.chain([1, 0])) is None
    assert description.trusting_edges() == after_edges(graph, (name,)) == {}
    assert not Skeleton(graph, (name,)).untrusted


def test_an_operator_is_found_behind_an_effect_token():
    graph = torch.fx.Graph()
    token, x = graph.placeholder("token"), graph.placeholder("x")
    node = graph.call_function(with_effects, (token, hidden.count.default, x))
    graph.call_function(with_effects, (token, torch.ops.aten._print.default, "hello"))
    assert Skeleton(graph).untrusted == {node}


def test_a_triton_kernel_is_trusted_unless_it_reaches_past_its_arguments():
    triton = pytest.importorskip("triton")
    import triton.language as tl
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    @triton.jit
    def local(x):
        tl.store(x, tl.load(x) + 1)

    @triton.jit
    def remote(x, peers):
        tl.store(x, tl.load(tl.load(peers).to(tl.pointer_type(tl.float32))))

    def untrusted(kernel, pure=()):
        arguments = {"kernel_idx": wrap.kernel_side_table.add_kernel(kernel)}
        node = torch.fx.Graph().call_function(wrap.triton_kernel_wrapper_functional, (), arguments)
        return _trust.untrusted_in(node, pure)

    assert untrusted(local) == untrusted(remote, ("triton.remote",)) == ()
    assert untrusted(remote) == ("triton.remote",)


def test_graphs_share_a_key_only_if_the_same_collectives_are_held_apart(world):
    held, free = (between_collectives(call, world) for call in (hidden.count, torch.sin))
    assert Skeleton(held).key != Skeleton(free).key == Skeleton(held, ("hidden",)).key
    assert Skeleton(held).outline == Skeleton(free).outline


@torch.library.custom_op("hidden_other::count", mutates_args=())
def other_count(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("pure", "covers"),
    [
        *((item, True) for item in (hidden, hidden.count, hidden.count.default, "hidden")),
        *((name, True) for name in ("hidden::count", "hidden.count", "hidden::*", "hidden.*")),
        ("torch.ops.hidden.count.default", True),
        *((item, False) for item in (other_count, hidden.draw, "hid", "hidden::cou")),
        ("hidden.count.out", False),
    ],
    ids=str,
)
def test_export_names_the_operators_that_are_not_declared_pure(export, world, pure, covers):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        graph = export(between_collectives(hidden.count, world), pure=[pure])
    assert ["hidden.count" in str(warning.message) for warning in said] == [True] * (not covers)
    assert bool(graph.after()) != covers


def test_declarations_have_one_form():
    pure = _trust.read_pure([other_count, "b::op", "a.*", "b.op"])
    assert pure == ("a", "b.op", "hidden_other.count")
    assert pickle.loads(pickle.dumps(pure)) == _trust.read_pure(pure)


@pytest.mark.parametrize(
    ("pure", "error", "message"),
    [
        ("hidden", TypeError, r"such as \['hidden'\]"),
        (hidden.count, TypeError, "must be a list"),
        (True, TypeError, "must be a list"),
        ([count], TypeError, "neither an operator"),
        (["hidden:count"], ValueError, "'mylib::op'"),
        ([""], ValueError, "'mylib::op'"),
    ],
)
def test_a_malformed_declaration_is_refused(export, pure, error, message):
    with pytest.raises(error, match=message):
        export(torch.fx.Graph(), pure=pure)
