"""What is stored of a vision model's outputs, on small random models."""

import hashlib
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file

import fastvqa_kernels as fk
from fastvqa import InputError, Predictor, api
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.ingest.migrations import upgrade_encoder
from fastvqa.ingest.prepared import open_data
from fastvqa.utils import hub
from fastvqa.vision import vit, vit_checkpoint
from fastvqa.vision.encoder import Encoder
from fastvqa.vision.encoder_choice import _TOLERANCE, choose_encoder
from fastvqa.vision.transformers_model import TransformersModel
from tests.support import TORCHRUN, python, tiny
from tests.support.encoders import PICTURES, SIZES, SQUARE, TOWERS, TUNED, save

CPU = torch.device("cpu")
KEYS = [str(number) for number in range(len(PICTURES))]


def encoded(encoder, pictures=PICTURES):
    return np.stack([image.features for image in encoder(pictures, KEYS)])


def distance(found, expected):
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", [*TUNED, "swiglu", "resnet"])
def test_a_region_is_its_patches_mean_and_then_the_summary(name, tmp_path):
    output = save(name, tmp_path)
    hidden = output.last_hidden_state
    patches = hidden.permute(0, 2, 3, 1) if name == "resnet" else hidden[:, -36:].unflatten(1, (6, 6))
    summary = {"siglip": output.pooler_output, "resnet": torch.empty(19, 0)}.get(name, hidden[:, 0])
    encoder = choose_encoder(str(tmp_path), CPU, precision="fp32")
    assert isinstance(encoder.model, vit.VisionTransformer) == (name in TUNED)
    images = list(encoder(PICTURES, KEYS))
    assert [image.key for image in images] == KEYS and images[0].boxes[2].tolist() == [40, 0, 60, 10]
    top_right = torch.cat([patches[:, :2, 4:].mean((1, 2)), summary], 1)
    np.testing.assert_allclose([image.features[2] for image in images], top_right, atol=2e-5)
    np.testing.assert_allclose(encoded(choose_encoder(str(tmp_path), CPU, 0, "fp32")), patches.flatten(1, 2), atol=2e-5)
    for precision, limit in {"bf16": 0.02, "int8": 0.03}.items() if name in TUNED else [("bf16", 0.02)]:
        coarse = choose_encoder(str(tmp_path), CPU, precision=precision)
        assert coarse.config.precision == precision and distance(encoded(coarse)[:, 2], top_right) < limit


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_features_depend_on_neither_the_batch_nor_the_back_end(precision, tmp_path):
    save("siglip", tmp_path)
    encoder = choose_encoder(str(tmp_path), CPU, precision=precision)
    record, together = EncoderConfig.from_json(json.loads(json.dumps(encoder.config.to_json()))), encoded(encoder)
    if fk.cpu_prefers_int8():
        encoder.model.cpu_batch_size = 5
    assert np.array_equal(encoded(encoder), together)
    assert np.array_equal(encoded(Encoder(record, CPU), PICTURES[7:8]), together[7:8])
    with fk.backend("reference"):  # as on a machine that has none of our kernels
        assert distance(encoded(Encoder(record, CPU)), together) < (1e-5 if precision == "fp32" else 0.02)


@pytest.mark.parametrize("floating", ["fp32", "bf16"])
def test_auto_is_the_fastest_precision_that_is_close(floating, tmp_path, monkeypatch, capsys):
    save("vit", tmp_path)
    monkeypatch.setattr(fk, "cpu_has_bf16", lambda: floating == "bf16")
    for is_faster, expected in [(False, floating), (True, "int8")]:
        monkeypatch.setattr(fk, "cpu_prefers_int8", lambda answer=is_faster: answer)
        assert choose_encoder(str(tmp_path), CPU).config.precision == expected
    for too_coarse, expected in [("int8", floating), ("bf16", "fp32")]:
        monkeypatch.setitem(_TOLERANCE, too_coarse, 1e-6)
        record = choose_encoder(str(tmp_path), CPU).config
        assert record.precision == expected and record.fused
    assert "not used in int8" in capsys.readouterr().err
    with pytest.raises(InputError, match="too coarse"):
        choose_encoder(str(tmp_path), CPU, precision="int8")
    save("resnet", tmp_path)
    with pytest.raises(InputError, match="int8 needs a SigLIP"):
        choose_encoder(str(tmp_path), CPU, precision="int8")


