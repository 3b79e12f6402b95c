"""Compiles the Triton launches of a dry run for a GPU that is not there.

    for build in compile_launches(trace.launches, 90):
        assert not build.spilled, build

Each launch is compiled as Triton would specialise it, with its real alignments, once for each autotuning config.
That takes a process of its own, in which Triton is not interpreting. Triton's disk cache makes a repeat quick.
"""

import importlib
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map

from tests.support import python

from .dry_run import Pointer

CAPABILITIES = [80, 90, 100]
# The most shared memory that one block can have, in bytes. Consumer cards (sm_86, sm_89) run sm_80's code.
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
CONSUMER_SHARED_MEMORY = 99 * 1024


class Build(NamedTuple):
    kernel: str
    launch: int  # builds with the same number are an autotuner's alternatives
    config: str
    registers: int
    spilled: int  # bytes of stack and local memory
    shared: int  # bytes
    product: bool  # whether it has a tl.dot
    wgmma: bool
    tf32: bool
    loads: dict[int, int]  # how many global loads of each width, in bytes
    loops: list[dict[int, int]]  # the same for each loop that loads, apart from the loops inside it

    @property
    def narrow_loops(self):
        """The loops that read less than three quarters of their bytes 16 at a time."""
        return [loop for loop in self.loops if 16 * loop.get(16, 0) < 0.75 * sum(w * n for w, n in loop.items())]


def compile_launches(launches, capability):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "exchange"
        path.write_bytes(pickle.dumps(list({repr(launch): launch for launch in launches}.values())))
        paths = ":".join(sys.path)  # the same Triton, and modules that only tests import
        python("-m", __name__, path, capability, TRITON_INTERPRET=None, PYTHONPATH=paths)
        return [Build(*fields) for fields in pickle.loads(path.read_bytes())]


def too_large(builds, capability):
    """Builds past the chip's shared memory, and on sm_80 launches with no config that fits a consumer card.

    The autotuner skips a config that does not fit, so one that does is enough there.
    """
    alternatives = defaultdict(list)
    for build in builds:
        alternatives[build.launch].append(build)
    smallest = [min(group, key=lambda build: build.shared) for group in alternatives.values()]
    return [build for build in builds if build.shared > SHARED_MEMORY[capability]] + [
        build for build in smallest if capability == 80 and build.shared > CONSUMER_SHARED_MEMORY
    ]


def _load_widths(ptx):
    widths = [int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (0x\w+|\d+)", ptx)]
    for lanes, bits in re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx):
        widths.append(min(int(lanes or 1) * int(bits) // 8, 16))
    return dict(Counter(widths))


def _loops(ptx):
    """The compiler notes beside each basic block the loop that it belongs to."""
    blocks = re.split(r"^(?=\$L__BB\d+_\d+:|// %bb\.\d+:)", ptx, flags=re.MULTILINE)
    loops = {re.match(r"\$L__(BB\w+):", block)[1]: block for block in blocks if "Loop Header" in block}
    for block in blocks:
        if (member := re.search(r"in Loop: Header=(BB\w+)", block)) and member[1] in loops:
            loops[member[1]] += block
    return list(loops.values())


def _describe(kernel, launch, config):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
    ptx = kernel.asm["ptx"]
    return Build(
        kernel=kernel.name,
        launch=launch,
        config=config,
        registers=usage["REG"],
        spilled=usage["STACK"] + usage["LOCAL"],
        shared=kernel.metadata.shared,
        product="tt.dot" in kernel.asm["ttir"],
        wgmma="wgmma.mma_async" in ptx,
        tf32=bool(re.search(r"mma\S*tf32", ptx)),
        loads=_load_widths(ptx),
        loops=[widths for loop in _loops(ptx) if (widths := _load_widths(loop))],
    )


def _stand_in(value):
    if not isinstance(value, Pointer):
        return value
    return torch.empty(16, dtype=value.dtype)[value.misalignment // value.dtype.itemsize].expand(value.shape)


def _compile(launches, capability):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    class Driver:
        get_current_target = staticmethod(lambda: GPUTarget("cuda", capability, 32))
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device: 0)

    def every_config(tuner, *arguments, **options):
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        for config in tuner.prune_configs(options):
            tuner.fn.run(*arguments, **options, **config.all_kwargs())

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        compiled.append((kernel, ", ".join(f"{name}={value}" for name, value in options.items())))

    triton.runtime.driver.set_active(Driver())
    run, JITFunction.run, Autotuner.run = JITFunction.run, compile_only, every_config
    distinct = {}
    for launch in launches:
        compiled = []
        arguments, options = tree_map(_stand_in, launch[2:], is_leaf=lambda value: isinstance(value, Pointer))
        getattr(importlib.import_module(launch.module), launch.kernel)[(1,)](*arguments, **options)
        distinct.setdefault(tuple(kernel.hash for kernel, _ in compiled), compiled)
    return [_describe(kernel, n, config) for n, group in enumerate(distinct.values()) for kernel, config in group]


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    builds = _compile(pickle.loads(exchange.read_bytes()), int(sys.argv[2]))
    exchange.write_bytes(pickle.dumps([tuple(build) for build in builds]))
