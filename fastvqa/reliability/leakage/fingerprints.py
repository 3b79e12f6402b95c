"""A run's training fingerprints: a record of what it was trained and calibrated on, for finding that in other data.

The record holds hashes of images, questions and subjects, and a sketch of the images for finding their near-copies. A
subject is a value of `Question.group`, such as a patient's identifier.

Runs are passed around, so the record must name nobody. Names are few enough to be guessed from a plain hash, and are
therefore hashed again under the user's secret key. DICOM patients were already hashed under a key when the data was
prepared, and are kept as they are.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastvqa.data.dataset import VQADataset
from fastvqa.data.groups import group_indices
from fastvqa.data.hashes import Hashes, group_content_hashes, hash_texts, normalised_texts, text_and_answer_hashes
from fastvqa.data.overlap import QuestionHashes
from fastvqa.data.questions import Questions
from fastvqa.data.secret_key import key_id, keyed_hashes
from fastvqa.data.store import FeatureStore
from fastvqa.reliability.leakage.near_copies import Sketch
from fastvqa.utils.weights import under, within
from fastvqa.vision.dicom import GROUP_PREFIX, key_prefix

_COMMON_WORDING = 5  # a wording that is asked this often is a template, which new questions will have too
_EMPTY = np.empty(0, np.int64)


class Fingerprints(NamedTuple):
    """The fingerprints of one set of questions, which by default is empty."""

    identities: QuestionHashes = QuestionHashes(_EMPTY, _EMPTY, _EMPTY)  # as flat sets
    texts: Hashes = _EMPTY  # hashes of words and answers, which stand in for the images if a model sees none
    keys: Hashes = _EMPTY  # the `key_id` of each secret key that hashed a name among these
    sketch: Sketch | None = None  # of the images; None if their near-copies are to count as unrelated

    def with_questions(
        self, questions: Questions, store: FeatureStore | None, texts: Hashes, with_sketch: bool
    ) -> "Fingerprints":
        """Return these fingerprints together with those of more questions.

        Args:
            questions: The questions to add.
            store: Their images, or None if the model sees no images.
            texts: To be added to `texts`.
            with_sketch: Whether to add their images to the sketch.
        """
        hashes = _keyed_question_hashes(questions, store)
        sketch = self.sketch
        if store and with_sketch:
            has_new_image = ~hashes.repeats_image(self.identities)
            sketch = self._extended_sketch(questions[has_new_image], store)
        keys = self.keys
        if _have_guessable_names(questions, store):
            keys = np.union1d(keys, key_id())
        hashes = hashes._replace(groups=np.r_[hashes.groups, _dicom_markers(questions)])
        return Fingerprints(hashes.union(self.identities), np.union1d(self.texts, texts), keys, sketch)

    def _extended_sketch(self, questions: Questions, store: FeatureStore) -> Sketch | None:
        """Return the sketch with these questions' images added. One of another feature width is replaced."""
        if not questions:
            return self.sketch
        one_per_image, rows = one_for_each_image(questions, store)
        groups = group_indices(one_per_image)
        if self.sketch and len(self.sketch.centre) == store.width:
            return self.sketch.with_images(store, rows, groups)
        return Sketch.of(store, rows, groups)

    def identify(self, questions: Questions, store: FeatureStore | None) -> QuestionHashes:
        """Hash the questions in the way that `identities` were hashed, so that the two can be compared."""
        if len(self.keys):
            return _keyed_question_hashes(questions, store)
        return QuestionHashes.of(questions, store)

    def has_subjects_of(self, questions: Questions) -> NDArray[np.bool_]:
        """Return whether each question's subject is among these fingerprints."""
        return self._has_subjects(hash_texts(questions.group))

    def _has_subjects(self, plain_hashes: Hashes) -> NDArray[np.bool_]:
        """Return whether each hash is held among the subjects, either as it is or under the user's key.

        A DICOM patient may be held either way: it was keyed once more if it was inherited from a run of format 3.
        """
        is_held = np.isin(plain_hashes, self.identities.groups)
        if len(self.keys):
            is_held |= np.isin(keyed_hashes(plain_hashes), self.identities.groups)
        return is_held

    def has_other_key(self) -> bool:
        """Return whether some names were hashed under another key than this user's."""
        if not len(self.keys):  # and then do not ask for the user's key, which would create one
            return False
        return bool((self.keys != key_id()).any())

    def cannot_compare_names(self, questions: Questions, store: FeatureStore | None) -> bool:
        """Return whether both these fingerprints and the questions have names, but hashed under different keys."""
        is_held = self._has_subjects(_dicom_markers(questions))
        both_have_dicom_patients = is_held[:1].any()
        knows_their_dicom_keys = is_held[1:].all()
        if both_have_dicom_patients and not knows_their_dicom_keys:
            return True
        return _have_guessable_names(questions, store) and self.has_other_key()

    def tensors(self) -> dict[str, Tensor]:
        """Return them as tensors, under the names of the stored format."""
        arrays = self.identities._asdict() | {"wordings": self.texts, "keys": self.keys}
        # These are copies: safetensors refuses tensors that share memory, as those of two sets of fingerprints may.
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        if self.sketch:
            tensors |= self.sketch.tensors()
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Fingerprints":
        """Invert `tensors`."""
        identities = QuestionHashes(*(tensors[name].numpy() for name in QuestionHashes._fields))
        sketch = None
        if "points" in tensors:
            sketch = Sketch.from_tensors(tensors)
        return cls(identities, texts=tensors["wordings"].numpy(), keys=tensors["keys"].numpy(), sketch=sketch)


