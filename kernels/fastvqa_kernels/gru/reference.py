"""The GRU in plain PyTorch, with static shapes, as torch.compile and CUDA graphs need."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.arguments import assert_all
from .._core.products import to_full_precision
from .arguments import GRUArgs


def _is_word(words: Tensor) -> Tensor:
    """Return a mask [B, T] of the positions before each sequence's first 0."""
    return (words == 0).cumsum(1) == 0


def assert_capacity(words: Tensor, capacity: int) -> None:
    """Assert, without waiting for the device, that the sequences have at most `capacity` words together."""
    if capacity < words.numel():
        assert_all(_is_word(words).sum() <= capacity, "the batch has more words than capacity")


def last_state(words: Tensor, args: GRUArgs) -> Tensor:
    """Return the GRU's state [B, H] after each sequence's last word."""
    assert_capacity(words, args.capacity)
    embedding, weight_ih, weight_hh, bias_ih, bias_hh = to_full_precision(*args.parameters)
    is_word = _is_word(words)
    state = embedding.new_zeros(words.shape[0], weight_hh.shape[1])
    from_words = F.linear(F.embedding(words, embedding), weight_ih, bias_ih)  # [B, T, 3H]
    for position, from_word in enumerate(from_words.unbind(1)):
        from_state = F.linear(state, weight_hh, bias_hh) if position > 0 else bias_hh  # the first state is 0
        word_reset, word_update, word_new = from_word.to(state.dtype).chunk(3, -1)
        state_reset, state_update, state_new = from_state.to(state.dtype).chunk(3, -1)
        reset = torch.sigmoid(word_reset + state_reset)
        update = torch.sigmoid(word_update + state_update)
        new = torch.tanh(word_new + reset * state_new)
        state = torch.where(is_word[:, position, None], new + update * (state - new), state)
    return state.to(args.embedding.dtype)
