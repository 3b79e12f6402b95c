"""The guard on a question's wording and premise, and what it says when it abstains. The data is synthetic."""

import csv
import json
import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastvqa import InputError, Predictor, api, predict
from fastvqa.data.question import Question, words_of
from fastvqa.data.questions import Questions
from fastvqa.reliability.phrases import common_phrases
from fastvqa.reliability.respelling import Respeller
from fastvqa.reliability.val_split import selection_mask
from fastvqa.runs.trained import TrainedModel
from tests.support import RELEASED_FOLDERS, tiny
from tests.support.stored import files_that_hold
from tests.support.tasks import QUICK, prepared

PLANE = "What is the plane?"
CONTRAST = "Was the scan taken with contrast?"  # asked only of scans, and never of photos
PLAIN = "Is the border not plain?"
CAFE = "Où est le café?"
PROMPT = " Look at the image carefully, and answer with a single word, without any explanation."


def image(is_scan, is_axial, random=None):
    """Three channels tell a scan from a photo, and three others give the plane."""
    features = np.zeros((1, 8), np.float32) + 0.7 if random is None else random.normal(size=(1, 8))
    features[0, :6] += 2 * (2 * np.repeat([is_scan, is_axial], 3) - 1)
    return features


def write_data(folder, sizes, reword=lambda number, text: text):
    random = np.random.default_rng(len(sizes))
    splits = {}
    features = {}
    for split, size in sizes.items():
        for number in range(size):
            is_scan, is_axial = random.random(2) < 0.5
            name = f"{split}{number}"
            features[name] = image(is_scan, is_axial, random)
            asked = [(PLANE, "axial" if is_axial else "coronal"), ((PLAIN, CAFE)[number % 2], "no")]
            asked += [(CONTRAST, "yes")] * int(is_scan)
            splits.setdefault(split, []).extend((reword(number, text), answer, name) for text, answer in asked)
    return prepared(folder, splits, features)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wording")
    api.train(write_data(folder, {"train": 400, "val": 200}), folder / "run", epochs=3, memory=False, **QUICK)
    return folder / "run"


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor(run, "cpu")


def ask(predictor, text, is_scan=True, risk=0.1):
    return predictor.ask(text, features=image(is_scan, is_axial=True), risk=risk)


@pytest.mark.parametrize(
    ("text", "original"),
    [
        ("what's the plane?", PLANE),
        ("What’s the plane", PLANE),
        ("whats the plane", PLANE),
        ("what is the plane, please?", PLANE),
        ("Hi! Could you please tell me: what is the plane? Thank you.", PLANE),
        ("Hello, do you know what's the plane?", PLANE),
        ("what is the plnae?", PLANE),
        ("waht's the planne?", PLANE),
        ("was the scan taken with contrst?", CONTRAST),
        ("was the scsn taken with contrast?", CONTRAST),
    ],
)
def test_another_form_is_answered_as_the_known_wording_is(predictor, text, original):
    pytest.importorskip("spellchecker")
    assert not ask(predictor, original).abstained
    assert ask(predictor, text) == ask(predictor, original)


@pytest.mark.parametrize(
    ("text", "named", "suggestion"),
    [
        ("what is the plan?", 'word "plan"', PLANE),
        ("what is the plant?", 'word "plant"', PLANE),
        ("was the scan taken with contract?", 'word "contract"', CONTRAST),
        ("was the scan taken without contrast?", 'word "without"', CONTRAST),
        ("wasn't the scan taken with contrast?", 'wording "was not"', CONTRAST),
        ("was the scan not taken with contrast?", 'wording "scan not"', CONTRAST),
        ("is the border plain?", 'wording "border plain"', PLAIN),
        ("what is the", 'ends in "the"', PLANE),
        ("how many big red buses?", "knows no word", None),
    ],
)
def test_another_meaning_is_refused_by_name_and_the_nearest_question_is_offered(predictor, text, named, suggestion):
    answer = ask(predictor, text)
    assert (answer.answer, answer.familiar, answer.suggestion) == (None, False, suggestion)
    assert named in answer.note


def test_a_false_premise_is_refused_and_not_offered(predictor):
    assert ask(predictor, CONTRAST).answer == "yes"
    answer = ask(predictor, CONTRAST, is_scan=False)
    assert answer.abstained and not answer.familiar and answer.confidence <= 0.25
    assert answer.top[0][0] == "yes"  # which is the language prior that the test is for
    assert re.search('"(was|scan|taken|with|contrast)", were hardly ever asked of such', answer.note)
    assert answer.suggestion != CONTRAST
    assert ask(predictor, "was the scan taken without contrast?", is_scan=False).suggestion != CONTRAST
    assert ask(predictor, PLANE, is_scan=False).answer == "axial"


