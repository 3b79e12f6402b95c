"""ViLBERT, BEiT-3, MoViE-MCAN and BAN against the originals' recorded outputs, and `--weights`."""

import shutil

import pytest
import torch
from PIL import Image

from fastvqa import InputError, Predictor
from fastvqa.data import feature_readers
from fastvqa.engine.plugins import resolve
from fastvqa.models import Spec, backbone_class
from fastvqa.models.zoo.beit3 import BEiT3
from fastvqa.models.zoo.movie_mcan import as_grids
from fastvqa.utils.files import read_tensors
from tests.support import checkpoints, golden, seeded, tiny


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return {name: checkpoints.write(name, tmp_path_factory.mktemp(name)) for name in checkpoints.SIZES}


def build(choices, region_width=2048):
    spec = Spec(resolve(choices, 100), [f"word{index}" for index in range(10)], region_width)
    return backbone_class(choices["backbone"])(spec).eval()


def fill(backbone):
    backbone.load_state_dict({name: seeded.weight(name, value.shape) for name, value in backbone.state_dict().items()})
    return backbone


def logits(x, layer):
    weight = seeded.weight(f"{layer}.weight", (seeded.CLASSES, x.shape[1]))
    return x @ weight.T + seeded.weight(f"{layer}.bias", (seeded.CLASSES,))


def assert_recorded(name, actual):
    torch.testing.assert_close(actual, torch.tensor(golden("backbones")[name]["logits"]), atol=1e-5, rtol=0)


def flags(choices):
    return [item for name, value in choices.items() for item in ("--" + name.replace("_", "-"), value)]


def test_vilbert_gives_mmf_s_logits(published):
    assert_recorded("vilbert", logits(build(published["vilbert"])(seeded.region_batch(2048)), "model.classifier.1"))


def test_beit3_gives_torchscale_s_logits(published):
    assert_recorded("beit3", logits(build(published["beit3"])(seeded.pixel_batch(48)), "head.3"))


@torch.no_grad()
def test_movie_mcan_gives_mmf_s_logits_from_all_three_heads():
    choices = {"backbone": "movie-mcan", "width": 1024, "layers": 2, "word_width": 8, "grid_size": 5}
    joint, _, auxiliary = fill(build(choices, 16))(seeded.grid_batch(16))
    outputs = [joint, *auxiliary]
    assert_recorded("movie-mcan", torch.stack([logits(x, f"answers.{k}") for k, x in enumerate(outputs)]))


def test_ban_gives_its_authors_logits():
    backbone = fill(build({"backbone": "ban", "width": 16, "layers": 2, "word_width": 8}, 6))
    assert_recorded("ban", logits(backbone(seeded.region_batch(6)).joint, "answers.0"))


def test_movie_mcan_refuses_what_is_no_grid_or_too_large_a_one():
    with pytest.raises(InputError, match="on a grid"):
        as_grids(seeded.region_batch(4), 32)
    for side in (0, 3):
        with pytest.raises(InputError, match="4 cells on one side"):
            as_grids(seeded.grid_batch(4), side)


def test_weights_bring_the_published_sizes_whatever_the_preset():
    small, loaded = (resolve({"backbone": "beit3"} | extra, 100) for extra in ({}, {"weights": "any.pth"}))
    assert (loaded.width, loaded.layers, loaded.image_size) == (768, 12, 480) and small.image_size == 64
    with torch.device("meta"):
        backbone = build({"backbone": "beit3", "preset": "paper"})
    words_and_answers = (64_010 - backbone.tokenizer.size) * 768 + 1537 * 3129
    assert (sum(p.numel() for p in backbone.parameters()) + words_and_answers) // 10**6 == 228  # as unilm says


def test_questions_and_pictures_are_read_as_the_publishers_read_them(published):
    vilbert, beit3 = build(published["vilbert"] | {"max_words": 5}), build(published["beit3"])
    assert (vilbert.tokenise(["What colour is it?", "Zebra"]) - 1).tolist() == [[2, 5, 6, 7, 3], [2, 1, 3, -1, -1]]
    space, w = (beit3.tokenizer.pieces.piece_to_id(piece) + 1 for piece in "▁w")
    assert (beit3.tokenise(["wz"]) - 1).tolist() == [[0, space, w, 3, 2]]
    pixels = beit3.pixels([Image.new("RGB", (30, 20), (255, 0, 51))])
    torch.testing.assert_close(pixels, torch.tensor([1, -1, -0.6]).view(1, 3, 1, 1).expand(1, 3, 48, 48))


def test_beit3_s_positions_are_resized_by_row_and_column(published, tmp_path):
    state, key = checkpoints.state("beit3"), "beit3.encoder.embed_positions.A.weight"
    state[key][3:, 0] = torch.arange(9) // 3  # each patch's row
    torch.save({"module": state}, tmp_path / "m.pth")
    tokenizer = published["beit3"]["weights"].replace("beit3_base_patch16_224.pth", "beit3.spm")
    choices = published["beit3"] | {"weights": str(tmp_path / "m.pth"), "tokenizer": tokenizer, "image_size": 80}
    table = build(choices).model.image_positions.weight
    rows = table[3:, 0].view(5, 5)
    assert torch.equal(table[:3], state[key][:3]) and (rows.diff(dim=0) > 0).all() and rows.std(1).max() < 1e-6


