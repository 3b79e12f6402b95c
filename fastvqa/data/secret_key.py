"""The user's secret key, under which the names of patients and other groups are hashed.

A plain hash would not hide them: identifiers are so few that all can be tried.
"""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastvqa.utils.errors import InputError, as_input_error

_KEY_BYTES = 32


def keyed_hashes(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Hash each of these plain hashes again, under the key. The number 0 stands for no name, and stays."""
    if not numbers.any():
        return numbers
    key = secret_key()
    distinct, places = np.unique(numbers, return_inverse=True)
    digests = b"".join(hmac.digest(key, n.to_bytes(8, signed=True), "sha256")[:8] for n in distinct.tolist())
    hashed = np.frombuffer(digests, "<i8")[places].reshape(numbers.shape)
    return np.where(numbers == 0, 0, hashed)


def key_id() -> NDArray[np.int64]:
    """Return one number that tells this key from others, and gives nothing of it away."""
    return keyed_hashes(np.ones(1, np.int64))


def secret_key() -> bytes:
    """Return the key, which is made on first use. It outlasts any data, so that a run knows its patients later."""
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "fastvqa" / "patients.key"
    with as_input_error(path, OSError, problem="cannot hold the key that hides patients; XDG_CONFIG_HOME moves it"):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                tempfile.NamedTemporaryFile(dir=path.parent) as draft,
                suppress(FileExistsError),
            ):  # for its owner alone
                draft.write(secrets.token_bytes(_KEY_BYTES))
                draft.flush()
                os.link(draft.name, path)
        key = path.read_bytes()
    if len(key) != _KEY_BYTES:
        raise InputError(f"{path} is damaged; restore it, or delete it to have a new key made")
    return key
