"""Joins into one cluster the questions about copies and near-copies of a picture, and those of one group."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fastvqa.data.groups import Grouping, group_of
from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore
from fastvqa.reliability.leakage.near_copies import Sketch, near_copies
from fastvqa.reliability.leakage.spanning_tree import components
from fastvqa.reliability.leakage.tight_groups import Labels, tight_links


def find_groups(
    questions: Sequence[Question], store: FeatureStore | None, near: bool = True, tight: bool = True
) -> Grouping:
    """Join copies and groups and, with `near`, near-copies. Without `tight`, search as runs of format 3 did.

    A cluster is named after the first of its members in the alphabet, so one that joins nothing keeps its side.
    """
    members = sorted({(group_of(q), q.image if store else "", q.group) for q in questions})
    names = list(dict.fromkeys(name for name, _, _ in members))
    number = {name: index for index, name in enumerate(names)}
    groups: dict[str, int] = {}  # the first cluster that has each
    originals: dict[str, tuple[int, int]] = {}  # for each distinct picture, that cluster and a row of the store
    links = []
    for name, image, group in members:
        if group:
            links.append((number[name], groups.setdefault(group, number[name])))
        if store:
            original, _ = originals.setdefault(store.content_hashes(image)[0], (number[name], store.rows[image]))
            links.append((number[name], original))
    copies = len({image for _, image, _ in members}) - len(originals) if store else 0
    certain = Grouping(_joined(names, links), copies=copies, groups=len(groups))
    if not (store and near):
        return certain

    marks = sorted(originals, key=lambda mark: originals[mark][1])
    points = Sketch.of(store, [originals[mark][1] for mark in marks]).points
    pairs = tight_links(points, _labels(questions, store, marks)) if tight else np.empty((0, 2), np.int64)
    pairs = np.concatenate([pairs, near_copies(points, components(len(points), pairs))])
    links += [(originals[marks[one]][0], originals[marks[other]][0]) for one, other in pairs.tolist()]
    set_sizes = np.bincount(components(len(points), pairs))
    alike = len(points) - len(set_sizes)
    clusters = certain._replace(joined=_joined(names, links), near=True, near_copies=alike)
    if not tight and alike > len(points) / 2 and _are_classes(clusters.apply(questions)):
        return certain
    # Sets that a group column had joined already are in no doubt.
    newly_joined = len(clusters.joined) - len(certain.joined)
    is_much = newly_joined > len(points) / 10 or (newly_joined > 0 and set_sizes.max() > max(2, len(points) / 20))
    return clusters._replace(lookalikes=alike if is_much else 0)


def _labels(questions: Sequence[Question], store: FeatureStore, marks: Sequence[str]) -> Labels:
    """For the picture of each of `marks`, its answer to each question."""
    labels: dict[str, dict[str, str]] = {mark: {} for mark in marks}
    of_image = {image: labels[store.content_hashes(image)[0]] for image in {q.image for q in questions}}
    for question in questions:
        if question.answers:
            of_image[question.image][question.text.casefold()] = (question.consensus or question.answers[0]).casefold()
    return list(labels.values())


def _joined(names: Sequence[str], links: Sequence[tuple[int, int]]) -> dict[str, str]:
    parts = components(len(names), np.array(links, dtype=np.int64).reshape(-1, 2)).tolist()
    leaders: dict[int, str] = {}
    pairs = zip(names, parts, strict=True)
    return {name: leader for name, part in pairs if (leader := leaders.setdefault(part, name)) != name}


def _are_classes(questions: Sequence[Question]) -> bool:
    """Whether nearly all questions have an answer that no other cluster has, as the photos of one product do."""
    answered = [q for q in questions if q.answers]
    homes = Counter(answer for answer, _ in {(q.answers[0], group_of(q)) for q in answered})
    return sum(homes[q.answers[0]] == 1 for q in answered) > 0.95 * len(answered)


def describe_groups(clusters: Grouping, splits: Mapping[str, Sequence[Question]]) -> list[str]:
    """How many there are, and which of them the user's own splits cut through."""
    sizes = {name: Counter(map(group_of, questions)) for name, questions in splits.items()}
    total: Counter[str] = sum(sizes.values(), Counter())
    largest = max(total.values())
    notes = [
        f"Clusters, which our cuts keep whole: {len(total):,}, after joining {clusters.copies:,} copies, "
        f"{clusters.near_copies:,} near-copies and {clusters.groups:,} groups. Questions in the largest: {largest:,}."
    ]
    notes += clusters.notes()
    if clusters.joined and not clusters.lookalikes and largest > total.total() / 4:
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
