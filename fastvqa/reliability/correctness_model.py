"""A small logistic model of whether an answer is right.

It has two stages. The first weighs its inputs into one ranking, and is fitted on the fitting clusters alone, so that
the others can test thresholds. The second turns that ranking into a probability. It never changes the order, and so
may be fitted on all of val.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from fastvqa.reliability.metrics import Floats

_LARGEST_LOG_ODDS, _TINY = 1e4, 1e-12
_LEAST_WEIGHT = 0.01  # keeps the probability rising strictly with the ranking
_REVERSAL = 4.0  # the log of the odds against a model that errs most where it is surest
_RANKING_SPREAD = 0.5  # the standard deviations of the Gaussian priors
_OFFSET_SPREAD = 1.0
_FIXED = 1e-6  # that of a weight which must stay as it is
_SPREADS = np.array([1.0, 0.5, 3.0])


@dataclass(frozen=True)
class CorrectnessModel:
    """The fields are keys of the stored formats."""

    ranking: Sequence[float]  # the weight of each input
    weights: Sequence[float]  # of the ranking, of its sinh, and the intercept
    ceiling: float  # the most that a val of this size can justify
    offsets: Sequence[float] = ()  # what giving each class as the answer adds to the ranking; empty if nothing

    def __call__(self, log_odds: Tensor, classes: Tensor | None = None) -> Tensor:
        """The chance [N] that each answer is right, from its log-odds [N, H] against all others in each head."""
        offset = _of_each(self.offsets, classes).to(log_odds) if self.offsets and classes is not None else 0
        ranking = _squashed(log_odds) @ log_odds.new_tensor(self.ranking) + offset
        return self.ceiling * (_terms(ranking) @ log_odds.new_tensor(self.weights)).sigmoid()

    def fit_corrections(self, chance: Tensor, correct: Floats, answers: sparse.csr_array) -> list[float]:
        """What each class lacks in log-odds, by all of val. The one curve follows the commoner answers alone."""
        count, log_odds = answers.shape[1], self._log_odds(chance).numpy()[:, None]
        columns = sparse.hstack([sparse.csr_array(log_odds), answers], format="csr")
        prior_mean, spreads = np.r_[1, np.zeros(count)], np.r_[_FIXED, np.full(count, _OFFSET_SPREAD)]
        return _logistic(columns, correct, prior_mean, spreads, [], self.ceiling)[0][1:].tolist()

    def with_corrections(self, chance: Tensor, classes: Tensor, corrections: Sequence[float]) -> Tensor:
        """This changes the order, and so no threshold of risk may apply to it."""
        return self.ceiling * (self._log_odds(chance) + _of_each(corrections, classes)).sigmoid()

    def _log_odds(self, chance: Tensor) -> Tensor:
        return chance.clamp_min(_TINY).log() - (self.ceiling - chance).clamp_min(_TINY).log()

    @classmethod
    def fit(
        cls,
        log_odds: Tensor,
        correct: Floats,
        fitting: NDArray[np.bool_],
        importance: Floats | None = None,
        answers: sparse.csr_array | None = None,
    ) -> "CorrectnessModel":
        """`importance` weighs the questions in the second stage. With one-hot `answers`, each class gets an offset."""
        inputs = _squashed(log_odds).numpy()
        answers = sparse.csr_array((len(correct), 0)) if answers is None else answers
        ranking, offsets = _fit_ranking(inputs[fitting], answers[fitting], correct[fitting])
        ceiling = 1 - 0.5 / (len(correct) + 2)
        terms = _terms(torch.from_numpy(inputs @ ranking + answers @ offsets)).numpy()
        prior_mean = np.array([1.0, 0, 0])
        weights, _ = _logistic(terms, correct, prior_mean, _SPREADS, [_LEAST_WEIGHT, 0], ceiling, importance)
        return cls(ranking.tolist(), weights.tolist(), ceiling, offsets.tolist())


def one_hot(classes: NDArray[np.int64], count: int) -> sparse.csr_array:
    """A row is empty where its class is past `count`."""
    return sparse.eye_array(count + 1, count, format="csr")[classes.clip(max=count)]


def _of_each(values: Sequence[float], classes: Tensor) -> Tensor:
    """The column of a choice lies past the classes, and gets 0."""
    return classes.new_tensor([*values, 0], dtype=torch.float64)[classes.clamp_max(len(values))]


def _fit_ranking(inputs: Floats, answers: sparse.csr_array, correct: Floats) -> tuple[Floats, Floats]:
    """The inputs' weights, all of one sign, and the answers' offsets. An inverted prior can turn that sign around."""
    heads, classes = inputs.shape[1], answers.shape[1]
    prior_mean = np.r_[np.full(heads, 1 / heads), np.zeros(classes), 0]
    spreads = np.r_[np.full(heads, _RANKING_SPREAD), np.full(classes, _OFFSET_SPREAD), _SPREADS[-1]]

    def fit(sign: int) -> tuple[Floats, Floats, float]:
        blocks = sign * inputs, answers, np.ones((len(inputs), 1))
        columns = sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")
        weights, loss = _logistic(columns, correct, prior_mean, spreads, [_LEAST_WEIGHT] * heads)
        return sign * weights[:heads], weights[heads:-1], loss + (_REVERSAL if sign < 0 else 0)

    ranking, offsets, _ = min(fit(1), fit(-1), key=lambda solution: solution[2])
    size = np.abs(ranking).sum() + (_OFFSET_SPREAD if classes else 0)  # keeps the ranking's sinh finite
    return ranking / size, offsets / size


def _squashed(log_odds: Tensor) -> Tensor:
    return log_odds.clamp(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS).asinh()


def _terms(ranking: Tensor) -> Tensor:
    """The sinh undoes the asinh, so that a softmax that is already calibrated can stay as it is."""
    return torch.stack([ranking, ranking.sinh(), torch.ones_like(ranking)], 1)


def _logistic(
    inputs: Floats | sparse.csr_array,
    correct: Floats,
    prior_mean: Floats,
    spreads: Floats,
    least: Sequence[float],
    ceiling: float = 1,
    importance: Floats | None = None,
) -> tuple[Floats, float]:
    """The likeliest weights of `ceiling · sigmoid(inputs @ weights)`, and their loss.

    The first weights have a `least` value, and the others are free.
    """
    from scipy.optimize import minimize  # slow to load, and answering does not need it

    importance = np.ones(len(correct)) if importance is None else importance
    right, wrong = importance @ correct, importance @ (1 - correct)
    target = np.where(correct > 0, (right + 1) / (right + 2), 1 / (wrong + 2))  # Platt's smoothing
    log_ceiling, log_slack = np.log(ceiling), np.log(max(1 - ceiling, 1e-300))
    scale = 1 / np.sqrt((inputs * inputs).sum(0) / 4 + spreads**-2.0)  # about each weight's standard error

    def loss_and_gradient(steps: Floats) -> tuple[float, Floats]:
        weights = steps * scale
        logit, offset = inputs @ weights, (weights - prior_mean) / spreads
        log_rise, log_fall = -np.logaddexp(0, -logit), -np.logaddexp(0, logit)
        log_right, log_wrong = log_ceiling + log_rise, np.logaddexp(log_slack, log_ceiling + log_fall)
        loss = offset @ offset / 2 - importance @ (target * log_right + (1 - target) * log_wrong)
        grad_logit = importance * (np.exp(log_right) - target) * np.exp(log_fall - log_wrong)
        return loss, (inputs.T @ grad_logit + offset / spreads) * scale

    free = len(scale) - len(least)
    bounds = [(value / unit, None) for value, unit in zip(least, scale, strict=False)] + [(None, None)] * free
    start = np.r_[least, np.zeros(free)] / scale
    solution = minimize(loss_and_gradient, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-12)
    return solution.x * scale, float(solution.fun)
