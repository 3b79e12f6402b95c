"""The operators written out densely, independently of `reference`, and the one tolerance rule."""

import pytest
import torch
import torch.nn.functional as F

from fastvqa_kernels._core import noise


def labels(rows, classes, width=3):
    """With missing and repeated labels, and scores that do not sum to 1."""
    target = torch.randint(classes, (rows, width))
    return target.masked_fill(torch.rand(rows, width) < 0.3, -100), torch.rand(rows, width)


def cross_entropy(logits, target, score, smoothing=0.0, reduction="mean"):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    dense = (F.one_hot(target.clamp(min=0), logits.shape[1]) * (score * (target >= 0))[:, :, None]).sum(1)
    dense = (1 - smoothing) * dense + smoothing * dense.mean(1, keepdim=True)
    loss = -(dense * logits.log_softmax(1)).sum(1)
    return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / max(int((target >= 0).any(1).sum()), 1)}[reduction]


def shift(cosine, margin, scale, kind):
    if kind == "cos":
        return scale * (cosine - margin)
    return scale * torch.where(cosine > -margin.cos(), (cosine.acos() + margin).cos(), cosine - margin * margin.sin())


def margin_loss(x, weight, target, score, table, group, target_margin, blend, noise_std, seed, scale, kind, reduction):
    cosine = F.normalize(x) @ F.normalize(weight).T
    cosine = cosine.to(torch.promote_types(x.dtype, torch.float32))
    own = table[group] + noise_std * noise.normal(torch.tensor(seed), *cosine.shape, cosine.dtype)
    margin = own.clone()
    for row, classes in enumerate(target.tolist() if target_margin is not None else []):
        for c in set(classes) - {-100}:
            margin[row, c] = (1 - blend) * own[row, c] + blend * target_margin[row, classes.index(c)]
    return cross_entropy(shift(cosine, margin, scale, kind), target, score, reduction=reduction)


def results(function, inputs):
    """The value, and the gradients under an upstream gradient that differs from entry to entry."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    grad_output = (torch.arange(out.numel()).view(out.shape) % 7 - 2.5) / 2
    gradients = torch.autograd.grad(out, leaves, grad_output.to(out.dtype), allow_unused=True, materialize_grads=True)
    assert [gradient.dtype for gradient in gradients] == [leaf.dtype for leaf in leaves]
    return [out.detach(), *gradients]


def assert_as_exact_as_torch(ours, plain, inputs, dtype=None):
    """Against float64, each error is at most twice plain PyTorch's in the same dtypes, plus a few roundings."""
    exact = results(plain, [tensor.double() for tensor in inputs])
    epsilon = torch.finfo(dtype or inputs[0].dtype).eps
    slack = max(3 * epsilon, 4e-6)
    for place, (found, own, truth) in enumerate(zip(results(ours, inputs), results(plain, inputs), exact, strict=True)):
        assert found.shape == truth.shape
        error, allowed = (found - truth).norm(), 2 * (own - truth).nan_to_num(0, 0, 0).norm()
        # The last term is for results that cancel to exactly 0, as a single class's gradient does.
        limit = allowed + slack * (truth.norm() + 0.1) + 2e-6
        assert error <= limit, f"result {place}: {error:.3g} against {allowed / 2:.3g}"


def raises_on_host(match):
    if torch.empty(0).is_cuda:
        pytest.skip("on a GPU this is a device assert, which test_gpu.py trips in a process of its own")
    return pytest.raises(RuntimeError, match=match)
