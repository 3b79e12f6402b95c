"""Asking a trained run questions from Python."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.arrays import read_regions
from fastvqa.data.encoder import Encoder
from fastvqa.data.question import MAX_QUESTION_LENGTH, Question, words_of
from fastvqa.data.store import FeatureStore, Regions
from fastvqa.inference.trained import TrainedModel
from fastvqa.run_folder import RunFolder
from fastvqa.utils.device import choose_device
from fastvqa.utils.errors import InputError

_KEY = "image"


@dataclass(frozen=True)
class Answer:
    answer: str | None  # None when the model abstains
    confidence: float  # in the best answer
    abstained: bool
    top: list[tuple[str, float]]  # the best answers and their probabilities
    note: str = ""  # why the model abstains, or that it knows no word of the question


class Predictor:
    """A finished run. `backbone`, `method` and `member` repeat the import paths of your own classes, if it has any."""

    def __init__(
        self,
        run: str | PathLike[str],
        device: str | None = None,
        backbone: str | None = None,
        method: str | None = None,
        member: str | None = None,
    ) -> None:
        self.trained = TrainedModel.load(RunFolder(Path(run)), choose_device(device), backbone, method, member)

    def ask(
        self,
        question: str,
        image: str | PathLike[str] | None = None,
        *,
        features: NDArray[Any] | str | PathLike[str] | None = None,  # [regions, width], or a .npy file
        boxes: NDArray[Any] | None = None,  # [regions, 4] as shares of the image's sides, for LXMERT
        risk: float | None = None,
        top: int = 5,
    ) -> Answer:
        if risk is not None:
            self.trained.promise(risk)  # refuses what cannot be promised, before any image is encoded
        if not words_of(question[:MAX_QUESTION_LENGTH]) or len(question) > MAX_QUESTION_LENGTH:
            raise InputError(f"a question needs at least one word and at most {MAX_QUESTION_LENGTH:,} characters")
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        store = self._store(image, features, boxes)
        predictions = self.trained.predict([Question(0, _KEY, question)], store, top=top, risk=risk)
        abstained = not predictions.answered[0]
        answer, confidence = None if abstained else predictions.answers[0], float(predictions.confidence[0])
        return Answer(answer, confidence, abstained, predictions.top(0), predictions.note(0))

    def _store(self, image: Any, features: Any, boxes: Any) -> FeatureStore | None:
        record, backbone = self.trained.record, self.trained.model.members[0].backbone
        if record.encoder is None:
            if image is not None or features is not None:
                raise InputError("this model was trained with --no-images, and takes the question alone")
            return None
        if (image is None) == (features is None):
            raise InputError("this model needs the question's image: give either --image or --features")
        if backbone.reads_pixels:
            if image is None:
                raise InputError(f"{record.settings.backbone} reads pixels, so give --image")
            return FeatureStore.in_memory([Regions(_KEY, np.zeros((1, 1)), path=str(image))], str(image))
        if image is not None:
            return FeatureStore.in_memory(list(self._encoder([Path(image)], [_KEY])), str(image))
        if backbone.reads_boxes and boxes is None:
            raise InputError(f"{record.settings.backbone} also needs the regions' boxes: give --boxes")
        array, where = (
            (features, "features")
            if isinstance(features, np.ndarray)
            else (read_regions(Path(features), _KEY).features, str(features))
        )
        return FeatureStore.in_memory([Regions(_KEY, array, boxes, (1, 1))], where, record.region_width)

    @cached_property
    def _encoder(self) -> Encoder:
        wanted = self.trained.record.encoder
        assert wanted is not None
        if wanted["kind"] != "model":
            raise InputError(
                f"this model was trained on {wanted['name']}, which cannot be made here from an image; give --features"
            )
        return Encoder.matching(wanted, self.trained.device)
