"""supcon_loss against its formula, and what it launches."""

import pytest
import torch
import torch.nn.functional as F

import fastvqa_kernels as fk

from . import oracle
from .dry_run import dry_run


def assert_matches_the_formula(x, label):
    def plain(x):
        unit, kept = F.normalize(x[label >= 0]), label[label >= 0]
        cosine, same = unit @ unit.T, kept[:, None] == kept
        return 1000 * (cosine[~same].logsumexp(0) - cosine[same].mean())  # gradients well above the tolerance's floor

    oracle.assert_as_exact_as_torch(lambda x: 1000 * fk.supcon_loss(x, label), plain, [x])


def test_each_dtype_with_strided_and_missing_labels(backend, dtype):
    label = torch.randint(-1, 4, (19, 2))[:, 0]
    assert_matches_the_formula(torch.randn(19, 7).to(dtype), label)


def test_wide_rows_whose_labels_all_differ(backend):
    assert_matches_the_formula(torch.randn(3, 515), torch.arange(3, dtype=torch.int32))


@pytest.mark.slow
def test_several_tiles(fused):
    assert_matches_the_formula(torch.randn(515, 3), torch.randint(9, (515,)))


@pytest.mark.parametrize("labels", [[], [3], [2, 2, 2], [-100, -100], [1, -100]], ids=str)
def test_it_is_zero_where_no_labels_differ(backend, labels):
    label = torch.tensor(labels, dtype=torch.int64)
    loss, gradient = oracle.results(lambda x: fk.supcon_loss(x, label), [torch.randn(len(labels), 4)])
    assert loss == 0 and not gradient.any()


def test_zero_rows_and_rows_whose_squares_overflow_float16(backend):
    x, label = torch.tensor([[6e4, 6e4], [0, 0], [-6e4, -6e4]], dtype=torch.float16), torch.tensor([0, 0, 1])
    loss, gradient = oracle.results(lambda x: fk.supcon_loss(x, label), [x])
    assert loss.item() == pytest.approx(1.0064 - 2 / 5, abs=2e-3) and gradient.isfinite().all()


def test_launches():
    x, label = torch.ones(30, 20, dtype=torch.bfloat16, requires_grad=True), torch.ones(30, 2, dtype=torch.int64)
    grad_output = torch.ones(())
    with dry_run() as trace, torch.autocast("cpu", torch.bfloat16):
        torch.autograd.grad(fk.supcon_loss(x, label[:, 0]), x, grad_output)
    assert len(trace.operations) <= 6 and not trace.host and not trace.unaligned, trace
