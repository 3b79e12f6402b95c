"""Decides when two answers are the same, and tallies the reference answers of each question.

Two spellings are one answer if they have the same canonical answer. There are two ways to make that: the official
normalisation of the VQA challenge (`normalise`), for data in its formats, and a light one for all other data (`fold`).
The official rules are reproduced exactly, quirks included, so that accuracies can be compared with published ones.
"""

import re
import unicodedata
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from fastvqa.data.columns import Column, Integers, ListColumn, Mask
from fastvqa.data.questions import Questions

# With this many references, a question counts as answered by a crowd, and an answer is worth more the more annotators
# gave it. With fewer, one annotator's word is all there is, and any match counts in full.
MIN_CROWD_SIZE = 4

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_COMMA_BETWEEN_DIGITS = re.compile(r"\d,\d")
_FULL_STOP = re.compile(r"\.(?!\d)")  # but not a decimal point
_MAX_FULL_STOPS = 32  # the official scorer removes no more than these
_NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_ARTICLES = {"a", "an", "the"}
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've somebody'll somebody's
    someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd there'd've
    there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll what're what's
    what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't would've
    wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
# Straightens the curly quotes that word processors put in, and deletes invisible characters.
_TYPOGRAPHY = str.maketrans("‘’“”", "''\"\"", "\0\u200b\ufeff")


def _official_replacements() -> dict[str, str]:
    """Return the words that the official scorer replaces: numbers, and contractions that have lost one apostrophe."""
    replacements = {}
    for contraction in _CONTRACTIONS.split():
        for position, character in enumerate(contraction):
            if character == "'":
                replacements[contraction[:position] + contraction[position + 1 :]] = contraction
    for value, word in enumerate(_NUMBER_WORDS):
        replacements[word] = str(value)
    replacements["none"] = "0"
    replacements["somebody'd"] = "somebodyd"  # the official table has this one the wrong way round
    return replacements


_REPLACEMENTS = _official_replacements()


def clean_whitespace(answer: str) -> str:
    """Turn newlines and tabs into spaces, and strip the space around an answer."""
    return answer.replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=1 << 18)
def normalise(answer: str) -> str:
    """Apply the VQA challenge's normalisation of punctuation, case, number words, articles and contractions."""
    original = clean_whitespace(answer)
    has_thousands_comma = _COMMA_BETWEEN_DIGITS.search(original)
    text = original
    for mark in _PUNCTUATION:
        if mark in original:
            is_beside_space = f"{mark} " in original or f" {mark}" in original
            replacement = "" if is_beside_space or has_thousands_comma else " "
            text = text.replace(mark, replacement)
    text = _FULL_STOP.sub("", text, count=_MAX_FULL_STOPS)
    words = [word for word in text.lower().split() if word not in _ARTICLES]
    return " ".join(_REPLACEMENTS.get(word, word) for word in words)


def normalise_textvqa(answer: str) -> str:
    """Apply TextVQA's normalisation: drop commas and question marks, make `'s` a word, and then `normalise`."""
    return normalise(answer.lower().replace(",", "").replace("?", "").replace("'s", " 's"))


@lru_cache(maxsize=1 << 18)
def fold(answer: str) -> str:
    """Remove differences of letter case, spacing and curly quotes, and no others.

    Unlike `normalise`, this keeps `B+` and `B-` apart, and `None` and `0`.
    """
    single_spaced = " ".join(answer.translate(_TYPOGRAPHY).split())
    return unicodedata.normalize("NFC", single_spaced.casefold())


def fold_without_outer_punctuation(answer: str) -> str:
    """Fold an answer, and strip the punctuation around it unless that is all it has."""
    folded = fold(answer)
    return folded.strip(f"{_PUNCTUATION}. ") or folded


def canonical_answer(answer: str, official: bool) -> str:
    """Return the form that all spellings of an answer share: by `normalise` if `official`, and otherwise by `fold`."""
    return normalise(answer) if official else fold(answer)


class Tally(NamedTuple):
    """How the annotators of some questions voted."""

    answers: ListColumn[str]  # each question's distinct canonical answers, the most frequent first
    counts: Integers  # for each item of those lists, how many annotators gave it


def answer_tally(questions: Questions, official: bool) -> Tally:
    """Count the references of each question by their `canonical_answer`."""

    @cache
    def compute() -> tuple[ListColumn[str], Integers]:
        return questions.answers.map(lambda answer: canonical_answer(answer, official)).tally()

    def counts_by_row() -> ListColumn[int]:
        answers, counts = compute()
        return ListColumn(Column.of_integers(counts), answers.lengths)

    rule = "official" if official else "plain"
    answers = questions.derived(f"{rule}_answers", lambda: compute()[0])
    counts = questions.derived(f"{rule}_counts", counts_by_row).items
    return Tally(answers, np.array(counts.values, np.int64)[counts.codes])


def are_all_right(questions: Questions) -> Mask:
    """Return, for each question, whether each reference is right in full: they are alternatives, or only a few."""
    return questions.alternatives.is_truthy() | (questions.answers.lengths < MIN_CROWD_SIZE)
