"""The manual against the code."""

import inspect
import re

import pytest

import fastvqa
import fastvqa_kernels
from docs import write_reference, write_settings
from fastvqa import api, engine
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (fastvqa, api, engine, fastvqa_kernels)
    for name in module.__all__
}


def test_the_reference_is_current():
    for path, text in (write_reference.pages() | {write_settings.PAGE: write_settings.page()}).items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^(?::::| +heading:) (.*)", "".join(write_reference.pages().values()), re.M)
    assert not PUBLIC.keys() - set(listed)


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if not inspect.isclass(value)])
def test_a_public_function_describes_its_arguments_and_its_result(name):
    text = inspect.getdoc(PUBLIC[name])
    signature = inspect.signature(PUBLIC[name])
    assert not [argument for argument in signature.parameters if not re.search(rf"^ +\**{argument}: ", text, re.M)]
    returns_nothing = signature.return_annotation is None or name == "fastvqa_kernels.backend"  # a bare `with`
    assert returns_nothing or re.search(r"\AReturn |^(Returns|Yields):", text, re.M)


def test_every_block_that_a_benchmark_writes_is_on_its_page():
    missing = []
    for script in ROOT.glob("bench/*.py"):
        source = script.read_text(encoding="utf-8")
        pages = "".join((ROOT / "docs" / page).read_text("utf-8") for page in re.findall(r'DOCS / "(.*?md)"', source))
        missing += [
            name for name in re.findall(r'replace_block\([^,]*, "(.*?)"', source) if f"<!-- {name} " not in pages
        ]
    assert not missing


def test_the_manual_s_method_trains_on_the_manual_s_backbone(data, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/extend.md").read_text(encoding="utf-8"), re.S)
    (tmp_path / "from_the_manual.py").write_text("\n".join(block for block in blocks if "\nclass " in block))
    monkeypatch.syspath_prepend(tmp_path)
    classes = {"method": "from_the_manual:Smoothed", "backbone": "from_the_manual:MeanOfEverything"}
    results = api.train(data, tmp_path / "r", **classes, smoothing=0.2, device="cpu")
    assert results.runs[0].setup.settings.epochs == 40 and results.metrics["splits"]["test"]["accuracy"] > 0.8


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken
