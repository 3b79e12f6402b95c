"""Metrics of accuracy, calibration and selective prediction. Every figure is a fraction, computed in float64.

`metrics.json` has these keys for each split, under `splits`. An answer is *correct* if it is a most frequent reference.
Where only some answers are given, their fraction is the *coverage*, and 1 minus their accuracy is the *risk*.

- `accuracy`: by VQA's rule, an answer scores `min(1, matches/3)`, averaged over leaving out each annotator in turn.
  With fewer than four references, any match scores 1.
- `accuracy_interval`: the two ends of a 95% interval for the accuracy on new groups of images, after Korn and Graubard.
  It can be too narrow where a few groups hold nearly all the errors.
- `accuracy_shuffled_pictures`: the accuracy when each question is asked of another image. A model "uses the images" if
  this costs over a quarter of its accuracy, and over two standard errors. If only the first holds, there are too few
  questions to tell. It is null for a model without images, and absent for a split with only one image.
- `accuracy_rare`: the accuracy where the right answer was rarer in training than the mean answer to that type of
  question.
- `mean_confidence`: the fraction of its answers that the model expects to be correct.
- `ece`, the expected calibration error (ECE): the mean gap between confidence and correctness, over 15 bins of equal
  width. `ece_equal_mass` uses bins of equal mass, and `ece_vqa_score` takes the gap to VQA accuracy. `ece_consensus`
  counts only VQA's `multiple_choice_answer` as correct.
- `oc`, overconfidence (OC): the mean confidence of the answers that are not correct.
- `auc` (AUC): the area under the curve of risk over coverage, as ever less confident answers are given. Lower is
  better.
- `coverage` (C@R): the largest coverage at which this split's risk is at most R. It uses hindsight, and so is no
  guarantee.
- `at_risk`: the `coverage` and the `risk` of the answers that `--risk R` gives.
- `phi`, the effective reliability (Φ1, Φ10, Φ100): an answer earns its accuracy, or loses 1, 10 or 100 if that is 0.
  Abstaining earns nothing, and its threshold is chosen on val.
- `uncalibrated`: the figures before calibration.
- `unfamiliar`: the fraction of questions that are out of distribution.
- `related_to_training`: how many questions were trained on, or are about a trained image or group. It is null for an
  export on other data. `groups_unchecked` is true if the groups were hashed under another secret key.
- `fitted`: whether the run was calibrated on this split, whose figures then flatter it.

Beside `splits` stand these:

- `risk`: the guarantees that val supports. `calibration_notes` has any warnings about val.
- `cross_validation`, under `--folds`: the `accuracy`, `accuracy_interval` and `ece` over all labels, and the
  `learning_curve` from a quarter and a half of the groups. The interval is for the run's own model, so for K folds its
  variance is multiplied by 1 + K/(K − 1), after Nadeau and Bengio. `calibrate` fits on val alone, and leaves this out.
- `kept_epoch`, and `memory_weight`, which is the weight of the retrieval head.
- `step`: `tuned` for the fused step, `captured` for the CUDA-graph step, or `plain` for the eager step.
- `train_seconds`: the time of loading and stepping, without compiling and evaluating.

Implementation:

An answer's `score` is its VQA accuracy, from 0 to 1. Answers of equal confidence are given together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastvqa.data.columns import Column
from fastvqa.data.groups import group_indices
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.scoring import match_consensus, score_answers
from fastvqa.reliability.interval import accuracy_interval

Floats = NDArray[np.float64]
Thresholds = dict[str, float | None]  # by risk or by cost, written as text; None means never to answer
RISKS = (0.01, 0.05, 0.1, 0.2)  # at which the coverage is reported
COSTS = (1, 10, 100)  # of a wrong answer, at which the effective reliability Φ is reported
BINS = 15  # of the expected calibration error
_ROUNDING = 1e-12  # a figure that equals its limit on paper must not miss it by rounding


@dataclass(frozen=True)
class Outcomes:
    """A model's scored answers to the labelled questions of a split. Each array has an entry for each question."""

    questions: Questions
    answers: Column[str]
    score: Floats
    correct: Floats  # 1 or 0
    confidence: Floats | None
    risk_score: Floats | None = None  # what the thresholds of the risk guarantee apply to
    uncalibrated: "Outcomes | None" = None  # the model's answers and confidence before calibration
    in_distribution: NDArray[np.bool_] | None = None  # whether the image and the wording are like those of training
    is_rare: NDArray[np.bool_] | None = None  # whether the right answer was rare in training
    shuffled_score: Floats | None = None  # the score when the question is asked about another question's image

    @classmethod
    def of(cls, questions: Sequence[Question], answers: Sequence[str], confidence: ArrayLike | None) -> "Outcomes":
        """Score each answer against its question's reference answers."""
        questions = Questions.of(questions)
        answers = Column.of(answers)
        score, is_correct = score_answers(answers, questions)
        correct = _floats(is_correct)
        if confidence is None:
            return cls(questions, answers, score, correct, confidence=None)
        return cls(questions, answers, score, correct, _floats(confidence))

    @classmethod
    def graded(
        cls, questions: Questions, answers: Column[str], confidence: ArrayLike | None, grades: ArrayLike
    ) -> "Outcomes":
        """Take the user's grades, from 0 to 1, for the scores. An answer is correct from a grade of one half."""
        score = _floats(grades)
        correct = _floats(score >= 0.5)
        return cls(questions, answers, score, correct, None if confidence is None else _floats(confidence))


