"""Gives a question its type from its opening words, if its file names no type or it is asked of a trained model.

An opening is a question's first few words, such as "how many" or "what color is". Prepared data stores a list of
openings, and a question's type is the longest of them with which it starts.
"""

from collections import Counter
from collections.abc import Collection

import numpy as np

from fastvqa.data.columns import Column, ListColumn
from fastvqa.data.questions import Questions

OTHER = "none of the above"  # the type of a question that starts with no known opening; the name is VQA's
_MAX_OPENING_WORDS = 5  # of any opening, including VQA's own types
_MAX_LEARNT_WORDS = 3  # of an opening that is learnt from the questions
_MIN_QUESTIONS = 20  # that a learnt opening must start
_SAMPLE_SIZE = 2000  # questions that are looked at to tell whether the data's own types are openings


def types_by_opening(questions: Questions, openings: Collection[str]) -> Column[str]:
    """Return, for each question, the longest of `openings` with which it starts, or `OTHER`."""
    matches = matching_openings(questions.one_for_each_text().words, openings)
    codes = np.full(len(matches), len(matches.items.values))
    has_match = matches.lengths > 0
    codes[has_match] = matches.items.codes[matches.offsets[1:][has_match] - 1]
    names = Column.of([*matches.items.values, OTHER])
    return names.take(codes[questions.text.compact().codes])


def matching_openings(words: ListColumn[str], openings: Collection[str]) -> ListColumn[str]:
    """Return, for each row of words, those of `openings` with which it starts, the shortest first."""
    starts = words.truncate(_MAX_OPENING_WORDS)
    items = starts.items.compact()
    code_of = {word: code for code, word in enumerate(items.values)}
    codes_by_place = starts.padded(items.codes, -1, min_width=_MAX_OPENING_WORDS).T.copy()
    names = list(dict.fromkeys(openings))
    matches = np.full((len(words), _MAX_OPENING_WORDS), -1, np.int32)  # for each length, the opening's index
    for index, name in enumerate(names):
        if name.partition(" ")[0] not in code_of:  # which spares a single question most of the openings
            continue
        codes = [code_of.get(word) for word in name.split(" ")]
        if None in codes or len(codes) > _MAX_OPENING_WORDS:
            continue
        is_match = (codes_by_place[: len(codes)] == np.array(codes, np.int32)[:, None]).all(0)
        matches[is_match, len(codes) - 1] = index
    is_found = matches >= 0
    return ListColumn(Column(names, matches[is_found]), is_found.sum(1))


def with_types(splits: dict[str, Questions]) -> tuple[dict[str, Questions], list[str]]:
    """Give a type to each question that has none.

    The openings come from train, or from the first split if there is no train. If that split's own types are openings,
    as VQA's are, those are used. Otherwise the most frequent openings are learnt from its questions.

    Returns:
        The splits, in which every question now has a type, and the sorted openings.
    """
    source = "train" if splits.get("train") else next(iter(splits))
    named_types = set(splits[source].type.distinct()) - {"", OTHER}
    if _are_openings(named_types, splits[source][:_SAMPLE_SIZE]):
        openings = sorted(named_types)
    else:
        openings = _frequent_openings(_first_words(splits[source], _MAX_LEARNT_WORDS))

    typed_splits = {}
    for name, questions in splits.items():
        has_type = questions.type.is_truthy()
        if not has_type.all():
            questions = questions.replace(type=questions.type.where(has_type, types_by_opening(questions, openings)))
        typed_splits[name] = questions
    return typed_splits, openings


def _are_openings(types: Collection[str], questions: Questions) -> bool:
    """Return whether most of the questions have one of `types`, and start with its words."""
    typed = questions[questions.type.is_in(types)]
    matches = sum(" ".join(words).startswith(name) for words, name in zip(typed.words, typed.type, strict=True))
    return matches > len(questions) / 2


def _first_words(questions: Questions, count: int) -> Column[tuple[str, ...]]:
    """Return the first `count` words of each question."""
    distinct = Column.of(questions.one_for_each_text().words.truncate(count))
    return distinct.take(questions.text.compact().codes)


def _frequent_openings(starts: Column[tuple[str, ...]]) -> list[str]:
    """Return the openings that each start at least 0.5% of the questions, and at least `_MIN_QUESTIONS`.

    `starts` has each question's first words. Longer openings are found first, and a shorter one counts only the
    questions that none of those covers.
    """
    uncovered = starts.counts()
    min_count = max(_MIN_QUESTIONS, len(starts) // 200)
    openings: list[str] = []
    for length in range(_MAX_LEARNT_WORDS, 0, -1):
        counts: Counter[tuple[str, ...]] = Counter()
        for start, count in uncovered.items():
            if len(start) >= length:
                counts[start[:length]] += count
        frequent = {opening for opening, count in counts.items() if count >= min_count}
        openings += map(" ".join, frequent)
        uncovered = {start: count for start, count in uncovered.items() if start[:length] not in frequent}
    return sorted(openings)
