"""Runs a model over questions, without gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import SpooledTemporaryFile

import torch
from torch import Tensor
from tqdm import tqdm

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.data.feature_readers import feature_reader
from fastvqa.data.folder import MANIFEST
from fastvqa.data.groups import group_of, split_by_group
from fastvqa.data.question import Question, words_of
from fastvqa.data.sampling import sample_groups
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.device import reseed
from fastvqa.methods.model import VQAModel
from fastvqa.models.image_vectors import image_vectors
from fastvqa.reliability.encoded import EncodedQuestions, chunk_size
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector, phrases_of
from fastvqa.reliability.retrieval import RetrievalHead
from fastvqa.reliability.val_split import selection_first
from fastvqa.utils.distributed import all_gather_objects, rank, world_size
from fastvqa.utils.errors import InputError

Compute = Callable[[Tensor, Batch, list[Tensor]], Sequence[Tensor]]  # of rows, their batch and each member's features
Encode = Callable[[Batch], list[Tensor]]  # in the place of `VQAModel.encode`
_SUMMARISED = 8192  # training questions behind the summary of the pictures
_SAMPLED_FOR_KEYS = 16_384  # training questions behind the axes of the memory's keys
_SPOOLED_BYTES = 128 << 20  # of encoded questions in memory; more go to a temporary file


def collator_for(
    model: VQAModel,
    vocabulary: Vocabulary,
    questions: Sequence[Question],
    store: FeatureStore | None,
    kept_as: torch.dtype | None = None,
    reserve: int | None = None,
) -> Collator:
    """For one pass or, with `kept_as`, for many: then the images stay in memory if they fit beside `reserve` bytes."""
    backbone = model.backbone
    may_keep = kept_as and (backbone.has_fixed_pixels or not backbone.reads_pixels)
    reused, pixels = {q.image for q in questions if may_keep}, backbone.pixels if backbone.reads_pixels else None
    reader = feature_reader(store, pixels, model.device, reused, kept_as or torch.float32, reserve)
    collator = Collator(questions, vocabulary, backbone.tokenise, store, reader, model.device)
    return backbone.precompute(collator, lasting=bool(store and store.folder and (store.folder / MANIFEST).exists()))


def evaluation_batch_size(model: VQAModel) -> int:
    """Returns the number of questions in one pass of training, which are known to fit in memory."""
    return -(-model.settings.batch_size // model.settings.accumulate)


@torch.no_grad()
def encoded_batches(
    model: VQAModel, collator: Collator, shared: bool, encode: Encode | None = None
) -> Iterator[tuple[Tensor, Batch, list[Tensor]]]:
    """Rows, their batch and each member's features, in float32. If `shared`, processes take turns at the batches."""
    if any(module.training for module in model.modules()):  # setting them all is a tenth of one question's time
        model.eval()
    batches = collator.by_image(evaluation_batch_size(model))
    own = batches[rank() :: world_size()] if shared else batches
    hidden = True if rank() or len(own) < 2 else None  # None shows it on a terminal alone
    for rows in tqdm(own, unit=" batches", delay=5, leave=False, disable=hidden):
        batch = collator.batch(rows)
        yield torch.from_numpy(rows), batch, (encode or model.encode)(batch)


@torch.no_grad()
def map_batches(
    model: VQAModel, collator: Collator, compute: Compute, shared: bool = True, encode: Encode | None = None
) -> list[Tensor]:
    """The tensors that `compute` gives for each batch, joined in the order of the questions, on the CPU."""
    pieces = [
        (rows, *(tensor.cpu() for tensor in compute(rows, batch, features)))
        for rows, batch, features in encoded_batches(model, collator, shared, encode)
    ]
    if shared:
        pieces = [piece for process_pieces in all_gather_objects(pieces) for piece in process_pieces]
    rows, *results = (torch.cat(column) for column in zip(*pieces, strict=True))
    return [result[rows.argsort()] for result in results]


def knows_a_word(model: VQAModel, vocabulary: Vocabulary, questions: Sequence[Question]) -> Tensor:
    """Whether any word that the model reads of each question occurred in its training questions."""
    words, limit = set(vocabulary.words), getattr(model.settings, "max_words", None)
    return torch.tensor([not words.isdisjoint(words_of(q.text)[:limit]) for q in questions], device=model.device)


