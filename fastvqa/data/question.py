"""The record that every layout is read into."""

import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

import regex

MAX_QUESTION_LENGTH = 2000
MAX_ANSWER_LENGTH = 1000
MAX_ANSWERS = 100

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# Scripts written without spaces go by character; elsewhere a word keeps its combining marks.
_WORD_RULE = "{}{}*|'s(?!{})|{}+|{}"
_CLASSES = _UNSPACED, r"\p{M}", r"\w", rf"[\w--{_UNSPACED}]", r"\p{S}"
_WORD = regex.compile(_WORD_RULE.format(*_CLASSES), regex.VERSION1)
_ASCII_WORD = re.compile(r"\w+|'s\b|[$+<=>^`|~]", re.ASCII)  # the same rule, several times as quick


class Question(NamedTuple):
    id: int | str
    image: str  # its key in the image store; empty when the file names no image
    text: str
    answers: tuple[str, ...] = ()  # empty in a split that has no answers
    type: str = ""
    answer_type: str = ""
    consensus: str | None = None  # VQA's multiple_choice_answer
    official: bool = False  # whether the VQA challenge's normalisation applies
    named_image: str = ""  # as the question's own file wrote it, when `image` is a key of the store
    alternatives: bool = False  # whether each of `answers` is right in full, however many there are
    cluster: str = ""  # what it must stay together with, if that is not named by `image`; see identity.py
    group: str = ""  # its patient, study or video
    choices: tuple[str, ...] = ()  # the answers among which it is asked
    textvqa: bool = False  # whether the normalisation is TextVQA's form of the official one


def words_of(text: str) -> list[str]:
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    return _WORD.findall(text.casefold().replace("’", "'"))


def plain_word_pattern() -> str:
    """The rule of `words_of` with each class spelt out as ranges, for the standard library's `re`."""
    characters = "".join(map(chr, range(sys.maxunicode + 1)))

    def ranges(members: str) -> str:
        runs = regex.findall(f"{members}+", characters, regex.VERSION1)
        return "[" + "".join(f"{re.escape(run[0])}-{re.escape(run[-1])}" for run in runs) + "]"

    return _WORD_RULE.format(*map(ranges, _CLASSES))


def count_truncated(questions: Iterable[Question], max_words: int) -> int:
    return sum(len(q.text) > max_words and len(words_of(q.text)) > max_words for q in questions)
