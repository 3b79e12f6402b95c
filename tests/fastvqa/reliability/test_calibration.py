from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastvqa
from fastvqa.methods.temperature import fit_temperature, fit_temperature_in_chunks
from fastvqa.reliability import metrics, prior
from fastvqa.reliability.calibration.scaling import VectorScaling
from fastvqa.reliability.calibration.selector import Selector


def test_temperature_by_hand():
    logits, target = torch.tensor([[4.0, 0]] * 5), torch.tensor([0, 0, 0, 1, -100])
    assert fit_temperature(logits, target, torch.ones(5)) == pytest.approx(3.641, abs=1e-3)
    assert fit_temperature(logits / 1000, target, torch.ones(5)) == pytest.approx(3.641e-3, rel=1e-3)


@pytest.mark.parametrize("target", [[0, 0], [1, 1], [-100, -100]], ids=["all right", "all wrong", "no labels"])
def test_temperature_stays_in_bounds(target):
    assert 1e-4 <= fit_temperature(torch.tensor([[4.0, 0]] * 2), torch.tensor(target), torch.ones(2)) <= 1e3


def overconfident(count):
    logits = 2 * torch.randn(count, 5)
    return (3 * logits).log_softmax(1), torch.multinomial(logits.softmax(1), 1)


def test_a_temperature_fitted_in_chunks_is_the_same():
    log_p, target = overconfident(900)
    score = torch.ones(900, 1)
    chunks = list(zip(log_p.split(200), target.split(200), score.split(200), strict=True))
    assert fit_temperature_in_chunks(chunks.__iter__) == pytest.approx(fit_temperature(log_p, target, score), rel=1e-4)
    assert fit_temperature(log_p, target, score) == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("first_labels", ["none", "all right", "all wrong"])
def test_a_misleading_first_chunk_and_masked_classes_leave_the_temperature(first_labels):
    log_p, target = overconfident(900)
    misleading = {"none": torch.full((3,), -100), "all right": log_p[:3].argmax(1), "all wrong": log_p[:3].argmin(1)}
    target[:3, 0] = misleading[first_labels]
    score = torch.ones(900, 1)
    with_masked = nn.functional.pad(log_p, (0, 2), value=-torch.inf)
    chunks = list(zip(*(tensor.split([3, 897]) for tensor in (with_masked, target, score)), strict=True))
    assert fit_temperature_in_chunks(chunks.__iter__) == pytest.approx(fit_temperature(log_p, target, score), rel=1e-4)


@pytest.mark.parametrize("size", [1e-2, 1, 240])
def test_labels_without_a_mistake_leave_some_doubt(size):
    logits = torch.tensor([[size, 0.0]] * 12)
    temperature = fit_temperature(logits, torch.zeros(12, dtype=torch.int64), torch.ones(12))
    assert (logits / temperature).softmax(1)[0, 0] == pytest.approx(13 / 14, abs=1e-3)


def test_vector_scaling_undoes_a_class_bias():
    (log_p, target), calibration = overconfident(4000), VectorScaling(SimpleNamespace(counts=torch.ones(1, 5)))
    tilted, score = (log_p + torch.tensor([6.0, 0, 0, 0, 0])).log_softmax(1), torch.ones(4000, 1)
    calibration.scale.fill_(1 / fit_temperature(tilted, target, score))
    calibration.fit_classes(lambda: zip(tilted.split(1500), target.split(1500), score.split(1500), strict=True))
    assert calibration.rescale(tilted).exp().mean(0).tolist() == pytest.approx([0.2] * 5, abs=0.03)


def test_the_selector_uses_the_features():
    log_p, features = torch.tensor([0.6, 0.4]).log().expand(3000, 2), torch.randn(3000, 2)
    vqa_score, selector = (features[:, 0] > 0).float(), Selector(2, 2)
    selector.fit(lambda: zip(log_p.split(2000), features.split(2000), vqa_score.split(2000), strict=True))
    assert ((selector(log_p, features) > 0.5) == vqa_score).float().mean() > 0.9


def test_em_finds_a_shifted_prior():
    old, labels = torch.tensor([[0.8, 0.2, 0], [0.5, 0, 0.5]]), (torch.rand(5000) < 0.9).long()
    evidence = 2.0 * labels - 1 + torch.randn(5000)
    posterior = (torch.stack([-evidence, evidence], 1) + old[0, :2].log()).softmax(1)
    new = prior.estimate_prior([posterior, torch.empty(0, 2)], old)
    assert new.tolist() == [pytest.approx([0.1, 0.9, 0], abs=0.03), [0.5, 0, 0.5]]
    assert prior.estimate_prior([posterior[:2], torch.empty(0, 2)], old)[0, 0] > 0.7  # two questions say little


def test_unseen_answers_and_types_keep_their_probability():
    counts = torch.tensor([[3.0, 1, 0], [0, 0, 0]])
    old = prior.model_prior(torch.tensor([[1.0], [1 / 3]]).expand(2, 3), counts)
    ratio = prior.log_ratio(prior.uniform_prior(old), old, counts)
    assert ratio[0, 0] < 0 < ratio[0, 1] and ratio[0, 2] == 0 and not ratio[1].any()


def test_an_answer_that_was_hardly_seen_is_raised_less_than_its_frequency_says():
    counts = torch.tensor([[999.0, 1]])
    ratio = prior.log_ratio(torch.full((1, 2), 0.5), counts / 1000, counts).exp()
    torch.testing.assert_close(ratio, torch.tensor([[502 / 1001, 502 / 3]]))


def classifiers():
    return [nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Dropout(), nn.Linear(12, 4)) for _ in range(3)]


def test_outside_models_at_full_rank_are_their_mean():
    models, x = classifiers(), torch.randn(40, 6)
    ensemble = fastvqa.glen_ensemble(models, "3", [(x, torch.randint(4, (40,)))], rank=4, temperature=False)
    assert all(isinstance(model[3], nn.Linear) and model.training for model in models)
    torch.testing.assert_close(ensemble(x), torch.stack([model.eval()(x).softmax(1) for model in models]).mean(0))


def test_outside_models_come_back_calibrated():
    model = nn.Sequential(nn.Identity(), nn.Linear(5, 5, bias=False))
    nn.init.eye_(model[1].weight)
    log_p, target = overconfident(6000)
    val = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(log_p[:3000], target[:3000, 0]), 500)
    ensemble = fastvqa.glen_ensemble([model], "1", val)
    confidence, best = ensemble(log_p[3000:]).max(1)
    assert ensemble.rank == 5 and torch.equal(model[1].weight, torch.eye(5)) and len(ensemble.trials) == 5
    assert metrics.ece(confidence.numpy(), (best == target[3000:, 0]).numpy()) < 0.04


def test_a_wrong_layer_name_is_explained():
    with pytest.raises(fastvqa.InputError, match=r"'head' is not a linear layer.*'0', '3'"):
        fastvqa.glen_ensemble(classifiers(), "head", [])
