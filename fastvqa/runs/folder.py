"""The folder of one training run: what it holds, and who may write to it."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from itertools import count, takewhile
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from fastvqa.data.dataset import VQADataset
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.plugins import class_names, used_settings
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.runs import migrations
from fastvqa.runs.config import DataSource, RunConfig
from fastvqa.settings import GENERAL, flag, is_import_path
from fastvqa.utils import files, outputs
from fastvqa.utils.errors import InputError

FORMAT = 4


class RunFolder:
    """`trusted` repeats the import paths of the user's own classes, since a folder alone never runs code."""

    def __init__(self, path: str | PathLike[str], trusted: Collection[str | None] = ()) -> None:
        self.path = path = Path(path)
        self.trusted = trusted
        self.manifest = path / "run.json"  # written first
        self.vocabulary = path / "vocabulary.json"
        self.seen = path / "seen.safetensors"
        self.backbone = path / "backbone"
        self.tensorboard = path / "tensorboard"
        self.checkpoint = path / "checkpoint.safetensors"
        self.best = path / "best.safetensors"
        self.model = path / "model.safetensors"
        self.heads = path / "heads.safetensors"  # GLEN's last layers before factorising
        self.report = path / "report.html"
        self.metrics = path / "metrics.json"  # written last
        self.encoder = path / "encoder"  # an exported model's own vision tower

    @staticmethod
    def default_path(method: str | None, resume: bool) -> Path:
        """runs/METHOD, then runs/METHOD-2 and so on: a new one, or the newest when resuming."""
        name = (method or GENERAL["method"].default).rpartition(":")[2].lower()

        def numbered() -> Iterator[Path]:
            return (Path("runs") / (name if number == 1 else f"{name}-{number}") for number in count(1))

        existing = list(takewhile(Path.exists, numbered()))
        if resume and method is None and not (existing and RunFolder(existing[-1]).is_stopped):
            stopped = [f"--out {path}" for path in sorted(Path("runs").glob("*")) if RunFolder(path).is_stopped]
            if stopped:
                raise InputError(f"say which stopped run to resume: {' or '.join(stopped)}")
        if resume and existing:
            return existing[-1]
        for path in numbered():
            with suppress(FileExistsError):  # an older run, or one that was quicker
                path.mkdir(parents=True)
                break
        return path

    def inner(self, name: str) -> "RunFolder":
        return RunFolder(self.path / name, self.trusted)

    @property
    def longer(self) -> "RunFolder":
        """Where a finished run trains for more epochs, until the result can take its place."""
        return self.inner("more-epochs")

    def seeds(self) -> dict[int, "RunFolder"]:
        """The runs that it holds, if it is a folder of `--seeds`."""
        numbers = (path.name.removeprefix("seed-") for path in self.path.glob("seed-*"))
        return {seed: self.inner(f"seed-{seed}") for seed in sorted(int(n) for n in numbers if n.isdecimal())}

    def source(self, path: str, seed: int) -> "RunFolder":
        """The run that `--init-from` names. From a folder of seeds, each seed starts from its own."""
        folder = RunFolder(path, self.trusted)
        return folder.inner(f"seed-{seed}") if folder.seeds() else folder

    @property
    def has_progress(self) -> bool:
        return self.checkpoint.exists() or self.model.exists() or self.metrics.exists()

    @property
    def is_finished(self) -> bool:
        return self.model.exists() and self.metrics.exists()

    @property
    def is_exported(self) -> bool:
        return self.manifest.exists() and self._read_manifest().get("is_exported", False)

    @property
    def is_stopped(self) -> bool:
        """Whether it, or one of the seeds that it holds, was started and is not finished."""
        runs = [self, *self.seeds().values()]
        return any(run.longer.has_progress or (run.manifest.exists() and not run.is_finished) for run in runs)

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Holds the folder. A new run that fails before it has anything to keep leaves nothing behind."""

        def is_empty() -> bool:
            return outputs.contents(self.path) <= {self.manifest.name + files.DRAFT_SUFFIX}

        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file")
        with self.left_as_found():
            self.path.mkdir(parents=True, exist_ok=True)
            if not (is_empty() or self.manifest.exists()):
                raise InputError(f"{self.path} is not empty and has no {self.manifest.name}; choose another --out")
            with outputs.locked(self.path):
                if not (is_new := is_empty()) and not resume:
                    raise InputError(f"{self.path} already holds a run; choose another --out, or add --resume")
                try:
                    yield
                except BaseException:
                    if is_new and not self.has_progress:
                        files.remove(*self.parts())
                    raise

    def left_as_found(self) -> AbstractContextManager[None]:
        """Removes the folder at the end if it is then empty, and does not exist now."""
        return nullcontext() if self.path.exists() else outputs.removed_if_empty(self.path)

    def parts(self) -> list[Path]:
        """All that belongs to the run, from the last that is written to the first."""
        finished = [self.metrics, self.report, self.model, self.heads]
        return [
            *finished,
            self.best,
            self.checkpoint,
            self.tensorboard,
            self.backbone,
            self.seen,
            self.vocabulary,
            self.manifest,
        ]

    def write_config(self, record: RunConfig) -> None:
        fields = asdict(record) | {"settings": vars(record.settings)}
        fields["encoder"] = record.encoder.to_json() if record.encoder else None
        files.write_json(self.manifest, {"format": FORMAT} | fields)

    def start(self, record: RunConfig, vocabulary: Vocabulary, seen: TrainingFingerprints | None) -> None:
        self.write_config(record)
        files.write_json(self.vocabulary, asdict(vocabulary))
        if seen:
            files.write_tensors(self.seen, seen.tensors(), None)

    def _read_manifest(self) -> dict[str, Any]:
        return files.read_manifest(self.manifest, "a run folder", FORMAT)

    def read_config(self) -> RunConfig:
        stored = self._read_manifest()
        with files.reading(self.manifest):
            fields = migrations.run_manifest(stored, self.model, open_data)
            del fields["format"]
            self._refuse_untrusted(fields["settings"])
            try:
                settings = migrations.upgrade_settings(fields["settings"], self.backbone)
            except InputError as error:
                raise InputError(f"{self.manifest} cannot be opened: {error}") from error
            used = {
                name for name, setting in used_settings(vars(settings), self.backbone).items() if not setting.retired
            }
            given = {name: getattr(settings, name) for name in fields["given"] if name in used}
            fields |= {name: DataSource(**fields[name]) for name in ("data", "calibration_data")}
            fields.update(settings=settings, given=given, encoder=self.located(fields["encoder"]))
            return RunConfig(**fields)

    def located(self, stored: dict[str, Any] | None) -> EncoderConfig | None:
        """Read the stored config of its encoder, which in an exported model leads to the model's own copy."""
        if not stored:
            return None
        encoder = EncoderConfig.from_json(stored)
        if self.encoder.is_dir() and self.is_exported:
            return replace(encoder, name=str(self.encoder.resolve()), revision=None)
        return encoder

    def _refuse_untrusted(self, settings: dict[str, Any]) -> None:
        names = class_names(settings)
        paths = {"backbone": names.backbone, "member" if names.is_ensemble else "method": names.member_method}
        missing = [
            f"{flag(role)} {path}" for role, path in paths.items() if is_import_path(path) and path not in self.trusted
        ]
        if missing:
            raise InputError(f"{self.path} needs code from outside fastvqa; if you trust it, add {' '.join(missing)}")

    def read_vocabulary(self, checksum: int | None = None) -> Vocabulary:
        with files.reading(self.vocabulary):
            vocabulary = Vocabulary(**files.read_json(self.vocabulary))
            if checksum not in (None, vocabulary.checksum()):
                raise InputError(f"{self.vocabulary} is damaged: it is not the one that the model was trained with")
        return vocabulary

    def read_model(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        if not (self.model.exists() or self.metrics.exists()):
            raise InputError(
                f"{self.path} is not finished; `python -m fastvqa.train --resume --out {self.path}` goes on"
            )
        tensors, notes = files.read_tensors(self.model)
        with files.reading(self.model):
            return tensors, migrations.model_notes(notes)

    def refuse_if_exported(self) -> None:
        if self.is_exported:
            raise InputError(
                f"{self.path} is an exported model, which no longer knows what it was trained on; "
                "use the run that it came from"
            )

    def read_fingerprints(self, at_hand: VQADataset) -> TrainingFingerprints | None:
        """All that its weights were trained on, its sources' included. None if that can no longer be known."""
        self.refuse_if_exported()
        if not self.seen.exists():
            return migrations.seen(self, at_hand)
        has_images = self._read_manifest()["encoder"] is not None
        return TrainingFingerprints.from_tensors(migrations.seen_tensors(files.read_tensors(self.seen)[0], has_images))
