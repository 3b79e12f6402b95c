"""MoViE-MCAN (Nguyen, Goswami and Chen 2021), as the MMF library has it. On CLIP's grid features, it is CLIP-ViL.

Two branches read a grid of image features. MCAN's is a transformer decoder that attends to the question's words.
MoViE's is a stack of convolutional blocks that the question modulates.

In shapes, a batch has B questions of T words about U distinct images, whose features have width D.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.options import WORD_OPTIONS, zoo_options
from fastvqa.models.words import WordVectors, recurrent_states
from fastvqa.models.zoo.transformer import TRANSFORMER_DEFAULTS
from fastvqa.utils.errors import InputError

_HEADS = 8
_MAX_BOTTLENECKS = 4
_DROPOUT = 0.1
# MMF's blocks have three batch norms that are frozen at their initial values. Together they only multiply by this.
_FROZEN_NORMS_SCALE = (1 + 1e-5) ** -1.5
_GRID_TOLERANCE = 0.05  # by how much of a cell a box's corner may miss the grid


class _AttentionPool(nn.Sequential):
    """Computes `count` learned weighted means of a sequence. Its layers give the weights' logits."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__(nn.Linear(width, width // 2), nn.ReLU(), nn.Dropout(_DROPOUT), nn.Linear(width // 2, count))

    def forward(self, sequence: Tensor, is_padding: Tensor | None = None) -> Tensor:
        """Pool [B, T, width] into [B, count, width], skipping the places that `is_padding` [B, T] marks."""
        scores = super().forward(sequence)
        if is_padding is not None:
            scores = scores.masked_fill(is_padding[..., None], -torch.inf)
        return scores.softmax(1).transpose(1, 2) @ sequence


