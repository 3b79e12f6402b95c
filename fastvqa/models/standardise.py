"""Gives each channel of a model's inputs mean 0 and variance 1 over the training pictures."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator

_FLOOR = 0.1  # of a typical channel's deviation; one that hardly moves in training must not explode afterwards
_AT_ONCE = 16


class Standardise(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("shift", torch.zeros(width))

    @torch.no_grad()
    def fit(self, chunks: Iterable[Tensor]) -> None:
        """Each chunk is [n, width]."""
        count, moments = 0, self.scale.new_zeros(2, len(self.scale), dtype=torch.float64)
        for chunk in chunks:
            values = chunk.double()
            count, moments = count + len(values), moments + torch.stack([values.sum(0), values.square().sum(0)])
        mean, mean_square = moments / count
        variance = (mean_square - mean.square()).clamp_min(0)
        # The second term is float16's rounding, below which a difference means nothing.
        floor = torch.maximum(_FLOOR * variance.sqrt().mean(), 1e-3 * mean.abs())
        deviation = variance.sqrt().maximum(floor)
        self.scale.copy_(torch.where(deviation > 0, 1 / deviation, 1))
        self.shift.copy_(-mean * self.scale)

    def forward(self, x: Tensor) -> Tensor:
        """x must come unrounded, since its mean may dwarf its spread. The result has autocast's dtype."""
        device, standardised = x.device.type, torch.addcmul(self.shift, x, self.scale)
        return standardised.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else standardised


def sample_batches(collator: Collator, questions: int) -> Iterator[Batch]:
    """Up to that many questions, the same in every process and with every seed."""
    rows = np.random.RandomState(0).permutation(len(collator.image))[:questions]
    rows = rows[np.argsort(collator.image[rows], kind="stable")]
    return (collator.batch(rows[start : start + _AT_ONCE]) for start in range(0, len(rows), _AT_ONCE))
