"""Content hashes, which tell whether two images, or two texts, are the same.

An image's content hash is that of its file's bytes or, for imported features, of their values. A text is hashed after
`normalised_text`, so that case and punctuation do not count. No hash depends on a file's name, a machine or a
precision. Runs store these hashes, so none of them may ever change.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.columns import Column
from fastvqa.data.question import words_of
from fastvqa.data.questions import Questions

Hashes = NDArray[np.int64]
NO_HASH = 0  # the hash of an empty text, such as the name of the image of a question that has none


def content_hash(content: Path | bytes | memoryview) -> str:
    """Return 24 hexadecimal digits that identify a file's content, or some bytes."""
    if isinstance(content, Path):
        content = content.read_bytes()
    return hashlib.sha256(content).hexdigest()[:24]


def normalised_text(text: str) -> str:
    """Return the words of a text in lower case, without punctuation, and with one space between them."""
    return " ".join(words_of(text))


def hash_texts(texts: Iterable[str]) -> Hashes:
    """Return a 64-bit hash of each text, exactly as it is written. An empty text gets `NO_HASH`."""
    column = Column.of(texts).compact()
    hashes = hash_bytes(text.encode() for text in column.values)
    hashes[[code for code, text in enumerate(column.values) if not text]] = NO_HASH
    return hashes[column.codes]


def hash_bytes(contents: Iterable[bytes]) -> Hashes:
    """Return the first 64 bits of the SHA-256 of each byte string."""
    digests = bytearray()
    for content in contents:
        digests += hashlib.sha256(content).digest()[:8]
    return np.frombuffer(digests, ">i8").astype(np.int64)


def is_among(hashes: Hashes, others: Hashes) -> NDArray[np.bool_]:
    """Return whether each of `hashes` is among `others`, as `np.isin` does, but several times faster."""
    if not others.size:
        return np.zeros(hashes.shape, bool)
    ordered = np.sort(others, axis=None)
    places = np.searchsorted(ordered, hashes).clip(max=len(ordered) - 1)
    return np.asarray(ordered[places] == hashes)


def normalised_texts(questions: Questions) -> Column[str]:
    """Return the `normalised_text` of each question, from the words into which it has already been split."""
    distinct = Column.of(map(" ".join, questions.one_for_each_text().words))
    return distinct.take(questions.text.compact().codes)


def text_and_answer_hashes(questions: Questions) -> Hashes:
    """Return a hash of each question's words and answers, whatever its image."""
    normalised_answer = cache(normalised_text)
    texts = []
    for text, answers in zip(normalised_texts(questions), questions.answers, strict=True):
        texts.append("|".join([text, *map(normalised_answer, sorted(answers))]))
    return hash_texts(texts)


def group_content_hashes(questions: Questions) -> Hashes:
    """Return, for each question, a hash of the words and answers of all the questions in its group.

    It identifies a group of related questions without the names or the content of its images. Groups with equal
    content are numbered in order of appearance, so that they still get different hashes.
    """
    hashes_by_group = defaultdict(list)
    for group, question_hash in zip(questions.group_names, text_and_answer_hashes(questions).tolist(), strict=True):
        hashes_by_group[group].append(question_hash)

    occurrences: Counter[str] = Counter()
    description = {}
    for group, hashes in hashes_by_group.items():
        content = str(sorted(hashes))
        occurrences[content] += 1
        description[group] = f"{content} {occurrences[content]}"
    return hash_texts(questions.group_names.map(description.__getitem__))
