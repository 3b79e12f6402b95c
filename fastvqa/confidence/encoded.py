"""Questions that the backbone has encoded once, to be passed over many times in bounded memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastvqa.confidence.split import lottery
from fastvqa.data.question import Question, words_of
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.ensemble import VQAModel
from fastvqa.methods.running import one_pass_collator, over_questions
from fastvqa.metrics import Outcomes
from fastvqa.utils.errors import InputError

CHUNK_NUMBERS = 1 << 21  # in one chunk's logits, or in one member's features
_SPOOLED_BYTES = 128 << 20  # of features in memory; more go to a temporary file


class Chunk(NamedTuple):
    features: list[Tensor]  # [n, M] from each member
    target: Tensor  # [n, A]
    score: Tensor  # [n, A]


@dataclass(frozen=True)
class EncodedQuestions:
    """The questions stand in the order of their pictures' lottery, so the fitting ones come first."""

    model: VQAModel
    vocabulary: Vocabulary
    questions: Sequence[Question]
    target: Tensor
    score: Tensor
    known: NDArray[np.bool_]  # whether the model knows any word of each
    file: IO[bytes]  # float32 features [N, members, M]

    def __len__(self) -> int:
        return len(self.questions)

    def first(self, count: int) -> "EncodedQuestions":
        questions, target, score = self.questions[:count], self.target[:count], self.score[:count]
        return replace(self, questions=questions, target=target, score=score, known=self.known[:count])

    def chunks(self, size: int | None = None) -> Iterator[Chunk]:
        size, device = size or _chunk_size(self.model), self.model.counts.device
        shape = len(self.model.members), self.model.members[0].backbone.width
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            features = np.empty((len(self.target[rows]), *shape), dtype=np.float32)
            self.file.seek(start * features[0].nbytes)
            self.file.readinto(features.data)  # type: ignore[attr-defined]
            members = [x.contiguous() for x in torch.from_numpy(features).to(device).unbind(1)]
            yield Chunk(members, self.target[rows].to(device), self.score[rows].to(device))

    def outcomes(self, classes: Tensor) -> Outcomes:
        return Outcomes.of(self.questions, [self.vocabulary.answers[index] for index in classes.tolist()], None)


def _chunk_size(model: VQAModel) -> int:
    return max(16, CHUNK_NUMBERS // max(model.counts.shape[1], model.members[0].backbone.width))


def knows_a_word(model: VQAModel, vocabulary: Vocabulary, questions: Sequence[Question]) -> NDArray[np.bool_]:
    """Whether any word that the model reads of each question occurred in its training questions."""
    words, limit = set(vocabulary.words), getattr(model.settings, "max_words", None)
    return np.array([not words.isdisjoint(words_of(q.text)[:limit]) for q in questions])


@contextmanager
def encode(
    model: VQAModel,
    vocabulary: Vocabulary,
    questions: Sequence[Question],
    store: FeatureStore | None,
    scratch: Path | None = None,
) -> Iterator[EncodedQuestions]:
    """`scratch` is the folder for the temporary file, which has no name and so cannot be left behind."""
    questions = [questions[row] for row in np.argsort(lottery(questions), kind="stable")]
    size = max(1024, _chunk_size(model))
    with SpooledTemporaryFile(_SPOOLED_BYTES, dir=str(scratch) if scratch else None) as file:
        for start in range(0, len(questions), size):
            collator = one_pass_collator(model, vocabulary, questions[start : start + size], store)
            (features,) = over_questions(model, collator, lambda _, x: [torch.stack(x, 1).float()], shared=False)
            if not features.isfinite().all():
                raise InputError("training diverged: the model's output on val is not finite. Try a lower --lr")
            file.write(features.numpy().data)
        target, score = vocabulary.targets(questions)
        known = knows_a_word(model, vocabulary, questions)
        yield EncodedQuestions(model, vocabulary, questions, target, score, known, file)
