"""A plain classifier under soft or binary cross-entropy, and the same under focal loss."""

from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.methods.heads import classifier
from fastvqa.methods.method import Method
from fastvqa.models.options import CLASSIFIER
from fastvqa.settings import Setting, Settings


class Baseline(Method):
    """One classifier on the backbone's output, trained against the answers' soft targets."""

    options = {
        "classifier": CLASSIFIER,
        "loss": Setting("ce", "cross-entropy, or binary cross-entropy of each class", choices=("ce", "bce")),
    }

    def __init__(self, width: int, counts: Tensor, settings: Settings) -> None:
        super().__init__(width, counts, settings)
        hidden, last_layer = classifier(settings.classifier, width, counts.shape[1], settings.classifier_dropout)
        self.hidden = hidden
        self.heads["classifier"] = last_layer

    def head_inputs(self, x: Tensor) -> dict[str, Tensor]:
        """Return the output of the classifier's hidden layers, which its last layer is given."""
        return {"classifier": self.hidden(x)}

    def losses(self, x: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        """Return each question's cross-entropy or binary cross-entropy [B]."""
        head = self.heads["classifier"]
        hidden = self.hidden(x)
        if self.settings.loss == "bce":
            losses = fk.linear_binary_cross_entropy(
                hidden, head.weight, batch.target, batch.score, bias=head.bias, reduction="none"
            )
            is_labelled = batch.target[:, 0] >= 0  # a row without a label would count as "no" for every class
            return losses * is_labelled
        return fk.linear_cross_entropy(hidden, head.weight, batch.target, batch.score, bias=head.bias, reduction="none")


class Focal(Baseline):
    """The baseline under focal loss, which scales each labelled answer's loss by (1 − p)^γ (Lin et al. 2017)."""

    options = {"gamma": Setting(2.0, "the exponent γ of focal loss", high=100), "loss": None}

    def losses(self, x: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        """Return each question's focal loss [B]."""
        logits = self.heads["classifier"](self.hidden(x)).float()
        # [B, A]. Padding reads class 0, and has the score 0.
        log_p = logits.log_softmax(-1).gather(1, batch.target.clamp_min(0))
        one_minus_p = (-log_p.expm1()).clamp_min(1e-12)  # for γ < 1 the slope at 0 is infinite
        return -(batch.score * one_minus_p**self.settings.gamma * log_p).sum(1)
