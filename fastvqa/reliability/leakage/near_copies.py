"""Finds the pictures whose features lie far closer together than chance would put them.

Each picture's scale is its distance to the nearest 3% of the others. How fast that distance shrinks for the nearer
half of those tells the features' effective dimension, and so how close two unrelated pictures may come. Both
are taken on one picture of each known group, since a group's own pictures would crowd out the unrelated ones.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastvqa.utils.deviation import floor_deviation

from fastvqa.data.store import FeatureStore
from fastvqa.reliability.leakage.spanning_tree import Indices

_WIDTH = 128  # of the random projection, which keeps distances within a few percent
_SAMPLE = 2048  # pictures that give the channels' spread, and against which the scales are taken
_NEIGHBOURHOOD = 0.03
_CHANCE = 0.002  # that a picture is joined to an unrelated one
_CLOSEST = 0.5  # a near-copy is never further than this share of the scale
_CLOSEST_AMONG_FEW = 0.7  # of the distance to the next group: about the gap that makes a group tight
_CHANCE_OF_LIKENESS = 0.02  # that a picture counts as like an unrelated one
_MANY, _MOST = 0.1, 0.5  # shares of pictures that are like others
_FEWEST = 20  # pictures; among fewer, nothing says what is close
_BLOCK = 1 << 24  # distances in memory at once


class Sketch(NamedTuple):
    """Pictures as points: each one's mean region, standardised and projected."""

    centre: Tensor  # [D]
    deviation: Tensor  # [D]
    points: Tensor  # [N, at most _WIDTH]
    point_groups: Tensor  # [N]: numbers that the points of one group share

    @classmethod
    def of(cls, store: FeatureStore, rows: Sequence[int], groups: Indices | None = None) -> "Sketch":
        """Sketch these rows of the store. Without `groups`, each is a group of its own."""
        deviation, centre = torch.std_mean(_means(store, [rows[i] for i in _sample(len(rows))]), 0, correction=0)
        deviation = floor_deviation(deviation, epsilon=1e-12)
        empty = cls(centre, deviation, torch.empty(0, min(store.width, _WIDTH)), torch.empty(0, dtype=torch.int64))
        return empty.with_pictures(store, rows, np.arange(len(rows)) if groups is None else groups)

    def with_pictures(self, store: FeatureStore, rows: Sequence[int], groups: Indices) -> "Sketch":
        """Add these rows, whose `groups` are numbered from 0 and are none of the sketch's own."""
        first_free = int(self.point_groups.max()) + 1 if len(self.points) else 0
        return self._replace(
            points=torch.cat([self.points, self._projected(store, rows)]),
            point_groups=torch.cat([self.point_groups, torch.from_numpy(groups) + first_free]),
        )

    def _projected(self, store: FeatureStore, rows: Sequence[int]) -> Tensor:
        projection = torch.eye(store.width) if store.width <= _WIDTH else _random_projection(store.width)
        blocks = (_means(store, rows[start : start + _SAMPLE]) for start in range(0, len(rows), _SAMPLE))
        return torch.cat([(block - self.centre) / self.deviation @ projection for block in blocks])

    def resembles(self, store: FeatureStore, rows: Sequence[int], groups: Indices) -> list[bool]:
        """Whether each of these pictures is a near-copy of one in the sketch, or of the same subject.

        A looser likeness counts only where far more of their `groups` have it than chance gives. Where most do, all
        are in doubt.
        """
        if len(self.points) < _FEWEST or not rows:
            return [False] * len(rows)
        points = self._projected(store, rows)
        nearest = torch.cat([distances.argmin(1) for distances in self._distances(points)])
        distance = (points - self.points[nearest]).norm(dim=1)
        unrelated = _one_of_each(self.points, self.point_groups.numpy()).unique(dim=0)
        if len(unrelated) < _FEWEST:
            return (distance <= self._reach(nearest)).tolist()
        sample = unrelated[_sample(len(unrelated))]
        distance /= torch.minimum(_neighbourhoods(points, sample)[1], _neighbourhoods(self.points[nearest], sample)[1])
        is_copy = distance <= min(_CLOSEST, _closest_by_chance(sample, len(unrelated), _CHANCE))
        is_like = distance <= _closest_by_chance(sample, len(unrelated), _CHANCE_OF_LIKENESS)
        in_question = _one_of_each(is_like[~is_copy], groups[~is_copy.numpy()])
        fraction = in_question.float().mean()
        if fraction > _MOST:
            return [True] * len(rows)
        return (is_like | is_copy if fraction > _MANY else is_copy).tolist()

    def _distances(self, points: Tensor) -> Iterator[Tensor]:
        """From `points` to the sketch's own, in blocks of rows."""
        return (torch.cdist(block, self.points) for block in points.split(max(1, _BLOCK // len(self.points))))

    def _reach(self, places: Tensor) -> Tensor:
        """How near a near-copy of each of these points lies, where the groups are too few to give any other scale."""
        gaps = []
        for block in places.split(max(1, _BLOCK // len(self.points))):
            is_own = self.point_groups[block, None] == self.point_groups
            gaps.append(torch.cdist(self.points[block], self.points).masked_fill(is_own, torch.inf).amin(1))
        return _CLOSEST_AMONG_FEW * torch.cat(gaps).nan_to_num(posinf=0)


def near_copies(points: Tensor, groups: Indices) -> Indices:
    """Return pairs [P, 2] of rows of `points`, whose known `groups` are numbered.

    Each picture is paired with the nearest before it in another group, which joins them all.
    """
    unrelated = _one_of_each(points, groups)
    if len(unrelated) < _FEWEST:
        return np.empty((0, 2), np.int64)
    sample = unrelated[_sample(len(unrelated))]
    limits = _neighbourhoods(points, sample)[1] * min(_CLOSEST, _closest_by_chance(sample, len(unrelated), _CHANCE))
    halves = points.square().sum(1) / 2
    labels = torch.from_numpy(groups)
    pairs = []
    for places in torch.arange(len(points)).split(max(1, _BLOCK // len(points))):
        start = int(places[0])
        end = start + len(places)
        closeness = torch.addmm(-halves[:end], points[places], points[:end].T)
        closeness[:, start:] += torch.full((len(places), len(places)), -torch.inf).triu()
        closeness.masked_fill_(labels[places, None] == labels[:end], -torch.inf)
        is_near = 2 * (halves[places] - closeness.amax(1)) <= limits[places].square()
        later = places[is_near]
        earlier = closeness[is_near].argmax(1)
        is_mutual = (points[later] - points[earlier]).norm(dim=1) <= torch.minimum(limits[later], limits[earlier])
        pairs.append(torch.stack([later, earlier], 1)[is_mutual])
    return torch.cat(pairs).numpy()


def _one_of_each(rows: Tensor, groups: Indices) -> Tensor:
    """Return the first row of each group, in their order."""
    return rows[np.sort(np.unique(groups, return_index=True)[1])]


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
