"""Asking a trained run questions from Python."""

import hashlib
import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.answers import fold
from fastvqa.data.hashes import content_hash
from fastvqa.data.question import MAX_ANSWER_LENGTH, MAX_ANSWERS, MAX_QUESTION_LENGTH, Question, words_of
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.engine.device import choose_device
from fastvqa.ingest.feature_arrays import read_regions, regions_from_array
from fastvqa.models.layers import fold_weight_norms
from fastvqa.report.attention_map import Attention
from fastvqa.runs.attention import attention_map
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.errors import InputError
from fastvqa.utils.public import preserved_generators
from fastvqa.vision.encoder import Encoder
from fastvqa.vision.images import ImageInput, UnreadableImageError, image_loader

Features = NDArray[Any] | str | PathLike[str]  # [regions, width] or a grid, or a .npy, .npz or .pth file
Boxes = NDArray[Any]  # [regions, 4] as shares of the image's sides
Choices = Sequence[str]  # the answers among which a question is asked
DEFAULT_TOP = 5  # answers listed with their probabilities
_REMEMBERED = 32  # pictures whose features are kept for follow-up questions


@dataclass(frozen=True)
class Answer:
    answer: str | None  # None when the model abstains
    confidence: float  # in the best answer
    abstained: bool
    top: list[tuple[str, float]]  # the best answers and their probabilities
    note: str = ""  # why the model abstains, or why its answer is a guess
    familiar: bool = True  # whether the picture and the wording are like those of training


