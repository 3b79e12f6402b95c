"""An exported model answers by itself, and gives away nothing of the machine that made it."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from fastvqa import InputError, Predictor, api, export, predict
from fastvqa.ingest.prepared import open_data
from tests.support import checkpoints, encoders, painted, python, tiny
from tests.support.backbones import OWN, save_backbone, shallow
from tests.support.stored import FORMATS, files_that_hold
from tests.support.vision_language import save_model


def answers(run, pictures, **options):
    paths = sorted(pictures.glob("test*"))
    return Predictor(run, "cpu").ask_many([painted.QUESTIONS[n % 2] for n in range(len(paths))], paths, **options)


@pytest.fixture(scope="module")
def exported(painted_run, tmp_path_factory):
    """It has been moved since."""
    before, folder = tiny.snapshot(painted_run), tmp_path_factory.mktemp("exported")
    export.main([str(painted_run), "--out", str(folder / "first")])
    assert tiny.snapshot(painted_run) == before
    return (folder / "first").rename(folder / "moved")


def test_it_gives_the_run_s_answers_and_abstentions(exported, painted_run, painted_source):
    risk = Predictor(exported).trained.fitted.risk.lowest_risk
    found, wanted = (answers(run, painted_source / "images", risk=risk) for run in (exported, painted_run))
    assert found == wanted and not all(answer.abstained for answer in found)


def test_it_holds_no_checkpoint_picture_or_path(exported, painted_run, tmp_path_factory):
    names = {str(path.relative_to(exported)) for path in exported.rglob("*") if path.is_file()}
    own = {"README.md", "run.json", "metrics.json", "vocabulary.json", "model.safetensors"}
    assert names == own | {"encoder/config.json", "encoder/model.safetensors"}
    private = tmp_path_factory.getbasetemp(), "train0.png"
    assert not files_that_hold(exported, *private) and "run.json" in files_that_hold(painted_run, *private)
    assert files_that_hold(exported, *painted.QUESTIONS) == ["model.safetensors"]  # common wordings, to suggest
    assert len({path.stat().st_mode for path in exported.rglob("*") if path.is_file()}) == 1


def test_the_card_has_the_hub_s_format_and_the_run_s_figures(exported, painted_run):
    card, metrics = ModelCard.load(exported / "README.md"), json.loads((painted_run / "metrics.json").read_text())
    results = {(result.dataset_split, result.metric_type): result.metric_value for result in card.data.eval_results}
    assert results == {("test", name): round(metrics["splits"]["test"][name], 4) for name in ("accuracy", "ece")}
    assert card.data.pipeline_tag == "visual-question-answering" and card.data.base_model is None
    assert f"The lowest rate that can be guaranteed is {100 * metrics['risk']['lowest']:g}%" in card.text
    assert ("retrieval head" in card.text) == bool(metrics["memory_weight"])


def test_users_text_stays_text_in_the_card(source, tmp_path):
    data = api.prepare(source, no_images=True, out=tmp_path / "<img src=x>: [a](b) #").path
    tiny.train(data, tmp_path / "r")
    card = ModelCard.load(api.export(tmp_path / "r", out=tmp_path / "<b>") / "README.md")
    assert card.data.eval_results[0].dataset_name == data.name and card.data.model_name == "<b>"
    assert r"\<img src=x>: [a]\(b)" in card.text and r"# \<b>" in card.text


@pytest.mark.parametrize("name", [*encoders.TUNED, "swiglu", "resnet", "blip"])
def test_only_an_export_opens_once_the_encoder_is_gone(name, source, pictures, tmp_path):
    encoders.save(name, tmp_path / "tower")
    data = api.prepare(source, images=pictures, encoder=tmp_path / "tower", out=tmp_path / "data").path
    tiny.train(data, run := tmp_path / "r", "--method", "baseline")
    wanted, out = answers(run, pictures), api.export(run, out=tmp_path / "e")
    assert not files_that_hold(out, "text_model.", tmp_path)
    shutil.rmtree(tmp_path / "tower")
    with pytest.raises(InputError, match=r"encoder cannot be had: .*tower.* `python -m fastvqa\.export RUN"):
        Predictor(run)
    assert len(api.predict(run, split="test", out=tmp_path / "a.csv")) == 27  # which takes no encoder
    features = next(open_data(data).store.read([0]))[0]
    assert Predictor(run, load_encoder=False).ask("Which shape?", features=features).answer
    shutil.rmtree(data)
    assert answers(out, pictures) == wanted


def test_a_damaged_tower_is_refused_as_the_model_opens(exported, tmp_path):
    weights = shutil.copytree(exported, tmp_path / "e") / "encoder/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match="Copy the whole exported folder again"):
        Predictor(tmp_path / "e")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "vilt", "siglip", "idefics3"])
def test_a_pretrained_backbone_leaves_its_folder_behind(name, picture_data, pictures, tmp_path):
    """Its folder is named as a model of the hub is, and from another working directory than the export's."""
    model = (save_backbone if name in ("bert", "vilt") else save_model)(name, tmp_path / "secret/model")
    with chdir(tmp_path):
        tiny.train(picture_data, tmp_path / "r", *shallow("secret/model"), "--epochs", 1)
    wanted, out = answers(tmp_path / "r", pictures), api.export(tmp_path / "r", out=tmp_path / "e")
    shutil.rmtree(model)
    assert not files_that_hold(out, "secret", tmp_path.parent) and (out / "encoder").exists() == (name == "bert")
    assert answers(out, pictures) == wanted


