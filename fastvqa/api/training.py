"""`fastvqa.api.train`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastvqa.api.results import Results, StrPath
from fastvqa.plugins import ROLES, checked_choices
from fastvqa.report.comparison import ScoredRun
from fastvqa.run_folder import RunFolder
from fastvqa.training import pipeline
from fastvqa.training.seeds import checked_seeds, holding_seeds, plan_seeds, seed_run, seeds_in
from fastvqa.utils.device import choose_device
from fastvqa.utils.distributed import joined, run_on_rank0
from fastvqa.utils.errors import InputError


def train(
    data: StrPath | None = None,
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    seeds: Sequence[int] | None = None,
    resume: bool = False,
    device: str | None = None,
    compile: bool | None = None,
    save_every: float = 300,
    **settings: Any,
) -> Results:
    """Trains a model, calibrates it on val and scores it on every other split.

    Every setting is a keyword, as in `method="glen", batch_size=32`. With `seeds`, `out` gets one run for each.
    """
    choices = checked_choices(settings, Path(config) if config else None)
    seeds = None if seeds is None else checked_seeds(seeds, settings)
    data_path, torch_device = None if data is None else Path(data), choose_device(device)
    named = [choices.get(role) for role in ROLES]

    def train_one(folder: RunFolder, choices: dict[str, Any], data_path: Path | None) -> ScoredRun:
        with ExitStack() as claim:
            run_on_rank0(lambda: claim.enter_context(folder.claimed(resume)))
            metrics = pipeline.run(choices, data_path, folder, torch_device, compile, save_every)
            return ScoredRun(folder.path, run_on_rank0(lambda: folder.read_record(*named)), metrics, {})

    with joined(torch_device), ExitStack() as claim:
        folder = run_on_rank0(lambda: RunFolder(Path(out)) if out else RunFolder.default(choices.get("method"), resume))
        if seeds is None:
            if existing := " ".join(map(str, seeds_in(folder))):
                raise InputError(f"{folder.path} holds a run for each seed; to go on, give --resume --seeds {existing}")
            return Results([train_one(folder, choices, data_path)])
        run_on_rank0(lambda: claim.enter_context(holding_seeds(folder, resume)))
        shared, data_path = run_on_rank0(lambda: plan_seeds(folder, choices, data_path))
        return Results([train_one(seed_run(folder, seed), shared | {"seed": seed}, data_path) for seed in seeds])
