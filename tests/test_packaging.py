"""The source distribution builds, and what it installs runs away from this checkout."""

import os
import shutil

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.slow
PROBE = """
import torch, fastvqa, fastvqa_kernels as fk
for _ in range(2):
    loss = fk.linear_cross_entropy(torch.zeros(2, 3), torch.ones(4, 3), torch.tensor([0, 1]))
print(fk.__file__, fk.backend_for(loss), round(loss.exp().item(), 3))
"""


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("sdist")
    litter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "runs", "__pycache__")
    copy = shutil.copytree(
        ROOT,
        folder / "copy",
        ignore=lambda path, names: litter(path, names) | ({"data"} if path == str(ROOT) else set()),
    )
    python("-m", "build", "--sdist", "--no-isolation", "--outdir", folder, cwd=copy)
    return next(folder.glob("*.tar.gz"))


@pytest.mark.parametrize(("compiler", "backend", "warnings"), [("c++", "cpu", 0), ("no-such-compiler", "reference", 1)])
def test_an_installed_copy_runs(sdist, tmp_path, compiler, backend, warnings):
    site, without_cuda = (
        tmp_path / "site",
        [p for p in os.get_exec_path() if not shutil.which("nvcc", path=p) or shutil.which("c++", path=p)],
    )
    flags = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--target", site
    python("-m", "pip", "install", *flags, sdist, CXX=compiler, PATH=os.pathsep.join(without_cuda), PYTHONPATH=None)
    done = python("-c", PROBE, cwd=tmp_path, PYTHONPATH=str(site))
    assert done.stdout.split() == [str(site / "fastvqa_kernels/__init__.py"), backend, "4.0"]
    assert done.stderr.count("runs on the slow reference back end") == warnings
    assert (site / "fastvqa/report/page.html").exists() and not (site / "tests").exists()
