"""Each backbone, with small random configurations in place of the published weights."""

import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

from fastvqa import InputError, Predictor, api, evaluate
from fastvqa.engine.plugins import resolve
from fastvqa.ingest.prepared import open_data
from fastvqa.methods.model import VQAModel
from fastvqa.models import Spec, region_mask
from fastvqa.models.zoo.region_transformers import VisualBert
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.inference import collator_for, map_batches
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.files import read_tensors
from tests.support import seeded, tiny
from tests.support.backbones import CONFIGS, OWN, save_backbone, shallow

DATA = {"vilt": "picture_data", "lxmert": "boxed_data"}


@pytest.fixture(scope="module")
def boxed_data(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxed")
    for path in (source / "features").iterdir():
        features = np.load(path)
        np.savez(folder / path.stem, features=features, boxes=np.arange(len(features))[:, None] + [0, 0, 2, 2])
    return api.prepare(source, features=folder, out=tmp_path_factory.mktemp("data") / "boxed").path


def test_lxmert_refuses_features_without_boxes(data, tmp_path):
    with pytest.raises(InputError, match="needs the regions' boxes"):
        tiny.train(data, tmp_path / "r", *shallow(save_backbone("lxmert", tmp_path / "model")))


def probabilities(trained, data, rows=slice(None)):
    collator = collator_for(trained.model, trained.vocabulary, data.split("test")[rows], data.store)
    return map_batches(trained.model, collator, lambda batch: [trained.model.log_probabilities(batch.features)])[0]


@pytest.mark.parametrize("method", ["rmlvqa", "glen"])
@pytest.mark.parametrize("name", [*CONFIGS, "mcan", "pythia", OWN])
@pytest.mark.slow
def test_a_backbone_trains_saves_and_reloads(name, method, request, tmp_path, monkeypatch):
    folder = request.getfixturevalue(DATA.get(name, "data"))
    backbone, fitted, fit = save_backbone(name, tmp_path / "model"), [], TrainedModel.fit
    monkeypatch.setattr(
        TrainedModel, "fit", lambda self, *args, **kwargs: fitted.append(self) or fit(self, *args, **kwargs)
    )
    figures = tiny.train(folder, tmp_path / "r", "--method", method, *shallow(backbone), "--epochs", 3, "--lr", 0.01)
    shutil.rmtree(tmp_path / "model", ignore_errors=True)
    loaded, data = TrainedModel.load(RunFolder(tmp_path / "r", [OWN]), torch.device("cpu")), open_data(folder)
    assert figures["skipped_steps"] == 0 and loaded.fitted.history[-1]["loss"] < loaded.fitted.history[0]["loss"]
    everything = probabilities(loaded, data)
    assert torch.equal(everything, probabilities(fitted[0], data))
    # Alone, a question has no padded words or regions.
    alone = torch.cat([probabilities(loaded, data, slice(row, row + 1)) for row in range(6)])
    torch.testing.assert_close(alone.exp(), everything[:6].exp(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", [*CONFIGS, "mcan", "pythia"])
@pytest.mark.slow
def test_a_backbone_trains_in_half_precision(name, precision, request, tmp_path):
    folder = request.getfixturevalue(DATA.get(name, "data"))
    flags = *shallow(save_backbone(name, tmp_path / "model")), "--lr", 0.01, "--epochs", 4
    tiny.train(folder, tmp_path / "r", *flags, "--precision", precision)
    history = TrainedModel.load(RunFolder(tmp_path / "r"), torch.device("cpu")).fitted.history
    losses = [epoch["loss"] for epoch in history if epoch["loss"]]  # fp16 skips steps until its loss scale has fallen
    assert losses[-1] < losses[0]


def test_vilt_s_patches_are_the_model_s_own(picture_data, pictures, tmp_path):
    tiny.train(
        picture_data, tmp_path / "r", "--backbone", save_backbone("vilt", tmp_path / "m"), "--pretrained-lr", 0.01
    )
    predictor, data = Predictor(tmp_path / "r", "cpu"), open_data(picture_data)
    trained, backbone = predictor.trained, predictor.trained.model.backbone
    collator = collator_for(trained.model, trained.vocabulary, data.split("test"), data.store)
    batch = collator.batch(collator.by_image(4)[0])
    noise = Image.effect_noise((90, 90), 60).convert("RGB")
    images = [noise.crop((0, 0, *size)) for size in ((90, 60), (40, 40), (30, 90))]
    batch = batch._replace(regions=backbone.pixels(images), image=torch.arange(len(batch.words)) % 3)
    processed = backbone.processor([images[index] for index in batch.image], return_tensors="pt")
    torch.testing.assert_close(
        backbone(batch), backbone.model(**backbone.text_inputs(batch), **processed).pooler_output
    )
    assert backbone.pixels([noise.crop((0, 0, 90, 1))])[0, 3].sum() == 16 * 48
    confidence = predictor.ask("What colour is it?", pictures / "test0.png").confidence
    assert confidence == pytest.approx(trained.predict(data.split("test"), data.store).confidence[0], abs=1e-3)


def test_visualbert_reads_the_token_that_its_own_vqa_head_reads(tmp_path):
    settings = resolve({"backbone": str(save_backbone("visualbert", tmp_path))}, 100)
    backbone, batch = VisualBert(Spec(settings, [], 12)).eval(), seeded.region_batch(12)
    theirs = tf.VisualBertForQuestionAnswering(backbone.config).eval()
    theirs.visual_bert, mask = backbone.model, region_mask(batch)[batch.image].long()
    output = theirs(**backbone.text_inputs(batch), visual_embeds=batch.regions[batch.image], visual_attention_mask=mask)
    torch.testing.assert_close(theirs.cls(backbone(batch)), output.logits)


@pytest.mark.parametrize(("name", "width"), [("lxmert", 32), ("visualbert", 16), ("pythia", 5300)])
def test_the_paper_preset_has_the_publishers_classifier(name, width, tmp_path):
    choices = {"backbone": str(save_backbone(name, tmp_path)), "method": "baseline", "preset": "paper"}
    settings = resolve(choices | ({"width": 8} if name == "pythia" else {}), 100)
    model = VQAModel(Spec(settings, list("abcdefghij"), 8), torch.ones(2, 5))
    assert [head.weight.shape for head in model.heads()] == [(5, width)]
    assert model.encode(seeded.region_batch(8))[0].shape == (3, width)


@pytest.mark.parametrize("flags", [["--freeze"], ["--lora", "2"], []], ids=str)
def test_members_share_one_frozen_model(data, tmp_path, flags):
    folder = save_backbone("bert", tmp_path / "m")
    tiny.train(data, tmp_path / "r", "--method", "glen", "--backbone", folder, "--layers", 1, *flags)
    saved = read_tensors(tmp_path / "r/model.safetensors")[0]
    copies = [tensor for name, tensor in saved.items() if name.endswith("word_embeddings.weight")]
    original = tf.AutoModel.from_pretrained(folder).embeddings.word_embeddings.weight
    assert len(copies) == (1 if flags else 3) and torch.equal(copies[0], original) == bool(flags)
    adapters = [tensor for name, tensor in saved.items() if "query.lora_B" in name]
    assert len({tensor.sum().item() for tensor in adapters}) == (3 if "--lora" in flags else 0)


def test_a_run_folder_alone_imports_nothing(data, tmp_path, capsys):
    figures = tiny.train(data, tmp_path / "r", "--backbone", OWN)
    for command in (lambda: evaluate.main([str(tmp_path / "r")]), lambda: tiny.train(data, tmp_path / "r", "--resume")):
        with pytest.raises(InputError, match=f"if you trust it, add --backbone {OWN}"):
            command()
    assert tiny.printed_json(evaluate, capsys, tmp_path / "r", "--backbone", OWN, "--device", "cpu") == figures


def test_a_backbone_that_does_not_suit_the_data(data, encoder, tmp_path):
    with pytest.raises(InputError, match="needs data prepared with --images"):
        tiny.train(data, tmp_path / "r", "--backbone", save_backbone("vilt", tmp_path / "m"))
    with pytest.raises(InputError, match="reads no text"):
        tiny.train(data, tmp_path / "r", "--backbone", encoder)
    tf.AutoModel.from_config(CONFIGS["bert"]()).save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="tokenizer"):
        tiny.train(data, tmp_path / "r", "--backbone", tmp_path / "bare")
