"""The base class of ViLBERT and BEiT-3, which are built here but can start from their authors' checkpoints."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

from torch import Tensor, nn

from fastvqa.models.base import Backbone, Spec, pad_rows
from fastvqa.models.options import zoo_options
from fastvqa.models.zoo.lora import freeze_or_adapt, parameters_without_adapters
from fastvqa.models.zoo.tokenizers import Tokenizer, Words
from fastvqa.models.zoo.transformer import TRANSFORMER_DEFAULTS
from fastvqa.settings import DefaultContext, flag
from fastvqa.utils.errors import InputError
from fastvqa.utils.weights import copy_into, read_checkpoint

_TOKENISE_CHUNK = 10_000  # questions
_MAX_SPARE_TOKENS = 16  # rows that a checkpoint's token embedding may have beyond its tokenizer's size
_TOKEN_EMBEDDING = "model.words.weight"


def published_size(size: int) -> Callable[[DefaultContext], int | None]:
    """Return a default that applies under the `paper` preset, and whenever a checkpoint must fit the model."""

    def default(context: DefaultContext) -> int | None:
        if context.preset == "paper" or context.choices.get("weights"):
            return size
        return None

    return default


class PublishedBackbone(Backbone):
    """A backbone that starts from the checkpoint that `--weights` names, or else from random weights.

    A subclass's constructor builds `model` and `head`, and then calls `initialise`. The checkpoint's layer that scores
    the answers is never loaded, since the answers are the data's own.

    Attributes:
        model: The transformer, all of which a checkpoint must hold. Its token embedding is named `words`.
        head: The classifier's hidden layers, which only a fine-tuned checkpoint holds.
        renames: Pairs of a regular expression and its replacement. In turn, they map a checkpoint's keys to ours.
        ignored_keys: A regular expression for keys that `renames` maps into `model`, but that nothing here reads.
    """

    options = zoo_options("freeze", "lora", "layers", "weights", "tokenizer")
    defaults = TRANSFORMER_DEFAULTS | {"classifier": "linear"}
    first_word_row = Words.first_word
    model: nn.Module
    head: nn.Module
    renames: Sequence[tuple[str, str]]
    ignored_keys: str

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        settings = spec.settings
        for name in ("freeze", "lora", "tokenizer"):
            if getattr(settings, name) and not settings.weights:
                raise InputError(f"{flag(name)} needs --weights, without which {settings.backbone} starts at random")
        self.tokenizer = self.load_tokenizer() if settings.weights else Words(spec.words)

    def load_tokenizer(self) -> Tokenizer:
        """Return the tokenizer with which the checkpoint was trained."""
        raise NotImplementedError

    def initialise(self) -> None:
        """Draw the weights, load any checkpoint over them, and apply `--freeze` and `--lora`."""
        settings = self.spec.settings
        self.reset_parameters()
        if settings.weights and self.spec.saved is None:  # a saved run holds every weight itself
            self.load_checkpoint(Path(settings.weights))
        freeze_or_adapt(self.model, settings.freeze, settings.lora)

    def reset_parameters(self) -> None:
        """Initialise the linear layers and the embeddings as BERT does."""
        for module in (*self.model.modules(), *self.head.modules()):
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def load_checkpoint(self, path: Path) -> None:
        """Copy a published checkpoint into all of `model`, and into as much of `head` as it holds.

        Raises:
            InputError: If it is a checkpoint of another model, or of another size of this one.
        """
        tensors = {}  # by our names
        file_keys = {}  # the checkpoint's key for each of our names
        for key, tensor in read_checkpoint(path).items():
            name = self._our_name(key)
            tensors[name] = tensor
            file_keys[name] = key
        self.resize_tensors(tensors)

        state = self.state_dict()
        required = {name for name in state if name.startswith("model.")}
        if required.isdisjoint(tensors):
            raise InputError(f"{path} is not a checkpoint of {self.spec.settings.backbone}: none of its keys is known")
        # These must all find a place here. Any that does not, such as an extra layer's, shows another size of model.
        must_load = {name for name in tensors if name.startswith("model.") and not re.search(self.ignored_keys, name)}
        # Both sides go by the file's own keys, so that an error names a tensor as the user knows it.
        saved = {file_keys[name]: tensor for name, tensor in tensors.items() if name in state or name in must_load}
        targets = {file_keys.get(name, name): state[name] for name in state if name in tensors or name in required}
        copy_into(targets, saved, path, destination="this --width and --layers")

    def _our_name(self, key: str) -> str:
        name = key.removeprefix("module.")  # which DistributedDataParallel adds
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def resize_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Adapt, in place, those of a checkpoint's tensors that may validly have another shape than ours.

        Here, spare rows are dropped from the end of the token embedding.
        """
        table = tensors.get(_TOKEN_EMBEDDING)
        if table is None:
            return
        spare_rows = len(table) - self.tokenizer.size
        if not 0 <= spare_rows <= _MAX_SPARE_TOKENS:
            raise InputError(
                f"{self.spec.settings.weights} knows {len(table):,} tokens and the tokenizer {self.tokenizer.size:,}; "
                "name the checkpoint's own tokenizer with --tokenizer"
            )
        tensors[_TOKEN_EMBEDDING] = table[: self.tokenizer.size]

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        """Return the parameters of `model`, if they came from a checkpoint."""
        if not self.spec.settings.weights:
            return iter(())
        return parameters_without_adapters(self.model)

    def token_tables(self) -> list[nn.Embedding]:
        """Return the token embedding, if it came from a checkpoint."""
        if not self.spec.settings.weights:
            return []
        return [cast(nn.Embedding, self.model.words)]

    def tokenise(self, texts: Sequence[str]) -> Tensor:
        """Return [N, T] of the tokenizer's ids plus one, since 0 is our padding. Each row has its start and end."""
        tokenizer = self.tokenizer
        max_ids = max(self.spec.settings.max_words - 2, 1)  # the start and the end count towards --max-words
        rows = []
        for first in range(0, len(texts), _TOKENISE_CHUNK):
            for ids in tokenizer.encode(texts[first : first + _TOKENISE_CHUNK]):
                tokens = [tokenizer.start, *ids[:max_ids], tokenizer.end]
                rows.append([token + 1 for token in tokens])
        return pad_rows(rows)

    def save(self, folder: Path) -> None:
        """Write the tokenizer."""
        self.tokenizer.save(folder)
