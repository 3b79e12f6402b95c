"""MoViE-MCAN (Nguyen, Goswami and Chen 2021), which on CLIP's grids is CLIP-ViL.

Beside MCAN, convolutions that the question modulates read the grid of features.
"""

import math

import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.layers import LAYERS, TRANSFORMER_DEFAULTS, WORD_OPTIONS, WordVectors, recurrent_states
from fastvqa.settings import Setting
from fastvqa.utils.errors import InputError

_HEADS, _BOTTLENECKS, _DROPOUT = 8, 4, 0.1
_FROZEN_NORMS = (1 + 1e-5) ** -1.5  # all that MMF's three batch norms in a block do, frozen at their initial values


class _Glimpses(nn.Sequential):
    """[B, T, width] to [B, count, width]: `count` learned weighted means."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__(nn.Linear(width, width // 2), nn.ReLU(), nn.Dropout(_DROPOUT), nn.Linear(width // 2, count))

    def forward(self, sequence: Tensor, padding: Tensor | None = None) -> Tensor:
        scores = super().forward(sequence)
        if padding is not None:
            scores = scores.masked_fill(padding[..., None], -torch.inf)
        return scores.softmax(1).transpose(1, 2) @ sequence


class _Bottleneck(nn.Module):
    """A ResNet block that also reads its input scaled by the question, and gates its channels and its cells."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        inner = width // 4
        self.scale = nn.Linear(width, inputs)
        self.plain, self.modulated = nn.Conv2d(inputs, inner, 1, bias=False), nn.Conv2d(inputs, inner, 1)
        self.spatial = nn.Conv2d(inner, inner, 3, padding=1, bias=False)
        self.widen = nn.Conv2d(inner, width, 1, bias=False)
        self.squeeze, self.excite = nn.Conv2d(width, inner, 1, bias=False), nn.Conv2d(inner, width, 1, bias=False)
        self.cell_gate = nn.Conv2d(1, 1, 7, padding=3, bias=False)
        self.shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1, bias=False)

    def forward(self, grid: Tensor, question: Tensor) -> Tensor:
        x = self.plain(grid) + self.modulated(grid * self.scale(question)[..., None, None])
        x = self.widen(self.spatial(x.relu()).relu() * _FROZEN_NORMS)
        x = x * self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid()
        x = x * self.cell_gate(x.mean(1, keepdim=True)).sigmoid()
        return (x + self.shortcut(grid)).relu()


class MoViEMCAN(Backbone):
    options = WORD_OPTIONS | {
        "layers": LAYERS,
        "grid_size": Setting(0, "side of the square to which grids are padded; 0 if they are square already", high=64),
    }
    defaults = TRANSFORMER_DEFAULTS | {"classifier": "linear", "width": {"paper": 1024}, "max_words": {"paper": 14}}
    needs_images = reads_boxes = True
    auxiliary_outputs = 2

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        width, layers = spec.settings.width, spec.settings.layers
        if width % _HEADS:
            raise InputError(f"movie-mcan needs a --width that is a multiple of {_HEADS}, got {width}")
        self.width, self.question_width = 2 * width, width
        self.embedding = WordVectors(spec)
        self.lstm = nn.LSTM(spec.settings.word_width, width, batch_first=True)
        shape = width, _HEADS, 4 * width, _DROPOUT
        self.encoders = nn.ModuleList(nn.TransformerEncoderLayer(*shape, batch_first=True) for _ in range(layers))
        self.decoders = nn.ModuleList(nn.TransformerDecoderLayer(*shape, batch_first=True) for _ in range(layers))
        self.from_cells = nn.Linear(spec.region_width, width)
        self.pool_text, self.pool_cells = _Glimpses(width, 2), _Glimpses(width, 1)
        self.bottlenecks = nn.ModuleList(
            _Bottleneck(width if k else spec.region_width, width) for k in range(min(layers, _BOTTLENECKS))
        )
        self.movie_norm = nn.LayerNorm(width)
        self.from_question, self.from_mcan, self.from_movie = (
            nn.ModuleList(nn.Linear(width, self.width) for _ in range(2)) for _ in range(3)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(self.width) for _ in range(3))

    def forward(self, batch: Batch) -> Encoding:
        """Both branches together answer. MoViE alone and MCAN alone only train."""
        padding, grids = batch.words == 0, as_grids(batch, self.spec.settings.grid_size)
        text = recurrent_states(self.lstm, self.embedding(batch.words))
        for layer in self.encoders:
            text = layer(text, src_key_padding_mask=padding)
        condition, question = self.pool_text(text, padding).unbind(1)

        cells = self.from_cells(grids.flatten(1, 2)).index_select(0, batch.image)
        for layer in self.decoders:
            cells = layer(cells, text, memory_key_padding_mask=padding)
        mcan = self.pool_cells(cells)[:, 0]

        grids = grids.index_select(0, batch.image).permute(0, 3, 1, 2)
        for block in self.bottlenecks:
            grids = block(grids, condition)
        movie = self.movie_norm(grids.mean((2, 3)))

        sums = (
            self.from_question[0](question) + self.from_mcan[0](mcan) + self.from_movie[0](movie),
            self.from_movie[1](movie),
            self.from_question[1](question) + self.from_mcan[1](mcan),
        )
        joint, *auxiliary = (norm(x) for norm, x in zip(self.norms, sums, strict=True))
        return Encoding(joint, question, auxiliary)


def as_grids(batch: Batch, side: int) -> Tensor:
    """[U, side, side, D]: each region in the cell that its box covers, and zeros below and to the right.

    With a side of 0, the pictures' own grids must be square and alike.
    """
    real = region_mask(batch)
    image, corner = real.nonzero()[:, 0], batch.boxes[real][:, :2]
    extent = (batch.boxes[real][:, 2:] - corner).clamp_min(1e-6)
    place, shape = corner / extent, (1 / extent).round().long()  # both as (column, row)
    if (place - place.round()).abs().max() > 0.05 or not torch.equal(shape.prod(1), batch.counts[image]):
        raise InputError("movie-mcan needs features on a grid, from `prepare --images` or .pth files, not regions")
    if (shape > side).any() if side else (shape != math.isqrt(real.shape[1])).any():
        raise InputError(f"a picture's grid has {int(shape.max())} cells on one side; --grid-size must be as large")
    side = side or int(shape.max())
    column, row = place.round().long().unbind(1)
    grids = batch.regions.new_zeros(len(real), side, side, batch.regions.shape[2])
    grids[image, row, column] = batch.regions[real]
    return grids
