"""When two pictures or two questions are the same, and which questions must stay together.

A picture is the hash of its file's bytes, and imported features are the hash of their values. A question is its picture
and its words, whatever their case and punctuation. None of these depends on a name, a machine or a precision.

A cluster holds the questions that depend on each other, as clusters.py finds them. Every cut of the data, the bound
on risk and the bootstrap go by cluster.
"""

import hashlib
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.question import Question, words_of

if TYPE_CHECKING:
    from fastvqa.data.store import FeatureStore

Hashes = NDArray[np.int64]
_NOTHING = 0  # the identity of the picture, or of the group, of a question that has none


def content_hash(picture: Path | bytes | memoryview) -> str:
    """Of a picture's file or its bytes, or of imported features as they are stored."""
    return hashlib.sha256(picture.read_bytes() if isinstance(picture, Path) else picture).hexdigest()[:24]


class QuestionHashes(NamedTuple):
    """Numbers that stand for each question's picture, its group and itself.

    A picture has a second number, from its features, which finds it in data whose files can no longer be hashed.
    """

    pictures: Hashes  # [N, 2]
    groups: Hashes  # [N]
    questions: Hashes  # [N, 2]

    @classmethod
    def of(cls, questions: Sequence[Question], store: "FeatureStore | None") -> "QuestionHashes":
        """Without a `store`, a picture is known only by its name."""
        marks, words = (
            cache(store.content_hashes if store else lambda name: (_plain_name(name),) * 2),
            cache(normalised_text),
        )
        pictures = [marks(q.image) for q in questions]
        asked = [f"{mark} {words(q.text)}" for pair, q in zip(pictures, questions, strict=True) for mark in pair]
        picture_numbers = hash_texts([mark for pair in pictures for mark in pair])
        return cls(
            picture_numbers.reshape(-1, 2), hash_texts([q.group for q in questions]), hash_texts(asked).reshape(-1, 2)
        )

    def union(self, *others: "QuestionHashes") -> "QuestionHashes":
        """Each number once, in flat arrays."""
        columns = zip(self, *others, strict=True)
        return QuestionHashes(*(np.setdiff1d(np.concatenate(column, axis=None), _NOTHING) for column in columns))

    def repeats_question(self, seen: "QuestionHashes") -> NDArray[np.bool_]:
        return np.asarray(np.isin(self.questions, seen.questions).any(1))

    def repeats_image(self, seen: "QuestionHashes") -> NDArray[np.bool_]:
        return (np.isin(self.pictures, seen.pictures) & (self.pictures != _NOTHING)).any(1)


def text_and_answer_hashes(questions: Sequence[Question]) -> Hashes:
    """A number for each question's words and answers, whatever its picture."""
    return hash_texts(["|".join(map(normalised_text, (q.text, *sorted(q.answers)))) for q in questions])


def group_content_hashes(questions: Sequence[Question]) -> Hashes:
    """A number for each question's cluster, from its words and answers alone. Equal clusters are counted off."""
    wordings = defaultdict(list)
    for question, wording in zip(questions, text_and_answer_hashes(questions).tolist(), strict=True):
        wordings[group_of(question)].append(wording)
    repeats: Counter[str] = Counter()
    contents = {}
    for cluster, own in wordings.items():
        content = str(sorted(own))
        repeats[content] += 1
        contents[cluster] = f"{content} {repeats[content]}"
    return hash_texts([contents[group_of(question)] for question in questions])


def _plain_name(name: str) -> str:
    return re.sub(r"\.[a-z]{3,4}$", "", name.casefold().replace("\\", "/"))


def normalised_text(text: str) -> str:
    return " ".join(words_of(text))


def hash_texts(texts: Sequence[str]) -> Hashes:
    number = cache(lambda text: int.from_bytes(_digest(text)[:8], signed=True) if text else _NOTHING)
    return np.array([number(text) for text in texts], dtype=np.int64)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


class Overlap(NamedTuple):
    """What a split shares with train, and so what its accuracy may owe to memory."""

    images: int  # of the split's images, those that are in train
    of_images: int
    questions: int
    of_questions: int

    @classmethod
    def of(cls, split: QuestionHashes, train: QuestionHashes) -> "Overlap":
        pictures, repeated = split.pictures[:, 0], split.repeats_question(train)
        shared, distinct = np.unique(pictures[split.repeats_image(train)]), np.setdiff1d(pictures, _NOTHING)
        return cls(len(shared), len(distinct), int(repeated.sum()), len(repeated))

    def __str__(self) -> str:
        questions = f"{self.questions:,} of its {self.of_questions:,} questions"
        return f"{self.images:,} of its {self.of_images:,} images and {questions}" if self.of_images else questions


def split_checksum(questions: Sequence[Question], store: "FeatureStore | None" = None) -> int:
    """Tell the split on which a confidence was fitted from the others. With a `store`, its names do not count."""
    picture = cache(lambda name: store.content_hashes(name)[1] if store else name)
    return zlib.crc32("\n".join(sorted(f"{picture(q.image)} {q.text}" for q in questions)).encode())


def group_of(question: Question) -> str:
    """A question that names no picture stands alone."""
    return question.cluster or question.image or f"question {question.id}"


def group_indices(questions: Sequence[Question]) -> Hashes:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(group_of(q), len(numbers)) for q in questions], dtype=np.int64)


def hash_fraction(cluster: str, salt: str) -> float:
    """A number in [0, 1), which the cluster's name and the `salt` alone decide."""
    return int.from_bytes(_digest(salt + cluster)[:6]) / 2**48


def hash_fractions(questions: Sequence[Question], salt: str) -> NDArray[np.float64]:
    """The `hash_fraction` of each question's cluster."""
    fraction = cache(lambda cluster: hash_fraction(cluster, salt))
    return np.array([fraction(group_of(q)) for q in questions])


def split_by_group(
    questions: Sequence[Question], share: float, salt: str = ""
) -> tuple[list[Question], list[Question]]:
    """The questions of about `share` of the clusters, at least one, and the rest. No seed or order changes the cut."""
    fractions = hash_fractions(questions, salt)
    distinct = np.unique(fractions)
    first = fractions <= distinct[max(1, round(share * len(distinct))) - 1]
    return list(compress(questions, first)), list(compress(questions, ~first))


def sample_groups(questions: Sequence[Question], most: int) -> list[Question]:
    """Whole clusters, with about `most` questions in all."""
    return split_by_group(questions, min(1, most / len(questions)), "sample")[0]


def with_swapped_images(questions: Sequence[Question]) -> list[Question]:
    """Each asked of the picture of another, far from its own cluster. Empty if there is only one picture."""
    place = dict(zip((q.image for q in questions), hash_fractions(questions, "shuffle"), strict=True))
    images = sorted(place, key=lambda image: (place[image], image))
    other = dict(zip(images, np.roll(np.array(images, dtype=object), len(images) // 2), strict=True))
    return [q._replace(image=other[q.image], cluster="") for q in questions] if len(images) > 1 else []
