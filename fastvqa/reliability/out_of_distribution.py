"""Detects, without labels, the images and the wordings that are unlike those of training.

Each gets a distance from the training data, and is in-distribution if that distance lies within limits.

- An image's distance is the Mahalanobis distance of its vector under probabilistic PCA.
- A wording's distance is the fraction of its phrases that training did not have. A phrase is a word, or a pair of
  neighbouring words.

Phrases are stored as hashes, but a hash hides nothing from someone who can guess the words. So only the phrases that
several groups of related images used are kept, and a rarer one, such as a patient's name, counts as new.
"""

import zlib

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.columns import Column, Integers, ListColumn, padded_table
from fastvqa.data.common_parts import common_parts
from fastvqa.data.questions import Questions
from fastvqa.utils.axes import principal_axes
from fastvqa.utils.weights import Buffers

_MAX_COMPONENTS = 128
_PADDING = -1  # in a row of phrases
_MAX_TABLE_SIZE = 1 << 19  # phrases that are measured at once, with their padding
_PLACEHOLDER = 2**32  # no phrase's hash; it fills a table that would be empty

# The upper limits start from a quantile of the distances of unseen inputs, of which the largest few never count.
_QUANTILE = 0.98
_IGNORED_OUTLIERS = 2
_IMAGE_MARGIN = 1.5  # an image may be further by this factor
_WORDING_MARGIN = 0.1  # and a wording by this much
_FEW_GROUPS = 8.0  # limits that rest on n groups get margins that are 1 + _FEW_GROUPS / n times as wide
_MAX_WORDING_LIMIT = 0.9
# Features from another extractor can also lie too near the mean: nearer than this fraction of the nearest unseen image.
_MIN_IMAGE_FRACTION = 0.2


