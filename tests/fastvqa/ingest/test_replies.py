"""The answer that is taken from another model's reply, and when it is right."""

import numpy as np
import pytest

from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.scoring import score_answers
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.ingest.containment import held_choice, held_reference
from fastvqa.ingest.final_answer import NO_FINAL_ANSWER, final_answer
from fastvqa.utils.errors import InputError
from tests.support.logs import CASES, read_train, score_case
from tests.support.records import BIRDS


@pytest.mark.parametrize(
    ("case", "predictions", "annotations"),
    [
        ("wrapped_reply", "choice_replies.jsonl", "choice.csv"),
        ("wrapped_reply", "open_replies.jsonl", "open.csv"),
        ("mixed_letter_and_text", "replies.jsonl", "choice.csv"),
        ("long_question", "log.jsonl", "log.jsonl"),
    ],
)
def test_replies_that_are_all_right(case, predictions, annotations):
    assert score_case(case, predictions, annotations)["accuracy"] == 1


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<think>Answer: A</think>\nred<|im_end|>", "red"),
        ("<think>It goes on and", NO_FINAL_ANSWER),
        ("Answer: A\nNo, wait.\n**Final answer:** C.\nI hope that helps.", "C"),
        ("The answer is not clear", "The answer is not clear"),
        (r"So \boxed{\frac{1}{2}} it is.", r"\frac{1}{2}"),
        (r"The correct answer is: \[ \boxed{\text{Answer: D}} \]", "D"),
        ("\\boxed{3} was wrong.\nAnswer: 4", "4"),
        ("It is black.\n\n**B**", "B"),
        ("答案：B", "B"),
        ("Answer: B\nExplanation: the answer is supported by its beak.", "B"),
        ("Answer: A\nNo, wait. The correct answer is C.", "C"),
        ("The answer is:\n\nB", "B"),
        ("The correct answer is:\n\nB", "B"),
        ('The answer is "red".', "red"),
        ('```json\n{"why": "The answer is plain.", "answer": "dark red"}\n```', "dark red"),
        ('{"answer": 2, "confidence": 0.9}', "2"),
        ("\x1b[32mAnswer: B\x1b[0m\0", "B"),
        (" Yes.<end_of_utterance>", "Yes."),
        *[(plain, plain) for plain in ("2*3*4", "$5", "9:30", "x < y", "T2*", "it is red")],
    ],
)
def test_the_final_answer(reply, answer):
    assert final_answer(reply) == answer


def test_a_reply_that_is_a_reference_stays_whole(score):
    assert score({0: "__init__"}, [{"id": 0, "answer": "__init__"}])["accuracy"] == 1


@pytest.mark.parametrize(
    "reply",
    ["A crow, I think", "A or B", "A. crow", "A. heron\nB. crow", "A, B", "A) heron B) crow", "A. heron or B. crow"],
)
def test_a_reply_that_names_no_one_choice_is_wrong(score, reply):
    gold = [{"id": i, "choices": BIRDS[0], "answer": "heron"} for i in range(3)]
    assert score({0: "A", 1: "heron", 2: reply}, gold)["accuracy"] == pytest.approx(2 / 3)


def test_replies_that_mostly_name_no_choice_are_refused(score):
    gold = [{"id": i, "choices": ["red", "dark red", "blue"], "answer": "dark red"} for i in range(4)]
    replies = {0: "It looks dark red to me.", 1: "It is dark red or blue.", 2: "I see a red one.", 3: "B"}
    with pytest.raises(InputError, match=r"3 of 4 replies name no choice.*--matching contains"):
        score(replies, gold)
    assert score(replies, gold, matching="contains")["accuracy"] == 0.5
    assert score(replies, gold, choice_predictions="letter")["accuracy"] == 0.25


def test_the_summary_shows_what_was_taken(capsys):
    score_case("wrapped_reply", "open_replies.jsonl", "open.csv")
    assert "'<answer>no</answer>' → 'no'" in capsys.readouterr().err


def test_sentences_need_contains(score, tmp_path):
    replies = [{"id": 1, "prediction": "The kite is blue."}, {"id": 2, "prediction": "There are 2 windows."}]
    with pytest.raises(InputError, match=r"most replies are sentences.*--matching contains"):
        score(replies)
    assert [score(replies, matching=rule)["accuracy"] for rule in ("contains", "vqa", "exact")] == [0.5, 0, 0]
    with pytest.raises(InputError, match="contains is for another model's --predictions"):
        read_train(tmp_path / "a", matching="contains")


