"""The rule of --matching contains: a reply is right if it holds a reference as whole words.

Both are first normalised as in VQA. Beyond VQA's own rule, punctuation in any script is dropped, a full-width digit is
a digit, and each character is a word in the scripts that have no spaces. A reply with both yes and no holds neither.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import regex

from fastvqa.data.answers import fold, normalise
from fastvqa.data.question import UNSPACED_SCRIPTS

_THOUSANDS_COMMA = regex.compile(r"(?<=\d),(?=\d{3})")
# All punctuation but the point of 2.5, the colon of 9:30, and an apostrophe inside a word.
_PUNCTUATION = regex.compile(r"(?!(?<![^\W\d])\.\d|(?<=\d):\d|(?<=\w)'\w)\p{P}")
_UNSPACED_CHARACTER = regex.compile(rf"{UNSPACED_SCRIPTS}\p{{M}}*")


@lru_cache(maxsize=1 << 16)
def spaced_words(text: str) -> str:
    """Return the normalised words of a text, with one space before each and after the last."""
    text = fold(text)
    if not text.isascii():
        text = _UNSPACED_CHARACTER.sub(r" \g<0> ", unicodedata.normalize("NFKC", text))
    if not text.isalnum():
        text = _PUNCTUATION.sub(" ", _THOUSANDS_COMMA.sub("", text))
    return f" {normalise(text)} "


def held_answers(reply: str, answers: Sequence[str]) -> list[str]:
    """Return those of the `answers` that a reply holds as whole words."""
    words = spaced_words(reply)
    held = [answer for answer in answers if spaced_words(answer) in words and spaced_words(answer).strip()]
    if " yes " in words and " no " in words:
        return [answer for answer in held if spaced_words(answer) not in (" yes ", " no ")]
    return held


def held_reference(reply: str, references: Sequence[str]) -> str:
    """Return the most frequent of the references that a reply holds, or the empty text."""
    held = held_answers(reply, references)
    votes = Counter(map(spaced_words, held))
    return max(held, key=lambda reference: votes[spaced_words(reference)], default="")


def held_choice(reply: str, choices: Sequence[str]) -> str:
    """Return the one choice that a reply holds, or the empty text. "red" does not count within "dark red"."""
    held = held_answers(reply, choices)
    longest = max(held, key=len, default="")
    if all(spaced_words(choice) in spaced_words(longest) for choice in held):
        return longest
    return ""
