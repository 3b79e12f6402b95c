"""AdaVQA (Guo et al. 2021): a cosine margin that grows as an answer gets rarer for its question type."""

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.methods.heads import CosineHead, hidden_layer
from fastvqa.methods.method import Method
from fastvqa.settings import Setting, Settings

SCALE = Setting(16.0, "the scale of the cosines", 1e-3, 1000)
_RARE_SHARE = 50 / 4.4e6  # the authors' floor of 50, as a share of VQA's annotations so that it suits small data
_FLAT_BITS = 4.5


def answer_prior(counts: Tensor) -> Tensor:
    """Each type's answer frequencies without the rare ones; all zero for a type too flat to carry a bias."""
    kept = counts * (counts >= _RARE_SHARE * counts.sum())
    prior = kept / kept.sum(1, keepdim=True).clamp_min(1)
    bits = torch.special.entr(prior).sum(1, keepdim=True) / torch.tensor(2.0).log()
    return prior * (bits < _FLAT_BITS)


class AdaVQA(Method):
    options = {
        "scale": SCALE,
        "fusion": Setting(True, "a layer of twice the width before the cosine head", small=False),
    }
    defaults = {"scale": 32.0}
    removes_prior = True
    margin: Tensor

    def __init__(self, width: int, counts: Tensor, settings: Settings) -> None:
        super().__init__(width, counts, settings)
        self.register_buffer("margin", 1 - answer_prior(counts), persistent=False)
        self.fusion = hidden_layer(width, settings.classifier_dropout) if settings.fusion else nn.Sequential()
        self.heads["cosine"] = CosineHead(2 * width if settings.fusion else width, counts.shape[1])

    def head_inputs(self, x: Tensor) -> dict[str, Tensor]:
        return {"cosine": self.settings.scale * fk.unit_rows(self.fusion(x))}

    def losses(self, x: Tensor, batch: Batch, progress: Tensor) -> Tensor:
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
