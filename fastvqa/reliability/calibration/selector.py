"""The Selector (Whitehead et al. 2022): an MLP that predicts the VQA accuracy of the model's best answer."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvqa.methods.model import Outputs, VQAModel
from fastvqa.reliability.calibration.base import HighCapacityCalibration, ValContext
from fastvqa.reliability.encoded import EncodedQuestions
from fastvqa.reliability.multiple_choice import restrict_to_choices

_HIDDEN_WIDTH = 128
_TOP = 10  # how many of the largest probabilities the MLP also gets in sorted order
_BATCH_SIZE = 128
_MAX_EPOCHS = 100
_PATIENCE = 10  # epochs without improvement, after which training stops


class Examples(NamedTuple):
    """A chunk of the Selector's training data."""

    log_p: Tensor  # [n, C + K]: over the C classes and then any K choices
    features: Tensor  # [n, width]
    scores: Tensor  # [n]: the VQA accuracy of the best answer


class Selector(nn.Module):
    """The MLP. It adds a correction to the log-odds of the best answer, so untrained it returns that probability."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.classes = classes
        self.top = min(_TOP, classes)
        self.hidden = nn.Linear(classes + self.top + width, _HIDDEN_WIDTH)
        self.out = nn.Linear(_HIDDEN_WIDTH, 1)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, log_p: Tensor, features: Tensor) -> Tensor:
        """Return the predicted accuracy [B]. `log_p` may have columns for choices after those of the classes."""
        p = log_p.exp()
        largest = p.topk(self.top).values
        inputs = torch.cat([p[:, : self.classes], largest, F.normalize(features, dim=1)], 1)
        correction = self.out(self.hidden(inputs).relu())[:, 0]
        return (largest[:, 0].logit(1e-6) + correction).sigmoid()

    @torch.enable_grad()
    def fit(self, chunks: Callable[[], Iterable[Examples]]) -> None:
        """Train on the first four fifths of each chunk, and keep the epoch that did best on the rest.

        Each call of `chunks` is one pass over the data.
        """
        optimiser = torch.optim.AdamW(self.parameters(), lr=1e-3)
        best_error = math.inf
        best_state = {}
        stale_epochs = 0
        for _ in range(_MAX_EPOCHS):
            error = self._held_out_error(chunks())
            if error < best_error:
                best_error = error
                best_state = {name: value.clone() for name, value in self.state_dict().items()}
                stale_epochs = 0
            else:
                stale_epochs += 1
                if stale_epochs == _PATIENCE:
                    break
            self._train_epoch(chunks(), optimiser)
        self.load_state_dict(best_state)

    def _train_epoch(self, chunks: Iterable[Examples], optimiser: torch.optim.Optimizer) -> None:
        for log_p, features, scores in chunks:
            order = torch.randperm(_training_rows(len(scores))).to(scores.device)
            for rows in order.split(_BATCH_SIZE):
                optimiser.zero_grad()
                F.mse_loss(self(log_p[rows], features[rows]), scores[rows]).backward()
                optimiser.step()

    @torch.no_grad()
    def _held_out_error(self, chunks: Iterable[Examples]) -> float:
        """Return the sum of squared errors over the last fifth of each chunk."""
        sums = []
        for log_p, features, scores in chunks:
            errors = self(log_p, features) - scores
            sums.append(errors[_training_rows(len(scores)) :].square().sum().item())
        return sum(sums)


def _training_rows(count: int) -> int:
    """Return how many of a chunk's `count` rows are trained on."""
    return count - count // 5


class SelectorCalibration(HighCapacityCalibration):
    """`--calibration selector`: the confidence is a `Selector`'s prediction, after temperature scaling."""

    def __init__(self, model: VQAModel) -> None:
        super().__init__(model)
        self.selector = Selector(model.counts.shape[1], len(model.members) * model.backbone.width)

    def fit(self, val: EncodedQuestions, context: ValContext) -> None:
        """Fit a temperature, and then the Selector, on val's selection split."""
        selection = self.fit_temperature(val)
        _, classes = selection.best_answers()
        scores = torch.from_numpy(selection.outcomes(classes).score).to(self.scale)
        log_probabilities = selection.log_probabilities(among_choices=False)
        member_count = len(val.model.members)  # any features after theirs are the retrieval head's

        def chunks() -> Iterable[Examples]:
            for (log_p, _, _), chunk in zip(log_probabilities(), selection.chunks(), strict=True):
                yield Examples(
                    log_p=restrict_to_choices(self.rescale(log_p), chunk.choices),
                    features=torch.cat(chunk.features[:member_count], 1),
                    scores=scores[chunk.rows],
                )

        self.selector.fit(chunks)

    def confidence(
        self, outputs: Outputs, log_p: Tensor, has_known_word: Tensor, in_distribution: Tensor, choices: Tensor
    ) -> Tensor:
        """Return the accuracy [B] that the Selector predicts for the best answer."""
        return self.selector(log_p, torch.cat(list(outputs.features), 1)).double()