def test_a_fault_in_the_fused_encoder_leaves_transformers_in_charge(tmp_path, monkeypatch, capsys):
    patches = save("dinov2", tmp_path).last_hidden_state[:, 1:]
    attention = fk.self_attention
    monkeypatch.setattr(fk, "self_attention", lambda qkv, heads: attention(qkv, heads).flip(2))
    encoder = choose_encoder(str(tmp_path), CPU, 0, "fp32", [io.BytesIO(b"no picture"), *PICTURES])
    assert encoder.config.fused is None and "off transformers' own" in capsys.readouterr().err
    assert distance(encoded(encoder), patches) < 1e-5


def test_a_checkpoint_in_another_spelling_is_not_blamed_on_the_precision(tmp_path, monkeypatch):
    save("vit", tmp_path)
    monkeypatch.setitem(vit_checkpoint._WEIGHT_NAMES["vit"], "last_norm", "another_name")
    assert choose_encoder(str(tmp_path), CPU).config.fused is None
    with pytest.raises(InputError, match="that the fused encoder can read"):
        choose_encoder(str(tmp_path), CPU, precision="int8")


def test_a_checkpoint_from_torch_save_is_read_too(tmp_path):
    patches = save("clip", tmp_path).last_hidden_state[:, 1:]
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    encoder = choose_encoder(str(tmp_path), CPU, 0, "fp32")
    assert encoder.config.fused.file == "pytorch_model.bin" and distance(encoded(encoder), patches) < 1e-5


