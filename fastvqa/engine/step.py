"""One optimiser step on a batch of questions: run directly, or replayed from CUDA graphs.

A step is a list of stages, each of which starts from a random seed of its own and can be one CUDA graph. Under
`--accumulate` a batch is computed in several parts, or micro-batches, and must still give the whole batch's gradient.
So there are three lists:

- A batch in one part has one stage.
- If the loss is a plain mean over the questions, each part has one stage, which adds its gradient.
- Otherwise the loss joins the questions, as χ² weights and the contrastive term do. Then each part is computed once for
  its losses and features. One stage takes the whole batch's loss from those, and its gradient with respect to them.
  Each part is then computed again, with the same random numbers, to carry that gradient back to the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvqa.data.batch import Batch
from fastvqa.data.feature_readers import Indices
from fastvqa.engine.batches import Batches, reads_float16
from fastvqa.engine.device import autocast, reseed
from fastvqa.engine.optimiser import Optimiser
from fastvqa.methods.model import VQAModel, derive_seed
from fastvqa.models.words import QuestionGRU, word_capacity
from fastvqa.utils.distributed import all_gather_rows, rank
from fastvqa.utils.streams import capture_graphs
from fastvqa.utils.weights import named_tensors


class Stage(NamedTuple):
    """A piece of a step."""

    part: int  # chooses the seed, so two stages with the same part draw the same random numbers
    run: Callable[[], None]


class _Forward(NamedTuple):
    """The results of one part's forward pass."""

    batch: Batch
    losses: Tensor  # [outputs of all members, questions]
    features: list[Tensor]  # [questions, width] from each member


