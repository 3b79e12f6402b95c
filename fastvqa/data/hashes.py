"""Content hashes, which tell whether two images, or two texts, are the same.

An image's content hash is that of its file's bytes or, for imported features, of their values. A text is hashed after
`normalised_text`, so that case and punctuation do not count. No hash depends on a file's name, a machine or a
precision. Runs store these hashes, so none of them may ever change.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.groups import group_of
from fastvqa.data.question import Question, words_of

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


def hash_texts(texts: Sequence[str]) -> Hashes:
    """Return a 64-bit hash of each text, exactly as it is written. An empty text gets `NO_HASH`."""

    @cache  # most texts repeat
    def hash_text(text: str) -> int:
        if not text:
            return NO_HASH
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)

    return np.array([hash_text(text) for text in texts], dtype=np.int64)


def text_and_answer_hashes(questions: Sequence[Question]) -> Hashes:
    """Return a hash of each question's words and answers, whatever its image."""
    texts = []
    for question in questions:
        parts = [question.text, *sorted(question.answers)]
        texts.append("|".join(map(normalised_text, parts)))
    return hash_texts(texts)


def group_content_hashes(questions: Sequence[Question]) -> Hashes:
    """Return, for each question, a hash of the words and answers of all the questions in its group.

    It identifies a group of related questions without the names or the content of its images. Groups with equal
    content are numbered in order of appearance, so that they still get different hashes.
    """
    hashes_by_group = defaultdict(list)
    for question, question_hash in zip(questions, text_and_answer_hashes(questions).tolist(), strict=True):
        hashes_by_group[group_of(question)].append(question_hash)

    occurrences: Counter[str] = Counter()
    description = {}
    for group, hashes in hashes_by_group.items():
        content = str(sorted(hashes))
        occurrences[content] += 1
        description[group] = f"{content} {occurrences[content]}"
    return hash_texts([description[group_of(question)] for question in questions])
