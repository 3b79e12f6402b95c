"""The tool that counts launches must itself see what it looks for."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastvqa_kernels as fk

from .dry_run import dry_run

pytest.importorskip("triton")


def names(labels):
    return [label.split()[0] for label in labels]


def test_it_counts_both_passes_and_no_views():
    x, weight, grad_output = torch.ones(8, 4), torch.ones(6, 4, requires_grad=True), torch.ones(48)
    with dry_run() as trace:
        F.dropout(F.linear(x, weight).flatten()).backward(grad_output)
    assert names(trace.operations) == ["mm", "native_dropout", "native_dropout_backward", "mm"]
    assert names(trace.unaligned) == ["mm", "mm"] and not trace.host


def test_it_sees_inside_operators_and_leaves_no_patch_behind():
    x = torch.arange(4.0)
    with dry_run() as trace:
        weights = fk.chi2_dro_weights(x, 1.0)
    assert [launch.module for launch in trace.launches] == ["fastvqa_kernels.chi2.triton"]
    assert weights.sum() == 0 and fk.chi2_dro_weights(x, 1.0).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.tolist(),
        lambda x: x[[0, 1]],
        lambda x: x + torch.tensor(1.0),
        lambda x: x + torch.from_numpy(np.ones(3)),
    ],
)
def test_it_sees_the_host(function):
    x = torch.ones(3)
    with dry_run() as trace:
        function(x)
    assert trace.host


def test_an_aligned_stride_is_not_enough_for_a_product():
    x, weight, out = torch.ones(8, 8), torch.ones(8, 8), torch.ones(8, 8)
    with dry_run() as trace:
        torch.mm(x, weight.T, out=out)
        assert not trace.unaligned
        torch.mm(x, weight[:7].T, out=out[:, :7])
        torch.mm(out[:, :7], weight[:7])
    assert names(trace.unaligned) == ["mm", "mm"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_it_counts_the_bytes_that_are_held_at_once_and_the_products(device):
    x = torch.ones(10, 25, device=device)
    with dry_run() as trace:
        kept = (x + 1).T.mul_(2)  # 1,000 bytes; a view and a change in place add none
        x.view(-1).add_(1)
        for _ in range(3):
            torch.mm(x, kept)  # 400 bytes, which are freed at once
    assert trace.peak_bytes == 1400 and trace.products == [10 * 25 * 10] * 3
