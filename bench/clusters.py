"""`python -m bench.clusters`: the time of finding groups of related images, and what the index misses of them.

The search through the approximate index is compared with the search of all pairs. The features are synthetic, with
planted near-copies and clips, or those of prepared data.

Gaussian features are the worst case for an index. The leakage check is timed too, with a third of the images against
the others: among 122,000, the index takes 2 s of one thread, and all pairs 30 s. The search stays on one thread of the
CPU even beside a GPU. Each image is compared with every cell's centre, so the time grows somewhat faster than their
number: 1,220,000 took 91 s. On VQA-Med's 4,200 images, with the index scaled down, it missed none of 84 merges.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.groups import group_indices
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.leakage import cell_index
from fastvqa.reliability.leakage.cell_index import Indices
from fastvqa.reliability.leakage.grouping import find_groups
from fastvqa.reliability.leakage.near_copies import Sketch
from fastvqa.reliability.leakage.spanning_tree import components

WIDTH = 128
KINDS = ("structured", "gaussian")
CLIP_SIZES = (5, 10, 20, 50, 100)
PAPER_IMAGES = 122_000


class Agreement(NamedTuple):
    """How two searches differ, in merges: a group of n images has n − 1."""

    exact: int  # that the search of all pairs makes
    missed: int  # of those, the ones that the index does not make
    extra: int  # that only the index makes


def unrelated_features(kind: str, count: int, random: np.random.Generator) -> NDArray[np.float64]:
    """Return the features [count, WIDTH] of unrelated images.

    Gaussian noise is the worst case for an index, since it has no structure to use. Structured features are like a
    network's: rectified, of few effective dimensions, and in overlapping categories of unequal sizes and spreads.
    """
    if kind == "gaussian":
        return random.normal(size=(count, WIDTH))
    categories = random.zipf(1.3, count) % 80
    spreads = random.lognormal(sigma=0.25, size=(80, 1))[categories] * random.lognormal(sigma=0.15, size=(count, 1))
    factors = 0.7 * random.normal(size=(80, WIDTH))[categories] + spreads * random.normal(size=(count, WIDTH))
    mixing = random.normal(size=(WIDTH, WIDTH)) / np.arange(1, WIDTH + 1)[:, None] ** 0.7
    return np.maximum(factors @ mixing / np.linalg.norm(mixing, axis=0), -0.5)


def planted_features(kind: str, count: int, seed: int = 0) -> tuple[NDArray[np.float64], Indices]:
    """Return shuffled features [count, WIDTH], and the number of each image's subject.

    A tenth of the images are frames of clips, still or drifting. A fiftieth are copies, with noise that ranges from
    nearly none to more than any search takes for a near-copy.
    """
    random = np.random.default_rng(seed)
    sizes = CLIP_SIZES * max(2, count // 10 // sum(CLIP_SIZES))
    copy_count = count // 50
    single_count = count - sum(sizes) - copy_count
    originals = unrelated_features(kind, single_count + len(sizes), random)
    noise = random.uniform(0.02, 0.7, (copy_count, 1)) * random.normal(size=(copy_count, WIDTH))
    parts = [originals[:single_count], originals[:copy_count] + noise * originals.std()]
    for number, size in enumerate(sizes):
        changes = random.normal(size=(size, WIDTH)) * originals.std()
        changes = 0.05 * changes.cumsum(0) if number % 2 else 0.15 * changes
        parts.append(originals[single_count + number] + changes)
    subjects = np.r_[:single_count, :copy_count, single_count + np.arange(len(sizes)).repeat(sizes)]
    order = random.permutation(count)
    return np.concatenate(parts)[order], subjects[order]


def as_data(features: NDArray[Any], subjects: Indices) -> tuple[Questions, FeatureStore]:
    """Return a question about each row of `features`, whose answer follows from its subject, and their store."""
    store = FeatureStore.in_memory(
        [Regions(str(row), vector[None]) for row, vector in enumerate(features)], "synthetic"
    )
    for key in store.rows:  # as in prepared data, the hashes are known before the search
        store.content_hashes(key)
    questions = [Question(row, str(row), "what?", (str(subject % 7),)) for row, subject in enumerate(subjects.tolist())]
    return Questions.of(questions), store


@contextmanager
def index_scaled_to(images: int) -> Iterator[None]:
    """Search so few images through an index with as many cells and probes as one of `PAPER_IMAGES` images has."""
    shrinkage = images / PAPER_IMAGES
    with mock.patch.multiple(
        cell_index,
        MAX_EXACT_PAIRS=cell_index.MAX_EXACT_PAIRS * shrinkage**2,
        _MIN_COMPARED=cell_index._MIN_COMPARED * shrinkage,
        _CELL_SIZE=cell_index._CELL_SIZE * shrinkage,
    ):
        yield


def groups_of(questions: Questions, store: FeatureStore, approximate: bool) -> Indices:
    """Return the number of each image's group, by its row in the store."""
    groups = np.arange(len(store.entries)) + len(questions)
    rows = questions.image.array(store.rows.__getitem__, np.int64)
    groups[rows] = group_indices(find_groups(questions, store, approximate=approximate).apply(questions))
    return np.unique(groups, return_inverse=True)[1]


