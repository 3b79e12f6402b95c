"""`python -m tests.clean_exit MODULE ARGUMENT...` runs a module, and fails if that leaves a gloo thread running.

Such a thread aborts the process now and then, when it frees a collective's tensors while Python exits.
"""

import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path


def gloo_is_running():
    for path in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has just ended
            if "gloo" in (path / "comm").read_text():
                return True
    return False


if __name__ == "__main__":
    del sys.argv[0]
    variables = runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)  # kept, as a program's own are
    deadline = time.monotonic() + 10  # Linux lists a thread for a moment after it is joined
    while gloo_is_running():
        assert time.monotonic() < deadline, "something still holds a process group"
        time.sleep(0.01)
