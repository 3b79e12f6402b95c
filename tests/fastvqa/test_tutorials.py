"""Every command and snippet of the README and the tutorials, as the pages have them. They download two small models."""

import re
import shutil
import subprocess

import pytest

from docs import run_pages
from tests.support import ROOT

README = (ROOT / "README.md").read_text(encoding="utf-8")
INSTALLING = re.compile(r"```sh\nmake .*?```\n", re.S)


def opening(output):
    """The first line without its figures, which differ a little between machines."""
    return re.sub(r"\d+", "0", output.partition("\n")[0])


def check(page, folder):
    for block, output in run_pages.run_blocks(page, folder):
        if block["shown"] is not None:
            assert opening(output) == opening(block["shown"]), "run `make tutorials`"


@pytest.mark.slow
@pytest.mark.parametrize("path", run_pages.TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_runs_and_prints_what_it_shows(path, tmp_path):
    check(path.read_text(encoding="utf-8"), tmp_path)


@pytest.mark.slow
def test_the_readme_runs(tmp_path):
    run_pages.run_shell(f"python '{ROOT}/examples/draw_sample.py' --images 40", tmp_path)
    shutil.copy(tmp_path / "photos/000.jpg", tmp_path / "photos/bus.jpg")
    # The default encoder is a download of 800 MB.
    page = INSTALLING.sub("", README).replace("--images photos/", "--images photos/ --encoder facebook/dinov2-small")
    check(page, tmp_path)
    assert (tmp_path / "runs/mine/report.html").exists() and (tmp_path / "exported/mine/README.md").exists()


def test_ci_itself_runs_the_readme_s_make_commands():
    targets = re.findall(r"make ([\w-]+)", "".join(INSTALLING.findall(README)))
    (in_ci,) = re.findall(r"^make ([^#]*)", (ROOT / ".ci/run").read_text(), re.M)
    assert targets and set(targets) <= set(in_ci.split())


@pytest.mark.parametrize("path", [ROOT / "README.md", *run_pages.TUTORIALS], ids=lambda path: path.stem)
def test_no_block_escapes_the_runner(path):
    assert "```" not in run_pages.BLOCK.sub("", path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("name", "right", "wrong", "error"),
    [
        ("photos", "draw_sample.py\n", "draw_sample.py --planted\n", subprocess.CalledProcessError),
        ("operators", "import fastvqa_kernels as fk", "from fastvqa_kernels import planted", ImportError),
        ("photos", "400 synthetic images", "400 planted images", AssertionError),
    ],
)
def test_a_planted_fault_is_caught(name, right, wrong, error, tmp_path):
    page = (ROOT / f"docs/tutorials/{name}.md").read_text(encoding="utf-8")
    assert right in page
    with pytest.raises(error):
        check(page.replace(right, wrong), tmp_path)
