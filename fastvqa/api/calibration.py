"""`fastvqa.api.calibrate`."""

from pathlib import Path
from typing import Any

from fastvqa.api.evaluation import read_outcomes
from fastvqa.api.results import StrPath
from fastvqa.confidence.external import Calibrator
from fastvqa.ingest.options import ReadOptions
from fastvqa.run_folder import RunFolder
from fastvqa.training.recalibration import recalibrate
from fastvqa.training.seeds import seed_runs
from fastvqa.utils.console import log
from fastvqa.utils.device import choose_device
from fastvqa.utils.errors import InputError


def calibrate(
    run: StrPath | None = None,
    *,
    out: StrPath,
    data: StrPath | None = None,
    split: str | None = None,
    calibration: str | None = None,
    rank: int | None = None,
    predictions: StrPath | None = None,
    annotations: StrPath | None = None,
    device: str | None = None,
    backbone: str | None = None,
    method: str | None = None,
    member: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Fits a finished run afresh as the new run `out`, and returns the object of its metrics.json.

    With `predictions` and `annotations` in the place of a run, it writes a calibrator for them to the file `out`,
    and returns their entry as `evaluate` would. Those files are read under `prepare`'s keywords for reading.
    """
    options = ReadOptions(**reading)
    if predictions and annotations and all(value is None for value in (run, data, split, calibration, rank)):
        return _calibrate_predictions(Path(predictions), Path(annotations), Path(out), options)
    if predictions or annotations or run is None:
        raise InputError("give either a RUN folder, or --predictions and --annotations with no flag that is for runs")
    if any(reading.values()):
        raise InputError("the flags for reading files go with --predictions; a run's data was read by prepare")
    if seeds := seed_runs(RunFolder(Path(run))):
        raise InputError(f"{run} holds several seeds; calibrate each on its own, such as {seeds[0].path}")
    return recalibrate(
        RunFolder(Path(run)),
        RunFolder(Path(out)),
        choose_device(device),
        data_path=None if data is None else Path(data),
        split=split,
        calibration=calibration,
        rank=rank,
        named=(backbone, method, member),
    )


def _calibrate_predictions(predictions: Path, annotations: Path, out: Path, options: ReadOptions) -> dict[str, Any]:
    if out.exists():
        raise InputError(f"{out} already exists; choose another --out")
    outcomes = read_outcomes(predictions, annotations, options)
    calibrator = Calibrator.fit(outcomes)
    if not any(question.image for question in outcomes.questions):
        log(f"{annotations.name} names no images, so the promises assume that no two questions share a picture")
    out.parent.mkdir(parents=True, exist_ok=True)
    calibrator.save(out)
    return calibrator.summarise(outcomes)
