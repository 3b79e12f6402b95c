import re
import shutil

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels import check
from fastvqa_kernels._core import native
from fastvqa_kernels._core.backends import backend_module
from tests.support import ROOT, python


def test_the_choice(monkeypatch):
    x = torch.ones(2)
    assert (fk.backend_for(x), fk.backend_for(x.double())) == ("cpu", "reference")
    monkeypatch.setenv("FASTVQA_BACKEND", "reference")
    assert fk.backend_for(x) == "reference"
    with fk.backend("cpu"):
        assert fk.backend_for(x) == "cpu"
    monkeypatch.setenv("FASTVQA_BACKEND", "fast")
    with pytest.raises(fk.BackendError, match="FASTVQA_BACKEND"):
        fk.backend_for(x)


@pytest.mark.parametrize(("name", "dtype"), [("cpu", torch.float64), ("cuda", torch.float32)])
def test_a_forced_back_end_that_cannot_serve_raises(name, dtype):
    with fk.backend(name), pytest.raises(fk.BackendError, match=name):
        fk.chi2_dro_loss(torch.ones(2, dtype=dtype), 1.0)


def test_check_passes_and_can_fail(monkeypatch, capsys):
    assert check.main([]) == 0
    cpu = backend_module("chi2", "cpu")
    solve = cpu.solve
    monkeypatch.setattr(
        cpu, "solve", lambda points, mask, radius, fixed, *rest: solve(points, mask, radius, fixed * 1.01, *rest)
    )
    assert check.main([]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_check_of_one_back_end_needs_that_one_alone(monkeypatch):
    monkeypatch.setattr(check, "why_unavailable", lambda name, device: None if name == "triton" else "not built")
    monkeypatch.setattr(check, "_backend_passes", lambda name, device: True)
    assert check.main([]) == 1
    assert check.main(["--backend", "triton"]) == 0
    assert check.main(["--backend", "cuda"]) == 1


def test_check_sees_a_fault_that_only_bfloat16_has(monkeypatch, capsys):
    native.load_cpu()
    kernel = native.cpu.self_attention.default

    def spoilt(qkv, pairs, out):
        kernel(qkv, pairs, out)
        out *= 1.1 if out.dtype == torch.bfloat16 else 1

    monkeypatch.setattr(check, "NAMES", ("reference", "cpu"))
    monkeypatch.setattr(native.cpu.self_attention, "default", spoilt)
    assert check.main([]) == 1
    assert re.findall(r"(\w+) +(\w+) +MISMATCH", capsys.readouterr().out) == [("self_attention", "bfloat16")]


@pytest.mark.slow
def test_without_triton_or_the_library_it_warns_once_and_imports_nothing_else(tmp_path):
    shutil.copytree(
        ROOT / "kernels/fastvqa_kernels", tmp_path / "fastvqa_kernels", ignore=shutil.ignore_patterns("*.so")
    )
    program = """
import sys, torch
sys.modules["triton"] = None
import fastvqa_kernels as fk
for dtype in (torch.float32, torch.float16):
    print(fk.chi2_dro_weights(torch.ones(2, dtype=dtype), 1.0).tolist(), fk.backend_for(torch.ones(1)))
print([name for name in ("transformers", "fastvqa", "torch._dynamo") if name in sys.modules])
"""
    done = python("-W", "always", "-c", program, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert done.stdout.splitlines() == ["[0.5, 0.5] reference"] * 2 + ["[]"]
    assert done.stderr.count("reinstall fastvqa with a C++ compiler") == 1
