"""Reads another system's predictions, and pairs each with its question in a file of annotations.

For each role, such as "id", "prediction" or "confidence", `columns` lists the file's columns that could have it. The
first is the one that is read. A reply is a record of the predictions together with its question. A bad row is a record
that cannot be used. Bad rows are collected, and then reported together or left out under --skip-bad-rows.
"""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastvqa.data.hashes import normalised_text
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.ingest.blocks import Block
from fastvqa.ingest.cells import as_id, as_list, as_number, as_text, id_key, without_zero_fraction
from fastvqa.ingest.documents import open_document
from fastvqa.ingest.joining import join_answers
from fastvqa.ingest.layouts import columns_of
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.prediction_column import Reply, rival_columns
from fastvqa.ingest.question_files import QuestionFile, describe_roles, read_question_file
from fastvqa.ingest.question_rows import QuestionRows
from fastvqa.ingest.reading import (
    BadRowError,
    Fields,
    column_advice,
    format_list,
    format_value,
    skip_or_refuse,
)
from fastvqa.ingest.roles import PREDICTION_NAMES, QUESTION_NAMES, Columns, Roles, value_of
from fastvqa.ingest.scoring_rule import apply_scoring_rule
from fastvqa.ingest.splits import divide_by_split, usable_rows, with_choice_texts
from fastvqa.utils.errors import InputError

_MAX_PREDICTION_LENGTH = 100_000  # a language model may go on and on, which makes its answer wrong but not a bad row
_MAX_LOG_PROBABILITY = 1e-6  # rounding can leave one just above 0
_ID_LIKE_NAME = re.compile(r"(id|idx|key|\bno\.?|_no|num|number|#)$", re.I)
_FORMULA_GUARD = re.compile(r"^'(?=[-=+@＝＋－＠])")

_PlacedRecords = list[tuple[str, Fields | BadRowError]]  # each record, or its fault, after its place


class Prediction(NamedTuple):
    """Another system's answer to one question."""

    answer: str
    confidence: float | None  # from 0 to 1, or None if the file gives none


class PredictionFile(NamedTuple):
    """The predictions in one file, and the questions that they are to be scored on."""

    questions: Questions  # all those of the annotations
    predictions: dict[int | str, Prediction]  # by the question's id
    abstained: set[int | str]  # the ids of the questions that the system declined to answer
    notes: list[str]  # for the user


class _ParsedReplies(NamedTuple):
    """What the replies say. The first two fields are those of `PredictionFile`."""

    predictions: dict[int | str, Prediction]
    abstained: set[int | str]
    bad_rows: list[str]


def read_prediction_file(path: Path, annotations: Path, options: ReadOptions) -> PredictionFile:
    """Read the predictions in `path`, and the questions and reference answers in `annotations`.

    Raises:
        InputError: If it is unclear which column holds the predictions, or which question a prediction belongs to.
    """
    annotation_file = read_question_file(annotations, is_one_split=True, options=options)
    questions, notes = _annotated_questions(annotation_file, options)

    chosen = dict(options.chosen_columns)
    # An empty `--column id=` numbers the annotations' rows. Each prediction must still name its row in an id column.
    if chosen.get("id") == [""]:
        del chosen["id"]
    roles = Roles(PREDICTION_NAMES, chosen)
    document = open_document(path, options, roles)
    records = [
        (f"{table.row_word} {number}", _with_dotted_columns(record))
        for table in document.tables
        for number, record in table.records
    ]
    names = columns_of(records)
    columns = roles.columns(names)
    if not names:
        raise InputError(f"{path} has no predictions")
    if "prediction" not in columns:
        raise InputError(f"{path} has no predictions: {column_advice(names, 'prediction')}")
    # --column serves both files, so each name that it gives need be in only one of them.
    Roles(PREDICTION_NAMES | QUESTION_NAMES, chosen).check_chosen(names + annotation_file.columns)

    key_role = _role_that_pairs(annotation_file, questions, columns, options)
    replies, unpaired = _pair_with_questions(records, questions, columns, key_role, names=names, typed=document.typed)
    used = {role: candidates[:1] for role, candidates in columns.items()}
    used_names = {name for first_candidate in used.values() for name in first_candidate}
    unused = [name for name in names if name and name not in used_names]
    if replies and "prediction" not in chosen:
        # The column was picked by its name alone. One such as `answer` may be a log's copy of the references, and would
        # score near 100%. So the user must choose if another column, a rival, could as well hold the predictions.
        column = columns["prediction"][0]
        if rivals := rival_columns(replies, column, names, unused):
            raise InputError(
                f"{path}: the predictions could be in {column} or in {format_list(rivals)}; "
                + column_advice(names, "prediction")
            )

    parsed = _parse_replies(replies, columns, document.typed)
    bad_rows = [f"{path}, {bad_row}" for bad_row in unpaired + parsed.bad_rows]
    skipped_notes = skip_or_refuse(bad_rows, options.skip_bad_rows, any_left=bool(parsed.predictions))
    notes += [f"columns of {path.name}: {describe_roles(used, unused)}", *document.notes, *skipped_notes]
    return PredictionFile(questions, parsed.predictions, parsed.abstained, notes)


