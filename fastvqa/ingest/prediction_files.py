"""Another system's answers, matched to the annotations that they are to be scored against."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from fastvqa.data.answers import canonical_answer
from fastvqa.data.hashes import normalised_text
from fastvqa.data.question import Question
from fastvqa.ingest.cells import as_id, as_list, as_text, id_key
from fastvqa.ingest.choices import NOTATIONS, resolve_choice
from fastvqa.ingest.documents import open_document
from fastvqa.ingest.layouts import columns_of
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.question_files import QuestionFile, describe_roles, read_question_file
from fastvqa.ingest.reading import (
    BadRowError,
    Fields,
    Records,
    column_advice,
    format_list,
    format_value,
    skip_or_refuse,
)
from fastvqa.ingest.roles import (
    PREDICTION_NAMES,
    QUESTION_NAMES,
    UNAMBIGUOUS_PREDICTION_NAMES,
    Columns,
    Roles,
    value_of,
)
from fastvqa.ingest.splits import apply_scoring_rule, divide_by_split, join_answers, usable_rows, with_choice_texts
from fastvqa.utils.errors import InputError

_LONGEST_PREDICTION = 100_000  # a language model may go on and on, and is then simply wrong
_WHOLE = re.compile(r"(-?\d+)\.0+")
_ID_LIKE = re.compile(r"(id|idx|key|\bno\.?|_no|num|number|#)$", re.I)
_REFERENCES_AGREE = 0.9  # a column that agrees with the annotations this often may be a copy of them
# Layouts whose first column is known to be the model's: LLaVA's, and those that `predict` writes.
_KNOWN = (("text", "prompt", "answer_id"), ("answer", "familiar", "note"), ("answer", "references", "correct"))


class PredictionFile(NamedTuple):
    questions: list[Question]  # all those of the annotations
    answers: dict[int | str, tuple[str, float | None]]  # by id, each with its confidence
    abstained: set[int | str]
    notes: list[str]


class _Reply(NamedTuple):
    place: str
    record: Fields
    question: Question


def read_prediction_file(path: Path, annotations: Path, options: ReadOptions) -> PredictionFile:
    file = read_question_file(annotations, True, options)
    questions, notes = _annotated(file, options)
    # `--column id=` numbers the annotations' rows, and the predictions must still say which is theirs.
    chosen = {role: names for role, names in options.chosen_columns.items() if (role, names) != ("id", [""])}
    roles = Roles(PREDICTION_NAMES, chosen)
    document = open_document(path, options, roles)
    records = [(place, _with_dotted(record)) for table in document.tables for place, record in table.records]
    names = columns_of(records)
    columns = roles.columns(names)
    if "prediction" not in columns:
        raise InputError(f"{path} has no predictions" + (f": {column_advice(names, 'prediction')}" if names else ""))
    Roles(PREDICTION_NAMES | QUESTION_NAMES, chosen).check_chosen(names + file.columns)
    id_like = [name for name in file.unused if _ID_LIKE.search(name)]
    is_numbered = "id" not in (*file.roles, *options.chosen_columns)
    if id_like and is_numbered and "id" in columns and "question" not in columns:
        raise InputError(f"{file.path}: give --column id={id_like[0]}, or --column id= to number its rows from 0")
    has_ids = "id" in columns and not (is_numbered and columns["id"] == ["index"])  # pandas' own count of rows
    by_picture = not has_ids and "image" in columns and len({q.image for q in questions}) == len(questions)
    replies, bad_rows = _paired(records, columns, questions, document.typed, names, by_picture)
    used = {role: own[:1] for role, own in columns.items()}
    unused = [name for name in names if name and [name] not in used.values()]
    if replies and "prediction" not in chosen and (rivals := _rivals(replies, columns, names, unused)):
        readings = f"the predictions could be in {columns['prediction'][0]} or in {format_list(rivals)}"
        raise InputError(f"{path}: {readings}; {column_advice(names, 'prediction')}")
    answers, abstained, unreadable = _answers(replies, columns, document.typed)
    skipped = skip_or_refuse([f"{path}, {bad}" for bad in bad_rows + unreadable], options.skip_bad_rows, bool(answers))
    notes += [f"columns of {path.name}: {describe_roles(used, unused)}", *document.notes, *skipped]
    return PredictionFile(questions, answers, abstained, notes)


def _annotated(file: QuestionFile, options: ReadOptions) -> tuple[list[Question], list[str]]:
    """The questions of those of its splits that have answers, and the account of them."""
    rows, unjoined = join_answers([file])
    rows, unchosen, notation = with_choice_texts(rows, options)
    splits, undivided = divide_by_split(rows, "train")
    rows = [row for split in splits.values() if any(row.question.answers for row in split) for row in split]
    rows, unusable = usable_rows(sorted(rows, key=lambda row: row.position), file.columns, need_text=False)
    bad_rows = file.bad_rows + unjoined + unchosen + undivided + unusable
    skipped = skip_or_refuse(bad_rows, options.skip_bad_rows, bool(rows))
    if not rows:
        advice = f"give the file of annotations, not that of questions, or {column_advice(file.columns, 'answer')}"
        raise InputError(f"{file.path} has no answers; {advice}")
    questions, rule = apply_scoring_rule({"": rows}, options)
    rule += [f"choices: the answers name them as {notation}"] if notation else []
    return questions[""], [f"columns of {file.path.name}: {file.describe()}", *file.notes, *skipped, *rule]


def _with_dotted(record: Fields | BadRowError) -> Fields | BadRowError:
    """An object inside a record gives columns such as doc.question_id."""
    if not isinstance(record, dict):
        return record
    inner = {name: value for name, value in record.items() if value and isinstance(value, dict)}
    dotted = {f"{outer}.{name}": value for outer, fields in inner.items() for name, value in fields.items()}
    return {name: value for name, value in record.items() if name not in inner} | dotted


def _paired(
    records: Records, columns: Columns, questions: list[Question], typed: bool, names: list[str], by_picture: bool
) -> tuple[list[_Reply], list[str]]:
    """Each record with its question, by id or, as in VizWiz, by picture; and the records that have none."""
    role = "image" if by_picture else "id"
    by_key = {q.image if by_picture else id_key(q.id): q for q in questions}
    replies: dict[int | str, _Reply] = {}
    bad_rows = []
    for place, record in records:
        try:
            if isinstance(record, BadRowError):
                raise record
            if (key := as_id(value_of(role, record, columns))) == "":
                raise BadRowError(f"there is no question_id; {column_advice(names, 'id')}")
            keys = (str(key), id_key(key), key if typed else _without_apostrophe(str(key)))
            if (question := next((by_key[own] for own in keys if own in by_key), None)) is None:
                raise BadRowError(f"the {role} {key} is not in the annotations")
            if question.id in replies:
                raise BadRowError(f"the id {question.id} is answered twice")
            asked = as_text(value_of("question", record, columns), "the question", _LONGEST_PREDICTION)
            # A prompt may add its instructions to the question.
            if asked and question.text and f" {normalised_text(question.text)} " not in f" {normalised_text(asked)} ":
                raise BadRowError(
                    f"the {role} {key} asks {format_value(asked)} here, and {format_value(question.text)} in the annotations; "
                    "name the ids with --column id=NAME, or ignore the wording with --column question="
                )
            replies[question.id] = _Reply(f"{place} (id {question.id})", record, question)
        except BadRowError as error:
            bad_rows.append(f"{place}: {error}")
    return list(replies.values()), bad_rows


def _agreement(replies: list[_Reply], name: str) -> float:
    """The share of the records that hold a reference in this column, which may name choices in a way of its own."""

    def agrees(value: Any, question: Question, notation: str) -> bool:
        items = as_list(value, parse_text=True) or [value]
        texts = [_without_zeros(str(item).strip()) for item in (value, *items) if isinstance(item, str | int | float)]
        texts += [resolve_choice(text, question.choices, notation) for text in texts if question.choices]
        references = {canonical_answer(_without_zeros(answer), question.official) for answer in question.answers}
        return any(text and canonical_answer(text, question.official) in references for text in texts)

    notations = NOTATIONS if any(reply.question.choices for reply in replies) else NOTATIONS[:1]
    counts = (sum(agrees(r.record.get(name), r.question, notation) for r in replies) for notation in notations)
    return max(counts) / max(1, len(replies))


def _rivals(replies: list[_Reply], columns: Columns, names: list[str], unused: list[str]) -> list[str]:
    """The columns that could as well hold the predictions. A log has the references beside them, under any name."""
    name, plain = (
        columns["prediction"][0],
        Roles({"plain": UNAMBIGUOUS_PREDICTION_NAMES}, {}).columns(names).get("plain", []),
    )
    if name in plain:
        return [other for other in plain if any(r.record.get(other) != r.record.get(name) for r in replies)]
    if any(name == layout[0] and set(layout) <= set(names) for layout in _KNOWN):
        return []
    rivals = [other for other in unused if _agreement(replies, other) < 1]
    filled = [reply for reply in replies if str(reply.record.get(name)).strip() not in ("None", "nan", "", "[]")]
    if not rivals or _agreement(filled, name) >= _REFERENCES_AGREE:
        return rivals
    if name.lower() != "answer" or rivals != unused:
        return []
    # It has the references' own name, and no other column holds them. Replies are texts that vary.
    described = [own[0] for own in Roles(QUESTION_NAMES, {}).columns(rivals).values()]
    texts = {r: {str(v) for _, record, _ in replies if isinstance(v := record.get(r), str | list)} for r in rivals}
    return [r for r in rivals if r not in described and sum(math.isnan(_number(t[:100])) for t in texts[r]) > 1]


def _answers(replies: list[_Reply], columns: Columns, typed: bool) -> tuple[dict[Any, Any], set[Any], list[str]]:
    """The answer and the confidence by id, the ids of abstentions, and the bad rows."""
    answers, abstained, bad_rows = {}, set(), []
    name, *others = columns["prediction"]
    for place, record, question in replies:
        try:
            if as_text(value_of("abstained", record, columns), "abstained").lower() in ("true", "1", "yes"):
                abstained.add(question.id)
            elif name not in record and (other := next((o for o in others if record.get(o) and o != "answer"), None)):
                raise BadRowError(f"it has {other}, and the predictions are in {name}; use one column for them")
            elif answer := _answer(record.get(name), question, typed):
                answers[question.id] = answer, _confidence(record, columns)
        except BadRowError as error:
            bad_rows.append(f"{place}: {error}")
    return answers, abstained, bad_rows


def _answer(value: Any, question: Question, typed: bool) -> str:
    while isinstance(value, list) and len(value) < 2:  # a harness lists its one reply
        value = value[0] if value else None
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
            raise BadRowError(f"confidence must be a number from 0 to 1, got {format_value(value)}{advice}")
        return _number(value)
    if "logprob" not in columns:
        return None
    value = value_of("logprob", record, columns)
    terms = [_number(term) for term in as_list(value, parse_text=True) or [value]]
    if not all(term <= 1e-6 for term in terms):  # rounding can leave one just above 0
        raise BadRowError(
            f"a log-probability must be a number of at most 0, or a list of them, got {format_value(value)}"
        )
    return min(1.0, math.exp(sum(terms)))
