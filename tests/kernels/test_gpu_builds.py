"""What can be shown of the GPU code without a GPU."""

import json
import re
import shutil
import subprocess

import pytest
import torch

import fastvqa_kernels as fk
from tests.support import ROOT, python

from . import oracle

triton = pytest.importorskip("triton")
CAPABILITIES = [80, 90, 100]


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_triton_compiles_without_spills(capability):
    done = python("-m", "tests.kernels.compile_triton", capability, TRITON_INTERPRET=None)
    builds = [json.loads(line) for line in done.stdout.splitlines()]
    sources = "".join(path.read_text() for path in ROOT.glob("kernels/*/*/triton.py"))
    assert {build["kernel"] for build in builds} == set(re.findall(r"def (\w+_kernel)\(", sources))
    assert [build for build in builds if build["stack"] or build["local"]] == []
    assert {build["precision"] for build in builds if build["tf32"]} == {"tf32"}  # only when torch's setting asks


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_cuda_compiles_without_spills(capability, tmp_path):
    command = ["nvcc", "-std=c++17", f"-arch=sm_{capability}", "-Xptxas=-v", "-cubin", ROOT / "csrc/cuda/chi2.cu"]
    done = subprocess.run([*command, "-o", tmp_path / "chi2.cubin"], capture_output=True, text=True, check=True)
    assert set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}


@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_autotuning_does_not_change_the_first_result(fused, monkeypatch):
    from fastvqa_kernels._core.triton_common import ROW_CONFIGS
    from fastvqa_kernels.cross_entropy.triton import head_loss_kernel
    from fastvqa_kernels.lowrank.triton import softmax_sum_kernel

    trials = []
    for kernel in (head_loss_kernel, softmax_sum_kernel):
        monkeypatch.setattr(kernel, "configs", ROW_CONFIGS)
        monkeypatch.setattr(kernel, "cache", {})
        monkeypatch.setitem(kernel.__dict__, "do_bench", lambda run, quantiles: (trials.append(run()), [1.0] * 3)[1])

    def both(x, weight, v):
        loss = fk.angular_margin_cross_entropy(x, weight, torch.arange(2), target_margin=0.5, scale=4.0)
        return loss + fk.lowrank_ensemble_softmax(x.expand(2, 2, 4), torch.ones(2, 4, 130) / 130, v)

    inputs = [torch.randn(2, 4), torch.randn(5, 4), torch.randn(2, 130, 5)]
    first = oracle.results(both, inputs)
    assert len(trials) == 2 * len(ROW_CONFIGS)
    torch.testing.assert_close(first, oracle.results(both, inputs), rtol=0, atol=0)
