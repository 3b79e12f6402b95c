"""`python -m fastvqa` lists the commands."""

import ast
import sys
from pathlib import Path

COMMANDS = ("prepare", "train", "calibrate", "evaluate", "predict", "export")


def main() -> None:
    """Print each command with its description, and correct a user who wrote `python -m fastvqa COMMAND`."""
    for command in COMMANDS:
        print(f"python -m fastvqa.{command}\n    {_description(command)}")
    print("\nEach takes --help.")
    arguments = [word for word in sys.argv[1:] if word not in ("-h", "--help")]
    if arguments:
        meant = arguments[0] if arguments[0] in COMMANDS else "train"
        sys.exit(f"error: write a dot before the command, as in `python -m fastvqa.{meant}`")


def _description(command: str) -> str | None:
    """Return a command's docstring. It is read from the source, since importing the command would load torch."""
    source = Path(__file__).with_name(f"{command}.py").read_text(encoding="utf-8")
    return ast.get_docstring(ast.parse(source))


if __name__ == "__main__":
    main()
