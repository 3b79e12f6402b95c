"""`Predictor`, which answers questions from Python with a finished run or an exported model."""

import hashlib
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from fastvqa.data.answers import fold
from fastvqa.data.question import (
    MAX_ANSWER_LENGTH,
    MAX_ANSWERS,
    MAX_QUESTION_LENGTH,
    Question,
    has_half_character,
    normalise_text,
    words_of,
)
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.engine.device import choose_device
from fastvqa.models.layers import fold_weight_norms
from fastvqa.report.attention_map import Attention
from fastvqa.runs.attention import attention_map
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.predictions import Predictions
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve.model_images import Boxes, Features, ModelImages, VisualInput
from fastvqa.utils.errors import InputError
from fastvqa.vision.images import ImageInput, UnreadableImageError

Choices = Sequence[str]  # the answers among which a question is asked
DEFAULT_TOP = 5  # answers listed with their probabilities


@dataclass(frozen=True)
class Answer:
    """A model's answer to one question.

    Attributes:
        answer: The best answer, or None if the model abstains.
        confidence: The calibrated probability that the best answer is right, even if the model abstains.
        abstained: Whether the model withholds its answer, which it does only under `risk` or `min_confidence`.
        top: The best answers with their probabilities, best first.
        note: Why the model abstains, or why its answer is a guess. Otherwise empty.
        familiar: Whether the image, the wording and the premise are in-distribution: like those of training.
        suggestion: If the wording or the premise is at fault, the nearest question that the model supports for this
            image, or else None. It may mean something else, so offer it to the user, and never ask it in their name.
    """

    answer: str | None
    confidence: float
    abstained: bool
    top: list[tuple[str, float]]
    note: str = ""
    familiar: bool = True
    suggestion: str | None = None


