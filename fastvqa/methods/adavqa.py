"""AdaVQA (Guo et al. 2021): a cosine margin that grows as an answer gets rarer for its question type.

An answer's margin is 1 minus its prior, which is its frequency among the training answers of that type of question.
"""

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.methods.heads import CosineHead, hidden_layer
from fastvqa.methods.method import Method
from fastvqa.settings import Setting, Settings

SCALE = Setting(16.0, "the scale of the cosines", low=1e-3, high=1000)
# The authors ignore counts below 50. This is that floor as a fraction of VQA's annotations, to suit small data too.
_MIN_FRACTION = 50 / 4.4e6
_MAX_ENTROPY_BITS = 4.5  # a question type whose answers are spread more evenly than this carries no bias


def answer_prior(counts: Tensor) -> Tensor:
    """Return each question type's answer frequencies [types, C], given the answers' `counts` of the same shape.

    Very rare answers get 0. So do all answers of a type that is too evenly spread to carry a bias.
    """
    frequent_counts = counts * (counts >= _MIN_FRACTION * counts.sum())
    prior = frequent_counts / frequent_counts.sum(1, keepdim=True).clamp_min(1)
    entropy_bits = torch.special.entr(prior).sum(1, keepdim=True) / torch.tensor(2.0).log()
    return prior * (entropy_bits < _MAX_ENTROPY_BITS)


class AdaVQA(Method):
    """One cosine head, trained with each answer's margin subtracted from its cosine."""

    options = {
        "scale": SCALE,
        "fusion": Setting(True, "a layer of twice the width before the cosine head", small=False),
    }
    defaults = {"scale": 32.0}
    removes_prior = True
    margin: Tensor  # [types + 1, C]

    def __init__(self, width: int, counts: Tensor, settings: Settings) -> None:
        super().__init__(width, counts, settings)
        self.register_buffer("margin", 1 - answer_prior(counts), persistent=False)
        if settings.fusion:
            self.fusion = hidden_layer(width, settings.classifier_dropout)
            head_width = 2 * width
        else:
            self.fusion = nn.Sequential()
            head_width = width
        self.heads["cosine"] = CosineHead(head_width, counts.shape[1])

    def head_inputs(self, x: Tensor) -> dict[str, Tensor]:
        """Return vectors of length `scale`, so that the head's logits are the scaled cosines."""
        return {"cosine": self.settings.scale * fk.unit_rows(self.fusion(x))}

    def losses(self, x: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        """Return each question's cross-entropy [B] under the margins of its type."""
        return fk.angular_margin_cross_entropy(
            self.fusion(x),
            self.heads["cosine"].direction,
            batch.target,
            batch.score,
            class_margin=self.margin,
            group=batch.group,
            scale=self.settings.scale,
            kind="cos",
            reduction="none",
        )
