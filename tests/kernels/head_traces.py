"""Dry runs of large and of sharded heads, forward plus backward. Two copies of a shard stand for the gather."""

from functools import partial

import torch

import fastvqa_kernels as fk
from fastvqa_kernels.cross_entropy import split
from fastvqa_kernels.cross_entropy.rows import LossArgs

from .dry_run import dry_run

ARCFACE = partial(fk.angular_margin_cross_entropy, target_margin=0.5, scale=64.0)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def trace_of(loss, size, dtype=torch.bfloat16, labels=(), frozen=False, capability=90, centers=1):
    rows, width, classes = size
    x, weight = meta(rows, width, dtype=dtype), meta(classes * centers, width, dtype=dtype).requires_grad_(not frozen)
    target = meta(rows, *labels, dtype=torch.int64)
    with dry_run(capability) as trace:
        out = loss(x, weight, target)
        torch.autograd.grad(out, [x] if frozen else [x, weight], torch.empty_like(out))
    assert not trace.host and not trace.unaligned, trace
    return trace


def launches_of_tiles(dtype, capability):
    learned = partial(ARCFACE, scale=meta(dtype=torch.float32))
    plain = trace_of(ARCFACE, (256, 128, 20_001), dtype, capability=capability)
    return plain.launches + trace_of(learned, (256, 96, 20_001), dtype, capability=capability).launches


ROWS, CLASSES = 32, 50_257
TABLE, GROUP, SCALAR = torch.zeros(3, CLASSES), torch.zeros(ROWS).long(), torch.ones(())
SHARDED_FORMS = {
    "linear": {},
    "every option": {"bias": TABLE[0, :25_129], "class_weight": TABLE[0], "smoothing": 0.1, "softcap": 30.0},
    "binary": {"kind": "binary", "bias": TABLE[0, :25_129]},
    "arcface": {"kind": "arc", "fixed_target_margin": 0.5, "fixed_blend": 1.0},
    "sub-centres": {"kind": "cos", "sub_centers": 3, "fixed_class_margin": 0.1, "scale": SCALAR},
    "rmlvqa": {"kind": "arc", "class_margin": TABLE, "group": GROUP, "seed": SCALAR.long(), "noise_std": 0.1},
}


def sharded_trace(name, dtype=torch.bfloat16):
    args = LossArgs(torch.zeros(ROWS, 3).long(), None, "none", "triton", **SHARDED_FORMS[name])
    x, weight = (torch.zeros(rows, 64, dtype=dtype, requires_grad=True) for rows in (ROWS, 25_129))
    boundary_classes = (25_129 // 3,) if args.sub_centers > 1 else ()
    shard = split.Shard(CLASSES * args.sub_centers, 0, boundary_classes, gather=lambda sums: torch.stack([sums, sums]))
    with dry_run() as trace:
        torch.autograd.grad(split.row_losses(x, weight, args, shard, ROWS).sum(), [x, weight])
    return trace
