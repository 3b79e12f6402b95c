"""Every operator beside eager and compiled PyTorch. Losses are timed forward plus backward."""

import importlib.util
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels._core.backends import why_unavailable
from fastvqa_kernels._core.products import matmul, onednn_is_faster
from fastvqa_kernels.scoring import reference as scoring_reference

from . import baselines, peers
from .measure import DEVICE

# A head's size is (rows, width, classes). A low-rank head has its rank as a fourth number.
HEADS = [(32, 1024, 3129), (512, 1024, 3129), (256, 256, 100_000)]
# One between VQA's two batches, and two heads that no constant was tuned on.
OTHER_HEADS = [(128, 1024, 3129), (200, 768, 2274), (80, 2048, 1000)]
MILLION = (256, 128, 1_000_000)
SMALL_LANGUAGE_MODEL = (256, 768, 50_257)
MEMORY = (4096, 256, 100_000)
LANGUAGE_MODEL = (8192, 2304, 256_000)


@pytest.fixture(params=["bfloat16"] if DEVICE == "cuda" else ["float32", "bfloat16"])
def dtype(request):
    if request.param == "bfloat16" and DEVICE == "cpu" and not fk.cpu_has_bf16():
        pytest.skip("this processor has no bfloat16, and PyTorch's emulation of it is no fair rival")
    return getattr(torch, request.param)


def on_gpu(*sizes):
    """Return the sizes on a GPU alone, because they would make the CPU's suite too long."""
    return list(sizes) if DEVICE == "cuda" else []


def random(dtype, *shape, scale=1.0, gradient=False):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype).requires_grad_(gradient)


def labels(classes, *shape):
    return torch.randint(classes, shape, device=DEVICE)


def job(function, *inputs, grad_output=None):
    """Return a call of `function` without arguments, which includes the backward pass if an input needs a gradient."""
    leaves = [tensor for tensor in inputs if isinstance(tensor, torch.Tensor) and tensor.requires_grad]
    if leaves:
        return lambda: torch.autograd.grad(function(*inputs), leaves, grad_output)
    return lambda: function(*inputs)


def contenders(ours, theirs, *inputs, grad_output=None, others=None):
    """Return our job, and the rivals' jobs by name: `theirs` eager and compiled, and any `others`."""
    rivals = {"eager": theirs, "compiled": torch.compile(theirs, dynamic=False), **(others or {})}
    make = partial(job, grad_output=grad_output)
    return make(ours, *inputs), {who: make(function, *inputs) for who, function in rivals.items()}


def head(dtype, rows, width, classes):
    """Return a head's random input and weight, which both need gradients."""
    return random(dtype, rows, width, gradient=True), random(dtype, classes, width, scale=width**-0.5, gradient=True)


def head_floor(x, weight):
    """Return the keywords for `race` that give a head's FLOPs, and its three bare matrix products as floors."""
    limit = {"flops": 6 * len(x) * weight.numel(), "dtype": x.dtype}
    if len(weight) >= MILLION[2]:  # the bare products would make the suite too long
        return limit
    x = x.detach()
    weight = weight.detach()
    grad_logits = random(x.dtype, len(x), len(weight))

    def products(multiply):
        return lambda: (multiply(x, weight.T), multiply(grad_logits, weight), multiply(grad_logits.T, x))

    floors = {"bare torch.mm": products(torch.mm)}
    if DEVICE == "cpu" and x.dtype == torch.float32 and onednn_is_faster():
        floors["bare oneDNN"] = products(matmul)
    return {"floors": floors, **limit}


def describe(size):
    return "B={} M={} C={}".format(*size)


def margin_inputs(dtype, rows, width, classes):
    """Return the arguments of `margin_loss`, with three labels a row and 65 question types."""
    score = torch.rand(rows, 3, device=DEVICE)
    table = torch.rand(65, classes, device=DEVICE)
    return *head(dtype, rows, width, classes), labels(classes, rows, 3), score, table, labels(65, rows)


def margin_loss(x, weight, target, score, table, group):
    return fk.angular_margin_cross_entropy(x, weight, target, score, class_margin=table, group=group, noise_std=0.1)


@pytest.mark.parametrize("size", [*HEADS, *OTHER_HEADS], ids=describe)
def test_margin_loss(race, dtype, size):
    inputs = margin_inputs(dtype, *size)
    jobs = contenders(margin_loss, baselines.margin_loss, *inputs)
    race("angular_margin_cross_entropy", describe(size), *jobs, **head_floor(*inputs[:2]))


@pytest.mark.parametrize("size", [*HEADS[1:], MILLION], ids=describe)
def test_arcface(race, dtype, size):
    x, weight = head(dtype, *size)
    target = labels(size[2], size[0])
    module = fk.AngularMarginLoss(*size[1:]).to(DEVICE, dtype)
    ours = job(lambda x, _: module(x, target), x, module.weight)
    _, rivals = contenders(None, baselines.arcface, x, weight, target)
    if size != MILLION and importlib.util.find_spec("pytorch_metric_learning"):
        from pytorch_metric_learning.losses import ArcFaceLoss

        theirs = ArcFaceLoss(size[2], size[1]).to(DEVICE, dtype)
        rivals["pytorch-metric-learning"] = job(lambda x, _: theirs(x, target), x, theirs.W)
    race("AngularMarginLoss", describe(size), ours, rivals, **head_floor(x, weight))


