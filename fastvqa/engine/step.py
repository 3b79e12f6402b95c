"""One optimiser step on some questions: run eagerly, or replayed from CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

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

Stage = tuple[int, Callable[[], None]]  # the part of the batch whose random numbers it draws, and its work


class Step:
    """A step is a list of stages, each of which starts from a seed of its own.

    A batch in one part needs one stage. In several parts it must give the same gradient, though χ² weights and SupCon
    join its questions. So each part is computed once for its losses and features, these are weighed together, and each
    part is computed again, with the same random numbers, for its gradient. A plain mean needs no first pass.
    """

    def __init__(
        self, model: VQAModel, optimiser: Optimiser, batches: Batches, dtype: torch.dtype, compiled: bool = False
    ) -> None:
        self.model, self.optimiser, self.batches, self.dtype, self.compiled = model, optimiser, batches, dtype, compiled
        self.device = model.device
        self._sample_losses, self._batch_loss = model.sample_losses, model.batch_loss
        if compiled:  # with eager's random numbers, so that plain PyTorch can check it
            self._sample_losses = torch.compile(model.sample_losses, dynamic=False, options={"fallback_random": True})
            self._batch_loss = torch.compile(model.batch_loss, dynamic=False, options={"fallback_random": True})
        self._questions = torch.ones((), device=self.device)
        self._grus = [module for module in model.modules() if isinstance(module, QuestionGRU)]
        self._parts = batches.sampler.parts

    def __call__(self, indices: Indices, number: int) -> None:
        """Trains on these questions. `number` is the step's place in the run, from which its noise follows."""
        self.batches.advance(indices)
        if self._parts > 1:
            self._questions.fill_(len(indices))
        for part, work in self._stages():
            reseed(derive_seed(self.model.settings.seed, number, rank(), 1 + part), self.device)
            work()

    def _stages(self) -> list[Stage]:
        parts = range(self._parts)
        if self._parts == 1:
            return [(0, self._whole_batch)]
        if self.model.loss_is_a_mean:
            return [(part, partial(self._add_to_mean, part)) for part in parts]
        first_pass: list[Stage] = [(part, partial(self._first_pass, part)) for part in parts]
        return [
            *first_pass,
            (self._parts, self._weigh),
            *((part, partial(self._backward_pass, part)) for part in parts),
        ]

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """The weights and the precision of this step's forward pass."""
        with (
            self.optimiser.working_weights(),
            word_capacity(self._grus, self.batches.most_words),
            autocast(self.device, self.dtype),
        ):
            yield

    def _forward(self, part: int) -> tuple[Batch, Tensor, list[Tensor]]:
        batch = self.batches.part(part)
        # The first-batch check's batches may have been made for another precision or back end.
        if self.dtype == torch.float32 and not reads_float16(self.model):
            batch = batch._replace(regions=batch.regions.float())
        return batch, *self._sample_losses(batch, self.optimiser.progress)

    def _backward(self, outputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> None:
        torch.autograd.backward(outputs, grad_outputs)
        self.optimiser.collect()

    def _scaled_backward(self, loss: Tensor) -> None:
        self._backward([loss], [self.optimiser.counters["scale"].expand_as(loss)])

    def _update(self, loss: Tensor) -> None:
        self.optimiser.update(loss)
        self.batches.finish()

    def _whole_batch(self) -> None:
        self.optimiser.zero_grad()
        with self.forward_context():
            batch, losses, features = self._forward(0)
            loss = self._batch_loss(losses, features, batch)
        self._scaled_backward(loss)
        self._update(loss.detach())

    def _add_to_mean(self, part: int) -> None:
        if part == 0:
            self.optimiser.zero_grad()
            self._loss = torch.zeros(len(self.model.members), device=self.device)
        with self.forward_context():
            _, losses, _ = self._forward(part)
        loss = self.model.sum_outputs(all_gather_rows(losses.T).sum(0)) / self._questions
        self._scaled_backward(loss)
        self._loss += loss.detach()
        if part == self._parts - 1:
            self._update(self._loss)

    def _first_pass(self, part: int) -> None:
        if part == 0:
            self._first_results: list[tuple[Batch, list[Tensor]]] = []
        with self.forward_context():  # with autograd on, so that it takes the kernels of the second pass
            batch, losses, features = self._forward(part)
        no_images = {name: getattr(batch, name)[:0].clone() for name in ("regions", "boxes", "counts")}
        self._first_results.append(
            (batch._replace(**no_images), [t.detach().requires_grad_() for t in (losses, *features)])
        )

    def _weigh(self) -> None:
        self.optimiser.zero_grad()
        batches, outputs = zip(*self._first_results, strict=True)
        losses, *features = zip(*outputs, strict=True)
        with self.forward_context():
            loss = self._batch_loss(torch.cat(losses, 1), [torch.cat(x) for x in features], _joined(batches))
        self._scaled_backward(loss)
        self._loss = loss.detach()

    def _backward_pass(self, part: int) -> None:
        with self.forward_context():
            _, losses, features = self._forward(part)
        pairs = zip((losses, *features), self._first_results[part][1], strict=True)
        used = [(output, seen.grad) for output, seen in pairs if seen.grad is not None and output.requires_grad]
        self._backward([output for output, _ in used], [grad_output for _, grad_output in used])
        if part == self._parts - 1:
            self._update(self._loss)

    @contextmanager
    def without_updates(self) -> Iterator[None]:
        stored = named_tensors(self.model, frozen=False).values()
        buffers = [tensor for tensor in stored if not tensor.requires_grad and tensor is not self.model.counts]
        changing = [*self.optimiser.counters.values(), *buffers]
        before = [tensor.clone() for tensor in changing]
        self.optimiser.counters["held"].fill_(1)
        try:
            yield
        finally:
            for tensor, value in zip(changing, before, strict=True):
                tensor.copy_(value)
            self.optimiser.fused.refresh()

    def warm_up(self, indices: Indices) -> None:
        """Does what the first step would wait for, and leaves the model and the optimiser as they were."""
        if self.compiled:
            with self.without_updates():
                self(indices, 0)

    def close(self) -> None:
        """Frees what must go before the processes part."""


class CUDAGraphStep(Step):
    """After `warm_up`, each stage is one replay. Under torchrun the graphs hold the collectives too."""

    _replays: Sequence[Stage] = ()

    def _stages(self) -> list[Stage]:
        return list(self._replays)

    def warm_up(self, indices: Indices) -> None:
        parts, stages = zip(*super()._stages(), strict=True)
        with self.without_updates():
            self._replays = list(zip(parts, capture_graphs(stages, lambda: self.batches.advance(indices)), strict=True))

    def close(self) -> None:
        self._replays = ()  # NCCL does not shut down while a graph holds its calls


def _joined(parts: Sequence[Batch]) -> Batch:
    """The questions of all parts, without their images."""
    longest = max(part.words.shape[1] for part in parts)
    words = torch.cat([F.pad(part.words, (0, longest - part.words.shape[1])) for part in parts])
    rest = {name: torch.cat([getattr(part, name) for part in parts]) for name in ("image", "group", "target", "score")}
    return parts[0]._replace(words=words, **rest)
