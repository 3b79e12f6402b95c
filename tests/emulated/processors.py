"""`python -m tests.emulated.processors NAME MODULE ...` runs a module as that processor, on the emulated library."""

import os
import runpy
import sys
from typing import NamedTuple

from tests.support import ROOT

FOLDER = ROOT / "build" / "emulated"


class Processor(NamedTuple):
    name: str  # as torch reports it
    features: str  # which x86.h and arm.cpp read from EMULATED_FEATURES
    level: str  # what the library must then choose
    byte_instruction: str


PROCESSORS = {
    "zen4": Processor("AMD EPYC", "avx512 avx512vnni avx512bf16", "avx512", "vnni"),
    "graviton2": Processor("Neoverse-N1", "arm sdot", "neon", "sdot"),
    "cortex-a72": Processor("Cortex-A72", "arm", "neon", ""),
    "skylake": Processor("Intel Xeon", "avx512", "avx512", ""),
    "icelake": Processor("Intel Xeon", "avx512 avx512vnni", "avx512", "vnni"),
    "sapphirerapids": Processor("Intel Xeon", "avx512 avx512vnni avx512bf16 avxvnni amx", "avx512", "vnni"),
    "alderlake": Processor("Intel Core", "avxvnni", "avx2", "vnni"),
    "haswell": Processor("Intel Core", "", "avx2", ""),
}
TORCH_NAMES = {"avx512": "avx512_f", "avx512bf16": "avx512_bf16", "amx": "amx_bf16"}


def become(processor):
    """Make the library and torch report this processor, and check that the library takes its kernels."""
    import torch

    from fastvqa_kernels._core import native

    features = processor.features.split()
    os.environ["EMULATED_FEATURES"] = f" {processor.features} "
    os.environ["EMULATED_ARM_PROGRAM"] = str(FOLDER / "neon.elf")
    os.environ.pop("FASTVQA_SIMD", None)
    capabilities = dict(torch.cpu.get_capabilities(), cpu_name=processor.name)
    capabilities |= {name: feature in features for feature, name in TORCH_NAMES.items()}
    torch.cpu.get_capabilities = lambda: capabilities
    native.FOLDER = FOLDER
    native.load_cpu()
    assert (native.simd_level(), native.byte_instruction()) == (processor.level, processor.byte_instruction)


if __name__ == "__main__":
    become(PROCESSORS[sys.argv[1]])
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
