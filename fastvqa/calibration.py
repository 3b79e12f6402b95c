"""Temperature scaling, vector scaling and the Selector: what turns a model's probabilities into its confidence."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_COLDEST, _HOTTEST = 1e-4, 1e3
_SELECTOR_WIDTH = 128
_SELECTOR_TOP = 10


def _labelled(logits: Tensor, target: Tensor, score: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that have an answer in the vocabulary, with each row's scores as a distribution."""
    target, score = target.reshape(len(logits), -1), score.reshape(len(logits), -1)
    score = score * (target >= 0)
    rows = score.sum(1) > 0
    return logits[rows], target[rows].clamp_min(0), score[rows] / score[rows].sum(1, keepdim=True)


@torch.no_grad()
def fit_temperature(logits: Tensor, target: Tensor, score: Tensor) -> float:
    """The T at which softmax(logits / T) has the least cross-entropy; 1 when no row has a label."""
    logits, target, share = _labelled(logits, target, score)
    if not len(logits):
        return 1.0
    logits = logits - logits.amax(1, keepdim=True)
    wanted = (logits.gather(1, target) * share).sum(1).double().mean().item()
    # The loss is convex in 1/T. Its slope is the mean logit under the softmax, less the mean labelled logit.
    low, high = 1 / _HOTTEST, 1 / _COLDEST
    inverse = min(max(1 / (logits.std(1).mean().item() + 1e-12), low), high)
    for _ in range(60):
        weighted = (logits * inverse).softmax(1).mul_(logits)
        mean = weighted.sum(1).double()
        slope = mean.mean().item() - wanted
        curvature = (weighted.mul_(logits).sum(1) - mean**2).mean().item()
        low, high = (low, inverse) if slope >= 0 else (inverse, high)
        newton = inverse - slope / curvature if curvature > 0 else math.inf
        previous, inverse = inverse, newton if low <= newton <= high else math.sqrt(low * high)
        if abs(inverse - previous) <= 1e-5 * previous:
            break
    return 1 / inverse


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

    def fit(self, log_p: Tensor, features: Tensor, target: Tensor, score: Tensor, earned: Tensor) -> None:
        """`earned` [N] is the VQA accuracy of each question's best answer."""
        if self.kind != "none":
            self.scale.fill_(1 / fit_temperature(log_p, target, score))
        if self.kind == "vector":
            self._fit_vector(*_labelled(log_p, target, score))
        if self.selector is not None:
            self.selector.fit(self.rescale(log_p), features, earned)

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
    def fit(self, log_p: Tensor, features: Tensor, earned: Tensor) -> None:
        """Trains on four rows in five, and keeps the epoch that did best on the fifth."""
        order = torch.randperm(len(earned)).to(earned.device)
        watched, trained = order[: len(order) // 5], order[len(order) // 5 :]
        if not len(watched):
            return
        optimiser = torch.optim.AdamW(self.parameters(), lr=1e-3)

        def error(rows: Tensor) -> Tensor:
            return F.mse_loss(self(log_p[rows], features[rows]), earned[rows])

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
