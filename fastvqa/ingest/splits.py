"""Reads a data set's files into whole splits of questions.

The rows of each split's files are joined to their answers (`joining.py`), divided by any column that names splits,
checked, and marked with one scoring rule (`scoring_rule.py`).

A bad row is one that cannot be used. Each step passes on the place and the cause of its bad rows. At the end they are
reported all together, or left out under --skip-bad-rows.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastvqa.data.columns import Column, ListColumn
from fastvqa.data.questions import Questions
from fastvqa.ingest.answer_sets import EMPTY_SET
from fastvqa.ingest.choices import NOTATION_MEANINGS, detect_notation, resolve_choices
from fastvqa.ingest.discovery import SplitFiles, discover
from fastvqa.ingest.joining import all_columns, first_with_each_id, join_answers
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.question_files import QuestionFile, read_question_file
from fastvqa.ingest.question_rows import GoodAndBadRows, QuestionRows, is_filled
from fastvqa.ingest.reading import column_advice, format_list, format_value, garbage_collector_paused, skip_or_refuse
from fastvqa.ingest.roles import QUESTION_NAMES, Roles
from fastvqa.ingest.scoring_rule import apply_scoring_rule
from fastvqa.ingest.split_names import check_split_name, in_split_order
from fastvqa.utils.errors import InputError

Splits = dict[str, Questions]
SplitRows = dict[str, QuestionRows]


class LoadedSplits(NamedTuple):
    """The result of `read_splits`."""

    splits: Splits
    notes: list[str]  # tell the user how the files were read
    columns: list[str]  # of all the files, for later error messages


class LoadedQuestions(NamedTuple):
    """The result of `read_questions`. Its `notes` and `columns` are those of `LoadedSplits`."""

    questions: Questions
    notes: list[str]
    columns: list[str]


class ResolvedChoices(NamedTuple):
    """The result of `with_choice_texts`."""

    rows: QuestionRows
    bad_rows: list[str]
    notes: list[str]  # on the notation, if any answer names a choice


class _GatheredRows(NamedTuple):
    """The usable rows of every split, before the bad ones are skipped or reported."""

    splits: SplitRows
    bad_rows: list[str]
    notes: list[str]


def read_splits(
    source: Path | None,
    given: Mapping[str, Sequence[Path]],
    options: ReadOptions,
    embedded_folder: Path | None = None,
    to_answer: bool = False,
) -> LoadedSplits:
    """Read the splits of a data set.

    Args:
        source: A folder in which to look for the files of each split, or one file.
        given: The files that the user named with --split, by split. They take the place of that split in `source`.
        options: How to read the files.
        embedded_folder: Where to save the images that are stored inside the files, if they are wanted.
        to_answer: Whether the questions are only to be answered. They then stay together whatever splits they name,
            and any of them may lack an answer.
    """
    if options.matching == "contains":
        raise InputError("--matching contains is for another model's --predictions; a run's answers are not sentences")
    read = partial(read_question_file, options=options, embedded_folder=embedded_folder)
    files_by_split: SplitFiles = {}
    unused_file_notes: list[str] = []
    if source is not None:
        files_by_split, unused_file_notes = discover(source, given, read)
    for name, paths in given.items():
        files_by_split[name] = [read(path, True) for path in paths]
    files = [file for own_files in files_by_split.values() for file in own_files]
    columns = all_columns(files)
    Roles(QUESTION_NAMES, options.chosen_columns).check_chosen(columns)
    _check_no_unknown_splits(files_by_split.get("train", []))

    gathered = _gather_rows(files_by_split, given, columns, options, to_answer)
    bad_rows = [bad_row for file in files for bad_row in file.bad_rows] + gathered.bad_rows
    every_split_has_rows = bool(gathered.splits) and all(gathered.splits.values())
    skipped_notes = skip_or_refuse(bad_rows, options.skip_bad_rows, any_left=every_split_has_rows)
    for name, rows in gathered.splits.items():
        check_split_name(name, rows.where(0))
    _check_train_has_answers(gathered.splits, files)

    finished = {name: _with_usable_choices(rows, options) for name, rows in gathered.splits.items()}
    splits, rule_notes = apply_scoring_rule(finished, options)
    notes = _describe_files(gathered.splits, files_by_split)
    notes += [note for file in files for note in file.notes]
    notes += unused_file_notes + gathered.notes + skipped_notes + rule_notes
    return LoadedSplits(splits, notes, columns)


def read_questions(
    paths: Sequence[Path], options: ReadOptions | None = None, embedded_folder: Path | None = None
) -> LoadedQuestions:
    """Read questions that are to be answered, in the order of their files. See `read_splits` for the arguments."""
    with garbage_collector_paused():
        loaded = read_splits(None, {"questions": paths}, options or ReadOptions(), embedded_folder, to_answer=True)
    return LoadedQuestions(loaded.splits["questions"], loaded.notes, loaded.columns)


def _gather_rows(
    files_by_split: SplitFiles, given: Collection[str], columns: list[str], options: ReadOptions, to_answer: bool
) -> _GatheredRows:
    """Put each row of the files into its split: that of its file, unless its own record names another."""
    splits: SplitRows = {}
    bad_rows = []
    notes = []
    for file_split, files in files_by_split.items():
        rows, unjoined = join_answers(files)
        rows, unresolved, choice_notes = with_choice_texts(rows, options, need_answers=not to_answer)
        notes += [f"choices of {files[0].path.name}: {note}" for note in choice_notes]
        parts, without_split = divide_by_split(rows, default=file_split)
        bad_rows += unjoined + unresolved + without_split
        if file_split and (to_answer or _stays_one_split(file_split, rows, is_given=file_split in given)):
            parts = {file_split: rows}

        for name, part in parts.items():
            if file_split is None and name in given:  # --split replaces this part of the file
                continue
            has_other_file = name in files_by_split or name in splits
            if file_split not in (None, name) and has_other_file:
                raise InputError(
                    f"{part.where(0)}: its split is {name!r}, but the file is {file_split}'s and {name} has another; "
                    "--column split= ignores the column"
                )
            splits[name], unusable = usable_rows(part, columns, need_answers=not to_answer)
            bad_rows += unusable

    # `eval` beside a test is the val. Without one it may be the test, so it keeps its name and is only scored.
    if "eval" in splits and "eval" not in given and "test" in splits and "val" not in splits:
        splits["val"] = splits.pop("eval")
    return _GatheredRows(in_split_order(splits), bad_rows, notes)


def with_choice_texts(rows: QuestionRows, options: ReadOptions, need_answers: bool = True) -> ResolvedChoices:
    """Replace each answer of a multiple-choice question, which may be a letter or a number, by its choice's text.

    With `need_answers`, a row is bad if one of its answers names no choice. Otherwise that answer is dropped, since
    a test set may hide its answers as -1 or "?".
    """
    has_choices = rows.choices.is_truthy()
    if not (has_choices & rows.has_answers).any():
        return ResolvedChoices(rows, bad_rows=[], notes=[])
    # These have an entry for each answer of each row.
    answers = Column.pairs(rows.answers.items, rows.choices.take(rows.answers.item_rows()))
    is_choice = has_choices.repeat(rows.answers.lengths) & ~rows.answers.items.is_in([EMPTY_SET])
    notation = "text" if options.has_wrong_choices else options.choice_answers
    notation = notation or detect_notation(answers.take(is_choice), rows.path(0), "--choice-answers")
    texts = ListColumn(resolve_choices(answers, notation).where(is_choice, rows.answers.items), rows.answers.lengths)
    is_unresolved = is_choice & ~is_filled(texts.items)

    def cause(row: int) -> str:
        answer = format_value(rows.answers[row][texts[row].index("")])
        return (
            f"{answer} names no choice as {notation} (--column choices= ignores them, and --column wrong_choices=NAME "
            "in its place reads a list that leaves out the right one)"
        )

    consensus = rows.consensus.where(~has_choices, Column.repeat(None, len(rows)))
    resolved = rows.replace(answers=texts.filter(~is_unresolved), consensus=consensus)
    good_rows, bad_rows = resolved.without((texts.count_where(is_unresolved) > 0) & need_answers, cause)
    return ResolvedChoices(good_rows, bad_rows, [f"an answer names its choice {NOTATION_MEANINGS[notation]}"])


def _with_usable_choices(rows: QuestionRows, options: ReadOptions) -> QuestionRows:
    """Remove the empty choices. They were only needed while a letter or a number could count them."""
    if options.references == "set":  # a run would answer with one choice, and the answers are whole sets
        return rows.replace(choices=Column.repeat((), len(rows)))
    return rows.replace(choices=rows.choices.map(lambda choices: tuple(filter(None, choices))))


def divide_by_split(rows: QuestionRows, default: str | None) -> tuple[SplitRows, list[str]]:
    """Return the rows by the split that each one names, and the bad rows.

    A row that names none goes to `default`. Without a default it is bad, unless no row names a split: then all of
    them are train.
    """
    has_split = is_filled(rows.split)
    if not default and not has_split.any():
        default = "train"
    rows, bad_rows = rows.without(
        ~has_split & (not default), lambda _: "there is no split, though other records have one"
    )
    names = rows.split.map(lambda split: split or default or "")
    rows_by_split = np.split(np.argsort(names.codes, kind="stable"), np.cumsum(np.bincount(names.codes)))
    return {name: rows.take(own) for name, own in zip(names.values, rows_by_split, strict=False)}, bad_rows


def _stays_one_split(file_split: str, rows: QuestionRows, is_given: bool) -> bool:
    """Return whether all rows belong to their file's split, whatever their own split column says.

    They do if the column has one value, which either repeats the file's split, as `test` does in test_ood.csv, or is
    overruled because the user named the file with --split (`is_given`).
    """
    labels = set(rows.split.distinct()) - {""}
    if len(labels) > 1:
        return False
    synonyms = {file_split, *file_split.replace("-", "_").split("_")}
    if file_split == "eval":
        synonyms.add("val")
    return is_given or labels <= synonyms


def usable_rows(
    rows: QuestionRows, columns: Sequence[str], need_text: bool = True, need_answers: bool = True
) -> GoodAndBadRows:
    """Return the usable rows of one split, each with an id of its own, and the bad ones.

    Args:
        rows: The split's rows.
        columns: The columns of their files, for an error message.
        need_text: Whether every row must have the text of a question.
        need_answers: Whether every row must have an answer if any row has one.
    """
    if need_text and rows and not rows.has_text.any():
        advice = column_advice(columns, "question")
        raise InputError(f"{rows.where(0)}: there is no question; give the file of questions as well, or {advice}")
    must_have_answer = need_answers and rows.has_answers.any()
    rows, bad_ids = first_with_each_id(rows)
    lacks_text = ~rows.has_text & need_text
    lacks_answer = ~rows.has_answers & must_have_answer
    has_lists = rows.answers.lengths.max(initial=0) > 1

    def cause(row: int) -> str:
        if lacks_text[row]:
            return "there is no question"
        advice = "; under --references set, an empty list is an answer" if has_lists else ""
        return f"there is no answer, though other records have one{advice}"

    good_rows, incomplete = rows.without(lacks_text | lacks_answer, cause)
    return good_rows, bad_ids + incomplete


def _check_no_unknown_splits(train_files: Sequence[QuestionFile]) -> None:
    """Refuse to train on a file whose `split` column has several unknown values. Some rows may be meant as a test."""
    for file in train_files:
        if len(file.unknown_splits) > 1:
            raise InputError(
                f"{file.path} has a split column with the values {format_list(file.unknown_splits, 5)}. Write them as "
                "train, val and test, or train on all rows with --column split="
            )


def _check_train_has_answers(splits: SplitRows, files: Sequence[QuestionFile]) -> None:
    """Refuse a train split without answers, unless it is a lone list of questions with nothing that could be one."""
    train = splits.get("train")
    if not train or train.has_answers[0]:
        return
    file = next(file for file in files if file.path == train.path(0))
    was_meant_for_training = bool(file.unused_columns) or "answer" in file.roles or len(splits) > 1
    if was_meant_for_training:
        raise InputError(
            f"{file.path} has no answers to train on: {column_advice(all_columns(files), 'answer')}, or give the "
            "file of answers as well. For questions that are only to be answered, use --split test FILE"
        )


def _describe_files(splits: SplitRows, files_by_split: SplitFiles) -> list[str]:
    """Return lines that tell which files became which split, and which columns took which role."""
    lines = []
    for name, rows in splits.items():
        if name in files_by_split:
            files = files_by_split[name]
        else:  # a column made this split
            files = next(own for own in files_by_split.values() if any(file.path == rows.path(0) for file in own))
        lines.append(f"{name}: {format_list([file.path.name for file in files], 4)}")
    names_by_description: dict[str, list[str]] = {}
    for files in files_by_split.values():
        for file in files:
            names_by_description.setdefault(file.describe_columns(), []).append(file.path.name)
    for description, names in names_by_description.items():
        lines.append(f"columns of {format_list(names, 4)}: {description}")
    return lines
