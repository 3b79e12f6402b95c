"""Finds tight sets: images that lie far closer to each other than to any other image, such as the frames of a clip.

Single-linkage clustering joins the images along their minimum spanning tree, the shortest link first. A set is tight
if the link that would join it to something else is much longer than the links inside it. That needs no absolute scale,
and so holds for sets of any size. A tight set then counts as one point, and may become part of a larger one.

A large tight set may be a whole category of image, such as the chest X-rays among photos, and not one subject. The
images' answers tell the two apart.
"""

from bisect import insort
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fastvqa.reliability.leakage.spanning_tree import Edges, Indices, spanning_tree

Labels = Sequence[Mapping[str, str]]  # for each image, the answer to each question that is asked about it

_GAP = 1.4  # how many times longer the outer link must be than the inner ones, for a large set in many dimensions
_MANY_DIMENSIONS = 16  # in fewer, chance leaves wider gaps, and so a wider one is required
_INNER_QUANTILE = 0.9  # of the inner links' lengths, so that a few stray frames hide no gap

# A set may be a category only if it has more than this fraction of all images, and more than this number.
_LARGE_FRACTION = 0.1
_LARGE_COUNT = 20
_MIN_OUTSIDE = 10  # images outside a set that holds the majority; fewer are outliers, and show no gap
_MAX_DISAGREEMENT = 0.2  # among the answers about one subject
_MAX_COMPARED_PAIRS = 500


@dataclass
class _Component:
    """Images that have been joined so far."""

    image_count: int = 1
    # The indices of its edges in the tree, and so by rising length. Edges inside a tight set are left out.
    links: list[int] = field(default_factory=list)


def tight_links(points: Tensor, labels: Labels) -> Indices:
    """Return pairs [P, 2] of rows of `points` [N, D] that connect each tight set that seems to be one subject."""
    tree = spanning_tree(points)
    gap = _GAP ** max(1, _MANY_DIMENSIONS / points.shape[1])
    parents = list(range(len(points)))  # a union-find forest
    component_at = [_Component() for _ in parents]  # valid at its roots
    found: list[int] = []
    for link, (ends, length) in enumerate(zip(tree.ends.tolist(), tree.lengths.tolist(), strict=True)):
        # This link is the shortest way out of both components that it joins, so now is the time to judge them.
        roots = [_root(parents, end) for end in ends]
        for root in roots:
            component = component_at[root]
            if _is_tight(component, length, tree, gap) and not _is_category(component, tree, labels):
                found += component.links
                component.links = []

        smaller, larger = sorted(roots, key=lambda root: len(component_at[root].links))
        parents[smaller] = larger
        _absorb(component_at[larger], component_at[smaller], link)
    return tree.ends[found]


def _root(parents: list[int], node: int) -> int:
    """Return the root of a node in a union-find forest, and shorten the path to it on the way."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


def _absorb(component: _Component, other: _Component, link: int) -> None:
    """Move the images and links of `other` into `component`, together with the `link` that joins the two."""
    component.image_count += other.image_count
    for added in (*other.links, link):
        insort(component.links, added)
    other.links = []


def _is_tight(component: _Component, outer_length: float, tree: Edges, gap: float) -> bool:
    """Return whether the outer link is far longer than the inner ones. The fewer those are, the longer it must be."""
    links = component.links
    if component.image_count < 3 or not links:  # chance often sets a pair apart, so `near_copies` judges pairs
        return False
    inner_length = tree.lengths[links[int(_INNER_QUANTILE * len(links))]]
    required_ratio = gap ** (1 + 0.5 / len(links))
    return bool(outer_length >= inner_length * required_ratio)


def _is_category(component: _Component, tree: Edges, labels: Labels) -> bool:
    """Return whether a tight set is evidently a category of image, and not a single subject."""
    total = len(tree.ends) + 1
    holds_majority = 2 * component.image_count > total
    if holds_majority and total - component.image_count < _MIN_OUTSIDE:
        return True
    if component.image_count <= max(_LARGE_COUNT, _LARGE_FRACTION * total):
        return False

    stride = 1 + len(component.links) // _MAX_COMPARED_PAIRS
    neighbours = tree.ends[component.links[::stride]]
    if _disagreement(neighbours, labels) > _MAX_DISAGREEMENT:
        return True
    if _have_distinct_questions(np.unique(neighbours), labels):
        return True
    # Neighbours also agree where the task is easy. So most of the data is one subject only if random pairs agree too.
    random_pairs = np.random.default_rng(0).permuted(neighbours, axis=0)
    return holds_majority and _disagreement(random_pairs, labels) > _MAX_DISAGREEMENT


def _disagreement(pairs: Indices, labels: Labels) -> float:
    """Return the fraction of differing answers, among the questions that are asked about both images of a pair."""
    differs = []
    for one, other in pairs.tolist():
        for question in labels[one].keys() & labels[other].keys():
            differs.append(labels[one][question] != labels[other][question])
    return sum(differs) / max(1, len(differs))


def _have_distinct_questions(images: Indices, labels: Labels) -> bool:
    """Return whether most questions about these images are asked only once, so that learning one answers no other."""
    counts = Counter(question for image in images.tolist() for question in labels[image])
    asked_once = sum(count == 1 for count in counts.values())
    return 2 * asked_once > counts.total()
