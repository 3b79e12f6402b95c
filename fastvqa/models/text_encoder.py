"""The text encoder: a frozen, pretrained sentence model, which gives each question one vector.

It reads a question's words, so neither case nor punctuation matters. It is no `nn.Module`: its weights stay on the CPU,
and out of checkpoints and the optimiser. A run keeps its own copy of them in float16, and so always computes with the
weights rounded to that.

In shapes, N is the number of questions, T of their tokens, and S is the model's width.
"""

import hashlib
import json
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from safetensors import safe_open
from torch import Tensor, nn

from fastvqa.data.questions import Questions
from fastvqa.models.bert import Bert, is_plain_bert, tensor_names
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError, as_input_error
from fastvqa.utils.files import read_json, read_tensors, reading, write_json, write_tensors, write_text

NO_TEXT_ENCODER = "none"
DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SAVED_FOLDER = "text-encoder"  # within the folder to which a backbone saves
ENDING = "?"  # follows a question's words, since the model was trained on sentences with their punctuation
TOKENIZER = "tokenizer.json"
_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_MAX_TOKENS = 128  # of a question
_TOKENS_PER_BATCH = 1024
_MAX_CACHED = 2**17  # vectors; more than the questions of any run under the `small` preset

# The vectors that this process has computed, under a hash of the model and the text, the least recently used first.
_cached: OrderedDict[bytes, bytes] = OrderedDict()
_cache_lock = threading.Lock()
# The encoders that are in use, by the state of their files, so that an ensemble's members share one.
_in_use: WeakValueDictionary[tuple[Any, ...], "TextEncoder"] = WeakValueDictionary()


