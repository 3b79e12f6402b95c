"""A data set in memory: its splits of questions, the features of its images, and its division into train and val.

A group is a set of related questions, such as those about one image, that a split must keep together
(see `fastvqa.data.groups`).
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Protocol

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.groups import Grouping, split_by_group
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.utils.errors import InputError

MIN_VAL_QUESTIONS = 50  # about images that are not in train; fewer are too few to fit a confidence


class SplitRule(IntEnum):
    """How a run divides data into train and val. A run stores its rule, so that its val never changes."""

    # Keep together only the groups that are stored with the questions.
    AS_STORED = 0
    # If the data was prepared without a search for copies and near-copies, also keep those together.
    NEAR_COPIES = 1
    # Also keep tight groups together: sets of very similar images, such as the frames of one clip. If train overlaps
    # nearly all of val, add a part of train to val. New runs use this rule.
    TIGHT_GROUPS = 2


class GroupSearch(Protocol):
    """A search for related images, such as `fastvqa.reliability.leakage.grouping.find_groups`."""

    def __call__(self, questions: Questions, store: FeatureStore | None, *, tight: bool) -> Grouping:
        """Return the groups to merge. With `tight`, look for tight groups as well as for copies and near-copies."""


@dataclass(frozen=True)
class VQADataset:
    """The questions of each split, and the features of their images."""

    name: str
    path: str | None  # of its folder; None for the synthetic task
    fingerprint: str  # changes whenever the content does; a run recognises its data by it
    sizes: dict[str, int]  # the number of questions in each split
    answered: list[str]  # the names of the splits that have answers
    load: Callable[[str], Questions]  # returns a split's questions; `split` checks the name first
    openings: list[str]  # the opening words, such as "how many", that give a question its type
    store: FeatureStore | None  # None for data without images
    encoder: EncoderConfig | None  # what made the store's features
    # Whether near-copies were merged into the stored groups. None for older data, which was not searched at all.
    near_copies: bool | None = False
    tight_groups: bool = True  # whether the search for near-copies included tight groups
    lookalikes: int = 0  # the `Grouping.lookalikes` of that search
    find_groups: GroupSearch | None = None  # needed only for older data, whose stored groups are incomplete

    def split(self, name: str) -> Questions:
        """Return the questions of a split, with their groups as they are stored."""
        if name not in self.sizes:
            raise InputError(f"{self.name} has no split {name!r}; it has {', '.join(self.sizes)}")
        return self.load(name)

    @cached_property
    def grouping(self) -> Grouping:
        """The merges that the stored groups still need. Only data from an earlier release needs any."""
        was_never_searched = self.near_copies is None
        lacks_tight_groups = self.near_copies and not self.tight_groups
        if was_never_searched or lacks_tight_groups:
            return self._search_groups(tight=True)
        return Grouping(joined={}, near=bool(self.near_copies), lookalikes=self.lookalikes)

    def train_and_val(self, holdout: float, rule: int = SplitRule.TIGHT_GROUPS) -> tuple[Questions, Questions]:
        """Return the questions to train on, and those to calibrate on.

        Args:
            holdout: The fraction of train's groups that moves to val if there is no val split, or if train overlaps
                nearly all of it.
            rule: The run's `SplitRule`.

        Raises:
            InputError: If train or val has no answers, or if there is no val and train is a single group.
        """
        grouping = self._grouping_under(rule)
        for name in ("train", "val"):
            if name in self.sizes and name not in self.answered:
                raise InputError(f"the {name} split of {self.name} has no answers")
        train = grouping.apply(self.split("train"))

        if "val" not in self.sizes:
            val, train = split_by_group(train, holdout)
            if not train:
                raise InputError(
                    f"{self.name} has no val split, and too few training images to hold some out: its questions are "
                    "all about one image, or about copies of it, or of one group"
                )
            return train, val

        val = grouping.apply(self.split("val"))
        if rule >= SplitRule.TIGHT_GROUPS and _is_mostly_in_train(val, train):
            held_out, rest = split_by_group(train, holdout)
            # Where each group has answers of its own, holding some out would lose those and calibrate nothing.
            if _share_an_answer(held_out, rest):
                return rest, val + held_out
        return train, val

    def _grouping_under(self, rule: int) -> Grouping:
        """Return the merges that a run with this `SplitRule` makes."""
        if rule == SplitRule.TIGHT_GROUPS:
            return self.grouping
        if rule == SplitRule.NEAR_COPIES and self.near_copies is None:
            return self._search_groups(tight=False)
        return Grouping(joined={})

    def _search_groups(self, tight: bool) -> Grouping:
        """Search the images of all splits for related ones."""
        if self.find_groups is None:
            raise ValueError(f"the stored groups of {self.name} are incomplete, so it needs `find_groups`")
        questions = Questions.concatenate([self.load(name) for name in self.sizes])
        return self.find_groups(questions, self.store, tight=tight)


def _is_mostly_in_train(val: Questions, train: Questions) -> bool:
    """Return whether train's groups cover most of val, and leave too little of it to fit a confidence."""
    # Other questions have groups named after their ids, which may repeat between splits by chance.
    has_named_group = train.image.is_truthy() | train.cluster.is_truthy()
    train_groups = train.group_names.take(has_named_group).distinct()
    independent = int((~val.group_names.is_in(train_groups)).sum())
    return independent < min(MIN_VAL_QUESTIONS, len(val) / 2)


def _share_an_answer(some: Questions, others: Questions) -> bool:
    return not set(some.answers.items.distinct()).isdisjoint(others.answers.items.distinct())
