"""The minimum spanning tree of points in many dimensions, by Borůvka's algorithm, in bounded memory.

Each point starts as a component of its own. In each round, every component links to the nearest point outside it.
`spanning_tree` compares all pairs of points, and `probed_spanning_tree` only those that an index's probes reach.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor

from fastvqa.reliability.leakage.cell_index import Indices, Mask, Probes

_CACHED_NEIGHBOURS = 16  # of each point, so that most points need only one search
_SEARCHED_PER_COMPONENT = 32  # points that are compared with all others, where no probe leads out of any component
_BLOCK = 1 << 24  # distances in memory at once
_MIN_LENGTH = 1e-12  # SciPy reads a length of 0 as no edge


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
    """Return the N − 1 edges of the exact tree over `points` [N, D], from the shortest to the longest."""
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

        links = np.concatenate([links, _shortest_exits(all_rows, component, neighbours, outside_distances)])
        component = components(count, links)
    return _without_cycles(points, links)


def probed_spanning_tree(probes: Probes) -> Edges:
    """Return the N − 1 edges of the tree over an index's points, given the probes of those same points.

    An edge is missed, and a longer one takes its place, only where no probe reaches it.
    """
    probes = probes.copy()
    points = probes.queries
    all_rows = np.arange(len(points))
    component = all_rows
    links = np.empty((0, 2), np.int64)
    while component.max() > 0:
        is_inside = component[probes.nearest] == component[:, None]
        shortest_exit = np.full(len(points), np.inf, np.float32)  # by component, as far as the probes show
        np.minimum.at(shortest_exit, component, np.where(is_inside, np.inf, probes.distances).min(1))

        # A cell whose nearest point has joined the query's component may hold another that is the shortest way out.
        is_stale = is_inside & (probes.distances < shortest_exit[component, None])
        probes.repeat(is_stale, partial(_is_same_component, component))
        outside_distances = np.where(is_inside & ~is_stale, np.inf, probes.distances)

        exits = _shortest_exits(all_rows, component, probes.nearest, outside_distances)
        if not len(exits):
            rows = _sample_of_each(component)
            exits = _shortest_exits(rows, component, *_nearest_outside(points, rows, component))
        links = np.concatenate([links, exits])
        component = components(len(points), links)
    return _without_cycles(points, links)


def _is_same_component(component: Indices, rows: Indices, others: Indices) -> Mask:
    return np.equal(component[rows], component[others])


def _sample_of_each(component: Indices) -> Indices:
    """Return the indices of up to `_SEARCHED_PER_COMPONENT` evenly spaced points of each component."""
    samples = []
    for members in np.split(np.argsort(component, kind="stable"), np.bincount(component).cumsum()[:-1]):
        samples.append(members[:: 1 + len(members) // _SEARCHED_PER_COMPONENT])
    return np.concatenate(samples)


def _shortest_exits(
    rows: Indices, component: Indices, neighbours: NDArray[np.int32] | Indices, distances: NDArray[np.float32]
) -> Indices:
    """Return the shortest link [E, 2] out of each component that has one.

    Args:
        rows: [R], the points at which a link may start.
        component: [N], the number of every point's component.
        neighbours: [R, K], the points at which their links may end.
        distances: [R, K], the lengths of those links. An infinite one is no link.
    """
    columns = distances.argmin(1)
    shortest = distances[np.arange(len(rows)), columns]
    by_distance = np.argsort(shortest, kind="stable")
    _, first_of_each_component = np.unique(component[rows[by_distance]], return_index=True)
    starts = by_distance[first_of_each_component]
    starts = starts[np.isfinite(shortest[starts])]
    return np.stack([rows[starts], neighbours[starts, columns[starts]]], 1)


def pair_distances(points: Tensor, pairs: Indices) -> Tensor:
    """Return the distance between the two points of each of `pairs` [P, 2], free of a matrix product's rounding."""
    blocks = torch.from_numpy(pairs).split(4096)
    return torch.cat([(points[block[:, 0]] - points[block[:, 1]]).norm(dim=1) for block in blocks])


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
    lengths = pair_distances(points, links).double().clamp_min(_MIN_LENGTH).numpy()
    graph = sparse.coo_array((lengths, tuple(links.T.astype(np.int32))), shape=(len(points), len(points)))
    tree = minimum_spanning_tree(graph).tocoo()
    order = np.argsort(tree.data, kind="stable")
    ends = np.stack([tree.row, tree.col], 1).astype(np.int64)
    return Edges(ends[order], tree.data[order])
