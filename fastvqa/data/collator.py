"""Turns questions into batches."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from fastvqa.data.batch import NO_LABEL, Batch
from fastvqa.data.feature_readers import FeatureReader, Indices, to_device
from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary

FILLER = -1  # a row that only fills up a batch


class Collator:
    """Makes a batch of any rows of `questions`."""

    def __init__(
        self,
        questions: Sequence[Question],
        vocabulary: Vocabulary,
        tokenise: Callable[[Sequence[str]], torch.Tensor],
        store: FeatureStore | None,
        source: FeatureReader,
        device: torch.device,
    ) -> None:
        self.questions, self.source, self.device = questions, source, device
        self.words = tokenise([q.text for q in questions]).numpy()
        self.question_type = vocabulary.type_indices(questions)
        self.target, self.score = vocabulary.targets(questions)
        self.image = np.array([store.rows[q.image] for q in questions]) if store else np.arange(len(questions))

    def batch(self, rows: Indices, dtype: torch.dtype = torch.float32, images: int | None = None) -> Batch:
        """Each image is loaded once. Given `images`, there are exactly that many and no shape depends on `rows`."""
        real = (rows != FILLER)[:, None]
        rows = np.where(rows != FILLER, rows, max(rows[0], 0))
        distinct, image = np.unique(self.image[rows], return_inverse=True)
        words = self.words[rows]
        if images is None:
            words = np.ascontiguousarray(words[:, : words.any(0).sum()])
        else:
            distinct = np.pad(distinct, (0, images - len(distinct)), "edge")
        regions, boxes, counts = self.source(distinct, dtype, images is not None)
        return Batch(
            words=to_device(words, self.device),
            image=to_device(image, self.device),
            regions=regions,
            boxes=boxes,
            counts=counts,
            group=to_device(self.question_type.numpy()[rows], self.device),
            target=to_device(np.where(real, self.target.numpy()[rows], NO_LABEL), self.device),
            score=to_device(real * self.score.numpy()[rows], self.device),
        )

    def by_image(self, size: int) -> list[Indices]:
        """All rows, in batches of about `size` that keep an image's questions together so that it is projected once."""
        order = np.argsort(self.image, kind="stable")
        batches, start = [], 0
        for end in [*(np.flatnonzero(np.diff(self.image[order])) + 1).tolist(), len(order)]:
            if end - start >= size or end == len(order):
                batches += np.array_split(order[start:end], -(-(end - start) // (2 * size)))
                start = end
        return batches
