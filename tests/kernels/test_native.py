"""The C++ library: its checks, instruction sets, threads and processes."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels import check
from fastvqa_kernels._core import native
from fastvqa_kernels.cross_entropy import cpu_whole
from tests.support import ROOT, python

from . import oracle

native.load_cpu()
LEVELS = native.cpu.simd_levels().split()


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS[1:])
def test_the_narrower_instruction_sets(level):
    names = "margin", "head", "lowrank", "tiles", "chi2", "step_operators", "frozen"
    names += "whole", "projected_attention", "sparse_product", "dropout", "bias_head", "gru", "scoring"
    files = [f"tests/kernels/test_{name}.py" for name in names]
    assert (
        f"instruction set {level},"
        in python("-m", "fastvqa_kernels.check", FASTVQA_SIMD=level, TRITON_INTERPRET=None).stdout
    )
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "cpu and not opcheck", *files, FASTVQA_SIMD=level)
    # The tests above name their back end, which closes the shortcut.
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels/test_shortcut.py", FASTVQA_SIMD=level)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "flags", "vector", "scalar"),
    [
        ("x86_64-linux-gnu-g++", "-mavx2 -mfma", r"vfn?madd\d+ps.*ymm", r"vfn?madd\d+ss"),
        (
            "x86_64-linux-gnu-g++",
            "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma",
            r"vfn?madd\d+ps.*zmm",
            r"vfn?madd\d+ss",
        ),
        ("aarch64-linux-gnu-g++", "", r"fml[as]\s+v\d+\.4s", r"fn?m(add|sub)\s+s\d+"),
    ],
    ids=["avx2", "avx512", "neon"],
)
def test_the_hot_loops_are_vector_code(compiler, flags, vector, scalar):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    command = [compiler, "-std=c++20", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-DLEVEL=x", *flags.split()]
    assembly = subprocess.check_output([*command, "-S", "-o-", ROOT / "csrc/cpu/level.cpp"], text=True)
    assert not re.search(r"\b(expf?|sinf?|cosf?|sincosf?|tanhf?)\b", assembly), "a scalar library call"
    for kernel in ("head_loss", "margin_logits", "softmax_sum", "attend", "gru_cells"):
        (body,) = re.findall(rf"^_ZN\w+?\d{kernel}E\w+:$(.*?)\.cfi_endproc", assembly, re.S | re.M)
        # The few scalar ones work on the labelled classes, outside the loops over all classes.
        assert len(re.findall(vector, body)) > 5 * len(re.findall(scalar, body)), kernel


def large_cases():
    """Large enough that every kernel divides its work among threads."""
    (target, score), image, words = oracle.labels(200, 600), torch.randint(50, (200,)), torch.randint(9, (200, 5))
    x, weight, values = torch.randn(200, 96), torch.randn(600, 96) / 10, torch.randn(50, 9, 70)
    u, v = torch.randn(96, 8) / 10, torch.randn(8, 600)
    many = torch.randn(40_000, 96) / 10  # classes, which go in tiles
    return [
        (lambda x, w: fk.angular_margin_cross_entropy(x, w, target, score), [x, many]),
        (lambda z: fk.lowrank_predict(z, torch.eye(96), many.T, k=3)[0] + 0 * z[:, :3], [x]),
        (lambda x, w: fk.angular_margin_cross_entropy(x, w, target, score, noise_std=0.1, seed=1), [x, weight]),
        (lambda *h: fk.lowrank_cross_entropy(*h, target, score), [x, u, v]),
        (lambda *h: fk.lowrank_cross_entropy(*h, target[:90], score[:90]), [x[:90], u, v]),
        (fk.lowrank_softmax, [x, u, v]),
        (lambda x: fk.chi2_dro_weights(x, 2.0), [weight]),
        (lambda k, q: fk.region_attention(k, values, q, torch.full((50,), 9), image), [torch.randn(50, 9, 96) / 9, x]),
        (lambda *p: fk.prefix_gru(words, *p), [torch.randn(9, 4), *torch.nn.GRUCell(4, 150).parameters()]),
        (
            lambda w, q: fk.projected_attention(values, w, None, q, u[:, 0], torch.full((50,), 9), image),
            [torch.randn(96, 70) / 9, x],
        ),
        (lambda x, w: fk.linear((x - 2).relu(), w), [torch.randn(300, 200), torch.randn(600, 200)]),
    ]


def test_threads_change_only_the_rounding_and_runs_repeat_exactly():
    before, cases, found = torch.get_num_threads(), large_cases(), []
    for threads in (1, 3, 3):
        torch.set_num_threads(threads)
        found.append([oracle.results(*case) for case in cases])
    torch.set_num_threads(before)
    torch.testing.assert_close(found[0], found[1], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found[1], found[2], rtol=0, atol=0)


def test_python_threads():
    cases = large_cases()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda case: oracle.results(*case), cases * 3))
        with fk.backend("reference"):
            assert pool.submit(fk.backend_for, torch.ones(1)).result() == "cpu"
    torch.testing.assert_close(found, [oracle.results(*case) for case in cases] * 3, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_loader_workers():
    cases, before = large_cases(), torch.get_num_threads()
    torch.set_num_threads(2)  # the parent has used its thread pool before it forks
    run = torch.no_grad()(lambda i: cases[i][0](*cases[i][1]))
    expected = [run(i) for i in range(len(cases))]
    collator = torch.utils.data.DataLoader(
        range(len(cases)), batch_size=None, collate_fn=run, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    torch.testing.assert_close(list(collator), expected, rtol=1e-4, atol=1e-4)
    torch.set_num_threads(before)


def test_every_tensor_is_checked_before_use():
    """Replays each native call with one tensor at a time spoilt in dtype, shape or layout."""
    calls = {}

    def spied(op):
        def call(*args, **named):
            args += tuple(named.get(rest.name, rest.default_value) for rest in op._schema.arguments[len(args) :])
            calls[str(op), tuple(a is None for a in args)] = op, args
            return op(*args)

        return call

    names = re.findall(r'"(\w+)\(Tensor', "".join(path.read_text() for path in ROOT.glob("csrc/cpu/bind_*.cpp")))
    names += ["linear_loss", "margin_loss", "whole_linear_loss", "whole_margin_loss"]  # whose schemas are joined
    names = set(names) - {"small_loss", "small_softmax", "small_predict"}  # which decline, as test_shortcut.py shows
    names -= {"small_chi2_loss", "small_dropout", "small_margin_logits", "small_frozen_linear"}
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            packet = getattr(native.cpu, name)
            patch.setattr(packet, "default", spied(packet.default))
        for function, inputs in (check.cases("cpu", "cpu") | check.frozen_cases()).values():
            check.error(function, inputs, "cpu")
        fk.lowrank_predict(torch.ones(2, 2), torch.ones(2, 2), torch.ones(2, 20), torch.ones(20), k=17)
        x, weight = torch.ones(3, 2, requires_grad=True), torch.ones(4, 2, requires_grad=True)
        fk.linear_cross_entropy(x, weight, torch.arange(3)).backward()
        patch.setattr(cpu_whole, "suits", lambda *_: False)
        for function, inputs in check.cases("cpu", "cpu").values():
            check.error(function, inputs, "cpu")
        x, weight = torch.ones(64, 2, requires_grad=True), torch.ones(200_000, 2, requires_grad=True)  # in tiles
        fk.linear_cross_entropy(x, weight, torch.arange(64), bias=weight[:, 0]).backward()
        fk.adamax_step_(*([torch.ones(3)] for _ in range(4)), factor=torch.tensor(1.0), step_size=torch.tensor(1.0))
        fk.prefix_gru(torch.arange(1, 41).view(20, 2), torch.ones(41, 1), *torch.nn.GRUCell(1, 800).parameters())
        weights = [fk.Weight(torch.ones(3000), 0.1, gain=torch.ones(())), fk.Weight(torch.ones(3), 0.1)]
        optimiser = fk.FusedOptimiser(weights, torch.ones(1))
        optimiser.step(optimiser.flatten([torch.ones(3000), torch.ones(3)]), torch.ones(()))
    assert {name.split(".")[1] for name, _ in calls} == set(names)
    for op, args in calls.values():
        for place, tensor in enumerate(args):
            if isinstance(tensor, torch.Tensor) and tensor.numel() > 1:
                for spoilt in (tensor.to(torch.int8), tensor[None], tensor.repeat_interleave(2, -1)[..., ::2]):
                    with pytest.raises(RuntimeError):
                        op(*args[:place], spoilt, *args[place + 1 :])
            if isinstance(tensor, list):
                for spoilt in ([tensor[0].to(torch.int8)], [tensor[0][None]], [tensor[0][::2]], 2 * tensor):
                    with pytest.raises(RuntimeError):
                        op(*args[:place], spoilt, *args[place + 1 :])


@pytest.mark.slow
@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 16e9, reason="needs 16 GB of memory")
def test_offsets_past_32_bits():
    cosine = torch.empty(2**15 + 1, 2**16, dtype=torch.bfloat16)  # untouched pages take no memory
    cosine[-1, -2:] = torch.tensor([0.0, 0.5])
    assert fk.angular_margin_logits(cosine, 0.25, scale=1.0, kind="cos")[-1, -2:].tolist() == [-0.25, 0.25]
