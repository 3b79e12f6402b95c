"""Tells, by their values, whether imported features come from another extractor than a model's own."""

import torch

from fastvqa.data.store import FeatureStore

_IMAGES = 256  # that are looked at
_MAX_SIZE_RATIO = 3.0  # between the two kinds' root mean squares
# The spread of the channels' means, in their standard deviations, from which they tell a kind. Chance gives less
# among three or more subjects.
_DISTINCT = 0.75
_MIN_CORRELATION = 0.25  # between the two kinds' means, over the channels
_MIN_CHANNELS = 32  # fewer bear no extractor's mark


def is_from_another_extractor(store: FeatureStore, centre: torch.Tensor, deviation: torch.Tensor) -> bool:
    """Whether the store's features are unlike those whose mean regions have this `centre` and `deviation` [D].

    An extractor leaves its mark on any images: the size of its numbers, and which channels are large.
    """
    if len(centre) < _MIN_CHANNELS:
        return False
    rows = range(0, len(store.entries), -(-len(store.entries) // _IMAGES))
    means = torch.stack([torch.from_numpy(features).float().mean(0) for features, _ in store.read(rows)])
    size_ratio = (means.square().mean() / (centre.square() + deviation.square()).mean()).sqrt()
    if not 1 / _MAX_SIZE_RATIO <= size_ratio <= _MAX_SIZE_RATIO:
        return True
    if centre.std() < _DISTINCT * deviation.mean():
        return False
    # By rank, since a few huge channels would otherwise decide alone.
    ranks = torch.stack([centre, means.mean(0)]).argsort(1).argsort(1)
    return bool(torch.corrcoef(ranks.float())[0, 1] < _MIN_CORRELATION)
