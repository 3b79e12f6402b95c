import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import fastvqa_kernels as fk
from fastvqa_kernels._core import noise, products
from tests.support import golden

from . import oracle

KINDS = st.sampled_from(["arc", "cos"])
REDUCTIONS = st.sampled_from(["none", "sum", "mean"])


@pytest.mark.also_on("library", "tiles")
@given(st.integers(0, 6), st.integers(24, 70), st.integers(1, 90), st.integers(1, 4), KINDS, REDUCTIONS, st.booleans())
@example(0, 24, 5, 2, "arc", "mean", True)
@example(1, 24, 1, 1, "arc", "none", True)
@example(3, 600, 1031, 10, "arc", "none", True)
def test_loss_matches_float64(backend, dtype, rows, width, classes, count, kind, reduction, blended):
    torch.manual_seed(rows + classes)
    target, score = oracle.labels(rows, classes, count)
    table, group = torch.rand(3, classes) / 3, torch.randint(3, (rows,))
    options = {"blend": 0.3, "noise_std": 0.05, "seed": 2**40 + 7, "scale": 8.0, "kind": kind, "reduction": reduction}

    def ours(x, weight, score, margin):
        return fk.angular_margin_cross_entropy(
            x,
            weight,
            target,
            score,
            class_margin=table,
            group=group,
            target_margin=margin if blended else None,
            **options,
        )

    def plain(x, weight, score, margin):
        return oracle.margin_loss(x, weight, target, score, table, group, margin if blended else None, **options)

    inputs = (
        torch.randn(rows, width).to(dtype),
        torch.randn(classes, width).to(dtype),
        score,
        torch.rand(rows, count) / 2,
    )
    oracle.assert_as_exact_as_torch(ours, plain, inputs)


@given(st.integers(0, 5), st.integers(1, 70), st.sampled_from(["", "B", "C", "BC"]), KINDS, st.booleans())
@example(2, 1031, "BC", "arc", True)
def test_logits_match_float64(backend, dtype, rows, classes, axes, kind, labelled):
    torch.manual_seed(rows + classes)
    target = oracle.labels(rows, classes)[0] if labelled else None
    shape = {"": (), "B": (rows, 1), "C": (classes,), "BC": (rows, classes)}[axes]

    def plain(cosine, margin):
        wide = torch.promote_types(cosine.dtype, torch.float32)
        logits = oracle.shift(cosine.to(wide), margin.to(wide), 4.0, kind)
        if labelled:
            logits = torch.where((target[:, :, None] == torch.arange(classes)).any(1), logits, 4 * cosine)
        return logits.to(cosine.dtype)

    inputs = (torch.rand(rows, classes) * 1.96 - 0.98).to(dtype), (torch.rand(shape) * 2 - 0.3).to(dtype)
    oracle.assert_as_exact_as_torch(
        lambda cosine, margin: fk.angular_margin_logits(cosine, margin, scale=4.0, target=target, kind=kind),
        plain,
        inputs,
    )


@pytest.mark.parametrize(("shape", "margin"), [((), ()), ((5,), (5,)), ((2, 3, 5), (3, 1)), ((2, 3, 5), (5,))])
def test_logits_take_any_number_of_axes(backend, shape, margin):
    inputs = torch.rand(shape) - 0.5, torch.rand(margin)
    oracle.assert_as_exact_as_torch(fk.angular_margin_logits, lambda c, m: oracle.shift(c, m, 16, "arc"), inputs)


def test_golden_values(backend):
    for case in golden("rmlvqa_losses")["cases"]:
        c = {name: torch.tensor(value) for name, value in case.items()}
        x, weight, bias_logits = (c[name].requires_grad_() for name in ("x", "weight", "bias_head_logits"))
        prior = c["prior"][c["group"]]
        instance = 1 - (bias_logits.masked_fill(prior == 0, -1000) / case["tau"]).softmax(1)
        loss = fk.angular_margin_cross_entropy(
            x, weight, c["target"], c["score"], class_margin=1 - c["prior"], group=c["group"],
            target_margin=instance.gather(1, c["target"].clamp(min=0)), blend=1 - case["beta"], scale=case["scale"],
        )  # fmt: skip
        found = [loss, *torch.autograd.grad(loss, [x, weight, bias_logits])]
        for value, name in zip(found, ["", "_grad_x", "_grad_weight", "_grad_bias_head_logits"], strict=True):
            torch.testing.assert_close(value, c[f"margin_loss{name}"], rtol=1e-4, atol=1e-5)
        if case["beta"] == 1:
            torch.testing.assert_close(fk.angular_margin_logits(c["cosine"], 1 - prior), c["margin_logits"])


@pytest.mark.also_on("tiles")
@pytest.mark.parametrize("x", [[1.0, 0.0], [-1.0, 0.0], [0.0, 0.0]])
def test_poles_and_the_zero_vector_are_finite(backend, dtype, x):
    def loss(x, weight):
        return fk.angular_margin_cross_entropy(x, weight, torch.tensor([0]), target_margin=0.5, scale=4)

    found = oracle.results(loss, [torch.tensor([x], dtype=dtype), torch.eye(2, dtype=dtype)])
    assert all(tensor.isfinite().all() for tensor in found)
    if x[0] == 1:
        assert found[0].item() == pytest.approx(0.02945, abs=1e-5)


