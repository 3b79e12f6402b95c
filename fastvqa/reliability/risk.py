"""The promise of `--risk`: thresholds tested in a fixed order (Learn then Test, Angelopoulos et al. 2021).

For each risk R, with probability at least 90% over the draw of val, the answers that pass R's threshold lose at most R
of their VQA score. The fitting pictures propose the thresholds, and the others test them. Here a "picture" stands for
its whole cluster, and is one observation however many questions it has.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, betaincinv

from fastvqa.data.groups import group_indices, group_of
from fastvqa.reliability.metrics import COSTS, Floats, Outcomes, Thresholds, best_threshold
from fastvqa.reliability.val_split import selection_mask
from fastvqa.utils.errors import InputError

DELTA = 0.1  # the chance that a promise is broken
NEVER = -1.0  # the confidence under which no threshold passes an answer
SHOWN_RISKS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5)
_RISKS = np.r_[1:100, 100:1000:5] / 1000  # those tested; a risk between two gets the threshold of the lower
# A sequence of tests starts at so many large pictures' worth of answers, at most at this percent of coverage, and
# with this share of DELTA.
_STARTS = ((20, 100, 0.15), (70, 70, 0.55), (300, 100, 0.15), (1200, 100, 0.075), (math.inf, 100, 0.075))
_LARGEST_BET = 0.9  # the share of the evidence that one wholly wrong picture may wipe out
_FEWEST_ANSWERS = 20  # behind an observed risk that is quoted as advice
_MOST_CONFIDENT = 0.1  # val must show the risk of so small a coverage before the model is blamed


@dataclass(frozen=True)
class Guarantee:
    """What val supports at one risk."""

    risk: float
    threshold: float | None  # None if val supports no threshold, so that nothing is answered
    coverage: float  # the share of val's questions that pass
    explanation: str

    def passes(self, confidence: Floats) -> NDArray[np.bool_]:
        return confidence >= (math.inf if self.threshold is None else self.threshold)


@dataclass(frozen=True)
class RiskBound:
    """Every promise that one val supports. The fields are keys of the stored formats."""

    levels: Sequence[Sequence[float]]  # risk, threshold and coverage, by rising risk
    observed: Sequence[Sequence[float]]  # the risk seen on val, and its coverage: for advice alone
    questions: int
    pictures: int
    picture_size: int  # questions on a large picture
    testing_share: float

    @property
    def lowest_risk(self) -> float:
        return self.levels[0][0]

    def guarantee(self, risk: float) -> Guarantee:
        if not 0 <= risk <= 1:
            raise InputError(f"risk is a share from 0 to 1, such as 0.05, and not {risk}")
        supported = [level for level in self.levels if level[0] <= risk + 1e-12]
        if not supported:
            return Guarantee(risk, None, 0.0, self._why_not(risk))
        _, threshold, coverage = supported[-1]
        explanation = (
            f"With {1 - DELTA:.0%} certainty, the answers that pass err at most {100 * risk:g}% of the time; "
            f"{coverage:.0%} of val's questions pass."
        )
        return Guarantee(risk, threshold, coverage, explanation)

    def questions_needed(self, risk: float) -> int | None:
        """Roughly the size of a val that would support `risk`, if it fared as this one did; None if none would."""
        sizes = [self._size(risk, seen, coverage) for seen, coverage in self.observed if seen < 0.95 * risk]
        return max(min(sizes), _two_digits(1.5 * self.questions)) if sizes else None

    def needs_better_model(self, risk: float) -> bool:
        """Whether val shows, with 90% certainty, that even the most confident answers err more often than `risk`."""
        if not self.observed or self.questions < _FEWEST_ANSWERS / _MOST_CONFIDENT:
            return False
        errors, coverages = np.array(self.observed).T
        observations = coverages * self.pictures
        # Clopper and Pearson's lower bound, with each picture as one observation.
        lowest = betaincinv(np.maximum(errors * observations, 1e-9), (1 - errors) * observations + 1, DELTA)
        return bool((lowest > risk).all())

    def _size(self, risk: float, seen: float, coverage: float) -> int:
        # The best that val showed was partly luck, so one more error is allowed for, up to half of the room.
        seen += min((risk - seen) / 2, 1 / (coverage * self.questions))
        # Bernstein's two terms: one for the largest loss of a picture, and one for the variance.
        gap, variance = risk - seen, seen * (1 - seen) * math.sqrt(self.picture_size)
        answers = math.log(4 / DELTA) * (self.picture_size / (_LARGEST_BET * gap) + 2 * variance / gap**2)
        return _two_digits(answers / coverage / self.testing_share)

    def _fewest(self, risk: float) -> int:
        """What even a flawless model would take."""
        return _two_digits(math.log(DELTA) / math.log1p(-risk) * self.questions / self.pictures / self.testing_share)

    def _why_not(self, risk: float) -> str:
        pictures = f" on {self.pictures:,} pictures" if self.pictures < self.questions else ""
        text = f"A val of {self.questions:,} questions{pictures} cannot support a risk of {risk:g}"
        text += f"; the lowest that it supports is {self.lowest_risk:g}." if self.lowest_risk < 1 else ", or any other."
        if risk < _RISKS[0]:
            return f"{text} No risk under {_RISKS[0]:g} is ever promised."
        if needed := self.questions_needed(risk):
            return f"{text} That risk would take about {needed:,} labelled questions."
        fewest = self._fewest(risk)
        if not self.needs_better_model(risk):
            more = f"; even a flawless one needs {fewest:,}" if fewest > self.questions else ""
            return f"{text} Only more labelled questions can show whether this model meets that risk{more}."
        more = f", and at least {fewest:,} questions" if fewest > self.questions else ""
        text += f" Even its most confident answers erred {self.observed[0][0]:.0%} of the time."
        return f"{text} That risk would take a better model{more}."

    def thresholds(self, risk: float | None = None) -> Thresholds:
        """For the one `risk`, or else for those that reports show."""
        return {str(promise.risk): promise.threshold for promise in self._promises(risk)}

    def _promises(self, risk: float | None) -> list[Guarantee]:
        return [self.guarantee(each) for each in (SHOWN_RISKS if risk is None else [risk])]

    def summary(self, risk: float | None = None) -> dict[str, Any]:
        """Its entry in metrics.json."""
        promises = {
            str(promise.risk): {
                "threshold": promise.threshold,
                "coverage": promise.coverage,
                "questions_needed": self.questions_needed(promise.risk) if promise.threshold is None else None,
                "needs_better_model": promise.threshold is None and self.needs_better_model(promise.risk),
                "explanation": promise.explanation,
            }
            for promise in self._promises(risk)
        }
        return {"certainty": 1 - DELTA, "lowest": self.lowest_risk, "promises": promises}


def _two_digits(count: float) -> int:
    return math.ceil(float(f"{count:.2g}"))


def choose_thresholds(
    outcomes: Outcomes,
    selection_fraction: float,
    can_overfit: bool = False,
    delta: float = DELTA,
    overlapping_groups: Collection[str] = (),
) -> tuple[Thresholds, RiskBound]:
    """Φ's threshold for each cost, and the promises of risk, which no cluster among the `overlapping_groups` supports."""
    assert outcomes.confidence is not None and outcomes.risk_score is not None
    fitting, clusters = selection_mask(outcomes.questions, selection_fraction), group_indices(outcomes.questions)
    rows = ~fitting if can_overfit else slice(None)
    phi = {str(cost): best_threshold(outcomes.confidence[rows], outcomes.score[rows], cost) for cost in COSTS}
    fitting |= [group_of(question) in overlapping_groups for question in outcomes.questions]
    return phi, bound_risk(outcomes.risk_score, outcomes.score, clusters, fitting, 1 - selection_fraction, delta)