@pytest.mark.parametrize("size", [(32, 3129), (512, 3129), *on_gpu((256, 100_000))], ids=str)
def test_margin_logits(race, size):
    cosine = random(torch.float32, *size, scale=0.3).tanh().requires_grad_()
    margin = torch.rand(size, device=DEVICE)
    jobs = contenders(fk.angular_margin_logits, baselines.margin_logits, cosine, margin, grad_output=margin.clone())
    race("angular_margin_logits", "B={} C={}".format(*size), *jobs, traffic=7 * cosine.nbytes)


@pytest.mark.parametrize("size", [*HEADS, SMALL_LANGUAGE_MODEL, MILLION, *on_gpu(LANGUAGE_MODEL)], ids=describe)
def test_linear_loss(race, dtype, size):
    if size == LANGUAGE_MODEL and torch.cuda.mem_get_info()[1] < 39e9:
        pytest.skip("eager PyTorch needs a GPU of 40 GB here")
    inputs = *head(dtype, *size), labels(size[2], size[0])
    others = peers.linear_losses(size[0], size[2])
    jobs = contenders(fk.linear_cross_entropy, baselines.linear_loss, *inputs, others=others)
    race("linear_cross_entropy", describe(size), *jobs, **head_floor(*inputs[:2]))


@pytest.mark.parametrize("size", HEADS, ids=describe)
def test_binary_loss(race, dtype, size):
    inputs = *head(dtype, *size), labels(size[2], size[0], 3), torch.rand(size[0], 3, device=DEVICE)
    others = {"F.binary_cross_entropy_with_logits": baselines.dense_binary_loss}
    torch.testing.assert_close(
        fk.linear_binary_cross_entropy(*inputs), baselines.binary_loss(*inputs), rtol=1e-2, atol=0
    )
    jobs = contenders(fk.linear_binary_cross_entropy, baselines.binary_loss, *inputs, others=others)
    race("linear_binary_cross_entropy", describe(size), *jobs, **head_floor(*inputs[:2]))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_chunked_linear_loss(race, dtype, reduction):
    size = (1536 if DEVICE == "cuda" else 768, 256, 100_000)
    inputs = *head(dtype, *size), labels(size[2], size[0])
    ours = partial(fk.linear_cross_entropy, reduction=reduction)
    theirs = partial(baselines.linear_loss, reduction=reduction)
    jobs = contenders(lambda *a: ours(*a).float().sum(), lambda *a: theirs(*a).float().sum(), *inputs)
    race(
        f"linear_cross_entropy, chunked, {reduction}",
        describe(size),
        *jobs,
        flops=6 * size[0] * size[1] * size[2],
        dtype=dtype,
    )


@pytest.mark.parametrize("name", ["linear_cross_entropy", "angular_margin_cross_entropy", "lowrank_cross_entropy"])
def test_memory(race, dtype, name):
    if name == "linear_cross_entropy":
        ours = fk.linear_cross_entropy
        theirs = baselines.linear_loss
        inputs = (*head(dtype, *MEMORY), labels(MEMORY[2], MEMORY[0]))
    elif name == "lowrank_cross_entropy":
        ours = lowrank_loss
        theirs = baselines.lowrank_loss
        inputs = lowrank_inputs(dtype, *MEMORY, 64)
    else:
        theirs = baselines.arcface
        inputs = (*head(dtype, *MEMORY), labels(MEMORY[2], MEMORY[0]))
        ours = partial(fk.angular_margin_cross_entropy, target_margin=0.5, scale=64.0)
    race(
        f"{name}, memory",
        describe(MEMORY),
        job(ours, *inputs),
        {"eager": job(theirs, *inputs)},
        dtype=dtype,
        timed=False,
    )


def members(dtype, count, rows, width, classes, rank, gradient=False):
    """Return z, u, v and the bias of low-rank heads. `count` is their leading shape: [] for one, [3] for three."""
    shapes = (rows, width), (width, rank), (rank, classes), (classes,)
    scales = 1, width**-0.5, rank**-0.5, 1
    return [random(dtype, *count, *shape, scale=s, gradient=gradient) for shape, s in zip(shapes, scales, strict=True)]


def lowrank_floor(z, u, v, _):
    """Return the keywords for `race` that give a low-rank head's FLOPs, and its bare products as a floor."""
    flops = 2 * z.shape[-2] * (u.numel() + v.numel())
    return {"floors": {"bare torch.matmul": lambda: z @ u @ v}, "flops": flops, "dtype": z.dtype}


ENSEMBLES = [(*HEADS[0], 64), (*HEADS[1], 64), (*HEADS[1], 256), (*HEADS[1], 700), (*HEADS[2], 64)]
OTHER_RANK_64 = [(*size, 64) for size in OTHER_HEADS]


