"""FrozenLinear and self_attention."""

import pytest
import torch
import torch.nn.functional as F
from scipy.linalg import hadamard
from torch import nn

import fastvqa_kernels as fk
from fastvqa_kernels._core import products
from fastvqa_kernels.frozen import reference

pytestmark = pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8]
ERRORS = {torch.float32: 2e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.int8: 2e-2}
ACTIVATIONS = {
    "identity": lambda x: x,
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
}
SHAPES = [(1, 1, 40), (7, 65, 3), (13, 200, 131), (430, 64, 70), (9, 1300, 150)]  # rows, inputs, outputs


def distance(found, exact):
    assert found.shape == exact.shape
    return float((found.double() - exact).norm() / exact.norm())


def layer_norm(width):
    norm = nn.LayerNorm(width, eps=0.01)
    nn.init.normal_(norm.weight, 1, 0.3), nn.init.normal_(norm.bias, 0, 0.3)
    return norm


def linear_error(dtype, rows, inputs, outputs, activation):
    x, weight = torch.randn(rows, inputs) * 3 + 1, torch.randn(outputs, inputs) * 2 / inputs**0.5
    bias, norm, residual = torch.randn(outputs), layer_norm(inputs), torch.randn(rows, outputs) / 10
    found = fk.FrozenLinear(weight, bias, dtype=dtype, norm=norm, activation=activation)(x, residual)
    assert found.dtype == torch.float32
    with torch.no_grad():
        exact = ACTIVATIONS[activation](F.linear(norm.double()(x.double()), weight.double(), bias.double()))
    return distance(found, exact + residual)


def attention_error(dtype, sequences, tokens, heads, width):
    qkv = torch.randn(sequences, tokens, 3 * heads * width).to(dtype)
    query, key, value = qkv.double().view(sequences, tokens, 3, heads, width).unbind(2)
    weights = (torch.einsum("nthw,nshw->nhts", query, key) / width**0.5).softmax(-1)
    found = fk.self_attention(qkv, heads)
    assert found.dtype == dtype
    return distance(found, torch.einsum("nhts,nshw->nthw", weights, value).flatten(2))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_matches_float64(backend, dtype, activation):
    assert max(linear_error(dtype, *shape, activation) for shape in SHAPES) < ERRORS[dtype]


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 197, 3, 64), (3, 50, 2, 72), (1, 25, 5, 7)])
def test_attention_matches_float64(backend, dtype, shape):
    assert attention_error(dtype, *shape) < ERRORS[dtype]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_that_the_processor_lacks_is_multiplied_in_float32(backend, dtype, monkeypatch):
    monkeypatch.setattr(products, "cpu_has_bf16", lambda: False)
    assert linear_error(dtype, 13, 200, 131, "gelu") < ERRORS[torch.float32]
    qkv = torch.randn(2, 50, 96).to(dtype)
    assert torch.equal(fk.self_attention(qkv, 2), fk.self_attention(qkv.float(), 2).to(dtype))


def test_products_in_bfloat16(backend, in_bf16):
    assert 1e-4 < max(linear_error(torch.bfloat16, *shape, "gelu") for shape in SHAPES) < ERRORS[torch.bfloat16]
    assert attention_error(torch.bfloat16, 2, 197, 3, 71) < ERRORS[torch.bfloat16]


def test_int8_is_exact_where_nothing_is_rounded(backend):
    """Every byte is at its limit, where a sum of two products would saturate 16 bits."""
    unrotate = torch.tensor(hadamard(64), dtype=torch.float32) / 8
    x = torch.randint(2, (20, 5, 64)) * 254.0 - 127
    weight = torch.tensor([[64.0, 63], [-63, -64], [127, 0], [127, -127]])[torch.randint(4, (33, 5, 32))].flatten(2)
    found = fk.FrozenLinear((weight @ unrotate).flatten(1), dtype=torch.int8)(
        (x @ unrotate).flatten(1), torch.zeros(20, 33)
    )
    assert distance(found, x.flatten(1).double() @ weight.flatten(1).double().T) < 1e-6


