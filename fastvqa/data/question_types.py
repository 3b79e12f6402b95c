"""Question types from opening words, for data that names none and for questions asked later."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache

from fastvqa.data.question import Question, words_of

OTHER = "none of the above"  # VQA's own name for it
_LONGEST = 5


def _frequent_openings(starts: Iterable[str]) -> list[str]:
    """Openings of up to three words that each start at least 0.5% of the questions, and at least 20."""
    left = Counter(starts)
    enough = max(20, left.total() // 200)
    found: list[str] = []
    for length in (3, 2, 1):  # a short opening counts only the questions that no longer one took
        opening = {start: " ".join(start.split()[:length]) for start in left}
        counts: Counter[str] = Counter()
        for start, count in left.items():
            counts[opening[start]] += count
        kept = {words for words, count in counts.items() if count >= enough and len(words.split()) == length}
        found += kept
        left = Counter({start: count for start, count in left.items() if opening[start] not in kept})
    return sorted(found)


def type_of(text: str, openings: Collection[str]) -> str:
    """The longest of `openings` that starts the question."""
    return _opening(words_of(text), openings)


def openings_of(text: str) -> list[str]:
    """Returns the question's first word, its first two, and so on for as long as an opening can be."""
    words = words_of(text)[:_LONGEST]
    return [" ".join(words[: length + 1]) for length in range(len(words))]


def _opening(words: list[str], openings: Collection[str]) -> str:
    for length in range(min(_LONGEST, len(words)), 0, -1):
        if (opening := " ".join(words[:length])) in openings:
            return sys.intern(opening)
    return OTHER


def with_types(splits: dict[str, list[Question]]) -> tuple[dict[str, list[Question]], list[str]]:
    """Gives a type to each question that has none, and returns the opening words by which that was done."""
    first = "train" if splits.get("train") else next(iter(splits))
    types, sample = {q.type for q in splits[first]} - {"", OTHER}, splits[first][:2000]
    # VQA's types are themselves opening words, and then they are the rule for untyped questions too.
    are_openings = 2 * sum(" ".join(words_of(q.text)).startswith(q.type) for q in sample if q.type in types) > len(
        sample
    )
    length = _LONGEST if are_openings else 3
    starts = {name: [" ".join(words_of(q.text)[:length]) for q in questions] for name, questions in splits.items()}
    openings = sorted(types) if are_openings else _frequent_openings(starts[first])
    rule = set(openings)
    type_for = cache(lambda start: _opening(start.split(), rule))
    typed = {
        name: [q if q.type else q._replace(type=type_for(start)) for q, start in zip(own, starts[name], strict=True)]
        for name, own in splits.items()
    }
    return typed, openings
