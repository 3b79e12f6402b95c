"""Layers that encode a question's words: word vectors, a GRU, a bag of words, and loading GloVe.

`words` is always [B, T] token ids from `Backbone.tokenise`, padded on the right with 0.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.models.base import FIRST_WORD, UNKNOWN_WORD, Spec
from fastvqa.utils.errors import InputError


class WordVectors(nn.Embedding):
    """A vector of `--word-width` for each word of the vocabulary.

    Under `--word-vectors` all start at zero, and `load_word_vectors` fills in those that the file has. The others
    stay zero, as in the papers' own code.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(FIRST_WORD + len(spec.words), spec.settings.word_width, padding_idx=0)
        with torch.no_grad():
            self.weight[UNKNOWN_WORD] = 0  # few training questions have it, so a random vector would stay noise
            if spec.settings.word_vectors:
                self.weight.zero_()


@torch.no_grad()
def load_word_vectors(model: nn.Module, path: Path, words: Sequence[str]) -> None:
    """Copy the vectors of a GloVe text file into every `WordVectors` of the model, whose vocabulary is `words`.

    Raises:
        InputError: If a word's vector has the wrong width or is not finite, or if the file has none of the words.
    """
    tables = [module.weight for module in model.modules() if isinstance(module, WordVectors)]
    width = tables[0].shape[1]
    rows_to_fill = {word: row for row, word in enumerate(words, FIRST_WORD)}
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            word, _, values = line.partition(" ")
            if word not in rows_to_fill:
                continue
            try:
                vector = torch.tensor([float(value) for value in values.split()])
            except ValueError:
                continue  # an entry for a phrase of several words, as GloVe's 840B file has
            if len(vector) != width or not vector.isfinite().all():
                raise InputError(f"{path}, line {number}: expected {width} finite numbers, as --word-width says")
            row = rows_to_fill.pop(word)
            for table in tables:
                table[row] = vector
    if len(rows_to_fill) == len(words):
        raise InputError(f"{path} has a vector for none of the training questions' words")


class WordBag(nn.Embedding):
    """A bag of words. Its vectors start with a standard deviation of `scale`."""

    def __init__(self, words: int, width: int, scale: float) -> None:
        super().__init__(words, width, padding_idx=0)
        with torch.no_grad():
            self.weight.mul_(scale)
            self.weight[UNKNOWN_WORD] = 0

    def forward(self, words: Tensor) -> Tensor:
        """Return the sum [B, width] of each question's word vectors, divided by the square root of their number."""
        total = super().forward(words).sum(1)
        lengths = (words > 0).sum(1, keepdim=True).to(total.dtype)
        return total * lengths.rsqrt()


class QuestionGRU(nn.Module):
    """Word vectors and a GRU, which run as one fused operator."""

    capacity: int | None = None  # an upper bound on the words in a batch, which `word_capacity` sets

    def __init__(self, spec: Spec, width: int) -> None:
        super().__init__()
        self.embedding = WordVectors(spec)
        self.cell = nn.GRUCell(spec.settings.word_width, width)  # only holds the parameters

    def forward(self, words: Tensor) -> Tensor:
        """Return the GRU's state [B, width] after each question's last word."""
        cell = self.cell
        parameters = (cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
        return fk.prefix_gru(words, self.embedding.weight, *parameters, capacity=self.capacity)


@contextmanager
def word_capacity(layers: Sequence[QuestionGRU], words: int | None) -> Iterator[None]:
    """Tell the layers that, within the block, no batch has more than this many words, not counting padding.

    On a GPU they can then skip the padding and still have static shapes. None sets no bound.
    """
    for layer in layers:
        layer.capacity = words
    try:
        yield
    finally:
        for layer in layers:
            layer.capacity = None


def recurrent_states(network: nn.LSTM | nn.GRU, vectors: Tensor) -> Tensor:
    """Run the network over word vectors [B, T, word_width], and return its state after each word, in float32.

    Autocast is turned off. Under bfloat16 autocast cuDNN would compute in float16, where the unscaled gradients
    vanish. And on most processors oneDNN has no LSTM in half precision.
    """
    with torch.autocast(vectors.device.type, enabled=False):
        return network(vectors)[0]  # not unpacked, since the layer's replacement in an ONNX graph gives no last state


def mean_over_words(states: Tensor, words: Tensor) -> Tensor:
    """Average states [B, T, width] over each question's words, without the padding, into [B, width]."""
    is_word = (words > 0)[..., None]
    return (states * is_word).sum(1) / is_word.sum(1)
