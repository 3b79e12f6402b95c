import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import fastvqa_kernels as fk
from tests.support import golden

from . import oracle
from .chi2_inputs import draw

RADII = st.sampled_from([0.0, 1e-3, 0.1, 1.0, 7.0, 1e4, float("inf")])
SHAPES = st.sampled_from(["normal", "skewed", "ties", "outlier", "geometric"])


def assert_feasible(w, radius):
    w, n = w.double(), w.shape[-1]
    assert w.min() >= 0 and (w.sum(-1) - 1).abs().max() < 1e-6
    assert (n * w - 1).square().mean(-1).max() <= radius * (1 + 1e-4) + 1e-9


def dual_bound(x, radius):
    """min over η of η + √(1 + radius)·rms((x − η)₊), which bounds w·x for every w in the ball."""
    x, radius = x.double(), min(radius, x.shape[1])

    def bound(eta):
        return eta + (1 + radius) ** 0.5 * (x - eta).clamp(min=0).square().mean(1, keepdim=True).sqrt()

    low, high = x.amin(1, keepdim=True) - 100 * x.abs().amax(1, keepdim=True), x.amax(1, keepdim=True)
    for _ in range(300):
        a, b = (2 * low + high) / 3, (low + 2 * high) / 3
        low, high = torch.where(bound(a) > bound(b), a, low), torch.where(bound(a) > bound(b), high, b)
    return bound(high)[:, 0]


def test_golden_values(chi2_backend):
    for case in golden("chi2_dro_weights")["cases"]:
        losses = torch.tensor(case["losses"])
        assert fk.chi2_dro_weights(losses, case["radius"]).tolist() == pytest.approx(case["weights"], abs=1e-5)
        assert fk.chi2_dro_loss(losses, case["radius"]).item() == pytest.approx(case["value"], abs=1e-5)
    for case in golden("chi2_project")["cases"]:
        found = fk.chi2_project(torch.tensor(case["point"]), case["radius"])
        assert found.tolist() == pytest.approx(case["projection"], abs=1e-5)


@given(st.integers(1, 700), SHAPES, RADII)
@example(1, "normal", 1.0)
@example(300, "geometric", 1e4)
def test_weights_are_feasible_and_optimal(chi2_backend, n, shape, radius):
    x = draw(n, shape)
    assert_feasible(fk.chi2_dro_weights(x, radius, dim=-1), radius)
    best = dual_bound(x, radius) if radius else x.double().mean(1)
    torch.testing.assert_close(fk.chi2_dro_loss(x, radius, dim=-1).double(), best, rtol=1e-5, atol=1e-5)


@given(st.integers(1, 700), st.sampled_from(["normal", "ties"]), RADII, st.sampled_from([1e-3, 1.0]))
def test_the_projection_is_feasible_and_nearest(chi2_backend, n, shape, radius, scale):
    point = draw(n, shape) * scale
    w = fk.chi2_project(point, radius, dim=-1)
    assert_feasible(w, radius)
    residual = point.double() - w  # no point of the ball lies further along it than w does
    furthest = dual_bound(residual, radius) if radius else residual.mean(1)
    torch.testing.assert_close((residual * w).sum(1), furthest, rtol=1e-5, atol=1e-6)


@given(st.integers(2, 300), RADII, st.sampled_from([2.0**-60, 1.0, 2.0**60]))
def test_shift_scale_and_order_change_nothing(chi2_backend, n, radius, scale):
    x, order = (draw(n, "normal") * 64).round(), torch.randperm(n)
    moved = (x[:, order] + 2**20) * scale
    torch.testing.assert_close(fk.chi2_dro_weights(moved, radius), fk.chi2_dro_weights(x, radius)[:, order])


def test_a_million_entries(chi2_backend):
    if chi2_backend == "triton" and not torch.cuda.is_available():
        pytest.skip("too slow for the interpreter")
    x = torch.empty(1, 1_000_000).exponential_() + 100
    w = fk.chi2_dro_weights(x, 50.0)
    assert_feasible(w, 50.0)
    torch.testing.assert_close((w.double() * x).sum(1), dual_bound(x, 50.0), rtol=1e-7, atol=0)


@pytest.mark.parametrize("function", [fk.chi2_dro_weights, fk.chi2_dro_loss, fk.chi2_project])
def test_gradients(chi2_backend, dtype, function):
    mask, radius = torch.rand(4, 30) < 0.8, torch.tensor([0.01, 0.5, 3.0, 25.0])

    def plain(x, radius):
        with fk.backend("reference"):
            return function(x, radius, mask=mask)

    x = (torch.randperm(120).view(4, 30) / 128).to(dtype)
    if chi2_backend == "reference":
        assert torch.autograd.gradcheck(plain, [x.double().requires_grad_(), radius.double().requires_grad_()])
    oracle.assert_as_exact_as_torch(lambda x, r: function(x, r, mask=mask), plain, [x, radius])


