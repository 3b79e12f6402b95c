"""BAN (Kim, Jun and Zhang 2018): attention over all pairs of a region and a word, without the counting module."""

import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.layers import (
    LAYERS,
    WORD_OPTIONS,
    WeightNormLinear,
    WordVectors,
    mean_over_words,
    recurrent_states,
)

_ATTENTION_RANK, _DROPOUT, _KEY_DROPOUT = 3, 0.2, 0.5


def _projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Dropout(_DROPOUT), WeightNormLinear(inputs, outputs), nn.ReLU())


class _Glimpse(nn.Module):
    """What one attention map [B, K, T] adds to every word."""

    def __init__(self, region_width: int, width: int) -> None:
        super().__init__()
        self.regions, self.words = _projection(region_width, width), _projection(width, width)
        self.out = nn.Sequential(nn.Dropout(_DROPOUT), WeightNormLinear(width, width))

    def forward(self, batch: Batch, words: Tensor, attention: Tensor) -> Tensor:
        regions = self.regions(batch.regions).index_select(0, batch.image)
        return self.out(((attention.transpose(1, 2) @ regions) * self.words(words)).sum(1, keepdim=True))


class BAN(Backbone):
    """Each of its `--layers` is one glimpse."""

    options = WORD_OPTIONS | {"layers": LAYERS}
    defaults = {"width": {"paper": 1280}, "layers": {"paper": 8}, "batch_size": {"paper": 256}, "epochs": {"paper": 13}}
    needs_images = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.width = self.question_width = width = spec.settings.width
        glimpses, rank = spec.settings.layers, _ATTENTION_RANK * width
        self.embedding = WordVectors(spec)
        self.gru = nn.GRU(spec.settings.word_width, width, batch_first=True)
        self.key, self.query = _projection(spec.region_width, rank), _projection(width, rank)
        self.key_dropout = nn.Dropout(_KEY_DROPOUT)
        self.attention = WeightNormLinear(rank, glimpses, bias=False)  # a bias would cancel in the softmax
        with torch.no_grad():
            self.attention.gain.copy_(self.attention.direction.normal_().norm())
        self.glimpses = nn.ModuleList(_Glimpse(spec.region_width, width) for _ in range(glimpses))

    def forward(self, batch: Batch) -> Encoding:
        is_word, is_region = batch.words > 0, region_mask(batch)[batch.image]
        words = recurrent_states(self.gru, self.embedding(batch.words))
        question = mean_over_words(words, batch.words)
        keys = self.key_dropout(self.key(batch.regions).index_select(0, batch.image))
        queries = self.query(words)[:, None] * self.attention.weight[:, None]  # [B, glimpses, T, rank]
        logits = torch.einsum("bkr,bgtr->bgkt", keys, queries)
        logits = logits.masked_fill(~(is_region[:, None, :, None] & is_word[:, None, None]), -torch.inf)
        maps = logits.flatten(2).softmax(-1).view_as(logits)
        for glimpse, attention in zip(self.glimpses, maps.unbind(1), strict=True):
            words = words + glimpse(batch, words, attention)
        return Encoding((words * is_word[..., None]).sum(1), question)
