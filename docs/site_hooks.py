"""Hooks for MkDocs, which add the changelog and the examples to the site.

The pages link to those files where they lie in a clone, so that the links also work in plain Markdown.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for the changelog, and one for each example."""
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "CHANGELOG.md", content=re.sub(r"(\]\(examples/\w+)\.py", r"\1.md", changelog)))
    for path in sorted(ROOT.glob("examples/*.py")):
        text = f"# examples/{path.name}\n\n````python\n{path.read_text(encoding='utf-8')}````\n"
        files.append(
            File.generated(config, f"examples/{path.stem}.md", content=text, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files


def on_page_markdown(markdown: str, **context: Any) -> str:
    """Point the links that leave docs/ at those pages, and keep each mean on one line with its deviation."""
    markdown = re.sub(r"^`make site` builds this page .*", "", markdown, flags=re.M)  # only for plain Markdown's reader
    markdown = markdown.replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")
    markdown = markdown.replace("](../../CHANGELOG.md", "](../CHANGELOG.md")
    return re.sub(r"\]\(\.\./(\.\./examples/\w+)\.py\)", r"](\1.md)", markdown)
