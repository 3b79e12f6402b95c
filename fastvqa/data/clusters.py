"""Joins into one cluster the questions about copies and near-copies of a picture, and those of one group."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fastvqa.data.identity import cluster_of
from fastvqa.data.near_copies import near_copies
from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore


class Clusters(NamedTuple):
    joined: Mapping[str, str]  # from a cluster's name to that of the larger one which it became part of
    near: bool = False  # whether near-copies count as related
    copies: int = 0  # pictures that repeat another
    near_copies: int = 0
    groups: int = 0
    lookalikes: int = 0  # near-copies that were left apart, since they are what the answers name

    def applied(self, questions: Sequence[Question]) -> list[Question]:
        return [q._replace(cluster=name) if (name := self.joined.get(cluster_of(q))) else q for q in questions]


def find_clusters(questions: Sequence[Question], store: FeatureStore | None, near: bool = True) -> Clusters:
    """A cluster is named after the first of its members in the alphabet, so one that joins nothing keeps its side."""
    members = sorted({(cluster_of(q), q.image if store else "", q.group) for q in questions})
    names = list(dict.fromkeys(name for name, _, _ in members))
    number = {name: index for index, name in enumerate(names)}
    groups: dict[str, int] = {}  # the first cluster that has each
    originals: dict[str, tuple[int, int]] = {}  # for each distinct picture, that cluster and a row of the store
    links = []
    for name, image, group in members:
        if group:
            links.append((number[name], groups.setdefault(group, number[name])))
        if store:
            original, _ = originals.setdefault(store.marks(image)[0], (number[name], store.rows[image]))
            links.append((number[name], original))
    copies = len({image for _, image, _ in members}) - len(originals) if store else 0
    certain = Clusters(_joined(names, links), copies=copies, groups=len(groups))
    if not (store and near):
        return certain
    distinct = sorted(originals.values(), key=lambda pair: pair[1])
    pairs = near_copies(store, [row for _, row in distinct])
    links += [(distinct[one][0], distinct[other][0]) for one, other in pairs]
    clusters = certain._replace(joined=_joined(names, links), near=True, near_copies=len(pairs))
    if len(pairs) > len(distinct) / 2 and _are_classes(clusters.applied(questions)):
        return certain._replace(lookalikes=len(pairs))
    return clusters


def _joined(names: Sequence[str], links: Sequence[tuple[int, int]]) -> dict[str, str]:
    ends = np.array(links, dtype=np.int64).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(links)), tuple(ends)), shape=(len(names), len(names)))
    leaders: dict[int, str] = {}
    components = zip(names, connected_components(graph, directed=False)[1].tolist(), strict=True)
    return {name: leader for name, part in components if (leader := leaders.setdefault(part, name)) != name}


def _are_classes(questions: Sequence[Question]) -> bool:
    """Whether nearly all questions have an answer that no other cluster has, as the photos of one product or sign do.

    Nothing could then be said of a new cluster, so the task must be to know these ones again.
    """
    answered = [q for q in questions if q.answers]
    homes = Counter(answer for answer, _ in {(q.answers[0], cluster_of(q)) for q in answered})
    return sum(homes[q.answers[0]] == 1 for q in answered) > 0.95 * len(answered)


def describe_clusters(clusters: Clusters, splits: Mapping[str, Sequence[Question]]) -> list[str]:
    """How many there are, and which of them the user's own splits cut through."""
    sizes = {name: Counter(map(cluster_of, questions)) for name, questions in splits.items()}
    total: Counter[str] = sum(sizes.values(), Counter())
    largest = max(total.values())
    notes = [
        f"Clusters, which our cuts keep whole: {len(total):,}, after joining {clusters.copies:,} copies, "
        f"{clusters.near_copies:,} near-copies and {clusters.groups:,} groups. Questions in the largest: {largest:,}."
    ]
    if clusters.lookalikes:
        notes.append(
            f"{clusters.lookalikes:,} pictures look like others, and each such set has an answer of its own. So they "
            "count as classes, and are not joined. If each set is one subject, name it with --column group=NAME."
        )
    elif clusters.near_copies > len(total) or (clusters.joined and largest > total.total() / 4):
        notes.append("If those are not really related, prepare again with --column group= or --no-near-copies.")
    for earlier in ("train", "val"):
        for name, split in sizes.items():
            shared = split.keys() & sizes.get(earlier, {}).keys()
            if shared and name not in ("train", earlier):
                questions = sum(split[cluster] for cluster in shared)
                notes.append(
                    f"{name} has {questions:,} questions in {len(shared):,} clusters that are in {earlier} too."
                )
    return notes
