import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastvqa import InputError, Predictor, evaluate, predict, train
from fastvqa.data import feature_readers
from fastvqa.data.synthetic import synthetic_data
from fastvqa.engine.plugins import read_config, resolve
from fastvqa.ingest.prepared import open_data
from fastvqa.utils.files import read_tensors
from tests.support import ROOT, python, tiny


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def weights(run):
    return read_tensors(run / "model.safetensors")[0]


@pytest.mark.slow
def test_the_first_command(tmp_path):
    done = python("-m", "fastvqa.train", "--method", "rmlvqa", "--epochs", 1, "--device", "cpu", cwd=tmp_path)
    assert "back end cpu" in " ".join(done.stdout.split()) and "synthetic" in done.stdout and "samples/s" in done.stderr
    assert list(metrics_of(tmp_path / "runs/rmlvqa")["splits"]) == ["val", "test_id", "test_ood", "test_balanced"]
    assert "synthetic" in (tmp_path / "runs/rmlvqa/report.html").read_text()
    failed = python("-m", "fastvqa.train", "--data", "nowhere", cwd=tmp_path, check=False)
    assert failed.returncode == 1 and re.fullmatch(r"error: nowhere is not prepared data.*\n", failed.stderr)
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["rmlvqa"]


def test_the_synthetic_task_punishes_guessing_from_the_wording():
    data = synthetic_data()
    guess = {"what colour": "red", "what material": "wood", "what pattern": "plain", "how many": "2", "is the": "yes"}
    share = {name: np.mean([q.answers[0] == guess[q.type] for q in data.split(name)]) for name in data.sizes}
    assert share["test_id"] > 0.6 and share["test_ood"] < 0.08 and 0.2 < share["test_balanced"] < 0.3
    assert {q.image for q in data.split("train")}.isdisjoint(q.image for q in data.split("test_id"))


def test_a_run_learns_and_evaluate_repeats_its_figures(run, capsys):
    figures = metrics_of(run)
    assert figures["splits"]["test"]["accuracy"] > 0.9 and figures["steps"] == 80
    assert [split["fitted"] for split in figures["splits"].values()] == [True, False]
    assert tiny.printed_json(evaluate, capsys, run, "--device", "cpu") == figures
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 21))


@pytest.mark.parametrize(
    "flags",
    [
        "--method baseline --calibration selector --batches grouped",
        "--method focal --calibration vector --precision bf16",
        "--method adavqa --calibration none --precision fp16 --epochs 4",
        "--method rmlvqa --no-bias-head --accumulate 3",
        "--method glen --members 2 --rank 3",
        "--method glen --member rmlvqa --weighting kl --calibration selector --rank 4",
        "--method glen --weighting none --no-factorise",
    ],
)
def test_every_method_trains_and_takes_every_prior(data, tmp_path, capsys, flags):
    figures = tiny.train(data, tmp_path / "r", *flags.split())
    assert figures["skipped_steps"] < figures["steps"] and set(figures["splits"]["test"]["phi"]) == {"1", "10", "100"}
    assert (figures.get("rank") is not None) == ("--rank" in flags)  # so few answers stay dense by default
    assert ("over rank" in (tmp_path / "r/report.html").read_text()) == bool(figures.get("rank"))
    for prior in ("uniform", "estimate"):
        corrected = tiny.printed_json(evaluate, capsys, tmp_path / "r", "--prior", prior)
        assert corrected["transductive"] == (prior == "estimate")
        assert corrected["splits"]["test"]["ece"] != figures["splits"]["test"]["ece"]


def test_glen_predicts_through_the_fused_ensemble(data, tmp_path):
    tiny.train(data, tmp_path / "r", "--method", "glen", "--rank", 4)
    predictor = Predictor(tmp_path / "r", "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        predictor.ask("Which shape?", features=np.ones((2, 8)))
    assert "fastvqa_cpu::small_softmax" in {event.name for event in profile.events()}


def test_the_test_split_has_no_influence(source, data, tmp_path):
    other = shutil.copytree(source, tmp_path / "source")
    (other / "test.csv").write_text("image,question,answer\ntest0,Something new here?,purple\n")
    tiny.prepare(other, "--features", other / "features", "--out", tmp_path / "d")
    for folder, out in ((data, "a"), (tmp_path / "d", "b")):
        figures = tiny.train(folder, tmp_path / out, "--method", "glen", "--calibration", "vector")
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)
    assert figures["splits"]["test"]["accuracy"] == 0  # an answer outside the vocabulary counts as wrong


