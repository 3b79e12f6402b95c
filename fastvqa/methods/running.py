"""Runs a model over questions, without gradients."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.data.question import Question
from fastvqa.data.sources import feature_reader
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.ensemble import VQAModel
from fastvqa.metrics import Outcomes
from fastvqa.utils.distributed import collect, rank, world_size


def one_pass_collator(
    model: VQAModel, vocabulary: Vocabulary, questions: Sequence[Question], store: FeatureStore | None
) -> Collator:
    """One pass needs each image once, so nothing of the store is kept in memory."""
    backbone, device = model.members[0].backbone, model.counts.device
    pixels = backbone.pixels if backbone.reads_pixels else None
    reader = feature_reader(store, pixels, device)
    collator = Collator(questions, vocabulary, backbone.tokenise, store, reader, device)
    return backbone.precompute(collator, lasting=bool(store and store.folder))


@torch.no_grad()
def encoded_batches(model: VQAModel, collator: Collator, shared: bool) -> Iterator[tuple[Tensor, Batch, list[Tensor]]]:
    """Rows, their batch and each member's features, in float32. If `shared`, processes take turns at the batches."""
    model.eval()
    batches = collator.by_image(-(-model.settings.batch_size // model.settings.accumulate))
    for rows in batches[rank() :: world_size()] if shared else batches:
        batch = collator.batch(rows)
        yield torch.from_numpy(rows), batch, model.encode(batch)


@torch.no_grad()
def over_questions(
    model: VQAModel, collator: Collator, compute: Callable[[Batch, list[Tensor]], Sequence[Tensor]], shared: bool = True
) -> list[Tensor]:
    """The tensors that `compute` gives for each batch, joined in the order of the questions, on the CPU."""
    pieces = [
        (rows, *(tensor.cpu() for tensor in compute(batch, features)))
        for rows, batch, features in encoded_batches(model, collator, shared)
    ]
    if shared:
        pieces = [piece for process_pieces in collect(pieces) for piece in process_pieces]
    rows, *results = (torch.cat(column) for column in zip(*pieces, strict=True))
    return [result[rows.argsort()] for result in results]


def accuracy(model: VQAModel, collator: Collator, vocabulary: Vocabulary) -> float:
    (classes,) = over_questions(model, collator, lambda _, features: [model.log_probabilities(features).argmax(1)])
    answers = [vocabulary.answers[index] for index in classes.tolist()]
    return float(Outcomes.of(collator.questions, answers, None).score.mean())