def _floats(values: ArrayLike) -> Floats:
    return np.asarray(values, dtype=np.float64)


# Calibration


class Bins(NamedTuple):
    """The bins of a reliability diagram that hold any question."""

    fraction: Floats  # of the questions
    confidence: Floats  # their mean
    accuracy: Floats

    def calibration_error(self) -> float:
        """Return the mean gap between confidence and accuracy, weighted by the bins' sizes."""
        return float(self.fraction @ np.abs(self.confidence - self.accuracy))


def reliability_bins(confidence: ArrayLike, correct: ArrayLike, bins: int = BINS) -> Bins:
    """Sort the questions by confidence into bins (low, high] of equal width. A confidence of 0 is in the first."""
    return _bins(_floats(confidence), _floats(correct), inner_edges=np.arange(1, bins) / bins)


def _bins(confidence: Floats, correct: Floats, inner_edges: Floats) -> Bins:
    index = np.searchsorted(inner_edges, confidence, side="left")
    counts = np.bincount(index)
    is_used = counts > 0
    return Bins(
        fraction=counts[is_used] / len(confidence),
        confidence=np.bincount(index, weights=confidence)[is_used] / counts[is_used],
        accuracy=np.bincount(index, weights=correct)[is_used] / counts[is_used],
    )


def ece(confidence: ArrayLike, correct: ArrayLike, bins: int = BINS) -> float:
    """Return the expected calibration error, over bins of equal width."""
    return reliability_bins(confidence, correct, bins).calibration_error()


def equal_mass_ece(confidence: Floats, correct: Floats, bins: int = BINS) -> float:
    """Return the expected calibration error, over bins of about equally many questions.

    The edges are quantiles, so that equal confidences share a bin whatever their order.
    """
    inner_edges = np.quantile(confidence, np.arange(1, bins) / bins)
    return _bins(confidence, correct, inner_edges).calibration_error()


# Selective prediction


class _Sweep(NamedTuple):
    """What passes as a threshold falls through every distinct confidence."""

    thresholds: Floats
    counts: Floats  # of the questions at or above each threshold
    sums: Floats  # of some value over those questions


def _sweep(confidence: Floats, values: Floats) -> _Sweep:
    negated, index = np.unique(-confidence, return_inverse=True)
    return _Sweep(
        thresholds=-negated,
        counts=_floats(np.cumsum(np.bincount(index))),
        sums=np.cumsum(np.bincount(index, weights=values)),
    )


def risk_coverage(confidence: ArrayLike, score: ArrayLike) -> tuple[Floats, Floats]:
    """Return the coverage and the risk after each question, from the most confident down.

    Questions of equal confidence each bear their mean loss, so their order does not matter.
    """
    _, counts, losses = _sweep(_floats(confidence), 1 - _floats(score))
    answered = np.arange(1, counts[-1] + 1)
    loss_so_far = np.interp(answered, np.r_[0, counts], np.r_[0, losses])
    return answered / counts[-1], loss_so_far / answered


def auc(confidence: ArrayLike, score: ArrayLike) -> float:
    """Return the area under the curve of risk over coverage, by the trapezoid rule. Lower is better."""
    coverage, risk = risk_coverage(confidence, score)
    return float(np.diff(coverage) @ (risk[1:] + risk[:-1]) / 2)


class OperatingPoint(NamedTuple):
    """A threshold, with the risk and the coverage that were observed at it."""

    risk: float
    threshold: float
    coverage: float


