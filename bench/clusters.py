"""`python -m bench.clusters`: the time and memory of finding groups of related images among synthetic features."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.data.store_writer import StoreWriter
from fastvqa.reliability.leakage.grouping import find_groups


def main() -> None:
    """Write features with planted near-copies to disk, and time the search for them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=120_000)
    count = parser.parse_args().images
    random = np.random.default_rng(0)
    regions = random.standard_normal((9, 1536), np.float32)  # the default encoder's shape
    with tempfile.TemporaryDirectory() as folder:
        with StoreWriter(Path(folder)) as writer:
            image = regions
            for index in range(count):  # every hundredth is a near-copy of the one before
                fresh = random.standard_normal(1536, np.float32)
                is_near_copy = index % 100 == 99
                image = image + 0.2 * fresh if is_near_copy else regions + fresh
                writer.add(Regions(str(index), image), "synthetic")
        store = FeatureStore.open(Path(folder))
        questions = Questions.of([Question(index, str(index), "why") for index in range(count)])
        start = time.perf_counter()
        found = find_groups(questions, store).near_copies
    seconds = time.perf_counter() - start
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{count:,} images: {found:,} near-copies of {count // 100:,} planted, in {seconds:.0f} s and {memory:.1f} GB"
    )


if __name__ == "__main__":
    main()
