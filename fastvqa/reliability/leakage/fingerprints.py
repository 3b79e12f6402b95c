"""Fingerprints of all that shaped a run, in a form that finds it again in other data and names nobody."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastvqa.data.dataset import VQADataset
from fastvqa.data.groups import group_indices
from fastvqa.data.hashes import Hashes, group_content_hashes, hash_texts, normalised_text, text_and_answer_hashes
from fastvqa.data.overlap import QuestionHashes
from fastvqa.data.question import Question
from fastvqa.data.secret_key import key_id, keyed_hashes
from fastvqa.data.store import FeatureStore
from fastvqa.reliability.leakage.near_copies import Sketch
from fastvqa.utils.weights import within
from fastvqa.vision.dicom import GROUP_PREFIX, key_prefix

_COMMON = 5  # a wording that is asked so often is no single question, and new questions will have it too
_NONE = np.empty(0, np.int64)


class Fingerprints(NamedTuple):
    """Of one set of questions. By default, of none."""

    identities: QuestionHashes = QuestionHashes(_NONE, _NONE, _NONE)  # each number once
    texts: Hashes = _NONE  # what stands for the pictures, where a model has none
    keys: Hashes = _NONE  # the `key_id` of each key that hashed a name among these
    sketch: Sketch | None = None  # of the pictures, unless their near-copies count as unrelated

    def adding(
        self, questions: Sequence[Question], store: FeatureStore | None, texts: Hashes, sketched: bool
    ) -> "Fingerprints":
        """Return these fingerprints together with those of `questions`, whose pictures may also be `sketched`."""
        identities = _keyed_identities(questions, store)
        sketch = self.sketch
        if store and sketched:
            sketch = self._sketch_with(list(compress(questions, ~identities.repeats_image(self.identities))), store)
        identities = identities._replace(groups=np.r_[identities.groups, _dicom_keys(questions)])
        keys = np.union1d(self.keys, key_id()) if _have_names(questions, store) else self.keys
        return Fingerprints(identities.union(self.identities), np.union1d(self.texts, texts), keys, sketch)

    def _sketch_with(self, questions: Sequence[Question], store: FeatureStore) -> Sketch | None:
        if not questions:
            return self.sketch
        clusters = dict(zip((store.rows[q.image] for q in questions), group_indices(questions), strict=True))
        rows = sorted(clusters)
        groups = np.array([clusters[row] for row in rows])
        if self.sketch and len(self.sketch.centre) == store.width:
            return self.sketch.with_pictures(store, rows, groups)
        return Sketch.of(store, rows, groups)

    def identify(self, questions: Sequence[Question], store: FeatureStore | None) -> QuestionHashes:
        """Return the questions' identities as these fingerprints would hold them."""
        return _keyed_identities(questions, store) if len(self.keys) else QuestionHashes.of(questions, store)

    def share_a_group(self, questions: Sequence[Question]) -> NDArray[np.bool_]:
        """Return whether each question's group is among these fingerprints'."""
        return self._has_groups(hash_texts([question.group for question in questions]))

    def _has_groups(self, plain: Hashes) -> NDArray[np.bool_]:
        """A DICOM patient is held as it came, or keyed once more if it was passed on from a run of format 3."""
        groups = self.identities.groups
        is_held = np.isin(plain, groups)
        return is_held | np.isin(keyed_hashes(plain), groups) if len(self.keys) else is_held

    def has_other_key(self) -> bool:
        """Whether some names were hashed under another key than this user's."""
        return bool(len(self.keys) and (self.keys != key_id()).any())

    def cannot_compare_names(self, questions: Sequence[Question], store: FeatureStore | None) -> bool:
        """Whether it has names and so have these questions, but hashed under different keys."""
        is_seen = self._has_groups(_dicom_keys(questions))
        are_patients_apart = bool(is_seen[:1].any() and not is_seen.all())
        return are_patients_apart or (_have_names(questions, store) and self.has_other_key())

    def tensors(self) -> dict[str, Tensor]:
        arrays = self.identities._asdict() | {"wordings": self.texts, "keys": self.keys}
        sketch = self.sketch._asdict() if self.sketch else {}
        # safetensors refuses tensors that share their memory, as those of two sets of fingerprints may.
        return {name: torch.tensor(array) for name, array in arrays.items()} | sketch

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Fingerprints":
        identities = QuestionHashes(*(tensors[name].numpy() for name in QuestionHashes._fields))
        sketch = Sketch(*(tensors[name] for name in Sketch._fields)) if "points" in tensors else None
        return cls(identities, tensors["wordings"].numpy(), tensors["keys"].numpy(), sketch)