def risk_frontier(confidence: ArrayLike, score: ArrayLike) -> list[OperatingPoint]:
    """Return the thresholds that have less risk than every lower threshold, by rising risk and coverage."""
    thresholds, counts, losses = _sweep(_floats(confidence), 1 - _floats(score))
    risk = losses / counts
    least_risk_from_here = np.minimum.accumulate(risk[::-1])[::-1]
    is_kept = risk < np.r_[least_risk_from_here[1:], np.inf]
    coverage = counts[is_kept] / counts[-1]
    return list(map(OperatingPoint, risk[is_kept].tolist(), thresholds[is_kept].tolist(), coverage.tolist()))


def at_risk(frontier: Sequence[OperatingPoint], risk: float) -> tuple[float, float]:
    """Return the threshold and the coverage of the widest point within `risk`; infinity and 0 if there is none.

    This is found with hindsight, and guarantees nothing about other questions.
    """
    within = [point for point in frontier if point.risk <= risk + _ROUNDING]
    if not within:
        return float("inf"), 0.0
    return within[-1].threshold, within[-1].coverage


def effective_reliability(confidence: Floats, score: Floats, cost: float, threshold: float | None) -> float:
    """Return Φ, the mean reward: an answer earns its score or, if that is 0, loses `cost`. Abstaining earns nothing."""
    if threshold is None:
        return 0.0
    is_answered = confidence >= threshold - _ROUNDING
    return float(np.mean(_rewards(score, cost) * is_answered))


def best_threshold(confidence: Floats, score: Floats, cost: float) -> float | None:
    """Return the threshold with the highest `effective_reliability`, or None if it is best never to answer."""
    thresholds, _, total_rewards = _sweep(confidence, _rewards(score, cost))
    if total_rewards.max() > 0:
        return float(thresholds[total_rewards.argmax()])
    return None


def _rewards(score: Floats, cost: float) -> Floats:
    return np.where(score > 0, score, -cost)


# Comparing and combining outcomes


def z_score(changes: Floats, groups: NDArray[np.int64] | None = None) -> float:
    """Return by how many standard errors one model beats another on the same questions.

    The standard error is that of the summed changes if neither model is better. It counts one more changed answer than
    was observed, so that a few changes never look certain, and none gives 0.

    Args:
        changes: For each question, the one model's score less the other's.
        groups: The number of each question's group, within which changes may be dependent. By default, none are.
    """
    independent_changes = changes if groups is None else np.bincount(groups, weights=changes)
    return float(changes.sum() / np.sqrt(independent_changes @ independent_changes + 1))


def mean_by(names: Sequence[str], values: Floats) -> dict[str, float]:
    """Return the mean of the values that share each name, sorted by name. The empty name is left out."""
    column = Column.of(names).compact()
    ends = np.cumsum(np.bincount(column.codes))
    values_by_code = np.split(values[np.argsort(column.codes, kind="stable")], ends[:-1])
    values_by_name = dict(zip(column.values, values_by_code, strict=True))
    return {name: float(values_by_name[name].mean()) for name in sorted(values_by_name) if name}


def mixture(first: Outcomes, second: Outcomes, fraction: float = 0.9) -> Outcomes:
    """Return the largest seeded sample of two splits in which `fraction` of the questions come from the first."""
    total = min(len(first.score) / fraction, len(second.score) / (1 - fraction))
    random = np.random.default_rng(0)
    first_rows = random.permutation(len(first.score))[: max(1, round(total * fraction))]
    second_rows = random.permutation(len(second.score))[: max(1, round(total * (1 - fraction)))]
    return _concatenate(first, first_rows, second, second_rows)


def _concatenate(
    first: Outcomes, first_rows: NDArray[np.int64], second: Outcomes, second_rows: NDArray[np.int64]
) -> Outcomes:
    """Join some rows of two `Outcomes`. A field that either lacks is None in the result."""
    joined: dict[str, Any] = {}
    for name, of_first in vars(first).items():
        of_second = getattr(second, name)
        if of_first is None or of_second is None:
            joined[name] = None
        elif isinstance(of_first, Outcomes):
            joined[name] = _concatenate(of_first, first_rows, of_second, second_rows)
        elif isinstance(of_first, np.ndarray):
            joined[name] = np.concatenate([of_first[first_rows], of_second[second_rows]])
        elif isinstance(of_first, Questions):
            joined[name] = of_first[first_rows] + of_second[second_rows]
        else:
            joined[name] = Column.concatenate([of_first.take(first_rows), of_second.take(second_rows)])
    return Outcomes(**joined)


