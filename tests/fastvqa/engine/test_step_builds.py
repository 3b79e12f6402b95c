"""Every method's step and evaluation at the papers' size, through Triton's compiler and launcher for each chip."""

from functools import cache

import pytest
import torch

from bench import paper_size
from tests.kernels.launcher import launch_on
from tests.support.stepping import build, traced_evaluation, traced_step

binder = pytest.importorskip("tests.binder")
METHODS = ["baseline", "focal", "adavqa", "rmlvqa", "glen"]
RANKS = [*range(1, 17), 20, 28, 36]  # low ones take other kernels
T4 = 75

# How many loops of a kernel may read narrow values, because they stream no features, logits or weights.
SMALL_LOOPS = {
    "gru_sort_kernel": 6,  # the word ids
    "attention_kernel": 2,  # the check of the indices
    "attention_by_question_kernel": 3,  # two searches for an image's questions, and the softmax's weights
    "attention_by_image_kernel": 1,  # the list of an image's questions
    "bias_head_pad_kernel": 2,  # the check of the indices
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


@cache
def traces(method, on_t4):
    """Of a step and of the evaluation. A T4 trains in float16, and every later chip launches the same."""
    dtype, capability = (torch.float16, T4) if on_t4 else (torch.bfloat16, 90)
    model, sampler = paper_size.build(paper_size.synthetic_texts(), 513, torch.device("cpu"), dtype, method=method)
    step = traced_step(model, sampler, dtype, capability)
    return step, traced_evaluation(model, sampler, [48, 7], RANKS if method == "glen" else [], capability)


def launches_of_every_method(on_t4):
    return [launch for method in METHODS for trace in traces(method, on_t4) for launch in trace.launches]


def distinct_builds(*traces):
    return {key for trace in traces for launch in trace.launches for key in binder.builds(*launch.restore())}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [T4, 80, 86, 90, 120])
def test_every_method_launches_without_spills(capability):
    builds = launch_on(capability, launches_of_every_method(capability == T4))
    assert {build.kernel for build in builds} >= {"margin_loss_kernel", "softmax_loss_kernel", "mean_softmax_kernel"}
    spilling = [build.kernel for build in builds if build.spilled]
    # On sm_120 one of the three tiles that the GRU's tuner times spills 16 bytes.
    assert spilling == [] or (capability, spilling) == (120, ["gru_forward_kernel"])
    assert any(build.product for build in builds) == (capability != T4)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_t4_leaves_only_the_products_to_the_library(method):
    on_t4, later = (
        {launch.kernel for trace in traces(method, t4) for launch in trace.launches} for t4 in (True, False)
    )
    assert {"attention_kernel", "update_blocks_kernel"} <= on_t4 and {"tuned_forward", "tuned_backward"} <= later
    assert all(name.startswith(("gru_", "tuned_", "statistics_", "answers_")) for name in later - on_t4)
    assert not traces(method, True)[0].host


@pytest.mark.slow
@pytest.mark.parametrize("on_t4", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_every_product_of_a_step_and_of_the_evaluation_is_aligned(method, on_t4):
    step, evaluation = traces(method, on_t4)
    assert not step.unaligned
    assert method == "glen" or not evaluation.unaligned  # some of RANKS are no multiple of 16 bytes


@pytest.mark.slow
@pytest.mark.parametrize(("method", "most"), [("baseline", 24), ("rmlvqa", 33), ("glen", 30)])
def test_a_run_takes_few_builds(method, most):
    assert len(distinct_builds(*traces(method, False))) <= most


@pytest.mark.slow
@pytest.mark.parametrize(("method", "kernels", "most"), [("baseline", 18, 24), ("rmlvqa", 25, 33), ("glen", 21, 27)])
def test_a_whole_run_takes_few_builds(method, kernels, most):
    from tests.support.count_builds import builds_of_a_run  # which needs Triton

    builds = builds_of_a_run("--method", method, "--epochs", "1")
    assert len(builds) == kernels and builds.total() <= most, builds


@pytest.mark.parametrize("method", ["baseline", "rmlvqa", "glen"])
def test_nothing_is_built_again_for_a_new_batch_size_or_length(method):
    def builds(sizes, **given):
        model, sampler = build(dtype=torch.bfloat16, questions=70, method=method, **given)
        step = traced_step(model, sampler, torch.bfloat16)
        return distinct_builds(step, traced_evaluation(model, sampler, sizes, [5] if method == "glen" else []))

    assert builds([16], batch_size=32, max_words=16) == builds([1, 2, 32, 69], batch_size=13, max_words=3)


@pytest.mark.slow
def test_hopper_gets_wgmma_and_16_byte_loads():
    builds = launch_on(90, traces("rmlvqa", False)[0].launches)
    products = [build for build in builds if build.product]
    assert {build.kernel for build in products} >= {"gru_forward_kernel", "gru_backward_kernel"}
    assert [build for build in products if not build.wgmma] == []
    assert [build for build in builds if 16 not in build.loads and build.kernel not in NO_WIDE_LOADS] == []
    assert [build for build in builds if len(build.narrow_loops) > SMALL_LOOPS.get(build.kernel, 0)] == []
    narrowest = {build.kernel: min(loop) for build in builds for loop in build.loops if min(loop) < 4}
    assert narrowest == {"chi2_kernel": 1}, "its mask has one byte for each question"
