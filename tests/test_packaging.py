"""The source distribution builds, and what it installs runs away from this checkout."""

import os
import re
import shutil

import pytest

import setup
from fastvqa_kernels._core import native
from tests.support import ROOT, python

pytestmark = pytest.mark.slow
PROBE = """
import torch, fastvqa, fastvqa_kernels as fk
for _ in range(2):
    loss = fk.linear_cross_entropy(torch.zeros(2, 3), torch.ones(4, 3), torch.tensor([0, 1]))
print(fk.__file__, fk.backend_for(loss), round(loss.exp().item(), 3))
"""


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("sdist")
    litter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "runs", "__pycache__")
    copy = shutil.copytree(
        ROOT,
        folder / "copy",
        ignore=lambda path, names: litter(path, names) | ({"data"} if path == str(ROOT) else set()),
    )
    python("-m", "build", "--sdist", "--no-isolation", "--outdir", folder, cwd=copy)
    return next(folder.glob("*.tar.gz"))


def install(sdist, site, check=True, **variables):
    flags = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--target", site
    variables = {"FASTVQA_NO_BUILD": "cuda", "PYTHONPATH": None} | variables
    return python("-m", "pip", "install", *flags, sdist, check=check, **variables)


def program(folder, name, script):
    """A shell script of this name, and a PATH that finds it first."""
    folder.mkdir()
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return os.pathsep.join([str(folder), *os.get_exec_path()])


@pytest.mark.parametrize("compiler", ["g++-11", "clang++"])
def test_an_installed_copy_passes_its_check_at_every_instruction_set(sdist, tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    site = tmp_path / "site"
    install(sdist, site, CXX=compiler)
    away = {"cwd": tmp_path, "PYTHONPATH": str(site), "TRITON_INTERPRET": None}
    done = python("-c", PROBE, **away)
    assert done.stdout.split() == [str(site / "fastvqa_kernels/__init__.py"), "cpu", "4.0"]
    assert (site / "fastvqa/report/page.html").exists() and not (site / "tests").exists()
    native.load_cpu()
    for level in native.cpu.simd_levels().split():
        assert f"instruction set {level}," in python("-m", "fastvqa_kernels.check", FASTVQA_SIMD=level, **away).stdout


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "false"}, "false failed"),
        ({"CXX": "no-such-compiler"}, "No such file or directory: 'no-such-compiler'"),
        ({"CXXFLAGS": "-include planted.h"}, "planted.h: No such file|'planted.h' file not found"),
    ],
)
def test_a_compiler_that_fails_fails_the_install(sdist, tmp_path, variables, message):
    done = install(sdist, tmp_path / "site", check=False, **variables)
    assert done.returncode and not (tmp_path / "site" / "fastvqa_kernels").exists()
    assert re.search(message, done.stderr) and "FASTVQA_NO_BUILD=1" in done.stderr


def test_without_the_kernels_it_warns_once_and_fails_its_check(sdist, tmp_path):
    site = tmp_path / "site"
    install(sdist, site, CXX="false", FASTVQA_NO_BUILD="1")
    away = {"cwd": tmp_path, "PYTHONPATH": str(site), "TRITON_INTERPRET": None}
    done = python("-c", PROBE, **away)
    assert done.stdout.split() == [str(site / "fastvqa_kernels/__init__.py"), "reference", "4.0"]
    assert done.stderr.count("runs on the slow reference back end") == 1
    assert python("-m", "fastvqa_kernels.check", check=False, **away).returncode == 1


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_is_asked_only_for_the_chips_that_it_knows(tmp_path, monkeypatch):
    nvcc = shutil.which("nvcc")
    script = f"""case "$*" in
        --list-gpu-arch) {nvcc} "$@" | grep -x 'compute_[78].';;
        *compute_9*|*compute_1*) exit 1;;
        *) exec {nvcc} "$@";;
    esac"""
    monkeypatch.setenv("PATH", program(tmp_path / "bin", "nvcc", script))
    setup.build_cuda([str(ROOT / "csrc/cuda/chi2.cu")], str(tmp_path / "cuda.so"))
    assert set(re.findall(rb"-arch (sm_\d+)", (tmp_path / "cuda.so").read_bytes())) == {b"sm_75", b"sm_80"}
