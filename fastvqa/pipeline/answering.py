"""What `predict` writes: the answers to a split, and a picture of where the model looked."""

from pathlib import Path

from fastvqa.inference import submission
from fastvqa.inference.attention import Attention
from fastvqa.inference.predictor import Predictor
from fastvqa.pipeline.opened import OpenedRun
from fastvqa.report.pictures import draw_attention, resized
from fastvqa.utils.console import log
from fastvqa.utils.files import atomically

_DRAWN_SIDE = 768  # pixels


def answer_split(
    run: OpenedRun,
    split: str,
    out: Path,
    *,
    layout: str | None = None,
    confidence: bool = False,
    prior: str = "train",
    top: int | None = None,
    risk: float | None = None,
) -> None:
    questions = run.split(split)
    predictions = run.trained.predict(questions, run.store, prior=prior, top=1 if top is None else top, risk=risk)
    if out.suffix.lower() == ".csv":
        submission.write_table(out, questions, predictions)
        form = "as a table"
    else:
        layout = layout or submission.usual_format(questions)
        submission.write_submission(out, questions, predictions, layout, confidence, bool(top))
        form = f"in the {layout} format"
    log(f"{len(questions):,} answers to {run.data.name} data, {form}: {out}")
    if unfamiliar := (~predictions.familiar).sum():
        log(f"{unfamiliar:,} of them are guesses, since the picture or the wording is unlike those of training")
    if unshown := (~predictions.shown).sum():
        log(f"{unshown:,} of them have no promise, since their choices are unknown or are offered unlike val's")
    if predictions.promise:
        log(f"it abstains on {(~predictions.answered).sum():,} of them. {predictions.promise.explanation}")


def write_attention(predictor: Predictor, picture: Path, attention: Attention, out: Path) -> None:
    drawn = draw_attention(resized(predictor.read_picture(picture), _DRAWN_SIDE), attention)
    with atomically(out) as draft:
        drawn.save(draft, "PNG")
    meaning = "how much hiding each part lowers the answer's probability"
    log(f"{out} shows {meaning if attention.by_occlusion else 'the attention over the regions'}")
