"""`--init-from`: a new run that starts from the weights of a finished one."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.answers import canonical_answer
from fastvqa.data.dataset import VQADataset
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.model import VQAModel
from fastvqa.models.layers import WeightNormLinear
from fastvqa.runs.config import RunConfig
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.errors import InputError
from fastvqa.utils.weights import named_tensors


class WarmStart:
    def __init__(self, folder: RunFolder, data: VQADataset) -> None:
        self.folder, self.source = folder, TrainedModel.load(folder, torch.device("cpu"), dense=True)
        if Evaluator(self.source, data).store is not data.store:  # which also refuses the features of another encoder
            raise InputError(f"{folder.path} was trained without images, and {data.name} has them")

    def descendant(self, record: RunConfig) -> RunConfig:
        """Members can share a frozen backbone only if those that they start from had the same."""
        members = self.source.model.members
        frozen = [{weight for weight in member.backbone.parameters() if not weight.requires_grad} for member in members]
        are_alike = len(members) == 1 or (bool(frozen[0]) and frozen[0] == frozen[-1])
        source = self.source.config
        min_groups = record.settings.min_word_groups
        was_laxer = source.has_unchecked_words or source.settings.min_word_groups < min_groups
        return replace(
            record,
            source_recipe=source.recipe,
            shares_frozen=are_alike,
            has_unchecked_words=min_groups > 1 and was_laxer,
        )

    def extend(self, vocabulary: Vocabulary) -> Vocabulary:
        """The source's words and answers in their rows, and then the new ones."""
        old = self.source.vocabulary
        words, answers = set(old.words), {canonical_answer(answer, vocabulary.official) for answer in old.answers}
        return replace(
            vocabulary,
            words=old.words + [word for word in vocabulary.words if word not in words],
            answers=old.answers
            + [a for a in vocabulary.answers if canonical_answer(a, vocabulary.official) not in answers],
        )

    @torch.no_grad()
    def copy_into(self, model: VQAModel) -> None:
        """Members take the source's members in turn. Another method keeps its fresh heads."""
        old = self.source.model
        growth = {
            (old.backbone.vocabulary_size, model.backbone.vocabulary_size),
            (old.counts.shape[1], model.counts.shape[1]),
        }
        for index, member in enumerate(model.members):
            old_member = old.members[index % len(old.members)]
            self._copy(named_tensors(old_member.backbone), member.backbone, growth)
            if type(member.method) is type(old_member.method):
                old_methods, methods = ([each.method, *each.auxiliary] for each in (old_member, member))
                for old_method, method in zip(old_methods, methods, strict=False):
                    self._copy(_dense_tensors(old_method, method), method, growth)

    def _copy(self, tensors: dict[str, Tensor], module: nn.Module, growth: set[tuple[int, int]]) -> None:
        # LoRA moves a layer's own weights under "base_layer", and its adapters start as no change.
        saved = {name.replace(".base_layer", ""): tensor for name, tensor in tensors.items()}
        targets = {name.replace(".base_layer", ""): tensor for name, tensor in named_tensors(module).items()}
        for name in sorted(saved.keys() | {name for name in targets if "lora_" not in name}):
            shapes = [list(side[name].shape) if name in side else "absent" for side in (saved, targets)]
            if "absent" in shapes or not all(a == b or (a, b) in growth for a, b in zip(*shapes, strict=True)):
                raise InputError(
                    f"--init-from {self.folder.path} does not fit these settings: "
                    f"{name} is {shapes[0]} there and {shapes[1]} here"
                )
            targets[name][tuple(map(slice, saved[name].shape))] = saved[name]
        for name, layer in module.named_modules():
            if isinstance(layer, WeightNormLinear):  # new rows add to the norm, which would shrink the old ones
                layer.gain.mul_(layer.direction.norm() / saved[f"{name}.direction"].norm())


def _dense_tensors(old: Any, new: Any) -> dict[str, Tensor]:
    """The tensors of the method `old`, with any head that was stored only as its factors multiplied out."""
    tensors = {name: tensor for name, tensor in named_tensors(old).items() if name not in old.fitted_buffers}
    tensors |= {name: tensor for name, tensor in named_tensors(new).items() if name in new.fitted_buffers}
    for name, head in old.heads.items():
        if isinstance(head, fk.LowRankHead) and name in new.heads:
            weight = (tensors.pop(f"heads.{name}.u") @ tensors.pop(f"heads.{name}.v")).T
            dense = {"weight": weight, "direction": weight, "gain": weight.norm()}
            tensors |= {f"heads.{name}.{key}": dense[key] for key in dense.keys() & named_tensors(new.heads[name])}
    return tensors
