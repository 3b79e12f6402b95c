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
    """The batch as an ordinary data loader gives it."""
    words = F.pad(batch.words, (0, max(WORDS - batch.words.shape[1], 0)))
    return batch._replace(words=words, regions=batch.regions[batch.image], counts=batch.counts[batch.image])


class PlainMember(nn.Module):
    def __init__(self, member: Member, settings: Settings) -> None:
        super().__init__()
        self.settings, self.pairs = settings, list[tuple[Tensor, Tensor]]()  # each parameter, and fastvqa's
        net, method = member.backbone, member.method
        self.embedding = nn.Embedding(*net.question.embedding.weight.shape, padding_idx=0)
        self.gru = nn.GRU(settings.word_width, net.question_width, batch_first=True)
        self.pairs += zip(self.embedding.parameters(), net.question.embedding.parameters(), strict=True)
        self.pairs += zip(self.gru.parameters(), net.question.cell.parameters(), strict=True)
        for name in ("key", "query", "attention", "from_question", "from_image", *["gate"] * (net.gate is not None)):
            setattr(self, name, self._linear(getattr(net, name)))
        self.dropout = nn.Dropout(settings.attention_dropout)
        last = method.heads["bias" if "bias" in method.heads else "classifier"]
        hidden = [] if isinstance(method.hidden, nn.Dropout) else [self._linear(method.hidden[0]), nn.ReLU()]
        self.classifier = nn.Sequential(*hidden, nn.Dropout(settings.classifier_dropout), self._linear(last))
        for name, buffer in net.standardise.named_buffers():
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
        outputs, inputs = dense.direction.shape
        layer = weight_norm(nn.Linear(inputs, outputs, dense.bias is not None), dim=None)
        parts = layer.parametrizations.weight
        self.pairs += [(parts.original0, dense.gain), (parts.original1, dense.direction)]
        self.pairs += [] if dense.bias is None else [(layer.bias, dense.bias)]
        return layer

    def question(self, words: Tensor) -> Tensor:
        states, _ = self.gru(self.embedding(words))
        return states[torch.arange(len(words), device=words.device), (words > 0).sum(1) - 1]

    def fuse(self, question: Tensor, batch: Batch) -> Tensor:
        s = self.settings
        regions = torch.addcmul(self.shift, batch.regions, self.scale) if s.standardise else batch.regions
        joint = self.key(regions).relu() * self.query(question).relu()[:, None]
        padding = torch.arange(joint.shape[1], device=joint.device) >= batch.counts[:, None]
        weights = self.attention(self.dropout(joint))[..., 0].masked_fill(padding, -torch.inf).softmax(1)
        seen = torch.bmm(weights[:, None].to(regions.dtype), regions)[:, 0]
        x, image = self.from_question(question), self.from_image(F.dropout(seen, s.feature_dropout, self.training))
        return x.relu() * image.relu() if s.joint == "product" else (image * (1 + self.gate(question)) + x).relu()

    def losses(self, question: Tensor, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Per-sample losses and SupCon, as in the second half of training."""
        s, x, target = self.settings, self.fuse(question, batch), batch.target.clamp_min(0)
        logits = self.classifier(x).float()
        losses = -(logits.log_softmax(1).gather(1, target) * batch.score).sum(1)
        if s.member_method != "rmlvqa":
            return losses, 0.0
        unit, margin = F.normalize(x.float()), self.margin[batch.group]
        instance = 1 - (logits.masked_fill(margin == 1, -1000) / s.tau).softmax(1)
        labelled = torch.zeros_like(logits).scatter_add(1, target, batch.score) > 0
        margin = margin + s.noise_std * torch.randn_like(margin)
        margin = torch.where(labelled, s.beta * margin + (1 - s.beta) * instance, margin)
        shifted = baselines.margin_logits(F.linear(unit, F.normalize(self.directions)).float(), margin)
        losses = losses - (shifted.log_softmax(1).gather(1, target) * batch.score).sum(1)
        cosine, same = (unit @ unit.T).float(), target[:, :1] == target[:, 0]
        return losses, (cosine.exp() * ~same).sum().log() - (cosine * same).sum() / same.sum()

    def probabilities(self, question: Tensor, batch: Batch) -> Tensor:
        s, x = self.settings, self.fuse(question, batch)
        if s.member_method != "rmlvqa":
            return self.classifier(x).softmax(1)
        cosine = F.normalize(F.linear(F.normalize(x), F.normalize(self.directions))).softmax(1)
        return s.alpha * cosine + (1 - s.alpha) * (F.normalize(self.classifier(x)) / s.tau).softmax(1)


class Plain:
    """With `compiled`, all but the GRU is compiled: torch.compile does not take nn.GRU."""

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
        self._losses, self._probabilities = wrap(PlainMember.losses), wrap(PlainMember.probabilities)

    def loss(self, batch: Batch) -> Tensor:
        found = []
        for index, member in enumerate(self.members):
            losses, term = self._losses(member, member.train().question(batch.words), batch)
            radii = self.settings.radii
            found.append((baselines.chi2_loss(losses[None], radii[index])[0] if radii else losses.mean()) + term)
        return torch.stack(found)

    def update(self, loss: Tensor) -> None:
        self.optimiser.zero_grad()
        loss.sum().backward()
        for member in self.members:
            nn.utils.clip_grad_norm_([p for p in member.parameters() if p not in member.unclipped], self.settings.clip)
        self.optimiser.step()

    @torch.no_grad()
    def probabilities(self, batch: Batch) -> Tensor:
        return torch.stack([self._probabilities(m, m.eval().question(batch.words), batch) for m in self.members]).mean(
            0
        )
