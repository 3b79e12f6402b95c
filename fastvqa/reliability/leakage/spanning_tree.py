"""The exact minimum spanning tree of points in many dimensions, by Borůvka's algorithm, in bounded memory."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor

_NEIGHBOURS = 16  # that are kept of each point, so that most points are searched for only once
_BLOCK = 1 << 24  # distances in memory at once
_SHORTEST = 1e-12  # SciPy reads a length of 0 as no edge

Indices = NDArray[np.int64]


class Edges(NamedTuple):
    ends: Indices  # [E, 2]
    lengths: NDArray[np.float64]  # [E]


def components(count: int, pairs: Indices) -> Indices:
    """Number the connected component of each of `count` points, of which `pairs` [E, 2] are linked."""
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.int64)


def spanning_tree(points: Tensor) -> Edges:
    """Return the N − 1 edges of the tree over `points` [N, D], from the shortest to the longest.

    In each round, every component links to the nearest point outside it.
    """
    count = len(points)
    rows = np.arange(count)
    component = rows
    neighbours, distances = _nearest_outside(points, rows, component)
    links = np.empty((0, 2), np.int64)
    while component.max() > 0:
        outside = np.where(component[neighbours] != component[:, None], distances, np.inf)
        shortest = np.full(count, np.inf)
        np.minimum.at(shortest, component, outside.min(1))
        # A point whose kept neighbours all lie inside may still be its component's nearest to the outside.
        searched = np.where(np.isinf(distances), 0, distances).max(1)
        stale = rows[np.isinf(outside.min(1)) & (searched < shortest[component])]
        if len(stale):
            neighbours[stale], distances[stale] = _nearest_outside(points, stale, component)
            outside[stale] = distances[stale]
        by_length = np.argsort(outside.min(1), kind="stable")
        starts = by_length[np.unique(component[by_length], return_index=True)[1]]
        ends = neighbours[starts, outside[starts].argmin(1)]
        links = np.concatenate([links, np.stack([starts, ends], 1)])
        component = components(count, links)
    return _without_cycles(points, links)


def _nearest_outside(points: Tensor, rows: Indices, component: Indices) -> tuple[Indices, NDArray[np.float32]]:
    """For each of `rows`, its nearest points in other components, and their squared distances; inf where too few."""
    halves = points.square().sum(1) / 2
    labels = torch.from_numpy(component)
    neighbours = []
    distances = []
    for block in torch.from_numpy(rows).split(max(1, _BLOCK // len(points))):
        closeness = torch.addmm(-halves, points[block], points.T)
        closeness.masked_fill_(labels[block, None] == labels, -torch.inf)
        closest = closeness.topk(min(_NEIGHBOURS, len(points)))
        neighbours.append(closest.indices)
        distances.append(2 * (halves[block, None] - closest.values))
    return torch.cat(neighbours).numpy(), torch.cat(distances).numpy()


def _without_cycles(points: Tensor, links: Indices) -> Edges:
    """Drop the links that two components both made, or that equal distances closed into a cycle."""
    links = np.unique(np.sort(links, 1), axis=0)
    lengths = (points[links[:, 0]] - points[links[:, 1]]).norm(dim=1).double().clamp_min(_SHORTEST).numpy()
    graph = sparse.coo_array((lengths, tuple(links.T.astype(np.int32))), shape=(len(points), len(points)))
    tree = minimum_spanning_tree(graph).tocoo()
    order = np.argsort(tree.data, kind="stable")
    return Edges(np.stack([tree.row, tree.col], 1).astype(np.int64)[order], tree.data[order])
