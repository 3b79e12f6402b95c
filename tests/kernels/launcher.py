"""Puts the Triton launches of a dry run through Triton's compiler and launcher, for a GPU that is not there.

    for build in launch_on(90, trace.launches):
        assert not build.spilled, build

Each launch keeps its real values and alignments, and a tuned one tries every config. Whatever would fail on that chip
before the kernel starts fails here. It takes a process of its own. Triton's disk cache makes a repeat quick.
"""

import json
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.support import python


class Build(NamedTuple):
    kernel: str
    warps: int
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


def run_compiled(*arguments, **variables):
    """Python with this process's Triton and modules, and without the interpreter."""
    return python(*arguments, TRITON_INTERPRET=None, PYTHONPATH=":".join(sys.path), **variables)


def launch_on(capability, launches):
    """The distinct builds that were launched."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "exchange"
        path.write_bytes(pickle.dumps(list({repr(launch): launch for launch in launches}.values())))
        run_compiled("-m", __name__, path, capability)
        return [Build(*fields) for fields in pickle.loads(path.read_bytes())]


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


def _describe(name, files):
    import triton

    files = {Path(path).suffix: Path(path) for path in files.values()}
    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", files[".cubin"]], text=True)
    usage = {resource: int(value) for resource, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
    ptx, metadata = files[".ptx"].read_text(), json.loads(files[".json"].read_text())
    return Build(
        kernel=name,
        warps=metadata["num_warps"],
        registers=usage["REG"],
        spilled=usage["STACK"] + usage["LOCAL"],
        shared=metadata["shared"],
        product="tt.dot" in files[".ttir"].read_text(),
        wgmma="wgmma.mma_async" in ptx,
        tf32=bool(re.search(r"mma\S*tf32", ptx)),
        loads=_load_widths(ptx),
        loops=[widths for loop in _loops(ptx) if (widths := _load_widths(loop))],
    )


def _main(exchange, capability):
    import triton

    from . import stub_driver

    def note_build(module, function, name, files, digest):
        loaded[digest] = name, files

    loaded = {}
    stub_driver.install(capability, exchange.parent)
    triton.knobs.runtime.kernel_load_end_hook.add(note_build)
    for launch in pickle.loads(exchange.read_bytes()):
        kernel, arguments, options = launch.restore()
        kernel.function.cache_results = False  # or a tuner would launch only the config that it chose last time
        kernel[launch.grid](*arguments, **options)
    exchange.write_bytes(pickle.dumps([tuple(_describe(*build)) for build in loaded.values()]))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
