"""Runs a model over questions in batches, without gradients.

A collator turns questions into batches of tensors. A store holds the features of their images, and is None for a model
that sees no images.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.data.columns import ListColumn
from fastvqa.data.feature_readers import feature_reader
from fastvqa.data.folder import MANIFEST
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.model import VQAModel
from fastvqa.models.image_vectors import image_vectors
from fastvqa.reliability.out_of_distribution import Measures, OutOfDistributionDetector
from fastvqa.utils.distributed import all_gather_objects, rank, world_size

Encode = Callable[[Batch], list[Tensor]]


class EncodedBatch(NamedTuple):
    """A batch of B questions that has been through the backbone."""

    rows: Tensor  # [B]: each question's place among the collator's questions
    inputs: Batch
    features: list[Tensor]  # in float32, as `VQAModel.encode` gives them: each member's, then any for retrieval


def collator_for(
    model: VQAModel,
    vocabulary: Vocabulary,
    questions: Questions,
    store: FeatureStore | None,
    kept_as: torch.dtype | None = None,
    reserve: int | None = None,
) -> Collator:
    """Return a collator that makes batches of `questions` for `model`, on its device.

    Args:
        model: Its backbone decides how questions are tokenised, and whether images are read as features or pixels.
        vocabulary: The model's words and answers.
        questions: The questions to batch.
        store: Their images.
        kept_as: For many passes over the questions: the type in which to keep their images in memory, if they fit.
            None reads the images as they are needed, for a single pass.
        reserve: The bytes that kept images must leave free on a GPU.
    """
    backbone = model.backbone
    pixels = backbone.pixels if backbone.reads_pixels else None
    inputs_never_change = backbone.has_fixed_pixels or not backbone.reads_pixels
    images_to_keep: set[str] = set()
    if kept_as is not None and inputs_never_change:
        images_to_keep = set(questions.image.distinct())
    reader = feature_reader(store, pixels, model.device, images_to_keep, kept_as or torch.float32, reserve)
    collator = Collator(questions, vocabulary, backbone.tokenise_questions, store, reader, model.device)
    # A frozen backbone's outputs are worth caching on disk only for prepared data, which will be used again.
    is_prepared_data = bool(store and store.folder and (store.folder / MANIFEST).exists())
    return backbone.precompute(collator, lasting=is_prepared_data)


def evaluation_batch_size(model: VQAModel) -> int:
    """Return the number of questions in one forward pass of training, which are known to fit in memory."""
    return math.ceil(model.settings.batch_size / model.settings.accumulate)


@torch.no_grad()
def encoded_batches(
    model: VQAModel, collator: Collator, *, shared: bool, encode: Encode | None = None
) -> Iterator[EncodedBatch]:
    """Put `model` in evaluation mode, and yield the collator's questions as encoded batches, ordered by image.

    With `shared`, the processes take turns at the batches, and this one yields only its own. `encode` is called in
    place of `model.encode`.
    """
    if any(module.training for module in model.modules()):  # `eval` alone would take a tenth of one question's time
        model.eval()
    encode = encode or model.encode
    batches = collator.by_image(evaluation_batch_size(model))
    if shared:
        batches = batches[rank() :: world_size()]
    may_show_progress = rank() == 0 and len(batches) > 1
    disable = None if may_show_progress else True  # with None, tqdm shows the bar only on a terminal
    for rows in tqdm(batches, unit=" batches", delay=5, leave=False, disable=disable):
        inputs = collator.batch(rows)
        yield EncodedBatch(torch.from_numpy(rows), inputs, encode(inputs))


@torch.no_grad()
def map_batches(
    model: VQAModel,
    collator: Collator,
    compute: Callable[[EncodedBatch], Sequence[Tensor]],
    *,
    shared: bool = True,
    encode: Encode | None = None,
) -> list[Tensor]:
    """Call `compute` on every batch, and return each of its results for all the questions, in their order, on the CPU.

    Every tensor that `compute` returns has a row for each question of the batch. With `shared`, all processes must make
    this call: they divide the work, and each gets the whole result. `encode` is called in place of `model.encode`.
    """
    pieces = []  # for each batch: its rows, and then its results
    for batch in encoded_batches(model, collator, shared=shared, encode=encode):
        pieces.append([batch.rows, *(result.cpu() for result in compute(batch))])
    if shared:
        pieces = [piece for process_pieces in all_gather_objects(pieces) for piece in process_pieces]
    rows, *results = (torch.cat(column) for column in zip(*pieces, strict=True))
    question_order = rows.argsort()
    return [result[question_order] for result in results]


def has_known_word(model: VQAModel, vocabulary: Vocabulary, questions: Questions) -> Tensor:
    """Return whether each question [N] has a word of the vocabulary, in as much of it as the model reads."""
    words = _as_read(model, questions.words)
    known_counts = words.count_where(words.items.array(vocabulary.has_word, bool))
    return torch.from_numpy(known_counts > 0).to(model.device)


def distances_from_training(
    detector: OutOfDistributionDetector | None, model: VQAModel, vocabulary: Vocabulary, questions: Questions
) -> Callable[[EncodedBatch], Measures]:
    """Return a function that measures a batch of these questions against the training data.

    Without a detector, every distance is 0.
    """
    if detector is None:
        return lambda batch: Measures.without_detector(batch.features[0])
    words = questions.one_for_each_text().words
    read_words = _as_read(model, words)
    unknown_counts = read_words.count_where(~read_words.items.array(vocabulary.has_word, bool))
    by_text = detector.encode_texts(words, torch.from_numpy(unknown_counts > 0).to(model.device))
    text_of_row = torch.from_numpy(questions.text.compact().codes).long()

    def measure(batch: EncodedBatch) -> Measures:
        return detector.measure(image_vectors(batch.inputs, batch.features), by_text.take(text_of_row[batch.rows]))

    return measure


def _as_read(model: VQAModel, words: ListColumn[str]) -> ListColumn[str]:
    """Return as many of each question's words as the model reads."""
    return words.truncate(getattr(model.settings, "max_words", None))
