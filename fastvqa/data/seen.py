"""All that a run's weights were trained on, in a form that finds it again in other data."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.dicom import GROUP_PREFIX, key_of
from fastvqa.data.folder import VQADataset
from fastvqa.data.identity import Identities, Numbers, answered_wordings, normal_words, numbers_for
from fastvqa.data.near_copies import Sketch
from fastvqa.data.question import Question

_COMMON = 5  # a wording that is asked so often is no single question, and new questions will have it too


class Seen(NamedTuple):
    identities: Identities  # each number once
    wordings: Numbers  # what a model without pictures may know by heart: the rare wordings, with their answers
    sketch: Sketch | None  # of the pictures, unless their near-copies count as unrelated

    @classmethod
    def of(cls, train: Sequence[Question], data: VQADataset, source: "Seen | None" = None) -> "Seen":
        """After training on these questions of `data`, from weights that had seen `source`."""
        store, sketch = data.store, source.sketch if source else None
        words = [] if store else [normal_words(q.text) for q in train]
        counts = Counter(words)
        rare = answered_wordings([q for q, text in zip(train, words, strict=False) if counts[text] < _COMMON])
        if store and data.clusters.near:
            rows = sorted({store.rows[q.image] for q in train})
            goes_on = sketch and len(sketch.centre) == store.width
            sketch = sketch.with_pictures(store, rows) if sketch and goes_on else Sketch.of(store, rows)
        identities = Identities.of(train, store)
        identities = identities._replace(groups=np.r_[identities.groups, _key_numbers(train)])
        if source is None:
            return cls(identities.union(), np.unique(rare), sketch)
        return cls(identities.union(source.identities), np.union1d(rare, source.wordings), sketch)

    def hashed_patients_otherwise(self, questions: Sequence[Question]) -> bool:
        """Whether it has DICOM patients and so have these questions, but under a key that it has not seen."""
        is_seen = np.isin(_key_numbers(questions), self.identities.groups)
        return bool(is_seen[:1].any() and not is_seen.all())

    def tensors(self) -> dict[str, Tensor]:
        arrays = self.identities._asdict() | {"wordings": self.wordings}
        sketch = self.sketch._asdict() if self.sketch else {}
        return {name: torch.from_numpy(array) for name, array in arrays.items()} | sketch

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Seen":
        identities = Identities(*(tensors[name].numpy() for name in Identities._fields))
        sketch = Sketch(*(tensors[name] for name in Sketch._fields)) if "points" in tensors else None
        return cls(identities, tensors["wordings"].numpy(), sketch)


def _key_numbers(questions: Sequence[Question]) -> Numbers:
    """Kept among the groups: a number for DICOM patients as such, and one for each key that hashed them."""
    keys = sorted({key_of(q.group) for q in questions} - {""})
    return numbers_for([GROUP_PREFIX, *keys] if keys else [])