def test_true_premises_are_seldom_refused(run):
    assert json.loads((run / "metrics.json").read_text())["splits"]["val"]["unfamiliar"] <= 0.03


def test_a_guess_keeps_its_ranking(predictor):
    answer = ask(predictor, "what is the plant?", risk=None)
    probabilities = [probability for _, probability in answer.top]
    assert probabilities[0] == answer.confidence <= 0.25
    assert probabilities == sorted(set(probabilities), reverse=True) and len(probabilities) == 4


def test_no_question_is_offered_for_a_strange_image_or_a_supported_question(predictor):
    assert predictor.ask("what is the plant?", features=30 * image(True, True)).suggestion is None
    assert ask(predictor, PLANE, risk=0.0001).suggestion is None


def test_calibrate_makes_familiar_only_what_its_val_held(run, tmp_path):
    held = ["Which view is shown?", "Is there a direction?", "Name the orientation."]

    def reword(number, text):
        if text == PLANE:
            return "Which view has Yorvik?" if number == 0 else held[number % 3]
        return text

    data = write_data(tmp_path, {"val": 150}, reword)
    api.calibrate(run, data=data, out=tmp_path / "new")
    calibrated = Predictor(tmp_path / "new", "cpu")
    assert all(ask(calibrated, text).familiar for text in [*held, PLANE])
    others = ["is there a tumor?", "was the scan taken without contrast?", "Which view has Yorvik?", "is there a plane"]
    assert not any(ask(calibrated, text).familiar for text in others)
    assert not ask(calibrated, CONTRAST, is_scan=False).familiar

    api.calibrate(tmp_path / "new", data=run.parent / "data", out=tmp_path / "back")
    assert not ask(Predictor(tmp_path / "back", "cpu"), held[0]).familiar


def test_the_split_that_tests_the_thresholds_makes_no_wording_familiar(run, tmp_path, monkeypatch):
    vals = []
    fit = TrainedModel.fit
    monkeypatch.setattr(TrainedModel, "fit", lambda self, val, *a, **k: vals.append(val) or fit(self, val, *a, **k))
    texts = [f"Which is view {number}?" for number in range(15)]  # each is asked of ten images
    data = write_data(tmp_path, {"val": 150}, lambda number, text: texts[number % 15] if text == PLANE else text)
    api.calibrate(run, data=data, out=tmp_path / "new")
    (val,) = vals
    counts = val[selection_mask(val)].text.counts()
    expected = [counts.get(text, 0) >= 3 for text in texts]
    assert any(expected) and not all(expected)
    calibrated = Predictor(tmp_path / "new", "cpu")
    assert ["new to the model" not in ask(calibrated, text).note for text in texts] == expected


def test_among_free_wordings_a_new_word_keeps_its_confidence_but_has_no_guarantee(tmp_path):
    def reword(number, text):
        return f"{text} Case {number if number % 3 == 0 else 'study'}." + PROMPT

    api.train(write_data(tmp_path, {"train": 300, "val": 200}, reword), tmp_path / "r", epochs=3, **QUICK)
    predictor = Predictor(tmp_path / "r", "cpu")
    assert ask(predictor, reword(1, PLANE), risk=0.3).answer == "axial"
    new = ask(predictor, reword(9000, PLANE), risk=0.3)
    assert new.abstained and new.familiar and new.confidence > 0.8 and 'word "9000"' in new.note
    for verb in ("is not", "isnt", "shouldn't be", "won’t be"):
        negated = ask(predictor, reword(1, f"What {verb} the plane?"), risk=0.3)
        assert negated.abstained and not negated.familiar and negated.confidence <= 0.25
    assert files_that_hold(tmp_path / "r", "case study") and not files_that_hold(tmp_path / "r", "case 30.")


