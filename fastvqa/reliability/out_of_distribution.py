"""Whether a picture and a wording are like those of training, which takes no labels to see.

It keeps a summary of the training pictures, and hashes of the words and pairs of neighbouring words that several groups
used. A hash hides nothing from whoever can guess the words, which is why the rarer ones are left out.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fastvqa.data.common_parts import common_parts
from fastvqa.data.question import Question, words_of
from fastvqa.models.base import pad_rows
from fastvqa.utils.axes import principal_axes
from fastvqa.utils.weights import Buffers

_COMPONENTS = 128
_NO_PHRASE = -1
_NO_HASH = 2**32  # stands in a table that would be empty
# The limits start from this quantile of the distances of inputs that training has not seen, less a few strays.
_QUANTILE, _STRAYS = 0.98, 2
_NEWEST = 0.9  # no wording with a larger share that is new is familiar
# A picture may be further by this factor, and a wording by this share. Both grow where those inputs are few.
_PICTURE_MARGIN, _WORDING_MARGIN, _FEW = 1.5, 0.1, 8.0
_NEAREST = 0.2  # features of another kind can also be too tame: nearer than this share of the nearest such input


class OutOfDistributionDetector(Buffers):
    """A distance for each question's picture and for its wording, and the limits within which they are familiar."""

    centre: Tensor  # [D]
    scale: Tensor  # [D]
    axes: Tensor  # [D, components]: training's principal ones
    variances: Tensor  # [components + 1]: along each axis, and along any other
    phrases: Tensor  # sorted
    rarities: Tensor  # [phrases + 1]: the inverse document frequency of each, and of any other
    training_limits: Tensor  # [lowest and highest, picture and wording], from training's own questions
    limits: Tensor  # the same, widened to take in val

    @classmethod
    def of(cls, pictures: Tensor, questions: Sequence[Question], min_groups: int) -> "OutOfDistributionDetector":
        """Summarises distinct training `pictures` [N, D], and the phrases that `min_groups` groups used."""
        width = pictures.shape[1]
        # With few pictures, or few channels, half of the directions are left to show what is new.
        count = min(_COMPONENTS, len(pictures) // 2, width // 2)
        centre, scale, axes, variances, total = principal_axes(pictures.double().cpu(), count)
        rest = ((total - variances.sum()) / max(width - count, 1)).clamp_min(1e-6)
        tensors = {"centre": centre, "scale": scale, "axes": axes}
        tensors["variances"] = torch.cat([variances.clamp_min(rest), rest[None]])
        tensors |= {name: torch.tensor([[0, 0], [torch.inf, torch.inf]]) for name in ("training_limits", "limits")}
        return cls({name: tensor.float() for name, tensor in tensors.items()} | _hashed(questions, min_groups))

    def image_distance(self, pictures: Tensor) -> Tensor:
        """[B]: the squared Mahalanobis distance under probabilistic PCA."""
        standardised = (pictures - self.centre) * self.scale
        along = (standardised @ self.axes).square()
        outside = (standardised.square().sum(1) - along.sum(1)).clamp_min(0)
        return (torch.cat([along, outside[:, None]], 1) / self.variances).sum(1)

    def wording_distance(self, phrases: Tensor) -> Tensor:
        """[B]: the share of each question's `phrases_of` that training never had, by their rarity."""
        places = torch.searchsorted(self.phrases, phrases).clamp_max(len(self.phrases) - 1)
        is_known = self.phrases[places] == phrases
        new = (~is_known & (phrases != _NO_PHRASE)).sum(1) * self.rarities[-1].double()
        return (new / (new + (self.rarities[places].double() * is_known).sum(1))).float()

    def distances(self, pictures: Tensor, phrases: Tensor) -> Tensor:
        return torch.stack([self.image_distance(pictures), self.wording_distance(phrases)], 1)

    def forward(self, distances: Tensor) -> Tensor:
        """[B, 2]: whether the picture is familiar, and whether the wording is."""
        return (distances >= self.limits[0]) & (distances <= self.limits[1])

    def set_training_limits(self, distances: Tensor, clusters: int, train: Sequence[Question], min_groups: int) -> None:
        """Takes its limits from training questions that are not in the summary, and then the phrases of all `train`."""
        self.training_limits = _limits(distances, clusters)
        self.phrases, self.rarities = (tensor.to(distances.device) for tensor in _hashed(train, min_groups).values())

    def has_rare_phrases(self, train: Sequence[Question], min_groups: int) -> bool:
        """Whether it holds a word or a pair of words that fewer than `min_groups` groups of `train` used."""
        return not set(self.phrases.tolist()) <= {_NO_HASH, *common_parts(train, _phrases, min_groups)}

    def widen_limits(self, val: Tensor, clusters: int) -> None:
        """Sets `limits` to those of training, widened to those of these distances."""
        own = _limits(val, clusters)
        self.limits = torch.stack([own[0].minimum(self.training_limits[0]), own[1].maximum(self.training_limits[1])])


def _limits(distances: Tensor, clusters: int) -> Tensor:
    """From the distances [N, 2] of questions in that many clusters, none of which was in the summary."""
    pictures, wordings = distances[:, 0].unique(), distances[:, 1].sort().values

    def high(ordered: Tensor) -> Tensor:
        return ordered[max(len(ordered) // 2, min(int(_QUANTILE * len(ordered)), len(ordered) - 1 - _STRAYS))]

    picture, doubt = high(pictures), 1 + _FEW / clusters
    wording = (high(wordings) + _WORDING_MARGIN * doubt).clamp_max(_NEWEST)
    lowest = torch.stack([pictures[0] * _NEAREST / doubt, 0 * wording])
    return torch.stack([lowest, torch.stack([picture * _PICTURE_MARGIN * doubt, wording])])


def _hashed(questions: Sequence[Question], min_groups: int) -> dict[str, Tensor]:
    """Returns the common phrases and their rarities. Those of every question, as in an instruction, weigh nearly 0."""
    distinct = {q.text for q in questions}
    counts = Counter(phrase for text in distinct for phrase in _phrases(text))
    phrases = sorted(common_parts(questions, _phrases, min_groups)) or [_NO_HASH]
    frequencies = torch.tensor([*(counts[phrase] for phrase in phrases), 0]) + 0.5
    return {"phrases": torch.tensor(phrases, dtype=torch.int64), "rarities": ((len(distinct) + 1) / frequencies).log()}


def phrases_of(texts: Sequence[str]) -> Tensor:
    """[B, P]: the hashes of each question's distinct words, and pairs of words. -1 pads."""
    distinct = {text: sorted(_phrases(text)) for text in set(texts)}
    return pad_rows([distinct[text] for text in texts], _NO_PHRASE)


def _phrases(text: str) -> set[int]:
    words = words_of(text)
    return {zlib.crc32(phrase.encode()) for phrase in (*words, *map(" ".join, pairwise(["", *words, ""])))}
