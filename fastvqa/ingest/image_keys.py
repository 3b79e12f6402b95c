"""From the name by which a question gives its image to that image's key in the store."""

from collections.abc import Mapping

from fastvqa.data.question import Question
from fastvqa.ingest.image_sources import ImageSource
from fastvqa.ingest.names import canonical_spellings
from fastvqa.ingest.reading import column_advice, skip_or_refuse
from fastvqa.ingest.splits import Splits
from fastvqa.utils.errors import InputError


def match_images(
    splits: Splits, source: ImageSource, columns: list[str], skip: bool
) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """Each image's key in `source`, why each other has none, and notes.

    One from inside a file is looked for under the name that it had there.
    """
    names = {q.image: q.named_image or q.image for questions in splits.values() for q in questions if q.image}
    advice = column_advice(columns, "image")
    if not names:
        raise InputError(f"there is no image: {advice}. For questions alone, prepare and train with --no-images")
    keys = {image: image for image in names if image in source.keys}
    names = {image: name for image, name in names.items() if image not in keys}
    matches, causes, dropped = source.match(set(names.values()))
    notes = [f"images: every name begins with {dropped}/, which was left out to find them"] if dropped else []
    owners: dict[str, str] = {}
    for image, name in names.items():
        if image != name and name in matches and owners.setdefault(name, image) != image:
            causes[name] = "is the name of several different pictures; leave out --features to encode them"
    keys |= {image: matches[name] for image, name in names.items() if name not in causes}
    share = f"{len(causes):,} of {len(set(names.values())):,} images are missing or unclear"
    faults = {image: f"image {name} {causes[name]} ({share})" for image, name in names.items() if name in causes}
    faults[""] = "there is no image, though others have one"
    any_left = all(any(q.image in keys for q in questions) for questions in splits.values())
    try:
        return keys, faults, notes + skip_or_refuse(rows_about(splits, faults), skip, any_left)
    except InputError as error:
        if keys:
            raise
        raise InputError(f"{error}. If the wrong column was taken for the image, {advice}") from None


def rows_about(splits: Splits, faults: Mapping[str, str]) -> list[str]:
    """The place and the cause of each row whose image has a fault. A file that is not divided has the split ""."""
    rows = ((f"split {name}, " if name else "", q) for name in splits for q in splits[name] if q.image in faults)
    return [f"{split}id {q.id}: {faults[q.image]}" for split, q in rows]


def with_image_keys(splits: Splits, matches: dict[str, str] | None) -> Splits:
    """Each question with the key of its image in the store, and with a name for its cluster that no source changes."""
    clusters = canonical_spellings({q.image for questions in splits.values() for q in questions})
    keys = matches or {name: name for name in clusters}
    first: dict[str, str] = {}  # two spellings of one image must not fall on both sides of a cut
    clusters = {name: first.setdefault(keys[name], cut) for name, cut in clusters.items() if name in keys}

    def keyed(q: Question) -> Question:
        key = keys[q.image]
        cluster = "" if clusters[q.image] == key else clusters[q.image]
        return q._replace(image=key, named_image=q.named_image or q.image, cluster=cluster) if matches or cluster else q

    return {split: [keyed(q) for q in questions if q.image in keys] for split, questions in splits.items()}
