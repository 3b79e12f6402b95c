"""Reads DICOM, the format of medical images: a file's pixels as a viewer shows them, and a hashed name for its patient.

pydicom is imported only when a DICOM file is met, so that other images do not pay for loading it.
"""

import hmac
import os
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.secret_key import secret_key

GROUP_PREFIX = "DICOM"  # starts every hashed patient; no value of a `group` column does, since those are in lower case
_PREAMBLE_BYTES = 128
_MAGIC = b"DICM"  # follows the preamble
_PATIENT_TAGS = ("PatientID", "PatientName", "StudyInstanceUID")  # the first that has a real value is used
# What anonymisers leave in those tags, in the place of a real value.
_PLACEHOLDERS = {"", "0", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "n/a", "removed"}


def is_dicom(file: Any) -> bool:
    """Return whether a path, or a file opened for bytes, holds DICOM. An open file is left at its start.

    The content decides, since DICOM files often have no suffix. A pipe can be read only once, so it is never DICOM.
    """
    if isinstance(file, str | PathLike):
        if not os.path.isfile(file):
            return False
        with open(file, "rb") as opened:
            return is_dicom(opened)
    if not (hasattr(file, "seekable") and file.seekable()):
        return False
    file.seek(0)
    header = file.read(_PREAMBLE_BYTES + len(_MAGIC))
    file.seek(0)
    return bool(header[_PREAMBLE_BYTES:] == _MAGIC)


def display_pixels(file: Any, check_size: Callable[[int, int], None]) -> NDArray[np.uint8]:
    """Return a DICOM file's image as a viewer shows it: grey [H, W], or RGB [H, W, 3].

    Args:
        file: A path, or a file opened for bytes.
        check_size: Is called with the width and the height before the pixels are decoded, and may raise.

    Raises:
        ValueError: If the file holds no image, several frames, or pixels that are not finite.
    """
    import pydicom

    dataset = pydicom.dcmread(file)
    if "Rows" not in dataset:
        raise ValueError("this DICOM file holds no image")
    frames = int(dataset.get("NumberOfFrames") or 1)
    if frames > 1:
        raise ValueError(f"it has {frames:,} frames; save the one that is meant as a file of its own")
    check_size(dataset.Columns, dataset.Rows)

    stored = dataset.pixel_array  # pydicom turns YBR into RGB
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(stored, dataset)[..., :3]
        brightness = colours / np.iinfo(colours.dtype).max
    elif stored.ndim == 3:
        brightness = stored / (2**dataset.BitsStored - 1)
    else:
        brightness = _grey_brightness(stored, dataset)
    if not np.isfinite(brightness).all():
        raise ValueError("it holds NaN or infinity")
    return np.asarray((255 * brightness).round().clip(0, 255), dtype=np.uint8)


def _grey_brightness(stored: NDArray[Any], dataset: Any) -> NDArray[np.float64]:
    """Return the brightness of a grey image's stored pixels, from 0 for black to 1 for white.

    As the standard prescribes, they are converted to the modality's units (such as a CT's Hounsfield units), windowed
    to the range of interest, and inverted if the file says so. The padding around a scan is black.
    """
    from pydicom import pixels

    _lift_frame_settings(dataset)
    is_padding = stored == dataset.get("PixelPaddingValue")
    values, black, white = _apply_window(pixels.apply_modality_lut(stored, dataset), dataset, is_padding)
    span = white - black if white != black else 1
    brightness = (values.astype(np.float64) - black) / span
    # A MONOCHROME1 file may say INVERSE too, and means the same single inversion by it.
    if dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        brightness = 1 - brightness
    return np.where(is_padding, 0, brightness)


def _lift_frame_settings(dataset: Any) -> None:
    """Copy the rescaling and the window of an "enhanced" file from its nested sequences to the top level.

    pydicom looks for them only there. A frame's own settings come last, and so override the shared ones.
    """
    for sequence in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(sequence) or ():
            for settings in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in group.get(settings, ()):
                    dataset.update(item)


class _Windowed(NamedTuple):
    """Grey values, and which values are shown as black and as white."""

    values: NDArray[Any]
    black: float
    white: float


def _apply_window(values: NDArray[Any], dataset: Any, is_padding: NDArray[np.bool_]) -> _Windowed:
    """Apply the file's look-up table for the values of interest (VOI), or else its window.

    With neither, an 8-bit image stays as it is, and any other spans from its darkest pixel to its brightest.
    """
    from pydicom import pixels

    tables = dataset.get("VOILUTSequence")
    if tables:
        output_bits = tables[0].LUTDescriptor[2]
        looked_up = pixels.apply_voi(values.round().astype(np.int64), dataset)
        return _Windowed(looked_up, black=0.0, white=2**output_bits - 1)
    if dataset.get("WindowWidth") and dataset.get("WindowCenter") is not None:
        with np.errstate(over="ignore"):
            # The range of pydicom's output depends on the file, so it is found by windowing the extremes.
            black, white = pixels.apply_windowing(np.array([-np.inf, np.inf]), dataset)
            return _Windowed(pixels.apply_windowing(values, dataset), black, white)
    if values.dtype == np.uint8 and dataset.BitsStored == 8:
        return _Windowed(values, black=0, white=255)
    scanned = values if is_padding.all() else values[~is_padding]
    return _Windowed(values, black=float(scanned.min()), white=float(scanned.max()))


def patient_group(path: Path) -> str:
    """Return a name for a DICOM file's patient that does not give the patient away.

    It has the form `DICOM KEY PATIENT`. PATIENT is a hash under the user's secret key, and KEY identifies that key.
    The result is empty for a file that is not DICOM, or that names no patient and no study.
    """
    if not is_dicom(path):
        return ""
    import pydicom

    dataset = pydicom.dcmread(path, stop_before_pixels=True)
    for tag in _PATIENT_TAGS:
        value = str(dataset.get(tag) or "").strip(" ^").casefold()  # ^ separates the parts of a name
        if value not in _PLACEHOLDERS:
            key = secret_key()
            key_hash = hmac.digest(key, b"", "sha256").hex()
            patient_hash = hmac.digest(key, f"{tag} {value}".encode(), "sha256").hex()
            return f"{GROUP_PREFIX} {key_hash[:8]} {patient_hash[:24]}"
    return ""


def key_prefix(group: str) -> str:
    """Return the `DICOM KEY` of a name from `patient_group`, or an empty text for any other name.

    Two patients' names can be compared only if they were hashed under the same key, and so have the same prefix.
    """
    if not group.startswith(GROUP_PREFIX):
        return ""
    prefix, _, _ = group.rpartition(" ")
    return prefix
