"""What turns a model's outputs into its confidence: the correctness model, or one of the papers' own choices."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastvqa.data.groups import group_of
from fastvqa.data.question import Question
from fastvqa.data.vocabulary import UNKNOWN_CHOICE
from fastvqa.methods.model import Outputs, VQAModel
from fastvqa.methods.temperature import LabelledLogits, fit_temperature, fit_temperature_in_chunks, labelled_rows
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
from fastvqa.reliability.selector import Selector
from fastvqa.reliability.unanswerable import importance_weights
from fastvqa.reliability.val_split import SELECTION_FRACTION, selection_mask
from fastvqa.utils.errors import InputError


class ValContext(NamedTuple):
    """How val stands to the training questions."""

    train: Sequence[Question] = ()  # if they are at hand
    is_held_out: bool = False  # whether it was cut from among them, and so is like them
    may_be_shifted: bool = False  # whether it is any other than the run's own val
    overlapping_groups: Collection[str] = ()  # its clusters that training has seen


class Calibration(nn.Module):
    """`--calibration none`, and what the others share. They all give float64 confidences."""

    selection_fraction = SELECTION_FRACTION
    can_overfit = False  # whether it has so many weights that only other questions than its own say anything about it
    scale: Tensor
    shift: Tensor

    def __init__(self, model: VQAModel) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("shift", torch.zeros(1))

    def fit(self, val: EncodedQuestions, origin: ValContext) -> None:
        """Whatever changes an answer, or the order of the risk scores, sees the fitting part of val alone."""

    def metadata(self) -> dict[str, Any] | None:
        """What it stores besides its tensors."""
        return None

    def load_metadata(self, notes: Any) -> None:
        """Takes back its `notes`."""

    def rescale(self, log_p: Tensor) -> Tensor:
        """The distribution over the answers, as log-probabilities."""
        return (log_p * self.scale + self.shift).log_softmax(-1)

    def confidence(self, outputs: Outputs, log_p: Tensor, known: Tensor, familiar: Tensor, choices: Tensor) -> Tensor:
        """In the best answer of `log_p`, which is rescaled, among the choices, and perhaps under another prior."""
        return log_p.amax(1).double().exp().clamp_max(1)

    def risk_score(self, confidence: Tensor, uncalibrated: Tensor) -> Tensor:
        """What the thresholds of risk apply to."""
        return confidence

    def by_answer(self, confidence: Tensor, classes: Tensor) -> Tensor:
        """The confidence once it is known how far each answer can be trusted. The risk score does not see that."""
        return confidence

    def corrected(self, confidence: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """The confidence once prior correction has moved the largest probability from `before` to `after`."""
        return confidence

    def probabilities(self, top: Tensor, confidence: Tensor, choices: Tensor) -> Tensor:
        """The chances [B, k] of the best answers, from their softmax."""
        return top


class TemperatureScaling(Calibration):
    def fit(self, val: EncodedQuestions, origin: ValContext) -> None:
        self.scale.fill_(1 / fit_temperature_in_chunks(val.log_probabilities()))

    def risk_score(self, confidence: Tensor, uncalibrated: Tensor) -> Tensor:
        """All of val fits the temperature, which changes the order. So only the order before it can be tested."""
        return uncalibrated


class _ManyWeights(Calibration):
    selection_fraction, can_overfit = 0.5, True

    def fit_temperature(self, val: EncodedQuestions) -> EncodedQuestions:
        """Returns the part of val on which that was done."""
        fitting = val.selection_split(self.selection_fraction)
        if len(fitting) == len(val):
            raise InputError(f"--calibration {val.model.settings.calibration} needs more images in val")
        self.scale.fill_(1 / fit_temperature_in_chunks(fitting.log_probabilities()))
        return fitting


class VectorScaling(_ManyWeights):
    def __init__(self, model: VQAModel) -> None:
        super().__init__(model)
        self.scale, self.shift = torch.ones(model.counts.shape[1]), torch.zeros(model.counts.shape[1])

    def fit(self, val: EncodedQuestions, origin: ValContext) -> None:
        self.fit_classes(self.fit_temperature(val).log_probabilities(among_choices=False))

    def fit_classes(self, chunks: Callable[[], Iterable[LabelledLogits]]) -> None:
        """Starts from the temperature's fit. A Gaussian prior keeps the many classes that val barely shows near it."""
        count = sum(len(labelled_rows(*chunk)[0]) for chunk in chunks())
        if not count:
            return
        change = self.scale.new_zeros(2, len(self.scale), requires_grad=True)
        solver = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            total = change.square().sum() / (2 * count)
            total.backward()
            for log_p, target, share in (labelled_rows(*chunk) for chunk in chunks()):
                fitted = (log_p * self.scale * (1 + 0.2 * change[0]) + change[1]).log_softmax(1)
                loss = -(fitted.gather(1, target) * share).sum() / count
                loss.backward()
                total = total.detach() + loss.detach()
            return total

        solver.step(objective)
        self.scale *= 1 + 0.2 * change.detach()[0]
        self.shift += change.detach()[1]