def test_a_large_jpeg_is_decoded_smaller_and_keeps_its_size(tmp_path):
    save("vit", tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6  # turned
    PICTURES[0].resize((901, 500), Image.Resampling.BICUBIC).save(tmp_path / "large.jpg", exif=exif, quality=95)
    encoder = choose_encoder(str(tmp_path), CPU, precision="fp32")
    reduced, size = encoder.decode(tmp_path / "large.jpg")
    whole, same_size = Encoder(replace(encoder.config, reduced_decoding=False), CPU).decode(tmp_path / "large.jpg")
    assert size == same_size == (500, 901) and 0 < np.abs(reduced - whole.astype(int)).mean() < 5
    PICTURES[0].resize((800, 793)).save(tmp_path / "large.jpg", exif=exif)  # which is square once it is reduced
    assert encoder.decode(tmp_path / "large.jpg")[1] == (793, 800)


def test_a_stored_run_keeps_its_grid_and_its_filter(tmp_path):
    bicubic = save("vit", tmp_path, tf.ViTImageProcessor(**SQUARE, resample=Image.Resampling.BICUBIC))
    edit(tmp_path / "preprocessor_config.json", resample=int(Image.Resampling.BILINEAR))
    weights = tf.AutoModel.from_pretrained(tmp_path).state_dict()
    digest = hashlib.sha256(b"".join(t.numpy().tobytes() for name, t in weights.items() if "pooler" not in name))
    released = EncoderConfig.from_json(
        upgrade_encoder({"kind": "model", "name": str(tmp_path), "sha256": digest.hexdigest()})
    )
    np.testing.assert_allclose(encoded(Encoder(released, CPU)), bicubic.last_hidden_state[:, 1:], atol=1e-5)
    records = [choose_encoder(str(tmp_path), CPU, grid).config for grid in (0, 2, 3)]
    assert [record.sha256 == released.sha256 for record in records] == [True, False, False]
    for record, shape in zip(records, [(36, 8), (4, 16), (9, 16)], strict=True):
        encoder = Encoder(record, CPU)
        assert encoder.config == record and encoded(encoder).shape[1:] == shape


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_changed_weights_are_refused(name, tmp_path):
    save(name, tmp_path)
    record, path = choose_encoder(str(tmp_path), CPU).config, tmp_path / "model.safetensors"
    save_file({key: tensor * 2 for key, tensor in load_file(path).items()}, path)
    with pytest.raises(InputError, match="no longer those"):
        Encoder(record, CPU)


def test_a_processor_is_followed_even_where_it_swaps_the_colours(tmp_path):
    processor = tf.MobileViTImageProcessor(size={"shortest_edge": 48}, crop_size=SQUARE["size"])
    save("resnet", tmp_path, processor)
    square, steps = PICTURES[0].resize((48, 48)), choose_encoder(str(tmp_path), CPU).preprocessing
    ours = steps.normalised(torch.tensor(np.asarray(square))[None])
    assert steps.colours[0] == [0, 0, 1]
    torch.testing.assert_close(ours, processor(square, return_tensors="pt")["pixel_values"])


@pytest.mark.parametrize(("change", "field"), [({"image_mean": [0.1] * 3}, "black"), ({"resample": 0}, "resample")])
def test_a_run_keeps_its_preprocessing_and_refuses_another(source, pictures, encoder, tmp_path, change, field):
    folder = shutil.copytree(encoder, tmp_path / "encoder")
    tiny.train(api.prepare(source, images=pictures, encoder=folder, out=tmp_path / "data").path, tmp_path / "r")
    before = Predictor(tmp_path / "r").ask("Which shape?", pictures / "test0.png")
    edit(folder / "preprocessor_config.json", **change)
    assert Predictor(tmp_path / "r").ask("Which shape?", pictures / "test0.png") == before
    changed = api.prepare(source, images=pictures, encoder=folder, out=tmp_path / "changed")
    with pytest.raises(InputError, match=rf"preprocessing \({field}\).*--encoder RUN"):
        api.evaluate(tmp_path / "r", data=changed)
    same = api.prepare(source, images=pictures, encoder=tmp_path / "r", out=tmp_path / "same")
    assert (same.path / "features.f16").read_bytes() == (tmp_path / "data/features.f16").read_bytes()


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_the_hubs_revision_is_pinned(name, tmp_path, monkeypatch):
    """A cache in the hub's own layout, read offline."""
    repository, first, second = tmp_path / "models--some--model", "a" * 40, "b" * 40
    for commit in (first, second):
        save(name, repository / "snapshots" / commit)
    path = repository / "snapshots" / second / "model.safetensors"
    save_file({key: tensor * 2 for key, tensor in load_file(path).items()}, path)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    encoder = choose_encoder("some/model", CPU)
    (repository / "refs/main").write_text(second)
    assert encoder.config.revision == first and np.array_equal(encoded(Encoder(encoder.config, CPU)), encoded(encoder))
    assert choose_encoder("some/model", CPU).config.sha256 != encoder.config.sha256
    shutil.rmtree(repository)
    with pytest.raises(InputError, match="some/model"):
        Encoder(encoder.config, CPU)


def test_a_model_that_cannot_give_one_pictures_features_is_refused_by_cause(tmp_path):
    save("mae", tmp_path / "mae")
    with pytest.raises(InputError, match="other features each time"):
        choose_encoder(str(tmp_path / "mae"), CPU)
    config = tf.Siglip2Config(vision_config=SIZES | {"patch_size": 16}, text_config=TOWERS["text_config"])
    tf.Siglip2Model(config).save_pretrained(tmp_path / "naflex")
    tf.Siglip2ImageProcessor().save_pretrained(tmp_path / "naflex")
    with pytest.raises(InputError, match="in its own shape"):
        choose_encoder(str(tmp_path / "naflex"), CPU)


@pytest.mark.slow
def test_asking_about_a_picture_does_not_import_transformers(picture_data, pictures, tmp_path):
    tiny.train(picture_data, tmp_path / "r")
    asking = f"fastvqa.Predictor({str(tmp_path / 'r')!r}).ask('Which shape?', {str(pictures / 'test0.png')!r})"
    python("-c", f"import fastvqa, sys; {asking}; assert 'transformers' not in sys.modules")


@pytest.mark.slow
def test_two_processes_prepare_the_same_folder_as_one(source, pictures, encoder, tmp_path):
    photos = shutil.copytree(pictures, tmp_path / "photos")
    (photos / "train9.png").write_bytes(b"cut")  # in the second process's share
    flags = source, "--images", photos, "--encoder", encoder, "--device", "cpu", "--skip-bad-rows"
    printed = python(*TORCHRUN, "fastvqa.prepare", *flags, "--out", tmp_path / "two").stdout
    tiny.prepare(*flags, "--out", tmp_path / "one")
    one, two = ({path.name: path.read_bytes() for path in Path(tmp_path, out).iterdir()} for out in ("one", "two"))
    assert one == two and printed.count("Features (") == 1
    assert "train9.png" not in open_data(tmp_path / "two").store.rows


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "error"), [(0, "RuntimeError"), (1, "OSError")])
def test_a_failure_in_one_process_leaves_none_waiting(source, pictures, picture_data, tmp_path, rank, error):
    flags = source, "--images", pictures, "--encoder", picture_data, "--device", "cpu", "--out", tmp_path / "data"
    done = python(*TORCHRUN, "tests.support.failing_encoder", rank, error, *flags, check=False)
    assert done.returncode and "the encoder broke" in done.stderr and not (tmp_path / "data").exists()


