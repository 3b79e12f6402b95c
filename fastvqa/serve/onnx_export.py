"""Adds an ONNX graph to an exported model, and checks in ONNX Runtime that it answers as the run does.

This module needs the libraries of the `onnx` extra.
"""

import os
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch

from fastvqa.data.columns import ListColumn
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.sampling import sample_groups
from fastvqa.data.store import FeatureStore
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.predictions import Predictions
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve.model_images import open_encoder
from fastvqa.serve.onnx_graph import GRAPH, OUTPUTS, TOP, Graph
from fastvqa.utils.console import log, warn
from fastvqa.utils.errors import FileError, InputError, one_line
from fastvqa.vision.encoder import Encoder
from fastvqa.vision.encoding_loops import grid_boxes
from fastvqa.vision.images import ImageInput, open_image

TOLERANCE = 1e-3  # how far the graph's confidences and probabilities may be from the run's
_VAL_QUESTIONS = 16  # how many of val's questions are checked
_SYNTHETIC_REGION_COUNTS = {"0": 9, "1": 4, "2": 16}  # by the key of each synthetic image


class _Case(NamedTuple):
    """A batch of questions on which the graph is checked. Its fields are the arguments of `Graph.inputs`."""

    questions: Questions
    store: FeatureStore | None  # what the run reads of their images
    images: dict[str, ImageInput]  # the images themselves, by key, if the model reads or encodes them

    def first(self, count: int) -> "_Case":
        return self._replace(questions=self.questions[:count])


class _Expected(NamedTuple):
    """What the run itself gives for a case."""

    predictions: Predictions
    log_probabilities: torch.Tensor  # [questions, answers]


def add_onnx(exported: RunFolder, trained: TrainedModel) -> None:
    """Write the graph of an exported model into its folder, and refuse it unless it answers as the run does.

    Args:
        exported: The exported model.
        trained: The run that it came from.
    """
    log("  answering questions with the run, to check the graph against")
    encoder = open_encoder(trained, precision="fp32") if trained.needs_encoder else None
    synthetic = _synthetic_case(trained, encoder)
    real = _val_case(trained, encoder)
    del encoder  # the graph loads its own
    example = synthetic.first(3)  # traced at one batch size and checked at others, to show that the size is not fixed
    cases = [synthetic, synthetic.first(1)]
    if real:
        cases.append(real)
    expected = [_expected(trained, case) for case in cases]
    settings = trained.config.settings
    refusal = f"ONNX cannot take {settings.method} on {settings.backbone}, so export it without --onnx"
    found = _write_and_run(exported, example, cases, refusal)
    for outputs, wanted in zip(found, expected, strict=True):
        fault = _difference(wanted, outputs)
        if fault:
            raise InputError(f"{refusal}: the graph {fault}")
    if real:
        log(f"the graph agrees with the run on {len(real.questions)} of val's questions, and on synthetic ones")
    else:
        warn("the graph agrees with the run on synthetic questions alone, since val or its images are not at hand")


def _expected(trained: TrainedModel, case: _Case) -> _Expected:
    predictions = trained.predict(case.questions, case.store, top=TOP)
    return _Expected(predictions, trained.distribution(case.questions, case.store))


def _write_and_run(
    exported: RunFolder, example: _Case, cases: list[_Case], refusal: str
) -> list[dict[str, np.ndarray]]:
    """Trace the model on `example`, write its graph, and return ONNX Runtime's outputs for each case, by name.

    If either library fails, the message starts with `refusal`.
    """
    graph = Graph(TrainedModel.load(exported, torch.device("cpu")))
    feeds = []
    for case in cases:
        feeds.append({name: tensor.numpy() for name, tensor in graph.inputs(*case).items()})
    try:
        log("  tracing the model")
        graph.write(exported.path, graph.inputs(*example))
        del graph  # ONNX Runtime loads the weights again
        log("  running the graph in ONNX Runtime")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # print only fatal errors, since the others are also raised
        session = onnxruntime.InferenceSession(exported.path / GRAPH, options)
        return [dict(zip(OUTPUTS, session.run(None, feed), strict=True)) for feed in feeds]
    except OSError as error:
        cause = error.strerror or f"its weights could not be written, as on a full disk ({error})"  # NumPy has no errno
        raise FileError(error.errno, cause, str(exported.path / GRAPH)) from error
    except MemoryError:
        raise
    except Exception as error:  # neither library has one class for all of its errors
        raise InputError(f"{refusal}: {one_line(error.__cause__ or error)}") from error


