"""A small logistic model of whether an answer is right, from the answer's log-odds in each of a model's heads.

It has two stages:

1. A weighted sum of the inputs gives one number u, the ranking, which orders the answers. This is fitted on val's
   selection split alone, so that the rest of val can still test thresholds on that order.
2. The probability is `ceiling · sigmoid(a·u + b·sinh(u) + d)`, with a > 0 and b ≥ 0. That never changes the order, and
   so is fitted on all of val.

Where val is small, cross-validation's answers correct the second stage: see `CurveEvidence`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit
from torch import Tensor

from fastvqa.reliability.metrics import Floats

_MAX_LOG_ODDS = 1e4
_TINY = 1e-12
_MIN_WEIGHT = 0.01  # keeps the probability rising strictly with the ranking
_REVERSAL_PENALTY = 4.0  # the prior log-odds against a model that errs most where it is most confident

# The standard deviations of the weights' Gaussian priors.
_RANKING_STD = 0.5
_OFFSET_STD = 1.0
_INTERCEPT_STD = 3.0
_CURVE_STDS = np.array([1.0, 0.5, _INTERCEPT_STD])  # of a, b and d
_FIXED_STD = 1e-6  # for a weight that must stay at its prior mean


class CurveCorrection(NamedTuple):
    """A new ceiling for the second stage, and a rising line through its log-odds. It keeps the answers' order."""

    slope: float
    intercept: float
    ceiling: float

    def __call__(self, log_odds: Floats) -> Floats:
        """Return the corrected probabilities."""
        return self.ceiling * expit(self.slope * log_odds + self.intercept)


class CurveEvidence(NamedTuple):
    """Answers of other models that were fitted on much the same small val, and so share the errors of its luck."""

    log_odds: Floats  # [N], of each model's own second stage; NaN where that does not apply
    correct: Floats  # [N], 1 or 0

    def fit(self) -> CurveCorrection:
        """Return the correction that makes those log-odds true of these answers."""
        applies = ~np.isnan(self.log_odds)
        count = int(applies.sum())
        ceiling = _ceiling(count)
        fitted = _fit_logistic(
            np.c_[self.log_odds[applies], np.ones(count)],
            self.correct[applies],
            prior_mean=np.array([1.0, 0]),
            prior_std=np.array([1.0, _INTERCEPT_STD]),
            lower_bounds=[_MIN_WEIGHT],
            ceiling=ceiling,
        )
        slope, intercept = fitted.weights.tolist()
        return CurveCorrection(slope, intercept, ceiling)


def _ceiling(count: int) -> float:
    """Return the highest probability that so many answers can justify."""
    return 1 - 0.5 / (count + 2)


