"""enable()'s limit against the CPU allocator's own peak, on a fake process group."""

import functools

import pytest

torch = pytest.importorskip("torch")

import memory_support
import training_models
from memory_support import logged_peaks, peak_bytes

from dovetail.torch import enable
from dovetail.torch._inductor import _compiled_planner
from dovetail.torch._pass._planner import Planner
from dovetail.torch._pass._settings import Settings

c10d = torch.ops._c10d_functional
SIZE = training_models.Size(layers=1, width=128, heads=2, sequence=64, batch=4, vocabulary=256)
KIB = 1024
pytestmark = pytest.mark.usefixtures("uncached_compiler")


def train_once(name):
    """The peak of a step."""
    torch.compiler.reset()
    model, batch = memory_support.build(name, SIZE), training_models.make_batch(name, SIZE)
    compiled = torch.compile(model, fullgraph=True)
    compiled(*batch).backward()
    model.zero_grad()
    return peak_bytes(lambda: compiled(*batch).backward())


def test_a_step_with_a_large_head_takes_what_stock_takes_and_the_log_says_so(world, caplog):
    stock_bytes = train_once("checkpointed_capped")
    enable(device="H100")
    own_bytes = train_once("checkpointed_capped")
    assert own_bytes <= 1.02 * stock_bytes
    assert logged_peaks(caplog.messages) == pytest.approx([stock_bytes, own_bytes], rel=0.1)


def layers(x, shards, group):
    for shard in shards:
        x = x @ c10d.wait_tensor(c10d.all_gather_into_tensor(shard, 16, group))
    return x


def layers_peak_kib(group):
    """A product takes 512 KiB for its operand, as much for its result, and 256 for its weight.

    Each gather that is in flight beside it takes 256 more. The inputs hold 608.
    """
    inputs = torch.ones(512, 256), [torch.ones(16, 256) for _ in range(6)], group
    torch.compiler.reset()
    compiled = torch.compile(layers, options={"reorder_for_locality": False})
    compiled(*inputs)
    return peak_bytes(functools.partial(compiled, *inputs)) // KIB


@pytest.mark.parametrize(
    ("limit", "peak_kib"),
    [(None, 1280), ("+19%", 1280), ("+20%", 1536), ("2143KiB", 1280), ("2144KiB", 1536)],
)
def test_a_percentage_is_over_stock_and_a_size_covers_the_inputs(world, caplog, limit, peak_kib):
    enable(memory_limit=limit)
    assert layers_peak_kib(world) == peak_kib
    assert logged_peaks(caplog.messages) == [1280 * KIB, peak_kib * KIB]


def test_a_plan_that_the_model_lets_pass_the_limit_is_tightened(world, monkeypatch):
    monkeypatch.setattr(Planner, "_limit", lambda *_: {"memory_limit": "+1000%"})
    enable(memory_limit="+20%", device="H100")
    assert layers_peak_kib(world) == 1536


def test_no_freed_buffer_is_held_for_later_across_the_peak(world):
    """The two loops are joined, and take 1,024 and 1,280 KiB. Each result of `layers` takes 512."""

    def looping(x, shard, up, wide, down):
        total = (layers(x, [shard], world) @ up).sum()
        return (total * wide) @ down

    shapes = (512, 256), (16, 256), (256, 512), (512, 640), (640, 256)
    inputs = [torch.ones(shape) for shape in shapes]
    enable(memory_limit="-10%")
    compiled = torch.compile(looping)
    compiled(*inputs)
    assert peak_bytes(functools.partial(compiled, *inputs)) // KIB == 1024 + 1280


def test_a_limit_that_no_order_meets_is_named_with_the_least_that_would_do(world, caplog):
    enable(memory_limit="-50%")
    assert layers_peak_kib(world) == 1280
    (warning,) = [message for message in caplog.messages if "keeps its original order" in message]
    assert f"the smallest peak found is {(1280 + 608) * KIB} bytes" in warning


def test_without_inductors_buffers_the_pass_goes_on_and_says_so(world, caplog, monkeypatch):
    monkeypatch.setattr(_compiled_planner, "lowered", None)
    enable(memory_limit="+50%")
    assert layers_peak_kib(world) > 1280
    assert sum("Inductor's buffers cannot be checked" in text for text in caplog.messages) == 1


@torch.library.custom_op("memory_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize("pure", [None, ["memory_test"]])
def test_an_unknown_operator_is_named_once_with_what_it_costs(world, caplog, pure):
    def interrupted(x, shards, group):
        for shard in shards:
            x = twice(layers(x, [shard], group))
        return x

    enable(memory_limit="+100%", pure=pure)
    compiled = torch.compile(interrupted, dynamic=False, options={"reorder_for_locality": False})
    for rows in (512, 256):
        compiled(torch.ones(rows, 256), [torch.ones(16, 256) for _ in range(3)], world)
    said = [text for text in caplog.messages if "no collective past memory_test.twice" in text]
    assert ["That costs a simulated" in text for text in said] == ([] if pure else [True])


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x16)", "LOCAL_WORLD_SIZE": "4"}, 4),
    ],
)
def test_the_launcher_says_how_many_ranks_share_a_host(monkeypatch, variables, count):
    monkeypatch.setattr("os.environ", variables)
    assert Settings.read(db="none").ranks_per_host == count


stage_buffer = torch.zeros(256, 256)


@torch.library.custom_op("memory_test::stage", mutates_args=())
def stage(x: torch.Tensor) -> torch.Tensor:
    return stage_buffer.copy_(x).view_as(x)


stage.register_fake(torch.empty_like)


@pytest.mark.parametrize("has_trials", [True, False])
def test_fusion_puts_off_no_read_of_a_reused_buffer(world, monkeypatch, has_trials):
    def staged(a, b, weight, gradient):
        first = stage(a)
        shifted = first + 1
        total, product = (shifted * first).sum(), (shifted[:192] * 2) @ weight
        second = stage(b).sum()
        return total, product, second, c10d.wait_tensor(c10d.all_reduce(gradient, "sum", world))

    if not has_trials:
        monkeypatch.setattr(_compiled_planner, "lowered", None)
    torch.manual_seed(0)
    inputs = [torch.randint(3, (256, 256)).float() for _ in range(4)]
    enable(memory_limit="+100%")
    compiled = torch.compile(staged, fullgraph=True, options={"reorder_for_locality": False})
    torch.testing.assert_close(compiled(*inputs)[:3], staged(*inputs)[:3])