class TrainingFingerprints(NamedTuple):
    """The fingerprints of all that shaped a run, and the runs from whose weights it started."""

    trained: Fingerprints = Fingerprints()  # the training questions
    selection: Fingerprints = Fingerprints()  # the parts of its vals that chose an epoch, a rank or the like
    risk_calibration: Fingerprints = Fingerprints()  # the other parts, which tested the risk thresholds

    @classmethod
    def of(
        cls, train: Questions, data: VQADataset, source: "TrainingFingerprints | None" = None
    ) -> "TrainingFingerprints":
        """Return the fingerprints after training on these questions of `data`, from weights that had `source`'s."""
        if source is None:
            source = cls()
        texts = _EMPTY if data.store else _rare_wordings(train)
        grouping = data.grouping
        trained = source.trained.with_questions(grouping.apply(train), data.store, texts, with_sketch=grouping.near)
        return source._replace(trained=trained)

    @property
    def knows_val(self) -> bool:
        """Whether it records how any val was divided."""
        return bool(len(self.selection.identities.questions))

    def with_val(
        self, val: Questions, is_selection: NDArray[np.bool_], store: FeatureStore | None, near: bool
    ) -> "TrainingFingerprints":
        """Return the fingerprints after calibrating on `val`.

        Args:
            val: The questions.
            is_selection: Whether each is in the selection split.
            store: Their images, or None if the model sees no images.
            near: Whether a near-copy of an image of the selection split is to count as that image.
        """
        group_contents = None if store else group_content_hashes(val)

        def extended(known: Fingerprints, is_added: NDArray[np.bool_], with_sketch: bool) -> Fingerprints:
            texts = _EMPTY if group_contents is None else group_contents[is_added]
            return known.with_questions(val[is_added], store, texts, with_sketch)

        return self._replace(
            selection=extended(self.selection, is_selection, with_sketch=near),
            risk_calibration=extended(self.risk_calibration, ~is_selection, with_sketch=False),
        )

    def tensors(self) -> dict[str, Tensor]:
        """Return them as tensors, under the names of the stored format."""
        selection = under("selection", self.selection.tensors())
        risk_calibration = under("testing", self.risk_calibration.tensors())
        return self.trained.tensors() | selection | risk_calibration

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "TrainingFingerprints":
        """Invert `tensors`."""
        return cls(
            trained=Fingerprints.from_tensors(tensors),
            selection=Fingerprints.from_tensors(within("selection", tensors)),
            risk_calibration=Fingerprints.from_tensors(within("testing", tensors)),
        )


def one_for_each_image(questions: Questions, store: FeatureStore) -> tuple[Questions, list[int]]:
    """Return one question about each distinct image, and those images' rows in the store, in the order of the rows."""
    first_questions = questions[questions.image.first_rows]
    rows = first_questions.image.array(store.rows.__getitem__, np.int64)
    order = np.argsort(rows)
    return first_questions[order], rows[order].tolist()


def _rare_wordings(questions: Questions) -> Hashes:
    """Hash what a model without images may learn by heart: the rare wordings, with their answers."""
    wordings = normalised_texts(questions).codes
    is_rare = np.bincount(wordings)[wordings] < _COMMON_WORDING
    return text_and_answer_hashes(questions[is_rare])


def _is_dicom_patient(subject: str) -> bool:
    """Return whether this subject is a DICOM patient, whose name was hashed under a key when the data was prepared."""
    return bool(key_prefix(subject))


def _have_guessable_names(questions: Questions, store: FeatureStore | None) -> bool:
    """Return whether any question is known by a plain name: its subject's or, without a store, its image's."""
    if store is None and any(questions.image.distinct()):
        return True
    return any(subject and not _is_dicom_patient(subject) for subject in questions.group.distinct())


def _keyed_question_hashes(questions: Questions, store: FeatureStore | None) -> QuestionHashes:
    """Hash the questions, with every hash that comes from a plain name hashed again under the user's key."""
    hashes = QuestionHashes.of(questions, store)
    is_plain = ~questions.group.array(_is_dicom_patient, bool)
    hashes.groups[is_plain] = keyed_hashes(hashes.groups[is_plain])
    images_are_names = store is None and hashes.pictures.any()
    if images_are_names:
        return hashes._replace(pictures=keyed_hashes(hashes.pictures), questions=keyed_hashes(hashes.questions))
    return hashes


def _dicom_markers(questions: Questions) -> Hashes:
    """Return hashes that record which keys hashed the questions' DICOM patients. They are stored among the subjects.

    The first says that there are DICOM patients at all, and one follows for each key. Without patients, there is none.
    """
    prefixes = sorted(set(map(key_prefix, questions.group.distinct())) - {""})
    if not prefixes:
        return _EMPTY
    return hash_texts([GROUP_PREFIX, *prefixes])
