"""Multiple choice: the answer is one of the choices, and the confidence and the promise are about that answer."""

import csv
import json

import numpy as np
import pytest
import torch

from bench import leaks
from fastvqa import InputError, Predictor, api, predict
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.folder import write_folder
from fastvqa.data.question import Question
from fastvqa.data.question_types import with_types
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.data.store_writer import StoreWriter
from fastvqa.data.vocabulary import NO_CHOICE, UNKNOWN_CHOICE
from fastvqa.reliability import metrics
from fastvqa.reliability.calibration import CALIBRATIONS, ValContext
from fastvqa.reliability.multiple_choice import restrict_to_choices
from tests.support import tiny

KNOWN, WIDTH, QUESTION = 12, 16, "What is it?"
SETTINGS = leaks.SETTINGS | {"width": 32, "epochs": 4, "memory": False}  # a memory would fit a temperature too


def task(count, seed, choices=3, classes=KNOWN):
    """Synthetic questions and their features. The right choice comes first. Training has only the KNOWN classes."""
    random, questions, pictures = np.random.default_rng(seed), [], []
    for number in range(count):
        offered = random.permutation(classes)[: max(1, choices)]
        names = tuple(f"class {index}" for index in offered)
        questions.append(Question(number, f"{seed}-{number}", QUESTION, names[:1], choices=names[:choices]))
        features = random.normal(size=(1, WIDTH)) + 2 * (np.arange(WIDTH) == offered[0]) * (offered[0] < KNOWN)
        pictures.append(Regions(questions[-1].image, features))
    return Questions.of(questions), pictures


def asked(*arguments, **options):
    questions, pictures = task(*arguments, **options)
    return questions, FeatureStore.in_memory(pictures, "")


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    """A run on questions with three choices."""
    folder = tmp_path_factory.mktemp("choices")
    (folder / "data").mkdir()
    splits = {"train": task(1200, 0), "val": task(1200, 1), "test": task(600, 2)}
    with StoreWriter(folder / "data") as writer:
        for _, pictures in splits.values():
            for picture in pictures:
                writer.add(picture, "")
    typed = with_types({name: questions for name, (questions, _) in splits.items()})
    write_folder(folder / "data", *typed, EncoderConfig("imported", "synthetic"), near=False)
    api.train(folder / "data", folder / "run", **SETTINGS)
    return folder / "run"


def fitted_on(run, val, calibration="correctness", origin=None):
    trained = Predictor(run, "cpu").trained
    trained.model.settings = trained.model.settings.replace(calibration=calibration)
    trained.fit(*val, origin or ValContext())
    return trained


def test_the_probabilities_are_shared_among_the_choices():
    logits = torch.tensor([[8.0, 1, 1 / 8]]).log().expand(3, 3)
    choices = torch.tensor([[NO_CHOICE] * 2, [2, 1], [0, UNKNOWN_CHOICE]])
    wanted = [[64 / 73, 8 / 73, 1 / 73, 0, 0], [0, 0, 0, 1 / 9, 8 / 9], [0, 0, 0, 8 / 9, 1 / 9]]
    torch.testing.assert_close(restrict_to_choices(logits, choices).exp(), torch.tensor(wanted))


def test_a_run_s_figures_and_files_are_about_the_chosen_answer(chosen, tmp_path):
    test, trained = json.loads((chosen / "metrics.json").read_text())["splits"]["test"], Predictor(chosen).trained
    questions, store = asked(600, 2)
    without = (
        trained.predict(Questions.of([q._replace(choices=()) for q in questions]), store)
        .outcomes(questions)
        .score.mean()
    )
    assert test["accuracy"] > without + 0.15 and test["ece"] < 0.06
    assert test["uncalibrated"]["accuracy"] == test["accuracy"]
    assert trained.fitted.history[-1]["val_accuracy"] == pytest.approx(test["accuracy"], abs=0.06)
    assert test["accuracy_shuffled_pictures"] == pytest.approx(1 / 3, abs=0.07)

    predict.main([str(chosen), "--split", "test", "--top", "5", "--out", str(tmp_path / "answers.csv")])
    rows = list(csv.DictReader((tmp_path / "answers.csv").read_text("utf-8-sig").splitlines()))
    for row, question in zip(rows, questions, strict=True):
        assert {row["answer"], row["answer_2"], row["answer_3"]} == set(question.choices)
        assert row["answer_4"] == "" and row["familiar"] in ("True", "False")
    assert np.mean([float(row["accuracy"]) for row in rows]) == test["accuracy"]


