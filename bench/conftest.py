"""The `race` fixture: times fastvqa and its rivals in turns, so that drift in the machine hits all alike."""

import os
import statistics
import traceback
from pathlib import Path

import pytest
import torch

from fastvqa.utils.files import write_json

from . import measure
from .tables import small_call_lines, summary_lines

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or a rival, ONNX Runtime, reports its use to its makers
RESULTS = pytest.StashKey[list]()
SMALL_CALLS = pytest.StashKey[list]()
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
    """After every race and in one piece, so that a crash or a time limit loses only the race in progress."""
    if path := config.getoption("--results", None):
        timings = {"results": config.stash[RESULTS], "small_calls": config.stash[SMALL_CALLS]}
        write_json(path, {"machine": measure.machine(), **timings})


def repeats_in(budget, seconds):
    return max(1, min(200, int(budget / seconds)))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def race(benchmark, request):
    def run(name, size, ours, rivals, *, floors=None, flops=0, traffic=0, dtype=torch.float32, timed=True):
        """`floors` are parts of the work that nobody can skip. `flops` or `traffic` in bytes sets the limit."""
        jobs = {"fastvqa": ours, **rivals}
        row = {"name": name, "size": size, "dtype": str(dtype).removeprefix("torch.")}
        benchmark.group, results = name, request.config.stash[RESULTS]
        peaks, broken = row.setdefault("peak_bytes", {}), {}
        if timed:
            everyone = {**jobs, **(floors or {})}
            first = {"fastvqa": measure.seconds(ours)}  # compiles
            if measure.DEVICE == "cuda":  # a rival may compile until the time limit, or leave the device unusable
                row["seconds"] = {"fastvqa": measure.seconds(ours, repeats_in(SECONDS_ALONE, measure.seconds(ours)))}
                results.append(row)
                save(request.config)
            for who in list(everyone)[1:]:
                try:
                    first[who] = measure.seconds(everyone[who])
                except Exception:  # the others are still worth timing
                    broken[who] = traceback.format_exc()
            jobs, everyone = ({who: some[who] for who in some if who in first} for some in (jobs, everyone))
            assert len(jobs) > 1, "\n".join(broken.values())
            slow = first["fastvqa"] >= SLOW and measure.DEVICE == "cpu"
            if not slow:
                peaks |= {who: measure.peak_bytes(job) for who, job in jobs.items()}
                first = {who: measure.seconds(job) for who, job in everyone.items()}
            repeats = {who: repeats_in(SECONDS_PER_TURN, seconds) for who, seconds in first.items()}
            rounds = max(3, min(41, int(SECONDS_PER_RACE / sum(first[who] * repeats[who] for who in first))))
            times = {who: [] for who in first}

            def turn(who):
                def take():
                    times[who].append(measure.seconds(everyone[who], repeats[who]))

                if who in jobs and who not in peaks:
                    peaks[who] = measure.peak_bytes(take)
                else:
                    take()

            def rivals_turn():
                for who in list(everyone)[1:]:
                    turn(who)

            benchmark.pedantic(lambda: turn("fastvqa"), setup=rivals_turn, rounds=rounds)
            median = {who: statistics.median(values) for who, values in times.items()}
            limit = flops / measure.product_rate(dtype) if flops else traffic / measure.bandwidth(traffic)
            row |= {
                "seconds": {who: median[who] for who in jobs},
                "floor_seconds": {who: median[who] for who in median if who not in jobs},
                "rounds": rounds,
                "limit": "products" if flops else "bandwidth",
                "share_of_limit": limit / median["fastvqa"],
            }
        else:
            peaks["fastvqa"] = benchmark.pedantic(lambda: measure.peak_bytes(ours), rounds=1)
            peaks |= {who: measure.peak_bytes(job) for who, job in rivals.items()}
        if row not in results:
            results.append(row)
        save(request.config)  # before the profiler, which not every machine allows
        if timed and measure.DEVICE == "cuda":
            row["on_device"] = {who: measure.on_device(job) for who, job in jobs.items()}
            save(request.config)
        benchmark.extra_info.update(row)
        if broken:
            pytest.fail("".join(f"the row lacks {who}: {trace}" for who, trace in broken.items()), pytrace=False)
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
