"""Loading from transformers, by hub name or local folder, without running code that comes with a model."""

from pathlib import Path
from typing import Any

from fastvqa.utils.errors import InputError


def load(kind: str, name: str | Path, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained(name)`."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(str(name), trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{name} cannot be loaded as a transformers model, by name or as a folder: {reason}"
        ) from error
