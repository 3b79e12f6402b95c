"""The job behind `predict`: answers many questions into a file, or draws where the model looked for one."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastvqa.data.questions import Questions
from fastvqa.data.store import EMBEDDED_IMAGES, FeatureStore
from fastvqa.ingest.image_keys import given_names, match_images, rows_with_faults
from fastvqa.ingest.image_resolver import ImageResolver
from fastvqa.ingest.image_sources import ImageFiles, ImageSource
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.splits import read_questions
from fastvqa.report.attention_map import Attention
from fastvqa.report.images import draw_attention, resized
from fastvqa.runs import submission
from fastvqa.runs.predictions import Predictions
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve.predictor import Predictor
from fastvqa.utils.console import log, warn
from fastvqa.utils.errors import InputError
from fastvqa.utils.outputs import new_file

_ATTENTION_IMAGE_SIDE = 768  # pixels


@dataclass(frozen=True)
class Output:
    """The file of answers that the user asked for. Making one checks the request."""

    path: Path  # a table if it ends in .csv, and otherwise JSON
    layout: str | None  # of the JSON: one of `submission.FORMATS`, or None for the one that suits the questions
    confidence: bool  # whether the JSON has each answer's confidence
    prior: str  # the prior of answers towards which they are corrected
    top: int | None  # how many of the best answers are listed
    risk: float | None  # the error rate to guarantee, by abstaining
    min_confidence: float | None  # or else the confidence below which to abstain

    def __post_init__(self) -> None:
        if self.layout not in (None, *submission.FORMATS):
            raise InputError(f"--format must be one of {', '.join(submission.FORMATS)}, got {self.layout!r}")
        if self.layout and self.is_table:
            raise InputError("--format is for JSON, and --out names a table")
        if self.path.suffix.lower() in (".xlsx", ".xls", ".tsv", ".parquet"):
            raise InputError("--out writes .json or .csv")
        if self.top is not None and self.top < 1:
            raise InputError(f"top must be at least 1, got {self.top}")

    @property
    def is_table(self) -> bool:
        """Whether the file is CSV, and not JSON."""
        return self.path.suffix.lower() == ".csv"

    def write(
        self,
        draft: Path,
        trained: TrainedModel,
        questions: Questions,
        store: FeatureStore | None,
        skipped: submission.Skipped,
    ) -> list[dict[str, Any]]:
        """Answer the questions, write the file, and return its rows.

        Args:
            draft: Where to write. The caller moves it to `path` once it is whole.
            trained: The model.
            questions: The questions, each with the key of its image in `store`.
            store: Their images' features, or None for a model that takes no images.
            skipped: The questions that are not to be asked, and get a row with the reason instead.
        """
        asked = submission.asked_questions(questions, skipped)
        predictions = trained.predict(
            asked, store, prior=self.prior, top=self.top or 1, risk=self.risk, min_confidence=self.min_confidence
        )
        if self.is_table:
            rows = submission.write_table(draft, questions, predictions, skipped)
            log(f"{len(asked):,} answers, as a table: {self.path}")
        else:
            layout = self.layout or submission.default_format(asked)
            rows = submission.write_submission(
                draft,
                questions,
                predictions,
                skipped,
                layout=layout,
                with_confidence=self.confidence,
                with_top=bool(self.top),
            )
            log(f"{len(asked):,} answers, in the {layout} format: {self.path}")
        _log_doubts(predictions, skipped)
        return rows


def _log_doubts(predictions: Predictions, skipped: submission.Skipped) -> None:
    """Tell the user how many answers are guesses, lack a guarantee, or were not given."""
    out_of_distribution = (~predictions.familiar).sum()
    if out_of_distribution:
        warn(
            f"{out_of_distribution:,} of them are guesses, since the image or the question is unlike those of training"
        )
    in_new_format = (~predictions.format_in_val).sum()
    if in_new_format:
        warn(
            f"{in_new_format:,} of them have no risk guarantee, since the model does not know their choices, "
            "or val had too few questions of their format"
        )
    abstentions = (~predictions.answered).sum()
    if predictions.guarantee:
        log(f"it abstains on {abstentions:,} of them. {predictions.guarantee.explanation}")
    if predictions.min_confidence is not None:
        log(f"it abstains on {abstentions:,} of them, below a confidence of {predictions.min_confidence:g}")
    if skipped:
        warn(f"rows that are kept without an answer, since their image is missing or unreadable: {len(skipped):,}")


@dataclass(frozen=True)
class QuestionFiles:
    """Where the user's questions and their images are."""

    paths: list[Path]  # one file of questions, or its shards
    images: Path | None  # a folder of images
    features: list[Path]  # or else, files or folders of their features
    reading: ReadOptions


