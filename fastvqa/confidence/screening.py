"""What the weights have seen proves nothing: which of val's questions may fit the confidence, and which test it."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from fastvqa.data.identity import Identities, cluster_of
from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore
from fastvqa.utils.errors import InputError

_ENOUGH_QUESTIONS = 50  # to fit the confidence without those on trained pictures
_ENOUGH_CLUSTERS = 30  # for even a flawless model to promise a risk of 0.1


class Screened(NamedTuple):
    questions: list[Question]  # that may be used
    untested: set[str]  # those of their clusters that training has seen, which test no threshold
    repeated: int  # questions that were trained on, and are left out
    related: int  # new questions about a trained picture or group

    def notes(self) -> list[str]:
        notes = []
        if self.repeated:
            notes.append(f"{self.repeated:,} of val's questions were trained on, and are left out of calibration.")
        if self.related:
            use = "Too few others exist, so they fit the confidence, which may be too high for new pictures"
            use = f"{use}; they test no risk" if self.untested else "They are left out of calibration"
            notes.append(f"{self.related:,} of val's questions are about trained pictures or groups. {use}.")
        if (clusters := len(set(map(cluster_of, self.questions)) - self.untested)) < _ENOUGH_CLUSTERS:
            notes.append(
                f"Val is too small for a sound confidence or a low risk: it has {clusters} new, unrelated pictures. "
                "Label some hundred that no run has trained on, as a val split or for `python -m fastvqa.calibrate`."
            )
        return notes


def screen(
    val: Sequence[Question], store: FeatureStore | None, seen: Identities | None, train: Sequence[Question] = ()
) -> Screened:
    """`train` holds the training questions if they are of the same data, and so share its clusters."""
    if seen is None:
        return Screened(list(val), set(), 0, 0)
    identities = Identities.of(val, store)
    repeated = identities.repeat_a_question(seen)
    if repeated.all():
        raise InputError(
            f"the model has trained, or would train, on all {len(val):,} of the questions that are to calibrate it, so "
            "they cannot show how often it is right; give it new ones"
        )
    is_seen = identities.repeat_a_picture(seen) | np.isin(identities.groups, seen.groups)
    trained = {cluster_of(q) for q in compress(val, is_seen)} | {q.cluster or q.image for q in train}
    new = list(compress(val, ~repeated))
    unrelated = [q for q in new if cluster_of(q) not in trained]
    counts = int(repeated.sum()), len(new) - len(unrelated)
    if len(unrelated) >= min(_ENOUGH_QUESTIONS, len(new)):
        return Screened(unrelated, set(), *counts)
    return Screened(new, trained & set(map(cluster_of, new)), *counts)
