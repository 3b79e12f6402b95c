"""The three jobs that follow the last epoch: choosing GLEN's rank, calibrating, and choosing the thresholds.

Whatever changes an answer, or the order of the confidences, sees the fitting pictures of val alone.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastvqa import metrics
from fastvqa.confidence.calibration import Calibration, Correctness
from fastvqa.confidence.correctness import CorrectnessModel, one_hot
from fastvqa.confidence.encoded import CHUNK_NUMBERS, EncodedQuestions
from fastvqa.confidence.prior import model_prior
from fastvqa.confidence.risk import DELTA, RiskBound, bound_risk
from fastvqa.confidence.split import FITTING_SHARE, fitting_rows, picture_numbers
from fastvqa.confidence.unanswerable import unanswerable_share, weights_for_share
from fastvqa.data.folder import cut_by_image
from fastvqa.data.question import Question
from fastvqa.methods import glen
from fastvqa.methods.temperature import Labelled, fit_temperature, fit_temperature_in_chunks
from fastvqa.metrics import Floats, Outcomes
from fastvqa.utils.errors import InputError

_PROBES = 4000
_CACHED_CHUNKS = 16  # of log-probabilities; more are computed afresh in each pass
_SAMPLE_CHUNKS = 4  # behind the temperatures of a method and its heads


class Calibrated(NamedTuple):
    calibration: Calibration
    prior: Tensor  # [types + 1, C]: the one that the model acts on
    outcomes: Outcomes  # of val, in its encoded order


def sample(questions: Sequence[Question], most: int) -> list[Question]:
    """Whole images, with about `most` questions in all."""
    return cut_by_image(questions, min(1, most / len(questions)), "sample")[0]


def probe_questions(train: Sequence[Question]) -> list[Question]:
    """Training questions, each asked of another training picture, to show whether a lower rank changes answers.

    That needs no labels. The questions as they stand would show too little, since the model has learnt them by heart.
    """
    questions = sample(train, _PROBES) if train else []
    images = list(dict.fromkeys(q.image for q in questions))
    following = dict(zip(images, images[1:] + images[:1], strict=True))
    return [q._replace(image=following[q.image], cut_key="") for q in questions] if len(images) > 1 else []


def _fitting_part(val: EncodedQuestions, share: float = FITTING_SHARE) -> EncodedQuestions:
    return val.first(int(fitting_rows(val.questions, share).sum()))


def _sample_size(val: EncodedQuestions) -> int:
    return max(256, _SAMPLE_CHUNKS * CHUNK_NUMBERS // max(len(val.vocabulary.answers), 256))


def _fit_methods(fitting: EncodedQuestions) -> None:
    """Fits what each method needs to give probabilities at all, such as RMLVQA's temperature."""
    chunk = next(fitting.chunks(_sample_size(fitting)))
    for member, x in zip(fitting.model.members, chunk.features, strict=True):
        member.method.fit(member.method.head_inputs(x), chunk.target, chunk.score)


def _best_answers(questions: EncodedQuestions) -> tuple[Tensor, Tensor]:
    """Each question's largest log-probability, and its class."""
    best = [questions.model.log_probabilities(chunk.features).max(1) for chunk in questions.chunks()]
    return torch.cat([part.values for part in best]).cpu(), torch.cat([part.indices for part in best]).cpu()


@torch.no_grad()
def choose_rank(val: EncodedQuestions, probes: EncodedQuestions | None = None) -> tuple[int, list[glen.Trial]]:
    """Factorises the model's heads, at the rank of its settings or at a safe one."""
    fitting, model = _fitting_part(val), val.model

    def measure() -> glen.Measurement:
        _fit_methods(fitting)
        log_p, classes = _best_answers(fitting)
        outcomes = fitting.outcomes(classes)
        probe_answers = _best_answers(probes)[1].numpy() if probes else np.zeros(0)
        return glen.Measurement(outcomes.score, metrics.ece(log_p.exp().numpy(), outcomes.correct), probe_answers)

    pictures = glen.Pictures(picture_numbers(fitting.questions), picture_numbers(probes.questions if probes else []))
    ratio = model.settings.rank_ratio
    rank = glen.rank_for_ratio(model.heads(), ratio) if ratio else model.settings.rank
    return glen.factorise(model.heads(), model.install, measure, rank, pictures)


def _log_probabilities(questions: EncodedQuestions) -> Callable[[], Iterable[Labelled]]:
    """Passes over the log-probabilities and labels, which are kept between passes if they are few."""

    @torch.no_grad()
    def chunks() -> Iterable[Labelled]:
        for chunk in questions.chunks():
            yield questions.model.log_probabilities(chunk.features), chunk.target, chunk.score

    if len(questions) * len(questions.vocabulary.answers) > _CACHED_CHUNKS * CHUNK_NUMBERS:
        return chunks
    return list(chunks()).__iter__


