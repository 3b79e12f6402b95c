"""As a library, fastvqa leaves torch's global generators as it found them."""

from contextlib import contextmanager

import pytest
import torch

from fastvqa import InputError, Predictor, api
from fastvqa.utils.public import raises_input_errors
from tests.support.pretend_device import real_or_pretend_gpu

SMALL = {"epochs": 1, "width": 16, "device": "cpu"}


@contextmanager
def unchanged_generator():
    torch.rand(1)  # so that seeding it afresh could not give the same state
    before = torch.get_rng_state()
    yield
    assert torch.equal(torch.get_rng_state(), before)


def test_the_api_leaves_the_generator(data, tmp_path):
    with unchanged_generator():
        api.train(data, tmp_path / "run", **SMALL)
    with unchanged_generator():
        api.calibrate(tmp_path / "run", out=tmp_path / "again", device="cpu")


def test_it_is_restored_after_an_error_and_draws_within_are_unchanged():
    @raises_input_errors()
    def draw_and_fail():
        drawn.append(torch.rand(3))
        raise InputError("bad input")

    drawn = []
    with pytest.raises(InputError):
        draw_and_fail()
    assert torch.equal(drawn[0], torch.rand(3))


def test_the_api_leaves_the_generator_of_a_gpu(data, tmp_path):
    with real_or_pretend_gpu():
        before = torch.cuda.get_rng_state()
        api.train(data, tmp_path / "run", **SMALL | {"device": None})
        assert torch.equal(torch.cuda.get_rng_state(), before)


def test_loading_an_encoder_leaves_the_generator(source, pictures, tmp_path):
    import transformers

    # The fused encoder does not take this activation. So transformers loads it, and draws the pooler that it lacks.
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, patch_size=16, hidden_act="mish", **sizes)
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "vit")
    with unchanged_generator():
        api.prepare(source, images=pictures, encoder=str(tmp_path / "vit"), out=tmp_path / "data", device="cpu")
    api.train(tmp_path / "data", tmp_path / "run", method="baseline", **SMALL)
    for load_encoder in (True, False):
        with unchanged_generator():
            Predictor(tmp_path / "run", "cpu", load_encoder=load_encoder).ask("what is it?", next(pictures.iterdir()))
