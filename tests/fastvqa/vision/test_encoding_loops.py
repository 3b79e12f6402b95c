"""The loops that keep a device busy: what overlaps what, and that no result depends on it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fastvqa_kernels as fk
from fastvqa import api
from fastvqa.data.hashes import content_hash
from fastvqa.data.store_writer import StoreWriter
from fastvqa.vision import encoder as encoder_module
from fastvqa.vision.encoder import Encoder
from fastvqa.vision.encoder_choice import choose_encoder
from fastvqa.vision.encoding_loops import DecodedImage, encode_in_batches, encode_on_each_core
from fastvqa.vision.images import UnreadableImageError
from tests.support.encoders import PICTURES, save

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
PATIENCE = 30  # seconds, after which a thread that waits for another fails the test


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def pretend():
    pytest.importorskip("triton")
    from tests.support import pretend_device

    return pretend_device


@pytest.fixture
def files(tmp_path):
    files = {f"{number}.png": tmp_path / f"{number}.png" for number in range(len(PICTURES))}
    for image, file in zip(PICTURES, files.values(), strict=True):
        image.save(file)
    return files


def numbered(number):
    return DecodedImage(np.full((2, 2, 3), number % 256, np.uint8), str(number), (2, 2))


def first_pixel(pixels):
    return pixels[:, :1, 0].float()


def features_of(regions):
    return np.stack([image.features for image in regions])


@pytest.mark.parametrize(
    ("name", "precision"), [("siglip", "int8"), ("siglip", "bf16"), ("siglip", "fp32"), ("resnet", "fp32")]
)
def test_features_are_equal_on_any_number_of_cores(name, precision, files, tmp_path, set_threads):
    save(name, tmp_path / "model")
    encoder = choose_encoder(str(tmp_path / "model"), CPU, precision=precision)
    expected = features_of(next(encoder([file], [key])) for key, file in files.items())
    for threads in (1, 2, 5):
        set_threads(threads)
        np.testing.assert_array_equal(features_of(encoder.encode_files(files, {})), expected)


def test_each_core_has_an_image_of_its_own_and_other_threads_keep_all_cores(set_threads):
    def model(pixels):
        all_at_work.wait(PATIENCE)
        seen.add((len(pixels), torch.get_num_threads()))
        return first_pixel(pixels)

    seen = set()
    all_at_work = threading.Barrier(3)
    set_threads(3)
    assert features_of(encode_on_each_core(numbered, 30, model))[:, 0, 0].tolist() == list(range(30))
    assert seen == {(1, 1)}
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3


def test_workers_keep_to_the_reference_back_end():
    def model(pixels):
        seen.append(fk.backend_for(pixels.float()))
        return first_pixel(pixels)

    seen = []
    with fk.backend("reference"):
        list(encode_on_each_core(numbered, 2, model))
    assert seen == ["reference"] * 2


def in_batches_of_four(decode, count, model):
    return encode_in_batches(decode, count, model, CPU, 4)


@pytest.mark.parametrize("loop", [encode_on_each_core, in_batches_of_four])
def test_an_unreadable_image_keeps_its_place_and_costs_no_other_its_work(loop):
    def decode(number):
        decoded.append(number)
        if number in unreadable:
            raise UnreadableImageError(f"no {number}")
        return numbered(number)

    decoded = []
    unreadable = {0, 4, 5, 6, 7, 9, 13}  # among them a whole batch, and the last image
    for number, outcome in enumerate(loop(decode, 14, first_pixel)):
        if number in unreadable:
            assert str(outcome) == f"no {number}"
        else:
            assert (outcome.key, outcome.features[0, 0]) == (str(number), number)
    assert sorted(decoded) == list(range(14))


@pytest.mark.parametrize("loop", [encode_on_each_core, in_batches_of_four])
def test_a_reader_that_stops_leaves_no_thread_and_little_work(loop):
    def decode(number):
        decoded.append(number)
        return numbered(number)

    decoded = []
    before = set(threading.enumerate())
    outcomes = loop(decode, 10_000, first_pixel)
    next(outcomes)
    outcomes.close()
    assert len(decoded) <= 12 and set(threading.enumerate()) <= before


def test_a_gpu_has_the_next_batch_before_the_host_waits_for_this_one(pretend, monkeypatch):
    class Event:
        def __init__(self):
            self.batch = log[-1].removeprefix("launch ")

        def synchronize(self):
            log.append(f"wait {self.batch}")

    def model(pixels):
        assert pixels.is_cuda and len(pixels) == 2
        log.append(f"launch {int(pixels[0, 0, 0, 0]) // 2}")
        return first_pixel(pixels)

    log = []
    monkeypatch.setattr(pretend.Stream, "record_event", lambda _: Event())
    with pretend.PretendDevice():
        for regions in encode_in_batches(numbered, 5, model, CUDA, 2):
            log.append(f"write {regions.features[0, 0]:.0f}")
    assert ", ".join(log) == (
        "launch 0, launch 1, wait 0, write 0, write 1, launch 2, wait 1, write 2, write 3, wait 2, write 4"
    )


def test_a_gpu_takes_files_in_larger_batches_than_a_question(pretend, files, tmp_path, monkeypatch):
    def counted(encoder, pixels):
        sizes.append(len(pixels))
        return features(encoder, pixels)

    save("siglip", tmp_path / "model")
    on_cpu = choose_encoder(str(tmp_path / "model"), CPU, precision="fp32")
    expected = features_of(on_cpu.encode_files(files, {}))
    sizes = []
    features = Encoder.features
    monkeypatch.setattr(Encoder, "features", counted)
    with pretend.real_or_pretend_gpu():
        encoder = Encoder(on_cpu.config, CUDA)
        np.testing.assert_allclose(features_of(encoder.encode_files(files, {})), expected, atol=5e-3)
        np.testing.assert_allclose(features_of(encoder(PICTURES[:1], ["0"])), expected[:1], atol=5e-3)
    assert sizes == [128, 32]


def test_files_are_hashed_by_the_threads_that_decode_them(files, encoder, tmp_path, monkeypatch):
    def noted(content):
        hashing_threads.add(threading.current_thread())
        return content_hash(content)

    (tmp_path / "linked.png").symlink_to("3.png")
    (tmp_path / "linked").symlink_to(tmp_path)
    files |= {"a link": tmp_path / "linked.png", "in a linked folder": tmp_path / "linked" / "4.png"}
    hashing_threads = set()
    monkeypatch.setattr(encoder_module, "content_hash", noted)
    loaded = choose_encoder(str(encoder), CPU)
    assert {(image.path, image.file_hash) for image in loaded.encode_files(files, {})} == {(None, "")}
    origins = [(image.path, image.file_hash) for image in loaded.encode_files(files, {}, records_origin=True)]
    assert origins == [(str(file.resolve()), content_hash(file)) for file in files.values()]
    assert hashing_threads and threading.current_thread() not in hashing_threads


def test_a_stopped_prepare_goes_on_with_other_cores(
    source, pictures, encoder, encoded, tmp_path, monkeypatch, set_threads
):
    def prepare(out):
        api.prepare(source, images=pictures, encoder=str(encoder), out=tmp_path / out, device="cpu")
        return {path.name: path.read_bytes() for path in (tmp_path / out).iterdir()}

    def stopping(writer, *arguments):
        if len(writer.entries) == 7:
            raise KeyboardInterrupt
        add(writer, *arguments)

    whole = prepare("whole")
    add = StoreWriter.add
    set_threads(3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoreWriter, "add", stopping)
        prepare("stopped")
    set_threads(1)
    assert prepare("stopped") == whole
    assert encoded == [encoded[0], encoded[0], encoded[0] - 7]
