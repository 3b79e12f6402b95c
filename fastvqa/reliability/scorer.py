"""The one way from a model's features to its answers and their confidence, for fitting and for serving."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastvqa.data.groups import group_of
from fastvqa.methods.model import Retriever, VQAModel
from fastvqa.reliability.calibration import CALIBRATIONS, ValContext
from fastvqa.reliability.encoded import Chunk, EncodedQuestions
from fastvqa.reliability.multiple_choice import (
    NONE_KNOWN,
    OPEN,
    QUESTION_FORMATS,
    chance_accuracy,
    common_formats,
    known_fraction,
    question_formats,
    restrict_to_choices,
)
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector
from fastvqa.reliability.prior import model_prior
from fastvqa.reliability.retrieval_weight import choose_retrieval_weight
from fastvqa.reliability.risk import NEVER


class Scores(NamedTuple):
    """One row for each question. Numbers are float64."""

    classes: Tensor  # [B, k], the best first, as `Vocabulary.answer` reads them; -1 where there are fewer answers
    probabilities: Tensor  # [B, k]
    confidence: Tensor  # in the best answer
    known: Tensor  # whether the model knows any word of the question
    in_distribution: Tensor  # [B, 2]: whether its picture is like training's, and whether its wording is
    question_format: Tensor  # in which it is asked: open, or with choices of which the model knows all, some or none
    format_in_val: Tensor  # whether val had questions of that form
    risk_score: Tensor  # what the thresholds of risk apply to
    uncalibrated_classes: Tensor  # the model's own answer
    uncalibrated_confidence: Tensor  # and its probability


class Scorer(nn.Module):
    prior: Tensor  # [types + 1, C]: the one that the model acts on

    def __init__(
        self, model: VQAModel, familiarity: OutOfDistributionDetector | None = None, forms: Sequence[int] = (OPEN,)
    ) -> None:
        """Without a `familiarity`, every input counts as familiar. `forms` are those of val's questions."""
        super().__init__()
        self.model, self.familiarity, self.formats = model, familiarity, forms
        self.calibration = CALIBRATIONS[model.settings.calibration](model).to(model.device)
        self.register_buffer("prior", torch.zeros_like(model.counts))

    def log_probabilities(self, features: Sequence[Tensor]) -> Tensor:
        return self.calibration.rescale(self.model.log_probabilities(features))

    def _familiar(self, distances: Tensor) -> Tensor:
        return self.familiarity(distances) if self.familiarity else torch.ones_like(distances, dtype=torch.bool)

    def _shown(self, form: Tensor) -> Tensor:
        return form.new_tensor([each in self.formats for each in QUESTION_FORMATS], dtype=torch.bool)[form]

    def forward(
        self,
        features: Sequence[Tensor],
        known: Tensor,
        distances: Tensor,
        choices: Tensor,
        shift: Tensor | None = None,
        top: int = 1,
    ) -> Scores:
        """`choices` [B, K] may have no columns. `shift` [B, C] corrects the log-probabilities towards another prior."""
        outputs, calibration, familiar = self.model.outputs(features), self.calibration, self._familiar(distances)
        is_familiar, form = known & familiar.all(1), question_formats(choices)
        shown, rescaled = self._shown(form), calibration.rescale(outputs.log_p)
        log_p = restrict_to_choices(rescaled if shift is None else (rescaled + shift).log_softmax(-1), choices)
        best, own = log_p.topk(min(top, log_p.shape[1])), restrict_to_choices(outputs.log_p, choices).max(1)
        softmax, uncalibrated = best.values.double().exp(), own.values.double().exp().clamp_max(1)
        # A val of choices never shows how often an open question's answer lies outside the vocabulary.
        is_judged = shown | (form != OPEN)
        confidence = calibration.confidence(outputs, log_p, known, is_familiar & is_judged, choices)
        risk_score = torch.where(is_familiar & shown, calibration.risk_score(confidence, uncalibrated), NEVER)
        confidence = torch.where(is_familiar & is_judged, calibration.by_answer(confidence, own.indices), confidence)
        if shift is not None:
            corrected = calibration.corrected(
                confidence, restrict_to_choices(rescaled, choices).amax(1).double().exp(), softmax[:, 0]
            )
            confidence = torch.where(familiar.all(1) & is_judged, corrected, confidence)
        # Until val shows otherwise, an unknown choice is as likely to be the right one as a known one is.
        confidence = torch.where(shown, confidence, confidence * known_fraction(choices))
        confidence = torch.where(form == NONE_KNOWN, chance_accuracy(choices, rescaled.shape[1]), confidence)
        return Scores(
            classes=best.indices.masked_fill(best.values.isneginf(), -1),
            probabilities=calibration.probabilities(softmax, confidence, choices),
            confidence=confidence,
            known=known,
            in_distribution=familiar,
            question_format=form,
            format_in_val=shown,
            risk_score=risk_score,
            uncalibrated_classes=own.indices,
            uncalibrated_confidence=uncalibrated,
        )

    @torch.no_grad()
    def fit(self, val: EncodedQuestions, origin: ValContext, memory: Retriever | None = None) -> Scores:
        """Returns val's own scores. The model gets the `memory` if that helps it."""
        fitting = val.selection_split()
        fitting.fit_methods()
        if memory:
            choose_retrieval_weight(memory, fitting)
        if self.familiarity:
            self.familiarity.widen_limits(fitting.distances, len(set(map(group_of, fitting.questions))))
        self.formats = common_formats(fitting.choices)
        familiar = self._familiar(val.distances).all(1) & self._shown(question_formats(val.choices))
        self.calibration.fit(replace(val, familiar=familiar), origin)
        groups, totals = val.vocabulary.type_indices(val.questions).to(self.model.device), torch.zeros_like(self.prior)
        for chunk in val.chunks():
            totals.index_add_(0, groups[chunk.rows], self.log_probabilities(chunk.features).exp())
        self.prior = model_prior(totals, self.model.counts)

        def scores(chunk: Chunk) -> Scores:
            return self(chunk.features, val.known[chunk.rows], val.distances[chunk.rows], chunk.choices)

        return Scores(*val.columns(scores))
