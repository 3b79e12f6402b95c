"""Turns questions into batches. A question is named by its row: its position in the collator's list of questions."""

import math
from collections.abc import Callable

import numpy as np
import torch

from fastvqa.data.batch import NO_LABEL, Batch
from fastvqa.data.feature_readers import FeatureReader, Indices, to_device
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary

FILLER = -1  # in the place of a row, it asks for an unlabelled question that only fills a batch up to its size


class Collator:
    """Tokenises and labels N questions once, and then makes a batch of any of them.

    Args:
        questions: The questions.
        vocabulary: Gives the answers' classes and the question types' indices.
        tokenise: The backbone's function from questions to token ids [N, T], padded with 0.
        store: The features of the questions' images, or None for data without images.
        source: Loads the images of some of the store's rows.
        device: Where the batches go.

    Attributes:
        words: [N, T] each question's token ids.
        question_type: [N] the index of its type.
        target: [N, A] its answers' classes, padded with `NO_LABEL`.
        score: [N, A] their soft targets.
        image: [N] its image's row in the store. Without a store, each question has a number of its own.
        sentences: [N, S] its vector from a text encoder, if the backbone's `precompute` has set them.
    """

    sentences: torch.Tensor | None = None

    def __init__(
        self,
        questions: Questions,
        vocabulary: Vocabulary,
        tokenise: Callable[[Questions], torch.Tensor],
        store: FeatureStore | None,
        source: FeatureReader,
        device: torch.device,
    ) -> None:
        self.questions = questions
        self.source = source
        self.device = device
        self.words = tokenise(questions).numpy()
        self.question_type = vocabulary.type_indices(questions)
        self.target, self.score = vocabulary.targets(questions)
        if store:
            self.image = questions.image.array(store.rows.__getitem__, np.int64)
        else:
            self.image = np.arange(len(questions))

    def batch(self, rows: Indices, dtype: torch.dtype = torch.float32, images: int | None = None) -> Batch:
        """Return the batch of these questions, in which each distinct image is loaded once.

        Args:
            rows: The questions' rows, or `FILLER`.
            dtype: That of the region features.
            images: If given, the batch is padded to exactly this many images, and no shape depends on which questions
                it holds, as a CUDA graph needs. Otherwise it has no more padding than it must.
        """
        is_real = rows != FILLER
        # A filler copies the batch's first question, so that it brings in no other image, and loses its labels below.
        rows = np.where(is_real, rows, max(rows[0], 0))
        image_rows, image_of_question = np.unique(self.image[rows], return_inverse=True)
        words = self.words[rows]
        if images is None:
            longest = words.any(0).sum()
            words = np.ascontiguousarray(words[:, :longest])
        else:
            image_rows = np.pad(image_rows, (0, images - len(image_rows)), "edge")
        regions, boxes, counts = self.source(image_rows, dtype, images is not None)
        target = np.where(is_real[:, None], self.target.numpy()[rows], NO_LABEL)
        score = is_real[:, None] * self.score.numpy()[rows]
        if self.sentences is None:
            sentence = torch.empty(0, 0, device=self.device)
        else:
            sentence = to_device(self.sentences.numpy()[rows], self.device)
        return Batch(
            words=to_device(words, self.device),
            image=to_device(image_of_question, self.device),
            regions=regions,
            boxes=boxes,
            counts=counts,
            group=to_device(self.question_type.numpy()[rows], self.device),
            target=to_device(target, self.device),
            score=to_device(score, self.device),
            sentence=sentence,
        )

    def by_image(self, size: int) -> list[Indices]:
        """Divide all rows into batches of about `size`, in the order of their images.

        An image's questions stay in one batch, so that the model works on the image once, unless that would make the
        batch larger than twice `size`.
        """
        order = np.argsort(self.image, kind="stable")
        next_image_starts = np.flatnonzero(np.diff(self.image[order])) + 1
        batches = []
        start = 0
        for end in [*next_image_starts.tolist(), len(order)]:
            if end - start >= size or end == len(order):
                parts = math.ceil((end - start) / (2 * size))
                batches += np.array_split(order[start:end], parts)
                start = end
        return batches
