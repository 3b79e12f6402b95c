"""One vector for each question's picture, whatever the backbone reads."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from fastvqa.data.batch import Batch

_GRID = 3


def image_vectors(batch: Batch, features: Sequence[Tensor]) -> Tensor:
    """[B, D]: the mean of each question's regions. Pixels have none, and so their colour and contrast in each cell of a
    grid stand beside what the model made of them.
    """
    if batch.regions.ndim == 3:
        means = batch.regions.sum(1) / batch.counts[:, None].clamp_min(1)
        return means[batch.image] if means.shape[1] else means.new_zeros(batch.image.shape[0], 1)
    pixels = batch.regions
    contrast = [adaptive_avg_pool2d(pixels.diff(dim=axis).abs(), _GRID).add(1e-3).log() for axis in (2, 3)]
    cells = torch.cat([adaptive_avg_pool2d(pixels, _GRID), *contrast], 1).flatten(1)
    return torch.cat([cells[batch.image], features[0]], 1)