def test_an_older_vilbert_checkpoint_without_a_classifier_loads(published, tmp_path):
    state = checkpoints.state("vilbert")
    older = {key.replace("model.", "module.bert."): value for key, value in state.items() if "classifier" not in key}
    older["module.bert.cls.predictions.bias"] = torch.zeros(12)
    torch.save({"model": older}, tmp_path / "m.pth", _use_new_zipfile_serialization=False)
    backbone = build(published["vilbert"] | {"weights": str(tmp_path / "m.pth")})
    assert torch.equal(backbone.model.text_pooler.weight, state["model.bert.t_pooler.dense.weight"])


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_weights_that_do_not_fit_are_refused(published, tmp_path):
    vilbert, path = published["vilbert"], tmp_path / "m.pth"
    state, table = checkpoints.state("vilbert"), "model.bert.embeddings.word_embeddings.weight"
    for changes, message in (
        ({"width": 48}, r"word_embeddings.weight is \[12, 24\] there and \[12, 36\] here"),
        ({"layers": 1}, "has no place here"),
        ({"layers": 3}, "has nothing for"),
        ({"weights": published["beit3"]["weights"]}, "not a checkpoint of vilbert"),
        ({"weights": str(path)}, "is not a file"),
        ({"weights": "", "tokenizer": "", "lora": 2}, "--lora needs --weights"),
    ):
        with pytest.raises(InputError, match=message):
            build(vilbert | changes)
    for content, message in (
        (state | {table: torch.zeros(100, 24)}, "knows 100 tokens and the tokenizer 12"),
        (state | {"extra": RunsCode(tmp_path / "ran")}, "could run code"),
        ([state], "no named weights"),
    ):
        torch.save(content, path)
        with pytest.raises(InputError, match=message):
            build(vilbert | {"weights": str(path)})
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match="cannot be read"):
        build(vilbert | {"weights": str(path)})
    with pytest.raises(InputError, match=r"beit3\.spm is missing"):
        build(published["beit3"] | {"weights": str(path)})


@pytest.mark.slow
@pytest.mark.parametrize("name", checkpoints.SIZES)
def test_lora_trains_adapters_on_one_frozen_model_and_the_run_stands_alone(name, picture_data, pictures, tmp_path):
    choices = checkpoints.write(name, tmp_path / "published") | {"lora": 2, "method": "glen", "members": 2}
    tiny.train(picture_data, tmp_path / "r", *flags(choices), "--epochs", 1)
    shutil.rmtree(tmp_path / "published")
    saved, state = read_tensors(tmp_path / "r/model.safetensors")[0], checkpoints.state(name)
    layer, key = {
        "vilbert": ("image.0.up", "model.bert.encoder.v_layer.0.intermediate.dense.weight"),
        "beit3": ("layers.0.image.up", "beit3.encoder.layers.0.ffn.A.fc1.weight"),
    }[name]
    (frozen,) = (tensor for name, tensor in saved.items() if name.endswith(f"{layer}.base_layer.weight"))
    first, second = (tensor for name, tensor in saved.items() if f"{layer}.lora_B" in name)
    assert torch.equal(frozen, state[key]) and first.any() and not torch.equal(first, second)
    assert 0 < Predictor(tmp_path / "r", "cpu").ask("Which shape?", pictures / "test0.png").confidence <= 1


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["vilbert", "beit3", "movie-mcan", "ban"])
def test_a_backbone_learns_from_random_weights(name, precision, picture_data, tmp_path):
    choices = {"backbone": name, "method": "baseline", "layers": 1, "lr": 0.01, "epochs": 3, "precision": precision}
    tiny.train(picture_data, tmp_path / "r", *flags(choices))
    history = Predictor(tmp_path / "r", "cpu").trained.fitted.history
    assert history[-1]["loss"] < 0.9 * history[0]["loss"]


def test_fixed_pixels_are_decoded_once_as_far_as_there_is_room(picture_data, tmp_path, monkeypatch):
    def trained(name):
        decoded.clear()
        tiny.train(picture_data, tmp_path / name, "--backbone", "beit3", "--layers", 1, "--epochs", 3)
        return len(decoded), read_tensors(tmp_path / name / "model.safetensors")[0]

    decoded, pixels = [], BEiT3.pixels
    monkeypatch.setattr(BEiT3, "pixels", lambda self, images: decoded.append(1) or pixels(self, images))
    all_kept, first = trained("all")
    monkeypatch.setattr(feature_readers, "_MAX_RESIDENT_CPU_BYTES", 10 * 3 * 64 * 64 * 4)
    ten_kept, second = trained("ten")
    monkeypatch.setattr(BEiT3, "has_fixed_pixels", False)
    none_kept, third = trained("none")
    assert all_kept < ten_kept < none_kept
    torch.testing.assert_close([first, second], [third, third], atol=0, rtol=0)
