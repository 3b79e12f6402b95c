"""A question's phrases, by which its wording is compared with training's. A phrase is a word, or two neighbours.

Phrases are stored as hashes, but a hash hides nothing from someone who can guess the words. So only the phrases that
several groups of related images used are kept, and a rarer one, such as a patient's name, counts as new.
"""

import zlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.columns import Column, Integers, ListColumn, padded_table
from fastvqa.data.common_parts import common_parts
from fastvqa.data.questions import Questions

PADDING = -1  # in a row of phrases
PLACEHOLDER = 2**32  # no phrase's hash; it fills a set that would be empty

_NEGATED_STEMS = ("isn", "aren", "wasn", "weren", "doesn", "don", "didn", "hasn", "haven", "hadn", "ain")
_NEGATED_MODAL_STEMS = ("can", "won", "couldn", "wouldn", "shouldn", "mustn")
NEGATIONS = (  # as phrases, in which "isn't" is the pair "isn t"
    *("not", "no", "non", "none", "never", "without", "cannot", "neither", "nor", "nothing", "nobody", "nowhere"),
    *(stem + ending for stem in _NEGATED_STEMS + _NEGATED_MODAL_STEMS for ending in (" t", "t")),
)


def phrase_hash(phrase: str) -> int:
    """Return the hash of one word, or of two that are joined by a space."""
    return zlib.crc32(phrase.encode())


def phrase_set(hashes: Iterable[int]) -> Tensor:
    """Return hashes as the sorted tensor that `look_up` searches."""
    return torch.tensor(sorted(hashes) or [PLACEHOLDER], dtype=torch.int64)


def look_up(known: Tensor, phrases: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether a `phrase_set` has each of `phrases` and, where it has, at which position."""
    positions = torch.searchsorted(known, phrases).clamp_max(len(known) - 1)
    return known[positions] == phrases, positions


def common_phrases(questions: Questions, min_groups: int) -> set[int]:
    """Return the hashes of the phrases that at least `min_groups` groups of the questions used."""
    return common_parts(questions, questions.text, phrases_of(questions.one_for_each_text().words), min_groups)


def phrases_of(words: ListColumn[str]) -> ListColumn[int]:
    """Return the hashes of the distinct phrases in each row of `words`, in ascending order.

    The first and the last word also pair with the text's edge, which is written as an empty word.
    """
    rows, hashes = _phrase_hashes(words)
    return ListColumn(Column.of_integers(hashes), np.bincount(rows, minlength=len(words)))


def phrase_table(words: ListColumn[str]) -> Tensor:
    """Return each row's `phrases_of`, padded to [N, the most phrases of any]."""
    rows, hashes = _phrase_hashes(words)
    return torch.from_numpy(padded_table(hashes, np.bincount(rows, minlength=len(words)), PADDING))


def _phrase_hashes(words: ListColumn[str]) -> tuple[Integers, Integers]:
    """Return the row and the CRC-32 of each distinct phrase of each row, sorted by row and then by hash."""
    items = words.items.compact()
    encoded = [word.encode() for word in items.values]
    word_hashes = np.array([zlib.crc32(word) for word in encoded], np.int64)
    # A row of n words has n + 1 pairs. The hash of "left right" goes on from that of "left ".
    edge = len(encoded)
    encoded.append(b"")
    left_hashes = np.array([zlib.crc32(word + b" ") for word in encoded])
    left = left_hashes[np.insert(items.codes, words.offsets[:-1], edge)].tolist()
    right = map(encoded.__getitem__, np.insert(items.codes, words.offsets[1:], edge).tolist())
    pair_hashes = np.fromiter(map(zlib.crc32, right, left), np.int64, len(left))
    pair_rows = np.arange(len(words)).repeat(words.lengths + 1)
    # With the row above the 32 bits of the hash, one sort orders every row and brings its repeats together.
    rows = np.concatenate([words.item_rows(), pair_rows])
    keys = np.sort(rows << 32 | np.concatenate([word_hashes[items.codes], pair_hashes]))
    keys = keys[np.diff(keys, prepend=-1) != 0]
    return keys >> 32, keys & 0xFFFFFFFF
