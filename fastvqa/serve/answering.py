"""What `predict` writes: the answers to a split or to a file of questions, and a picture of where the model looked."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tqdm import tqdm

from fastvqa.data.question import Question
from fastvqa.data.store import EMBEDDED_IMAGES, FeatureStore
from fastvqa.data.store_writer import StoreWriter
from fastvqa.ingest.image_keys import match_images, rows_about
from fastvqa.ingest.image_sources import EncoderChoice, ExtendedFeatures, ImageFiles, ImageSource, PreparedFeatures
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.preparation import feature_source
from fastvqa.ingest.splits import read_questions
from fastvqa.report.attention_map import Attention
from fastvqa.report.images import draw_attention, resized
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve import submission
from fastvqa.serve.predictor import Predictor
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.outputs import new_file
from fastvqa.vision.images import encode_readable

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
    """Features wait on disk beside the output's `draft`, and not in a temporary folder that may be held in memory."""
    trained, skip = predictor.trained, options.skip_bad_rows
    if trained.config.encoder is None and (images or features):
        raise InputError("this model was trained with --no-images, and takes the questions alone")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(dir=draft.parent)))
        source = feature_source(features, None, stack) if features else None
        # As in `prepare`, a picture inside the file is known by its content: prepared data may have a namesake.
        by_content = source is None or source.is_extensible
        questions, notes, columns = read_questions(paths, options, scratch / EMBEDDED_IMAGES if by_content else None)
        log("\n".join(notes))
        if trained.config.encoder is None:
            return out.write(draft, trained, questions, None, {})
        embedded = {q.image: scratch / EMBEDDED_IMAGES / q.image for q in questions if q.named_image}
        if not (images or features or embedded):
            raise InputError("the questions' files hold no pictures, so give --images or --features")
        if source is None:
            source = ImageFiles(images, embedded, trained.model.device, EncoderChoice())
        elif isinstance(source, PreparedFeatures) and by_content and embedded.keys() - source.keys:
            source = ExtendedFeatures(source, None, embedded, trained.model.device, EncoderChoice())
        keys, faults, notes = match_images({"": questions}, source, columns, skip)
        for note in notes:
            log(note)
        if isinstance(source, ImageFiles) and not features:  # a picture that has several names is encoded once
            originals: dict[str, str] = {}
            first = {key: originals.setdefault(source.content(key), key) for key in sorted(set(keys.values()))}
            keys = {image: first[key] for image, key in keys.items()}
        store = _store(predictor, source, sorted(set(keys.values())), scratch, skip)
        for image, key in keys.items():
            if key in source.unreadable:
                faults[image] = source.unreadable[key].replace(str(scratch / EMBEDDED_IMAGES / key), "its picture")
        if store is None:
            remedy = "" if skip else "; --skip-bad-rows goes on without such rows"
            raise InputError(rows_about({"": questions}, faults)[0] + remedy)
        skipped = {q.id: faults[q.image] for q in questions if q.image in faults}
        keyed = [q._replace(image=keys.get(q.image, ""), named_image=q.named_image or q.image) for q in questions]
        return out.write(draft, trained, keyed, store, skipped)


def _store(
    predictor: Predictor, source: ImageSource, names: list[str], scratch: Path, skip: bool
) -> FeatureStore | None:
    """None if no picture can be read or, unless such are to be skipped, at the first that cannot."""
    trained, backbone = predictor.trained, predictor.trained.model.backbone
    if isinstance(source, PreparedFeatures):
        return Evaluator(trained, source.store.folder).store
    if isinstance(source, ExtendedFeatures):
        old = source.old.store
        Evaluator(trained, old.folder)  # refuses features that were not made as the model's were
        source.identity(names)  # finds the pictures that the data has
        for name, key in source.had.items():
            if backbone.reads_pixels and name not in source.paths:
                source.paths[name] = old.unchanged_file(old.rows[key])
    if backbone.reads_pixels and not isinstance(source, ImageFiles):
        raise InputError(f"{trained.config.settings.backbone} reads pixels, so give --images")
    with StoreWriter(scratch) as writer:
        writer.width = trained.config.region_width
        work = (
            _encode(predictor, source, names, writer) if isinstance(source, ImageFiles) else source.write(names, writer)
        )
        for _ in tqdm(work, total=len(names), unit=" images"):
            if source.unreadable and not skip:
                break
    if len(source.unreadable) >= (len(names) if skip else 1):
        return None
    if isinstance(source, ImageFiles) and backbone.reads_pixels:
        return FeatureStore.from_images({name: source.paths[name] for name in names}, predictor.read_picture)
    store = FeatureStore.open(scratch)
    if backbone.reads_boxes and not isinstance(source, ImageFiles) and not store.has_boxes():
        raise InputError(f"{trained.config.settings.backbone} needs the regions' boxes, and these features have none")
    return store


def _encode(predictor: Predictor, source: ImageFiles, names: list[str], writer: StoreWriter) -> Iterator[object]:
    """Yields after each picture. For a backbone that reads pixels, it only finds those that cannot be read."""
    if predictor.trained.model.backbone.reads_pixels:
        yield from encode_readable(
            lambda some, _: map(predictor.read_picture, some), source.paths, names, source.unreadable
        )
        return
    if isinstance(source, ExtendedFeatures):
        for name in sorted(source.had.keys() & names):
            source.old.copy(source.had[name], writer, key=name, path=None)
            yield name
        if not (names := [name for name in names if name not in source.had]):
            return
    for regions in encode_readable(predictor.encoder, source.paths, names, source.unreadable):
        writer.add(regions._replace(path=None), regions.key)  # without its path, its file is not hashed
        yield regions


def write_attention(predictor: Predictor, picture: Path, attention: Attention, out: Path) -> None:
    drawn = draw_attention(resized(predictor.read_picture(picture), _DRAWN_SIDE), attention)
    with new_file(out, "--attention") as draft:
        drawn.save(draft, "PNG")
    meaning = "how much hiding each part lowers the answer's probability"
    log(f"{out} shows {meaning if attention.by_occlusion else 'the attention over the regions'}")