@pytest.mark.parametrize(
    ("reply", "reference", "is_held"),
    [
        ("There are two windows.", "2", True),
        ("It is an X-ray, of the 'chest'.", "x ray", True),
        ("It is an X-ray, of the 'chest'.", "chest", True),
        ("About 1,000, I think", "1000", True),
        ("有２个肿块。", "2", True),
        ("No, it is dry.", "no", True),
        ("Yes and no.", "no", False),
        ("Yes and no.", "yes", False),
        ("I know nothing", "no", False),
        ("It is 2.5 m, or 12.", "2", False),
        ("It is .5 m", "5", False),
        ("red and dark", "dark red", False),
        ("It is a crow", "A", False),
        ("It is not red.", "red", False),
        ("It isn't a cat, but a dog.", "cat", False),
        ("It isn't a cat, but a dog.", "dog", True),
        ("There is no fracture.", "fracture", False),
        ("There is no fracture.", "no fracture", True),
        ("A non-contrast CT", "contrast", False),
        ("No, MRI.", "mri", True),
        ("不是。", "是", False),
        ("There are 2 or 3.", "2", False),
        ("There are 2 or 3.", "3", False),
        ("It may be red, dark green, or blue.", "red", False),
        ("Red or blue? I would say red.", "red", True),
        ("red, green, blue", "green", False),
        ("Red, green, blue.", "red, green, blue", True),
        ("It is in the lung, left lobe.", "lung, left lobe", True),
        ("Yes, a mass or cyst is seen.", "yes", True),
        ("It is -5 degrees.", "5", False),
        ("It is 5 degrees.", "-5", False),
        ("It is 2, -3 or 4.5.", "2", False),
        ("x=–5", "-5", True),
        ("温度是-5度", "−5", True),
        ("- 5 windows", "5", True),
        ("It shows COVID-19.", "covid 19", True),
        ("It is 1/2 full.", "2", False),
        ("It is ½ full.", "1 / 2", True),
        ("The type is B-.", "B+", False),
        ("The type is B+.", "B-", False),
        ("The type is b+.", "B+", True),
        ("The sum is 2+3.", "2 + 3", True),
        (r"It is $\frac{1}{2}$", "1/2", True),
        (r"It is $-\dfrac{1}{2}$", "1/2", False),
        ("It is minus 5.", "-5", True),
        ("It is $-5", "-5", True),
        ("It is $5", "-$5", False),
        ("It is ½", "-½", False),
        ("At 5 -7 years", "5-7", True),
        ("y = 2x -5", "2x-5", True),
        ("On 12/25/2020", "2020", True),
        ("On 12-25-2020", "12/25/2020", True),
        ("CD4+T cells", "CD4+ T cells", True),
        ("It is B +", "B+", True),
        ("Press Ctrl + C", "ctrl+c", True),
        ("It is A-.", "A-", True),
        ("It is B.", "B-", False),
        ("Both T- and B-cells", "t and b cells", True),
        ("No- it is dry.", "no", True),
        ("It is ER.", "ER-", False),
        ("An HIV- patient", "HIV-", True),
        ("An HIV+ patient", "HIV-", False),
        ("Pre- and post-contrast", "pre and post contrast", True),
        ("Yes- it is dry.", "yes", True),
        ("HER2 is negative 1+", "negative", True),
        ("HER2 negative 3 cm mass", "3 cm", True),
        ("Negative\n1. No mass is seen", "negative", True),
        ("It is negative 5.", "-5", True),
        ("The type is O- and he is male", "O-", True),
        ("It is B- and rare", "B", False),
        ("It is B+ 2 times", "B+", True),
        ("It is B+\n1. The antigen is seen", "B+", True),
        ("I count 2\n-5 is the lowest", "-5", True),
        ("It is 2+ 3", "2+3", True),
        (r"It is \frac{-1}{2}", "-1/2", True),
        ("It is 1½ cups", "1 1/2", True),
        ("It is 1½ cups", "11/2", False),
        ("It is 1½ cups", "1/2", False),
        ("It is 2 1/2 inches.", "2", False),
        ("It is negative 5 degrees.", "5", False),
        ("It is negative 5 degrees.", "-5", True),
        ("The slope is negative 2. The line falls.", "negative 2", True),
        ("It is 2-1/2 inches.", "2 1/2", True),
        ("It costs 5$ and the other 10$.", "5$", True),
        ("It is minus five.", "5", False),
        ("It is \N{NON-BREAKING HYPHEN}5 degrees.", "5", False),
        ("温度是负5度", "5", False),
        ("温度是零下5度", "-5", True),
        ("It is a PET+CT scan.", "pet+ct", True),
        ("This is an MRI + contrast study.", "MRI", True),
        ("It is an MRI- specifically T2.", "MRI", True),
        ("The patient is hiv- today", "HIV-", True),
        ("They are Gram- bacteria.", "Gram-", True),
        ("They are Gram- bacteria.", "Gram+", False),
        ("They are Gram bacteria.", "Gram- bacteria", False),
        ("There are 3-4 people.", "3", False),
        ("There are 3 to 4 people.", "4", False),
        ("There are 3-4 people.", "3–4", True),
        ("It is 3 to 4.", "three to four", True),
        ("Sales rose from 20 to 35.", "35", True),
        ("It is 3.14 to 2 decimal places.", "3.14", True),
        ("The tallest bar is 2019 - 45%.", "2019", True),
        ("Open 9:00-17:00", "9:00", True),
        ("It's a Boeing 737-800.", "boeing 737", True),
        ("It costs $5, not $10.", "10", False),
        ("It is $5 or $10", "10", False),
        ("It is 30° or 60°.", "30", False),
        (r"It is \(\frac{x}{2}\).", "x/2", True),
        (r"It is \(\frac{D}{B+D}\).", "D/(B+D)", True),
        (r"It is \(\sqrt{2}\).", "sqrt(2)", True),
        ("The slope of AB is negative 2.", "-2", True),
        ("In <image 1> 3 cats are seen.", "3", True),
        ("Dog- (a lab)", "dog", True),
        ("It is HIV +", "HIV+", True),
        ("It is at L4-5.", "L4", True),
        (r"It is $\frac{\sqrt{3}}{2}$", "2", False),
        (r"It is $\frac{\sqrt{3}}{2}$", "√3/2", True),
        (r"It is $\frac{\pi}{2}$", "π/2", True),
        (r"It is $-\sqrt{2}$", r"\sqrt{2}", False),
        ("It is y = 2x + 3.", "y = 2x - 3", False),
        ("It is y = 2x + 3.", "y=2x+3", True),
        ("It is x < 2.", "x > 2", False),
        ("It is x<=2.", "x ≤ 2", True),
        ("It is <5 cm.", "5 cm", False),
        ("The count -> 5", "5", True),
        ("It is <b>5</b>", "5", True),
        ("It is y = -x.", "y = x", False),
        ("10 minus 3 is 7", "-3", False),
        ("It is 10³.", "103", False),
        ("It is 10³.", "$10^{3}$", True),
        ("So $x = 5$.", "5", True),
        ("The value is $-5$.", "-5", True),
        ("They cost $5 and $10.", "$10", True),
        ("It costs $5.", "5", True),
        ("It costs €5.", "$5", False),
        ("It lost -$5.", "5", False),
        ("It is -5°C.", "-5", True),
        ("It is 5°C.", "5°F", False),
        (r"The angle is $45^\circ$.", "45°", True),
    ],
)
def test_a_reference_is_held_as_whole_words(reply, reference, is_held):
    assert held_reference(reply, [reference]) == (reference if is_held else "")


