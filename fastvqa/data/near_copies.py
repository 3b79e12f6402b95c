"""Finds the pictures whose features lie far closer together than chance would put them.

Each picture's scale is its distance to the nearest 3% of the others. How fast that distance shrinks for the nearer
half of those tells the features' effective dimension, and so how close two unrelated pictures may come.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.store import FeatureStore

_WIDTH = 128  # of the random projection, which keeps distances within a few percent
_SAMPLE = 2048  # pictures that give the channels' spread, and against which the scales are taken
_NEIGHBOURHOOD = 0.03
_CHANCE = 0.002  # that a picture is joined to an unrelated one
_CLOSEST = 0.5  # a near-copy is never further than this share of the scale
_FEWEST = 20  # pictures; among fewer, nothing says what is close
_BLOCK = 1 << 24  # distances in memory at once


def near_copies(store: FeatureStore, rows: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of places in `rows`. Each picture is paired with the nearest before it, which joins them all."""
    if len(rows) < _FEWEST:
        return []
    sample = np.sort(np.random.RandomState(0).permutation(len(rows))[:_SAMPLE])
    points = _projected(store, rows, sample)
    limits = _limits(points, sample)
    halves, size = points.square().sum(1) / 2, max(1, _BLOCK // len(points))
    pairs: list[tuple[int, int]] = []
    for start in range(0, len(points), size):
        block = points[start : start + size]
        closeness = torch.addmm(-halves[: start + len(block)], block, points[: start + len(block)].T)
        closeness[:, start:] += torch.full((len(block), len(block)), -torch.inf).triu()
        places = torch.arange(start, start + len(block))
        is_near = 2 * (halves[places] - closeness.amax(1)) <= limits[places].square()
        later, earlier = places[is_near], closeness[is_near].argmax(1)
        is_mutual = (points[later] - points[earlier]).norm(dim=1) <= torch.minimum(limits[later], limits[earlier])
        pairs += zip(later[is_mutual].tolist(), earlier[is_mutual].tolist(), strict=True)
    return pairs


def _projected(store: FeatureStore, rows: Sequence[int], sample: np.ndarray) -> Tensor:
    """[N, at most _WIDTH]: each picture's mean region, standardised."""

    def means(chosen: Sequence[int]) -> Tensor:
        return torch.stack([torch.from_numpy(features).float().mean(0) for features, _ in store.read(chosen)])

    deviation, centre = torch.std_mean(means([rows[place] for place in sample]), 0)
    deviation = deviation.clamp_min(0.1 * deviation.mean() + 1e-12)
    projection = torch.eye(store.width) if store.width <= _WIDTH else _random_projection(store.width)
    starts = range(0, len(rows), _SAMPLE)
    return torch.cat([(means(rows[start : start + _SAMPLE]) - centre) / deviation @ projection for start in starts])


def _random_projection(width: int) -> Tensor:
    return torch.from_numpy(np.linalg.qr(np.random.RandomState(0).randn(width, _WIDTH))[0]).float()


def _limits(points: Tensor, sample: np.ndarray) -> Tensor:
    """[N]: the distance within which each picture's near-copies lie."""
    far = max(12, round(_NEIGHBOURHOOD * len(sample)))  # the first neighbour may be the picture itself
    near = far // 2
    blocks = (torch.cdist(block, points[sample]).topk(far, largest=False).values for block in points.split(_SAMPLE))
    inner, scale = torch.cat([distances[:, [near - 1, -1]] for distances in blocks]).unbind(1)
    # In m dimensions, the number of neighbours within a distance grows as its m-th power.
    shrinkage = (inner / scale).nan_to_num(0).quantile(0.75).item()
    neighbours = far / len(sample) * len(points)
    return scale * min(_CLOSEST, shrinkage ** (math.log(neighbours / _CHANCE) / math.log(far / near)))
