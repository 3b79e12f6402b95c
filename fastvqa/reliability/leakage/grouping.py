"""Finds the groups of related images in a data set, so that no split of the data separates them.

Each image, with its questions, starts as a group of its own. Groups merge where they have

- the same subject, which is a value of `Question.group`, such as a patient;
- exact copies of one image;
- near-copies, which `tight_groups` finds as whole sets, and `near_copies` as pairs.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastvqa.data.columns import Column
from fastvqa.data.groups import Grouping
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.reliability.leakage.near_copies import Sketch, near_copies
from fastvqa.reliability.leakage.spanning_tree import Indices, components
from fastvqa.reliability.leakage.tight_groups import Labels, tight_links

_Link = tuple[int, int]  # the indices of two groups that merge


class _Original(NamedTuple):
    """The first of the copies of an image."""

    content_hash: str
    group: int  # its group's index
    row: int  # in the store


class _ExactMatches(NamedTuple):
    """What subjects and content hashes alone say about the groups."""

    names: list[str]  # of the groups before any merging, sorted; a group's index is its place here
    links: list[_Link]
    originals: list[_Original]  # one for each distinct image, by row
    copy_count: int
    subject_count: int


def find_groups(questions: Questions, store: FeatureStore | None, near: bool = True, tight: bool = True) -> Grouping:
    """Find which of the questions' groups are related, and so merge.

    A merged group takes the name of its alphabetically first member. Splits go by a hash of the name, so a group that
    merges with nothing stays in its split.

    Args:
        questions: The questions of all splits.
        store: Their images. Without it, only subjects merge groups.
        near: Whether near-copies count as related.
        tight: Whether to search for tight sets too. Without it, the search is the one that runs of format 3 used.
    """
    exact = _match_exactly(questions, store)
    exact_grouping = Grouping(_merge(exact.names, exact.links), copies=exact.copy_count, groups=exact.subject_count)
    if not (store and near):
        return exact_grouping

    originals = exact.originals
    pairs = _near_pairs(questions, store, originals, tight)
    near_links = [(originals[one].group, originals[other].group) for one, other in pairs.tolist()]
    set_sizes = np.bincount(components(len(originals), pairs))
    near_copy_count = len(originals) - len(set_sizes)
    joined = _merge(exact.names, exact.links + near_links)
    grouping = exact_grouping._replace(joined=joined, near=True, near_copies=near_copy_count)
    if not tight and near_copy_count > len(originals) / 2 and _groups_are_classes(grouping.apply(questions)):
        return exact_grouping

    # If much was merged by looks alone, the sets may be classes and not subjects, and the user is warned.
    # Sets that a group column had already merged are in no doubt, and do not count.
    merged_by_looks = len(grouping.joined) - len(exact_grouping.joined)
    are_many = merged_by_looks > len(originals) / 10
    is_one_large = merged_by_looks > 0 and set_sizes.max() > max(2, len(originals) / 20)
    if are_many or is_one_large:
        return grouping._replace(lookalikes=near_copy_count)
    return grouping


def _match_exactly(questions: Questions, store: FeatureStore | None) -> _ExactMatches:
    """Link each group to the first one that has the same subject, and to the first that has the same image."""
    members = sorted(set(zip(questions.group_names, questions.image, questions.group, strict=True)))
    names = sorted({name for name, _, _ in members})
    index_of = {name: index for index, name in enumerate(names)}
    first_with_subject: dict[str, int] = {}
    originals: dict[str, _Original] = {}  # by content hash
    links = []
    for name, image, subject in members:
        group = index_of[name]
        if subject:
            links.append((group, first_with_subject.setdefault(subject, group)))
        if store:
            content_hash, _ = store.content_hashes(image)
            original = originals.setdefault(content_hash, _Original(content_hash, group, store.rows[image]))
            links.append((group, original.group))

    copy_count = 0
    if store:
        copy_count = len(questions.image.distinct()) - len(originals)
    by_row = sorted(originals.values(), key=lambda original: original.row)
    return _ExactMatches(names, links, by_row, copy_count, subject_count=len(first_with_subject))


def _near_pairs(questions: Questions, store: FeatureStore, originals: Sequence[_Original], tight: bool) -> Indices:
    """Return pairs [P, 2] of indices into `originals` that connect each set of near-copies."""
    points = Sketch.of(store, [original.row for original in originals]).points
    tight_pairs = np.empty((0, 2), np.int64)
    if tight:
        tight_pairs = tight_links(points, _labels(questions, store, originals))
    tight_sets = components(len(points), tight_pairs)
    return np.concatenate([tight_pairs, near_copies(points, tight_sets)])


def _labels(questions: Questions, store: FeatureStore, originals: Sequence[_Original]) -> Labels:
    """Return, for each of `originals`, the answer to each question that is asked about it or about a copy of it."""
    hash_of = {image: store.content_hashes(image)[0] for image in questions.image.distinct()}
    labels: dict[str, dict[str, str]] = {original.content_hash: {} for original in originals}
    for question in questions:
        if question.answers:
            answer = question.consensus or question.answers[0]
            labels[hash_of[question.image]][question.text.casefold()] = answer.casefold()
    return list(labels.values())


def _merge(names: Sequence[str], links: Sequence[_Link]) -> dict[str, str]:
    """Map each linked group's name to the first name in its connected component, unless it is that first one."""
    component_of = components(len(names), np.array(links, dtype=np.int64).reshape(-1, 2)).tolist()
    first_names: dict[int, str] = {}
    joined = {}
    for name, component in zip(names, component_of, strict=True):
        first_name = first_names.setdefault(component, name)
        if first_name != name:
            joined[name] = first_name
    return joined