def agreement(exact: Indices, approximate: Indices) -> Agreement:
    """Compare two ways to group the same images, each with its groups numbered from 0."""
    exact_count = int(exact.max()) + 1
    approximate_count = int(approximate.max()) + 1
    links = np.stack([exact, exact_count + approximate], 1)
    joint_count = int(components(exact_count + approximate_count, links).max()) + 1
    return Agreement(len(exact) - exact_count, missed=approximate_count - joint_count, extra=exact_count - joint_count)


def resembling(store: FeatureStore, approximate: bool) -> NDArray[np.bool_]:
    """Return whether each of the last third of the images resembles one of the others, as test may resemble train."""
    rows = range(len(store.entries))
    cut = 2 * len(rows) // 3
    with mock.patch.object(cell_index, "MAX_EXACT_PAIRS", cell_index.MAX_EXACT_PAIRS if approximate else np.inf):
        return np.array(Sketch.of(store, rows[:cut]).resembles(store, rows[cut:], np.arange(len(rows) - cut)))


def report(name: str, questions: Questions, store: FeatureStore, compare: bool) -> None:
    """Print the CPU time of each search through the index and, with `compare`, of all pairs and how the two differ."""
    groups = []
    alike = []
    print(f"{name}, {len(store.entries):,} images")
    for approximate in (True, False) if compare else (True,):
        start = time.process_time()
        groups.append(groups_of(questions, store, approximate))
        middle = time.process_time()
        alike.append(resembling(store, approximate))
        label = "index" if approximate else "all pairs"
        print(f"  {label}: groups {middle - start:.1f} s, resemblance {time.process_time() - middle:.1f} s", flush=True)
    if compare:
        merges = agreement(groups[1], groups[0])
        print(f"  merges: {merges.exact:,}, of which the index misses {merges.missed}; it makes {merges.extra} others")
        print(f"  resembling: {alike[1].sum():,}, of which the index misses {(alike[1] & ~alike[0]).sum()}")


def main() -> None:
    """Run the searches on each kind of features."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=PAPER_IMAGES)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--data", type=Path, help="prepared data to search instead, with the index scaled to its size")
    parser.add_argument("--no-exact", action="store_true", help="skip the search of all pairs, which takes minutes")
    options = parser.parse_args()
    if options.data:
        data = open_data(options.data)
        assert data.store, "the data has no images"
        questions = Questions.concatenate([data.split(name) for name in data.sizes])
        with index_scaled_to(len(data.store.entries)):
            report(data.name, questions.replace(cluster=questions.image), data.store, not options.no_exact)
        return
    for kind in options.kinds:
        report(f"{kind} features", *as_data(*planted_features(kind, options.images)), not options.no_exact)


if __name__ == "__main__":
    main()
