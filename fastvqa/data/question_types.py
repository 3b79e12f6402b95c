"""Gives a question its type from its opening words, if its file names no type or it is asked of a trained model.

An opening is a question's first few words, such as "how many" or "what color is". Prepared data stores a list of
openings, and a question's type is the longest of them with which it starts.
"""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from fastvqa.data.question import Question, words_of

OTHER = "none of the above"  # the type of a question that starts with no known opening; the name is VQA's
_MAX_OPENING_WORDS = 5  # of any opening, including VQA's own types
_MAX_LEARNT_WORDS = 3  # of an opening that is learnt from the questions
_MIN_QUESTIONS = 20  # that a learnt opening must start
_SAMPLE_SIZE = 2000  # questions that are looked at to tell whether the data's own types are openings


def type_of(text: str, openings: Collection[str]) -> str:
    """Return the longest of `openings` with which the text starts, or `OTHER`."""
    return _longest_opening(words_of(text), openings)


def openings_of(text: str) -> list[str]:
    """Return the text's first word, its first two words, and so on, up to the greatest length of an opening."""
    words = words_of(text)[:_MAX_OPENING_WORDS]
    return [" ".join(words[:length]) for length in range(1, len(words) + 1)]


def with_types(splits: dict[str, list[Question]]) -> tuple[dict[str, list[Question]], list[str]]:
    """Give a type to each question that has none.

    The openings come from train, or from the first split if there is no train. If that split's own types are openings,
    as VQA's are, those are used. Otherwise the most frequent openings are learnt from its questions.

    Returns:
        The splits, in which every question now has a type, and the sorted openings.
    """
    source = "train" if splits.get("train") else next(iter(splits))
    named_types = {question.type for question in splits[source]} - {"", OTHER}
    if _are_openings(named_types, splits[source][:_SAMPLE_SIZE]):
        starts = _first_words(splits, _MAX_OPENING_WORDS)
        openings = sorted(named_types)
    else:
        starts = _first_words(splits, _MAX_LEARNT_WORDS)
        openings = _frequent_openings(starts[source])

    known_openings = set(openings)

    @cache
    def type_of_start(start: str) -> str:
        return _longest_opening(start.split(), known_openings)

    typed_splits: dict[str, list[Question]] = {name: [] for name in splits}
    for name, questions in splits.items():
        for question, start in zip(questions, starts[name], strict=True):
            typed = question if question.type else question._replace(type=type_of_start(start))
            typed_splits[name].append(typed)
    return typed_splits, openings


def _are_openings(types: Collection[str], questions: Sequence[Question]) -> bool:
    """Return whether most of the questions have one of `types`, and start with its words."""
    typed = [question for question in questions if question.type in types]
    matches = sum(" ".join(words_of(question.text)).startswith(question.type) for question in typed)
    return matches > len(questions) / 2


def _first_words(splits: dict[str, list[Question]], count: int) -> dict[str, list[str]]:
    """Return, for each split, the first `count` words of each question, joined by spaces."""
    starts = {}
    for name, questions in splits.items():
        starts[name] = [" ".join(words_of(question.text)[:count]) for question in questions]
    return starts


def _frequent_openings(starts: Iterable[str]) -> list[str]:
    """Return the openings that each start at least 0.5% of the questions, and at least `_MIN_QUESTIONS`.

    `starts` has each question's first words. Longer openings are found first, and a shorter one counts only the
    questions that none of those covers.
    """
    uncovered = Counter(starts)
    min_count = max(_MIN_QUESTIONS, uncovered.total() // 200)
    openings: list[str] = []
    for length in range(_MAX_LEARNT_WORDS, 0, -1):
        opening_of = {start: " ".join(start.split()[:length]) for start in uncovered}
        counts: Counter[str] = Counter()
        for start, count in uncovered.items():
            if len(start.split()) >= length:
                counts[opening_of[start]] += count
        frequent = {opening for opening, count in counts.items() if count >= min_count}
        openings += frequent
        uncovered = Counter({start: count for start, count in uncovered.items() if opening_of[start] not in frequent})
    return sorted(openings)


def _longest_opening(words: list[str], openings: Collection[str]) -> str:
    """Return the longest of `openings` with which the words start, or `OTHER`."""
    for length in range(min(_MAX_OPENING_WORDS, len(words)), 0, -1):
        opening = " ".join(words[:length])
        if opening in openings:
            return sys.intern(opening)  # thousands of questions share each type
    return OTHER
