"""The retrieval head, which recalls the answers that have too few examples to be learnt by gradient descent.

A question and its image are reduced to one vector, their key. The head is a ridge regression from random Fourier
features of the key to the answer, which approximates kernel ridge regression. So it stores a matrix of features by
answers, as any last layer does, and no row for a training example.

The training questions are divided into partitions of those that ask much the same, by the trained network's encoding of
them. Each partition has its own regression, and a new question is looked up in the nearest.

The setting is called `memory`. Tensors are stored under the names of their attributes, where "kinds" are partitions.
"""

import math
from bisect import bisect_right

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.utils.axes import principal_axes
from fastvqa.utils.weights import Buffers, within

# Keys
_MAX_QUESTION_WIDTH = 64  # of a key's first part
_MAX_IMAGE_WIDTH = 512  # of its second part
_MAX_WHITENING_IMAGES = 4096
# Rounding differs from batch to batch. Within these fractions of their length, two encodings, or two keys, are equal.
_ENCODING_TOLERANCE = 1e-3
_KEY_TOLERANCE = 1e-2

# The regression
_MIN_FEATURES = 1024
_MAX_FEATURES = 8192
_FEATURES_PER_QUESTION = 16
_SHARPNESS = 1.0  # of the kernel exp(-sharpness * |a - b|² / 2)
_RIDGE = 0.1
_CAPACITY = 4096  # how many questions one regression can tell apart
_BLOCK = 512  # rows of a Gram matrix that are computed at once
_CHUNK = 4096  # questions whose features are held at once
_MIN_LOG_P = -15.0  # the network's log-probabilities are raised to this, so that it cannot veto a recalled answer

# Partitions
_MAX_EVEN_PARTS = 8  # a partition with at most 1/8 of the questions is not split, which bounds the time and the size
_MIN_SPLIT_FRACTION = 0.01  # of a partition, on each side of a split, so that no centre stands for a few questions