@dataclass(frozen=True)
class CorrectnessModel:
    """The fitted model. Its fields are keys of the stored formats."""

    ranking: Sequence[float]  # the first stage's weight for each input
    weights: Sequence[float]  # the second stage's a, b and d
    ceiling: float  # the highest probability that a val of this size can justify
    offsets: Sequence[float] = ()  # added to the ranking for each class that is given as the answer; may be empty

    def __call__(self, log_odds: Tensor, classes: Tensor | None = None) -> Tensor:
        """Return the probability [N] that each of the answers `classes` [N] is right, from its log-odds [N, H]."""
        ranking = _squash(log_odds) @ log_odds.new_tensor(self.ranking)
        if self.offsets and classes is not None:
            ranking = ranking + _look_up(self.offsets, classes).to(log_odds)
        return self.ceiling * (_curve_terms(ranking) @ log_odds.new_tensor(self.weights)).sigmoid()

    @classmethod
    def fit(
        cls,
        log_odds: Tensor,
        correct: Floats,
        is_selection: NDArray[np.bool_],
        importance: Floats | None = None,
        answers: sparse.csr_array | None = None,
    ) -> "CorrectnessModel":
        """Fit both stages.

        Args:
            log_odds: [N, H], each answer's log-odds against all other answers in each head.
            correct: [N], 1 where the answer was right, and 0 elsewhere.
            is_selection: [N], true for the questions of the selection split.
            importance: [N], the questions' weights in the second stage.
            answers: [N, C], the answers as `one_hot` gives them. If given, each class gets an offset.
        """
        inputs = _squash(log_odds).numpy()
        if answers is None:
            answers = sparse.csr_array((len(correct), 0))
        ranking, offsets = _fit_ranking(inputs[is_selection], answers[is_selection], correct[is_selection])
        ceiling = _ceiling(len(correct))
        terms = _curve_terms(torch.from_numpy(inputs @ ranking + answers @ offsets)).numpy()
        curve = _fit_logistic(
            terms,
            correct,
            prior_mean=np.array([1.0, 0, 0]),
            prior_std=_CURVE_STDS,
            lower_bounds=[_MIN_WEIGHT, 0],
            ceiling=ceiling,
            importance=importance,
        )
        return cls(ranking.tolist(), curve.weights.tolist(), ceiling, offsets.tolist())

    def corrected(self, correction: CurveCorrection) -> "CorrectnessModel":
        """Return the model with its second stage corrected."""
        weights = correction.slope * np.array(self.weights)
        weights[-1] += correction.intercept
        return replace(self, weights=weights.tolist(), ceiling=correction.ceiling)

    def fit_corrections(self, probability: Tensor, correct: Floats, answers: sparse.csr_array) -> list[float]:
        """Return what to add to the log-odds of each class, so that this model's `probability` [N] is true of it.

        The second stage has one curve for all classes, which mostly follows the common ones.
        """
        class_count = answers.shape[1]
        log_odds = self.logit(probability).numpy()[:, None]
        fitted = _fit_logistic(
            sparse.hstack([sparse.csr_array(log_odds), answers], format="csr"),
            correct,
            prior_mean=np.r_[1, np.zeros(class_count)],
            prior_std=np.r_[_FIXED_STD, np.full(class_count, _OFFSET_STD)],
            ceiling=self.ceiling,
        )
        return fitted.weights[1:].tolist()

    def with_corrections(self, probability: Tensor, classes: Tensor, corrections: Sequence[float]) -> Tensor:
        """Return `probability` [N] after `corrections`. They change the order, so no risk threshold applies to it."""
        return self.ceiling * (self.logit(probability) + _look_up(corrections, classes)).sigmoid()

    def logit(self, probability: Tensor) -> Tensor:
        """Invert `ceiling · sigmoid`."""
        return probability.clamp_min(_TINY).log() - (self.ceiling - probability).clamp_min(_TINY).log()


def one_hot(classes: NDArray[np.int64], count: int) -> sparse.csr_array:
    """Return a sparse one-hot matrix [N, count]. A class of `count` or more is a choice, and gets an empty row."""
    return sparse.eye_array(count + 1, count, format="csr")[classes.clip(max=count)]


def _look_up(values: Sequence[float], classes: Tensor) -> Tensor:
    """Return `values[classes]`. A class past the end is a choice of a multiple-choice question, and gets 0."""
    return classes.new_tensor([*values, 0], dtype=torch.float64)[classes.clamp_max(len(values))]


def _squash(log_odds: Tensor) -> Tensor:
    """Return the asinh of the log-odds, which tames the extreme ones."""
    return log_odds.clamp(-_MAX_LOG_ODDS, _MAX_LOG_ODDS).asinh()


def _curve_terms(ranking: Tensor) -> Tensor:
    """Return u, sinh(u) and 1 as [N, 3]. The sinh undoes `_squash`, so a calibrated softmax can stay as it is."""
    return torch.stack([ranking, ranking.sinh(), torch.ones_like(ranking)], 1)


class _Solution(NamedTuple):
    weights: Floats
    loss: float  # the negative log-posterior


