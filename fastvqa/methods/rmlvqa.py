"""RMLVQA (Basu, Addepalli and Babu 2023): noisy angular margins, a bias head and a contrastive term."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.methods.adavqa import SCALE, answer_prior
from fastvqa.methods.base import Method
from fastvqa.methods.heads import CosineHead, hidden_layer
from fastvqa.methods.supcon import printed_supcon
from fastvqa.methods.temperature import fit_temperature
from fastvqa.models.layers import WeightNormLinear
from fastvqa.settings import Setting, Settings
from fastvqa.utils.distributed import gather


class RMLVQA(Method):
    options = {
        "scale": SCALE,
        "noise_std": Setting(0.1, "standard deviation of the margin noise", high=10),
        "bias_head": Setting(True, "train the bias head and answer with it"),
        "beta": Setting(0.9, "weight of the frequency margin; 1 turns the instance margin off", high=1),
        "beta_from": Setting(0.5, "share of training before the instance margin starts", high=1),
        "margin_gradient": Setting(True, "let the instance margin's gradient reach the bias head"),
        "tau": Setting(0.2, "temperature of the bias head", 1e-3, 1000),
        "supcon": Setting(
            "code",
            "SupCon as the authors' code, as equation 11, or off",
            choices=("code", "printed", "none"),
        ),
        "clip_cosine_head": Setting(False, "count the cosine head in gradient clipping", small=True, earlier=True),
        "alpha": Setting(0.5, "weight of the cosine head in the answer", high=1),
        "inference": Setting(
            "code", "mix the heads as the authors' code or as equation 10", choices=("code", "printed")
        ),
    }
    margin: Tensor
    possible: Tensor
    temperature: Tensor

    def __init__(self, width: int, counts: Tensor, settings: Settings) -> None:
        super().__init__(width, counts, settings)
        self.register_buffer("margin", 1 - answer_prior(counts), persistent=False)
        self.register_buffer("possible", self.margin != 1, persistent=False)  # the answers that each type has had
        self.register_buffer("temperature", torch.ones(()))
        self.heads["cosine"] = CosineHead(width, counts.shape[1])
        if settings.bias_head:
            self.hidden = hidden_layer(width, settings.classifier_dropout)
            self.heads["bias"] = WeightNormLinear(2 * width, counts.shape[1])

    def unclipped_parameters(self) -> Iterator[nn.Parameter]:
        return iter(()) if self.settings.clip_cosine_head else self.heads["cosine"].parameters()

    def head_inputs(self, x: Tensor) -> dict[str, Tensor]:
        return {"cosine": fk.unit_rows(x)} | ({"bias": self.hidden(x)} if self.settings.bias_head else {})

    def losses(self, x: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        if not self.settings.bias_head:
            return self.margin_losses(x, None, batch, progress)
        bias_losses, instance_margin = self.bias_losses(x, batch)
        return self.margin_losses(x, instance_margin if self.settings.beta < 1 else None, batch, progress) + bias_losses

    def bias_losses(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The bias head's cross-entropy [B], and the instance margin that it gives each label [B, A]."""
        head = self.heads["bias"]
        losses, margins = fk.bias_head_loss(
            self.hidden(x),
            head.weight,
            batch.target,
            batch.score,
            bias=head.bias,
            possible=self.possible,
            group=batch.group,
            temperature=self.settings.tau,
        )
        return losses, margins if self.settings.margin_gradient else margins.detach()

    def margin_losses(self, x: Tensor, instance_margin: Tensor | None, batch: Batch, progress: Tensor) -> Tensor:
        s = self.settings
        blend = 0.0 if instance_margin is None else (progress >= s.beta_from) * (1 - s.beta)
        return fk.angular_margin_cross_entropy(
            x,
            self.heads["cosine"].direction,
            batch.target,
            batch.score,
            class_margin=self.margin,
            group=batch.group,
            target_margin=instance_margin,
            blend=blend,
            noise_std=s.noise_std if self.training else 0.0,
            scale=s.scale,
            reduction="none",
        )

    def batch_term(self, x: Tensor, batch: Batch) -> Tensor | float:
        if self.settings.supcon == "none":
            return 0.0
        term = fk.supcon_loss if self.settings.supcon == "code" else printed_supcon
        return term(gather(x), gather(batch.target[:, 0]))

    def log_scores(self, logits: dict[str, Tensor]) -> Tensor:
        """The log of the mixture by which the paper picks its answer."""
        s = self.settings
        scaled = {name: fk.unit_rows(value) for name, value in logits.items()}
        if s.inference == "printed":
            scaled = logits | {"cosine": s.scale * logits["cosine"]}
        if not s.bias_head or s.alpha == 1:
            return scaled["cosine"].log_softmax(-1)
        biased = (scaled["bias"] / s.tau).log_softmax(-1)
        if s.alpha == 0:
            return biased
        return torch.logaddexp(scaled["cosine"].log_softmax(-1) + math.log(s.alpha), biased + math.log(1 - s.alpha))

    def combine(self, logits: dict[str, Tensor]) -> Tensor:
        # The mixture is nearly uniform. It ranks the answers, and only a temperature makes it a confidence.
        return (self.log_scores(logits) / self.temperature).log_softmax(-1)

    def fit(self, inputs: dict[str, Tensor], target: Tensor, score: Tensor) -> None:
        self.temperature.fill_(fit_temperature(self.log_scores(self.logits(inputs)), target, score))
