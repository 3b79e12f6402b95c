"""UpDn: bottom-up and top-down attention (Anderson et al. 2018)."""

from functools import partial

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec
from fastvqa.models.layers import ATTENTION_DROPOUT, WORD_OPTIONS, QuestionGRU, WeightNormLinear
from fastvqa.utils.streams import side_by_side


class UpDn(Backbone):
    options = WORD_OPTIONS | {"attention_dropout": ATTENTION_DROPOUT}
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
        # w·(k ⊙ q) = k·(q ⊙ w), so the [B, K, width] product is never built.
        query = self.query(question).relu() * self.attention.weight
        dropout = self.dropout if self.training else 0.0
        seen = fk.region_attention(keys[0], batch.regions, query, batch.counts, batch.image, dropout=dropout)
        return Encoding(x * self.from_image(seen).relu(), question)