def _fit_ranking(inputs: Floats, answers: sparse.csr_array, correct: Floats) -> tuple[Floats, Floats]:
    """Fit the first stage, and return the inputs' weights and the answers' offsets.

    The weights all have one sign. It is negative only if the model clearly errs most where it is most confident, as
    it can when the answers' prior is inverted.
    """
    input_count = inputs.shape[1]
    class_count = answers.shape[1]
    # The columns are the inputs, the one-hot answers and an intercept.
    prior_mean = np.r_[np.full(input_count, 1 / input_count), np.zeros(class_count), 0]
    prior_std = np.r_[np.full(input_count, _RANKING_STD), np.full(class_count, _OFFSET_STD), _INTERCEPT_STD]

    def fit_with_sign(sign: int) -> _Solution:
        blocks = [sign * inputs, answers, np.ones((len(inputs), 1))]
        columns = sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")
        return _fit_logistic(columns, correct, prior_mean, prior_std, lower_bounds=[_MIN_WEIGHT] * input_count)

    sign = 1
    solution = fit_with_sign(1)
    reversed_solution = fit_with_sign(-1)
    if reversed_solution.loss + _REVERSAL_PENALTY < solution.loss:
        sign = -1
        solution = reversed_solution
    ranking = sign * solution.weights[:input_count]
    offsets = solution.weights[input_count:-1]

    # Only the order matters here. Normalising keeps the ranking's sinh finite.
    norm = np.abs(ranking).sum()
    if class_count:
        norm += _OFFSET_STD
    return ranking / norm, offsets / norm


def _fit_logistic(
    inputs: Floats | sparse.csr_array,
    correct: Floats,
    prior_mean: Floats,
    prior_std: Floats,
    *,
    lower_bounds: Sequence[float] = (),
    ceiling: float = 1,
    importance: Floats | None = None,
) -> _Solution:
    """Return the most probable weights of `ceiling · sigmoid(inputs @ weights)`, under a Gaussian prior.

    `lower_bounds` apply to the first weights, and the others are free. `importance` weighs the rows.
    """
    from scipy.optimize import minimize  # slow to load, and answering does not need it

    if importance is None:
        importance = np.ones(len(correct))
    right_count = importance @ correct
    wrong_count = importance @ (1 - correct)
    target = np.where(correct > 0, (right_count + 1) / (right_count + 2), 1 / (wrong_count + 2))  # Platt's smoothing
    log_ceiling = np.log(ceiling)
    log_headroom = np.log(max(1 - ceiling, 1e-300))
    # The solver measures each weight in units of about its standard error, which conditions the problem well.
    units = 1 / np.sqrt((inputs * inputs).sum(0) / 4 + prior_std**-2.0)

    def loss_and_gradient(weights_in_units: Floats) -> tuple[float, Floats]:
        weights = weights_in_units * units
        logit = inputs @ weights
        prior_z = (weights - prior_mean) / prior_std
        log_sigmoid = -np.logaddexp(0, -logit)
        log_complement = -np.logaddexp(0, logit)  # log(1 - sigmoid)
        log_p_right = log_ceiling + log_sigmoid
        log_p_wrong = np.logaddexp(log_headroom, log_ceiling + log_complement)
        loss = prior_z @ prior_z / 2 - importance @ (target * log_p_right + (1 - target) * log_p_wrong)
        grad_logit = importance * (np.exp(log_p_right) - target) * np.exp(log_complement - log_p_wrong)
        return loss, (inputs.T @ grad_logit + prior_z / prior_std) * units

    free_count = len(units) - len(lower_bounds)
    bounds = [(bound / unit, None) for bound, unit in zip(lower_bounds, units, strict=False)]
    bounds += [(None, None)] * free_count
    start = np.r_[lower_bounds, np.zeros(free_count)] / units
    result = minimize(loss_and_gradient, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-12)
    return _Solution(result.x * units, float(result.fun))
