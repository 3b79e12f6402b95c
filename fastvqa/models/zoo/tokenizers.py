"""How ViLBERT and BEiT-3 read a question: with the tokenizer of their checkpoint, or else word by word."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fastvqa.data.question import words_of
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError


class Tokenizer(Protocol):
    size: int
    start: int
    end: int

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, without `start` and `end`."""

    def save(self, folder: Path) -> None: ...


class Words:
    """The words of the training questions, for a model that starts from random weights."""

    start, end, unknown = 0, 1, 2

    def __init__(self, words: Sequence[str]) -> None:
        self.ids = {word: index for index, word in enumerate(words, self.unknown + 1)}
        self.size = len(words) + 3

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self.ids.get(word, self.unknown) for word in words_of(text)] for text in texts]

    def save(self, folder: Path) -> None:
        """The run's vocabulary already holds the words."""


class WordPieces:
    """A BERT tokenizer from transformers, by name or folder."""

    def __init__(self, origin: str | Path) -> None:
        self.tokenizer = tokenizer = hub.load("AutoTokenizer", origin)
        self.size, self.start, self.end = len(tokenizer), tokenizer.cls_token_id, tokenizer.sep_token_id
        if self.start is None or self.end is None:
            raise InputError(f"--tokenizer {origin} is not a BERT tokenizer: it has no [CLS] and [SEP]")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False)["input_ids"]

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)


class SentencePieces:
    """A SentencePiece file, numbered as XLM-RoBERTa does: start, padding, end, unknown, the pieces, and a mask."""

    FILE = "beit3.spm"
    start, end, unknown = 0, 2, 3

    def __init__(self, path: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        if not path.is_file():
            raise InputError(f"{path} is missing; name the checkpoint's SentencePiece file with --tokenizer")
        try:
            self.pieces = SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise InputError(f"{path} is not a SentencePiece model: {error}") from error
        self.size = len(self.pieces) + 2

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[piece + 1 if piece else self.unknown for piece in row] for row in self.pieces.encode(list(texts))]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / self.FILE).write_bytes(self.pieces.serialized_model_proto())
