"""Layouts other than the contiguous one, and a record of the operators that a call reaches."""

from torch.utils._python_dispatch import TorchDispatchMode


def transposed(tensor):
    return tensor if tensor.dim() < 2 else tensor.mT.contiguous().mT


def sliced(tensor):
    return tensor.repeat_interleave(2, -1)[..., 1::2]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fastvqa":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))
