"""Rewrites a question that differs from a known wording only in form: by a typo, a contraction or a courtesy.

No rewriting may change the meaning. So a word is taken for a typo only if it is no word of English, and one slip of the
fingers leads to it from exactly one known word. Other languages have no dictionary here, so a model of one gets no
corrections, even of the words that it shares with English.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cache, cached_property
from importlib.util import find_spec
from itertools import pairwise

import numpy as np

from fastvqa.data.columns import ListColumn
from fastvqa.data.question import gaps_of, words_of
from fastvqa.data.questions import Questions
from fastvqa.reliability.phrases import NEGATIONS, phrase_hash

# Each pair says the same, in words as `words_of` splits them. A form that training lacked becomes the other.
_CONTRACTIONS = (
    *((f"{word} 's", f"{word} is") for word in ("what", "where", "who", "how", "it", "that", "there")),
    *((f"{word}s", f"{word} is") for word in ("what", "where", "that", "there")),
    *((f"{word} re", f"{word} are") for word in ("what", "where", "they")),
    *((f"{verb}n t", f"{verb} not") for verb in ("is", "are", "was", "were", "does", "do", "did", "has", "have")),
    ("can t", "cannot"),
)
# Courtesies are dropped unless training had them. Few are safe to drop from the end: "what does this tell me?"
_CLOSINGS = ("thank you", "thanks", "please", "pls")
_OPENINGS = (
    *(f"{verb} you {please}tell me" for verb in ("can", "could", "would") for please in ("please ", "")),
    *("i would like to know", "i d like to know", "i want to know", "do you know", "i wonder", "let me know"),
    *("tell me", "excuse me", "kindly", "hello", "hi", "hey"),
    *_CLOSINGS,
)
# "do you know where it is?" asks where it is, but "do you know this man?" is a question of its own.
_MUST_FOLLOW = {"do you know": "(?= (?:what|which|where|when|who|whose|why|how|if|whether) )"}
_QUOTING = ("say", "says", "said", "saying", "read", "reads", "word", "words")  # what follows these is no courtesy
_KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_VOWELS = "aeiouy"
_MIN_WORD_LENGTH = 4  # of a word and of its typo. Anything shorter is too often an abbreviation, as "gre" is.
_MIN_ENGLISH_FRACTION = 2 / 3  # of a model's words. The dictionary has 0.9 of VQA-RAD's.


class Respeller:
    """Rewrites questions towards the wordings of one model.

    Args:
        words: The words that the model knows.
        phrases: The hashes of training's phrases.
    """

    def __init__(self, words: Sequence[str], phrases: Container[int]) -> None:
        self._words = set(words)
        self._phrases = phrases
        self._typos_by_initial: dict[str, dict[str, str | None]] = {}

    def __call__(self, questions: Questions) -> Questions:
        """Return the questions, with the known form in the place of each text that has one."""
        words = questions.words
        may_change = words.count_where(words.items.array(self._may_be_rewritten, bool)) > 0
        if not may_change.any():
            return questions
        candidates = questions[may_change].one_for_each_text()
        respelled = {}
        for text, old_words in zip(candidates.text, candidates.words, strict=True):
            new_words = self._respell(old_words)
            if new_words != old_words:
                respelled[text] = new_words
        if not respelled:
            return questions
        is_changed = questions.text.is_in(respelled)
        new_words_by_row = ListColumn.split(questions.text.take(is_changed), respelled.__getitem__)
        rows = np.where(is_changed, len(questions) + is_changed.cumsum() - 1, np.arange(len(questions)))
        new_texts = {text: _punctuated_like(text, new_words) for text, new_words in respelled.items()}
        return questions.replace(
            text=questions.text.map(lambda text: new_texts.get(text, text)),
            words=ListColumn.concatenate([words, new_words_by_row]).take(rows),
        )

    def _may_be_rewritten(self, word: str) -> bool:
        return word in self._last_words_of_forms or self._correction(word) is not None

    def _respell(self, words: Sequence[str]) -> tuple[str, ...]:
        text = " ".join(self._correction(word) or word for word in words)
        for pattern, replacement in self.rewrites:
            text = re.sub(pattern, replacement, text)
        return tuple(text.split())

    @cached_property
    def rewrites(self) -> list[tuple[str, str]]:
        """Regular expressions with their replacements, for a question's words once they are joined by spaces."""
        rewrites = [(f"(?<![^ ]){form}(?![^ ])", known_form) for form, known_form in self._contractions.items()]
        if any_opening := "|".join(form + _MUST_FOLLOW.get(form, "") for form in self._unknown(_OPENINGS)):
            rewrites.append((f"^(?:(?:{any_opening}) )+", ""))
        if any_closing := "|".join(self._unknown(_CLOSINGS)):
            not_quoted = "".join(f"(?<! {word})" for word in _QUOTING)
            rewrites.append((f"{not_quoted}(?: (?:{any_closing})){{1,3}}$", ""))
        return rewrites

    @cached_property
    def _contractions(self) -> dict[str, str]:
        """For each form of a contraction that training lacked, the form to put in its place."""
        replacements = {}
        for short, long in _CONTRACTIONS:
            if not self._knows_all(short):
                replacements[short] = long
            elif not self._knows_all(long):
                replacements[long] = short
        return replacements

    def _unknown(self, forms: Sequence[str]) -> list[str]:
        return [form for form in forms if not self._knows_all(form)]

    @cached_property
    def _last_words_of_forms(self) -> set[str]:
        return {form.split()[-1] for form in (*self._contractions, *self._unknown(_OPENINGS))}

    def _knows_all(self, form: str) -> bool:
        words = form.split()
        return all(phrase_hash(phrase) in self._phrases for phrase in [*words, *map(" ".join, pairwise(words))])

    def typos(self) -> dict[str, str]:
        """Return every typo that is corrected, with its correction."""
        initials = sorted({word[0] for word in self._words})
        slips = (slip for initial in initials for slip in self._slips_starting_with(initial))
        return {slip: word for slip in slips if (word := self._correction(slip))}

    def _correction(self, word: str) -> str | None:
        """Return the known word of which this is a typo, or None if it is no typo."""
        if word in self._words or word in NEGATIONS:  # the dictionary lacks "dont", which is a slip of "donut"
            return None
        meant = self._slips_starting_with(word[0]).get(word)
        if meant is None or not self._is_english:
            return None
        return meant if meant in _english() and word not in _english() else None

    @cached_property
    def _is_english(self) -> bool:
        """Whether the model's language is English, to judge by those of its words that can have a typo."""
        words = [word for word in self._words if len(word) >= _MIN_WORD_LENGTH and word.isalpha()]
        return sum(word in _english() for word in words) >= _MIN_ENGLISH_FRACTION * len(words)

    def _slips_starting_with(self, initial: str) -> dict[str, str | None]:
        """Return the slips of the known words with this first letter, each with its word, or None if it has several."""
        if initial not in self._typos_by_initial:
            slips: dict[str, str | None] = {}
            for word in sorted(word for word in self._words if word[0] == initial):
                for slip in set(_slips(word)):
                    slips[slip] = None if slip in slips else word
            self._typos_by_initial[initial] = slips
        return self._typos_by_initial[initial]


