"""Loads models of the transformers library, by hub name or local folder, without running code that comes with them.

transformers takes seconds to import, so each function imports it only when it is called.
"""

import importlib
import logging
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from fastvqa.utils.errors import InputError, as_input_error

# In the order in which transformers prefers them.
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_CONFIG_FILES = ("config.json", "tokenizer_config.json")
_TYPES_THAT_DOWNLOAD_KERNELS = ("mra", "rwkv", "yoso")  # on a GPU, whatever options they are given
_MAX_TENSORS_NAMED = 5
_MAX_REASON_LENGTH = 300


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence the warnings and progress bars of transformers within the block, and then restore both."""
    import transformers

    logger = logging.getLogger("transformers")
    level_before = logger.level
    logger.setLevel(logging.ERROR)
    hook_before = transformers.logging.set_tqdm_hook(_hidden_progress_bar)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook_before)
        logger.setLevel(level_before)


def _hidden_progress_bar(new_bar: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return new_bar(*arguments, **options | {"disable": True})


def load(kind: str, name: str | Path, **options: Any) -> Any:
    """Return `transformers.<kind>.from_pretrained(name, **options)`, for a `kind` such as "AutoTokenizer"."""
    import transformers

    # Without this, for a model with only .bin weights, a thread asks the hub to convert them and open a pull request.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with quiet_transformers():
        module = transformers
        if kind == "AutoImageProcessor":  # transformers 5.17 exports it only beside torchvision, which it does not need
            module = importlib.import_module("transformers.models.auto.image_processing_auto")
        try:
            return getattr(module, kind).from_pretrained(str(name), trust_remote_code=False, **options)
        except (OSError, ValueError, ImportError) as error:
            reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH]
            raise InputError(
                f"{name} cannot be loaded as a transformers model, by name or as a folder: {reason}"
            ) from error


def load_config(name: str | Path, revision: str | None = None) -> Any:
    """Return a model's configuration, and refuse a model for which transformers might download and run code.

    The configuration's choice of attention and of experts is dropped, since either may name a kernel to download.
    """
    config = load("AutoConfig", name, revision=revision, attn_implementation=None, experts_implementation=None)
    refusal = f"{name} is refused, since transformers may download and run code"
    if config.model_type in _TYPES_THAT_DOWNLOAD_KERNELS:
        raise InputError(f"{refusal} for a {config.model_type} model")
    if hasattr(config, "quantization_config"):
        raise InputError(f"{refusal} for a quantised model")
    return config


def load_tokenizer(name: str | Path) -> Any:
    """Return the tokenizer that comes with a model, and refuse a model that has none."""
    tokenizer = load("AutoTokenizer", name)
    # With no vocabulary file, transformers builds a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer; save the model and its tokenizer into one folder, and name that")
    return tokenizer


def current_revision(name: str) -> str | None:
    """Return the commit that the hub serves under `name`, or served last if it is out of reach. A folder has none."""
    load_config(name)
    if Path(name).is_dir():
        return None
    return file_of(name, "config.json").parent.name  # the cache keeps each commit in a folder of its name


def file_of(name: str, file: str, revision: str | None = None) -> Path:
    """Return the local path of one file of a model, and download it if need be.

    A file that is in the cache needs no network if `revision` is a commit.
    """
    if Path(name).is_dir():
        return Path(name) / file
    from huggingface_hub import hf_hub_download

    with as_input_error(name, Exception, problem="is no folder, and cannot be had from the hub or its cache"):
        return Path(hf_hub_download(name, file, revision=revision))


def cached_file(name: str, file: str) -> Path:
    """Return the local path of one file of a model. Unlike `file_of`, ask the hub only if its cache lacks the file.

    Raises:
        InputError: If the model has no such file, or it cannot be had.
    """
    if Path(name).is_dir():
        if not (Path(name) / file).is_file():
            raise InputError(f"{name} has no {file}")
        return Path(name) / file
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # raised for a name that the hub does not allow
        path = try_to_load_from_cache(name, file)
        if isinstance(path, str):
            return Path(path)
    return file_of(name, file)


def is_in_cache(name: str) -> bool:
    """Return whether a model or a tokenizer of this name came from the hub. Any other name may be that of a folder."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # raised for a name that the hub does not allow
        return any(isinstance(try_to_load_from_cache(name, file), str) for file in _CONFIG_FILES)
    return False


def weights_file(name: str, revision: str | None) -> str | None:
    """Return the name of the file from which a model was just loaded, or None if its weights are in several files."""
    folder = file_of(name, "config.json", revision).parent
    present = [file for file in _WEIGHT_FILES if (folder / file).is_file()]
    if not present or present[0].endswith(".index.json"):
        return None
    return present[0]


def random_model(kind: str, config: Any) -> Any:
    """Return a `transformers.<kind>` model with random float32 weights, into which others can be copied."""
    import transformers

    with quiet_transformers():
        model_class = getattr(transformers, kind)
        if kind.startswith("Auto"):
            return model_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
        return model_class(config).float()


def load_model(
    kind: str,
    name: str | Path,
    part_of: Callable[[Any], Any],
    unused: Collection[str] = (),
    revision: str | None = None,
) -> Any:
    """Load a model in float32, and return a part of it whose weights all came from the checkpoint.

    transformers itself fills whatever it cannot load with random numbers, and goes on.

    Args:
        kind: The class of transformers to load, such as "AutoModel".
        name: The model's name on the hub, or its folder.
        part_of: Picks the module that is wanted from the whole model, such as its vision tower.
        unused: The names of modules within that part which are never run, and so may lack weights.
        revision: The commit on the hub.

    Raises:
        InputError: The checkpoint lacks some of the part's weights, or has them in another shape.
    """
    model, loading_report = load(
        kind,
        name,
        config=load_config(name, revision),
        revision=revision,
        use_kernels=False,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    part = part_of(model)
    tensors_of_part = set(part.state_dict(keep_vars=True).values())
    not_loaded = set(loading_report["missing_keys"])
    not_loaded.update(key for key, *_ in loading_report["mismatched_keys"])
    random_keys = []
    for key, tensor in model.state_dict(keep_vars=True).items():
        is_used = tensor in tensors_of_part and set(key.split(".")).isdisjoint(unused)
        if is_used and key in not_loaded:
            random_keys.append(key)
    if random_keys:
        listed = ", ".join(random_keys[:_MAX_TENSORS_NAMED])
        if len(random_keys) > _MAX_TENSORS_NAMED:
            listed += f" and {len(random_keys) - _MAX_TENSORS_NAMED:,} more"
        raise InputError(
            f"{name} does not fit {type(model).__name__}: its weights lack, or have in another shape, {listed}"
        )
    return part