class SelectorCalibration(_ManyWeights):
    def __init__(self, model: VQAModel) -> None:
        super().__init__(model)
        self.selector = Selector(model.counts.shape[1], len(model.members) * model.backbone.width)

    def fit(self, val: EncodedQuestions, origin: ValContext) -> None:
        fitting = self.fit_temperature(val)
        scores = torch.from_numpy(fitting.outcomes(fitting.best_answers()[1]).score).to(self.scale)
        log_probabilities = fitting.log_probabilities(among_choices=False)

        def chunks() -> Iterable[tuple[Tensor, Tensor, Tensor]]:
            for (log_p, _, _), chunk in zip(log_probabilities(), fitting.chunks(), strict=True):
                yield (
                    restrict_to_choices(self.rescale(log_p), chunk.choices),
                    torch.cat(chunk.features[: len(val.model.members)], 1),
                    scores[chunk.rows],
                )

        self.selector.fit(chunks)

    def confidence(self, outputs: Outputs, log_p: Tensor, known: Tensor, familiar: Tensor, choices: Tensor) -> Tensor:
        return self.selector(log_p, torch.cat(list(outputs.features), 1)).double()


class Correctness(Calibration):
    """The chance that the answer is right, which leaves room for answers outside the vocabulary."""

    head_temperatures: Tensor
    logistic: CorrectnessModel
    corrections: Sequence[float] = ()  # of each answer's log-odds; empty on the run's own val
    discount = 1.0  # by which the confidence falls, if trained pictures helped to fit it
    unknown: float  # the confidence for a question of which no word is known
    in_vocabulary: float  # the share of wrong answers for which another of the model's answers was right

    def __init__(self, model: VQAModel) -> None:
        super().__init__(model)
        self.register_buffer("head_temperatures", torch.ones(len(model.members[0].method.heads) + bool(model.memory)))

    def fit(self, val: EncodedQuestions, origin: ValContext) -> None:
        """Under a shift from the training prior, it also learns how far each answer can be trusted."""
        self.scale.fill_(1 / fit_temperature_in_chunks(val.log_probabilities()))
        sample = val.selection_split().sample()
        heads = val.model.outputs(sample.features).heads
        labelled = (restrict_with_labels(logits, sample.target, sample.score, sample.choices) for logits in heads)
        self.head_temperatures = self.scale.new_tensor([fit_temperature(*head) for head in labelled])

        known = val.known.cpu().numpy()
        rows, is_open = known & val.familiar.cpu().numpy(), (choice_counts(val.choices) == 0).cpu().numpy()
        with_unknown = bool((known_fraction(val.choices).cpu().numpy()[rows] < 1).any())

        def evidence(chunk: Chunk) -> tuple[Tensor, Tensor]:
            return self._evidence(val.model.outputs(chunk.features), chunk.choices, with_unknown)

        log_odds, classes = (column.cpu() for column in val.columns(evidence))
        correct, answer_count = val.outcomes(classes).correct, len(val.vocabulary.answers)
        unanswerable = (val.target[:, 0] < 0).cpu().numpy()
        like_val = origin.train if origin.is_held_out and is_open.all() else ()  # a choice is never out of reach
        importance = importance_weights(unanswerable, like_val, val.vocabulary, val.model.settings.min_answer_count)
        answers = one_hot(classes.numpy()[rows], answer_count) if origin.may_be_shifted else None
        fitting = selection_mask(val.questions)[rows]
        self.logistic = CorrectnessModel.fit(log_odds[rows], correct[rows], fitting, importance[rows], answers)
        if answers is not None:
            self.corrections = self.logistic.fit_corrections(
                self.logistic(log_odds, classes)[rows], correct[rows], answers
            )
        self.discount = 1.0
        if origin.overlapping_groups:
            is_new = rows & [group_of(question) not in origin.overlapping_groups for question in val.questions]
            confidence = self.by_answer(self.logistic(log_odds, classes), classes).numpy()
            guess = chance_accuracy(val.choices, answer_count).mean().item()
            self.discount = _discount(confidence, correct, is_new, guess)
        # Until val shows otherwise, an answer to words that were never seen is a blind guess.
        unknown, wrong = ~known & is_open, (correct == 0) & is_open
        self.unknown = float((correct[unknown].sum() + 1 / answer_count) / (unknown.sum() + 1))
        self.in_vocabulary = float((np.sum(wrong & ~unanswerable) + 1) / (wrong.sum() + 2))

    def metadata(self) -> dict[str, Any]:
        return {
            "model": asdict(self.logistic),
            "corrections": self.corrections,
            "discount": self.discount,
            "unknown": self.unknown,
            "in_vocabulary": self.in_vocabulary,
        }

    def load_metadata(self, notes: Any) -> None:
        self.logistic, self.corrections = CorrectnessModel(**notes["model"]), notes["corrections"]
        self.unknown, self.in_vocabulary = notes["unknown"], notes["in_vocabulary"]
        self.discount = notes["discount"]

    def _evidence(self, outputs: Outputs, choices: Tensor, with_unknown: bool) -> tuple[Tensor, Tensor]:
        """The log-odds [B, H] of the model's answer against all others in each head, and that answer.

        `with_unknown` adds two columns: how many of the choices the model knows, and whether it chose an unknown one.
        """
        answer = restrict_to_choices(outputs.log_p, choices).argmax(1, keepdim=True)
        pairs = zip(outputs.heads, self.head_temperatures, strict=True)
        scaled = (restrict_to_choices(logits / temperature, choices) for logits, temperature in pairs)
        log_odds = [z.gather(1, answer) - z.scatter(1, answer, -torch.inf).logsumexp(1, True) for z in scaled]
        if with_unknown:
            is_unknown = torch.cat([torch.zeros_like(outputs.log_p, dtype=torch.bool), choices == UNKNOWN_CHOICE], 1)
            log_odds += [known_fraction(choices).log()[:, None], is_unknown.gather(1, answer)]
        return torch.cat([column.double() for column in log_odds], 1), answer[:, 0]

    def confidence(self, outputs: Outputs, log_p: Tensor, known: Tensor, familiar: Tensor, choices: Tensor) -> Tensor:
        """No label says how the model fares on what is unfamiliar, and so its answer there counts as a blind guess."""
        chance = self.logistic(*self._evidence(outputs, choices, len(self.logistic.ranking) > len(outputs.heads)))
        guess = chance_accuracy(choices, outputs.log_p.shape[1])
        without_words = torch.where(choice_counts(choices) > 0, guess, self.unknown)
        return torch.where(known, torch.where(familiar, chance, chance.minimum(guess)), without_words)

    def by_answer(self, confidence: Tensor, classes: Tensor) -> Tensor:
        if self.corrections:
            confidence = self.logistic.with_corrections(confidence, classes, self.corrections)
        return self.discount * confidence

    def corrected(self, confidence: Tensor, before: Tensor, after: Tensor) -> Tensor:
        return carry_confidence(confidence, before, after)

    def probabilities(self, top: Tensor, confidence: Tensor, choices: Tensor) -> Tensor:
        best, others = confidence[:, None], top[:, 1:]
        shares = others / torch.maximum(1 - top[:, :1], others.sum(1, keepdim=True)).clamp_min(1e-300)
        within_reach = torch.full_like(best, self.in_vocabulary).masked_fill(choice_counts(choices)[:, None] > 0, 1)
        return torch.cat([best, torch.minimum(shares * within_reach * (1 - best), best)], 1)


def _discount(confidence: Floats, correct: Floats, is_new: NDArray[np.bool_], guess: float) -> float:
    """Return the factor that brings the confidence on new pictures down to how often they were answered rightly.

    One more question counts, at the mean confidence and as a blind `guess`. So with no new picture, that is all.
    """
    claimed = confidence[is_new].sum() + confidence.mean()
    return min(1.0, float((correct[is_new].sum() + guess) / claimed))


CALIBRATIONS: dict[str, type[Calibration]] = {
    "correctness": Correctness,
    "temperature": TemperatureScaling,
    "none": Calibration,
    "vector": VectorScaling,
    "selector": SelectorCalibration,
}