def _punctuated_like(text: str, words: Sequence[str]) -> str:
    """Join `words` into a question, with what stands between them in `text`, so that "3.5" does not become "3 5"."""
    gaps = defaultdict(list)
    for pair, gap in zip(pairwise(words_of(text)), gaps_of(text)[1:], strict=False):
        gaps[pair].append(gap)
    later = [(gaps[pair].pop(0) if gaps[pair] else " ") + pair[1] for pair in pairwise(words)]
    return "".join([*words[:1], *later, "?"])


def _slips(word: str) -> Iterator[str]:
    """Yield what one slip of the fingers makes of a word.

    The first letter stays, since a prefix can reverse the meaning, as in "atypical". And no vowel takes the place of
    another, since technical terms that a dictionary lacks differ just so, as "peroneal" does from "perineal".
    Nor is the last letter dropped, which makes "cardia" of "cardiac".
    """
    if len(word) < _MIN_WORD_LENGTH or not (word.isascii() and word.isalpha()):
        return
    for place in range(1, len(word)):
        before = word[:place]
        letter = word[place]
        after = word[place + 1 :]
        if after and len(word) > _MIN_WORD_LENGTH:
            yield before + after
        yield before + letter + letter + after
        yield before + after[:1] + letter + after[1:]
        for key in _keys_beside(letter):
            yield before + letter + key + after
            yield before + key + letter + after
            if key not in _VOWELS or letter not in _VOWELS:
                yield before + key + after


@cache
def _keys_beside(letter: str) -> str:
    """Return the keys to the left and the right of a letter."""
    row = next(row for row in _KEYBOARD if letter in row)
    place = row.index(letter)
    return row[max(place - 1, 0) : place + 2].replace(letter, "")


@cache
def _english() -> Container[str]:
    """Return the words of English. A bare training machine may lack the dictionary, and then corrects nothing."""
    if not find_spec("spellchecker"):
        return ()
    from spellchecker import SpellChecker

    return SpellChecker().word_frequency.dictionary
