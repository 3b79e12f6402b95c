"""`python -m fastvqa` lists the commands."""

import ast
import sys
from pathlib import Path

COMMANDS = ("prepare", "train", "calibrate", "evaluate", "predict", "export")


def main() -> None:
    for command in COMMANDS:
        # The docstring is read and not imported, so that this needs no torch.
        source = Path(__file__).with_name(f"{command}.py").read_text(encoding="utf-8")
        print(f"python -m fastvqa.{command}\n    {ast.get_docstring(ast.parse(source))}")
    print("\nEach takes --help.")
    if given := [word for word in sys.argv[1:] if word not in ("-h", "--help")]:
        meant = given[0] if given[0] in COMMANDS else "train"
        sys.exit(f"error: write a dot before the command, as in `python -m fastvqa.{meant}`")


if __name__ == "__main__":
    main()
