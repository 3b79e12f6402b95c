"""Fills the HTML templates that lie beside this file. Whatever goes into them is escaped."""

from pathlib import Path
from typing import Any

import jinja2


def render(name: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(name).render(**values)