def _fit_distribution(calibration: Calibration, val: EncodedQuestions) -> None:
    """Fits every tensor of `calibration`."""
    fitting = _fitting_part(val, calibration.fitting_share)
    if calibration.can_overfit and len(fitting) == len(val):
        raise InputError(f"--calibration {calibration.kind} needs more images in val")
    if calibration.kind == "none":
        return
    log_p = _log_probabilities(fitting if calibration.can_overfit else val)
    calibration.scale.fill_(1 / fit_temperature_in_chunks(log_p))
    if calibration.kind == "vector":
        calibration.fit_vector(log_p)
    if calibration.kind == "correctness":
        chunk = next(fitting.chunks(_sample_size(fitting)))
        for index, logits in enumerate(val.model.outputs(chunk.features).heads):
            calibration.head_temperatures[index] = fit_temperature(logits, chunk.target, chunk.score)
    if calibration.selector is not None:
        scores = torch.from_numpy(fitting.outcomes(_best_answers(fitting)[1]).score).to(calibration.scale)

        def chunks() -> Iterable[tuple[Tensor, Tensor, Tensor]]:
            start = 0
            for (values, _, _), chunk in zip(log_p(), fitting.chunks(), strict=True):
                yield calibration.rescale(values), torch.cat(chunk.features, 1), scores[start : start + len(values)]
                start += len(values)

        calibration.selector.fit(chunks)


def _fit_correctness(
    val: EncodedQuestions,
    evidence: Floats,
    classes: NDArray[np.int64],
    correct: Floats,
    siblings: Sequence[Question],
    may_be_shifted: bool,
) -> Correctness:
    known, wrong, unanswerable = val.known, correct == 0, (val.target[:, 0] < 0).numpy()
    importance = np.ones(len(val))
    if siblings:
        share = unanswerable_share(siblings, val.vocabulary, val.model.settings.min_answer_count)
        pooled = (share * len(siblings) + unanswerable.sum()) / (len(siblings) + len(val))
        importance = weights_for_share(unanswerable, pooled)
    answers = one_hot(classes[known], len(val.vocabulary.answers)) if may_be_shifted else None
    fitting = fitting_rows(val.questions)
    model = CorrectnessModel.fit(evidence[known], correct[known], fitting[known], importance[known], answers)
    # Until val shows otherwise, an answer to words that were never seen is a blind guess.
    unknown = (correct[~known].sum() + 1 / len(val.vocabulary.answers)) / ((~known).sum() + 1)
    in_vocabulary = ((wrong & ~unanswerable).sum() + 1) / (wrong.sum() + 2)
    return Correctness(model, float(unknown), float(in_vocabulary))


@torch.no_grad()
def calibrate(val: EncodedQuestions, siblings: Sequence[Question] = (), may_be_shifted: bool = False) -> Calibrated:
    """Fits the calibration that the model's settings name, and finds the prior that the model then acts on.

    `siblings` are the training questions if val was held out from among them, and so is known to be like them.
    If val `may_be_shifted` from the training prior, the confidence also learns how far each answer can be trusted.
    """
    model, calibration = val.model, Calibration.for_model(val.model)
    _fit_methods(_fitting_part(val))
    _fit_distribution(calibration, val)

    groups = val.vocabulary.groups(val.questions).to(model.counts.device)
    totals, pieces, start = torch.zeros_like(model.counts), [], 0
    for chunk in val.chunks():
        outputs = model.outputs(chunk.features)
        log_p = calibration.rescale(outputs.log_p)
        totals.index_add_(0, groups[start : start + len(log_p)], log_p.exp())
        pieces.append((log_p.argmax(1), calibration.evidence(outputs, log_p), outputs.log_p.amax(1).exp()))
        start += len(log_p)
    classes, evidence, uncalibrated = (torch.cat(column).cpu() for column in zip(*pieces, strict=True))

    outcomes = val.outcomes(classes)
    inputs, answers = evidence.double().numpy(), classes.numpy()
    if calibration.kind == "correctness":
        calibration.correctness = _fit_correctness(val, inputs, answers, outcomes.correct, siblings, may_be_shifted)
    confidence = calibration.confidence(inputs, answers, val.known)
    risk_score = calibration.risk_score(confidence, uncalibrated.double().numpy(), val.known)
    outcomes = replace(outcomes, confidence=confidence, risk_score=risk_score)
    return Calibrated(calibration, model_prior(totals, model.counts), outcomes)


def choose_thresholds(
    outcomes: Outcomes, fitting_share: float, can_overfit: bool = False, delta: float = DELTA
) -> tuple[dict[str, float | None], RiskBound]:
    """Φ's threshold for each cost, and the promises of risk."""
    assert outcomes.confidence is not None and outcomes.risk_score is not None
    fitting = fitting_rows(outcomes.questions, fitting_share)
    rows = ~fitting if can_overfit else slice(None)
    confidence, score = outcomes.confidence[rows], outcomes.score[rows]
    phi = {str(cost): metrics.best_threshold(confidence, score, cost) for cost in metrics.COSTS}
    pictures = picture_numbers(outcomes.questions)
    return phi, bound_risk(outcomes.risk_score, outcomes.score, pictures, fitting, 1 - fitting_share, delta)
