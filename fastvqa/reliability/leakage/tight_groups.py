"""Finds tight sets: images that lie far closer to each other than to any other image, such as the frames of a clip.

Single-linkage clustering joins the images along their minimum spanning tree, the shortest link first. A set is tight
if the link that would join it to something else is much longer than the links inside it. That needs no absolute scale,
and so holds for sets of any size. A tight set then counts as one point, and may become part of a larger one.

A large tight set may be a whole category of image, such as the chest X-rays among photos, and not one subject. The
images' answers tell the two apart.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from fastvqa.reliability.leakage.cell_index import Indices
from fastvqa.reliability.leakage.spanning_tree import Edges

Labels = Callable[[int], Mapping[str, str]]  # given an image, the answer to each question that is asked about it

_GAP = 1.4  # how many times longer the outer link must be than the inner ones, for a large set in many dimensions
_MANY_DIMENSIONS = 16  # in fewer, chance leaves wider gaps, and so a wider one is required
_INNER_QUANTILE = 0.9  # of the inner links' lengths, so that a few stray frames hide no gap

# A set may be a category only if it has more than this fraction of all images, and more than this number.
_LARGE_FRACTION = 0.1
_LARGE_COUNT = 20
_MIN_OUTSIDE = 10  # images outside a set that holds the majority; fewer are outliers, and show no gap
_MAX_DISAGREEMENT = 0.2  # among the answers about one subject
_MAX_COMPARED_PAIRS = 500


class _Component:
    """Images that have been joined so far, with the links between them that lie inside no tight set.

    A link is the index of an edge of the tree, so a higher one is longer. The links are kept in two heaps, which meet
    at `_INNER_QUANTILE`.
    """

    __slots__ = ("category_size", "image_count", "long_links", "negated_short_links")

    def __init__(self) -> None:
        self.image_count = 1
        self.category_size = 0  # its number of images when it was last judged to be a category
        self.long_links: list[int] = []  # the first is the link at the quantile
        self.negated_short_links: list[int] = []

    def link_count(self) -> int:
        return len(self.long_links) + len(self.negated_short_links)

    def links(self) -> list[int]:
        """Return the links, in no order."""
        return self.long_links + [-link for link in self.negated_short_links]

    def add(self, link: int) -> None:
        short = self.negated_short_links
        if len(short) < int(_INNER_QUANTILE * (self.link_count() + 1)):
            heapq.heappush(short, -heapq.heappushpop(self.long_links, link))
        else:
            heapq.heappush(self.long_links, -heapq.heappushpop(short, -link))

    def drop_links(self) -> list[int]:
        """Remove the links, and return them."""
        links = self.links()
        self.long_links = []
        self.negated_short_links = []
        return links


def tight_links(tree: Edges, dimensions: int, labels: Labels, max_growth: float = 0) -> Indices:
    """Return pairs [P, 2] of points that connect each tight set that seems to be one subject.

    Args:
        tree: The points' minimum spanning tree.
        dimensions: The number of each point's coordinates.
        labels: The answers about each point's image.
        max_growth: The fraction by which a category may grow before it is judged again. Judging it after every single
            image would take a time that grows with the square of its size.
    """
    gap = _GAP ** max(1, _MANY_DIMENSIONS / dimensions)
    lengths = tree.lengths.tolist()
    parents = list(range(len(lengths) + 1))  # a union-find forest
    component_at: dict[int, _Component] = {}  # by its root; a single image has none
    found: list[int] = []

    def judge(component: _Component, outer_length: float) -> None:
        is_known_category = component.image_count <= component.category_size * (1 + max_growth)
        if is_known_category or not _is_tight(component, outer_length, lengths, gap):
            return
        if _is_category(component, tree, labels):
            component.category_size = component.image_count
        else:
            found.extend(sorted(component.drop_links()))

    for link, (one, other) in enumerate(zip(*tree.ends.T.tolist(), strict=True)):
        # This link is the shortest way out of both components that it joins, so now is the time to judge them.
        root = _root(parents, one)
        other_root = _root(parents, other)
        parts = [component_at.pop(key) for key in (root, other_root) if key in component_at]
        for part in parts:
            judge(part, lengths[link])
        parents[other_root] = root
        component_at[root] = _joined(parts, link)
    return tree.ends[found]


def _root(parents: list[int], node: int) -> int:
    """Return the root of a node in a union-find forest, and shorten the path to it on the way."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


def _joined(parts: list[_Component], link: int) -> _Component:
    """Join two components by a link, and return the one that took in the other. `parts` leaves out single images."""
    if len(parts) == 2:
        smaller, joined = sorted(parts, key=_Component.link_count)
        joined.image_count += smaller.image_count
        for moved in smaller.links():
            joined.add(moved)
    else:
        joined = parts[0] if parts else _Component()
        joined.image_count += 1
    joined.add(link)
    return joined


def _is_tight(component: _Component, outer_length: float, lengths: list[float], gap: float) -> bool:
    """Return whether the outer link is far longer than the inner ones. The fewer those are, the longer it must be."""
    if component.image_count < 3:  # chance often sets a pair apart, so `near_copies` judges pairs
        return False
    inner_length = lengths[component.long_links[0]]
    required_ratio = gap ** (1 + 0.5 / component.link_count())
    return bool(outer_length >= inner_length * required_ratio)


def _is_category(component: _Component, tree: Edges, labels: Labels) -> bool:
    """Return whether a tight set is evidently a category of image, and not a single subject."""
    total = len(tree.ends) + 1
    holds_majority = 2 * component.image_count > total
    if holds_majority and total - component.image_count < _MIN_OUTSIDE:
        return True
    if component.image_count <= max(_LARGE_COUNT, _LARGE_FRACTION * total):
        return False

    stride = 1 + component.link_count() // _MAX_COMPARED_PAIRS
    neighbours = tree.ends[np.sort(component.links())[::stride]]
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
        for question in labels(one).keys() & labels(other).keys():
            differs.append(labels(one)[question] != labels(other)[question])
    return sum(differs) / max(1, len(differs))


def _have_distinct_questions(images: Indices, labels: Labels) -> bool:
    """Return whether most questions about these images are asked only once, so that learning one answers no other."""
    counts = Counter(question for image in images.tolist() for question in labels(image))
    asked_once = sum(count == 1 for count in counts.values())
    return 2 * asked_once > counts.total()
