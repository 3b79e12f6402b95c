"""Another system's answers, matched to the annotations that they are to be scored against."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from fastvqa.data.answers import score_answer
from fastvqa.data.question import Question
from fastvqa.ingest.cells import as_id, as_list, as_text, id_key
from fastvqa.ingest.documents import open_document
from fastvqa.ingest.layouts import read_file
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import BadRowError, Reading, Record, counted, shown
from fastvqa.ingest.roles import PREDICTION_NAMES, Columns
from fastvqa.ingest.splits import checked, divide, join, under_one_rule
from fastvqa.utils.errors import InputError

_LONGEST_PREDICTION = 100_000  # a language model may go on and on, and is then simply wrong
_WHOLE = re.compile(r"(-?\d+)\.0+")


class Predictions(NamedTuple):
    questions: list[Question]  # those that have a prediction, in the annotations' order
    answers: list[str]
    confidences: list[float] | None
    notes: list[str]  # what the user should be told


def read_predictions(path: Path, annotations: Path, options: ReadOptions | None = None) -> Predictions:
    annotated, reading = Reading(options), Reading(options, PREDICTION_NAMES)
    questions = _read_annotations(annotations, annotated)
    by_id = _read_answers(path, questions, reading)
    reading.check_chosen_columns(annotated)
    annotated.check_chosen_columns(reading)
    kept = [question for question in questions if id_key(question.id) in by_id]
    answers, confidences = (list(column) for column in zip(*(by_id[id_key(q.id)] for q in kept), strict=True))
    if None in confidences and any(value is not None for value in confidences):
        raise InputError(f"{path}: id {kept[confidences.index(None)].id} has no confidence, though others have one")
    notes = annotated.notes + reading.notes
    if len(kept) < len(questions):
        notes.append(
            f"{path.name} answers {len(kept):,} of the {len(questions):,} annotated questions; only those are scored"
        )
    if not kept[0].official and not (options and options.matching):
        gained = sum(
            score_answer(answer, q._replace(official=True))[0] > score_answer(answer, q)[0]
            for q, answer in zip(kept, answers, strict=True)
        )
        if gained:
            notes.append(
                f"{counted(gained, 'prediction')} would score higher under --matching vqa, "
                "which also ignores punctuation, articles and the spelling of numbers"
            )
    return Predictions(kept, answers, None if None in confidences else confidences, notes)


def _read_annotations(path: Path, reading: Reading) -> list[Question]:
    file = read_file(path, reading, is_named=True)
    splits = divide(join([file], reading), "train", reading).values()
    rows = [row for split in splits if any(row.question.answers for row in split) for row in split]
    rows = checked(sorted(rows, key=lambda row: row.position), reading, need_text=False)
    reading.settle(usable=bool(rows))
    if not rows:
        raise InputError(
            f"{path} has no answers; give the file of annotations, not that of questions, or {reading.advice('answer')}"
        )
    reading.notes.insert(0, f"columns of {path.name}: {file.describe()}")
    return under_one_rule({"": rows}, reading)[""]


def _read_answers(path: Path, questions: list[Question], reading: Reading) -> dict[int | str, tuple[str, Any]]:
    by_id = {id_key(question.id): question for question in questions}
    by_image = {question.image: question.id for question in questions}  # VizWiz names its questions by their images
    answers: dict[int | str, tuple[str, Any]] = {}
    document, abstentions = open_document(path, reading), 0
    for place, record in document.records:
        where = f"{path}, {place}"
        try:
            if isinstance(record, BadRowError):
                raise record
            columns = reading.roles.columns(record)
            if not reading.columns.keys() >= record.keys():
                reading.columns |= dict.fromkeys(record)
            if not answers:
                roles = ", ".join(f"{role} = {names[0]}" for role, names in columns.items())
            identifier = as_id(record[columns["id"][0]]) if "id" in columns else ""
            if identifier == "" and "image" in columns and len(by_image) == len(questions):
                image = as_text(record[columns["image"][0]], "the image")
                if image not in by_image:
                    raise BadRowError(f"the image {image} is not in the annotations")
                identifier = by_image[image]
            if identifier == "":
                raise BadRowError(f"there is no question_id; {reading.advice('id')}")
            if (key := id_key(identifier)) not in by_id and not document.typed:
                key = _unguarded(str(identifier))
            if key not in by_id:
                raise BadRowError(f"the id {identifier} is not in the annotations")
            if key in answers:
                raise BadRowError(f"the id {identifier} is answered twice")
            where = f"{where} (id {identifier})"
            if "abstained" in columns and as_text(record[columns["abstained"][0]], "abstained").lower() in (
                "true",
                "1",
            ):
                abstentions += 1
                continue
            if "prediction" not in columns or record[columns["prediction"][0]] is None:
                raise BadRowError(f"there is no answer; {reading.advice('prediction')}")
            answers[key] = (
                _answer(record[columns["prediction"][0]], by_id[key], document.typed),
                _confidence(record, columns),
            )
        except BadRowError as error:
            reading.reject(where, error)
    reading.settle(usable=bool(answers))
    if not answers:
        raise InputError(f"{path} has no predictions" + (": it abstains on every question" if abstentions else ""))
    if abstentions:
        reading.notes.append(f"{path.name} abstains on {counted(abstentions, 'question')}")
    reading.notes.insert(0, f"columns of {path.name}: {roles}")
    return answers


def _answer(value: Any, question: Question, typed: bool) -> str:
    answer = as_text(value, "the answer", _LONGEST_PREDICTION)
    if not typed:
        answer = _unguarded(answer)
    if answer in question.answers or (question.official and typed and type(value) is str):
        return answer
    # A column of numbers with one gap or fraction in it is written 2.0, on either side.
    number = _without_zeros(answer)
    return next((reference for reference in question.answers if _without_zeros(reference) == number), answer)


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking it for a formula."""
    return re.sub(r"^'(?=[-=+@＝＋－＠])", "", cell)


def _without_zeros(text: str) -> str:
    return match[1] if (match := _WHOLE.fullmatch(text)) else text


def _number(value: Any) -> float:
    try:
        text = as_text(value, "the confidence").replace(",", ".")  # in these ranges, a comma can only be a decimal one
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return math.nan


def _confidence(record: Record, columns: Columns) -> float | None:
    """A log-probability may be a list, with one for each token."""
    if "confidence" in columns:
        value = record[columns["confidence"][0]]
        if not 0 <= _number(value) <= 1:
            advice = "; for a log-probability, use --column logprob=NAME" if _number(value) < 0 else ""
            raise BadRowError(f"confidence must be a number from 0 to 1, got {shown(value)}{advice}")
        return _number(value)
    if "logprob" not in columns:
        return None
    value = record[columns["logprob"][0]]
    terms = [_number(term) for term in as_list(value) or [value]]
    if not all(term <= 1e-6 for term in terms):  # rounding can leave one just above 0
        raise BadRowError(f"a log-probability must be a number of at most 0, or a list of them, got {shown(value)}")
    return min(1.0, math.exp(sum(terms)))
