"""Adds the ONNX graph to an exported model, and holds it to the run's own answers. It needs ONNX's libraries."""

import os
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch

from fastvqa.data.question import Question
from fastvqa.data.regions import Regions
from fastvqa.data.sampling import sample_groups
from fastvqa.data.store import FeatureStore
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.predictions import Predictions
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve.onnx_graph import GRAPH, TOP, Graph
from fastvqa.serve.predictor import open_encoder
from fastvqa.utils.console import log
from fastvqa.utils.errors import FileError, InputError, one_line
from fastvqa.vision.encoder import Encoder, grid_boxes
from fastvqa.vision.images import ImageInput, open_image

TOLERANCE = 1e-3  # of a confidence or a probability
_CHECKED = 16  # questions of val
_REGIONS = {"0": 9, "1": 4, "2": 16}  # of each synthetic picture


class _Case(NamedTuple):
    questions: list[Question]
    store: FeatureStore | None
    pictures: dict[str, ImageInput]  # from which the store's features came, if the model has an encoder


def add_onnx(exported: RunFolder, run: TrainedModel) -> None:
    """`run` is the one that `exported` came from."""
    encoder = open_encoder(run, precision="fp32") if run.needs_encoder else None
    synthetic, real = _synthetic_case(run, encoder), _val_case(run, encoder)
    cases = [synthetic, synthetic._replace(questions=synthetic.questions[:1]), *([real] if real else [])]
    expected = [
        (run.predict(questions, store, top=TOP), run.distribution(questions, store)) for questions, store, _ in cases
    ]
    del encoder
    settings, graph = run.config.settings, Graph(TrainedModel.load(exported, torch.device("cpu")))
    refusal = f"ONNX cannot take {settings.method} on {settings.backbone}, so export it without --onnx"
    feeds = [{name: tensor.numpy() for name, tensor in graph.inputs(*case).items()} for case in cases]
    try:
        graph.write(exported.path, graph.inputs(*synthetic._replace(questions=synthetic.questions[:3])))
        del graph
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are also raised
        session = onnxruntime.InferenceSession(exported.path / GRAPH, options)
        found = [session.run(None, feed) for feed in feeds]
    except OSError as error:
        cause = error.strerror or f"its weights could not be written, as on a full disk ({error})"  # NumPy has no errno
        raise FileError(error.errno, cause, str(exported.path / GRAPH)) from error
    except MemoryError:
        raise
    except Exception as error:  # neither library has one class for all of its errors
        raise InputError(f"{refusal}: {one_line(error.__cause__ or error)}") from error
    for outputs, wanted in zip(found, expected, strict=True):
        if fault := _difference(*wanted, *outputs):
            raise InputError(f"{refusal}: the graph {fault}")
    if real:
        log(f"the graph agrees with the run on {len(real.questions)} of val's questions, and on synthetic ones")
    else:
        log("the graph agrees with the run on synthetic questions alone, since val or its pictures are not at hand")


def _difference(
    run: Predictions,
    log_p: torch.Tensor,
    answers: np.ndarray,
    probabilities: np.ndarray,
    confidence: np.ndarray,
    familiar: np.ndarray,
    risk_score: np.ndarray,
) -> str:
    """What is wrong with the graph's outputs; empty if nothing is. Either of two answers that tie may lead."""
    if not (log_p.amax(1) - log_p[np.arange(len(answers)), answers[:, 0]] <= TOLERANCE).all():
        return "gives other answers than the run"
    if (familiar != run.familiar).any():
        return "finds other inputs familiar than the run does"
    top = run.probabilities.shape[1]
    gaps = confidence - run.confidence, risk_score - run.risk_score, probabilities[:, :top] - run.probabilities
    worst = np.max([np.abs(gap).max() for gap in gaps])
    return "" if worst <= TOLERANCE else f"has a confidence that is {worst:.2g} from the run's"


def _case(questions: list[Question], pictures: dict[str, ImageInput], encoder: Encoder | None) -> _Case:
    if encoder is None:
        return _Case(questions, FeatureStore.from_images(pictures, open_image), pictures)
    regions = list(encoder(list(pictures.values()), list(pictures)))
    return _Case(questions, FeatureStore.in_memory(regions, "pictures"), pictures)


def _synthetic_case(run: TrainedModel, encoder: Encoder | None) -> _Case:
    """Questions of one word and more, known and unknown, about noise."""
    random, vocabulary, width = np.random.RandomState(0), run.vocabulary, run.config.region_width
    texts = [" ".join(random.choice(vocabulary.words, count)) for count in (1, 7, 4, 20)] + ["qzx xzq"]
    choices = (*vocabulary.answers[:2], "qzx") if run.fitted.had_choices else ()
    images = "0", "1", "0", "1", "2"
    questions = [
        Question(row, images[row], text, choices=choices if row == 1 else ()) for row, text in enumerate(texts)
    ]
    if encoder or run.model.backbone.reads_pixels:
        noise: dict[str, ImageInput] = {key: random.randint(256, size=(60, 80, 3), dtype=np.uint8) for key in _REGIONS}
        return _case(questions, noise, encoder)
    regions = [Regions(key, random.randn(count, width), grid_boxes(count), (1, 1)) for key, count in _REGIONS.items()]
    return _Case(questions, FeatureStore.in_memory(regions, "features") if width else None, {})


def _val_case(run: TrainedModel, encoder: Encoder | None) -> _Case | None:
    """None if the data or its pictures are not at hand."""
    with suppress(InputError):
        opened = Evaluator(run)
        questions, store = sample_groups(opened.split(run.config.calibration_split), _CHECKED)[:_CHECKED], opened.store
        if not run.fitted.had_choices:
            questions = [q._replace(choices=()) for q in questions]
        if store is None or not (encoder or run.model.backbone.reads_pixels):
            return _Case(questions, store, {})
        paths = {q.image: store.entries[store.rows[q.image]].path or "" for q in questions}
        if all(map(os.path.isfile, paths.values())):
            return _case(questions, dict(paths), encoder)
    return None
