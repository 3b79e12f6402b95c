"""Another system's answers, matched to the annotations that they are to be scored against."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from fastvqa.data.answers import score_answer
from fastvqa.data.question import Question
from fastvqa.ingest.cells import as_id, as_list, as_text, id_key
from fastvqa.ingest.documents import open_document
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.question_files import QuestionFile, read_file
from fastvqa.ingest.reading import BadRowError, Fields, column_advice, counted, shown, skip_or_refuse
from fastvqa.ingest.roles import PREDICTION_NAMES, QUESTION_NAMES, Columns, Roles, value_of
from fastvqa.ingest.splits import divide, join, under_one_rule, usable
from fastvqa.utils.errors import InputError

_LONGEST_PREDICTION = 100_000  # a language model may go on and on, and is then simply wrong
_WHOLE = re.compile(r"(-?\d+)\.0+")


class MatchedPredictions(NamedTuple):
    questions: list[Question]  # those that have a prediction, in the annotations' order
    answers: list[str]
    confidences: list[float] | None
    notes: list[str]  # what the user should be told


def read_predictions(path: Path, annotations: Path, options: ReadOptions | None = None) -> MatchedPredictions:
    options = options or ReadOptions()
    file = read_file(annotations, True, options)
    questions, notes = _annotated(file, options)
    by_id, own_notes, columns = _read_answers(path, questions, options)
    Roles(PREDICTION_NAMES | QUESTION_NAMES, options.chosen_columns).check_chosen(columns + file.columns)
    kept = [question for question in questions if id_key(question.id) in by_id]
    answers, confidences = (list(column) for column in zip(*(by_id[id_key(q.id)] for q in kept), strict=True))
    if None in confidences and any(value is not None for value in confidences):
        raise InputError(f"{path}: id {kept[confidences.index(None)].id} has no confidence, though others have one")
    notes += own_notes
    if len(kept) < len(questions):
        notes.append(
            f"{path.name} answers {len(kept):,} of the {len(questions):,} annotated questions; only those are scored"
        )
    if not kept[0].official and not options.matching:
        gained = sum(
            score_answer(answer, q._replace(official=True))[0] > score_answer(answer, q)[0]
            for q, answer in zip(kept, answers, strict=True)
        )
        if gained:
            notes.append(
                f"{counted(gained, 'prediction')} would score higher under --matching vqa, "
                "which also ignores punctuation, articles and the spelling of numbers"
            )
    return MatchedPredictions(kept, answers, None if None in confidences else confidences, notes)


def _annotated(file: QuestionFile, options: ReadOptions) -> tuple[list[Question], list[str]]:
    """The questions of those of its splits that have answers, and the account of them."""
    rows, unjoined = join([file])
    splits = divide(rows, "train")[0].values()
    rows = [row for split in splits if any(row.question.answers for row in split) for row in split]
    rows, unusable = usable(sorted(rows, key=lambda row: row.position), file.columns, need_text=False)
    skipped = skip_or_refuse(file.bad_rows + unjoined + unusable, options.skip_bad_rows, bool(rows))
    if not rows:
        advice = f"give the file of annotations, not that of questions, or {column_advice(file.columns, 'answer')}"
        raise InputError(f"{file.path} has no answers; {advice}")
    questions, rule = under_one_rule({"": rows}, options.matching)
    return questions[""], [f"columns of {file.path.name}: {file.describe()}", *file.notes, *skipped, *rule]


def _read_answers(
    path: Path, questions: list[Question], options: ReadOptions
) -> tuple[dict[int | str, tuple[str, Any]], list[str], list[str]]:
    """Each id's answer and confidence, the account of the file, and its columns."""
    by_id = {id_key(question.id): question for question in questions}
    by_image = {question.image: question.id for question in questions}  # VizWiz names its questions by their images
    roles = Roles(PREDICTION_NAMES, options.chosen_columns)
    document = open_document(path, options, roles)
    answers: dict[int | str, tuple[str, Any]] = {}
    seen: Fields = {}
    bad_rows, notes, abstentions = [], [], 0
    for place, record in document.records:
        if isinstance(record, str):
            notes.append(record)
            continue
        try:
            if isinstance(record, BadRowError):
                raise record
            columns = roles.columns(record)
            seen |= record
            if not answers:
                used = ", ".join(f"{role} = {names[0]}" for role, names in columns.items())
            identifier = as_id(value_of("id", record, columns))
            if identifier == "" and "image" in columns and len(by_image) == len(questions):
                image = as_text(value_of("image", record, columns), "the image")
                if image not in by_image:
                    raise BadRowError(f"the image {image} is not in the annotations")
                identifier = by_image[image]
            if identifier == "":
                raise BadRowError(f"there is no question_id; {column_advice(seen, 'id')}")
            if (key := id_key(identifier)) not in by_id and not document.typed:
                key = _without_apostrophe(str(identifier))
            if key not in by_id:
                raise BadRowError(f"the id {identifier} is not in the annotations")
            if key in answers:
                raise BadRowError(f"the id {identifier} is answered twice")
            place += f" (id {identifier})"
            if as_text(value_of("abstained", record, columns), "abstained").lower() in ("true", "1"):
                abstentions += 1
            elif (answer := value_of("prediction", record, columns)) is None:
                raise BadRowError(f"there is no answer; {column_advice(seen, 'prediction')}")
            else:
                answers[key] = _answer(answer, by_id[key], document.typed), _confidence(record, columns)
        except BadRowError as error:
            bad_rows.append(f"{path}, {place}: {error}")
    notes += skip_or_refuse(bad_rows, options.skip_bad_rows, bool(answers))
    if not answers:
        raise InputError(f"{path} has no predictions" + (": it abstains on every question" if abstentions else ""))
    if abstentions:
        notes.append(f"{path.name} abstains on {counted(abstentions, 'question')}")
    return answers, [f"columns of {path.name}: {used}", *notes], list(seen)


