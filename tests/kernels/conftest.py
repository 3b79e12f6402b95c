"""A test that takes `backend` runs once per back end, on CUDA tensors where there is a GPU.

`@pytest.mark.also_on(*routes, **limits)` runs a test again on routes that its small inputs would not take. `ROUTES`
lists them. A limit such as `backend=["cpu"]` keeps those further runs to these values of that parameter.
"""

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels._core import native, products
from fastvqa_kernels._core.backends import why_unavailable
from fastvqa_kernels.cross_entropy import cpu_unlabelled, split

GPU = torch.cuda.is_available()
ROUTES = {  # the fixtures that force each route
    "usual": [],
    "library": ["not_whole"],  # the library's products, which serve AMX, macOS and large inputs
    "tiles": ["tiny_tiles"],  # the route of large and of sharded heads
    "wider-tiles": ["wider_tiles"],
    "bf16-tiles": ["tiny_tiles", "bf16_products"],
}
CPU_ROUTES = ("library", "bf16-tiles")  # which only the cpu back end runs


def forced(name):
    device = "cuda" if GPU and name in ("triton", "cuda") else "cpu"
    if name != "cpu" and (reason := why_unavailable(name, device)):  # a missing C++ library fails the tests
        pytest.skip(f"{name}: {reason}")
    torch.utils.deterministic.fill_uninitialized_memory = True
    torch.use_deterministic_algorithms(device == "cpu")  # fills fresh buffers with NaN, to expose unwritten output
    torch.set_default_device(device if device == "cuda" else None)
    with fk.backend(name):
        yield name
    torch.set_default_device(None)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def not_whole(monkeypatch):
    """Keeps small heads on a CPU from the route that runs whole in C++, so that they take a large head's."""
    monkeypatch.setattr("fastvqa_kernels.cross_entropy.cpu_whole.suits", lambda *_: False)
    monkeypatch.setattr("fastvqa_kernels.lowrank.cpu_whole.suits", lambda *_: False)
    monkeypatch.setattr("fastvqa_kernels._core.shortcut._function", lambda _: None)


@pytest.fixture
def tiny_tiles(monkeypatch, not_whole):
    """Sends every head down the route of large and of sharded ones, with several tiles on several threads."""
    monkeypatch.setattr(split, "suits", lambda *_: True)
    monkeypatch.setattr("fastvqa_kernels.lowrank.routes.loss_fuses_product", lambda *_: False)
    monkeypatch.setattr(cpu_unlabelled, "TILE", 3)
    monkeypatch.setattr(cpu_unlabelled, "count_parts", lambda _: 3)


@pytest.fixture
def wider_tiles(monkeypatch, tiny_tiles):
    """The same route, with tiles that are wider than a vector."""
    monkeypatch.setattr(cpu_unlabelled, "TILE", 100)


@pytest.fixture
def bf16_products(monkeypatch):
    """Products in bfloat16. Below AVX-512 the kernels spell that instruction out, so all the rest runs here too."""
    native.load_cpu()
    if native.simd_level() == "avx512" and not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("this processor has AVX-512 without bfloat16; the narrower instruction sets run this test")
    monkeypatch.setattr(products, "cpu_has_bf16", lambda: True)


@pytest.fixture
def in_bf16(bf16_products):
    yield from forced("cpu")


@pytest.fixture(autouse=True)
def head_route(request):
    for name in ROUTES[getattr(request, "param", "usual")]:
        request.getfixturevalue(name)


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    yield from forced(request.param)


@pytest.fixture(params=["cpu", "triton"])
def fused(request):
    yield from forced(request.param)


@pytest.fixture(params=["reference", "cpu", "triton", "cuda"])
def chi2_backend(request):
    yield from forced(request.param)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=lambda dtype: str(dtype)[6:])
def dtype(request):
    return request.param


def pytest_generate_tests(metafunc):
    routes = [route for mark in metafunc.definition.iter_markers("also_on") for route in mark.args]
    if routes:
        metafunc.parametrize("head_route", ["usual", *routes], indirect=True)


def is_within_limits(item):
    """Whether `also_on` asks for this combination of a route and the test's other parameters."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    route = parameters.get("head_route", "usual")
    if route == "usual":
        return True
    if route in CPU_ROUTES and parameters.get("backend", parameters.get("fused", "cpu")) != "cpu":
        return False
    limits = next(mark.kwargs for mark in item.iter_markers("also_on") if route in mark.args)
    return all(parameters[name] in values for name, values in limits.items())


def pytest_collection_modifyitems(items):
    items[:] = filter(is_within_limits, items)
    for item in items:  # NumPy, which runs the interpreter, warns about lanes that the kernels mask
        item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"))
