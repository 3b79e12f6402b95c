"""Heads that are sharded by class, on real processes over gloo. The checks themselves are in sharded_checks.py."""

import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import CLEAN_EXIT, TORCHRUN, python

pytestmark = pytest.mark.slow
EVERYWHERE = ["reference", "cpu", "own_batches", "sequences", "low_rank", "a_drawn_seed", "bytes", "fsdp"]
TRITON = ["triton"] if importlib.util.find_spec("triton") else []
CHECKS = {
    2: [
        "one_batch_gathers_safely",
        *EVERYWHERE,
        "plain_parameters",
        "a_second_derivative_is_refused",
        "compiling",
        *TRITON,
    ],
    3: ["own_batches_gather_safely", *EVERYWHERE, "any_tensor_gathers", *TRITON],
    4: ["a_parameter_gathers_safely", "two_axes"],
}


@pytest.mark.parametrize("processes", CHECKS)
def test_sharded_heads_give_one_process_its_results(processes, tmp_path):
    def run(rank):
        arguments = *CLEAN_EXIT, "tests.kernels.sharded_checks", tmp_path, rank, processes, *CHECKS[processes]
        python(*arguments, OMP_NUM_THREADS="1", TRITON_INTERPRET="1")
        return json.loads((tmp_path / f"{rank}.json").read_text())

    with ThreadPoolExecutor(processes) as pool:
        outcomes = list(pool.map(run, range(processes)))
    failures = [text for outcome in outcomes for text in outcome.values() if text != "passed"]
    assert not failures, "\n".join(failures)
    assert all(list(outcome) == CHECKS[processes] for outcome in outcomes)


def test_the_example_learns():
    printed = python(*TORCHRUN, "examples.sharded_arcface", CUDA_VISIBLE_DEVICES="").stdout
    assert "501 of 1001" in printed and float(printed.split()[-1]) > 0.9
