"""`--init-from`: a new run that starts from the weights of a finished one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.answers import identity
from fastvqa.data.folder import VQADataset, open_folder
from fastvqa.data.question import Question
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.inference.evaluation import store_for
from fastvqa.inference.trained import TrainedModel
from fastvqa.methods.ensemble import VQAModel
from fastvqa.models.layers import WeightNormLinear
from fastvqa.plugins import ROLES, used_settings
from fastvqa.run_folder import RunFolder
from fastvqa.settings import ENSEMBLE, GENERAL, Settings
from fastvqa.training.seeds import seed_run, seeds_in
from fastvqa.utils.errors import InputError
from fastvqa.utils.weights import named_tensors


def source_folder(choices: Mapping[str, Any]) -> RunFolder:
    """From a folder of seeds, each seed starts from its own."""
    folder = RunFolder(Path(choices["init_from"]))
    return seed_run(folder, choices.get("seed", GENERAL["seed"].default)) if seeds_in(folder) else folder


def with_inherited(choices: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the source's settings for the model. Those for training are the new run's own."""
    source = source_folder(choices).read_record(*(choices.get(role) for role in ROLES)).settings
    merged = {name: getattr(source, name) for name in ("backbone", "method", "preset")} | dict(choices)
    if merged["backbone"] != source.backbone:
        raise InputError(f"--init-from is a run of {source.backbone}, so --backbone cannot be {merged['backbone']}")
    if source.is_ensemble and merged["method"] == source.method:
        keeps_shape = not choices.keys() & ENSEMBLE.keys()
        merged = {name: getattr(source, name) for name in (ENSEMBLE if keeps_shape else ["member"])} | merged
    used = used_settings(merged).keys() - GENERAL.keys() - ENSEMBLE.keys()
    if Settings(**{"member": ENSEMBLE["member"].default} | merged).member_method != source.member_method:
        used &= used_settings({"backbone": source.backbone, "method": "baseline"}).keys()
    return {name: value for name, value in vars(source).items() if name in used} | merged


class WarmStart:
    def __init__(self, settings: Settings, data: VQADataset, named: Sequence[str | None]) -> None:
        self.folder = source_folder(vars(settings))
        self.source = TrainedModel.load(self.folder, torch.device("cpu"), *named, dense=True)
        store_for(self.source, data)  # refuses the features of another encoder
        if data.store and self.source.record.encoder is None:
            raise InputError(f"{self.folder.path} was trained without images, and {data.name} has them")
        self._refuse_seen_val(data, *data.train_and_val(settings.holdout))

    def _refuse_seen_val(self, data: VQADataset, train: Sequence[Question], val: Sequence[Question]) -> None:
        """Confidence and risk that are fitted on pictures which the weights have learnt would not hold."""
        record = self.source.record
        if data.fingerprint == record.data_fingerprint:
            earlier = data
        elif record.data_path and Path(record.data_path).is_dir():
            earlier = open_folder(Path(record.data_path))
        else:
            return
        learnt = _marks(earlier.train_and_val(record.settings.holdout)[0], earlier)
        if seen := len(learnt & _marks(val, data) - _marks(train, data)):
            raise InputError(
                f"{self.folder.path} was trained on {seen:,} of the {'pictures' if data.store else 'questions'} in "
                "this run's val, so confidence cannot be fitted there. Keep that run's split, or choose another val"
            )

    def extend(self, vocabulary: Vocabulary) -> Vocabulary:
        """The source's words and answers in their rows, and then the new ones."""
        old = self.source.vocabulary
        words, answers = set(old.words), {identity(answer, vocabulary.official) for answer in old.answers}
        return replace(
            vocabulary,
            words=old.words + [word for word in vocabulary.words if word not in words],
            answers=old.answers + [a for a in vocabulary.answers if identity(a, vocabulary.official) not in answers],
        )

    @torch.no_grad()
    def copy_into(self, model: VQAModel) -> None:
        """Members take the source's members in turn. Another method keeps its fresh heads."""
        old = self.source.model
        growth = {
            (old.members[0].backbone.vocabulary_size, model.members[0].backbone.vocabulary_size),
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


def _marks(questions: Sequence[Question], data: VQADataset) -> set[Any]:
    """What tells the pictures apart across prepared folders: their names and the checksums of their features."""
    if data.store is None:
        return {(question.cut_key, question.id, question.text) for question in questions}
    return {(q.image, data.store.entries[data.store.rows[q.image]].crc32) for q in questions}


def _dense_tensors(old: Any, new: Any) -> dict[str, Tensor]:
    """The tensors of the method `old`, with any head that was stored only as its factors multiplied out."""
    tensors = named_tensors(old)
    for name, head in old.heads.items():
        if isinstance(head, fk.LowRankHead) and name in new.heads:
            weight = (tensors.pop(f"heads.{name}.u") @ tensors.pop(f"heads.{name}.v")).T
            dense = {"weight": weight, "direction": weight, "gain": weight.norm()}
            tensors |= {f"heads.{name}.{key}": dense[key] for key in dense.keys() & named_tensors(new.heads[name])}
    return tensors
