"""Draws synthetic questions and annotators' answers whose statistics resemble those of VQA v2.

What reading and indexing questions costs depends on how often texts, words and answers repeat. At VQA v2's size, about
a third of these texts are distinct, they use some 14,000 words and 65 types, and the answers have well over 100,000
spellings, of which about 3,000 are frequent enough to become classes.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

ANNOTATORS = 10
TYPES = 65
WORDS = 14_000
OPEN_ANSWERS = 28_000  # those that can be the usual answer to a question of the answer type "other"

_ANSWER_TYPES = ("yes/no", "other", "number", "other", "yes/no", "other", "yes/no", "other")  # of the types, in turn
_NUMBER_WORDS = {"1": "one", "2": "two", "3": "three", "4": "four", "5": "five"}
_SYLLABLES = ["".join(letters) for letters in product("bdfgklmprstvz", "aeiou")]

T = TypeVar("T")


class SyntheticQuestion(NamedTuple):
    """A question with its annotations, but no image yet."""

    text: str
    question_type: str
    answer_type: str
    answers: list[str]  # one from each annotator


class _Text(NamedTuple):
    """A wording that many questions may share."""

    text: str
    question_type: str
    answer_type: str
    usual_answer: str


def draw_questions(count: int, random: Generator) -> Iterator[SyntheticQuestion]:
    """Yield `count` questions. A third have a text of their own, and the rest repeat those texts by a Zipf law."""
    words = [_word(rank) for rank in range(OPEN_ANSWERS)]
    answers = {
        "yes/no": _zipf_stream(["yes", "no"], random, offset=20),
        "number": _zipf_stream([str(number) for number in range(100)], random, exponent=2, offset=3),
        "other": _zipf_stream(words, random),
    }
    texts = _draw_texts(max(count // 3, 1), words, answers, random)
    repeats = _zipf_ranks(len(texts), count - len(texts), random)
    for row in random.permutation(np.concatenate([np.arange(len(texts)), repeats])).tolist():
        text = texts[row]
        likely_answers = answers[text.answer_type]
        truth = text.usual_answer if random.random() < 0.4 else next(likely_answers)
        given = _annotate(truth, text.answer_type, likely_answers, random)
        yield SyntheticQuestion(text.text, text.question_type, text.answer_type, given)


def _draw_texts(count: int, words: list[str], answers: dict[str, Iterator[str]], random: Generator) -> list[_Text]:
    """Return texts of six words on average. Each opens with the two words that name its type."""
    openings = [f"{words[kind // 8]} {words[10 + kind % 8]}" for kind in range(TYPES)]
    kinds = _zipf_stream(list(range(TYPES)), random)
    later_words = _zipf_stream(words[:WORDS], random, exponent=1.2)
    texts = []
    for length in (2 + random.poisson(2.2, count)).tolist():
        kind = next(kinds)
        answer_type = _ANSWER_TYPES[kind % len(_ANSWER_TYPES)]
        rest = " ".join(next(later_words) for _ in range(length))
        text = f"{openings[kind].capitalize()} {rest}?"
        texts.append(_Text(text, openings[kind], answer_type, next(answers[answer_type])))
    return texts


def _annotate(truth: str, answer_type: str, likely_answers: Iterator[str], random: Generator) -> list[str]:
    """Return each annotator's answer: the truth, its one rival, another likely answer, or a spelling of their own."""
    agreement = random.beta(2, 0.9)
    rival = next(likely_answers)
    given = []
    for agrees, habit in random.random((ANNOTATORS, 2)).tolist():
        if agrees < agreement:
            given.append(truth)
        elif habit < 0.5 or answer_type == "yes/no":
            given.append(rival)
        elif habit < 0.75:
            given.append(next(likely_answers))
        elif answer_type == "number":
            given.append(_NUMBER_WORDS.get(truth, f"about {truth}"))
        elif habit < 0.94:
            given.append(f"{next(likely_answers)} {truth}")
        elif habit < 0.97:
            given.append(f"a {truth}")  # VQA's normalisation takes this and the next for the truth
        else:
            given.append(f"{truth}.")
    return given


def _word(rank: int) -> str:
    """Return a made-up word. Each rank has its own, and the frequent words are the shorter ones."""
    rest, last = divmod(rank + len(_SYLLABLES), len(_SYLLABLES))
    word = _SYLLABLES[last]
    while rest:
        rest, last = divmod(rest, len(_SYLLABLES))
        word += _SYLLABLES[last]
    return word


def _zipf_ranks(size: int, count: int, random: Generator, exponent: float = 1, offset: int = 10) -> NDArray[np.int64]:
    """Draw `count` ranks below `size`, with chances in proportion to (rank + offset) ** -exponent."""
    weights = np.arange(offset, offset + size, dtype=float) ** -exponent
    return random.choice(size, count, p=weights / weights.sum())


def _zipf_stream(values: list[T], random: Generator, exponent: float = 1, offset: int = 10) -> Iterator[T]:
    """Yield `values` without end, the earlier ones more often."""
    while True:
        for rank in _zipf_ranks(len(values), 10_000, random, exponent, offset).tolist():
            yield values[rank]
