"""From the questions of some files to whole splits: joined to their answers, divided, checked, and given one rule."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fastvqa.data.answers import CROWD
from fastvqa.data.question import Question
from fastvqa.ingest.cells import id_key
from fastvqa.ingest.layouts import QuestionFile, Row, read_file
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import Reading, listed
from fastvqa.utils.errors import InputError

Splits = dict[str, list[Question]]
_VQA_REFERENCES = 10


def join(files: Sequence[QuestionFile], reading: Reading) -> list[Row]:
    """Shards follow each other. Questions without answers take them, by id, from the records that have them."""
    rows = [row for file in files for row in file.rows]
    asking = [file for file in files if file.has_text and not file.has_answers]
    if asking and any(file.has_answers for file in files):
        answering = [file for file in files if all(file is not other for other in asking)]
        rows = _answered(
            _numbered(asking, reading), _numbered(answering, reading), _has_ids(asking), _has_ids(answering), reading
        )
    elif _has_ids(files) and _is_two_lists(rows):
        asked, answered = [row for row in rows if row.question.text], [row for row in rows if not row.question.text]
        rows = _answered(asked, answered, True, True, reading)
    elif len({file.has_text for file in files if file.rows}) > 1:
        names = listed(file.path for file in files)
        raise InputError(f"of {names}, one must hold the questions and the other their answers")
    else:
        rows = _numbered(files, reading)
    pictures = {key: name for file in files for key, name in file.picture_names.items()}
    return _with_file_names(rows, pictures, reading) if pictures else rows


def _has_ids(files: Sequence[QuestionFile]) -> bool:
    return any(row.question.id != "" for file in files for row in file.rows)


def _is_two_lists(rows: Sequence[Row]) -> bool:
    """Whether one file has a list of questions and another of their answers."""
    kinds = set()
    for row in rows:
        if row.question.text and row.question.answers:
            return False
        kinds.add((bool(row.question.text), bool(row.question.answers)))
    return kinds >= {(True, False), (False, True)}


def _numbered(files: Sequence[QuestionFile], reading: Reading) -> list[Row]:
    """Without ids, a row's id is its number from 0."""
    rows, before, has_ids = [], 0, _has_ids(files)
    for file in files:
        for row in file.rows:
            if not has_ids:
                rows.append(row._replace(question=row.question._replace(id=before + row.position)))
            elif row.question.id == "":
                reading.reject(row.where, "some records have an id and others have none")
            else:
                rows.append(row)
        before += file.records
    return rows


def _answered(
    asked: list[Row], answered: list[Row], asked_ids: bool, answered_ids: bool, reading: Reading
) -> list[Row]:
    if asked_ids != answered_ids:
        raise InputError(f"only one of {asked[0].path} and {answered[0].path} has ids; {reading.advice('id')}")
    if not asked_ids and asked[-1].question.id != answered[-1].question.id:
        raise InputError(f"{asked[0].path} and {answered[0].path} have no ids, and differ in their number of rows")
    by_id = {id_key(row.question.id): row for row in _distinct(answered, reading)}
    rows = []
    for row in _distinct(asked, reading):
        question, other = row.question, by_id.pop(id_key(row.question.id), None)
        if other is None:
            reading.reject(f"{row.path}, {row.place}", f"the id {question.id} is not in {answered[0].path}")
            continue
        note = other.question
        if question.image and note.image and question.image != note.image:
            reading.reject(other.where, f"it is about image {note.image} here, and {question.image} as a question")
        elif note.text and question.text != note.text:
            reading.reject(other.where, f"the question is not the one in {row.path}")
        else:
            question = question._replace(
                image=question.image or note.image,
                answers=note.answers,
                type=note.type or question.type,
                answer_type=note.answer_type or question.answer_type,
                consensus=note.consensus,
            )
            source = row if note.answers else other  # where a fault would lie
            rows.append(source._replace(question=question, form=other.form, split=row.split or other.split))
    for row in by_id.values():
        reading.reject(f"{row.path}, {row.place}", f"the id {row.question.id} is not in {asked[0].path}")
    return rows


