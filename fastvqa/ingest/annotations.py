"""Reads the questions on which another system's predictions are scored.

They come from a file of annotations or, if the predictions are already graded, from the predictions' own records.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastvqa.data.columns import Column
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.ingest.blocks import DictBlock
from fastvqa.ingest.cells import MAX_REPLY_LENGTH, id_key
from fastvqa.ingest.joining import join_answers
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.pairing import Log, Reply
from fastvqa.ingest.question_columns import BlockConverter
from fastvqa.ingest.question_files import QuestionFile, read_question_file
from fastvqa.ingest.question_rows import QuestionRows
from fastvqa.ingest.reading import BadRowError, column_advice, skip_or_refuse
from fastvqa.ingest.roles import REFERENCE_NAMES, Roles, column_name
from fastvqa.ingest.scoring_rule import apply_scoring_rule
from fastvqa.ingest.splits import divide_by_split, usable_rows, with_choice_texts
from fastvqa.utils.errors import InputError

GRADED_QUESTION_ROLES = ("id", "image", "question", "group", "question_type", "answer_type")


class Annotations(NamedTuple):
    """What was read from a file of annotations."""

    file: QuestionFile
    questions: Questions  # in the file's order
    notes: list[str]  # for the user


def read_annotations(path: Path, options: ReadOptions) -> Annotations:
    """Read the questions of a file, without any split that has no answers. Graded predictions need no answers."""
    # No model reads these questions, so they may be as long as a prompt.
    file = read_question_file(path, is_one_split=True, options=options, max_question_length=MAX_REPLY_LENGTH)
    rows, unjoined = join_answers([file])
    rows, unresolved, choice_notes = with_choice_texts(rows, options, need_answers=not options.is_graded)
    splits, without_split = divide_by_split(rows, default="train")
    answered = [split for split in splits.values() if split.has_answers.any()]
    if answered or not options.is_graded:
        rows = QuestionRows.concatenate(answered)
    rows = rows.take(np.argsort(rows.position, kind="stable"))
    rows, unusable = usable_rows(rows, file.columns, need_text=False, need_answers=not options.is_graded)
    if not options.is_graded:
        _check_answers_are_references(file, options)
    bad_rows = file.bad_rows + unjoined + unresolved + without_split + unusable
    skipped_notes = skip_or_refuse(bad_rows, options.skip_bad_rows, any_left=bool(rows))
    if not rows:
        raise InputError(
            f"{path} has no answers; give the file of annotations, not that of questions, or "
            + column_advice(file.columns, "answer")
        )
    notes = [f"columns of {path.name}: {file.describe_columns()}", *file.notes, *skipped_notes]
    if options.is_graded:  # nothing is matched, with the consensus answer or any other
        return Annotations(file, rows.replace(consensus=Column.repeat(None, len(rows))).questions(), notes)
    questions, rule_notes = apply_scoring_rule({"all": rows}, options)
    return Annotations(file, questions["all"], notes + rule_notes + [f"choices: {note}" for note in choice_notes])


def _check_answers_are_references(file: QuestionFile, options: ReadOptions) -> None:
    """Refuse to take `answer` for the references beside a column such as `ground_truth`: it is then some model's."""
    if "answer" in options.chosen_columns or "answer" not in map(column_name, file.roles.get("answer", ())):
        return
    if others := Roles({"answer": REFERENCE_NAMES}, {}).columns(file.unused_columns).get("answer"):
        raise InputError(
            f"{file.path}: the references could be in {others[0]} or in answer, which may be a model's own; "
            f"say which, as in --column answer={others[0]}"
        )


def questions_of_graded(log: Log) -> tuple[Questions, list[Reply], list[str]]:
    """Return the questions that a log's own records describe, each record with its question, and the bad rows."""
    columns = {role: log.columns[role] for role in GRADED_QUESTION_ROLES if role in log.columns}
    records = [{} if isinstance(record, BadRowError) else record for _, record in log.records]
    converter = BlockConverter(DictBlock(records), columns, log.typed, ReadOptions(), MAX_REPLY_LENGTH)
    fields = converter.fields(embedded_folder=None)
    if "id" not in columns:
        fields["id"] = Column.of(range(len(records)))
    questions = Questions.from_columns({name: fields[name] for name in Question._fields if name in fields})

    replies: dict[int | str, Reply] = {}
    kept_rows = []
    bad_rows = []
    for row, ((place, record), question) in enumerate(zip(log.records, questions, strict=True)):
        if isinstance(record, BadRowError) or row in converter.causes:
            bad_rows.append(f"{place}: {converter.causes.get(row, record)}")
        elif question.id == "":
            bad_rows.append(f"{place}: some records have an id and others have none")
        elif id_key(question.id) in replies:
            bad_rows.append(f"{place}: the id {question.id} is answered twice (--column id= numbers the rows instead)")
        else:
            replies[id_key(question.id)] = Reply(place, record, question)
            kept_rows.append(row)
    return questions[np.array(kept_rows, int)], list(replies.values()), bad_rows
