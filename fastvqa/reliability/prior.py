"""Prior correction: moves a model's answers from the training prior of each question type to another."""

from collections.abc import Sequence

import torch
from torch import Tensor

PRIORS = ("train", "uniform", "estimate")
_SMOOTHING = 10.0  # questions' worth of training frequencies in the model's own prior
_RARE = 2.0  # training answers added to both priors, so that one which was hardly seen is not multiplied without bound
_SHRINKAGE = 20.0  # questions' worth of the old prior in an estimate


def model_prior(totals: Tensor, counts: Tensor) -> Tensor:
    """[G, C]: the mean prediction for each type on val, and zero for answers that the type never had in training.

    `totals` [G, C] sums each type's predicted probabilities.
    This, not the training frequency, is the prior that the model acts on: a debiased model has little of it left.
    """
    frequency = counts / counts.sum(1, keepdim=True).clamp_min(1)
    total = (_SMOOTHING * frequency + totals) * (counts > 0)
    return total / total.sum(1, keepdim=True).clamp_min(1e-30)


def log_ratio(new: Tensor, old: Tensor, counts: Tensor) -> Tensor:
    """What to add to log-probabilities. Answers and types that training never saw stay as they are."""
    floor = _RARE / counts.sum(1, keepdim=True).clamp_min(1)
    return torch.where(old > 0, (new + floor).log() - (old + floor).log(), 0)


def uniform_prior(old: Tensor) -> Tensor:
    return (old > 0) / (old > 0).sum(1, keepdim=True).clamp_min(1)


def carry_confidence(confidence: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """An estimate of the confidence once a correction has moved the largest probability from `before` to `after`.

    No label says how often corrected answers are right. So where calibration lowered the probability, it is lowered by
    the same factor, and where calibration shrank the doubt, that shrinks by the same factor.
    """
    lowered = after * confidence / before
    raised = 1 - (1 - after) * (1 - confidence) / (1 - before).clamp_min(1e-12)
    return torch.where(confidence <= before, lowered, raised).clip(0, 1)


def estimate_prior(probabilities: Sequence[Tensor], old: Tensor) -> Tensor:
    """Each type's prior on unlabelled questions, by expectation–maximisation (Saerens et al. 2002).

    `probabilities[g]` [N, K] holds the predictions for type g, in the columns where `old[g]` is positive.
    """
    new = old.clone()
    for group, predicted in enumerate(probabilities):
        known = old[group] > 0
        if not predicted.numel():
            continue
        start = prior = old[group, known].double()
        likelihood = predicted.double().clamp_min(1e-30) / start
        for _ in range(500):
            expected = prior * (likelihood.T @ (1 / (likelihood @ prior)))
            previous, prior = prior, (expected + _SHRINKAGE * start) / (len(predicted) + _SHRINKAGE)
            if (prior - previous).abs().max() < 1e-6:
                break
        new[group, known] = prior.to(new.dtype)
    return new