def _annotated_questions(file: QuestionFile, options: ReadOptions) -> tuple[Questions, list[str]]:
    """Return the questions of a file in its own order, without any split that has no answers, and notes on them."""
    rows, unjoined = join_answers([file])
    rows, unresolved, choice_notes = with_choice_texts(rows, options)
    splits, without_split = divide_by_split(rows, default="train")
    rows = QuestionRows.concatenate([split for split in splits.values() if split.has_answers.any()])
    rows = rows.take(np.argsort(rows.position, kind="stable"))
    rows, unusable = usable_rows(rows, file.columns, need_text=False)
    bad_rows = file.bad_rows + unjoined + unresolved + without_split + unusable
    skipped_notes = skip_or_refuse(bad_rows, options.skip_bad_rows, any_left=bool(rows))
    if not rows:
        raise InputError(
            f"{file.path} has no answers; give the file of annotations, not that of questions, or "
            + column_advice(file.columns, "answer")
        )
    questions, rule_notes = apply_scoring_rule({"all": rows}, options)
    notes = [f"columns of {file.path.name}: {file.describe_columns()}", *file.notes, *skipped_notes, *rule_notes]
    notes += [f"choices: {note}" for note in choice_notes]
    return questions["all"], notes


def _with_dotted_columns(record: Fields | BadRowError | Block) -> Fields | BadRowError:
    """Return `record` with each object inside it replaced by columns such as `doc.question_id`."""
    if not isinstance(record, dict):
        assert isinstance(record, BadRowError), "only files of questions are read in blocks"
        return record
    plain = {}
    dotted: Fields = {}
    for name, value in record.items():
        if isinstance(value, dict) and value:
            dotted |= {f"{name}.{inner_name}": inner_value for inner_name, inner_value in value.items()}
        else:
            plain[name] = value
    return plain | dotted


def _role_that_pairs(
    annotation_file: QuestionFile, questions: Questions, columns: Columns, options: ReadOptions
) -> str:
    """Return "id" or "image": the role by which each prediction names its question.

    The image serves where the predictions have no ids and each image has one question, as in VizWiz.
    """
    # Annotations in which no id column was found have been numbered from 0.
    were_numbered = "id" not in annotation_file.roles and "id" not in options.chosen_columns
    if were_numbered and "id" in columns and "question" not in columns:
        # If they do have ids under an unknown name, the pairs would be wrong, with no question text to reveal it.
        id_like = [name for name in annotation_file.unused_columns if _ID_LIKE_NAME.search(name)]
        if id_like:
            raise InputError(
                f"{annotation_file.path} has no column that is known to hold the ids. Give --column id={id_like[0]}, "
                "or --column id= to number its rows from 0"
            )
    # A column `index` is taken for the row numbers that pandas writes, unless the annotations have ids for it to match.
    is_pandas_row_number = were_numbered and columns.get("id") == ["index"]
    has_ids = "id" in columns and not is_pandas_row_number
    if not has_ids and "image" in columns and len(questions.image.distinct()) == len(questions):
        return "image"
    return "id"


def _pair_with_questions(
    records: _PlacedRecords,
    questions: Questions,
    columns: Columns,
    key_role: str,
    *,
    names: list[str],
    typed: bool,
) -> tuple[list[Reply], list[str]]:
    """Return each record with its question, and the bad rows.

    Args:
        records: The records of the predictions.
        questions: The annotated questions.
        columns: The predictions' columns by role.
        key_role: "id" or "image", whichever names a record's question.
        names: All the predictions' columns, for an error message.
        typed: Whether their format has types of its own, as JSON has and CSV has not.
    """
    by_key: dict[int | str, Question]
    if key_role == "image":
        by_key = {question.image: question for question in questions}
    else:
        by_key = {id_key(question.id): question for question in questions}
    replies: dict[int | str, Reply] = {}
    bad_rows = []
    for place, record in records:
        try:
            if isinstance(record, BadRowError):
                raise record
            key = as_id(value_of(key_role, record, columns))
            if key == "":
                raise BadRowError(f"there is no question_id; {column_advice(names, 'id')}")
            question = _find_question(key, by_key, typed)
            if question is None:
                raise BadRowError(f"the {key_role} {key} is not in the annotations")
            if question.id in replies:
                raise BadRowError(f"the id {question.id} is answered twice")
            _check_wording(value_of("question", record, columns), question, f"the {key_role} {key}")
            replies[question.id] = Reply(f"{place} (id {question.id})", record, question)
        except BadRowError as error:
            bad_rows.append(f"{place}: {error}")
    return list(replies.values()), bad_rows


