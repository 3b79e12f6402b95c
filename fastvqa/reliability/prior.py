"""Prior correction: moves a model's answers from the prior that it learnt for each question type to another prior.

A prior is a tensor [T, C], with a distribution over the C answers for each of T question types. `counts` [T, C] says
how often each type had each answer in training.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

PRIORS = ("train", "uniform", "estimate")  # the values of `--prior`

# Pseudo-counts, in questions.
_SMOOTHING = 10.0  # of the training frequencies, in the model's own prior
_RATIO_FLOOR = 2.0  # of each answer, in both priors of a ratio, so that a rare one is not multiplied without bound
_SHRINKAGE = 20.0  # of the old prior, in an estimated one

_MAX_ITERATIONS = 500
_TOLERANCE = 1e-6


def model_prior(totals: Tensor, counts: Tensor) -> Tensor:
    """Return the prior that the model acts on: its mean prediction for each type, smoothed towards training's.

    This is not the training frequency, of which a debiased model has little left. An answer that a type never had in
    training gets 0. `totals` [T, C] holds the sum of the probabilities that the model predicted for each type on val.
    """
    frequency = counts / counts.sum(1, keepdim=True).clamp_min(1)
    smoothed = (_SMOOTHING * frequency + totals) * (counts > 0)
    return smoothed / smoothed.sum(1, keepdim=True).clamp_min(1e-30)


def uniform_prior(old: Tensor) -> Tensor:
    """Return the prior that is uniform over the answers that each type has under `old`."""
    is_possible = old > 0
    return is_possible / is_possible.sum(1, keepdim=True).clamp_min(1)


def estimate_prior(probabilities: Sequence[Tensor], old: Tensor) -> Tensor:
    """Estimate the prior of unlabelled questions from the model's predictions. A type with no question keeps `old`.

    Args:
        probabilities: For each type t, the predictions for its questions, in the columns where `old[t]` is positive.
        old: The prior that the model acts on.
    """
    new = old.clone()
    for question_type, predicted in enumerate(probabilities):
        if predicted.numel():
            is_possible = old[question_type] > 0
            estimate = _expectation_maximisation(predicted.double(), old[question_type, is_possible].double())
            new[question_type, is_possible] = estimate.to(new.dtype)
    return new


def _expectation_maximisation(predicted: Tensor, old: Tensor) -> Tensor:
    """Return one type's prior [A], from predictions [N, A] that were made under `old` (Saerens et al. 2002)."""
    likelihood = predicted.clamp_min(1e-30) / old
    prior = old
    for _ in range(_MAX_ITERATIONS):
        previous = prior
        expected_counts = prior * (likelihood.T @ (1 / (likelihood @ prior)))
        prior = (expected_counts + _SHRINKAGE * old) / (len(predicted) + _SHRINKAGE)
        if (prior - previous).abs().max() < _TOLERANCE:
            break
    return prior


def log_ratio(new: Tensor, old: Tensor, counts: Tensor) -> Tensor:
    """Return what to add to each type's log-probabilities [T, C], to move them from the `old` prior to the `new`.

    It is 0 for an answer that the type never had in training.
    """
    floor = _RATIO_FLOOR / counts.sum(1, keepdim=True).clamp_min(1)
    return torch.where(old > 0, (new + floor).log() - (old + floor).log(), 0)


def carry_confidence(confidence: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Estimate the confidence once prior correction has moved the largest probability from `before` to `after`.

    No label shows how often corrected answers are right, so calibration is assumed to do to `after` what it did to
    `before`. Where it lowered the probability, it lowers this one by the same factor. Where it raised the probability,
    it shrinks the distance to 1 by the same factor.
    """
    lowered = after * confidence / before
    raised = 1 - (1 - after) * (1 - confidence) / (1 - before).clamp_min(1e-12)
    return torch.where(confidence <= before, lowered, raised).clip(0, 1)
