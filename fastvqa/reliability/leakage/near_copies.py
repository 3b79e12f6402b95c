"""Finds near-copies: images whose features lie far closer together than chance would put them.

What is close depends on the data, so a distance is measured against the image's local scale: the radius that holds the
nearest 3% of the other images. How much smaller the radius is that holds half of those gives the features' effective
dimension, and from that follows how close two unrelated images may come by chance.

Both radii are taken among one image of each known group of related images, since a group's own images would crowd out
the unrelated ones.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.store import FeatureStore
from fastvqa.reliability.leakage.spanning_tree import Indices, row_blocks
from fastvqa.utils.deviation import floor_deviation

_WIDTH = 128  # of the random projection, which keeps distances within a few percent
_SAMPLE_SIZE = 2048  # images that give the channels' deviations, and among which local scales are taken
_NEIGHBOUR_FRACTION = 0.03
_MIN_IMAGES = 20  # among fewer, nothing says what is close

_FALSE_COPY_RATE = 0.002  # the probability that an image is taken for a near-copy of an unrelated one
_MAX_COPY_DISTANCE = 0.5  # in local scales
# Where groups are too few to give local scales, a near-copy lies within this fraction of the distance to the next
# group. That is about the gap that makes a set tight in `tight_groups`.
_MAX_GAP_FRACTION = 0.7

# A looser resemblance, as between two scans of one patient, is judged by the fraction of groups that have it.
_FALSE_RESEMBLANCE_RATE = 0.02  # that fraction by chance
_SIGNIFICANT_FRACTION = 0.1  # above this, the resembling images count
_MAJORITY_FRACTION = 0.5  # above this, all images count


class Sketch(NamedTuple):
    """Images as short vectors: each one's mean over its regions, standardised and randomly projected.

    Runs store the fields under these names.
    """

    centre: Tensor  # [D]
    deviation: Tensor  # [D]
    points: Tensor  # [N, at most _WIDTH]
    point_groups: Tensor  # [N]: the number of each point's group

    @classmethod
    def of(cls, store: FeatureStore, rows: Sequence[int], groups: Indices | None = None) -> "Sketch":
        """Sketch these rows of the store. Without `groups`, each image is a group of its own."""
        if groups is None:
            groups = np.arange(len(rows))
        sample_rows = [rows[index] for index in _sample_indices(len(rows))]
        deviation, centre = torch.std_mean(_region_means(store, sample_rows), 0, correction=0)
        empty = cls(
            centre=centre,
            deviation=floor_deviation(deviation, epsilon=1e-12),
            points=torch.empty(0, min(store.width, _WIDTH)),
            point_groups=torch.empty(0, dtype=torch.int64),
        )
        return empty.with_images(store, rows, groups)

    def with_images(self, store: FeatureStore, rows: Sequence[int], groups: Indices) -> "Sketch":
        """Return the sketch with these rows of the store added. Their `groups` are new ones, numbered from 0."""
        first_free_group = int(self.point_groups.max()) + 1 if len(self.points) else 0
        return self._replace(
            points=torch.cat([self.points, self._project(store, rows)]),
            point_groups=torch.cat([self.point_groups, torch.from_numpy(groups) + first_free_group]),
        )

    def resembles(self, store: FeatureStore, rows: Sequence[int], groups: Indices) -> list[bool]:
        """Return whether each of these images is a near-copy of one in the sketch, or seems to show the same subject.

        The second counts only if far more of the images' `groups` have such a resemblance than chance gives. If most
        have it, every image counts.
        """
        if len(self.points) < _MIN_IMAGES or not rows:
            return [False] * len(rows)
        points = self._project(store, rows)
        nearest = self._nearest(points)
        distance = (points - self.points[nearest]).norm(dim=1)

        unrelated = _first_of_each_group(self.points, self.point_groups.numpy()).unique(dim=0)
        if len(unrelated) < _MIN_IMAGES:
            return (distance <= _MAX_GAP_FRACTION * self._gap_to_other_groups(nearest)).tolist()
        reference = _Reference(unrelated)
        distance /= torch.minimum(reference.local_scale(points), reference.local_scale(self.points[nearest]))
        is_copy = distance <= reference.copy_distance()
        is_similar = distance <= reference.distance_by_chance(_FALSE_RESEMBLANCE_RATE)

        similar_by_group = _first_of_each_group(is_similar[~is_copy], groups[~is_copy.numpy()])
        similar_fraction = similar_by_group.float().mean()
        if similar_fraction > _MAJORITY_FRACTION:
            return [True] * len(rows)
        if similar_fraction > _SIGNIFICANT_FRACTION:
            return (is_similar | is_copy).tolist()
        return is_copy.tolist()

    def _project(self, store: FeatureStore, rows: Sequence[int]) -> Tensor:
        """Return these rows of the store as points."""
        projection = torch.eye(store.width) if store.width <= _WIDTH else _random_projection(store.width)
        points = []
        for start in range(0, len(rows), _SAMPLE_SIZE):
            means = _region_means(store, rows[start : start + _SAMPLE_SIZE])
            points.append((means - self.centre) / self.deviation @ projection)
        return torch.cat(points)

    def _nearest(self, points: Tensor) -> Tensor:
        """Return the index of the sketch's point that is nearest to each of `points`."""
        blocks = row_blocks(points, columns=len(self.points))
        return torch.cat([torch.cdist(block, self.points).argmin(1) for block in blocks])

    def _gap_to_other_groups(self, indices: Tensor) -> Tensor:
        """Return the distance from each of these points of the sketch to the nearest in another group, or else 0."""
        gaps = []
        for block in row_blocks(indices, columns=len(self.points)):
            is_own_group = self.point_groups[block, None] == self.point_groups
            distances = torch.cdist(self.points[block], self.points)
            gaps.append(distances.masked_fill(is_own_group, torch.inf).amin(1))
        return torch.cat(gaps).nan_to_num(posinf=0)


