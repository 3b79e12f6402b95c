"""What large heads would hold and launch on a GPU, forward plus backward, and how those launches compile."""

import math
from functools import partial

import pytest
import torch

import fastvqa_kernels as fk

from .head_traces import ARCFACE, launches_of_tiles, meta, trace_of
from .launcher import launch_on

binder = pytest.importorskip("tests.binder")
LANGUAGE_MODEL = (8192, 2304, 256_000)


def whole_products(trace, size):
    """The library's multiply-adds, as a multiple of the logits' product."""
    return round(sum(trace.products) / math.prod(size), 2)


@pytest.mark.parametrize(
    ("dtype", "classes", "reduction"),
    [
        (torch.bfloat16, 256_000, "mean"),
        (torch.bfloat16, 256_000, "none"),
        (torch.bfloat16, 256_001, "mean"),
        (torch.float16, 256_000, "mean"),
    ],
)
def test_a_language_models_head_adds_little_more_than_its_gradients(dtype, classes, reduction):
    size = (*LANGUAGE_MODEL[:2], classes)
    trace = trace_of(partial(fk.linear_cross_entropy, reduction=reduction), size, dtype)
    assert 2 * 2304 * (8192 + classes) < trace.peak_bytes <= 1.5e9
    assert whole_products(trace, size) == 4 and len(trace.operations) <= 240


def test_the_last_product_writes_the_scaled_gradient_and_nothing_passes_over_it():
    trace = trace_of(fk.linear_cross_entropy, LANGUAGE_MODEL)
    names = [label.partition(" at ")[0] for label in trace.operations]
    others = [name for name in names if not name.startswith(("mm", "addmm")) and not name.endswith("_kernel")]
    assert others == ["copy_ [8192, 2304]"]


def test_no_product_is_repeated_for_a_small_or_frozen_weight():
    small = (8192, 768, 50_257)
    assert whole_products(trace_of(fk.linear_cross_entropy, small), small) == 3
    assert whole_products(trace_of(fk.linear_cross_entropy, LANGUAGE_MODEL, frozen=True), LANGUAGE_MODEL) == 2


@pytest.mark.parametrize("rows", [1, 32, 256, 4096])
def test_a_narrow_arcface_head_holds_no_logits_and_no_copy_of_the_weight(rows):
    trace = trace_of(ARCFACE, (rows, 128, 1_000_000))
    assert trace.peak_bytes <= 1.03 * 2 * 128 * 1_000_000 and len(trace.operations) == 8 and not trace.products
    programs = {launch.kernel: math.prod(launch.grid) for launch in trace.launches}
    assert programs["tile_sums_kernel"] == 512 and programs["tile_weight_gradient_kernel"] == 1_000_000 / 64


def test_a_t4_leaves_the_products_to_the_library():
    assert len(trace_of(ARCFACE, (32, 128, 100_000), torch.float16, capability=75).products) == 3


@pytest.mark.parametrize("loss", [ARCFACE, fk.linear_cross_entropy, fk.linear_binary_cross_entropy])
def test_few_long_rows_are_shared_among_many_programs(loss):
    trace = trace_of(loss, (32, 512, 1_000_000))
    assert [launch.grid for launch in trace.launches if launch.kernel == "unlabelled_kernel"] == [(32, 16)] * 2
    assert len(trace.products) == 3 and len(trace.operations) <= 10


@pytest.mark.parametrize(("loss", "width"), [(ARCFACE, 128), (fk.linear_cross_entropy, 1024)])
def test_a_new_batch_size_needs_no_new_build(loss, width):
    def builds(rows):
        launches = trace_of(loss, (rows, width, 256_000)).launches
        return {key for launch in launches for key in binder.builds(*launch.restore())}

    assert builds(2048) == builds(3001)


def launches_of_every_form(dtype):
    rows, classes = 1100, 140_001
    vector, table = meta(classes, dtype=torch.float32).detach(), meta(3, classes, dtype=torch.float32).detach()
    scale, group = meta(dtype=torch.float32), meta(rows, dtype=torch.int64)
    options = {"class_weight": vector, "label_smoothing": 0.1, "softcap": 30.0, "z_loss": 1e-4}
    margins = {"class_margin": table, "group": group, "noise_std": 0.1, "seed": 1, "scale": scale}
    wide = partial(trace_of, size=(rows, 512, classes), dtype=dtype)
    traces = [
        wide(fk.linear_cross_entropy),
        wide(partial(fk.linear_cross_entropy, bias=vector, **options)),
        wide(partial(fk.linear_binary_cross_entropy, bias=vector), labels=[10]),
        wide(partial(ARCFACE, **margins), labels=[10]),
        wide(partial(ARCFACE, sub_centers=3), centers=3),
        trace_of(ARCFACE, (32, 512, classes), dtype),
    ]
    return [launch for trace in traces for launch in trace.launches]


@pytest.mark.slow
def test_every_form_launches_without_spills():
    builds = launch_on(90, launches_of_every_form(torch.bfloat16))
    assert [build for build in builds if build.spilled] == []
    plain = launch_on(90, trace_of(fk.linear_cross_entropy, LANGUAGE_MODEL, torch.float16).launches)
    assert [16 in build.loads for build in plain if build.kernel == "unlabelled_kernel"] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(86, torch.float16), (90, torch.bfloat16)])
def test_tiles_launch_without_spills_and_on_the_tensor_cores(capability, dtype):
    builds = launch_on(capability, launches_of_tiles(dtype, capability))
    assert [build for build in builds if build.spilled] == []
    tiled = [build for build in builds if build.product]
    assert len(tiled) == 4 and all(16 in build.loads and build.wgmma == (capability == 90) for build in tiled)
