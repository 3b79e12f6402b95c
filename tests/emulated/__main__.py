"""`python -m tests.emulated [NAME ...]` runs `check` and the C++ kernels' tests as each processor, on every core."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support import python

from .processors import PROCESSORS

# Processors of one level differ only in their products, so the first of each emulated level runs the other tests.
PRODUCTS = ["frozen", "tiles", "whole", "sparse_product", "projected_attention"]
OTHERS = ["margin", "head", "head_options", "lowrank", "chi2", "step_operators", "attention", "dropout", "bias_head"]
OTHERS += ["gru", "fused_optimiser", "contracts", "products", "shortcut"]
# ARM's emulation is slow, and a processor without sdot differs only in int8.
FILES = {"zen4": PRODUCTS + OTHERS, "graviton2": PRODUCTS + OTHERS, "cortex-a72": ["frozen"]}
SELECTION = ["-m", "not slow", "-k", "not (triton or reference or cuda or compile or opcheck or traces)"]


def passes(name):
    """Run one processor's tests, and print their outcome."""
    files = [f"tests/kernels/test_{file}.py" for file in FILES.get(name, PRODUCTS)]
    for command in (["fastvqa_kernels.check"], ["pytest", "-q", "-p", "no:cacheprovider", *SELECTION, *files]):
        arguments = "-m", "tests.emulated.processors", name, *command
        done = python(*arguments, check=False, OMP_NUM_THREADS="1")
        if done.returncode:
            print(
                f"{name}: FAILED with status {done.returncode}\n{done.stdout[-6000:]}{done.stderr[-3000:]}", flush=True
            )
            return False
    print(f"{name}: {done.stdout.splitlines()[-1]}", flush=True)
    return True


with ThreadPoolExecutor(os.cpu_count()) as pool:
    outcomes = list(pool.map(passes, sys.argv[1:] or PROCESSORS))
sys.exit(not all(outcomes))
