"""RMLVQA (Basu, Addepalli and Babu 2023): noisy angular margins, a bias head and a contrastive term."""

from collections.abc import Iterator
from itertools import takewhile

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.methods.adavqa import SCALE, answer_prior
from fastvqa.methods.heads import CosineHead, classifier
from fastvqa.methods.method import Method
from fastvqa.methods.supcon import printed_supcon
from fastvqa.methods.temperature import fit_temperature
from fastvqa.settings import Setting, Settings
from fastvqa.utils.distributed import all_gather_rows

_ALPHAS = [step / 40 for step in range(1, 37)]  # to which val may raise α
# What that may cost on the fitting part of val: a share of its questions or, if more, a number that chance could take.
_FREE_SHARE, _FREE_QUESTIONS = 0.01, 4
_MOST_CHANGED = 0.15  # of its answers, which bounds the cost where val is small
_FEWEST = 30  # questions; fewer could miss a whole type of question, and so say nothing of the cost


class RMLVQA(Method):
    options = {
        "scale": SCALE,
        "noise_std": Setting(0.1, "standard deviation of the margin noise", high=10),
        "bias_head": Setting(True, "train the bias head and answer with it"),
        "bias_classifier": Setting("mlp", "the bias head's layers, as for --classifier", choices=("mlp", "shallow")),
        "beta": Setting(0.9, "weight of the frequency margin; 1 turns the instance margin off", high=1),
        "beta_from": Setting(0.5, "share of training before the instance margin starts", high=1),
        "margin_gradient": Setting(True, "let the instance margin's gradient reach the bias head"),
        "tau": Setting(0.2, "temperature of the bias head", 1e-3, 1000),
        "supcon": Setting(
            "code",
            "SupCon as the authors' code, as equation 11, or off",
            choices=("code", "printed", "none"),
        ),
        "clip_cosine_head": Setting(False, "count the cosine head in gradient clipping", small=True),
        "alpha": Setting(0.5, "weight of the cosine head in the answer", high=1),
        "raise_alpha": Setting(
            False, "raise α as far as costs little accuracy on val; off if --alpha is given", small=True
        ),
        "inference": Setting(
            "code", "mix the heads as the authors' code or as equation 10", choices=("code", "printed")
        ),
    }
    defaults = {"raise_alpha": lambda context: False if "alpha" in context.choices else None}
    fitted_buffers = ("temperature", "alpha")
    removes_prior = True
    margin: Tensor
    possible: Tensor
    temperature: Tensor
    alpha: Tensor

    def __init__(self, width: int, counts: Tensor, settings: Settings) -> None:
        super().__init__(width, counts, settings)
        self.register_buffer("margin", 1 - answer_prior(counts), persistent=False)
        self.register_buffer("possible", self.margin != 1, persistent=False)  # the answers that each type has had
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("alpha", torch.tensor(settings.alpha), persistent=settings.raise_alpha)
        self.heads["cosine"] = CosineHead(width, counts.shape[1])
        if settings.bias_head:
            layers = classifier(settings.bias_classifier, width, counts.shape[1], settings.classifier_dropout)
            self.hidden, self.heads["bias"] = layers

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
        return term(all_gather_rows(x), all_gather_rows(batch.target[:, 0]))

    def log_scores(self, logits: dict[str, Tensor]) -> Tensor:
        """The log of the mixture by which the paper picks its answer."""
        s = self.settings
        scaled = {name: fk.unit_rows(value) for name, value in logits.items()}
        if s.inference == "printed":
            scaled = logits | {"cosine": s.scale * logits["cosine"]}
        if not s.bias_head:
            return scaled["cosine"].log_softmax(-1)
        biased = (scaled["bias"] / s.tau).log_softmax(-1)
        return torch.logaddexp(scaled["cosine"].log_softmax(-1) + self.alpha.log(), biased + (1 - self.alpha).log())

    def combine(self, logits: dict[str, Tensor]) -> Tensor:
        # The mixture is nearly uniform. It ranks the answers, and only a temperature makes it a confidence.
        return (self.log_scores(logits) / self.temperature).log_softmax(-1)

    def fit(self, inputs: dict[str, Tensor], target: Tensor, score: Tensor) -> None:
        logits = self.logits(inputs)

        def answers(alpha: float) -> Tensor:
            self.alpha.fill_(alpha)
            return self.log_scores(logits).argmax(1, keepdim=True)

        def is_cheap(alpha: float) -> bool:
            new = answers(alpha)
            lost = (score * (target == plain)).sum() - (score * (target == new)).sum()
            free, changed = max(_FREE_SHARE * len(new), _FREE_QUESTIONS), (new != plain).float().mean()
            return bool(lost <= free and (changed <= _MOST_CHANGED or lost < -free))  # a shifted val gains by changes

        chosen = self.settings.alpha
        if self.settings.raise_alpha and len(target) < _FEWEST:
            chosen = self.alpha.item()  # which an earlier val may have raised
        elif self.settings.raise_alpha and self.settings.bias_head:
            # The cosine head is the one without the prior. Val has the prior, so it shows what more of that head costs.
            plain = answers(chosen)
            chosen = max([chosen, *takewhile(is_cheap, (alpha for alpha in _ALPHAS if alpha > chosen))])
        self.alpha.fill_(chosen)
        self.temperature.fill_(fit_temperature(self.log_scores(logits), target, score))
