"""What commands print. Results go to standard output and all else to standard error."""

import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import regex
import rich.table
import torch
from rich import box
from rich.console import Console
from rich.text import Text

from fastvqa.utils.errors import FileError, InputError, Stopped
from fastvqa_kernels import BackendError

_CONTROL = regex.compile(r"[[\p{Cc}\p{Cs}]--\n]", regex.VERSION1)


def is_rank0() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Users' text, with nothing in it that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def log(text: str) -> None:
    if is_rank0():
        print(printable(text), file=sys.stderr, flush=True)


class Table(NamedTuple):
    header: Sequence[str]
    lines: Sequence[Sequence[str]]
    labels: int = 1  # so many columns hold names, and the others figures

    def __str__(self) -> str:
        """No figure is cut to fit the terminal."""
        table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(self.header):
            table.add_column(Text(printable(name)), justify="left" if index < self.labels else "right")
        for line in self.lines:
            table.add_row(*(Text(printable(cell)) for cell in line))
        console = Console(width=10_000, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(table)
        return capture.get().removesuffix("\n")


def show(text: str) -> None:
    if is_rank0():
        print(printable(text))


def _stop(number: int, frame: Any) -> NoReturn:
    raise Stopped(number)


def _explain(error: Exception, memory_advice: str) -> str | None:
    if isinstance(error, InputError | BackendError):
        return str(error)
    if isinstance(error, OSError):
        return str(FileError.of(error))
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return f"out of memory. {memory_advice}".strip()
    return None


def run_command(main: Callable[[], None], memory_advice: str = "") -> None:
    """Turns what the user can put right into one line, and leaves our own faults their traceback."""
    signal.signal(signal.SIGTERM, _stop)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not lose the table
    try:
        main()
    except KeyboardInterrupt as stop:
        log(str(stop) or "stopped")
        sys.exit(128 + getattr(stop, "signal", signal.SIGINT))
    except Exception as error:
        if (message := _explain(error, memory_advice)) is None:
            raise
        sys.exit(f"error: {printable(message)}")
