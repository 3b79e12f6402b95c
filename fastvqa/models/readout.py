"""The read-out, through which a trained network understands a wording that it was not trained on.

A GRU that starts from random word vectors knows only its training wordings. Once it is trained, a ridge regression
learns to predict its encoding of each of them from the text encoder's vector. For a new wording, that prediction lies
among the encodings of the training questions that mean much the same, and is mixed into the GRU's own. A wording is new
if it has a pair of neighbouring words that was not common in training. Any other keeps the GRU's encoding exactly.

The regression is on random Fourier features, so it stores no row for a training question. In shapes, B and N
count questions, T their words, S is the text encoder's width, and Q the width of the network's encoding.
"""

import math
import zlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.models.base import FIRST_WORD, UNKNOWN_WORD

_DIRECTIONS = 1024  # each gives two Fourier features
_SHARPNESS = 2.0  # of the kernel exp(-sharpness * |a - b|² / 2), between unit vectors
_RIDGE = 0.1
# The prediction's share of the mixture rises from 0 to 1 between these fractions of the variance explained.
_USELESS_FIT = 0.25
_GOOD_FIT = 0.75
_PAIR_SLOTS = 2**18  # of the hash table
_PAIR_MULTIPLIER = 1_000_003


class SentenceReadout(nn.Module):
    """Mixes what the text encoder makes of a new wording into the network's encoding of it.

    It changes nothing until `fit` is called. The names of its tensors are part of the stored format.
    """

    word_hashes: Tensor  # [token ids], of each word's spelling, so that `common_pairs` holds under any numbering
    common_pairs: Tensor  # [slots]: 1 at the hash of each pair of words that was common in training
    centre: Tensor  # [S]: subtracted from a sentence vector
    directions: Tensor  # [directions, S]: the frequencies of the Fourier features
    coefficients: Tensor  # [Q, 2 · directions]
    intercept: Tensor  # [Q]
    share: Tensor  # of the prediction in the mixture, from 0 to 1

    def __init__(self, words: Sequence[str], sentence_width: int, question_width: int) -> None:
        super().__init__()
        hashes = [*range(FIRST_WORD), *(zlib.crc32(word.encode()) for word in words)]
        self.register_buffer("word_hashes", torch.tensor(hashes), persistent=False)
        self.register_buffer("common_pairs", torch.zeros(_PAIR_SLOTS, dtype=torch.uint8))
        self.register_buffer("centre", torch.zeros(sentence_width))
        self.register_buffer("directions", torch.zeros(_DIRECTIONS, sentence_width))
        self.register_buffer("coefficients", torch.zeros(question_width, 2 * _DIRECTIONS))
        self.register_buffer("intercept", torch.zeros(question_width))
        self.register_buffer("share", torch.zeros(()))

    @property
    def is_fitted(self) -> bool:
        """Whether `fit` has been called."""
        return bool(self.directions[0].any())

    def forward(self, encoded: Tensor, words: Tensor, sentences: Tensor) -> Tensor:
        """Return the encodings [B, Q] to use, from the network's own, its `words` [B, T] and the vectors [B, S]."""
        predicted = fk.linear(self._features(sentences), self.coefficients, self.intercept)
        mixed = encoded + self.share * (predicted - encoded)
        return torch.where(self.is_new(words)[:, None], mixed, encoded)

    def pair_slots(self, words: Tensor) -> Tensor:
        """Return the hashes [B, T + 1] of neighbouring words. Padding is a question's edge. Two of it give 0."""
        hashes = F.pad(self.word_hashes[words], (1, 1))
        return (hashes[:, :-1] * _PAIR_MULTIPLIER + hashes[:, 1:]) % _PAIR_SLOTS

    def is_new(self, words: Tensor) -> Tensor:
        """Return whether each question [B] has an unknown word, or a pair of words that was not common in training."""
        slots = self.pair_slots(words)
        is_new_pair = (self.common_pairs[slots] == 0) & (slots != 0)
        return is_new_pair.any(1) | (words == UNKNOWN_WORD).any(1)

    @torch.no_grad()
    def fit(self, sentences: Tensor, encoded: Tensor, seed: int) -> None:
        """Fit the regression from the vectors [N, S] of distinct wordings to the network's encodings [N, Q] of them.

        `share` follows how well each encoding is predicted from the other wordings. So it is 0 where the text encoder
        cannot tell the wordings apart, as in a script that its tokenizer lacks.
        """
        generator = torch.Generator().manual_seed(seed)
        directions = nn.init.orthogonal_(torch.empty(self.directions.shape), generator=generator)
        self.directions.copy_(directions * math.sqrt(_SHARPNESS * max(directions.shape)))
        self.centre.copy_(sentences.mean(0))
        self.intercept.copy_(encoded.mean(0))
        x = self._features(sentences)
        y = encoded - self.intercept
        # With as many axes as wordings, the coefficients' span would give away exactly which wordings were trained on.
        axes = torch.linalg.svd(y, full_matrices=False).Vh[: len(y) // 2]
        y = y @ axes.T @ axes

        gram = fk.linear(x, x) + _RIDGE * torch.eye(len(x), device=x.device)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        dual = inverse @ y
        self.coefficients.copy_(dual.T @ x)
        left_out_errors = dual / inverse.diagonal()[:, None]
        explained = 1 - left_out_errors.square().sum() / y.square().sum()  # NaN if all the encodings are the same
        self.share.copy_(((explained - _USELESS_FIT) / (_GOOD_FIT - _USELESS_FIT)).nan_to_num(0).clamp(0, 1))

    def _features(self, sentences: Tensor) -> Tensor:
        angles = fk.linear(F.normalize(sentences - self.centre), self.directions)
        return torch.cat([angles.cos(), angles.sin()], 1) * _DIRECTIONS**-0.5