def test_streaming_gives_what_memory_gives(data, tmp_path, monkeypatch):
    tiny.train(data, tmp_path / "a")
    monkeypatch.setattr(feature_readers, "_MAX_RESIDENT_CPU_BYTES", 0)
    tiny.train(data, tmp_path / "b")
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)


def test_the_batch_size_does_not_change_the_figures(run, tmp_path, capsys):
    manifest = shutil.copytree(run, tmp_path / "r") / "run.json"
    manifest.write_text(manifest.read_text().replace('"batch_size": 16', '"batch_size": 3'))
    found, wanted = (
        tiny.printed_json(evaluate, capsys, tmp_path / "r")["splits"]["test"],
        metrics_of(run)["splits"]["test"],
    )
    assert [found[name] for name in ("accuracy", "ece")] == pytest.approx(
        [wanted[name] for name in ("accuracy", "ece")], abs=1e-5
    )


def test_without_val_images_are_held_out_and_the_question_alone_is_enough(source, tmp_path):
    tiny.prepare("--split", "train", source / "train.csv", "--no-images", "--out", tmp_path / "d")
    assert tiny.train(tmp_path / "d", tmp_path / "r", "--epochs", 10, "--lr", 0.02)["splits"]["val"]["fitted"]
    kept, val = open_data(tmp_path / "d").train_and_val(0.1)
    assert {q.image for q in kept}.isdisjoint(q.image for q in val)
    assert Predictor(tmp_path / "r").ask("which SHAPE").answer in tiny.SHAPES


def test_other_data_is_read_with_the_run_s_own_vocabulary(run, source, tmp_path, capsys):
    header, *rows = (source / "test.csv").read_text().splitlines()
    (tmp_path / "t.csv").write_text("\n".join([header, *reversed(rows)]))
    flags = "--split", "other", tmp_path / "t.csv", "--features", source / "features"
    tiny.prepare(*flags, "--out", tmp_path / "same")
    found = tiny.printed_json(evaluate, capsys, run, "--data", tmp_path / "same")["splits"]
    assert found["other"]["accuracy"] == metrics_of(run)["splits"]["test"]["accuracy"]
    tiny.prepare(*flags, "--features-name", "grid", "--out", tmp_path / "grid")
    with pytest.raises(InputError, match="from imported features, and grid has them from grid"):
        evaluate.main([str(run), "--data", str(tmp_path / "grid")])


def test_several_runs_share_a_table(run, tmp_path, capsys):
    other = shutil.copytree(run, tmp_path / "[bold]other")
    evaluate.main([str(run), str(other), "--mixture", "test", "val"])
    lines = capsys.readouterr().out.splitlines()
    mixed = [line for line in lines if line.startswith("90% test + 10% val")]
    assert ["[bold]other" in line for line in mixed] == [False, True] * 2  # in the tables of accuracy and confidence


@pytest.mark.parametrize(("layout", "key"), [("vqa", "question_id"), ("vizwiz", "image")])
def test_a_submission_scores_as_the_run_did(run, source, tmp_path, capsys, layout, key):
    arguments = [str(run), "--split", "test", "--out", str(tmp_path / "s.json"), "--format", layout]
    predict.main(arguments + ["--confidence"] * (layout == "vqa"))
    first = json.loads((tmp_path / "s.json").read_text())[0]
    assert first[key] == ("test0" if layout == "vizwiz" else "test0-colour")
    assert list(first)[2:] == (["confidence", "familiar", "note", "suggestion"] if layout == "vqa" else [])
    if layout == "vqa":
        found = tiny.printed_json(
            evaluate, capsys, "--predictions", tmp_path / "s.json", "--annotations", source / "test.csv"
        )
        assert found.items() <= metrics_of(run)["splits"]["test"].items()
    with pytest.raises(InputError, match="already exists"):
        predict.main(arguments)


def test_one_question_gets_the_answer_and_confidence_of_its_split(picture_data, pictures, tmp_path, capsys):
    tiny.train(picture_data, tmp_path / "r")
    predict.main([str(tmp_path / "r"), "--split", "test", "--out", str(tmp_path / "s.json"), "--confidence"])
    wanted = json.loads((tmp_path / "s.json").read_text())[0]
    asked = tmp_path / "r", "--image", pictures / "test0.png", "--question", "What colour is it?"
    found = tiny.printed_json(predict, capsys, *asked)
    assert (found["answer"], found["confidence"]) == (wanted["answer"], pytest.approx(wanted["confidence"], abs=1e-4))
    assert len(found["top"]) == 5 and not found["abstained"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": "a.jpg"}, "trained on imported features.*give --features"),
        ({}, "either --image or --features"),
        ({"features": np.ones((2, 9))}, "width 9, where 8 is expected"),
        ({"features": np.full((2, 8), np.nan)}, "NaN"),
        ({"risk": 5}, "a fraction from 0 to 1"),
    ],
)
def test_a_question_that_cannot_be_answered(run, arguments, message):
    with pytest.raises(InputError, match=message):
        Predictor(run).ask("Why?", **arguments)


