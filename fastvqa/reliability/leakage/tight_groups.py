"""Finds sets of images that lie far closer to each other than to any other image, such as the frames of a clip.

Single linkage joins the images, nearest first. A set is tight if the link that would join it to something else is
much longer than the links inside it. That asks for no scale, and so holds for sets of any size and any share of the
data. A tight set then counts as one point, and may be part of a larger one.
"""

from bisect import insort
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fastvqa.reliability.leakage.spanning_tree import Edges, Indices, spanning_tree

Labels = Sequence[Mapping[str, str]]  # for each image, its answer to each question that is asked of it

_GAP = 1.4  # how much longer the outer link must be than the inner ones, for a large set in many dimensions
_MANY_DIMENSIONS = 16  # in fewer, chance leaves wider gaps
_INNER_QUANTILE = 0.9  # of the inner links, so that a few stray frames hide no gap
_LARGE_FRACTION = 0.1  # of all images; a larger set may be a kind of image, such as chest X-rays among photos
_LARGE_COUNT = 20  # a set of no more images is never large
_MAX_DISAGREEMENT = 0.2  # among the images of one subject
_MIN_OUTSIDE = 10  # images beside a set that holds the majority; fewer are outliers, and show no gap
_JUDGED_PAIRS = 500


@dataclass
class _Component:
    images: int = 1
    links: list[int] = field(default_factory=list)  # sorted places in the tree, without those inside tight sets


def tight_links(points: Tensor, labels: Labels) -> Indices:
    """Return pairs [P, 2] of rows of `points` [N, D] that connect each tight set."""
    tree = spanning_tree(points)
    gap = _GAP ** max(1, _MANY_DIMENSIONS / points.shape[1])
    parents = list(range(len(points)))
    parts = [_Component() for _ in parents]
    found: list[int] = []
    for link, (ends, length) in enumerate(zip(tree.ends.tolist(), tree.lengths.tolist(), strict=True)):
        roots = [_root(parents, end) for end in ends]
        for part in (parts[root] for root in roots):
            if _has_gap(part, length, tree, gap) and not _is_kind(part, tree, labels):
                found += part.links
                part.links = []
        smaller, larger = sorted(roots, key=lambda root: len(parts[root].links))
        parents[smaller] = larger
        parts[larger].images += parts[smaller].images
        for inner in (*parts[smaller].links, link):
            insort(parts[larger].links, inner)
        parts[smaller].links = []
    return tree.ends[found]


def _root(parents: list[int], node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


def _has_gap(part: _Component, outer_length: float, tree: Edges, gap: float) -> bool:
    """Whether the outer link is far longer than the inner ones. The fewer those are, the wider the gap must be."""
    if part.images < 3 or not part.links:  # near_copies.py judges pairs, which chance often sets apart
        return False
    inner_length = tree.lengths[part.links[int(_INNER_QUANTILE * len(part.links))]]
    return bool(outer_length >= inner_length * gap ** (1 + 0.5 / len(part.links)))


def _is_kind(part: _Component, tree: Edges, labels: Labels) -> bool:
    """Whether a tight set is shown to be a kind of image, and no single subject."""
    total = len(tree.ends) + 1
    holds_majority = 2 * part.images > total
    if holds_majority and total - part.images < _MIN_OUTSIDE:
        return True
    if part.images <= max(_LARGE_COUNT, _LARGE_FRACTION * total):
        return False
    neighbours = tree.ends[part.links[:: 1 + len(part.links) // _JUDGED_PAIRS]]
    if _disagreement(neighbours, labels) > _MAX_DISAGREEMENT or _have_own_questions(np.unique(neighbours), labels):
        return True
    # Neighbours also agree where the task is easy. So most of the data is one subject only if any two of it agree.
    any_two = np.random.default_rng(0).permuted(neighbours, axis=0)
    return holds_majority and _disagreement(any_two, labels) > _MAX_DISAGREEMENT


def _disagreement(pairs: Indices, labels: Labels) -> float:
    """Return the fraction of differing answers among the questions that both images of a pair are asked."""
    differs = [
        labels[one][question] != labels[other][question]
        for one, other in pairs.tolist()
        for question in labels[one].keys() & labels[other].keys()
    ]
    return sum(differs) / max(1, len(differs))


def _have_own_questions(images: Indices, labels: Labels) -> bool:
    """Whether most questions about these images are asked of one alone, so that learning one answers no other."""
    counts = Counter(question for image in images.tolist() for question in labels[image])
    return 2 * sum(count == 1 for count in counts.values()) > counts.total()
