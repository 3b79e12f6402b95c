"""Synthetic images, as arrays and as the bytes of image and DICOM files."""

import io

import numpy as np
import pytest
from PIL import Image

RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32)
NOISE = np.random.RandomState(0).randint(256, size=(40, 20, 30, 3), dtype=np.uint8)


def saved(array, kind, **options):
    content = io.BytesIO()
    Image.fromarray(array).save(content, kind, **options)
    return content


def dicom(values, photometric="MONOCHROME2", bits=None, compression=None, **tags):
    pydicom = pytest.importorskip("pydicom")
    dataset, content = pydicom.Dataset(), io.BytesIO()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
    dataset.update(tags)
    if compression:
        dataset.compress(compression)
    dataset.save_as(content, enforce_file_format=True)
    return content
