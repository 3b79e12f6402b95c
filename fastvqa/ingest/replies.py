"""Takes from each of a model's replies the answer that is scored.

First `final_answer` drops what surrounds the answer. Then a letter or a number becomes the choice that it names, a set
is put in order or, under --matching contains, a sentence becomes the reference that it holds.
"""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from fastvqa.data.answers import fold
from fastvqa.data.columns import Column, ListColumn
from fastvqa.data.question import words_of
from fastvqa.data.questions import Questions
from fastvqa.data.scoring import score_answers
from fastvqa.ingest.answer_sets import canonical_set, members_of
from fastvqa.ingest.choices import NOTATION_MEANINGS, alike_choices, detect_notation, resolve_choice
from fastvqa.ingest.containment import held_choice, held_reference
from fastvqa.ingest.final_answer import final_answer
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import format_count
from fastvqa.ingest.signs import protect_signs
from fastvqa.utils.errors import InputError

_MIN_SENTENCE_WORDS = 3
_REPLIES_SHOWN = 3
_CHARACTERS_SHOWN = 70


def take_answers(
    replies: Column[str], questions: Questions, path: Path, options: ReadOptions
) -> tuple[Column[str], list[str]]:
    """Return the answer to score for each reply, which is empty only where the reply is, and notes for the user.

    Raises:
        InputError: If most replies name no choice, or are sentences where the references are words.
    """
    answers = _final_answers(replies, questions)
    choices: Column[tuple[str, ...]] = Column.repeat((), len(questions))
    if questions.choices.lengths.any():
        choices = Column.of(questions.choices)
    if options.references == "set":
        answers, notes = _as_sets(answers, choices, questions, path, options)
    else:
        answers, notes = _with_choice_texts(answers, choices, path, options)
        open_rows = np.flatnonzero(answers.is_truthy() & ~choices.is_truthy())
        if options.matching == "contains":
            answers = _with_held_references(answers, questions).where(~choices.is_truthy(), answers)
        elif options.matching is None:
            _check_not_sentences(answers.take(open_rows), questions[open_rows], path)
            notes += _notes_on_other_matchings(answers.take(open_rows), questions[open_rows])
    if any(replies.distinct()):
        notes.append(_examples(replies, answers, path))
    return answers, notes


def with_protected_signs(answers: Column[str], questions: Questions) -> tuple[Column[str], Questions]:
    """Apply `protect_signs` to the answers and references of open questions, so that the scorer tells -5 from 5."""
    is_open = questions.choices.lengths == 0
    references = questions.answers
    protected = references.items.map(protect_signs).where(is_open.repeat(references.lengths), references.items)
    questions = questions.replace(
        answers=ListColumn(protected, references.lengths),
        consensus=questions.consensus.map(lambda answer: answer and protect_signs(answer)),
    )
    return answers.map(protect_signs).where(is_open & (references.lengths > 0), answers), questions


def _final_answers(replies: Column[str], questions: Questions) -> Column[str]:
    """Apply `final_answer` to each reply, unless it is a reference or a choice as it stands, such as `__init__`."""
    answers = replies.map(final_answer)
    is_changed = replies.array(lambda reply: reply != final_answer(reply), bool)
    for row in np.flatnonzero(is_changed).tolist():
        is_changed[row] = fold(replies[row]) not in map(fold, questions.answers[row] + questions.choices[row])
    return answers.where(is_changed, replies)


def _with_choice_texts(
    answers: Column[str], choices: Column[tuple[str, ...]], path: Path, options: ReadOptions
) -> tuple[Column[str], list[str]]:
    """Return the answers with each that names a choice replaced by that choice's text, and a note."""
    is_choice = answers.is_truthy() & choices.is_truthy()
    if not is_choice.any():
        return answers, []
    pairs = Column.pairs(answers, choices)
    notations = _notations(pairs.take(is_choice), path, options)

    def named_choice(pair: tuple[str, tuple[str, ...]]) -> str:
        choice = next(filter(None, (resolve_choice(*pair, notation) for notation in notations)), "")
        if not choice and options.matching == "contains":
            return held_choice(*pair)
        return choice

    named = pairs.map(named_choice)
    unresolved = answers.take(is_choice & ~named.is_truthy())
    unread = [answer for answer in unresolved if not (len(answer) == 1 and answer.isupper())]  # a letter is just wrong
    if 2 * len(unread) > is_choice.sum() and not options.choice_predictions:
        raise InputError(
            f"{path}: {len(unread):,} of {is_choice.sum():,} replies name no choice, such as {_shortened(unread[0])}. "
            "--matching contains finds a choice's text in a sentence, --column score=NAME takes grades of your own, "
            f"and --choice-predictions {notations[0]} counts such replies as wrong"
        )
    note = f"choices: a prediction names its choice {' or '.join(map(NOTATION_MEANINGS.__getitem__, notations))}"
    if unresolved:
        note += f"; {len(unresolved):,} name none, and are compared with the reference as text"
    return named.where(named.is_truthy(), answers), [note]