def _difference(expected: _Expected, outputs: dict[str, np.ndarray]) -> str | None:
    """Describe what is wrong with the graph's outputs, or return None if they agree with the run's."""
    predictions, log_probabilities = expected
    # Either of two answers that tie may come first, so the graph's answer need only be nearly as likely as the best.
    answers = outputs["answers"][:, 0]
    shortfall = log_probabilities.amax(1) - log_probabilities[np.arange(len(answers)), answers]
    if not (shortfall <= TOLERANCE).all():
        return "gives other answers than the run"
    if (outputs["familiar"] != predictions.familiar).any():
        return "finds other inputs out-of-distribution than the run does"
    top = predictions.probabilities.shape[1]
    gaps = [
        outputs["confidence"] - predictions.confidence,
        outputs["risk_score"] - predictions.risk_score,
        outputs["probabilities"][:, :top] - predictions.probabilities,
    ]
    worst = np.max([np.abs(gap).max() for gap in gaps])
    if worst <= TOLERANCE:  # false for NaN
        return None
    return f"has a confidence that is {worst:.2g} from the run's"


def _case_of_images(questions: Questions, images: dict[str, ImageInput], encoder: Encoder | None) -> _Case:
    """Return a case whose images go through `encoder` or, without one, to a backbone that reads pixels."""
    if encoder is None:
        return _Case(questions, FeatureStore.from_images(images, open_image), images)
    regions = list(encoder(list(images.values()), list(images)))
    return _Case(questions, FeatureStore.in_memory(regions, "images"), images)


def _synthetic_case(trained: TrainedModel, encoder: Encoder | None) -> _Case:
    """Return questions of many lengths, with known and unknown words, about images of noise."""
    random = np.random.RandomState(0)
    vocabulary = trained.vocabulary
    texts = [" ".join(random.choice(vocabulary.words, length)) for length in (1, 7, 4, 20)]
    texts.append("qzx xzq")
    image_keys = ["0", "1", "0", "1", "2"]
    rows = [Question(row, image_keys[row], text) for row, text in enumerate(texts)]
    if trained.fitted.had_choices:
        rows[1] = rows[1]._replace(choices=(*vocabulary.answers[:2], "qzx"))
    questions = Questions.of(rows)
    if trained.takes_images:
        images: dict[str, ImageInput] = {
            key: random.randint(256, size=(60, 80, 3), dtype=np.uint8) for key in _SYNTHETIC_REGION_COUNTS
        }
        return _case_of_images(questions, images, encoder)
    width = trained.config.region_width
    if not width:  # trained with --no-images
        return _Case(questions, None, {})
    regions = [
        Regions(key, random.randn(count, width), grid_boxes(count), (1, 1))
        for key, count in _SYNTHETIC_REGION_COUNTS.items()
    ]
    return _Case(questions, FeatureStore.in_memory(regions, "features"), {})


def _val_case(trained: TrainedModel, encoder: Encoder | None) -> _Case | None:
    """Return a few of val's questions, or None if the data or its image files are no longer at hand."""
    with suppress(InputError):
        evaluator = Evaluator(trained)
        val = evaluator.split(trained.config.calibration_split)
        questions = sample_groups(val, _VAL_QUESTIONS)[:_VAL_QUESTIONS]
        if not trained.fitted.had_choices:  # then the graph has no input for them
            questions = questions.replace(choices=ListColumn.of([()] * len(questions)))
        store = evaluator.store
        if store is None or not trained.takes_images:
            return _Case(questions, store, {})
        paths = {key: store.entries[store.rows[key]].path or "" for key in questions.image.distinct()}
        if all(os.path.isfile(path) for path in paths.values()):
            return _case_of_images(questions, dict(paths), encoder)
    return None
