"""Each private torch name still does what we rely on, and stands in one file only.

The all-gather's names need several processes, so sharded_checks.py checks them.
"""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from fastvqa_kernels._core import torch_private
from tests.support import ROOT

PRIVATE = re.compile(r"\b(torch|F|nn|dist|forward_ad)(\.\w+)*\._(?!_)\w+|from torch[\w.]* import .*\b_(?!_)\w+")


def test_no_other_file_uses_a_private_name():
    files = [path for folder in ("fastvqa", "kernels", "examples") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in files if PRIVATE.search(path.read_text())] == ["torch_private.py"]


def test_in_dispatch_mode():
    with FlopCounterMode(display=False):
        assert torch_private.in_dispatch_mode()
    assert not torch_private.in_dispatch_mode()


def test_in_batched_backward():
    answers = []
    x = torch.ones(2, requires_grad=True)
    doubled = x * 2
    doubled.register_hook(lambda _: answers.append(torch_private.in_batched_backward()))
    torch.autograd.grad(doubled, x, torch.eye(2), is_grads_batched=True, retain_graph=True)
    torch.autograd.grad(doubled, x, torch.ones(2))
    assert answers == [True, False]


def test_in_transform():
    answers = []

    def function(x):
        answers.append(torch_private.in_transform())
        return x.sum()

    for transformed in (torch.func.grad(function), torch.func.vmap(function), function):
        transformed(torch.ones(2))
    with forward_ad.dual_level():
        function(torch.ones(2))
    assert answers == [True, True, False, True]


def test_in_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert torch_private.in_autocast()
    assert not torch_private.in_autocast()


def test_in_plain_eager_mode():
    answers = []

    def function(x):
        answers.append(torch_private.in_plain_eager_mode())
        return x.sum()

    x = torch.ones(2)
    function(x)
    torch.func.grad(function)(x)
    torch.compile(function, backend="eager", fullgraph=True)(x)
    with warnings.catch_warnings(action="ignore"):  # tracing is deprecated
        torch.jit.trace(function, x, check_trace=False)
    for context in (forward_ad.dual_level(), FlopCounterMode(display=False)):
        with context:
            function(x)
    assert answers == [True, False, False, False, False, False]


def test_without_wrapper():
    assert torch_private.without_wrapper(torch.ops.aten.neg.default)(torch.ones(())) == -1


def test_autocast_disabled():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        with torch_private.autocast_disabled():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_assert_async():
    torch_private.assert_async(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="our message"):
        torch_private.assert_async(torch.tensor(False), "our message")


def test_is_functional():
    answers = [torch_private.is_functional(torch.ones(1))]
    torch.func.functionalize(lambda x: (answers.append(torch_private.is_functional(x)), x)[1])(torch.ones(1))
    assert answers == [False, True]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_linear():
    inputs = torch.randn(3, 5), torch.randn(4, 5), torch.randn(4)
    torch.testing.assert_close(torch_private.onednn_linear(*inputs), F.linear(*inputs))


def test_compile_time():
    @torch_private.compile_time
    def untraceable():
        return len((ROOT / "LICENSE").read_text())

    assert torch.compile(lambda x: x + untraceable(), fullgraph=True, backend="eager")(torch.zeros(())) == untraceable()
