"""The model that a run trains: one member, or GLEN's several."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.methods import Method, glen, method_class
from fastvqa.models import Backbone, Encoding, Spec, backbone_class
from fastvqa.models.image_vectors import image_vectors
from fastvqa.models.layers import Dropout
from fastvqa.utils.distributed import all_gather_rows
from fastvqa.utils.errors import InputError
from fastvqa.utils.streams import on_parallel_streams


class Outputs(NamedTuple):
    """What a calibration may look at."""

    log_p: Tensor  # [B, C]
    heads: list[Tensor]  # [B, C] for each of a member's heads: the members' mean logits; then any memory's
    features: Sequence[Tensor]  # [B, M] from each member


class Retriever(Protocol):
    """What a model needs of a retrieval head: a module that rescores the answers by similar training questions."""

    weight: Tensor  # of its scores, beside the network's log-probabilities
    temperature: Tensor  # of their sum

    @property
    def key_width(self) -> int:
        """The width of the vectors that `key` returns."""

    def key(self, questions: Tensor, images: Tensor) -> Tensor:
        """Return the vectors [B, key_width] by which these encoded questions and images are looked up."""

    def __call__(self, log_p: Tensor, keys: Tensor) -> Tensor:
        """Return the network's log-probabilities [B, C], rescored for these keys."""


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class Member(nn.Module):
    def __init__(self, spec: Spec, counts: Tensor) -> None:
        super().__init__()
        settings, method = spec.settings, method_class(spec.settings.member_method)
        self.backbone = backbone_class(settings.backbone, spec.saved, getattr(settings, "vision_tower", True))(spec)
        if method.reads_question and not self.backbone.question_width:
            raise InputError(
                f"{settings.member_method} needs the question's own encoding, which {settings.backbone} does not give"
            )
        extra = {"question_width": self.backbone.question_width} if method.reads_question else {}
        self.method = method(self.backbone.width, counts, settings, **extra)
        self.auxiliary: Any = nn.ModuleList(
            method(self.backbone.width, counts, settings, **extra) for _ in range(self.backbone.auxiliary_outputs)
        )
        for layer in self.modules():
            if isinstance(layer, Dropout):
                layer.is_hashed = settings.hashed_dropout

    def encode(self, batch: Batch) -> Encoding:
        output = self.backbone(batch)
        return output if isinstance(output, Encoding) else Encoding(output, None)

    def losses(self, encoding: Encoding, batch: Batch, progress: Tensor) -> list[Tensor]:
        """[B] for the backbone's joint output, and then for each auxiliary one."""
        extra = {"question": encoding.question} if self.method.reads_question else {}
        pairs = zip((self.method, *self.auxiliary), (encoding.joint, *encoding.auxiliary), strict=True)
        return [method.losses(x, batch, progress, **extra) for method, x in pairs]

    def forward(self, batch: Batch, progress: Tensor) -> tuple[list[Tensor], Tensor]:
        encoding = self.encode(batch)
        return self.losses(encoding, batch, progress), encoding.joint


