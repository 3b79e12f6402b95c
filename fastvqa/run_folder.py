"""The folder of one training run: what it holds, and who may write to it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from fastvqa.data.folder import VQADataset
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.plugins import restore, unnamed_classes, used_settings
from fastvqa.settings import GENERAL, Settings, flag
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import LOCK, PARTIAL, locked, read_json, read_manifest, reading, write_json

FORMAT = 2  # format 1 has no tested thresholds of risk and no heads.safetensors; `FitResults.read` takes both


@dataclass(frozen=True)
class Record:
    """What run.json says."""

    settings: Settings
    given: dict[str, Any]  # the settings that the user chose
    data_name: str
    data_path: str | None  # None for the synthetic task
    data_fingerprint: str
    encoder: dict[str, str] | None
    region_width: int

    @classmethod
    def of(cls, settings: Settings, choices: dict[str, Any], data: VQADataset) -> "Record":
        width = data.store.width if data.store else 0
        return cls(settings, choices, data.name, data.path, data.fingerprint, data.encoder, width)

    def refuse_changes(self, choices: dict[str, Any], data: VQADataset, folder: Path) -> None:
        """More epochs are the one change that a run can take."""
        changes = [
            f"{flag(name)} was {getattr(self.settings, name, 'not a setting of this run')} and is now {value}"
            for name, value in choices.items()
            if value != getattr(self.settings, name, None) and not (name == "epochs" and value > self.settings.epochs)
        ]
        if data.fingerprint != self.data_fingerprint:
            before, now = self.data_path or self.data_name, data.path or data.name
            changes.append(
                f"the data in {now} has changed" if before == now else f"--data was {before} and is now {now}"
            )
        if changes:
            raise InputError(f"{folder} cannot be resumed: {'; '.join(changes)}")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"  # written first
        self.vocabulary = path / "vocabulary.json"
        self.backbone = path / "backbone"
        self.tensorboard = path / "tensorboard"
        self.checkpoint = path / "checkpoint.safetensors"
        self.best = path / "best.safetensors"
        self.model = path / "model.safetensors"
        self.heads = path / "heads.safetensors"  # GLEN's last layers before factorising
        self.report = path / "report.html"
        self.metrics = path / "metrics.json"  # written last

    @classmethod
    def default(cls, method: str | None, resume: bool) -> "RunFolder":
        """runs/METHOD, then runs/METHOD-2 and so on: a new one, or the newest when resuming."""
        name = (method or GENERAL["method"].default).rpartition(":")[2].lower()

        def numbered() -> Iterator[Path]:
            return (Path("runs") / (name if number == 1 else f"{name}-{number}") for number in count(1))

        existing = [cls(path) for path in takewhile(Path.exists, numbered())]
        if resume and method is None and not (existing and existing[-1].is_stopped):
            stopped = [f"--out {path}" for path in sorted(Path("runs").glob("*")) if cls(path).is_stopped]
            if stopped:
                raise InputError(f"say which stopped run to resume: {' or '.join(stopped)}")
        if resume and existing:
            return existing[-1]
        for path in numbered():
            with suppress(FileExistsError):  # an older run, or one that was quicker
                path.mkdir(parents=True)
                break
        return cls(path)

    @property
    def is_stopped(self) -> bool:
        """Whether it, or one of the seeds that it holds, was started and is not finished."""
        runs = [self, *map(RunFolder, self.path.glob("seed-*"))]
        return any(run.manifest.exists() and not run.metrics.exists() for run in runs)

    @property
    def has_progress(self) -> bool:
        return self.checkpoint.exists() or self.model.exists() or self.metrics.exists()

    def _contents(self) -> set[str]:
        return {entry.name for entry in self.path.iterdir()} - {LOCK, self.manifest.name + PARTIAL}

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Holds the folder. A new run that fails before it has anything to keep leaves nothing behind."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        if self._contents() and not self.manifest.exists():
            raise InputError(f"{self.path} is not empty and has no {self.manifest.name}; choose another --out")
        with locked(self.path):
            fresh = not self._contents()
            if not (fresh or resume):
                raise InputError(f"{self.path} already holds a run; choose another --out, or add --resume")
            try:
                yield
            except BaseException:
                if fresh and not self.has_progress:
                    self._remove()
                raise

    def _remove(self) -> None:
        for folder in (self.backbone, self.tensorboard):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.heads, self.vocabulary, self.best, self.manifest, self.path / LOCK):
            file.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def start(self, record: Record, vocabulary: Vocabulary) -> None:
        write_json(self.manifest, {"format": FORMAT} | vars(record) | {"settings": vars(record.settings)})
        write_json(self.vocabulary, asdict(vocabulary))

    def read_record(self, *named: str | None) -> Record:
        """`named` must repeat the import paths of the user's own classes: a folder alone never runs code."""
        manifest = read_manifest(self.manifest, "a run folder", FORMAT)
        del manifest["format"]
        with reading(self.manifest):
            try:
                missing = " ".join(unnamed_classes(manifest["settings"], named))
                settings = None if missing else restore(manifest["settings"], self.backbone)
            except InputError as error:
                raise InputError(f"{self.manifest} cannot be opened: {error}") from error
            if settings is None:
                raise InputError(f"{self.path} needs code from outside fastvqa; if you trust it, add {missing}")
            used = used_settings(vars(settings), self.backbone)
            choices = {name: getattr(settings, name) for name in manifest["given"] if name in used}
            manifest.update(settings=settings, given=choices)
            return Record(**manifest)

    def read_vocabulary(self) -> Vocabulary:
        with reading(self.vocabulary):
            return Vocabulary(**read_json(self.vocabulary))