def bound_risk(
    confidence: Floats,
    score: Floats,
    picture: NDArray[np.int64],
    fitting: NDArray[np.bool_],
    testing_share: float,
    delta: float = DELTA,
    risks: Floats = _RISKS,
) -> RiskBound:
    """Tests thresholds on the questions outside `fitting`, which must not have shaped any answer or their order.

    `picture` numbers each question's picture from 0. `testing_share` is that of the pictures outside `fitting`.
    """
    loss, sizes = 1 - score, np.bincount(picture)
    picture_size = int(np.quantile(sizes[picture], 0.9, method="higher"))
    is_binomial = sizes.max() == 1 and bool(np.isin(loss, (0, 1)).all())
    is_testing = np.bincount(picture, weights=fitting) == 0
    thresholds, budgets = _candidates(confidence[fitting], (~fitting).sum() / picture_size, delta)
    first_passed = np.searchsorted(-thresholds, -confidence)  # for each question; past the last if it passes none

    def passing_totals(values: NDArray[Any]) -> Floats:
        return np.bincount(first_passed, weights=values, minlength=len(thresholds)).cumsum()[: len(thresholds)]

    all_answers, all_losses = passing_totals(np.ones(len(loss))), passing_totals(loss)
    tested_answers, tested_losses = passing_totals(~fitting), passing_totals(loss * ~fitting)

    def p_values(index: int) -> Floats:
        if not tested_answers[index]:
            return np.ones(len(risks))
        if is_binomial:
            return bdtr(tested_losses[index], int(tested_answers[index]), risks)
        passing = first_passed <= index
        answers, losses = np.bincount(picture, weights=passing), np.bincount(picture, weights=passing * loss)
        return _betting_p_values(answers, losses, is_testing, picture_size, risks)

    chosen = np.full(len(risks), -1)
    level = np.zeros(len(risks))  # a passed test hands its share of `delta` to the next, and a failed one loses it
    for index, budget in enumerate(budgets):
        level += budget
        if level.any():
            level *= p_values(index) <= level
            chosen[level > 0] = index

    coverages = (all_answers / len(loss)).tolist()
    quotable = np.flatnonzero(all_answers >= min(_FEWEST_ANSWERS, len(loss)))
    observed = [(float(all_losses[index] / all_answers[index]), coverages[index]) for index in quotable]
    levels = [
        (float(risk), float(thresholds[index]), coverages[index])
        for risk, index, previous in zip(risks, chosen, np.r_[-1, chosen[:-1]], strict=True)
        if index > previous
    ]
    levels.append((1.0, 0.0, coverages[-1]))
    return RiskBound(levels, _frontier(observed), len(loss), len(sizes), picture_size, testing_share)


