"""What turns a model's outputs into its confidence: the correctness model, or one of the papers' own choices."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastvqa.confidence.correctness import CorrectnessModel
from fastvqa.confidence.risk import NEVER
from fastvqa.confidence.selector import Selector
from fastvqa.confidence.split import FITTING_SHARE
from fastvqa.methods.ensemble import Outputs, VQAModel
from fastvqa.methods.temperature import Labelled, labelled_rows
from fastvqa.metrics import Floats


@dataclass(frozen=True)
class Correctness:
    """What the default calibration holds apart from tensors. The fields are keys of the stored format."""

    model: CorrectnessModel
    unknown: float  # the confidence for a question of which no word is known
    in_vocabulary: float  # the share of wrong answers for which another of the model's answers was right


class Calibration(nn.Module):
    """`rescale` gives the distribution over the answers, and `evidence` then `confidence` the trust in the best."""

    scale: Tensor
    shift: Tensor
    head_temperatures: Tensor

    def __init__(self, kind: str, classes: int, width: int, heads: int = 1) -> None:
        super().__init__()
        self.kind = kind
        self.register_buffer("scale", torch.ones(classes if kind == "vector" else 1))
        self.register_buffer("shift", torch.zeros(classes if kind == "vector" else 1))
        self.register_buffer("head_temperatures", torch.ones(heads), persistent=kind == "correctness")
        self.selector = Selector(classes, width) if kind == "selector" else None
        self.correctness: Correctness | None = None

    @classmethod
    def for_model(cls, model: VQAModel) -> "Calibration":
        width, heads = sum(member.backbone.width for member in model.members), len(model.members[0].method.heads)
        return cls(model.settings.calibration, model.counts.shape[1], width, heads).to(model.counts.device)

    @property
    def can_overfit(self) -> bool:
        """Whether it has so many weights that only other questions than its own say anything about it."""
        return self.kind in ("vector", "selector")

    @property
    def fitting_share(self) -> float:
        return 0.5 if self.can_overfit else FITTING_SHARE

    def rescale(self, log_p: Tensor) -> Tensor:
        return log_p if self.kind == "none" else (log_p * self.scale + self.shift).log_softmax(-1)

    def evidence(self, outputs: Outputs, log_p: Tensor) -> Tensor:
        """[B, H]: the log-odds of the answer in each head or, for the papers' kinds, their confidence itself."""
        if self.selector is not None:
            return self.selector(log_p, torch.cat(list(outputs.features), 1))[:, None]
        if self.kind != "correctness":
            return log_p.amax(1, keepdim=True).exp().clamp_max(1)
        answer = outputs.log_p.argmax(1, keepdim=True)
        scaled = (
            logits / temperature for logits, temperature in zip(outputs.heads, self.head_temperatures, strict=True)
        )
        return torch.cat([z.gather(1, answer) - z.scatter(1, answer, -torch.inf).logsumexp(1, True) for z in scaled], 1)

    def confidence(self, evidence: Floats, classes: NDArray[np.int64], known: NDArray[np.bool_]) -> Floats:
        if self.correctness is None:
            return evidence[:, 0]
        return np.where(known, self.correctness.model(evidence, classes), self.correctness.unknown)

    def risk_score(self, confidence: Floats, uncalibrated: Floats, known: NDArray[np.bool_]) -> Floats:
        """What the thresholds of risk apply to: the confidence, but for two cases.

        Plain temperature scaling is fitted on all of val and changes the order of the confidences, so no picture could
        test a threshold on them. Its thresholds apply to the largest probability before scaling.
        """
        return np.where(known, uncalibrated if self.kind == "temperature" else confidence, NEVER)

    def probabilities(self, top: Floats, confidence: Floats) -> Floats:
        """The chances [N, k] of the best answers, from their softmax. Some chance may lie outside the vocabulary."""
        if self.correctness is None:
            return top
        others = top[:, 1:] / np.maximum(1 - top[:, :1], top[:, 1:].sum(1, keepdims=True)).clip(1e-300)
        others *= self.correctness.in_vocabulary * (1 - confidence[:, None])
        return np.c_[confidence, np.minimum(others, confidence[:, None])]

    def fit_vector(self, chunks: Callable[[], Iterable[Labelled]]) -> None:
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
