"""The leakage check: which questions overlap what shaped a run, and so which may fit its confidence and test it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.dataset import MIN_VAL_QUESTIONS, VQADataset
from fastvqa.data.groups import group_indices, group_of
from fastvqa.data.hashes import group_content_hashes, text_and_answer_hashes
from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore
from fastvqa.reliability.leakage.fingerprints import Fingerprints, TrainingFingerprints
from fastvqa.reliability.val_split import pin_to_splits, selection_mask
from fastvqa.utils.errors import InputError

_ENOUGH_CLUSTERS = 30  # for even a flawless model to promise a risk of 0.1
_BY_GROUP_ALONE = "Some share only a group's name with training. If they are other subjects, rename the groups."
_BY_LIKENESS = (
    "Some are related only by how closely they resemble trained pictures. Prepare with a group column if subjects "
    "recur, or with --no-near-copies if they do not."
)
_NO_LIKENESS = (
    "Pictures that look alike count as unrelated here. If val shows trained subjects again, its figures and its "
    "promise hold for those subjects, and not for new ones."
)
_UNCHECKED = "The run's training data is gone, so nothing checks that these questions are new to the model."
_OTHER_KEY = (
    "Val's patients or groups were hashed under another key than training's, so one that is in both is known only by "
    "its pictures. If any may be, use a copy of training's patients.key, and prepare DICOM files again."
)


class CheckedVal(NamedTuple):
    questions: list[Question]  # that may be used
    overlapping_groups: set[str]  # those of their clusters that training has seen, which test no threshold
    repeated: int  # questions that were trained on, and are left out
    related: int  # new questions about a trained picture or group
    offered: int  # clusters of new questions, related or not
    doubts: Sequence[str] = ()  # how pictures may have been wrongly related, or not, and the cure

    def notes(self) -> list[str]:
        notes = []
        if self.repeated:
            notes.append(f"{self.repeated:,} of val's questions were trained on, and are left out of calibration.")
        if self.related:
            use = "They are left out of calibration"
            if self.overlapping_groups:
                use = "Too few others exist, so they help to fit the confidence; they test no risk"
            notes.append(f"{self.related:,} of val's questions are about trained pictures or groups. {use}.")
        clusters = len(set(map(group_of, self.questions)) - self.overlapping_groups)
        may_be_enough = _BY_LIKENESS in self.doubts and self.offered >= _ENOUGH_CLUSTERS
        if clusters < _ENOUGH_CLUSTERS and not may_be_enough:
            notes.append(
                f"Val is too small for a sound confidence or a low risk: its unrelated pictures number {clusters}. "
                "Label a few hundred that no run has trained on, as a val split or for `python -m fastvqa.calibrate`."
            )
        return [*notes, *self.doubts]


@dataclass
class LeakageCheck:
    """Holds questions of `data` against what the run has `seen`."""

    data: VQADataset
    store: FeatureStore | None  # the data's, if the model sees pictures
    seen: TrainingFingerprints | None
    holds_all_training_data: bool  # whether `data` holds all that the weights were trained on

    def for_calibration(self, val: Sequence[Question]) -> CheckedVal:
        """Return the part of `val` that may calibrate the run, with each cluster on the side that it had before."""
        val = self.data.grouping.apply(val)
        repeated = self._repeated(val)
        if repeated.all():
            raise InputError(
                f"the model has trained, or would train, on all {len(val):,} of the questions that are to calibrate "
                "it, so they cannot show how often it is right; give it new ones"
            )
        trained, doubts = self._trained_clusters(val)
        new = list(compress(val, ~repeated))
        unrelated = [q for q in new if group_of(q) not in trained]
        usable = unrelated if len(unrelated) >= min(MIN_VAL_QUESTIONS, len(new)) else new
        divided = pin_to_splits(usable, self._earlier_sides(usable))
        overlapping_groups = {group_of(q) for q, was in zip(divided, usable, strict=True) if group_of(was) in trained}
        offered = len(set(map(group_of, new)))
        return CheckedVal(divided, overlapping_groups, int(repeated.sum()), len(new) - len(unrelated), offered, doubts)

    def fingerprints_after(self, val: CheckedVal) -> TrainingFingerprints | None:
        """Return what the run has seen once it is calibrated on `val`."""
        if self.seen is None:
            return None
        return self.seen.with_val(val.questions, selection_mask(val.questions), self.store, self.data.grouping.near)

    def count_overlapping(self, questions: Sequence[Question]) -> int | None:
        """Count those that were trained on, or are about a trained picture or group. None if that is not known."""
        if self.seen is None:
            return None
        questions = self.data.grouping.apply(questions)
        trained, _ = self._trained_clusters(questions)
        return int((self._repeated(questions) | [group_of(q) in trained for q in questions]).sum())

    def _repeated(self, questions: Sequence[Question]) -> NDArray[np.bool_]:
        """Whether each was itself trained on."""
        if self.seen is None:
            return np.zeros(len(questions), bool)
        trained = self.seen.trained
        is_named = np.array([bool(q.image) for q in questions])
        repeated = trained.identify(questions, self.store).repeats_question(trained.identities) & is_named
        if self.store:
            return repeated
        # A picture's name shows that a question is new only within the data that gave the names.
        is_known = np.isin(text_and_answer_hashes(questions), trained.texts)
        return repeated | (is_known & ~(is_named & self.holds_all_training_data))

    def _trained_clusters(self, questions: Sequence[Question]) -> tuple[set[str], list[str]]:
        """Return the questions' clusters that overlap training, and the doubts about that."""
        if self.seen is None:
            return set(), [_UNCHECKED]
        trained = self.seen.trained
        by_picture, by_group = self._sharing(questions, trained)
        known = by_picture | by_group
        alike = self._resembling([q for q in questions if group_of(q) not in known], trained)
        doubts = {
            _BY_GROUP_ALONE: by_group - by_picture,
            _OTHER_KEY: trained.cannot_compare_names(questions, self.store),
            _BY_LIKENESS: alike,
            _NO_LIKENESS: self.store and self.data.path and not self._can_resemble(trained),
        }
        return known | alike, [doubt for doubt, holds in doubts.items() if holds]

    def _earlier_sides(self, val: Sequence[Question]) -> dict[str, bool]:
        """For each cluster that was in an earlier val, under any name, whether it was in the fitting part."""
        if self.seen is None or not self.seen.knows_val:
            return {}
        selection = self.seen.selection
        chose = set.union(*self._sharing(val, selection))
        tested = set.union(*self._sharing(val, self.seen.testing))
        if self.store is None:  # where a picture's name is all that there is, its questions stand for its content
            contents = group_content_hashes(val)
            chose |= set(map(group_of, compress(val, np.isin(contents, selection.texts)))) - tested
            tested |= set(map(group_of, compress(val, np.isin(contents, self.seen.testing.texts))))
        known = chose | tested
        chose |= self._resembling([q for q in val if group_of(q) not in known], selection)
        return dict.fromkeys(tested, False) | dict.fromkeys(chose, True)

    def _sharing(self, questions: Sequence[Question], known: Fingerprints) -> tuple[set[str], set[str]]:
        """Return the questions' clusters that share a picture with `known`, and a group, in any split."""
        data = self.data
        wanted = set(map(group_of, questions))
        members = [q for name in data.sizes for q in data.grouping.apply(data.split(name)) if group_of(q) in wanted]
        identities = known.identify(members, self.store)
        by_picture = compress(members, identities.repeats_image(known.identities))
        by_group = compress(members, known.share_a_group(members))
        return set(map(group_of, by_picture)), set(map(group_of, by_group))

    def _can_resemble(self, known: Fingerprints) -> bool:
        if not (self.store and known.sketch and self.data.grouping.near):
            return False
        return len(known.sketch.centre) == self.store.width

    def _resembling(self, questions: Sequence[Question], known: Fingerprints) -> set[str]:
        """Return the questions' clusters in which a picture closely resembles one of `known`."""
        if not (self.store and known.sketch and self._can_resemble(known)):
            return set()
        by_row = {self.store.rows[question.image]: question for question in questions}
        rows = sorted(by_row)
        pictures = [by_row[row] for row in rows]
        is_alike = known.sketch.resembles(self.store, rows, group_indices(pictures))
        return set(map(group_of, compress(pictures, is_alike)))