@pytest.mark.parametrize(
    ("one", "other"), [("-5", "5"), ("B+", "B-"), ("B+型", "B-型"), ("HIV+", "HIV-"), ("C++", "C"), ("1/2", "1-2")]
)
@pytest.mark.parametrize("is_choice", [False, True])
def test_contains_scores_a_sign(score, one, other, is_choice):
    choices = {"choices": [one, other]} if is_choice else {}
    gold = [{"id": i, "answer": answer} | choices for i, answer in enumerate([one, other, one, other])]
    right = {0: one, 1: other, 2: f"I read {one} here.", 3: f"I read {other} here."}
    swapped = {0: right[1], 1: right[0], 2: right[3], 3: right[2]}
    assert [score(replies, gold, matching="contains")["accuracy"] for replies in (right, swapped)] == [1, 0]


@pytest.mark.parametrize("reference", ["-3 to 5", "2-1/2 inches", "30°-60°", "1/2-3/4", r"$5 \text{ cm}$", "$$x$$"])
def test_a_reference_is_held_by_itself_and_by_a_sentence_that_repeats_it(score, reference):
    gold = [{"id": i, "answer": reference} for i in range(2)]
    assert score({0: reference, 1: f"I read {reference} here."}, gold, matching="contains")["accuracy"] == 1


ALIKE_CHOICES = [("Aa", "aa"), ("x > 2", "x < 2"), ("π", "-π"), ("(2, 3)", "[2, 3]"), ("y = x + z", "y = x - z")]


@pytest.mark.parametrize("choices", ALIKE_CHOICES)
@pytest.mark.parametrize("matching", [None, "vqa", "textvqa", "contains"])
def test_choices_that_normalise_alike_are_different_answers(score, choices, matching):
    gold = [{"id": i, "choices": choices, "answer": answer} for i, answer in enumerate("ABAB")]
    right = {0: "The answer is A.", 1: "B", 2: choices[0], 3: f"{choices[1]}."}
    swapped = {0: right[1], 1: right[0], 2: right[3], 3: right[2]}
    assert [score(replies, gold, matching=matching)["accuracy"] for replies in (right, swapped)] == [1, 0]