def test_the_gradient_of_the_loss_is_the_weights(chi2_backend):
    x = torch.tensor([[1.0, 1, 0, 0], [2, 2, 2, 2], [0, 1, 2, 5]], requires_grad=True)
    fk.Chi2DROLoss(10.0)(x).sum().backward()
    assert x.grad.tolist() == [[0.5, 0.5, 0, 0], [0.25] * 4, [0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("losses", "radius", "expected"),
    [
        ([0, 1, 2], 0.2, [0.1508, 0.3333, 0.5159]),
        ([1e4, 1e4 + 1, 1e4 + 2], 0.2, [0.1508, 0.3333, 0.5159]),
        ([0, 1e-30, 2e-30], 0.2, [0.1508, 0.3333, 0.5159]),
        ([0.1] * 4, 1.0, [0.25] * 4),
        ([1, 1, 0, 0], 10.0, [0.5, 0.5, 0, 0]),
        ([3, 1, 0, 0], 0.0, [0.25] * 4),
        ([], 1.0, []),
    ],
)
def test_known_weights(chi2_backend, losses, radius, expected):
    found = fk.chi2_dro_weights(torch.tensor(losses, dtype=torch.float32), radius)
    assert found.tolist() == pytest.approx(expected, abs=1e-4)


def test_masked_entries_do_not_count(chi2_backend):
    x = torch.tensor([[0.0, torch.nan, 1, 2], [1, 2, 3, 4]], requires_grad=True)
    mask = torch.tensor([[True, False, True, True], [False] * 4])
    loss = fk.chi2_dro_loss(x, 0.2, mask=mask)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([1.3651, 0], abs=1e-4)
    assert x.grad.flatten().tolist() == pytest.approx([0.1508, 0, 0.3333, 0.5159, 0, 0, 0, 0], abs=1e-4)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_a_fault_stays_in_its_row(chi2_backend, fault):
    x = torch.randn(2, 3, 40)
    clean = fk.chi2_dro_weights(x, 1.0)
    x[0, 1, 7], clean[0, 1] = fault, torch.nan
    torch.testing.assert_close(fk.chi2_dro_weights(x, 1.0), clean, equal_nan=True)
    assert fk.chi2_dro_loss(x, 1.0).isnan().sum() == 1


def test_wrong_arguments_are_named(chi2_backend):
    x = torch.randn(2, 5)
    for radius in (-1.0, float("nan"), torch.ones(3)):
        with pytest.raises(ValueError, match="radius"):
            fk.chi2_dro_weights(x, radius)
    with pytest.raises(ValueError, match="mask"):
        fk.chi2_project(x, 1.0, mask=torch.ones(5, 2, dtype=torch.bool))
    with oracle.raises_on_host("radius must be at least 0"):
        fk.chi2_dro_loss(x, torch.tensor([1.0, -1.0]))


def test_the_weights_pass_through_vmap():
    losses = torch.rand(3, 20)
    mapped = torch.vmap(lambda row: fk.chi2_dro_weights(row, 2.0))(losses)
    torch.testing.assert_close(mapped, fk.chi2_dro_weights(losses, 2.0))


def chi2_module(losses, radius, *, mask=None, dim=None):
    return fk.Chi2DROLoss(radius, dim=dim)(losses, mask)


REWEIGHTINGS = [fk.chi2_dro_loss, fk.chi2_dro_weights, fk.chi2_project, chi2_module, fk.kl_dro_loss]


@pytest.mark.parametrize("function", REWEIGHTINGS)
def test_a_column_is_refused_unless_its_axis_is_named(chi2_backend, function):
    column = torch.tensor([[0.0], [1], [2]])
    for x in (column, column[None]):
        with pytest.raises(ValueError, match=r"1\], so each .*squeeze\(-1\), or dim=-1"):
            function(x, 0.2)
    torch.testing.assert_close(function(column, 0.2, dim=0).squeeze(), function(column[:, 0], 0.2))
    alone = torch.stack([function(row, 0.2) for row in column])
    torch.testing.assert_close(function(column, 0.2, dim=-1), alone)
    torch.testing.assert_close(function(column[:1], 0.2), alone[:1])  # which can be read in only one way


@pytest.mark.parametrize("function", [fk.chi2_dro_loss, fk.chi2_dro_weights, fk.chi2_project, fk.kl_dro_loss])
@pytest.mark.parametrize("mask_axes", [1, 3])
def test_the_samples_may_lie_along_any_axis(chi2_backend, function, mask_axes):
    x = torch.randn(2, 3, 5)
    strength = torch.rand(2, 3) + 0.1
    mask = torch.rand(x.shape[-mask_axes:]) < 0.8
    expected = function(x, strength, mask=mask)
    found = function(x.movedim(-1, 0), strength, mask=mask.movedim(-1, 0), dim=0)
    torch.testing.assert_close(found, expected.movedim(-1, 0) if expected.dim() == 3 else expected)
    with pytest.raises(ValueError, match="dim must be an axis"):
        function(x, 1.0, dim=3)
