"""Reads another system's predictions, each with its question.

A file is a list of records, or an object with a record or an answer under each id. Either may lie under a key such as
`results`. A field inside a record has a dotted name, such as `result.outputs.0.text`. The roles are these:

- `id` pairs a record with its question. Without one, its image and question do. Annotations without ids are numbered
  from 0.
- `prediction` is a reply, or a list of objects with an `answer` and a `score`, of which the best counts. A missing or
  empty one is wrong.
- `question`, if present, must hold the words of the annotations' question.
- `confidence` is from 0 to 1. It is read as a percentage if most are above 1 and some above 10.
- `logprob` is a natural logarithm, or a list with one for each token.
- `abstained`: where it is true, the question is left out of the figures, and counted.
- `score` is your own grade, from 0 to 1 or true and false. The accuracy is then the mean grade, and calibration counts
  an answer as right from 0.5. Without annotations, give the log an `image` or a `group` column.

A reply to a multiple-choice question is scored by the choice that it names. A file is refused if most of its replies
name none, or if they are mostly sentences and no `--matching` is given.

Implementation:

For each role, such as "id", "prediction" or "confidence", `columns` lists the file's columns that could have it. The
first is the one that is read. A bad row is a record that cannot be used. Bad rows are collected, and then reported
together or left out under --skip-bad-rows.
"""

from pathlib import Path
from typing import Any, NamedTuple

from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.ingest import prediction_cells as cells
from fastvqa.ingest.annotations import GRADED_QUESTION_ROLES, Annotations, questions_of_graded
from fastvqa.ingest.cells import without_zero_fraction
from fastvqa.ingest.documents import open_document
from fastvqa.ingest.layouts import columns_of
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.pairing import Log, Reply, pair_with_questions
from fastvqa.ingest.prediction_column import check_name_is_trusted, check_roles_differ
from fastvqa.ingest.prediction_layouts import DottedNames
from fastvqa.ingest.question_files import describe_roles
from fastvqa.ingest.reading import BadRowError, Fields, column_advice, skip_or_refuse
from fastvqa.ingest.roles import PREDICTION_NAMES, QUESTION_NAMES, Columns, Roles, value_of
from fastvqa.utils.errors import InputError

_GRADED_REPLY = "(graded)"  # stands for a reply that need not be read, since the user has graded it


class Prediction(NamedTuple):
    """Another system's answer to one question."""

    reply: str  # as the system gave it
    confidence: float | None  # from 0 to 1, or None if the file gives none
    grade: float = 0.0  # the user's own, under --column score=


class PredictionFile(NamedTuple):
    """The predictions in one file, and the questions that they are to be scored on."""

    questions: Questions  # all those of the annotations
    predictions: dict[int | str, Prediction]  # by the question's id
    abstained: set[int | str]  # the ids of the questions that the system declined to answer
    notes: list[str]  # for the user


def read_prediction_file(path: Path, annotations: Annotations | None, options: ReadOptions) -> PredictionFile:
    """Read the predictions in `path`. Only those that the user has graded can do without `annotations`.

    Raises:
        InputError: If it is unclear which column holds the predictions, or which question a prediction belongs to.
    """
    log, document_notes = _open_log(path, annotations, options)
    if annotations is None:
        questions, replies, unpaired = questions_of_graded(log)
    else:
        questions = annotations.questions
        replies, unpaired = pair_with_questions(log, questions, annotations.file, options)

    used = {role: candidates[:1] for role, candidates in log.columns.items()}
    unused = [name for name in log.names if name and [name] not in used.values()]
    if annotations and replies and not options.is_graded:
        column = log.columns["prediction"][0]
        check_roles_differ(path, replies, column, log.names, annotations.file)
        if "prediction" not in options.chosen_columns:
            check_name_is_trusted(path, replies, column, log.names, unused)

    parser = _ReplyParser(log, replies, options)
    bad_rows = [f"{path}, {bad_row}" for bad_row in unpaired + parser.bad_rows]
    notes = [f"columns of {path.name}: {describe_roles(used, unused)}", *document_notes]
    notes += skip_or_refuse(bad_rows, options.skip_bad_rows, any_left=bool(parser.predictions))
    if parser.in_percent:
        notes.append(f"confidence: {path.name} gives it from 0 to 100")
    if annotations is None:  # a skipped row was its question's only record
        questions = questions[~questions.id.is_in(parser.bad_ids)]
    return PredictionFile(questions, parser.predictions, parser.abstained, notes)


def _open_log(path: Path, annotations: Annotations | None, options: ReadOptions) -> tuple[Log, list[str]]:
    """Return the records of a file of predictions with the roles of their columns, and notes on what was skipped."""
    chosen = dict(options.chosen_columns)
    usual = PREDICTION_NAMES
    if annotations is None:  # the log must then describe its questions itself
        usual = {role: QUESTION_NAMES[role] for role in GRADED_QUESTION_ROLES} | usual
    elif chosen.get("id") == [""]:  # this numbers the annotations' rows, and a prediction may still name its row
        del chosen["id"]
    roles = Roles(usual, chosen)
    document = open_document(path, options, roles)

    dotted = DottedNames(roles.names_of_inner_values())
    records: list[tuple[str, Fields | BadRowError]] = []
    for table in document.tables:
        for number, record in table.records:
            assert isinstance(record, dict | BadRowError), "only files of questions are read in blocks"
            if document.typed and isinstance(record, dict):
                record = dotted.flatten(record)
            records.append((f"{table.row_word} {number}", record))
    names = columns_of(records)
    if not names:
        raise InputError(f"{path} has no predictions")
    columns = roles.columns(names)
    if "prediction" not in columns and not options.is_graded:
        raise InputError(f"{path} has no predictions: {column_advice(names, 'prediction')}")
    # --column serves both files, so a name that it gives for a question's role need be in only one of them.
    Roles(usual | QUESTION_NAMES, chosen).check_chosen(names + (annotations.file.columns if annotations else []))
    if options.is_graded:
        _check_grade_column(path, columns, names)
    log = Log(records, names, columns, document.typed)
    return log._replace(columns=_without_empty_confidences(log)), list(document.notes)


