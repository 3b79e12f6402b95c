"""What ViLBERT and BEiT-3 share: they can start from their publishers' checkpoint, which `--weights` names."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

from torch import Tensor, nn

from fastvqa.models.base import Backbone, Spec, pad_rows
from fastvqa.models.layers import LAYERS, TRANSFORMER_DEFAULTS
from fastvqa.models.zoo.lora import LORA_OPTIONS, freeze_or_adapt
from fastvqa.models.zoo.tokenizers import Tokenizer, Words
from fastvqa.settings import DefaultContext, Setting, flag
from fastvqa.utils.errors import InputError
from fastvqa.utils.weights import copy_into, read_checkpoint

_AT_ONCE = 10_000  # questions tokenised
_SPARE_TOKENS = 16  # rows that a checkpoint's table of tokens may have beyond its tokenizer's


def published(size: int) -> Callable[[DefaultContext], int | None]:
    """A default that holds under the `paper` preset, and wherever a checkpoint must fit."""
    return lambda context: size if context.preset == "paper" or context.choices.get("weights") else None


class PublishedBackbone(Backbone):
    """A subclass builds `model`, which a checkpoint must hold whole, and `head`, which only a fine-tuned one has.

    It then calls `initialise`. The layer that gives the answers is never loaded, since the answers are the data's own.
    """

    options = LORA_OPTIONS | {
        "layers": LAYERS,
        "weights": Setting("", "a published checkpoint to start from; without one, the weights start at random"),
        "tokenizer": Setting("", "the tokenizer of --weights, if not bert-base-uncased or the beit3.spm beside it"),
    }
    defaults = TRANSFORMER_DEFAULTS | {"classifier": "linear"}
    model: nn.Module  # with the table of tokens as `words`
    head: nn.Module
    first_word_row = Words.unknown + 1
    renames: Sequence[tuple[str, str]]  # patterns that turn, in this order, a checkpoint's keys into ours
    unread: str  # a pattern for the keys that come out under `model.` and that nothing here reads

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        for name in ("freeze", "lora", "tokenizer"):
            if getattr(spec.settings, name) and not spec.settings.weights:
                raise InputError(
                    f"{flag(name)} needs --weights, without which {spec.settings.backbone} starts at random"
                )
        self.tokenizer = self.load_tokenizer() if spec.settings.weights else Words(spec.words)

    def load_tokenizer(self) -> Tokenizer:
        raise NotImplementedError

    def resize(self, tensors: dict[str, Tensor]) -> None:
        """Fits to this model those of a checkpoint's tensors that may rightly have another shape."""
        table = tensors.get("model.words.weight")
        if table is None:
            return
        if not 0 <= len(table) - self.tokenizer.size <= _SPARE_TOKENS:
            raise InputError(
                f"{self.spec.settings.weights} knows {len(table):,} tokens and the tokenizer {self.tokenizer.size:,}; "
                "name the checkpoint's own with --tokenizer"
            )
        tensors["model.words.weight"] = table[: self.tokenizer.size]

    def reset_parameters(self) -> None:
        for module in (*self.model.modules(), *self.head.modules()):
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def initialise(self) -> None:
        settings = self.spec.settings
        self.reset_parameters()
        if settings.weights and self.spec.saved is None:
            self.load_checkpoint(Path(settings.weights))
        freeze_or_adapt(self.model, settings.freeze, settings.lora)

    def load_checkpoint(self, path: Path) -> None:
        tensors, keys = {}, {}
        for key, tensor in read_checkpoint(path).items():
            name = key.removeprefix("module.")  # from DistributedDataParallel
            for pattern, replacement in self.renames:
                name = re.sub(pattern, replacement, name)
            tensors[name], keys[name] = tensor, key
        self.resize(tensors)

        state = self.state_dict()
        required = {name for name in state if name.startswith("model.")}
        if required.isdisjoint(tensors):
            raise InputError(f"{path} is not a checkpoint of {self.spec.settings.backbone}: none of its keys is known")
        expected = {name for name in tensors if name.startswith("model.") and not re.search(self.unread, name)}
        # Both sides go by the file's own keys, so that an error names a tensor as the user knows it.
        saved = {keys[name]: tensor for name, tensor in tensors.items() if name in state or name in expected}
        targets = {keys.get(name, name): state[name] for name in state if name in tensors or name in required}
        copy_into(targets, saved, path, destination="this --width and --layers")

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        named = self.model.named_parameters() if self.spec.settings.weights else ()
        return (parameter for name, parameter in named if "lora_" not in name)

    def token_tables(self) -> list[nn.Embedding]:
        return [cast(nn.Embedding, self.model.words)] if self.spec.settings.weights else []

    def tokenise(self, texts: Sequence[str]) -> Tensor:
        """The tokenizer's ids plus one, since 0 pads."""
        tokenizer, limit = self.tokenizer, max(self.spec.settings.max_words, 3)
        chunks = (tokenizer.encode(texts[first : first + _AT_ONCE]) for first in range(0, len(texts), _AT_ONCE))
        rows = ([tokenizer.start, *ids[: limit - 2], tokenizer.end] for chunk in chunks for ids in chunk)
        return pad_rows([[token + 1 for token in row] for row in rows])

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder)
