"""The route of large and sharded heads, forced on small ones. The other files' tests run again, with tiny tiles."""

import pytest
import torch
import torch.nn.functional as F

import fastvqa_kernels as fk
from fastvqa_kernels._core import native, products
from fastvqa_kernels.cross_entropy import chunked, cpu_unlabelled, split
from fastvqa_kernels.lowrank import routes

from . import (
    oracle,
    test_contracts,
    test_derivatives,
    test_head,
    test_head_options,
    test_lowrank,
    test_margin,
    test_targets,
)
from .conftest import forced

LOSSES = ["angular_margin_cross_entropy", "linear_cross_entropy", "linear_binary_cross_entropy"]


@pytest.fixture(autouse=True)
def tiny_tiles(monkeypatch, not_whole):
    monkeypatch.setattr(split, "suits", lambda *_: True)
    monkeypatch.setattr(routes, "loss_fuses_product", lambda *_: False)
    monkeypatch.setattr(cpu_unlabelled, "TILE", 3)
    monkeypatch.setattr(cpu_unlabelled, "count_parts", lambda _: 3)


@pytest.fixture
def in_bf16(monkeypatch):
    """Products in bfloat16. Below AVX-512 the kernels spell that instruction out, so all the rest runs here too."""
    native.load_cpu()
    if native.simd_level() == "avx512" and not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("this processor has AVX-512 without bfloat16; the narrower instruction sets run this test")
    monkeypatch.setattr(products, "cpu_has_bf16", lambda: True)
    yield from forced("cpu")


loss = test_contracts.loss
test_linear_matches_float64 = test_head.test_matches_float64
test_margin_matches_float64 = test_margin.test_loss_matches_float64
test_options = test_head_options.test_options_mean_what_they_mean_in_torch
test_soft_class_weights = test_head_options.test_soft_labels_with_class_weights_are_torchs_probabilities
test_pos_weight = test_targets.test_pos_weight_is_torchs
test_binary = test_head_options.test_binary_cross_entropy_is_torchs
test_small_binary_losses = test_head_options.test_binary_cross_entropy_keeps_small_losses_and_masked_classes
test_margin_module = test_head_options.test_margin_module_is_pytorch_metric_learnings
test_sub_centers = test_head_options.test_sub_centers_with_every_other_margin_option
test_frozen_input = test_head_options.test_a_frozen_input_leaves_the_other_gradient_as_it_was
test_degrees = test_head_options.test_degrees_are_refused
test_poles = test_margin.test_poles_and_the_zero_vector_are_finite
test_large_half_features = test_margin.test_large_half_features_are_normalised_in_float32
test_bad_group = test_margin.test_a_group_out_of_range_raises
test_no_labels = test_contracts.test_no_labels
test_bad_labels = test_contracts.test_bad_labels
test_nan_stays_in_its_row = test_contracts.test_nan_stays_in_its_row

on_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


@on_cpu
def test_low_rank(backend, dtype):
    test_lowrank.test_loss_matches_float64(backend, dtype)
    test_lowrank.test_an_aligned_head_trains_and_loads_like_any_other(backend, 5)


def test_cpu_cosine_near_1_in_bf16(monkeypatch, in_bf16):
    test_margin.test_a_cosine_near_1_keeps_its_angle_in_bfloat16(in_bf16, monkeypatch, 3)


def test_masked_classes(monkeypatch, backend):
    monkeypatch.setattr(cpu_unlabelled, "TILE", 100)
    test_contracts.test_padding_lanes_and_masked_classes(backend, "linear")
    test_contracts.test_margin_padding_lanes(backend)


@pytest.mark.parametrize("name", LOSSES)
def test_strides_and_second_derivatives(fused, name):
    for layout in (test_contracts.transposed, test_contracts.sliced):
        test_contracts.test_strides_and_ownership(fused, name, layout)
    if fused == "cpu":
        test_derivatives.test_a_gradient_penalty_is_right(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES[:2])
def test_opcheck_and_compiling(fused, name):
    test_contracts.test_opcheck(fused, name)
    if fused == "cpu":
        test_contracts.test_compiles_whole(fused, name)


def assert_both_losses(rows, width, classes, dtype, transposed=False):
    (target, score), table, group = oracle.labels(rows, classes), torch.rand(2, classes) / 3, torch.randint(2, (rows,))
    weight = torch.randn(width, classes).T if transposed else torch.randn(classes, width)
    x, weight, bias = (tensor.to(dtype) for tensor in (torch.randn(rows, width), weight / width**0.5, table[0]))
    oracle.assert_as_exact_as_torch(
        lambda x, w, b: fk.linear_cross_entropy(x, w, target, score, bias=b, label_smoothing=0.1),
        lambda x, w, b: oracle.cross_entropy(F.linear(x, w, b), target, score, 0.1),
        [x, weight, bias],
    )
    options = {"blend": 0.5, "noise_std": 0.1, "seed": 3, "scale": 8.0, "kind": "arc", "reduction": "none"}
    oracle.assert_as_exact_as_torch(
        lambda x, w: fk.angular_margin_cross_entropy(
            x, w, target, score, class_margin=table, group=group, target_margin=score, **options
        ),
        lambda x, w: oracle.margin_loss(x, w, target, score, table, group, score, **options),
        [x, weight],
    )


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


@pytest.mark.parametrize("name", LOSSES)
def test_cpu_autocast_in_bf16(in_bf16, name):
    test_contracts.test_autocast(in_bf16, name, torch.bfloat16)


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
