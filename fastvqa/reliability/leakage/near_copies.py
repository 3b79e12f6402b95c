"""Finds near-copies: images whose features lie far closer together than chance would put them.

What is close depends on the data, so a distance is measured against the image's local scale: the radius that holds the
nearest 3% of the other images. How much smaller the radius is that holds half of those gives the features' effective
dimension, and from that follows how close two unrelated images may come by chance.

Both radii are taken among one image of each known group of related images, since a group's own images would crowd out
the unrelated ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.store import FeatureStore
from fastvqa.reliability.leakage.cell_index import (
    CellIndex,
    Indices,
    Mask,
    Probes,
    closeness_blocks,
    nearest_of_all,
    needs_index,
    one_thread,
)
from fastvqa.reliability.leakage.spanning_tree import pair_distances, row_blocks
from fastvqa.utils.deviation import floor_deviation

_WIDTH = 128  # of the random projection, which keeps distances within a few percent
_SAMPLE_SIZE = 2048  # images that give the channels' deviations, and among which local scales are taken
_NEIGHBOUR_FRACTION = 0.03
_BOUND_SAMPLE_SIZE = 256  # of those images, the ones that give a quick upper bound on a local scale
_BOUND_SLACK = 1.01  # for rounding
_PROJECTED_VALUES = 1 << 19  # at once, so that they stay in the CPU's cache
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


@dataclass(frozen=True, eq=False)
class Sketch:
    """Images as short vectors: each one's mean over its regions, standardised and randomly projected.

    Runs store the fields under these names. All its work runs on one thread, so that no result depends on their number.
    """

    centre: Tensor  # [D]
    deviation: Tensor  # [D]
    points: Tensor  # [N, at most _WIDTH]
    point_groups: Tensor  # [N]: the number of each point's group

    @classmethod
    @one_thread()
    def of(cls, store: FeatureStore, rows: Sequence[int], groups: Indices | None = None) -> "Sketch":
        """Sketch these rows of the store. Without `groups`, each image is a group of its own."""
        if groups is None:
            groups = np.arange(len(rows))
        sample_rows = [rows[index] for index in _sample_indices(len(rows))]
        deviation, centre = torch.std_mean(torch.from_numpy(store.means(sample_rows)), 0, correction=0)
        empty = cls(
            centre=centre,
            deviation=floor_deviation(deviation, epsilon=1e-12),
            points=torch.empty(0, min(store.width, _WIDTH)),
            point_groups=torch.empty(0, dtype=torch.int64),
        )
        return empty.with_images(store, rows, groups)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Sketch":
        """Invert `tensors`. Any other tensors are ignored."""
        return cls(*(tensors[field.name] for field in fields(cls)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the fields, for other processes, and not what is cached."""
        return Sketch.from_tensors, (self.tensors(),)

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @one_thread()
    def with_images(self, store: FeatureStore, rows: Sequence[int], groups: Indices) -> "Sketch":
        """Return the sketch with these rows of the store added. Their `groups` are new ones, numbered from 0."""
        first_free_group = int(self.point_groups.max()) + 1 if len(self.points) else 0
        return replace(
            self,
            points=torch.cat([self.points, self._project(store, rows)]),
            point_groups=torch.cat([self.point_groups, torch.from_numpy(groups) + first_free_group]),
        )

    @one_thread()
    def resembles(self, store: FeatureStore, rows: Sequence[int], groups: Indices) -> list[bool]:
        """Return whether each of these images is a near-copy of one in the sketch, or seems to show the same subject.

        The second counts only if far more of the images' `groups` have such a resemblance than chance gives. If most
        have it, every image counts.
        """
        if len(self.points) < _MIN_IMAGES or not rows:
            return [False] * len(rows)
        verdicts = self._verdicts.setdefault(store, {})
        key = np.r_[rows, groups].tobytes()
        if key not in verdicts:
            verdicts[key] = self._judge(store, rows, groups)
        return list(verdicts[key])

    def _judge(self, store: FeatureStore, rows: Sequence[int], groups: Indices) -> list[bool]:
        """Compute the result of `resembles`."""
        points = self._project(store, rows)
        nearest = self._nearest(points)
        distance = (points - self.points[nearest]).norm(dim=1)

        reference = self._reference
        if reference is None:
            return (distance <= _MAX_GAP_FRACTION * self._gap_to_other_groups(nearest)).tolist()
        copy_distance = reference.copy_distance()
        similar_distance = reference.distance_by_chance(_FALSE_RESEMBLANCE_RATE)
        may_be_close = distance <= reference.local_scale_bound(points) * max(copy_distance, similar_distance)
        scale = torch.minimum(
            reference.local_scale(points[may_be_close]), reference.local_scale(self.points[nearest[may_be_close]])
        )
        relative_distance = torch.full_like(distance, torch.inf)
        relative_distance[may_be_close] = distance[may_be_close] / scale
        is_copy = relative_distance <= copy_distance
        is_similar = relative_distance <= similar_distance

        similar_by_group = _first_of_each_group(is_similar[~is_copy], groups[~is_copy.numpy()])
        similar_fraction = similar_by_group.float().mean()
        if similar_fraction > _MAJORITY_FRACTION:
            return [True] * len(rows)
        if similar_fraction > _SIGNIFICANT_FRACTION:
            return (is_similar | is_copy).tolist()
        return is_copy.tolist()

    @cached_property
    def _reference(self) -> "_Reference | None":
        """What is close among these images, or None if too few of them are unrelated."""
        unrelated = _distinct_rows(_first_of_each_group(self.points, self.point_groups.numpy()))
        if len(unrelated) < _MIN_IMAGES:
            return None
        return _Reference(unrelated)

    @cached_property
    def _verdicts(self) -> WeakKeyDictionary[FeatureStore, dict[bytes, list[bool]]]:
        """The results of `resembles` so far, since a run asks several times about its val."""
        return WeakKeyDictionary()

    @cached_property
    def _index(self) -> CellIndex:
        return CellIndex(self.points)

    def _project(self, store: FeatureStore, rows: Sequence[int]) -> Tensor:
        """Return these rows of the store as points."""
        points = torch.empty(len(rows), min(store.width, _WIDTH))
        block_size = _PROJECTED_VALUES // store.width
        for start in range(0, len(rows), block_size):
            block = slice(start, start + block_size)
            standardised = torch.from_numpy(store.means(rows[block])).sub_(self.centre).div_(self.deviation)
            if store.width > _WIDTH:
                standardised = standardised @ _random_projection(store.width)
            points[block] = standardised
        return points

    def _nearest(self, points: Tensor) -> Tensor:
        """Return the index of the sketch's point that is nearest to each of `points`, by the index if they are many."""
        if needs_index(len(points), len(self.points)):
            return torch.from_numpy(self._index.search(points).best())
        return torch.from_numpy(nearest_of_all(points, self.points))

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


