"""The GRU in plain PyTorch, with static shapes, as torch.compile and CUDA graphs need."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.arguments import assert_all
from .._core.products import to_full_precision
from .arguments import GRUArgs


def assert_capacity(words: Tensor, capacity: int) -> None:
    if capacity < words.numel():
        assert_all(((words == 0).cumsum(1) == 0).sum() <= capacity, "the batch has more words than capacity")


def last_state(words: Tensor, args: GRUArgs) -> Tensor:
    assert_capacity(words, args.capacity)
    embedding, weight_ih, weight_hh, bias_ih, bias_hh = to_full_precision(*args.parameters)
    running = (words == 0).cumsum(1) == 0
    state = embedding.new_zeros(words.shape[0], weight_hh.shape[1])
    for t, from_word in enumerate(F.linear(F.embedding(words, embedding), weight_ih, bias_ih).unbind(1)):
        from_state = F.linear(state, weight_hh, bias_hh) if t else bias_hh
        x, s = from_word.to(state.dtype).chunk(3, -1), from_state.to(state.dtype).chunk(3, -1)
        reset, update = torch.sigmoid(x[0] + s[0]), torch.sigmoid(x[1] + s[1])
        fresh = torch.tanh(x[2] + reset * s[2])
        state = torch.where(running[:, t, None], fresh + update * (state - fresh), state)
    return state.to(args.embedding.dtype)
