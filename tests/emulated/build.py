"""Builds the emulated library from csrc/ as it is, with setup.py's own flags. CXX must be Clang."""

from pathlib import Path

import setup

from .processors import FOLDER

HERE = Path(__file__).parent
ARM_COMPILER = "aarch64-linux-gnu-g++"
X86_HEADER = ["-iquote", "csrc/cpu", "-include", str(HERE / "x86.h"), "-Wno-psabi", "-Wno-unused"]


def build_arm_program():
    """The neon level and the detection of sdot, as one segment of AArch64 code for arm.cpp to load."""
    sources = ["csrc/cpu/level.cpp", "csrc/cpu/processor.cpp", str(HERE / "arm_library.s")]
    layout = "-Wl,-N,-Ttext=0x7000000000,--build-id=none,--no-warn-rwx-segments,-e,_ZN7fastvqa11find_levelsEPNS_5LevelE"
    flags = [*setup.FLAGS, *setup.ARM["neon"], "-DLEVEL=neon", "-fno-stack-protector", "-nostdlib", "-static", layout]
    setup.run([ARM_COMPILER, *flags, *sources, "-o", str(FOLDER / "neon.elf")])


def build_library():
    """The bindings as they are, the x86 levels from AVX2's instructions alone, and the bridge to the ARM program."""
    jobs = setup.cpu_jobs()
    jobs["avx512"] = ["csrc/cpu/level.cpp", "-DLEVEL=avx512", "-DEMULATED_AVX512", *setup.X86["avx2"], *X86_HEADER]
    jobs["avx2"] += X86_HEADER
    jobs["sse2"] += ["-O0"]  # it must link, and the machine itself tests it
    jobs["processor"] += [*X86_HEADER, "-Dfind_levels=find_x86_levels"]
    jobs["arm"] = [str(HERE / "arm.cpp"), "-O1", "-iquote", "csrc/cpu"]
    setup.build_cpu(jobs, FOLDER, str(FOLDER / "_cpu.abi3.so"), "-lunicorn")


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    build_arm_program()
    build_library()
