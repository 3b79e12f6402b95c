"""The route of large and sharded heads, forced on small ones. Other files' tests take it too, by `also_on`."""

import pytest
import torch
import torch.nn.functional as F

import fastvqa_kernels as fk
from fastvqa_kernels._core import products
from fastvqa_kernels.cross_entropy import chunked, cpu_unlabelled

from . import oracle
from .heads import assert_both_losses

pytestmark = pytest.mark.usefixtures("tiny_tiles")
on_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


# Odd sizes past a block of rows, a panel's depth and a tile, with all, some or none of the tiles kept
BLOCKED = pytest.mark.parametrize(
    ("rows", "width", "classes", "kept_bytes", "transposed"),
    [(139, 531, 1201, 10**9, False), (271, 67, 1999, 10**6, True), (133, 9, 777, 1, False), (1, 33, 385, 1, True)],
)


@BLOCKED
@pytest.mark.parametrize("fused", ["cpu"], indirect=True)
def test_whole_tiles(monkeypatch, fused, rows, width, classes, kept_bytes, transposed):
    monkeypatch.setattr(cpu_unlabelled, "TILE", 192)
    monkeypatch.setattr(chunked, "CHUNK_BYTES", kept_bytes)
    assert_both_losses(rows, width, classes, torch.float32, transposed)


@BLOCKED
def test_cpu_products_in_bf16(monkeypatch, in_bf16, rows, width, classes, kept_bytes, transposed):
    monkeypatch.setattr(cpu_unlabelled, "TILE", 192)
    monkeypatch.setattr(chunked, "CHUNK_BYTES", kept_bytes)
    assert products.product_dtype(torch.ones(1).bfloat16()) == torch.bfloat16
    assert_both_losses(rows, width, classes, torch.bfloat16, transposed)


@on_cpu
def test_a_class_that_many_rows_name_is_summed_in_float32(backend):
    target = torch.zeros(600, dtype=torch.int64)
    oracle.assert_as_exact_as_torch(
        lambda x, w: fk.linear_cross_entropy(x, w, target),
        lambda x, w: F.cross_entropy(F.linear(x, w).to(torch.promote_types(x.dtype, torch.float32)), target),
        [torch.rand(600, 4).bfloat16(), torch.randn(3, 4).bfloat16()],
    )


@pytest.mark.parametrize("kept_bytes", [10**9, 1])
def test_a_long_row_with_a_learned_scale(monkeypatch, fused, kept_bytes):
    monkeypatch.setattr(cpu_unlabelled, "TILE", 192)
    monkeypatch.setattr(chunked, "CHUNK_BYTES", kept_bytes)
    target, score = oracle.labels(5, 9001)
    oracle.assert_as_exact_as_torch(
        lambda x, w, s: fk.angular_margin_cross_entropy(x, w, target, score, scale=s),
        lambda x, w, s: oracle.cross_entropy(s * F.normalize(x) @ F.normalize(w).T, target, score),
        [torch.randn(5, 4), torch.randn(9001, 4), torch.tensor(30.0)],
    )
