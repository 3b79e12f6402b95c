"""Detects, without labels, the inputs that are unlike those of training.

A question has four distances from the training data, and passes a test if that distance lies within its limits.

- `IMAGE`: the Mahalanobis distance of its image's vector, under probabilistic PCA.
- `WORDING`: the fraction of its phrases (see phrases.py) that are new. With a negation, any new phrase makes that 1.
- `PREMISE`: how seldom such a question is asked of such an image (see premise.py).
- `NEW_WORD`: the wording's distance if the model does not know one of its words, and otherwise 0. Its limit is 0.

A question that passes the first three is in-distribution, and has a calibrated confidence. A risk guarantee needs the
fourth too. The two differ only where training's questions are so freely worded that new words are usual.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.columns import ListColumn
from fastvqa.data.common_parts import common_parts
from fastvqa.data.questions import Questions
from fastvqa.reliability.phrases import (
    NEGATIONS,
    PADDING,
    PLACEHOLDER,
    common_phrases,
    look_up,
    phrase_hash,
    phrase_set,
    phrase_table,
    phrases_of,
)
from fastvqa.reliability.premise import PremiseTest
from fastvqa.reliability.respelling import Respeller
from fastvqa.reliability.supported import SupportedQuestions
from fastvqa.utils.axes import principal_axes
from fastvqa.utils.weights import Buffers, within

IMAGE, WORDING, PREMISE, NEW_WORD = range(4)  # the columns of distances and of limits
DISTANCES = 4

_MAX_COMPONENTS = 128
_MAX_TABLE_SIZE = 1 << 17  # phrases that are measured at once, with their padding
_MAX_PREMISE_WORDS = 64  # of a question, in fitting the test of the premise

# The upper limits start from a quantile of the distances of unseen inputs, of which the largest few never count.
_QUANTILE = 0.98
_IGNORED_OUTLIERS = 2
_IMAGE_MARGIN = 1.5  # an image may be further by this factor
_WORDING_MARGIN = 0.1  # and a wording by this much, unless training's wordings all recur
_FEW_GROUPS = 8.0  # limits that rest on n groups get margins that are 1 + _FEW_GROUPS / n times as wide
_MAX_WORDING_LIMIT = 0.9
# Features from another extractor can also lie too near the mean: nearer than this fraction of the nearest unseen image.
_MIN_IMAGE_FRACTION = 0.2
_MIN_PREMISE_LIMIT = math.log(3)  # a premise fails only if the question makes its image at least three times rarer


class Wordings(NamedTuple):
    """All that the detector needs of B questions' texts."""

    distance: Tensor  # [B]
    has_unknown_word: Tensor  # [B]
    premise: Tensor  # [B, width], as `PremiseTest.encode_questions` gives it; of width 0 without that test

    def take(self, rows: Tensor) -> "Wordings":
        """Return these rows."""
        return Wordings(*(tensor[rows] for tensor in self))


class Measures(NamedTuple):
    """What the detector finds for B questions with their images."""

    distances: Tensor  # [B, DISTANCES]
    premise_images: Tensor  # [B, width], as `PremiseTest.encode_images` gives it; of width 0 without that test

    @staticmethod
    def without_detector(features: Tensor) -> "Measures":
        """Return distances of 0 for the questions that have these features [B, any width]."""
        return Measures(torch.zeros_like(features[:, :1]).expand(-1, DISTANCES), features[:, :0])


