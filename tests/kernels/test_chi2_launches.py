"""The χ² solver's GPU path: what it launches, and long rows that many programs share."""

import pytest
import torch

import fastvqa_kernels as fk

from .chi2_inputs import draw
from .dry_run import dry_run

pytest.importorskip("triton")


def test_the_engines_call_is_one_operation_each_way():
    losses, radius, mask = torch.zeros(3, 512, requires_grad=True), torch.ones(3), torch.ones(512, dtype=torch.bool)
    with dry_run() as trace:
        fk.chi2_dro_loss(losses, radius, mask=mask).backward(radius)
    assert len(trace.operations) == 2 and not trace.host, trace


def test_a_long_row_is_one_launch_and_its_workspace():
    losses = torch.zeros(3, 443_757)
    with dry_run() as trace:
        fk.chi2_dro_weights(losses, 2.0)
    assert [launch.kernel for launch in trace.launches] == ["chi2_long_kernel"]
    assert len(trace.operations) == 2 and not trace.host, trace


@pytest.fixture
def short_rows_are_long(monkeypatch):
    monkeypatch.setattr("fastvqa_kernels.chi2.triton.BLOCK", 256)
    monkeypatch.setattr("fastvqa_kernels.chi2.triton.LONG_FROM", 257)
    monkeypatch.setattr("fastvqa_kernels.chi2.triton.PROGRAMS", 6)


@pytest.mark.parametrize("fused", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("function", "n", "shape", "radius"),
    [
        (fk.chi2_dro_weights, 1100, "skewed", 50.0),  # parts of two blocks, and a short last one
        (fk.chi2_dro_weights, 257, "ties", float("inf")),
        (fk.chi2_dro_weights, 512, "normal", 0.0),
        (fk.chi2_dro_loss, 700, "outlier", 1.0),
        (fk.chi2_project, 700, "normal", 7.0),
    ],
)
def test_shared_rows_match_the_reference(fused, short_rows_are_long, function, n, shape, radius):
    x, radii = draw(n, shape), torch.tensor([radius, radius / 100])
    mask = torch.stack([torch.rand(n) < 0.9, torch.arange(n) >= 256])  # the second row's first part may be empty
    with fk.backend("reference"):
        expected = function(x, radii, mask=mask)
    torch.testing.assert_close(function(x, radii, mask=mask), expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_a_shared_row_ends_when_it_is_faulty_or_empty(fused, short_rows_are_long):
    x, mask = torch.randn(3, 600), torch.tensor([[True], [True], [False]]).expand(3, 600)
    x[0, 599] = torch.nan
    loss, weights = fk.chi2_dro_loss(x, 1.0, mask=mask), fk.chi2_dro_weights(x, 1.0, mask=mask)
    assert loss.isnan().tolist() == weights.isnan().all(1).tolist() == [True, False, False]
    assert loss[2] == 0 and weights[1:].sum(1).tolist() == pytest.approx([1, 0])
