"""Labelled questions that the backbone has encoded once, so that fitting can pass over them often in bounded memory.

The features lie in a file and are read in chunks. Shapes: N questions, of which a chunk has n; A reference answers of
each; K choices of each (0 if no question has any).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.questions import Questions
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.model import VQAModel
from fastvqa.methods.temperature import LabelledLogits
from fastvqa.reliability.metrics import Outcomes
from fastvqa.reliability.multiple_choice import restrict_to_choices, restrict_with_labels
from fastvqa.reliability.val_split import SELECTION_FRACTION, selection_mask

CHUNK_NUMBERS = 1 << 21  # how many numbers one chunk's logits, or one member's features, may hold
_CACHED_CHUNKS = 16  # of log-probabilities; if there are more, they are computed afresh in each pass
_SAMPLE_CHUNKS = 4  # of logits, which are enough to fit a temperature


def chunk_size(model: VQAModel) -> int:
    """Return the number of questions in one chunk."""
    numbers_per_question = max(model.counts.shape[1], model.backbone.width)
    return max(16, CHUNK_NUMBERS // numbers_per_question)


class Chunk(NamedTuple):
    """The features and labels of some consecutive questions."""

    rows: slice  # their place among all the questions
    features: list[Tensor]  # as `VQAModel.encode` gives them
    target: Tensor  # [n, A]
    score: Tensor  # [n, A]
    choices: Tensor  # [n, K]


@dataclass(frozen=True)
class EncodedQuestions:
    """The questions of a val, with their labels and features. Every tensor that it gives is on the model's device.

    They must be in the order of `val_split.selection_first`, so that the selection split is a prefix of them.
    """

    model: VQAModel
    vocabulary: Vocabulary
    questions: Questions
    target: Tensor  # [N, A]: the classes of the reference answers, the best first; negative where there is none
    score: Tensor  # [N, A]: the VQA accuracy of each
    choices: Tensor  # [N, K]
    has_known_word: Tensor  # [N]: whether the model knows any word of the question
    distances: Tensor  # [N, DISTANCES]: from the training data, as the out-of-distribution detector measures them
    in_distribution: Tensor  # [N]: whether they are within limits and the format is common; `Scorer.fit` sets it
    file: Any  # float32 features in binary, with a row for each question
    widths: list[int]  # of the feature vectors that lie side by side in a row

    def __len__(self) -> int:
        return len(self.questions)

    def selection_split(self, fraction: float = SELECTION_FRACTION) -> "EncodedQuestions":
        """Return the questions of about `fraction` of the groups: those that may choose and fit things."""
        count = int(selection_mask(self.questions, fraction).sum())
        return replace(
            self,
            questions=self.questions[:count],
            target=self.target[:count],
            score=self.score[:count],
            choices=self.choices[:count],
            has_known_word=self.has_known_word[:count],
            distances=self.distances[:count],
            in_distribution=self.in_distribution[:count],
        )

    def chunks(self, size: int | None = None) -> Iterator[Chunk]:
        """Read the questions in order, `size` at a time, or by default `chunk_size`."""
        size = size or chunk_size(self.model)
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            table = np.empty((len(self.target[rows]), sum(self.widths)), dtype=np.float32)
            self.file.seek(start * table[0].nbytes)
            self.file.readinto(table.data)
            vectors = torch.from_numpy(table).to(self.model.device).split(self.widths, 1)
            features = [vector.contiguous() for vector in vectors]
            yield Chunk(rows, features, self.target[rows], self.score[rows], self.choices[rows])

    def sample(self) -> Chunk:
        """Return the first questions, as many as are needed to fit a single number such as a temperature."""
        size = _SAMPLE_CHUNKS * CHUNK_NUMBERS // max(len(self.vocabulary.answers), 256)
        return next(self.chunks(max(256, size)))

    def map_chunks(self, compute: Callable[[Chunk], Sequence[Tensor]]) -> list[Tensor]:
        """Call `compute` on every chunk, and return each of its results concatenated over the chunks."""
        results = [compute(chunk) for chunk in self.chunks()]
        return [torch.cat(pieces) for pieces in zip(*results, strict=True)]

    def best_answers(self) -> list[Tensor]:
        """Return the log-probability [N] of each question's best answer among its choices, and its column [N]."""

        def best(chunk: Chunk) -> Sequence[Tensor]:
            log_p = self.model.log_probabilities(chunk.features)
            return fk.row_max(restrict_to_choices(log_p, chunk.choices))

        return self.map_chunks(best)

    def log_probabilities(self, among_choices: bool = True) -> Callable[[], Iterable[LabelledLogits]]:
        """Return a function, each call of which passes over the model's log-probabilities and the labels in chunks.

        If there are few, they are computed now and kept. With `among_choices`, they are restricted to any choices.
        """

        @torch.no_grad()
        def compute_chunks() -> Iterable[LabelledLogits]:
            for chunk in self.chunks():
                log_p = self.model.log_probabilities(chunk.features)
                if among_choices:
                    yield restrict_with_labels(log_p, chunk.target, chunk.score, chunk.choices)
                else:
                    yield log_p, chunk.target, chunk.score

        if len(self) * len(self.vocabulary.answers) > _CACHED_CHUNKS * CHUNK_NUMBERS:
            return compute_chunks
        cached = list(compute_chunks())
        return lambda: cached

    def outcomes(self, columns: Tensor) -> Outcomes:
        """Score one answer to each question, given by its column [N] as in `best_answers`."""
        answers = self.vocabulary.answers_to(self.questions, columns)
        return Outcomes.of(self.questions, answers, confidence=None)

    def fit_methods(self) -> None:
        """Fit what each member's method needs to give probabilities at all, such as RMLVQA's temperature."""
        sample = self.sample()
        # The features may end with the retrieval head's, which belong to no member.
        for member, features in zip(self.model.members, sample.features, strict=False):
            member.method.fit(member.method.head_inputs(features), sample.target, sample.score)