class OutOfDistributionDetector(Buffers):
    """Measures a question's distances from the training data, and compares them with limits.

    It is built by `of` and `set_training_limits`, and then `learn_wordings` and `widen_limits` adapt it to each val.
    The names of its tensors are part of the stored format.
    """

    centre: Tensor  # [D]: the training images' mean
    scale: Tensor  # [D]: which standardises each channel
    axes: Tensor  # [D, components]: the principal axes of the standardised images
    variances: Tensor  # [components + 1]: along each axis, and then along any other direction
    phrases: Tensor  # [P]: the `phrase_set` of training's common phrases
    rarities: Tensor  # [P + 1]: the inverse document frequency of each, and then of any other phrase
    val_phrases: Tensor  # the `phrase_set` of the further ones that are common in val's selection split
    negations: Tensor  # the `phrase_set` of the phrases that negate, apart from any in a fixed instruction
    training_limits: Tensor  # [2, DISTANCES]: the lower limits, and the upper ones
    limits: Tensor  # the same, widened to take in val's images

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        """Take its own tensors, and any of its two optional parts under the prefixes `premise.` and `supported.`."""
        super().__init__({name: tensor for name, tensor in tensors.items() if "." not in name})
        premise = within("premise", tensors)
        supported = within("supported", tensors)
        self.premise = PremiseTest(premise) if premise else None
        self.supported = SupportedQuestions(supported) if supported else None
        self._respeller: Respeller | None = None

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
        no_limits = torch.tensor([[-torch.inf] * DISTANCES, [torch.inf] * DISTANCES], dtype=torch.float32)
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
                "val_phrases": phrase_set(()),
                "negations": _negations(phrases, rarities),
            }
        )

    def fit_premise(self, images: Tensor, questions: Questions) -> None:
        """Add a test of the premise, from training questions and their images' vectors [N, D]. It needs the CPU."""
        along_axes, _ = self._project(images)
        phrases = phrase_table(questions.words.truncate(_MAX_PREMISE_WORDS))
        self.premise = PremiseTest.of(phrases, self._half_whitened(along_axes), self.phrases)

    def set_training_limits(self, distances: Tensor, group_count: int, train: Questions, min_groups: int) -> None:
        """Take limits from the training questions that were withheld from `of`, and then learn their phrases too.

        Args:
            distances: [N, DISTANCES], of the withheld questions.
            group_count: The number of groups among them.
            train: All training questions.
            min_groups: As in `of`.
        """
        self.training_limits = _limits(distances, group_count)
        phrases, rarities = _phrases_and_rarities(train, min_groups)
        self.phrases = phrases.to(distances.device)
        self.rarities = rarities.to(distances.device)

    def learn_wordings(self, selection: Questions, min_groups: int) -> None:
        """Count as known the phrases that `min_groups` groups of val's selection split used, and no earlier val's."""
        new_phrases = common_phrases(selection, min_groups).difference(self.phrases.tolist())
        self.val_phrases = phrase_set(new_phrases).to(self.phrases.device)

    def widen_limits(self, val_distances: Tensor, group_count: int) -> None:
        """Set `limits` to training's, widened to take in val's distances [N, DISTANCES], from that many groups.

        The wording's limit is never widened: that would let in every new wording, and not only val's.
        """
        val_limits = _limits(val_distances, group_count)
        lower = val_limits[0].minimum(self.training_limits[0])
        upper = val_limits[1].maximum(self.training_limits[1])
        upper[WORDING] = self.training_limits[1, WORDING]
        self.limits = torch.stack([lower, upper])

    @property
    def tests_meaning(self) -> bool:
        """Whether it refuses negations and new words. One that a run stored before format 5 does not."""
        return bool(self.negations[0] != PLACEHOLDER)

    def respeller(self, words: Sequence[str]) -> Respeller:
        """Return what rewrites questions towards training's wordings, given the model's vocabulary."""
        if self._respeller is None:
            self._respeller = Respeller(words, set(self.phrases.tolist()))
        return self._respeller

    def new_phrases(self, phrases: Sequence[str]) -> list[str]:
        """Return those of the phrases that were common in neither training nor val."""
        hashes = self.phrases.new_tensor([phrase_hash(phrase) for phrase in phrases])
        is_known = look_up(self.phrases, hashes)[0] | look_up(self.val_phrases, hashes)[0]
        return [phrase for phrase, known in zip(phrases, is_known.tolist(), strict=True) if not known]

    def _project(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coordinates [B, components] of image vectors [B, D], and the squared length [B] of the rest."""
        standardised = (images - self.centre) * self.scale
        along_axes = standardised @ self.axes
        return along_axes, (standardised.square().sum(1) - along_axes.square().sum(1)).clamp_min(0)

    def _half_whitened(self, along_axes: Tensor) -> Tensor:
        return along_axes / self.variances[:-1] ** 0.25

    def wording_distance(self, phrases: Tensor) -> Tensor:
        """Return the fraction [B] of each row of a `phrase_table` that is new, each phrase weighted by its rarity."""
        is_from_training, positions = look_up(self.phrases, phrases)
        is_from_val, _ = look_up(self.val_phrases, phrases)
        is_new = ~is_from_training & ~is_from_val & (phrases != PADDING)
        highest_rarity = self.rarities[-1].double()
        new_weight = is_new.sum(1) * highest_rarity
        training_weight = (self.rarities[positions].double() * is_from_training).sum(1)
        known_weight = training_weight + is_from_val.sum(1) * highest_rarity
        fraction = (new_weight / (new_weight + known_weight)).float()
        has_negation, _ = look_up(self.negations, phrases)
        return torch.where(has_negation.any(1) & is_new.any(1), 1.0, fraction)

    def encode_wordings(self, phrases: Tensor, has_unknown_word: Tensor) -> Wordings:
        """Encode the rows of a `phrase_table`, given whether each [B] has a word outside the model's vocabulary."""
        premise = self.premise.encode_questions(phrases) if self.premise else phrases[:, :0].float()
        return Wordings(self.wording_distance(phrases), has_unknown_word, premise)

    def encode_texts(self, words: ListColumn[str], has_unknown_word: Tensor) -> Wordings:
        """Return `encode_wordings` of each row of `words`.

        Rows of like length are encoded together, so that one long question does not pad thousands of short ones.
        """
        longest_first = np.argsort(-words.lengths, kind="stable")
        remaining = longest_first
        pieces = []
        while len(remaining):
            most_phrases = 2 * int(words.lengths[remaining[0]]) + 1
            rows, remaining = np.split(remaining, [max(1, _MAX_TABLE_SIZE // most_phrases)])
            phrases = phrase_table(words.take(rows)).to(self.phrases.device)
            pieces.append(self.encode_wordings(phrases, has_unknown_word[torch.from_numpy(rows)]))
        if len(words) == 1:
            return pieces[0]
        return Wordings(*map(torch.cat, zip(*pieces, strict=True))).take(torch.from_numpy(longest_first.argsort()))

    def measure(self, images: Tensor, wordings: Wordings) -> Measures:
        """Measure B questions, given their images' vectors [B, D] and their encoded wordings."""
        along_axes, residual = self._project(images)
        image_distance = (torch.cat([along_axes.square(), residual[:, None]], 1) / self.variances).sum(1)
        premise_images = along_axes[:, :0]
        premise_distance = torch.zeros_like(image_distance)
        if self.premise:
            premise_images = self.premise.encode_images(self._half_whitened(along_axes))
            premise_distance = -(wordings.premise * premise_images).sum(1)
        columns = [image_distance, wordings.distance, premise_distance, wordings.distance * wordings.has_unknown_word]
        return Measures(torch.stack(columns, 1), premise_images)

    def forward(self, distances: Tensor) -> Tensor:
        """Return whether each of the distances [B, DISTANCES] lies within its limits."""
        return (distances >= self.limits[0]) & (distances <= self.limits[1])

    def may_hold_rare_text(self, train: Questions, min_groups: int) -> bool:
        """Return False only if its only text is phrases that `min_groups` groups of `train` used."""
        if self.supported or self.val_phrases[0] != PLACEHOLDER:
            return True
        return not {PLACEHOLDER, *common_phrases(train, min_groups)}.issuperset(self.phrases.tolist())


def is_in_distribution(within_limits: Tensor) -> Tensor:
    """Return whether each question [B] is in-distribution, given the tests [B, DISTANCES] that it passes."""
    return within_limits[:, :NEW_WORD].all(1)


def _phrases_and_rarities(questions: Questions, min_groups: int) -> tuple[Tensor, Tensor]:
    """Return a detector's `phrases` and `rarities`. A phrase in every question, as in a prompt, weighs almost 0."""
    phrases_by_text = phrases_of(questions.one_for_each_text().words)
    phrases = phrase_set(common_parts(questions, questions.text, phrases_by_text, min_groups))
    all_phrases = phrases_by_text.items  # whose values are sorted
    text_counts = np.append(np.bincount(all_phrases.codes), 0)  # the placeholder sorts last, and gets that 0
    counts = np.append(text_counts[np.searchsorted(all_phrases.values, phrases.numpy())], 0)  # as does any other
    rarities = ((len(phrases_by_text) + 1) / (torch.from_numpy(counts) + 0.5)).log()
    return phrases, rarities


def _negations(phrases: Tensor, rarities: Tensor) -> Tensor:
    """Return a detector's `negations`. One that most wordings have is part of an instruction, and is left out."""
    negations = phrase_set(map(phrase_hash, NEGATIONS))
    is_known, positions = look_up(phrases, negations)
    is_in_most = is_known & (rarities[positions] < math.log(2))
    return phrase_set(negations[~is_in_most].tolist())


def _limits(distances: Tensor, group_count: int) -> Tensor:
    """Return limits [2, DISTANCES] from the distances of unseen questions, which come from that many groups."""
    image_distances = distances[:, IMAGE].unique()  # sorted, and each image once
    usual_wording = _high_quantile(distances[:, WORDING].sort().values)
    usual_premise = _high_quantile(distances[:, PREMISE].sort().values)
    widening = 1 + _FEW_GROUPS / group_count

    lower = distances.new_zeros(DISTANCES)
    lower[IMAGE] = image_distances[0] * _MIN_IMAGE_FRACTION / widening
    lower[PREMISE] = -torch.inf
    upper = distances.new_zeros(DISTANCES)
    upper[IMAGE] = _high_quantile(image_distances) * _IMAGE_MARGIN * widening
    if usual_wording > 0:
        upper[WORDING] = (usual_wording + _WORDING_MARGIN * widening).clamp_max(_MAX_WORDING_LIMIT)
    upper[PREMISE] = (usual_premise * widening).clamp_min(_MIN_PREMISE_LIMIT)
    return torch.stack([lower, upper])


def _high_quantile(ascending: Tensor) -> Tensor:
    """Return the `_QUANTILE` of sorted values, but none of the largest few, and at least the median."""
    count = len(ascending)
    index = min(int(_QUANTILE * count), count - 1 - _IGNORED_OUTLIERS)
    return ascending[max(count // 2, index)]
