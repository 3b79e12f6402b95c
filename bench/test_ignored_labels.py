"""The linear loss with three quarters of its labels ignored, as in instruction tuning, beside its own full time."""

import pytest
import torch

import fastvqa_kernels as fk

from . import baselines, peers, test_operators
from .test_operators import HEADS, LANGUAGE_MODEL, SMALL_LANGUAGE_MODEL, contenders, describe, head, job, labels, on_gpu

dtype = test_operators.dtype


@pytest.mark.parametrize(
    "size", [HEADS[1], SMALL_LANGUAGE_MODEL, (1024, 768, 50_257), *on_gpu(LANGUAGE_MODEL)], ids=describe
)
def test_linear_loss_with_ignored_labels(race, dtype, size):
    if size == LANGUAGE_MODEL and torch.cuda.mem_get_info()[1] < 39e9:
        pytest.skip("eager PyTorch needs a GPU of 40 GB here")
    rows, _, classes = size
    x, weight = head(dtype, *size)
    target = labels(classes, rows)
    masked = target.index_fill(0, torch.randperm(rows, device=target.device)[rows // 4 :], -100)
    others = peers.linear_losses(rows, classes)
    race(
        "linear_cross_entropy, 75% ignored",
        describe(size),
        *contenders(fk.linear_cross_entropy, baselines.linear_loss, x, weight, masked, others=others),
        floors={"ours with every label": job(fk.linear_cross_entropy, x, weight, target)},
        flops=6 * (rows // 4) * weight.numel(),
        dtype=dtype,
    )
