"""The user's secret key, under which the names of patients and other subjects are hashed before a run stores them.

A plain hash would not hide those names, because there are so few possible identifiers that all of them can be tried.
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


def secret_key() -> bytes:
    """Return the key, which is created on first use.

    It is kept in the user's configuration folder, and not with any data, so that a run recognises its patients in data
    that is prepared later.

    Raises:
        InputError: If the key's file cannot be created or read, or is damaged.
    """
    config_folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    path = config_folder / "fastvqa" / "patients.key"
    with as_input_error(path, OSError, problem="cannot hold the key that hides patients; XDG_CONFIG_HOME moves it"):
        if not path.exists():
            _create_key(path)
        key = path.read_bytes()
    if len(key) != _KEY_BYTES:
        raise InputError(f"{path} is damaged; restore it, or delete it to have a new key made")
    return key


def _create_key(path: Path) -> None:
    """Write a new random key to `path`, unless another process does so first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Only its owner can read a temporary file. Linking it into place is atomic, and never replaces an existing key.
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(secrets.token_bytes(_KEY_BYTES))
        draft.flush()
        with suppress(FileExistsError):
            os.link(draft.name, path)


def keyed_hashes(hashes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Hash each of these plain 64-bit hashes again, under the secret key. 0 stands for no name, and stays 0."""
    if not hashes.any():  # so that data without subjects needs no key
        return hashes
    key = secret_key()
    distinct, positions = np.unique(hashes, return_inverse=True)
    digests = [hmac.digest(key, value.to_bytes(8, signed=True), "sha256")[:8] for value in distinct.tolist()]
    keyed = np.frombuffer(b"".join(digests), "<i8")[positions].reshape(hashes.shape)
    return np.where(hashes == 0, 0, keyed)


def key_id() -> NDArray[np.int64]:
    """Return an array of one number that tells this key from others, and gives nothing of it away."""
    return keyed_hashes(np.ones(1, np.int64))
