"""Turns a model's features into its answers, their confidence and their risk score, both in fitting and in serving.

Despite its name, a higher risk score is safer: under `--risk`, a question is answered if its risk score reaches a
threshold. One part of val, the selection split, fits the risk score, and the rest tests the thresholds. So they hold
only for questions like val's. Any other question gets the risk score `NEVER`, which is below every threshold:

- one of which the model knows no word;
- one whose image, wording or premise is out of distribution, or that has a new word;
- one in a format that val lacks. A question is open, or has choices of which the model knows all, some or none.

Shapes: B questions, C answers in the vocabulary, K choices (0 if no question has any), and the k best answers.
`restrict_to_choices` gives C + K columns, of which an open question uses the first C, and any other the last K.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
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
from fastvqa.reliability.out_of_distribution import NEW_WORD, OutOfDistributionDetector, is_in_distribution
from fastvqa.reliability.prior import model_prior
from fastvqa.reliability.retrieval_weight import choose_retrieval_weight
from fastvqa.reliability.risk import NEVER


class Scores(NamedTuple):
    """The scorer's results, with a row for each question. Real numbers are float64."""

    classes: Tensor  # [B, k], the best first, as `Vocabulary.answer` reads them; -1 where there are fewer answers
    probabilities: Tensor  # [B, k]
    confidence: Tensor  # [B], in the best answer
    known: Tensor  # [B]: whether the model knows any word of the question
    within_limits: Tensor  # [B, DISTANCES]: whether it passes each test of the out-of-distribution detector
    question_format: Tensor  # [B]: one of `QUESTION_FORMATS`
    format_in_val: Tensor  # [B]: whether that format was common in val
    risk_score: Tensor  # [B]
    uncalibrated_classes: Tensor  # [B]: the model's answer before calibration and prior correction
    uncalibrated_confidence: Tensor  # [B]: the model's own probability of that answer


def ranked_log_probabilities(rescaled: Tensor, choices: Tensor, prior_shift: Tensor | None) -> Tensor:
    """Return what the answers are ranked by, [B, C + K]: `rescaled`, after any prior correction, among any choices."""
    if prior_shift is not None:
        rescaled = (rescaled + prior_shift).log_softmax(-1)
    return restrict_to_choices(rescaled, choices)


