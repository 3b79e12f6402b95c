"""The one way from a model's features to its answers and their confidence, for fitting and for serving."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastvqa.confidence.calibration import CALIBRATIONS, Origin
from fastvqa.confidence.encoded import EncodedQuestions
from fastvqa.confidence.familiarity import Familiarity
from fastvqa.confidence.prior import model_prior
from fastvqa.confidence.risk import NEVER
from fastvqa.data.identity import cluster_of
from fastvqa.methods.model import VQAModel


class Scores(NamedTuple):
    """One row for each question. Numbers are float64."""

    classes: Tensor  # [B, k], the best first
    probabilities: Tensor  # [B, k]
    confidence: Tensor  # in the best answer
    known: Tensor  # whether the model knows any word of the question
    familiar: Tensor  # [B, 2]: whether its picture is like training's, and whether its wording is
    risk_score: Tensor  # what the thresholds of risk apply to
    uncalibrated_classes: Tensor  # the model's own answer
    uncalibrated_confidence: Tensor  # and its probability


class Scorer(nn.Module):
    prior: Tensor  # [types + 1, C]: the one that the model acts on

    def __init__(self, model: VQAModel, familiarity: Familiarity | None = None) -> None:
        """Without a `familiarity`, every input counts as familiar."""
        super().__init__()
        self.model, self.familiarity = model, familiarity
        self.calibration = CALIBRATIONS[model.settings.calibration](model).to(model.device)
        self.register_buffer("prior", torch.zeros_like(model.counts))

    def log_probabilities(self, features: Sequence[Tensor]) -> Tensor:
        return self.calibration.rescale(self.model.log_probabilities(features))

    def _familiar(self, distances: Tensor) -> Tensor:
        return self.familiarity(distances) if self.familiarity else torch.ones_like(distances, dtype=torch.bool)

    def forward(
        self, features: Sequence[Tensor], known: Tensor, distances: Tensor, shift: Tensor | None = None, top: int = 1
    ) -> Scores:
        """`shift` [B, C] corrects the log-probabilities towards another prior."""
        outputs, calibration, familiar = self.model.outputs(features), self.calibration, self._familiar(distances)
        is_familiar = known & familiar.all(1)
        rescaled = calibration.rescale(outputs.log_p)
        log_p = rescaled if shift is None else (rescaled + shift).log_softmax(-1)
        best, own = log_p.topk(min(top, log_p.shape[1])), outputs.log_p.max(1)
        softmax, uncalibrated = best.values.double().exp(), own.values.double().exp().clamp_max(1)
        confidence = calibration.confidence(outputs, log_p, known, is_familiar)
        if shift is not None:
            corrected = calibration.corrected(confidence, rescaled.amax(1).double().exp(), softmax[:, 0])
            confidence = torch.where(familiar.all(1), corrected, confidence)
        return Scores(
            classes=best.indices,
            probabilities=calibration.probabilities(softmax, confidence),
            confidence=confidence,
            known=known,
            familiar=familiar,
            risk_score=torch.where(is_familiar, calibration.risk_score(confidence, uncalibrated), NEVER),
            uncalibrated_classes=own.indices,
            uncalibrated_confidence=uncalibrated,
        )

    @torch.no_grad()
    def fit(self, val: EncodedQuestions, origin: Origin) -> Scores:
        """Returns val's own scores."""
        fitting = val.fitting_part()
        fit_methods(fitting)
        if self.familiarity:
            self.familiarity.take_in(fitting.distances, len(set(map(cluster_of, fitting.questions))))
        self.calibration.fit(replace(val, familiar=self._familiar(val.distances).all(1)), origin)
        groups, totals = val.vocabulary.groups(val.questions).to(self.model.device), torch.zeros_like(self.prior)
        for chunk in val.chunks():
            totals.index_add_(0, groups[chunk.rows], self.log_probabilities(chunk.features).exp())
        self.prior = model_prior(totals, self.model.counts)
        return Scores(
            *val.columns(lambda chunk: self(chunk.features, val.known[chunk.rows], val.distances[chunk.rows]))
        )


def fit_methods(fitting: EncodedQuestions) -> None:
    """Fits what each method needs to give probabilities at all, such as RMLVQA's temperature."""
    sample = fitting.sample()
    for member, x in zip(fitting.model.members, sample.features, strict=True):
        member.method.fit(member.method.head_inputs(x), sample.target, sample.score)
