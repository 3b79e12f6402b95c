"""Runs the backbone over val once, so that calibration can pass over the resulting features many times."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import SpooledTemporaryFile

import torch
from torch import Tensor

from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.model import VQAModel
from fastvqa.reliability.encoded import EncodedQuestions, chunk_size
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector
from fastvqa.reliability.val_split import selection_first
from fastvqa.runs.inference import EncodedBatch, collator_for, distances_from_training, has_known_word, map_batches
from fastvqa.utils.errors import InputError

_MAX_BYTES_IN_MEMORY = 128 << 20  # of features; more go to a temporary file
_MIN_QUESTIONS_AT_ONCE = 1024


@contextmanager
def encode_val(
    model: VQAModel,
    vocabulary: Vocabulary,
    questions: Questions,
    store: FeatureStore | None,
    scratch: Path | None = None,
    detector: OutOfDistributionDetector | None = None,
) -> Iterator[EncodedQuestions]:
    """Encode labelled questions in this process alone, and yield them with their features, which last for the block.

    Args:
        model: The trained model.
        vocabulary: Its words and answers.
        questions: Val. In the result they are reordered, so that the selection split comes first.
        store: Their images.
        scratch: The folder for the temporary file, which has no name and so cannot be left behind.
        detector: Measures each question's distance from the training data.

    Raises:
        InputError: If a feature is NaN or infinite.
    """
    questions = selection_first(questions)
    at_once = max(_MIN_QUESTIONS_AT_ONCE, chunk_size(model))
    distances = []
    with SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, dir=str(scratch) if scratch else None) as file:
        for start in range(0, len(questions), at_once):
            chunk = questions[start : start + at_once]
            features, chunk_distances = _encode_chunk(model, vocabulary, chunk, store, detector)
            if not features.isfinite().all():
                raise InputError("training diverged: the model's output on val is not finite. Try a lower --lr")
            file.write(features.float().numpy().data)
            distances.append(chunk_distances.to(model.device))

        target, score = vocabulary.targets(questions)
        is_known = has_known_word(model, vocabulary, questions)
        yield EncodedQuestions(
            model=model,
            vocabulary=vocabulary,
            questions=questions,
            target=target.to(model.device),
            score=score.to(model.device),
            choices=vocabulary.choices(questions).to(model.device),
            has_known_word=is_known,
            distances=torch.cat(distances),
            in_distribution=is_known,  # until `Scorer.fit` has set the detector's limits
            file=file,
            widths=model.feature_widths,
        )


def _encode_chunk(
    model: VQAModel,
    vocabulary: Vocabulary,
    questions: Questions,
    store: FeatureStore | None,
    detector: OutOfDistributionDetector | None,
) -> list[Tensor]:
    """Return each question's features, side by side in one row, and its distances from the training data."""
    measure = distances_from_training(detector, model, vocabulary, questions)

    def features_and_distances(batch: EncodedBatch) -> list[Tensor]:
        return [torch.cat(batch.features, 1), measure(batch).distances]

    collator = collator_for(model, vocabulary, questions, store)
    return map_batches(model, collator, features_and_distances, shared=False)
