"""BAN (Kim, Jun and Zhang 2018): bilinear attention over all pairs of a region and a word.

The paper's counting module is left out. A glimpse is one attention map, together with the layer that reads it.
In shapes, a batch has B questions of T words, and each image has up to K regions.
"""

import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.layers import WeightNormLinear
from fastvqa.models.options import WORD_OPTIONS, zoo_options
from fastvqa.models.words import WordVectors, mean_over_words, recurrent_states

_RANK_FACTOR = 3  # the rank of the bilinear attention, as a multiple of --width
_DROPOUT = 0.2
_KEY_DROPOUT = 0.5


def _projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Dropout(_DROPOUT), WeightNormLinear(inputs, outputs), nn.ReLU())


class _Glimpse(nn.Module):
    """Pools the products of regions and words under one attention map."""

    def __init__(self, region_width: int, width: int) -> None:
        super().__init__()
        self.regions = _projection(region_width, width)
        self.words = _projection(width, width)
        self.out = nn.Sequential(nn.Dropout(_DROPOUT), WeightNormLinear(width, width))

    def forward(self, batch: Batch, words: Tensor, attention: Tensor) -> Tensor:
        """Return the update [B, 1, width] for word states [B, T, width], given the attention map [B, K, T]."""
        regions = self.regions(batch.regions).index_select(0, batch.image)
        regions_by_word = attention.transpose(1, 2) @ regions  # [B, T, width]
        pooled = (regions_by_word * self.words(words)).sum(1, keepdim=True)
        return self.out(pooled)


class BAN(Backbone):
    """The bilinear attention network. `--layers` is its number of glimpses."""

    options = WORD_OPTIONS | zoo_options("layers")
    defaults = {"width": {"paper": 1280}, "layers": {"paper": 8}, "batch_size": {"paper": 256}, "epochs": {"paper": 13}}
    needs_images = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        width = spec.settings.width
        glimpses = spec.settings.layers
        rank = _RANK_FACTOR * width
        self.width = width
        self.question_width = width
        self.embedding = WordVectors(spec)
        self.gru = nn.GRU(spec.settings.word_width, width, batch_first=True)
        self.key = _projection(spec.region_width, rank)
        self.query = _projection(width, rank)
        self.key_dropout = nn.Dropout(_KEY_DROPOUT)
        self.attention = WeightNormLinear(rank, glimpses, bias=False)  # a bias would cancel in the softmax
        with torch.no_grad():  # its weight starts as standard normal
            self.attention.direction.normal_()
            self.attention.gain.copy_(self.attention.direction.norm())
        self.glimpses = nn.ModuleList(_Glimpse(spec.region_width, width) for _ in range(glimpses))

    def forward(self, batch: Batch) -> Encoding:
        """Add each glimpse's update to the word states in turn, and sum the states over the words."""
        words = recurrent_states(self.gru, self.embedding(batch.words))
        question = mean_over_words(words, batch.words)
        maps = self._attention_maps(batch, words)
        for glimpse, attention in zip(self.glimpses, maps.unbind(1), strict=True):
            words = words + glimpse(batch, words, attention)
        is_word = batch.words > 0
        return Encoding((words * is_word[..., None]).sum(1), question)

    def _attention_maps(self, batch: Batch, words: Tensor) -> Tensor:
        """Return the maps [B, glimpses, K, T], each of which sums to 1 over the real pairs of a region and a word."""
        keys = self.key_dropout(self.key(batch.regions).index_select(0, batch.image))  # [B, K, rank]
        queries = self.query(words)[:, None] * self.attention.weight[:, None]  # [B, glimpses, T, rank]
        logits = torch.einsum("bkr,bgtr->bgkt", keys, queries)
        is_region = region_mask(batch)[batch.image]
        is_word = batch.words > 0
        is_pair = is_region[:, None, :, None] & is_word[:, None, None]
        logits = logits.masked_fill(~is_pair, -torch.inf)
        return logits.flatten(2).softmax(-1).view_as(logits)