@pytest.mark.also_on("bf16-tiles", centers=[3])
@pytest.mark.parametrize("centers", [1, 3])
def test_a_cosine_near_1_keeps_its_angle_in_bfloat16(fused, monkeypatch, centers):
    """bfloat16 has nothing between 0.996 and 1. The margin brings the label down among the other classes."""
    monkeypatch.setattr(products, "cpu_has_bf16", lambda: True)
    near, aside = F.normalize(torch.randn(6, 1, 256), dim=2), F.normalize(torch.randn(6, centers, 256), dim=2)
    angles = torch.tensor([0.06] * (centers - 1) + [math.acos(0.999)])[:, None]
    weight, target = (near * angles.cos() + aside * angles.sin()).flatten(0, 1), torch.arange(6)

    def loss(x, weight):
        return fk.angular_margin_cross_entropy(x, weight, target, target_margin=1.5, scale=64.0, sub_centers=centers)

    found = oracle.results(torch.autocast(weight.device.type, torch.bfloat16)(loss), [near[:, 0], weight])
    with fk.backend("reference"):
        expected = oracle.results(loss, [near[:, 0].double(), weight.double()])
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]
    assert 0 < errors[0] < 0.01 and max(errors[1:]) < 0.1, errors


def test_past_pi(backend):
    logits = fk.angular_margin_logits(torch.tensor([[150.0, 160, 170, 180]]).deg2rad().cos(), 0.5, scale=1)
    assert logits[0].tolist() == pytest.approx([-0.9997, -1.1794, -1.2245, -1.2397], abs=1e-4)


@pytest.mark.also_on("tiles")
def test_large_half_features_are_normalised_in_float32(backend):
    x, weight, target = torch.randn(4, 64).sign(), torch.randn(9, 64).sign(), torch.arange(4)
    large = fk.angular_margin_cross_entropy((x * 3e4).half(), (weight * 3e4).half(), target)
    torch.testing.assert_close(large, fk.angular_margin_cross_entropy(x, weight, target), rtol=1e-3, atol=0)


def test_noise_is_standard_normal_and_uncorrelated():
    a, b = (noise.normal(torch.tensor(seed), 600, 1000, torch.float64) for seed in (0, 1))
    assert [a.mean().item(), a.var().item(), (a**4).mean().item() / 3] == pytest.approx([0, 1, 1], abs=0.01)
    for product in (a * b, a[1:] * a[:-1], a[:, 1:] * a[:, :-1]):
        assert abs(product.mean()) < 0.005
    assert (torch.corrcoef(a) - torch.eye(600)).abs().max() < 0.2


def test_the_seed_is_a_number_a_tensor_or_drawn(backend):
    inputs = torch.randn(4, 8), torch.randn(9, 8), torch.arange(4)

    def loss(seed=None):
        return fk.angular_margin_cross_entropy(*inputs, noise_std=0.1, seed=seed)

    assert loss(-5) == loss(torch.tensor(-5)) != loss(6)
    torch.manual_seed(1)
    first, second = loss(), loss()
    torch.manual_seed(1)
    assert first == loss() != second


def test_module_agrees_with_pytorch_metric_learning(backend):
    theirs = pytest.importorskip("pytorch_metric_learning.losses").ArcFaceLoss(11, 4, margin=math.degrees(0.5))
    ours, target = fk.AngularMarginLoss(4, 11), torch.randint(11, (60,))
    ours.weight.data.copy_(theirs.W.T)
    x = torch.randn(60, 4, requires_grad=True)
    assert (F.cosine_similarity(x, ours.weight[target]) < -math.cos(0.5)).any(), "some sample should be past π"
    found, expected = ours(x, target), theirs(x, target)
    torch.testing.assert_close(found, expected)
    (d_x, d_weight), (their_x, their_w) = (
        torch.autograd.grad(found, [x, ours.weight]),
        torch.autograd.grad(expected, [x, theirs.W]),
    )
    torch.testing.assert_close((d_x, d_weight), (their_x, their_w.T), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(ours.logits(x), theirs.get_logits(x), rtol=1e-4, atol=1e-4)


@pytest.mark.also_on("tiles")
@pytest.mark.parametrize("group", [-1, 2])
def test_a_group_out_of_range_raises(backend, group):
    with oracle.raises_on_host("group.* out of range"):
        fk.angular_margin_cross_entropy(
            torch.randn(1, 4),
            torch.randn(3, 4),
            torch.tensor([0]),
            class_margin=torch.rand(2, 3),
            group=torch.tensor([group]),
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("class_margin", {"class_margin": torch.rand(4)}),
        ("class_margin", {"class_margin": torch.rand(3, requires_grad=True)}),
        ("group", {"class_margin": torch.rand(2, 3)}),
        ("target_margin", {"target_margin": torch.rand(3)}),
        ("noise_std", {"noise_std": -1}),
        ("kind", {"kind": "sphere"}),
        ("sub_centers", {"sub_centers": 2}),
        ("sub_centers", {"sub_centers": 0}),
        ("scale", {"scale": torch.ones(2)}),
        ("blend", {"target_margin": 0.5, "blend": torch.ones((), requires_grad=True)}),
        ("noise_std", {"noise_std": torch.ones((), requires_grad=True)}),
        ("radians", {"target_margin": 28.6}),
        ("radians", {"class_margin": -28.6}),
        ("reduction", {"reduction": "max"}),
    ],
)
def test_a_wrong_argument_is_named(name, options):
    with pytest.raises(ValueError, match=name):
        fk.angular_margin_cross_entropy(torch.randn(2, 4), torch.randn(3, 4), torch.tensor([0, 1]), **options)
