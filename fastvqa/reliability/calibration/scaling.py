"""Temperature scaling and vector scaling (Guo et al. 2017), whose confidence is the largest rescaled probability."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fastvqa.methods.model import VQAModel
from fastvqa.methods.temperature import LabelledLogits, fit_temperature_in_chunks, labelled_rows
from fastvqa.reliability.calibration.base import Calibration, HighCapacityCalibration, ValContext
from fastvqa.reliability.encoded import EncodedQuestions

_SCALE_STD = 0.2  # of the Gaussian prior on a class's scale, relative to the temperature's; a shift's is 1


class TemperatureScaling(Calibration):
    """`--calibration temperature`: one scale for all log-probabilities."""

    def fit(self, val: EncodedQuestions, context: ValContext) -> None:
        """Fit the temperature by cross-entropy on all of val."""
        self.scale.fill_(1 / fit_temperature_in_chunks(val.log_probabilities()))

    def risk_score(self, confidence: Tensor, uncalibrated: Tensor) -> Tensor:
        """Return the probability before scaling.

        A temperature changes the order of the questions' confidences, and all of val fitted it. So no question is left
        on which thresholds of the scaled confidence could be tested.
        """
        return uncalibrated


class VectorScaling(HighCapacityCalibration):
    """`--calibration vector`: a scale and a shift for each class."""

    def __init__(self, model: VQAModel) -> None:
        super().__init__(model)
        class_count = model.counts.shape[1]
        self.scale = torch.ones(class_count)
        self.shift = torch.zeros(class_count)

    def fit(self, val: EncodedQuestions, context: ValContext) -> None:
        """Fit a temperature, and then each class's scale and shift, on val's selection split."""
        selection = self.fit_temperature(val)
        self.fit_classes(selection.log_probabilities(among_choices=False))

    def fit_classes(self, chunks: Callable[[], Iterable[LabelledLogits]]) -> None:
        """Fit each class's scale and shift by cross-entropy. Each call of `chunks` is one pass over the data.

        A Gaussian prior holds them near their present values, since most classes hardly occur in val.
        """
        count = sum(len(labelled_rows(*chunk)[0]) for chunk in chunks())
        if not count:
            return
        # Row 0 changes the scales and row 1 the shifts, each in standard deviations of its prior.
        change = self.scale.new_zeros(2, len(self.scale), requires_grad=True)
        solver = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            total = change.square().sum() / (2 * count)
            total.backward()
            for chunk in chunks():
                log_p, target, target_weight = labelled_rows(*chunk)
                fitted = (log_p * self.scale * (1 + _SCALE_STD * change[0]) + change[1]).log_softmax(1)
                loss = -(fitted.gather(1, target) * target_weight).sum() / count
                loss.backward()  # chunk by chunk, so that only one chunk's graph is in memory
                total = total.detach() + loss.detach()
            return total

        solver.step(objective)
        scale_change, shift_change = change.detach()
        self.scale *= 1 + _SCALE_STD * scale_change
        self.shift += shift_change
