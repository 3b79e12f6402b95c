"""What the small preset adds to the papers' recipe."""

import pytest
import torch

from fastvqa.engine.best_epoch import BestEpoch
from fastvqa.engine.plugins import resolve
from fastvqa.ingest.prepared import open_data
from fastvqa.methods.rmlvqa import RMLVQA
from fastvqa.models import Spec
from fastvqa.models.standardise import Standardise
from fastvqa.models.updn import UpDn
from fastvqa.models.words import WordBag, load_word_vectors
from fastvqa.utils.files import read_tensors
from tests.support import seeded, tiny


def test_features_are_standardised_by_the_real_regions_of_training(run, data):
    dataset, saved = open_data(data), read_tensors(run / "model.safetensors")[0]
    rows = [dataset.store.rows[question.image] for question in dataset.split("train")]
    regions = torch.cat([torch.tensor(features).float() for features, _ in dataset.store.read(rows)])
    scale, shift = (saved[f"model.member0.backbone.standardise.{name}"] for name in ("scale", "shift"))
    deviation, mean = torch.std_mean(regions * scale + shift, 0, correction=0)
    torch.testing.assert_close([deviation, mean], [torch.ones(8), torch.zeros(8)], atol=0.05, rtol=0)


@pytest.mark.parametrize("others", [0.0, 1.0])
def test_a_channel_that_never_moved_stays_small(others):
    values = torch.cat([others * torch.randn(100, 6), torch.zeros(100, 1), torch.full((100, 1), 0.3)], 1)
    layer = Standardise(8)
    layer.fit(values.split(32))
    assert layer(values)[:, 6:].abs().max() < 1e-3 and layer(values + 0.01).abs().max() < 50


@pytest.mark.parametrize(("questions", "expected"), [(60, (30, 64)), (4000, (30, 128)), (12_792, (12, 128))])
def test_the_schedule_follows_the_amount_of_data(questions, expected):
    settings = resolve({}, questions)
    assert (settings.epochs, settings.batch_size) == expected
    assert resolve({"epochs": 7}, questions).epochs == 7 and resolve({"preset": "paper"}, questions).batch_size == 512


@pytest.mark.parametrize(
    ("choices", "questions", "expected"),
    [
        ({}, 4999, ("gated", True, 0.3)),
        ({}, 5000, ("film", False, 0)),
        ({"joint": "film", "word_bag": False}, 60, ("film", False, 0.3)),
        ({"preset": "paper"}, 60, ("product", False, 0)),
    ],
)
def test_the_model_follows_the_amount_of_data(choices, questions, expected):
    settings = resolve(choices, questions)
    assert (settings.joint, settings.word_bag, settings.question_dropout) == expected


def test_a_bag_ignores_order_padding_and_the_meaning_of_unknown_words():
    bag = WordBag(6, 4, scale=0.3)
    vectors = bag(torch.tensor([[2, 3, 4, 5], [5, 4, 3, 2], [2, 0, 0, 0], [2, 1, 1, 1]]))
    whole = bag.weight[2:].sum(0) / 2
    torch.testing.assert_close(vectors, torch.stack([whole, whole, bag.weight[2], bag.weight[2] / 2]))


@torch.no_grad()
def test_gated_is_film_with_a_scale_that_is_lower_by_one():
    words = [f"word{index}" for index in range(10)]
    gated, film = (UpDn(Spec(resolve({"joint": joint}, 60), words, 8)).eval() for joint in ("gated", "film"))
    film.load_state_dict(gated.state_dict())
    film.gate.bias -= 1
    batch = seeded.region_batch(8)
    torch.testing.assert_close(gated(batch).joint, film(batch).joint)


def test_a_bag_leaves_given_word_vectors_as_they_are(tmp_path):
    (tmp_path / "glove.txt").write_text("red 1 2\n")
    settings = resolve({"word_bag": True, "word_width": 2, "word_vectors": tmp_path / "glove.txt"}, 60)
    backbone = UpDn(Spec(settings, ["red"], 8))
    load_word_vectors(backbone, tmp_path / "glove.txt", ["red"])
    assert backbone.question.embedding.weight[2].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("choices", "questions", "changed", "answer", "alpha"),
    [
        ({}, 100, 5, 0, 0.8),
        ({}, 100, 4, 0, 0.9),
        ({}, 1000, 11, 0, 0.8),
        ({}, 1000, 9, 0, 0.9),
        ({}, 100, 14, 1, 0.9),
        ({}, 30, 5, 1, 0.9),
        ({}, 30, 5, -100, 0.8),  # too many answers would change, with no gain
        ({}, 29, 0, 0, 0.5),  # too few questions to tell
        ({"alpha": 0.6}, 100, 0, 0, 0.6),
    ],
)
def test_alpha_rises_until_val_loses_by_it(choices, questions, changed, answer, alpha, monkeypatch):
    method = RMLVQA(4, torch.ones(2, 2), resolve(choices, 0))
    # The cosine head gives answer 1 about 0.61 and the bias head gives answer 0 nearly 1, so they tie at α = 0.82.
    cosine = torch.tensor([[0.45, 0.89]] * changed + [[1.0, 0]] * (questions - changed))
    logits = {"cosine": cosine, "bias": torch.tensor([[1.0, -1.0]]).expand(questions, 2)}
    monkeypatch.setattr(method, "logits", lambda inputs: logits)
    method.fit({}, torch.full((questions, 1), answer), torch.ones(questions, 1))
    assert method.alpha.item() == pytest.approx(alpha)
    logits = {name: head[:5] for name, head in logits.items()}  # too few to choose it afresh
    method.fit({}, torch.zeros(5, 1, dtype=torch.long), torch.ones(5, 1))
    assert method.alpha.item() == pytest.approx(alpha)


@pytest.mark.parametrize(("questions", "kept"), [(50, 3), (5000, 1)])
def test_an_earlier_epoch_must_lead_by_more_than_noise(questions, kept, tmp_path):
    for epoch, accuracy in enumerate([0.6, 0.56, 0.52, 0.48], 1):
        best = BestEpoch(torch.nn.Linear(1, 1), tmp_path / "best", questions)
        best.offer(epoch, accuracy)
    assert best.restore() == kept


def test_the_papers_model_is_still_offered(data, tmp_path):
    tiny.train(data, tmp_path / "r", "--preset", "paper", "--min-answer-count", 1)
    names = " ".join(read_tensors(tmp_path / "r/model.safetensors")[0])
    assert "hidden.0.direction" in names and not any(word in names for word in ("standardise", "gate", "alpha"))
