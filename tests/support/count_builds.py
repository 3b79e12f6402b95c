"""Counts the Triton builds of a whole run on a GPU, with no GPU. It takes the flags of fastvqa.train, less --out.

    python -m tests.support.count_builds --method rmlvqa --data data/rad --epochs 2

Each config that a tuner would time is a build. No kernel runs, so the run's figures mean nothing.
"""

import sys
import tempfile
from collections import Counter
from contextlib import suppress
from unittest import mock

import fastvqa_kernels as fk
from fastvqa import train
from fastvqa.engine import step_choice
from fastvqa.engine.first_batch import UnusableStep, check_step
from fastvqa.reliability.premise import PremiseTest
from tests import binder
from tests.kernels.dry_run import dry_run


def _check_and_accept(step, indices):
    with suppress(UnusableStep):
        check_step(step, indices)
    return {}


def _fit_premise_without_triton(*arguments, fit=PremiseTest.of):
    """A dry run takes every tensor for the GPU's, but a real run fits the premise on the CPU."""
    with fk.backend("reference"):
        return fit(*arguments)


def builds_of_a_run(*flags):
    """How many each kernel takes, from the first-batch check to the report."""
    accepting = mock.patch.object(step_choice, "check_step", _check_and_accept)
    on_the_cpu = mock.patch.object(PremiseTest, "of", _fit_premise_without_triton)
    with tempfile.TemporaryDirectory() as folder, accepting, on_the_cpu, dry_run() as trace:
        train.main(["--precision", "bf16", *flags, "--out", f"{folder}/run"])
    launches = {repr(launch): launch for launch in trace.launches}.values()
    return Counter(name for name, _ in {key for launch in launches for key in binder.builds(*launch.restore())})


if __name__ == "__main__":
    builds = builds_of_a_run(*sys.argv[1:])
    print(*(f"{count:3} {name}" for name, count in builds.most_common()), sep="\n")
    print(f"{builds.total()} builds of {len(builds)} kernels")
