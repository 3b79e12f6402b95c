"""The Selector (Whitehead et al. 2022): an MLP that predicts the VQA accuracy of the best answer."""

import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WIDTH = 128
_TOP = 10
_PATIENCE = 10  # epochs


class Selector(nn.Module):
    """It adds a correction to the log-odds of the best answer, and so starts from temperature scaling."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.classes, self.top = classes, min(_TOP, classes)
        self.hidden = nn.Linear(classes + self.top + width, _WIDTH)
        self.out = nn.Linear(_WIDTH, 1)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, log_p: Tensor, features: Tensor) -> Tensor:
        """`log_p` may have the columns of choices after those of the classes."""
        p = log_p.exp()
        best = p.topk(self.top).values
        inputs = torch.cat([p[:, : self.classes], best, F.normalize(features, dim=1)], 1)
        return (best[:, 0].logit(1e-6) + self.out(self.hidden(inputs).relu())[:, 0]).sigmoid()

    @torch.enable_grad()
    def fit(self, chunks: Callable[[], Iterable[tuple[Tensor, Tensor, Tensor]]]) -> None:
        """Each call of `chunks` is one pass over log-probabilities, features and the best answers' VQA scores.

        Trains on the first four fifths of each chunk, and keeps the epoch that did best on the rest.
        """
        optimiser = torch.optim.AdamW(self.parameters(), lr=1e-3)

        def cut(scores: Tensor) -> int:
            return len(scores) - len(scores) // 5

        @torch.no_grad()
        def held_out_error() -> float:
            errors = ((self(log_p, x) - scores)[cut(scores) :] for log_p, x, scores in chunks())
            return sum(error.square().sum().item() for error in errors)

        least_error, best_state, stale_epochs = math.inf, {}, 0
        for _ in range(100):
            if (error := held_out_error()) < least_error:
                least_error, stale_epochs = error, 0
                best_state = {name: value.clone() for name, value in self.state_dict().items()}
            elif (stale_epochs := stale_epochs + 1) == _PATIENCE:
                break
            for log_p, features, scores in chunks():
                for rows in torch.randperm(cut(scores)).to(scores.device).split(128):
                    optimiser.zero_grad()
                    F.mse_loss(self(log_p[rows], features[rows]), scores[rows]).backward()
                    optimiser.step()
        self.load_state_dict(best_state)
