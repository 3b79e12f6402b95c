"""Triton's own CUDA driver and launcher, over a libcuda that runs nothing. They take CPU tensors.

The stub stays loaded, so `install` is for a process of its own, in which Triton is not interpreting.
"""

import ctypes
import subprocess
from pathlib import Path

import triton
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher

SHARED_KIB = {75: 64, 80: 163, 86: 99, 90: 227, 100: 227, 120: 99}  # the most that one block can have
C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))
def _on_launch(parameters):
    CheckedLauncher.running.receive(parameters)


class CheckedLauncher(CudaLauncher):
    """Raises unless the driver receives each argument as it was given."""

    running = None

    def __init__(self, source, metadata):
        super().__init__(source, metadata)
        self.name, self.signature = metadata.name, source.signature
        self.passed = {name: kind for name, kind in self.signature.items() if kind != "constexpr"}

    def receive(self, parameters):
        self.received = {
            name: (ctypes.c_uint64 if kind[0] == "*" else C_TYPES[kind]).from_address(parameters[place]).value
            for place, (name, kind) in enumerate(self.passed.items())
        }

    def __call__(self, *arguments):
        CheckedLauncher.running, self.received = self, None
        super().__call__(*arguments)
        assert self.received is not None, f"{self.name} has an empty grid"
        given = dict(zip(self.signature, arguments[-len(self.signature) :], strict=True))
        for name, kind in self.passed.items():
            value = given[name].data_ptr() if kind[0] == "*" else given[name]
            expected = ctypes.c_float(value).value if kind == "fp32" else value
            assert self.received[name] == expected, f"{self.name} gets {self.received[name]} for {name} = {value}"


class StubDriver(CudaDriver):
    def __init__(self, capability):
        super().__init__()
        self.launcher_cls, self.trials = CheckedLauncher, 0
        self.get_current_device, self.get_current_stream = lambda: 0, lambda device: 0
        self.get_device_capability = lambda device: divmod(capability, 10)

    def get_benchmarker(self):
        def launch_once(launch, quantiles):
            self.trials += 1
            launch()
            return [1.0] * len(quantiles)

        return launch_once


def install(capability, folder):
    """Builds the stub in `folder`, and makes it Triton's driver for a chip such as 90."""
    path, source = Path(folder) / "libcuda.so.1", Path(__file__).with_name("stub_cuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, source], check=True)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    ctypes.c_int.in_dll(library, "shared_memory").value = SHARED_KIB[capability] * 1024
    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(_on_launch, ctypes.c_void_p).value
    triton.knobs.nvidia.libcuda_path = str(folder)
    triton.knobs.cache.dir += "-stub"  # a real GPU must never read these tuning results
    driver = StubDriver(capability)
    triton.runtime.driver.set_active(driver)
    return driver