class Predictor:
    """A finished run or an exported model, which several threads may ask at once.

    `backbone`, `method` and `member` repeat the import paths of your own classes, if it has any. Without
    `load_encoder`, the encoder waits for the first picture, and so is never needed by those who give features.
    """

    def __init__(
        self,
        run: str | PathLike[str],
        device: str | None = None,
        backbone: str | None = None,
        method: str | None = None,
        member: str | None = None,
        *,
        load_encoder: bool = True,
    ) -> None:
        self.trained = TrainedModel.load(RunFolder(run, [backbone, method, member]), choose_device(device))
        fold_weight_norms(self.trained.model)
        self.read_picture = image_loader(self.trained.config.encoder)  # as training read them
        self._recent: dict[Hashable, Regions] = {}  # oldest first; replaced and never changed, so threads may share it
        if load_encoder and self.trained.needs_encoder:
            self.encoder = open_encoder(self.trained)

    def ask(
        self,
        question: str,
        image: ImageInput | None = None,
        *,
        features: Features | None = None,
        boxes: Boxes | None = None,
        choices: Choices | None = None,
        risk: float | None = None,
        top: int = 5,
    ) -> Answer:
        """`image` is a path, a file opened for bytes, a PIL image, or an array [H, W] or [H, W, 3] in RGB order."""
        return self._answers([question], [choices], [image], [features], [boxes], risk=risk, top=top)[0]

    def ask_many(
        self,
        questions: Sequence[str],
        images: ImageInput | Sequence[ImageInput | None] | None = None,
        *,
        features: Features | Sequence[Features | None] | None = None,
        boxes: Boxes | Sequence[Boxes | None] | None = None,
        choices: Choices | Sequence[Choices | None] | None = None,
        risk: float | None = None,
        top: int = 5,
    ) -> list[Answer]:
        """Takes a list with an image for each question, or one image for all, and likewise their `choices`.

        Each distinct image is encoded once.
        """
        if isinstance(questions, str):
            raise InputError("ask_many takes a list of questions; for one, use ask")
        try:
            return self._answers(questions, choices, images, features, boxes, risk=risk, top=top)
        except UnreadableImageError as error:
            if not isinstance(images, list | tuple):
                raise
            index = next(index for index, image in enumerate(images) if image is error.picture)
            raise InputError(f"images[{index}]: {error}") from error

    def _answers(
        self, questions: Sequence[str], choices: Any, *columns: Any, risk: float | None, top: int
    ) -> list[Answer]:
        if risk is not None:
            self.trained.guarantee(risk)  # refuses what cannot be promised, before any image is encoded
        if not len(questions):
            return []
        predictions = self.trained.predict(*self._inputs(questions, choices, *columns), top=top, risk=risk)
        return [
            Answer(
                answer=predictions.answers[row] if answered else None,
                confidence=float(predictions.confidence[row]),
                abstained=not answered,
                top=predictions.top(row),
                note=predictions.note(row),
                familiar=bool(predictions.familiar[row]),
            )
            for row, answered in enumerate(predictions.answered.tolist())
        ]

    def attention(
        self,
        question: str,
        image: ImageInput | None = None,
        *,
        features: Features | None = None,
        boxes: Boxes | None = None,
        choices: Choices | None = None,
    ) -> Attention:
        """Where the model looks to answer: boxes, and a weight for each."""
        (asked,), store = self._inputs([question], [choices], [image], [features], [boxes])
        if store is None:
            raise InputError("this model was trained with --no-images, and so looks nowhere")
        if (attention := attention_map(self.trained, asked, store)) is None:
            raise InputError("all regions have the same box, so there is no place to show; give --boxes")
        return attention

    def _inputs(self, texts: Sequence[str], choices: Any, *columns: Any) -> tuple[list[Question], FeatureStore | None]:
        for row, text in enumerate(texts):
            if not isinstance(text, str) or len(text) > MAX_QUESTION_LENGTH or not words_of(text):
                which = f"; questions[{row}] has not" if len(texts) > 1 else ""
                raise InputError(
                    f"a question needs at least one word and at most {MAX_QUESTION_LENGTH:,} characters{which}"
                )
        lists = [column if isinstance(column, list | tuple) else [column] * len(texts) for column in columns]
        for name, column in zip(("images", "features", "boxes"), lists, strict=True):
            if len(column) != len(texts):
                raise InputError(f"there are {len(texts):,} questions and {len(column):,} {name}; give one for each")
        offered = _choices_of_each(choices, len(texts))
        distinct = {id(value): value for column in lists for value in column}
        identities = {address: self._identity(value) for address, value in distinct.items()}
        keys: dict[tuple[Hashable, ...], str] = {}
        inputs: dict[str, list[Any]] = {}
        questions = []
        for row, (text, *values) in enumerate(zip(texts, *lists, strict=True)):
            key = keys.setdefault(tuple(identities[id(value)] for value in values), str(row))
            inputs.setdefault(key, values)
            questions.append(Question(row, key, text, choices=offered[row]))
        return questions, self._store(inputs, {key: identity for (identity, _, _), key in keys.items()})

    def _identity(self, value: Any) -> Hashable:
        """The same for two copies of one picture or array."""
        if value is None or isinstance(value, str | PathLike):
            return None if value is None else os.path.abspath(value)
        array = np.ascontiguousarray(value if isinstance(value, np.ndarray) else self.read_picture(value))
        return array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).digest()

    def _store(self, inputs: dict[str, list[Any]], identities: dict[str, Hashable]) -> FeatureStore | None:
        record, backbone = self.trained.config, self.trained.model.backbone
        pictures = {key: image for key, (image, _, _) in inputs.items() if image is not None}
        arrays = {key: (features, boxes) for key, (_, features, boxes) in inputs.items() if features is not None}
        if record.encoder is None:
            if pictures or arrays:
                raise InputError("this model was trained with --no-images, and takes the question alone")
            return None
        if pictures.keys() ^ arrays.keys() != inputs.keys():
            raise InputError("this model needs the question's image: give either --image or --features")
        if backbone.reads_pixels:
            if arrays:
                raise InputError(f"{record.settings.backbone} reads pixels, so give --image")
            return FeatureStore.from_images(pictures, self.read_picture)
        images = self._encoded(pictures, identities) if pictures else []
        images += [self._regions(key, features, boxes) for key, (features, boxes) in arrays.items()]
        paths = [os.fspath(features) for features, _ in arrays.values() if isinstance(features, str | PathLike)]
        where = paths[0] if len(inputs) == len(paths) == 1 else "features"
        return FeatureStore.in_memory(images, where, record.region_width)

    def _encoded(self, pictures: dict[str, ImageInput], identities: dict[str, Hashable]) -> list[Regions]:
        """Only those that are not among the recent ones go through the encoder."""
        recent = self._recent
        contents = {
            key: _file_content(picture) if isinstance(picture, str | PathLike) else identities[key]
            for key, picture in pictures.items()
        }
        new = [key for key in pictures if contents[key] not in recent]
        encoded = dict(zip(new, self.encoder([pictures[key] for key in new], new), strict=True))
        used = {content: encoded.get(key) or recent[content] for key, content in contents.items()}
        older = [item for item in recent.items() if item[0] not in used]
        self._recent = dict([*older, *used.items()][-_REMEMBERED:])
        return [used[content]._replace(key=key) for key, content in contents.items()]

    def _regions(self, key: str, features: Features, boxes: Boxes | None) -> Regions:
        if isinstance(features, np.ndarray):
            regions = regions_from_array(key, features, boxes, (1, 1), "features")
        elif isinstance(features, str | PathLike):
            regions = read_regions(Path(features), key)
            regions = regions if boxes is None else regions._replace(boxes=boxes, size=(1, 1))
        else:
            raise InputError(f"features must be a NumPy array or a file's path, got {type(features).__name__}")
        if regions.boxes is None and self.trained.model.backbone.reads_boxes:
            raise InputError(f"{self.trained.config.settings.backbone} also needs the regions' boxes: give --boxes")
        return regions

    @cached_property
    def encoder(self) -> Encoder:
        return open_encoder(self.trained)


