"""GLEN's low-rank ensemble, for classifiers that were trained elsewhere.

It factorises each classifier's last layer, averages their probabilities, and fits a temperature to that average.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastvqa.methods import glen
from fastvqa.methods.temperature import fit_temperature
from fastvqa.reliability.rank import Measurement, Trial, ensemble_losses, factorise
from fastvqa.utils.errors import InputError


class _InputRecorder(nn.Module):
    """Takes the last layer's place in a classifier. It records the layer's inputs, and returns zeros at no cost."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.inputs: list[Tensor] = []

    def forward(self, features: Tensor) -> Tensor:
        self.inputs.append(features)
        return features.new_zeros(()).expand(*features.shape[:-1], self.classes)


class LowRankEnsemble(nn.Module):
    """An ensemble that is called as one of its classifiers would be, and returns calibrated probabilities [B, C].

    `glen_ensemble` builds and fits one.

    Attributes:
        bodies: The classifiers without their last layers.
        heads: The last layers, dense or factorised.
        rank: The rank of the heads, or None if they are dense.
        trials: The accuracy and the calibration error on val at each rank that was measured.
        temperature: Divides the log of the mean probability.
    """

    temperature: Tensor

    def __init__(self, classifiers: Sequence[nn.Module], layer: str) -> None:
        super().__init__()
        self.layer = layer
        self.bodies = nn.ModuleList()
        self.heads: Any = nn.ModuleList()
        self.rank: int | None = None
        self.trials: list[Trial] = []
        for classifier in classifiers:
            head = _linear_layer(classifier, layer)
            # The copy shares the weights, so the caller's model stays as it is and no memory is spent twice.
            shared = {id(parameter): parameter for parameter in classifier.parameters()}
            body = copy.deepcopy(classifier, memo=shared)
            body.set_submodule(layer, _InputRecorder(head.out_features))
            self.bodies.append(body)
            self.heads.append(head)
        shapes = {(head.weight.shape, head.bias is None) for head in self.heads}
        if len(shapes) != 1:
            raise InputError("there must be at least one classifier, and their last layers must have one shape")
        self.register_buffer("temperature", torch.ones((), device=next(self.heads.parameters()).device))

    def features(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Call each classifier with these arguments, and return the input [B, M] of its last layer."""
        features = []
        for body in self.bodies:
            recorder = body.get_submodule(self.layer)
            assert isinstance(recorder, _InputRecorder)
            recorder.inputs = []
            body(*args, **kwargs)
            if len(recorder.inputs) != 1 or recorder.inputs[0].ndim != 2:
                raise InputError(f"{self.layer} must be called once, on [batch, features], to be the last layer")
            features.append(recorder.inputs.pop())
        return features

    def mean_log_probabilities(self, features: Sequence[Tensor]) -> Tensor:
        """Return the log of the classifiers' mean probabilities [B, C], before the temperature."""
        return glen.ensemble_log_softmax(list(self.heads), features)

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the calibrated probabilities [B, C] for the arguments of one classifier."""
        log_p = self.mean_log_probabilities(self.features(*args, **kwargs))
        return (log_p / self.temperature).softmax(-1)


@torch.no_grad()
def glen_ensemble(
    classifiers: Sequence[nn.Module],
    layer: str,
    val: Iterable[tuple[Any, Tensor]],
    *,
    rank: int = 0,
    temperature: bool = True,
) -> LowRankEnsemble:
    """Combine trained classifiers into a calibrated low-rank ensemble. The classifiers themselves are not changed.

    Args:
        classifiers: Modules that end in an `nn.Linear` of the same shape.
        layer: The name of that last layer, as in `named_modules()`.
        val: Batches of (inputs, labels) that the classifiers were not trained on. The inputs are a tensor, or a dict of
            tensors that is passed by keyword. The labels are class numbers [B].
        rank: The rank of the factorised layers. With 0, `val` chooses it and how far to shrink the factors, and the
            layers stay dense if factors would be neither better nor smaller.
        temperature: Whether to fit a temperature on `val`.

    Returns:
        A module in evaluation mode, which takes a classifier's arguments and returns probabilities [B, C].

    Raises:
        InputError: If `layer` is not the last linear layer of every classifier, if `val` is empty or its labels are not
            class numbers, or if `rank` is above the layer's full rank.
    """
    ensemble = LowRankEnsemble(classifiers, layer).eval()
    features, target = _encode(ensemble, val)
    _check_labels(target, class_count=len(ensemble.heads[0].weight))
    labels = target.long()[:, None]
    scores = torch.ones_like(labels, dtype=torch.float32)

    def install(heads: list[nn.Module]) -> None:
        ensemble.heads = nn.ModuleList(heads)

    def measure() -> Measurement:
        log_p = ensemble.mean_log_probabilities(features)
        losses = ensemble_losses((log_p, labels, scores), fit_temperature(log_p, labels, scores))
        best_log_p, classes = log_p.max(1)
        correct = (classes == target).double().cpu().numpy()
        return Measurement(correct, correct, best_log_p.exp().double().cpu().numpy(), losses.cpu().numpy())

    ensemble.rank, ensemble.trials = factorise(list(ensemble.heads), install, measure, rank)
    if temperature:
        log_p = ensemble.mean_log_probabilities(features)
        ensemble.temperature.fill_(fit_temperature(log_p, labels, scores))
    return ensemble


def _linear_layer(classifier: nn.Module, name: str) -> nn.Linear:
    """Return the classifier's linear layer of that name, or refuse the name and suggest others."""
    modules = dict(classifier.named_modules())
    layer = modules.get(name)
    if name and isinstance(layer, nn.Linear):
        return layer
    linear_names = [other for other, module in modules.items() if other and isinstance(module, nn.Linear)]
    raise InputError(f"{name!r} is not a linear layer of the classifier; its last are {linear_names[-3:]}")


def _encode(ensemble: LowRankEnsemble, val: Iterable[tuple[Any, Tensor]]) -> tuple[list[Tensor], Tensor]:
    """Run the classifiers over val once, and return each one's features [N, M], and the labels [N]."""
    device = ensemble.temperature.device
    feature_batches = []
    label_batches = []
    for inputs, labels in val:
        if hasattr(inputs, "items"):
            keywords = {name: value.to(device) for name, value in inputs.items()}
            feature_batches.append(ensemble.features(**keywords))
        else:
            feature_batches.append(ensemble.features(inputs.to(device)))
        label_batches.append(torch.as_tensor(labels, device=device))
    if not label_batches:
        raise InputError("val has no batches")
    features = [torch.cat(of_classifier) for of_classifier in zip(*feature_batches, strict=True)]
    return features, torch.cat(label_batches)


def _check_labels(target: Tensor, class_count: int) -> None:
    """Refuse labels that are not class numbers."""
    requirement = "val's labels must be one class number for each input"
    if target.ndim != 1:
        raise InputError(f"{requirement}, but they have the shape {list(target.shape)}")
    if target.is_floating_point():
        raise InputError(f"{requirement}, but they are {target.dtype}")
    if target.min() < 0 or target.max() >= class_count:
        raise InputError(f"{requirement}, from 0 to {class_count - 1}")
