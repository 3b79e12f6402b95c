"""The check that chooses the step: it must catch every planted fault, and pass every clean run."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa.engine import step as step_module
from fastvqa.engine import step_choice
from fastvqa.engine.first_batch import UnusableStep, check_step
from fastvqa.engine.step_choice import choose_step, fastest_step, step_kind
from fastvqa.models.updn import UpDn
from fastvqa.models.words import recurrent_states
from fastvqa.utils import streams
from fastvqa.utils.errors import InputError
from fastvqa_kernels._core import native, products
from fastvqa_kernels.adamax import cpu as optimiser_kernels
from fastvqa_kernels.attention import cpu as attention_kernels
from fastvqa_kernels.attention.op import _attend_backward
from fastvqa_kernels.attention.projected import _project_and_attend_backward
from fastvqa_kernels.bias_head.op import _bias_head_backward
from fastvqa_kernels.chi2.op import _chi2_solve
from fastvqa_kernels.cross_entropy.cpu_whole import _whole_loss, _whole_loss_backward
from fastvqa_kernels.cross_entropy.head import _head_loss_backward
from fastvqa_kernels.gru.op import _prefix_gru_backward
from fastvqa_kernels.hashed_dropout.op import _dropout
from fastvqa_kernels.margin.normalise import _unit_pair_backward
from fastvqa_kernels.supcon.op import _supcon_backward
from tests.support import tiny
from tests.support.stepping import build

FP32 = torch.float32
DTYPES = [FP32, torch.bfloat16, torch.float16]
# Each gradient that a fused operator gives in a step: the operator, its output, and a method that uses it.
GRADIENTS = [
    *((_prefix_gru_backward, output, "rmlvqa") for output in range(5)),
    *((_project_and_attend_backward, output, "rmlvqa") for output in range(3)),
    *((_bias_head_backward, output, "rmlvqa") for output in range(3)),
    *((_whole_loss_backward, output, "rmlvqa") for output in (0, 2)),
    (_whole_loss, 2, "rmlvqa"),  # whose partials hold the learned margin's gradient
    *((_whole_loss_backward, output, "baseline") for output in (0, 2, 3)),
    (_supcon_backward, None, "rmlvqa"),
    (_chi2_solve, 0, "glen"),  # its weights are its gradient
]
# Those of the heads that a GPU's step takes instead, as a CPU's does on the library's products.
LIBRARY_GRADIENTS = [
    *((_unit_pair_backward, output, "rmlvqa") for output in range(2)),
    *((_head_loss_backward, output, "rmlvqa") for output in (0, 1, 3)),
    *((_head_loss_backward, output, "baseline") for output in range(3)),
]


def plant(patch, operator, output, factor):
    right = operator.function

    def wrong(*arguments):
        results = right(*arguments)
        if output is None:
            return factor * results
        return tuple(factor * result if index == output else result for index, result in enumerate(results))

    patch.setattr(operator, "function", wrong)


def check(step):
    return check_step(step, step.batches.sampler.epoch(0)[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("method", ["rmlvqa", "baseline", "glen"])
def test_a_zeroed_negated_or_doubled_gradient_is_caught_and_its_operator_named(method, dtype, monkeypatch):
    monkeypatch.setattr("fastvqa_kernels.attention.projected.cpu_has_amx", lambda: False)  # a later test has its route
    assert_faults_are_caught(GRADIENTS, method, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("method", ["rmlvqa", "baseline"])
def test_so_is_one_in_the_heads_that_a_gpu_takes(method, dtype, monkeypatch):
    monkeypatch.setattr("fastvqa_kernels.cross_entropy.cpu_whole.suits", lambda *_: False)
    monkeypatch.setattr("fastvqa_kernels._core.shortcut._function", lambda _: None)
    assert_faults_are_caught(LIBRARY_GRADIENTS, method, dtype)


def assert_faults_are_caught(gradients, method, dtype):
    step = fastest_step(*build(method=method, dtype=dtype), dtype, None)
    assert check(step)["operators"] < 0.02
    for operator, output in [(operator, output) for operator, output, user in gradients if user == method]:
        for factor in (0, -1, 2):
            with pytest.MonkeyPatch.context() as patch:
                plant(patch, operator, output, factor)
                with pytest.raises(UnusableStep, match=f"gradient of {operator.name.removesuffix('_backward')}: "):
                    check(step)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_so_is_a_fault_in_the_attention_that_a_gpu_takes(dtype, monkeypatch):
    monkeypatch.setattr(UpDn, "_encode_and_attend_on_cpu", UpDn._encode_and_attend)
    monkeypatch.setattr("fastvqa.engine.batches.UpDn", None)  # so that the features come in the run's precision
    step = fastest_step(*build(dtype=dtype), dtype, None)
    assert check(step)["operators"] < 0.02
    for output, factor in itertools.product((0, 2), (0, -1, 2)):
        with pytest.MonkeyPatch.context() as patch:
            plant(patch, _attend_backward, output, factor)
            with pytest.raises(UnusableStep, match="gradient of attend: "):
                check(step)


def test_so_are_faults_in_dropout_and_in_the_product_that_skips_zeros(monkeypatch):
    monkeypatch.setattr(products, "PLAIN_BELOW", 1)
    monkeypatch.setattr(products, "SPARSE_FROM", 1)
    sparse_product, step = native.cpu.sparse_product.default, fastest_step(*build(), FP32, None)
    monkeypatch.setattr(native.cpu.sparse_product, "default", lambda *inputs: sparse_product(*inputs[:-1], 1e9))
    check(step)
    with pytest.MonkeyPatch.context() as patch:
        plant(patch, _dropout, None, 1.1)
        with pytest.raises(UnusableStep, match="gradient of dropout: "):
            check(step)
    monkeypatch.setattr(
        native.cpu.sparse_product,
        "default",
        lambda *inputs: sparse_product(*inputs[:-1], 1e9) and inputs[-2].mul_(1.1) is not None,
    )
    with pytest.raises(UnusableStep, match="gradient of "):
        check(step)


def test_a_gradient_that_is_never_finite_does_not_pass_for_an_overflow(monkeypatch):
    step = fastest_step(*build(dtype=torch.float16), torch.float16, None)
    plant(monkeypatch, _supcon_backward, None, torch.inf)
    with pytest.raises(UnusableStep, match="gradient of supcon: x"):
        check(step)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_that_cancel_to_nothing_raise_no_alarm(dtype):
    """Where all regions are alike, the attention's true gradient is 0, and what is computed is only rounding."""
    model, sampler = build(dtype=dtype)
    source = sampler.collator.source
    source.regions.copy_(source.regions[:, :1] * (source.regions != 0))
    assert check(fastest_step(model, sampler, dtype, None))["operators"] < 0.02


