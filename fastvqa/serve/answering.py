"""What `predict` writes: the answers to a split or to a file of questions, and a picture of where the model looked."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastvqa.data.question import Question
from fastvqa.data.store import EMBEDDED_IMAGES, FeatureStore
from fastvqa.ingest.image_keys import match_images, rows_with_faults
from fastvqa.ingest.image_resolver import ImageResolver
from fastvqa.ingest.image_sources import ImageFiles
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.splits import read_questions
from fastvqa.report.attention_map import Attention
from fastvqa.report.images import draw_attention, resized
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve import submission
from fastvqa.serve.predictor import Predictor
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.outputs import new_file

_DRAWN_SIDE = 768  # pixels


@dataclass(frozen=True)
class Output:
    """The file of answers that is asked for."""

    path: Path
    layout: str | None
    confidence: bool
    prior: str
    top: int | None
    risk: float | None

    def __post_init__(self) -> None:
        if self.layout not in (None, *submission.FORMATS):
            raise InputError(f"--format must be one of {', '.join(submission.FORMATS)}, got {self.layout!r}")
        if self.layout and self.path.suffix.lower() == ".csv":
            raise InputError("--format is for JSON, and --out names a table")
        if self.path.suffix.lower() in (".xlsx", ".xls", ".tsv", ".parquet"):
            raise InputError("--out writes .json or .csv")
        if self.top is not None and self.top < 1:
            raise InputError(f"top must be at least 1, got {self.top}")

    def write(
        self,
        draft: Path,
        trained: TrainedModel,
        questions: Sequence[Question],
        store: FeatureStore | None,
        skipped: submission.Skipped,
    ) -> list[dict[str, Any]]:
        """Answers all but the `skipped` questions into the file's `draft`, and returns its rows."""
        out, asked = self.path, [q for q in questions if q.id not in skipped]
        predictions = trained.predict(asked, store, prior=self.prior, top=self.top or 1, risk=self.risk)
        if out.suffix.lower() == ".csv":
            rows, form = submission.write_table(draft, questions, predictions, skipped), "as a table"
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
            form = f"in the {layout} format"
        log(f"{len(asked):,} answers, {form}: {out}")
        if unfamiliar := (~predictions.familiar).sum():
            log(f"{unfamiliar:,} of them are guesses, since the picture or the wording is unlike those of training")
        if unshown := (~predictions.format_in_val).sum():
            log(f"{unshown:,} of them have no promise, since their choices are unknown or are offered unlike val's")
        if predictions.guarantee:
            log(f"it abstains on {(~predictions.answered).sum():,} of them. {predictions.guarantee.explanation}")
        if skipped:
            log(f"rows that are kept without an answer, since their image is missing or unreadable: {len(skipped):,}")
        return rows


def answer_file(
    predictor: Predictor,
    paths: list[Path],
    images: Path | None,
    features: list[Path],
    options: ReadOptions,
    out: Output,
    draft: Path,
) -> list[dict[str, Any]]:
    """Answer the questions in the files `paths` into the output's `draft`, and return the rows that were written.

    The features wait on disk beside the draft, and not in the system's temporary folder, which may be held in memory.
    """
    trained = predictor.trained
    skip = options.skip_bad_rows
    predictor.images.check_accepts(images is not None, bool(features))
    resolver = ImageResolver(images, features, predictor.images, records_origin=False)
    with TemporaryDirectory(dir=draft.parent) as scratch_name, resolver:
        scratch = Path(scratch_name)
        questions, notes, columns = read_questions(paths, options, resolver.embedded_folder(scratch))
        log("\n".join(notes))
        if trained.config.encoder is None:
            return out.write(draft, trained, questions, None, {})

        source = resolver.resolve(questions, scratch)
        if source is None:
            raise InputError("the questions' files hold no images, so give --images or --features")
        keys, faults, notes = match_images({"": questions}, source, columns, skip)
        for note in notes:
            log(note)
        if isinstance(source, ImageFiles) and not features:
            keys = _one_key_for_each_content(keys, source)
        store = predictor.images.store_from_source(source, sorted(set(keys.values())), scratch, skip)
        for image, key in keys.items():
            if key in source.unreadable:  # the temporary file of an embedded image would mean nothing to the user
                faults[image] = source.unreadable[key].replace(
                    str(scratch / EMBEDDED_IMAGES / key), "its embedded file"
                )
        if store is None:
            remedy = "" if skip else "; --skip-bad-rows goes on without such rows"
            raise InputError(rows_with_faults({"": questions}, faults)[0] + remedy)

        skipped = {q.id: faults[q.image] for q in questions if q.image in faults}
        keyed = [q._replace(image=keys.get(q.image, ""), named_image=q.named_image or q.image) for q in questions]
        return out.write(draft, trained, keyed, store, skipped)


def _one_key_for_each_content(keys: dict[str, str], source: ImageFiles) -> dict[str, str]:
    """Return `keys` with one key for all files of the same content, so that such an image is encoded once."""
    first_key_of_hash: dict[str, str] = {}
    replacements = {}
    for key in sorted(set(keys.values())):
        replacements[key] = first_key_of_hash.setdefault(source.content_hash(key), key)
    return {image: replacements[key] for image, key in keys.items()}


def write_attention(predictor: Predictor, picture: Path, attention: Attention, out: Path) -> None:
    drawn = draw_attention(resized(predictor.images.load_image(picture), _DRAWN_SIDE), attention)
    with new_file(out, "--attention") as draft:
        drawn.save(draft, "PNG")
    meaning = "how much hiding each part lowers the answer's probability"
    log(f"{out} shows {meaning if attention.by_occlusion else 'the attention over the regions'}")
