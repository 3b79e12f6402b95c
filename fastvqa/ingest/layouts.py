"""Questions, answers and predictions from the layouts of the public data sets and from users' own tables."""

import ast
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fastvqa.data.answers import fold
from fastvqa.data.question import MAX_ANSWER_LENGTH, MAX_ANSWERS, MAX_QUESTION_LENGTH, Question
from fastvqa.ingest.documents import Annotator, Repeated, column_name, is_json, json_values, read_text, table_rows
from fastvqa.utils.errors import InputError

Record = dict[str, Any]
_IDS = ("question_id", "qid", "id")
_IMAGES = ("image_name", "image", "image_path", "image_file", "image_id")  # VQA-RAD-CP's image_id is not its file
_LISTS = ("annotations", "questions", "data", "predictions", "results")
_SURROGATE = re.compile("[\ud800-\udfff]")


def _records(path: Path, is_header: Callable[[set[str]], bool], needs: str) -> Iterator[tuple[str, Record]]:
    text = read_text(path)
    if not is_json(text):
        yield from ((f"{path}, {where}", record) for where, record in table_rows(text, path, is_header, needs))
        return
    items: list[Any] = list(json_values(text, path))
    del text
    if len(items) == 1 and isinstance(items[0], list):
        items = items[0]
    elif len(items) == 1 and isinstance(top := items[0], dict):
        if isinstance(top, Repeated):
            raise InputError(f"{path}: the id or key {top.key!r} comes twice")
        if lists := [top[name] for name in _LISTS if isinstance(top.get(name), list)]:
            if len(lists) > 1:
                raise InputError(f"{path} has several lists of records; put questions and annotations in two files")
            items = lists[0]
        elif all(isinstance(value, dict) for value in top.values()):  # GQA: the keys are the ids
            items = [{"question_id": key} | value for key, value in top.items()]
    items.reverse()
    for number in range(1, len(items) + 1):
        item = items.pop()  # so that each is freed once it is read
        if not isinstance(item, dict):
            raise InputError(f"{path}, record {number}: expected an object with {needs}, got {str(item)[:60]!r}")
        record = {column_name(name): value for name, value in item.items()}
        if isinstance(item, Repeated) or len(record) < len(item):
            raise InputError(f"{path}, record {number}: one of its keys comes twice")
        yield f"{path}, record {number}", record


def _text(value: Any, name: str, where: str, limit: int = MAX_ANSWER_LENGTH) -> str:
    if value is None:
        return ""
    if not isinstance(value, str | int):
        raise InputError(f"{where}: {name} must be text or a number, got {str(value)[:60]}")
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    if len(text) > limit:
        raise InputError(f"{where}: {name} has {len(text):,} characters, past the limit of {limit:,}")
    if not text.isascii():
        if _SURROGATE.search(text):
            raise InputError(f"{where}: {name} holds half of a character, and so is not valid Unicode")
        text = unicodedata.normalize("NFC", text)
    return sys.intern(text)


def _first(record: Record, names: Sequence[str]) -> Any:
    return next((record[name] for name in names if record.get(name) not in (None, "")), None)


def _identifier(value: Any, where: str) -> int | str:
    """A number wherever that loses nothing, so that 7 in JSON and in a table are one id and 007 is another."""
    text = _text(value, "the id", where)
    whole = re.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0)?", text)  # pandas writes 7.0 once a column has had a gap
    return int(whole[1]) if whole else text


def _answers(record: Record, where: str) -> tuple[tuple[str, ...], bool]:
    """The references, and whether they came in VQA's own form."""
    given = _first(record, ("answers", "answer"))
    if isinstance(given, str) and record.get("answers") and re.fullmatch(r"\s*\[.*\]\s*", given, re.S):
        given = _listed(given, where)
    if not isinstance(given, list):
        answer = _text(given, "the answer", where)
        return (answer,) if answer else (), False
    if len(given) > MAX_ANSWERS:
        raise InputError(f"{where}: {len(given):,} answers is past the limit of {MAX_ANSWERS}")
    official = bool(given) and all(isinstance(item, Annotator | dict) for item in given)
    answers = (_text(item.get("answer") if isinstance(item, dict) else item, "an answer", where) for item in given)
    return tuple(answer for answer in answers if answer or official), official


def _listed(cell: str, where: str) -> list[Any]:
    """A list in one cell, as JSON or as pandas writes it. Nothing in it is run."""
    try:
        items = ast.parse(cell.strip(), mode="eval").body.elts  # type: ignore[attr-defined]
        values = [ast.literal_eval(item) for item in items]
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise InputError(f'{where}: answers must be a list such as ["red", "dark red"], got {cell[:60]!r}') from error
    written = (ast.get_source_segment(cell.strip(), item) for item in items)
    texts = [text if isinstance(value, float) else value for value, text in zip(values, written, strict=True)]
    # JSON escapes a rare character as two halves, which Python's own syntax leaves apart.
    return [
        t.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass") if isinstance(t, str) else t
        for t in texts
    ]


def _question(record: Record, where: str, position: int) -> Question:
    given = _first(record, _IDS)
    identifier = position if given is None else _identifier(given, where)
    if given is not None:
        where = f"{where} (id {identifier})"
    answers, official = _answers(record, where)
    consensus = record.get("multiple_choice_answer")
    return Question(
        identifier,
        _text(_first(record, _IMAGES), "the image", where),
        _text(record.get("question"), "the question", where, MAX_QUESTION_LENGTH),
        answers,
        sys.intern(fold(_text(record.get("question_type"), "question_type", where))),
        sys.intern(fold(_text(record.get("answer_type"), "answer_type", where))),
        None if consensus is None else _text(consensus, "multiple_choice_answer", where),
        official,
    )


