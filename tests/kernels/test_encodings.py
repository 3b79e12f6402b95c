"""An instruction that csrc/ spells out in bytes must be the one that an assembler would write."""

import itertools
import platform
import shutil
import subprocess

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")]


def machine_code(compiler, instruction, folder):
    """Compiles the instruction with each register in each place, and with every mix of low and high registers."""
    triples = [(n, (n + 5) % 16, (n + 11) % 16) for n in range(16)] + list(itertools.product((3, 12), repeat=3))
    lines = ['#include "vex_dpbusd.h"', "typedef int Words __attribute__((vector_size(32)));", "void run() {"]
    lines += [f'register Words r{n} asm("ymm{n}"); asm volatile("" : "=x"(r{n}));' for n in range(16)]
    lines += [f'asm volatile({instruction} : "+x"(r{s}) : "x"(r{a}), "x"(r{b}));' for s, a, b in triples]
    (folder / "run.cpp").write_text("\n".join([*lines, "}"]))
    subprocess.run([compiler, "-O1", "-mavx2", "-iquote", ROOT / "csrc/cpu", "-c", "run.cpp"], cwd=folder, check=True)
    subprocess.run(["objcopy", "-O", "binary", "-j", ".text", "run.o", "run.bin"], cwd=folder, check=True)
    code = (folder / "run.bin").read_bytes()
    assert len(code) >= 5 * len(triples)
    return code


@pytest.mark.parametrize("compiler", ["g++-11", "clang++"])
def test_avx_vnni_is_spelt_as_the_assembler_spells_it(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    expected = machine_code(compiler, '"%{vex%} vpdpbusd %2, %1, %0"', tmp_path)
    assert machine_code(compiler, "VEX_DPBUSD", tmp_path) == expected
