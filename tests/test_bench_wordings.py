"""The model-labelled wordings, and how their benchmark chooses and scores its questions."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from bench import wordings as bench
from bench.wordings import Asked, Split, Wording
from fastvqa.data.question import Question

from .support import shared

WORDINGS = bench.read_wordings()


def vqa_med(split):
    lines = shared(f"data/vqa-med-2019/All_QA_Pairs_{split}.txt").read_text(encoding="utf-8").splitlines()
    cells = [line.split("|") for line in lines]
    return [Question(row, image, text, (answer,)) for row, (image, text, answer) in enumerate(cells)]


def named(text):
    return next(wording for wording in WORDINGS if wording.question == text)


def one_slip_apart(typo, text):
    def slips(source):
        dropped = {source[:at] + source[at + 1 :] for at in range(len(source))}
        return dropped | {source[:at] + source[at : at + 2][::-1] + source[at + 2 :] for at in range(len(source))}

    is_replaced = len(typo) == len(text) and sum(map(str.__ne__, typo, text)) == 1
    return is_replaced or typo in slips(text) or text in slips(typo)


def test_no_wording_repeats_and_each_kind_is_halved():
    assert len({wording.question for wording in WORDINGS}) == len(WORDINGS)
    counts = Counter((wording.label, wording.half) for wording in WORDINGS)
    assert {half for _, half in counts} == {"tune", "score"}
    for label, _ in counts:
        assert abs(counts[label, "tune"] - counts[label, "score"]) <= 1, label


def test_a_typo_is_one_slip():
    assert not one_slip_apart("is this a pet scan?", "is this a ct scan?")
    for wording in WORDINGS:
        assert wording.kind != "typo" or one_slip_apart(wording.question, wording.rewords), wording


def test_only_premises_and_what_is_reworded_are_training_wordings():
    training = {question.text for question in vqa_med("train")}
    for wording in WORDINGS:
        assert (wording.question.lower() in training) == (wording.kind == "premise"), wording
        assert (wording.rewords in training) == (wording.kind in bench.SAME_MEANING | bench.OTHER_MEANING), wording


def test_training_asks_a_premise_only_of_what_it_presupposes():
    train = vqa_med("train")
    split = Split(train)
    for wording in WORDINGS:
        if wording.kind == "premise":
            false_on = {question.image for question in split.suited_to(wording)}
            asked_of = {question.image for question in train if question.text == wording.question}
            assert len(false_on) > 500
            assert not false_on & asked_of, wording


@pytest.mark.parametrize(
    ("first", "second", "are_equivalent"),
    [
        ("what imaging plane is depicted here?", "what is the plane?", True),
        ("what was this image taken with?", "what modality is shown?", True),
        ("is \tthis a t1 weighted image?", "is this a t1 weighted image?", True),
        ("in what plane is this mri?", "in what plane is this ct scan?", False),
        ("is this image normal?", "is there something wrong in the image?", False),
        ("what is abnormal in the mri?", "is there an abnormality in the mri?", False),
        ("is this image modality t1, t2, or flair?", "what is the modality?", False),
        ("was the mri taken with contrast?", "is this a noncontrast mri?", False),
    ],
)
def test_equivalent_wordings_have_the_same_answers(first, second, are_equivalent):
    assert (bench.meaning(first) == bench.meaning(second)) == are_equivalent


def test_a_wording_that_the_split_lacks_is_asked_of_val():
    val = Split(vqa_med("val"))
    asked = bench.draw_questions(WORDINGS, Split([]), val)
    assert {item.wording for item in asked} == set(WORDINGS)
    assert asked == bench.draw_questions(WORDINGS, val, val)


def test_the_reworded_val_keeps_every_meaning_and_answer():
    val = vqa_med("val")
    reworded = bench.reword_val(val, [wording for wording in WORDINGS if wording.kind == "paraphrase"])
    changed = [(old, new) for old, new in zip(val, reworded, strict=True) if old != new]
    assert len(changed) == 200
    for old, new in changed:
        assert new._replace(text=old.text) == old
        assert bench.meaning(named(new.text).rewords) == bench.meaning(old.text)


@pytest.mark.parametrize(("otherwise", "right", "wrongly"), [("no", 0.5, 0.25), ("none", 0, 0.75)])
def test_a_false_premise_is_scored_against_its_own_answer(otherwise, right, wrongly):
    wording = Wording("premise", "is this a ct scan?", "", "tune", "ct mri", otherwise)
    questions = [
        Asked(wording, Question(row, str(row), "is this image normal?", ("yes",))).question for row in range(4)
    ]
    predictions = SimpleNamespace(
        answers=["no", "no", "yes", "yes"],
        answered=np.array([True, True, True, False]),
        familiar=np.array([True, True, True, False]),
    )
    trained = SimpleNamespace(predict=lambda questions, store, risk: predictions)
    expected = {"right": right, "answered": 0.75, "wrongly": wrongly, "flagged": 0.25}
    assert bench.measure(trained, None, questions) == expected