def test_a_tokenizer_s_folder_is_left_out(picture_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    choices = checkpoints.write("vilbert", Path("secret"))
    api.train(picture_data, "r", epochs=1, device="cpu", **choices)
    assert not files_that_hold(api.export("r", out="e"), "secret", tmp_path.parent)


def test_a_backbone_from_the_hub_keeps_its_name(data, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/models--someone--model", "0" * 40
    save_backbone("bert", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tiny.train(data, tmp_path / "r", *shallow("someone/model"), "--epochs", 1)
    assert "the backbone someone/model." in (api.export(tmp_path / "r", out=tmp_path / "e") / "README.md").read_text()


def test_the_card_tells_the_data_of_training_from_that_of_calibration(run, data, source, tmp_path):
    new = api.prepare(split={"val": source / "test.csv"}, features=data, out=tmp_path / "clinic")
    api.calibrate(run, data=new, out=tmp_path / "r")
    own, calibrated = (
        (api.export(folder, out=tmp_path / f"e{n}") / "README.md").read_text()
        for n, folder in enumerate((run, tmp_path / "r"))
    )
    assert f"Data: {data.name}." in calibrated and "fitted anew on clinic" in calibrated
    assert "fitted anew" not in own and "features of width 8" in own and "from whose weights" not in own


def test_paths_among_the_settings_are_left_out(data, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.txt").write_text("colour " + "1 " * 8)
    tiny.train(data, tmp_path / "r", "--init-from", run, "--width", 32, "--word-vectors", "secret.txt")
    assert not files_that_hold(api.export("r", out="e"), "secret", tmp_path.parent)
    assert "the run from whose weights it started" in (tmp_path / "e/README.md").read_text()


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["rmlvqa", "glen"])
def test_a_stored_run_is_exported_with_its_figures(folder, name, tmp_path):
    out = api.export(folder / name, out=tmp_path / "e")
    found, wanted = (api.evaluate(run, data=folder / "data", device="cpu").metrics for run in (out, folder / name))
    if int(folder.name) < 3:  # which counted no overlap, and an export has no fingerprints by which to count it
        wanted["splits"] = {name: split | {"related_to_training": None} for name, split in wanted["splits"].items()}
    assert found == wanted


def test_it_scores_new_data_that_is_prepared_for_it(exported, painted_run, painted_source, tmp_path):
    new = {"split": {"test": painted_source / "test.csv"}, "images": painted_source / "images"}
    data = api.prepare(**new, encoder=exported, out=tmp_path / "data").path
    found, wanted = (api.evaluate(run, data=data).metrics["splits"]["test"] for run in (exported, painted_run))
    assert found == wanted | {"related_to_training": None}  # an export has no fingerprints of its training data


def test_what_needs_the_training_data_is_refused(exported, painted_data, tmp_path):
    before = tiny.snapshot(exported)
    for job in (
        lambda: api.calibrate(exported, data=painted_data, out=tmp_path / "new"),
        lambda: api.train(painted_data, tmp_path / "new", init_from=str(exported)),
        lambda: api.train(painted_data, exported, resume=True, epochs=99),
        lambda: api.export(exported, out=tmp_path / "new"),
        lambda: api.calibrate(exported, out=tmp_path / "new"),
    ):
        with pytest.raises(InputError, match="is an exported model"):
            job()
    with pytest.raises(InputError, match="name prepared data with --data"):
        api.evaluate(exported)
    assert not list(tmp_path.iterdir()) and tiny.snapshot(exported) == before


def test_bad_requests_leave_nothing(run, data, tmp_path):
    shutil.copytree(run, tmp_path / "seeds/seed-3")
    tiny.train(data, tmp_path / "own", "--backbone", OWN)
    for source, out, message in (
        (run, tmp_path / "seeds", "already exists"),
        (tmp_path / "seeds", tmp_path / "e", "export one of them, such as .*seed-3"),
        (FORMATS[-1] / "stopped", tmp_path / "e", "is not finished"),
        (data, tmp_path / "e", "is not a run folder"),
        (tmp_path / "own", tmp_path / "e", "if you trust it, add --backbone"),
    ):
        with pytest.raises(InputError, match=message):
            api.export(source, out=out)
    assert {path.name for path in tmp_path.iterdir()} == {"seeds", "own"}
    assert (
        f'backbone="{OWN}"'
        in (api.export(tmp_path / "own", out=tmp_path / "e", backbone=OWN) / "README.md").read_text()
    )


@pytest.mark.slow
def test_it_answers_with_no_hub_and_no_cache(exported, painted_source, tmp_path, capsys):
    flags = exported, "--image", painted_source / "images/test0.png", "--question", painted.QUESTIONS[0]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HOME": str(tmp_path)}
    done = python("-X", "importtime", "-m", "fastvqa.predict", *flags, "--json", cwd=tmp_path, **offline)
    assert json.loads(done.stdout) == tiny.printed_json(predict, capsys, *flags)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported and imported.isdisjoint({"huggingface_hub", "transformers"})
