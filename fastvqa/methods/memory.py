"""A memory of training questions, for the answers that have too few examples to be learnt by gradient.

It is kernel ridge regression from a question and its picture to its answer. The trained network says which questions
ask the same thing, and those of one kind get a regression of their own, which keeps each one small.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvqa.utils.axes import principal_axes
from fastvqa.utils.weights import Buffers, within

MOST_QUESTIONS = 16_384
_MOST_OF_A_KIND = 4096
_QUESTION_WIDTH, _PICTURE_WIDTH = 64, 512  # of a key's two parts
_WHITENED_FROM = 4096  # pictures, at most
_SHARPNESS, _RIDGE = 2.0, 0.1
# Rounding differs from batch to batch. Within these shares of their length, encodings and keys are of one question.
_SAME_ENCODING, _SAME_KEY = 1e-3, 1e-2
_LOWEST = -15.0  # log-probability, so that the network's doubt is no veto


def _kernel(keys: Tensor, known: Tensor) -> Tensor:
    """Each key is two unit vectors, so this is 1 between equals."""
    return (keys @ known.T).sub_(2).mul_(_SHARPNESS).exp_()


def _are_alike(rows: Tensor, tolerance: float) -> bool:
    return bool((rows - rows[0]).norm(dim=1).max() <= tolerance * rows[0].norm())


class _Kind(Buffers):
    """The regression for one kind of question."""

    keys: Tensor  # [N, K]
    classes: Tensor  # [A]: the answers that this kind has had
    coefficients: Tensor  # [N, A]

    @classmethod
    def of(cls, keys: Tensor, target: Tensor) -> "_Kind":
        classes, columns = target.unique(return_inverse=True)
        gram = _kernel(keys, keys)
        gram.diagonal().add_(_RIDGE)
        coefficients = torch.cholesky_solve(torch.eye(len(classes))[columns], torch.linalg.cholesky(gram))
        return cls({"keys": keys, "classes": classes, "coefficients": coefficients.contiguous()})


class Memory(Buffers):
    question_centre: Tensor
    question_axes: Tensor
    picture_centre: Tensor
    picture_axes: Tensor
    centres: Tensor  # [kinds, width of a key's question]
    weight: Tensor  # of its scores, beside the network's log-probabilities
    temperature: Tensor  # of their sum

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__({name: tensor for name, tensor in tensors.items() if "." not in name})
        count = len(tensors.get("centres", ()))
        self.kinds = nn.ModuleList(_Kind(within(f"kinds.{index}", tensors)) for index in range(count))

    @classmethod
    def of(cls, questions: Tensor, pictures: Tensor, target: Tensor) -> "Memory":
        """From the encodings [N, D] of training's questions and pictures, and each one's best answer."""
        distinct = pictures[:_WHITENED_FROM].unique(dim=0)
        seen = principal_axes(distinct, min(_PICTURE_WIDTH, *distinct.shape))
        # If all ask the same, centring would leave nothing but the rounding.
        centre = torch.zeros_like(questions[0]) if _are_alike(questions, _SAME_ENCODING) else questions.mean(0)
        tensors = {
            "question_centre": centre,
            "question_axes": torch.svd_lowrank(questions - centre, min(_QUESTION_WIDTH, *questions.shape))[2],
            "picture_centre": seen.centre,
            "picture_axes": seen.scale[:, None] * seen.axes / (seen.variances + 1) ** 0.25,  # half whitened
            "weight": torch.zeros(()),
            "temperature": torch.ones(()),
        }
        memory = cls({name: tensor.contiguous() for name, tensor in tensors.items()})
        keys = memory.key(questions, pictures)
        asked = keys[:, : memory.question_axes.shape[1]]
        kinds = _kinds(asked)
        memory.register_buffer("centres", torch.stack([asked[rows].mean(0) for rows in kinds]))
        memory.kinds.extend(_Kind.of(keys[rows], target[rows]) for rows in kinds)
        return memory

    @property
    def key_width(self) -> int:
        return self.question_axes.shape[1] + self.picture_axes.shape[1]

    @property
    def questions(self) -> int:
        """How many it holds."""
        return sum(len(kind.get_buffer("keys")) for kind in self.kinds)

    def key(self, questions: Tensor, pictures: Tensor) -> Tensor:
        asked = F.normalize((questions - self.question_centre) @ self.question_axes)
        return torch.cat([asked, F.normalize((pictures - self.picture_centre) @ self.picture_axes)], 1)

    def forward(self, log_p: Tensor, keys: Tensor) -> Tensor:
        """The network's log-probabilities [B, C], with what it recalls for these keys."""
        asked, scores = keys[:, : self.centres.shape[1]], torch.zeros_like(log_p)
        nearest = (asked @ self.centres.T - self.centres.square().sum(1) / 2).argmax(1)
        for index, kind in enumerate(self.kinds):
            assert isinstance(kind, _Kind)
            # The other rows read a row of zeros. ONNX could not write into rows, of which there may be none.
            is_own = nearest == index
            own = F.pad(_kernel(keys[is_own], kind.keys) @ kind.coefficients, (0, 0, 1, 0))
            scores[:, kind.classes] += own[is_own.cumsum(0) * is_own]
        floor = _LOWEST + 1e-4 * (log_p - _LOWEST)  # which keeps the order among unlikely choices
        return ((log_p.maximum(floor) + self.weight * scores) / self.temperature).log_softmax(-1)


def _kinds(asked: Tensor) -> list[Tensor]:
    """The rows of each kind. Questions are cut in two by 2-means until no part is too large."""
    waiting, kinds = [torch.arange(len(asked))], []
    while waiting:
        rows = waiting.pop()
        is_whole = len(rows) <= _MOST_OF_A_KIND or _are_alike(asked[rows], _SAME_KEY)
        side = torch.ones_like(rows, dtype=torch.bool) if is_whole else _two_means(asked[rows])
        if side.any() and not side.all():
            waiting += [rows[side], rows[~side]]
        else:  # of too many that ask just the same, some are left out
            kinds.append(rows[:_MOST_OF_A_KIND])
    return kinds


def _two_means(points: Tensor) -> Tensor:
    """Which of them lie on one side. It starts from a cut across their longest axis."""
    points = points - points.mean(0)
    side = points @ torch.linalg.eigh(points.T @ points).eigenvectors[:, -1] > 0
    for _ in range(10):
        first, second = points[side].mean(0), points[~side].mean(0)
        side = (points - (first + second) / 2) @ (first - second) > 0
    return side
