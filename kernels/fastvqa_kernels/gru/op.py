"""A GRU's state after each sequence's last word."""

import torch.nn.functional as F
from torch import Tensor

from .._core.arguments import as_index, check_shape
from .._core.backends import backend_module, choose_backend, triton_uses_tensor_cores
from .._core.products import product_dtype
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference
from .arguments import PARAMETERS, GRUArgs

_WORKSPACE = ("workspace_0", "workspace_1", "workspace_2")
_WIDTH_MULTIPLE = 8  # 16 bytes of half precision, which cuBLAS wants of a row for its fastest kernels


def _new_outputs(words: Tensor, args: GRUArgs) -> tuple[Tensor, ...]:
    out = args.embedding.new_empty(words.shape[0], args.weight_hh.shape[1])
    return out, *backend_module("gru", args.backend).new_workspace(words, args)


@operator(_new_outputs)
def _prefix_gru(words: Tensor, args: GRUArgs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, first, second, third = _new_outputs(words, args)
    if words.numel():
        backend_module("gru", args.backend).forward(words, args, out, (first, second, third))
    else:
        out.zero_()
    return out, first, second, third


@operator(lambda *arguments: tuple(tensor.new_empty(tensor.shape) for tensor in arguments[-1].parameters))
def _prefix_gru_backward(
    grad_output: Tensor, words: Tensor, first: Tensor, second: Tensor, third: Tensor, args: GRUArgs
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    if not words.numel():
        return tuple(tensor.new_zeros(tensor.shape) for tensor in args.parameters)  # type: ignore[return-value]
    return backend_module("gru", args.backend).backward(grad_output, words, args, (first, second, third))


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    workspace = [getattr(saved, name) for name in _WORKSPACE]
    return dict(zip(PARAMETERS, _prefix_gru_backward(grad_output, saved.words, *workspace, saved.args), strict=True))


register_derivatives(_prefix_gru, _backward, reference.last_state, outputs=("_", *_WORKSPACE))


def _aligned(args: GRUArgs) -> GRUArgs:
    """Pads both widths with zeros for cuBLAS. An added hidden unit stays at zero, so no other unit changes."""
    hidden = args.weight_hh.shape[1]
    more_inputs = -args.embedding.shape[1] % _WIDTH_MULTIPLE
    more_hidden = -hidden % _WIDTH_MULTIPLE

    def pad(tensor: Tensor, *padding: int) -> Tensor:
        return F.pad(tensor, padding) if any(padding) else tensor

    def pad_each_gate(tensor: Tensor, *padding: int) -> Tensor:
        return pad(tensor.unflatten(0, (3, hidden)), *padding).flatten(0, 1)

    return args._replace(
        embedding=pad(args.embedding, 0, more_inputs),
        weight_ih=pad_each_gate(args.weight_ih, 0, more_inputs, 0, more_hidden),
        weight_hh=pad_each_gate(args.weight_hh, 0, more_hidden, 0, more_hidden),
        bias_ih=pad_each_gate(args.bias_ih, 0, more_hidden),
        bias_hh=pad_each_gate(args.bias_hh, 0, more_hidden),
    )


def prefix_gru(
    words: Tensor,  # [B, T]; a sequence ends at its first 0
    embedding: Tensor,  # [V, E]
    weight_ih: Tensor,  # the four parameters of nn.GRUCell
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    *,
    capacity: int | None = None,
) -> Tensor:
    """The GRU's state after each sequence's last word, [B, H], in the embedding's dtype.

    `capacity` promises that the sequences have at most so many words together. A GPU's buffers and products have that
    many rows, so a tight bound saves time. A batch that breaks the promise trips an assert.
    """
    check_shape("embedding", embedding, "V", "E")
    check_shape("weight_hh", weight_hh, 3 * weight_hh.shape[-1], "H")
    check_shape("weight_ih", weight_ih, weight_hh.shape[0], embedding.shape[1])
    check_shape("bias_ih", bias_ih, weight_hh.shape[0])
    check_shape("bias_hh", bias_hh, weight_hh.shape[0])
    if not (embedding.numel() and weight_hh.numel()):
        raise ValueError("embedding and weight_hh must not be empty")
    words, parameters = as_index("words", words), (embedding, weight_ih, weight_hh, bias_ih, bias_hh)
    if words.dim() != 2:
        raise ValueError(f"words must have shape [B, T], got {list(words.shape)}")
    if capacity is not None and capacity < 0:
        raise ValueError(f"capacity must be at least 0, got {capacity}")
    capacity = words.numel() if capacity is None else min(capacity, words.numel())
    backend = choose_backend(*parameters, words)
    args = GRUArgs(*parameters, capacity, product_dtype(embedding, weight_ih, weight_hh), backend)
    if backend == "triton" and not triton_uses_tensor_cores(words.device):
        return reference.last_state(words, _aligned(args))[:, : weight_hh.shape[1]].contiguous()
    return reference.last_state(words, args) if backend == "reference" else _prefix_gru(words, args)[0]
