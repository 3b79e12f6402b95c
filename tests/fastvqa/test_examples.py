import json
import shutil
from collections import defaultdict

import pytest
from PIL import Image

from fastvqa import api
from fastvqa.utils import hub
from tests.support import ROOT, python, shared, tiny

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


def test_smolvlm_s_replies_on_synthetic_images_are_scored(tmp_path):
    """This needs only the model, and so runs where the next test has no data."""
    rows = []
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"{colour}.png")
        for answer in (colour, "purple"):  # so that one reply to each image is wrong
            rows.append({"image": f"{colour}.png", "question": "What colour is the image?", "answer": answer})
    table = tiny.write_csv(tmp_path / "val.csv", rows)
    printed = python("examples/smolvlm_calibrator.py", table, tmp_path, "--out", tmp_path / "out").stdout
    assert "Accuracy: 50.0% of 4 questions." in printed


def test_smolvlm_s_replies_become_a_calibrator(tmp_path):
    """The real model, on the first six images of VQA-RAD that have at least six questions each."""
    folder = shared("data/vqa-rad")
    by_image = defaultdict(list)
    for record in json.loads((folder / "VQA_RAD Dataset Public.json").read_text()):
        row = {"image": record["image_name"], "question": record["question"], "answer": record["answer"]}
        by_image[row["image"]].append(row)
    images = [rows[:6] for rows in by_image.values() if len(rows) >= 6][:6]
    table = tiny.write_csv(tmp_path / "val.csv", [row for rows in images for row in rows])
    printed = python("examples/smolvlm_calibrator.py", table, folder / "images", "--out", tmp_path / "out").stdout

    files = {"predictions": tmp_path / "out/replies.jsonl", "annotations": table}
    found = api.evaluate(**files, matching="contains", calibrator=tmp_path / "out/calibrator.json")
    assert f"Accuracy: {found['accuracy']:.1%} of 36 questions." in printed and found["fitted"]
    assert api.evaluate(**files, matching="exact")["accuracy"] < 0.2 < found["accuracy"] < 0.8
    assert 0 < found["uncalibrated"]["mean_confidence"] < 1
    assert found["mean_confidence"] == pytest.approx(found["accuracy"], abs=0.1)
    assert found["risk"]["promises"]["0.1"]["threshold"] is None  # six images can guarantee nothing
