"""The Brier score, and how it chooses the factors of GLEN's last layers."""

import numpy as np
import pytest
import torch
from torch import nn

import fastvqa
from fastvqa.methods.glen import Factorisation, shrinkage
from fastvqa.reliability import metrics
from fastvqa.reliability.brier import brier_scores, first_near_best
from fastvqa.reliability.rank import candidate_ranks

WIDTH = 48


def test_brier_scores_by_hand():
    logits = torch.tensor([[0.5, 0.5, 0]] * 4).log()
    target = torch.tensor([[0, -100], [2, -100], [0, 1], [-100, -100]])
    score = torch.tensor([[1, 0], [1, 0], [0.9, 0.3], [0, 0]])
    assert brier_scores(logits, target, score).tolist() == pytest.approx([0.5, 1.5, 0.125, 1.5])


def test_a_preferred_candidate_wins_unless_it_is_clearly_worse():
    noise = np.resize([0.5, -0.5], 400)  # whose sum has a standard error of 10
    losses = {3: noise + 0.03, 2: noise + 0.02, 1: np.zeros(400)}
    assert first_near_best(losses, None) == 2
    assert first_near_best(losses, np.arange(400) % 2) == 3  # two groups show next to nothing


def test_shrinkage_lowers_every_singular_value_by_one_amount():
    values = torch.tensor([5.0, 3, 2, 0])
    for kept, expected in {1: [5, 3, 2, 0], 0.7: [4, 2, 1, 0], 0.3: [2.5, 0.5, 0, 0]}.items():
        assert (values * shrinkage(values, kept)).tolist() == pytest.approx(expected)


def test_both_factors_are_shrunk():
    layer = nn.Linear(3, 3)
    layer.weight.data = torch.diag(torch.tensor([4.0, 25, 9]))
    (head,) = Factorisation([layer]).heads(2, kept=0.7)
    torch.testing.assert_close(head.u @ head.v, torch.diag(torch.tensor([0.0, 16, 4])))


def test_the_candidate_ranks_end_with_the_full_one():
    assert candidate_ranks(1) == [1] and candidate_ranks(30)[-3:] == [20, 28, 30]


def ensemble_and_classifier(classes, true_rank, sharpness, questions=2000):
    """Fit an ensemble of one classifier, whose logits are the true ones times `sharpness`, plus a little noise.

    Return it, and its accuracy and ECE on new inputs, and the classifier's.
    """
    left, right = (torch.linalg.qr(torch.randn(size, true_rank)).Q for size in (classes, WIDTH))
    truth = 2 * (classes / true_rank) ** 0.5 * left @ right.T
    model = nn.Sequential(nn.Linear(WIDTH, classes, bias=False))
    model[0].weight.data = sharpness * truth + 0.002 * torch.randn(classes, WIDTH)
    x = torch.randn(questions + 4000, WIDTH)
    labels = torch.multinomial((x @ truth.T).softmax(1), 1)[:, 0]
    ensemble = fastvqa.glen_ensemble([model], "0", [(x[:questions], labels[:questions])], temperature=False)

    def figures(probabilities):
        confidence, best = probabilities.detach().max(1)
        correct = (best == labels[questions:]).numpy()
        return correct.mean(), metrics.ece(confidence.numpy(), correct)

    return ensemble, figures(ensemble(x[questions:])), figures(model(x[questions:]).softmax(1))


@pytest.mark.parametrize(("classes", "true_rank"), [(40, 6), (4, 4)], ids=["many answers", "few answers"])
def test_overconfidence_is_halved_at_the_true_rank_and_no_cost_in_accuracy(classes, true_rank):
    ensemble, (accuracy, ece), (dense_accuracy, dense_ece) = ensemble_and_classifier(classes, true_rank, sharpness=3)
    assert ensemble.rank == true_rank
    assert ece < dense_ece / 2 and accuracy > dense_accuracy - 0.005


def test_a_calibrated_layer_is_only_made_smaller():
    ensemble, figures, dense_figures = ensemble_and_classifier(40, 6, sharpness=1)
    assert ensemble.rank == 6 and figures == pytest.approx(dense_figures, abs=0.01)


@pytest.mark.parametrize(("true_rank", "questions"), [(40, 2000), (6, 200)], ids=["every rank counts", "small val"])
def test_a_calibrated_layer_stays_dense_where_no_lower_rank_is_shown_harmless(true_rank, questions):
    ensemble, _, _ = ensemble_and_classifier(40, true_rank, sharpness=1, questions=questions)
    assert ensemble.rank is None and isinstance(ensemble.heads[0], nn.Linear)