# The entries of metrics.json


def summarise(
    outcomes: Outcomes,
    bins: int = BINS,
    thresholds: Thresholds | None = None,
    risk_thresholds: Thresholds | None = None,
) -> dict[str, Any]:
    """Return one split's entry in metrics.json, with every figure that its outcomes allow.

    Args:
        outcomes: The split's scored answers.
        bins: The number of bins of the expected calibration error.
        thresholds: Φ's thresholds by cost, as chosen on val.
        risk_thresholds: The risk guarantee's thresholds by risk, as tested on val.
    """
    summary = _accuracy_metrics(outcomes)
    if outcomes.confidence is None:
        return summary
    summary |= _confidence_metrics(outcomes, bins)
    uncalibrated = outcomes.uncalibrated
    if uncalibrated:
        summary["uncalibrated"] = {"accuracy": float(uncalibrated.score.mean())}
        summary["uncalibrated"] |= _confidence_metrics(uncalibrated, bins)
    if thresholds is not None:
        summary["phi"] = {
            cost: effective_reliability(outcomes.confidence, outcomes.score, float(cost), threshold)
            for cost, threshold in thresholds.items()
        }
    if risk_thresholds is not None and outcomes.risk_score is not None:
        summary["at_risk"] = {
            risk: _coverage_and_risk(outcomes.risk_score, outcomes.score, threshold)
            for risk, threshold in risk_thresholds.items()
        }
    return summary


def _accuracy_metrics(outcomes: Outcomes) -> dict[str, Any]:
    """Return the figures that need no confidence."""
    score = outcomes.score
    answer_types = outcomes.questions.answer_type
    question_types = outcomes.questions.type
    summary: dict[str, Any] = {
        "questions": len(score),
        "accuracy": float(score.mean()),
        "accuracy_interval": accuracy_interval(score, group_indices(outcomes.questions)),
        "by_answer_type": mean_by(answer_types, score),
        "questions_by_answer_type": _count_named(answer_types),
        "by_question_type": mean_by(question_types, score),
        "questions_by_question_type": _count_named(question_types),
    }
    if outcomes.in_distribution is not None and outcomes.is_rare is not None:
        summary["unfamiliar"] = float(1 - outcomes.in_distribution.mean())
        summary["accuracy_shuffled_pictures"] = _mean_if_any(outcomes.shuffled_score)
        summary["accuracy_rare"] = _mean_if_any(score[outcomes.is_rare])
    return summary


def _count_named(names: Column[str]) -> dict[str, int]:
    return {name: count for name, count in names.counts().items() if name}


def _mean_if_any(values: Floats | None) -> float | None:
    if values is None or not len(values):
        return None
    return float(values.mean())


def _confidence_metrics(outcomes: Outcomes, bins: int) -> dict[str, Any]:
    """Return the figures of calibration, and those of selective prediction that need no threshold from val."""
    confidence = outcomes.confidence
    assert confidence is not None
    frontier = risk_frontier(confidence, outcomes.score)
    confidence_when_wrong = confidence[outcomes.correct == 0]
    summary = {
        "mean_confidence": float(confidence.mean()),
        "ece": ece(confidence, outcomes.correct, bins),
        "ece_vqa_score": ece(confidence, outcomes.score, bins),
        "ece_equal_mass": equal_mass_ece(confidence, outcomes.correct, bins),
        "oc": float(confidence_when_wrong.mean()) if len(confidence_when_wrong) else 0.0,  # overconfidence
        "auc": auc(confidence, outcomes.score),
        "coverage": {str(risk): at_risk(frontier, risk)[1] for risk in RISKS},
    }
    # GLEN's published figures count an answer as right only if it is the data set's own consensus answer.
    if all(outcomes.questions.consensus.distinct()):
        matches = match_consensus(outcomes.answers, outcomes.questions)
        summary["ece_consensus"] = ece(confidence, matches, bins)
    return summary


def _coverage_and_risk(risk_score: Floats, score: Floats, threshold: float | None) -> dict[str, float | None]:
    """Return the fraction of the questions that pass `threshold`, and their risk, which is None if none passes."""
    if threshold is None:
        threshold = np.inf
    passes = risk_score >= threshold
    risk = float(1 - score[passes].mean()) if passes.any() else None
    return {"coverage": float(passes.mean()), "risk": risk}
