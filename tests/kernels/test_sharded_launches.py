"""What one process of a sharded head would launch on a GPU, and how that compiles. Two copies stand for the gather."""

import pytest
import torch

from fastvqa_kernels.cross_entropy import split
from fastvqa_kernels.cross_entropy.rows import LossArgs

from .dry_run import dry_run
from .launcher import launch_on

pytest.importorskip("triton")
ROWS, CLASSES = 32, 50_257
TABLE, GROUP, SCALAR = torch.zeros(3, CLASSES), torch.zeros(ROWS).long(), torch.ones(())
FORMS = {
    "linear": {},
    "every option": {"bias": TABLE[0, :25_129], "class_weight": TABLE[0], "smoothing": 0.1, "softcap": 30.0},
    "binary": {"kind": "binary", "bias": TABLE[0, :25_129]},
    "arcface": {"kind": "arc", "fixed_target_margin": 0.5, "fixed_blend": 1.0},
    "sub-centres": {"kind": "cos", "sub_centers": 3, "fixed_class_margin": 0.1, "scale": SCALAR},
    "rmlvqa": {"kind": "arc", "class_margin": TABLE, "group": GROUP, "seed": SCALAR.long(), "noise_std": 0.1},
}


def trace_of(name, dtype=torch.bfloat16):
    args = LossArgs(torch.zeros(ROWS, 3).long(), None, "none", "triton", **FORMS[name])
    x, weight = (torch.zeros(rows, 64, dtype=dtype, requires_grad=True) for rows in (ROWS, 25_129))
    boundary_classes = (25_129 // 3,) if args.sub_centers > 1 else ()
    shard = split.Shard(CLASSES * args.sub_centers, 0, boundary_classes, gather=lambda sums: torch.stack([sums, sums]))
    with dry_run() as trace:
        torch.autograd.grad(split.row_losses(x, weight, args, shard, ROWS).sum(), [x, weight])
    return trace


@pytest.mark.parametrize("name", FORMS)
def test_one_pass_each_way_and_nothing_on_the_host(name):
    trace = trace_of(name)
    assert [launch.kernel for launch in trace.launches] == ["unlabelled_kernel", "merge_kernel", "unlabelled_kernel"]
    # A class that is cut takes three products with its few sub-centres, whose alignment does not matter.
    assert not trace.host and len(trace.unaligned) == (3 if name == "sub-centres" else 0), trace
    assert len(trace.operations) <= 430


@pytest.mark.slow
def test_every_form_launches_without_spills():
    traces = [*map(trace_of, FORMS), trace_of("rmlvqa", torch.float32)]
    builds = launch_on(90, [launch for trace in traces for launch in trace.launches])
    assert len(builds) == 2 * len(traces) + 1 and [build for build in builds if build.spilled] == []
    assert [set(loop) for build in builds[:3] for loop in build.loops if 16 in loop], "the logits' loads are wide"
