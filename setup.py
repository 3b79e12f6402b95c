"""Builds csrc/. Both libraries are optional: without them the operators run on other back ends."""

import os
import platform
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

X86 = {
    "sse2": [],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
}
LEVELS = {"x86_64": X86, "aarch64": {"neon": []}, "arm64": {"neon": []}}
FLAGS = ["-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno", "-Wall"]
OLDEST_TORCH = "-DTORCH_TARGET_VERSION=0x020b000000000000"
# Machine code serves the chips of its own major version. For any later one, the driver compiles the PTX.
GPUS = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (75, 80, 90, 100, 120)]
GPUS.append("-gencode=arch=compute_75,code=compute_75")


def run(command: list[str]) -> None:
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(str(error)) from error


def build_cpu(output: str, temporary: Path) -> None:
    import torch

    root = Path(torch.__file__).parent
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    jobs = {
        name: ["csrc/cpu/level.cpp", f"-DLEVEL={name}", *flags]
        for name, flags in LEVELS.get(platform.machine(), {"generic": []}).items()
    }
    for source in sorted(Path("csrc/cpu").glob("*.cpp")):
        if source.stem != "level":
            jobs[source.stem] = [str(source), "-O1", OLDEST_TORCH, "-isystem", str(root / "include")]
    objects = {name: str(temporary / f"{name}.o") for name in jobs}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, ([*compiler, "-c", *jobs[name], "-o", objects[name]] for name in jobs)))
    run([*compiler, "-shared", *objects.values(), f"-L{root / 'lib'}", "-ltorch_cpu", "-o", output])


class Build(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output, temporary = self.get_ext_fullpath(extension.name), Path(self.build_temp)
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        temporary.mkdir(parents=True, exist_ok=True)
        if extension.name.endswith("_cpu"):
            build_cpu(output, temporary)
        else:
            run(["nvcc", "-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC", *GPUS, *extension.sources, "-o", output])


def library(name: str, source: str) -> Extension:
    # Neither library calls Python, so one wheel serves every version of it.
    return Extension(f"fastvqa_kernels.{name}", [source], optional=True, py_limited_api=True)


setup(
    ext_modules=[library("_cpu", "csrc/cpu/level.cpp")]
    + ([library("_cuda", "csrc/cuda/chi2.cu")] if shutil.which("nvcc") else []),
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
