"""From the questions of some files to whole splits: joined to their answers, divided, checked, and given one rule."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

from fastvqa.data.answers import MIN_CROWD_SIZE
from fastvqa.data.question import Question
from fastvqa.ingest.cells import id_key
from fastvqa.ingest.choices import detect_notation, resolve_choice
from fastvqa.ingest.discovery import SplitFiles, discover
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.question_files import QuestionFile, QuestionRow, read_question_file
from fastvqa.ingest.reading import column_advice, format_list, format_value, skip_or_refuse
from fastvqa.ingest.roles import QUESTION_NAMES, Roles
from fastvqa.ingest.split_names import check_split_name, in_split_order
from fastvqa.utils.errors import InputError

Splits = dict[str, list[Question]]
SplitRows = dict[str, list[QuestionRow]]
Sifted = tuple[list[QuestionRow], list[str]]  # the good rows, and the place and cause of each bad one
_VQA_REFERENCES = 10


def read_splits(
    source: Path | None,
    given: Mapping[str, Sequence[Path]],
    options: ReadOptions,
    pictures: Path | None = None,
    to_answer: bool = False,
) -> tuple[Splits, list[str], list[str]]:
    """The splits of `source` and those `given` by --split, the account of their reading, and their files' columns.

    Questions `to_answer` stay together whatever splits they name, and any of them may lack an answer.
    """
    read = partial(read_question_file, options=options, pictures=pictures)
    found, unused = ({}, []) if source is None else discover(source, given, read)
    found |= {name: [read(path, True) for path in paths] for name, paths in given.items()}
    files = [file for group in found.values() for file in group]
    columns = _columns_of(files)
    Roles(QUESTION_NAMES, options.chosen_columns).check_chosen(columns)
    splits, unplaced, notations = _split_rows(found, given, columns, options, to_answer)
    bad_rows = [bad for file in files for bad in file.bad_rows] + unplaced
    skipped = skip_or_refuse(bad_rows, options.skip_bad_rows, bool(splits) and all(splits.values()))
    _check_splits(splits, files)
    questions, rule = apply_scoring_rule(splits, options)
    for own in questions.values():  # an empty choice holds its place only while a letter or a number may name one
        own[:] = [q._replace(choices=tuple(filter(None, q.choices))) if "" in q.choices else q for q in own]
    notes = [note for file in files for note in file.notes]
    return questions, _describe(splits, found) + notes + unused + notations + skipped + rule, columns


def read_questions(
    paths: Sequence[Path], options: ReadOptions | None = None, pictures: Path | None = None
) -> tuple[list[Question], list[str], list[str]]:
    """The questions of some files in their order, with the account and the columns."""
    splits, notes, columns = read_splits(None, {"questions": paths}, options or ReadOptions(), pictures, to_answer=True)
    return splits["questions"], notes, columns


def _split_rows(
    found: SplitFiles, given: Collection[str], columns: list[str], options: ReadOptions, to_answer: bool
) -> tuple[SplitRows, list[str], list[str]]:
    """The rows of each split, the bad ones, and notes."""
    for file in found.get("train", ()):
        if len(file.unknown_splits) > 1:
            raise InputError(
                f"{file.path} has a split column with the values {format_list(file.unknown_splits, 5)}. Write them as "
                "train, val and test, or train on all rows with --column split="
            )
    splits: SplitRows = {}
    bad_rows, notes = [], []
    for owner, files in found.items():
        rows, unjoined = join_answers(files)
        rows, unchosen, notation = with_choice_texts(rows, options, need_answers=not to_answer)
        notes += [f"choices of {files[0].path.name}: the answers name them as {notation}"] if notation else []
        parts, undivided = divide_by_split(rows, owner)
        bad_rows += unjoined + unchosen + undivided
        if owner and (to_answer or _is_whole(owner, rows, owner in given)):
            parts = {owner: rows}
        for name, part in parts.items():
            if owner not in (None, name) and (name in found or name in splits):
                raise InputError(
                    f"{part[0].where}: its split is {name!r}, but the file is {owner}'s and {name} has another; "
                    "--column split= ignores the column"
                )
            if owner or name not in given:
                splits[name], unusable = usable_rows(part, columns, need_answers=not to_answer)
                bad_rows += unusable
    if "eval" in splits and "eval" not in given and "test" in splits and "val" not in splits:
        splits["val"] = splits.pop("eval")  # without a test beside it, it may be the test, and is only scored
    return in_split_order(splits), bad_rows, notes


def join_answers(files: Sequence[QuestionFile]) -> Sifted:
    """Shards follow each other. Questions without answers take them, by id, from the records that have them."""
    pictures = {key: name for file in files for key, name in file.picture_names.items()}
    if not (files := [file for file in files if file.roles]):
        raise InputError("there is a table of pictures, and no column of questions; give --column question=NAME")
    asking = [file for file in files if file.has_text and not file.has_answers]
    answering = [file for file in files if file.has_answers or not file.has_text]
    if asking and any(file.has_answers for file in files):
        asked, answered, both = _numbered(asking), _numbered(answering), f"{asking[0].path} and {answering[0].path}"
        if _has_ids(asking) != _has_ids(answering):
            raise InputError(f"only one of {both} has ids; {column_advice(_columns_of(files), 'id')}")
        if not _has_ids(asking) and asked[-1].question.id != answered[-1].question.id:
            raise InputError(f"{both} have no ids, and differ in their number of rows")
        rows, bad_rows = _answered(asked, answered)
    elif _is_two_lists(rows := _numbered(files)) and _has_ids(files):
        rows, bad_rows = _answered([r for r in rows if r.question.text], [r for r in rows if not r.question.text])
    elif len({file.has_text for file in files if file.rows}) > 1:
        raise InputError(
            f"of {format_list(f.path for f in files)}, one must hold the questions and the other their answers"
        )
    else:
        bad_rows = []
    rows, unlisted = _with_file_names(rows, pictures) if pictures else (rows, [])
    return rows, bad_rows + unlisted


def _columns_of(files: Sequence[QuestionFile]) -> list[str]:
    return [name for file in files for name in file.columns]


def _has_ids(files: Sequence[QuestionFile]) -> bool:
    return any(row.question.id != "" for file in files for row in file.rows)


def _is_two_lists(rows: Sequence[QuestionRow]) -> bool:
    """Whether one file has a list of questions and another of their answers."""
    kinds = {(bool(row.question.text), bool(row.question.answers)) for row in rows}
    return kinds - {(False, False)} == {(True, False), (False, True)}


def _numbered(files: Sequence[QuestionFile]) -> list[QuestionRow]:
    """Without ids, a row's id is its number from 0."""
    rows, before, has_ids = [], 0, _has_ids(files)
    for file in files:
        rows += file.rows if has_ids else [row.with_question(id=before + row.position) for row in file.rows]
        before += len(file.rows) + len(file.bad_rows)
    return rows


