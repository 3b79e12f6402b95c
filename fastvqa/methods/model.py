"""The model that a run trains: one member, or GLEN's ensemble of several.

A member is a backbone, which gives each question a vector of features, with a method's heads on top. A backbone may
also have auxiliary outputs, each of which trains heads of its own that take no part in the answer. After training, the
model may gain a retrieval head, which rescores the answers by similar training questions.

Shapes use B for a batch's questions, M for the backbone's width, C for the answer classes and E for the members.
"""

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
    """A model's predictions for a batch, with all else that a calibration may read."""

    log_p: Tensor  # [B, C] log-probabilities
    # Logits [B, C] for each of the method's heads, averaged over the members, and then those of any retrieval head
    heads: list[Tensor]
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
    """Hash these numbers into a seed, so that tuples which differ a little give unrelated random streams."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class Member(nn.Module):
    """A backbone with a method's heads on its joint output, and in `auxiliary` on each of its auxiliary outputs."""

    def __init__(self, spec: Spec, counts: Tensor) -> None:
        super().__init__()
        settings = spec.settings
        method_type = method_class(settings.member_method)
        backbone_type = backbone_class(settings.backbone, spec.saved, getattr(settings, "vision_tower", True))
        self.backbone = backbone_type(spec)

        keywords = {}
        if method_type.reads_question:
            if not self.backbone.question_width:
                raise InputError(
                    f"{settings.member_method} needs the question's own encoding, "
                    f"which {settings.backbone} does not give"
                )
            keywords["question_width"] = self.backbone.question_width
        new_method = partial(method_type, self.backbone.width, counts, settings, **keywords)
        self.method = new_method()
        self.auxiliary: Any = nn.ModuleList(new_method() for _ in range(self.backbone.auxiliary_outputs))

        for layer in self.modules():
            if isinstance(layer, Dropout):
                layer.is_hashed = settings.hashed_dropout

    def encode(self, batch: Batch) -> Encoding:
        """Run the backbone, and return its output as an `Encoding` even if it gave a bare tensor."""
        output = self.backbone(batch)
        if isinstance(output, Encoding):
            return output
        return Encoding(joint=output, question=None)

    def losses(self, encoding: Encoding, batch: Batch, progress: Tensor) -> list[Tensor]:
        """Return the questions' losses [B] for the backbone's joint output, and then for each auxiliary one."""
        keywords = {"question": encoding.question} if self.method.reads_question else {}
        methods = (self.method, *self.auxiliary)
        outputs = (encoding.joint, *encoding.auxiliary)
        return [method.losses(x, batch, progress, **keywords) for method, x in zip(methods, outputs, strict=True)]

    def forward(self, batch: Batch, progress: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return what `losses` does for this batch, and the backbone's joint output [B, M]."""
        encoding = self.encode(batch)
        return self.losses(encoding, batch, progress), encoding.joint


class VQAModel(nn.Module):
    """One member or several. Calling it gives their training losses; `encode` and then `outputs` give its answers.

    Args:
        spec: What the backbones are built from, with the run's settings.
        counts: [types + 1, C]: how often training gives each answer to each type of question.
        shares_frozen: Whether the members have one copy of their frozen pretrained weights between them.

    Attributes:
        members: The members. Their tensors are stored under `member0`, `member1` and so on.
        memory: The retrieval head, or None. Its tensors are stored under this name.
    """

    member0: Member
    counts: Tensor
    strengths: Tensor  # the χ² radius or the KL temperature of each row of `sample_losses`; empty for a plain mean

    def __init__(self, spec: Spec, counts: Tensor, shares_frozen: bool = True) -> None:
        super().__init__()
        settings = spec.settings
        self.settings = settings
        self.register_buffer("counts", counts)
        self.members: list[Member] = []
        self.memory: Retriever | None = None

        has_frozen_weights = getattr(settings, "freeze", False) or getattr(settings, "lora", 0)
        for index in range(settings.members):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive_seed(settings.seed, index))
                member = Member(spec, counts)
            self.members.append(member)
            self.add_module(f"member{index}", member)
            if shares_frozen and has_frozen_weights and index > 0:
                _share_frozen(self.members[0].backbone, member.backbone)

        member_strengths = settings.radii or settings.kl_temperatures
        outputs_per_member = 1 + len(self.members[0].auxiliary)  # the losses of each are weighted on their own
        strengths = torch.tensor(member_strengths).repeat_interleave(outputs_per_member)
        self.register_buffer("strengths", strengths, persistent=False)

    @property
    def backbone(self) -> Backbone:
        """The first member's backbone. All members read their inputs as it does."""
        return self.members[0].backbone

    @property
    def device(self) -> torch.device:
        """The device that holds the model."""
        return self.counts.device

    # Training

    def forward(self, batch: Batch, progress: Tensor) -> Tensor:
        """Return each member's training loss [E], over the questions of all processes.

        `progress` is a 0-d tensor with the fraction of training that is done.
        """
        losses, features = self.sample_losses(batch, progress)
        return self.batch_loss(losses, features, batch)

    def sample_losses(self, batch: Batch, progress: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Compute the first half of `forward`, in which each question is on its own.

        Returns:
            The losses [rows, B], with a row for each output of each member, and each member's features [B, M].
        """
        results = on_parallel_streams(*(partial(member, batch, progress) for member in self.members))
        rows = []
        features = []
        for member_losses, member_features in results:
            rows.extend(member_losses)
            features.append(member_features)
        return _stack(rows), features

    def batch_loss(self, losses: Tensor, features: Sequence[Tensor], batch: Batch) -> Tensor:
        """Compute the second half of `forward`, which joins the questions, from the results of `sample_losses`.

        Returns:
            [E]: each member's weighted losses, plus its method's term for the whole batch.
        """
        all_losses = all_gather_rows(losses.T).T
        is_labelled = all_gather_rows(batch.target[:, 0]) >= 0
        loss = self.sum_outputs(self.reduce_losses(all_losses, is_labelled))

        pairs = zip(self.members, features, strict=True)
        terms = on_parallel_streams(*(partial(member.method.batch_term, x, batch) for member, x in pairs))
        if isinstance(terms[0], Tensor):
            return loss + _stack(terms)
        if terms[0]:  # a plain number is the same for every member, and adding 0 would cost a launch
            return loss + terms[0]
        return loss

    def reduce_losses(self, losses: Tensor, is_labelled: Tensor) -> Tensor:
        """Reduce losses [rows, B] to [rows], over the labelled questions.

        That is their mean or, under GLEN, a weighted mean that favours the questions with a high loss.
        """
        if self.settings.weighting != "kl":
            # A χ² ball of radius 0 gives the mean, in one launch.
            radii = self.strengths if self.settings.radii else 0.0
            return fk.chi2_dro_loss(losses, radii, mask=is_labelled, dim=-1)
        if self.settings.kl_gradient:
            return fk.kl_dro_loss(losses, self.strengths, mask=is_labelled, dim=-1)
        # Runs of earlier releases treat the weights as constants.
        log_weights = losses.detach() / self.strengths[:, None]
        weights = log_weights.masked_fill(~is_labelled, torch.finfo(losses.dtype).min).softmax(1)
        return (weights * losses).sum(1)

    def sum_outputs(self, loss: Tensor) -> Tensor:
        """Return one loss for each member [E], given one for each output of each member [rows]."""
        if not self.members[0].auxiliary:
            return loss
        return loss.view(len(self.members), -1).sum(1)

    @property
    def loss_is_a_mean(self) -> bool:
        """Whether the loss is a plain mean over the questions, so that micro-batches can be taken one at a time."""
        has_batch_term = type(self.members[0].method).batch_term is not Method.batch_term
        return self.settings.weighting == "none" and not has_batch_term

    # Answering

    @property
    def feature_widths(self) -> list[int]:
        """The width of each tensor that `encode` returns."""
        widths = [self.backbone.width] * len(self.members)
        if self.memory:
            widths.append(self.memory.key_width)
        return widths

    def encode(self, batch: Batch) -> list[Tensor]:
        """Return each member's features [B, M], and then the keys of any retrieval head."""
        encodings = {member: member.encode(batch) for member in self.members}
        features = [encoding.joint for encoding in encodings.values()]
        if self.memory:
            questions, images = self.retrieval_inputs(batch, encodings.get(self.member0))
            features.append(self.memory.key(questions, images))
        return features

    def retrieval_inputs(self, batch: Batch, encoding: Encoding | None = None) -> list[Tensor]:
        """Return the two vectors from which a retrieval head makes its keys: the question's and the image's.

        They always come from `member0`, even while `members` is cut to a subset that leaves it out. `encoding` is that
        member's, if the caller already has it.
        """
        if encoding is None:
            encoding = self.member0.encode(batch)
        return [self.member0.backbone.question_key(encoding), image_vectors(batch, [encoding.joint])]

    def log_probabilities(self, features: Sequence[Tensor]) -> Tensor:
        """Return the model's log-probabilities [B, C], given what `encode` returned."""
        return self.outputs(features).log_p

    def outputs(self, features: Sequence[Tensor]) -> Outputs:
        """Return the model's log-probabilities and its heads' logits, given what `encode` returned."""
        outputs = self._member_outputs(features[: len(self.members)])
        if self.memory is None:
            return outputs
        log_p = self.memory(outputs.log_p, features[-1])
        return Outputs(log_p, [*outputs.heads, log_p], outputs.features)

    def _member_outputs(self, features: Sequence[Tensor]) -> Outputs:
        """Return the members' averaged outputs, before any retrieval head."""
        methods = [member.method for member in self.members]
        heads = self.heads()
        inputs = [method.head_inputs(x) for method, x in zip(methods, features, strict=True)]
        is_one_softmax = _is_one_softmax(methods[0])
        averages_logits = self.settings.average == "logits"

        if is_one_softmax and not averages_logits and isinstance(heads[0], fk.LowRankHead):
            log_p = glen.ensemble_log_softmax(heads, [x for by_head in inputs for x in by_head.values()])
            return Outputs(log_p, [log_p], features)

        logits = [method.logits(by_head) for method, by_head in zip(methods, inputs, strict=True)]
        member_log_p = [method.combine(by_head) for method, by_head in zip(methods, logits, strict=True)]
        log_p = _mean(member_log_p).log_softmax(-1) if averages_logits else glen.log_mean(member_log_p)
        if is_one_softmax:  # then the log-probabilities hold all that the logits do
            return Outputs(log_p, [log_p], features)
        mean_logits = [_mean([by_head[name] for by_head in logits]) for name in logits[0]]
        return Outputs(log_p, mean_logits, features)

    def heads(self) -> list[Any]:
        """Return the last layers of all members, in the members' order."""
        return [head for member in self.members for head in member.method.heads.values()]

    def install(self, heads: Sequence[nn.Module]) -> None:
        """Replace the layers that `heads()` returns by these, in the same order."""
        places = [(member.method.heads, name) for member in self.members for name in member.method.heads]
        for (by_name, name), head in zip(places, heads, strict=True):
            by_name[name] = head


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """Return `torch.stack(tensors)`. For one tensor it is a view, which launches no kernel."""
    if len(tensors) == 1:
        return tensors[0][None]
    return torch.stack(list(tensors))


def _mean(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return torch.stack(tensors).mean(0)


def _is_one_softmax(method: Method) -> bool:
    """Return whether the method's probabilities are the plain softmax of one head, as the fused ensemble assumes."""
    method_type = type(method)
    overrides_prediction = method_type.logits is not Method.logits or method_type.combine is not Method.combine
    return len(method.heads) == 1 and not overrides_prediction


def _share_frozen(first: nn.Module, other: nn.Module) -> None:
    """Replace the frozen weights of `other` by those of `first`, so that all members cost one pretrained model."""
    for name, parameter in first.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            module_name, _, attribute = name.rpartition(".")
            setattr(other.get_submodule(module_name), attribute, parameter)