def _distinct(rows: Sequence[Row], reading: Reading) -> list[Row]:
    first: dict[int | str, Row] = {}
    for row in rows:
        if (earlier := first.setdefault(id_key(row.question.id), row)) is not row:
            place = earlier.place if earlier.path == row.path else f"{earlier.path}, {earlier.place}"
            cause = f"the id {row.question.id} was already used in {place} (--column id= numbers the rows instead)"
            reading.reject(f"{row.path}, {row.place}", cause)
    return list(first.values())


def _with_file_names(rows: Sequence[Row], pictures: dict[str, str], reading: Reading) -> list[Row]:
    file_names, kept = set(pictures.values()), []
    for row in rows:
        image = row.question.image
        if image in pictures or image in file_names:
            kept.append(row._replace(question=row.question._replace(image=pictures.get(image, image))))
        else:
            reading.reject(row.where, f"the image id {image!r} is not in the table of images")
    return kept


def divide(rows: Sequence[Row], default: str | None, reading: Reading) -> dict[str, list[Row]]:
    """By each row's own split. Where no row has one and there is no `default`, it is all train."""
    default = default or (None if any(row.split for row in rows) else "train")
    splits: dict[str, list[Row]] = {}
    for row in rows:
        if name := row.split or default:
            splits.setdefault(name, []).append(row)
        else:
            reading.reject(row.where, "there is no split, though other records have one")
    return splits


def checked(rows: Sequence[Row], reading: Reading, need_text: bool = True) -> list[Row]:
    """One split's usable rows. Either all of them have answers, or none."""
    answered, kept = any(row.question.answers for row in rows), []
    if need_text and rows and not any(row.question.text for row in rows):
        advice = reading.advice("question")
        raise InputError(f"{rows[0].where}: there is no question; give the file of questions as well, or {advice}")
    for row in _distinct(rows, reading):
        if need_text and not row.question.text:
            reading.reject(row.where, "there is no question")
        elif answered and not row.question.answers:
            reading.reject(row.where, "there is no answer, though other records have one")
        else:
            kept.append(row)
    return kept


def under_one_rule(splits: dict[str, list[Row]], reading: Reading) -> Splits:
    """Chooses how answers are matched, and whether several references are votes or alternatives, and says so."""
    answered = [row for rows in splits.values() for row in rows if row.question.answers]
    several = [row for row in answered if len(row.question.answers) >= CROWD]
    counts = Counter(len(row.question.answers) for row in answered)
    annotators = any(row.form == "annotators" for row in answered)
    # Votes repeat themselves, or come in a fixed number. A list of right answers does neither.
    votes = annotators or 2 * sum(len(set(r.question.answers)) < len(r.question.answers) for r in several) > len(
        several
    )
    votes = votes or (len(counts) == 1 and all(row.form == "plain" for row in several))
    if reading.options.matching:
        official, reason = reading.options.matching == "vqa", "as --matching says"
    elif annotators:
        official, reason = True, "since the answers are annotators' records"
    else:
        official = votes and 2 * counts[_VQA_REFERENCES] > len(answered)
        reason = "since questions have ten answers" if official else "the default for your own answers"
    if answered:
        ignored = "case, spacing, punctuation, articles and the spelling of numbers" if official else "case and spacing"
        worth = "" if max(counts) == 1 else " Each of a question's answers is right in full."
        worth = " Several answers are votes, and three make an answer right." if several and votes else worth
        reading.notes.append(f"matching: {'vqa' if official else 'exact'}, {reason}; it ignores {ignored}.{worth}")

    def ruled(question: Question) -> Question:
        alternatives = not votes and len(question.answers) >= CROWD
        is_plain = not question.answers or not (official or alternatives)
        return question if is_plain else question._replace(official=official, alternatives=alternatives)

    return {name: [ruled(row.question) for row in rows] for name, rows in splits.items()}


def read_questions(paths: Sequence[Path], options: ReadOptions | None = None) -> list[Question]:
    """The questions of some files, as one split."""
    reading = Reading(options)
    rows = checked(join([read_file(path, reading, is_named=True) for path in paths], reading), reading)
    reading.settle(usable=bool(rows))
    reading.check_chosen_columns()
    return under_one_rule({"": rows}, reading)[""]