def test_weights_that_do_not_load_are_named(tmp_path):
    save("vit", tmp_path)
    path = tmp_path / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items() if "pooler" not in name}
    save_file(weights, path)
    choose_encoder(str(tmp_path), CPU)  # the pooler is never used
    del weights["layernorm.bias"]
    save_file(weights | {"layernorm.weight": torch.ones(3)}, path)
    with pytest.raises(InputError, match=r"layernorm\.weight, layernorm\.bias$"):
        choose_encoder(str(tmp_path), CPU)


def test_a_model_brings_no_kernels_from_the_hub(encoder, tmp_path, monkeypatch):
    def get_kernel(*arguments, **_):
        fetched.append(arguments)
        raise FileNotFoundError

    fetched = []
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", get_kernel, raising=False)
    assert not TransformersModel(str(encoder), None, 0, torch.float32, CPU).model.use_kernels

    folder = shutil.copytree(encoder, tmp_path / "asks")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "kernels-community/any"}))
    choose_encoder(str(folder), CPU)
    hub.random_model("ViTModel", hub.load_config(folder))
    assert not fetched

    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    with pytest.raises(InputError, match="code for a quantised model"):
        choose_encoder(str(folder), CPU)


def test_the_hub_is_not_asked_to_convert_weights(encoder, tmp_path, monkeypatch, no_network):
    """The hub's cache holds a commit that has only .bin weights."""
    from transformers import modeling_utils

    commit, asked = "a" * 40, []
    snapshot = tmp_path / "models--someone--vit" / "snapshots" / commit
    absent = snapshot.parents[1] / ".no_exist" / commit
    shutil.copytree(encoder, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(encoder / "model.safetensors"), snapshot / "pytorch_model.bin")
    absent.mkdir(parents=True)
    for name in ("model.safetensors", "model.safetensors.index.json", "adapter_config.json"):
        (absent / name).touch()
    # The hub's client stays offline, while the loader believes that it has just heard from the hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "has_file", lambda *_, **__: False)
    monkeypatch.setattr(modeling_utils, "Thread", lambda **thread: SimpleNamespace(start=lambda: asked.append(thread)))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    options = {"revision": commit, "cache_dir": tmp_path}
    tf.AutoModel.from_pretrained("someone/vit", **options)
    assert len(asked) == 1  # left to itself
    hub.load("AutoModel", "someone/vit", **options)
    assert len(asked) == 1
