"""`--calibration correctness`, the default: the confidence is the fitted probability that the answer is right.

Unlike a softmax, this leaves room for the right answer to lie outside the vocabulary. The logistic model itself is
`CorrectnessModel`. This module gives it its inputs, and decides what to say where it does not apply.

An open question has no choices. An unanswerable one has its right answer outside the vocabulary. The selection split is
the part of val that may decide the order of the confidences; the rest is kept to test the risk thresholds.

Shapes: B questions, C answers in the vocabulary, K choices (0 if no question has any), and H heads of the model.
`restrict_to_choices` gives C + K columns, of which an open question uses the first C, and any other the last K.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.vocabulary import UNKNOWN_CHOICE
from fastvqa.methods.model import Outputs, VQAModel
from fastvqa.methods.temperature import fit_temperature, fit_temperature_in_chunks
from fastvqa.reliability.calibration.base import Calibration, ValContext
from fastvqa.reliability.calibration.unanswerable import importance_weights
from fastvqa.reliability.correctness_model import CorrectnessModel, one_hot
from fastvqa.reliability.encoded import Chunk, EncodedQuestions
from fastvqa.reliability.metrics import Floats
from fastvqa.reliability.multiple_choice import (
    chance_accuracy,
    choice_counts,
    known_fraction,
    restrict_to_choices,
    restrict_with_labels,
)
from fastvqa.reliability.prior import carry_confidence
from fastvqa.reliability.val_split import selection_mask


class CorrectnessCalibration(Calibration):
    """Predicts whether the answer is right, from its log-odds against all other answers in each head."""

    head_temperatures: Tensor  # [H]
    logistic: CorrectnessModel
    corrections: Sequence[float] = ()  # added to the log-odds of each answer; empty if fitted on the run's own val
    discount = 1.0  # multiplies the confidence; below 1 only if images from training helped to fit it
    unknown_words_confidence: float  # for an open question of which the model knows no word
    in_vocabulary_fraction: float  # of the wrong answers, those where the right one was in the vocabulary

    def __init__(self, model: VQAModel) -> None:
        super().__init__(model)
        head_count = len(model.members[0].method.heads)
        if model.memory:  # the retrieval head
            head_count += 1
        self.register_buffer("head_temperatures", torch.ones(head_count))

    def fit(self, val: EncodedQuestions, context: ValContext) -> None:
        """Fit the temperatures, the logistic model, and the confidence for the cases that this model does not cover."""
        self._fit_temperatures(val)
        has_known_word = val.has_known_word.cpu().numpy()
        is_usable = has_known_word & val.in_distribution.cpu().numpy()  # the logistic model is for these alone
        log_odds, classes = self._inputs_for_val(val, is_usable)
        correct = val.outcomes(classes).correct
        is_open = (choice_counts(val.choices) == 0).cpu().numpy()
        is_unanswerable = (val.target[:, 0] < 0).cpu().numpy()  # no reference answer has a class
        answer_count = len(val.vocabulary.answers)

        # Val is reweighted to have about as many unanswerable questions as the larger training set suggests. That needs
        # a val that was split off from it, and open questions, since one with choices can always be answered.
        train = context.train if context.is_held_out and is_open.all() else None
        importance = importance_weights(is_unanswerable, train, val.vocabulary, val.model.settings.min_answer_count)
        # Under another prior than training's, some answers deserve more trust than others at the same log-odds.
        answers = None
        if context.may_be_shifted:
            answers = one_hot(classes.numpy()[is_usable], answer_count)
        self.logistic = CorrectnessModel.fit(
            log_odds[is_usable],
            correct[is_usable],
            is_selection=selection_mask(val.questions)[is_usable],
            importance=importance[is_usable],
            answers=answers,
        )
        if context.out_of_fold:
            self.logistic = self.logistic.corrected(context.out_of_fold.fit())
        if answers is not None:
            probability = self.logistic(log_odds, classes)
            self.corrections = self.logistic.fit_corrections(probability[is_usable], correct[is_usable], answers)

        self.discount = 1.0  # reset first, so that `adjust_for_answer` below gives the undiscounted confidence
        if context.overlapping_groups and not context.out_of_fold:  # it was fitted on images from training
            is_new = is_usable & ~val.questions.group_names.is_in(context.overlapping_groups)
            confidence = self.adjust_for_answer(self.logistic(log_odds, classes), classes).numpy()
            chance = chance_accuracy(val.choices, answer_count).mean().item()
            self.discount = _discount(confidence, correct, is_new, chance)

        # One imagined question at chance accuracy is added, which is all that there is if val has no such question.
        all_words_unknown = ~has_known_word & is_open
        right_count = correct[all_words_unknown].sum() + 1 / answer_count
        self.unknown_words_confidence = float(right_count / (all_words_unknown.sum() + 1))
        is_wrong = (correct == 0) & is_open
        self.in_vocabulary_fraction = float((np.sum(is_wrong & ~is_unanswerable) + 1) / (is_wrong.sum() + 2))

    def _fit_temperatures(self, val: EncodedQuestions) -> None:
        """Fit the temperature of the reported probabilities, and one for each head's logits."""
        self.scale.fill_(1 / fit_temperature_in_chunks(val.log_probabilities()))  # `rescale` multiplies by it
        # The heads' temperatures change the order of the confidences, so only the selection split may fit them.
        sample = val.selection_split().sample()
        temperatures = []
        for logits in val.model.outputs(sample.features).heads:
            labelled = restrict_with_labels(logits, sample.target, sample.score, sample.choices)
            temperatures.append(fit_temperature(*labelled))
        self.head_temperatures = self.scale.new_tensor(temperatures)

    def _inputs_for_val(self, val: EncodedQuestions, is_usable: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        """Return `_inputs` for all of val, on the CPU."""
        with_unknown_choices = bool((known_fraction(val.choices).cpu().numpy()[is_usable] < 1).any())

        def inputs(chunk: Chunk) -> tuple[Tensor, Tensor]:
            return self._inputs(val.model.outputs(chunk.features), chunk.choices, with_unknown_choices)

        log_odds, classes = val.map_chunks(inputs)
        return log_odds.cpu(), classes.cpu()

    def _inputs(self, outputs: Outputs, choices: Tensor, with_unknown_choices: bool) -> tuple[Tensor, Tensor]:
        """Return the logistic model's inputs: the log-odds [B, H] of the model's answer, and that answer [B].

        `with_unknown_choices` adds two columns to the log-odds, for choices outside the vocabulary: the log of the
        fraction of the choices that the model knows, and whether it picked an unknown one.
        """
        _, answer = fk.row_max(restrict_to_choices(outputs.log_p, choices))
        columns = []
        for logits, temperature in zip(outputs.heads, self.head_temperatures, strict=True):
            if choices.shape[1]:  # the limits in `restrict_to_choices` are for logits that are already scaled
                columns.append(fk.log_odds(restrict_to_choices(logits / temperature, choices), answer))
            else:
                columns.append(fk.log_odds(logits, answer, temperature))
        if with_unknown_choices:
            is_unknown = torch.cat([torch.zeros_like(outputs.log_p, dtype=torch.bool), choices == UNKNOWN_CHOICE], 1)
            columns.append(known_fraction(choices).log())
            columns.append(is_unknown.gather(1, answer[:, None])[:, 0])
        return torch.stack([column.double() for column in columns], 1), answer

    def metadata(self) -> dict[str, Any]:
        """Return the fitted numbers that are not tensors. The keys are part of the stored format."""
        return {
            "model": asdict(self.logistic),
            "corrections": self.corrections,
            "discount": self.discount,
            "unknown": self.unknown_words_confidence,
            "in_vocabulary": self.in_vocabulary_fraction,
        }

    def load_metadata(self, metadata: Any) -> None:
        """Restore what `metadata` returned."""
        self.logistic = CorrectnessModel(**metadata["model"])
        self.corrections = metadata["corrections"]
        self.discount = metadata["discount"]
        self.unknown_words_confidence = metadata["unknown"]
        self.in_vocabulary_fraction = metadata["in_vocabulary"]

    def confidence(
        self, outputs: Outputs, log_p: Tensor, has_known_word: Tensor, in_distribution: Tensor, choices: Tensor
    ) -> Tensor:
        """Return the probability [B] that the model's answer is right.

        No label shows how the model does on out-of-distribution inputs, so there it is at most chance accuracy.
        """
        # `ranking` has a weight for each input, so it is longer if it was fitted with the extra columns of `_inputs`.
        with_unknown_choices = len(self.logistic.ranking) > len(outputs.heads)
        probability = self.logistic(*self._inputs(outputs, choices, with_unknown_choices))
        chance = chance_accuracy(choices, outputs.log_p.shape[1])
        if_words_known = torch.where(in_distribution, probability, probability.minimum(chance))
        if_words_unknown = torch.where(choice_counts(choices) > 0, chance, self.unknown_words_confidence)
        return torch.where(has_known_word, if_words_known, if_words_unknown)

    def log_odds(self, confidence: Floats) -> Floats:
        """Return the logistic model's log-odds behind the confidences of in-distribution questions."""
        return self.logistic.logit(torch.from_numpy(confidence / self.discount)).numpy()

    def adjust_for_answer(self, confidence: Tensor, classes: Tensor) -> Tensor:
        """Return the confidence after each answer's correction, and the discount."""
        if self.corrections:
            confidence = self.logistic.with_corrections(confidence, classes, self.corrections)
        return self.discount * confidence

    def adjust_for_prior(self, confidence: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """Return an estimate for the corrected answer, since the logistic model judged the uncorrected one.

        `before` and `after` [B] are the largest softmax probability without and with the prior correction.
        """
        return carry_confidence(confidence, before, after)

    def probabilities(self, top: Tensor, confidence: Tensor, choices: Tensor) -> Tensor:
        """Return the probabilities [B, k] of the k best answers, the first of which is the confidence.

        The others divide the probability that another known answer is right, in proportion to their softmax values
        in `top`. If that would put one level with the first or above it, as for a guess, they instead keep the ratios
        to the first that they have in `top`.
        """
        best = confidence[:, None]
        others = top[:, 1:]
        remaining_mass = torch.maximum(1 - top[:, :1], others.sum(1, keepdim=True)).clamp_min(1e-300)
        proportions = others / remaining_mass
        has_choices = choice_counts(choices)[:, None] > 0  # then the right answer is always one of them
        answerable = torch.full_like(best, self.in_vocabulary_fraction).masked_fill(has_choices, 1)
        divided = proportions * answerable * (1 - best)
        in_ratio = best * others / top[:, :1]
        return torch.cat([best, torch.where(divided[:, :1] < best, divided, in_ratio)], 1)


def _discount(confidence: Floats, correct: Floats, is_new: NDArray[np.bool_], chance: float) -> float:
    """Return the factor that brings the confidence on new images down to the accuracy on them.

    One imagined question is added, with the mean confidence and the accuracy `chance`. So if no image is new, the mean
    confidence falls to chance accuracy.
    """
    claimed = confidence[is_new].sum() + confidence.mean()
    achieved = correct[is_new].sum() + chance
    return min(1.0, float(achieved / claimed))
