"""A retrieval head, for the answers that have too few examples to be learnt by gradient.

It is ridge regression from random Fourier features of a question and its image to its answer, which approximates kernel
ridge regression. So it stores a matrix of features by answers, as any last layer does, and no row for a training
example. The trained network says which questions ask the same thing, and each such kind gets its own regression.
"""

from bisect import bisect_right

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.utils.axes import principal_axes
from fastvqa.utils.weights import Buffers, within

_MIN_FEATURES = 1024
_MAX_FEATURES = 8192
_FEATURES_PER_QUESTION = 16
_QUESTION_WIDTH = 64  # of a key's first part
_PICTURE_WIDTH = 512  # and of its second
_WHITENED_FROM = 4096  # images, at most
_SHARPNESS = 1.0  # of the kernel exp(-sharpness * |a - b|² / 2)
_RIDGE = 0.1
_CAPACITY = 4096  # questions that one regression tells apart
_MAX_KINDS = 8  # a kind is not split below an even share among so many, which bounds the time and the size
_SMALLEST_SHARE = 0.01  # of a kind that a split may set apart, so that no centre stands for a few questions
_BLOCK = 512  # rows of a Gram matrix that are computed at once
_CHUNK = 4096  # questions whose features are held at once
# Rounding differs from batch to batch. Within these shares of their length, encodings and keys are of one question.
_SAME_ENCODING = 1e-3
_SAME_KEY = 1e-2
_LOWEST = -15.0  # log-probability, so that the network's doubt is no veto


