"""A layer that gives each channel of a model's inputs mean 0 and variance 1 over the training images."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.utils.deviation import floor_deviation

_FLOAT16_ROUNDING = 1e-3  # relative to a value; stored features that differ by less do not really differ
_SAMPLE_BATCH_SIZE = 16


class Standardise(nn.Module):
    """Computes `x * scale + shift` on the last dimension. It is the identity until `fit` is called."""

    scale: Tensor
    shift: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("shift", torch.zeros(width))

    @torch.no_grad()
    def fit(self, chunks: Iterable[Tensor]) -> None:
        """Set the scale and the shift from the rows of all `chunks`, each of which is [n, width]."""
        count = 0
        total = torch.zeros_like(self.scale, dtype=torch.float64)
        total_square = torch.zeros_like(total)
        for chunk in chunks:
            values = chunk.double()
            count += len(values)
            total += values.sum(0)
            total_square += values.square().sum(0)
        mean = total / count
        variance = (total_square / count - mean.square()).clamp_min(0)
        deviation = floor_deviation(variance.sqrt()).maximum(_FLOAT16_ROUNDING * mean.abs())
        self.scale.copy_(torch.where(deviation > 0, 1 / deviation, 1))
        self.shift.copy_(-mean * self.scale)

    def forward(self, x: Tensor) -> Tensor:
        """Standardise x [..., width], and only then round it to autocast's dtype.

        The caller must not round x first, since a channel's mean may dwarf its spread.
        """
        standardised = torch.addcmul(self.shift, x, self.scale)
        if torch.is_autocast_enabled(x.device.type):
            return standardised.to(torch.get_autocast_dtype(x.device.type))
        return standardised


def sample_batches(collator: Collator, questions: int) -> Iterator[Batch]:
    """Return batches of a random sample of at most that many questions, from which to fit `Standardise`.

    The sample is the same in every process and under every seed.
    """
    rows = np.random.RandomState(0).permutation(len(collator.image))[:questions]
    rows = rows[np.argsort(collator.image[rows], kind="stable")]  # so that a batch's questions share their images
    starts = range(0, len(rows), _SAMPLE_BATCH_SIZE)
    return (collator.batch(rows[start : start + _SAMPLE_BATCH_SIZE]) for start in starts)
