"""What torch.onnx or ONNX Runtime lacks of the operators in the scoring path. It needs ONNX's libraries."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from onnxscript import opset20 as op
from torch import Tensor, nn

from fastvqa.models.layers import QuestionGRU

OPSET = 20
_GATES = {"GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}  # torch's, in ONNX's order


class _Recurrent(nn.Module):
    """A GRU or an LSTM of one layer, on [B, T, width], as ONNX's own operator. torch.onnx would fix the length T."""

    def __init__(self, kind: str, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        order = _GATES[kind]
        from_input, from_state, *biases = (p.detach().unflatten(0, (len(order), -1))[order] for p in parameters)
        self.kind, self.width = kind, from_state.shape[2]
        self.weights = [weight.flatten(0, 1)[None] for weight in (from_input, from_state, torch.cat(biases))]

    def forward(self, x: Tensor) -> tuple[Tensor]:
        """The state after each word."""
        attributes = {"hidden_size": self.width} | ({"linear_before_reset": 1} if self.kind == "GRU" else {})
        shape = x.shape[1], 1, x.shape[0], self.width
        inputs = x.transpose(0, 1), *self.weights
        states = torch.onnx.ops.symbolic(self.kind, inputs, attributes, dtype=x.dtype, shape=shape, version=OPSET)
        return (states[:, 0].transpose(0, 1),)


class _QuestionGRU(nn.Module):
    def __init__(self, layer: QuestionGRU) -> None:
        super().__init__()
        self.embedding, self.gru = layer.embedding, _Recurrent("GRU", layer.cell.parameters())

    def forward(self, words: Tensor) -> Tensor:
        return self.gru(self.embedding(words))[0][torch.arange(words.shape[0]), (words > 0).sum(1) - 1]


def _is_plain(layer: nn.RNNBase) -> bool:
    return layer.batch_first and layer.bias and layer.num_layers == 1 and not (layer.bidirectional or layer.proj_size)


def replace_recurrent_layers(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, layer in module.named_children():
            if isinstance(layer, QuestionGRU):
                setattr(module, name, _QuestionGRU(layer))
            elif isinstance(layer, nn.GRU | nn.LSTM) and _is_plain(layer):
                setattr(module, name, _Recurrent(layer.mode, layer.parameters()))


def _searchsorted(ordered: Any, values: Any) -> Any:
    """Bisection, unrolled: the sorted numbers are a constant."""
    places, length = op.Mul(values, 0), ordered.shape[0]
    for power in reversed(range(length.bit_length())):
        further = op.Min(op.Add(places, 2**power), length)
        places = op.Where(op.Less(op.Gather(ordered, op.Sub(further, 1)), values), further, places)
    return places


def _sinh(x: Any) -> Any:
    return op.Mul(op.Sub(op.Exp(x), op.Exp(op.Neg(x))), op.CastLike(0.5, x))


def _asinh(x: Any) -> Any:
    return op.Mul(op.Sign(x), op.Log(op.Add(op.Abs(x), op.Sqrt(op.Add(op.Mul(x, x), op.CastLike(1.0, x))))))


TRANSLATIONS: dict[Callable[..., Any], Any] = {
    torch.ops.aten.searchsorted.Tensor: _searchsorted,
    torch.ops.aten.sinh.default: _sinh,  # ONNX Runtime has these two in float32 alone
    torch.ops.aten.asinh.default: _asinh,
}