def test_every_output_has_each_question_s_own_note_and_suggestion(run, predictor, tmp_path, capsys):
    texts = ["what is the plant?", PLANE, "what is the plan?", CONTRAST, CONTRAST, "what is the plant?"]
    (tmp_path / "features").mkdir()
    for number in range(len(texts)):
        np.save(tmp_path / f"features/p{number}.npy", image(number != 3, True))
    table = tiny.write_csv(tmp_path / "q.csv", [{"image": f"p{n}", "question": text} for n, text in enumerate(texts)])
    answers = [ask(predictor, text, number != 3) for number, text in enumerate(texts)]
    inputs = {"questions": table, "features": tmp_path / "features", "risk": 0.1}
    rows = api.predict(run, out=tmp_path / "a.json", **inputs)
    assert [(row["note"], row["suggestion"]) for row in rows] == [(each.note, each.suggestion) for each in answers]
    api.predict(run, out=tmp_path / "a.csv", **inputs)
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert [row["suggestion"] for row in csv.DictReader(file)] == [each.suggestion or "" for each in answers]
    capsys.readouterr()
    predict.main([str(run), "--question", texts[0], "--features", str(tmp_path / "features/p0.npy")])
    assert f'The nearest supported question is "{PLANE}"' in capsys.readouterr().out


def test_text_is_normalised_as_it_is_in_files(predictor):
    decomposed = unicodedata.normalize("NFD", CAFE)
    assert decomposed != CAFE and ask(predictor, CAFE).familiar
    assert ask(predictor, f" {decomposed}\n") == ask(predictor, CAFE)
    with pytest.raises(InputError, match="half of a character"):
        ask(predictor, "what is the \ud83d plane")


def test_a_stored_run_keeps_the_rule_that_was_tested_until_it_is_calibrated(tmp_path):
    folder = RELEASED_FOLDERS / "4"
    api.calibrate(folder / "rmlvqa", data=folder / "data", out=tmp_path / "new")
    before, after = (Predictor(run, "cpu") for run in (folder / "rmlvqa", tmp_path / "new"))
    inputs = {"question": "Which shape, please?", "features": np.zeros((3, 8), np.float32)}
    assert "please" in before.ask(**inputs).note and "please" not in after.ask(**inputs).note


def respeller_of(*texts):
    questions = Questions.of(Question(number, "", text) for number, text in enumerate(texts))
    return Respeller(sorted(questions.words.items.distinct()), common_phrases(questions, 1))


def respell(respeller, *texts):
    questions = respeller(Questions.of(Question(number, "", text) for number, text in enumerate(texts)))
    assert list(questions.words) == [tuple(words_of(text)) for text in questions.text]
    return list(questions.text)


@pytest.mark.parametrize(
    ("known", "asked"),
    [
        ("is it typical", "is it atypical"),
        ("is it asymmetric", "is it symmetric"),
        ("the perineal area", "the peroneal area"),
        ("is it a ct", "is it a cta"),
        ("the ica", "the iac"),
        ("is the scan normal", "is the sca normal"),
        ("is the pons seen", "is the pns seen"),
        ("is it grey", "is it gre"),
        ("is there a cardiac mass", "is there a cardia mass"),
        ("which donut has it", "which dont have it"),
        ("is it t1w1", "is it t1w2"),
        ("son los huesos", "son los hueso"),
        ("quante note sono scritte", "quante notte sono scritte"),
        ("what does this show", "what does this tell me"),
        ("who is this man", "do you know this man"),
        ("is he waving", "is he waving hello"),
        ("what does the sign say", 'does the sign say "thank you"'),
        ("the angel or the angle", "the anglel or the"),
        ("does it say thank you", "is it please thank you"),
        ("what's that, what is that", "what's that"),
    ],
)
def test_a_correction_never_changes_the_meaning(known, asked):
    assert respell(respeller_of(known), asked) == [asked]


def test_a_model_that_knows_only_the_contraction_gets_it():
    assert respell(respeller_of("what's that"), "Who?", "What is that", "Who?") == ["Who?", "what 's that?", "Who?"]


TRAINED = respeller_of(PLANE, CONTRAST, PLAIN)


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.sampled_from(words_of("what's is the plnae plan please hi thank you isn't tell me")), min_size=1))
def test_the_exported_tables_respell_as_the_model_does(words):
    typos = TRAINED.typos()
    text = " ".join(typos.get(word, word) for word in words)
    for pattern, replacement in TRAINED.rewrites:
        text = re.sub(pattern, replacement, text)
    assert words_of(respell(TRAINED, " ".join(words))[0]) == text.split() != []


def test_a_respelled_question_keeps_the_punctuation_that_a_backbones_tokenizer_reads():
    known = Questions.of([Question(0, "", "what is the plane?")])
    respeller = Respeller(sorted(known.words.items.distinct()), common_phrases(known, 1))
    assert respell(respeller, "Hi, what's the plnae: 3.5 or 3-5?") == ["what is the plane 3.5 or 3-5?"]
