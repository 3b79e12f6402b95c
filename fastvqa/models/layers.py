"""Layers that several backbones and heads share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.models.base import UNKNOWN_WORD, Spec
from fastvqa.settings import Options, Setting
from fastvqa.utils.errors import InputError

# Settings and defaults that several backbones share.
WORD_OPTIONS: Options = {
    "word_width": Setting(300, "width of the word vectors", 1, 4096, small=64),
    "word_vectors": Setting("", "a GloVe text file from which the word vectors start"),
}
ATTENTION_DROPOUT = Setting(0.2, "dropout in the attention over regions", high=0.99)
LAYERS = Setting(6, "number of attention layers", 1, 48, small=2)
CLASSIFIER = Setting(
    "mlp",
    "mlp is UpDn's two layers; shallow is dropout and its last layer; linear is one plain layer, after any hidden "
    "layer that the backbone was published with",
    choices=("mlp", "shallow", "linear"),
)
TRANSFORMER_DEFAULTS = {
    "optimiser": "adamw",
    "lr": {"paper": 1e-4, "small": 1e-3},
    "warmup": 0.1,
    "schedule": "linear",
    "clip": 1.0,
    "epochs": 10,
    "batch_size": 64,
    "max_words": {"paper": 32},
    "width": {"paper": 512},
}


class WeightNormLinear(nn.Module):
    """A linear layer under weight normalisation with one scalar gain."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        start = nn.Linear(inputs, outputs, bias)
        self.direction, self.bias = start.weight, start.bias
        self.gain = nn.Parameter(start.weight.detach().norm())

    @property
    def weight(self) -> Tensor:
        if self.gain is None:  # the tuned step's optimiser, or `fold_weight_norms`, has normalised it
            return self.direction
        return self.direction * (self.gain / self.direction.norm())

    def forward(self, x: Tensor) -> Tensor:
        return fk.linear(x, self.weight, self.bias)


@torch.no_grad()
def fold_weight_norms(model: nn.Module) -> None:
    """For a model that will only answer, and so need not normalise its weights again for each question."""
    for layer in model.modules():
        if isinstance(layer, WeightNormLinear):
            layer.direction.copy_(layer.weight)
            layer.register_parameter("gain", None)


class Dropout(nn.Dropout):
    """nn.Dropout through `fk.dropout`, which is quicker on a CPU."""

    is_hashed = True  # a stored run goes on with the masks that it began with

    def forward(self, x: Tensor) -> Tensor:
        return fk.dropout(x, self.p, self.training) if self.is_hashed else super().forward(x)


def film(image: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """The question scales and shifts each of the image's units (FiLM, Perez et al. 2018)."""
    return torch.addcmul(image + shift, image, scale).relu()


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, heads: int, dropout: float = 0.0) -> Tensor:
    """Attention of [B, S, width] to [B, T, width] with several heads. `mask` [B, T] is true where a key counts."""
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    attended = nn.functional.scaled_dot_product_attention(query, key, value, mask[:, None, None], dropout)
    return attended.transpose(1, 2).flatten(2)


def head_count(width: int) -> int:
    """Heads are 64 wide, unless that does not divide the width."""
    return width // 64 if width % 64 == 0 else 1


def bert_hidden_layer(width: int, hidden: int, dropout: float) -> nn.Sequential:
    """What the publishers of BERT-like models put before the layer that gives the answers."""
    return nn.Sequential(nn.Dropout(dropout), nn.Linear(width, hidden), nn.GELU(), nn.LayerNorm(hidden, 1e-12))


def recurrent_states(network: nn.LSTM | nn.GRU, words: Tensor) -> Tensor:
    """The state after each word, in float32.

    Under bfloat16 autocast cuDNN would compute in float16, where the unscaled gradients vanish. And on most processors
    oneDNN has no LSTM in half precision.
    """
    with torch.autocast(words.device.type, enabled=False):
        return network(words)[0]


def mean_over_words(states: Tensor, words: Tensor) -> Tensor:
    """[B, T, width] to [B, width], without the padding."""
    real = (words > 0)[..., None]
    return (states * real).sum(1) / real.sum(1)


class QuestionGRU(nn.Module):
    """Word vectors and a GRU, read after each question's last word."""

    capacity: int | None = None  # see `word_capacity`

    def __init__(self, spec: Spec, width: int) -> None:
        super().__init__()
        self.embedding = WordVectors(spec)
        self.cell = nn.GRUCell(spec.settings.word_width, width)

    def forward(self, words: Tensor) -> Tensor:
        cell = self.cell
        parameters = cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh
        return fk.prefix_gru(words, self.embedding.weight, *parameters, capacity=self.capacity)


class WordBag(nn.Embedding):
    """The sum of a vector for each word, over the root of their number. The vectors start with deviation `scale`."""

    def __init__(self, words: int, width: int, scale: float) -> None:
        super().__init__(words, width, padding_idx=0)
        with torch.no_grad():
            self.weight.mul_(scale)[UNKNOWN_WORD] = 0

    def forward(self, words: Tensor) -> Tensor:
        total = super().forward(words).sum(1)
        return total * (words > 0).sum(1, keepdim=True).to(total.dtype).rsqrt()


@contextmanager
def word_capacity(layers: Sequence[QuestionGRU], words: int | None) -> Iterator[None]:
    """Promises that no batch has more real words than this. A GPU then skips the padding, with static shapes."""
    for layer in layers:
        layer.capacity = words
    try:
        yield
    finally:
        for layer in layers:
            layer.capacity = None


class WordVectors(nn.Embedding):
    """As in the authors' code, words that a file of vectors lacks start at zero."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(len(spec.words) + 2, spec.settings.word_width, padding_idx=0)
        with torch.no_grad():
            self.weight[UNKNOWN_WORD] = 0  # few training questions have it, so a random vector would stay noise
            if spec.settings.word_vectors:
                self.weight.zero_()


@torch.no_grad()
def load_word_vectors(model: nn.Module, path: Path, words: Sequence[str]) -> None:
    """Reads a GloVe text file into all the model's `WordVectors`."""
    tables = [module.weight for module in model.modules() if isinstance(module, WordVectors)]
    rows, width = {word: row for row, word in enumerate(words, UNKNOWN_WORD + 1)}, tables[0].shape[1]
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            word, _, rest = line.partition(" ")
            if word not in rows:
                continue
            try:
                vector = torch.tensor([float(value) for value in rest.split()])
            except ValueError:
                continue  # an entry of several words, as the 840B file has
            if len(vector) != width or not vector.isfinite().all():
                raise InputError(f"{path}, line {number}: expected {width} finite numbers, as --word-width says")
            row = rows.pop(word)
            for table in tables:
                table[row] = vector
    if len(rows) == len(words):
        raise InputError(f"{path} has a vector for none of the training questions' words")
