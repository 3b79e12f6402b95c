"""The leakage check: finds the questions that overlap what a run was trained on, or what it made its choices on.

A model is right far more often on what it has seen, so such questions would make its confidence and its risk
guarantee too optimistic. Two kinds of overlap with training are told apart:

- A repeated question was itself trained on. It is never used.
- An overlapping group has an image or a subject of training, or an image that closely resembles one. A group is a set
  of questions about related images, and a subject is a value of the user's group column, such as a patient.

Val is divided by group into a selection split, which makes choices such as the epoch, and a risk-calibration split,
which tests the guarantee. A group that once made a choice must never test, so the check keeps each in its split.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.dataset import MIN_VAL_QUESTIONS, VQADataset
from fastvqa.data.groups import group_indices
from fastvqa.data.hashes import group_content_hashes, text_and_answer_hashes
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.reliability.leakage.fingerprints import Fingerprints, TrainingFingerprints, one_for_each_image
from fastvqa.reliability.val_split import pin_to_splits, selection_mask
from fastvqa.utils.errors import InputError

_MIN_GROUPS = 30  # that even a flawless model needs in val, to guarantee a risk of 0.1

# Warnings that the check may have found too much overlap, or too little.
_BY_SUBJECT_ALONE = (
    "Some of val's questions share only a group's name with training, and no image. If they are other subjects, "
    "rename the groups."
)
_BY_RESEMBLANCE = (
    "Some of val's images count as trained on only because of how closely they resemble training images. Prepare with "
    "a group column if subjects recur, or with --no-near-copies if they do not."
)
_RESEMBLANCE_UNCHECKED = (
    "Images that look alike count as unrelated here. If val shows subjects of training again, its figures and its "
    "risk guarantee hold for those subjects, and not for new ones."
)
_UNCHECKED = "The run's training data is gone, so nothing checks that these questions are new to the model."
_OTHER_KEY = (
    "Val's patients or groups were hashed under another key than training's, so one that is in both can be recognised "
    "only by its images. If any may be in both, use a copy of training's patients.key, and prepare DICOM files again."
)


class CheckedVal(NamedTuple):
    """The part of a val that may calibrate a run, and what the leakage check found."""

    questions: Questions
    overlapping_groups: set[str]  # the groups among `questions` that overlap training; they must test no threshold
    repeated_count: int  # of val's questions, those that were trained on
    overlapping_count: int  # of its other questions, those in a group that overlaps training
    group_count: int  # the groups among those other questions, overlapping or not
    warnings: Sequence[str] = ()

    @property
    def independent_count(self) -> int:
        """The number of groups among `questions` that do not overlap training."""
        return len(_groups(self.questions) - self.overlapping_groups)

    def notes(self, fits_confidence: bool = True) -> list[str]:
        """Return what the user should know: what was left out, whether enough remains, and the warnings.

        Without `fits_confidence`, val serves only the risk guarantee, since cross-validation fits the confidence.
        """
        notes = []
        if self.repeated_count:
            notes.append(
                f"{self.repeated_count:,} of val's questions were trained on, and are left out of calibration."
            )
        if self.overlapping_count:
            if self.overlapping_groups:
                use = "Too few others exist, so they help to fit the confidence, but test no risk threshold."
            else:
                use = "They are left out of calibration."
            notes.append(f"{self.overlapping_count:,} of val's questions are about trained images or groups. {use}")

        # If resemblance may be all that made val too small, its own warning gives the better advice.
        may_be_large_enough = _BY_RESEMBLANCE in self.warnings and self.group_count >= _MIN_GROUPS
        if self.independent_count < _MIN_GROUPS and not may_be_large_enough:
            purposes = "a sound confidence or a low risk" if fits_confidence else "a low risk"
            notes.append(
                f"Val is too small for {purposes}: it has only {self.independent_count} "
                "independent images. Label a few hundred that no run has trained on, as a val split or for "
                "`python -m fastvqa.calibrate`."
            )
        return [*notes, *self.warnings]


class _Matches(NamedTuple):
    """The names of the groups that share something with a set of fingerprints."""

    by_image: set[str]
    by_subject: set[str]

    @property
    def by_either(self) -> set[str]:
        return self.by_image | self.by_subject


@dataclass
class LeakageCheck:
    """Compares questions of `data` with a run's training fingerprints."""

    data: VQADataset
    store: FeatureStore | None  # the data's images, or None if the model sees no images
    fingerprints: TrainingFingerprints | None  # None if they can no longer be known
    holds_all_training_data: bool  # whether `data` holds all that the weights were trained on

    def for_calibration(self, val: Questions) -> CheckedVal:
        """Return the part of `val` that may calibrate the run, with each group in the split that it had before.

        Groups that overlap training are left out, unless too few questions would remain.

        Raises:
            InputError: If every question was trained on.
        """
        val = self.data.grouping.apply(val)
        is_repeated = self._is_repeated(val)
        if is_repeated.all():
            raise InputError(
                f"the model has trained, or would train, on all {len(val):,} of the questions that are to calibrate "
                "it, so they cannot show how often it is right; give it new ones"
            )
        overlapping, warnings = self._overlapping_groups(val)
        new = val[~is_repeated]
        independent = _outside(new, overlapping)
        has_enough = len(independent) >= min(MIN_VAL_QUESTIONS, len(new))
        usable = independent if has_enough else new

        pinned = pin_to_splits(usable, self._earlier_splits(usable))  # which may rename groups
        overlaps = usable.group_names.is_in(overlapping)
        return CheckedVal(
            questions=pinned,
            overlapping_groups=_groups(pinned[overlaps]),
            repeated_count=int(is_repeated.sum()),
            overlapping_count=len(new) - len(independent),
            group_count=len(_groups(new)),
            warnings=warnings,
        )

    def fingerprints_after(self, val: CheckedVal) -> TrainingFingerprints | None:
        """Return the fingerprints that the run has once it is calibrated on `val`."""
        if self.fingerprints is None:
            return None
        is_selection = selection_mask(val.questions)
        return self.fingerprints.with_val(val.questions, is_selection, self.store, self.data.grouping.near)

    def count_overlapping(self, questions: Questions) -> int | None:
        """Count the questions that are repeated or in an overlapping group. Returns None if that cannot be known."""
        if self.fingerprints is None:
            return None
        return int(self.overlaps(questions).sum())

    def overlaps(self, questions: Questions) -> NDArray[np.bool_]:
        """Return whether each question is known to be repeated, or in an overlapping group."""
        questions = self.data.grouping.apply(questions)
        overlapping, _ = self._overlapping_groups(questions)
        return self._is_repeated(questions) | questions.group_names.is_in(overlapping)

    def _is_repeated(self, questions: Questions) -> NDArray[np.bool_]:
        """Return whether each question was itself trained on."""
        if self.fingerprints is None:
            return np.zeros(len(questions), bool)
        trained = self.fingerprints.trained
        has_image = questions.image.is_truthy()
        same_image_and_words = trained.identify(questions, self.store).repeats_question(trained.identities) & has_image
        if self.store:
            return same_image_and_words
        # Without the images themselves, their names are all there is. A new name shows that a question is new only
        # within the data that gave the names. Elsewhere, the same words with the same answers count as a repeat.
        same_words_and_answers = np.isin(text_and_answer_hashes(questions), trained.texts)
        name_is_conclusive = has_image & self.holds_all_training_data
        return same_image_and_words | (same_words_and_answers & ~name_is_conclusive)

    def _overlapping_groups(self, questions: Questions) -> tuple[set[str], list[str]]:
        """Return the questions' groups that overlap training, and the warnings about that finding."""
        if self.fingerprints is None:
            return set(), [_UNCHECKED]
        trained = self.fingerprints.trained
        matches = self._matches(questions, trained)
        resembling = self._resembling(_outside(questions, matches.by_either), trained)

        warnings = []
        if matches.by_subject - matches.by_image:
            warnings.append(_BY_SUBJECT_ALONE)
        if trained.cannot_compare_names(questions, self.store):
            warnings.append(_OTHER_KEY)
        if resembling:
            warnings.append(_BY_RESEMBLANCE)
        has_prepared_images = self.store and self.data.path  # and not the built-in synthetic task's
        if has_prepared_images and not self._can_check_resemblance(trained):
            warnings.append(_RESEMBLANCE_UNCHECKED)
        return matches.by_either | resembling, warnings

    def _earlier_splits(self, val: Questions) -> dict[str, bool]:
        """Return, for each group that an earlier val had under any name, whether it was in the selection split."""
        if self.fingerprints is None or not self.fingerprints.knows_val:
            return {}
        selection = self.fingerprints.selection
        risk_calibration = self.fingerprints.risk_calibration
        selected = self._matches(val, selection).by_either
        tested = self._matches(val, risk_calibration).by_either
        if self.store is None:
            # Without images, a renamed group is recognised by the words and answers of its questions.
            contents = group_content_hashes(val)
            selected |= _groups(val[np.isin(contents, selection.texts)]) - tested
            tested |= _groups(val[np.isin(contents, risk_calibration.texts)])
        selected |= self._resembling(_outside(val, selected | tested), selection)
        # A group that matches both splits has made choices, so the selection split wins.
        return dict.fromkeys(tested, False) | dict.fromkeys(selected, True)

    def _matches(self, questions: Questions, known: Fingerprints) -> _Matches:
        """Find the questions' groups that share an image or a subject with `known`.

        A group may span several splits of the data, and a match by any of its members counts.
        """
        groups = _groups(questions)
        splits = [self.data.grouping.apply(self.data.split(name)) for name in self.data.sizes]
        members = Questions.concatenate([split[split.group_names.is_in(groups)] for split in splits])
        has_known_image = known.identify(members, self.store).repeats_image(known.identities)
        return _Matches(
            by_image=_groups(members[has_known_image]),
            by_subject=_groups(members[known.has_subjects_of(members)]),
        )

    def _can_check_resemblance(self, known: Fingerprints) -> bool:
        """Return whether near-copies count in this data, and its features can be compared with those of `known`."""
        if not (self.store and known.sketch and self.data.grouping.near):
            return False
        return len(known.sketch.centre) == self.store.width

    def _resembling(self, questions: Questions, known: Fingerprints) -> set[str]:
        """Return the questions' groups in which an image closely resembles one of `known`."""
        if not self._can_check_resemblance(known):
            return set()
        assert self.store and known.sketch
        one_per_image, rows = one_for_each_image(questions, self.store)
        is_alike = known.sketch.resembles(self.store, rows, group_indices(one_per_image))
        return _groups(one_per_image[np.array(is_alike, bool)])


def _groups(questions: Questions) -> set[str]:
    """Return the names of the questions' groups."""
    return set(questions.group_names.distinct())


def _outside(questions: Questions, groups: set[str]) -> Questions:
    """Return the questions that are in none of these groups."""
    return questions[~questions.group_names.is_in(groups)]