def _by_id(rows: Sequence[QuestionRow]) -> tuple[dict[int | str, QuestionRow], list[str]]:
    first: dict[int | str, QuestionRow] = {}
    bad_rows = []
    for row in rows:
        if row.question.id == "":
            bad_rows.append(f"{row.where}: some records have an id and others have none")
        elif (earlier := first.setdefault(id_key(row.question.id), row)) is not row:
            place = earlier.place if earlier.path == row.path else f"{earlier.path}, {earlier.place}"
            cause = f"the id {row.question.id} was already used in {place} (--column id= numbers the rows instead)"
            bad_rows.append(f"{row.path}, {row.place}: {cause}")
    return first, bad_rows


def _answered(asked: list[QuestionRow], answered: list[QuestionRow]) -> Sifted:
    answers, bad_answers = _by_id(answered)
    questions, bad_questions = _by_id(asked)
    rows, bad_rows = [], bad_answers + bad_questions
    for key, row in questions.items():
        if (other := answers.pop(key, None)) is None:
            bad_rows.append(f"{row.path}, {row.place}: the id {row.question.id} is not in {answered[0].path}")
            continue
        question, answer = row.question, other.question
        if question.image and answer.image and question.image != answer.image:
            bad_rows.append(f"{other.where}: it is about image {answer.image} here, and {question.image} as a question")
        elif answer.text and question.text != answer.text:
            bad_rows.append(f"{other.where}: the question is not the one in {row.path}")
        else:
            question = question._replace(
                image=question.image or answer.image,
                named_image=question.named_image or answer.named_image,
                answers=answer.answers,
                type=answer.type or question.type,
                answer_type=answer.answer_type or question.answer_type,
                consensus=answer.consensus,
                group=question.group or answer.group,
                choices=question.choices or answer.choices,
            )
            source = row if answer.answers else other  # where a fault would lie
            rows.append(source._replace(question=question, annotators=other.annotators, split=row.split or other.split))
    bad_rows += [f"{r.path}, {r.place}: the id {r.question.id} is not in {asked[0].path}" for r in answers.values()]
    return rows, bad_rows