@pytest.mark.parametrize("classes", [KNOWN, 2 * KNOWN], ids=["known choices", "half unknown"])
def test_the_promise_holds_among_choices(chosen, classes):
    new, risk, errors, coverages = asked(4000, 3, classes=classes), 0.1 if classes == KNOWN else 0.3, [], []
    for seed in range(10, 18):
        trained = fitted_on(chosen, asked(800, seed, classes=classes))
        predictions = trained.predict(*new, risk=risk)
        outcomes = predictions.outcomes(new[0])
        errors.append((1 - outcomes.score[predictions.answered]).sum() / max(1, predictions.answered.sum()))
        coverages.append(predictions.answered.mean())
        assert metrics.ece(outcomes.confidence, outcomes.correct) < 0.07
    assert 1 - outcomes.score.mean() > risk  # so that answering everything would break it
    assert sum(error > risk for error in errors) <= 1 and np.mean(coverages) > 0.3


@pytest.mark.slow
def test_the_promise_holds_among_choices_with_a_memory(chosen, tmp_path):
    """The network trains only briefly, so that every val finds the memory a help and keeps it."""
    api.train(chosen.parent / "data", tmp_path / "run", **SETTINGS | {"memory": True, "epochs": 2})
    new = asked(4000, 3, classes=2 * KNOWN)
    errors, calibration_errors = [], []
    for seed in range(10, 18):
        trained = fitted_on(tmp_path / "run", asked(800, seed, classes=2 * KNOWN))
        assert trained.model.memory is not None
        predictions = trained.predict(*new, risk=0.3)
        outcomes = predictions.outcomes(new[0])
        assert predictions.answered.mean() > 0.1
        errors.append((1 - outcomes.score[predictions.answered]).mean())
        calibration_errors.append(metrics.ece(outcomes.confidence, outcomes.correct))
    assert sum(error > 0.3 for error in errors) <= 1 and np.mean(calibration_errors) < 0.06


@pytest.mark.parametrize("calibration", CALIBRATIONS)
def test_every_calibration_takes_a_val_of_every_form(chosen, calibration):
    questions, store = asked(600, 4, classes=KNOWN + 4)
    questions = Questions.of([q._replace(choices=q.choices[: q.id % 4]) for q in questions])
    trained = fitted_on(chosen, (questions, store), calibration, ValContext(may_be_shifted=True))
    for prior in ("train", "uniform", "estimate"):
        together = trained.predict(questions, store, top=4, prior=prior)
        assert all(answer in q.choices for q, answer in zip(questions, together.answers, strict=True) if q.choices)
        assert ((together.confidence > 0) & (together.confidence <= 1)).all()
    together = trained.predict(questions[:12], store, top=4)
    for row, question in enumerate(questions[:12]):
        alone = trained.predict(Questions.of([question]), store, top=4)
        assert dict(alone.top(0)) == pytest.approx(dict(together.top(row)), abs=1e-5)
        assert len(alone.top(0)) == (len(question.choices) or 4)


def test_a_temperature_is_fitted_among_the_choices(chosen):
    questions, store = asked(1500, 5, choices=2)
    own = Predictor(chosen).trained.predict(Questions.of([q._replace(choices=()) for q in questions]), store, top=2)
    rivals = [next(text for text, _ in own.top(row) if text != q.answers[0]) for row, q in enumerate(questions)]
    hard = Questions.of([q._replace(choices=(q.answers[0], rival)) for q, rival in zip(questions, rivals, strict=True)])
    easy_scale, hard_scale = (
        fitted_on(chosen, (val, store), "temperature").scorer.calibration.scale for val in (questions, hard)
    )
    assert hard_scale < 0.8 * easy_scale


@pytest.mark.parametrize(
    ("val", "new", "note"),
    [
        ({}, {"choices": 0}, "without choices"),
        ({"choices": 0}, {}, "knows in full"),
        ({}, {"classes": 3 * KNOWN}, "only some of these"),
    ],
)
def test_a_promise_is_not_carried_to_another_form(chosen, val, new, note):
    trained, (questions, store) = fitted_on(chosen, asked(800, 6, **val)), asked(1500, 7, **new)
    assert trained.guarantee(0.5).coverage > 0.5
    predictions = trained.predict(questions, store, risk=0.5)
    rows = [row for row in range(len(questions)) if note in predictions.note(row)]
    assert len(rows) > 800 and not predictions.answered[rows].any()
    assert predictions.confidence[rows].mean() < predictions.outcomes(questions).correct[rows].mean() + 0.05


def test_one_stray_question_in_val_vouches_for_no_form(chosen):
    questions, store = asked(400, 8)
    for stray in range(8):
        val = Questions.of([q._replace(choices=()) if q.id == stray else q for q in questions])
        assert not fitted_on(chosen, (val, store)).predict(val[stray : stray + 1], store, risk=1).answered.any()


