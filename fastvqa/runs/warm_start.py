"""Starts a new run from the weights of a finished one, its source, as `--init-from` asks.

The new run may have other data, and so more words and answers. They are appended to the source's, so the source's
weights fill the first rows of each layer that has grown.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.answers import canonical_answer
from fastvqa.data.dataset import VQADataset
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.model import VQAModel
from fastvqa.models import Backbone
from fastvqa.models.layers import WeightNormLinear
from fastvqa.models.updn import UpDn
from fastvqa.runs.compatibility import compatible_store
from fastvqa.runs.config import RunConfig
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.errors import InputError
from fastvqa.utils.weights import Growth, copy_into, named_tensors, under


class WarmStart:
    """The source run in `folder`, loaded on the CPU and checked to suit the new run's `data`."""

    def __init__(self, folder: RunFolder, data: VQADataset) -> None:
        self.folder = folder
        self.source = TrainedModel.load(folder, torch.device("cpu"), dense=True)
        store = compatible_store(self.source, data)  # which refuses the features of another encoder
        if store is None and data.store is not None:
            raise InputError(f"{folder.path} was trained without images, and {data.name} has them")

    def inherit_config(self, config: RunConfig) -> RunConfig:
        """Return the new run's config, with what follows from its source filled in."""
        source = self.source.config
        min_groups = config.settings.min_word_groups
        source_may_have_rarer_words = source.has_unchecked_words or source.settings.min_word_groups < min_groups
        return replace(
            config,
            source_recipe=source.recipe,
            shares_frozen=self._can_share_frozen(),
            has_unchecked_words=min_groups > 1 and source_may_have_rarer_words,
        )

    def _can_share_frozen(self) -> bool:
        """Return whether the new members can share a frozen backbone, as they can if all start from the same one."""
        members = self.source.model.members
        if len(members) == 1:
            return True
        frozen = _frozen_parameters(members[0].backbone)
        return bool(frozen) and frozen == _frozen_parameters(members[-1].backbone)

    def saved_backbone(self, config: RunConfig) -> Path | None:
        """Return the folder of the source's backbone, or None if the new run names another text encoder."""
        old_name = getattr(self.source.config.settings, "text_encoder", None)
        is_same = getattr(config.settings, "text_encoder", None) == old_name
        return self.folder.backbone if is_same else None

    def extend(self, vocabulary: Vocabulary) -> Vocabulary:
        """Return the source's words and answers in their old order, followed by those that only `vocabulary` has."""
        old = self.source.vocabulary
        old_words = set(old.words)
        old_answers = {canonical_answer(answer, vocabulary.official) for answer in old.answers}
        new_words = [word for word in vocabulary.words if word not in old_words]
        new_answers = [
            answer for answer in vocabulary.answers if canonical_answer(answer, vocabulary.official) not in old_answers
        ]
        return replace(vocabulary, words=old.words + new_words, answers=old.answers + new_answers)

    @torch.no_grad()
    def copy_into(self, model: VQAModel) -> None:
        """Copy the source's weights into `model`, which was built for the vocabulary that `extend` gave.

        The new members take the source's members in turn, starting again if they are more. If the new run has another
        method, only the backbone is copied, and the heads stay as they were initialised.
        """
        old_model = self.source.model
        word_growth = (old_model.backbone.vocabulary_size, model.backbone.vocabulary_size)
        answer_growth = (old_model.counts.shape[1], model.counts.shape[1])
        growth = {word_growth, answer_growth}
        for index, member in enumerate(model.members):
            old_member = old_model.members[index % len(old_model.members)]
            tensors = _backbone_tensors(old_member.backbone, member.backbone)
            self._copy(tensors, member.backbone, growth)
            if type(member.method) is not type(old_member.method):
                continue
            old_methods = [old_member.method, *old_member.auxiliary]
            methods = [member.method, *member.auxiliary]
            for old_method, method in zip(old_methods, methods, strict=False):
                self._copy(_method_tensors(old_method, method), method, growth)

    def _copy(self, tensors: dict[str, Tensor], module: nn.Module, growth: Growth) -> None:
        """Copy a source module's `tensors` into `module`, which may have grown, or gained LoRA adapters."""
        saved = _without_lora_wrappers(tensors)
        targets = _without_lora_wrappers(named_tensors(module))
        # Adapters that the source lacks stay as they were initialised, which changes no output.
        targets = {name: tensor for name, tensor in targets.items() if name in saved or "lora_" not in name}
        copy_into(targets, saved, f"--init-from {self.folder.path}", destination="these settings", growth=growth)
        for name, layer in module.named_modules():
            if isinstance(layer, WeightNormLinear):  # new rows add to the norm, which would shrink the old ones
                layer.gain.mul_(layer.direction.norm() / saved[f"{name}.direction"].norm())


def _frozen_parameters(module: nn.Module) -> set[nn.Parameter]:
    return {parameter for parameter in module.parameters() if not parameter.requires_grad}


def _without_lora_wrappers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Name the tensors as they are named without LoRA, which moves each adapted layer's own under "base_layer"."""
    return {name.replace(".base_layer", ""): tensor for name, tensor in tensors.items()}


def _backbone_tensors(old: Backbone, new: Backbone) -> dict[str, Tensor]:
    """Return the tensors with which the backbone `new` starts: those of `old`, apart from any read-out's.

    A read-out is fitted anew after training. It inherits only which pairs of words the network knows, and those
    only if the source asked at least as many groups to have used them.
    """
    tensors = named_tensors(old)
    if not isinstance(new, UpDn):
        return tensors
    inherited = {name: tensor for name, tensor in tensors.items() if not name.startswith("sentence_readout.")}
    if new.sentence_readout is None:
        return inherited
    inherited |= under("sentence_readout", named_tensors(new.sentence_readout))
    pairs = "sentence_readout.common_pairs"
    if pairs in tensors and old.spec.settings.min_word_groups >= new.spec.settings.min_word_groups:
        inherited[pairs] = tensors[pairs]
    return inherited


def _method_tensors(old: Any, new: Any) -> dict[str, Tensor]:
    """Return the tensors with which the method `new` starts: those of `old`, a method of the same class.

    Buffers that are fitted to the data keep the values of `new`. A head that `old` has only as low-rank factors is
    multiplied out.
    """
    tensors = {name: tensor for name, tensor in named_tensors(old).items() if name not in old.fitted_buffers}
    tensors |= {name: tensor for name, tensor in named_tensors(new).items() if name in new.fitted_buffers}
    for name, head in old.heads.items():
        if isinstance(head, fk.LowRankHead) and name in new.heads:
            prefix = f"heads.{name}"
            weight = (tensors.pop(f"{prefix}.u") @ tensors.pop(f"{prefix}.v")).T  # [answers, width]
            # A plain layer has a weight, and a weight-normalised one has a direction and a gain.
            dense = {"weight": weight, "direction": weight, "gain": weight.norm()}
            for key in dense.keys() & named_tensors(new.heads[name]):
                tensors[f"{prefix}.{key}"] = dense[key]
    return tensors