def _check_grade_column(path: Path, columns: Columns, names: list[str]) -> None:
    """Refuse grades that the predictions lack, or that are also their confidence, which would then seem perfect."""
    if "score" not in columns:
        raise InputError(f"{path} has no grades: {column_advice(names, 'score')}")
    column = columns["score"][0]
    if column in columns.get("confidence", []) + columns.get("logprob", []):
        raise InputError(f"{path}: the column {column} cannot be both the score and the confidence")


def _without_empty_confidences(log: Log) -> Columns:
    """Return the columns without a confidence that is null throughout, as OpenAI's is unless it was asked for."""
    columns = dict(log.columns)
    for role in columns.keys() & {"confidence", "logprob"}:
        values = (value_of(role, record, columns) for _, record in log.records if isinstance(record, dict))
        if all(map(cells.is_empty, values)):
            del columns[role]
    return columns


class _ReplyParser:
    """Reads what the paired records of one file say.

    Attributes:
        predictions: As in `PredictionFile`. A record with an empty reply gives none.
        abstained: As in `PredictionFile`.
        bad_rows: The place and the cause of each.
        bad_ids: The ids of their questions.
        in_percent: Whether the confidences run from 0 to 100.
    """

    def __init__(self, log: Log, replies: list[Reply], options: ReadOptions) -> None:
        self._columns = log.columns
        self._typed = log.typed
        self._options = options
        self.predictions: dict[int | str, Prediction] = {}
        self.abstained: set[int | str] = set()
        self.bad_rows: list[str] = []
        self.bad_ids: set[int | str] = set()
        self.in_percent = "confidence" in log.columns and cells.are_percentages(
            value_of("confidence", reply.record, log.columns) for reply in replies
        )
        read = self._graded if options.is_graded else self._prediction
        for place, record, question in replies:
            try:
                if "abstained" in log.columns and cells.is_true(value_of("abstained", record, log.columns)):
                    self.abstained.add(question.id)
                elif prediction := read(record, question):
                    self.predictions[question.id] = prediction
            except BadRowError as error:
                self.bad_rows.append(f"{place} (id {question.id}): {error}")
                self.bad_ids.add(question.id)

    def _prediction(self, record: Fields, question: Question) -> Prediction | None:
        column = self._columns["prediction"][0]
        if column not in record:
            self._check_not_in_other_column(record)
        cell = record.get(column)
        probability = None
        if self._options.references == "set":
            reply = cells.as_set_reply(cell, self._options.answer_separator)
        else:
            reply, probability = cells.as_reply(cell, self._typed)
        if not reply:
            return None
        # Text in a typed file is exactly what the system said, and the `official` VQA scoring takes it as it stands.
        is_verbatim = question.official and self._typed and type(cell) is str
        if not is_verbatim:
            reply = _spelt_as_reference(reply, question.answers)
        return Prediction(reply, self._confidence(record, probability))

    def _check_not_in_other_column(self, record: Fields) -> None:
        """Refuse a record that has its prediction under another name than the others, and would count as unanswered."""
        column, *other_columns = self._columns["prediction"]
        for other in other_columns:
            # Where the system failed to reply, a log may have no prediction and still have the reference, as `answer`.
            if record.get(other) and other != "answer":
                raise BadRowError(f"it has {other}, and the predictions are in {column}; use one column for them")

    def _graded(self, record: Fields, question: Question) -> Prediction | None:
        grade = value_of("score", record, self._columns)
        if self._is_failed_call(record, grade):
            return None
        return Prediction(_GRADED_REPLY, self._confidence(record, None), cells.as_grade(grade))

    def _is_failed_call(self, record: Fields, grade: Any) -> bool:
        """Return whether a graded record has no reply, and nothing else shows that there was one.

        A grade of 0 with a confidence counts, since the empty column may be `answer`, and hold the references.
        """
        if "prediction" not in self._columns or not cells.is_empty(value_of("prediction", record, self._columns)):
            return False
        if cells.is_empty(grade):
            return True
        confidences = [value_of(role, record, self._columns) for role in ("confidence", "logprob")]
        has_confidence = any(not cells.is_empty(cell) and cell not in ([], "[]") for cell in confidences)
        return cells.as_grade(grade) == 0 and not has_confidence

    def _confidence(self, record: Fields, listed_probability: Any) -> float | None:
        """Return a record's confidence, from its column, or else from the probability that its top-k list gave."""
        if "confidence" in self._columns:
            return cells.as_confidence(value_of("confidence", record, self._columns), self.in_percent)
        if "logprob" in self._columns:
            return cells.probability_from_logs(value_of("logprob", record, self._columns))
        if listed_probability is not None:
            return cells.as_confidence(listed_probability, in_percent=False)
        return None


def _spelt_as_reference(reply: str, references: tuple[str, ...]) -> str:
    """Return the reference 2.0 for the reply 2, or the reverse. One gap in a column of numbers adds that ".0"."""
    if reply in references or not reply[-1].isdigit():
        return reply
    number = without_zero_fraction(reply)
    return next((reference for reference in references if without_zero_fraction(reference) == number), reply)