def answer_files(predictor: Predictor, files: QuestionFiles, output: Output, draft: Path) -> list[dict[str, Any]]:
    """Answer the questions in the user's files, write them to the `draft` of `output`, and return its rows.

    The features wait on disk beside the draft, and not in the system's temporary folder, which may be held in memory.
    """
    trained = predictor.trained
    skip_bad_rows = files.reading.skip_bad_rows
    predictor.images.check_accepts(files.images is not None, bool(files.features))
    resolver = ImageResolver(files.images, files.features, predictor.images, records_origin=False)
    with TemporaryDirectory(dir=draft.parent) as scratch_name, resolver:
        scratch = Path(scratch_name)
        questions, remarks, columns = read_questions(files.paths, files.reading, resolver.embedded_folder(scratch))
        log("\n".join(remarks))
        if trained.config.encoder is None:  # trained with --no-images
            return output.write(draft, trained, questions, store=None, skipped={})

        source = resolver.resolve(questions, scratch)
        if source is None:
            raise InputError("the questions' files hold no images, so give --images or --features")
        # By the name that the questions give an image: its key in `source`, or else why it cannot be used.
        keys, faults, remarks = match_images({"": questions}, source, columns, skip_bad_rows)
        for remark in remarks:
            log(remark)
        if isinstance(source, ImageFiles) and not files.features:
            keys = _one_key_for_each_content(keys, source)
        store = predictor.images.store_from_source(source, sorted(set(keys.values())), scratch, skip_bad_rows)
        faults |= _unreadable_images(keys, source, scratch)
        if store is None:
            remedy = "" if skip_bad_rows else "; --skip-bad-rows goes on without such rows"
            raise InputError(rows_with_faults({"": questions}, faults)[0] + remedy)

        faulty = questions[questions.image.is_in(faults)]
        skipped = dict(zip(faulty.id, faulty.image.map(faults.__getitem__), strict=True))
        # The user's name for each image is kept, to be written back.
        image_keys = questions.image.map(lambda image: keys.get(image, ""))
        keyed_questions = questions.replace(image=image_keys, named_image=given_names(questions))
        return output.write(draft, trained, keyed_questions, store, skipped)


def _unreadable_images(keys: dict[str, str], source: ImageSource, scratch: Path) -> dict[str, str]:
    """Return, by each image's name, why `source` could not read it."""
    faults = {}
    for name, key in keys.items():
        if key in source.unreadable:
            # An image that was embedded in the questions' file has a temporary path, which means nothing to the user.
            temporary_path = str(scratch / EMBEDDED_IMAGES / key)
            faults[name] = source.unreadable[key].replace(temporary_path, "its embedded file")
    return faults


def _one_key_for_each_content(keys: dict[str, str], source: ImageFiles) -> dict[str, str]:
    """Return `keys` with one key for all files of the same content, so that such an image is encoded once."""
    first_key_of_hash: dict[str, str] = {}
    replacements = {}
    for key in sorted(set(keys.values())):
        replacements[key] = first_key_of_hash.setdefault(source.content_hash(key), key)
    return {image: replacements[key] for image, key in keys.items()}


def write_attention(predictor: Predictor, image: Path, attention: Attention, out: Path) -> None:
    """Draw over `image` where the model looked, and save it as the PNG file `out`."""
    background = resized(predictor.images.load_image(image), _ATTENTION_IMAGE_SIDE)
    drawn = draw_attention(background, attention)
    with new_file(out, "--attention") as draft:
        drawn.save(draft, "PNG")
    if attention.by_occlusion:
        log(f"{out} shows how much hiding each part lowers the answer's probability")
    else:
        log(f"{out} shows the attention over the regions")
