"""The risk guarantee of `--risk`: which risks a val supports, and what it would take to support the others.

The guarantee for a risk R: with probability at least 90% over the draw of val, the answers whose risk score passes R's
threshold lose at most R of their VQA score, on new questions from val's distribution. The fraction of questions that
pass is the coverage. `learn_then_test` finds the thresholds, and this module holds and explains them.

The unit of evidence is a group of related images, which is one observation however many questions it has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from fastvqa.reliability.metrics import Floats, Thresholds
from fastvqa.utils.errors import InputError

DELTA = 0.1  # the probability that a guarantee fails
NEVER = -1.0  # a risk score below every threshold, for a question that no guarantee covers
TESTED_RISKS = np.r_[1:100, 100:1000:5] / 1000  # a risk between two of them gets the threshold of the lower
SHOWN_RISKS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5)  # in reports
MAX_BET = 0.9  # in the betting test, the fraction of the evidence that one wholly wrong group may wipe out
MIN_OBSERVED_ANSWERS = 20  # behind an observed risk that is used for advice
_TOP_COVERAGE = 0.1  # val must be large enough to show the risk of so small a coverage, before the model is blamed


@dataclass(frozen=True)
class Guarantee:
    """The guarantee that val supports at one risk.

    Attributes:
        risk: The highest error rate allowed among the answers that pass.
        threshold: The lowest confidence that passes. None if val supports no threshold, so that nothing passes.
        coverage: The fraction of val's questions that pass.
        explanation: The guarantee, or the reason why there is none, in words for the user.
    """

    risk: float
    threshold: float | None
    coverage: float
    explanation: str

    def passes(self, confidence: Floats) -> NDArray[np.bool_]:
        """Return whether an answer with each of these confidences may be given under the guarantee.

        Args:
            confidence: [N], calibrated confidences.
        """
        threshold = math.inf if self.threshold is None else self.threshold
        return confidence >= threshold


@dataclass(frozen=True)
class RiskBound:
    """Every guarantee that one val supports. The fields are keys of the stored formats."""

    levels: Sequence[Sequence[float]]  # (risk, threshold, coverage) of each guarantee, by rising risk
    observed: Sequence[Sequence[float]]  # (risk, coverage) as seen on val, by rising risk; untested, so only for advice
    questions: int  # in val
    pictures: int  # groups in val
    picture_size: int  # questions in a large group
    testing_share: float  # the fraction of the groups that are in the risk-calibration split, which tests thresholds

    @property
    def lowest_risk(self) -> float:
        """The lowest risk that can be guaranteed, which is 1 if none can."""
        return self.levels[0][0]

    def guarantee(self, risk: float) -> Guarantee:
        """Return the guarantee with the widest coverage within `risk`, or one that passes nothing and says why."""
        if not 0 <= risk <= 1:
            raise InputError(f"risk must be a fraction from 0 to 1, such as 0.05, and not {risk}")
        supported = [level for level in self.levels if level[0] <= risk + 1e-12]
        if not supported:
            explanation = f"{self._describe_refusal(risk)} {self._advice(risk)}"
            return Guarantee(risk, threshold=None, coverage=0.0, explanation=explanation)
        _, threshold, coverage = supported[-1]
        explanation = (
            f"With {1 - DELTA:.0%} certainty, the answers that pass err at most {100 * risk:g}% of the time; "
            f"{coverage:.0%} of val's questions pass."
        )
        return Guarantee(risk, threshold, coverage, explanation)

    def thresholds(self, risk: float | None = None) -> Thresholds:
        """Return the threshold for `risk`, or by default for each risk that reports show."""
        return {str(guarantee.risk): guarantee.threshold for guarantee in self._guarantees(risk)}

    def summary(self, risk: float | None = None) -> dict[str, Any]:
        """Return the entry `risk` of metrics.json, for `risk` or by default for each risk that reports show."""
        entries = {}
        for guarantee in self._guarantees(risk):
            is_refused = guarantee.threshold is None
            entries[str(guarantee.risk)] = {
                "threshold": guarantee.threshold,
                "coverage": guarantee.coverage,
                "questions_needed": self.questions_needed(guarantee.risk) if is_refused else None,
                "needs_better_model": is_refused and self.needs_better_model(guarantee.risk),
                "explanation": guarantee.explanation,
            }
        return {"certainty": 1 - DELTA, "lowest": self.lowest_risk, "promises": entries}

    def _guarantees(self, risk: float | None) -> list[Guarantee]:
        if risk is None:
            return [self.guarantee(shown) for shown in SHOWN_RISKS]
        return [self.guarantee(risk)]

    def questions_needed(self, risk: float) -> int | None:
        """Estimate the size of a val that would support `risk`, if the model did as well there as on this one.

        Returns None if no risk observed on val is clearly below `risk`.
        """
        sizes = [
            self._size_to_confirm(risk, observed_risk, coverage)
            for observed_risk, coverage in self.observed
            if observed_risk < 0.95 * risk
        ]
        if not sizes:
            return None
        return max(min(sizes), _round_to_two_digits(1.5 * self.questions))  # this val's size was evidently too small

    def needs_better_model(self, risk: float) -> bool:
        """Return whether val shows, with 90% certainty, that even the most confident answers exceed `risk`."""
        if not self.observed or self.questions < MIN_OBSERVED_ANSWERS / _TOP_COVERAGE:
            return False
        error_rates, coverages = np.array(self.observed).T
        # The Clopper-Pearson lower bound on each error rate, with a group as one observation.
        observations = coverages * self.pictures
        wrong = np.maximum(error_rates * observations, 1e-9)
        right = (1 - error_rates) * observations
        lower_bounds = betaincinv(wrong, right + 1, DELTA)
        return bool((lower_bounds > risk).all())

    def _size_to_confirm(self, risk: float, observed_risk: float, coverage: float) -> int:
        """Estimate how many questions val needs for a threshold with this observed risk and coverage to pass."""
        # The best that val showed was partly luck. So allow for one more error, but at most half of the gap.
        one_more_error = 1 / (coverage * self.questions)
        expected_risk = observed_risk + min((risk - observed_risk) / 2, one_more_error)
        gap = risk - expected_risk
        variance = expected_risk * (1 - expected_risk) * math.sqrt(self.picture_size)
        # Bernstein's inequality has two terms: one for the largest loss of a group, and one for the variance.
        answers = math.log(4 / DELTA) * (self.picture_size / (MAX_BET * gap) + 2 * variance / gap**2)
        return _round_to_two_digits(answers / coverage / self.testing_share)

    def _size_if_flawless(self, risk: float) -> int:
        """Return how many questions val needs to support `risk` for a model that never errs."""
        tested_groups = math.log(DELTA) / math.log1p(-risk)  # solves (1 - risk) ** n = DELTA
        return _round_to_two_digits(tested_groups * self.questions / self.pictures / self.testing_share)

    def _describe_refusal(self, risk: float) -> str:
        """Say that val does not support `risk`, and what it does support."""
        size = f"{self.questions:,} questions"
        if self.pictures < self.questions:
            size += f" on {self.pictures:,} independent images"
        refusal = f"A val of {size} cannot support a risk of {risk:g}"
        if self.lowest_risk < 1:
            return f"{refusal}; the lowest that it supports is {self.lowest_risk:g}."
        return f"{refusal}, or any other."

    def _advice(self, risk: float) -> str:
        """Say what it would take to support `risk`: more labelled questions, a better model, or both."""
        if risk < TESTED_RISKS[0]:
            return f"No risk under {TESTED_RISKS[0]:g} is ever guaranteed."
        needed = self.questions_needed(risk)
        if needed:
            return f"That risk would take about {needed:,} labelled questions."

        flawless_size = self._size_if_flawless(risk)
        is_too_small = flawless_size > self.questions
        if self.needs_better_model(risk):
            advice = (
                f"Even the model's most confident answers erred {self.observed[0][0]:.0%} of the time. "
                "That risk would take a better model"
            )
            if is_too_small:
                advice += f", and at least {flawless_size:,} questions"
        else:
            advice = "Only more labelled questions can show whether this model meets that risk"
            if is_too_small:
                advice += f"; even a flawless one needs {flawless_size:,}"
        return f"{advice}."


def _round_to_two_digits(count: float) -> int:
    """Round an estimate to two significant digits, and then up to a whole number."""
    return math.ceil(float(f"{count:.2g}"))
