"""Finds the groups of related images in a data set, so that no split of the data separates them.

Each image, with its questions, starts as a group of its own. Groups merge where they have

- the same subject, which is a value of `Question.group`, such as a patient;
- exact copies of one image;
- near-copies, which `tight_groups` finds as whole sets, and `near_copies` as pairs.

Among many images, near-copies are searched through the approximate index of `cell_index`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fastvqa.data.columns import Column, Integers
from fastvqa.data.groups import Grouping
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.reliability.leakage.cell_index import CellIndex, Indices, needs_index, one_thread
from fastvqa.reliability.leakage.near_copies import Sketch, near_copies, probed_near_copies
from fastvqa.reliability.leakage.spanning_tree import components, probed_spanning_tree, spanning_tree
from fastvqa.reliability.leakage.tight_groups import Labels, tight_links

_NO_LINKS = np.empty((0, 2), np.int64)
_MAX_CATEGORY_GROWTH = 0.05  # the `max_growth` of `tight_links`, among many images


class _ExactMatches(NamedTuple):
    """What subjects and content hashes alone say about the groups. An original is the first of an image's copies."""

    names: list[str]  # of the groups before any merging, sorted; a group's index is its place here
    links: Indices  # [L, 2]: the indices of two groups that merge
    subject_count: int
    copy_count: int = 0
    original_rows: Indices = _NO_LINKS[:, 0]  # [O]: each original's row in the store, ascending
    original_groups: Indices = _NO_LINKS[:, 0]  # [O]: the index of each original's group
    original_of_question: Indices = _NO_LINKS[:, 0]  # [N]: the index of the original of each question's image


def find_groups(
    questions: Questions, store: FeatureStore | None, near: bool = True, tight: bool = True, approximate: bool = False
) -> Grouping:
    """Find which of the questions' groups are related, and so merge.

    A merged group takes the name of its alphabetically first member. Splits go by a hash of the name, so a group that
    merges with nothing stays in its split.

    Args:
        questions: The questions of all splits.
        store: Their images. Without it, only subjects merge groups.
        near: Whether near-copies count as related.
        tight: Whether to search for tight sets too. Without it, the search is the one that runs of format 3 used.
        approximate: Whether many images may be searched through an index. A search that must repeat what an earlier
            release found compares all pairs.
    """
    exact = _match_exactly(questions, store)
    exact_grouping = Grouping(_merge(exact.names, exact.links), copies=exact.copy_count, groups=exact.subject_count)
    if not (store and near):
        return exact_grouping

    original_count = len(exact.original_rows)
    pairs = _near_pairs(questions, store, exact, tight, approximate)
    set_sizes = np.bincount(components(original_count, pairs))
    near_copy_count = original_count - len(set_sizes)
    joined = _merge(exact.names, np.concatenate([exact.links, exact.original_groups[pairs]]))
    grouping = exact_grouping._replace(joined=joined, near=True, near_copies=near_copy_count)
    if not tight and near_copy_count > original_count / 2 and _groups_are_classes(grouping.apply(questions)):
        return exact_grouping

    # If much was merged by looks alone, the sets may be classes and not subjects, and the user is warned.
    # Sets that a group column had already merged are in no doubt, and do not count.
    merged_by_looks = len(grouping.joined) - len(exact_grouping.joined)
    are_many = merged_by_looks > original_count / 10
    is_one_large = merged_by_looks > 0 and set_sizes.max() > max(2, original_count / 20)
    if are_many or is_one_large:
        return grouping._replace(lookalikes=near_copy_count)
    return grouping


def _match_exactly(questions: Questions, store: FeatureStore | None) -> _ExactMatches:
    """Link each group to the first one that has the same subject, and to the first that has the same image."""
    names = sorted(questions.group_names.distinct())
    groups = _ranks(questions.group_names)
    has_subject = questions.group.is_truthy()
    subjects = questions.group.take(has_subject).compact()
    subject_links = _links_to_first(groups[has_subject], subjects.codes)
    if not store:
        return _ExactMatches(names, subject_links, subject_count=len(subjects.values))

    contents = questions.image.map(lambda image: store.content_hashes(image)[0])
    rows = questions.image.array(store.rows.__getitem__, np.int64)
    by_name = np.argsort(groups * len(questions) + _ranks(questions.image))  # by group, and then by image
    originals = by_name[contents.take(by_name).first_rows]  # a question about each
    originals = originals[np.argsort(rows[originals])]
    original_of_content = np.empty(len(contents.values), np.int64)
    original_of_content[contents.codes[originals]] = np.arange(len(originals))
    return _ExactMatches(
        names=names,
        links=np.concatenate([subject_links, _links_to_first(groups, contents.codes)]),
        subject_count=len(subjects.values),
        copy_count=len(questions.image.distinct()) - len(originals),
        original_rows=rows[originals],
        original_groups=groups[originals],
        original_of_question=original_of_content[contents.codes],
    )


def _ranks(column: Column[str]) -> Indices:
    """Return the place of each row's value among the column's distinct values, when those are sorted."""
    values = column.distinct()
    ranks = np.empty(len(values), np.int64)
    ranks[sorted(range(len(values)), key=values.__getitem__)] = np.arange(len(values))
    return ranks[column.compact().codes]


def _links_to_first(groups: Indices, codes: Integers) -> Indices:
    """Return links [L, 2] from each of `groups` [N] to the lowest other one that has the same one of `codes` [N]."""
    first = np.full(int(codes.max(initial=0)) + 1, groups.max(initial=0))
    np.minimum.at(first, codes, groups)
    return np.stack([groups, first[codes]], 1)[groups != first[codes]]


def _near_pairs(
    questions: Questions, store: FeatureStore, exact: _ExactMatches, tight: bool, approximate: bool
) -> Indices:
    """Return pairs [P, 2] of indices of originals that connect each set of near-copies."""
    points = Sketch.of(store, exact.original_rows.tolist()).points
    count, dimensions = points.shape
    labels = _labels(questions, exact.original_of_question)
    if approximate and tight and needs_index(count, count):
        with one_thread():
            probes = CellIndex(points).search_own_points()
            tight_pairs = tight_links(probed_spanning_tree(probes), dimensions, labels, _MAX_CATEGORY_GROWTH)
            return np.concatenate([tight_pairs, probed_near_copies(probes, components(count, tight_pairs))])
    tight_pairs = tight_links(spanning_tree(points), dimensions, labels) if tight else _NO_LINKS
    return np.concatenate([tight_pairs, near_copies(points, components(count, tight_pairs))])


def _labels(questions: Questions, original_of_question: Indices) -> Labels:
    """Return the function that gives the answer to each question about an original, or about a copy of it."""
    by_original = np.argsort(original_of_question, kind="stable")
    starts = np.r_[0, np.bincount(original_of_question).cumsum()]

    @cache
    def labels_of(original: int) -> dict[str, str]:
        labels = {}
        for row in by_original[starts[original] : starts[original + 1]].tolist():
            if answers := questions.answers[row]:
                labels[questions.text[row].casefold()] = (questions.consensus[row] or answers[0]).casefold()
        return labels

    return labels_of


def _merge(names: Sequence[str], links: Indices) -> dict[str, str]:
    """Map each linked group's name to the first name in its connected component, unless it is that first one."""
    merges = _links_to_first(np.arange(len(names)), components(len(names), links))
    return {names[group]: names[first] for group, first in merges.tolist()}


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
        f"Groups of related images: {len(sizes):,}. They join exact copies ({grouping.copies:,}), "
        f"near-copies ({grouping.near_copies:,}) and the images of named subjects ({grouping.groups:,}). "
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
