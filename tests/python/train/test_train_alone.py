"""What train_step's stages may do, each against plain PyTorch, without a process group."""

import copy
import json
import re
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from train_support import (
    WIDTH,
    Lambda,
    Twins,
    checkpointed,
    decaying,
    frozen,
    linear,
    mlp,
    no_warnings,
    planned_anew,
    random_twins,
    require_close,
    squared_error,
    vectors,
    with_linear,
)

import dovetail
from dovetail.torch import train_step


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def counting(m, x):
    m.seen += len(x)
    m.history[0] = x.detach().amax()
    return m.inner(x) + m.seen


def keeping(m, x):
    m.penalty = m.inner(x).square().mean()
    return x + m.penalty


def kept_before():
    stage = with_linear(keeping)
    stage.penalty = torch.zeros(())
    return stage


def gated(m, x):
    rows = (x[:, 0] > 0).nonzero()[:, 0]
    return x.index_add(0, rows, m.inner(x[rows]))


@torch.library.custom_op("dovetail_train_test::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: 3 * ctx.saved_tensors[0] ** 2 * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("dovetail_train_test::tally", mutates_args=("total",))
def tally(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x.sum(0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.tensor([-1.0, 2.0] * (WIDTH // 2))


MODELS = {
    "checkpoints": lambda: [checkpointed(mlp()), checkpointed(mlp(nn.LayerNorm(WIDTH)))],
    "a frozen weight": lambda: [mlp(frozen(linear())), linear()],
    "a frozen first stage": lambda: [frozen(mlp()), mlp()],
    "a frozen last stage": lambda: [mlp(), frozen(mlp())],
    "stages without parameters": lambda: [nn.Identity(), linear(), nn.Identity(), nn.Tanh()],
    "an unused parameter": lambda: [with_linear(lambda m, x: m.inner(x), unused=linear())],
    "a detached stage": lambda: [linear(), with_linear(lambda m, x: m.inner(x.detach()))],
    "an ignored output": lambda: [
        with_linear(lambda m, x: (m.inner(x), m.other(x)), other=linear()),
        with_linear(lambda m, x, _: m.inner(x)),
    ],
    "tensors and integers between stages": lambda: [
        with_linear(lambda m, x: (m.inner(x), x.argmax(1), x > 0, 3, m.inner(x).T)),
        with_linear(lambda m, x, top, mask, n, t: (m.inner(x) * mask + t.T, top, n + 1)),
        Lambda(lambda m, x, top, n: x * n + m.table(top), table=nn.Embedding(WIDTH, WIDTH)),
    ],
    "one tensor twice": lambda: [
        with_linear(lambda m, x: (y := m.inner(x), y, m.inner.bias)),
        Lambda(lambda m, a, b, bias: a + b + bias),
    ],
    "a write to the input": lambda: [nn.ReLU(inplace=True), linear(), nn.ReLU(inplace=True)],
    "batch norm": lambda: [mlp(nn.BatchNorm1d(WIDTH)), nn.BatchNorm1d(WIDTH)],
    "a buffer that is read and then written": lambda: [
        with_linear(decaying, scale=torch.ones(WIDTH)),
        mlp(),
    ],
    "buffers that count": lambda: [
        with_linear(counting, seen=torch.tensor(0), history=torch.zeros(2))
    ],
    "a result that is kept as an attribute": lambda: [with_linear(keeping), kept_before()],
    "spectral norm": lambda: [nn.utils.parametrizations.spectral_norm(linear()), mlp()],
    "constants": lambda: [
        with_linear(lambda m, x: m.inner(x) * torch.tensor([1.0, 2.0] * 4) + torch.tensor(2)),
        with_linear(lambda m, x, shift=torch.arange(WIDTH): Reverse.apply(m.inner(x)) + shift),  # noqa: B008
    ],
    "sizes that depend on data": lambda: [linear(), with_linear(gated)],
    "a number from the data": lambda: [
        with_linear(lambda m, x: m.inner(x) * x.amax().item() + (x > 0).sum().item())
    ],
    "custom operators": lambda: [
        with_linear(lambda m, x: (tally(m.total, x), cube(m.inner(x)))[1], total=torch.zeros(WIDTH))
    ],
    "a convolution": lambda: [
        nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 2, 3, padding=1)),
        nn.Sequential(nn.GroupNorm(1, 2), nn.MaxPool2d(1), nn.Flatten()),
    ],
    "torch.cond": lambda: [
        with_linear(lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.inner(x),)))
    ],
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_in_pytorch(name):
    Twins(MODELS[name](), unknown_size=2).train(2)


def test_assigning_to_a_buffer_or_other_state_is_refused():
    def assigning(m, x):
        m.mean = 0.9 * m.mean + 0.1 * x.mean(0)
        return m.inner(x - m.mean)

    with pytest.raises(ValueError, match=r"assigns to the buffer 'mean'.*copy_"):
        Twins(with_linear(assigning, mean=torch.zeros(WIDTH)))
    stage = with_linear(assigning)
    stage.mean = torch.zeros(WIDTH)
    with pytest.raises(ValueError, match="assigns to the tensor 'mean'"):
        Twins(stage)


def test_writing_to_a_cast_parameter_is_refused():
    def clamping(m, x):
        with torch.no_grad():
            m.inner.bias.clamp_(-0.1, 0.1)
        return m.inner(x)

    with pytest.raises(ValueError, match=r"writes to 'inner\.bias', .* cast copy"):
        Twins(with_linear(clamping), dtype=torch.bfloat16)


def test_a_buffer_that_one_stage_writes_and_another_reads_is_refused():
    first = with_linear(decaying, scale=torch.ones(WIDTH))
    with pytest.raises(ValueError, match="stage 0 writes to 'scale', which stage 1 also holds"):
        Twins([first, Lambda(lambda m, x: x + m.shift, shift=first.scale)])


def test_a_captured_tensor_that_would_be_missed_is_refused():
    first, masked = linear(), with_linear(lambda m, x: m.inner(x) * m.masks[0], mask=torch.ones(8))
    with pytest.raises(ValueError, match=r"stage 1 .* float32 \[8, 8\] that it does not hold"):
        Twins([first, linear()], loss=lambda x, y: squared_error(x @ first.weight, y))
    masked.masks = [masked.mask]
    with pytest.raises(ValueError, match="reaches 'mask' through a closure or a container"):
        Twins(masked)


@pytest.mark.parametrize("fusion", [False, True])
def test_a_captured_number_is_read_in_every_step(fusion):
    weight = torch.tensor(1.0)
    twins = Twins(linear(), loss=lambda x, y: weight * squared_error(x, y), fusion=fusion)
    twins.run()
    weight.fill_(2)
    twins.run()


def attend(m, x):
    heads = m.inner(x).expand(1, 1, -1, -1)
    return flex_attention(heads, heads, heads, lambda score, b, h, q, k: score + (q - k))[0, 0]


def test_flex_attention():
    """On a CPU it has no backward, so the stage is frozen."""
    Twins([frozen(with_linear(attend)), linear()]).train(1)


@pytest.mark.parametrize("how", ["dtype", "autocast"])
def test_mixed_precision(how):
    stages = [mlp(), checkpointed(mlp()) if how == "autocast" else mlp()]
    with torch.autocast("cpu", enabled=how == "autocast"), no_warnings():
        twins = Twins(stages, dtype=torch.bfloat16 if how == "dtype" else None, tolerance=1e-5)
        # Autocast's cache would sum the microbatches' gradients in 16 bits.
        twins.reference_context = lambda: torch.autocast("cpu", None, how == "autocast", False)
        twins.train(2)


@pytest.mark.parametrize("fusion", [False, True])
@pytest.mark.parametrize("wrap", [nn.Sequential, checkpointed])
def test_the_backward_of_dropout_has_the_masks_of_its_forward(wrap, fusion):
    """The second stage records what the first one gave it, which shows the masks."""

    def record(m, x, rows):
        m.seen.index_copy_(0, rows, x.detach())
        return x

    rows, first = torch.arange(12), linear()
    inner = Lambda(lambda m, x: F.dropout(m.first(x), 0.25).sin(), first=first)
    stages = [
        Lambda(lambda m, x, rows: m.inner(x), inner=wrap(inner)),
        Lambda(record, seen=torch.zeros(12, WIDTH)),
    ]
    x, y = vectors(12)
    step = train_step(
        stages,
        inputs=x[:4],
        targets=y[:4],
        keywords={"rows": rows[:4]},
        loss=squared_error,
        microbatches=3,
        ranks=1,
        fusion=fusion,
    )
    masks = []
    for _ in range(2):
        step.zero_grad()
        loss, mask = step(x, y, rows=rows), stages[1].seen != 0
        wanted = squared_error((first(x) * mask / 0.75).sin(), y)
        require_close(loss, wanted.detach(), 1e-5, "the loss")
        require_close(first.weight.grad, torch.autograd.grad(wanted, first.weight)[0], 1e-5, "it")
        masks += mask.chunk(3)
    assert len({str(mask.tolist()) for mask in masks}) == 6
    assert 0.6 < torch.cat(masks).float().mean() < 0.9


def test_compiled_pieces_update_buffers_and_take_sizes_from_the_data():
    """The buffer is copied in one compiled function, and written after the uncompiled calls."""
    stage = nn.Sequential(with_linear(decaying, scale=torch.ones(WIDTH)), with_linear(gated))
    twins = Twins(stage, fusion=True, unknown_size=2)
    twins.train(3)
    assert twins.compiled_count() > 0


def test_a_strided_buffer_is_updated_even_if_an_evaluation_was_planned_last():
    def adding(m, x):
        if m.training:
            m.total += x[:2, :2].detach()
        return m.inner(x)

    twins = Twins(with_linear(adding, total=torch.zeros(2, 2).T))
    with torch.no_grad():
        twins.step.eval()(*vectors(6))
    twins.step.train()
    twins.train(1)


def test_keywords_are_cut_or_shared():
    def stage():
        return with_linear(lambda m, x, mask, shift, gain: m.inner(x) * mask * gain + shift)

    shift = torch.randn(WIDTH)
    twins = Twins(
        [stage(), stage()],
        lambda n: (*vectors(n), {"mask": torch.rand(n, 1) > 0.3, "shift": shift, "gain": 2}),
    )
    parts, (x, y, keywords) = twins.batch()
    for given in ({"mask": keywords["mask"]}, keywords | {"shift": shift}):
        require_close(twins.step(x, y, **given), twins.run_reference(parts), 1e-5, "the loss")
        twins.compare()
    with pytest.raises(ValueError, match="mask has a row for each sample"):
        twins.step(x, y)


def test_evaluation_draws_nothing_and_changes_nothing():
    twins = Twins([mlp(nn.BatchNorm1d(WIDTH)), mlp(nn.Dropout(0.5))])
    plan = twins.step.plan
    twins.step.eval()
    twins.reference.eval()
    with torch.no_grad(), no_warnings():
        twins.run()
    with torch.inference_mode():
        twins.rows = 1
        twins.run()
    assert twins.step.plan is plan
    twins.step.train()
    x, y = vectors(6)
    with no_warnings():
        twins.step(x, y)
    assert twins.stages[0][1].num_batches_tracked == 2


def test_two_calls_accumulate_and_another_shape_is_planned_once():
    twins = Twins([mlp(), mlp()])
    twins.run()
    twins.rows = 5
    with planned_anew(r"inputs = float32 \[5, 8\]"):
        twins.run()
    for twins.rows in (3, 5):
        with no_warnings():
            twins.run()


def test_parameters_are_frozen_and_thawed_later():
    twins = Twins([mlp(), mlp()])
    twins.train(1)
    for stages in (twins.stages, twins.reference):
        frozen(stages[0])
    with planned_anew("none of the parameters of stage 0"):
        twins.train(1)
    for stages in (twins.stages, twins.reference):
        stages[0].requires_grad_(True)
    with no_warnings():
        twins.train(1)


def test_bad_batches_are_refused_by_name():
    twins = Twins(linear())
    x, y = vectors(6)
    for inputs, targets, message in [
        (x[:5], y[:5], r"inputs has the shape \[5, 8\], .* into 2 equal microbatches"),
        (x, y[:3], r"targets has the shape \[3, 8\]"),
        (x[:0], y[:0], r"inputs has the shape \[0, 8\]"),
        (x.to("meta"), y, "inputs is on the meta device"),
        (linear()(x), y, "inputs requires a gradient"),
        (x, SimpleNamespace(y=y), "targets is of the type SimpleNamespace"),
        (x[:, :7], y, r"cannot trace stage 0 \(Linear\), which takes float32 \[3, 7\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            twins.step(inputs, targets)
    twins.run()
    with pytest.raises(ValueError, match=r"the loss must be one number, but it is float32 \[3, 8"):
        Twins(linear(), loss=torch.sub)


def test_a_limit_that_is_too_low_names_no_temporary_file():
    with pytest.raises(dovetail.InfeasibleError, match=r"^no plan fits in 70 bytes"):
        Twins(linear(), memory_limit=70)


def test_recomputing_fits_a_lower_limit_with_the_same_gradients():
    def least_bytes(**options):
        with pytest.raises(dovetail.InfeasibleError) as refusal:
            make(memory_limit=1, **options)
        return int(re.search(r"needs is (\d+) bytes", str(refusal.value))[1])

    def make(**options):
        stages = [mlp(nn.GELU(), with_linear(decaying, scale=torch.ones(())), nn.GELU()), mlp()]
        return Twins(stages, rows=64, effort=0, **options)

    limit_bytes = least_bytes(recompute=True)
    assert limit_bytes < least_bytes()
    twins = make(memory_limit=limit_bytes, recompute=True)
    assert twins.step.plan.report["recomputation"]["stages"][0]["products"] > 0
    twins.train(1)
    with pytest.raises(dovetail.InputError, match="cannot be used with recompute"):
        twins.step.calibrate(*twins.batch()[1][:2])


def test_a_step_starts_in_the_mode_of_its_stages():
    assert Twins(linear()).step.training
    assert not Twins([linear().eval()]).step.training


def test_calibration_changes_no_gradient_buffer_or_random_state():
    twins = Twins([mlp(nn.BatchNorm1d(WIDTH)), mlp(nn.Dropout(0.5))])
    _, (x, y, _) = twins.batch()
    twins.step(x, y)

    def state():
        gradients = [parameter.grad for parameter in twins.step.parameters()]
        return copy.deepcopy([twins.step.state_dict(), gradients, torch.get_rng_state()])

    before, modelled = state(), twins.step.plan
    assert twins.step.calibrate(x, y) is twins.step.plan
    assert twins.step.plan.step_ns != modelled.step_ns
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_a_saved_job_and_plan_can_be_read(tmp_path):
    twins = Twins([mlp(), mlp()], save=tmp_path / "saved")
    with torch.no_grad():
        twins.run()
    assert json.loads((tmp_path / "saved/plan.json").read_text())["format"].startswith("dovetail")
    again = dovetail.plan(tmp_path / "saved/job.json", cuts="coarse", db="none")
    assert again.report["model_flops"] == twins.step.plan.report["model_flops"] > 0


@pytest.mark.parametrize("seed", range(6))
def test_random_models(seed):
    random_twins(seed).train(2)