class Predictor:
    """Answers questions with a finished run or an exported model. Several threads may use one at once.

    Args:
        run: The folder of the run or of the export.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        backbone: The import path of the run's backbone, if it is your own. A run folder alone never imports code.
        method: The same for its method.
        member: The same for the method of an ensemble's members.
        load_encoder: Whether to load the image encoder now. Otherwise it is loaded for the first image, and so never
            if you give only features.

    Raises:
        InputError: The folder holds no finished run, or is damaged.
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
        min_confidence: float | None = None,
        top: int = DEFAULT_TOP,
    ) -> Answer:
        """Answer one question about one image.

        The features of the last 32 images are kept, so a follow-up question encodes nothing.

        Args:
            question: The question's text.
            image: A path, a file opened for bytes, a PIL image, or an array [H, W] or [H, W, 3] in RGB order.
            features: In the place of `image`, its features: an array [regions, width] or a grid of them, or the path
                of a .npy, .npz or .pth file.
            boxes: The regions' boxes, [regions, 4] as fractions of the image's sides, for a backbone that reads them.
            choices: The answers to choose among, for a multiple-choice question.
            risk: Abstain wherever that is needed to guarantee this error rate among the answers given.
            min_confidence: In the place of `risk`, abstain below this confidence. That guarantees no error rate.
            top: How many of the best answers to list.

        Returns:
            The answer with its confidence, or the reason for abstaining.

        Raises:
            InputError: An input is missing or cannot be read, or the model cannot guarantee any risk.
        """
        return self._answer([question], [image], [features], [boxes], [choices], risk, min_confidence, top)[0]

    def ask_many(
        self,
        questions: Sequence[str],
        images: ImageInput | Sequence[ImageInput | None] | None = None,
        *,
        features: Features | Sequence[Features | None] | None = None,
        boxes: Boxes | Sequence[Boxes | None] | None = None,
        choices: Choices | Sequence[Choices | None] | None = None,
        risk: float | None = None,
        min_confidence: float | None = None,
        top: int = DEFAULT_TOP,
    ) -> list[Answer]:
        """Answer several questions in batches, and return their answers in order.

        The arguments are those of `ask`. Each of `images`, `features`, `boxes` and `choices` is either a list with an
        item for each question, or one value for all of them. Each distinct image is encoded once.

        Returns:
            An `Answer` for each question.

        Raises:
            InputError: As for `ask`. For an unreadable image, the message begins with its index, as in `images[7]`.
        """
        if isinstance(questions, str):
            raise InputError("ask_many takes a list of questions; for one, use ask")
        try:
            return self._answer(questions, images, features, boxes, choices, risk, min_confidence, top)
        except UnreadableImageError as error:
            if not isinstance(images, list | tuple):
                raise
            index = next(index for index, image in enumerate(images) if image is error.image)
            raise InputError(f"images[{index}]: {error}") from error

    def attention(
        self,
        question: str,
        image: ImageInput | None = None,
        *,
        features: Features | None = None,
        boxes: Boxes | None = None,
        choices: Choices | None = None,
    ) -> Attention:
        """Return where the model looks to answer a question: boxes in the image, and a weight for each.

        The arguments are those of `ask`.

        Returns:
            UpDn's own attention. For a backbone that has none, each weight is the fall in the answer's probability when
            that region is hidden.

        Raises:
            InputError: As for `ask`, or if the model sees no images or its regions have no boxes.
        """
        questions, store = self._model_inputs([question], [image], [features], [boxes], [choices])
        if store is None:
            raise InputError("this model was trained with --no-images, and so looks nowhere")
        attention = attention_map(self.trained, questions[0], store)
        if attention is None:
            raise InputError("all regions have the same box, so there is no place to show; give --boxes")
        return attention

    def _answer(
        self,
        texts: Sequence[str],
        images: Any,
        features: Any,
        boxes: Any,
        choices: Any,
        risk: float | None,
        min_confidence: float | None,
        top: int,
    ) -> list[Answer]:
        self.trained.check_abstention(risk, min_confidence)  # before any image is encoded
        if len(texts) == 0:
            return []
        questions, store = self._model_inputs(texts, images, features, boxes, choices)
        predictions = self.trained.predict(questions, store, top=top, risk=risk, min_confidence=min_confidence)
        return [_answer_in_row(predictions, row, offer) for row, offer in enumerate(predictions.suggestions())]

    def _model_inputs(
        self, texts: Sequence[str], images: Any, features: Any, boxes: Any, choices: Any
    ) -> tuple[Questions, FeatureStore | None]:
        """Check the arguments of `ask_many`, and return them as questions and a store of their images' features."""
        _check_texts(texts)
        count = len(texts)
        images = _one_for_each(images, count, "images")
        features = _one_for_each(features, count, "features")
        boxes = _one_for_each(boxes, count, "boxes")
        _check_features_and_boxes(features, boxes)
        choices = _choices_for_each(choices, count)
        keys, inputs = self._distinct_inputs(images, features, boxes)
        questions = [
            Question(row, keys[row], normalise_text(text), choices=choices[row]) for row, text in enumerate(texts)
        ]
        return Questions.of(questions), self.images.store_from_values(inputs)

    def _distinct_inputs(
        self, images: Sequence[Any], features: Sequence[Any], boxes: Sequence[Any]
    ) -> tuple[list[str], dict[str, VisualInput]]:
        """Find the questions that are about the same image, so that it is encoded once.

        Each argument has an item for each question.

        Returns:
            For each question, the key of what it is about; and what each of those keys stands for. A key is the row of
            the first question with that image, those features and those boxes.
        """
        # One object may be given for many questions, so objects are told apart by `id` first, and each is hashed once.
        objects = {id(value): value for value in (*images, *features, *boxes)}
        content_ids = {address: self._content_id(value) for address, value in objects.items()}
        key_of_contents: dict[tuple[Hashable, ...], str] = {}
        keys = []
        inputs = {}
        for row, values in enumerate(zip(images, features, boxes, strict=True)):
            contents = tuple(content_ids[id(value)] for value in values)
            if contents not in key_of_contents:
                key = str(row)
                key_of_contents[contents] = key
                inputs[key] = VisualInput(*values, image_id=contents[0])
            keys.append(key_of_contents[contents])
        return keys, inputs

    def _content_id(self, value: Any) -> Hashable:
        """Return a value that is equal for two copies of one image or array, and for two spellings of one path."""
        if value is None:
            return None
        if isinstance(value, str | PathLike):
            return os.path.abspath(value)
        if not isinstance(value, np.ndarray):  # features and boxes are arrays or paths, so this is taken for an image
            value = self.images.load_image(value)
        array = np.ascontiguousarray(value)
        return array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).digest()


