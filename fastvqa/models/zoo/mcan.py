"""MCAN (Yu et al. 2019): a transformer encoder over the question's words, and a decoder over the image's regions."""

from typing import Any

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.options import WORD_OPTIONS, zoo_options
from fastvqa.models.words import WordVectors, mean_over_words, recurrent_states
from fastvqa.models.zoo.transformer import TRANSFORMER_DEFAULTS, head_count

_DROPOUT = 0.1


class _AttentionPool(nn.Module):
    """A learned weighted mean of a sequence, projected to twice its width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(_DROPOUT), nn.Linear(width, 1))
        self.out = nn.Linear(width, 2 * width)

    def forward(self, sequence: Tensor, is_padding: Tensor) -> Tensor:
        """Pool [B, T, width] into [B, 2·width], skipping the places that `is_padding` [B, T] marks."""
        weights = self.score(sequence).masked_fill(is_padding[..., None], -torch.inf).softmax(1)
        return self.out((weights * sequence).sum(1))


class CoAttention(nn.Module):
    """All of MCAN that follows its text encoder. Words attend to words, and regions to regions and to words."""

    def __init__(self, spec: Spec, text_width: int) -> None:
        super().__init__()
        width = spec.settings.width
        layers = spec.settings.layers
        self.width = 2 * width  # of the output
        self.from_text = nn.Linear(text_width, width)
        self.from_regions = nn.Linear(spec.region_width, width)
        layer_options: dict[str, Any] = {
            "d_model": width,
            "nhead": head_count(width),
            "dim_feedforward": 4 * width,
            "dropout": _DROPOUT,
            "batch_first": True,
        }
        self.encoders = nn.ModuleList(nn.TransformerEncoderLayer(**layer_options) for _ in range(layers))
        self.decoders = nn.ModuleList(nn.TransformerDecoderLayer(**layer_options) for _ in range(layers))
        self.pool_text = _AttentionPool(width)
        self.pool_regions = _AttentionPool(width)
        self.norm = nn.LayerNorm(self.width)

    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        """Fuse the word states [B, T, text_width] with the batch's regions into one vector for each question."""
        word_padding = batch.words == 0
        region_padding = ~region_mask(batch)[batch.image]
        text = self.from_text(states)
        for layer in self.encoders:
            text = layer(text, src_key_padding_mask=word_padding)

        # Each distinct image is projected once, and then copied for each of its questions.
        regions = fk.linear(batch.regions, self.from_regions.weight, self.from_regions.bias)
        regions = regions.index_select(0, batch.image)
        for layer in self.decoders:
            regions = layer(regions, text, tgt_key_padding_mask=region_padding, memory_key_padding_mask=word_padding)
        return self.norm(self.pool_text(text, word_padding) + self.pool_regions(regions, region_padding))


class MCAN(Backbone):
    """The modular co-attention network: an LSTM over word vectors, followed by `CoAttention`."""

    options = WORD_OPTIONS | zoo_options("layers")
    defaults = TRANSFORMER_DEFAULTS
    needs_images = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.embedding = WordVectors(spec)
        self.lstm = nn.LSTM(spec.settings.word_width, spec.settings.width, batch_first=True)
        self.fusion = CoAttention(spec, text_width=spec.settings.width)
        self.width = self.fusion.width
        self.question_width = spec.settings.width

    def forward(self, batch: Batch) -> Encoding:
        """Return the fused vector, and the mean of the LSTM's states as the question's own encoding."""
        states = recurrent_states(self.lstm, self.embedding(batch.words))
        return Encoding(self.fusion(states, batch), mean_over_words(states, batch.words))
