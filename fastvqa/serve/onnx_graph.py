"""One module for torch.onnx that holds the whole way from pixels and word ids to a calibrated answer.

The graph takes B questions about U images, and computes in float32. Integers are int64. The constants that are named
here are in `onnx.json`.

To get a question's words, put it in Unicode's `normal_form`, fold its case, read `’` as `'`, and take the matches of
`word_pattern`. Replace any that is in `typos`, join them by spaces, apply each pattern and replacement of `rewrites` in
turn, and split again. There must be at least one word.

The inputs are:

- `words` [B, T]: the first `max_words` words, each as its place in `vocabulary.json` plus 2, or 1 if it is not there. 0
  pads.
- `phrases` [B, P]: the distinct CRC-32s, in UTF-8, of all words and of each two neighbours joined by a space. An empty
  word stands before the first and after the last. −1 pads.
- `sentence_tokens` [B, S], for a model with a text encoder: the ids that the file `tokenizer` gives to all words,
  joined by spaces and followed by `ending`. −1 pads.
- `tokens` [B, T], for a backbone with its own tokenizer: that tokenizer's ids plus 1. 0 pads.
- `choices` [B, K], if val had choices: each distinct choice's place among the answers, or −2 if it is not there. Case
  and spacing do not change the place, nor does what VQA's normalisation removes if `vocabulary.json` says `official`.
  −1 pads, and a row of it is an open question. Of choices with the same number the first leads, so shuffle them.
- `image` [B]: each question's row among the images. A model without images takes neither this nor the following.
- `pixels` [U, side, side, 3]: RGB bytes, upright and on white, resized to `side` with Pillow's filter `resample`. Open
  a JPEG file with `Image.draft` at `draft_side`, unless that is null. A backbone that reads pixels takes the floats of
  its own `pixels` method instead.
- `regions` [U, K, D], `boxes` [U, K, 4] and `counts` [U], in the place of `pixels` for imported features. They are zero
  past each image's count, and boxes are fractions of the image's sides.

The outputs are:

- `answers` and `probabilities` [B, 5]: the best answers' places in `vocabulary.json`, and their chances in float64.
  With C answers there, C + k is the question's choice k. −1 fills up, and a model with few answers has fewer columns.
- `confidence` and `familiar` [B]: as in `Answer`.
- `risk_score` [B]: for a risk R, take the last pair in `thresholds` whose risk is at most R. Answer only if the score
  is at least that pair's threshold. If there is no such pair, abstain.

Implementation:

This module needs the libraries of the `onnx` extra.
"""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping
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
from fastvqa.data.question import NORMAL_FORM, plain_word_pattern
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import NO_CHOICE
from fastvqa.models.base import UNKNOWN_WORD, Backbone
from fastvqa.models.image_vectors import image_vectors
from fastvqa.models.text_encoder import ENDING, SAVED_FOLDER, TOKENIZER
from fastvqa.models.updn import UpDn
from fastvqa.reliability.out_of_distribution import Measures, is_in_distribution
from fastvqa.reliability.phrases import phrase_table
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve.model_images import open_encoder
from fastvqa.serve.onnx_operators import OPSET, TRANSLATIONS, replace_recurrent_layers
from fastvqa.utils.files import write_json
from fastvqa.vision.encoding_loops import grid_boxes
from fastvqa.vision.images import ImageInput
from fastvqa.vision.transformers_model import TransformersModel

GRAPH = "model.onnx"
SETTINGS = "onnx.json"
OUTPUTS = ("answers", "probabilities", "confidence", "familiar", "risk_score")
TOP = 5  # how many answers the graph lists for each question
# For each input, the names of its leading axes, which may have any length. They are stored in the graph.
_DYNAMIC_AXES = {
    "words": ("questions", "words"),
    "phrases": ("questions", "phrases"),
    "tokens": ("questions", "tokens"),
    "sentence_tokens": ("questions", "sentence_tokens"),
    "choices": ("questions", "choices"),
    "image": ("questions",),
    "pixels": ("pictures",),
    "regions": ("pictures", "regions"),
    "boxes": ("pictures", "regions"),
    "counts": ("pictures",),
}


