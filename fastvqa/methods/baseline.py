"""A plain classifier under soft or binary cross-entropy, and the same under focal loss."""

from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.methods.heads import classifier
from fastvqa.methods.method import Method
from fastvqa.models.options import CLASSIFIER
from fastvqa.settings import Setting, Settings


class Baseline(Method):
    options = {
        "classifier": CLASSIFIER,
        "loss": Setting("ce", "cross-entropy, or binary cross-entropy of each class", choices=("ce", "bce")),
    }

    def __init__(self, width: int, counts: Tensor, settings: Settings) -> None:
        super().__init__(width, counts, settings)
        layers = classifier(settings.classifier, width, counts.shape[1], settings.classifier_dropout)
        self.hidden, self.heads["classifier"] = layers

    def head_inputs(self, x: Tensor) -> dict[str, Tensor]:
        return {"classifier": self.hidden(x)}

    def losses(self, x: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        head = self.heads["classifier"]
        z = self.hidden(x)
        if self.settings.loss == "bce":
            losses = fk.linear_binary_cross_entropy(
                z, head.weight, batch.target, batch.score, bias=head.bias, reduction="none"
            )
            return losses * (batch.target[:, 0] >= 0)
        return fk.linear_cross_entropy(z, head.weight, batch.target, batch.score, bias=head.bias, reduction="none")


class Focal(Baseline):
    """Each labelled answer's loss is scaled by (1 − p)^γ (Lin et al. 2017)."""

    options = {"gamma": Setting(2.0, "the exponent γ of focal loss", high=100), "loss": None}

    def losses(self, x: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        log_p = self.heads["classifier"](self.hidden(x)).float().log_softmax(-1).gather(1, batch.target.clamp_min(0))
        doubt = (-log_p.expm1()).clamp_min(1e-12)  # for γ < 1 the slope at 0 is infinite
        return -(batch.score * doubt**self.settings.gamma * log_p).sum(1)
