"""Stands in for CUDA graphs on a CPU. Like them, a replay repeats the recorded calls on the recorded memory, and runs
none of the Python that made those calls."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            # Aliases, since autograd copies a gradient that someone else still holds.
            args, kwargs, kept = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda tensor: tensor.data, (args, kwargs or {}, result)
            )
            self.calls.append((func, args, kwargs, kept))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for recorded, fresh in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(recorded, torch.Tensor):
                    recorded.copy_(fresh)


def capture(stages, before):
    before()
    graphs = [Graph() for _ in stages]
    for graph, stage in zip(graphs, stages, strict=True):
        with graph:
            stage()
    return [graph.replay for graph in graphs]
