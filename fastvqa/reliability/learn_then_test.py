"""Finds the confidence thresholds that guarantee each risk, by Learn then Test (Angelopoulos et al. 2021).

An answer's loss is 1 minus its VQA score, and a threshold's risk is the mean loss of the answers that pass it.

Val's selection split proposes thresholds, from the strictest down. The rest of val, the risk-calibration split, tests
"this threshold's risk is above R" for each in that order, and stops at the first that it cannot reject. Because the
order is fixed beforehand, the many tests need no correction. The last threshold to pass is the one for R.

Questions about related images form a group. Their errors may depend on each other, so a group is one observation.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from fastvqa.data.groups import group_indices
from fastvqa.reliability.metrics import COSTS, Floats, Outcomes, Thresholds, best_threshold
from fastvqa.reliability.risk import DELTA, MAX_BET, MIN_OBSERVED_ANSWERS, TESTED_RISKS, RiskBound
from fastvqa.reliability.val_split import selection_mask


class _Start(NamedTuple):
    """Where one sequence of tests starts."""

    observations: float  # at the threshold that passes as many answers as this many large groups have
    max_percent: int  # but at no higher coverage than this
    delta_fraction: float  # its part of the allowed probability of failure


# A sequence that starts at too few answers fails for lack of evidence, and one that starts at too many fails for their
# errors. So several sequences start, at points that suit different risks.
_STARTS = (
    _Start(20, 100, 0.15),
    _Start(70, 70, 0.55),
    _Start(300, 100, 0.15),
    _Start(1200, 100, 0.075),
    _Start(math.inf, 100, 0.075),
)


def choose_thresholds(
    outcomes: Outcomes,
    selection_fraction: float,
    can_overfit: bool = False,
    delta: float = DELTA,
    overlapping_groups: Collection[str] = (),
) -> tuple[Thresholds, RiskBound]:
    """Choose all thresholds on val: those of the metric Φ (effective reliability), and those of the risk guarantee.

    Args:
        outcomes: Val's outcomes, with their confidence and risk score.
        selection_fraction: The fraction of val's groups that are in the selection split.
        can_overfit: Whether the confidence on the selection split is too optimistic for Φ to be tuned there.
        delta: The probability with which a guarantee may fail.
        overlapping_groups: Val's groups that the model was trained on, which must test nothing.

    Returns:
        Φ's threshold for each cost of a wrong answer, and the guarantees.
    """
    assert outcomes.confidence is not None and outcomes.risk_score is not None
    is_selection = selection_mask(outcomes.questions, selection_fraction)

    rows = ~is_selection if can_overfit else slice(None)
    phi = {str(cost): best_threshold(outcomes.confidence[rows], outcomes.score[rows], cost) for cost in COSTS}

    overlaps = outcomes.questions.group_names.is_in(overlapping_groups)
    bound = bound_risk(
        outcomes.risk_score,
        outcomes.score,
        groups=group_indices(outcomes.questions),
        is_selection=is_selection | overlaps,
        tested_fraction=1 - selection_fraction,
        delta=delta,
    )
    return phi, bound


def bound_risk(
    confidence: Floats,
    score: Floats,
    groups: NDArray[np.int64],
    is_selection: NDArray[np.bool_],
    tested_fraction: float,
    delta: float = DELTA,
    risks: Floats = TESTED_RISKS,
) -> RiskBound:
    """Propose thresholds on the selection split, test them on the other questions, and return those that pass.

    Args:
        confidence: [N], what the thresholds apply to.
        score: [N], the VQA score of each answer.
        groups: [N], the number of each question's group, counted from 0.
        is_selection: [N], true for the selection split. The other questions must not have influenced any answer, or
            the order of the confidences.
        tested_fraction: The fraction of groups that is meant to lie outside the selection split. It serves only for
            advice on the size of val.
        delta: The probability with which a guarantee may fail.
        risks: The risks to test, rising.
    """
    group_sizes = np.bincount(groups)
    large_group_size = int(np.quantile(group_sizes[groups], 0.9, method="higher"))
    observations = (~is_selection).sum() / large_group_size
    thresholds, budgets = _propose(confidence[is_selection], observations, delta)
    evidence = _Evidence(thresholds, confidence, 1 - score, groups, is_selection, large_group_size)
    chosen = _test_in_order(evidence, budgets, risks)

    answer_counts = evidence.sum_over_passing(np.ones(len(score)))
    losses = evidence.sum_over_passing(evidence.loss)
    coverages = (answer_counts / len(score)).tolist()

    levels = []
    previous = -1
    for risk, index in zip(risks, chosen, strict=True):
        if index > previous:  # otherwise a lower risk already has this threshold
            levels.append((float(risk), float(thresholds[index]), coverages[index]))
        previous = index
    levels.append((1.0, 0.0, coverages[-1]))  # a risk of 1 needs no evidence

    has_enough_answers = np.flatnonzero(answer_counts >= min(MIN_OBSERVED_ANSWERS, len(score)))
    observed = [(float(losses[index] / answer_counts[index]), coverages[index]) for index in has_enough_answers]
    return RiskBound(
        levels=levels,
        observed=_pareto_frontier(observed),
        questions=len(score),
        pictures=len(group_sizes),
        picture_size=large_group_size,
        testing_share=tested_fraction,
    )


def _propose(confidence: Floats, observations: float, delta: float) -> tuple[Floats, Floats]:
    """Return falling thresholds, one for each percent of coverage, and the part of `delta` that starts at each.

    `observations` is the size of the risk-calibration split, counted in large groups.
    """
    thresholds = np.quantile(confidence, np.arange(99, -1, -1) / 100, method="lower").clip(0, 1)
    # Lower them a little: equal confidences must pass together, though another batch may round them differently.
    thresholds = np.maximum(thresholds - 1e-4 * thresholds * (1 - thresholds) - 1e-12, 0)
    thresholds[thresholds == thresholds[-1]] = 0  # the last passes everything

    budgets = np.zeros(100)
    for start in _STARTS:
        percent = int(np.clip(100 * start.observations / max(1, observations), 1, start.max_percent))
        budgets[percent - 1] += start.delta_fraction * delta

    # Equal thresholds become one, with the sum of their budgets. The negation makes `unique` sort them falling.
    distinct, index = np.unique(-thresholds, return_inverse=True)
    return np.abs(distinct), np.bincount(index, weights=budgets).astype(np.float64)


class _Evidence:
    """What val's questions say about each of some falling thresholds. The arrays are as in `bound_risk`."""

    def __init__(
        self,
        thresholds: Floats,
        confidence: Floats,
        loss: Floats,
        groups: NDArray[np.int64],
        is_selection: NDArray[np.bool_],
        large_group_size: int,
    ) -> None:
        self.loss = loss
        self.groups = groups
        self.large_group_size = large_group_size
        self.threshold_count = len(thresholds)
        # For each question, the index of the first threshold that it passes; past the last if it passes none.
        self.first_passed = np.searchsorted(-thresholds, -confidence)
        self.group_is_tested = np.bincount(groups, weights=is_selection) == 0
        # With independent questions that are either right or wrong, the number of errors is binomial.
        self.is_binomial = np.bincount(groups).max() == 1 and bool(np.isin(loss, (0, 1)).all())
        self.tested_answers = self.sum_over_passing(~is_selection)
        self.tested_losses = self.sum_over_passing(loss * ~is_selection)

    def sum_over_passing(self, values: NDArray[Any]) -> Floats:
        """Return, for each threshold, the sum of `values` [N] over the questions that pass it."""
        newly_passing = np.bincount(self.first_passed, weights=values, minlength=self.threshold_count)
        return newly_passing.cumsum()[: self.threshold_count]

    def p_values(self, index: int, risks: Floats) -> Floats:
        """Return, for each of `risks`, a p-value for "the threshold at `index` has a higher risk than this"."""
        if not self.tested_answers[index]:
            return np.ones(len(risks))
        if self.is_binomial:
            return bdtr(self.tested_losses[index], int(self.tested_answers[index]), risks)  # the binomial CDF
        passes = self.first_passed <= index
        answers = np.bincount(self.groups, weights=passes)
        losses = np.bincount(self.groups, weights=passes * self.loss)
        return _betting_p_values(answers, losses, self.group_is_tested, self.large_group_size, risks)


