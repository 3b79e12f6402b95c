"""What the weights have seen proves nothing: which of val's questions may fit the confidence, and which test it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.folder import VQADataset
from fastvqa.data.identity import Identities, answered_wordings, cluster_of
from fastvqa.data.question import Question
from fastvqa.data.seen import Seen
from fastvqa.data.store import FeatureStore
from fastvqa.utils.errors import InputError

_ENOUGH_QUESTIONS = 50  # to fit the confidence without those on trained pictures
_ENOUGH_CLUSTERS = 30  # for even a flawless model to promise a risk of 0.1
_BY_LIKENESS = (
    "Some are related only by how closely they resemble trained pictures. Prepare with a group column if subjects "
    "recur, or with --no-near-copies if they do not."
)
_NO_LIKENESS = (
    "Pictures that look alike count as unrelated here. If val shows trained subjects again, its figures and its "
    "promise hold for those subjects, and not for new ones."
)
_OTHER_KEY = (
    "Val's DICOM patients were hashed under another key than training's, so a patient who is in both is not known "
    "as such. If any may be, prepare val again with a copy of training's patients.key."
)


class Screened(NamedTuple):
    questions: list[Question]  # that may be used
    untested: set[str]  # those of their clusters that training has seen, which test no threshold
    repeated: int  # questions that were trained on, and are left out
    related: int  # new questions about a trained picture or group
    offered: int  # clusters of new questions, related or not
    doubts: Sequence[str] = ()  # how pictures may have been wrongly related, or not, and the cure

    def notes(self) -> list[str]:
        notes = []
        if self.repeated:
            notes.append(f"{self.repeated:,} of val's questions were trained on, and are left out of calibration.")
        if self.related:
            use = "Too few others exist, so they fit the confidence, which may be too high for new pictures"
            use = f"{use}; they test no risk" if self.untested else "They are left out of calibration"
            notes.append(f"{self.related:,} of val's questions are about trained pictures or groups. {use}.")
        clusters = len(set(map(cluster_of, self.questions)) - self.untested)
        may_be_enough = _BY_LIKENESS in self.doubts and self.offered >= _ENOUGH_CLUSTERS
        if clusters < _ENOUGH_CLUSTERS and not may_be_enough:
            notes.append(
                f"Val is too small for a sound confidence or a low risk: its unrelated pictures number {clusters}. "
                "Label a few hundred that no run has trained on, as a val split or for `python -m fastvqa.calibrate`."
            )
        return [*notes, *self.doubts]


@dataclass
class Screen:
    """Holds questions of `data` against what the weights have `seen`."""

    data: VQADataset
    store: FeatureStore | None  # the data's, if the model sees pictures
    seen: Seen | None
    is_all_seen: bool  # whether `data` holds all that they were trained on

    def for_calibration(self, val: Sequence[Question]) -> Screened:
        val = self.data.clusters.applied(val)
        repeated, (trained, doubts) = self._repeated(val), self._trained_clusters(val)
        if repeated.all():
            raise InputError(
                f"the model has trained, or would train, on all {len(val):,} of the questions that are to calibrate "
                "it, so they cannot show how often it is right; give it new ones"
            )
        new = list(compress(val, ~repeated))
        unrelated = [q for q in new if cluster_of(q) not in trained]
        counts = int(repeated.sum()), len(new) - len(unrelated), len(set(map(cluster_of, new)))
        if len(unrelated) >= min(_ENOUGH_QUESTIONS, len(new)):
            return Screened(unrelated, set(), *counts, doubts)
        return Screened(new, trained & set(map(cluster_of, new)), *counts, doubts)

    def count_related(self, questions: Sequence[Question]) -> int:
        """Those that were trained on, or are about a trained picture or group."""
        questions = self.data.clusters.applied(questions)
        trained, _ = self._trained_clusters(questions)
        return int((self._repeated(questions) | [cluster_of(q) in trained for q in questions]).sum())

    def _repeated(self, questions: Sequence[Question]) -> NDArray[np.bool_]:
        if self.seen is None:
            return np.zeros(len(questions), bool)
        is_named = np.array([bool(q.image) for q in questions])
        repeated = Identities.of(questions, self.store).repeat_a_question(self.seen.identities) & is_named
        if self.store:
            return repeated
        # A picture's name shows that a question is new only within the data that gave the names.
        is_known = np.isin(answered_wordings(questions), self.seen.wordings)
        return repeated | (is_known & ~(is_named & self.is_all_seen))

    def _trained_clusters(self, questions: Sequence[Question]) -> tuple[set[str], list[str]]:
        """A cluster is trained on if any of it is, in any split. Also returns the doubts."""
        if self.seen is None:
            return set(), []
        data, store, sketch, wanted = self.data, self.store, self.seen.sketch, set(map(cluster_of, questions))
        members = [q for name in data.sizes for q in data.clusters.applied(data.split(name)) if cluster_of(q) in wanted]
        identities = Identities.of(members, store)
        by_picture = set(map(cluster_of, compress(members, identities.repeat_a_picture(self.seen.identities))))
        by_group = set(map(cluster_of, compress(members, np.isin(identities.groups, self.seen.identities.groups))))
        trained, doubts = by_picture | by_group, []
        if by_group - by_picture:
            doubts.append(
                "Some share only a group's name with training. If they are other subjects, rename the groups."
            )
        if self.seen.hashed_patients_otherwise(questions):
            doubts.append(_OTHER_KEY)
        if store and sketch and data.clusters.near and len(sketch.centre) == store.width:
            others = {store.rows[q.image]: cluster_of(q) for q in questions if cluster_of(q) not in trained}
            rows = sorted(others)
            if alike := {others[row] for row in compress(rows, sketch.resembles(store, rows))}:
                trained |= alike
                doubts.append(_BY_LIKENESS)
        elif store and data.path:
            doubts.append(_NO_LIKENESS)
        return trained, doubts
