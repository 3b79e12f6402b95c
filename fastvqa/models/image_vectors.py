"""One vector for each question's image, for the out-of-distribution check and the retrieval head."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from fastvqa.data.batch import Batch

_GRID_SIDE = 3  # cells over which pixels are averaged


def image_vectors(batch: Batch, features: Sequence[Tensor]) -> Tensor:
    """Return a vector [B, D] that describes each question's image.

    For prepared features, that is the mean of the image's regions. For pixels, it is the image's colour and contrast
    in each cell of a grid, followed by the model's own encoding. For data without images, it is a single zero.

    Args:
        batch: B questions about U images. Its `regions` are features [U, K, D] or pixels [U, C, H, W].
        features: The backbone's output [B, width] in each member of the model. Only the first is read, and only for
            pixels.
    """
    if batch.regions.ndim == 4:
        return torch.cat([_colour_and_contrast(batch.regions)[batch.image], features[0]], 1)
    means = batch.regions.sum(1) / batch.counts[:, None].clamp_min(1)
    if not means.shape[1]:
        return means.new_zeros(batch.image.shape[0], 1)
    return means[batch.image]


def _colour_and_contrast(pixels: Tensor) -> Tensor:
    """Return, for each cell and channel, the mean value and the log of the mean vertical and horizontal gradient."""
    contrasts = []
    for axis in (2, 3):
        gradient = pixels.diff(dim=axis).abs()
        contrasts.append(adaptive_avg_pool2d(gradient, _GRID_SIDE).add(1e-3).log())
    colour = adaptive_avg_pool2d(pixels, _GRID_SIDE)
    return torch.cat([colour, *contrasts], 1).flatten(1)
