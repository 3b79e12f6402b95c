"""Finds the pictures whose features lie far closer together than chance would put them.

Each picture's scale is its distance to the nearest 3% of the others. How fast that distance shrinks for the nearer
half of those tells the features' effective dimension, and so how close two unrelated pictures may come.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.store import FeatureStore

_WIDTH = 128  # of the random projection, which keeps distances within a few percent
_SAMPLE = 2048  # pictures that give the channels' spread, and against which the scales are taken
_NEIGHBOURHOOD = 0.03
_CHANCE = 0.002  # that a picture is joined to an unrelated one
_CLOSEST = 0.5  # a near-copy is never further than this share of the scale
_CHANCE_OF_LIKENESS = 0.02  # that a picture counts as like an unrelated one
_MANY, _MOST = 0.1, 0.5  # shares of pictures that are like others
_FEWEST = 20  # pictures; among fewer, nothing says what is close
_BLOCK = 1 << 24  # distances in memory at once


class Sketch(NamedTuple):
    """Pictures as points: each one's mean region, standardised and projected."""

    centre: Tensor  # [D]
    deviation: Tensor  # [D]
    points: Tensor  # [N, at most _WIDTH]

    @classmethod
    def of(cls, store: FeatureStore, rows: Sequence[int]) -> "Sketch":
        deviation, centre = torch.std_mean(_means(store, [rows[i] for i in _sample(len(rows))]), 0, correction=0)
        deviation = deviation.clamp_min(0.1 * deviation.mean() + 1e-12)
        return cls(centre, deviation, torch.empty(0, min(store.width, _WIDTH))).with_pictures(store, rows)

    def with_pictures(self, store: FeatureStore, rows: Sequence[int]) -> "Sketch":
        return self._replace(points=torch.cat([self.points, self._projected(store, rows)]))

    def _projected(self, store: FeatureStore, rows: Sequence[int]) -> Tensor:
        projection = torch.eye(store.width) if store.width <= _WIDTH else _random_projection(store.width)
        blocks = (_means(store, rows[start : start + _SAMPLE]) for start in range(0, len(rows), _SAMPLE))
        return torch.cat([(block - self.centre) / self.deviation @ projection for block in blocks])

    def resembles(self, store: FeatureStore, rows: Sequence[int]) -> list[bool]:
        """Whether each of these pictures is a near-copy of one in the sketch, or of the same subject.

        A looser likeness counts only where far more have it than chance gives. Where most do, all are in doubt.
        """
        known = self.points.unique(dim=0)
        if len(known) < _FEWEST or not rows:
            return [False] * len(rows)
        points, sample = self._projected(store, rows), known[_sample(len(known))]
        blocks = points.split(max(1, _BLOCK // len(known)))
        nearest = known[torch.cat([torch.cdist(block, known).argmin(1) for block in blocks])]
        scale = torch.minimum(_neighbourhoods(points, sample)[1], _neighbourhoods(nearest, sample)[1])
        distance = (points - nearest).norm(dim=1) / scale
        is_copy = distance <= min(_CLOSEST, _closest_by_chance(sample, len(known), _CHANCE))
        is_like = distance <= _closest_by_chance(sample, len(known), _CHANCE_OF_LIKENESS)
        share = is_like[~is_copy].float().mean()
        return [True] * len(rows) if share > _MOST else (is_like if share > _MANY else is_copy).tolist()


def near_copies(store: FeatureStore, rows: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of places in `rows`. Each picture is paired with the nearest before it, which joins them all."""
    if len(rows) < _FEWEST:
        return []
    points = Sketch.of(store, rows).points
    sample = points[_sample(len(points))]
    limits = _neighbourhoods(points, sample)[1] * min(_CLOSEST, _closest_by_chance(sample, len(points), _CHANCE))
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


def _sample(count: int) -> list[int]:
    return sorted(np.random.RandomState(0).permutation(count)[:_SAMPLE].tolist())


def _means(store: FeatureStore, rows: Sequence[int]) -> Tensor:
    return torch.stack([torch.from_numpy(features).float().mean(0) for features, _ in store.read(rows)])


@cache
def _random_projection(width: int) -> Tensor:
    return torch.from_numpy(np.linalg.qr(np.random.RandomState(0).randn(width, _WIDTH))[0]).float()


def _neighbours(sample: Tensor) -> int:
    return max(12, round(_NEIGHBOURHOOD * len(sample)))  # the first may be the picture itself


def _neighbourhoods(points: Tensor, sample: Tensor) -> tuple[Tensor, ...]:
    """[N] each: the distance within which half of a point's neighbours in `sample` lie, and all, which is its scale."""
    far = _neighbours(sample)
    blocks = (torch.cdist(block, sample).topk(far, largest=False).values for block in points.split(_SAMPLE))
    return torch.cat([distances[:, [far // 2 - 1, -1]] for distances in blocks]).unbind(1)


def _closest_by_chance(sample: Tensor, count: int, chance: float) -> float:
    """The share of its scale within which, with that chance, a picture has one of `count` unrelated ones."""
    far, (inner, scale) = _neighbours(sample), _neighbourhoods(sample, sample)
    # In m dimensions, the number of neighbours within a distance grows as its m-th power.
    shrinkage = (inner / scale).nan_to_num(0).quantile(0.75).item()
    return float(shrinkage ** (math.log(far / len(sample) * count / chance) / math.log(far / (far // 2))))
