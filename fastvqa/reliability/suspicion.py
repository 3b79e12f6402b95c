"""How strongly a model that never saw a question suspects that its label is wrong.

By Bayes' rule, the odds of a mistake are the prior odds, times the chance that a mistake would give this label, over
the chance that this label is the right one. So a rare answer that the model finds unlikely is less suspect than a
common one, and an answer that it could not have learnt is suspect only where it is sure of another.

Shapes: N questions, C answers in the vocabulary, A reference answers and K choices.
"""

import numpy as np
from torch import Tensor

from fastvqa.reliability.metrics import Floats, Outcomes
from fastvqa.reliability.multiple_choice import choice_counts, restrict_with_labels

_PRIOR_ODDS = 0.05  # that any one label is wrong
_NEW_TEXT_FRACTION = 0.25  # of the wrong labels, those that are no known answer, as typos are


def label_chances(log_p: Tensor, target: Tensor, choices: Tensor, answer_counts: Tensor) -> list[Tensor]:
    """Return the chance [N] that each label is right, and that a mistake would give it. Both are 0 if it is unknown.

    Args:
        log_p: [N, C], the model's log-probabilities.
        target: [N, A], the classes of the reference answers, the best first; negative where there is none.
        choices: [N, K], as `Vocabulary.choices` gives them.
        answer_counts: [C], how often training had each answer.
    """
    log_p, columns, _ = restrict_with_labels(log_p, target, target, choices)
    is_known = columns >= 0
    if_right = (log_p.gather(1, columns.clamp_min(0)).double().exp() * is_known).sum(1)

    weights = answer_counts.double().sqrt()  # mistakes favour common answers, but less than right labels do
    if_open = (weights / weights.sum())[target[:, 0].clamp_min(0)]
    offered = choice_counts(choices)
    if_mistaken = if_open.where(offered == 0, 1 / offered.clamp_min(1))
    return [if_right, if_mistaken * is_known.any(1)]


def suspicion(outcomes: Outcomes, if_right: Floats, if_mistaken: Floats) -> Floats:
    """Return [N], from 0 to 1, given the model's scored answers and the `label_chances` of the same questions."""
    assert outcomes.confidence is not None
    is_known = if_mistaken > 0
    if_unknown = np.where(outcomes.correct > 0, outcomes.confidence, 1 - outcomes.confidence)
    right = np.where(is_known, if_right, if_unknown)
    wrong = _PRIOR_ODDS * np.where(is_known, (1 - _NEW_TEXT_FRACTION) * if_mistaken, _NEW_TEXT_FRACTION)
    return wrong / (wrong + right)
