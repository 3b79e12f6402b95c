"""The model that a run trains: one member, or GLEN's several."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.methods import METHODS, glen
from fastvqa.methods.weighting import LossWeighting
from fastvqa.models import Spec, build_backbone
from fastvqa.utils.distributed import gather
from fastvqa.utils.errors import InputError

SMALLEST = 1e-35  # the fused softmax gives 0 below this, and a log-probability must stay finite


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class Member(nn.Module):
    def __init__(self, spec: Spec, counts: Tensor) -> None:
        super().__init__()
        self.backbone = build_backbone(spec)
        self.method = METHODS[spec.settings.member_method](self.backbone.width, counts, spec.settings)


class VQAModel(nn.Module):
    counts: Tensor

    def __init__(self, spec: Spec, counts: Tensor) -> None:
        super().__init__()
        self.settings = settings = spec.settings
        if settings.member_method not in METHODS:
            names = ", ".join(METHODS) + ("" if settings.method == "glen" else ", glen")
            raise InputError(f"there is no method {settings.member_method!r} here; choose from {names}")
        self.register_buffer("counts", counts)
        self.members: list[Member] = []
        for index in range(settings.members):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive_seed(settings.seed, index))
                self.members.append(Member(spec, counts))
            self.add_module(f"member{index}", self.members[-1])
            if index and (settings.freeze or settings.lora):
                _share_frozen(self.members[0].backbone, self.members[-1].backbone)
        self.weighting = LossWeighting(settings.weighting, settings.radii or settings.kl_temperatures)

    def forward(self, batch: Batch, progress: Tensor) -> Tensor:
        """Each member's training loss [E], over the rows of all processes."""
        features = self.encode(batch)
        methods = [member.method for member in self.members]
        losses = torch.stack([method.losses(x, batch, progress) for method, x in zip(methods, features, strict=True)])
        weighed = self.weighting(gather(losses.T).T, gather(batch.target[:, 0]) >= 0)
        terms = [method.batch_term(x, batch) for method, x in zip(methods, features, strict=True)]
        return torch.stack([loss + term for loss, term in zip(weighed, terms, strict=True)])

    def encode(self, batch: Batch) -> list[Tensor]:
        return [member.backbone(batch) for member in self.members]

    def log_probabilities(self, features: Sequence[Tensor]) -> Tensor:
        """[B, C]: the log of the members' mean probability."""
        pairs = zip(self.members, features, strict=True)
        return self.from_head_inputs([member.method.head_inputs(x) for member, x in pairs])

    def from_head_inputs(self, inputs: Sequence[dict[str, Tensor]]) -> Tensor:
        methods, heads = [member.method for member in self.members], self.heads()
        if methods[0].single_softmax and isinstance(heads[0], fk.LowRankHead):
            return glen.ensemble_softmax(heads, [z for own in inputs for z in own.values()]).clamp_min_(SMALLEST).log_()
        each = [method.combine(method.logits(own)) for method, own in zip(methods, inputs, strict=True)]
        return each[0] if len(each) == 1 else torch.stack(each).logsumexp(0) - math.log(len(each))

    def heads(self) -> list[Any]:
        return [head for member in self.members for head in member.method.heads.values()]

    def install(self, heads: Sequence[nn.Module]) -> None:
        """Puts these in the places of `heads()`."""
        places = [(member.method.heads, name) for member in self.members for name in member.method.heads]
        for (holder, name), head in zip(places, heads, strict=True):
            holder[name] = head


def _share_frozen(first: nn.Module, other: nn.Module) -> None:
    """Makes the frozen weights of `other` those of `first`, so that members cost one pretrained model in all."""
    for name, parameter in first.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            owner, _, attribute = name.rpartition(".")
            setattr(other.get_submodule(owner), attribute, parameter)
