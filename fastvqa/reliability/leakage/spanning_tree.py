"""The exact minimum spanning tree of points in many dimensions, by Borůvka's algorithm, in bounded memory."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor

_CACHED_NEIGHBOURS = 16  # of each point, so that most points need only one search
_BLOCK = 1 << 24  # distances in memory at once
_MIN_LENGTH = 1e-12  # SciPy reads a length of 0 as no edge

Indices = NDArray[np.int64]


class Edges(NamedTuple):
    """The edges of a graph over some points."""

    ends: Indices  # [E, 2]: the indices of the points
    lengths: NDArray[np.float64]  # [E]


def row_blocks(rows: Tensor, columns: int) -> tuple[Tensor, ...]:
    """Split `rows` into blocks that are small enough to hold the distances from each row to `columns` points."""
    return rows.split(max(1, _BLOCK // columns))


def components(count: int, pairs: Indices) -> Indices:
    """Return the number of the connected component of each of `count` points, of which `pairs` [E, 2] are linked."""
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    _, component = connected_components(graph, directed=False)
    return np.asarray(component, dtype=np.int64)


def spanning_tree(points: Tensor) -> Edges:
    """Return the N − 1 edges of the tree over `points` [N, D], from the shortest to the longest.

    Each point starts as a component of its own. In each round, every component links to the nearest point outside it.
    """
    count = len(points)
    all_rows = np.arange(count)
    component = all_rows
    neighbours, distances = _nearest_outside(points, all_rows, component)  # a cache, [N, _CACHED_NEIGHBOURS] each
    links = np.empty((0, 2), np.int64)
    while component.max() > 0:
        is_outside = component[neighbours] != component[:, None]
        outside_distances = np.where(is_outside, distances, np.inf)
        shortest_exit = np.full(count, np.inf)  # by component, as far as the cache shows
        np.minimum.at(shortest_exit, component, outside_distances.min(1))

        # A point whose cached neighbours have all joined its component may still have the shortest way out, unless
        # the cache already reaches further than that. Search again for those points.
        cache_radius = np.where(np.isinf(distances), 0, distances).max(1)
        is_exhausted = np.isinf(outside_distances.min(1))
        stale = all_rows[is_exhausted & (cache_radius < shortest_exit[component])]
        if len(stale):
            neighbours[stale], distances[stale] = _nearest_outside(points, stale, component)
            outside_distances[stale] = distances[stale]

        by_distance = np.argsort(outside_distances.min(1), kind="stable")
        _, first_of_each_component = np.unique(component[by_distance], return_index=True)
        starts = by_distance[first_of_each_component]
        ends = neighbours[starts, outside_distances[starts].argmin(1)]
        links = np.concatenate([links, np.stack([starts, ends], 1)])
        component = components(count, links)
    return _without_cycles(points, links)


def _nearest_outside(points: Tensor, rows: Indices, component: Indices) -> tuple[Indices, NDArray[np.float32]]:
    """Return, for each of `rows`, its nearest points in other components, and their squared distances.

    Where there are too few such points, the remaining distances are infinite.
    """
    half_norms = points.square().sum(1) / 2
    component_of = torch.from_numpy(component)
    neighbours = []
    distances = []
    for block in row_blocks(torch.from_numpy(rows), columns=len(points)):
        # a·b − |b|²/2, which is largest for the b that is nearest to a.
        closeness = torch.addmm(-half_norms, points[block], points.T)
        closeness.masked_fill_(component_of[block, None] == component_of, -torch.inf)
        closest = closeness.topk(min(_CACHED_NEIGHBOURS, len(points)))
        neighbours.append(closest.indices)
        distances.append(2 * (half_norms[block, None] - closest.values))
    return torch.cat(neighbours).numpy(), torch.cat(distances).numpy()


def _without_cycles(points: Tensor, links: Indices) -> Edges:
    """Return the links as sorted edges, without those that two components both made, or that close a cycle.

    Equal distances can make a cycle.
    """
    links = np.unique(np.sort(links, 1), axis=0)
    lengths = (points[links[:, 0]] - points[links[:, 1]]).norm(dim=1).double().clamp_min(_MIN_LENGTH).numpy()
    graph = sparse.coo_array((lengths, tuple(links.T.astype(np.int32))), shape=(len(points), len(points)))
    tree = minimum_spanning_tree(graph).tocoo()
    order = np.argsort(tree.data, kind="stable")
    ends = np.stack([tree.row, tree.col], 1).astype(np.int64)
    return Edges(ends[order], tree.data[order])
