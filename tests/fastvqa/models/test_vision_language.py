"""BLIP, SigLIP and SmolVLM against transformers' own forward passes, and the cache of frozen outputs."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file

from fastvqa import InputError, Predictor
from fastvqa.data.batch import Batch
from fastvqa.engine.plugins import resolve
from fastvqa.ingest.prepared import open_data
from fastvqa.models import Spec, backbone_class
from fastvqa.models.zoo import output_cache
from fastvqa.models.zoo.text_mcan import TextWithMCAN
from fastvqa.runs import attention, migrations
from fastvqa.utils.files import read_tensors
from tests.support import tiny
from tests.support.backbones import WORDS, save_backbone
from tests.support.vision_language import MODELS, save_model

QUESTIONS, ASKED_ABOUT = ["What colour is it?", "Which shape?", "Is it?"], [1, 0, 1]


@torch.no_grad()
def ours_and_theirs(name, origin, pictures, questions=QUESTIONS):
    """Ours come from one padded batch, and theirs from one question at a time."""
    settings = resolve({"backbone": str(origin)}, 0)
    backbone = backbone_class(str(origin))(Spec(settings, [], 0)).eval()
    batch = Batch(backbone.tokenise(questions), torch.tensor(ASKED_ABOUT), backbone.pixels(pictures), *[None] * 5)
    ours, theirs, processor = backbone.tower_outputs(batch), [], tf.AutoProcessor.from_pretrained(origin)
    kind = {"blip": tf.BlipForQuestionAnswering, "siglip": tf.SiglipModel}.get(name, tf.AutoModelForImageTextToText)
    model = kind.from_pretrained(origin, dtype=torch.float32)
    for question, index in zip(questions, ASKED_ABOUT, strict=True):
        asked = {"images": [pictures[index]], "return_tensors": "pt"}
        if name == "blip":
            options = {"max_new_tokens": 1, "output_hidden_states": True, "return_dict_in_generate": True}
            theirs.append(model.generate(**processor(text=question, **asked), **options).hidden_states[0][-1][0, -1])
        elif name == "siglip":
            length = model.config.text_config.max_position_embeddings
            inputs = processor(text=question, padding="max_length", max_length=length, **asked)
            output = model(inputs["input_ids"], inputs["pixel_values"])
            text, image = output.text_model_output, output.vision_model_output
            theirs.append(torch.cat([text.pooler_output, image.pooler_output, image.last_hidden_state.mean(1)], 1)[0])
        else:
            turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
            prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
            inputs = processor(text=prompt, do_image_splitting=False, **asked)
            theirs.append(model(**inputs, output_hidden_states=True).hidden_states[-1][0, -1])
    return ours, torch.stack(theirs)


@pytest.fixture
def computed(monkeypatch):
    """How many questions each call of a frozen tower was given."""
    sizes, select = [], output_cache._select_questions
    monkeypatch.setattr(
        output_cache, "_select_questions", lambda batch, rows: sizes.append(len(rows)) or select(batch, rows)
    )
    return sizes


@pytest.mark.parametrize("name", MODELS)
def test_outputs_are_transformers_own(name, pictures, tmp_path):
    two = [Image.open(pictures / f"test{number}.png") for number in range(2)]
    ours, theirs = ours_and_theirs(name, save_model(name, tmp_path), two)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert torch.pdist(theirs).min() > 1e-2


@pytest.mark.parametrize("name", [*MODELS, "vilt", "lxmert"])
def test_a_frozen_model_runs_once(name, picture_data, pictures, tmp_path, computed, monkeypatch):
    # The report hides each region in turn, and those inputs are new.
    monkeypatch.setattr(
        attention, "_probability_drops", lambda trained, question, store: np.zeros(len(store.entries) - 1)
    )
    data, folder = picture_data, (save_model if name in MODELS else save_backbone)(name, tmp_path / "m")
    if name == "lxmert":  # of the features' own width, so that no new layer comes before it
        tf.LxmertModel(tf.AutoConfig.from_pretrained(folder, visual_feat_dim=16)).save_pretrained(folder)
    flags = "--backbone", folder, "--freeze", "--method", "baseline", "--lr", 0.01
    tiny.train(data, tmp_path / "first", *flags)
    # Wordings and pictures, or questions. Shuffling the pictures of val and of test makes one new pair in each.
    assert sum(computed) == (2 + 58 if name == "siglip" else 61 + 25 + 27 + 2)
    computed.clear()
    tiny.train(data, tmp_path / "second", *flags, "--method", "glen", "--no-factorise", "--seed", 1)
    assert not computed
    if name != "lxmert":
        shutil.rmtree(folder)
        predictor, dataset = Predictor(tmp_path / "second", "cpu"), open_data(data)
        (file,) = output_cache.cache_folder().iterdir()
        before, answer = file.read_bytes(), predictor.ask("What colour is it?", pictures / "test0.png")
        assert computed and file.read_bytes() == before  # a service's questions are not kept
        kept = predictor.trained.predict(dataset.split("test"), dataset.store)
        assert answer.confidence == pytest.approx(kept.confidence[0], abs=1e-4)


def test_other_weights_or_pictures_are_computed_afresh(source, pictures, encoder, tmp_path, computed):
    shutil.copytree(pictures, tmp_path / "pictures")
    folder = save_model("siglip", tmp_path / "m")

    def count(run):
        data = tmp_path / f"data-{run}"  # prepared each time, since a picture that has changed is refused
        tiny.prepare(source, "--images", tmp_path / "pictures", "--encoder", encoder, "--out", data)
        computed.clear()
        tiny.train(data, tmp_path / run, "--backbone", folder, "--freeze", "--epochs", 1)
        return sum(computed)

    everything = count("a")
    Image.fromarray(np.full((20, 30, 3), 7, np.uint8)).save(tmp_path / "pictures/train3.png")
    assert count("b") == 1
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["vision_model.post_layernorm.bias"][0] += 1
    save_file(weights, folder / "model.safetensors")
    assert count("c") == everything


@pytest.mark.parametrize("name", [*MODELS, "gpt2"])
def test_every_adapter_trains(name, picture_data, tmp_path):
    if name == "gpt2":
        folder = save_backbone("bert", tmp_path / "m")
        tf.GPT2Model(tf.GPT2Config(vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2)).save_pretrained(folder)
    else:
        folder = save_model(name, tmp_path / "m")
    tiny.train(picture_data, tmp_path / "r", "--backbone", folder, "--lora", 2, "--method", "baseline")
    saved = read_tensors(tmp_path / "r/model.safetensors")[0]
    adapters = {key: tensor for key, tensor in saved.items() if "lora_B" in key}
    # The decoder's one token has only itself to attend to.
    idle = [key for key, tensor in adapters.items() if not tensor.any() and ".decoder." not in key]
    assert len(adapters) >= 4 and not idle


def test_weights_that_do_not_load_are_refused(picture_data, tmp_path):
    folder = save_model("blip", tmp_path / "m")
    weights = load_file(folder / "model.safetensors")
    lost = next(name for name in weights if name.startswith("text_encoder.embeddings.word"))
    save_file({name: tensor for name, tensor in weights.items() if name != lost}, folder / "model.safetensors")
    with pytest.raises(InputError, match=rf"does not fit BlipForQuestionAnswering.* {lost}"):
        tiny.train(picture_data, tmp_path / "r", "--backbone", folder, "--freeze")


def test_a_stored_run_keeps_the_text_tower(tmp_path):
    folder = save_model("siglip", tmp_path)
    settings = migrations.upgrade_settings({"backbone": str(folder), "width": 16}, folder)
    assert backbone_class(settings.backbone, folder, settings.vision_tower) is TextWithMCAN


def test_siglip_reads_lower_case_whatever_its_tokenizer_does(picture_data, tmp_path):
    origin = save_model("siglip", tmp_path / "siglip")
    tf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, do_lower_case=False).save_pretrained(
        origin
    )
    tiny.train(picture_data, tmp_path / "r", "--backbone", origin, "--freeze")

    def same_tokens():
        words = Predictor(tmp_path / "r").trained.model.backbone.tokenise(["Which Shape?", "which shape?"])
        return torch.equal(*words)

    assert same_tokens()
    record = json.loads((tmp_path / "r/run.json").read_text())
    del record["settings"]["lower_case"]  # as in a run that was trained on the capitals
    (tmp_path / "r/run.json").write_text(json.dumps(record))
    assert not same_tokens()


def test_a_question_cannot_hold_an_image_token(tmp_path):
    folder = str(save_model("idefics3", tmp_path))
    backbone = backbone_class(folder)(Spec(resolve({"backbone": folder}, 0), [], 0))
    assert backbone.config.image_token_id + 1 not in backbone.tokenise(["Which <image> is it?"])
