"""`Backbone`, the interface between the engine and a network that encodes questions with their images.

In shapes, a batch has B questions of T tokens about U distinct images, each with up to K regions.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.data.columns import ListColumn
from fastvqa.data.question import words_of
from fastvqa.data.questions import Questions
from fastvqa.settings import Configurable, Options, Setting, Settings
from fastvqa.utils.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

# In the default tokenisation, 0 is padding, 1 is any unknown word, and the known words follow.
UNKNOWN_WORD = 1
FIRST_WORD = 2


@dataclass(frozen=True)
class Spec:
    """All that a backbone is built from.

    Attributes:
        settings: The run's settings, including those that the backbone declares in `options`.
        words: The vocabulary of the training questions.
        region_width: The width of each region's features, or 0 for data without images.
        saved: None for a new model. When a trained one is reloaded, the folder to which `Backbone.save` wrote.
            The trained weights are then loaded right after construction.
    """

    settings: Settings
    words: Sequence[str]
    region_width: int
    saved: Path | None = None


class Encoding(NamedTuple):
    """What a backbone returns when it has more than one vector for each question.

    Attributes:
        joint: [B, width], the encoding of the question together with its image.
        question: [B, question_width], the encoding of the question alone, if the backbone has one.
        auxiliary: Further vectors shaped like `joint`. Each trains heads of its own, and none is used to answer.
    """

    joint: Tensor
    question: Tensor | None
    auxiliary: Sequence[Tensor] = ()


class Backbone(nn.Module, Configurable):
    """A network that turns a batch into one vector for each question.

    A subclass must set `width` and define `forward`. Everything else is optional.

    Attributes:
        spec: What it was built from.
        vocabulary_size: The number of token ids in the default `tokenise`, with those for padding and unknown words.
        width: The width of the vectors that `forward` returns.
        question_width: The width of `Encoding.question`. If it is set, `forward` returns an `Encoding`, and methods
            that read the question alone, such as RUBi, can use the backbone.
        auxiliary_outputs: The length of `Encoding.auxiliary`. If it is set, `forward` returns an `Encoding`.
        reads_pixels: Whether `Batch.regions` holds the result of `pixels`, and not prepared features.
        has_fixed_pixels: Whether `pixels` does nothing random, so that training may keep its results in memory.
        needs_images: Whether to refuse data without images.
        reads_boxes: Whether to refuse features that come without boxes.
        has_attention: Whether `region_weights` is defined. If not, attention maps are found by hiding each region.
        capturable: Whether a training step uses every parameter and never waits for the device, as the fused step
            and CUDA graphs require.
        first_word_row: The row of the first of `spec.words`, in any weight that has a row for each word.
        unused: The names of modules that nothing reads, and that a checkpoint may therefore lack.
    """

    options: ClassVar[Options] = {
        "width": Setting(1024, "width of the hidden layers", low=8, high=16_384, small=128),
        "max_words": Setting(14, "words, or a transformer's tokens, kept of a question", low=1, high=512, small=512),
    }
    width: int
    question_width = 0
    auxiliary_outputs = 0
    reads_pixels = False
    has_fixed_pixels = False
    needs_images = False
    reads_boxes = False
    has_attention = False
    capturable = False
    first_word_row = FIRST_WORD
    unused: Sequence[str] = ()

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.vocabulary_size = FIRST_WORD + len(spec.words)
        if self.needs_images and not spec.region_width:
            raise InputError(f"{spec.settings.backbone} needs data with images")

    def forward(self, batch: Batch) -> Tensor | Encoding:
        """Encode each question with its image, as [B, width] or as an `Encoding`."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(batch)")

    def tokenise(self, texts: Sequence[str]) -> Tensor:
        """Turn questions into the token ids that become `Batch.words`.

        Args:
            texts: N questions.

        Returns:
            [N, T] ids below `vocabulary_size`, padded on the right with 0. Every row has at least one token.
        """
        return self.word_ids(ListColumn.of(map(words_of, texts)))

    def tokenise_questions(self, questions: Questions) -> Tensor:
        """Return what `tokenise` gives for the questions' texts, with the least work: each distinct text once."""
        if type(self).tokenise is Backbone.tokenise:
            return self.word_ids(questions.words)
        texts = questions.text.compact()
        return self.tokenise(texts.values)[torch.from_numpy(texts.codes).long()]

    def word_ids(self, words: ListColumn[str]) -> Tensor:
        """Return the ids [N, T] that the default `tokenise` gives to questions with these words."""
        words = words.truncate(self.spec.settings.max_words)
        id_of = self._id_of_word
        ids = words.padded(words.items.array(lambda word: id_of.get(word, UNKNOWN_WORD), np.int64), 0, min_width=1)
        ids[words.lengths == 0, 0] = UNKNOWN_WORD
        return torch.from_numpy(ids)

    @cached_property
    def _id_of_word(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.spec.words, FIRST_WORD)}

    def sentence_vectors(self, questions: Questions) -> Tensor | None:
        """Return a frozen sentence model's vectors [N, width], in float32 on the CPU, or None if there is no model."""
        return None

    def region_weights(self, batch: Batch) -> Tensor:
        """Return each question's attention [B, K], which sums to 1 over its image's regions."""
        raise NotImplementedError(f"{type(self).__name__} has attention, and so must define region_weights(batch)")

    def pixels(self, images: Sequence["Image"]) -> Tensor:
        """Preprocess U Pillow images into the tensor [U, 3, H, W] that becomes `Batch.regions`."""
        raise NotImplementedError(f"{type(self).__name__} reads pixels, and so must define pixels(images)")

    def precompute(self, collator: Collator, lasting: bool) -> Collator:
        """Do ahead any work that is the same at every pass, such as running a frozen model.

        Args:
            collator: Makes the batches of the questions that are about to be trained on or answered.
            lasting: Whether the questions come from prepared data, so that results are worth keeping on disk.

        Returns:
            The collator to use in its place, whose batches hold the results. By default, `collator` itself.
        """
        return collator

    def precomputed(self, batch: Batch) -> Batch:
        """Return what the collator from `precompute` would serve for this batch. An ONNX graph traces this."""
        return batch

    def fit_inputs(self, collator: Collator) -> None:
        """Set buffers, such as the features' mean, from the training questions. It runs before the first step."""

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        """Return the parameters that train at `--pretrained-lr`, and not at `--lr`."""
        return iter(())

    def token_tables(self) -> list[nn.Embedding]:
        """Return the pretrained embeddings that have a row for each token. Token id i of `tokenise` is row i − 1."""
        return []

    def question_key(self, encoding: Encoding) -> Tensor:
        """Return vectors [B, any width] that are close for questions that ask the same thing.

        The retrieval head finds similar training questions by them.
        """
        return encoding.joint if encoding.question is None else encoding.question

    def frozen_digest(self) -> str:
        """Return the SHA-256 of the parameters that do not train, or an empty string if all of them train."""
        frozen = {name: weight for name, weight in self.named_parameters() if not weight.requires_grad}
        if not frozen:
            return ""
        digest = hashlib.sha256()
        for name, weight in frozen.items():
            is_unused = any(part in self.unused for part in name.split("."))
            if not is_unused:  # an unused module may have been initialised at random
                digest.update(name.encode() + weight.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        """Write what the constructor needs besides the weights, such as a tokenizer. It comes back as `Spec.saved`."""


def pad_rows(rows: Sequence[Sequence[int]], padding: int = 0) -> Tensor:
    """Return N rows of integers as a tensor [N, longest row], padded on the right."""
    longest = max(map(len, rows), default=0)
    table = np.full((len(rows), longest), padding, dtype=np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(table)


def region_mask(batch: Batch) -> Tensor:
    """Return a boolean mask [U, K] that is true at each image's real regions, and false at its padding."""
    return torch.arange(batch.regions.shape[1], device=batch.counts.device) < batch.counts[:, None]
