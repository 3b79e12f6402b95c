"""Compares sets of questions by content: which images and questions they share, and whether they are one split.

Two questions are the same if they have the same image and the same words, whatever their case and punctuation.
"""

import re
import zlib
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.hashes import NO_HASH, Hashes, hash_texts, normalised_text
from fastvqa.data.question import Question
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
    def of(cls, questions: Sequence[Question], store: FeatureStore | None) -> "QuestionHashes":
        """Hash the questions, whose images are in `store`. Without a store, an image is known only by its name."""

        @cache
        def identifiers_of(image: str) -> tuple[str, str]:
            if store:
                return store.content_hashes(image)
            name = _normalised_file_name(image)
            return name, name

        normalised = cache(normalised_text)
        images = []
        images_with_words = []
        for question in questions:
            for identifier in identifiers_of(question.image):
                images.append(identifier)
                images_with_words.append(f"{identifier} {normalised(question.text)}")
        return cls(
            pictures=hash_texts(images).reshape(-1, 2),
            groups=hash_texts([question.group for question in questions]),
            questions=hash_texts(images_with_words).reshape(-1, 2),
        )

    def union(self, *others: "QuestionHashes") -> "QuestionHashes":
        """Return the distinct hashes of this and `others`. Each field is then a flat, sorted set without `NO_HASH`."""
        fields = [np.concatenate(arrays, axis=None) for arrays in zip(self, *others, strict=True)]
        return QuestionHashes(*(np.setdiff1d(hashes, NO_HASH) for hashes in fields))

    def repeats_question(self, other: "QuestionHashes") -> NDArray[np.bool_]:
        """Return [N]: whether `other` has each question too, about the same image."""
        return np.asarray(np.isin(self.questions, other.questions).any(1))

    def repeats_image(self, other: "QuestionHashes") -> NDArray[np.bool_]:
        """Return [N]: whether `other` has each question's image too."""
        is_shared = np.isin(self.pictures, other.pictures) & (self.pictures != NO_HASH)
        return is_shared.any(1)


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


def split_checksum(questions: Sequence[Question], store: FeatureStore | None = None) -> int:
    """Return a checksum of a split's images and texts, in any order.

    A run uses it to recognise the split on which its confidence was fitted. With a `store`, an image counts by the
    hash of its features; without one, by its name.
    """

    @cache
    def identifier_of(image: str) -> str:
        if not store:
            return image
        _, features_hash = store.content_hashes(image)
        return features_hash

    lines = sorted(f"{identifier_of(question.image)} {question.text}" for question in questions)
    return zlib.crc32("\n".join(lines).encode())