def test_users_text_stays_text(tmp_path, capsys):
    text = "<script>alert(1)</script> $x^$ \x1b[2J [red]"
    rows = [
        {"question": text, "answer": f"{text}{i}", "question_type": text, "answer_type": text[: 40 + i % 2]}
        for i in range(20)
    ]
    tiny.prepare(tiny.write_csv(tmp_path / "q.csv", rows), "--no-images", "--out", tmp_path / "d")
    tiny.train(tmp_path / "d", tmp_path / "r")
    page = (tmp_path / "r/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page and not re.search(r'(src|href)="(?!data:)', page)
    evaluate.main([str(tmp_path / "r")])
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and "\\x1b[2j [red]" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 0", "--epochs must be a whole number from 1"),
        ("--lr nan", "--lr must be a number"),
        ("--rank 3", "--rank applies only to --method glen"),
        ("--method glen --members 2 --radii 0.1", "one value for each of the 2 members"),
        ("--method glen --rank 99", "above the last layer's full rank of 5"),
        ("--min-answer-count 99", "needs two different answers"),
        ("--lora 4", "--lora applies only to .*--backbone <lxmert model>"),
        ("--device cuda:63", "needs GPU 63"),
        ("--optimiser apex-lamb", "the `apex` on PyPI is another project"),
        ("--backbone no.such:Class", "cannot be imported"),
    ],
)
def test_bad_settings_are_named_and_leave_nothing(data, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        tiny.train(data, tmp_path / "r", *flags.split())
    assert not (tmp_path / "r").exists()


def test_flags_override_the_config_which_overrides_the_preset(data, tmp_path):
    (tmp_path / "c.toml").write_text('method = "glen"\nradii = [0.5, 1]\nword-width = 99\n')
    tiny.train(data, tmp_path / "r", "--config", tmp_path / "c.toml")
    settings = json.loads((tmp_path / "r/run.json").read_text())["settings"]
    assert [settings[name] for name in ("members", "word_width", "preset")] == [2, 8, "small"]
    assert resolve({}, 100_000).width == 1024
    (tmp_path / "c.toml").write_text("epoch = 3")
    with pytest.raises(InputError, match=r"c.toml: there is no setting 'epoch'; did you mean 'epochs'"):
        train.main(["--config", str(tmp_path / "c.toml")])


def test_word_vectors_are_read(data, tmp_path):
    (tmp_path / "glove.txt").write_text("shape shifter" + " 9" * 8 + "\nshape" + " 0.5" * 8 + "\n")
    tiny.train(data, tmp_path / "r", "--word-vectors", tmp_path / "glove.txt", "--lr", 0)
    assert (weights(tmp_path / "r")["model.member0.backbone.question.embedding.weight"] == 0.5).all(1).sum() == 1


def test_the_papers_configs_resolve(monkeypatch):
    def config_by_name(name):  # so that no hub is needed
        kind = next((kind for kind in ("lxmert", "visual_bert", "vilt") if kind.replace("_", "") in name), "bert")
        return transformers.AutoConfig.for_model(kind)

    monkeypatch.setattr("fastvqa.utils.hub.load_config", config_by_name)
    found = [resolve(read_config(path), 0) for path in ROOT.glob("configs/*/*.toml")]
    assert len(set(map(repr, found))) == len(found) > 10 and {settings.preset for settings in found} == {"paper"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "shown", "unneeded"),
    [
        (["fastvqa"], "python -m fastvqa.predict\n    Answers one question", ["torch"]),
        (["fastvqa.train", "--help"], "--method", ["torch._dynamo", "scipy.sparse", "transformers", "fastvqa.api"]),
        (
            ["fastvqa.predict", "--help"],
            "--question",
            ["torch._dynamo", "transformers", "fastvqa.runs.training", "h5py"],
        ),
    ],
)
def test_a_command_imports_only_what_it_needs(command, shown, unneeded):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", *command], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert shown in done.stdout and "fastvqa" in imported and imported.isdisjoint(unneeded)
