"""A DICOM file's picture as a viewer shows it, and a name for its patient that does not give the patient away."""

import hmac
import os
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.secret_key import secret_key

GROUP_PREFIX = "DICOM"  # no group from a column begins so, since those are in lower case
_PLACEHOLDERS = {"", "0", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "n/a", "removed"}


def is_dicom(file: Any) -> bool:
    """By its content, since such files often have no suffix. A pipe, which can be read only once, is not looked at."""
    if isinstance(file, str | PathLike):
        if not os.path.isfile(file):
            return False
        with open(file, "rb") as opened:
            return is_dicom(opened)
    if not (hasattr(file, "seekable") and file.seekable()):
        return False
    file.seek(0)
    start = file.read(132)
    file.seek(0)
    return bool(start[128:] == b"DICM")


def display_pixels(file: Any, check_size: Callable[[int, int], None]) -> NDArray[np.uint8]:
    """[H, W] or [H, W, 3]"""
    import pydicom

    dataset = pydicom.dcmread(file)
    if "Rows" not in dataset:
        raise ValueError("this DICOM file holds no picture")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it has {frames:,} frames; save the one that is meant as a file of its own")
    check_size(dataset.Columns, dataset.Rows)
    stored = dataset.pixel_array  # pydicom turns YBR into RGB
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(stored, dataset)[..., :3]
        shares = colours / np.iinfo(colours.dtype).max
    elif stored.ndim == 3:
        shares = stored / (2**dataset.BitsStored - 1)
    else:
        shares = _grey(stored, dataset)
    if not np.isfinite(shares).all():
        raise ValueError("it holds NaN or infinity")
    return np.asarray((255 * shares).round().clip(0, 255), dtype=np.uint8)


def _grey(stored: NDArray[Any], dataset: Any) -> NDArray[np.float64]:
    """From 0 for black to 1 for white."""
    from pydicom import pixels

    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):  # of an enhanced file
        for group in dataset.get(groups) or ():
            for item in (*group.get("PixelValueTransformationSequence", ()), *group.get("FrameVOILUTSequence", ())):
                dataset.update(item)
    values = pixels.apply_modality_lut(stored, dataset)
    is_padding = stored == dataset.get("PixelPaddingValue")
    if tables := dataset.get("VOILUTSequence"):
        values = pixels.apply_voi(values.round().astype(np.int64), dataset)
        black, white = 0.0, 2 ** tables[0].LUTDescriptor[2] - 1
    elif dataset.get("WindowWidth") and dataset.get("WindowCenter") is not None:
        with np.errstate(over="ignore"):
            black, white = pixels.apply_windowing(np.array([-np.inf, np.inf]), dataset)
            values = pixels.apply_windowing(values, dataset)
    elif values.dtype == np.uint8 and dataset.BitsStored == 8:
        black, white = 0, 255
    else:
        inside = values if is_padding.all() else values[~is_padding]
        black, white = float(inside.min()), float(inside.max())
    shares = (values.astype(np.float64) - black) / ((white - black) or 1)
    # A MONOCHROME1 file may say INVERSE too, and means the same inversion by it.
    is_inverse = dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    return np.where(is_padding, 0, 1 - shares if is_inverse else shares)


def patient_group(path: Path) -> str:
    """`DICOM KEY PATIENT`, in hashes under the user's secret key. Empty for another file, or one that names nobody."""
    if not is_dicom(path):
        return ""
    import pydicom

    dataset = pydicom.dcmread(path, stop_before_pixels=True)
    for tag in ("PatientID", "PatientName", "StudyInstanceUID"):
        if (value := str(dataset.get(tag) or "").strip(" ^").casefold()) not in _PLACEHOLDERS:
            key = secret_key()
            of_key, of_patient = (hmac.digest(key, text.encode(), "sha256").hex() for text in ("", f"{tag} {value}"))
            return f"{GROUP_PREFIX} {of_key[:8]} {of_patient[:24]}"
    return ""


def key_prefix(group: str) -> str:
    """What the groups that were hashed under one key have in common. Empty for a group that is no DICOM patient."""
    return group.rpartition(" ")[0] if group.startswith(GROUP_PREFIX) else ""
