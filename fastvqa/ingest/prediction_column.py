"""Makes sure that the references are never scored as predictions, since that would report an accuracy of 100%.

A log often holds both, and `answer` is the model's in one log and the reference in the next. The rule:

1. One column never takes both roles, whether the annotations are the same file or a copy of it.
2. A name that only predictions have, such as `prediction`, is trusted. So is the layout of a known tool.
3. Any other name is trusted if no other column could hold replies, or if the references are in another column and
   not in this one.

Where the rule does not decide, the user is asked for --column prediction=NAME.
"""

import filecmp
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastvqa.data.answers import canonical_answer
from fastvqa.data.question import Question, normalise_text
from fastvqa.ingest.cells import as_list, without_zero_fraction
from fastvqa.ingest.choices import NOTATIONS, resolve_choice
from fastvqa.ingest.pairing import Reply
from fastvqa.ingest.question_files import QuestionFile
from fastvqa.ingest.reading import column_advice, format_list
from fastvqa.ingest.roles import PREDICTION_NAMES, QUESTION_NAMES, UNAMBIGUOUS_PREDICTION_NAMES, Roles, column_name
from fastvqa.utils.errors import InputError

_COPY_AGREEMENT = 0.9  # a column that agrees with the references this often may be a copy of them
_MAX_SAMPLE = 500  # records, on which that agreement is measured
_EMPTY_CELLS = ("None", "nan", "", "[]")  # as text
# Sets of columns that identify a layout. In each, the first column is known to hold the predictions.
_KNOWN_LAYOUTS = (
    ("text", "prompt", "answer_id"),  # LLaVA's
    ("answer", "familiar", "note"),  # this and the next are written by fastvqa's own `predict`
    ("answer", "references", "correct"),
)
# A column whose name ends in one of these words describes the question or the call, and holds no replies.
_DESCRIPTIVE_WORDS = """
    id idx index name path url model version prompt question hint category type split source dataset subject task
    meta metadata info config args seed temperature time timestamp date latency duration seconds ms s tokens usage cost
    reason status error score confidence probability prob logprob logprobs accuracy
"""


def check_roles_differ(path: Path, replies: Sequence[Reply], column: str, names: list[str], file: QuestionFile) -> None:
    """Refuse predictions that are the very column from which the annotations take their references.

    Args:
        path: The file of predictions.
        replies: Its records.
        column: The column that is taken for the predictions.
        names: All its columns.
        file: The annotations.
    """
    references = [*file.roles.get("answer", ()), *file.roles.get("more_answers", ())]
    if _field_name(column) not in map(_field_name, references):
        return
    # A copy may have been sorted, cut short or saved in another format. It then still has the log's columns.
    has_same_columns = set(map(_field_name, names)) - {""} == set(map(_field_name, file.columns)) - {""}
    has_confidences = not {"confidence", "logprob"}.isdisjoint(Roles(PREDICTION_NAMES, {}).columns(file.columns))
    is_copy = (has_same_columns or has_confidences) and _is_verbatim_copy(_filled(replies, column), column)
    if is_copy or filecmp.cmp(path, file.path, shallow=False):
        raise InputError(
            f"{path}: the column {column} would be scored against itself, since the annotations are this file or a "
            f"copy of it. Its columns are {format_list(names)}; name two different ones with --column prediction=NAME "
            "and --column answer=NAME, or give other annotations"
        )


def check_name_is_trusted(
    path: Path, replies: Sequence[Reply], column: str, names: list[str], unused: list[str]
) -> None:
    """Refuse a column that was found by its name alone, if another could as well hold the predictions.

    The arguments are those of `check_roles_differ`. `unused` lists the columns that took no role.
    """
    unambiguous = Roles({"prediction": UNAMBIGUOUS_PREDICTION_NAMES}, {}).columns(names).get("prediction", [])
    if column in unambiguous:
        rivals = [other for other in unambiguous if other != column and _columns_differ(replies, column, other)]
    elif any(column == layout[0] and set(layout) <= set(names) for layout in _KNOWN_LAYOUTS):
        rivals = []
    else:
        rivals = _possible_replies(replies, column, unused)
    if rivals:
        raise InputError(
            f"{path}: the predictions could be in {column} or in {format_list(rivals)}; "
            + column_advice(names, "prediction")
        )