def _with_file_names(rows: Sequence[QuestionRow], pictures: dict[str, str]) -> Sifted:
    names = {name: name for name in pictures.values()} | pictures
    unlisted = [row for row in rows if row.question.image not in names]
    bad_rows = [f"{row.where}: the image id {row.question.image!r} is not in the table of images" for row in unlisted]
    return [row.with_question(image=names[row.question.image]) for row in rows if row.question.image in names], bad_rows


def with_choice_texts(
    rows: list[QuestionRow], options: ReadOptions, need_answers: bool = True
) -> tuple[list[QuestionRow], list[str], str]:
    """The rows with each answer as its choice's text, the bad ones, and the notation, if any answer names a choice."""
    answers = [(answer, q.choices) for q, *_ in rows if q.choices for answer in q.answers]
    if not answers:
        return rows, [], ""
    notation = options.choice_answers or detect_notation(answers, rows[0].path, "--choice-answers")
    kept, bad_rows = [], []
    for row in rows:
        question = row.question
        texts = tuple(resolve_choice(answer, question.choices, notation) for answer in question.answers)
        if not question.choices:
            kept.append(row)
        elif all(texts) or not need_answers:  # a test set may hide its answers as -1 or ?
            kept.append(row.with_question(answers=tuple(filter(None, texts)), consensus=None))
        else:
            answer = format_value(question.answers[texts.index("")])
            bad_rows.append(f"{row.where}: {answer} names no choice as {notation} (--column choices= ignores them)")
    return kept, bad_rows, notation


def _is_whole(owner: str, rows: Sequence[QuestionRow], is_given: bool) -> bool:
    """Whether a file's column only repeats its name, as `test` does in test_ood.csv, or --split overrules it."""
    labels = {row.split for row in rows} - {""}
    same = {*owner.replace("-", "_").split("_"), owner} | ({"val"} if owner == "eval" else set())
    return len(labels) < 2 and (is_given or labels <= same)


def divide_by_split(rows: Sequence[QuestionRow], default: str | None) -> tuple[SplitRows, list[str]]:
    """By each row's own split. Where no row has one and there is no `default`, it is all train."""
    default = default or ("" if any(row.split for row in rows) else "train")
    splits: SplitRows = {}
    for row in rows:
        splits.setdefault(row.split or default, []).append(row)
    bad_rows = [f"{row.where}: there is no split, though other records have one" for row in splits.pop("", [])]
    return splits, bad_rows


