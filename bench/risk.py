"""`python -m bench.risk`: how often the guarantee of `--risk` is broken, in simulations and in whole runs."""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.reliability.learn_then_test import bound_risk
from fastvqa.reliability.val_split import SELECTION_FRACTION

from . import leaks
from .tables import DOCS, replace_block, table

SIZES = (20, 50, 100, 200, 500, 1000, 2000, 5000)
RISKS = np.array([0.05, 0.1, 0.2, 0.3])
DRAWS = 500
RUN_RISKS = np.array([0.2, 0.5, 0.6, 0.7])
RUN_DRAWS = 10
PAGE = DOCS / "benchmarks/confidence.md"


class World(NamedTuple):
    """A simulated population of questions, whose true risk is known.

    A question of rank u, uniform in [0, 1], loses `u ** power` of its score on average.

    So the best fraction c of the questions has a true risk of `c ** power / (power + 1)`. The model's confidence is an
    overconfident function of u.
    """

    label: str
    sizes: tuple[int, ...]  # the numbers of questions that an image may have, all equally likely
    shared: float  # the fraction of images whose questions are all equally hard, and right or wrong together
    power: float = 2
    soft: bool = False  # whether scores come from ten annotators

    def true_risk(self, coverage: float) -> float:
        """Return the error rate among the most confident fraction `coverage` of the questions."""
        return coverage**self.power / (self.power + 1)

    def allowed_coverage(self, risk: float) -> float:
        """Return the highest coverage whose true risk is at most `risk`."""
        return min(1, (risk * (self.power + 1)) ** (1 / self.power))


WORLDS = (
    World("one question per image", (1,), 0),
    World("4 per image, a third shared", (4,), 1 / 3),
    World("1 to 7 per image, a third shared, soft scores", (1, 2, 3, 4, 5, 6, 7), 1 / 3, soft=True),
    World("5 per image, all shared", (5,), 1),
)


def draw_val(world: World, size: int, random: np.random.Generator) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Draw `size` questions. Return their confidences, scores and images, and a mask of the selection split."""
    image = np.repeat(np.arange(size), random.choice(world.sizes, size))[:size]
    is_shared = (random.random(size) < world.shared)[image]

    def draw_uniform() -> NDArray:
        """Draw a number for each question. The questions of a shared image get the same one."""
        of_image = random.random(size)[image]
        return np.where(is_shared, of_image, random.random(size))

    rank = draw_uniform()
    luck = draw_uniform()
    mean_loss = rank**world.power
    loss = (luck < mean_loss).astype(float)
    if world.soft:  # three draws from the same luck, each worth a third
        loss = np.mean([(luck + shift) % 1 < mean_loss for shift in (0, 0.1, 0.2)], 0)
    fractions = random.random(size)[image]
    is_selection = fractions <= max(SELECTION_FRACTION, fractions.min())
    return 1 - rank / 4, 1 - loss, image, is_selection


def simulate(world: World, size: int, draws: int = DRAWS) -> tuple[NDArray, NDArray]:
    """Return, for each of RISKS, the fraction of draws that break the guarantee, and the mean true coverage."""
    random = np.random.default_rng(size)
    coverages = []
    for _ in range(draws):
        bound = bound_risk(*draw_val(world, size, random), 1 - SELECTION_FRACTION, risks=RISKS)
        thresholds = [bound.guarantee(risk).threshold for risk in RISKS]
        # The confidence is 1 - u / 4, so a threshold t lets the fraction 4 (1 - t) of all questions pass.
        coverages.append([0 if threshold is None else min(1, 4 * (1 - threshold)) for threshold in thresholds])
    coverage = np.array(coverages)
    return (world.true_risk(coverage) > RISKS).mean(0), coverage.mean(0)


def simulations() -> None:
    """Simulate every world at every size, and write the tables of broken guarantees and of coverage."""
    results = {(world, size): simulate(world, size) for world, size in itertools.product(WORLDS, SIZES)}
    broken = [[world.label, *(f"{100 * results[world, size][0].max():.1f}" for size in SIZES)] for world in WORLDS]
    coverage = [["the true risks allow", *(f"{100 * WORLDS[0].allowed_coverage(risk):.1f}" for risk in RISKS)]]
    for world, size in itertools.product(WORLDS, (500, SIZES[-1])):
        coverage.append([f"{world.label}; val of {size:,}", *(f"{100 * c:.1f}" for c in results[world, size][1])])
    replace_block(PAGE, "broken", table(["Questions in val", *(f"{size:,}" for size in SIZES)], broken))
    replace_block(PAGE, "coverage", table(["Risk", *(f"{risk:g}" for risk in RISKS)], coverage))


def whole_runs() -> None:
    """Train on each kind of repeated images, and write the table of broken guarantees."""
    rows = []
    for kind in leaks.KINDS:
        coverage, errors = np.stack([leaks.whole_run(kind, seed, RUN_RISKS) for seed in range(RUN_DRAWS)], 1)
        pairs = zip((errors > RUN_RISKS).sum(0), coverage.mean(0), strict=True)
        rows.append([kind.label, *(f"{broken} of {RUN_DRAWS}; {fraction:.0%}" for broken, fraction in pairs)])
    replace_block(PAGE, "whole-runs", table(["Draws that broke it; answered", *(f"{r:g}" for r in RUN_RISKS)], rows))


def main() -> None:
    """Run both studies, or the one that `--only` names."""
    studies = {"simulations": simulations, "whole-runs": whole_runs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=studies)
    only = parser.parse_args().only
    for name, study in studies.items():
        if only in (None, name):
            study()


if __name__ == "__main__":
    main()
