"""MCAN (Yu et al. 2019): words attend to words, and regions to regions and words."""

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.layers import (
    LAYERS,
    TRANSFORMER_DEFAULTS,
    WORD_OPTIONS,
    WordVectors,
    head_count,
    mean_over_words,
    recurrent_states,
)

_DROPOUT = 0.1


class _Pool(nn.Module):
    """A learned weighted mean of a sequence."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(_DROPOUT), nn.Linear(width, 1))
        self.out = nn.Linear(width, 2 * width)

    def forward(self, sequence: Tensor, padding: Tensor) -> Tensor:
        weights = self.score(sequence).masked_fill(padding[..., None], -torch.inf).softmax(1)
        return self.out((weights * sequence).sum(1))


class CoAttention(nn.Module):
    """Fuses word states [B, T, text_width] with a batch's regions into [B, 2·width]."""

    def __init__(self, spec: Spec, text_width: int) -> None:
        super().__init__()
        width, layers = spec.settings.width, range(spec.settings.layers)
        self.width = 2 * width
        self.from_text, self.from_regions = nn.Linear(text_width, width), nn.Linear(spec.region_width, width)
        shape = width, head_count(width), 4 * width, _DROPOUT
        self.encoders = nn.ModuleList(nn.TransformerEncoderLayer(*shape, batch_first=True) for _ in layers)
        self.decoders = nn.ModuleList(nn.TransformerDecoderLayer(*shape, batch_first=True) for _ in layers)
        self.pool_text, self.pool_regions, self.norm = _Pool(width), _Pool(width), nn.LayerNorm(self.width)

    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        no_word, no_region = batch.words == 0, ~region_mask(batch)[batch.image]
        text = self.from_text(states)
        for layer in self.encoders:
            text = layer(text, src_key_padding_mask=no_word)
        regions = fk.linear(batch.regions, self.from_regions.weight, self.from_regions.bias)
        regions = regions.index_select(0, batch.image)
        for layer in self.decoders:
            regions = layer(regions, text, tgt_key_padding_mask=no_region, memory_key_padding_mask=no_word)
        return self.norm(self.pool_text(text, no_word) + self.pool_regions(regions, no_region))


class MCAN(Backbone):
    options = WORD_OPTIONS | {"layers": LAYERS}
    defaults = TRANSFORMER_DEFAULTS
    needs_images = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.embedding = WordVectors(spec)
        self.lstm = nn.LSTM(spec.settings.word_width, spec.settings.width, batch_first=True)
        self.fusion = CoAttention(spec, spec.settings.width)
        self.width, self.question_width = self.fusion.width, spec.settings.width

    def forward(self, batch: Batch) -> Encoding:
        states = recurrent_states(self.lstm, self.embedding(batch.words))
        return Encoding(self.fusion(states, batch), mean_over_words(states, batch.words))