class _Partition(Buffers):
    """The regression for one partition of the questions."""

    classes: Tensor  # [A]: the answers that its training questions had
    coefficients: Tensor  # [features, A], stored in half precision
    float_coefficients: Tensor  # the same in float32, which is not stored

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.register_buffer("float_coefficients", self.coefficients.float(), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        """Return the scores [B, A] of its answers."""
        return features @ self.float_coefficients


class RetrievalHead(Buffers):
    """Adds the scores of a regression, which was fitted in closed form, to a network's log-probabilities.

    It is built in two steps: `unfitted` gives a head that can make keys, and `fit` takes the training questions' keys.
    """

    question_centre: Tensor  # [Q]: subtracted from a question's encoding
    question_axes: Tensor  # [Q, question width]: which then projects it
    picture_centre: Tensor  # [D]: the same for an image's vector
    picture_axes: Tensor  # [D, image width]
    directions: Tensor  # [key width, features / 2]: the frequencies of the random Fourier features
    centres: Tensor  # [partitions, question width]
    weight: Tensor  # of its scores, beside the network's log-probabilities; it is chosen on val
    temperature: Tensor  # of their sum

    partition_class = _Partition

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        """Take the head's own tensors, and each partition's under the prefix `kinds.INDEX.`."""
        super().__init__({name: tensor for name, tensor in tensors.items() if "." not in name})
        self.kinds = nn.ModuleList()
        for index in range(len(tensors.get("centres", ()))):
            self.kinds.append(self.partition_class(within(f"kinds.{index}", tensors)))

    @classmethod
    def unfitted(cls, questions: Tensor, images: Tensor) -> "RetrievalHead":
        """Return a head that can make keys, from the encodings [N, Q] and image vectors [N, D] of a training sample."""
        distinct_images = images[:_MAX_WHITENING_IMAGES].unique(dim=0)
        # With as many axes as images, the axes' span would give away exactly which images were trained on.
        image_width = min(_MAX_IMAGE_WIDTH, distinct_images.shape[1], max(1, len(distinct_images) // 2))
        pca = principal_axes(distinct_images, image_width)
        half_whitening = pca.scale[:, None] * pca.axes / (pca.variances + 1) ** 0.25

        if _are_equal(questions, _ENCODING_TOLERANCE):
            question_centre = torch.zeros_like(questions[0])  # centring would leave nothing but rounding errors
        else:
            question_centre = questions.mean(0)
        question_width = min(_MAX_QUESTION_WIDTH, *questions.shape)
        _, _, question_axes = torch.svd_lowrank(questions - question_centre, question_width)

        feature_count = min(max(_FEATURES_PER_QUESTION * len(questions), _MIN_FEATURES), _MAX_FEATURES)
        key_width = question_axes.shape[1] + pca.axes.shape[1]
        tensors = {
            "question_centre": question_centre,
            "question_axes": question_axes,
            "picture_centre": pca.centre,
            "picture_axes": half_whitening,
            "directions": _random_directions(key_width, feature_count // 2),
            "weight": torch.zeros(()),
            "temperature": torch.ones(()),
        }
        return cls({name: tensor.contiguous() for name, tensor in tensors.items()})

    @property
    def key_width(self) -> int:
        """The width of the vectors that `key` returns."""
        return self.question_axes.shape[1] + self.picture_axes.shape[1]

    def key(self, questions: Tensor, images: Tensor) -> Tensor:
        """Return the keys [B, key_width]: a unit vector for each question, beside one for its image."""
        question_part = F.normalize((questions - self.question_centre) @ self.question_axes)
        image_part = F.normalize((images - self.picture_centre) @ self.picture_axes)
        return torch.cat([question_part, image_part], 1)

    def features(self, keys: Tensor) -> Tensor:
        """Return the keys' random Fourier features: unit vectors whose inner products approximate the kernel."""
        angles = keys @ self.directions
        return torch.cat([angles.cos(), angles.sin()], 1).mul_(self.directions.shape[1] ** -0.5)

    def forward(self, log_p: Tensor, keys: Tensor) -> Tensor:
        """Return the network's log-probabilities [B, C], combined with what the head recalls for these keys."""
        nearest = _nearest(keys[:, : self.centres.shape[1]], self.centres)
        features = self.features(keys)
        scores = torch.zeros_like(log_p)
        for index, partition in enumerate(self.kinds):
            assert isinstance(partition, _Partition)
            is_member = nearest == index
            # ONNX cannot write into a selection of rows that may be empty. So every row reads instead: the n-th member
            # reads row n of the members' scores, and all others read row 0, which is zeros.
            padded_scores = F.pad(partition(features[is_member]), (0, 0, 1, 0))
            source_rows = is_member.cumsum(0) * is_member
            scores[:, partition.classes] += padded_scores[source_rows]
        floor = _MIN_LOG_P + 1e-4 * (log_p - _MIN_LOG_P)  # its slight slope keeps the order among unlikely choices
        return ((log_p.maximum(floor) + self.weight * scores) / self.temperature).log_softmax(-1)

    def fit(self, keys: Tensor, target: Tensor, strength: Tensor) -> None:
        """Partition the training questions, and fit each partition's regression from `keys` to the classes `target`.

        `strength` [N] is the score that each question's own answer is fitted to. All other answers are fitted to 0.

        The arguments stay on the CPU. The products run on the head's device, in memory that does not grow with the
        number of questions.
        """
        question_keys = keys[:, : self.question_axes.shape[1]]
        centres = torch.stack([question_keys[rows].mean(0) for rows in _partition(question_keys)])
        # A question is fitted where it will be looked up, which may not be where the splitting left it.
        nearest = _nearest(question_keys, centres)
        used = nearest.unique()
        self.register_buffer("centres", centres[used].to(self.weight.device))
        for index in used:
            is_member = nearest == index
            self.kinds.append(self._fit_partition(keys[is_member], target[is_member], strength[is_member]))

    def _fit_partition(self, keys: Tensor, target: Tensor, strength: Tensor) -> _Partition:
        """Fit a weighted ridge regression to one-hot answers, in whichever of its two forms is the smaller system."""
        device = self.weight.device
        classes, columns, counts = target.unique(return_inverse=True, return_counts=True)
        row_scale = _question_weights(counts).sqrt()[columns, None].to(device)  # [N, 1]
        values = row_scale * strength[:, None].to(device)
        feature_count = 2 * self.directions.shape[1]
        solve = self._solve_dual if len(keys) <= feature_count else self._solve_primal
        coefficients = solve(keys, columns.to(device), len(classes), row_scale, values)
        return _Partition({"classes": classes.to(device), "coefficients": coefficients.half().contiguous()})

    def _solve_dual(self, keys: Tensor, columns: Tensor, class_count: int, row_scale: Tensor, values: Tensor) -> Tensor:
        """Return Xᵀ (X Xᵀ + ridge)⁻¹ Y, for the scaled features X, and Y with each row's value in its column."""
        device = self.weight.device
        gram = _RIDGE * torch.eye(len(keys), device=device)
        x = self.features(keys.to(device)).mul_(row_scale)
        y = x.new_zeros(len(x), class_count).scatter_(1, columns[:, None], values)
        _add_gram(gram, x)
        return fk.linear(x.T, torch.cholesky_solve(y, torch.linalg.cholesky(gram)).T)

    def _solve_primal(
        self, keys: Tensor, columns: Tensor, class_count: int, row_scale: Tensor, values: Tensor
    ) -> Tensor:
        """Return the same as (Xᵀ X + ridge)⁻¹ Xᵀ Y, whose products can be summed over chunks of the questions."""
        device = self.weight.device
        feature_count = 2 * self.directions.shape[1]
        gram = _RIDGE * torch.eye(feature_count, device=device)
        class_sums = gram.new_zeros(class_count, feature_count)  # Yᵀ X
        for start in range(0, len(keys), _CHUNK):
            rows = slice(start, start + _CHUNK)
            x = self.features(keys[rows].to(device)).mul_(row_scale[rows])
            _add_gram(gram, x.T.contiguous())
            class_sums.index_add_(0, columns[rows], x * values[rows])
        return torch.cholesky_solve(class_sums.T, torch.linalg.cholesky(gram))


class _ExactPartition(_Partition):
    """A partition that keeps its N training questions' keys, and has a row of `coefficients` for each."""

    keys: Tensor  # [N, key width]

    def forward(self, features: Tensor) -> Tensor:
        """Return the scores [B, A] of its answers. Here the `features` are the new questions' keys themselves."""
        kernel = (features @ self.keys.T).sub_(2).mul_(2).exp_()  # exp(-|a - b|²), since a key has |a|² = 2
        return kernel @ self.coefficients


class ExactRetrievalHead(RetrievalHead):
    """The exact kernel regression that runs of format 3 stored. It can be loaded and used, but not fitted."""

    partition_class = _ExactPartition

    def features(self, keys: Tensor) -> Tensor:
        """Return the keys as they are, since its partitions compute the kernel themselves."""
        return keys


def load_retrieval_head(tensors: dict[str, Tensor]) -> RetrievalHead:
    """Return the head from which these tensors were saved."""
    if "directions" in tensors:
        return RetrievalHead(tensors)
    return ExactRetrievalHead(tensors)


def _random_directions(width: int, count: int) -> Tensor:
    """Draw directions [width, count] in orthogonal blocks, which err less than independent ones (Yu et al. 2016)."""
    blocks = torch.linalg.qr(torch.randn(math.ceil(count / width), width, width)).Q
    return torch.cat(list(blocks), 1)[:, :count] * (width * _SHARPNESS) ** 0.5


def _question_weights(counts: Tensor) -> Tensor:
    """Return, for each answer, the weight of each of its questions, given how many questions it has.

    The weights are 1 unless the questions exceed the capacity. Then the commonest answers give way, since the network
    learns those well: no answer's weights sum to more than a cap, the largest that the capacity allows, but at least 1.
    """

    def total_weight(cap: int) -> int:
        return int(counts.clamp_max(cap).sum())

    # The caps are 1, 2, 3 and so on, so the number of them that fit is also the largest that fits.
    cap = bisect_right(range(1, int(counts.max()) + 1), _CAPACITY, key=total_weight)
    return (max(cap, 1) / counts).clamp_max(1)


def _add_gram(gram: Tensor, x: Tensor) -> None:
    """Add x @ x.T to a symmetric matrix. Torch has no symmetric product, so compute the lower half and mirror it."""
    for start in range(0, len(x), _BLOCK):
        end = start + _BLOCK
        gram[start:end, :end] += fk.linear(x[start:end], x[:end])
        gram[:start, start:end] = gram[start:end, :start].T


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    """Return the index of the centre that is nearest to each point."""
    return (points @ centres.T - centres.square().sum(1) / 2).argmax(1)


def _are_equal(rows: Tensor, tolerance: float) -> bool:
    """Return whether all rows equal the first, within `tolerance` times its length."""
    return bool((rows - rows[0]).norm(dim=1).max() <= tolerance * rows[0].norm())


def _partition(question_keys: Tensor) -> list[Tensor]:
    """Return the rows of each partition. The questions are split in two until each part is small, or asks one thing."""
    max_size = max(_CAPACITY, len(question_keys) // _MAX_EVEN_PARTS)
    pending = [torch.arange(len(question_keys))]
    partitions = []
    while pending:
        rows = pending.pop()
        if len(rows) <= max_size or _are_equal(question_keys[rows], _KEY_TOLERANCE):
            partitions.append(rows)
            continue
        side = _two_means(question_keys[rows])
        if _MIN_SPLIT_FRACTION < side.float().mean() < 1 - _MIN_SPLIT_FRACTION:
            pending += [rows[side], rows[~side]]
        else:
            partitions.append(rows)
    return partitions


def _two_means(points: Tensor) -> Tensor:
    """Run k-means with k = 2, from a split across the principal axis, and return which points lie on the first side."""
    points = points - points.mean(0)
    principal_axis = torch.linalg.eigh(points.T @ points).eigenvectors[:, -1]
    side = points @ principal_axis > 0
    for _ in range(10):
        first_mean = points[side].mean(0)
        second_mean = points[~side].mean(0)
        midpoint = (first_mean + second_mean) / 2
        side = (points - midpoint) @ (first_mean - second_mean) > 0
    return side