def usable_rows(
    rows: Sequence[QuestionRow], columns: Sequence[str], need_text: bool = True, need_answers: bool = True
) -> Sifted:
    """One split's rows, each with an id of its own. With `need_answers`, all of them have answers, or none."""
    if need_text and rows and not any(row.question.text for row in rows):
        advice = column_advice(columns, "question")
        raise InputError(f"{rows[0].where}: there is no question; give the file of questions as well, or {advice}")
    has_answers, kept = need_answers and any(row.question.answers for row in rows), []
    by_id, bad_rows = _by_id(rows)
    for row in by_id.values():
        if need_text and not row.question.text:
            bad_rows.append(f"{row.where}: there is no question")
        elif has_answers and not row.question.answers:
            bad_rows.append(f"{row.where}: there is no answer, though other records have one")
        else:
            kept.append(row)
    return kept, bad_rows


def _check_splits(splits: SplitRows, files: Sequence[QuestionFile]) -> None:
    for name in splits:
        check_split_name(name)
    if (train := splits.get("train")) and not train[0].question.answers:
        file = next(file for file in files if file.path == train[0].path)
        if file.unused or "answer" in file.roles or len(splits) > 1:
            raise InputError(
                f"{file.path} has no answers to train on: {column_advice(_columns_of(files), 'answer')}, or give the "
                "file of answers as well. For questions that are only to be answered, use --split test FILE"
            )


def _describe(splits: SplitRows, found: SplitFiles) -> list[str]:
    """Which files became which split, and which columns took which role."""
    lines = []
    for name, rows in splits.items():
        holder = next(group for group in found.values() if any(file.path == rows[0].path for file in group))
        lines.append(f"{name}: {format_list((file.path.name for file in found.get(name, holder)), 4)}")
    by_columns: dict[str, list[str]] = {}
    for file in (file for group in found.values() for file in group):
        by_columns.setdefault(file.describe(), []).append(file.path.name)
    return lines + [f"columns of {format_list(names, 4)}: {columns}" for columns, names in by_columns.items()]


def apply_scoring_rule(splits: SplitRows, options: ReadOptions) -> tuple[Splits, list[str]]:
    """Chooses how answers are matched, and whether several references are votes or alternatives, and says so."""
    answered = [row for rows in splits.values() for row in rows if row.question.answers]
    crowds = [row for row in answered if len(row.question.answers) >= MIN_CROWD_SIZE]
    references = options.references or _references(crowds)
    if options.matching:
        matching, reason = options.matching, "as --matching says"
    elif any(row.annotators for row in answered):
        matching, reason = "vqa", "since the answers are annotators' records"
    elif references == "votes" and 2 * sum(len(r.question.answers) == _VQA_REFERENCES for r in crowds) > len(answered):
        matching, reason = "vqa", "since questions have ten answers"
    else:
        matching, reason = "exact", "the default for your own answers"
    official = matching != "exact"
    ignored = "case, spacing, punctuation, articles and the spelling of numbers" if official else "case and spacing"
    notes = [f"matching: {matching}, {reason}; it ignores {ignored}."] if answered else []
    if any(len(row.question.answers) > 1 for row in answered):
        meaning = "three make an answer right" if references == "votes" else "each is right in full"
        notes.append(f"references: {references}, so {meaning}; --references chooses.")

    def ruled(question: Question) -> Question:
        alternatives = references == "alternatives" and len(question.answers) >= MIN_CROWD_SIZE
        if not question.answers or not (official or alternatives):
            return question
        return question._replace(official=official, alternatives=alternatives, textvqa=matching == "textvqa")

    return {name: [ruled(row.question) for row in rows] for name, rows in splits.items()}, notes


def _references(crowds: Sequence[QuestionRow]) -> str:
    """Between the two readings lies a band of refusal, so that no one row can turn one into the other."""
    answers = [(row.annotators, row.question.answers) for row in crowds]
    votes = sum(marked or len(own) == _VQA_REFERENCES or len(own) - len(set(own)) > 1 for marked, own in answers)
    if 4 * votes <= len(crowds):
        return "alternatives"
    if 4 * votes >= 3 * len(crowds):
        return "votes"
    raise InputError(
        f"{crowds[0].path}: of {len(crowds):,} questions with several answers, {votes:,} look like annotators' votes "
        "and the others like lists of right answers; say which with --references votes or --references alternatives"
    )
