"""Compares sets of questions by content: which images and questions they share, and whether they are one split.

Two questions are the same if they have the same image and the same words, whatever their case and punctuation.
"""

import re
import zlib
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.columns import Column
from fastvqa.data.hashes import NO_HASH, Hashes, hash_bytes, hash_texts, is_among, normalised_texts
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore


class QuestionHashes(NamedTuple):
    """The hashes of N questions, of their images and of their subjects. Runs store the fields under these names.

    An image has two hashes: that of its file, and that of its features. The second still finds the image in data whose
    files can no longer be read. A question's hash includes its image's, so a question has two as well.
    """

    pictures: Hashes  # [N, 2] of each question's image; NO_HASH if it has none
    groups: Hashes  # [N] of its subject (`Question.group`: a patient, study or video); NO_HASH if it has none
    questions: Hashes  # [N, 2] of its image and its words together

    @classmethod
    def of(cls, questions: Questions, store: FeatureStore | None) -> "QuestionHashes":
        """Hash the questions, whose images are in `store`. Without a store, an image is known only by its name."""
        subjects = hash_texts(questions.group)
        stored_images = questions.find("image_hashes")
        stored_questions = questions.find("question_hashes")
        if store and stored_images is not None and stored_questions is not None:
            return cls(pictures=stored_images, groups=subjects, questions=stored_questions)

        if store:
            identifiers = questions.image.map(store.content_hashes)
            by_file = identifiers.map(itemgetter(0))
            by_features = identifiers.map(itemgetter(1))
        else:
            by_file = by_features = questions.image.map(_normalised_file_name)
        texts = normalised_texts(questions)
        of_files = _hashes_with_words(by_file, texts)
        are_same = by_file.values == by_features.values and np.array_equal(by_file.codes, by_features.codes)
        of_features = of_files if are_same else _hashes_with_words(by_features, texts)
        return cls(
            pictures=np.stack([hash_texts(by_file), hash_texts(by_features)], 1),
            groups=subjects,
            questions=np.stack([of_files, of_features], 1),
        )

    def union(self, *others: "QuestionHashes") -> "QuestionHashes":
        """Return the distinct hashes of this and `others`. Each field is then a flat, sorted set without `NO_HASH`."""
        fields = [np.concatenate(arrays, axis=None) for arrays in zip(self, *others, strict=True)]
        return QuestionHashes(*(np.setdiff1d(hashes, NO_HASH) for hashes in fields))

    def repeats_question(self, other: "QuestionHashes") -> NDArray[np.bool_]:
        """Return [N]: whether `other` has each question too, about the same image."""
        return np.asarray(is_among(self.questions, other.questions).any(1))

    def repeats_image(self, other: "QuestionHashes") -> NDArray[np.bool_]:
        """Return [N]: whether `other` has each question's image too."""
        is_shared = is_among(self.pictures, other.pictures) & (self.pictures != NO_HASH)
        return is_shared.any(1)


def _hashes_with_words(images: Column[str], texts: Column[str]) -> Hashes:
    """Return, for each row, the hash of its image's identifier and its text, with a space between them."""
    prefixes = images.map(lambda identifier: f"{identifier} ".encode())
    return hash_bytes(map(bytes.__add__, prefixes, texts.map(str.encode)))


def _normalised_file_name(name: str) -> str:
    """Return an image's name in lower case, with forward slashes and without its suffix."""
    return re.sub(r"\.[a-z]{3,4}$", "", name.casefold().replace("\\", "/"))


class Overlap(NamedTuple):
    """How much of a split is in train too, so that a model could answer it from memory."""

    images: int  # the split's distinct images that are in train
    of_images: int  # all of its distinct images
    questions: int  # the split's questions that are in train, about the same image
    of_questions: int  # all of its questions

    @classmethod
    def of(cls, split: QuestionHashes, train: QuestionHashes) -> "Overlap":
        """Count the images and the questions that `split` shares with `train`."""
        images = split.pictures[:, 0]
        is_repeated = split.repeats_question(train)
        return cls(
            images=len(np.unique(images[split.repeats_image(train)])),
            of_images=len(np.setdiff1d(images, NO_HASH)),
            questions=int(is_repeated.sum()),
            of_questions=len(is_repeated),
        )

    def __str__(self) -> str:
        questions = f"{self.questions:,} of its {self.of_questions:,} questions"
        if not self.of_images:
            return questions
        return f"{self.images:,} of its {self.of_images:,} images and {questions}"


def split_checksum(questions: Questions, store: FeatureStore | None = None) -> int:
    """Return a checksum of a split's images and texts, in any order.

    A run uses it to recognise the split on which its confidence was fitted. With a `store`, an image counts by the
    hash of its features; without one, by its name.
    """
    images = questions.image
    if store:
        images = images.map(lambda image: store.content_hashes(image)[1])
    lines = sorted(map("{} {}".format, images, questions.text))
    return zlib.crc32("\n".join(lines).encode())
