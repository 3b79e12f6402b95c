"""What can be shown of the GPU code without a GPU."""

import re
import shutil
import subprocess

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels import check
from tests.support import ROOT

from .dry_run import dry_run
from .head_traces import launches_of_tiles, sharded_trace
from .launcher import launch_on

binder = pytest.importorskip("tests.binder")
# tests/fastvqa/engine/test_step_builds.py launches these in bfloat16, at the papers' size.
STEP_OPERATORS = ("prefix_gru", "region_attention", "bias_head_loss", "supcon_loss")


def launches_of_every_operator(dtype, precision="highest"):
    skipped = STEP_OPERATORS if dtype == torch.bfloat16 else ()
    cases = [case for name, case in check.cases("triton", "cpu").items() if name not in skipped]
    x, weight, target = torch.randn(4, 8), torch.randn(5, 8), torch.arange(4)
    cases.append((lambda *h: fk.lowrank_ensemble_softmax(*h), [x[None], torch.ones(1, 8, 200), torch.ones(1, 200, 5)]))
    if dtype == torch.float32:
        cases += [
            (lambda x, w: fk.angular_margin_cross_entropy(x, w, target, kind="cos"), [x, weight]),
            (lambda x, w: fk.linear_binary_cross_entropy(x, w, target), [x, weight]),
            (lambda x: fk.angular_margin_logits(x, 0.5, target=target), [x]),
            (lambda x: fk.chi2_dro_loss(x, 1.0, mask=x > 0), [x]),
            (lambda x: fk.chi2_project(x, torch.ones(1)), [torch.zeros(1, 40_000)]),
        ]
    torch.set_float32_matmul_precision(precision)
    try:
        with dry_run() as trace:
            for function, inputs in cases:
                out = function(*(tensor.to(dtype).detach().requires_grad_() for tensor in inputs))
                if out.requires_grad:
                    out.sum().backward()
            rule = "adamax" if dtype == torch.float32 else "adamw"
            weights = [fk.Weight(weight, 0.1, gain=torch.ones(()))]
            optimiser = fk.FusedOptimiser(weights, torch.ones(1), rule=rule, dtype=dtype, loss_scaling=rule == "adamw")
            optimiser.step(optimiser.flatten([weight.to(dtype)]), torch.ones(1))
            fk.adamax_step_([x], [x], [x], [x], factor=torch.ones(()), step_size=torch.ones(()))
    finally:
        torch.set_float32_matmul_precision("highest")
    return trace.launches


@pytest.mark.slow
@pytest.mark.parametrize("capability", [86, 90, 100])
def test_every_triton_kernel_launches_without_spills(capability):
    exact = launches_of_every_operator(torch.float32) + launches_of_every_operator(torch.bfloat16)
    large = sharded_trace("rmlvqa").launches + launches_of_tiles(torch.bfloat16, capability)
    builds = launch_on(capability, exact + large)
    sources = "".join(path.read_text() for path in ROOT.glob("kernels/*/*/*triton*.py"))
    assert {build.kernel for build in builds} == set(re.findall(r"def (\w+_kernel)\(", sources))
    assert [build for build in builds if build.spilled or build.tf32] == []


@pytest.mark.slow
def test_products_use_tf32_when_torchs_setting_asks():
    builds = launch_on(90, launches_of_every_operator(torch.float32, "high"))
    assert [build for build in builds if build.spilled or build.product != build.tf32] == []


def test_no_operator_is_built_again_for_a_new_batch_size_or_length():
    def builds(rows, length):
        def leaf(*shape):
            return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

        x, weight, label, u, v = leaf(rows, 32), leaf(3129, 32), torch.zeros(rows).long(), leaf(32, 8), leaf(8, 3129)
        words, keys = torch.ones(rows, length).long(), leaf(rows, length, 32)
        with dry_run() as trace:
            results = [
                fk.linear_cross_entropy(x, weight, label),
                fk.linear_binary_cross_entropy(x, weight, label),
                fk.angular_margin_cross_entropy(x, weight, label, target_margin=0.5),
                fk.angular_margin_logits(x, 0.5),
                fk.lowrank_cross_entropy(x, u, v, label),
                fk.lowrank_softmax(x, u, v),
                fk.chi2_dro_loss(leaf(rows), 1.0),
                fk.supcon_loss(x, label),
                fk.prefix_gru(words, leaf(5, 8), leaf(48, 8), leaf(48, 16), leaf(48), leaf(48)),
                fk.region_attention(keys, keys, x, label + 1, label),
            ]
            sum(result.square().sum() for result in results).backward()
        return {key for launch in trace.launches for key in binder.builds(*launch.restore())}

    assert builds(1, 2) == builds(48, 16) == builds(1000, 37)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("capability", [75, 80, 90, 100, 120])
def test_cuda_compiles_without_spills(capability, tmp_path):
    command = ["nvcc", "-std=c++17", f"-arch=sm_{capability}", "-Xptxas=-v", "-cubin", ROOT / "csrc/cuda/chi2.cu"]
    done = subprocess.run([*command, "-o", tmp_path / "chi2.cubin"], capture_output=True, text=True, check=True)
    assert set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}
