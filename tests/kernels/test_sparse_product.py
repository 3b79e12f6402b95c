"""The product that skips zeros, and when it is chosen."""

import pytest
import torch
import torch.nn.functional as F

import fastvqa_kernels as fk
from fastvqa_kernels._core import native, products

from . import oracle

pytestmark = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


def sparse_product(a, b, transposed=(False, False)):
    """Whatever it costs."""
    out, operands = torch.empty(len(a), b.shape[1]), []
    for matrix, is_transposed in zip((a, b), transposed, strict=True):
        operands += [(matrix.T if is_transposed else matrix).contiguous(), is_transposed]
    assert native.cpu.sparse_product(*operands, out, 1e9)
    return out


def operands(rows, depth, columns, with_zeros):
    """Small whole numbers, whose sums are exact."""
    pair = [torch.randint(1, 9, shape).float() for shape in ((rows, depth), (depth, columns))]
    pair[with_zeros] *= torch.randint(-1, 2, pair[with_zeros].shape) * (torch.rand(pair[with_zeros].shape) < 0.3)
    return pair


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 5, 2), (131, 97, 133), (530, 9, 521), (70, 1601, 67)], ids=str)
@pytest.mark.parametrize("with_zeros", [0, 1], ids=["left", "right"])
def test_any_size_and_layout(backend, sizes, with_zeros):
    a, b = operands(*sizes, with_zeros)
    for transposed in ((False, False), (False, True), (True, False), (True, True)):
        assert sparse_product(a, b, transposed).equal(a @ b)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("with_zeros", [0, 1], ids=["left", "right"])
@pytest.mark.parametrize("spoilt", [0, 1], ids=["left", "right"])
def test_a_zero_hides_nothing_that_is_not_finite(backend, value, with_zeros, spoilt):
    pair = operands(140, 200, 150, with_zeros)
    pair[spoilt][101, 77] = value
    assert sparse_product(*pair).isfinite().equal(torch.mm(*pair).isfinite())


def test_threads_change_no_bit(backend):
    a, b, before, found = torch.randn(200, 300).relu(), torch.randn(300, 700), torch.get_num_threads(), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        found.append(sparse_product((a - 1).relu(), b))
    torch.set_num_threads(before)
    assert found[0].equal(found[1]) and found[0].equal(found[2])


@pytest.mark.parametrize(("share", "chosen"), [(0.1, [True, False, True]), (0.9, [False, False, False])])
def test_linear_takes_it_only_for_many_zeros(backend, monkeypatch, share, chosen):
    calls, skip_zeros = [], products._skip_zeros
    monkeypatch.setattr(products, "_skip_zeros", lambda *inputs: (calls.append(skip_zeros(*inputs)), calls[-1])[1])
    monkeypatch.setattr(products, "simd_level", lambda: "avx2")
    x = torch.randn(256, 300) * (torch.rand(256, 300) < share)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    oracle.assert_as_exact_as_torch(fk.linear, F.linear, [x, torch.randn(400, 300), torch.randn(400)])
    torch.set_num_threads(before)
    assert calls == chosen