def test_unknown_choices_are_a_guess_that_their_order_does_not_help(chosen):
    questions, store = asked(600, 9, choices=4)
    questions = Questions.of([q._replace(choices=tuple(f"{q.id} {text}" for text in q.choices)) for q in questions])
    questions = Questions.of([q._replace(answers=q.choices[:1]) for q in questions])
    for trained in (Predictor(chosen).trained, fitted_on(chosen, (questions, store))):
        predictions = trained.predict(questions, store, risk=1)
        assert (predictions.confidence == 0.25).all() and not predictions.answered.any()
        assert predictions.outcomes(questions).score.mean() == pytest.approx(0.25, abs=0.06)
        assert "none of these choices" in predictions.note(0)


def test_two_spellings_of_one_class_share_its_confidence(chosen):
    """As with the genotypes Aa and aa, only one of the two is right, and the model cannot know which."""
    questions, store = asked(600, 9, choices=2)
    offered = [(q.choices[0], q.choices[0].upper(), q.choices[1]) for q in questions]
    questions = Questions.of(
        [q._replace(choices=own, answers=(own[q.id % 2],)) for q, own in zip(questions, offered, strict=True)]
    )
    trained = Predictor(chosen).trained
    predictions = trained.predict(questions, store, top=3)
    assert predictions.confidence.mean() == pytest.approx(predictions.outcomes(questions).score.mean(), abs=0.1)
    assert len(predictions.top(0)) == 3
    assert list(trained.predict(questions, store, top=1).answers) == list(predictions.answers)


def test_neither_spelling_of_a_class_always_leads(chosen):
    vocabulary = Predictor(chosen).trained.vocabulary
    questions = Questions.of([Question(n, "", f"Which is {n}?", ("aa",), choices=("Aa", "aa")) for n in range(400)])
    leading = vocabulary.answers_to(questions, np.full(len(questions), len(vocabulary.answers)))
    assert list(leading).count("aa") == pytest.approx(200, abs=40)


def test_asking_with_choices(run, source, capsys):
    predictor, question, features = Predictor(run, "cpu"), "What colour is it?", source / "features/train0.npy"
    right = predictor.ask(question, features=features).answer
    wrong = [colour for colour in tiny.COLOURS if colour != right]
    assert predictor.ask(question, features=features, choices=wrong).answer in wrong
    offered = [wrong[0], right.upper(), right, "mauve"]
    answer = predictor.ask(question, features=features, choices=offered)
    assert answer.answer == right and len(answer.top) == 4 and answer.confidence <= 2 / 3
    assert predictor.ask(question, features=features, choices=offered[1:] + offered[:1]) == answer

    many = predictor.ask_many([question] * 3, features=features, choices=[wrong, None, offered])
    assert [each.answer in wrong for each in many] == [True, False, False] and many[1].answer == right
    assert all(each.answer in wrong for each in predictor.ask_many([question] * 2, features=features, choices=wrong))
    flags = ["--question", question, "--features", features, "--choices", *offered]
    assert tiny.printed_json(predict, capsys, run, *flags)["answer"] == right

    for bad in ("red", [], ["red"], ["red", "Red"], ["red", " "], ["red", 2], [str(n) for n in range(101)]):
        with pytest.raises(InputError, match="choices must be a list of 2 to 100"):
            predictor.ask(question, features=features, choices=bad)
    with pytest.raises(InputError, match=r"choices\[1\] is not"):
        predictor.ask_many([question] * 2, features=features, choices=[wrong, "red"])
    with pytest.raises(InputError, match="2 questions and 1 lists"):
        predictor.ask_many([question] * 2, features=features, choices=[wrong])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rmlvqa", "glen --members 2"])
def test_other_methods_choose_on_a_gpu(chosen, tmp_path, method):
    pytest.importorskip("triton")
    from tests.support.pretend_device import real_or_pretend_gpu

    flags = "--epochs", 2, "--batch-size", 100, "--lr", 0.03, "--width", 32, "--device", "cuda"
    with real_or_pretend_gpu():
        test = tiny.train(chosen.parent / "data", tmp_path / "r", "--method", *method.split(), *flags)["splits"]["test"]
    assert test["accuracy"] > 0.65 and test["ece"] < 0.1 and test["at_risk"]["0.3"]["coverage"] > 0.5


def test_the_scorer_exports_with_its_choices(chosen):
    scorer = Predictor(chosen, "cpu").trained.scorer

    def inputs(count, width):
        choices = torch.randint(-2, KNOWN, (count, width), generator=torch.Generator().manual_seed(0))
        features = torch.linspace(-3, 3, count * scorer.model.backbone.width).view(count, -1).sin()
        return [features], torch.ones(count, dtype=torch.bool), torch.ones(count, 4), choices

    rows, width = torch.export.Dim("rows"), torch.export.Dim("width", min=2, max=100)
    shapes = [{0: rows}], {0: rows}, {0: rows}, {0: rows, 1: width}
    exported = torch.export.export(scorer, inputs(5, 3), dynamic_shapes=shapes).module()
    torch.testing.assert_close(tuple(exported(*inputs(9, 4))), tuple(scorer(*inputs(9, 4))))
