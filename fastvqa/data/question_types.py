"""Question types from opening words, for data that names none and for questions asked later."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable

from fastvqa.data.question import Question, words_of

OTHER = "none of the above"  # VQA's own name for it
_LONGEST = 5


def frequent_openings(texts: Iterable[str]) -> list[str]:
    """Openings of up to three words that each start at least 0.5% of the questions, and at least 20."""
    left = [tuple(words_of(text)[:3]) for text in texts]
    enough = max(20, len(left) // 200)
    found: list[str] = []
    for length in (3, 2, 1):  # a short opening counts only the questions that no longer one took
        counts = Counter(words[:length] for words in left if len(words) >= length)
        kept = {opening for opening, count in counts.items() if count >= enough}
        found += map(" ".join, kept)
        left = [words for words in left if words[:length] not in kept]
    return sorted(found)


def type_of(text: str, openings: Collection[str], longest: int = _LONGEST) -> str:
    """The longest of `openings` that starts the question."""
    words = words_of(text)
    for length in range(min(longest, len(words)), 0, -1):
        if (opening := " ".join(words[:length])) in openings:
            return sys.intern(opening)
    return OTHER


def with_types(splits: dict[str, list[Question]]) -> tuple[dict[str, list[Question]], list[str]]:
    """Gives a type to each question that has none, and returns the opening words by which that was done."""
    train = splits.get("train") or next(iter(splits.values()))
    types, sample = {q.type for q in train} - {"", OTHER}, train[:2000]
    # VQA's types are themselves opening words, and then they are the rule for untyped questions too.
    opens = sum(" ".join(words_of(q.text)).startswith(q.type) for q in sample if q.type in types)
    openings = sorted(types) if 2 * opens > len(sample) else frequent_openings(q.text for q in train)
    rule, longest = set(openings), min(_LONGEST, max((len(opening.split()) for opening in openings), default=0))
    typed = {
        name: [q if q.type else q._replace(type=type_of(q.text, rule, longest)) for q in questions]
        for name, questions in splits.items()
    }
    return typed, openings
