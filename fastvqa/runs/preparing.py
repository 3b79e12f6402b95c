"""The `prepare` job: checks its flags, and has `fastvqa.ingest` build the folder of prepared data.

It lies here and not in `ingest`, because --encoder may name a run, which only this package can open.
"""

from collections.abc import Mapping, Sequence
from os import fspath
from pathlib import Path
from typing import Any

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.folder import MANIFEST
from fastvqa.engine.plugins import resolve
from fastvqa.ingest.image_resolver import EncoderFlags, ImageResolver
from fastvqa.ingest.migrations import upgrade_encoder
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.preparation import write_prepared_data
from fastvqa.ingest.prepared import open_data
from fastvqa.ingest.split_names import check_split_name, normalise_split_name
from fastvqa.ingest.summary import Summary
from fastvqa.models.text_encoder import NO_TEXT_ENCODER, open_text_encoder
from fastvqa.runs.folder import RunFolder
from fastvqa.utils.console import warn
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import StrPath, as_paths, read_json, reading


def prepare(
    source: StrPath | None = None,
    *,
    out: StrPath,
    split: Mapping[str, StrPath | Sequence[StrPath]] | None = None,
    val_from: str | None = None,
    images: StrPath | None = None,
    features: StrPath | Sequence[StrPath] | None = None,
    no_images: bool = False,
    encoder: StrPath | None = None,
    grid: int | None = None,
    precision: str = "auto",
    features_name: str | None = None,
    near_copies: bool = True,
    device: str | None = None,
    **reading: Any,
) -> Summary:
    """Turn questions, answers and images into a folder of prepared data, as `python -m fastvqa.prepare` does.

    The folder appears whole or not at all. If the call is interrupted, the same call goes on with the images that are
    left. Images that are stored inside the files of questions need neither `images` nor `features`.

    Args:
        source: A folder with the files of each split, or one file.
        out: The folder to make.
        split: The files of some splits, by the split's name: one file, its questions and its annotations, or its
            shards. They take the place of that split's files in `source`.
        val_from: A split, half of whose groups of related images are moved to val.
        images: A folder of images, which is searched with its subfolders.
        features: Prepared data, beside which only the `images` that it lacks are encoded. Or another tool's features:
            TSV files, HDF5 files with their indices, LMDB, or folders of .npy, .npz or .pth files.
        no_images: Prepare the questions alone, for a model that sees no image.
        encoder: A transformers vision model, by name or folder. Or a run or prepared data, whose encoder is then used.
        grid: Keep `grid` × `grid` regions of each image, or with 0 the encoder's own patches. The default is 3.
        precision: That of the encoder's products: "fp32", "bf16" or "int8". "auto" takes the fastest whose features
            stay close to those of fp32.
        features_name: What made the imported `features`. A model trained on them accepts no features of another name.
        near_copies: Whether images that are nearly the same count as related, and so stay in one split.
        device: Where the encoder runs. The default is a GPU if there is one.
        **reading: How to read the files: the fields of `fastvqa.ingest.options.ReadOptions`, such as `column`,
            `header` and `skip_bad_rows`.

    Returns:
        A summary of what was read. It also serves as the folder's path, and so can be passed to `train`.

    Raises:
        InputError: If the arguments contradict each other, or a file cannot be read or is ambiguous.
    """
    options = ReadOptions(**reading)
    given_splits = _given_splits(split or {})
    feature_paths = as_paths(features)
    if source is None and not given_splits:
        raise InputError("give a SOURCE folder or file, or --split NAME FILE")
    if no_images and (images is not None or feature_paths):
        raise InputError("--no-images cannot go with --images or --features")
    has_encoder_flags = bool(encoder) or grid is not None or precision != "auto"
    chooses_encoder = images is not None or not (feature_paths or no_images)
    if has_encoder_flags and not chooses_encoder:
        raise InputError("--encoder, --grid and --precision go with --images")
    if features_name and not feature_paths:
        raise InputError("--features-name goes with --features")

    resolver = None
    if not no_images:
        name = fspath(encoder) if encoder else None
        stored_config = _stored_encoder(Path(name)) if name else None
        encoders = EncoderFlags(name, grid, precision, device_name=device, stored_config=stored_config)
        resolver = ImageResolver(_optional_path(images), feature_paths, encoders, features_name=features_name)
    summary = write_prepared_data(
        Path(out),
        _optional_path(source),
        given_splits,
        options=options,
        resolver=resolver,
        val_from=val_from,
        near_copies=near_copies,
    )
    _fetch_text_encoder(Path(out))
    return summary


def _fetch_text_encoder(folder: Path) -> None:
    """Download the text encoder that a default run on the data in `folder` would use, so that it needs no network."""
    data = open_data(folder)
    if not (data.encoder and data.encoder.revision and "train" in data.sizes):
        return
    name = resolve({}, data.sizes["train"], has_hub_encoder=True).text_encoder
    if name == NO_TEXT_ENCODER:
        return
    try:
        open_text_encoder(name)
    except InputError as error:
        warn(f"the data is ready, but {error}")


def _optional_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)


def _given_splits(split: Mapping[str, StrPath | Sequence[StrPath]]) -> dict[str, list[Path]]:
    """Return the files of --split by each split's name in lower case, with `valid` and `validation` as `val`."""
    given: dict[str, list[Path]] = {}
    for written_name, files in split.items():
        name = written_name.lower()
        # `dev` keeps its name here, since the user may also have a val.
        if name != "dev" and normalise_split_name(written_name) == "val":
            name = "val"
        check_split_name(name, "--split")
        paths = as_paths(files)
        if name in given or not paths:
            raise InputError(f"--split {name} takes at least one file, and may be given once")
        given[name] = paths
    return given


def _stored_encoder(folder: Path) -> EncoderConfig | None:
    """Return the encoder that made the features of a run or of prepared data, or None if `folder` is neither."""
    run = RunFolder(folder)
    manifest = next((path for path in (run.manifest, folder / MANIFEST) if path.is_file()), None)
    if manifest is None:
        return None
    with reading(manifest):
        config = run.parse_encoder(upgrade_encoder(read_json(manifest)["encoder"]))
    if config is None or not config.is_model:
        raise InputError(f"--encoder {folder} needs a run or data made from images, and this has no encoder")
    return config