class _Bottleneck(nn.Module):
    """A ResNet block that also reads its input scaled by the question, and gates its channels and its cells."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        inner = width // 4
        self.scale = nn.Linear(width, inputs)
        self.plain = nn.Conv2d(inputs, inner, 1, bias=False)
        self.modulated = nn.Conv2d(inputs, inner, 1)
        self.spatial = nn.Conv2d(inner, inner, 3, padding=1, bias=False)
        self.widen = nn.Conv2d(inner, width, 1, bias=False)
        self.squeeze = nn.Conv2d(width, inner, 1, bias=False)
        self.excite = nn.Conv2d(inner, width, 1, bias=False)
        self.cell_gate = nn.Conv2d(1, 1, 7, padding=3, bias=False)
        self.shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1, bias=False)

    def forward(self, grid: Tensor, question: Tensor) -> Tensor:
        """Map a grid [B, inputs, H, W] to [B, width, H, W], modulated by the question [B, width]."""
        x = self.plain(grid) + self.modulated(grid * self.scale(question)[..., None, None])
        x = self.spatial(x.relu()).relu()
        x = self.widen(x * _FROZEN_NORMS_SCALE)
        channel_means = x.mean((2, 3), keepdim=True)
        x = x * self.excite(self.squeeze(channel_means).relu()).sigmoid()
        cell_means = x.mean(1, keepdim=True)
        x = x * self.cell_gate(cell_means).sigmoid()
        return (x + self.shortcut(grid)).relu()


class MoViEMCAN(Backbone):
    """Answers from both branches together. In training, each branch alone also has a classifier."""

    options = WORD_OPTIONS | zoo_options("layers", "grid_size")
    defaults = TRANSFORMER_DEFAULTS | {"classifier": "linear", "width": {"paper": 1024}, "max_words": {"paper": 14}}
    needs_images = True
    reads_boxes = True
    auxiliary_outputs = 2

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        width = spec.settings.width
        layers = spec.settings.layers
        if width % _HEADS:
            raise InputError(f"movie-mcan needs a --width that is a multiple of {_HEADS}, got {width}")
        self.width = 2 * width
        self.question_width = width

        self.embedding = WordVectors(spec)
        self.lstm = nn.LSTM(spec.settings.word_width, width, batch_first=True)
        layer_options: dict[str, Any] = {
            "d_model": width,
            "nhead": _HEADS,
            "dim_feedforward": 4 * width,
            "dropout": _DROPOUT,
            "batch_first": True,
        }
        self.encoders = nn.ModuleList(nn.TransformerEncoderLayer(**layer_options) for _ in range(layers))
        self.decoders = nn.ModuleList(nn.TransformerDecoderLayer(**layer_options) for _ in range(layers))
        self.from_cells = nn.Linear(spec.region_width, width)
        self.pool_text = _AttentionPool(width, count=2)
        self.pool_cells = _AttentionPool(width, count=1)

        self.bottlenecks = nn.ModuleList([_Bottleneck(spec.region_width, width)])
        self.bottlenecks.extend(_Bottleneck(width, width) for _ in range(min(layers, _MAX_BOTTLENECKS) - 1))
        self.movie_norm = nn.LayerNorm(width)

        # In each pair, the first layer feeds the joint output, and the second an auxiliary one.
        self.from_question = nn.ModuleList(nn.Linear(width, self.width) for _ in range(2))
        self.from_mcan = nn.ModuleList(nn.Linear(width, self.width) for _ in range(2))
        self.from_movie = nn.ModuleList(nn.Linear(width, self.width) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(self.width) for _ in range(3))  # one for each output

    def forward(self, batch: Batch) -> Encoding:
        """Return the joint output of both branches, with MoViE's alone and MCAN's alone as auxiliary outputs."""
        grids = as_grids(batch, self.spec.settings.grid_size)
        is_padding = batch.words == 0
        text = recurrent_states(self.lstm, self.embedding(batch.words))
        for layer in self.encoders:
            text = layer(text, src_key_padding_mask=is_padding)
        modulation, question = self.pool_text(text, is_padding).unbind(1)

        cells = self.from_cells(grids.flatten(1, 2)).index_select(0, batch.image)
        for layer in self.decoders:
            cells = layer(cells, text, memory_key_padding_mask=is_padding)
        mcan = self.pool_cells(cells)[:, 0]

        grids = grids.index_select(0, batch.image).permute(0, 3, 1, 2)
        for block in self.bottlenecks:
            grids = block(grids, modulation)
        movie = self.movie_norm(grids.mean((2, 3)))

        both = self.from_question[0](question) + self.from_mcan[0](mcan) + self.from_movie[0](movie)
        movie_alone = self.from_movie[1](movie)
        mcan_alone = self.from_question[1](question) + self.from_mcan[1](mcan)
        return Encoding(self.norms[0](both), question, [self.norms[1](movie_alone), self.norms[2](mcan_alone)])


def as_grids(batch: Batch, side: int) -> Tensor:
    """Lay each image's regions out on a square grid, each in the cell that its box covers.

    Args:
        batch: Its images' regions must be the cells of a regular grid.
        side: The side of the result, to which smaller grids are padded with zeros below and to the right.
            If it is 0, the images' own grids must all be the same square.

    Returns:
        [U, side, side, D].

    Raises:
        InputError: If the regions do not form a grid, or the grid does not fit `side`.
    """
    is_region = region_mask(batch)
    # From here on there is a row for each real region of the batch, and pairs are in the order (x, y).
    image = is_region.nonzero()[:, 0]
    boxes = batch.boxes[is_region]
    corner = boxes[:, :2]
    cell_size = (boxes[:, 2:] - corner).clamp_min(1e-6)
    position = corner / cell_size  # in cells
    grid_shape = (1 / cell_size).round().long()

    is_off_grid = (position - position.round()).abs().max() > _GRID_TOLERANCE
    fills_grid = torch.equal(grid_shape.prod(1), batch.counts[image])
    if is_off_grid or not fills_grid:
        raise InputError("movie-mcan needs features on a grid, from `prepare --images` or .pth files, not regions")
    longest_side = int(grid_shape.max())
    if side:
        fits = longest_side <= side
    else:
        side = math.isqrt(is_region.shape[1])
        fits = bool((grid_shape == side).all())
    if not fits:
        raise InputError(f"an image's grid has {longest_side} cells on one side; --grid-size must be at least that")

    column, row = position.round().long().unbind(1)
    grids = batch.regions.new_zeros(len(is_region), side, side, batch.regions.shape[2])
    grids[image, row, column] = batch.regions[is_region]
    return grids