def _groups_are_classes(questions: Questions) -> bool:
    """Return whether nearly all questions have an answer that no other group has, as the photos of one product do."""
    labelled = questions[questions.answers.lengths > 0]
    first_answers = labelled.answers.truncate(1).items
    answers_in_groups = Column.pairs(first_answers, labelled.group_names).distinct()
    group_counts = Counter(answer for answer, _ in answers_in_groups)
    exclusive_count = int(first_answers.array(lambda answer: group_counts[answer] == 1, bool).sum())
    return exclusive_count > 0.95 * len(labelled)


def describe_groups(grouping: Grouping, splits: Mapping[str, Questions]) -> list[str]:
    """Return notes for the user: how many groups there are, and which of them the user's own splits divide.

    `grouping` must already have been applied to the questions.
    """
    sizes_by_split = {name: Counter(questions.group_names.counts()) for name, questions in splits.items()}
    sizes: Counter[str] = sum(sizes_by_split.values(), Counter())
    largest = max(sizes.values())
    notes = [
        f"Groups of related images: {len(sizes):,}, after merging {grouping.copies:,} copies, "
        f"{grouping.near_copies:,} near-copies and the images of {grouping.groups:,} subjects. "
        f"Questions in the largest: {largest:,}. A split that fastvqa makes never divides a group.",
        *grouping.notes(),
    ]
    is_largest_suspect = grouping.joined and largest > sizes.total() / 4
    if is_largest_suspect and not grouping.lookalikes:  # which have a warning of their own
        notes.append(
            "If the images of the largest group are not really related, prepare again with --column group= or "
            "--no-near-copies."
        )

    for earlier in ("train", "val"):
        earlier_groups = sizes_by_split.get(earlier, {}).keys()
        for name, split_sizes in sizes_by_split.items():
            shared = split_sizes.keys() & earlier_groups
            if shared and name not in ("train", earlier):
                count = sum(split_sizes[group] for group in shared)
                notes.append(f"{name} has {count:,} questions in {len(shared):,} groups that are in {earlier} too.")
    return notes
