"""A GRU's state after each sequence's last word, as an operator.

The forward pass also returns a "workspace" for the backward pass: three tensors that only its back end reads.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._core.arguments import as_index, check_shape
from .._core.backends import backend_module, choose_backend, triton_uses_tensor_cores
from .._core.products import product_dtype
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference
from .arguments import PARAMETERS, GRUArgs, Workspace

_WIDTH_MULTIPLE = 8  # 16 bytes of half precision, which cuBLAS wants of a row for its fastest kernels


def _new_outputs(words: Tensor, args: GRUArgs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out = args.embedding.new_empty(words.shape[0], args.weight_hh.shape[1])
    workspace: Workspace = backend_module("gru", args.backend).new_workspace(words, args)
    return out, *workspace


@operator(_new_outputs)
def _prefix_gru(words: Tensor, args: GRUArgs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the last states [B, H] and the workspace."""
    outputs = _new_outputs(words, args)
    out = outputs[0]
    workspace = outputs[1:]
    if words.numel():
        backend_module("gru", args.backend).forward(words, args, out, workspace)
    else:
        out.zero_()
    return outputs


def _fake_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    args = arguments[-1]
    return tuple(parameter.new_empty(parameter.shape) for parameter in args.parameters)


@operator(_fake_gradients)
def _prefix_gru_backward(
    grad_output: Tensor, words: Tensor, workspace_0: Tensor, workspace_1: Tensor, workspace_2: Tensor, args: GRUArgs
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of `args.parameters`."""
    if not words.numel():
        return tuple(tensor.new_zeros(tensor.shape) for tensor in args.parameters)  # type: ignore[return-value]
    workspace = workspace_0, workspace_1, workspace_2
    return backend_module("gru", args.backend).backward(grad_output, words, args, workspace)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    workspace = saved.workspace_0, saved.workspace_1, saved.workspace_2
    gradients = _prefix_gru_backward(grad_output, saved.words, *workspace, saved.args)
    return dict(zip(PARAMETERS, gradients, strict=True))


register_derivatives(
    _prefix_gru, _backward, reference.last_state, outputs=("_", "workspace_0", "workspace_1", "workspace_2")
)


def _padded_for_cublas(args: GRUArgs) -> GRUArgs:
    """Pad the input and hidden widths with zeros. An added hidden unit stays at 0, so no other unit changes."""
    hidden = args.weight_hh.shape[1]
    extra_inputs = -args.embedding.shape[1] % _WIDTH_MULTIPLE
    extra_hidden = -hidden % _WIDTH_MULTIPLE

    def pad(tensor: Tensor, *padding: int) -> Tensor:
        return F.pad(tensor, padding) if any(padding) else tensor

    def pad_each_gate(tensor: Tensor, *padding: int) -> Tensor:
        return pad(tensor.unflatten(0, (3, hidden)), *padding).flatten(0, 1)

    return args._replace(
        embedding=pad(args.embedding, 0, extra_inputs),
        weight_ih=pad_each_gate(args.weight_ih, 0, extra_inputs, 0, extra_hidden),
        weight_hh=pad_each_gate(args.weight_hh, 0, extra_hidden, 0, extra_hidden),
        bias_ih=pad_each_gate(args.bias_ih, 0, extra_hidden),
        bias_hh=pad_each_gate(args.bias_hh, 0, extra_hidden),
    )


def prefix_gru(
    words: Tensor,
    embedding: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    *,
    capacity: int | None = None,
) -> Tensor:
    """Embed sequences of words, run a GRU over them from a state of 0, and return the state after each last word.

    Padding costs no work, and on a CPU, sequences that begin alike share their steps. A word that is out of range
    raises an error on a CPU, and fails a device assertion on a GPU. There it tunes itself on the first call at each
    power of two of the batch size, so call it once before capturing a CUDA graph.

    Args:
        words: The integer ids of B sequences, [B, T]. A sequence ends at its first 0.
        embedding: The words' vectors, [V, E].
        weight_ih: The input weight, as in `nn.GRUCell`, [3H, E].
        weight_hh: The hidden weight, [3H, H].
        bias_ih: The input bias, [3H].
        bias_hh: The hidden bias, [3H].
        capacity: An upper bound on the number of words in the whole batch, B·T by default. A GPU's buffers and
            products have that many rows, so a tight bound saves time. A batch with more words fails an assertion.

    Returns:
        The last states, [B, H], in the embedding's dtype.

    Raises:
        TypeError: If a tensor has the wrong kind of dtype.
        ValueError: If a shape is wrong, a weight is empty, or `capacity` is negative.
    """
    check_shape("embedding", embedding, "V", "E")
    hidden = weight_hh.shape[-1]
    check_shape("weight_hh", weight_hh, 3 * hidden, "H")
    check_shape("weight_ih", weight_ih, 3 * hidden, embedding.shape[1])
    check_shape("bias_ih", bias_ih, 3 * hidden)
    check_shape("bias_hh", bias_hh, 3 * hidden)
    if not (embedding.numel() and weight_hh.numel()):
        raise ValueError("embedding and weight_hh must not be empty")
    words = as_index("words", words)
    if words.dim() != 2:
        raise ValueError(f"words must have shape [B, T], got {list(words.shape)}")
    if capacity is None:
        capacity = words.numel()
    elif capacity < 0:
        raise ValueError(f"capacity must be at least 0, got {capacity}")
    else:
        capacity = min(capacity, words.numel())

    parameters = embedding, weight_ih, weight_hh, bias_ih, bias_hh
    backend = choose_backend(*parameters, words)
    args = GRUArgs(*parameters, capacity, product_dtype(embedding, weight_ih, weight_hh), backend)
    if backend == "reference":
        return reference.last_state(words, args)
    if backend == "triton" and not triton_uses_tensor_cores(
        words.device
    ):  # on this GPU only cuBLAS uses the tensor cores
        return reference.last_state(words, _padded_for_cublas(args))[:, :hidden].contiguous()
    return _prefix_gru(words, args)[0]
