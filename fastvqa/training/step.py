"""One optimiser step: eager, compiled, or replayed from a CUDA graph."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fastvqa.data.batch import Batch
from fastvqa.methods.ensemble import VQAModel
from fastvqa.training.optimiser import Optimiser
from fastvqa.training.sampler import MicroBatch
from fastvqa.utils.device import autocast
from fastvqa.utils.distributed import world_size


class Step:
    def __init__(self, model: VQAModel, optimiser: Optimiser, dtype: torch.dtype, compiled: bool) -> None:
        self.model, self.optimiser, self.dtype, self.compiled = model, optimiser, dtype, compiled
        self.device = model.counts.device
        capturable, adamax = model.members[0].backbone.capturable, model.settings.optimiser == "adamax"
        self.shared = (
            DistributedDataParallel(model, find_unused_parameters=not capturable) if world_size() > 1 else None
        )
        self.forward: Callable[[Batch, Tensor], Tensor] = self.shared or model
        self.update = optimiser.update
        if compiled:
            self.forward = torch.compile(self.forward, dynamic=False)
            if self.device.type == "cuda" and adamax:  # on a CPU, the C++ kernel already fuses the update
                self.update = torch.compile(self.update, dynamic=False)
        whole = world_size() == 1 and model.settings.accumulate == 1
        self.graphed = compiled and self.device.type == "cuda" and capturable and adamax and whole
        self._graph: tuple[torch.cuda.CUDAGraph, Batch] | None = None

    def __call__(self, parts: Sequence[MicroBatch]) -> None:
        if self._graph is None:
            self._run(parts)
            return
        graph, inputs = self._graph
        for slot, value in zip(inputs, parts[0].batch, strict=True):
            slot.copy_(value)
        graph.replay()

    def _run(self, parts: Sequence[MicroBatch]) -> None:
        for own in self.optimiser.parameters:
            for parameter in own:
                parameter.grad = None
        progress, means = self.optimiser.progress, []
        for part in parts:
            with self.shared.no_sync() if self.shared and part is not parts[-1] else nullcontext():
                with autocast(self.device, self.dtype):
                    losses = self.forward(part.batch, progress) * part.share
                # Every process has the whole batch's loss and its own rows' gradient, which DDP then averages.
                (losses.sum() * (self.optimiser.counters["scale"] * world_size())).backward()
            means.append(losses.detach().mean())
        self.update(torch.stack(means).sum())

    def warm_up(self, parts: Sequence[MicroBatch]) -> None:
        """Compiles and captures, and leaves the model and the optimiser as they were."""
        # DDP regroups its gradients after one step. Taking that step here gives a resumed run the same sums.
        if not self.compiled and self.shared is None:
            return
        changing = [*self.optimiser.counters.values(), *self.model.buffers()]
        before = [tensor.clone() for tensor in changing]
        self.optimiser.counters["held"].fill_(1)
        if self.graphed:
            self._capture(Batch(*(tensor.clone() for tensor in parts[0].batch)))
        else:
            self._run(parts)
        for tensor, value in zip(changing, before, strict=True):
            tensor.copy_(value)

    def _capture(self, inputs: Batch) -> None:
        stream, graph, parts = torch.cuda.Stream(), torch.cuda.CUDAGraph(), [MicroBatch(inputs, 1.0)]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._run(parts)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            self._run(parts)
        self._graph = graph, inputs