class Step:
    """Trains a model on one batch at each call.

    The optimiser decides which weights it computes with: the model's own for the eager step, or working copies for the
    fused step.

    Args:
        model: What is trained.
        optimiser: Updates that model.
        batches: Supplies each step's tensors.
        dtype: The precision of autocast.
        compiled: Whether the forward pass goes through torch.compile.
    """

    def __init__(
        self, model: VQAModel, optimiser: Optimiser, batches: Batches, dtype: torch.dtype, compiled: bool = False
    ) -> None:
        self.model = model
        self.optimiser = optimiser
        self.batches = batches
        self.dtype = dtype
        self.compiled = compiled
        self.device = model.device
        self._sample_losses = model.sample_losses
        self._batch_loss = model.batch_loss
        if compiled:  # with the random numbers of uncompiled code, so that plain PyTorch can check it
            self._sample_losses = torch.compile(model.sample_losses, dynamic=False, options={"fallback_random": True})
            self._batch_loss = torch.compile(model.batch_loss, dynamic=False, options={"fallback_random": True})
        self._batch_size = torch.ones((), device=self.device)  # a tensor, so that a graph sees a short last batch
        self._grus = [module for module in model.modules() if isinstance(module, QuestionGRU)]
        self._parts = batches.sampler.parts

    def __call__(self, indices: Indices, number: int) -> None:
        """Train on these questions. `number` is the step's place in the run, from which its noise follows."""
        self.batches.advance(indices)
        if self._parts > 1:
            self._batch_size.fill_(len(indices))
        for stage in self._stages():
            reseed(derive_seed(self.model.settings.seed, number, rank(), 1 + stage.part), self.device)
            stage.run()

    def warm_up(self, indices: Indices) -> None:
        """Do the compiling that the first step would wait for. The model and the optimiser stay as they were."""
        if self.compiled:
            with self.without_updates():
                self(indices, 0)

    def close(self) -> None:
        """Free what must be gone before the process group is shut down."""

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Give the model the weights and the precision of this step's forward pass."""
        with (
            self.optimiser.working_weights(),
            word_capacity(self._grus, self.batches.max_words),
            autocast(self.device, self.dtype),
        ):
            yield

    @contextmanager
    def without_updates(self) -> Iterator[None]:
        """Have the optimiser skip its updates. On leaving, restore its counters and the model's buffers."""
        stored = named_tensors(self.model, frozen=False).values()
        buffers = [tensor for tensor in stored if not tensor.requires_grad and tensor is not self.model.counts]
        may_change = [*self.optimiser.counters.values(), *buffers]
        before = [tensor.clone() for tensor in may_change]
        self.optimiser.counters["held"].fill_(1)
        try:
            yield
        finally:
            for tensor, value in zip(may_change, before, strict=True):
                tensor.copy_(value)
            self.optimiser.fused.refresh()

    def _stages(self) -> Sequence[Stage]:
        """Return whichever of the module's three lists of stages applies."""
        if self._parts == 1:
            return [Stage(0, self._whole_batch)]
        parts = range(self._parts)
        if self.model.loss_is_a_mean:
            return [Stage(part, partial(self._add_to_mean, part)) for part in parts]
        first_pass = [Stage(part, partial(self._first_pass, part)) for part in parts]
        second_pass = [Stage(part, partial(self._second_pass, part)) for part in parts]
        return [*first_pass, Stage(self._parts, self._join_parts), *second_pass]

    # The stages

    def _whole_batch(self) -> None:
        """Take the whole step on a batch in one part."""
        self.optimiser.zero_grad()
        with self.forward_context():
            batch, losses, features = self._forward(0)
            loss = self._batch_loss(losses, features, batch)
        self._scaled_backward(loss)
        self._update(loss.detach())

    def _add_to_mean(self, part: int) -> None:
        """Add one part's term of the mean loss, and its gradient. After the last part, update the weights."""
        if part == 0:
            self.optimiser.zero_grad()
            self._loss = torch.zeros(len(self.model.members), device=self.device)
        with self.forward_context():
            _, losses, _ = self._forward(part)
        loss = self.model.sum_outputs(all_gather_rows(losses.T).sum(0)) / self._batch_size
        self._scaled_backward(loss)
        self._loss += loss.detach()
        if part == self._parts - 1:
            self._update(self._loss)

    def _first_pass(self, part: int) -> None:
        """Keep one part's losses and features as leaves of autograd, and let go of its activations and images."""
        if part == 0:
            self._first_results: list[_Forward] = []
        with self.forward_context():  # with autograd on, so that it takes the kernels of the second pass
            batch, losses, features = self._forward(part)
        no_images = {name: getattr(batch, name)[:0].clone() for name in ("regions", "boxes", "counts")}
        feature_leaves = [x.detach().requires_grad_() for x in features]
        kept = _Forward(batch._replace(**no_images), losses.detach().requires_grad_(), feature_leaves)
        self._first_results.append(kept)

    def _join_parts(self) -> None:
        """Take the whole batch's loss from the first pass. Its gradient is left in the leaves of that pass."""
        self.optimiser.zero_grad()
        batches, losses, features = zip(*self._first_results, strict=True)
        with self.forward_context():
            all_losses = torch.cat(losses, 1)
            all_features = [torch.cat(of_member) for of_member in zip(*features, strict=True)]
            loss = self._batch_loss(all_losses, all_features, _joined(batches))
        self._scaled_backward(loss)
        self._loss = loss.detach()

    def _second_pass(self, part: int) -> None:
        """Compute one part again, and carry its leaves' gradients to the weights. After the last, update those."""
        with self.forward_context():
            _, losses, features = self._forward(part)
        first = self._first_results[part]
        outputs = []
        grad_outputs = []
        for output, leaf in zip((losses, *features), (first.losses, *first.features), strict=True):
            if leaf.grad is not None and output.requires_grad:
                outputs.append(output)
                grad_outputs.append(leaf.grad)
        self._backward(outputs, grad_outputs)
        if part == self._parts - 1:
            self._update(self._loss)

    # What the stages share

    def _forward(self, part: int) -> _Forward:
        batch = self.batches.part(part)
        # In the first-batch check, the batches may have been made for another precision or back end.
        if self.dtype == torch.float32 and not reads_float16(self.model):
            batch = batch._replace(regions=batch.regions.float())
        losses, features = self._sample_losses(batch, self.optimiser.progress)
        return _Forward(batch, losses, features)

    def _backward(self, outputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> None:
        torch.autograd.backward(outputs, grad_outputs)
        self.optimiser.collect()

    def _scaled_backward(self, loss: Tensor) -> None:
        """Backpropagate each member's loss, times the loss scale that float16 needs."""
        self._backward([loss], [self.optimiser.counters["scale"].expand_as(loss)])

    def _update(self, loss: Tensor) -> None:
        self.optimiser.update(loss)
        self.batches.finish()


class CUDAGraphStep(Step):
    """A step in which each stage is the replay of a CUDA graph. Under torchrun the graphs hold the collectives too."""

    _replays: Sequence[Stage] = ()

    def warm_up(self, indices: Indices) -> None:
        """Capture the graphs, which must be done before the first step."""
        stages = super()._stages()
        with self.without_updates():
            replays = capture_graphs([stage.run for stage in stages], lambda: self.batches.advance(indices))
        self._replays = [Stage(stage.part, replay) for stage, replay in zip(stages, replays, strict=True)]

    def close(self) -> None:
        """Free the graphs. NCCL does not shut down while a graph holds its calls."""
        self._replays = ()

    def _stages(self) -> Sequence[Stage]:
        return self._replays


def _joined(parts: Sequence[Batch]) -> Batch:
    """Return one batch with the questions of all parts. The parts come without their images."""
    longest = max(part.words.shape[1] for part in parts)
    words = torch.cat([F.pad(part.words, (0, longest - part.words.shape[1])) for part in parts])
    others = {}
    for name in ("image", "group", "target", "score"):
        others[name] = torch.cat([getattr(part, name) for part in parts])
    return parts[0]._replace(words=words, **others)
