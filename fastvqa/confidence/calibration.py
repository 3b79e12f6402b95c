"""Temperature scaling, vector scaling and the Selector: what turns a model's probabilities into its confidence."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvqa.methods.temperature import fit_temperature, labelled_rows

_SELECTOR_WIDTH = 128
_SELECTOR_TOP = 10


class Calibration(nn.Module):
    """Acts on log-probabilities. `rescale` gives the distribution, and `confidence` the trust in its best answer."""

    scale: Tensor
    shift: Tensor

    def __init__(self, kind: str, classes: int, width: int) -> None:
        super().__init__()
        self.kind = kind
        self.register_buffer("scale", torch.ones(classes if kind == "vector" else 1))
        self.register_buffer("shift", torch.zeros(classes if kind == "vector" else 1))
        self.selector = Selector(classes, width) if kind == "selector" else None

    @property
    def can_overfit(self) -> bool:
        """Whether thresholds must be chosen on other questions than it was fitted on."""
        return self.kind in ("vector", "selector")

    def rescale(self, log_p: Tensor) -> Tensor:
        return log_p if self.kind == "none" else (log_p * self.scale + self.shift).log_softmax(-1)

    def confidence(self, log_p: Tensor, features: Tensor) -> Tensor:
        return log_p.amax(1).exp().clamp_max(1) if self.selector is None else self.selector(log_p, features)

    def fit(self, log_p: Tensor, features: Tensor, target: Tensor, score: Tensor, vqa_score: Tensor) -> None:
        """`vqa_score` [N] is the VQA accuracy of each question's best answer."""
        if self.kind != "none":
            self.scale.fill_(1 / fit_temperature(log_p, target, score))
        if self.kind == "vector":
            self._fit_vector(*labelled_rows(log_p, target, score))
        if self.selector is not None:
            self.selector.fit(self.rescale(log_p), features, vqa_score)

    @torch.enable_grad()
    def _fit_vector(self, log_p: Tensor, target: Tensor, share: Tensor) -> None:
        if not len(log_p):
            return
        # A Gaussian prior around the temperature's fit keeps the many classes that val barely shows from drifting.
        start = log_p * self.scale
        change = log_p.new_zeros(2, log_p.shape[1], requires_grad=True)
        solver = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            fitted = (start * (1 + 0.2 * change[0]) + change[1]).log_softmax(1)
            loss = (change.square().sum() / 2 - (fitted.gather(1, target) * share).sum()) / len(log_p)
            loss.backward()
            return loss

        solver.step(objective)
        self.scale *= 1 + 0.2 * change.detach()[0]
        self.shift += change.detach()[1]


class Selector(nn.Module):
    """An MLP that predicts the VQA accuracy of the best answer (Whitehead et al. 2022).

    It adds a correction to the log-odds of that answer, and so starts from temperature scaling.
    """

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.top = min(_SELECTOR_TOP, classes)
        self.hidden = nn.Linear(classes + self.top + width, _SELECTOR_WIDTH)
        self.out = nn.Linear(_SELECTOR_WIDTH, 1)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, log_p: Tensor, features: Tensor) -> Tensor:
        p = log_p.exp()
        best = p.topk(self.top).values
        inputs = torch.cat([p, best, F.normalize(features, dim=1)], 1)
        return (best[:, 0].logit(1e-6) + self.out(self.hidden(inputs).relu())[:, 0]).sigmoid()

    @torch.enable_grad()
    def fit(self, log_p: Tensor, features: Tensor, vqa_score: Tensor) -> None:
        """Trains on four rows in five, and keeps the epoch that did best on the fifth."""
        order = torch.randperm(len(vqa_score)).to(vqa_score.device)
        watched, trained = order[: len(order) // 5], order[len(order) // 5 :]
        if not len(watched):
            return
        optimiser = torch.optim.AdamW(self.parameters(), lr=1e-3)

        def error(rows: Tensor) -> Tensor:
            return F.mse_loss(self(log_p[rows], features[rows]), vqa_score[rows])

        best, kept, since = math.inf, {}, 0
        for _ in range(100):
            if (found := error(watched).item()) < best:
                best, kept, since = found, {name: value.clone() for name, value in self.state_dict().items()}, 0
            elif (since := since + 1) == 10:
                break
            for rows in trained[torch.randperm(len(trained))].split(128):
                optimiser.zero_grad()
                error(rows).backward()
                optimiser.step()
        self.load_state_dict(kept)