class Graph(nn.Module):
    """A trained model with its image encoder, in the form that torch.onnx can trace.

    Writing it replaces layers of `trained`, which must not be used afterwards. The encoder runs in float32, whatever
    precision made the training features.
    """

    def __init__(self, trained: TrainedModel) -> None:
        super().__init__()
        self.trained = trained
        self.scorer = trained.scorer
        self.backbone = trained.model.backbone
        with fk.backend("reference"):
            self.encoder = open_encoder(trained, precision="fp32") if trained.needs_encoder else None
        if self.encoder and isinstance(self.encoder.model, TransformersModel):
            # torch.onnx takes only the parameters of submodules, and the encoder is no module.
            self.tower = self.encoder.model.model
        self.text_encoder = self.backbone.text_encoder if isinstance(self.backbone, UpDn) else None
        self.sentence_model = self.text_encoder.module() if self.text_encoder else None

    def inputs(
        self, questions: Questions, store: FeatureStore | None, images: Mapping[str, ImageInput]
    ) -> dict[str, Tensor]:
        """Return the graph's inputs for some questions, by name. Which inputs there are depends on the model.

        Args:
            questions: The questions, each with the key of its image.
            store: What the model itself reads of the images, or None if it was trained without them.
            images: The images by key. Only a model with an encoder needs them.
        """
        trained = self.trained
        questions = trained.respelled(questions)
        backbone = self.backbone
        device = trained.model.device
        reader = feature_reader(store, backbone.pixels if backbone.reads_pixels else None, device)
        collator = Collator(questions, trained.vocabulary, backbone.tokenise_questions, store, reader, device)
        batch = collator.batch(np.arange(len(questions)))
        inputs = {"words": backbone.word_ids(questions.words), "phrases": phrase_table(questions.words)}
        has_own_tokenizer = type(backbone).tokenise is not Backbone.tokenise
        if has_own_tokenizer:
            inputs["tokens"] = batch.words
        if self.text_encoder:
            inputs["sentence_tokens"] = self.text_encoder.tokens(questions)
        if trained.fitted.had_choices:
            choices = trained.vocabulary.choices(questions)
            inputs["choices"] = nn.functional.pad(choices, (0, 1), value=NO_CHOICE)  # so that no axis is empty
        if store is None:
            return inputs
        inputs["image"] = batch.image
        if self.encoder:
            keys = [store.entries[row].key for row in np.unique(collator.image)]
            squares = [self.encoder.decode(images[key])[0] for key in keys]
            inputs["pixels"] = torch.from_numpy(np.stack(squares))
        elif backbone.reads_pixels:
            inputs["pixels"] = batch.regions
        else:
            inputs |= {"regions": batch.regions, "boxes": batch.boxes, "counts": batch.counts}
        return inputs

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the tensors that `OUTPUTS` names, each with a row for each question."""
        words = inputs["words"]
        # Whatever the model does not take is made from these zeros, so that it follows the number of questions.
        zeros = torch.zeros_like(words[:, :1])
        regions, boxes, counts = self._image_tensors(inputs)
        batch = Batch(
            words=inputs.get("tokens", words),
            image=inputs.get("image", zeros[:, 0]),
            regions=regions,
            boxes=boxes,
            counts=counts,
            group=zeros[:, 0],
            target=zeros + NO_LABEL,
            score=zeros.float(),
        )
        if self.sentence_model:
            batch = batch._replace(sentence=self.sentence_model(inputs["sentence_tokens"]))
        batch = self.backbone.precomputed(batch)
        features = self.scorer.model.encode(batch)
        detector = self.scorer.familiarity
        if detector:
            wordings = detector.encode_wordings(inputs["phrases"], has_unknown_word=(words == UNKNOWN_WORD).any(1))
            measures = detector.measure(image_vectors(batch, features), wordings)
        else:
            measures = Measures.without_detector(features[0])
        has_known_word = (words > UNKNOWN_WORD).any(1)
        choices = inputs.get("choices", zeros[:, :0])
        scores = self.scorer(features, has_known_word, measures.distances, choices, top=TOP)
        is_familiar = has_known_word & is_in_distribution(scores.within_limits)
        return scores.classes, scores.probabilities, scores.confidence, is_familiar, scores.risk_score

    def _image_tensors(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return a `Batch`'s regions, boxes and counts. Features are rounded to float16, as prepared data has them."""
        if "regions" in inputs:
            return inputs["regions"].half().float(), inputs["boxes"], inputs["counts"]
        if self.encoder:
            regions = self.encoder.features(inputs["pixels"]).half().float()
            image_count, region_count, _ = regions.shape
            boxes = torch.from_numpy(grid_boxes(region_count)).float().expand(image_count, -1, -1)
            return regions, boxes, torch.full((image_count,), region_count)
        # The backbone reads the pixels themselves, or no image at all. Either way there are no regions.
        pixels = inputs.get("pixels", torch.empty(1, 0, 0))
        image_count = pixels.shape[0]
        return pixels, torch.empty(image_count, 0, 4), torch.zeros(image_count, dtype=torch.int64)

    def write(self, folder: Path, example: dict[str, Tensor]) -> None:
        """Trace the model on `example`, and write the graph and its settings into `folder`.

        Each dynamic axis of `example` must have a length of at least 2, or torch would fix that length in the graph.
        """
        replace_recurrent_layers(self)
        axes = {name: dict(enumerate(_DYNAMIC_AXES[name])) for name in example}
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
        """Return all that a program needs, besides vocabulary.json, to make the graph's inputs and read its outputs."""
        trained = self.trained
        settings: dict[str, Any] = {"normal_form": NORMAL_FORM, "word_pattern": plain_word_pattern()}
        respeller = trained.respeller
        settings["typos"] = respeller.typos() if respeller else {}
        settings["rewrites"] = respeller.rewrites if respeller else []
        settings["max_words"] = trained.config.settings.max_words
        if self.text_encoder:
            settings["tokenizer"] = f"backbone/{SAVED_FOLDER}/{TOKENIZER}"
            settings["ending"] = ENDING
        if self.encoder:
            preprocessing = self.encoder.config.preprocessing
            settings["side"] = preprocessing["side"]
            settings["resample"] = preprocessing["resample"]
            settings["draft_side"] = self.encoder.draft_side
        levels = trained.fitted.risk.levels if trained.fitted.risk else ()
        settings["thresholds"] = [[risk, threshold] for risk, threshold, _ in levels]
        return settings


@contextmanager
def _silence() -> Iterator[None]:
    """Silence torch.onnx, which reports each optional library that it lacks and prints the whole of a failed graph."""
    disabled_before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_before)