def open_encoder(trained: TrainedModel, **changes: Any) -> Encoder:
    """The one that made its training features, with these `changes` to its record."""
    record = trained.config.encoder
    assert record is not None
    if not record.is_model:
        raise InputError(
            f"this model was trained on {record.name}, which cannot be made here from an image; give --features"
        )
    try:
        with preserved_generators(trained.model.device):  # transformers draws the weights that a file lacks
            return Encoder(replace(record, **changes), trained.model.device)
    except InputError as error:
        cure = (
            "Copy the whole exported folder again."
            if trained.config.is_exported
            else "On a machine that has it, `python -m fastvqa.export RUN --out DIR` writes a folder that holds it."
        )
        raise InputError(f"this model's encoder cannot be had: {str(error).rstrip('.')}. {cure}") from error


def _choices_of_each(choices: Any, count: int) -> list[tuple[str, ...]]:
    """From a list of texts that all questions share, or a list of such lists with None for an open question."""
    is_shared = not isinstance(choices, list | tuple) or all(isinstance(choice, str) for choice in choices)
    if not is_shared and len(choices) != count:
        raise InputError(f"there are {count:,} questions and {len(choices):,} lists of choices; give one for each")
    for row, texts in enumerate([choices] if is_shared else choices):
        if texts is not None and not _are_choices(texts):
            which = f"; choices[{row}] is not" if count > 1 and not is_shared else ""
            raise InputError(
                f"choices must be a list of 2 to {MAX_ANSWERS} different texts, none empty or longer than "
                f"{MAX_ANSWER_LENGTH:,} characters{which}"
            )
    return [tuple(texts or ()) for texts in ([choices] * count if is_shared else choices)]


def _are_choices(texts: Any) -> bool:
    return (
        isinstance(texts, list | tuple)
        and len(texts) <= MAX_ANSWERS
        and all(isinstance(text, str) and len(text) <= MAX_ANSWER_LENGTH and fold(text) for text in texts)
        and len(set(map(fold, texts))) > 1
    )


def _file_content(path: str | PathLike[str]) -> Hashable:
    """A camera may write each picture to the same file. A pipe, or a file that cannot be read, equals no other."""
    with suppress(OSError):
        if os.path.isfile(path):
            return content_hash(Path(path))
    return object()