def _is_question_header(names: set[str]) -> bool:
    answers = not names.isdisjoint(("answer", "answers"))
    beside = not names.isdisjoint((*_IDS, *_IMAGES, "question_type"))
    return ("question" in names and (answers or beside)) or (answers and not names.isdisjoint(_IDS))


def _read_file(path: Path, seen: Callable[[Record], None]) -> dict[int | str, tuple[Question, str]]:
    found: dict[int | str, tuple[Question, str]] = {}
    numbered: bool | None = None
    for position, (where, record) in enumerate(
        _records(path, _is_question_header, "`question` and `answer` or `image`")
    ):
        has_id = _first(record, _IDS) is not None
        if numbered is not None and has_id != numbered:
            raise InputError(f"{where}: some records have an id and others have none")
        numbered = has_id
        question = _question(record, where, position)
        if question.id in found:
            raise InputError(f"{where}: the id {question.id} was already used in {found[question.id][1]}")
        found[question.id] = question, where.rpartition(", ")[2]
        seen(record)
    if not found:
        raise InputError(f"{path} has no questions")
    return found


def read_questions(
    paths: Sequence[Path], need_text: bool = True, seen: Callable[[Record], None] = lambda _: None
) -> list[Question]:
    """One split, from one file or from a file of questions and one of their answers, in either order."""
    files = sorted(((path, _read_file(path, seen)) for path in paths), key=lambda file: not _has(file[1], "text"))
    path, found = files[0]
    if len(files) == 2:
        other_path, other = files[1]
        if _has(found, "answers") and _has(other, "text") and not _has(other, "answers"):
            (path, found), (other_path, other) = files[1], files[0]
        if _has(found, "answers") or not _has(other, "answers"):
            raise InputError(f"of {path} and {other_path}, one must hold the questions and the other their answers")
        for ours, theirs, (name, lacking) in ((found, other, (path, other_path)), (other, found, (other_path, path))):
            if alone := [key for key in ours if key not in theirs]:
                raise InputError(
                    f"{name}, {ours[alone[0]][1]}: the id {alone[0]} is not in {lacking} ({len(alone):,} such)"
                )
        found = {
            key: (_joined(q, other[key][0], f"{other_path}, {other[key][1]}"), at) for key, (q, at) in found.items()
        }
    answered = _has(found, "answers")
    for question, at in found.values():
        if need_text and not question.text:
            advice = "" if _has(found, "text") else "; give the file of questions as well"
            raise InputError(f"{path}, {at} (id {question.id}): there is no question{advice}")
        if answered and not question.answers:
            raise InputError(
                f"{files[-1][0]}, {at} (id {question.id}): there is no answer, though other records have one"
            )
    return [question for question, _ in found.values()]


def _has(found: dict[int | str, tuple[Question, str]], field: str) -> bool:
    return any(getattr(question, field) for question, _ in found.values())


def _joined(asked: Question, answered: Question, where: str) -> Question:
    if asked.image and answered.image and asked.image != answered.image:
        raise InputError(
            f"{where}: id {asked.id} is about image {answered.image} here, and {asked.image} as a question"
        )
    return answered._replace(
        text=asked.text,
        image=asked.image or answered.image,
        type=answered.type or asked.type,
        answer_type=answered.answer_type or asked.answer_type,
    )


def read_predictions(path: Path, questions: Sequence[Question]) -> tuple[list[str], list[float] | None]:
    """An answer for each of `questions`, in their order, with confidences if the file has them."""
    by_id: dict[int | str, tuple[str, float | None]] = {}
    by_image = {q.image: q.id for q in questions}  # VizWiz names its questions by their images
    known = {q.id for q in questions}
    for where, record in _records(path, lambda names: "answer" in names and len(names) > 1, "question_id and answer"):
        given, image = _first(record, _IDS), _text(record.get("image"), "the image", where)
        if given is None and not (image and len(by_image) == len(questions)):
            raise InputError(f"{where}: there is no question_id")
        identifier = by_image.get(image, image) if given is None else _identifier(given, where)
        if identifier not in known:
            raise InputError(f"{where}: the id {identifier} is not in the annotations")
        if identifier in by_id:
            raise InputError(f"{where}: the id {identifier} is answered twice")
        if record.get("answer") is None:
            raise InputError(f"{where} (id {identifier}): there is no answer")
        by_id[identifier] = (
            _text(record["answer"], "the answer", where),
            _confidence(record, f"{where} (id {identifier})"),
        )
    if missing := [q.id for q in questions if q.id not in by_id]:
        raise InputError(
            f"{path} has no answer for id {missing[0]} ({len(missing):,} of {len(questions):,} are missing)"
        )
    answers, confidences = zip(*(by_id[q.id] for q in questions), strict=True)
    if None in confidences and any(value is not None for value in confidences):
        raise InputError(
            f"{path}: id {questions[confidences.index(None)].id} has no confidence, though others have one"
        )
    return list(answers), None if None in confidences else list(confidences)


def _confidence(record: Record, where: str) -> float | None:
    if "confidence" not in record:
        return None
    try:
        value = float(str(record["confidence"]).replace(",", "."))  # below 1, a comma can only be a decimal one
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise InputError(f"{where}: confidence must be a number from 0 to 1, got {record['confidence']!r}")
    return value
