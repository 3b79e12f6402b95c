"""Under torchrun the first process prepares the data, and deals the pictures out among all of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TypeVar

import torch

from fastvqa.data.regions import Regions
from fastvqa.engine.device import choose_device
from fastvqa.utils import distributed
from fastvqa.utils.errors import InputError
from fastvqa.vision.encoder import Encoder
from fastvqa.vision.images import ImageInput, encode_readable

T = TypeVar("T")
_SHARE = 256  # pictures for each process in one round
# A script under torchrun may call `api.prepare` in one process alone, so a process group does not say this.
_helped = ContextVar("helped", default=False)


def run_with_workers(action: Callable[[], T], device: str | None) -> T:
    """Runs `action` in the first process, while the others serve its calls of `encode_distributed`."""

    def lead() -> T:
        _helped.set(distributed.world_size() > 1)
        # Any other error may come in mid-round, when the others are not listening. torchrun ends them with this one.
        try:
            result = action()
        except (InputError, OSError):
            distributed.broadcast(None)
            raise
        finally:
            _helped.set(False)
        distributed.broadcast(None)
        return result

    with distributed.process_group(torch.device("cpu")):  # only objects pass between them
        return distributed.run_on_rank0(lead, others=lambda: _serve(device))


def encode_distributed(
    encoder: Encoder, pictures: Mapping[str, ImageInput], keys: Sequence[str], causes: dict[str, str]
) -> Iterator[Regions]:
    """`encode_readable`, with the same results in the same order."""
    if not _helped.get():
        yield from encode_readable(encoder, pictures, keys, causes)
        return
    step = _SHARE * distributed.world_size()
    for start in range(0, len(keys), step):
        wanted = {key: pictures[key] for key in keys[start : start + step]}
        distributed.broadcast((encoder.config, wanted))
        for share in distributed.gather_to_rank0(_own_share(encoder, wanted)):
            if isinstance(share, Exception):
                raise share
            causes |= share[1]
            yield from share[0]


def _serve(device: str | None) -> None:
    encoder = None
    while (job := distributed.broadcast(None)) is not None:
        record, wanted = job
        try:
            encoder = encoder or Encoder(record, choose_device(device))
        except (InputError, OSError) as error:
            distributed.gather_to_rank0(error)
        else:
            distributed.gather_to_rank0(_own_share(encoder, wanted))


def _own_share(encoder: Encoder, wanted: dict[str, ImageInput]) -> tuple[list[Regions], dict[str, str]] | Exception:
    """A complaint is returned, since every process must reach the round's end."""
    first, last = (len(wanted) * (distributed.rank() + end) // distributed.world_size() for end in (0, 1))
    causes: dict[str, str] = {}
    try:
        return list(encode_readable(encoder, wanted, list(wanted)[first:last], causes)), causes
    except (InputError, OSError) as error:
        return error