def probed_near_copies(probes: Probes, groups: Indices) -> Indices:
    """Do `near_copies` for an index's points, given the probes of those same points.

    A pair is missed only if neither of its points probed the other's cell.
    """
    points = probes.queries
    unrelated = _first_of_each_group(points, groups)
    if len(unrelated) < _MIN_IMAGES:
        return np.empty((0, 2), np.int64)
    reference = _Reference(unrelated)
    squared_bound = (reference.local_scale_bound(points) * reference.copy_distance()).square().numpy()[:, None]
    may_have_copy = probes.distances <= squared_bound

    def is_not_earlier(rows: Indices, others: Indices) -> Mask:
        return np.equal(groups[rows], groups[others]) | (others > rows)

    def is_not_later(rows: Indices, others: Indices) -> Mask:
        return np.equal(groups[rows], groups[others]) | (others < rows)

    found = []
    for excluded in (is_not_earlier, is_not_later):
        repeated = probes.copy()
        repeated.repeat(may_have_copy, excluded)
        rows, columns = np.nonzero(repeated.distances <= squared_bound)
        others = repeated.nearest[rows, columns]
        found.append(np.stack([np.maximum(rows, others), np.minimum(rows, others)], 1))
    pairs = np.concatenate(found)

    distance = pair_distances(points, pairs)
    by_distance = np.argsort(distance.numpy(), kind="stable")
    _, first_of_each_later = np.unique(pairs[by_distance, 0], return_index=True)
    nearest = by_distance[first_of_each_later]
    later, earlier = pairs[nearest].T
    scale = torch.minimum(reference.local_scale(points[later]), reference.local_scale(points[earlier]))
    is_copy = distance[nearest] <= scale * reference.copy_distance()
    return pairs[nearest[is_copy.numpy()]]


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

    def local_scale_bound(self, points: Tensor) -> Tensor:
        """Return an upper bound [N] on `local_scale`: the radius that holds as many neighbours in a subsample."""
        part = self.sample[:: max(1, len(self.sample) // _BOUND_SAMPLE_SIZE)]
        rank = len(part) - self.neighbour_count
        closeness = np.empty(len(points), np.float32)
        for rows, block in closeness_blocks(points, part):
            closeness[rows] = np.partition(block, rank, axis=1)[:, rank]
        squared_norms = torch.linalg.vector_norm(points, dim=1).square()
        rounding = 1e-5 * squared_norms  # of the difference below, which matters if the radius is tiny
        return (squared_norms - 2 * torch.from_numpy(closeness) + rounding).clamp_min(0).sqrt() * _BOUND_SLACK

    def copy_distance(self) -> float:
        """Return the distance, in local scales, within which two images are near-copies."""
        return min(_MAX_COPY_DISTANCE, self.distance_by_chance(_FALSE_COPY_RATE))

    def distance_by_chance(self, probability: float) -> float:
        """Return the distance, in local scales, within which an image has an unrelated one with this probability."""
        # In m dimensions, the number of neighbours within a radius grows as its m-th power. So each halving of that
        # number shrinks the radius by the same factor. Halve it until it is down to `probability`.
        neighbours_among_all = self.neighbour_count / len(self.sample) * self.image_count
        halving = self.neighbour_count / (self.neighbour_count // 2)  # about 2
        halvings = math.log(neighbours_among_all / probability) / math.log(halving)
        return float(self._shrinkage**halvings)

    @cached_property
    def _shrinkage(self) -> float:
        """The factor by which a radius shrinks when it is to hold half as many neighbours."""
        inner, outer = self._radii(self.sample)
        return (inner / outer).nan_to_num(0).quantile(0.75).item()

    def _radii(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the radii [N] around each point that hold half of its neighbours in the sample, and all of them."""
        radii = []
        for block in points.split(_SAMPLE_SIZE):
            distances = torch.cdist(block, self.sample).numpy()
            distances.partition(self.neighbour_count - 1, axis=1)  # several times faster than torch's topk
            nearest = np.sort(distances[:, : self.neighbour_count], axis=1)
            radii.append(torch.from_numpy(nearest[:, [self.neighbour_count // 2 - 1, -1]]))
        inner, outer = torch.cat(radii).unbind(1)
        return inner, outer


def _first_of_each_group(rows: Tensor, groups: Indices) -> Tensor:
    """Return the first row of each group, in the rows' order."""
    _, first_rows = np.unique(groups, return_index=True)
    return rows[np.sort(first_rows)]


def _sample_indices(count: int) -> list[int]:
    """Return up to `_SAMPLE_SIZE` sorted indices below `count`, the same ones every time."""
    return sorted(np.random.RandomState(0).permutation(count)[:_SAMPLE_SIZE].tolist())


def _distinct_rows(points: Tensor) -> Tensor:
    """Return `points.unique(dim=0)`, the distinct rows in lexicographic order, in a small part of its time."""
    bits = (points + 0.0).view(torch.int32).numpy()  # adding zero turns −0 into 0
    # These bytes sort as the floats do: a negative number has all its bits flipped, and any other its sign bit.
    keys = (bits ^ ((bits >> 31) | np.int32(-(2**31)))).astype(">i4")
    _, rows = np.unique(keys.view(f"S{keys[0].nbytes}"), return_index=True)
    return points[rows]


@cache
def _random_projection(width: int) -> Tensor:
    """Return orthonormal columns [width, _WIDTH]. Stored sketches rely on their being the same every time."""
    orthonormal, _ = np.linalg.qr(np.random.RandomState(0).randn(width, _WIDTH))
    return torch.from_numpy(orthonormal).float()
