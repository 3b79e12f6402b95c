"""A data set that the user holds as tensors: its checks, and the collator that makes batches of it."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.batch import NO_LABEL
from fastvqa.data.collator import Collator
from fastvqa.data.feature_readers import Indices, ResidentFeatures
from fastvqa.data.questions import Questions
from fastvqa.data.vocabulary import MAX_TYPES
from fastvqa.utils.errors import InputError

_INTEGER_FIELDS = ("words", "answers", "question_types", "image", "region_counts")
_COPIED_AT_ONCE = 256  # images, so that no second copy of all features is made on the way to the device


@dataclass(frozen=True, eq=False)
class TensorData:
    """N questions about U images, as tensors on any device. Nothing changes them.

    Attributes:
        words: [N, T] token ids from 1, padded on the right with 0.
        regions: [U, K, D] features of each image's K regions, or None for a model that sees no images.
        answers: [N] the class of each question's answer, or [N, A] for several answers each. -100 stands for no
            answer. Only `predict` takes data without them.
        scores: The soft target of each of `answers`, from 0 to 1. By default, 1.
        question_types: [N] ids from 0. RMLVQA and AdaVQA set their margins by how often each type has each answer. By
            default all questions have one type.
        image: [N] each question's row of `regions`. By default, question i is about image i.
        region_counts: [U] how many of each image's regions are real. By default, all K.
        boxes: [U, K, 4] each region's left, top, right and bottom, as fractions of the image's sides.

    Raises:
        InputError: If a tensor has the wrong shape or dtype, or holds a value out of range.
    """

    words: Tensor
    regions: Tensor | None = None
    answers: Tensor | None = None
    scores: Tensor | None = None
    question_types: Tensor | None = None
    image: Tensor | None = None
    region_counts: Tensor | None = None
    boxes: Tensor | None = None

    def __post_init__(self) -> None:
        self._check_dtypes()
        self._check_questions()
        self._check_answers()
        self._check_images()

    def __len__(self) -> int:
        return len(self.words)

    @property
    def region_width(self) -> int:
        """D, or 0 for data without images."""
        return 0 if self.regions is None else self.regions.shape[2]

    @property
    def longest_question(self) -> int:
        """The most tokens that any question has."""
        return int((self.words != 0).sum(1).max())

    def labels(self) -> tuple[Tensor, Tensor]:
        """Return the answers' classes and scores as a `Batch` holds them: [N, A] on the CPU, with the best first."""
        if self.answers is None:
            return torch.full((len(self), 1), NO_LABEL), torch.zeros(len(self), 1)
        target = _host_ids(self.answers).reshape(len(self), -1)
        score = (target != NO_LABEL).float()
        if self.scores is not None:
            score *= self.scores.detach().cpu().reshape(target.shape)
        score, order = score.sort(dim=1, descending=True, stable=True)
        return target.gather(1, order).where(score > 0, NO_LABEL), score

    def types(self) -> Tensor:
        """Return each question's type [N], on the CPU."""
        if self.question_types is None:
            return torch.zeros(len(self), dtype=torch.int64)
        return _host_ids(self.question_types)

    def _check_dtypes(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.name != "words":
                continue
            if not isinstance(value, Tensor):
                raise InputError(f"{field.name} must be a torch.Tensor, got {type(value).__name__}")
            is_integer = not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
            if field.name in _INTEGER_FIELDS and not is_integer:
                raise InputError(f"{field.name} must hold integers, got {value.dtype}")
            if field.name not in _INTEGER_FIELDS and not value.is_floating_point():
                raise InputError(f"{field.name} must hold floating-point numbers, got {value.dtype}")

    def _check_questions(self) -> None:
        _check_shape("words", self.words, "N", "T")
        is_token = self.words != 0
        if not is_token.any(1).all():
            raise InputError(f"row {_first(~is_token.any(1))} of words is all padding; a question needs a token")
        follows_padding = (is_token[:, 1:] & ~is_token[:, :-1]).any(1)
        if follows_padding.any():
            raise InputError(f"row {_first(follows_padding)} of words has a token after a 0; pad on the right only")
        if self.question_types is not None:
            _check_shape("question_types", self.question_types, len(self))
            check_range("question_types", self.question_types, 0, MAX_TYPES - 1)

    def _check_answers(self) -> None:
        if self.answers is None:
            if self.scores is not None:
                raise InputError("scores were given without answers")
            return
        if self.answers.ndim < 2:
            _check_shape("answers", self.answers, len(self))
        else:
            _check_shape("answers", self.answers, len(self), "A")
            if self.scores is None and _is_one_hot(self.answers):
                raise InputError("answers must hold classes, and these rows are one-hot; give answers.argmax(1)")
        if self.scores is not None:
            _check_shape("scores", self.scores, *self.answers.shape)
            check_range("scores", self.scores, 0, 1)
        classes = self.labels()[0].sort(1).values
        has_repeat = ((classes.diff() == 0) & (classes[:, 1:] != NO_LABEL)).any(1)
        if has_repeat.any():
            raise InputError(f"row {_first(has_repeat)} of answers holds a class twice; give it once, with its score")

    def _check_images(self) -> None:
        if self.regions is None:
            for name in ("image", "region_counts", "boxes"):
                if getattr(self, name) is not None:
                    raise InputError(f"{name} was given without regions")
            return
        _check_shape("regions", self.regions, "U", "K", "D")
        images, regions, _ = self.regions.shape
        if self.image is not None:
            _check_shape("image", self.image, len(self))
            check_range("image", self.image, 0, images - 1)
        elif images != len(self):
            raise InputError(
                f"there are {len(self):,} questions and {images:,} images; give `image`, each question's row of regions"
            )
        if self.region_counts is not None:
            _check_shape("region_counts", self.region_counts, images)
            check_range("region_counts", self.region_counts, 1, regions)
        if self.boxes is not None:
            _check_shape("boxes", self.boxes, images, regions, 4)
            check_range("boxes", self.boxes, 0, 1)


class TensorCollator(Collator):
    """Makes batches of `TensorData`. It fills the tables that `Collator` would build from the questions' text."""

    def __init__(self, data: TensorData, device: torch.device) -> None:
        self.questions = Questions.of([])
        self.device = device
        self.words = _host_ids(data.words[:, : data.longest_question]).numpy()
        self.question_type = data.types()
        self.target, self.score = data.labels()
        self.image = np.arange(len(data)) if data.image is None else _host_ids(data.image).numpy()
        self.source = _resident_features(data, np.unique(self.image), device)


def check_range(name: str, values: Tensor, low: int, high: int) -> None:
    """Raise `InputError` unless all `values` lie from `low` to `high`, both included."""
    if not values.is_floating_point():
        values = values.long()  # a narrower integer could not hold the bounds
    is_outside = ~((values >= low) & (values <= high))
    if is_outside.any():
        raise InputError(f"{name} must be from {low:,} to {high:,}, got {values[is_outside][0].item():,}")


def _check_shape(name: str, tensor: Tensor, *sizes: int | str) -> None:
    """Raise `InputError` unless the tensor has these sizes. A letter stands for any size but 0."""
    pairs = zip(sizes, tensor.shape, strict=False)
    sizes_match = all(isinstance(wanted, str) or wanted == found for wanted, found in pairs)
    if tensor.ndim != len(sizes) or not sizes_match:
        raise InputError(f"{name} must have the shape [{', '.join(map(str, sizes))}], got {list(tensor.shape)}")
    if not tensor.numel():
        raise InputError(f"{name} is empty: its shape is {list(tensor.shape)}")


def _is_one_hot(answers: Tensor) -> bool:
    """Return whether each row of [N, A] is a single 1 among zeros. Read as classes, both 0 and 1 would be right."""
    is_binary = ((answers == 0) | (answers == 1)).all()
    return answers.shape[1] > 1 and bool(is_binary and (answers.sum(1) == 1).all())


def _first(mask: Tensor) -> int:
    """Return the index of the first true element."""
    return int(mask.nonzero()[0])


def _host_ids(ids: Tensor) -> Tensor:
    return ids.to("cpu", torch.int64).contiguous()


@torch.no_grad()
def _resident_features(data: TensorData, images: Indices, device: torch.device) -> ResidentFeatures:
    """Copy these rows of `data.regions` to the device in float16, as prepared data stores them."""
    if data.regions is None:
        return ResidentFeatures(torch.empty(1, 0, 0, device=device))
    _, max_regions, width = data.regions.shape
    counts = np.full(len(images), max_regions)
    if data.region_counts is not None:
        counts = _host_ids(data.region_counts).numpy()[images]
    table = torch.empty(len(images), max_regions, width, dtype=torch.float16, device=device)
    features = ResidentFeatures(table, images, counts)

    for start in range(0, len(images), _COPIED_AT_ONCE):
        slots = slice(start, start + _COPIED_AT_ONCE)
        rows = images[slots].tolist()
        is_real = (torch.arange(max_regions, device=device) < features.counts[slots, None])[..., None]
        regions = data.regions[rows].to(device, torch.float16).where(is_real, 0)
        is_finite = regions.isfinite().flatten(1).all(1)
        if not is_finite.all():
            raise InputError(f"regions[{rows[_first(~is_finite)]}] holds NaN, or a value past float16's ±65504")
        features.regions[slots] = regions
        if data.boxes is not None:
            features.boxes[slots] = data.boxes[rows].to(device).where(is_real, 0)
    return features