def _notations(pairs: Column[tuple[str, tuple[str, ...]]], path: Path, options: ReadOptions) -> list[str]:
    """Return the notations to try on each answer, in order. Unless told otherwise, letters and texts may be mixed."""
    if options.has_wrong_choices:  # the order in which the model saw them is not known
        return ["text"]
    if options.choice_predictions:
        return [options.choice_predictions]
    notation = detect_notation(pairs, path, "--choice-predictions")
    return {"text": ["text", "letter"], "letter": ["letter", "text"]}.get(notation, [notation])


def _as_sets(
    answers: Column[str], choices: Column[tuple[str, ...]], questions: Questions, path: Path, options: ReadOptions
) -> tuple[Column[str], list[str]]:
    """Return each answer in the form that the references' sets have, and a note on any choices that it names."""
    matching = options.matching or ("vqa" if questions.any_official else "exact")
    _check_choices_differ_in_sets(choices, matching)
    members = ListColumn.split(answers, members_of)
    texts, notes = _with_choice_texts(members.items, choices.take(members.item_rows()), path, options)
    sets = Column.of(ListColumn(texts, members.lengths)).map(lambda listed: canonical_set(listed, matching))
    return sets.where(answers.is_truthy(), answers), notes


def _check_choices_differ_in_sets(choices: Column[tuple[str, ...]], matching: str) -> None:
    """Refuse two choices of a question that are the same member of a set, since one would pass for the other."""
    for offered in choices.distinct():
        if alike := alike_choices(offered, lambda choice: canonical_set([choice], matching)):
            raise InputError(
                f"--references set cannot tell the choices {' and '.join(map(_shortened, alike))} apart "
                f"under --matching {matching}. Reword one, or give grades of your own with --column score=NAME"
            )


def _with_held_references(answers: Column[str], questions: Questions) -> Column[str]:
    """Return the answers with each that holds a reference replaced by that reference."""
    return Column.pairs(answers, Column.of(questions.answers)).map(lambda pair: held_reference(*pair) or pair[0])


def _check_not_sentences(answers: Column[str], questions: Questions, path: Path) -> None:
    """Refuse answers of which most are sentences: three words or more, and over twice as many as any reference has."""
    lengths = answers.array(_count_words, int)
    is_long = (lengths >= _MIN_SENTENCE_WORDS) & ~answers.is_in(questions.answers.items.distinct())
    if 2 * is_long.sum() <= len(answers):
        return
    references = questions.answers
    longest_reference = np.maximum.reduceat(references.items.array(_count_words, int), references.offsets[:-1])
    sentences = np.flatnonzero(is_long & (lengths > 2 * longest_reference))
    if 2 * len(sentences) > len(answers):
        row = int(sentences[0])
        raise InputError(
            f"{path}: most replies are sentences, such as {_shortened(answers[row])} for the reference "
            f"{_shortened(references[row][0])}. With --matching contains, a reply is right if it holds a reference. "
            "--column score=NAME takes grades of your own, and --matching exact or vqa compares the replies whole"
        )


def _count_words(text: str) -> int:
    return len(words_of(text))


def _notes_on_other_matchings(answers: Column[str], questions: Questions) -> list[str]:
    """Return a note if a more lenient matching than the default for a user's own answers would score higher."""
    if not questions or questions.any_official:
        return []
    own = score_answers(answers, questions).accuracy
    lenient = score_answers(answers, questions.replace(official=Column.repeat(True, len(questions)))).accuracy
    notes = []
    if gains := int((lenient > own).sum()):
        notes.append(
            f"{format_count(gains, 'prediction')} would score higher under --matching vqa, which also ignores "
            "punctuation, articles and the spelling of numbers"
        )
    rows = np.flatnonzero((lenient == 0) & ~answers.array(lambda answer: answer.isascii() and answer.isalnum(), bool))
    if gains := sum(map(bool, map(held_reference, answers.take(rows), questions.answers.take(rows)))):
        notes.append(f"{format_count(gains, 'prediction')} would be right only under --matching contains")
    return notes


def _examples(replies: Sequence[str], answers: Sequence[str], path: Path) -> str:
    """Return a few replies beside what was taken from them. Those that were changed come first."""
    pairs = [pair for pair in dict.fromkeys(zip(replies, answers, strict=True)) if pair[0]]
    pairs.sort(key=lambda pair: pair[0] == pair[1])
    lines = [f"{_shortened(reply)} → {_shortened(answer)}" for reply, answer in islice(pairs, _REPLIES_SHOWN)]
    return "\n  ".join([f"replies of {path.name}, and the answers taken from them:", *lines])


def _shortened(text: str) -> str:
    """Return a text in quotes and on one line. Of a long one, only the start and the end are kept."""
    half = _CHARACTERS_SHOWN // 2
    if len(text) > _CHARACTERS_SHOWN:
        text = f"{text[:half]}…{text[-half:]}"
    return repr(text)