def _find_question(key: int | str, by_key: dict[int | str, Question], typed: bool) -> Question | None:
    """Return the question with this key, whether that was written as text or as a number."""
    for spelling in (str(key), id_key(key)):
        if spelling in by_key:
            return by_key[spelling]
    return None if typed else by_key.get(_without_formula_guard(str(key)))


def _check_wording(cell: Any, question: Question, subject: str) -> None:
    """Refuse a record whose own copy of the question is not the annotated one, since the ids must then be wrong.

    The copy need only contain the annotated words, because a prompt may add its instructions.
    """
    asked = as_text(cell, "the question", _MAX_PREDICTION_LENGTH)
    if asked and question.text and f" {normalised_text(question.text)} " not in f" {normalised_text(asked)} ":
        raise BadRowError(
            f"{subject} asks {format_value(asked)} here, and {format_value(question.text)} in the annotations; "
            "name the ids with --column id=NAME, or ignore the wording with --column question="
        )


def _parse_replies(replies: list[Reply], columns: Columns, typed: bool) -> _ParsedReplies:
    """Read the answer and the confidence of each reply. One with an empty answer gives no prediction."""
    parsed = _ParsedReplies(predictions={}, abstained=set(), bad_rows=[])
    column, *other_columns = columns["prediction"]
    for place, record, question in replies:
        try:
            if as_text(value_of("abstained", record, columns), "abstained").lower() in ("true", "1", "yes"):
                parsed.abstained.add(question.id)
                continue
            if column not in record:
                _check_not_in_other_column(record, column, other_columns)
            if answer := _read_answer(record.get(column), question, typed):
                parsed.predictions[question.id] = Prediction(answer, _read_confidence(record, columns))
        except BadRowError as error:
            parsed.bad_rows.append(f"{place}: {error}")
    return parsed


def _check_not_in_other_column(record: Fields, column: str, other_columns: list[str]) -> None:
    """Refuse a record that lacks `column` but has its prediction under another name, and would count as unanswered."""
    for other in other_columns:
        # Where the system failed to reply, a log may have no prediction and still have the reference, as `answer`.
        if record.get(other) and other != "answer":
            raise BadRowError(f"it has {other}, and the predictions are in {column}; use one column for them")


def _read_answer(cell: Any, question: Question, typed: bool) -> str:
    """Return the predicted answer in `cell`, or the empty text."""
    while isinstance(cell, list) and len(cell) <= 1:  # an evaluation harness may wrap its one reply in lists
        cell = cell[0] if cell else None
    answer = as_text(cell, "the answer", _MAX_PREDICTION_LENGTH)
    if not typed:
        answer = _without_formula_guard(answer)
    # Text in a typed file is exactly what the system said, and the `official` VQA scoring takes it as it stands.
    is_verbatim = question.official and typed and type(cell) is str
    if is_verbatim or answer in question.answers:
        return answer
    # A column of numbers with one gap or fraction in it has 2 written as 2.0. That may have happened in either file.
    number = without_zero_fraction(answer)
    return next((reference for reference in question.answers if without_zero_fraction(reference) == number), answer)


def _without_formula_guard(cell: str) -> str:
    """Remove the leading apostrophe that keeps a spreadsheet from taking a cell such as '=1 for a formula."""
    return _FORMULA_GUARD.sub("", cell)


def _read_confidence(record: Fields, columns: Columns) -> float | None:
    """Return a record's confidence, from a probability, a log-probability, or a list of them for each token."""
    if "confidence" in columns:
        cell = value_of("confidence", record, columns)
        confidence = as_number(cell)
        if not 0 <= confidence <= 1:
            advice = "; for a log-probability, use --column logprob=NAME" if confidence < 0 else ""
            raise BadRowError(f"confidence must be a number from 0 to 1, got {format_value(cell)}{advice}")
        return confidence
    if "logprob" in columns:
        cell = value_of("logprob", record, columns)
        terms = [as_number(term) for term in as_list(cell, parse_text=True) or [cell]]
        if not all(term <= _MAX_LOG_PROBABILITY for term in terms):
            raise BadRowError(
                f"a log-probability must be a number of at most 0, or a list of them, got {format_value(cell)}"
            )
        return min(1.0, math.exp(sum(terms)))
    return None
