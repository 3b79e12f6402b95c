"""What training and asking make of long questions, missing boxes and deep pictures, and the modes of a run's files."""

import json
import os
import stat
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from fastvqa import Predictor, api
from fastvqa.data import feature_readers
from fastvqa.engine.batches import step_memory_bound
from fastvqa.engine.plugins import resolve
from fastvqa.ingest.migrations import upgrade_encoder
from fastvqa.ingest.prepared import open_data
from fastvqa.methods.model import VQAModel
from fastvqa.models import Spec
from fastvqa.models.updn import UpDn
from fastvqa.utils.errors import InputError
from fastvqa.vision import images
from tests.support import tiny


@pytest.mark.parametrize(
    ("opening", "endings"),
    [("please " * 25, ("red", "green", "blue")), ("请" * 25, "红绿蓝")],
    ids=["English", "Chinese"],
)
def test_questions_that_differ_only_after_word_20(tmp_path, capsys, opening, endings):
    for split, count in (("train", 96), ("val", 6), ("test", 6)):
        rows = [{"question": opening + endings[i % 3], "answer": f"class {i % 3}"} for i in range(count)]
        tiny.write_csv(tmp_path / f"{split}.csv", rows)
    tiny.prepare(tmp_path, "--no-images", "--out", tmp_path / "d")
    figures = tiny.train(tmp_path / "d", tmp_path / "small", "--method", "baseline", "--epochs", 10, "--lr", 0.02)
    assert figures["splits"]["test"]["accuracy"] == 1 and "are truncated" not in capsys.readouterr().err
    tiny.train(tmp_path / "d", tmp_path / "paper", "--method", "baseline", "--preset", "paper", "--epochs", 1)
    assert "96 of 96 training questions have more than 14 words, and are truncated" in capsys.readouterr().err


def test_a_backbone_that_reads_boxes_refuses_features_without_them(data, run, source, tmp_path, monkeypatch):
    monkeypatch.setattr(UpDn, "reads_boxes", True)
    with pytest.raises(InputError, match="needs the regions' boxes"):
        tiny.train(data, tmp_path / "r")
    api.evaluate(run, device="cpu")  # a run that was trained without them goes on as it was
    other = api.prepare(split={"test": source / "test.csv"}, features=source / "features", out=tmp_path / "d")
    with pytest.raises(InputError, match="needs the regions' boxes"):
        api.evaluate(run, data=other, device="cpu")


def test_a_run_s_files_follow_the_umask(data, tmp_path):
    before = os.umask(0o022)
    try:
        tiny.train(data, tmp_path / "r", "--epochs", 1)
    finally:
        os.umask(before)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "r").iterdir() if path.is_file()}
    assert modes["model.safetensors"] == 0o644 and set(modes.values()) == {0o644}


def test_a_model_from_format_1_reads_deep_scans_as_it_was_trained_to(picture_data, encoder, tmp_path):
    run, values = tmp_path / "r", np.random.RandomState(0).randint(2049, size=(20, 30)).astype(np.uint16)
    values[0, 0] = 2048
    tiny.train(picture_data, run, "--method", "baseline", "--epochs", 1)
    record = json.loads((run / "run.json").read_text())
    record["encoder"]["white"] = upgrade_encoder({"kind": "model"})["white"]
    (run / "run.json").write_text(json.dumps(record))
    (tmp_path / "scans").mkdir()
    Image.fromarray(values).save(scan := tmp_path / "scans/a.png")
    predictor, as_trained = Predictor(run, "cpu"), (values * (255 / 4095)).round().astype(np.uint8)
    answer = predictor.ask("Which shape?", scan)
    assert answer == predictor.ask("Which shape?", as_trained) != predictor.ask("Which shape?", images.open_image(scan))

    table = tiny.write_csv(tmp_path / "q.csv", [{"image": "a", "question": "Which shape?", "answer": "ball"}])
    new = api.prepare(split={"test": table}, images=scan.parent, encoder=encoder, out=tmp_path / "new")
    with pytest.raises(InputError, match=r"more than 8 bits.*--encoder RUN"):
        api.evaluate(run, data=new, device="cpu")
    same = api.prepare(split={"test": table}, images=scan.parent, encoder=run, out=tmp_path / "same")
    api.evaluate(run, data=same, device="cpu")
    data = open_data(same.path)
    assert predictor.trained.predict(data.split("test"), data.store).confidence[0] == pytest.approx(answer.confidence)
    assert (np.asarray(data.store.load_image(0))[..., 0] == as_trained).all()


def test_several_readers_give_the_batch_that_one_does(data, monkeypatch):
    store, rows = open_data(data).store, np.array([7, 3, 3, 20, 0])
    alone = feature_readers.streaming_reader(store, torch.device("cpu"))(rows, torch.float32, False)
    monkeypatch.setattr(feature_readers, "_MAX_READ_THREADS", 3)
    monkeypatch.setattr(feature_readers, "_MIN_BYTES_PER_THREAD", 1)
    torch.testing.assert_close(
        feature_readers.streaming_reader(store, torch.device("cpu"))(rows, torch.float32, False), alone
    )
    for regions, count, (features, _) in zip(alone[0], alone[2], store.read(rows), strict=True):
        assert np.array_equal(regions[:count], features) and not regions[count:].any()


@pytest.mark.parametrize("method", ["rmlvqa", "glen"])
def test_vqa_cp_s_features_stay_on_a_card_of_24_gb(method):
    settings, words = resolve({"method": method}, 438_000), [str(number) for number in range(14_000)]
    model = VQAModel(Spec(settings, words, 2048), torch.ones(66, 2274))
    reserve = step_memory_bound(model, SimpleNamespace(counts=np.array([36]), width=2048))
    weights, context = sum(parameter.nbytes for parameter in model.parameters()), 0.5 * 2**30
    assert 2**31 < reserve < 24 * 2**30 - context - weights - 121_000 * 36 * 2048 * 2
