"""Builds, trains and runs a model on `TensorData`, with no prepared data and no run folder.

A model has one member, or several under GLEN. Each member is a backbone with a method's heads on top.
"""

from collections.abc import Callable
from contextlib import closing
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fastvqa.data.batch import NO_LABEL
from fastvqa.data.vocabulary import MAX_CLASSES
from fastvqa.engine.best_epoch import BestEpoch
from fastvqa.engine.device import autocast, choose_device
from fastvqa.engine.kernel_check import KernelCheck
from fastvqa.engine.plugins import resolve
from fastvqa.engine.tensor_data import TensorCollator, TensorData, check_range
from fastvqa.engine.trainer import Trainer
from fastvqa.methods.model import VQAModel
from fastvqa.models import Backbone, Spec, backbone_class
from fastvqa.utils.errors import InputError
from fastvqa.utils.public import preserved_generators

# What these set happens before or after the training of a whole run, and so would have no effect here.
_SETTINGS_OF_RUNS = (
    "calibration",
    "factorise",
    "holdout",
    "init_from",
    "memory",
    "min_answer_count",
    "min_word_groups",
    "rank",
    "rank_ratio",
    "text_encoder",
    "word_vectors",
)
_RESERVED_TOKENS = 2  # padding and the unknown word, which a backbone adds to the words of its `Spec`
_MAX_FITTING_QUESTIONS = 8192  # of val, on which a method fits its temperature; their logits are held at once


def build_model(
    train: TensorData, *, vocabulary_size: int, classes: int, device: str | torch.device | None = None, **settings: Any
) -> VQAModel:
    """Build an untrained model for this training data.

    Args:
        train: The training questions. Their number chooses the default settings, and their answers set the margins.
        vocabulary_size: One more than the largest token id of any question.
        classes: The number of answers that the model chooses from.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        **settings: The settings of `fastvqa.api.train`, as in `method="glen", epochs=10`.

    Returns:
        A `torch.nn.Module` on that device.

    Raises:
        InputError: If a setting is unknown or invalid, or the data does not suit the sizes or the backbone.
    """
    _check_size("vocabulary_size", vocabulary_size, _RESERVED_TOKENS)
    _check_size("classes", classes, 2)
    if classes > MAX_CLASSES:
        raise InputError(f"{classes:,} classes is past the limit of {MAX_CLASSES:,}")
    for name in _SETTINGS_OF_RUNS:
        if name in settings:
            raise InputError(f"the setting {name} applies only to a whole run; use fastvqa.api.train")
    _check_is_data("train", train)
    _check_answers("train", train, classes)

    resolved = resolve(settings, len(train))
    backbone = backbone_class(resolved.backbone)
    if backbone.reads_pixels or backbone.tokenise is not Backbone.tokenise:
        raise InputError(f"the backbone {resolved.backbone} reads text or image files itself; use fastvqa.api.train")
    words = [str(token) for token in range(_RESERVED_TOKENS, vocabulary_size)]  # only their number matters
    model = VQAModel(Spec(resolved, words, train.region_width), _answer_counts(train, classes))
    _check_inputs("train", train, model)
    return model.to(choose_device(device))


def fit(model: VQAModel, train: TensorData, val: TensorData, *, compile: bool | None = None) -> dict[str, Any]:
    """Train the model in place, on the step, first-batch check and loop of the `train` command.

    Args:
        model: What `build_model` returned for `train`.
        train: The training questions. Those without an answer are left out.
        val: Questions that are not trained on. They choose the epoch to keep, and RMLVQA's temperature and α.
        compile: True adds torch.compile, and False turns the CUDA graph off.

    Returns:
        `history`, with each epoch's `loss` and `val_accuracy`, and what metrics.json says of a run's training:
        `backend`, `precision`, `step`, `kept_epoch`, `steps`, `skipped_steps` and `train_seconds`.

    Raises:
        InputError: If the data does not suit the model, or training diverges.
    """
    _check_is_model(model)
    for name, data in (("train", train), ("val", val)):
        _check_is_data(name, data)
        _check_answers(name, data, classes=model.counts.shape[1])
        _check_inputs(name, data, model)
    check_range("train.question_types", train.types(), 0, len(model.counts) - 1)
    val_collator = TensorCollator(val, model.device)
    best_epoch = BestEpoch(model, path=None, questions=len(val))

    with preserved_generators(model.device):
        trainer = Trainer(model, lambda dtype: TensorCollator(train, model.device), compile)
        with closing(trainer), trainer.backend_context():
            summary = trainer.run(lambda: _accuracy(model, val_collator), best_epoch)
            _fit_methods(model, val_collator)
    return summary | {"history": trainer.progress.history}


