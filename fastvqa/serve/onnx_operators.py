"""Replacements for the operators of a fastvqa model that torch.onnx or ONNX Runtime cannot handle.

This module needs the libraries of the `onnx` extra.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from onnxscript import opset20 as op
from torch import Tensor, nn

from fastvqa.models.words import QuestionGRU

OPSET = 20
# For each of ONNX's gates, its index among torch's. The two libraries stack a layer's gates in different orders.
_TORCH_GATE_INDICES = {"GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def replace_recurrent_layers(model: nn.Module) -> None:
    """Replace the GRUs and LSTMs within `model`, in place, with modules that export as ONNX's own operators.

    torch.onnx would unroll them, which fixes the graph to questions of one length.
    """
    for module in list(model.modules()):
        for name, layer in module.named_children():
            if isinstance(layer, QuestionGRU):
                setattr(module, name, _OnnxQuestionGRU(layer))
            elif isinstance(layer, nn.GRU | nn.LSTM) and _is_replaceable(layer):
                setattr(module, name, _OnnxRecurrentLayer(layer.mode, layer.parameters()))


def _is_replaceable(layer: nn.RNNBase) -> bool:
    is_one_forward_layer = layer.num_layers == 1 and not layer.bidirectional
    return is_one_forward_layer and layer.batch_first and layer.bias and not layer.proj_size


class _OnnxRecurrentLayer(nn.Module):
    """One layer of the `kind` "GRU" or "LSTM", from torch's four parameters. It can be exported, but not run."""

    def __init__(self, kind: str, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        input_weight, state_weight, input_bias, state_bias = (_in_onnx_order(kind, tensor) for tensor in parameters)
        self.kind = kind
        self.width = state_weight.shape[1]
        bias = torch.cat([input_bias, state_bias])
        self.weights = [input_weight[None], state_weight[None], bias[None]]  # ONNX has an axis for the direction

    def forward(self, x: Tensor) -> tuple[Tensor]:
        """Return the state after each word, [B, T, width], in a tuple as torch's layers do. `x` is [B, T, D]."""
        attributes: dict[str, Any] = {"hidden_size": self.width}
        if self.kind == "GRU":
            attributes["linear_before_reset"] = 1  # torch's form of the GRU
        inputs = (x.transpose(0, 1), *self.weights)
        shape = (x.shape[1], 1, x.shape[0], self.width)  # [T, directions, B, width]
        states = torch.onnx.ops.symbolic(self.kind, inputs, attributes, dtype=x.dtype, shape=shape, version=OPSET)
        return (states[:, 0].transpose(0, 1),)


def _in_onnx_order(kind: str, parameter: Tensor) -> Tensor:
    """Reorder the gates that a weight or a bias stacks along its first axis."""
    indices = _TORCH_GATE_INDICES[kind]
    by_gate = parameter.detach().unflatten(0, (len(indices), -1))
    return by_gate[indices].flatten(0, 1)


class _OnnxQuestionGRU(nn.Module):
    """A `QuestionGRU` without its fused operator."""

    def __init__(self, layer: QuestionGRU) -> None:
        super().__init__()
        self.embedding = layer.embedding
        self.gru = _OnnxRecurrentLayer("GRU", layer.cell.parameters())

    def forward(self, words: Tensor) -> Tensor:
        """Return the state after each question's last word. `words` is [B, T], padded with zeros."""
        (states,) = self.gru(self.embedding(words))
        last_word = (words > 0).sum(1) - 1
        return states[torch.arange(words.shape[0]), last_word]


def _searchsorted(ordered: Any, values: Any) -> Any:
    """Count the numbers of `ordered` below each value, by a binary search that is unrolled for its fixed length."""
    length = ordered.shape[0]
    counts = op.Mul(values, 0)
    for power in reversed(range(length.bit_length())):
        trial = op.Min(op.Add(counts, 2**power), length)
        last_counted = op.Gather(ordered, op.Sub(trial, 1))
        counts = op.Where(op.Less(last_counted, values), trial, counts)
    return counts


def _sinh(x: Any) -> Any:
    difference = op.Sub(op.Exp(x), op.Exp(op.Neg(x)))
    return op.Mul(difference, op.CastLike(0.5, x))


def _asinh(x: Any) -> Any:
    """Compute sign(x) · log(|x| + √(x² + 1))."""
    root = op.Sqrt(op.Add(op.Mul(x, x), op.CastLike(1.0, x)))
    return op.Mul(op.Sign(x), op.Log(op.Add(op.Abs(x), root)))


# For torch.onnx.export: the ONNX form of each of these torch operators.
TRANSLATIONS: dict[Callable[..., Any], Any] = {
    torch.ops.aten.searchsorted.Tensor: _searchsorted,
    torch.ops.aten.sinh.default: _sinh,  # ONNX Runtime has these two in float32 alone
    torch.ops.aten.asinh.default: _asinh,
}
