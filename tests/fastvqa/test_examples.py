import shutil

import pytest

from fastvqa.utils import hub
from tests.support import ROOT, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["arcface_loop", "chi2_trainer"])
def test_a_training_example_learns(name):
    assert float(python(f"examples/{name}.py").stdout.split()[-1]) > 0.9


def test_the_full_rank_head_agrees_with_the_dense_one(encoder, tmp_path):
    import transformers

    transformers.ViTForImageClassification.from_pretrained(encoder, num_labels=20).save_pretrained(tmp_path)
    hub.load("AutoImageProcessor", encoder).save_pretrained(tmp_path)
    last = python("examples/factorise_head.py", tmp_path).stdout.splitlines()[-1]
    assert last.startswith("rank 8") and last.endswith("1.000")


def test_a_folder_becomes_an_answer(source, pictures, encoder, tmp_path):
    folder = shutil.copytree(pictures, tmp_path / "shapes")
    for table in source.glob("*.csv"):
        shutil.copy(table, folder)
    arguments = folder, folder / "test0.png", "Which shape?", "--encoder", encoder
    last = python(ROOT / "examples/folder_to_answer.py", *arguments, cwd=tmp_path).stdout.splitlines()[-1]
    assert last.startswith("No answer within a risk of 20%. The best guess is")  # the pictures are noise
    assert (tmp_path / "runs/shapes/report.html").exists()
