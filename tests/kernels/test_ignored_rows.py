"""Rows without a label take no part in the products, and the results are as if they did."""

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels._core.backends import backend_module
from fastvqa_kernels.cross_entropy import ignored_rows

from . import oracle

LOSSES = {
    "linear": lambda x, w, t, s, **k: fk.linear_cross_entropy(x, w, t, s, z_loss=0.1, **k),
    "lowrank": lambda x, w, t, s, **k: fk.lowrank_cross_entropy(x, torch.eye(4), w.T, t, s, **k),
    "margin": lambda x, w, t, s, **k: fk.angular_margin_cross_entropy(
        x, w, t, s, target_margin=s, class_margin=torch.eye(2, 9) / 4, group=torch.arange(12) // 6, **k
    ),
}


@pytest.fixture(params=["whole", "in parts"])
def route(request, monkeypatch):
    monkeypatch.setattr(ignored_rows, "MIN_WORK", {"cpu": 0, "triton": 0})
    if request.param == "in parts":
        request.getfixturevalue("not_whole")


def labels():
    target = torch.randint(9, (12, 2)).masked_fill(torch.arange(12)[:, None] % 4 != 1, -100)
    target[1, 0] = -100
    return target


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_an_ignored_row_is_never_read(fused, route, name, reduction):
    """A NaN in a row that was multiplied would reach the weight's gradient."""
    target, x, others = labels(), torch.randn(12, 4), [torch.randn(9, 4), torch.rand(12, 2)]

    def loss(x, weight, score):
        return LOSSES[name](x, weight, target, score, reduction=reduction)

    with fk.backend("reference"):
        expected = oracle.results(loss, [x, *others])
    x[(target == -100).all(1)] = torch.nan
    torch.testing.assert_close(oracle.results(loss, [x, *others]), expected, rtol=1e-4, atol=1e-5)


def test_noise_stays_with_its_row(fused, route):
    target, inputs = labels(), [torch.randn(12, 4), torch.randn(9, 4)]

    def loss(x, weight):
        return fk.angular_margin_cross_entropy(x, weight, target, noise_std=0.3, seed=1, reduction="none")

    with fk.backend("reference"):
        expected = oracle.results(loss, inputs)
    torch.testing.assert_close(oracle.results(loss, inputs), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_the_host_waits_only_for_a_long_eager_product(fused, monkeypatch):
    kernels, rows = backend_module("cross_entropy", fused), []
    product = kernels.product
    monkeypatch.setattr(kernels, "product", lambda x, w: (rows.append(len(x)), product(x, w))[1])
    inputs = torch.randn(12, 4), torch.randn(9, 4), labels()
    fk.linear_cross_entropy(*inputs)
    monkeypatch.setitem(ignored_rows.MIN_WORK, "triton", 0)
    fk.linear_cross_entropy(*inputs)
    torch.compile(fk.linear_cross_entropy, fullgraph=True, backend="aot_eager")(*inputs)
    monkeypatch.setattr(ignored_rows, "is_captured", lambda _: True)
    fk.linear_cross_entropy(*inputs)
    assert rows == [12, 3, 12, 12]
