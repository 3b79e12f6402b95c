"""Reads DICOM, the format of medical images: a file's pixels as a viewer shows them, and a hashed name for its patient.

pydicom is imported only when a DICOM file is met, so that other images do not pay for loading it.
"""

import hmac
import io
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.secret_key import secret_key
from fastvqa.vision import bit_depth, formats, limits

GROUP_PREFIX = "DICOM"  # starts every hashed patient; no value of a `group` column does, since those are in lower case
_PATIENT_TAGS = ("PatientID", "PatientName", "StudyInstanceUID")  # the first that has a real value is used
# What anonymisers leave in those tags, in the place of a real value.
_PLACEHOLDERS = {"", "0", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "n/a", "removed"}
_REQUIRED_TAGS = ("Columns", "SamplesPerPixel", "BitsAllocated", "PhotometricInterpretation")
_RESCALE_TAGS = ("RescaleSlope", "RescaleIntercept")
# What each of these tags means when it is there, but empty.
_EMPTY_TAGS = {
    "RescaleSlope": 1,
    "RescaleIntercept": 0,
    "VOILUTFunction": "LINEAR",
    "NumberOfFrames": 1,
    "PlanarConfiguration": 0,
}


def display_pixels(file: IO[bytes], white: str) -> NDArray[np.uint8]:
    """Return a DICOM file's image as a viewer shows it: grey [H, W], or RGB [H, W, 3].

    Args:
        file: The file, at its start.
        white: The rule of `fastvqa.vision.bit_depth`.

    Raises:
        ValueError: If the file holds no image, several frames, too many pixels, or ones that are not finite.
    """
    dataset = _read_dataset(file)
    _complete_tags(dataset)
    if not dataset.get("Rows"):
        raise ValueError("this DICOM file holds no image")
    for tag in _REQUIRED_TAGS:
        if not dataset.get(tag):
            raise ValueError(f"this DICOM file has no {tag}, which its pixels need; export it again")
    limits.check_single(int(dataset.get("NumberOfFrames", 1)), "frames")
    limits.check_size(dataset.Columns, dataset.Rows, dataset.SamplesPerPixel * dataset.BitsAllocated // 8)
    stored = dataset.pixel_array  # pydicom turns YBR into RGB, and returns any frames beyond the declared number too
    limits.check_single(stored.size // (dataset.Columns * dataset.Rows * dataset.SamplesPerPixel), "frames")

    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        brightness = _palette_brightness(stored, dataset)
    elif stored.ndim == 2:
        brightness = _grey_brightness(stored, dataset, white)
    elif dataset.BitsStored > 8 and white == bit_depth.STRETCHED:
        return bit_depth.to_eight_bits(stored, white)
    else:
        brightness = stored / (2**dataset.BitsStored - 1)
    if not np.isfinite(brightness).all():
        raise ValueError("it holds NaN or infinity")
    return np.asarray((255 * brightness).round().clip(0, 255), dtype=np.uint8)


def _read_dataset(file: IO[bytes], stop_before_pixels: bool = False) -> Any:
    """Read a file from its start, with or without a preamble."""
    import pydicom

    if file.read(4) == b"DICM":  # pydicom knows this mark only after a preamble
        file = io.BytesIO(file.read())
    file.seek(0)
    return pydicom.dcmread(file, force=True, stop_before_pixels=stop_before_pixels)


def _complete_tags(dataset: Any) -> None:
    """Fill in what scanners and anonymisers leave out and pydicom's pipeline needs."""
    import pydicom

    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, _ = dataset.original_encoding
        syntax = pydicom.uid.ImplicitVRLittleEndian if is_implicit else pydicom.uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    _lift_frame_settings(dataset)
    for tag, meaning in _EMPTY_TAGS.items():
        if dataset.get(tag, meaning) in (None, ""):
            setattr(dataset, tag, meaning)
    if any(tag in dataset for tag in _RESCALE_TAGS):  # pydicom ignores either one without the other
        for tag in _RESCALE_TAGS:
            setattr(dataset, tag, dataset.get(tag) or _EMPTY_TAGS[tag])  # a slope of 0 would leave no image


def _lift_frame_settings(dataset: Any) -> None:
    """Copy the rescaling and the window of an "enhanced" file from its nested sequences to the top level.

    pydicom looks for them only there. A frame's own settings come last, and so override the shared ones.
    """
    for sequence in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(sequence) or ():
            for settings in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in group.get(settings, ()):
                    dataset.update(item)


def _palette_brightness(stored: NDArray[Any], dataset: Any) -> NDArray[np.float64]:
    """Return the colours [H, W, 3] of a palette's indices, from 0 to 1."""
    from pydicom import pixels

    entries, first, _ = dataset.RedPaletteColorLookupTableDescriptor
    entries = entries or 2**16
    for colour in ("Red", "Green", "Blue", "Alpha"):
        _widen_table(dataset, f"{colour}PaletteColorLookupTableData", entries)
    palette = pixels.apply_color_lut(np.arange(first, first + entries), dataset)[:, :3]
    full = 255 if palette.max() <= 255 else 65_535  # files put 8 bits into words of 16, whatever they declare
    return np.asarray((palette / full).take(stored.astype(np.int32) - first, axis=0, mode="clip"))


def _widen_table(dataset: Any, tag: str, entries: int) -> None:
    """Give a look-up table of bytes 16 bits for each entry.

    pydicom holds a table's indices in the type of its entries, so that with bytes they would wrap round at 256.
    """
    table = dataset.get(tag)
    if isinstance(table, bytes) and len(table) < 2 * entries:
        setattr(dataset, tag, np.frombuffer(table, np.uint8)[:entries].astype("<u2").tobytes())


def _grey_brightness(stored: NDArray[Any], dataset: Any, white: str) -> NDArray[np.float64]:
    """Return the brightness of a grey image's stored pixels, from 0 for black to 1 for white.

    As the standard prescribes, they are converted to the modality's units (such as a CT's Hounsfield units), windowed
    to the range of interest, and inverted if the file says so. The padding around a scan is black. Without a window,
    or with one that shows nothing, the scan spans from its darkest pixel to its brightest.
    """
    from pydicom import pixels

    stretches = white == bit_depth.STRETCHED
    values = pixels.apply_modality_lut(stored, dataset)
    is_padding = _is_padding(stored, dataset, stretches)
    has_padding = is_padding.any()
    scan = ~is_padding if has_padding and not is_padding.all() else ...  # an index of the pixels that are not padding
    brightness = _windowed(values, dataset, stretches)
    if brightness is None or (stretches and np.ptp(brightness[scan]) < bit_depth.FLAT_FRACTION):
        darkest = float(values[scan].min())
        span = float(values[scan].max()) - darkest
        if span or brightness is None:
            brightness = (values.astype(np.float64) - darkest) / (span or 1)
    # A MONOCHROME1 file may say INVERSE too, and means the same single inversion by it.
    if dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        brightness = 1 - brightness
    return np.where(is_padding, 0, brightness) if has_padding else brightness


def _is_padding(stored: NDArray[Any], dataset: Any, follows_range: bool) -> NDArray[np.bool_]:
    """Return which pixels have the padding's value or, if `follows_range`, lie between that and its range's limit."""
    value = dataset.get("PixelPaddingValue")
    if value is None:
        return np.zeros(stored.shape, bool)
    limit = dataset.get("PixelPaddingRangeLimit") if follows_range else None
    lowest, highest = sorted([value, value if limit is None else limit])
    return np.asarray((stored >= lowest) & (stored <= highest))


def _windowed(values: NDArray[Any], dataset: Any, stretches: bool) -> NDArray[np.float64] | None:
    """Return the brightness by the file's table for the values of interest (VOI), or else by its window.

    With neither, an 8-bit image stays as it is, and any other gives None.
    """
    from pydicom import pixels

    if tables := dataset.get("VOILUTSequence"):
        entries, first, bits = tables[0].LUTDescriptor
        _widen_table(tables[0], "LUTData", entries or 2**16)
        tables[0].LUTDescriptor = [entries, first, 16]
        indices = values.round().astype(np.int64).clip(first, first + 2**16 - 1)
        return np.asarray(pixels.apply_voi(indices, dataset) / (2**bits - 1))
    if dataset.get("WindowWidth") and dataset.get("WindowCenter") is not None:
        return _apply_window(values, dataset, stretches)
    if values.dtype == np.uint8 and dataset.BitsStored == 8:
        return values / 255
    return None


def _apply_window(values: NDArray[Any], dataset: Any, stretches: bool) -> NDArray[np.float64]:
    """Return the brightness by the file's first window."""
    from pydicom import pixels

    # The default function takes 1 off the width, which suits whole numbers and not the fractions of a PET scan.
    width = float(np.ravel(dataset.WindowWidth)[0])
    is_too_coarse = width < 1 or (stretches and width < 255 and (values % 1).any())
    if is_too_coarse and dataset.get("VOILUTFunction", "LINEAR") == "LINEAR":
        dataset.VOILUTFunction = "LINEAR_EXACT"
    if "BitsStored" not in dataset:  # as in a file of floats; pydicom needs these only for the range of its output
        dataset.update({"BitsStored": 8, "PixelRepresentation": 0})
    with np.errstate(over="ignore"):
        # That range depends on the file, so it is found by windowing the extremes.
        black, white = pixels.apply_windowing(np.array([-np.inf, np.inf]), dataset)
        return np.asarray((pixels.apply_windowing(values, dataset) - black) / (white - black or 1))


def patient_group(path: Path) -> str:
    """Return a name for a DICOM file's patient that does not give the patient away.

    It has the form `DICOM KEY PATIENT`. PATIENT is a hash under the user's secret key, and KEY identifies that key.
    The result is empty for a file that is not DICOM, or that names no patient and no study.
    """
    with path.open("rb") as file:
        if not formats.is_dicom(file.read(formats.HEADER_BYTES)):
            return ""
        file.seek(0)
        dataset = _read_dataset(file, stop_before_pixels=True)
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
