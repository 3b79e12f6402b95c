"""Methods and backbones in a user's own file, and the settings that each declares."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fastvqa import InputError, Predictor, evaluate, predict, train
from fastvqa.engine.plugins import checked_choices, resolve
from fastvqa.methods import METHODS, Baseline, Setting
from fastvqa.methods.rmlvqa import RMLVQA
from fastvqa.runs import migrations
from fastvqa.runs.folder import RunFolder
from fastvqa.utils.files import read_tensors
from tests.support import RELEASED_FOLDERS, tiny

RUBI, PLAIN_BACKBONE = "examples.rubi:RUBi", "tests.support.own_backbone:MeanOfEverything"
RELEASED = RELEASED_FOLDERS / "1"


class Sharp(Baseline):
    options = {"sharpness": Setting(5.0, "a factor on 100% of the logits", small=3.0)}
    defaults = {"lr": {"small": 0.03}, "clip": 2.0, "layers": 3}

    def combine(self, logits):
        return (self.settings.sharpness * logits["classifier"]).log_softmax(-1)


class Clashing(Baseline):
    options = {"lr": Setting(1.0, "a second learning rate")}


class Particular(Baseline):
    options = {"floor": Setting(0.0, "a lower bound"), "ceiling": Setting(1.0, "an upper bound")}

    @classmethod
    def superseded_settings(cls, base, overrides):
        return {"floor"} if "ceiling" in overrides else set()

    @classmethod
    def check_settings(cls, settings):
        if settings.floor > settings.ceiling:
            raise InputError("--floor is above --ceiling")


SHARP = f"{__name__}:Sharp"


@pytest.mark.parametrize("flags", [["--method", RUBI], ["--method", "glen", "--members", 2, "--member", RUBI]], ids=str)
def test_a_user_s_method_trains_and_is_imported_only_when_named(data, tmp_path, capsys, flags):
    run, named = tmp_path / "r", flags[-2:]
    figures = tiny.train(data, run, *flags, "--question-weight", 0.5, "--epochs", 12, "--lr", 0.03, "--width", 32)
    assert figures["splits"]["test"]["accuracy"] > 0.8
    assert json.loads((run / "run.json").read_text())["settings"]["question_weight"] == 0.5
    del sys.modules["examples.rubi"]
    for command in (
        lambda: evaluate.main([str(run)]),
        lambda: predict.main([str(run), "--question", "Which shape?"]),
        lambda: train.main(["--out", str(run), "--resume"]),
        lambda: Predictor(run),
    ):
        with pytest.raises(InputError, match=f"if you trust it, add {' '.join(named)}"):
            command()
    assert "examples.rubi" not in sys.modules
    assert tiny.printed_json(evaluate, capsys, run, *named, "--device", "cpu") == figures
    train.main(["--out", str(run), "--resume", *named])
    predictor = Predictor(run, **{named[0][2:]: RUBI})
    assert predictor.ask("Which shape?", features=np.ones((2, 8))).top
    assert predictor.trained.model.members[0].method.removes_prior  # so that no memory undoes it


def test_the_question_s_encoding_reaches_the_method(data, tmp_path):
    for weight in (0, 1):
        tiny.train(data, tmp_path / str(weight), "--method", RUBI, "--backbone", "pythia", "--question-weight", weight)
    blind = [
        read_tensors(tmp_path / name / "model.safetensors")[0]["model.member0.method.blind.0.weight"] for name in "01"
    ]
    assert blind[0].shape == (16, 32) and not torch.equal(*blind)
    with pytest.raises(InputError, match="needs the question's own encoding"):
        tiny.train(data, tmp_path / "r", "--method", RUBI, "--backbone", PLAIN_BACKBONE)


def test_a_method_s_own_combine_survives_factorising(data, tmp_path):
    probabilities = []
    for name, flags in (("dense", ["--no-factorise"]), ("factorised", ["--rank", 5])):
        tiny.train(data, tmp_path / name, "--method", "glen", "--member", SHARP, "--calibration", "none", *flags)
        probabilities.append(dict(Predictor(tmp_path / name, member=SHARP).ask("Which?", features=np.ones((2, 8))).top))
    assert probabilities[0] == pytest.approx(probabilities[1], abs=1e-4)


def test_defaults_come_from_the_preset_the_backbone_and_the_method():
    small, paper = (resolve({"method": SHARP, "backbone": "mcan"}, size) for size in (10, 10**6))
    assert (small.sharpness, small.lr, small.clip, small.layers) == (3, 0.03, 2, 3)
    assert (paper.sharpness, paper.lr, paper.clip, paper.width) == (5, 1e-4, 2, 512)
    assert resolve({"method": SHARP, "lr": 0.5}, 10).lr == 0.5 and not hasattr(resolve({"method": SHARP}, 10), "layers")
    assert resolve({"method": "GLEN", "member": "AdaVQA", "preset": "paper"}, 10).scale == 32


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"method": "baseline", "tau": 5}, "--tau applies only to --method rmlvqa. This run is baseline on updn"),
        ({"method": "glen", "tau": 5}, "--tau applies only to"),
        ({"method": "adavqa", "tau": 0.1}, "--tau applies only to"),
        ({"layers": 2}, "--layers applies only to .*mcan"),
        ({"pretrained_lr": 0.1}, "a pretrained --backbone"),
        ({"optimiser": "adamax", "weight_decay": 0.1}, "does not apply to --optimiser adamax"),
        ({"sharpness": 2}, "there is no setting 'sharpness'"),
        ({"method": SHARP, "sharpness": -1}, "--sharpness must be a number of at least 0"),
        ({"method": f"{__name__}:Clashing"}, "Clashing declares --lr"),
        ({"method": PLAIN_BACKBONE}, "must be a subclass of fastvqa.methods.Method"),
        ({"method": "glen", "member": "glen"}, "cannot be glen itself"),
        ({"method": "rubi"}, "there is no method 'rubi'"),
    ],
    ids=str,
)
def test_what_does_not_apply_is_refused(choices, message):
    with pytest.raises(InputError, match=message):
        resolve(choices, 10)


def test_a_method_that_is_listed_in_methods_trains_by_its_name(data, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "sharp", Sharp)
    assert tiny.train(data, tmp_path / "r", "--method", "sharp", "--sharpness", 2)["method"] == "sharp"


def test_help_lists_a_user_s_settings(capsys):
    with pytest.raises(SystemExit):
        train.main(["--method", SHARP, "--help"])
    assert "100% of the logits" in capsys.readouterr().out


def test_a_stored_run_keeps_the_value_from_before_a_setting_existed(monkeypatch):
    monkeypatch.setitem(RMLVQA.options, "smoothing", Setting(0.1, "new", small=0.2, earlier=0.0))
    assert RunFolder(RELEASED / "rmlvqa").read_config().settings.smoothing == 0 and resolve({}, 10).smoothing == 0.2


def test_every_setting_since_the_first_release_has_the_value_that_earlier_runs_had(tmp_path):
    """A new setting belongs in this table. If its default is not how stored runs behaved, it needs a migration."""
    earlier = {
        "init_from": "", "keep": "last", "adam_beta2": 0.999, "warmup_from": 0, "decay_at": (), "decay_by": 0.1,
        "kl_gradient": False, "rank_ratio": 0, "average": "probabilities", "classifier": "mlp", "loss": "ce",
        "fusion": False, "bias_classifier": "mlp", "clip_cosine_head": True, "raise_alpha": False, "joint_width": 0,
        "gru_width": 0, "attention_width": 0, "standardise": False, "word_bag": False, "question_dropout": 0,
        "feature_dropout": 0, "joint": "product", "hashed_dropout": False, "memory": False,
        "min_word_groups": 1, "text_encoder": "none", "folds": 0,
    }  # fmt: skip
    released, added = json.loads((RELEASED / "rmlvqa/run.json").read_text())["settings"], {}
    for method in ("baseline", "focal", "adavqa", "rmlvqa", "glen"):
        for backbone in ("updn", "pythia", "mcan"):
            settings = migrations.upgrade_settings(released | {"method": method, "backbone": backbone}, tmp_path)
            added |= {name: value for name, value in vars(settings).items() if name not in released}
    assert added == earlier


def test_a_released_run_that_was_given_an_unused_setting_resumes(tmp_path):
    run = shutil.copytree(RELEASED / "stopped", tmp_path / "r")
    manifest = json.loads((run / "run.json").read_text())
    manifest["given"]["gamma"] = manifest["settings"]["gamma"] = 3.0
    (run / "run.json").write_text(json.dumps(manifest))
    assert tiny.train(RELEASED / "data", run, "--resume", "--gamma", 3)["steps"] == 8


def test_resume_alone_names_the_stopped_run(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "stopped", tmp_path / "runs/glen")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="which stopped run to resume: --out runs/glen"):
        train.main(["--resume"])
    assert [path.name for path in Path("runs").iterdir()] == ["glen"]


def test_a_user_s_class_has_its_own_rules_for_combining_settings(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(f'method = "{__name__}:Particular"\nfloor = 2.0')
    with pytest.raises(InputError, match="--floor is above --ceiling"):
        resolve(checked_choices({}, config), 10)
    assert resolve(checked_choices({"ceiling": 0.5}, config), 10).floor == 0
