"""The rule of --matching contains: a reply is right if it holds a reference as whole words.

Both are first normalised as in VQA. Beyond VQA's own rule, punctuation in any script is dropped, a full-width digit is
a digit, and each character is a word in the scripts that have no spaces. The signs of -5, 1/2 and B+ are kept.

A mention does not count if the reply denies it, as in "not red", or offers it among others, as in "red or blue" or
"3-4". A reply with both yes and no holds neither.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import regex

from fastvqa.data.answers import fold, normalise
from fastvqa.data.question import UNSPACED_SCRIPTS
from fastvqa.ingest.signs import dash_readings, protect_signs

_BEFORE_VULGAR_FRACTION = regex.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")  # or NFKC would turn 1½ into 11/2
_BEFORE_EXPONENT = regex.compile(r"(?<=\d)(?=[⁻⁰¹²³⁴-⁹])")  # and 10³ into 103
_THOUSANDS_COMMA = regex.compile(r"(?<=\d),(?=\d{3})")
# All punctuation but the point of 2.5, the colon of 9:30, and an apostrophe inside a word.
_PUNCTUATION = regex.compile(r"(?!(?<![^\W\d])\.\d|(?<=\d):\d|(?<=\w)'\w)\p{P}")
_UNSPACED_CHARACTER = regex.compile(rf"{UNSPACED_SCRIPTS}\p{{M}}*")
_YES_AND_NO = (" yes ", " no ")
_END_OF_CLAUSE = regex.compile(r"[.,;:!?](?:\s|$)|[。，、；！？\n]")
_BETWEEN_ITEMS = regex.compile(r",(?!\d{3})|[，、\n]")
_MIN_LIST_ITEMS = 3
_MAX_ITEM_WORDS = 2
_UNIT = r"(?:\p{Sc} |° (?:[cf] )?)?"  # a currency or a degree, each of which is a word of its own
# These two stand around a mention in normalised words, where a comma between spaces ends each clause.
_NOT_DENIED = r"(?<! (?:no|not|non|never|neither|nor|without|or|\w+n't|不|不 是|没|没 有)(?: \p{Sc})?)"
_NOT_BEFORE_OR = rf"(?!{_UNIT}(?:, (?:[^ ,]+ ){{0,{_MAX_ITEM_WORDS}}})*or )"  # as "red" is in "red, dark green or blue"
_NUMBER = r"\d{1,20}+(?:\.\d{1,20}+)?"
_BARE_NUMBER = regex.compile(f" {_NUMBER} ")
# Such as 3-4 or 3 to 4, but no part of a name, a date or a time, nor the change "from 3 to 4".
_RANGE = regex.compile(rf"(?<![\w.:/-]|(?i:from) )({_NUMBER})(?:[-–]| to )({_NUMBER})(?![-:/]\d)")


@lru_cache(maxsize=1 << 16)
def spaced_words(text: str) -> str:
    """Return the normalised words of a text, with one space before each and after the last."""
    if not text.isascii():
        text = _BEFORE_VULGAR_FRACTION.sub(" ", text)
        text = _BEFORE_EXPONENT.sub("^", text)
        text = _UNSPACED_CHARACTER.sub(r" \g<0> ", unicodedata.normalize("NFKC", text))
    text = fold(protect_signs(text))  # in this order, since `fold` loses the ends of lines
    if not text.isalnum():
        text = _PUNCTUATION.sub(" ", _THOUSANDS_COMMA.sub("", text))
    return f" {normalise(text)} "


def held_answers(reply: str, answers: Sequence[str]) -> list[str]:
    """Return those of the `answers` that a reply holds as whole words, and neither denies nor lists among others."""
    held: set[str] = set()
    for reading in dash_readings(reply):
        words = spaced_words(reading)
        mentions = {mention for mention in map(spaced_words, answers) if mention.strip() and mention in words}
        held.update(mention for mention in mentions if _is_asserted(mention, reading))
    return [answer for answer in answers if spaced_words(answer) in held]


def _is_asserted(mention: str, reply: str) -> bool:
    """Return whether a reply gives some of its `spaced_words` as its answer."""
    words = spaced_words(reply)
    if mention == words:
        return True
    if mention in _YES_AND_NO:
        return not all(word in words for word in _YES_AND_NO)
    if _is_bare_list(reply):
        return False
    if _BARE_NUMBER.fullmatch(mention):
        reply = _without_ranges(reply)
    clauses = " ,".join(spaced_words(clause).rstrip() for clause in _END_OF_CLAUSE.split(reply))
    across_clauses = "(?: ,)* ".join(map(regex.escape, mention.split()))
    return bool(regex.search(f"{_NOT_DENIED} {across_clauses} {_NOT_BEFORE_OR}", f"{clauses} "))


def _without_ranges(reply: str) -> str:
    """Return a reply with "some" in the place of each range. Numbers that fall, as in a score of 2-1, are no range."""
    return _RANGE.sub(lambda match: "some" if float(match[1]) < float(match[2]) else match[0], reply)


def _is_bare_list(reply: str) -> bool:
    """Return whether a reply is only a list of short items, such as "red, green, blue"."""
    lengths = [len(item.split()) for item in _BETWEEN_ITEMS.split(reply) if item.strip()]
    return len(lengths) >= _MIN_LIST_ITEMS and max(lengths) <= _MAX_ITEM_WORDS


def held_reference(reply: str, references: Sequence[str]) -> str:
    """Return the most frequent of the references that a reply holds, or the empty text."""
    held = held_answers(reply, references)
    votes = Counter(map(spaced_words, held))
    return max(held, key=lambda reference: votes[spaced_words(reference)], default="")


def held_choice(reply: str, choices: Sequence[str]) -> str:
    """Return the one choice that a reply holds, or the empty text. "red" does not count within "dark red"."""
    held = held_answers(reply, choices)
    longest = max(held, key=len, default="")
    mention = spaced_words(longest)
    names_others = any(spaced_words(choice) not in mention for choice in held)
    # A longer choice that was denied, as in "not dark red", leaves its part held.
    longer = [words for words in map(spaced_words, choices) if mention in words and mention != words]
    if names_others or any(words in spaced_words(reply) for words in longer):
        return ""
    alike = {choice for choice in held if spaced_words(choice) == mention}
    if len(alike) > 1:  # such as "Aa" and "aa", of which the reply must spell out one
        alike = {choice for choice in alike if regex.search(rf"(?<!\w){regex.escape(choice)}(?!\w)", reply)}
    return alike.pop() if len(alike) == 1 else ""
