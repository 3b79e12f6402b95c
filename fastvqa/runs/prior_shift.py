"""Prior correction, as `--prior` asks: shifts a model's answers towards another distribution of answers.

A prior is the probability of each answer for each question type, such as "how many". Shapes: T question types, and C
answers in the vocabulary.
"""

import torch
from torch import Tensor

from fastvqa.data.collator import Collator
from fastvqa.reliability.prior import estimate_prior, log_ratio, uniform_prior
from fastvqa.reliability.scorer import Scorer
from fastvqa.runs.inference import encoded_batches


@torch.no_grad()
def prior_shift(scorer: Scorer, prior: str, collator: Collator) -> Tensor | None:
    """Return what to add to the log-probabilities of each question type [T, C], or None if nothing is to be added.

    Args:
        scorer: The calibrated model, which knows the prior that it acts on.
        prior: "train" keeps that prior, "uniform" removes it, and "estimate" takes the prior of the questions at hand.
        collator: Those questions, which need no labels.
    """
    if prior == "train":
        return None
    if prior == "uniform":
        return log_ratio(uniform_prior(scorer.prior), scorer.prior, scorer.model.counts)
    return log_ratio(_estimated_prior(scorer, collator), scorer.prior, scorer.model.counts)


def _estimated_prior(scorer: Scorer, collator: Collator) -> Tensor:
    """Estimate the prior [T, C] of the collator's questions from the model's probabilities for them."""
    old_prior = scorer.prior.cpu()
    is_possible = old_prior > 0
    # For each question type, the probabilities that its questions give to its possible answers, batch by batch.
    # The empty first piece gives the right shape to a type that has no questions.
    pieces = [[torch.empty(0, int(answers.sum()))] for answers in is_possible]
    for batch in encoded_batches(scorer.model, collator, shared=False):
        probabilities = scorer.log_probabilities(batch.features).exp().cpu()
        question_types = batch.inputs.group.cpu()
        for question_type in question_types.unique().tolist():
            of_this_type = probabilities[question_types == question_type]
            pieces[question_type].append(of_this_type[:, is_possible[question_type]])
    by_type = [torch.cat(type_pieces) for type_pieces in pieces]
    return estimate_prior(by_type, old_prior).to(scorer.prior.device)
