"""UpDn with RMLVQA and GLEN in plain PyTorch: questions padded to 14 words or more, and one image for each question.

It takes its weights from a fastvqa model, so that tests can compare the two and benchmarks can time them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from fastvqa.data.batch import Batch
from fastvqa.methods.model import Member, VQAModel
from fastvqa.models.layers import WeightNormLinear
from fastvqa.settings import Settings

from . import baselines

WORDS = 14


def per_question(batch: Batch) -> Batch:
    """Return the batch as an ordinary data loader gives it: padded, with a copy of the image for each question."""
    words = F.pad(batch.words, (0, max(WORDS - batch.words.shape[1], 0)))
    return batch._replace(words=words, regions=batch.regions[batch.image], counts=batch.counts[batch.image])


class PlainMember(nn.Module):
    """One member of a model in plain PyTorch, with a copy of that member's weights."""

    def __init__(self, member: Member, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.pairs = list[tuple[Tensor, Tensor]]()  # each parameter, and fastvqa's
        backbone = member.backbone
        method = member.method
        self.embedding = nn.Embedding(*backbone.question.embedding.weight.shape, padding_idx=0)
        self.gru = nn.GRU(settings.word_width, backbone.question_width, batch_first=True)
        self.pairs += zip(self.embedding.parameters(), backbone.question.embedding.parameters(), strict=True)
        self.pairs += zip(self.gru.parameters(), backbone.question.cell.parameters(), strict=True)
        layers = ["key", "query", "attention", "from_question", "from_image"]
        if backbone.gate is not None:
            layers.append("gate")
        for name in layers:
            setattr(self, name, self._linear(getattr(backbone, name)))
        self.dropout = nn.Dropout(settings.attention_dropout)
        last = method.heads["bias" if "bias" in method.heads else "classifier"]
        hidden = [] if isinstance(method.hidden, nn.Dropout) else [self._linear(method.hidden[0]), nn.ReLU()]
        self.classifier = nn.Sequential(*hidden, nn.Dropout(settings.classifier_dropout), self._linear(last))
        for name, buffer in backbone.standardise.named_buffers():
            self.register_buffer(name, buffer.clone())
        if settings.member_method == "rmlvqa":
            self.directions = nn.Parameter(torch.empty(method.heads["cosine"].direction.shape))
            self.register_buffer("margin", method.margin.clone())
            self.pairs.append((self.directions, method.heads["cosine"].direction))
        unclipped = set(method.unclipped_parameters())
        self.unclipped = {parameter for parameter, theirs in self.pairs if theirs in unclipped}
        with torch.no_grad():
            for own, theirs in self.pairs:
                own.copy_(theirs)

    def _linear(self, dense: WeightNormLinear) -> nn.Module:
        """Return a weight-normalised layer of the same shape as `dense`, and add its parameters to `pairs`."""
        outputs, inputs = dense.direction.shape
        layer = weight_norm(nn.Linear(inputs, outputs, dense.bias is not None), dim=None)
        parts = layer.parametrizations.weight
        self.pairs += [(parts.original0, dense.gain), (parts.original1, dense.direction)]
        if dense.bias is not None:
            self.pairs.append((layer.bias, dense.bias))
        return layer

    def question(self, words: Tensor) -> Tensor:
        """Encode the tokens [B, T] as the GRU's state at each question's last word."""
        states, _ = self.gru(self.embedding(words))
        return states[torch.arange(len(words), device=words.device), (words > 0).sum(1) - 1]

    def fuse(self, question: Tensor, batch: Batch) -> Tensor:
        """Attend over each image's regions, and join the result with the encoded question."""
        settings = self.settings
        regions = torch.addcmul(self.shift, batch.regions, self.scale) if settings.standardise else batch.regions
        joint = self.key(regions).relu() * self.query(question).relu()[:, None]
        padding = torch.arange(joint.shape[1], device=joint.device) >= batch.counts[:, None]
        weights = self.attention(self.dropout(joint))[..., 0].masked_fill(padding, -torch.inf).softmax(1)
        attended = torch.bmm(weights[:, None].to(regions.dtype), regions)[:, 0]
        x = self.from_question(question)
        image = self.from_image(F.dropout(attended, settings.feature_dropout, self.training))
        if settings.joint == "product":
            return x.relu() * image.relu()
        return (image * (1 + self.gate(question)) + x).relu()

    def losses(self, question: Tensor, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Return the loss of each sample and the batch's SupCon term, as in the second half of training."""
        settings = self.settings
        x = self.fuse(question, batch)
        target = batch.target.clamp_min(0)
        logits = self.classifier(x).float()
        losses = -(logits.log_softmax(1).gather(1, target) * batch.score).sum(1)
        if settings.member_method != "rmlvqa":
            return losses, 0.0
        unit = F.normalize(x.float())
        margin = self.margin[batch.group]
        instance = 1 - (logits.masked_fill(margin == 1, -1000) / settings.tau).softmax(1)
        labelled = torch.zeros_like(logits).scatter_add(1, target, batch.score) > 0
        margin = margin + settings.noise_std * torch.randn_like(margin)
        margin = torch.where(labelled, settings.beta * margin + (1 - settings.beta) * instance, margin)
        shifted = baselines.margin_logits(F.linear(unit, F.normalize(self.directions)).float(), margin)
        losses = losses - (shifted.log_softmax(1).gather(1, target) * batch.score).sum(1)
        cosine = (unit @ unit.T).float()
        same = target[:, :1] == target[:, 0]
        return losses, (cosine.exp() * ~same).sum().log() - (cosine * same).sum() / same.sum()

    def probabilities(self, question: Tensor, batch: Batch) -> Tensor:
        """Return the answers' probabilities [B, C]. RMLVQA mixes those of its two heads."""
        settings = self.settings
        x = self.fuse(question, batch)
        if settings.member_method != "rmlvqa":
            return self.classifier(x).softmax(1)
        cosine = F.normalize(F.linear(F.normalize(x), F.normalize(self.directions))).softmax(1)
        return settings.alpha * cosine + (1 - settings.alpha) * (
            F.normalize(self.classifier(x)) / settings.tau
        ).softmax(1)


class Plain:
    """A whole model in plain PyTorch, with its optimiser.

    With `compiled`, all but the GRU is compiled: torch.compile does not take nn.GRU. `capturable` lets a CUDA graph
    capture the optimiser's step.
    """

    def __init__(self, model: VQAModel, compiled: bool = False, capturable: bool = False) -> None:
        self.settings = model.settings
        self.members = [PlainMember(member, model.settings).to(model.counts.device) for member in model.members]
        parameters = [parameter for member in self.members for parameter in member.parameters()]
        self.optimiser: torch.optim.Optimizer
        if self.settings.optimiser == "adamax":
            self.optimiser = torch.optim.Adamax(parameters, self.settings.lr, foreach=True, capturable=capturable)
        else:
            groups = [
                {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.settings.weight_decay},
                {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
            ]
            self.optimiser = torch.optim.AdamW(groups, self.settings.lr, fused=True, capturable=capturable)
        wrap = torch.compile if compiled else lambda function: function
        self._losses = wrap(PlainMember.losses)
        self._probabilities = wrap(PlainMember.probabilities)

    def loss(self, batch: Batch) -> Tensor:
        """Return each member's training loss, [members]."""
        found = []
        for index, member in enumerate(self.members):
            losses, term = self._losses(member, member.train().question(batch.words), batch)
            radii = self.settings.radii
            loss = baselines.chi2_loss(losses[None], radii[index])[0] if radii else losses.mean()
            found.append(loss + term)
        return torch.stack(found)

    def update(self, loss: Tensor) -> None:
        """Backpropagate, clip each member's gradients, and take a step."""
        self.optimiser.zero_grad()
        loss.sum().backward()
        for member in self.members:
            nn.utils.clip_grad_norm_([p for p in member.parameters() if p not in member.unclipped], self.settings.clip)
        self.optimiser.step()

    @torch.no_grad()
    def probabilities(self, batch: Batch) -> Tensor:
        """Return the mean of the members' probabilities, [B, C]."""
        by_member = [self._probabilities(member, member.eval().question(batch.words), batch) for member in self.members]
        return torch.stack(by_member).mean(0)
