"""The tools that count and compile launches must themselves see what they look for."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastvqa_kernels as fk

from .dry_run import dry_run
from .gpu_compiler import compile_launches, too_large

triton = pytest.importorskip("triton")
tl = triton.language


def names(labels):
    return [label.split()[0] for label in labels]


def test_it_counts_both_passes_and_no_views():
    x, weight, grad_output = torch.ones(8, 4), torch.ones(6, 4, requires_grad=True), torch.ones(48)
    with dry_run() as trace:
        F.dropout(F.linear(x, weight).flatten()).backward(grad_output)
    assert names(trace.operations) == ["mm", "native_dropout", "native_dropout_backward", "mm"]
    assert names(trace.unaligned) == ["mm", "mm"] and not trace.host


def test_it_sees_inside_operators_and_leaves_no_patch_behind():
    x = torch.arange(4.0)
    with dry_run() as trace:
        weights = fk.chi2_dro_weights(x, 1.0)
    assert [launch.module for launch in trace.launches] == ["fastvqa_kernels.chi2.triton"]
    assert weights.sum() == 0 and fk.chi2_dro_weights(x, 1.0).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.tolist(),
        lambda x: x[[0, 1]],
        lambda x: x + torch.tensor(1.0),
        lambda x: x + torch.from_numpy(np.ones(3)),
    ],
)
def test_it_sees_the_host(function):
    x = torch.ones(3)
    with dry_run() as trace:
        function(x)
    assert trace.host


@triton.autotune([triton.Config({"BLOCK": block}) for block in (1024, 2048)], key=[])
@triton.jit
def total_kernel(x, out, length, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        total += tl.load(x + i, i < length, other=0.0)
    tl.store(out, tl.sum(total, 0))


@pytest.mark.slow
def test_it_compiles_each_config_with_the_real_alignment():
    x = torch.ones(4097)
    with dry_run() as trace:
        for view in (x[:-1], x[1:], x[:-1]):
            total_kernel[(1,)](view, x, 4096)
    builds = compile_launches(trace.launches, 80)
    assert [build.loops for build in builds] == [[{16: 2}], [{16: 4}], [{4: 8}], [{4: 16}]]
    assert [bool(build.narrow_loops) for build in builds] == [False, False, True, True]
    large = [build._replace(shared=100 * 1024) for build in builds[:3]]
    assert [build.launch for build in too_large([*large, builds[3]], 80)] == [0]
