"""Every Triton launch of a paper-size RMLVQA step, compiled as a GPU would compile it."""

import pytest
import torch

from bench import paper_size
from tests.kernels.gpu_compiler import CAPABILITIES, compile_launches, too_large

from .test_step_on_triton import traced_step

pytestmark = pytest.mark.slow

# How many loops of a kernel may read narrow values, because they stream no features, logits or weights.
SMALL_LOOPS = {
    "gru_sort_kernel": 2,  # the word ids
    "attention_by_question_kernel": 1,  # the softmax's weights, beside keys that it reads 16 bytes at a time
    "attention_by_image_kernel": 1,  # the list of an image's questions
    "bias_head_backward_kernel": 2,  # a row's labels
    "margin_loss_kernel": 2,  # a row's labels
    "scale_rows_kernel": 1,  # a row's margins
    "chi2_kernel": 4,  # one loss for each question
    "tensor_dots_kernel": 1,  # one sum for each block of a weight
    "normalise_kernel": 1,  # the same
    "factors_kernel": 1,  # one loss for each member
}
NO_WIDE_LOADS = {
    *("gru_pad_kernel", "gru_unpad_kernel"),  # a stored word vector of 600 bytes starts on 8
    *("gru_sort_kernel", "gru_clear_kernel", "chi2_kernel", "tensor_dots_kernel", "factors_kernel"),
}


@pytest.fixture(scope="module")
def launches():
    model, sampler = paper_size.build(paper_size.synthetic_texts(), 513, torch.device("cpu"), torch.bfloat16)
    return traced_step(model, sampler, torch.bfloat16).launches


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_it_compiles_without_spills_and_fits(launches, capability):
    builds = compile_launches(launches, capability)
    assert [build for build in builds if build.spilled] == []
    assert too_large(builds, capability) == []


def test_hopper_gets_wgmma_and_16_byte_loads(launches):
    builds = compile_launches(launches, 90)
    products = [build for build in builds if build.product]
    assert {build.kernel for build in products} >= {"gru_forward_kernel", "gru_backward_kernel"}
    assert [build for build in products if not build.wgmma] == []
    assert [build for build in builds if 16 not in build.loads and build.kernel not in NO_WIDE_LOADS] == []
    assert [build for build in builds if len(build.narrow_loops) > SMALL_LOOPS.get(build.kernel, 0)] == []
    assert [build for build in builds if any(min(loop) < 4 for loop in build.loops)] == []