def distances_from(
    familiarity: OutOfDistributionDetector | None, questions: Sequence[Question]
) -> Callable[..., Tensor]:
    """For `map_batches`: how far a batch's pictures and wordings are from training's."""
    if familiarity is None:
        return lambda rows, batch, features: features[0].new_zeros(len(rows), 2)

    def distances(rows: Tensor, batch: Batch, features: list[Tensor]) -> Tensor:
        phrases = phrases_of([questions[row].text for row in rows.tolist()]).to(batch.words.device)
        return familiarity.distances(image_vectors(batch, features), phrases)

    return distances


def learn_familiarity(
    model: VQAModel, vocabulary: Vocabulary, train: Sequence[Question], store: FeatureStore | None
) -> OutOfDistributionDetector:
    """Most of training's clusters make the summary, and the others show how far from it a familiar input may lie."""

    def over(questions: Sequence[Question], compute: Callable[..., Tensor]) -> Tensor:
        collator = collator_for(model, vocabulary, questions, store)
        return map_batches(model, collator, lambda *batch: [compute(*batch)], shared=False)[0]

    most = _SUMMARISED // 8 if model.backbone.reads_pixels else _SUMMARISED
    apart, rest = split_by_group(train, 0.2, "familiarity")
    pictures = over(sample_groups(rest or apart, most), lambda _, batch, features: image_vectors(batch, features))
    reseed(model.settings.seed, model.device)
    min_groups = model.settings.min_word_groups
    familiarity = OutOfDistributionDetector.of(pictures.unique(dim=0), rest or apart, min_groups).to(model.device)
    apart = sample_groups(apart, most // 4)
    distances = over(apart, distances_from(familiarity, apart))
    familiarity.set_training_limits(distances.to(model.device), len(set(map(group_of, apart))), train, min_groups)
    return familiarity


def learn_memory(
    model: VQAModel, vocabulary: Vocabulary, train: Sequence[Question], store: FeatureStore
) -> RetrievalHead | None:
    """Fits a memory to all of `train`. Returns None if training diverged, which `encode_val` reports."""
    sampled, rest = split_by_group(train, min(1, _SAMPLED_FOR_KEYS / len(train)), "sample")
    collator = collator_for(model, vocabulary, sampled, store)
    asked, seen = map_batches(model, collator, lambda _, __, inputs: inputs, False, model.retrieval_inputs)
    if not (asked.isfinite().all() and seen.isfinite().all()):
        return None
    reseed(model.settings.seed, model.device)
    order = torch.randperm(len(sampled))
    memory = RetrievalHead.unfitted(asked[order], seen[order])
    keys = memory.key(asked, seen)
    target = collator.target[:, 0]
    memory.to(model.device)
    if rest:  # of which only the keys are held, since they are far narrower than the encodings
        collator = collator_for(model, vocabulary, rest, store)
        (more,) = map_batches(model, collator, lambda _, __, x: [memory.key(*x)], False, model.retrieval_inputs)
        keys = torch.cat([keys, more])
        target = torch.cat([target, collator.target[:, 0]])
    is_usable = (target >= 0) & keys.isfinite().all(1)
    if not is_usable.any():
        return None
    memory.fit(keys[is_usable], target[is_usable])
    return memory


@contextmanager
def encode_val(
    model: VQAModel,
    vocabulary: Vocabulary,
    questions: Sequence[Question],
    store: FeatureStore | None,
    scratch: Path | None = None,
    familiarity: OutOfDistributionDetector | None = None,
) -> Iterator[EncodedQuestions]:
    """`scratch` is the folder for the temporary file, which has no name and so cannot be left behind."""

    def encoded(part: Sequence[Question]) -> list[Tensor]:
        collator, distances = collator_for(model, vocabulary, part, store), distances_from(familiarity, part)
        return map_batches(model, collator, lambda *batch: [torch.cat(batch[2], 1), distances(*batch)], False)

    questions, size, pieces = selection_first(questions), max(1024, chunk_size(model)), []
    with SpooledTemporaryFile(_SPOOLED_BYTES, dir=str(scratch) if scratch else None) as file:
        for start in range(0, len(questions), size):
            features, distances = encoded(questions[start : start + size])
            if not features.isfinite().all():
                raise InputError("training diverged: the model's output on val is not finite. Try a lower --lr")
            file.write(features.float().numpy().data)
            pieces.append(distances.to(model.device))
        target, score = (labels.to(model.device) for labels in vocabulary.targets(questions))
        known, choices = knows_a_word(model, vocabulary, questions), vocabulary.choices(questions).to(model.device)
        distances = torch.cat(pieces)
        yield EncodedQuestions(
            model, vocabulary, questions, target, score, choices, known, distances, known, file, model.feature_widths
        )