def _test_in_order(evidence: _Evidence, budgets: Floats, risks: Floats) -> NDArray[np.int64]:
    """Return, for each of `risks`, the index of the last threshold that passed its test, or -1 if none did.

    A threshold is tested at the significance level of its own budget, plus the level of the test before it if that
    passed. A test that fails loses its level, so the probability of any false pass is at most the sum of the budgets.
    """
    chosen = np.full(len(risks), -1)
    significance = np.zeros(len(risks))
    for index, budget in enumerate(budgets):
        significance += budget
        if significance.any():
            has_passed = evidence.p_values(index, risks) <= significance
            significance[~has_passed] = 0
            chosen[significance > 0] = index
    return chosen


def _betting_p_values(
    answers: NDArray[Any], losses: NDArray[Any], is_tested: NDArray[np.bool_], large_group_size: int, risks: Floats
) -> Floats:
    """Return, for each of `risks`, a p-value for "the risk is higher", by betting (Waudby-Smith and Ramdas 2024).

    If it is higher, a group's gain, `risk · answers − loss`, has a negative mean. The wealth, which is the product of
    `1 + bet · gain` over the tested groups, then has a mean of at most 1, and by Markov's inequality its inverse is a
    p-value. Nothing is assumed about how the errors within a group depend on each other.

    Args:
        answers: For each group, how many of its answers pass the threshold.
        losses: For each group, the sum of those answers' losses.
        is_tested: For each group, whether it is in the risk-calibration split.
        large_group_size: A group is assumed to be able to bring at least this many errors.
        risks: The risks to test.
    """
    # The best bet depends on the variance of the total gain. That is guessed from the selection split, as the geometric
    # mean of what independent errors would give, and what errors shared by a whole group would.
    selection_answers = answers[~is_tested]
    size_ratio = is_tested.sum() / (~is_tested).sum()
    effective_answers = size_ratio * math.sqrt(selection_answers.sum() * np.square(selection_answers).sum())
    variance = risks * (1 - risks) * max(1, effective_answers)
    best_bet = np.sqrt(2 * math.log(2 / DELTA) / variance)
    max_answers = max(large_group_size, answers.max())
    bet = np.minimum(best_bet, MAX_BET / (max_answers * (1 - risks)))  # so that no group can wipe out the wealth

    # Groups with the same answers and loss are counted together. A complex number holds each pair, for `unique`.
    has_evidence = is_tested & (answers > 0)
    pairs, repeats = np.unique(answers[has_evidence] + 1j * losses[has_evidence].round(9), return_counts=True)
    gains = risks[:, None] * pairs.real - pairs.imag  # [risks, pairs]
    log_wealth = np.log1p(bet[:, None] * gains) @ repeats
    return np.exp(-np.maximum(log_wealth, 0))


def _pareto_frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the (risk, coverage) pairs that no other beats on both, by rising risk."""
    frontier: list[tuple[float, float]] = []
    for risk, coverage in sorted(points, key=lambda point: (point[0], -point[1])):
        if not frontier or coverage > frontier[-1][1]:
            frontier.append((risk, coverage))
    return frontier
