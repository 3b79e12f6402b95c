"""Builds csrc/: the C++ kernels, and the CUDA one where there is nvcc. A compiler that fails, fails the install."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# The SIMD instruction sets ("levels") of each processor, with their flags. The kernels are compiled once for each.
X86 = {
    "sse2": [],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
}
# GCC's first scheduling pass would push a product's sums out of their registers. Clang ignores the flag.
ARM = {"neon": ["-fno-schedule-insns", "-Wno-ignored-optimization-argument"]}
LEVELS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}
FLAGS = ["-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno", "-Wall"]
OLDEST_TORCH = "-DTORCH_TARGET_VERSION=0x020b000000000000"  # the stable ABI of torch 2.11
GPUS = (75, 80, 90, 100, 120)  # compute capabilities
REMEDIES = {
    "_cpu": "The C++ kernels need GCC 11, Clang 14 or later, which CXX may name. "
    "To install without them, and run on slower plain PyTorch, set FASTVQA_NO_BUILD=1.",
    "_cuda": "To install without the CUDA kernel, which nothing uses by default, set FASTVQA_NO_BUILD=cuda.",
}


def run(command: list[str]) -> None:
    """Run a compiler, whose own messages go to the terminal."""
    subprocess.run(command, check=True)


def run_all(commands: list[list[str]]) -> None:
    """Run compilers on every core."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, commands))


def torch_folder() -> Path:
    """Return the folder of the torch to build against."""
    import torch

    return Path(torch.__file__).parent


def cpu_jobs() -> dict[str, list[str]]:
    """Return each object file's name, with the source and flags that make it."""
    levels = LEVELS.get(platform.machine(), {"generic": []})
    jobs = {name: ["csrc/cpu/level.cpp", f"-DLEVEL={name}", *flags] for name, flags in levels.items()}
    for source in sorted(Path("csrc/cpu").glob("*.cpp")):
        if source.stem != "level":
            jobs[source.stem] = [str(source), "-O2", OLDEST_TORCH, "-isystem", str(torch_folder() / "include")]
    return jobs


def build_cpu(jobs: dict[str, list[str]], temporary: Path, output: str, *libraries: str) -> None:
    """Compile the jobs, and link them into one library."""
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    objects = {name: str(temporary / f"{name}.o") for name in jobs}
    run_all([[*compiler, "-c", *jobs[name], "-o", objects[name]] for name in jobs])
    link_flags = [f"-L{torch_folder() / 'lib'}", "-ltorch_cpu", *libraries]
    run([*compiler, "-shared", *objects.values(), *link_flags, "-o", output])


def build_cuda(sources: list[str], output: str) -> None:
    """Compile for each of our GPUs that this nvcc knows."""
    known = subprocess.check_output(["nvcc", "--list-gpu-arch"], text=True).split()
    gpus = [sm for sm in GPUS if f"compute_{sm}" in known]
    # Machine code serves the chips of its own major version. For any later one, the driver compiles the PTX.
    machine_code = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in gpus]
    ptx = [f"-gencode=arch=compute_{sm},code=compute_{sm}" for sm in gpus[:1]]
    run(["nvcc", "-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC", *machine_code, *ptx, *sources, "-o", output])


class Build(build_ext):
    """Builds plain shared libraries, which torch and ctypes load."""

    def build_extension(self, extension: Extension) -> None:
        """Build one library, or stop the install with the remedy."""
        name = extension.name.rpartition(".")[2]
        output = self.get_ext_fullpath(extension.name)
        temporary = Path(self.build_temp)
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        temporary.mkdir(parents=True, exist_ok=True)
        try:
            if name == "_cpu":
                build_cpu(cpu_jobs(), temporary, output)
            else:
                build_cuda(extension.sources, output)
        except OSError as error:
            raise CompileError(f"The compiler did not start: {error}. {REMEDIES[name]}") from error
        except subprocess.CalledProcessError as error:
            raise CompileError(f"{error.cmd[0]} failed; any message of its own is above. {REMEDIES[name]}") from error


def libraries() -> list[Extension]:
    """Return the libraries to build. Neither calls Python, so one wheel serves every version of it."""
    skipped = os.environ.get("FASTVQA_NO_BUILD") or "0"
    if skipped not in ("0", "1", "cuda"):
        sys.exit(f"FASTVQA_NO_BUILD must be 0, 1 or cuda, not {skipped!r}")
    if skipped == "1" or sys.platform == "win32":  # the kernels need WSL there
        return []
    sources = {"_cpu": "csrc/cpu/level.cpp"}
    if skipped != "cuda" and shutil.which("nvcc"):
        sources["_cuda"] = "csrc/cuda/chi2.cu"
    return [Extension(f"fastvqa_kernels.{name}", [source], py_limited_api=True) for name, source in sources.items()]


if __name__ == "__main__":
    setup(ext_modules=libraries(), cmdclass={"build_ext": Build}, options={"bdist_wheel": {"py_limited_api": "cp311"}})
