"""Encodes images in all of torchrun's processes, while rank 0 alone prepares the data.

The work goes in rounds. Rank 0 broadcasts the encoder's config and some images, every process (rank 0 included) encodes
its part of them, and rank 0 gathers the results. A broadcast of None tells the other processes, the workers, to stop.
"""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.regions import Regions
from fastvqa.engine.device import choose_device
from fastvqa.utils import distributed
from fastvqa.utils.errors import InputError
from fastvqa.vision.encoder import Encoder

T = TypeVar("T")
_IMAGES_PER_PROCESS = 256  # in one round
# Whether workers are waiting for rounds. That a process group exists does not say so, since a script under torchrun may
# call `api.prepare` in one process alone.
_has_workers = ContextVar("has_workers", default=False)


class _Round(NamedTuple):
    """What rank 0 broadcasts to start a round."""

    config: EncoderConfig
    files: dict[str, Path]  # by key
    records_origin: bool


class _Part(NamedTuple):
    """One process's results in a round."""

    encoded: list[Regions]
    unreadable: dict[str, str]  # the error's message, for the key of each image that could not be read


def run_with_workers(action: Callable[[], T], device: str | None) -> T:
    """Run `action` on rank 0, while the other processes encode images for its calls of `encode_distributed`.

    Every process must call this. With one process, it just runs `action`.

    Args:
        action: The whole job, such as preparing a data set.
        device: The workers' device, as `--device` names it.

    Returns:
        The result of `action`, in every process.
    """

    def run_and_stop_workers() -> T:
        _has_workers.set(distributed.world_size() > 1)
        try:
            result = action()
        except (InputError, OSError):
            # These errors come only between rounds. Any other may come in the middle of one, when the workers are not
            # waiting for a broadcast; it ends this process, and torchrun then ends the workers.
            distributed.broadcast(None)
            raise
        finally:
            _has_workers.set(False)
        distributed.broadcast(None)
        return result

    with distributed.process_group(torch.device("cpu")):  # only Python objects pass between the processes
        return distributed.run_on_rank0(run_and_stop_workers, others=lambda: _work(device))


def encode_distributed(
    encoder: Encoder, files: Mapping[str, Path], unreadable: dict[str, str], records_origin: bool
) -> Iterator[Regions]:
    """Do `encoder.encode_files`, with the help of any workers of `run_with_workers`. The results are the same.

    Each worker loads its own encoder from the config of this one, which is rank 0's.
    """
    if not _has_workers.get():
        yield from encoder.encode_files(files, unreadable, records_origin)
        return
    keys = list(files)
    round_size = _IMAGES_PER_PROCESS * distributed.world_size()
    for start in range(0, len(keys), round_size):
        job = _Round(encoder.config, {key: files[key] for key in keys[start : start + round_size]}, records_origin)
        distributed.broadcast(job)
        for part in distributed.gather_to_rank0(_encode_own_part(encoder, job)):
            if isinstance(part, Exception):
                raise part
            unreadable.update(part.unreadable)
            yield from part.encoded


def _work(device: str | None) -> None:
    """Take part in rank 0's rounds until it says to stop. The encoder is loaded in the first round."""
    encoder = None
    while (job := distributed.broadcast(None)) is not None:  # a worker only receives, so its own value is ignored
        try:
            if encoder is None:
                encoder = Encoder(job.config, choose_device(device))
        except (InputError, OSError) as error:
            distributed.gather_to_rank0(error)
        else:
            distributed.gather_to_rank0(_encode_own_part(encoder, job))


def _encode_own_part(encoder: Encoder, job: _Round) -> _Part | Exception:
    """Encode this process's consecutive part of a round's images.

    An expected error is returned and not raised, since every process must reach the gather that ends the round.
    """
    keys = list(job.files)
    start = len(keys) * distributed.rank() // distributed.world_size()
    end = len(keys) * (distributed.rank() + 1) // distributed.world_size()
    own_files = {key: job.files[key] for key in keys[start:end]}
    unreadable: dict[str, str] = {}
    try:
        encoded = list(encoder.encode_files(own_files, unreadable, job.records_origin))
    except (InputError, OSError) as error:
        return error
    return _Part(encoded, unreadable)
