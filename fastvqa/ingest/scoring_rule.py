"""Chooses the one rule by which all questions of a data set are scored.

The rule has two parts, which --matching and --references can set:

- The matching is how an answer is compared with a reference answer. "exact" ignores only case and spacing. "vqa" and
  "textvqa" apply the normalisation of those challenges.
- A question's several references are either annotators' "votes", so that an answer scores by how many gave it, or
  "alternatives", each of which is right in full. This matters only from `MIN_CROWD_SIZE` references upwards.
"""

from collections.abc import Mapping, Sequence

from fastvqa.data.answers import MIN_CROWD_SIZE
from fastvqa.data.question import Question
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.question_files import QuestionRow
from fastvqa.utils.errors import InputError

_VQA_ANNOTATORS = 10
_REFERENCE_MEANINGS = {
    "votes": "an answer scores by how many annotators gave it, as in VQA",
    "alternatives": "an answer that matches any one of them is right in full",
}


def apply_scoring_rule(
    splits: Mapping[str, list[QuestionRow]], options: ReadOptions
) -> tuple[dict[str, list[Question]], list[str]]:
    """Return each split's questions, marked with the rule, and notes that tell the user which rule was chosen."""
    answered = [row for rows in splits.values() for row in rows if row.question.answers]
    references = options.references or _detect_references(answered)
    matching, reason = _choose_matching(answered, references, options)
    is_official = matching != "exact"

    notes = []
    if answered:
        ignored = "case and spacing"
        if is_official:
            ignored = "case, spacing, punctuation, articles and the spelling of numbers"
        notes.append(f"matching: {matching}, {reason}. Answers are compared without regard to {ignored}.")
    if any(len(row.question.answers) > 1 for row in answered):
        notes.append(f"references: {references}, so {_REFERENCE_MEANINGS[references]}. --references changes this.")

    def with_rule(question: Question) -> Question:
        are_alternatives = references == "alternatives" and len(question.answers) >= MIN_CROWD_SIZE
        if question.answers and (is_official or are_alternatives):
            return question._replace(official=is_official, alternatives=are_alternatives, textvqa=matching == "textvqa")
        return question

    return {name: [with_rule(row.question) for row in rows] for name, rows in splits.items()}, notes


def _choose_matching(answered: Sequence[QuestionRow], references: str, options: ReadOptions) -> tuple[str, str]:
    """Return the matching, and the reason for it in words."""
    if options.matching:
        return options.matching, "as --matching says"
    if any(row.from_annotators for row in answered):
        return "vqa", "since the answers are annotators' records"
    with_ten_answers = sum(len(row.question.answers) == _VQA_ANNOTATORS for row in answered)
    if references == "votes" and with_ten_answers > len(answered) / 2:
        return "vqa", "since questions have ten answers"
    return "exact", "the default for your own answers"


def _detect_references(answered: Sequence[QuestionRow]) -> str:
    """Return "votes" or "alternatives", whichever at least three quarters of the long lists of answers look like.

    Anything in between is refused, so that a few odd rows cannot silently turn one reading into the other.
    """
    long_lists = [row for row in answered if len(row.question.answers) >= MIN_CROWD_SIZE]
    votes = sum(map(_looks_like_votes, long_lists))
    if votes <= 0.25 * len(long_lists):
        return "alternatives"
    if votes >= 0.75 * len(long_lists):
        return "votes"
    raise InputError(
        f"{long_lists[0].path}: of {len(long_lists):,} questions with several answers, {votes:,} look like annotators' "
        "votes and the others like lists of right answers; say which with --references votes or "
        "--references alternatives"
    )


def _looks_like_votes(row: QuestionRow) -> bool:
    """Return whether a row's answers are annotators' records, are exactly ten, or have more than one repeat."""
    answers = row.question.answers
    if row.from_annotators or len(answers) == _VQA_ANNOTATORS:
        return True
    repeats = len(answers) - len(set(answers))
    return repeats > 1
