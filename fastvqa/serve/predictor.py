"""Asking a trained run questions from Python."""

import hashlib
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from fastvqa.data.answers import fold
from fastvqa.data.question import MAX_ANSWER_LENGTH, MAX_ANSWERS, MAX_QUESTION_LENGTH, Question, words_of
from fastvqa.data.store import FeatureStore
from fastvqa.engine.device import choose_device
from fastvqa.models.layers import fold_weight_norms
from fastvqa.report.attention_map import Attention
from fastvqa.runs.attention import attention_map
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve.model_images import Boxes, Features, ModelImages, VisualInput
from fastvqa.utils.errors import InputError
from fastvqa.vision.images import ImageInput, UnreadableImageError

Choices = Sequence[str]  # the answers among which a question is asked
DEFAULT_TOP = 5  # answers listed with their probabilities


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
        self.images = ModelImages(self.trained)
        if load_encoder and self.trained.needs_encoder:
            self.images.load_encoder()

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
        inputs: dict[str, VisualInput] = {}
        questions = []
        for row, (text, *values) in enumerate(zip(texts, *lists, strict=True)):
            key = keys.setdefault(tuple(identities[id(value)] for value in values), str(row))
            image, features, boxes = values
            inputs.setdefault(key, VisualInput(image, features, boxes, image_id=identities[id(image)]))
            questions.append(Question(row, key, text, choices=offered[row]))
        return questions, self.images.store_from_values(inputs)

    def _identity(self, value: Any) -> Hashable:
        """The same for two copies of one picture or array."""
        if value is None or isinstance(value, str | PathLike):
            return None if value is None else os.path.abspath(value)
        array = np.ascontiguousarray(value if isinstance(value, np.ndarray) else self.images.load_image(value))
        return array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).digest()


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