class TextEncoder:
    """A sentence model with its tokenizer. `open_text_encoder` makes one.

    BERT runs on the fused operators, and any other architecture through transformers.

    Args:
        origin: The name or the folder from which transformers can read the model's configuration.
        config: The contents of config.json.
        tokenizer: The text of tokenizer.json.
        tensors: The weights, under the names that transformers gives them.

    Attributes:
        width: That of the vectors.
        digest: The SHA-256 of the tokenizer and the weights.
    """

    def __init__(self, origin: str | Path, config: dict[str, Any], tokenizer: str, tensors: dict[str, Tensor]) -> None:
        from tokenizers import Tokenizer  # the engine itself runs without this library

        self._origin = origin
        self._config = {key: value for key, value in config.items() if key != "_name_or_path"}
        self._tensors = {name: x.half() if x.is_floating_point() else x for name, x in sorted(tensors.items())}
        with as_input_error(f"the tokenizer of {origin}", Exception):  # the library raises nothing narrower
            self._tokenizer = Tokenizer.from_str(tokenizer)
        self._tokenizer.no_padding()
        positions = config.get("max_position_embeddings", _MAX_TOKENS) - 2  # RoBERTa and MPNet never use the first two
        self._tokenizer.enable_truncation(min(_MAX_TOKENS, positions))

        digest = hashlib.sha256(self._tokenizer.to_str().encode())
        for tensor in self._tensors.values():
            digest.update(tensor.contiguous().numpy().data)
        self.digest = digest.hexdigest()
        self._model = Bert(config, self._tensors) if is_plain_bert(config) else self.module()
        self.width = self._run(self._token_ids([ENDING])).shape[1]

    def __call__(self, questions: Questions) -> Tensor:
        """Return the vectors [N, S] of the questions. The model runs only on wordings that it has not yet seen."""
        texts = _texts(questions.one_for_each_text())
        keys = [hashlib.sha256((self.digest + text).encode()).digest() for text in texts]
        with _cache_lock:
            found = {key: _cached[key] for key in keys if key in _cached}
        new_texts = {key: text for key, text in zip(keys, texts, strict=True) if key not in found}
        found |= zip(new_texts, self._encode(list(new_texts.values())), strict=True)
        _remember(found)
        if not keys:
            return torch.empty(0, self.width)
        table = torch.frombuffer(bytearray().join(found[key] for key in keys), dtype=torch.float32)
        return table.view(-1, self.width)[torch.from_numpy(questions.text.compact().codes).long()]

    def tokens(self, questions: Questions) -> Tensor:
        """Return the tokenizer's ids [N, T] for the questions, padded on the right with −1, as `module` takes them."""
        rows = [torch.tensor(ids) for ids in self._token_ids(_texts(questions))]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)

    def module(self) -> nn.Module:
        """Return the model as transformers builds it: a module from `tokens` to vectors, which ONNX can trace."""
        with torch.random.fork_rng(devices=[]):
            model = hub.random_model("AutoModel", hub.load_config(self._origin))
        missing, _ = model.load_state_dict(self._tensors, strict=False)
        if any(not name.startswith("pooler.") for name in missing):
            raise InputError(f"the weights of {self._origin} lack {missing[0]}")
        return _MeanOfStates(model).eval().requires_grad_(False)

    def save(self, folder: Path) -> None:
        """Write the model into a folder of its own within `folder`, with the weights last."""
        folder = folder / SAVED_FOLDER
        write_json(folder / _CONFIG, self._config)
        write_text(folder / TOKENIZER, self._tokenizer.to_str())
        write_tensors(folder / _WEIGHTS, self._tensors, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TextEncoder":
        return self  # it never changes

    def _token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        # One at a time, since a batch would start the library's threads, which then warn at every fork.
        return [self._tokenizer.encode(text).ids for text in texts]

    def _encode(self, texts: Sequence[str]) -> list[bytes]:
        """Return each text's vector. Texts of one length go together, so no padding can touch the result."""
        ids = self._token_ids(texts)
        rows_by_length = defaultdict(list)
        for row, tokens in enumerate(ids):
            rows_by_length[len(tokens)].append(row)
        vectors = [b""] * len(texts)
        for length, rows in rows_by_length.items():
            batch_size = _TOKENS_PER_BATCH // length
            for start in range(0, len(rows), batch_size):
                batch = rows[start : start + batch_size]
                for row, vector in zip(batch, self._run([ids[row] for row in batch]).numpy(), strict=True):
                    vectors[row] = vector.tobytes()
        return vectors

    def _run(self, ids: list[list[int]]) -> Tensor:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self._model(torch.tensor(ids))


class _MeanOfStates(nn.Module):
    """A transformers model, whose last states are averaged over each question's tokens."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        """Map `tokens` [N, T], padded with −1, to [N, S]."""
        is_token = tokens >= 0
        states = self.model(input_ids=tokens.clamp_min(0), attention_mask=is_token.long()).last_hidden_state
        return (states * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)


def _texts(questions: Questions) -> list[str]:
    return [" ".join(words) + ENDING for words in questions.words]


def _remember(vectors: dict[bytes, bytes]) -> None:
    """Put these vectors in the cache as its newest, and drop the oldest that no longer fit."""
    with _cache_lock:
        for key, vector in vectors.items():
            _cached[key] = vector
            _cached.move_to_end(key)
        while len(_cached) > _MAX_CACHED:
            _cached.popitem(last=False)


def open_text_encoder(name: str, saved: Path | None = None) -> TextEncoder:
    """Return the model that `--text-encoder name` stands for. The hub is asked only for what its cache lacks.

    Args:
        name: The model's name on the hub, or its folder.
        saved: The folder that `TextEncoder.save` was given. If there is one, the model comes from it alone.

    Raises:
        InputError: If the model cannot be had, or is no encoder of text.
    """
    if saved:
        return _shared(saved / SAVED_FOLDER, lambda: _read_saved(saved / SAVED_FOLDER))
    try:
        config_file = hub.cached_file(name, _CONFIG)
        return _shared(config_file.parent, lambda: _read_published(name, config_file))
    except InputError as error:
        cure = f"--text-encoder {NO_TEXT_ENCODER} trains without one"
        raise InputError(f"the text encoder cannot be loaded, and {cure}: {error}") from error


def has_saved_text_encoder(saved: Path) -> bool:
    """Return whether `TextEncoder.save` has written all of a model into this folder."""
    return (saved / SAVED_FOLDER / _WEIGHTS).exists()


def _shared(folder: Path, read: Callable[[], TextEncoder]) -> TextEncoder:
    """Return the encoder that is in use for the files in `folder`, if they have not changed, and otherwise `read()`."""
    files = sorted(filter(Path.is_file, folder.glob("*")))
    key = (folder.resolve(), *((path.stat().st_size, path.stat().st_mtime_ns) for path in files))
    encoder = _in_use.get(key) or read()
    _in_use[key] = encoder
    return encoder


def _read_saved(folder: Path) -> TextEncoder:
    tensors, _ = read_tensors(folder / _WEIGHTS)
    with reading(folder / TOKENIZER):
        tokenizer = (folder / TOKENIZER).read_text(encoding="utf-8")
    with reading(folder / _CONFIG):
        return TextEncoder(folder, read_json(folder / _CONFIG), tokenizer, tensors)


def _read_published(name: str, config_file: Path) -> TextEncoder:
    """Read a BERT in today's layout directly, since transformers takes seconds to import, and leave it all others."""
    config = read_json(config_file)
    if not is_plain_bert(config) or "layer_norm_eps" not in config:
        return _read_with_transformers(name)
    try:
        tokenizer_file = hub.cached_file(name, TOKENIZER)
        weights_file = hub.cached_file(name, _WEIGHTS)
    except InputError:
        return _read_with_transformers(name)
    with reading(weights_file), safe_open(weights_file, "pt", backend="pread") as file:
        if not set(file.keys()).issuperset(tensor_names(config)):
            return _read_with_transformers(name)
        tensors = {key: file.get_tensor(key) for key in tensor_names(config)}
    return TextEncoder(name, config, tokenizer_file.read_text(encoding="utf-8"), tensors)


def _read_with_transformers(name: str) -> TextEncoder:
    config = hub.load_config(name)
    if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise InputError(f"{name} is a {config.model_type} model, and not an encoder of text alone, such as BERT")
    tokenizer = hub.load_tokenizer(name)
    if not tokenizer.is_fast:
        raise InputError(f"{name} has a tokenizer that the tokenizers library cannot run")
    with torch.random.fork_rng(devices=[]):
        model = hub.load_model("AutoModel", name, lambda whole: whole, unused=("pooler",))
    tensors = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith("pooler.")}
    stored_config = json.loads(config.to_json_string(use_diff=False))
    return TextEncoder(name, stored_config, tokenizer.backend_tokenizer.to_str(), tensors)
