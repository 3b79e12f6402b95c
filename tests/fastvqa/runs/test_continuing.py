"""More epochs for a finished run, and `--init-from`."""

import json
import shutil

import pytest
import torch

from fastvqa import InputError, api
from fastvqa.ingest.prepared import open_data
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.inference import collator_for
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.files import read_tensors
from tests.support import RELEASED_FOLDERS, tiny

pytestmark = pytest.mark.slow  # every test is several whole runs
RELEASED = RELEASED_FOLDERS / "1"
CONSTANT = ["--schedule", "constant", "--warmup", 0, "--lr", 0.02]


def weights(run):
    return read_tensors(run / "model.safetensors")[0]


def load(run):
    return TrainedModel.load(RunFolder(run), torch.device("cpu"), dense=True)


def logits(run, data):
    trained, dataset = load(run), open_data(data)
    collator = collator_for(trained.model, trained.vocabulary, dataset.split("test"), dataset.store)
    member = trained.model.members[-1]
    with torch.no_grad():
        x = member.encode(collator.batch(collator.by_image(64)[0])).joint
        return member.method.logits(member.method.head_inputs(x))


@pytest.fixture(scope="module")
def wider(source, tmp_path_factory):
    """The same pictures, with a new word and a new answer that both sort first."""
    folder = shutil.copytree(source, tmp_path_factory.mktemp("wider") / "source")
    with (folder / "train.csv").open("a") as file:
        file.writelines(f"new{i},train{i % 30},Any aardvark?,aye,any,any\n" for i in range(40))
    tiny.prepare(folder, "--features", folder / "features", "--out", folder.parent / "data")
    return folder.parent / "data"


@pytest.mark.parametrize("method", ["baseline", "glen"])
def test_more_epochs_give_the_longer_run_and_lose_nothing(data, tmp_path, method):
    flags = ["--method", method, *CONSTANT]
    short = tiny.train(data, tmp_path / "r", *flags)
    with pytest.raises(InputError, match="--epochs was 2 and is now 1"):
        tiny.train(data, tmp_path / "r", "--resume", "--epochs", 1)
    with pytest.raises(InputError, match="--lr was"):
        tiny.train(data, tmp_path / "r", "--resume", "--epochs", 4, "--lr", 1)
    assert api.train(out=tmp_path / "r", resume=True, epochs=4).metrics["steps"] == 16
    tiny.train(data, tmp_path / "straight", *flags, "--epochs", 4)
    torch.testing.assert_close(weights(tmp_path / "r"), weights(tmp_path / "straight"), rtol=0, atol=0)
    assert api.evaluate(tmp_path / "r/epochs-2", device="cpu").metrics == short


def test_a_run_without_a_checkpoint_is_sent_to_init_from(tmp_path):
    run = shutil.copytree(RELEASED / "rmlvqa", tmp_path / "r")
    before = tiny.snapshot(run)
    with pytest.raises(InputError, match="--init-from"):
        api.train(RELEASED / "data", run, resume=True, epochs=5)
    assert tiny.snapshot(run) == before


def test_old_words_and_answers_keep_their_rows_and_their_logits(run, data, wider, tmp_path):
    api.train(wider, tmp_path / "r", init_from=run, lr=0, epochs=1, precision="fp32")
    old, new = load(run).vocabulary, load(tmp_path / "r").vocabulary
    assert new.words == [*old.words, "aardvark", "any"] and new.answers == [*old.answers, "aye"]
    after = {name: values[:, :-1] for name, values in logits(tmp_path / "r", data).items()}
    torch.testing.assert_close(after, logits(run, data), atol=1e-4, rtol=1e-4)


def test_a_warm_start_learns_the_new_and_goes_on_without_its_source(run, wider, tmp_path):
    source = shutil.copytree(run, tmp_path / "source")
    api.train(wider, tmp_path / "r", init_from=source, epochs=1, keep="last", lr=0.02, batch_size=8)
    shutil.rmtree(source)
    results = api.train(out=tmp_path / "r", resume=True, epochs=12)
    on_train = api.evaluate(tmp_path / "r", split="train").metrics["splits"]["train"]
    assert results.metrics["splits"]["test"]["accuracy"] > 0.85 and on_train["by_question_type"]["any"] > 0.9


def test_another_method_takes_the_backbone_alone(run, data, tmp_path):
    api.train(data, tmp_path / "r", init_from=run, method="glen", members=2, lr=0, epochs=1)
    old, new = weights(run), weights(tmp_path / "r")
    backbone = {name: tensor for name, tensor in old.items() if ".backbone." in name}
    torch.testing.assert_close({name: new[name.replace("member0", "member1")] for name in backbone}, backbone)


def test_a_released_factorised_run_is_a_start(tmp_path):
    api.train(RELEASED / "data", tmp_path / "r", init_from=RELEASED / "glen", lr=0, epochs=1, precision="fp32")
    assert json.loads((tmp_path / "r/run.json").read_text())["settings"]["radii"] == [0.001, 0.1]
    before, after = (logits(run, RELEASED / "data") for run in (RELEASED / "glen", tmp_path / "r"))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 24}, r"does not fit these settings: .* there and .* here"),
        ({"backbone": "mcan"}, "--backbone cannot be mcan"),
        ({"bias_head": False}, "has no place here"),
    ],
)
def test_what_does_not_fit_is_refused(run, data, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        api.train(data, tmp_path / "r", init_from=run, **settings)
    assert not (tmp_path / "r").exists()


def test_val_must_not_hold_pictures_that_the_source_learnt(run, source, tmp_path):
    splits = "--split", "train", source / "val.csv", "--split", "val", source / "train.csv"
    tiny.prepare(*splits, "--features", source / "features", "--out", tmp_path / "swapped")
    with pytest.raises(InputError, match="on all 61 of the questions"):
        api.train(tmp_path / "swapped", tmp_path / "r", init_from=run)


def test_more_epochs_that_end_dense_leave_no_heads_of_the_factorised_run(data, tmp_path, monkeypatch):
    run = tmp_path / "r"
    monkeypatch.setattr("fastvqa.reliability.rank._KEPT_FRACTIONS", [0.5])
    assert tiny.train(data, run, "--method", "glen", "--epochs", 1, *CONSTANT)["rank"]
    monkeypatch.setattr("fastvqa.reliability.rank._KEPT_FRACTIONS", [1.0])
    assert api.train(out=run, resume=True, epochs=8).metrics["rank"] is None
    assert not (run / "heads.safetensors").exists()
    shutil.copy(run / "epochs-1/heads.safetensors", run)  # as format 3 left it
    api.calibrate(run, rank=0, out=tmp_path / "new")
    trained = weights(run)
    heads = {name: tensor for name, tensor in weights(tmp_path / "new").items() if ".heads." in name}
    torch.testing.assert_close(heads, {name: trained[name] for name in heads})
