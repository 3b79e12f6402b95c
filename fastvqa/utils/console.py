"""What fastvqa prints, and how a command ends.

Results go to standard output. Everything else goes to the logger named "fastvqa", which writes to standard error
unless the program replaces its handler. Under torchrun only rank 0 prints.
"""

import gc
import io
import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple, NoReturn

import regex
import rich.table
import torch
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from fastvqa.utils.errors import FileError, InputError, Stopped
from fastvqa_kernels import BackendError

# Control characters other than the newline, and lone surrogates.
_UNPRINTABLE = regex.compile(r"[[\p{Cc}\p{Cs}]--\n]", regex.VERSION1)
_UNLIMITED_WIDTH = 10_000
_MAX_TEXT_WIDTH = 120  # of a paragraph, which is also its width in a file or a pipe
_MIN_TEXT_COLUMN_WIDTH = 30


class _StderrHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, which notebooks and tests replace."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def _new_logger() -> logging.Logger:
    """Return fastvqa's logger, with defaults for whatever the program has not configured."""
    logger = logging.getLogger("fastvqa")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.propagate = False  # or a handler of the root logger would print each message again
    return logger


_logger = _new_logger()


def is_rank0() -> bool:
    """Return whether this is the only process, or torchrun's first. It needs no process group."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey as commands, since `text` may come from a user's file."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def text_width() -> int:
    """Return the number of characters at which paragraphs are wrapped."""
    return min(shutil.get_terminal_size(fallback=(_MAX_TEXT_WIDTH, 0)).columns, _MAX_TEXT_WIDTH)


def debug(text: str) -> None:
    """Log at the level DEBUG, which is hidden by default: a detail that only helps to trace a fault."""
    if is_rank0():
        _logger.debug(printable(text))


def log(text: str) -> None:
    """Log a message about the work, at the level INFO."""
    if is_rank0():
        _logger.info(printable(text))


def warn(text: str) -> None:
    """Log at the level WARNING: something that limits how far a result can be trusted, or a slower fallback."""
    if is_rank0():
        _logger.warning(printable(text))


@contextmanager
def each_warning_once() -> Iterator[set[str]]:
    """Drop any warning that has been given within this context already. Yields the growing set of those given."""
    warned: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        is_repeat = record.getMessage() in warned
        warned.add(record.getMessage())
        return not is_repeat

    _logger.addFilter(is_new)
    try:
        yield warned
    finally:
        _logger.removeFilter(is_new)


def show(text: str) -> None:
    """Print a command's result to standard output."""
    if is_rank0():
        print(printable(text))


class Table(NamedTuple):
    """Rows of text under a header. `str` lays them out for a terminal, and never truncates a cell."""

    header: Sequence[str]
    lines: Sequence[Sequence[str]]
    labels: int = 1  # the number of leading columns that hold names; the others hold figures, aligned right
    ends_in_text: bool = False  # whether the last column holds text, which is aligned left and may be wrapped

    def holds_figures(self, column: int) -> bool:
        """Return whether the column with this index holds figures."""
        is_text = self.ends_in_text and column == len(self.header) - 1
        return column >= self.labels and not is_text

    def __str__(self) -> str:
        table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(self.header):
            table.add_column(Text(printable(name)), justify="right" if self.holds_figures(index) else "left")
        if self.ends_in_text:
            table.columns[-1].max_width = self._room_for_text()
        for line in self.lines:
            cells = [Text(printable(cell)) for cell in line]
            table.add_row(*cells)
        console = Console(width=_UNLIMITED_WIDTH, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(table)
        return "\n".join(line.rstrip() for line in capture.get().removesuffix("\n").split("\n"))

    def _room_for_text(self) -> int:
        """Return the width that the other columns, each with its gap of two, leave to the last."""
        *columns, _ = zip(self.header, *self.lines, strict=True)
        taken = sum(max(map(cell_len, cells)) + 2 for cells in columns)
        return max(text_width() - taken, _MIN_TEXT_COLUMN_WIDTH)


def run_command(main: Callable[[], None], memory_advice: str = "") -> None:
    """Run a command, and exit with a one-line message on any error that the user can put right.

    Any other error is a fault of fastvqa, and keeps its traceback.

    Args:
        main: The command.
        memory_advice: What to tell the user if the command runs out of memory.
    """
    gc.freeze()  # or each full collection would walk through all that importing torch made, a tenth of a second
    signal.signal(signal.SIGTERM, _raise_stopped)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # a command owns its process, unlike a library call
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not lose the table
    try:
        main()
    except KeyboardInterrupt as stop:
        log(str(stop) or "stopped")
        signal_number = getattr(stop, "signal", signal.SIGINT)
        sys.exit(128 + signal_number)  # the shell's convention
    except Exception as error:
        message = _message_for_user(error, memory_advice)
        if message is None:
            raise
        sys.exit(f"error: {printable(message)}")


def _raise_stopped(signal_number: int, frame: FrameType | None) -> NoReturn:
    raise Stopped(signal_number)


def _message_for_user(error: Exception, memory_advice: str) -> str | None:
    """Return what to tell the user about `error`, or None if it is not theirs to put right."""
    if isinstance(error, InputError | BackendError):
        return str(error)
    if isinstance(error, OSError):
        return str(FileError.of(error))
    is_out_of_cpu_memory = "can't allocate memory" in str(error)  # torch raises a plain RuntimeError for that
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or is_out_of_cpu_memory:
        return f"out of memory. {memory_advice}".strip()
    return None