class VQAModel(nn.Module):
    member0: Member
    counts: Tensor
    strengths: Tensor  # the χ² radius or the KL temperature of each row of losses

    def __init__(self, spec: Spec, counts: Tensor, shares_frozen: bool = True) -> None:
        super().__init__()
        self.settings = settings = spec.settings
        self.register_buffer("counts", counts)
        self.members: list[Member] = []
        # The retrieval head, which is fitted after training. Its tensors are stored under this name.
        self.memory: Retriever | None = None
        for index in range(settings.members):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive_seed(settings.seed, index))
                self.members.append(Member(spec, counts))
            self.add_module(f"member{index}", self.members[-1])
            if shares_frozen and index and (getattr(settings, "freeze", False) or getattr(settings, "lora", 0)):
                _share_frozen(self.members[0].backbone, self.members[-1].backbone)
        outputs = 1 + len(self.members[0].auxiliary)  # the losses of each are weighed on their own
        strengths = [strength for strength in settings.radii or settings.kl_temperatures for _ in range(outputs)]
        self.register_buffer("strengths", torch.tensor(strengths), persistent=False)

    @property
    def backbone(self) -> Backbone:
        """The first member's, which reads its inputs as all of them do."""
        return self.members[0].backbone

    @property
    def device(self) -> torch.device:
        return self.counts.device

    def forward(self, batch: Batch, progress: Tensor) -> Tensor:
        """Each member's training loss [E], over the rows of all processes."""
        return self.batch_loss(*self.sample_losses(batch, progress), batch)

    def sample_losses(self, batch: Batch, progress: Tensor) -> tuple[Tensor, list[Tensor]]:
        """What depends on one question alone: a row of losses for each output of each member, and their features."""
        rows, features = zip(
            *on_parallel_streams(*(partial(member, batch, progress) for member in self.members)), strict=True
        )
        return _stack([row for of_member in rows for row in of_member]), list(features)

    def batch_loss(self, losses: Tensor, features: Sequence[Tensor], batch: Batch) -> Tensor:
        """What joins the questions of a batch: the weights of their losses, and the methods' batch terms."""
        loss = self.sum_outputs(
            self.reduce_losses(all_gather_rows(losses.T).T, all_gather_rows(batch.target[:, 0]) >= 0)
        )
        pairs = zip(self.members, features, strict=True)
        terms = on_parallel_streams(*(partial(member.method.batch_term, x, batch) for member, x in pairs))
        if isinstance(terms[0], Tensor):
            return loss + _stack(terms)
        return loss + terms[0] if terms[0] else loss

    def reduce_losses(self, losses: Tensor, labelled: Tensor) -> Tensor:
        """Reduces each row of per-sample losses [E, B] to the one that its member trains on."""
        if self.settings.weighting != "kl":  # a ball of radius 0 gives the mean, in one launch
            return fk.chi2_dro_loss(losses, self.strengths if self.settings.radii else 0.0, mask=labelled, dim=-1)
        if self.settings.kl_gradient:
            return fk.kl_dro_loss(losses, self.strengths, mask=labelled, dim=-1)
        tilted = (losses.detach() / self.strengths[:, None]).masked_fill(~labelled, torch.finfo(losses.dtype).min)
        return (tilted.softmax(1) * losses).sum(1)

    def sum_outputs(self, loss: Tensor) -> Tensor:
        return loss.view(len(self.members), -1).sum(1) if self.members[0].auxiliary else loss

    @property
    def loss_is_a_mean(self) -> bool:
        return self.settings.weighting == "none" and type(self.members[0].method).batch_term is Method.batch_term

    @property
    def feature_widths(self) -> list[int]:
        return [self.backbone.width] * len(self.members) + ([self.memory.key_width] if self.memory else [])

    def encode(self, batch: Batch) -> list[Tensor]:
        """Each member's vector [B, M], and then the key of any memory."""
        encodings = {member: member.encode(batch) for member in self.members}
        features = [encoding.joint for encoding in encodings.values()]
        if self.memory:
            features.append(self.memory.key(*self.retrieval_inputs(batch, encodings.get(self.member0))))
        return features

    def retrieval_inputs(self, batch: Batch, encoding: Encoding | None = None) -> list[Tensor]:
        """The question and its picture as the first member sees them, even if a subset of members leaves it out."""
        encoding = encoding or self.member0.encode(batch)
        return [self.member0.backbone.question_key(encoding), image_vectors(batch, [encoding.joint])]

    def log_probabilities(self, features: Sequence[Tensor]) -> Tensor:
        """[B, C]: the log of the ensemble's probabilities."""
        return self.outputs(features).log_p

    def outputs(self, features: Sequence[Tensor]) -> Outputs:
        outputs = self._network_outputs(features[: len(self.members)])
        if self.memory is None:
            return outputs
        log_p = self.memory(outputs.log_p, features[-1])
        return Outputs(log_p, [*outputs.heads, log_p], outputs.features)

    def _network_outputs(self, features: Sequence[Tensor]) -> Outputs:
        methods, heads = [member.method for member in self.members], self.heads()
        inputs = [method.head_inputs(x) for method, x in zip(methods, features, strict=True)]
        is_one_softmax = _is_one_softmax(methods[0])
        averages_logits = self.settings.average == "logits"
        if is_one_softmax and not averages_logits and isinstance(heads[0], fk.LowRankHead):
            log_p = glen.ensemble_log_softmax(heads, [z for by_head in inputs for z in by_head.values()])
            return Outputs(log_p, [log_p], features)
        logits = [method.logits(by_head) for method, by_head in zip(methods, inputs, strict=True)]
        by_member = [method.combine(by_head) for method, by_head in zip(methods, logits, strict=True)]
        log_p = _mean(by_member).log_softmax(-1) if averages_logits else glen.log_mean(by_member)
        if is_one_softmax:  # which loses nothing of the logits
            return Outputs(log_p, [log_p], features)
        return Outputs(log_p, [_mean([by_head[name] for by_head in logits]) for name in logits[0]], features)

    def heads(self) -> list[Any]:
        return [head for member in self.members for head in member.method.heads.values()]

    def install(self, heads: Sequence[nn.Module]) -> None:
        """Puts these in the places of `heads()`."""
        places = [(member.method.heads, name) for member in self.members for name in member.method.heads]
        for (holder, name), head in zip(places, heads, strict=True):
            holder[name] = head


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))  # a view launches nothing


def _mean(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).mean(0)


def _is_one_softmax(method: Method) -> bool:
    """Whether its probabilities are the plain softmax of one head, which is what the fused ensemble computes."""
    kind = type(method)
    return len(method.heads) == 1 and kind.logits is Method.logits and kind.combine is Method.combine


def _share_frozen(first: nn.Module, other: nn.Module) -> None:
    """Makes the frozen weights of `other` those of `first`, so that members cost one pretrained model in all."""
    for name, parameter in first.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            owner, _, attribute = name.rpartition(".")
            setattr(other.get_submodule(owner), attribute, parameter)