def _best_answers(log_p: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Return the `top` largest log-probabilities of each row [B, k], or all if there are fewer, and their columns."""
    if top > 1:
        return log_p.topk(min(top, log_p.shape[1]))
    values, columns = fk.row_max(log_p)  # which is several times as fast
    return values[:, None], columns[:, None]


class Scorer(nn.Module):
    """A model, together with all that was fitted for it on val.

    Args:
        model: The trained model, whose settings name the kind of calibration.
        detector: Finds out-of-distribution inputs. Without one, every input counts as in-distribution.
        formats: The question formats that were common in val. `fit` sets them.
    """

    # The prior over answers that the model acts on, for prior correction. The last row is for any unknown type.
    prior: Tensor  # [question types + 1, C]

    def __init__(
        self, model: VQAModel, detector: OutOfDistributionDetector | None = None, formats: Sequence[int] = (OPEN,)
    ) -> None:
        super().__init__()
        self.model = model
        self.familiarity = detector  # its tensors are stored under this name
        self.formats = formats
        self.calibration = CALIBRATIONS[model.settings.calibration](model).to(model.device)
        self.register_buffer("prior", torch.zeros_like(model.counts))

    def log_probabilities(self, features: Sequence[Tensor]) -> Tensor:
        """Return the model's log-probabilities [B, C], rescaled by the calibration."""
        return self.calibration.rescale(self.model.log_probabilities(features))

    def forward(
        self,
        features: Sequence[Tensor],
        has_known_word: Tensor,
        distances: Tensor,
        choices: Tensor,
        prior_shift: Tensor | None = None,
        top: int = 1,
    ) -> Scores:
        """Answer a batch of questions.

        It selects with `torch.where` and never branches on a value, so that it can be exported to ONNX.

        Args:
            features: As `VQAModel.encode` gives them.
            has_known_word: [B], whether the model knows any word of the question.
            distances: [B, DISTANCES], from the training data, as the detector measures them.
            choices: [B, K], as `Vocabulary.choices` gives them.
            prior_shift: [B, C], added to the log-probabilities to correct them towards another prior.
            top: How many of the best answers to return.
        """
        calibration = self.calibration

        # 1. Rank the answers, as the model does by itself and as it does after rescaling and prior correction.
        outputs = self.model.outputs(features)
        uncalibrated_log_p, uncalibrated_classes = fk.row_max(restrict_to_choices(outputs.log_p, choices))
        uncalibrated_confidence = uncalibrated_log_p.double().exp().clamp_max(1)
        rescaled = calibration.rescale(outputs.log_p)
        log_p = ranked_log_probabilities(rescaled, choices, prior_shift)
        best_log_p, best_classes = _best_answers(log_p, top)
        best_softmax = best_log_p.double().exp()

        # 2. Find the questions to which the evidence of val applies.
        within_limits = self._within_limits(distances)
        inputs_in_distribution = is_in_distribution(within_limits)
        question_format = question_formats(choices)
        format_in_val = self._is_in_val(question_format)
        # The confidence carries over to choices from any val. It does not carry over to open questions from a val of
        # choices, which never shows how often the right answer lies outside the vocabulary.
        format_is_calibrated = format_in_val | (question_format != OPEN)
        is_calibrated = has_known_word & inputs_in_distribution & format_is_calibrated
        is_guaranteed = has_known_word & inputs_in_distribution & format_in_val & within_limits[:, NEW_WORD]

        # 3. Take the confidence, and the risk score from it. The risk score comes before step 4, whose adjustments
        # reorder the questions and are fitted on all of val, including the part that tests the thresholds.
        confidence = calibration.confidence(
            outputs, log_p, has_known_word=has_known_word, in_distribution=is_calibrated, choices=choices
        )
        risk_score = torch.where(is_guaranteed, calibration.risk_score(confidence, uncalibrated_confidence), NEVER)

        # 4. Adjust the confidence that is reported: by how far this answer can be trusted, for the prior correction,
        # and for choices outside the vocabulary.
        adjusted = calibration.adjust_for_answer(confidence, uncalibrated_classes)
        confidence = torch.where(is_calibrated, adjusted, confidence)
        if prior_shift is not None:
            before_shift = restrict_to_choices(rescaled, choices).amax(1).double().exp()
            adjusted = calibration.adjust_for_prior(confidence, before=before_shift, after=best_softmax[:, 0])
            # Unlike `is_calibrated`, this includes a question with no known word, whose answer the shift also changes.
            confidence = torch.where(inputs_in_distribution & format_is_calibrated, adjusted, confidence)
        # Unless val shows otherwise, a choice outside the vocabulary is as likely to be right as a known one.
        confidence = torch.where(format_in_val, confidence, confidence * known_fraction(choices))
        chance = chance_accuracy(choices, rescaled.shape[1])
        confidence = torch.where(question_format == NONE_KNOWN, chance, confidence)

        return Scores(
            classes=best_classes.masked_fill(best_log_p.isneginf(), -1),
            probabilities=calibration.probabilities(best_softmax, confidence, choices),
            confidence=confidence,
            known=has_known_word,
            within_limits=within_limits,
            question_format=question_format,
            format_in_val=format_in_val,
            risk_score=risk_score,
            uncalibrated_classes=uncalibrated_classes,
            uncalibrated_confidence=uncalibrated_confidence,
        )

    @torch.no_grad()
    def fit(self, val: EncodedQuestions, context: ValContext, retrieval_head: Retriever | None = None) -> Scores:
        """Fit everything but the risk thresholds on val, and return val's scores, on which those are then tested.

        Whatever decides an answer, or whether it may pass a threshold, is fitted on val's selection split alone. The
        model must come without a retrieval head, and is given `retrieval_head` if that improves its Brier score.
        """
        selection = val.selection_split()
        selection.fit_methods()
        if retrieval_head:
            choose_retrieval_weight(retrieval_head, selection)
        if self.familiarity:
            group_count = len(selection.questions.group_names.distinct())
            self.familiarity.widen_limits(selection.distances, group_count)
        self.formats = common_formats(selection.choices)

        inputs_in_distribution = is_in_distribution(self._within_limits(val.distances))
        in_distribution = inputs_in_distribution & self._is_in_val(question_formats(val.choices))
        self.calibration.fit(replace(val, in_distribution=in_distribution), context)
        self._fit_prior(val)

        def score(chunk: Chunk) -> Scores:
            return self(chunk.features, val.has_known_word[chunk.rows], val.distances[chunk.rows], chunk.choices)

        return Scores(*val.map_chunks(score))

    def _fit_prior(self, val: EncodedQuestions) -> None:
        """Set `prior` from the mean prediction for each question type."""
        question_types = val.vocabulary.type_indices(val.questions).to(self.model.device)
        totals = torch.zeros_like(self.prior)
        for chunk in val.chunks():
            totals.index_add_(0, question_types[chunk.rows], self.log_probabilities(chunk.features).exp())
        self.prior = model_prior(totals, self.model.counts)

    def _within_limits(self, distances: Tensor) -> Tensor:
        """Return whether each of the distances [B, DISTANCES] lies within the detector's limits."""
        if self.familiarity:
            return self.familiarity(distances)
        return torch.ones_like(distances, dtype=torch.bool)

    def _is_in_val(self, question_format: Tensor) -> Tensor:
        """Return whether each of these formats [B] was common in val."""
        by_format = [each in self.formats for each in QUESTION_FORMATS]
        return question_format.new_tensor(by_format, dtype=torch.bool)[question_format]