@pytest.mark.parametrize("choices", ALIKE_CHOICES)
def test_a_sentence_names_the_one_of_two_alike_choices_that_it_spells_out(choices):
    assert tuple(held_choice(f"I read {choice} here.", choices) for choice in choices) == choices


@pytest.mark.parametrize("reply", ["(aa)", "aa!", "AA", "A. aa"])
@pytest.mark.parametrize("matching", [None, "vqa", "textvqa", "contains"])
def test_a_loose_spelling_does_not_pass_for_one_of_two_alike_choices(score, reply, matching):
    gold = [{"id": i, "choices": ["Aa", "aa"], "answer": "A"} for i in range(4)]
    assert score({0: "A", 1: "A", 2: "A", 3: reply}, gold, matching=matching)["accuracy"] == 0.75


def test_a_reply_that_is_no_choice_does_not_pass_for_one(score):
    gold = [{"id": i, "choices": ["-5", "3"], "answer": "A"} for i in range(3)]
    assert score({0: "A", 1: "It is -5.", 2: "5"}, gold, matching="contains")["accuracy"] == pytest.approx(2 / 3)


def test_a_model_that_cannot_tell_choices_apart_gains_nothing_from_their_order():
    genotypes = [("Aa", "aa"), ("aa", "Aa")]
    questions = Questions.of([Question(i, "", "Which?", pair[:1], choices=pair) for i, pair in enumerate(genotypes)])
    vocabulary = Vocabulary(words=[], answers=["aa", "bb"], types=[], openings=[], official=False)
    answers = vocabulary.answers_to(questions, np.full(2, len(vocabulary.answers)))
    assert score_answers(answers, questions).accuracy.mean() == 0.5


def test_a_denied_choice_is_not_named():
    choices = ["red", "dark red", "blue"]
    assert held_choice("It is not blue, but red.", choices) == "red"
    assert held_choice("It is not dark red.", choices) == ""


def test_a_sentence_scores_by_the_votes_for_what_it_holds(score):
    gold = [{"id": 0, "answers": ["maroon"] * 8 + ["red"] * 2}, {"id": 1, "answers": ["red"] * 10}]
    assert score({0: "It is red.", 1: "It is Red."}, gold, matching="contains")["accuracy"] == pytest.approx(0.8)


def test_other_scripts_punctuation(capsys):
    case = "other_scripts_punctuation", "pred.json", "test.csv"
    assert [score_case(*case, matching=rule)["accuracy"] for rule in ("contains", "vqa", None)] == [1, 0, 0]
    assert "3 predictions would be right only under --matching contains" in capsys.readouterr().err


# Sets


def test_the_whole_set_is_the_answer(score):
    assert score_case("answer_is_a_set", "perfect.json", "test.json", references="set")["accuracy"] == 1
    assert score_case("answer_is_a_set", "one_each.json", "test.json", references="set")["accuracy"] == 0.5
    with pytest.raises(InputError, match="--references set"):
        score_case("answer_is_a_set", "perfect.json", "test.json")
    gold = (CASES / "answer_is_a_set/with_empty.json").read_text()
    assert (
        score({0: "Answer: Clip, tube", 1: ["wire", "tube", "clip", "tube"], 2: []}, gold, references="set")["accuracy"]
        == 1
    )
    assert score({0: ["tube", "clip", "wire"], 1: [], 2: None}, gold, references="set")["accuracy"] == 0
    with pytest.raises(InputError, match="under --references set, an empty list is an answer"):
        score({0: "tube"}, gold)


def test_a_set_of_choices(score):
    gold = [{"id": i, "choices": BIRDS[0], "answer": answer} for i, answer in enumerate([["A", "C"], ["A", "C"], []])]
    assert score({0: "C, A", 1: "A", 2: []}, gold, references="set")["accuracy"] == pytest.approx(2 / 3)


def test_a_set_of_choices_that_normalise_alike_is_refused(score):
    gold = [{"id": 0, "choices": ["Aa", "aa", "Bb"], "answer": ["A", "C"]}]
    with pytest.raises(InputError, match="cannot tell the choices 'Aa' and 'aa' apart"):
        score({0: "B, C"}, gold, references="set")


def test_a_set_is_one_class_to_train_on():
    questions = read_train(CASES / "answer_is_a_set/with_empty.json", references="set")
    assert list(questions.answers) == [("clip, tube",), ("clip, tube, wire",), ("(nothing)",)]