class OutOfDistributionDetector(Buffers):
    """Measures the distances of a question's image and wording, and compares them with limits.

    It is built in three steps: `of`, `set_training_limits`, and then `widen_limits` for each val. The names of its
    tensors are part of the stored format.
    """

    centre: Tensor  # [D]: the training images' mean
    scale: Tensor  # [D]: which standardises each channel
    axes: Tensor  # [D, components]: the principal axes of the standardised images
    variances: Tensor  # [components + 1]: along each axis, and then along any other direction
    phrases: Tensor  # [P]: the hashes of training's common phrases, sorted
    rarities: Tensor  # [P + 1]: the inverse document frequency of each, and then of any other phrase
    training_limits: Tensor  # [2, 2]: rows for the lower and the upper limit, columns for the image and the wording
    limits: Tensor  # the same, widened to take in val

    @classmethod
    def of(cls, images: Tensor, questions: Questions, min_groups: int) -> "OutOfDistributionDetector":
        """Return a detector that can measure distances, but has no limits yet.

        Args:
            images: [N, D], the vectors of distinct training images.
            questions: Training questions.
            min_groups: How many groups must have used a phrase for it to be kept.
        """
        width = images.shape[1]
        # With few images, or few channels, half of the directions are left over to show what is new.
        component_count = min(_MAX_COMPONENTS, len(images) // 2, width // 2)
        pca = principal_axes(images.double().cpu(), component_count)
        other_directions = max(width - component_count, 1)
        residual_variance = ((pca.total - pca.variances.sum()) / other_directions).clamp_min(1e-6)
        variances = torch.cat([pca.variances.clamp_min(residual_variance), residual_variance[None]])
        no_limits = torch.tensor([[0, 0], [torch.inf, torch.inf]], dtype=torch.float32)
        phrases, rarities = _phrases_and_rarities(questions, min_groups)
        return cls(
            {
                "centre": pca.centre.float(),
                "scale": pca.scale.float(),
                "axes": pca.axes.float(),
                "variances": variances.float(),
                "training_limits": no_limits,
                "limits": no_limits.clone(),
                "phrases": phrases,
                "rarities": rarities,
            }
        )

    def set_training_limits(self, distances: Tensor, group_count: int, train: Questions, min_groups: int) -> None:
        """Take limits from the training questions that were withheld from `of`, and then learn their phrases too.

        Args:
            distances: [N, 2], of the withheld questions.
            group_count: The number of groups among them.
            train: All training questions.
            min_groups: As in `of`.
        """
        self.training_limits = _limits(distances, group_count)
        phrases, rarities = _phrases_and_rarities(train, min_groups)
        self.phrases = phrases.to(distances.device)
        self.rarities = rarities.to(distances.device)

    def widen_limits(self, val_distances: Tensor, group_count: int) -> None:
        """Set `limits` to the wider of training's and those of val's distances [N, 2], from that many groups."""
        val_limits = _limits(val_distances, group_count)
        lower = val_limits[0].minimum(self.training_limits[0])
        upper = val_limits[1].maximum(self.training_limits[1])
        self.limits = torch.stack([lower, upper])

    def image_distance(self, images: Tensor) -> Tensor:
        """Return the squared Mahalanobis distance [B] of image vectors [B, D]."""
        standardised = (images - self.centre) * self.scale
        along_axes = (standardised @ self.axes).square()
        residual = (standardised.square().sum(1) - along_axes.sum(1)).clamp_min(0)
        return (torch.cat([along_axes, residual[:, None]], 1) / self.variances).sum(1)

    def wording_distance(self, phrases: Tensor) -> Tensor:
        """Return the fraction [B] of each row of a `phrase_table` that is new, each phrase weighted by its rarity."""
        positions = torch.searchsorted(self.phrases, phrases).clamp_max(len(self.phrases) - 1)
        is_known = self.phrases[positions] == phrases
        is_new = ~is_known & (phrases != _PADDING)
        new_weight = is_new.sum(1) * self.rarities[-1].double()
        known_weight = (self.rarities[positions].double() * is_known).sum(1)
        return (new_weight / (new_weight + known_weight)).float()

    def measure_wordings(self, words: ListColumn[str]) -> Tensor:
        """Return the `wording_distance` [N] of each row of `words`.

        Rows of like length are measured together, so that one long question does not pad thousands of short ones.
        """
        device = self.phrases.device
        distances = torch.empty(len(words), dtype=torch.float32, device=device)
        remaining = np.argsort(-words.lengths, kind="stable")  # the longest first
        while len(remaining):
            most_phrases = 2 * int(words.lengths[remaining[0]]) + 1
            rows, remaining = np.split(remaining, [max(1, _MAX_TABLE_SIZE // most_phrases)])
            distances[torch.from_numpy(rows)] = self.wording_distance(phrase_table(words.take(rows)).to(device))
        return distances

    def distances(self, images: Tensor, phrases: Tensor) -> Tensor:
        """Return the image's and the wording's distance side by side, as [B, 2]."""
        return torch.stack([self.image_distance(images), self.wording_distance(phrases)], 1)

    def forward(self, distances: Tensor) -> Tensor:
        """Return whether the image is in-distribution, and whether the wording is, as [B, 2]."""
        return (distances >= self.limits[0]) & (distances <= self.limits[1])

    def has_rare_phrases(self, train: Questions, min_groups: int) -> bool:
        """Return whether it holds a phrase that fewer than `min_groups` groups of `train` used."""
        phrases_by_text = phrases_of(train.one_for_each_text().words)
        allowed = {_PLACEHOLDER, *common_parts(train, train.text, phrases_by_text, min_groups)}
        return not allowed.issuperset(self.phrases.tolist())


def phrases_of(words: ListColumn[str]) -> ListColumn[int]:
    """Return the hashes of the distinct phrases in each row of `words`, in ascending order.

    The first and the last word also pair with the text's edge, which is written as an empty word.
    """
    rows, hashes = _phrase_hashes(words)
    return ListColumn(Column.of_integers(hashes), np.bincount(rows, minlength=len(words)))


def phrase_table(words: ListColumn[str]) -> Tensor:
    """Return each row's `phrases_of`, padded to [N, the most phrases of any]."""
    rows, hashes = _phrase_hashes(words)
    return torch.from_numpy(padded_table(hashes, np.bincount(rows, minlength=len(words)), _PADDING))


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


def _phrases_and_rarities(questions: Questions, min_groups: int) -> tuple[Tensor, Tensor]:
    """Return a detector's `phrases` and `rarities`. A phrase in every question, as in a prompt, weighs almost 0."""
    phrases_by_text = phrases_of(questions.one_for_each_text().words)
    phrases = sorted(common_parts(questions, questions.text, phrases_by_text, min_groups))
    if not phrases:
        phrases = [_PLACEHOLDER]
    all_phrases = phrases_by_text.items  # whose values are sorted
    text_counts = np.append(np.bincount(all_phrases.codes), 0)  # the placeholder sorts last, and gets that 0
    counts = np.append(text_counts[np.searchsorted(all_phrases.values, phrases)], 0)  # and so does any other phrase
    rarities = ((len(phrases_by_text) + 1) / (torch.from_numpy(counts) + 0.5)).log()
    return torch.tensor(phrases, dtype=torch.int64), rarities


def _limits(distances: Tensor, group_count: int) -> Tensor:
    """Return limits [2, 2] from the distances [N, 2] of unseen questions, which come from that many groups."""
    image_distances = distances[:, 0].unique()  # sorted, and each image once
    wording_distances = distances[:, 1].sort().values
    widening = 1 + _FEW_GROUPS / group_count

    min_image = image_distances[0] * _MIN_IMAGE_FRACTION / widening
    max_image = _high_quantile(image_distances) * _IMAGE_MARGIN * widening
    max_wording = (_high_quantile(wording_distances) + _WORDING_MARGIN * widening).clamp_max(_MAX_WORDING_LIMIT)
    lower = torch.stack([min_image, torch.zeros_like(max_wording)])
    upper = torch.stack([max_image, max_wording])
    return torch.stack([lower, upper])


def _high_quantile(ascending: Tensor) -> Tensor:
    """Return the `_QUANTILE` of sorted values, but none of the largest few, and at least the median."""
    count = len(ascending)
    index = min(int(_QUANTILE * count), count - 1 - _IGNORED_OUTLIERS)
    return ascending[max(count // 2, index)]
