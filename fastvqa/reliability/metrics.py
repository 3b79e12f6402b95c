"""Accuracy, calibration and selective prediction. Every figure is a fraction, computed in float64."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastvqa.data.answers import is_consensus, score_answer
from fastvqa.data.question import Question

Floats = NDArray[np.float64]
Thresholds = dict[str, float | None]  # None never answers
RISKS = (0.01, 0.05, 0.1, 0.2)
COSTS = (1, 10, 100)
BINS = 15
_ROUNDING = 1e-12  # a figure that equals its limit on paper must not miss it by rounding


@dataclass(frozen=True)
class Outcomes:
    """How each answered question of a split fared."""

    questions: Sequence[Question]
    answers: Sequence[str]
    score: Floats  # VQA accuracy
    correct: Floats  # 1 where the answer is a most frequent reference
    confidence: Floats | None
    risk_score: Floats | None = None  # what the thresholds of risk apply to
    uncalibrated: "Outcomes | None" = None  # the model's own answers and confidence
    familiar: NDArray[np.bool_] | None = None  # whether the picture and the wording are like those of training
    is_rare: NDArray[np.bool_] | None = None  # whether the right answer was rare in training
    shuffled_score: Floats | None = None  # when each question is asked of another's picture

    @classmethod
    def of(cls, questions: Sequence[Question], answers: Sequence[str], confidence: ArrayLike | None) -> "Outcomes":
        judged = [score_answer(answer, q) for q, answer in zip(questions, answers, strict=True)]
        score, correct = np.array(judged, dtype=np.float64).reshape(-1, 2).T
        return cls(questions, answers, score, correct, None if confidence is None else _floats(confidence))


def _floats(values: ArrayLike) -> Floats:
    return np.asarray(values, dtype=np.float64)


def reliability_bins(confidence: ArrayLike, correct: ArrayLike, bins: int = BINS) -> tuple[Floats, Floats, Floats]:
    """The share of questions, mean confidence and accuracy of each occupied bin (low, high]; 0 is in the first."""
    confidence = _floats(confidence)
    return _bin_means(confidence, _floats(correct), np.arange(1, bins) / bins)


def _bin_means(confidence: Floats, correct: Floats, edges: Floats) -> tuple[Floats, Floats, Floats]:
    index = np.searchsorted(edges, confidence, side="left")
    count = np.bincount(index)
    used = count > 0
    stated, observed = (np.bincount(index, weights=values)[used] / count[used] for values in (confidence, correct))
    return count[used] / len(confidence), stated, observed


def ece(confidence: ArrayLike, correct: ArrayLike, bins: int = BINS) -> float:
    share, stated, observed = reliability_bins(confidence, correct, bins)
    return float(share @ np.abs(stated - observed))


def equal_mass_ece(confidence: Floats, correct: Floats, bins: int = BINS) -> float:
    """Bin edges are quantiles, so that equal confidences share a bin whatever their order."""
    share, stated, observed = _bin_means(confidence, correct, np.quantile(confidence, np.arange(1, bins) / bins))
    return float(share @ np.abs(stated - observed))


def _by_threshold(confidence: Floats, values: Floats) -> tuple[Floats, Floats, Floats]:
    """Each distinct confidence, falling, with the number and the sum of `values` at or above it."""
    thresholds, index = np.unique(-confidence, return_inverse=True)
    return -thresholds, _floats(np.cumsum(np.bincount(index))), np.cumsum(np.bincount(index, weights=values))


def risk_coverage(confidence: ArrayLike, score: ArrayLike) -> tuple[Floats, Floats]:
    """Coverage and risk after each question. Tied questions each bear the mean loss of their tie."""
    _, count, loss = _by_threshold(_floats(confidence), 1 - _floats(score))
    answered = np.arange(1, count[-1] + 1)
    return answered / count[-1], np.interp(answered, np.r_[0, count], np.r_[0, loss]) / answered


def auc(confidence: ArrayLike, score: ArrayLike) -> float:
    coverage, risk = risk_coverage(confidence, score)
    return float(np.diff(coverage) @ (risk[1:] + risk[:-1]) / 2)


def risk_frontier(confidence: ArrayLike, score: ArrayLike) -> list[tuple[float, float, float]]:
    """(risk, threshold, coverage) for each threshold that no lower one beats on risk, by rising risk."""
    thresholds, count, loss = _by_threshold(_floats(confidence), 1 - _floats(score))
    risk = loss / count
    best_below = np.r_[np.minimum.accumulate(risk[::-1])[::-1][1:], np.inf]
    kept = risk < best_below
    return list(zip(risk[kept].tolist(), thresholds[kept].tolist(), (count[kept] / count[-1]).tolist(), strict=True))


def at_risk(frontier: Sequence[Sequence[float]], risk: float) -> tuple[float, float]:
    """The threshold and coverage of the widest choice within `risk`. With none, the threshold is infinite."""
    within = [(threshold, coverage) for observed, threshold, coverage in frontier if observed <= risk + _ROUNDING]
    return within[-1] if within else (float("inf"), 0.0)


def _rewards(score: Floats, cost: float) -> Floats:
    return np.where(score > 0, score, -cost)


def best_threshold(confidence: Floats, score: Floats, cost: float) -> float | None:
    """The threshold of the highest effective reliability, or None if it is best never to answer."""
    thresholds, _, reward = _by_threshold(confidence, _rewards(score, cost))
    return float(thresholds[reward.argmax()]) if reward.max() > 0 else None


def effective_reliability(confidence: Floats, score: Floats, cost: float, threshold: float | None) -> float:
    """Φ: an answer earns its score or, if that is 0, loses `cost`; abstaining earns nothing."""
    return 0.0 if threshold is None else float(np.mean(_rewards(score, cost) * (confidence >= threshold - _ROUNDING)))


def z_score(changes: Floats, clusters: NDArray[np.int64] | None = None) -> float:
    """How many of them the sum of these paired changes in score lies above 0. One change more than was seen counts."""
    by_cluster = changes if clusters is None else np.bincount(clusters, weights=changes)
    return float(changes.sum() / np.sqrt(by_cluster @ by_cluster + 1))


def mean_by(names: Sequence[str], values: Floats) -> dict[str, float]:
    groups: dict[str, list[float]] = {}
    for name, value in zip(names, values.tolist(), strict=True):
        groups.setdefault(name, []).append(value)
    return {name: float(np.mean(groups[name])) for name in sorted(groups) if name}


def mixture(inside: Outcomes, outside: Outcomes, share: float = 0.9) -> Outcomes:
    """The largest seeded sample of two splits in which `share` of the questions come from the first."""
    total = min(len(inside.score) / share, len(outside.score) / (1 - share))
    random = np.random.default_rng(0)
    parts = [
        (part, random.permutation(len(part.score))[: max(1, round(total * portion))])
        for part, portion in ((inside, share), (outside, 1 - share))
    ]
    return _joined(parts)


def _joined(parts: Sequence[tuple[Any, NDArray[np.int64]]]) -> Outcomes:
    """These rows of each of several `Outcomes`. What one of them lacks, the result lacks."""

    def column(name: str) -> Any:
        if any(getattr(part, name) is None for part, _ in parts):
            return None
        return np.concatenate([getattr(part, name)[rows] for part, rows in parts])

    before = [(part.uncalibrated, rows) for part, rows in parts]
    return Outcomes(
        questions=[part.questions[row] for part, rows in parts for row in rows],
        answers=[part.answers[row] for part, rows in parts for row in rows],
        **{field.name: column(field.name) for field in fields(Outcomes)[2:] if field.name != "uncalibrated"},
        uncalibrated=_joined(before) if all(part for part, _ in before) else None,
    )


def _confidence_metrics(outcomes: Outcomes, bins: int) -> dict[str, Any]:
    score, correct, confidence = outcomes.score, outcomes.correct, outcomes.confidence
    assert confidence is not None
    frontier, wrong = risk_frontier(confidence, score), confidence[correct == 0]
    summary = {
        "mean_confidence": float(confidence.mean()),
        "ece": ece(confidence, correct, bins),
        "ece_vqa_score": ece(confidence, score, bins),
        "ece_equal_mass": equal_mass_ece(confidence, correct, bins),
        "oc": float(wrong.mean()) if len(wrong) else 0.0,
        "auc": auc(confidence, score),
        "coverage": {str(risk): at_risk(frontier, risk)[1] for risk in RISKS},
    }
    if all(question.consensus for question in outcomes.questions):  # as GLEN's published figures count
        pairs = zip(outcomes.answers, outcomes.questions, strict=True)
        summary["ece_consensus"] = ece(confidence, [is_consensus(answer, question) for answer, question in pairs], bins)
    return summary


def _passing(risk_score: Floats, score: Floats, threshold: float | None) -> dict[str, float | None]:
    """The share of questions that pass `threshold`, and their risk."""
    passes = risk_score >= (np.inf if threshold is None else threshold)
    return {"coverage": float(passes.mean()), "risk": float(1 - score[passes].mean()) if passes.any() else None}


def summarise(
    outcomes: Outcomes,
    bins: int = BINS,
    thresholds: Thresholds | None = None,
    risk_thresholds: Thresholds | None = None,
) -> dict[str, Any]:
    """One split's entry in metrics.json. Φ's `thresholds` by cost, and those by risk, were chosen on val."""
    score, confidence = outcomes.score, outcomes.confidence
    summary: dict[str, Any] = {
        "questions": len(score),
        "accuracy": float(score.mean()),
    }
    for kind, field in (("answer", "answer_type"), ("question", "type")):
        types = [getattr(question, field) for question in outcomes.questions]
        summary[f"by_{kind}_type"] = mean_by(types, score)
        summary[f"questions_by_{kind}_type"] = dict(Counter(filter(None, types)))
    if outcomes.familiar is not None and outcomes.is_rare is not None:
        shuffled, rare = outcomes.shuffled_score, score[outcomes.is_rare]
        summary["unfamiliar"] = float(1 - outcomes.familiar.mean())
        summary["accuracy_shuffled_pictures"] = None if shuffled is None else float(shuffled.mean())
        summary["accuracy_rare"] = float(rare.mean()) if len(rare) else None
    if confidence is None:
        return summary
    summary |= _confidence_metrics(outcomes, bins)
    if before := outcomes.uncalibrated:
        summary["uncalibrated"] = {"accuracy": float(before.score.mean())} | _confidence_metrics(before, bins)
    if thresholds is not None:
        summary["phi"] = {
            cost: effective_reliability(confidence, score, float(cost), threshold)
            for cost, threshold in thresholds.items()
        }
    if risk_thresholds is not None and outcomes.risk_score is not None:
        summary["at_risk"] = {
            risk: _passing(outcomes.risk_score, score, threshold) for risk, threshold in risk_thresholds.items()
        }
    return summary