def _wrong_gradient(patch):
    plant(patch, _project_and_attend_backward, 1, -1)


def _wrong_update(patch):
    right = optimiser_kernels.apply_factors
    patch.setattr(optimiser_kernels, "apply_factors", lambda state, g: (state.factors[2].mul_(1.1), right(state, g)))


def _broken_compiler(patch):
    patch.setattr(attention_kernels, "project", lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(_wrong_gradient, "in the gradient"), (_wrong_update, "in the update"), (_broken_compiler, "ZeroDivisionError")],
)
def test_a_faulty_step_is_named_and_the_plain_one_trains(data, tmp_path, monkeypatch, capsys, fault, cause):
    fault(monkeypatch)
    metrics = tiny.train(data, tmp_path / "guarded")
    assert cause in capsys.readouterr().err and (metrics["backend"], metrics["step"]) == ("reference", "plain")
    with fk.backend("reference"):
        assert tiny.train(data, tmp_path / "plain")["splits"] == metrics["splits"]
    with fk.backend("cpu"), pytest.raises(fk.BackendError, match=cause):
        tiny.train(data, tmp_path / "forced")


def test_the_check_covers_a_backbone_without_a_tuned_step(monkeypatch):
    step, backend = choose_step(*build(backbone="pythia", joint_width=0), FP32, None)
    assert (step_kind(step), backend) == ("plain", "cpu")
    plant(monkeypatch, _attend_backward, 0, -1)
    assert choose_step(*build(backbone="pythia", joint_width=0), FP32, None)[1] == "reference"


def test_the_check_holds_cudnn_to_plain_pytorch():
    """The fault stands in for cuDNN's: it strikes only where cuDNN would run, and needs training mode as cuDNN does."""
    model, sampler = build(backbone="pythia", joint_width=0)

    def faulty_under_cudnn(layer, inputs, output):
        if torch.backends.cudnn.enabled and output[0].requires_grad:
            assert layer.training
            output[0].register_hook(torch.zeros_like)

    model.backbone.lstm.register_forward_hook(faulty_under_cudnn)
    with pytest.raises(UnusableStep, match="in the gradient"):
        check(fastest_step(model, sampler, FP32, None))


def test_recurrent_layers_leave_a_gpu_s_autocast(monkeypatch):
    def network(words):
        return torch.is_autocast_enabled("cuda"), None

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    words = SimpleNamespace(device=torch.device("cuda"))
    with torch.autocast("cuda", torch.bfloat16):
        assert network(words)[0] and not recurrent_states(network, words)


@pytest.mark.parametrize("dtype", [FP32, torch.float16], ids=str)
def test_a_replay_that_loses_its_work_gives_way_to_the_eager_tuned_step(monkeypatch, capsys, dtype):
    monkeypatch.setattr(step_module, "capture_graphs", lambda stages, before: [lambda: None for _ in stages])
    monkeypatch.setattr(step_choice, "_uses_cuda_graph", lambda model, compiled: compiled is not False)
    step, backend = choose_step(*build(dtype=dtype), dtype, None)
    assert (step_kind(step), backend) == ("tuned", "cpu")
    assert "the CUDA-graph step is not used" in capsys.readouterr().err


def test_a_failed_capture_stops_the_run_and_names_the_flag(monkeypatch):
    def failing_graph(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    stream = SimpleNamespace(wait_stream=lambda other: None)
    for name in ("Stream", "current_stream", "CUDAGraph", "set_sync_debug_mode", "synchronize", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", failing_graph)
    monkeypatch.setattr(streams, "parallel_streams_enabled", contextlib.nullcontext)
    monkeypatch.setattr(step_choice, "_uses_cuda_graph", lambda model, compiled: compiled is not False)
    with pytest.raises(InputError, match=r"not permitted when stream is capturing.*--no-compile"):
        choose_step(*build(), FP32, None)


def test_one_of_several_processes_that_cannot_build_the_step_stops_at_once(monkeypatch):
    _broken_compiler(monkeypatch)
    monkeypatch.setattr(step_choice, "world_size", lambda: 2)
    with pytest.raises(InputError, match=r"process 0 cannot build the step.*ZeroDivisionError"):
        choose_step(*build(), FP32, None)


@pytest.mark.parametrize("setting", [torch.backends.cuda.matmul, torch.backends], ids=["cuda", "every library"])
def test_the_kernels_stay_in_use_after_tf32_is_allowed(setting):
    before = setting.fp32_precision
    setting.fp32_precision = "tf32"
    try:
        step, backend = choose_step(*build(), FP32, None)
    finally:
        setting.fp32_precision = before
    assert (step_kind(step), backend) == ("tuned", "cpu")
