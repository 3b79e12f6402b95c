"""Questions that the backbone has encoded once, to be passed over many times in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.question import Question
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.model import VQAModel
from fastvqa.methods.temperature import LabelledLogits
from fastvqa.reliability.metrics import Outcomes
from fastvqa.reliability.multiple_choice import restrict_to_choices, restrict_with_labels
from fastvqa.reliability.val_split import SELECTION_FRACTION, selection_mask

CHUNK_NUMBERS = 1 << 21  # in one chunk's logits, or in one member's features
_CACHED_CHUNKS = 16  # of log-probabilities; more are computed afresh in each pass
_SAMPLE_CHUNKS = 4  # behind the temperatures of a method and its heads


def chunk_size(model: VQAModel) -> int:
    return max(16, CHUNK_NUMBERS // max(model.counts.shape[1], model.backbone.width))


class Chunk(NamedTuple):
    rows: slice
    features: list[Tensor]  # as `VQAModel.encode` gives them
    target: Tensor  # [n, A]
    score: Tensor  # [n, A]
    choices: Tensor  # [n, K]


@dataclass(frozen=True)
class EncodedQuestions:
    """The fitting questions come first. Every tensor that leaves here is on the model's device."""

    model: VQAModel
    vocabulary: Vocabulary
    questions: Sequence[Question]
    target: Tensor
    score: Tensor
    choices: Tensor
    known: Tensor  # whether the model knows any word of each
    distances: Tensor  # [N, 2]: of each one's picture and wording from training's
    familiar: Tensor  # whether both are within the limits and val shows its form, once that is known
    file: Any  # of float32 features, a question's side by side
    widths: list[int]  # of those

    def __len__(self) -> int:
        return len(self.questions)

    def selection_split(self, share: float = SELECTION_FRACTION) -> "EncodedQuestions":
        rows = slice(int(selection_mask(self.questions, share).sum()))
        names = ("questions", "target", "score", "choices", "known", "distances", "familiar")
        columns: Any = {name: getattr(self, name)[rows] for name in names}
        return replace(self, **columns)

    def chunks(self, size: int | None = None) -> Iterator[Chunk]:
        size = size or chunk_size(self.model)
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            features = np.empty((len(self.target[rows]), sum(self.widths)), dtype=np.float32)
            self.file.seek(start * features[0].nbytes)
            self.file.readinto(features.data)
            parts = [x.contiguous() for x in torch.from_numpy(features).to(self.model.device).split(self.widths, 1)]
            yield Chunk(rows, parts, self.target[rows], self.score[rows], self.choices[rows])

    def sample(self) -> Chunk:
        """As many questions as fitting one number needs."""
        return next(self.chunks(max(256, _SAMPLE_CHUNKS * CHUNK_NUMBERS // max(len(self.vocabulary.answers), 256))))

    def columns(self, compute: Callable[[Chunk], Sequence[Tensor]]) -> list[Tensor]:
        """The tensors that `compute` gives for each chunk, joined."""
        return [torch.cat(column) for column in zip(*map(compute, self.chunks()), strict=True)]

    def best_answers(self) -> list[Tensor]:
        """Each question's largest log-probability among its choices, and the column of that answer."""
        return self.columns(
            lambda chunk: restrict_to_choices(self.model.log_probabilities(chunk.features), chunk.choices).max(1)
        )

    def log_probabilities(self, among_choices: bool = True) -> Callable[[], Iterable[LabelledLogits]]:
        """Passes over the log-probabilities and labels, which are kept between passes if they are few."""

        @torch.no_grad()
        def chunks() -> Iterable[LabelledLogits]:
            for chunk in self.chunks():
                labelled = self.model.log_probabilities(chunk.features), chunk.target, chunk.score
                yield restrict_with_labels(*labelled, chunk.choices) if among_choices else labelled

        is_large = len(self) * len(self.vocabulary.answers) > _CACHED_CHUNKS * CHUNK_NUMBERS
        return chunks if is_large else list(chunks()).__iter__

    def outcomes(self, columns: Tensor) -> Outcomes:
        return Outcomes.of(self.questions, self.vocabulary.answers_to(self.questions, columns), None)

    def fit_methods(self) -> None:
        """Fit what each member's method needs to give probabilities at all, such as RMLVQA's temperature."""
        sample = self.sample()
        for member, x in zip(self.model.members, sample.features, strict=False):
            member.method.fit(member.method.head_inputs(x), sample.target, sample.score)
