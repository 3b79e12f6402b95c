"""`--seeds`: one folder that holds the same run for each of several seeds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastvqa.data.opening import open_data
from fastvqa.plugins import ROLES
from fastvqa.run_folder import RunFolder
from fastvqa.settings import GENERAL
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import LOCK


def checked_seeds(seeds: Sequence[int], choices: Mapping[str, Any]) -> list[int]:
    if "seed" in choices:
        raise InputError("give either --seed or --seeds")
    numbers = [GENERAL["seed"].checked("seeds", seed) for seed in seeds]
    if not numbers or len(set(numbers)) < len(numbers):
        raise InputError(f"--seeds needs one or more different numbers, got {numbers}")
    return numbers


def seed_run(folder: RunFolder, seed: int) -> RunFolder:
    return RunFolder(folder.path / f"seed-{seed}")


def seeds_in(folder: RunFolder) -> list[int]:
    numbers = (path.name.removeprefix("seed-") for path in folder.path.glob("seed-*"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def seed_runs(folder: RunFolder) -> list[RunFolder]:
    return [seed_run(folder, seed) for seed in seeds_in(folder)]


@contextmanager
def holding_seeds(folder: RunFolder, resume: bool) -> Iterator[None]:
    """Checks the folder. Each seed's run has its own lock, so that several jobs can share the seeds."""
    others = {path.name for path in folder.path.glob("*")} - {run.path.name for run in seed_runs(folder)} - {LOCK}
    if folder.path.is_file() or folder.manifest.exists() or (others and not seeds_in(folder)):
        raise InputError(f"{folder.path} is in use for something other than --seeds; choose another --out")
    if seeds_in(folder) and not resume:
        raise InputError(f"{folder.path} already holds runs; choose another --out, or add --resume")
    try:
        yield
    finally:
        with suppress(OSError):
            folder.path.rmdir()  # only if the first seed failed before it had anything to keep


def plan_seeds(folder: RunFolder, choices: dict[str, Any], data: Path | None) -> tuple[dict[str, Any], Path | None]:
    """The choices and the data of every seed. Seeds that have yet to start take them from one that has."""
    started = next((run for run in seed_runs(folder) if run.has_progress), None)
    if started is None:
        return choices, data
    choices = {name: value for name, value in choices.items() if name != "seed"}  # a config file may hold one
    record = started.read_record(*(choices.get(role) for role in ROLES))
    dataset = open_data(data, record.data_path)
    record.refuse_changes(choices, dataset, folder.path)
    return record.given | choices, Path(dataset.path) if dataset.path else None
