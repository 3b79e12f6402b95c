"""What follows the last epoch, all of it on val: GLEN's rank, the calibration, the model's prior and the thresholds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastvqa import metrics
from fastvqa.confidence.prior import model_prior
from fastvqa.data.collator import Collator
from fastvqa.data.folder import cut_by_image
from fastvqa.data.question import Question
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.inference.trained import FitResults, TrainedModel, calibration_for, fingerprint, over_questions
from fastvqa.methods import glen
from fastvqa.methods.ensemble import VQAModel
from fastvqa.metrics import Outcomes
from fastvqa.run_folder import Record
from fastvqa.utils.device import reseed
from fastvqa.utils.errors import InputError

_MOST_QUESTIONS, _MOST_LOGITS = 20_000, 1 << 25  # fitting holds several [N, C] arrays


def sample(questions: Sequence[Question], most: int) -> list[Question]:
    """Whole images, with about `most` questions in all."""
    return cut_by_image(questions, min(1, most / len(questions)), "sample")[0]


def _outcomes(collator: Collator, vocabulary: Vocabulary, classes: Tensor, confidence: Tensor | None) -> Outcomes:
    answers = [vocabulary.answers[index] for index in classes.tolist()]
    return Outcomes.of(collator.questions, answers, None if confidence is None else confidence.cpu().numpy())


def accuracy(model: VQAModel, collator: Collator, vocabulary: Vocabulary) -> float:
    (classes,) = over_questions(model, collator, lambda _, x: [model.log_probabilities(x).argmax(1)])
    return float(_outcomes(collator, vocabulary, classes, None).score.mean())


@torch.no_grad()
def fit(
    model: VQAModel,
    record: Record,
    vocabulary: Vocabulary,
    val: Sequence[Question],
    load: Callable[[Sequence[Question]], Collator],
    training: dict[str, Any],
    history: list[dict[str, Any]],
) -> TrainedModel:
    settings, device = model.settings, model.counts.device
    reseed(settings.seed, device)
    collator = load(sample(val, min(_MOST_QUESTIONS, max(1000, _MOST_LOGITS // len(vocabulary.answers)))))
    features = [x.to(device) for x in over_questions(model, collator, lambda _, x: x, shared=False)]
    if not all(x.isfinite().all() for x in features):
        raise InputError("training diverged: the model's output on val is not finite. Try a lower --lr")
    target, score = collator.target.to(device), collator.score.to(device)
    methods = [member.method for member in model.members]
    inputs = [method.head_inputs(x) for method, x in zip(methods, features, strict=True)]

    def predict() -> Tensor:
        for method, own in zip(methods, inputs, strict=True):
            method.fit(own, target, score)
        return model.from_head_inputs(inputs)

    def measure() -> tuple[metrics.Floats, float]:
        best, classes = predict().max(1)
        outcomes = _outcomes(collator, vocabulary, classes, None)
        return outcomes.score, metrics.ece(best.exp().cpu().numpy(), outcomes.correct)

    rank, trials = (
        glen.factorise(model.heads(), model.install, measure, settings.rank) if settings.factorise else (None, [])
    )
    log_p, joined, calibration = predict(), torch.cat(features, 1), calibration_for(model)
    fits = judges = torch.ones(len(log_p), dtype=torch.bool)
    if calibration.can_overfit:
        half, other = cut_by_image(collator.questions, 0.5, "calibration")
        if not other:
            raise InputError(f"--calibration {settings.calibration} needs at least two images in val")
        chosen = set(half)
        fits = torch.tensor([question in chosen for question in collator.questions])
        judges = ~fits
    vqa_score = torch.from_numpy(_outcomes(collator, vocabulary, log_p.argmax(1), None).score).to(log_p)
    calibration.fit(log_p[fits], joined[fits], target[fits], score[fits], vqa_score[fits])

    log_p = calibration.rescale(log_p)
    confidence = calibration.confidence(log_p, joined).double().cpu().numpy()[judges.numpy()]
    earned_then = _outcomes(collator, vocabulary, log_p.argmax(1), None).score[judges.numpy()]
    thresholds = {str(cost): metrics.best_threshold(confidence, earned_then, cost) for cost in metrics.COSTS}
    frontier = metrics.risk_frontier(confidence, earned_then)
    fitted = FitResults(training, history, fingerprint(val), rank, trials, frontier, thresholds)
    prior = model_prior(log_p.exp(), collator.group.to(device), model.counts)
    return TrainedModel(record, vocabulary, model, calibration, prior, fitted)
