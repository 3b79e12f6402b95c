"""RMLVQA (Basu, Addepalli and Babu 2023): noisy angular margins, a bias head and a contrastive term.

It has two heads on the backbone's output x [B, M].

- The cosine head is trained with an angular margin on each answer, which unlearns the answers' prior. The frequency
  margin is larger for answers that are rare for the question's type. Part of the way through training, each label's
  margin is blended with an instance margin, which comes from the bias head.
- The bias head is a plain classifier, and so learns the prior.

The answer comes from a mixture of the two heads, in which the cosine head has the weight α.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.methods.adavqa import SCALE, answer_prior
from fastvqa.methods.heads import CosineHead, classifier
from fastvqa.methods.method import Method
from fastvqa.methods.supcon import printed_supcon
from fastvqa.methods.temperature import fit_temperature
from fastvqa.settings import DefaultContext, Setting, Settings
from fastvqa.utils.distributed import all_gather_rows

# Under `raise_alpha`, val raises α through these values for as long as that costs little accuracy.
_ALPHAS = [step / 40 for step in range(1, 37)]
# The cost that is allowed: a fraction of the questions or, if that is more, a number that chance alone could lose.
_ALLOWED_FRACTION = 0.01
_ALLOWED_QUESTIONS = 4
_MAX_CHANGED = 0.15  # the fraction of answers that may change, which bounds the cost where val is small
_MIN_QUESTIONS = 30  # fewer could miss a whole type of question, and so say nothing of the cost


def _off_if_alpha_is_given(context: DefaultContext) -> bool | None:
    return False if "alpha" in context.choices else None


class RMLVQA(Method):
    """A cosine head under adaptive angular margins, beside a bias head."""

    options = {
        "scale": SCALE,
        "noise_std": Setting(0.1, "standard deviation of the margin noise", high=10),
        "bias_head": Setting(True, "train the bias head and answer with it"),
        "bias_classifier": Setting("mlp", "the bias head's layers, as for --classifier", choices=("mlp", "shallow")),
        "beta": Setting(0.9, "weight of the frequency margin; 1 turns the instance margin off", high=1),
        "beta_from": Setting(0.5, "fraction of training before the instance margin starts", high=1),
        "margin_gradient": Setting(True, "let the instance margin's gradient reach the bias head"),
        "tau": Setting(0.2, "temperature of the bias head", low=1e-3, high=1000),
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
    defaults = {"raise_alpha": _off_if_alpha_is_given}
    fitted_buffers = ("temperature", "alpha")
    removes_prior = True

    margin: Tensor  # [types + 1, C] the frequency margin of each answer, for each question type
    possible: Tensor  # [types + 1, C] whether the answer has a prior above 0 for that type
    temperature: Tensor  # 0-d; turns the mixture into probabilities
    alpha: Tensor  # 0-d

    def __init__(self, width: int, counts: Tensor, settings: Settings) -> None:
        super().__init__(width, counts, settings)
        classes = counts.shape[1]
        self.register_buffer("margin", 1 - answer_prior(counts), persistent=False)
        self.register_buffer("possible", self.margin != 1, persistent=False)
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("alpha", torch.tensor(settings.alpha), persistent=settings.raise_alpha)
        self.heads["cosine"] = CosineHead(width, classes)
        if settings.bias_head:
            hidden, last_layer = classifier(settings.bias_classifier, width, classes, settings.classifier_dropout)
            self.hidden = hidden
            self.heads["bias"] = last_layer

    @classmethod
    def superseded_settings(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> set[str]:
        """Return `raise_alpha` if `overrides` give an α, since the user then wants that very value."""
        if "alpha" in overrides:
            return {"raise_alpha"}
        return set()

    def unclipped_parameters(self) -> Iterator[nn.Parameter]:
        """Return the cosine head's parameters, unless `clip_cosine_head` is set."""
        if self.settings.clip_cosine_head:
            return iter(())
        return self.heads["cosine"].parameters()

    def head_inputs(self, x: Tensor) -> dict[str, Tensor]:
        """Return unit vectors for the cosine head, and the hidden layer's output for any bias head."""
        inputs = {"cosine": fk.unit_rows(x)}
        if self.settings.bias_head:
            inputs["bias"] = self.hidden(x)
        return inputs

    def losses(self, x: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        """Return each question's loss [B]: that of the cosine head plus that of any bias head."""
        if not self.settings.bias_head:
            return self.margin_losses(x, None, batch, progress)
        bias_losses, instance_margin = self.bias_losses(x, batch)
        uses_instance_margin = self.settings.beta < 1
        margin_losses = self.margin_losses(x, instance_margin if uses_instance_margin else None, batch, progress)
        return margin_losses + bias_losses

    def bias_losses(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the bias head's cross-entropy [B], and the instance margin that it gives each label [B, A]."""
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
        if not self.settings.margin_gradient:
            margins = margins.detach()
        return losses, margins

    def margin_losses(self, x: Tensor, instance_margin: Tensor | None, batch: Batch, progress: Tensor) -> Tensor:
        """Return the cosine head's cross-entropy under the margins [B]."""
        settings = self.settings
        instance_weight: Tensor | float = 0.0
        if instance_margin is not None:
            # 0 before `beta_from`, and then 1 − β. A branch on `progress` would make the host wait for the device.
            instance_weight = (progress >= settings.beta_from) * (1 - settings.beta)
        return fk.angular_margin_cross_entropy(
            x,
            self.heads["cosine"].direction,
            batch.target,
            batch.score,
            class_margin=self.margin,
            group=batch.group,
            target_margin=instance_margin,
            blend=instance_weight,
            noise_std=settings.noise_std if self.training else 0.0,
            scale=settings.scale,
            reduction="none",
        )

    def batch_term(self, x: Tensor, batch: Batch) -> Tensor | float:
        """Return the supervised contrastive loss, which draws together the questions with the same best answer."""
        if self.settings.supcon == "none":
            return 0.0
        supcon = fk.supcon_loss if self.settings.supcon == "code" else printed_supcon
        return supcon(all_gather_rows(x), all_gather_rows(batch.target[:, 0]))

    def log_scores(self, logits: dict[str, Tensor], temperature: Tensor | float = 1.0) -> Tensor:
        """Return log-probabilities [B, C]: the heads' mixture, by which the paper answers, under a temperature."""
        settings = self.settings
        if settings.inference == "code" and settings.bias_head:
            return fk.mixed_log_softmax(
                logits["cosine"], logits["bias"], self.alpha, second_temperature=settings.tau, temperature=temperature
            )
        if settings.inference == "printed":
            scores = settings.scale * logits["cosine"]
        else:  # the authors' code scales each row of logits to length 1
            scores = fk.unit_rows(logits["cosine"])
        if settings.bias_head:
            bias_log_p = (logits["bias"] / settings.tau).log_softmax(-1)
            scores = torch.logaddexp(scores.log_softmax(-1) + self.alpha.log(), bias_log_p + (1 - self.alpha).log())
        return (scores / temperature).log_softmax(-1)

    def combine(self, logits: dict[str, Tensor]) -> Tensor:
        """Return log-probabilities [B, C]: the mixture, under the temperature that `fit` chose."""
        # The mixture is nearly uniform. It ranks the answers, and only a temperature makes it a confidence.
        return self.log_scores(logits, self.temperature)

    def fit(self, inputs: dict[str, Tensor], target: Tensor, score: Tensor) -> None:
        """Choose α, and then the temperature, on these questions of val."""
        logits = self.logits(inputs)
        alpha = self.settings.alpha
        if self.settings.raise_alpha and len(target) < _MIN_QUESTIONS:
            alpha = self.alpha.item()  # which an earlier val may have raised
        elif self.settings.raise_alpha and self.settings.bias_head:
            alpha = self._raised_alpha(logits, target, score)
        self.alpha.fill_(alpha)
        self.temperature.fill_(fit_temperature(self.log_scores(logits), target, score))

    def _raised_alpha(self, logits: dict[str, Tensor], target: Tensor, score: Tensor) -> float:
        """Raise α step by step from its setting, and return the last value that costs little accuracy.

        The cosine head is the one without the prior. Val has the prior, so it shows what more of that head costs.
        """
        alpha = self.settings.alpha
        first_answers = self._answers_at(alpha, logits)
        first_score = (score * (target == first_answers)).sum()
        allowed_loss = max(_ALLOWED_FRACTION * len(target), _ALLOWED_QUESTIONS)
        for candidate in [value for value in _ALPHAS if value > alpha]:
            answers = self._answers_at(candidate, logits)
            lost = first_score - (score * (target == answers)).sum()
            changes_few = (answers != first_answers).float().mean() <= _MAX_CHANGED
            clearly_gains = lost < -allowed_loss  # as a val with another prior does, by changing many answers
            is_cheap = lost <= allowed_loss and (changes_few or clearly_gains)
            if not is_cheap:
                break
            alpha = candidate
        return alpha

    def _answers_at(self, alpha: float, logits: dict[str, Tensor]) -> Tensor:
        """Set α, and return the best answers [B, 1] under it."""
        self.alpha.fill_(alpha)
        _, answers = fk.row_max(self.log_scores(logits))
        return answers[:, None]
