"""The manual against the code."""

import re
import runpy

import pytest

from fastvqa import api
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_page_of_settings_is_current():
    writer = runpy.run_path(str(ROOT / "docs/write_settings.py"))
    assert writer["PAGE"].read_text(encoding="utf-8") == writer["page"](), "run `make docs`"


def test_the_manual_s_method_trains_on_the_manual_s_backbone(data, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.S)
    (tmp_path / "from_the_manual.py").write_text("\n".join(block for block in blocks if "\nclass " in block))
    monkeypatch.syspath_prepend(tmp_path)
    classes = {"method": "from_the_manual:Smoothed", "backbone": "from_the_manual:MeanOfEverything"}
    results = api.train(data, tmp_path / "r", **classes, smoothing=0.2, device="cpu")
    assert results.runs[0].setup.settings.epochs == 40 and results.metrics["splits"]["test"]["accuracy"] > 0.8


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken
