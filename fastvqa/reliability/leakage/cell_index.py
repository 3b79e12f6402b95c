"""An approximate nearest-neighbour index, for data with too many images to compare all pairs.

It is an inverted file: k-means divides the points into cells, and a query is compared only with the points of the cells
whose centres are nearest to it. To search one cell for one query is a probe. All the probes of a cell make one matrix
product, with exact distances, so a neighbour is missed only if its cell is not probed.

Faiss has such an index too, but its wheels and torch's each bring their own OpenMP, and crash together on macOS.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
# Given the indices of Q queries as [Q, 1] and those of M points as [M], says which of the pairs [Q, M] do not count.
Exclusion = Callable[[Indices, Indices], Mask]

MAX_EXACT_PAIRS = 16_384**2  # take about a second to compare; a search of more pairs still compares this many
_MIN_COMPARED = 4096  # points for each query, however many queries there are
_MIN_PROBES = 16  # for each query, however large the cells are

_CELL_SIZE = 128  # points on average, until there are `_MAX_CELLS`
_MAX_CELLS = 4096  # since every point is compared with every centre
_POWER_ITERATIONS = 3  # towards the direction in which some points spread most
_KMEANS_ROUNDS = 2
_KMEANS_POINTS_PER_CELL = 24
_BLOCK = 1 << 18  # distances at once, so that they stay in the CPU's cache


def needs_index(query_count: int, point_count: int) -> bool:
    """Return whether a search is so large that an index would spare much of it."""
    return query_count * point_count > MAX_EXACT_PAIRS and point_count > _MIN_COMPARED


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch to one thread, since the rounding of a matrix product may depend on how threads divide it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class CellIndex:
    """The `points` [N, D], divided into cells.

    Attributes:
        points: As given.
        members: The indices of each cell's points, by the cell's number.
    """

    def __init__(self, points: Tensor) -> None:
        centres = _kmeans(points, min(_MAX_CELLS, math.ceil(len(points) / _CELL_SIZE)))
        members = dict(_positions_by_cell(nearest_of_all(points, centres)))
        self.points = points
        self.members = list(members.values())
        self._centres = centres[list(members)]  # without those of empty cells

    def search(self, queries: Tensor) -> "Probes":
        """Find, for each of `queries` [Q, D], its nearest point in each of the cells that are nearest to it."""
        compared = max(_MIN_COMPARED, MAX_EXACT_PAIRS / len(queries))
        count = max(_MIN_PROBES, round(len(self._centres) * compared / len(self.points)))
        count = min(count, len(self._centres))
        cells = np.empty((len(queries), count), np.int16)
        for rows, closeness in closeness_blocks(queries, self._centres):
            cells[rows] = np.argpartition(closeness, -count, axis=1)[:, -count:]
        probes = Probes(self, queries, cells, np.empty(cells.shape, np.int32), np.empty(cells.shape, np.float32))
        probes.repeat(np.ones(cells.shape, bool))
        return probes

    def search_own_points(self) -> "Probes":
        """Do `search` for the index's own points, none of which counts as its own neighbour."""
        probes = self.search(self.points)
        probes.repeat(probes.nearest == np.arange(len(self.points))[:, None], excluded=np.equal)
        return probes


@dataclass
class Probes:
    """The result of searching P cells for each of Q queries."""

    index: CellIndex
    queries: Tensor  # [Q, D]
    cells: NDArray[np.int16]  # [Q, P]
    nearest: NDArray[np.int32]  # [Q, P]: the index of the cell's point that is nearest to the query
    distances: NDArray[np.float32]  # [Q, P]: squared, to that point; infinite if none of the cell's points counts

    def copy(self) -> "Probes":
        """Return probes that can be repeated without changing these."""
        return replace(self, nearest=self.nearest.copy(), distances=self.distances.copy())

    def best(self) -> Indices:
        """Return the index of the nearest point that was found for each query."""
        return self.nearest[np.arange(len(self.nearest)), self.distances.argmin(1)].astype(np.int64)

    def repeat(self, is_repeated: Mask, excluded: Exclusion | None = None) -> None:
        """Make some of the probes [Q, P] again, among the points that are not `excluded`, and keep the new results."""
        repeated = np.flatnonzero(is_repeated)
        nearest = self.nearest.reshape(-1)
        distances = self.distances.reshape(-1)
        distances[repeated] = np.inf
        half_norms = _half_norms(self.queries).numpy()
        for cell, positions in _positions_by_cell(self.cells.reshape(-1)[repeated]):
            members = self.index.members[cell]
            points = self.index.points[members]
            offsets = -_half_norms(points)
            for block in _row_slices(len(positions), len(members)):
                probes = repeated[positions[block]]
                rows = probes // self.cells.shape[1]
                if excluded:
                    is_excluded = excluded(rows[:, None], members)
                    has_candidates = ~is_excluded.all(1)
                    probes = probes[has_candidates]
                    rows = rows[has_candidates]
                queries = self.queries.index_select(0, torch.from_numpy(rows))
                closeness = torch.addmm(offsets, queries, points.T).numpy()
                if excluded:
                    np.putmask(closeness, is_excluded[has_candidates], -np.inf)
                columns = closeness.argmax(1)
                nearest[probes] = members[columns]
                distances[probes] = 2 * (half_norms[rows] - closeness[np.arange(len(rows)), columns])


def closeness_blocks(queries: Tensor, points: Tensor) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    """Yield blocks of rows of `queries`, each with a·b − |b|²/2 for every point b, which is largest for the nearest."""
    offsets = -_half_norms(points)
    for rows in _row_slices(len(queries), len(points)):
        yield rows, torch.addmm(offsets, queries[rows], points.T).numpy()


def _row_slices(rows: int, columns: int) -> Iterator[slice]:
    """Divide the rows of a matrix into blocks that stay in the cache."""
    size = max(64, _BLOCK // columns)
    return (slice(start, start + size) for start in range(0, rows, size))


def _half_norms(points: Tensor) -> Tensor:
    return torch.linalg.vector_norm(points, dim=1).square() / 2


def nearest_of_all(queries: Tensor, points: Tensor) -> Indices:
    """Return the index of the point that is nearest to each query, by comparing all pairs."""
    return np.concatenate([closeness.argmax(1) for _, closeness in closeness_blocks(queries, points)])


def _kmeans(points: Tensor, count: int) -> Tensor:
    """Return `count` centres, fitted on a sample of the points."""
    sample = points[np.random.RandomState(0).permutation(len(points))[: count * _KMEANS_POINTS_PER_CELL]]
    centres = torch.stack(list(_balanced_centres(sample, count)))
    for _ in range(_KMEANS_ROUNDS):
        cells = torch.from_numpy(nearest_of_all(sample, centres))
        sizes = torch.bincount(cells, minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, cells, sample)
        centres = torch.where(sizes > 0, sums / sizes, centres)
    return centres


def _balanced_centres(points: Tensor, count: int) -> Iterator[Tensor]:
    """Yield the means of `count` equal parts of the points, which are cut again and again across a wide direction.

    If k-means started from random points, those near the middle would grow into huge cells that every query probes.
    """
    mean = points.mean(0)
    if count == 1:
        yield mean
        return
    centred = points - mean
    direction = centred[0]
    for _ in range(_POWER_ITERATIONS):
        direction = torch.nn.functional.normalize(centred @ direction @ centred, dim=0)
    ordered = points[(centred @ direction).argsort(stable=True)]
    cut = len(points) * (count // 2) // count
    yield from _balanced_centres(ordered[:cut], count // 2)
    yield from _balanced_centres(ordered[cut:], count - count // 2)


def _positions_by_cell(cells: NDArray[np.int16] | Indices) -> Iterator[tuple[int, Indices]]:
    """Yield each number that occurs in `cells`, with the positions at which it does."""
    order = np.argsort(cells.astype(np.int16), kind="stable")  # which for so short a type is a radix sort
    sizes = np.bincount(cells)
    ends = sizes.cumsum()
    for cell in np.flatnonzero(sizes).tolist():
        yield cell, order[ends[cell] - sizes[cell] : ends[cell]]
