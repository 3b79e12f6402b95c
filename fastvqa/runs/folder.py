"""The folder of one training run: what it holds, how far the run has come, and who may write to it.

A run's folder holds:

- `report.html`: how accurate the model is, whether it uses the images and what it can guarantee, with charts and its
  most confident mistakes.
- `metrics.json`: the figures, as fractions. It is written last.
- `run.json`: the format, the settings, the content hashes of the data, and what the run started from.
- `vocabulary.json`: the answers, words and question types.
- `model.safetensors`: the weights, the calibration, the thresholds, the out-of-distribution check and any retrieval
  head. `--resume` rebuilds it from the checkpoint if it is lost.
- `backbone/`: a pretrained model's configuration and tokenizer, and any text encoder.
- `seen.safetensors`: the training fingerprints. These are hashes of the images, groups and questions, and up to 128
  numbers from each image's features.
- `checkpoint.safetensors` and `best.safetensors`: the last weights with the optimiser, and the best epoch's weights. A
  finished run needs them only for more epochs.
- `heads.safetensors`: GLEN's last layers before factorising, for `calibrate --rank` and `--init-from`.
- `out_of_fold.csv`, under `--folds`: every labelled question with the answer of a model that never saw it, in
  `predict`'s columns, and its label's `suspicion`. A finished run needs `folds/` only to write its report again.
- `tensorboard/`: each epoch's loss, and its accuracy on val.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from itertools import count, takewhile
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.plugins import class_names, used_settings
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.runs import migrations
from fastvqa.runs.config import DataSource, RunConfig
from fastvqa.settings import GENERAL, flag, is_import_path
from fastvqa.utils import files, outputs
from fastvqa.utils.errors import InputError

FORMAT = 5
_DEFAULT_PARENT = Path("runs")


class RunFolder:
    """The paths of a run's files, with the means to read them in any released format. The folder need not exist.

    Args:
        path: The folder.
        trusted: The import paths of the user's own classes, as the user gave them again. A run that names any other
            such class is refused, so that opening a folder never runs code that the user did not ask for.
    """

    def __init__(self, path: str | PathLike[str], trusted: Collection[str | None] = ()) -> None:
        self.path = Path(path)
        self.trusted = trusted
        self.manifest = self.path / "run.json"  # the run config; written first
        self.vocabulary = self.path / "vocabulary.json"
        self.fingerprints = self.path / "seen.safetensors"  # the training fingerprints, for the leakage check
        self.backbone = self.path / "backbone"  # what the backbone saves besides weights, such as a tokenizer
        self.tensorboard = self.path / "tensorboard"
        self.folds = self.path / "folds"  # cross-validation's answers, and the fold that is being trained
        self.folds_state = self.folds / "state.json"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.best = self.path / "best.safetensors"  # the weights of the best epoch so far
        self.model = self.path / "model.safetensors"  # the trained and calibrated model
        self.heads = self.path / "heads.safetensors"  # a GLEN ensemble's last layers, before their rank was cut
        self.out_of_fold = self.path / "out_of_fold.csv"
        self.report = self.path / "report.html"
        self.metrics = self.path / "metrics.json"  # written last
        self.encoder = self.path / "encoder"  # an exported model's copy of its image encoder
        self.extension_marker = self.path / ".fastvqa-more-epochs"  # only in a folder that was made as an `extension`

    @staticmethod
    def default_path(method: str | None, resume: bool) -> Path:
        """Choose the folder for a run without `--out`, among runs/METHOD, runs/METHOD-2 and so on.

        To resume, it is the last of those that exists. For a new run, or if none exists, the first free one is created,
        and so reserved.

        Raises:
            InputError: For `resume` without a `method`, if a run in runs/ is stopped and the one chosen here is not.
        """
        name = (method or GENERAL["method"].default).rpartition(":")[2].lower()
        existing = list(takewhile(Path.exists, _numbered_paths(name)))
        if resume and method is None:
            is_newest_stopped = bool(existing) and RunFolder(existing[-1]).is_stopped
            if not is_newest_stopped:
                _refuse_if_any_is_stopped()
        if resume and existing:
            return existing[-1]
        for path in _numbered_paths(name):
            with suppress(FileExistsError):  # an older run has it, or another process was quicker
                path.mkdir(parents=True)
                break
        return path

    def subfolder(self, name: str) -> "RunFolder":
        """Return the run folder of that name inside this one."""
        return RunFolder(self.path / name, self.trusted)

    @property
    def extension(self) -> "RunFolder":
        """Where this run, once finished, trains for more epochs until the result can take its place."""
        return self.subfolder("more-epochs")

    def seeds(self) -> dict[int, "RunFolder"]:
        """Return the runs inside a folder of `--seeds`, by ascending seed. Any other folder has none."""
        suffixes = (path.name.removeprefix("seed-") for path in self.path.glob("seed-*"))
        seeds = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
        return {seed: self.subfolder(f"seed-{seed}") for seed in seeds}

    def source(self, init_from: str, seed: int) -> "RunFolder":
        """Return the run that `--init-from` names. From a folder of seeds, each seed starts from its own."""
        folder = RunFolder(init_from, self.trusted)
        return folder.subfolder(f"seed-{seed}") if folder.seeds() else folder

    def parts(self) -> list[Path]:
        """Return every path that may belong to the run, from the last that is written to the first."""
        return [
            self.metrics,
            self.report,
            self.out_of_fold,
            self.model,
            self.heads,
            self.best,
            self.checkpoint,
            self.tensorboard,
            self.backbone,
            self.fingerprints,
            self.vocabulary,
            self.folds,
            self.manifest,
        ]

    @property
    def has_progress(self) -> bool:
        """Whether the folder holds any result of training."""
        return self.checkpoint.exists() or self.model.exists() or self.metrics.exists() or self.has_begun_folds

    @property
    def has_begun_folds(self) -> bool:
        """Whether a fold of cross-validation has its answers, or a checkpoint."""
        return any(self.folds.glob("fold-*.json")) or any(self.folds.glob(f"*/{self.checkpoint.name}"))

    @property
    def is_finished(self) -> bool:
        """Whether the model has been saved and scored."""
        return self.model.exists() and self.metrics.exists()

    @property
    def is_exported(self) -> bool:
        """Whether the folder is an exported model, which only answers questions."""
        return self.manifest.exists() and self._read_manifest().get("is_exported", False)

    @property
    def has_extension(self) -> bool:
        """Whether fastvqa has begun more epochs in `extension`. A user's own run under that name does not count."""
        extension = self.extension
        if not (extension.manifest.exists() and extension.has_progress):
            return False
        if extension.extension_marker.exists():
            return True
        if self.is_finished and extension.is_finished:  # two whole runs, and nothing says that one may be replaced
            return False
        # An earlier release wrote no marker, so its folder must be recognised by what it holds.
        other_names = outputs.contents(extension.path) - {part.name for part in extension.parts()}
        return migrations.may_be_unmarked_extension(extension._read_manifest(), other_names)

    @property
    def is_stopped(self) -> bool:
        """Whether this run, its extension, or one of the seeds that it holds, was started and is not finished."""
        for run in [self, *self.seeds().values()]:
            is_unfinished = run.manifest.exists() and not run.is_finished
            if is_unfinished or run.has_extension:
                return True
        return False

    def refuse_if_exported(self) -> None:
        """Raise `InputError` for an exported model, which can be neither trained further nor calibrated."""
        if self.is_exported:
            raise InputError(
                f"{self.path} is an exported model, which no longer knows what it was trained on; "
                "use the run that it came from"
            )

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Create the folder if need be, and keep other processes out of it while a run trains.

        A new run that fails before it has anything to keep leaves nothing behind.

        Raises:
            InputError: If the folder is in use, holds something other than a run, or holds a run and `resume` is false.
        """
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file")
        with self.left_as_found():
            self.path.mkdir(parents=True, exist_ok=True)
            if not (self._is_empty() or self.manifest.exists()):
                raise InputError(f"{self.path} is not empty and has no {self.manifest.name}; choose another --out")
            with outputs.locked(self.path):
                is_new = self._is_empty()
                if not is_new and not resume:
                    raise InputError(f"{self.path} already holds a run; choose another --out, or add --resume")
                try:
                    yield
                except BaseException:
                    if is_new and not self.has_progress:
                        files.remove(*self.parts())
                    raise

    def _is_empty(self) -> bool:
        """Return whether the folder holds nothing, or only the draft of run.json that a killed run left."""
        return outputs.contents(self.path) <= {self.manifest.name + files.DRAFT_SUFFIX}

    def left_as_found(self) -> AbstractContextManager[None]:
        """Return a context that removes the folder at its end, if it does not exist now and is empty then."""
        return nullcontext() if self.path.exists() else outputs.removed_if_empty(self.path)

    def start(self, config: RunConfig, vocabulary: Vocabulary, fingerprints: TrainingFingerprints | None) -> None:
        """Write the files that a run has before its first checkpoint."""
        self.write_config(config)
        files.write_json(self.vocabulary, asdict(vocabulary))
        if fingerprints is not None:
            files.write_tensors(self.fingerprints, fingerprints.tensors(), None)

    def write_config(self, config: RunConfig) -> None:
        """Write run.json, in today's format."""
        fields = asdict(config) | {"settings": vars(config.settings)}
        fields["encoder"] = config.encoder.to_json() if config.encoder else None
        files.write_json(self.manifest, {"format": FORMAT} | fields)

    def _read_manifest(self) -> dict[str, Any]:
        return files.read_manifest(self.manifest, "a run folder", FORMAT)

    def read_config(self) -> RunConfig:
        """Read run.json.

        Raises:
            InputError: If it is missing or damaged, is from a later release, or names a class that is not trusted.
        """
        stored = self._read_manifest()
        with files.reading(self.manifest):
            fields = migrations.upgrade_manifest(stored, self.model)
            del fields["format"]
            self._refuse_untrusted(fields["settings"])  # before the next step imports the classes that they name
            try:
                settings = migrations.upgrade_settings(fields["settings"], self.backbone)
            except InputError as error:
                raise InputError(f"{self.manifest} cannot be opened: {error}") from error

            # `given` holds the settings that the user chose. Any that this run can no longer take are dropped.
            used = used_settings(vars(settings), self.backbone)
            still_given = [name for name in fields["given"] if name in used and not used[name].retired]
            fields.update(
                settings=settings,
                given={name: getattr(settings, name) for name in still_given},
                data=DataSource(**fields["data"]),
                calibration_data=DataSource(**fields["calibration_data"]),
                encoder=self.parse_encoder(fields["encoder"]),
            )
            return RunConfig(**fields)

    def parse_encoder(self, stored: dict[str, Any] | None) -> EncoderConfig | None:
        """Parse an encoder's stored config. In an exported model, it is pointed at the model's copy of the encoder."""
        if not stored:
            return None
        encoder = EncoderConfig.from_json(stored)
        if self.encoder.is_dir() and self.is_exported:
            return replace(encoder, name=str(self.encoder.resolve()), revision=None)
        return encoder

    def _refuse_untrusted(self, settings: dict[str, Any]) -> None:
        """Raise `InputError` if the settings name a user's backbone or method that is not among `trusted`."""
        names = class_names(settings)
        method_setting = "member" if names.is_ensemble else "method"
        classes = {"backbone": names.backbone, method_setting: names.member_method}
        flags_to_add = [
            f"{flag(setting)} {name}"
            for setting, name in classes.items()
            if is_import_path(name) and name not in self.trusted
        ]
        if flags_to_add:
            raise InputError(
                f"{self.path} needs code from outside fastvqa; if you trust it, add {' '.join(flags_to_add)}"
            )

    def read_vocabulary(self, checksum: int | None = None) -> Vocabulary:
        """Read the vocabulary, and refuse it if it does not have the `checksum` that the model stored."""
        with files.reading(self.vocabulary):
            vocabulary = Vocabulary(**files.read_json(self.vocabulary))
            if checksum not in (None, vocabulary.checksum()):
                raise InputError(f"{self.vocabulary} is damaged: it is not the one that the model was trained with")
        return vocabulary

    def read_model(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the finished model's tensors, and the metadata that was saved with them."""
        if not (self.model.exists() or self.metrics.exists()):  # with metrics alone, the model is reported as missing
            raise InputError(
                f"{self.path} is not finished; `python -m fastvqa.train --resume --out {self.path}` continues it"
            )
        tensors, metadata = files.read_tensors(self.model)
        with files.reading(self.model):
            return migrations.upgrade_model_tensors(tensors), migrations.upgrade_model_metadata(metadata)

    def read_fingerprints(self) -> TrainingFingerprints:
        """Read the training fingerprints as stored. `fastvqa.runs.fingerprints` recomputes any that are missing."""
        has_images = self._read_manifest()["encoder"] is not None
        tensors, _ = files.read_tensors(self.fingerprints)
        return TrainingFingerprints.from_tensors(migrations.upgrade_fingerprints(tensors, has_images))


def _numbered_paths(name: str) -> Iterator[Path]:
    """Yield runs/NAME, runs/NAME-2, runs/NAME-3 and so on, without end."""
    yield _DEFAULT_PARENT / name
    for number in count(2):
        yield _DEFAULT_PARENT / f"{name}-{number}"


def _refuse_if_any_is_stopped() -> None:
    """Raise `InputError` if runs/ holds a stopped run, since a bare `--resume` was probably meant for that one."""
    stopped = [f"--out {path}" for path in sorted(_DEFAULT_PARENT.glob("*")) if RunFolder(path).is_stopped]
    if stopped:
        raise InputError(f"say which stopped run to resume: {' or '.join(stopped)}")
