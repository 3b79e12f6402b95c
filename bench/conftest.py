"""The `race` fixture: times fastvqa and its rivals in turns, so that drift in the machine hits all alike.

A job is a function without arguments. A race is one job of ours beside the rivals' jobs for the same work, and gives
one row of the results.
"""

import os
import statistics
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch

from fastvqa.utils.files import write_json

from . import measure
from .tables import small_call_lines, summary_lines

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or a rival, ONNX Runtime, reports its use to its makers
RESULTS = pytest.StashKey[list]()
SMALL_CALLS = pytest.StashKey[list]()
OURS = "fastvqa"  # our job's name among the contenders
SECONDS_PER_RACE = 2.5
SECONDS_PER_TURN = 0.03  # a short job repeats for this long, so that what ran before it does not decide its time
SECONDS_ALONE = 0.2  # for the figure that stands in the file until the race is over
SLOW = 0.25  # seconds; such a job gets the fewest rounds, and its memory is measured in the first of them


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="save the results to this JSON file, for python -m bench.tables")
    parser.addoption("--checkout", type=Path, default=Path(__file__).parents[1], help="whose commands are timed")


def pytest_configure(config):
    config.stash[RESULTS] = []
    config.stash[SMALL_CALLS] = []


def save(config):
    """Write all results so far in one piece, so that a crash or a time limit loses only the race in progress."""
    if path := config.getoption("--results", None):
        timings = {"results": config.stash[RESULTS], "small_calls": config.stash[SMALL_CALLS]}
        write_json(path, {"machine": measure.machine(), **timings})


def repeats_in(budget, seconds):
    """Return how many calls of `seconds` each fit in `budget`, from 1 to 200."""
    return max(1, min(200, int(budget / seconds)))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


class Race:
    """Measures our job and its rivals, and keeps their row of the results up to date."""

    def __init__(self, benchmark, config, row, jobs, floors, seconds):
        self.benchmark = benchmark
        self.config = config
        self.row = row
        self.jobs = jobs  # ours first, and then the rivals'
        self.floors = floors
        self.seconds = seconds
        self.peaks = row["peak_bytes"]
        self.failures = {}  # the traceback of each rival or floor that raised

    def save_row(self):
        """Add the row to the results if it is new, and save them."""
        results = self.config.stash[RESULTS]
        if self.row not in results:
            results.append(self.row)
        save(self.config)

    def measure_memory_only(self):
        """Record each job's peak memory, and no time."""
        for who, job in self.jobs.items():
            if who == OURS:
                self.peaks[who] = self.benchmark.pedantic(partial(measure.peak_bytes, job), rounds=1)
            else:
                self.peaks[who] = measure.peak_bytes(job)

    def warm_up(self):
        """Call everything once, which compiles it. Drop whatever raises, and return the seconds of the others."""
        ours = self.jobs[OURS]
        seconds = {OURS: measure.seconds(ours)}
        if measure.DEVICE == "cuda":  # a rival may compile until the time limit, or leave the device unusable
            repeats = repeats_in(SECONDS_ALONE, measure.seconds(ours))
            self.row["seconds"] = {OURS: measure.seconds(ours, repeats)}
            self.save_row()
        for who, job in (self.jobs | self.floors).items():
            if who == OURS:
                continue
            try:
                seconds[who] = measure.seconds(job)
            except Exception:  # the others are still worth timing
                self.failures[who] = traceback.format_exc()
        self.jobs = {who: job for who, job in self.jobs.items() if who in seconds}
        self.floors = {who: job for who, job in self.floors.items() if who in seconds}
        assert len(self.jobs) > 1, "\n".join(self.failures.values())
        return seconds

    def take_turns(self, estimates):
        """Time all jobs and floors in turns, and return each one's seconds in every round, and the number of rounds.

        `estimates` holds the rough seconds of a call, which set the repeats in a turn and the number of rounds.
        """
        contenders = self.jobs | self.floors
        repeats = {who: repeats_in(SECONDS_PER_TURN, seconds) for who, seconds in estimates.items()}
        round_seconds = sum(estimates[who] * repeats[who] for who in estimates)
        rounds = max(3, min(41, int(self.seconds / round_seconds)))
        times = {who: [] for who in contenders}

        def time_job(who):
            times[who].append(measure.seconds(contenders[who], repeats[who]))

        def turn(who):
            if who in self.jobs and who not in self.peaks:
                self.peaks[who] = measure.peak_bytes(partial(time_job, who))
            else:
                time_job(who)

        def others_turns():
            for who in contenders:
                if who != OURS:
                    turn(who)

        self.benchmark.pedantic(lambda: turn(OURS), setup=others_turns, rounds=rounds)
        return times, rounds

    def measure_time_and_memory(self, flops, traffic, dtype):
        """Record the median times, the peak memory, and how close our job comes to the machine's limit."""
        estimates = self.warm_up()
        is_slow = estimates[OURS] >= SLOW and measure.DEVICE == "cpu"
        if not is_slow:
            self.peaks |= {who: measure.peak_bytes(job) for who, job in self.jobs.items()}
            estimates = {who: measure.seconds(job) for who, job in (self.jobs | self.floors).items()}
        times, rounds = self.take_turns(estimates)
        median = {who: statistics.median(values) for who, values in times.items()}
        if flops:
            limit = "products"
            seconds_at_limit = flops / measure.product_rate(dtype)
        else:
            limit = "bandwidth"
            seconds_at_limit = traffic / measure.bandwidth(traffic)
        self.row |= {
            "seconds": {who: median[who] for who in self.jobs},
            "floor_seconds": {who: median[who] for who in self.floors},
            "rounds": rounds,
            "limit": limit,
            "share_of_limit": seconds_at_limit / median[OURS],
        }


