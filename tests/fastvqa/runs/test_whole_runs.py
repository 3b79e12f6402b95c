"""A run is whole or untouched, and never goes on with other weights or other data than its own."""

import csv
import io
import json
import os
import shutil
import signal
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers as tf

from fastvqa import InputError, Predictor, api, evaluate
from fastvqa.engine import loop
from fastvqa.engine.plugins import resolve
from fastvqa.methods import Baseline
from fastvqa.models.zoo import output_cache
from fastvqa.runs import finishing, more_epochs
from fastvqa.runs.folder import RunFolder
from fastvqa.utils.errors import Stopped
from fastvqa.utils.files import read_tensors
from tests.support import python, tiny
from tests.support.backbones import save_backbone
from tests.support.tasks import QUICK, prepared
from tests.support.vision_language import save_model

FAST = {"epochs": 1, "batch_size": 16, "precision": "fp32", "device": "cpu"}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Its charts would take most of the time."""
    monkeypatch.setattr(finishing, "write_report", lambda path, *_: path.touch())


@pytest.fixture
def own_run(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def weights(run):
    return read_tensors(run / "model.safetensors")[0]


def stop_after_a_step(train):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(loop.tqdm, "update", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        train()


def reinitialise(folder):
    torch.manual_seed(1)
    tf.AutoModel.from_config(tf.AutoConfig.from_pretrained(folder)).save_pretrained(folder)


def flip_a_bit(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 64
    path.write_bytes(content)


@pytest.mark.parametrize("part", [{"freeze": True}, {"lora": 2}], ids=str)
def test_resuming_refuses_frozen_weights_that_changed(data, tmp_path, part):
    backbone = save_backbone("bert", tmp_path / "bert")
    stop_after_a_step(lambda: api.train(data, tmp_path / "r", backbone=backbone, width=8, layers=1, **part, **FAST))
    shutil.copytree(tmp_path / "r", tmp_path / "copy")
    assert api.train(out=tmp_path / "copy", resume=True).metrics["steps"] == 4
    reinitialise(backbone)
    with pytest.raises(InputError, match=r"the frozen weights of .*bert have changed"):
        api.train(out=tmp_path / "r", resume=True)


def test_other_data_at_the_run_s_path_is_refused(source, tmp_path):
    features = "--features", source / "features"
    tiny.prepare(source, *features, "--out", tmp_path / "data")
    api.train(tmp_path / "data", tmp_path / "r", **FAST)
    shutil.rmtree(tmp_path / "data")
    splits = "--split", "train", source / "test.csv", "--split", "val", source / "train.csv"
    tiny.prepare(*splits, *features, "--out", tmp_path / "data")
    for job in (api.evaluate, lambda run: api.calibrate(run, out=tmp_path / "new")):
        with pytest.raises(InputError, match=r"the data in .*data has changed"):
            job(tmp_path / "r")


@pytest.mark.slow
def test_a_killed_calibration_leaves_no_run(run, data, tmp_path):
    script = (
        "import os, sys; from fastvqa import api; from fastvqa.runs import finishing\n"
        "finishing.write_report = lambda *_: os.kill(os.getpid(), 9)\n"
        "api.calibrate(sys.argv[1], data=sys.argv[2], split='test', out=sys.argv[3])"
    )
    assert python("-c", script, run, data, tmp_path / "new", check=False).returncode == -9
    assert not (tmp_path / "new").exists()
    assert api.calibrate(run, data=data, split="test", out=tmp_path / "new")["splits"]["test"]["fitted"]
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize("damaged", ["run/checkpoint.safetensors", "data/features.f16"])
def test_more_epochs_that_cannot_start_leave_the_run_as_it_was(own_run, data, tmp_path, damaged):
    own_data = shutil.copytree(data, tmp_path / "data")
    flip_a_bit(tmp_path / damaged, at=(tmp_path / damaged).stat().st_size // 2)
    before = tiny.snapshot(own_run)
    with pytest.raises(InputError, match="is damaged"):
        api.train(own_data, own_run, resume=True, epochs=21)
    assert tiny.snapshot(own_run) == before


def test_more_epochs_that_are_stopped_leave_the_run_usable_and_go_on(own_run, tmp_path, monkeypatch):
    unbroken, before = shutil.copytree(own_run, tmp_path / "unbroken"), tiny.snapshot(own_run)
    api.train(out=unbroken, resume=True, epochs=22)
    stop_after_a_step(lambda: api.train(out=own_run, resume=True, epochs=22))
    assert before.items() <= tiny.snapshot(own_run).items()

    def copy_half(paths, into):
        paths = list(paths)
        copy(paths[: 6 if into == own_run else None], into)
        if into == own_run:
            raise SystemExit

    copy = more_epochs._copy
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(more_epochs, "_copy", copy_half)
        api.train(out=own_run, resume=True)
    assert api.train(out=own_run, resume=True).metrics["steps"] == 88
    torch.testing.assert_close(weights(own_run), weights(unbroken), rtol=0, atol=0)
    assert {path.name for path in own_run.iterdir()} == {path.name for path in unbroken.iterdir()}
    assert (own_run / "epochs-20/model.safetensors").read_bytes() == before[own_run / "model.safetensors"]


def as_format_3(run):
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"format": 3}))


@pytest.mark.parametrize("old_format", [False, True])
@pytest.mark.parametrize("keeps_its_earlier_model", [False, True])
def test_a_users_longer_run_is_not_taken_for_more_epochs(own_run, tmp_path, old_format, keeps_its_earlier_model):
    mine = shutil.copytree(own_run, tmp_path / "mine")
    api.train(out=mine, resume=True, epochs=21)
    if not keeps_its_earlier_model:
        shutil.rmtree(mine / "epochs-20")
    if old_format:
        as_format_3(mine)
    mine.rename(own_run / "more-epochs")
    before = tiny.snapshot(own_run)
    assert not RunFolder(own_run).is_stopped
    api.train(out=own_run, resume=True)
    with pytest.raises(InputError, match="more-epochs, which is taken"):
        api.train(out=own_run, resume=True, epochs=22)
    assert tiny.snapshot(own_run) == before


@pytest.mark.parametrize(("old_format", "has_notes"), [(False, False), (True, True), (True, False)])
def test_stopped_epochs_without_a_marker_go_on_only_as_format_3_left_them(own_run, old_format, has_notes):
    stop_after_a_step(lambda: api.train(out=own_run, resume=True, epochs=22))
    assert RunFolder(own_run).is_stopped
    extension = RunFolder(own_run).extension
    extension.extension_marker.unlink()
    if old_format:
        as_format_3(extension.path)
    if has_notes:
        (extension.path / "notes.txt").write_text("mine")
    is_ours = old_format and not has_notes
    assert RunFolder(own_run).is_stopped == is_ours
    if is_ours:
        stop_after_a_step(lambda: api.train(out=own_run, resume=True))  # which rewrites it in today's format
    assert api.train(out=own_run, resume=True).metrics["steps"] == (88 if is_ours else 80)
    assert extension.path.exists() != is_ours


def test_a_lost_model_is_rebuilt_from_the_checkpoint(own_run, run):
    (own_run / "model.safetensors").unlink()
    api.train(out=own_run, resume=True)
    torch.testing.assert_close(weights(own_run), weights(run), rtol=0, atol=0)
    for name in ("model", "checkpoint"):
        (own_run / f"{name}.safetensors").unlink()
    with pytest.raises(InputError, match=r"model\.safetensors is missing, and there is no checkpoint"):
        api.train(out=own_run, resume=True)


def test_a_faulty_cache_of_frozen_outputs_is_computed_again(picture_data, tmp_path, monkeypatch):
    folder = save_model("siglip", tmp_path / "m")
    expected = api.train(picture_data, tmp_path / "r", backbone=folder, freeze=True, method="baseline", **FAST).metrics
    (file,) = output_cache.cache_folder().iterdir()

    def assert_as_before():
        found = api.evaluate(tmp_path / "r", device="cpu").metrics["splits"]["test"]
        assert found["mean_confidence"] == pytest.approx(expected["splits"]["test"]["mean_confidence"], abs=1e-5)

    with closing(sqlite3.connect(file)) as table:
        values = [value for (value,) in table.execute("SELECT value FROM outputs")]
    content = file.read_bytes()
    for value in values:
        flip_a_bit(file, at=content.index(value) + 3)
    assert_as_before()
    file.write_bytes(content[: len(content) // 2])
    assert_as_before()
    monkeypatch.setenv("FASTVQA_CACHE", str(tmp_path / "r/run.json/not-a-folder"))
    assert_as_before()


def test_seeds_with_another_history_source_or_frozen_backbone_have_rows_of_their_own(data, run, tmp_path):
    def rows(*runs):
        return [row.seeds for row in api.evaluate(*(tmp_path / name for name in runs), split="test").rows]

    def train(name, seed, **settings):
        api.train(data, tmp_path / name, seed=seed, resume=True, **FAST | settings)

    train("straight", 1, epochs=2), train("same", 3, epochs=2), train("longer", 2), train("longer", 2, epochs=2)
    assert rows("straight", "same", "longer") == [[1, 3], [2]]

    source = shutil.copytree(run, tmp_path / "source")
    train("first", 1, init_from=source)
    api.train(out=source, resume=True, epochs=21)
    train("second", 2, init_from=source), train("third", 3, init_from=source)
    assert rows("first", "second", "third") == [[1], [2, 3]]

    frozen = {"backbone": save_backbone("bert", tmp_path / "bert"), "freeze": True, "width": 8, "layers": 1}
    train("a", 1, **frozen), train("b", 2, **frozen), reinitialise(frozen["backbone"]), train("c", 3, **frozen)
    assert rows("a", "b", "c") == [[1, 2], [3]]


class Patient(Baseline):
    defaults = {"epochs": 40, "batch_size": 16}


class Other(Baseline):
    pass


def test_a_method_s_defaults_override_those_for_the_data_s_size():
    settings = resolve({"method": f"{__name__}:Patient"}, 4000)
    assert (settings.epochs, settings.batch_size, resolve({}, 4000).batch_size) == (40, 16, 128)


def test_members_that_are_frozen_keep_their_own_backbones(data, tmp_path):
    model = {"backbone": save_backbone("bert", tmp_path / "bert"), "width": 8, "layers": 1, "pretrained_lr": 0.01}
    api.train(data, tmp_path / "glen", method="glen", members=2, **model, **FAST)
    api.train(data, tmp_path / "frozen", init_from=tmp_path / "glen", freeze=True, **FAST)
    before, after = (
        [member.backbone.model.state_dict() for member in Predictor(tmp_path / name, "cpu").trained.model.members]
        for name in ("glen", "frozen")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert not all(torch.equal(before[0][name], before[1][name]) for name in before[0])


def test_choices_override_what_the_source_had(run, data, tmp_path):
    def alpha(name, **settings):
        api.train(data, tmp_path / name, init_from=run, **settings, **FAST)
        return Predictor(tmp_path / name, "cpu").trained.model.members[0].method.alpha.item()

    assert alpha("a", alpha=0.3) == pytest.approx(0.3) and alpha("b", raise_alpha=False) == 0.5
    with pytest.raises(OSError, match="absent"):
        alpha("c", word_vectors=tmp_path / "absent.txt")
    assert not (tmp_path / "c").exists()


def test_another_alpha_works_on_data_that_has_moved(data, tmp_path):
    api.train(shutil.copytree(data, tmp_path / "data"), tmp_path / "r", **FAST)
    before = api.evaluate(tmp_path / "r", alpha=0.2).metrics["splits"]
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert api.evaluate(tmp_path / "r", alpha=0.2, data=moved).metrics["splits"] == before


def test_runs_of_two_own_methods_share_a_table(data, tmp_path, capsys):
    methods = [f"{__name__}:{name}" for name in ("Patient", "Other")]
    for name, method in zip("ab", methods, strict=True):
        api.train(data, tmp_path / name, method=method, **FAST)
    evaluate.main([str(tmp_path / "a"), str(tmp_path / "b"), "--method", methods[0], "--method", methods[1]])
    printed = " ".join(capsys.readouterr().out.split())
    assert all(f"test {method} 1" in printed for method in methods)
    assert [row.label for row in api.evaluate(tmp_path / "a", tmp_path / "b", method=methods).rows[:2]] == methods


def test_features_are_standardised_before_they_are_rounded(tmp_path):
    random, splits, features = np.random.default_rng(0), {}, {}
    for name, size in {"train": 300, "test": 200}.items():
        truth = random.random(size) < 0.5
        regions = 1000 + random.normal(size=(size, 1, 8)) / 2 + (truth[:, None, None] - 0.5)
        features |= {f"{name}{row}": regions[row] for row in range(size)}
        splits[name] = [("Is it broken?", "yes" if label else "no", f"{name}{row}") for row, label in enumerate(truth)]
    data = prepared(tmp_path, splits, features)
    metrics = api.train(data, tmp_path / "r", method="baseline", epochs=6, **QUICK | {"precision": "bf16"}).metrics
    assert metrics["splits"]["test"]["accuracy"] > 0.95


def test_an_answer_type_is_no_formula_in_a_table(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    (folder / "test.csv").write_text((folder / "test.csv").read_text().replace("shape,shape", "shape,x;=3+3"))
    api.train(api.prepare(folder, features=folder / "features", out=tmp_path / "data"), tmp_path / "r", **FAST)
    table = api.evaluate(tmp_path / "r").table("csv")
    assert '"by_answer_type/x;=3+3"' in table and "by_answer_type/x;=3+3" in next(csv.reader(io.StringIO(table)))


@pytest.mark.slow
def test_many_answers_in_many_types_take_under_two_gigabytes(tmp_path):
    """The model is narrow, since at the default width its weights and their moments alone take a gigabyte."""
    rows = [
        {"question": f"what is {n}?", "answers": [f"a{n} {k}" for k in range(99 + n % 2)], "question_type": f"t{n}"}
        for n in range(500)
    ]
    for name, part in {"train": rows, "val": rows[:40]}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps([row | {"question": name + row["question"]} for row in part]))
    api.prepare(tmp_path, no_images=True, out=tmp_path / "data")
    script = (
        "import sys; from fastvqa import api\n"
        "api.train(sys.argv[1], sys.argv[2], epochs=1, width=64, device='cpu')\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"  # ru_maxrss would count pytest's own
    )
    done = python("-c", script, tmp_path / "data", tmp_path / "r")
    assert "49,750 different answers" in done.stderr and int(done.stdout) * 1024 < 2e9
