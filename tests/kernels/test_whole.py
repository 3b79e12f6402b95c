"""The CPU's own products for a whole head: sizes past every block, each layout, and any number of threads."""

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels.cross_entropy import cpu_whole

from . import oracle
from .conftest import forced
from .heads import assert_both_losses, heads, logits

# Rows as dot products and in blocks, widths past a slice and past the cache, and classes that end within a vector
SIZES = [(1, 33, 385), (4, 130, 53), (5, 64, 128), (139, 197, 211), (270, 401, 300), (523, 9, 70)]


@pytest.fixture(autouse=True)
def own_products(monkeypatch):
    monkeypatch.setattr(cpu_whole, "prefers_own_products", lambda _: True)
    monkeypatch.setattr("fastvqa_kernels.lowrank.cpu_whole.prefers_own_products", lambda _: True)
    monkeypatch.setattr(cpu_whole, "MAX_NARROW_WIDTH", 1000)


@pytest.fixture(params=[1, 5], ids="{} threads".format)
def on_cpu(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield from forced("cpu")
    torch.set_num_threads(before)


def assert_low_rank(rows, width, classes, dtype, transposed):
    target, score = oracle.labels(rows, classes)
    z, u, v, bias = heads([2], rows, width, 17, classes, dtype)
    inputs = [z, *(factor.mT.contiguous().mT if transposed else factor for factor in (u, v)), bias]
    oracle.assert_as_exact_as_torch(fk.lowrank_ensemble_softmax, lambda *h: logits(*h).softmax(-1).mean(0), inputs)
    oracle.assert_as_exact_as_torch(
        lambda z, u, v, b: fk.lowrank_cross_entropy(z, u, v, target, score, bias=b, reduction="none"),
        lambda *h: oracle.cross_entropy(logits(*h), target, score, reduction="none"),
        [tensor[0] for tensor in inputs],
    )


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_float32(on_cpu, size, transposed):
    assert_both_losses(*size, torch.float32, transposed)
    assert_low_rank(*size, torch.float32, transposed)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_bfloat16(in_bf16, size, transposed):
    assert_both_losses(*size, torch.bfloat16, transposed)
    assert_low_rank(*size, torch.bfloat16, transposed)


def test_threads_that_share_both_the_classes_and_the_inputs(on_cpu):
    assert_both_losses(7, 200, 600, torch.float32)


def test_the_likeliest_classes_in_chunks_of_rows(on_cpu):
    inputs = heads([2], 61, 3, 2, 180_000)
    probability, index = fk.lowrank_predict(*inputs, k=3)
    expected = logits(*(tensor.double() for tensor in inputs)).softmax(-1).mean(0)
    torch.testing.assert_close(probability, expected.topk(3).values.float())
    torch.testing.assert_close(probability, expected.gather(1, index).float())


def test_the_lower_class_comes_first_among_equals(on_cpu):
    assert fk.lowrank_predict(torch.ones(1, 2), torch.ones(2, 2), torch.ones(2, 50), k=9)[1].tolist() == [[*range(9)]]
