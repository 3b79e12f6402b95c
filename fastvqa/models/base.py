"""What the engine asks of a backbone."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.data.question import words_of
from fastvqa.settings import Configurable, Options, Setting, Settings
from fastvqa.utils.errors import InputError

UNKNOWN_WORD = 1  # 0 pads, and the known words follow


@dataclass(frozen=True)
class Spec:
    settings: Settings
    words: Sequence[str]  # those of the training questions
    region_width: int  # 0 for data without images
    saved: Path | None = None  # when a trained model is reloaded: where `save` wrote. Its weights are loaded next.


class Encoding(NamedTuple):
    joint: Tensor  # [B, width], of the question and its image
    question: Tensor | None  # [B, question_width], of the question alone
    auxiliary: Sequence[Tensor] = ()  # more vectors like `joint`, each of which trains heads of its own


class Backbone(nn.Module, Configurable):
    """Turns a batch into one vector for each question. A subclass sets `width` and defines `forward`."""

    options: ClassVar[Options] = {
        "width": Setting(1024, "width of the hidden layers", 8, 16_384, small=128),
        "max_words": Setting(14, "words, or a transformer's tokens, kept of a question", 1, 512, small=512),
    }
    width: int
    question_width = 0  # if set, `forward` returns an Encoding, so that methods such as RUBi can see the question
    auxiliary_outputs = 0  # if set, `forward` returns an Encoding with that many
    reads_pixels = False  # if set, `pixels` makes the batch's `regions` from the image files
    has_fixed_pixels = False  # if set, `pixels` does nothing random, so training may keep its results in memory
    needs_images = False  # if set, data without images is refused
    reads_boxes = False  # if set, features that come without boxes are refused
    has_attention = False  # if set, `region_weights` says where it looks; else that is found by hiding each region
    capturable = False  # whether a step uses every parameter and never waits for the device
    first_word_row = UNKNOWN_WORD + 1  # of `spec.words`, in any weight that has a row for each
    unused: Sequence[str] = ()  # modules that nothing reads, and that a checkpoint may therefore lack

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.vocabulary_size = len(spec.words) + 2
        if self.needs_images and not spec.region_width:
            raise InputError(f"{spec.settings.backbone} needs data with images")

    def forward(self, batch: Batch) -> Tensor | Encoding:  # [B, width]
        raise NotImplementedError(f"{type(self).__name__} must define forward(batch)")

    def tokenise(self, texts: Sequence[str]) -> Tensor:
        """[N, T] numbers below `vocabulary_size`, padded on the right with 0. No row is empty."""
        known = {word: index for index, word in enumerate(self.spec.words, UNKNOWN_WORD + 1)}
        limit = self.spec.settings.max_words
        return pad_rows(
            [[known.get(w, UNKNOWN_WORD) for w in words_of(text)[:limit]] or [UNKNOWN_WORD] for text in texts]
        )

    def region_weights(self, batch: Batch) -> Tensor:  # [B, K], each row summing to 1 over the image's regions
        raise NotImplementedError(f"{type(self).__name__} has attention, and so must define region_weights(batch)")

    def pixels(self, images: Sequence[Image]) -> Tensor:  # [U, 3, H, W]
        raise NotImplementedError(f"{type(self).__name__} reads pixels, and so must define pixels(images)")

    def precompute(self, collator: Collator, lasting: bool) -> Collator:
        """May make the collator serve work that is done only once. `lasting` inputs are those of prepared data."""
        return collator

    def precomputed(self, batch: Batch) -> Batch:
        """What `precompute`'s collator would serve in the place of this batch, for an exported graph."""
        return batch

    def fit_inputs(self, collator: Collator) -> None:
        """Sees the training questions before the first step, to set buffers such as the mean of the features."""

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        """Those that train at --pretrained-lr."""
        return iter(())

    def token_tables(self) -> list[nn.Embedding]:
        """Returns the pretrained tables with a row for each token, whose number from `tokenise` is that row plus 1."""
        return []

    def question_key(self, encoding: Encoding) -> Tensor:
        """What the memory knows a question by: a vector that is alike for questions that ask the same thing."""
        return encoding.joint if encoding.question is None else encoding.question

    def frozen_digest(self) -> str:
        """Of the weights that do not train; empty if all do."""
        frozen = {name: weight for name, weight in self.named_parameters() if not weight.requires_grad}
        digest = hashlib.sha256()
        for name, weight in frozen.items():
            if set(name.split(".")).isdisjoint(self.unused):  # those may be random
                digest.update(name.encode() + weight.cpu().contiguous().numpy().data)
        return digest.hexdigest() if frozen else ""

    def save(self, folder: Path) -> None:
        """Writes what the constructor needs besides the weights."""


def pad_rows(rows: Sequence[Sequence[int]], padding: int = 0) -> Tensor:
    table = np.full((len(rows), max(map(len, rows), default=0)), padding, dtype=np.int64)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return torch.from_numpy(table)


def region_mask(batch: Batch) -> Tensor:
    """[U, K], true at real regions."""
    return torch.arange(batch.regions.shape[1], device=batch.counts.device) < batch.counts[:, None]
