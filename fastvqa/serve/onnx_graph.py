"""The whole way from pixels and word numbers to an answer, for torch.onnx. docs/exporting.md describes the graph."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import NO_LABEL, Batch
from fastvqa.data.collator import Collator
from fastvqa.data.feature_readers import feature_reader
from fastvqa.data.question import Question, plain_word_pattern
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import NO_CHOICE
from fastvqa.models.base import UNKNOWN_WORD, Backbone
from fastvqa.models.image_vectors import describe_pictures
from fastvqa.reliability.out_of_distribution import phrases_of
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve.onnx_operators import OPSET, TRANSLATIONS, replace_recurrent_layers
from fastvqa.serve.predictor import open_encoder
from fastvqa.utils.files import write_json
from fastvqa.vision.encoder import grid_boxes
from fastvqa.vision.images import ImageInput
from fastvqa.vision.transformers_model import TransformersModel

GRAPH, SETTINGS = "model.onnx", "onnx.json"
OUTPUTS = ("answers", "probabilities", "confidence", "familiar", "risk_score")
TOP = 5
_AXES = {  # the names of each input's axes that may have any length
    "words": ("questions", "words"),
    "phrases": ("questions", "phrases"),
    "tokens": ("questions", "tokens"),
    "choices": ("questions", "choices"),
    "image": ("questions",),
    "pixels": ("pictures",),
    "regions": ("pictures", "regions"),
    "boxes": ("pictures", "regions"),
    "counts": ("pictures",),
}


class Graph(nn.Module):
    """It takes `trained` for its own, and changes it. The encoder is in float32, whatever the run's precision."""

    def __init__(self, trained: TrainedModel) -> None:
        super().__init__()
        with fk.backend("reference"):
            encoder = open_encoder(trained, precision="fp32") if trained.needs_encoder else None
        self.trained, self.scorer, self.encoder = trained, trained.scorer, encoder
        self.backbone = trained.model.backbone
        # torch.onnx takes only the parameters of submodules, and the encoder is no module.
        self.tower = encoder.model.model if encoder and isinstance(encoder.model, TransformersModel) else None

    def inputs(
        self, questions: Sequence[Question], store: FeatureStore | None, pictures: Mapping[str, ImageInput]
    ) -> dict[str, Tensor]:
        """What this model's graph takes, for questions about the images of `store`, which came from `pictures`."""
        trained, backbone, texts = self.trained, self.backbone, [q.text for q in questions]
        reader = feature_reader(store, backbone.pixels if backbone.reads_pixels else None, trained.model.device)
        collator = Collator(questions, trained.vocabulary, backbone.tokenise, store, reader, trained.model.device)
        batch = collator.batch(np.arange(len(questions)))
        inputs = {"words": Backbone.tokenise(backbone, texts), "phrases": phrases_of(texts)}
        if type(backbone).tokenise is not Backbone.tokenise:
            inputs["tokens"] = batch.words
        if trained.fitted.had_choices:
            inputs["choices"] = nn.functional.pad(trained.vocabulary.choices(questions), (0, 1), value=NO_CHOICE)
        if store is None:
            return inputs
        if self.encoder:
            squares = [self.encoder.decode(pictures[store.entries[row].key])[0] for row in np.unique(collator.image)]
            return inputs | {"image": batch.image, "pixels": torch.from_numpy(np.stack(squares))}
        if backbone.reads_pixels:
            return inputs | {"image": batch.image, "pixels": batch.regions}
        return inputs | {name: getattr(batch, name) for name in ("image", "regions", "boxes", "counts")}

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        words, familiarity = inputs["words"], self.scorer.familiarity
        first = torch.zeros_like(words[:, :1])
        unlabelled = {"group": first[:, 0], "target": first + NO_LABEL, "score": first.float()}
        batch = Batch(
            inputs.get("tokens", words), inputs.get("image", first[:, 0]), *self._images(inputs), **unlabelled
        )
        batch = self.backbone.precomputed(batch)
        features = self.scorer.model.encode(batch)
        distances = first.expand(-1, 2).float()
        if familiarity:
            distances = familiarity.distances(describe_pictures(batch, features), inputs["phrases"])
        known = (words > UNKNOWN_WORD).any(1)
        scores = self.scorer(features, known, distances, inputs.get("choices", first[:, :0]), top=TOP)
        return (
            scores.classes,
            scores.probabilities,
            scores.confidence,
            known & scores.in_distribution.all(1),
            scores.risk_score,
        )

    def _images(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The batch's regions, boxes and counts."""
        if "regions" in inputs:
            return inputs["regions"].half().float(), inputs["boxes"], inputs["counts"]  # as they are stored
        pixels = inputs.get("pixels", torch.empty(1, 0, 0))
        if not self.encoder:
            return pixels, torch.empty(pixels.shape[0], 0, 4), torch.zeros(pixels.shape[0], dtype=torch.int64)
        regions = self.encoder.features(pixels).half().float()
        pictures, count, _ = regions.shape
        return (
            regions,
            torch.from_numpy(grid_boxes(count)).float().expand(pictures, -1, -1),
            torch.full((pictures,), count),
        )

    def write(self, folder: Path, example: dict[str, Tensor]) -> None:
        """No axis of `example` that may have any length is shorter than 2, or torch would fix it."""
        replace_recurrent_layers(self)
        axes = {name: dict(enumerate(_AXES[name])) for name in example}
        with fk.backend("reference"), _silence():
            program = torch.onnx.export(
                self.eval(),
                kwargs={"inputs": example},
                input_names=list(example),
                output_names=OUTPUTS,
                dynamic_shapes={"inputs": axes},
                custom_translation_table=TRANSLATIONS,
                opset_version=OPSET,
                verbose=False,
            )
        assert program is not None
        ClearMetadataAndDocStringPass()(program.model)  # each node says in which file of this machine it was made
        program.save(folder / GRAPH, external_data=True)
        write_json(folder / SETTINGS, self._settings())

    def _settings(self) -> dict[str, Any]:
        """All that a program needs besides the graph and vocabulary.json."""
        trained, encoder = self.trained, self.encoder
        levels = trained.fitted.risk.levels if trained.fitted.risk else ()
        settings = {"word_pattern": plain_word_pattern(), "max_words": trained.config.settings.max_words}
        if encoder:
            settings |= {name: encoder.config.preprocessing[name] for name in ("side", "resample")}
            settings["draft_side"] = encoder.draft_side
        return settings | {"thresholds": [[risk, threshold] for risk, threshold, _ in levels]}


@contextmanager
def _silence() -> Iterator[None]:
    """torch.onnx reports each optional library that it lacks, and prints the whole of a graph that fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
