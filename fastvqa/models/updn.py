"""UpDn: bottom-up and top-down attention (Anderson et al. 2018)."""

from functools import partial

import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec
from fastvqa.models.layers import ATTENTION_DROPOUT, WORD_OPTIONS, QuestionGRU, WeightNormLinear
from fastvqa.utils.streams import side_by_side


class UpDn(Backbone):
    options = WORD_OPTIONS | {"attention_dropout": ATTENTION_DROPOUT}
    has_attention = True
    capturable = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.width = self.question_width = width = spec.settings.width
        self.dropout = spec.settings.attention_dropout
        self.question = QuestionGRU(spec)
        self.from_question = WeightNormLinear(width, width)
        self.sees = spec.region_width > 0
        if self.sees:
            self.key = WeightNormLinear(spec.region_width, width)
            self.query = WeightNormLinear(width, width)
            self.attention = WeightNormLinear(width, 1, bias=False)  # a bias would cancel in the softmax
            self.from_image = WeightNormLinear(spec.region_width, width)

    def forward(self, batch: Batch) -> Encoding:
        # The GRU is a chain of small launches, which leaves a GPU room for the keys. They are made once for each image.
        jobs = [partial(self.question, batch.words), *([partial(self.key, batch.regions)] if self.sees else [])]
        question, *keys = side_by_side(*jobs)
        x = self.from_question(question).relu()
        if not self.sees:
            return Encoding(x, question)
        seen = self._attend(keys[0], batch.regions, question, batch)
        return Encoding(x * self.from_image(seen).relu(), question)

    def region_weights(self, batch: Batch) -> Tensor:
        keys = self.key(batch.regions)
        one_hot = torch.eye(keys.shape[1], dtype=keys.dtype, device=keys.device).expand(len(keys), -1, -1)
        return self._attend(keys, one_hot, self.question(batch.words), batch)

    def _attend(self, keys: Tensor, values: Tensor, question: Tensor, batch: Batch) -> Tensor:
        # w·(k ⊙ q) = k·(q ⊙ w), so the [B, K, width] product is never built.
        query = self.query(question).relu() * self.attention.weight
        dropout = self.dropout if self.training else 0.0
        return fk.region_attention(keys, values, query, batch.counts, batch.image, dropout=dropout)