@pytest.fixture
def race(benchmark, request):
    def run(
        name,
        size,
        ours,
        rivals,
        *,
        floors=None,
        flops=0,
        traffic=0,
        dtype=torch.float32,
        timed=True,
        errors=None,
        seconds=SECONDS_PER_RACE,
    ):
        """Run a race, and return its row. A rival that raises fails the test, but only once the others are saved.

        Args:
            name: The job's name in the results.
            size: Its size, in words.
            ours: Our job.
            rivals: The rivals' jobs, by name.
            floors: Jobs that do only a part of the work that nobody can skip, by name.
            flops: The job's floating-point operations, if matrix products limit its speed.
            traffic: The bytes that it moves, if bandwidth does.
            dtype: The dtype of its products.
            timed: Whether to measure time as well as memory.
            errors: Each contender's relative error, by name, where they differ in precision.
            seconds: About how long the turns last in all.
        """
        benchmark.group = name
        row = {"name": name, "size": size, "dtype": str(dtype).removeprefix("torch."), "peak_bytes": {}}
        if errors:
            row["errors"] = errors
        contest = Race(
            benchmark, request.config, row, jobs={OURS: ours, **rivals}, floors=floors or {}, seconds=seconds
        )
        if timed:
            contest.measure_time_and_memory(flops, traffic, dtype)
        else:
            contest.measure_memory_only()
        contest.save_row()  # before the profiler, which not every machine allows
        if timed and measure.DEVICE == "cuda":
            row["on_device"] = {who: measure.on_device(job) for who, job in contest.jobs.items()}
            contest.save_row()
        benchmark.extra_info.update(row)
        if contest.failures:
            reasons = [f"the row lacks {who}: {trace}" for who, trace in contest.failures.items()]
            pytest.fail("".join(reasons), pytrace=False)
        return row

    return run


def pytest_terminal_summary(terminalreporter, config):
    if config.stash[RESULTS]:
        terminalreporter.section(f"per call, on {measure.machine()['device']}")
        for line in summary_lines(config.stash[RESULTS]):
            terminalreporter.write_line(line)
    if config.stash[SMALL_CALLS]:
        terminalreporter.section("small calls: our time over eager PyTorch's")
        for line in small_call_lines(config.stash[SMALL_CALLS]):
            terminalreporter.write_line(line)