def _answer(value: Any, question: Question, typed: bool) -> str:
    answer = as_text(value, "the answer", _LONGEST_PREDICTION)
    if not typed:
        answer = _without_apostrophe(answer)
    if answer in question.answers or (question.official and typed and type(value) is str):
        return answer
    # A column of numbers with one gap or fraction in it is written 2.0, on either side.
    number = _without_zeros(answer)
    return next((reference for reference in question.answers if _without_zeros(reference) == number), answer)


def _without_apostrophe(cell: str) -> str:
    """A leading one keeps a spreadsheet from taking the cell for a formula."""
    return re.sub(r"^'(?=[-=+@＝＋－＠])", "", cell)


def _without_zeros(text: str) -> str:
    return match[1] if (match := _WHOLE.fullmatch(text)) else text


def _number(value: Any) -> float:
    try:
        text = as_text(value, "the confidence").replace(",", ".")  # in these ranges, a comma can only be a decimal one
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return math.nan


def _confidence(record: Fields, columns: Columns) -> float | None:
    """A log-probability may be a list, with one for each token."""
    if "confidence" in columns:
        value = value_of("confidence", record, columns)
        if not 0 <= _number(value) <= 1:
            advice = "; for a log-probability, use --column logprob=NAME" if _number(value) < 0 else ""
            raise BadRowError(f"confidence must be a number from 0 to 1, got {shown(value)}{advice}")
        return _number(value)
    if "logprob" not in columns:
        return None
    value = value_of("logprob", record, columns)
    terms = [_number(term) for term in as_list(value) or [value]]
    if not all(term <= 1e-6 for term in terms):  # rounding can leave one just above 0
        raise BadRowError(f"a log-probability must be a number of at most 0, or a list of them, got {shown(value)}")
    return min(1.0, math.exp(sum(terms)))
