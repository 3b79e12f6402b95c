"""Tests a question's premise: whether it is ever asked of images like this one.

If training asks "is this a ct scan?" only of CT scans, a model learns to say yes, and says it of an X-ray too. That
takes no labels to see. A small classifier learns to tell training's own pairs of question and image from shuffled ones,
and its logit then estimates log p(image | question) / p(image). It has one tower for the question's phrases and one for
the image, so that any question can be scored against any image by one dot product.

Shapes: B questions of up to P phrases each, and an image's A coordinates on the principal axes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.reliability.phrases import look_up, phrase_set
from fastvqa.utils.weights import Buffers

RANK = 4  # of the dot product. A low rank and a strong decay keep a rare wording from memorising its few images.
_HIDDEN_WIDTH = 64
_MAX_PHRASES = 2048
_MAX_AXES = 64
_IMAGE_LENGTH = 4.0  # to which an image's coordinates are scaled

_BATCH = 256
_EPOCHS = 10
_MIN_STEPS = 100
_LEARNING_RATE = 2e-2
_WEIGHT_DECAY = 3.0


class PremiseTest(Buffers):
    """The two towers. The names of their tensors are part of the stored format."""

    phrases: Tensor  # a `phrase_set` of the commonest phrases, the only ones that it reads
    phrase_vectors: Tensor  # [phrases, hidden]
    question_bias: Tensor  # [hidden]
    question_weight: Tensor  # [RANK + 1, hidden]; the last output is added to every image's score
    image_hidden_weight: Tensor  # [hidden, A]
    image_bias: Tensor  # [hidden]
    image_weight: Tensor  # [RANK, hidden]

    @classmethod
    def of(cls, phrases: Tensor, images: Tensor, allowed: Tensor) -> "PremiseTest":
        """Fit the test on the CPU, drawing from torch's global generator.

        Args:
            phrases: [N, P], the `phrase_table` of some training questions.
            images: [N, A], the coordinates of each one's image.
            allowed: The `phrase_set` of the phrases that a model's files may hold.
        """
        is_allowed, _ = look_up(allowed, phrases)
        distinct, counts = phrases[is_allowed].unique(return_counts=True)
        commonest = phrase_set(distinct[counts.argsort(descending=True, stable=True)[:_MAX_PHRASES]].tolist())
        axis_count = min(images.shape[1], _MAX_AXES)
        weights = {
            "phrase_vectors": 0.1 * torch.randn(len(commonest), _HIDDEN_WIDTH),
            "question_bias": torch.zeros(_HIDDEN_WIDTH),
            "question_weight": torch.randn(RANK + 1, _HIDDEN_WIDTH) / _HIDDEN_WIDTH,
            "image_hidden_weight": torch.randn(_HIDDEN_WIDTH, axis_count) / _IMAGE_LENGTH,
            "image_bias": torch.zeros(_HIDDEN_WIDTH),
            "image_weight": torch.randn(RANK, _HIDDEN_WIDTH) / _HIDDEN_WIDTH**0.5,
        }
        test = cls({"phrases": commonest})
        trained = test._train(weights, phrases, images)
        return cls({"phrases": commonest, **trained})

    @torch.enable_grad()
    def _train(self, initial: dict[str, Tensor], phrases: Tensor, images: Tensor) -> dict[str, Tensor]:
        """Train the towers from these weights, and return the trained ones."""
        steps = max(_MIN_STEPS, _EPOCHS * len(phrases) // _BATCH)
        parameters = [fk.Weight(nn.Parameter(weight), _LEARNING_RATE, _WEIGHT_DECAY) for weight in initial.values()]
        optimiser = fk.FusedOptimiser(parameters, torch.linspace(1, 0, steps), rule="adamw")
        for name, weight in zip(initial, optimiser.working, strict=True):
            setattr(self, name, weight)
        for _ in range(steps):
            rows = torch.randint(len(phrases), (_BATCH,))
            scores = self.scores(self.encode_questions(phrases[rows]), self.encode_images(images[rows]))
            # Every question with every image of the batch is a draw of the shuffled pairs.
            loss = F.softplus(-scores.diagonal()).mean() + F.softplus(scores).mean()
            optimiser.step(torch.autograd.grad(loss, optimiser.working), loss.detach())
        return {name: getattr(self, name).detach().clone() for name in initial}

    def encode_questions(self, phrases: Tensor) -> Tensor:
        """Return the vectors [B, RANK + 1] of the rows of a `phrase_table`."""
        is_read, positions = look_up(self.phrases, phrases)
        bag = (is_read.float()[:, None] @ F.embedding(positions, self.phrase_vectors))[:, 0]
        return F.linear(F.gelu(bag + self.question_bias), self.question_weight)

    def encode_images(self, images: Tensor) -> Tensor:
        """Return the vectors [B, RANK + 1] of images [B, A]. Their last entry is 1."""
        leading = F.normalize(images[:, : self.image_hidden_weight.shape[1]]) * _IMAGE_LENGTH
        hidden = F.gelu(F.linear(leading, self.image_hidden_weight, self.image_bias))
        return F.pad(F.linear(hidden, self.image_weight), (0, 1), value=1.0)

    @staticmethod
    def scores(questions: Tensor, images: Tensor) -> Tensor:
        """Return log p(image | question) / p(image) for each encoded question with each encoded image."""
        return questions @ images.T
