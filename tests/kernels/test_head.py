import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import fastvqa_kernels as fk
from fastvqa_kernels._core.backends import backend_module
from fastvqa_kernels.cross_entropy import chunked

from . import oracle


@pytest.mark.also_on("library", "tiles")
@given(
    st.integers(0, 6), st.integers(1, 40), st.integers(1, 90), st.integers(1, 4), st.sampled_from([0.0, 0.1]),
    st.sampled_from(["none", "sum", "mean"]),
)  # fmt: skip
@example(3, 8, 1031, 10, 0.1, "none")
@example(0, 8, 3, 1, 0.0, "mean")
@example(1, 1, 1, 1, 0.0, "mean")
def test_matches_float64(backend, dtype, rows, width, classes, count, smoothing, reduction):
    torch.manual_seed(rows + classes)
    target, score = oracle.labels(rows, classes, count)
    inputs = torch.randn(rows, width), torch.randn(classes, width) / width**0.5, torch.randn(classes)
    oracle.assert_as_exact_as_torch(
        lambda x, w, b, s: fk.linear_cross_entropy(
            x, w, target, s, bias=b, label_smoothing=smoothing, reduction=reduction
        ),
        lambda x, w, b, s: oracle.cross_entropy(F.linear(x, w, b), target, s, smoothing, reduction),
        [*(tensor.to(dtype) for tensor in inputs), score],
    )


def test_hard_labels_are_torchs_cross_entropy(backend):
    x, weight, target = torch.randn(5, 4), torch.randn(7, 4), torch.tensor([0, -100, 6, 2, 2])
    expected = F.cross_entropy(x @ weight.T, target, label_smoothing=0.2)
    torch.testing.assert_close(fk.linear_cross_entropy(x, weight, target, label_smoothing=0.2), expected)


@pytest.mark.parametrize(("rows", "classes"), [(400, 7), (2, 50_021)])
@pytest.mark.slow
def test_half_precision_accumulates_well(fused, dtype, rows, classes):
    target, score = oracle.labels(rows, classes)
    oracle.assert_as_exact_as_torch(
        lambda x, w, b: fk.linear_cross_entropy(x, w, target, score, bias=b),
        lambda x, w, b: oracle.cross_entropy(F.linear(x, w, b), target, score),
        [torch.randn(rows, 16).to(dtype), (torch.randn(classes, 16) / 4).to(dtype), torch.randn(classes).to(dtype)],
    )


def test_large_products_agree_across_libraries(fused):
    target, score = oracle.labels(64, 520)
    oracle.assert_as_exact_as_torch(
        lambda x, w: fk.linear_cross_entropy(x[:, ::2], w.T, target, score),
        lambda x, w: oracle.cross_entropy(x[:, ::2] @ w, target, score),
        [torch.randn(64, 600), torch.randn(300, 520) / 17],
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("margin", [False, True])
def test_chunks_change_nothing(fused, dtype, monkeypatch, reduction, margin):
    (target, score), table, group = oracle.labels(11, 37), torch.rand(2, 37) / 3, torch.randint(2, (11,))

    def loss(x, weight, extra, score):
        if not margin:
            return fk.linear_cross_entropy(x, weight, target, score, bias=extra, reduction=reduction)
        return fk.angular_margin_cross_entropy(
            x, weight, target, score, class_margin=table, group=group, target_margin=extra, blend=0.5,
            noise_std=0.1, seed=3, reduction=reduction,
        )  # fmt: skip

    inputs = [
        torch.randn(11, 4).to(dtype),
        (torch.randn(37, 4) / 2).to(dtype),
        torch.rand((11, 3) if margin else 37),
        score,
    ]
    kernels = backend_module("cross_entropy", fused)
    whole, sizes, product = oracle.results(loss, inputs), [], kernels.product
    monkeypatch.setattr(chunked, "CHUNK_BYTES", 600)
    monkeypatch.setattr(
        kernels, "product", lambda x, w: (sizes.append(len(x) * 37 * x.element_size()), product(x, w))[1]
    )
    for found, expected in zip(oracle.results(loss, inputs), whole, strict=True):
        assert (found - expected).float().norm() <= 4 * torch.finfo(dtype).eps * expected.float().norm()
    assert 0 < max(sizes) <= 600