def _possible_replies(replies: Sequence[Reply], column: str, unused: list[str]) -> list[str]:
    """Return the `unused` columns that could hold replies, or none if `column` is shown not to be the references."""
    unknown = [name for name in unused if not _is_descriptive(name)]
    sample = replies[:: 1 + len(replies) // _MAX_SAMPLE]
    has_references_elsewhere = any(_agreement(sample, name) >= _COPY_AGREEMENT for name in unknown)
    if has_references_elsewhere and _agreement(_filled(sample, column), column) < _COPY_AGREEMENT:
        return []
    return [name for name in unknown if not _repeats_references(replies, name)]


def _field_name(column: str) -> str:
    """Return the last part of a dotted name, in the form in which names are compared."""
    return column_name(str(column)).rpartition(".")[2].replace("_", "")


def _is_descriptive(column: str) -> bool:
    """Return whether a column's name shows that it describes the question or the call to the model."""
    roles = Roles(QUESTION_NAMES, {}).columns([column])
    if roles and not roles.keys() & {"answer", "consensus", "question"}:
        return True
    last_word = column_name(column.strip("()")).replace(".", "_").rpartition("_")[2]
    return last_word in _DESCRIPTIVE_WORDS.split()


def _columns_differ(replies: Sequence[Reply], first: str, second: str) -> bool:
    return any(reply.record.get(first) != reply.record.get(second) for reply in replies)


def _filled(replies: Sequence[Reply], column: str) -> list[Reply]:
    return [reply for reply in replies if str(reply.record.get(column)).strip() not in _EMPTY_CELLS]


def _notations(replies: Sequence[Reply]) -> Sequence[str]:
    """Return the ways in which a column might name the references: a log may name choices in a way of its own."""
    return NOTATIONS if any(reply.question.choices for reply in replies) else ("text",)


def _repeats_references(replies: Sequence[Reply], column: str) -> bool:
    """Return whether every cell of `column` holds a reference answer of its question."""
    return any(
        all(_holds_reference(reply.record.get(column), reply.question, notation) for reply in replies)
        for notation in _notations(replies)
    )


def _is_verbatim_copy(replies: Sequence[Reply], column: str) -> bool:
    """Return whether `column` repeats the references to the letter, and not only as leniently as they are matched."""
    for reply in replies:
        texts = _texts_in(reply.record.get(column))
        references = map(without_zero_fraction, reply.question.answers)
        if not reply.question.choices and set(texts).isdisjoint(references):
            return False
    return _repeats_references(replies, column)


def _agreement(replies: Sequence[Reply], column: str) -> float:
    """Return the fraction of the cells of `column` that hold a reference answer of their question."""
    counts = []
    for notation in _notations(replies):
        counts.append(sum(_holds_reference(reply.record.get(column), reply.question, notation) for reply in replies))
    return max(counts) / max(1, len(replies))


def _texts_in(cell: Any) -> list[str]:
    """Return the text of a cell, and of each item if it is a list."""
    values = [cell, *(as_list(cell, parse_text=True) or ())]
    texts = [str(value).lower() for value in values if isinstance(value, int | float)]
    texts += [normalise_text(value) for value in values if isinstance(value, str)]
    return [without_zero_fraction(text) for text in texts]


def _holds_reference(cell: Any, question: Question, notation: str) -> bool:
    """Return whether `cell`, or an item of the list in it, is a reference answer or names one in `notation`."""
    texts = _texts_in(cell)
    if question.choices:
        texts += [resolve_choice(text, question.choices, notation) for text in texts]
    references = {canonical_answer(without_zero_fraction(answer), question.official) for answer in question.answers}
    return any(canonical_answer(text, question.official) in references for text in texts if text)
