"""Tells from their values whether imported image features come from another extractor than a model's training data.

Whatever the images, an extractor's features have a typical magnitude, and a typical pattern of which channels are
large. Both are compared on each image's mean over its regions.
"""

import math

import torch
from torch import Tensor

from fastvqa.data.store import FeatureStore

_MAX_IMAGES = 256  # that are looked at
_MIN_CHANNELS = 32  # with fewer, nothing can be told
_MAX_MAGNITUDE_RATIO = 3.0  # between the root mean squares of features from one extractor
# The channels' means form a pattern only if they spread by this many times a channel's standard deviation. Chance gives
# less among three or more subjects.
_MIN_PATTERN_STRENGTH = 0.75
_MIN_CORRELATION = 0.25  # between the channels' means of features from one extractor


def is_from_another_extractor(store: FeatureStore, centre: Tensor, deviation: Tensor) -> bool:
    """Return whether the store's features are clearly unlike those of training.

    Args:
        store: The new features.
        centre: [D], each channel's mean over the training images.
        deviation: [D], each channel's standard deviation over them.
    """
    if len(centre) < _MIN_CHANNELS:
        return False
    image_count = len(store.entries)
    rows = range(0, image_count, math.ceil(image_count / _MAX_IMAGES))
    images = torch.from_numpy(store.means(rows))

    training_mean_square = (centre.square() + deviation.square()).mean()
    magnitude_ratio = (images.square().mean() / training_mean_square).sqrt()
    if not 1 / _MAX_MAGNITUDE_RATIO <= magnitude_ratio <= _MAX_MAGNITUDE_RATIO:
        return True

    if centre.std() < _MIN_PATTERN_STRENGTH * deviation.mean():
        return False
    # Spearman's correlation, by rank, since a few huge channels would otherwise decide alone.
    ranks = torch.stack([centre, images.mean(0)]).argsort(1).argsort(1)
    return bool(torch.corrcoef(ranks.float())[0, 1] < _MIN_CORRELATION)