def predict(model: VQAModel, data: TensorData) -> Tensor:
    """Return each question's probabilities [N, classes], on the CPU.

    It puts the model in evaluation mode. Kernels that disagree with plain PyTorch on the first batch are not used.

    Args:
        model: What `build_model` returned.
        data: The questions. They need no answers.

    Raises:
        InputError: If the data does not suit the model, or the model's output is not finite.
    """
    _check_is_model(model)
    _check_is_data("data", data)
    _check_inputs("data", data, model)
    collator = TensorCollator(data, model.device)
    first_rows = collator.by_image(_evaluation_batch_size(model))[0]
    with (
        autocast(model.device, torch.float32),  # the temperature was fitted in float32, whatever the caller's autocast
        KernelCheck(model, checks_cpu=True).context(len(first_rows), lambda: collator.batch(first_rows)),
    ):
        probabilities = _for_each_question(model, collator, lambda features: model.log_probabilities(features).exp())
    nan_rows = probabilities.isnan().any(1).nonzero()
    if len(nan_rows):
        raise InputError(f"the model's output for row {int(nan_rows[0])} of data is not finite")
    return probabilities


def _check_size(name: str, size: Any, smallest: int) -> None:
    if not isinstance(size, Integral) or int(size) < smallest:
        raise InputError(f"{name} must be an int of at least {smallest}, got {size!r}")


def _check_is_model(model: Any) -> None:
    if not isinstance(model, VQAModel):
        raise InputError(f"model must come from fastvqa.engine.build_model, got {type(model).__name__}")


def _check_is_data(name: str, data: Any) -> None:
    if not isinstance(data, TensorData):
        raise InputError(f"{name} must be a fastvqa.engine.TensorData, got {type(data).__name__}")


def _check_answers(name: str, data: TensorData, classes: int) -> None:
    """Refuse data that has no answer at all, or one that is not a class of the model."""
    target, _ = data.labels()
    answers = target[target != NO_LABEL]
    if not len(answers):
        raise InputError(f"{name} has no answers; give its TensorData `answers`")
    check_range(f"{name}.answers", answers, 0, classes - 1)


def _check_inputs(name: str, data: TensorData, model: VQAModel) -> None:
    """Refuse questions and images that the model's backbone cannot read."""
    backbone = model.backbone
    check_range(f"{name}.words", data.words, 0, backbone.vocabulary_size - 1)
    longest = data.longest_question
    if longest > model.settings.max_words:
        raise InputError(
            f"{name} has a question of {longest} tokens, and the model reads {model.settings.max_words}; "
            f"truncate it, or build the model with max_words={longest}"
        )
    if data.region_width != backbone.spec.region_width:
        raise InputError(
            f"{name} has regions of width {data.region_width}, and the model was built for width "
            f"{backbone.spec.region_width} (0 stands for no images)"
        )
    if backbone.reads_boxes and data.boxes is None:
        raise InputError(f"the backbone {model.settings.backbone} reads boxes, and {name} has none")


def _answer_counts(train: TensorData, classes: int) -> Tensor:
    """Return [types + 1, classes]: the total score of each answer for each question type.

    The last row is empty. Methods take it for a type that training did not have.
    """
    target, score = train.labels()
    types = train.types()[:, None].expand_as(target)
    is_answer = target != NO_LABEL
    counts = torch.zeros(int(types.max()) + 2, classes)
    return counts.index_put_((types[is_answer], target[is_answer]), score[is_answer], accumulate=True)


def _evaluation_batch_size(model: VQAModel) -> int:
    """Return the size of one micro-batch of training, which is known to fit in memory."""
    return -(-model.settings.batch_size // model.settings.accumulate)


@torch.no_grad()
def _for_each_question(model: VQAModel, collator: TensorCollator, compute: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """Apply `compute` to the members' features of each batch, and join the results in the order of the questions."""
    model.eval()
    batches = collator.by_image(_evaluation_batch_size(model))
    results = torch.cat([compute(model.encode(collator.batch(rows))).cpu() for rows in batches])
    order = torch.cat([torch.from_numpy(rows) for rows in batches])
    return results[order.argsort()]


def _accuracy(model: VQAModel, collator: TensorCollator) -> float:
    """Return the mean score of the model's best answers. A question without an answer scores 0."""
    best = _for_each_question(model, collator, lambda features: model.log_probabilities(features).argmax(1))
    scores = (collator.score * (collator.target == best[:, None])).sum(1)
    return scores.mean().item()


@torch.no_grad()
def _fit_methods(model: VQAModel, val: TensorCollator) -> None:
    """Have each member's method fit on val what it needs to give probabilities, such as RMLVQA's temperature."""
    features = _for_each_question(model, val, lambda features: torch.stack(features, 1))  # [N, members, width]
    if not features.isfinite().all():
        raise InputError("training diverged: the model's output on val is not finite. Try a lower lr")
    rows = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:_MAX_FITTING_QUESTIONS]
    target = val.target[rows].to(model.device)
    score = val.score[rows].to(model.device)
    for member, x in zip(model.members, features[rows].to(model.device).unbind(1), strict=True):
        member.method.fit(member.method.head_inputs(x.contiguous()), target, score)
