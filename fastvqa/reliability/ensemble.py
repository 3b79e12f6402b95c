"""GLEN's second half for classifiers that were trained elsewhere."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastvqa.methods import glen
from fastvqa.methods.temperature import fit_temperature
from fastvqa.reliability.rank import Measurement, Trial, factorise
from fastvqa.utils.errors import InputError


class _Recorder(nn.Module):
    """Stands in the last layer's place. It keeps the layer's input, and spends no time on logits."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes, self.seen = classes, list[Tensor]()

    def forward(self, z: Tensor) -> Tensor:
        self.seen.append(z)
        return z.new_zeros(()).expand(*z.shape[:-1], self.classes)


class LowRankEnsemble(nn.Module):
    """Called as a member would be, it returns calibrated probabilities [B, C]."""

    temperature: Tensor

    def __init__(self, classifiers: Sequence[nn.Module], layer: str) -> None:
        super().__init__()
        self.bodies, self.layer = nn.ModuleList(), layer
        self.heads: Any = nn.ModuleList()
        self.rank: int | None = None  # while the last layers are dense
        self.trials = list[Trial]()
        for classifier in classifiers:
            last = dict(classifier.named_modules()).get(layer)
            if not layer or not isinstance(last, nn.Linear):
                linear = [name for name, module in classifier.named_modules() if name and isinstance(module, nn.Linear)]
                raise InputError(f"{layer!r} is not a linear layer of the classifier; its last are {linear[-3:]}")
            # The copy shares the weights, so the caller's model stays as it is and no memory is spent twice.
            body = copy.deepcopy(classifier, {id(parameter): parameter for parameter in classifier.parameters()})
            body.set_submodule(layer, _Recorder(last.out_features))
            self.bodies.append(body)
            self.heads.append(last)
        if len({(head.weight.shape, head.bias is None) for head in self.heads}) != 1:
            raise InputError("there must be at least one classifier, and their last layers must have one shape")
        self.register_buffer("temperature", torch.ones((), device=next(self.heads.parameters()).device))

    def features(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        features = []
        for body in self.bodies:
            seen = body.get_submodule(self.layer).seen = []  # type: ignore[assignment,var-annotated]
            body(*args, **kwargs)
            if len(seen) != 1 or seen[0].ndim != 2:
                raise InputError(f"{self.layer} must be called once, on [batch, features], to be the last layer")
            features.append(seen.pop())
        return features

    def mean_log_probabilities(self, features: Sequence[Tensor]) -> Tensor:
        return glen.ensemble_log_softmax(list(self.heads), features)

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return (self.mean_log_probabilities(self.features(*args, **kwargs)) / self.temperature).softmax(-1)


@torch.no_grad()
def glen_ensemble(
    classifiers: Sequence[nn.Module],
    layer: str,  # the name of the last nn.Linear, as in named_modules()
    val: Iterable[tuple[Any, Tensor]],  # batches of (inputs, labels); a dict of inputs is passed by keyword
    *,
    rank: int = 0,  # 0 halves the layers if that is better on `val`
    temperature: bool = True,
) -> LowRankEnsemble:
    """Factorises each classifier's last layer, averages their probabilities and fits a temperature."""
    ensemble = LowRankEnsemble(classifiers, layer).eval()
    device = ensemble.temperature.device
    batches = []
    for inputs, labels in val:
        keywords = {name: value.to(device) for name, value in inputs.items()} if hasattr(inputs, "items") else None
        features = ensemble.features(**keywords) if keywords else ensemble.features(inputs.to(device))
        batches.append([*features, torch.as_tensor(labels, device=device)])
    if not batches:
        raise InputError("val has no batches")
    *features, target = (torch.cat(column) for column in zip(*batches, strict=True))
    if (
        target.ndim != 1
        or target.is_floating_point()
        or not 0 <= target.min() <= target.max() < len(ensemble.heads[0].weight)
    ):
        raise InputError("val's labels must be one class number for each input")

    def install(heads: list[nn.Module]) -> None:
        ensemble.heads = nn.ModuleList(heads)

    def measure() -> Measurement:
        best, classes = ensemble.mean_log_probabilities(features).max(1)
        correct = (classes == target).double().cpu().numpy()
        return Measurement(correct, correct, best.exp().double().cpu().numpy())

    ensemble.rank, ensemble.trials = factorise(list(ensemble.heads), install, measure, rank)
    if temperature:
        log_p = ensemble.mean_log_probabilities(features)
        ensemble.temperature.fill_(fit_temperature(log_p, target.long(), torch.ones_like(log_p[:, 0])))
    return ensemble
