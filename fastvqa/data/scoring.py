"""Scores predicted answers against the questions' references, by the rules of the VQA challenge's official scorer.

Each distinct spelling is normalised once, and the rest is array lookups. N is the number of questions.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.answers import (
    MIN_CROWD_SIZE,
    canonical_answer,
    clean_whitespace,
    fold,
    fold_without_outer_punctuation,
    normalise,
    normalise_textvqa,
)
from fastvqa.data.columns import Column, Integers, ListColumn, Mask
from fastvqa.data.questions import Questions

Normalisation = Callable[[str], str]


class AnswerScores(NamedTuple):
    """How N predictions fare."""

    accuracy: NDArray[np.float64]  # the VQA accuracy, from 0 to 1
    is_correct: Mask  # whether the prediction is (one of) the most frequent of the references


def score_answers(predictions: Column[str], questions: Questions) -> AnswerScores:
    """Score one prediction for each question, by that question's own rules. An empty prediction is always wrong."""
    if len(predictions) != len(questions):
        raise ValueError(f"there are {len(predictions):,} predictions for {len(questions):,} questions")
    total = questions.answers.lengths
    are_alternatives = questions.alternatives.is_truthy()
    is_crowd = (total >= MIN_CROWD_SIZE) & ~are_alternatives
    is_given = predictions.map(str.strip).is_truthy()
    matches = np.zeros(len(questions), np.int64)
    is_most_frequent = np.zeros(len(questions), bool)
    for normalisation, applies in _normalisations(predictions, questions, is_crowd).items():
        rows = np.flatnonzero(applies & is_given)
        if len(rows):
            references = questions.answers.take(rows).map(normalisation)
            matches[rows] = _count_matches(predictions.take(rows).map(normalisation), references)
            is_most_frequent[rows] = _is_most_frequent(matches[rows], references)

    # Each annotator is left out in turn, and three matches among the others make an answer wholly right.
    score_without_a_match = np.minimum(1, (matches - 1) / 3)
    score_without_another = np.minimum(1, matches / 3)
    crowd_accuracy = (matches * score_without_a_match + (total - matches) * score_without_another) / total.clip(min=1)
    has_match = matches > 0
    accuracy = np.where(has_match & is_crowd, crowd_accuracy, has_match)
    return AnswerScores(accuracy, is_correct=has_match & (are_alternatives | is_most_frequent))


def _normalisations(predictions: Column[str], questions: Questions, is_crowd: Mask) -> dict[Normalisation, Mask]:
    """Return each function that makes a prediction and its references comparable, with the rows that it applies to."""
    is_textvqa = questions.textvqa.is_truthy()
    is_official = questions.official.is_truthy() & ~is_textvqa
    # The official scorer asks for the exact string when all annotators agree.
    is_exact = is_official & is_crowd
    if is_exact.any():
        is_exact &= _is_unanimous(questions.answers)
    rules: dict[Normalisation, Mask] = {
        normalise_textvqa: is_textvqa,
        fold: ~is_textvqa & ~is_official,
        clean_whitespace: is_exact,
        normalise: is_official & ~is_exact,
    }
    # The option "A" is dropped as an article, and would then equal "the", "?" and all else that leaves nothing.
    leaves_nothing = np.zeros(len(questions), bool)
    for normalisation, applies in rules.items():
        rows = np.flatnonzero(applies & ~is_crowd)
        if len(rows):
            leaves_nothing[rows] = ~predictions.take(rows).map(normalisation).is_truthy()
    rules = _overridden(rules, leaves_nothing, fold_without_outer_punctuation)
    # Two choices may differ only in what a normalisation drops, as "Aa" and "aa" do, or "x > 2" and "x < 2".
    is_ambiguous = _equals_several_choices(predictions, questions.choices, rules)
    return _overridden(rules, is_ambiguous, clean_whitespace)


def _overridden(rules: dict[Normalisation, Mask], rows: Mask, replacement: Normalisation) -> dict[Normalisation, Mask]:
    """Return the rules with these rows moved from their own normalisation to `replacement`."""
    remaining = {normalisation: applies & ~rows for normalisation, applies in rules.items()}
    return remaining | {replacement: rows | remaining.get(replacement, False)}


def _equals_several_choices(
    predictions: Column[str], choices: ListColumn[str], rules: dict[Normalisation, Mask]
) -> Mask:
    """Return [N]: whether a prediction equals more than one of its question's choices, under its row's rule."""
    equals_several = np.zeros(len(predictions), bool)
    for normalisation, applies in rules.items():
        rows = np.flatnonzero(applies & (choices.lengths > 1))
        if len(rows):
            distinct_choices, _ = choices.take(rows).tally()
            offered = distinct_choices.map(normalisation)
            equals_several[rows] = _count_matches(predictions.take(rows).map(normalisation), offered) > 1
    return equals_several


def _is_unanimous(references: ListColumn[str]) -> Mask:
    """Return [N]: whether all the annotators gave the same string, apart from the space around it."""
    codes = references.items.map(clean_whitespace).codes
    first_of_row = references.offsets[:-1].repeat(references.lengths)
    return references.count_where(codes != codes[first_of_row]) == 0


def _count_matches(predictions: Column[str], references: ListColumn[str]) -> Integers:
    """Return [N]: how many of each row's references equal its prediction."""
    predicted_codes = references.items.codes_of(predictions)
    return references.count_where(references.items.codes == predicted_codes.repeat(references.lengths))


def _is_most_frequent(matches: Integers, references: ListColumn[str]) -> Mask:
    """Return [N]: whether no reference was given more often than the prediction, which was given `matches` times."""
    is_most_frequent = 2 * matches >= references.lengths
    undecided = np.flatnonzero((matches > 0) & ~is_most_frequent)
    if len(undecided):
        by_frequency, counts = references.take(undecided).tally()
        is_most_frequent[undecided] = matches[undecided] == counts[by_frequency.offsets[:-1]]
    return is_most_frequent


def match_consensus(predictions: Column[str], questions: Questions) -> Mask:
    """Return [N]: whether each prediction is VQA's `multiple_choice_answer`, which is one answer even in a tie."""
    is_official = questions.official.is_truthy()
    has_consensus = questions.consensus.array(lambda answer: answer is not None, bool)
    matches = np.zeros(len(questions), bool)
    for official in (False, True):

        def canonical(answer: str | None, official: bool = official) -> str:
            return canonical_answer(answer or "", official)

        rows = np.flatnonzero(has_consensus & (is_official == official))
        consensus = questions.consensus.take(rows).map(canonical)
        matches[rows] = consensus.codes == consensus.codes_of(predictions.take(rows).map(canonical))
    return matches