class TrainingFingerprints(NamedTuple):
    """What shaped a run, or any run that it came from."""

    trained: Fingerprints = Fingerprints()
    selection: Fingerprints = Fingerprints()  # the parts of its vals that chose an epoch, a rank or the like
    testing: Fingerprints = Fingerprints()  # the other parts, which tested thresholds

    @classmethod
    def of(
        cls, train: Sequence[Question], data: VQADataset, source: "TrainingFingerprints | None" = None
    ) -> "TrainingFingerprints":
        """After training on these questions of `data`, from weights that had seen `source`."""
        source = source or cls()
        rare = _NONE if data.store else _rare_wordings(train)
        trained = source.trained.adding(data.grouping.apply(train), data.store, rare, data.grouping.near)
        return source._replace(trained=trained)

    @property
    def knows_val(self) -> bool:
        """Whether it holds the division of any val."""
        return bool(len(self.selection.identities.questions))

    def with_val(
        self, val: Sequence[Question], is_selection: NDArray[np.bool_], store: FeatureStore | None, near: bool
    ) -> "TrainingFingerprints":
        """After calibrating on `val`, so divided. With `near`, near-copies of its pictures count as those pictures."""
        contents = np.zeros(len(val), np.int64) if store else group_content_hashes(val)

        def added(known: Fingerprints, rows: NDArray[np.bool_], sketched: bool) -> Fingerprints:
            return known.adding(list(compress(val, rows)), store, np.setdiff1d(contents[rows], 0), sketched)

        selection = added(self.selection, is_selection, sketched=near)
        return self._replace(selection=selection, testing=added(self.testing, ~is_selection, sketched=False))

    def tensors(self) -> dict[str, Tensor]:
        parts = {"": self.trained, "selection.": self.selection, "testing.": self.testing}
        return {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.tensors().items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "TrainingFingerprints":
        selection, testing = (Fingerprints.from_tensors(within(name, tensors)) for name in ("selection", "testing"))
        return cls(Fingerprints.from_tensors(tensors), selection, testing)


def _rare_wordings(questions: Sequence[Question]) -> Hashes:
    """What a model without pictures may know by heart: the rare wordings, with their answers."""
    words = [normalised_text(question.text) for question in questions]
    counts = Counter(words)
    return text_and_answer_hashes([q for q, text in zip(questions, words, strict=True) if counts[text] < _COMMON])


def _have_names(questions: Sequence[Question], store: FeatureStore | None) -> bool:
    """Whether any is known by a name that could be guessed: its group's or, without a store, its picture's."""
    return any((q.group and not key_prefix(q.group)) or (q.image and store is None) for q in questions)


def _keyed_identities(questions: Sequence[Question], store: FeatureStore | None) -> QuestionHashes:
    """Their identities, with all that comes from a name hashed under the user's key."""
    pictures, groups, asked = QuestionHashes.of(questions, store)
    is_plain = np.array([not key_prefix(question.group) for question in questions], bool)  # DICOM's are keyed already
    groups[is_plain] = keyed_hashes(groups[is_plain])
    if store is None and pictures.any():
        return QuestionHashes(keyed_hashes(pictures), groups, keyed_hashes(asked))
    return QuestionHashes(pictures, groups, asked)


def _dicom_keys(questions: Sequence[Question]) -> Hashes:
    """Kept among the groups: a number for DICOM patients as such, and one for each key that hashed them."""
    keys = sorted({key_prefix(q.group) for q in questions} - {""})
    return hash_texts([GROUP_PREFIX, *keys] if keys else [])
