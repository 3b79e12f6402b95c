"""Questions as columns, against the same work done on one question at a time."""

import pickle
import zlib
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastvqa.data import answers
from fastvqa.data.columns import Column, ListColumn
from fastvqa.data.common_parts import common_parts
from fastvqa.data.overlap import QuestionHashes
from fastvqa.data.question import Question, words_of
from fastvqa.data.question_file import read_questions, write_questions
from fastvqa.data.question_types import OTHER, types_by_opening
from fastvqa.data.questions import Questions
from fastvqa.data.sampling import with_swapped_images
from fastvqa.data.scoring import match_consensus, score_answers
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.phrases import phrases_of

SPELLINGS = st.sampled_from(["2", "two", " 2", "Two.", "A", "a", "the", "?", "", "cat's", "cat 's", "B+", "b", "猫"])
TEXTS = st.lists(st.sampled_from(["is", "It", "red?", "it", "猫", "'s"]), max_size=5).map(" ".join)
QUESTION = st.builds(
    Question,
    id=st.integers(0, 2**70) | st.text(max_size=3),
    image=st.sampled_from(["", "a", "b", "c", "d"]),
    text=TEXTS,
    answers=st.lists(SPELLINGS, max_size=10).map(tuple) | SPELLINGS.map(lambda answer: (answer,) * 10),
    consensus=st.none() | SPELLINGS,
    official=st.booleans(),
    alternatives=st.booleans(),
    cluster=st.sampled_from(["", "", "a"]),
    choices=st.lists(SPELLINGS, max_size=3).map(tuple),
    textvqa=st.booleans(),
)
QUESTIONS = st.lists(QUESTION, min_size=1, max_size=30)


def group_name(question):
    return question.cluster or question.image or f"question {question.id}"


def plain_score(prediction, question):
    """The official scorer's rule, with each annotator left out in turn."""
    references = question.answers
    is_crowd = len(references) >= 4 and not question.alternatives
    if question.textvqa:
        canonical = answers.normalise_textvqa
    elif not question.official:
        canonical = answers.fold
    elif is_crowd and len(set(map(answers.clean_whitespace, references))) == 1:
        canonical = answers.clean_whitespace
    else:
        canonical = answers.normalise
    if not is_crowd and not canonical(prediction):
        canonical = answers.fold_without_outer_punctuation
    if sum(canonical(choice) == canonical(prediction) for choice in set(question.choices)) > 1:
        canonical = answers.clean_whitespace
    counts = Counter(map(canonical, references))
    matches = counts[canonical(prediction)] if prediction.strip() else 0
    if not matches:
        return 0, False
    is_correct = question.alternatives or matches == max(counts.values())
    if not is_crowd:
        return 1, is_correct
    left_out = [canonical(reference) == canonical(prediction) for reference in references]
    return np.mean([min(1, (matches - is_match) / 3) for is_match in left_out]), is_correct


@settings(max_examples=150)
@given(st.lists(st.tuples(SPELLINGS, QUESTION), min_size=1, max_size=20))
def test_scores_are_those_of_each_question_alone(pairs):
    predictions, rows = zip(*pairs, strict=True)
    accuracy, is_correct = score_answers(Column.of(predictions), Questions.of(rows))
    wanted = [plain_score(*pair) for pair in pairs]
    assert accuracy.tolist() == pytest.approx([score for score, _ in wanted])
    assert is_correct.tolist() == [correct for _, correct in wanted]
    assert match_consensus(Column.of(predictions), Questions.of(rows)).tolist() == [
        q.consensus is not None
        and answers.canonical_answer(answer, q.official) == answers.canonical_answer(q.consensus, q.official)
        for answer, q in pairs
    ]


@given(QUESTIONS, st.data())
def test_taking_replacing_and_joining_agree_with_lists(rows, data):
    order = data.draw(st.lists(st.integers(0, len(rows) - 1), max_size=40))
    table = Questions.of(rows)
    assert list(table.group_names) == list(map(group_name, rows))  # which the tables below must not keep wrongly
    assert list(table.words) == [tuple(words_of(row.text)) for row in rows]
    taken = table[np.array(order, int)]
    changed = taken.replace(text=taken.text.map(lambda text: f"so {text}"), cluster=Column.repeat("", len(order)))
    joined = changed + table[::-2]
    wanted = [rows[row]._replace(text=f"so {rows[row].text}", cluster="") for row in order] + rows[::-2]
    assert list(joined) == wanted == [joined[row] for row in range(len(wanted))]
    assert list(joined.words) == [tuple(words_of(row.text)) for row in wanted]
    assert list(joined.group_names) == list(map(group_name, wanted))
    assert list(pickle.loads(pickle.dumps(joined))) == wanted


@given(QUESTIONS)
def test_a_file_gives_back_the_questions_and_their_derived_columns(tmp_path_factory, rows):
    table = Questions.of(rows)
    votes = [Counter(map(answers.normalise, row.answers)).most_common() for row in rows]
    tally = answers.answer_tally(table, official=True)
    assert list(tally.answers) == [tuple(answer for answer, _ in row) for row in votes]
    assert tally.counts.tolist() == [count for row in votes for _, count in row]
    path = tmp_path_factory.mktemp("split") / "questions"
    write_questions(path, table)
    stored = read_questions(path, len(rows))
    assert list(stored) == rows
    assert list(stored.find("official_answers")) == list(tally.answers) and stored.find("plain_answers") is None
    assert answers.answer_tally(stored[::-1], official=True).counts.tolist() == [
        count for row in votes[::-1] for _, count in row
    ]


@given(QUESTIONS, st.integers(1, 4))
def test_common_words_and_phrases(rows, min_groups):
    table = Questions.of(rows)
    groups = defaultdict(set)
    for row in rows:
        for word in words_of(row.text):
            groups[word].add(group_name(row))
    common = common_parts(table, table.text, table.one_for_each_text().words, min_groups)
    assert common == {word for word in groups if len(groups[word]) >= min_groups}
    for words, phrases in zip(table.words, phrases_of(table.words), strict=True):
        wanted = {*words, *map(" ".join, pairwise(["", *words, ""]))}
        assert list(phrases) == sorted(zlib.crc32(phrase.encode()) for phrase in wanted)


def test_lists_are_padded_and_truncated():
    lists = ListColumn.of([(5, 6, 7), (), (8,)]).truncate(2)
    assert lists.padded(lists.items.array(int, int), -1).tolist() == [[5, 6], [-1, -1], [8, -1]]


def test_stored_hashes_are_the_computed_ones_and_do_not_outlive_their_images(data):
    prepared = open_data(data)
    val = prepared.split("val")
    assert val.find("question_hashes") is not None
    for questions in (val[3:], with_swapped_images(val)):
        for store in (prepared.store, None):
            computed = QuestionHashes.of(Questions.of(list(questions)), store)
            for found, wanted in zip(QuestionHashes.of(questions, store), computed, strict=True):
                assert np.array_equal(found, wanted)


@given(QUESTIONS, st.lists(st.sampled_from(["is", "is it", "it red", "is it it", "猫", "Is", OTHER, "it " * 5 + "it"])))
def test_a_type_is_the_longest_opening(rows, openings):
    for row, name in zip(rows, types_by_opening(Questions.of(rows), openings), strict=True):
        starts = [" ".join(words_of(row.text)[:length]) for length in range(5, 0, -1)]
        assert name == next((start for start in starts if start in openings), OTHER)
