"""Random low-rank heads, and a check of the linear and the margin loss at any size."""

import torch
import torch.nn.functional as F

import fastvqa_kernels as fk

from . import oracle

# The cases of `check.cases` that can take any route of a head
HEAD_LOSSES = ["angular_margin_cross_entropy", "linear_cross_entropy", "linear_binary_cross_entropy"]


def heads(members, rows, width, rank, classes, dtype=torch.float32):
    z, u = torch.randn(*members, rows, width), torch.randn(*members, width, rank) / width**0.5
    v, bias = torch.randn(*members, rank, classes) / rank**0.5, torch.randn(*members, classes)
    return [tensor.to(dtype) for tensor in (z, u, v, bias)]


def logits(z, u, v, bias):
    return (z @ u @ v + bias.unsqueeze(-2)).to(torch.promote_types(z.dtype, torch.float32))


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
