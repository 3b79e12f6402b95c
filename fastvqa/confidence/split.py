"""Which of val's pictures may choose things, and which are kept to test the thresholds of risk."""

import hashlib
import zlib
from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.question import Question

FITTING_SHARE = 0.25


def fingerprint(questions: Sequence[Question]) -> int:
    return zlib.crc32("\n".join(sorted(f"{q.image} {q.text}" for q in questions)).encode())


def picture_of(question: Question) -> str:
    """What dependent questions share. A question that names no picture stands alone."""
    return question.cut_key or question.image or f"question {question.id}"


def picture_numbers(questions: Sequence[Question]) -> NDArray[np.int64]:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(picture_of(q), len(numbers)) for q in questions], dtype=np.int64)


def lottery(questions: Sequence[Question]) -> NDArray[np.float64]:
    """A number in [0, 1) for each question, drawn by its picture's name alone."""
    digests = (hashlib.sha256(f"fitting {picture_of(q)}".encode()).digest() for q in questions)
    return np.array([int.from_bytes(digest[:6]) / 2**48 for digest in digests])


def fitting_rows(questions: Sequence[Question], share: float = FITTING_SHARE) -> NDArray[np.bool_]:
    """True for the questions of about `share` of the pictures, and of at least one.

    A picture stays on its side whatever the seed, the order or the other pictures, and a larger share only adds to
    a smaller one. So a picture that once chose an epoch never tests a threshold in a later calibration.
    """
    draws = lottery(questions)
    return draws <= max(share, draws.min())


def split_val(val: Sequence[Question]) -> tuple[list[Question], list[Question]]:
    """The questions that may choose an epoch, a rank or anything else that changes an answer, and the rest."""
    fitting = fitting_rows(val)
    return list(compress(val, fitting)), list(compress(val, ~fitting))