def with_rank(size):
    return f"{describe(size)} R={size[3]}"


@pytest.mark.parametrize("size", ENSEMBLES, ids=with_rank)
def test_ensemble_softmax(race, dtype, size):
    inputs = members(dtype, [3], *size)
    jobs = contenders(fk.lowrank_ensemble_softmax, baselines.ensemble_softmax, *inputs)
    race("lowrank_ensemble_softmax", f"E=3 {with_rank(size)}", *jobs, **lowrank_floor(*inputs))


@pytest.mark.parametrize("size", [*ENSEMBLES[:2], ENSEMBLES[4], *OTHER_RANK_64], ids=with_rank)
def test_lowrank_softmax(race, dtype, size):
    inputs = members(dtype, [], *size)
    jobs = contenders(fk.lowrank_softmax, baselines.lowrank_softmax, *inputs)
    race("lowrank_softmax", with_rank(size), *jobs, **lowrank_floor(*inputs))


@pytest.mark.parametrize("size", [ENSEMBLES[1], ENSEMBLES[4], (64, *MILLION[1:], 64)], ids=with_rank)
def test_lowrank_predict(race, dtype, size):
    inputs = members(dtype, [3], *size)
    jobs = contenders(fk.lowrank_predict, baselines.lowrank_predict, *inputs)
    race("lowrank_predict", f"E=3 {with_rank(size)}", *jobs, **lowrank_floor(*inputs))


def lowrank_inputs(dtype, *size):
    return *members(dtype, [], *size, gradient=True), labels(size[2], size[0])


def lowrank_loss(z, u, v, bias, target):
    return fk.lowrank_cross_entropy(z, u, v, target, bias=bias)


@pytest.mark.parametrize("size", [*ENSEMBLES[:3], ENSEMBLES[4], (*MILLION, 64), *OTHER_RANK_64], ids=with_rank)
def test_lowrank_loss(race, dtype, size):
    rows, width, classes, rank = size
    jobs = contenders(lowrank_loss, baselines.lowrank_loss, *lowrank_inputs(dtype, *size))
    race("lowrank_cross_entropy", with_rank(size), *jobs, flops=6 * rows * rank * (width + classes), dtype=dtype)


def summed_chi2_loss(losses, radius):
    return fk.chi2_dro_loss(losses, radius).sum()


CHI2 = {
    "chi2_dro_weights": baselines.chi2_weights,
    "chi2_dro_loss": lambda losses, radius: baselines.chi2_loss(losses, radius).sum(),
    "chi2_project": partial(baselines.chi2_weights, most_gain=1.0),
}
CHI2_CASES = [("chi2_dro_weights", size) for size in [(3, 512), (64, 4096), (3, 443_757)]]
CHI2_CASES += [("chi2_dro_loss", (3, 512)), ("chi2_project", (64, 4096))]


@pytest.mark.parametrize("backend", ["cpu"] if DEVICE == "cpu" else ["triton", "cuda"])
@pytest.mark.parametrize(("name", "size"), CHI2_CASES, ids=str)
def test_chi2(race, name, size, backend):
    if reason := why_unavailable(backend, DEVICE):
        pytest.skip(reason)
    losses = torch.empty(size, device=DEVICE).exponential_()
    radius = 2.0
    ours = getattr(fk, name)
    if name == "chi2_dro_loss":
        losses = losses.requires_grad_()
        ours = summed_chi2_loss
    assert (fk.chi2_dro_weights(losses, radius) == 0).any(), "the radius must clip some weights"
    torch.testing.assert_close(ours(losses, radius), CHI2[name](losses, radius), rtol=1e-2, atol=1e-5)
    with nullcontext() if DEVICE == "cpu" else fk.backend(backend):  # forcing it would close the small calls' shortcut
        label = name if DEVICE == "cpu" else f"{name}, {backend}"
        race(label, "{}×{}".format(*size), *contenders(ours, CHI2[name], losses, radius), traffic=2 * losses.nbytes)


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU these operators are plain PyTorch")
@pytest.mark.parametrize("name", ["row_max", "log_odds", "softmax_moments", "mixed_log_softmax"])
def test_scoring(race, name):
    rows, _, classes = HEADS[1]
    logits = random(torch.float32, rows, classes)
    ours = getattr(fk, name)
    theirs = getattr(scoring_reference, name)
    inputs = [logits]
    traffic = logits.nbytes
    if name == "log_odds":
        inputs += [labels(classes, rows), 0.5]
    elif name == "softmax_moments":
        inputs.append(0.5)
    elif name == "mixed_log_softmax":
        inputs += [torch.randn_like(logits), 0.5]
        ours = partial(ours, second_temperature=0.2, temperature=0.1)
        theirs = partial(theirs, second_temperature=0.2, temperature=0.1)
        traffic *= 3
    torch.testing.assert_close(ours(*inputs), theirs(*inputs), rtol=1e-4, atol=1e-4)
    race(name, f"{rows}×{classes}", *contenders(ours, theirs, *inputs), traffic=traffic)