class _Kind(Buffers):
    """The regression for one kind of question."""

    classes: Tensor  # [A]: the answers that this kind has had
    coefficients: Tensor  # [features, A], stored in half precision
    unpacked: Tensor  # the same in float32

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.register_buffer("unpacked", self.coefficients.float(), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        """Returns the scores [B, A] of its answers."""
        return features @ self.unpacked


class RetrievalHead(Buffers):
    """Adds to a network's log-probabilities the scores of a regression that was fitted in closed form."""

    question_centre: Tensor
    question_axes: Tensor
    picture_centre: Tensor
    picture_axes: Tensor
    directions: Tensor  # [width of a key, features / 2]
    centres: Tensor  # [kinds, width of a key's question]
    weight: Tensor  # of its scores, beside the network's log-probabilities
    temperature: Tensor  # of their sum

    kind_class = _Kind

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__({name: tensor for name, tensor in tensors.items() if "." not in name})
        count = len(tensors.get("centres", ()))
        self.kinds = nn.ModuleList(self.kind_class(within(f"kinds.{index}", tensors)) for index in range(count))

    @classmethod
    def unfitted(cls, questions: Tensor, pictures: Tensor) -> "RetrievalHead":
        """Returns a memory that can make keys, from the encodings [N, D] of a sample of the training questions."""
        distinct = pictures[:_WHITENED_FROM].unique(dim=0)
        # With an axis for each image, the training images would be just those that lie in the axes' span.
        seen = principal_axes(distinct, min(_PICTURE_WIDTH, distinct.shape[1], max(1, len(distinct) // 2)))
        # If all ask the same, centring would leave nothing but the rounding.
        centre = torch.zeros_like(questions[0]) if _are_alike(questions, _SAME_ENCODING) else questions.mean(0)
        question_axes = torch.svd_lowrank(questions - centre, min(_QUESTION_WIDTH, *questions.shape))[2]
        features = min(max(_FEATURES_PER_QUESTION * len(questions), _MIN_FEATURES), _MAX_FEATURES)
        tensors = {
            "question_centre": centre,
            "question_axes": question_axes,
            "picture_centre": seen.centre,
            "picture_axes": seen.scale[:, None] * seen.axes / (seen.variances + 1) ** 0.25,  # half whitened
            "directions": _random_directions(question_axes.shape[1] + seen.axes.shape[1], features // 2),
            "weight": torch.zeros(()),
            "temperature": torch.ones(()),
        }
        return cls({name: tensor.contiguous() for name, tensor in tensors.items()})

    def fit(self, keys: Tensor, target: Tensor) -> None:
        """Fits the regressions to every training question's key and best answer.

        Both stay on the CPU. The products run on the memory's device, whose use does not grow with the questions.
        """
        asked = keys[:, : self.question_axes.shape[1]]
        centres = torch.stack([asked[rows].mean(0) for rows in _kinds(asked)])
        nearest = _nearest(asked, centres)  # where a question will be looked up, which may not be where a split left it
        used = nearest.unique()
        self.register_buffer("centres", centres[used].to(self.weight.device))
        self.kinds.extend(self._regression(keys[nearest == index], target[nearest == index]) for index in used)

    def _regression(self, keys: Tensor, target: Tensor) -> _Kind:
        """Solves for the questions or for the features, whichever are fewer. Both give the same coefficients."""
        device = self.weight.device
        width = 2 * self.directions.shape[1]
        classes, columns, counts = target.unique(return_inverse=True, return_counts=True)
        scale = _question_weights(counts).sqrt()[columns, None].to(device)
        columns = columns.to(device)
        size = min(len(keys), width)
        gram = _RIDGE * torch.eye(size, device=device)
        if len(keys) <= width:
            x = self.features(keys.to(device)).mul_(scale)
            y = x.new_zeros(len(x), len(classes)).scatter_(1, columns[:, None], scale)
            _add_products(gram, x)
            coefficients = fk.linear(x.T, torch.cholesky_solve(y, torch.linalg.cholesky(gram)).T)
        else:
            sums = gram.new_zeros(len(classes), width)
            for start in range(0, len(keys), _CHUNK):
                rows = slice(start, start + _CHUNK)
                x = self.features(keys[rows].to(device)).mul_(scale[rows])
                _add_products(gram, x.T.contiguous())
                sums.index_add_(0, columns[rows], x * scale[rows])
            coefficients = torch.cholesky_solve(sums.T, torch.linalg.cholesky(gram))
        return _Kind({"classes": classes.to(device), "coefficients": coefficients.half().contiguous()})

    @property
    def key_width(self) -> int:
        return self.question_axes.shape[1] + self.picture_axes.shape[1]

    def key(self, questions: Tensor, images: Tensor) -> Tensor:
        """Returns two unit vectors side by side, one for each question and one for its image."""
        asked = F.normalize((questions - self.question_centre) @ self.question_axes)
        return torch.cat([asked, F.normalize((images - self.picture_centre) @ self.picture_axes)], 1)

    def features(self, keys: Tensor) -> Tensor:
        """Returns unit vectors whose inner products approximate the kernel between the keys."""
        angles = keys @ self.directions
        return torch.cat([angles.cos(), angles.sin()], 1).mul_(self.directions.shape[1] ** -0.5)

    def forward(self, log_p: Tensor, keys: Tensor) -> Tensor:
        """Returns the network's log-probabilities [B, C], with what it recalls for these keys."""
        nearest = _nearest(keys[:, : self.centres.shape[1]], self.centres)
        features = self.features(keys)
        scores = torch.zeros_like(log_p)
        for index, kind in enumerate(self.kinds):
            assert isinstance(kind, _Kind)
            # The other rows read a row of zeros. ONNX could not write into rows, of which there may be none.
            is_own = nearest == index
            own = F.pad(kind(features[is_own]), (0, 0, 1, 0))
            scores[:, kind.classes] += own[is_own.cumsum(0) * is_own]
        floor = _LOWEST + 1e-4 * (log_p - _LOWEST)  # which keeps the order among unlikely choices
        return ((log_p.maximum(floor) + self.weight * scores) / self.temperature).log_softmax(-1)


class _KindOfRows(_Kind):
    keys: Tensor  # [N, K], and `coefficients` is [N, A]

    def forward(self, features: Tensor) -> Tensor:
        return (features @ self.keys.T).sub_(2).mul_(2).exp_() @ self.coefficients


class ExactRetrievalHead(RetrievalHead):
    """The exact kernel regression that format 3 stored, with a key for each training question. It is only read."""

    kind_class = _KindOfRows

    def features(self, keys: Tensor) -> Tensor:
        return keys


def load_retrieval_head(tensors: dict[str, Tensor]) -> RetrievalHead:
    """Returns the memory that these tensors were saved from."""
    return RetrievalHead(tensors) if "directions" in tensors else ExactRetrievalHead(tensors)


def _random_directions(width: int, count: int) -> Tensor:
    """Returns [width, count] in orthogonal blocks, which err less than independent directions (Yu et al. 2016)."""
    blocks = torch.linalg.qr(torch.randn(-(-count // width), width, width)).Q
    return torch.cat(list(blocks), 1)[:, :count] * (width * _SHARPNESS) ** 0.5


def _question_weights(counts: Tensor) -> Tensor:
    """Returns the weight of each question of each answer, given how many questions each answer has.

    Past the capacity, the commonest answers give way, since the network learns those well. No answer then counts as
    more than a limit of questions, which is the largest that the capacity allows, and at least 1.
    """
    limits = range(1, int(counts.max()) + 1)
    limit = bisect_right(limits, _CAPACITY, key=lambda each: int(counts.clamp_max(each).sum()))
    return (max(limit, 1) / counts).clamp_max(1)


def _add_products(gram: Tensor, x: Tensor) -> None:
    """Adds x @ x.T to a symmetric matrix. It computes little more than half, as torch has no symmetric product."""
    for start in range(0, len(x), _BLOCK):
        end = start + _BLOCK
        gram[start:end, :end] += fk.linear(x[start:end], x[:end])
        gram[:start, start:end] = gram[start:end, :start].T


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    return (points @ centres.T - centres.square().sum(1) / 2).argmax(1)


def _are_alike(rows: Tensor, tolerance: float) -> bool:
    return bool((rows - rows[0]).norm(dim=1).max() <= tolerance * rows[0].norm())


def _kinds(asked: Tensor) -> list[Tensor]:
    """Returns the rows of each kind. 2-means splits the questions until each part is small, or asks one thing."""
    largest = max(_CAPACITY, len(asked) // _MAX_KINDS)
    waiting = [torch.arange(len(asked))]
    kinds = []
    while waiting:
        rows = waiting.pop()
        is_whole = len(rows) <= largest or _are_alike(asked[rows], _SAME_KEY)
        side = torch.ones_like(rows, dtype=torch.bool) if is_whole else _two_means(asked[rows])
        if _SMALLEST_SHARE < side.float().mean() < 1 - _SMALLEST_SHARE:
            waiting += [rows[side], rows[~side]]
        else:
            kinds.append(rows)
    return kinds


def _two_means(points: Tensor) -> Tensor:
    """Returns which of them lie on one side. It starts from a split across their longest axis."""
    points = points - points.mean(0)
    side = points @ torch.linalg.eigh(points.T @ points).eigenvectors[:, -1] > 0
    for _ in range(10):
        first = points[side].mean(0)
        second = points[~side].mean(0)
        side = (points - (first + second) / 2) @ (first - second) > 0
    return side
