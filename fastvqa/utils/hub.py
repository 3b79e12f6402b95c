"""Loading from transformers, by hub name or local folder, without running code that comes with a model."""

import importlib
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fastvqa.utils.errors import InputError, as_input_error

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")  # as transformers prefers them
_CONFIGS = ("config.json", "tokenizer_config.json")
_NAMED = 5  # tensors in a message
_FETCH_KERNELS = ("mra", "rwkv", "yoso")  # model types that download a GPU kernel, whatever they are told


def load(kind: str, name: str | Path, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained(name)`."""
    import transformers

    # Or, for a model with only .bin weights, a thread asks the hub to convert them and to open a pull request.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    module = transformers
    if kind == "AutoImageProcessor":  # transformers 5.17 exports it only beside torchvision, which it does not need
        module = importlib.import_module("transformers.models.auto.image_processing_auto")
    try:
        return getattr(module, kind).from_pretrained(str(name), trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{name} cannot be loaded as a transformers model, by name or as a folder: {reason}"
        ) from error


def load_config(name: str | Path, revision: str | None = None) -> Any:
    """A model's configuration, without its choice of attention and experts, which may name a kernel to download."""
    config = load("AutoConfig", name, revision=revision, attn_implementation=None, experts_implementation=None)
    if config.model_type in _FETCH_KERNELS or hasattr(config, "quantization_config"):
        kind = config.model_type if config.model_type in _FETCH_KERNELS else "quantised"
        raise InputError(f"{name} is refused, since transformers may download and run code for a {kind} model")
    return config


def current_revision(name: str) -> str | None:
    """The commit that the hub serves under this name, or served last if it is out of reach. A folder has none."""
    load_config(name)
    return None if Path(name).is_dir() else file_of(name, "config.json").parent.name


def file_of(name: str, file: str, revision: str | None = None) -> Path:
    """One file of a model. A commit's file that is in the cache needs no network."""
    if Path(name).is_dir():
        return Path(name) / file
    from huggingface_hub import hf_hub_download

    with as_input_error(name, Exception, problem="is no folder, and cannot be had from the hub or its cache"):
        return Path(hf_hub_download(name, file, revision=revision))


def is_in_cache(name: str) -> bool:
    """Whether a model or a tokenizer of this name came from the hub. Any other name may be that of a folder."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # of a name that the hub does not allow
        return any(isinstance(try_to_load_from_cache(name, file), str) for file in _CONFIGS)
    return False


def weights_file(name: str, revision: str | None) -> str | None:
    """The one file from which a model was just loaded, unless it is in shards."""
    folder = file_of(name, "config.json", revision).parent
    found = (file for file in _WEIGHTS if (folder / file).is_file())
    return None if (file := next(found, ".json")).endswith(".json") else file


def random_model(kind: str, config: Any) -> Any:
    """A model of this shape in float32, for weights that come from elsewhere."""
    import transformers

    if kind.startswith("Auto"):
        return getattr(transformers, kind).from_config(config, dtype=torch.float32, trust_remote_code=False)
    return getattr(transformers, kind)(config).float()


def load_model(
    kind: str,
    name: str | Path,
    part_of: Callable[[Any], Any],
    unused: Collection[str] = (),
    revision: str | None = None,
) -> Any:
    """A part of a model in float32, all of whose weights came from the checkpoint, but for its `unused` modules.

    transformers itself fills whatever it cannot load with random numbers, and goes on.
    """
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = load(
        kind, name, config=load_config(name, revision), revision=revision, use_kernels=False, **options
    )
    part = part_of(model)
    needed = set(part.state_dict(keep_vars=True).values())
    unloaded = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    random = [
        key
        for key, tensor in model.state_dict(keep_vars=True).items()
        if key in unloaded and tensor in needed and set(key.split(".")).isdisjoint(unused)
    ]
    if random:
        more = f" and {len(random) - _NAMED:,} more" if len(random) > _NAMED else ""
        raise InputError(
            f"{name} does not fit {type(model).__name__}: its weights lack, or have in another shape, "
            f"{', '.join(random[:_NAMED])}{more}"
        )
    return part
