"""Chooses the one rule by which all questions of a data set are scored.

`--matching` says when an answer equals a reference:

- `exact` ignores only case, spacing and curly quotes, so `B+` is not `B-`. It is the default for your own answers.
- `vqa` also ignores punctuation, articles and the spelling of numbers. It is the default for annotators' records, and
  where most questions have ten answers. Like VQA's own scorer, it asks for the exact string where four or more
  annotators all gave the same one.
- `textvqa` follows TextVQA's scorer, which makes no such exception.
- `contains` is for another model's sentences. A reply is right if it holds a reference as whole words, and for yes and
  no does not hold both. A mention does not count straight after a negation in English or Chinese, among alternatives,
  or in a reply that is only a list. Unlike `vqa`, it tells `-5` and `<5` from `5`, and `B+` from `B-`. The fraction
  `4/5` and the range `4-5` do not hold `4`, while `$4`, `4°` and LaTeX's `$4$` do.

Under any matching, two choices of a question are different answers, even `Aa` and `aa`.

`--references` says what a question's several answers are:

- `votes`: four or more are scored by VQA's rule. This is the default if three quarters of such lists look like votes,
  by being annotators' records, having ten answers or having two repeats.
- `alternatives`: each is right in full. This is the default if at most a quarter look like votes. In between, you are
  asked for the flag.
- `set`: together they are one answer, such as all the findings in a scan. A prediction must have them all and no other,
  in any order. `prepare` makes each set one class, and `[]` is an answer too.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fastvqa.data.answers import MIN_CROWD_SIZE
from fastvqa.data.columns import Column, ListColumn, Mask
from fastvqa.data.questions import Questions
from fastvqa.ingest.answer_sets import canonical_set
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.question_rows import QuestionRows
from fastvqa.utils.errors import InputError

_VQA_ANNOTATORS = 10
_REFERENCE_MEANINGS = {
    "votes": "an answer scores by how many annotators gave it, as in VQA",
    "alternatives": "an answer that matches any one of them is right in full",
    "set": "an answer is right only if it lists them all, and nothing else",
}


def apply_scoring_rule(
    splits: Mapping[str, QuestionRows], options: ReadOptions
) -> tuple[dict[str, Questions], list[str]]:
    """Return each split's questions, marked with the rule, and notes that tell the user which rule was chosen."""
    answered = [rows.take(rows.has_answers) for rows in splits.values() if rows.has_answers.any()]
    references = options.references or _detect_references(answered)
    matching, reason = _choose_matching(answered, references, options)
    is_official = matching != "exact"

    notes = []
    if answered:
        ignored = "case and spacing"
        if is_official:
            ignored = "case, spacing, punctuation, articles and the spelling of numbers"
        comparison = "A reference is looked for in each reply" if matching == "contains" else "Answers are compared"
        notes.append(f"matching: {matching}, {reason}. {comparison} without regard to {ignored}.")
    if any(rows.answers.lengths.max() > 1 for rows in answered):
        others = " or ".join(name for name in _REFERENCE_MEANINGS if name != references)
        notes.append(f"references: {references}, so {_REFERENCE_MEANINGS[references]}. --references takes {others}.")

    def with_rule(rows: QuestionRows) -> Questions:
        if references == "set":
            rows = _with_sets(rows, matching)
        is_normalised = rows.has_answers & is_official
        if matching == "contains":
            # A reply that holds no choice must stay wrong, and normalised, "5" would equal the choice "-5".
            is_normalised &= ~rows.choices.is_truthy()
        return rows.questions(
            official=_as_column(is_normalised),
            alternatives=_as_column((rows.answers.lengths >= MIN_CROWD_SIZE) & (references == "alternatives")),
            textvqa=_as_column(rows.has_answers & (matching == "textvqa")),
        )

    return {name: with_rule(rows) for name, rows in splits.items()}, notes


def _with_sets(rows: QuestionRows, matching: str) -> QuestionRows:
    """Return the rows with the answers of each joined into one."""
    sets = Column.of(rows.answers).map(lambda answers: canonical_set(answers, matching))
    answers = ListColumn(sets.take(rows.has_answers), rows.has_answers.astype(np.int32))
    return rows.replace(answers=answers, consensus=Column.repeat(None, len(rows)))


def _as_column(mask: Mask) -> Column[bool]:
    return Column([False, True], mask.astype(np.int32))


def _choose_matching(answered: Sequence[QuestionRows], references: str, options: ReadOptions) -> tuple[str, str]:
    """Return the matching, and the reason for it in words."""
    if options.matching:
        return options.matching, "as --matching says"
    if any(rows.from_annotators.any() for rows in answered):
        return "vqa", "since the answers are annotators' records"
    with_ten_answers = sum((rows.answers.lengths == _VQA_ANNOTATORS).sum() for rows in answered)
    if references == "votes" and with_ten_answers > sum(map(len, answered)) / 2:
        return "vqa", "since questions have ten answers"
    return "exact", "the default for your own answers"


def _detect_references(answered: Sequence[QuestionRows]) -> str:
    """Return "votes" or "alternatives", whichever at least three quarters of the long lists of answers look like.

    Anything in between is refused, so that a few odd rows cannot silently turn one reading into the other.
    """
    long_lists = [rows.take(rows.answers.lengths >= MIN_CROWD_SIZE) for rows in answered]
    count = sum(map(len, long_lists))
    votes = sum(map(_count_like_votes, long_lists))
    if votes <= 0.25 * count:
        return "alternatives"
    if votes >= 0.75 * count:
        return "votes"
    path = next(rows.path(0) for rows in long_lists if rows)
    raise InputError(
        f"{path}: of {count:,} questions with several answers, {votes:,} look like annotators' "
        "votes and the others like lists of right answers; say which with --references votes or "
        "--references alternatives"
    )


def _count_like_votes(rows: QuestionRows) -> int:
    """Return how many rows have answers that are annotators' records, are exactly ten, or have more than one repeat."""
    are_plainly_votes = rows.from_annotators | (rows.answers.lengths == _VQA_ANNOTATORS)
    others = rows.answers.take(~are_plainly_votes)
    distinct_answers, _ = others.tally()
    repeats = others.lengths - distinct_answers.lengths
    return int(are_plainly_votes.sum() + (repeats > 1).sum())