def _candidates(confidence: Floats, observations: float, delta: float) -> tuple[Floats, Floats]:
    """Falling thresholds, one for each percent of coverage, and the share of `delta` that enters at each.

    A sequence that starts at too few answers fails for want of evidence, and one that starts at too many fails for
    their errors. So several start, at numbers of `observations` that suit different risks.
    """
    thresholds = np.quantile(confidence, np.arange(99, -1, -1) / 100, method="lower").clip(0, 1)
    # Equal confidences must pass together, though another batch may round them differently.
    thresholds = np.maximum(thresholds - 1e-4 * thresholds * (1 - thresholds) - 1e-12, 0)
    thresholds[thresholds == thresholds[-1]] = 0  # the last passes everything
    budgets = np.zeros(100)
    for needed, latest, share in _STARTS:
        budgets[int(np.clip(100 * needed / max(1, observations), 1, latest)) - 1] += share * delta
    distinct, index = np.unique(-thresholds, return_inverse=True)
    return np.abs(distinct), np.bincount(index, weights=budgets).astype(np.float64)


def _betting_p_values(
    answers: NDArray[Any], losses: NDArray[Any], is_testing: NDArray[np.bool_], picture_size: int, risks: Floats
) -> Floats:
    """For each of `risks`, a p-value for "the risk is higher", from each picture's passing answers and their loss.

    If it is higher, `risk · answers − loss` has a negative mean. The product over pictures of `1 + bet · that` then has
    a mean of at most 1, and Markov's inequality makes its inverse a p-value (Waudby-Smith and Ramdas 2024). Nothing is
    assumed of how the errors within a picture depend on each other.
    """
    most_answers = max(picture_size, answers.max())
    # The best bet depends on the variance, guessed halfway between independent errors and wholly shared ones.
    fitted, scale = answers[~is_testing], is_testing.sum() / (~is_testing).sum()
    variance = risks * (1 - risks) * max(1, scale * math.sqrt(fitted.sum() * np.square(fitted).sum()))
    bet = np.minimum(np.sqrt(2 * math.log(2 / DELTA) / variance), _LARGEST_BET / (most_answers * (1 - risks)))
    # Pictures that fared alike are counted together, with each pair held as one complex number.
    tested = is_testing & (answers > 0)
    pairs, repeats = np.unique(answers[tested] + 1j * losses[tested].round(9), return_counts=True)
    log_evidence = np.log1p(bet[:, None] * (risks[:, None] * pairs.real - pairs.imag)) @ repeats
    return np.exp(-np.maximum(log_evidence, 0))


def _frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The pairs of risk and coverage that no other beats on both, by rising risk."""
    frontier: list[tuple[float, float]] = []
    for risk, coverage in sorted(points, key=lambda point: (point[0], -point[1])):
        if not frontier or coverage > frontier[-1][1]:
            frontier.append((risk, coverage))
    return frontier