def near_copies(points: Tensor, groups: Indices) -> Indices:
    """Return the pairs [P, 2] of rows of `points` that are near-copies, given the number of each one's known group.

    A point is compared only with the nearest earlier point of another group, which is enough to connect each set.
    """
    unrelated = _first_of_each_group(points, groups)
    if len(unrelated) < _MIN_IMAGES:
        return np.empty((0, 2), np.int64)
    reference = _Reference(unrelated)
    max_distance = reference.local_scale(points) * reference.copy_distance()  # [N]
    half_norms = points.square().sum(1) / 2
    group_of_point = torch.from_numpy(groups)

    pairs = []
    for rows in row_blocks(torch.arange(len(points)), columns=len(points)):
        start = int(rows[0])
        end = start + len(rows)
        # a·b − |b|²/2, which is largest for the b that is nearest to a. Only earlier points of other groups count.
        closeness = torch.addmm(-half_norms[:end], points[rows], points[:end].T)
        closeness[:, start:] += torch.full((len(rows), len(rows)), -torch.inf).triu()
        closeness.masked_fill_(group_of_point[rows, None] == group_of_point[:end], -torch.inf)
        squared_distance = 2 * (half_norms[rows] - closeness.amax(1))
        is_near = squared_distance <= max_distance[rows].square()

        # The pair must be near by the scale of both points, and by its exact distance.
        later = rows[is_near]
        earlier = closeness[is_near].argmax(1)
        distance = (points[later] - points[earlier]).norm(dim=1)
        is_copy = distance <= torch.minimum(max_distance[later], max_distance[earlier])
        pairs.append(torch.stack([later, earlier], 1)[is_copy])
    return torch.cat(pairs).numpy()


class _Reference:
    """A sample of some unrelated images, which says what is close in this data."""

    def __init__(self, unrelated: Tensor) -> None:
        self.image_count = len(unrelated)
        self.sample = unrelated[_sample_indices(len(unrelated))]
        # A point's nearest neighbour in the sample may be the point itself.
        self.neighbour_count = max(12, round(_NEIGHBOUR_FRACTION * len(self.sample)))

    def local_scale(self, points: Tensor) -> Tensor:
        """Return the radius [N] around each point that holds its neighbours in the sample."""
        _, outer = self._radii(points)
        return outer

    def copy_distance(self) -> float:
        """Return the distance, in local scales, within which two images are near-copies."""
        return min(_MAX_COPY_DISTANCE, self.distance_by_chance(_FALSE_COPY_RATE))

    def distance_by_chance(self, probability: float) -> float:
        """Return the distance, in local scales, within which an image has an unrelated one with this probability."""
        inner, outer = self._radii(self.sample)
        # In m dimensions, the number of neighbours within a radius grows as its m-th power. So each halving of that
        # number shrinks the radius by the same factor. Halve it until it is down to `probability`.
        shrinkage = (inner / outer).nan_to_num(0).quantile(0.75).item()
        neighbours_among_all = self.neighbour_count / len(self.sample) * self.image_count
        halving = self.neighbour_count / (self.neighbour_count // 2)  # about 2
        halvings = math.log(neighbours_among_all / probability) / math.log(halving)
        return float(shrinkage**halvings)

    def _radii(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the radii [N] around each point that hold half of its neighbours in the sample, and all of them."""
        radii = []
        for block in points.split(_SAMPLE_SIZE):
            distances = torch.cdist(block, self.sample).topk(self.neighbour_count, largest=False).values
            radii.append(distances[:, [self.neighbour_count // 2 - 1, -1]])
        inner, outer = torch.cat(radii).unbind(1)
        return inner, outer


def _first_of_each_group(rows: Tensor, groups: Indices) -> Tensor:
    """Return the first row of each group, in the rows' order."""
    _, first_rows = np.unique(groups, return_index=True)
    return rows[np.sort(first_rows)]


def _sample_indices(count: int) -> list[int]:
    """Return up to `_SAMPLE_SIZE` sorted indices below `count`, the same ones every time."""
    return sorted(np.random.RandomState(0).permutation(count)[:_SAMPLE_SIZE].tolist())


def _region_means(store: FeatureStore, rows: Sequence[int]) -> Tensor:
    """Return each image's mean over its regions, as [N, D]."""
    return torch.stack([torch.from_numpy(regions).float().mean(0) for regions, _ in store.read(rows)])


@cache
def _random_projection(width: int) -> Tensor:
    """Return orthonormal columns [width, _WIDTH]. Stored sketches rely on their being the same every time."""
    orthonormal, _ = np.linalg.qr(np.random.RandomState(0).randn(width, _WIDTH))
    return torch.from_numpy(orthonormal).float()
