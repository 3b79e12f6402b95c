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

Numbers = NDArray[np.int64]
_NOTHING = 0  # the identity of the picture, or of the group, of a question that has none


def picture_identity(picture: Path | bytes | memoryview) -> str:
    """Of a picture's file or its bytes, or of imported features as they are stored."""
    return hashlib.sha256(picture.read_bytes() if isinstance(picture, Path) else picture).hexdigest()[:24]


class Identities(NamedTuple):
    """Numbers that stand for each question's picture, its group and itself.

    A picture has a second number, from its features, which finds it in data whose files can no longer be hashed.
    """

    pictures: Numbers  # [N, 2]
    groups: Numbers  # [N]
    questions: Numbers  # [N, 2]

    @classmethod
    def of(cls, questions: Sequence[Question], store: "FeatureStore | None") -> "Identities":
        """Without a `store`, a picture is known only by its name."""
        marks, words = cache(store.marks if store else lambda name: (_plain_name(name),) * 2), cache(normal_words)
        pictures = [marks(q.image) for q in questions]
        asked = [f"{mark} {words(q.text)}" for pair, q in zip(pictures, questions, strict=True) for mark in pair]
        picture_numbers = numbers_for([mark for pair in pictures for mark in pair])
        return cls(
            picture_numbers.reshape(-1, 2), numbers_for([q.group for q in questions]), numbers_for(asked).reshape(-1, 2)
        )

    def union(self, *others: "Identities") -> "Identities":
        """Each number once, in flat arrays."""
        columns = zip(self, *others, strict=True)
        return Identities(*(np.setdiff1d(np.concatenate(column, axis=None), _NOTHING) for column in columns))

    def repeat_a_question(self, seen: "Identities") -> NDArray[np.bool_]:
        return np.asarray(np.isin(self.questions, seen.questions).any(1))

    def repeat_a_picture(self, seen: "Identities") -> NDArray[np.bool_]:
        return (np.isin(self.pictures, seen.pictures) & (self.pictures != _NOTHING)).any(1)


def answered_wordings(questions: Sequence[Question]) -> Numbers:
    """A number for each question's words and answers, whatever its picture."""
    return numbers_for(["|".join(map(normal_words, (q.text, *sorted(q.answers)))) for q in questions])


def cluster_contents(questions: Sequence[Question]) -> Numbers:
    """A number for each question's cluster, from its words and answers alone. Equal clusters are counted off."""
    wordings = defaultdict(list)
    for question, wording in zip(questions, answered_wordings(questions).tolist(), strict=True):
        wordings[cluster_of(question)].append(wording)
    repeats: Counter[str] = Counter()
    contents = {}
    for cluster, own in wordings.items():
        content = str(sorted(own))
        repeats[content] += 1
        contents[cluster] = f"{content} {repeats[content]}"
    return numbers_for([contents[cluster_of(question)] for question in questions])


def _plain_name(name: str) -> str:
    return re.sub(r"\.[a-z]{3,4}$", "", name.casefold().replace("\\", "/"))


def normal_words(text: str) -> str:
    return " ".join(words_of(text))


def numbers_for(texts: Sequence[str]) -> Numbers:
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
    def of(cls, split: Identities, train: Identities) -> "Overlap":
        pictures, repeated = split.pictures[:, 0], split.repeat_a_question(train)
        shared, distinct = np.unique(pictures[split.repeat_a_picture(train)]), np.setdiff1d(pictures, _NOTHING)
        return cls(len(shared), len(distinct), int(repeated.sum()), len(repeated))

    def __str__(self) -> str:
        questions = f"{self.questions:,} of its {self.of_questions:,} questions"
        return f"{self.images:,} of its {self.of_images:,} images and {questions}" if self.of_images else questions


def checksum(questions: Sequence[Question], store: "FeatureStore | None" = None) -> int:
    """Tell the split on which a confidence was fitted from the others. With a `store`, its names do not count."""
    picture = cache(lambda name: store.marks(name)[1] if store else name)
    return zlib.crc32("\n".join(sorted(f"{picture(q.image)} {q.text}" for q in questions)).encode())


def cluster_of(question: Question) -> str:
    """A question that names no picture stands alone."""
    return question.cluster or question.image or f"question {question.id}"


def cluster_numbers(questions: Sequence[Question]) -> Numbers:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(cluster_of(q), len(numbers)) for q in questions], dtype=np.int64)


def hash_fraction(cluster: str, salt: str) -> float:
    """A number in [0, 1), which the cluster's name and the `salt` alone decide."""
    return int.from_bytes(_digest(salt + cluster)[:6]) / 2**48


def hash_fractions(questions: Sequence[Question], salt: str) -> NDArray[np.float64]:
    """The `hash_fraction` of each question's cluster."""
    fraction = cache(lambda cluster: hash_fraction(cluster, salt))
    return np.array([fraction(cluster_of(q)) for q in questions])


def cut_by_cluster(
    questions: Sequence[Question], share: float, salt: str = ""
) -> tuple[list[Question], list[Question]]:
    """The questions of about `share` of the clusters, at least one, and the rest. No seed or order changes the cut."""
    fractions = hash_fractions(questions, salt)
    distinct = np.unique(fractions)
    first = fractions <= distinct[max(1, round(share * len(distinct))) - 1]
    return list(compress(questions, first)), list(compress(questions, ~first))


def sample(questions: Sequence[Question], most: int) -> list[Question]:
    """Whole clusters, with about `most` questions in all."""
    return cut_by_cluster(questions, min(1, most / len(questions)), "sample")[0]


def with_other_pictures(questions: Sequence[Question]) -> list[Question]:
    """Each asked of the picture of another, far from its own cluster. Empty if there is only one picture."""
    place = dict(zip((q.image for q in questions), hash_fractions(questions, "shuffle"), strict=True))
    images = sorted(place, key=lambda image: (place[image], image))
    other = dict(zip(images, np.roll(np.array(images, dtype=object), len(images) // 2), strict=True))
    return [q._replace(image=other[q.image], cluster="") for q in questions] if len(images) > 1 else []
