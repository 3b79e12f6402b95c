"""The tokenizers of ViLBERT and BEiT-3: that of their published checkpoint, or else plain words."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fastvqa.data.question import words_of
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError


class Tokenizer(Protocol):
    """Turns texts into token ids, which are rows of a model's embedding."""

    size: int  # the number of ids
    start: int  # the id that opens a sequence
    end: int  # the id that closes it

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token ids, without `start` and `end`."""

    def save(self, folder: Path) -> None:
        """Write what is needed to build this tokenizer again."""


class Words:
    """One token for each word of the training questions, for a model that starts from random weights."""

    start = 0
    end = 1
    unknown = 2
    first_word = 3

    def __init__(self, words: Sequence[str]) -> None:
        self.ids = {word: index for index, word in enumerate(words, self.first_word)}
        self.size = self.first_word + len(words)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text's words."""
        return [[self.ids.get(word, self.unknown) for word in words_of(text)] for text in texts]

    def save(self, folder: Path) -> None:
        """Write nothing, since the run's vocabulary already holds the words."""


class WordPieces:
    """A BERT tokenizer from transformers, given by its name on the hub or by its folder."""

    def __init__(self, origin: str | Path) -> None:
        self.tokenizer = hub.load("AutoTokenizer", origin)
        self.size = len(self.tokenizer)
        self.start = self.tokenizer.cls_token_id
        self.end = self.tokenizer.sep_token_id
        if self.start is None or self.end is None:
            raise InputError(f"--tokenizer {origin} is not a BERT tokenizer: it has no [CLS] and [SEP]")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text's word pieces, without [CLS] and [SEP]."""
        return self.tokenizer(list(texts), add_special_tokens=False)["input_ids"]

    def save(self, folder: Path) -> None:
        """Write the tokenizer's files in the format of transformers."""
        self.tokenizer.save_pretrained(folder)


class SentencePieces:
    """A SentencePiece model, whose ids are renumbered as XLM-RoBERTa's are.

    The order is start, padding, end, unknown, the ordinary pieces, and a mask token. SentencePiece itself has the
    unknown piece at 0, and has neither padding nor a mask.
    """

    FILE = "beit3.spm"
    start = 0
    end = 2
    unknown = 3

    def __init__(self, path: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        if not path.is_file():
            raise InputError(f"{path} is missing; name the checkpoint's SentencePiece file with --tokenizer")
        try:
            self.pieces = SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise InputError(f"{path} is not a SentencePiece model: {error}") from error
        self.size = len(self.pieces) + 2  # for the padding and the mask

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the renumbered ids of each text's pieces."""
        return [[self._renumber(piece) for piece in row] for row in self.pieces.encode(list(texts))]

    def _renumber(self, piece: int) -> int:
        return self.unknown if piece == 0 else piece + 1

    def save(self, folder: Path) -> None:
        """Write the SentencePiece model into the folder, as `FILE`."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / self.FILE).write_bytes(self.pieces.serialized_model_proto())
