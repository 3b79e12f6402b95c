"""Rows of losses that are awkward for the χ² solvers."""

import torch


def draw(n, shape):
    torch.manual_seed(n)
    x = torch.randn(2, n)
    return {
        "normal": x,
        "skewed": x.exp().square(),
        "ties": x.round(),
        "outlier": x - 1e6 * (torch.arange(n) == 0),
        "geometric": -(1.5 ** (torch.arange(n) % 150)).expand(2, n),
    }[shape]
