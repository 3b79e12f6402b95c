"""Converts the cells of a file of predictions: the reply, its confidence, and the user's own grade of it.

A value that cannot be converted raises `BadRowError`, to which the caller adds the file and the place.
"""

import math
from collections.abc import Iterable
from typing import Any

from fastvqa.ingest.answer_sets import as_set_text
from fastvqa.ingest.cells import MAX_REPLY_LENGTH, as_list, as_number, as_text, without_formula_guard
from fastvqa.ingest.reading import BadRowError, format_value

_MAX_LOG_PROBABILITY = 1e-6  # rounding can leave one just above 0
_MAX_RATING = 10  # confidences that stay within this may be marks out of 5 or 10, and are not taken for percentages
_CANDIDATE_KEYS = ("answer", "label", "prediction", "text", "generated_text")  # of one entry of a top-k list
_PROBABILITY_KEYS = ("score", "probability", "prob", "confidence")
_TOKEN_LIST_KEYS = ("content", "token_logprobs")  # of OpenAI's `logprobs`, in a chat and in a completion
_VERDICTS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def is_empty(cell: Any) -> bool:
    """Return whether a cell holds nothing: null, NaN or only space."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def is_true(cell: Any) -> bool:
    """Return whether a cell says true, yes or 1."""
    return as_text(cell, "abstained").lower() in ("true", "1", "yes")


def as_reply(cell: Any, typed: bool) -> tuple[str, Any]:
    """Return the reply in a cell, or the empty text. If it is the best of a top-k list, also return its probability."""
    probability = None
    if not typed and isinstance(cell, str) and cell.startswith("[{"):
        cell = as_list(cell, parse_text=True) or cell
    while isinstance(cell, list) and len(cell) <= 1:  # an evaluation harness may wrap its one reply in lists
        cell = cell[0] if cell else None
    if isinstance(cell, list | dict):
        cell, probability = _best_candidate(cell if isinstance(cell, list) else [cell])
    reply = as_text(cell, "the answer", MAX_REPLY_LENGTH)
    return reply if typed else without_formula_guard(reply), probability


def _best_candidate(candidates: list[Any]) -> tuple[Any, Any]:
    """Return the answer and the probability of the likeliest entry in [{"answer": "red", "score": 0.9}, ...]."""
    answers = [_first_field(candidate, _CANDIDATE_KEYS) for candidate in candidates]
    probabilities = [_first_field(candidate, _PROBABILITY_KEYS) for candidate in candidates]
    if None in answers or (None in probabilities and len(candidates) > 1):
        raise BadRowError(
            f"the answer must be text or a number, got {format_value(candidates)}; take the first of a list with "
            "--column prediction=NAME.0, or all of it with --references set"
        )
    best = max(range(len(candidates)), key=lambda index: as_number(probabilities[index]))
    return answers[best], probabilities[best]


def _first_field(value: Any, keys: Iterable[str]) -> Any:
    if not isinstance(value, dict):
        return None
    return next((value[key] for key in keys if key in value), None)


def as_set_reply(cell: Any, separator: str | None) -> str:
    """Return the reply in a cell under --references set, as one text. Only an empty cell gives the empty text."""
    items = as_list(cell, parse_text=True)
    if items is None:
        reply = as_text(cell, "the answer", MAX_REPLY_LENGTH)
        return reply.replace(separator, ", ") if separator else reply
    if len(items) == 1:  # which may be an evaluation harness's wrapper
        return as_set_reply(items[0], separator)
    return as_set_text(as_text(item, "an answer", MAX_REPLY_LENGTH) for item in items)


def are_percentages(cells: Iterable[Any]) -> bool:
    """Return whether a file's confidences run from 0 to 100: most are above 1, and some above 10."""
    numbers = [number for number in map(as_number, cells) if not math.isnan(number)]
    return 2 * sum(number > 1 for number in numbers) > len(numbers) and max(numbers) > _MAX_RATING


def as_confidence(cell: Any, in_percent: bool) -> float:
    """Return a confidence from 0 to 1."""
    confidence = as_number(cell)
    if in_percent and "%" not in str(cell):
        confidence /= 100
    if not 0 <= confidence <= 1:
        advice = "; for a log-probability, use --column logprob=NAME" if confidence < 0 else ""
        raise BadRowError(
            f"confidence must be a number from 0 to 1, or from 0 to 100 throughout, got {format_value(cell)}{advice}"
        )
    return confidence


def probability_from_logs(cell: Any) -> float:
    """Return the probability of a reply, from its logarithm, or from a number or a record for each of its tokens."""
    tokens = _first_field(cell, _TOKEN_LIST_KEYS) or cell
    terms = []
    for token in as_list(tokens, parse_text=True) or [tokens]:
        terms.append(as_number(token.get("logprob") if isinstance(token, dict) else token))
    if not all(term <= _MAX_LOG_PROBABILITY for term in terms):
        raise BadRowError(
            f"a log-probability must be a number of at most 0, or a list of them, got {format_value(cell)}"
        )
    return min(1.0, math.exp(sum(terms)))


def as_grade(cell: Any) -> float:
    """Return the user's grade of a prediction, from 0 to 1."""
    grade = _VERDICTS.get(as_text(cell, "the score").lower(), as_number(cell))
    if not 0 <= grade <= 1:
        raise BadRowError(f"the score must be a number from 0 to 1, or true or false, got {format_value(cell)}")
    return grade