def _answer_in_row(predictions: Predictions, row: int, suggestion: str | None) -> Answer:
    is_answered = bool(predictions.answered[row])
    return Answer(
        answer=predictions.answers[row] if is_answered else None,
        confidence=float(predictions.confidence[row]),
        abstained=not is_answered,
        top=predictions.top(row),
        note=predictions.note(row),
        familiar=bool(predictions.familiar[row]),
        suggestion=suggestion,
    )


def _check_texts(texts: Sequence[str]) -> None:
    for row, text in enumerate(texts):
        if not (isinstance(text, str) and len(text) <= MAX_QUESTION_LENGTH and words_of(text)):
            message = f"a question needs at least one word and at most {MAX_QUESTION_LENGTH:,} characters"
        elif has_half_character(text):
            message = "the question holds half of a character, and so is not valid Unicode"
        else:
            continue
        if len(texts) > 1:
            message = f"questions[{row}] cannot be asked: {message}"
        raise InputError(message)


def _check_features_and_boxes(features: Sequence[Any], boxes: Sequence[Any]) -> None:
    for value in features:
        if not isinstance(value, np.ndarray | str | PathLike | None):
            raise InputError(f"features must be a NumPy array or a file's path, got {type(value).__name__}")
    for value in boxes:
        if not isinstance(value, np.ndarray | None):
            raise InputError(f"boxes must be a NumPy array, got {type(value).__name__}")


def _one_for_each(value: Any, count: int, name: str) -> Sequence[Any]:
    """Return a list with an item for each of `count` questions, from such a list or from one value for all."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InputError(f"there are {count:,} questions and {len(value):,} {name}; give one for each")
    return value


def _choices_for_each(choices: Any, count: int) -> list[tuple[str, ...]]:
    """Return each question's choices, which are empty for an open question.

    `choices` is None, one list of texts for all the questions, or a list that has None or such a list for each.
    """
    has_one_for_each = isinstance(choices, list | tuple) and not all(isinstance(choice, str) for choice in choices)
    if not has_one_for_each:
        return [_checked_choices(choices)] * count
    lists = _one_for_each(choices, count, "lists of choices")
    return [_checked_choices(texts, row if count > 1 else None) for row, texts in enumerate(lists)]


def _checked_choices(texts: Any, row: int | None = None) -> tuple[str, ...]:
    """Return one question's choices as a tuple, or refuse them with a message that names their `row`."""
    if texts is None:
        return ()
    if _are_valid_choices(texts):
        return tuple(map(normalise_text, texts))
    message = (
        f"choices must be a list of 2 to {MAX_ANSWERS} different texts, none empty or longer than "
        f"{MAX_ANSWER_LENGTH:,} characters, at least two of which differ in more than case or spacing"
    )
    if row is not None:
        message += f"; choices[{row}] is not"
    raise InputError(message)


def _are_valid_choices(texts: Any) -> bool:
    if not isinstance(texts, list | tuple) or len(texts) > MAX_ANSWERS:
        return False
    if not all(isinstance(text, str) and len(text) <= MAX_ANSWER_LENGTH for text in texts):
        return False
    distinct = {fold(text) for text in texts}  # without regard to case and spacing
    return "" not in distinct and len(distinct) > 1