@pytest.mark.parametrize(("entry", "weights"), [(63, (64, -64)), (64, (64, -64)), (-65, (63, 64)), (33, (127, -127))])
@pytest.mark.parametrize("half", [0, 2])
def test_int8_is_exact_on_both_sides_of_a_short_sums_limit(backend, entry, weights, half):
    """AVX2 adds eight products in 16 bits where they fit. Here one such sum is near 32,768, among many small ones."""
    unrotate = torch.tensor(hadamard(64), dtype=torch.float32) / 8
    x = torch.randint(-30, 31, (25, 17, 64)).float()
    weight = torch.randint(-30, 31, (33, 17, 64)).float()
    x[:, 0, 0] = weight[:, 0, 0] = 127  # which makes every step 1
    weight[:, 0, 1] = 0
    for word in range(16 + half, 32, 4):
        weight[27, 12, word : word + 2] = torch.tensor(weights)
        x[23, 12, word : word + 2] = entry * torch.tensor(weights).sign()
    layer = fk.FrozenLinear((weight @ unrotate).flatten(1), dtype=torch.int8)
    found = layer((x @ unrotate).flatten(1), torch.zeros(25, 33))
    assert distance(found, x.flatten(1).double() @ weight.flatten(1).double().T) < 2e-6


def test_int8_rounds_as_its_reference_does(backend):
    x, weight = torch.randn(30, 200), torch.randn(50, 200)
    expected = reference.rounded_input(x).double() @ reference.rounded_weight(weight).double().T
    assert distance(fk.FrozenLinear(weight, dtype=torch.int8)(x, torch.zeros(30, 50)), expected) < 1e-3


def test_the_rotation_spares_the_channels_beside_an_outlier(backend):
    x, weight = torch.randn(30, 256), torch.randn(50, 256)
    x[:, 7], weight[:, 7] = 100, 0
    step = 100 / 127
    exact, unrotated = (x @ weight.T).double(), (x / step).round() * step @ weight.T
    assert distance(fk.FrozenLinear(weight, dtype=torch.int8)(x), exact) < 0.5 * distance(unrotated, exact)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_depends_on_no_other(backend, dtype):
    x = torch.randn(2, 300, 96)
    x[0, 0], x[0, 1, 5], x[0, 2, 90] = 0, torch.nan, torch.inf
    layer = fk.FrozenLinear(torch.randn(192, 96) / 10, dtype=dtype, activation="gelu")
    out = layer(x)
    assert out[0, 0].count_nonzero() == 0 and out[0, 1].isnan().all() and not out[0, 2].isfinite().all()
    assert out[0, 3:].isfinite().all() and out[1].isfinite().all()
    if backend == "cpu":
        before = torch.get_num_threads()
        torch.set_num_threads(3)
        try:
            assert torch.equal(layer(x[1, 5:12]), out[1, 5:12])
            assert torch.equal(fk.self_attention(out, 2)[1], fk.self_attention(out[1:], 2)[0])
        finally:
            torch.set_num_threads(before)


def test_it_keeps_its_own_weights_and_takes_any_layout(backend):
    linear, norm = nn.Linear(20, 9), nn.LayerNorm(20, elementwise_affine=False)
    layer, x = fk.FrozenLinear(linear.weight, linear.bias, norm=norm), torch.randn(20, 6).T
    with torch.no_grad():
        expected = linear(norm(x))
        linear.weight.zero_(), linear.bias.zero_()
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer(x), expected)
    assert layer(x[:0]).shape == (0, 9) and layer(x[0]).shape == (9,)
    assert fk.self_attention(torch.randn(0, 4, 12), 2).shape == (0, 4, 4)


def test_bad_arguments_are_named(backend):
    weight = torch.randn(5, 8)
    layer = fk.FrozenLinear(weight)
    for message, call in {
        "x must have shape": lambda: layer(torch.randn(2, 7)),
        "residual must have shape": lambda: layer(torch.randn(2, 8), torch.randn(5)),
        "gets no gradient": lambda: layer(torch.randn(2, 8, requires_grad=True)),
        "bias must have shape": lambda: fk.FrozenLinear(weight, torch.randn(8)),
        "norm must be": lambda: fk.FrozenLinear(weight, norm=nn.RMSNorm(8)),
        "activation must be": lambda: fk.FrozenLinear(weight, activation="relu"),
        "multiple of 3 × heads": lambda: fk.self_attention(torch.randn(1, 2, 9), 2),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_block_traces_whole(backend):
    qkv, out = fk.FrozenLinear(torch.randn(48, 16) / 4, norm=layer_norm(16)), fk.FrozenLinear(torch.randn(16, 16))

    def block(x):
        return out(fk.self_attention(qkv(x), 2), x)

    x = torch.randn(2, 5, 16)
    torch.testing.assert_close(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))
