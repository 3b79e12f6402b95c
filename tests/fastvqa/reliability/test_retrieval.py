"""The memory of training questions: what it recalls, when it is used, and its bounds."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastvqa import Predictor, api
from fastvqa.data.questions import Questions
from fastvqa.ingest.prepared import open_data
from fastvqa.methods.rmlvqa import RMLVQA
from fastvqa.reliability import retrieval as module
from fastvqa.reliability import scorer
from fastvqa.reliability.calibration import Calibration
from fastvqa.reliability.retrieval import RetrievalHead, load_retrieval_head
from fastvqa.reliability.val_split import selection_mask
from fastvqa.utils.files import read_tensors
from fastvqa.utils.weights import named_tensors
from tests.support.tasks import prepared, yes_or_no

SHORT = {"epochs": 2, "width": 16, "word_width": 8, "precision": "fp32", "device": "cpu"}


def two_kinds(rows=40):
    """Each picture is asked two things, whose answers have nothing to do with each other."""
    questions = torch.eye(2).repeat_interleave(rows, 0) + 0.01 * torch.randn(2 * rows, 2)
    return questions, torch.randn(rows, 12).repeat(2, 1), torch.cat([torch.arange(rows), rows + torch.arange(rows) % 3])


def recalled(memory, questions, pictures, classes):
    memory.weight.fill_(1)
    return memory(torch.zeros(len(questions), classes), memory.key(questions, pictures))


def fitted(questions, pictures, target, strength=None):
    memory = RetrievalHead.unfitted(questions, pictures)
    memory.fit(memory.key(questions, pictures), target, torch.ones(len(target)) if strength is None else strength)
    return memory


def test_its_scores_approximate_kernel_ridge_regression(monkeypatch):
    monkeypatch.setattr(module, "_MIN_FEATURES", 8192)
    questions, pictures, target = two_kinds()
    memory, new = fitted(questions, pictures, target), pictures + 0.3 * torch.randn_like(pictures)
    known, asked = memory.key(questions, pictures).double(), memory.key(questions, new).double()
    gram, near = ((-module._SHARPNESS / 2 * torch.cdist(keys, known).square()).exp() for keys in (known, asked))
    expected = near @ torch.linalg.solve(gram + 0.1 * torch.eye(80), F.one_hot(target).double())
    torch.testing.assert_close(recalled(memory, questions, new, 43), expected.log_softmax(1).float(), atol=0.1, rtol=0)
    assert (expected.argmax(1) == target).float().mean() > 0.95


@pytest.mark.parametrize("features", [32, 256])
def test_it_is_a_weighted_ridge_regression_whether_questions_or_features_are_fewer(features, monkeypatch):
    for name, value in {"_MAX_FEATURES": features, "_CAPACITY": 40, "_BLOCK": 7, "_CHUNK": 30}.items():
        monkeypatch.setattr(module, name, value)
    questions, pictures, target = torch.ones(80, 2), torch.randn(80, 12), torch.arange(80).clamp_max(20)
    strength = torch.rand(80)
    memory = fitted(questions, pictures, target, strength)
    x = memory.features(memory.key(questions, pictures)).double()
    weighted = x.T * torch.where(target == 20, 20 / 60, 1)
    scores = F.one_hot(target).double() * strength[:, None]
    expected = torch.linalg.solve(weighted @ x + 0.1 * torch.eye(features), weighted @ scores)
    torch.testing.assert_close(memory.kinds[0].coefficients.double(), expected, atol=1e-3, rtol=1e-3)


def test_each_kind_of_question_gets_its_own_regression(monkeypatch):
    monkeypatch.setattr(module, "_CAPACITY", 50)
    questions, pictures, target = two_kinds()
    memory = fitted(questions, pictures, target)
    assert sorted(len(kind.classes) for kind in memory.kinds) == [3, 40]
    scores = recalled(memory, questions, pictures, 43)
    assert torch.equal(scores.argmax(1), target)
    torch.testing.assert_close(
        recalled(load_retrieval_head(named_tensors(memory)), questions[:1], pictures[:1], 43), scores[:1]
    )


@pytest.mark.parametrize(("capacity", "totals"), [(100, [30, 1, 10, 2]), (14, [5, 1, 5, 2]), (2, [1, 1, 1, 1])])
def test_the_commonest_answers_give_way(capacity, totals, monkeypatch):
    monkeypatch.setattr(module, "_CAPACITY", capacity)
    counts = torch.tensor([30, 1, 10, 2])
    assert (module._question_weights(counts) * counts).tolist() == pytest.approx(totals)


@pytest.mark.parametrize("common", [200, 6000])
def test_rare_answers_are_recalled_among_any_number_of_common_ones(common, monkeypatch):
    monkeypatch.setattr(module, "_CAPACITY", 256)
    monkeypatch.setattr(module, "_MAX_FEATURES", 1024)
    looks, target = torch.randn(55, 32), torch.cat([torch.arange(50).repeat(2), 50 + torch.arange(common) % 5])
    memory = fitted(torch.ones(len(target), 2), looks[target] + 0.4 * torch.randn(len(target), 32), target)
    scores = recalled(memory, torch.ones(55, 2), looks + 0.4 * torch.randn(55, 32), 55)
    assert torch.equal(scores.argmax(1), torch.arange(55))


def test_rounding_does_not_tell_one_question_from_itself(monkeypatch):
    """Its encoding differs in the last bits from one size of batch to another."""
    monkeypatch.setattr(module, "_CAPACITY", 50)
    question, pictures, target = torch.randn(8), torch.randn(80, 12), torch.arange(80)

    def rounded():
        return question * (1 + 1e-6 * torch.randn(80, 8))

    memory = fitted(rounded(), pictures, target)
    first, second = (recalled(memory, rounded(), pictures, 80) for _ in range(2))
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
    beside_another = fitted(torch.cat([rounded()[:70], torch.randn(8).expand(10, 8)]), pictures, target)
    assert sorted(len(kind.classes) for kind in beside_another.kinds) == [10, 70]


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "baseline", "calibration": "selector"},
        {"method": "rmlvqa"},
        {"method": "glen", "rank": 8},
        {"method": "focal", "backbone": "mcan", "layers": 1},
    ],
    ids=lambda settings: settings["method"],
)
def test_it_learns_answers_that_have_two_examples(rare_answers, tmp_path, settings):
    results = api.train(rare_answers, tmp_path / "r", **SHORT, **settings).metrics
    alone = api.evaluate(tmp_path / "r", memory=False).metrics
    assert results["memory_weight"] > 0 == alone["memory_weight"]
    assert results["splits"]["test"]["accuracy"] > 0.8 > 0.3 > alone["splits"]["test"]["accuracy"]
    assert api.evaluate(tmp_path / "r").metrics == results
    again = api.calibrate(tmp_path / "r", out=tmp_path / "again")
    assert again["splits"]["test"]["accuracy"] == results["splits"]["test"]["accuracy"]
    if settings["method"] == "glen":  # whose first member makes the keys
        assert api.evaluate(tmp_path / "r", subset="2,3").metrics["splits"]["test"]["accuracy"] > 0.8
    if settings["method"] == "rmlvqa":
        assert results["splits"]["test"]["ece"] < 0.1
        api.train(rare_answers, tmp_path / "next", init_from=tmp_path / "r", **SHORT)


def test_a_question_alone_gets_the_confidence_that_it_has_in_its_split(rare_answers, tmp_path):
    api.train(rare_answers, tmp_path / "r", method="baseline", **SHORT)
    predictor, data = Predictor(tmp_path / "r", "cpu"), open_data(rare_answers)
    questions = data.split("test")
    together = predictor.trained.predict(questions, data.store)
    alone = [
        predictor.trained.predict(Questions.of([question]), data.store).confidence[0] for question in questions[:20]
    ]
    assert predictor.trained.model.memory and alone == pytest.approx(together.confidence[:20], abs=1e-4)


def test_calibrating_keeps_the_memory_unless_it_loses(rare_answers, tmp_path, capsys):
    api.train(rare_answers, tmp_path / "r", method="baseline", **SHORT)
    features = {f"new{number}": 2 * np.random.RandomState(number).randn(1, 32) for number in range(80)}
    network = Predictor(tmp_path / "r", "cpu")
    network.trained.model.memory = None
    network.trained.scorer.calibration = Calibration(network.trained.model)
    labels = {"kept": lambda _: "a dog", "dropped": lambda array: network.ask("What is it?", features=array).answer}
    for name, label in labels.items():
        val = [("What is it?", label(array), key) for key, array in features.items()]
        data = prepared(tmp_path / f"{name} data", {"val": val}, features)
        weight = api.calibrate(tmp_path / "r", out=tmp_path / name, data=data, device="cpu")["memory_weight"]
        assert ("answers without it" in capsys.readouterr().err) == (weight == 0) == (name == "dropped")


def test_it_keeps_the_networks_order_among_unlikely_answers():
    questions, pictures, target = two_kinds()
    memory, log_p = fitted(questions, pictures, target), torch.zeros(1, 45)
    log_p[0, 43:] = torch.tensor([-30, -20])
    first, second = memory(log_p, memory.key(questions[:1], pictures[:1]))[0, 43:]
    assert first < second < first + 0.01


def test_only_the_fitting_part_of_val_weighs_it(rare_answers, tmp_path, monkeypatch):
    seen, weigh = [], scorer.choose_retrieval_weight
    monkeypatch.setattr(
        scorer, "choose_retrieval_weight", lambda memory, part: seen.extend(part.questions) or weigh(memory, part)
    )
    api.train(rare_answers, tmp_path / "r", **SHORT)
    assert (
        seen
        and selection_mask(Questions.of(seen)).all()
        and not selection_mask(open_data(rare_answers).split("val")).all()
    )


def test_a_run_that_does_not_use_it_stores_none(rare_answers, tmp_path):
    def has_one(name, data, **settings):
        api.train(data, tmp_path / name, **SHORT | settings)
        return any("memory" in key for key in read_tensors(tmp_path / name / "model.safetensors")[0])

    assert not has_one("off", rare_answers, memory=False)
    assert not has_one("paper", rare_answers, preset="paper", min_answer_count=1)
    assert not has_one("no use", yes_or_no(tmp_path / "noise", {"train": 200, "val": 200}, yes=0.1, signal=0), epochs=8)
    record = json.loads((tmp_path / "no use/run.json").read_text())
    assert record["settings"]["memory"]


def test_under_rmlvqa_it_does_not_bring_the_prior_back(tmp_path, monkeypatch):
    """The cosine head alone says yes far more often than val does, and the memory would put that right."""
    data = yes_or_no(tmp_path, {"train": 400, "val": 400}, yes=0.1, signal=0)

    def memory_after(name):
        api.train(data, tmp_path / name, method="rmlvqa", alpha=1, **SHORT | {"epochs": 8, "keep": "last"})
        return Predictor(tmp_path / name).trained.model.memory

    assert memory_after("guarded") is None
    monkeypatch.setattr(RMLVQA, "removes_prior", False)
    assert memory_after("unguarded") is not None


@pytest.mark.parametrize(("method", "lowest", "highest"), [("baseline", 0.9, 1.1), ("rmlvqa", 0.1, 0.3)])
def test_it_plays_down_a_dominant_answer_only_if_the_method_removes_the_prior(
    tmp_path, monkeypatch, method, lowest, highest
):
    """Nine answers in ten are no, so that under RMLVQA it is fitted to about 1 - 0.9², and yes to 1 - 0.1²."""
    heads = []
    monkeypatch.setattr(scorer, "choose_retrieval_weight", lambda head, part: heads.append((head, part)))
    fit, keys = RetrievalHead.fit, []
    monkeypatch.setattr(RetrievalHead, "fit", lambda head, *given: keys.extend(given[:2]) or fit(head, *given))
    api.train(yes_or_no(tmp_path, {"train": 400, "val": 40}, yes=0.1, signal=3), tmp_path / "r", method=method, **SHORT)
    ((head, part),), (keys, target) = heads, keys
    own = head.kinds[0](head.features(keys)).gather(1, target[:, None])[:, 0]
    is_no = target == part.vocabulary.answers.index("no")
    assert lowest < own[is_no].mean() < highest and own[~is_no].mean() > 0.7
