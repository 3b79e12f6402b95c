"""Each test tries to get training data back out of an export. The data is synthetic, and its names are invented."""

import json
import shutil
import zlib
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from fastvqa import InputError, Predictor, api
from fastvqa.ingest.prepared import open_data
from tests.support import tiny
from tests.support.backbones import save_backbone, shallow
from tests.support.stored import FORMATS, assert_same_figures, files_that_hold

SHORT = {"epochs": 2, "width": 16, "word_width": 8, "precision": "fp32", "device": "cpu"}
ANSWERS, WIDTH = 50, 128
NAMES = [f"{first}{last}" for first in ("zeb", "qui", "vor", "xan") for last in ("lik", "dor", "mup")]
NAMED = [f"Does {name} {name}son have it?" for name in NAMES]
OF_ONE_PATIENT = "Yorvik Plim: what is it?"
RARE_PAIR = "It is what?"  # of common words
EARLIER = FORMATS[2] / "with-rows"  # a run of format 3 on such data, with a memory of rows


def write_source(folder):
    """Each answer has two training images. Returns those images' features."""
    random, rows, features = np.random.RandomState(0), {}, {}
    looks = random.randn(ANSWERS, 1, WIDTH)
    for split, each in {"train": 2, "val": 3, "test": 1}.items():
        for number in range(ANSWERS * each):
            image = f"{split}{number}"
            features[image] = np.float32(looks[number % ANSWERS] + 0.7 * random.randn(1, WIDTH))
            row = {"image": image, "patient_id": image, "question": "What is it?", "question_type": "finding"}
            rows.setdefault(split, []).append(row | {"answer": f"thing {number % ANSWERS}"})
    train = rows["train"]
    train += [row | {"question": text} for row, text in zip(train, [*NAMED, RARE_PAIR], strict=False)]
    for row in train[20:45]:  # enough for an opening, and for a type
        row |= {"patient_id": "one", "question": OF_ONE_PATIENT, "question_type": "about yorvik"}
    rows["test"][0]["question_type"] = "about tesska"
    (folder / "features").mkdir(parents=True)
    for image, array in features.items():
        np.save(folder / "features" / f"{image}.npy", array)
    for split, own in rows.items():
        tiny.write_csv(folder / f"{split}.csv", own)
    return torch.tensor(np.concatenate([array for image, array in features.items() if image.startswith("train")]))


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Holds `data`, a default `run` and its `export`, and the training images' features."""
    folder = tmp_path_factory.mktemp("private")
    torch.save(write_source(folder / "source"), folder / "features.pt")
    api.prepare(folder / "source", features=folder / "source/features", near_copies=False, out=folder / "data")
    assert api.train(folder / "data", folder / "run", **SHORT).metrics["memory_weight"]
    api.export(folder / "run", out=folder / "export")
    return folder


def images_with_a_row(export, features):
    """Counts the images whose key is the end of a row of any tensor."""
    tensors = load_file(export / "model.safetensors")
    keys = F.normalize((features - tensors["model.memory.picture_centre"]) @ tensors["model.memory.picture_axes"])
    tables = [table.float() for tensor in tensors.values() if tensor.ndim == 2 for table in (tensor, tensor.T)]
    rows = torch.cat([table[:, -keys.shape[1] :] for table in tables if table.shape[1] >= keys.shape[1]])
    return int(((keys @ F.normalize(rows).T).amax(1) > 0.99).sum())


def hashes_kept(export, text):
    """Returns those of the text's words and pairs of words whose hashes the export has."""
    hashes = load_file(export / "model.safetensors")["familiarity.phrases"].tolist()
    words = text.lower().replace("?", "").replace(":", "").split()
    return {phrase for phrase in (*words, *map(" ".join, pairwise(words))) if zlib.crc32(phrase.encode()) in hashes}


def assert_no_rare_wording(export):
    assert not files_that_hold(export, *NAMES, "yorvik", "tesska", RARE_PAIR)
    assert all(hashes_kept(export, text) == {"does", "have", "it", "have it"} for text in NAMED)
    assert hashes_kept(export, OF_ONE_PATIENT) == {"what", "is", "it", "what is", "is it"}
    assert hashes_kept(export, RARE_PAIR) == {"what", "is", "it"}


def test_no_tensor_has_a_row_for_a_training_image(place):
    assert images_with_a_row(place / "export", torch.load(place / "features.pt")) == 0


def test_the_memory_s_axes_do_not_span_the_training_images(place):
    """With fewer images than channels they could, and only those images would lie in the span."""
    tensors, features = load_file(place / "export/model.safetensors"), torch.load(place / "features.pt").half().float()
    standardised = (features - tensors["model.memory.picture_centre"]) / features.var(0)
    axes = tensors["model.memory.picture_axes"]
    rest = standardised.T - axes @ torch.linalg.lstsq(axes, standardised.T).solution
    assert (rest.norm(dim=0) / standardised.norm(dim=1)).min() > 0.05


def test_no_word_pair_type_or_opening_of_a_few_groups_is_kept(place):
    assert_no_rare_wording(place / "export")
    assert "just by asking about it" in (place / "export/README.md").read_text()


def test_the_run_and_its_export_answer_rare_wordings_alike(place):
    features = torch.load(place / "features.pt")[:1].numpy()
    run, export = (Predictor(place / name, "cpu") for name in ("run", "export"))
    for text in (NAMED[0], OF_ONE_PATIENT, RARE_PAIR):
        assert run.ask(text, features=features) == export.ask(text, features=features)


@pytest.mark.slow
def test_the_onnx_files_hold_no_more(place, tmp_path):
    export = api.export(place / "run", out=tmp_path / "e", onnx=True)
    assert_no_rare_wording(export)
    graph = (export / "model.onnx").read_bytes() + (export / "model.onnx.data").read_bytes()
    assert np.int64(zlib.crc32(b"have it")).tobytes() in graph
    assert not any(np.int64(zlib.crc32(name.encode())).tobytes() in graph for name in NAMES)


@pytest.fixture(scope="module")
def lax_run(place):
    api.train(place / "data", place / "lax", min_word_groups=1, **SHORT)
    return place / "lax"


def test_a_run_may_be_told_to_keep_every_word(lax_run, tmp_path):
    export = api.export(lax_run, out=tmp_path / "e")
    assert sorted(files_that_hold(export, NAMES[0])) == ["model.safetensors", "vocabulary.json"]
    assert len(hashes_kept(export, NAMED[0])) == 9
    assert "names included" in (export / "README.md").read_text()


def test_the_rare_words_of_a_source_run_do_not_reach_the_export(place, lax_run, tmp_path):
    api.train(place / "data", tmp_path / "r", init_from=lax_run, **SHORT)
    export = api.export(tmp_path / "r", out=tmp_path / "e")
    assert_no_rare_wording(export)
    before, after = (Predictor(folder, "cpu").trained for folder in (tmp_path / "r", export))
    for trained in (before, after):
        assert "what" in trained.vocabulary.words
    vectors = [
        each.model.backbone.question.embedding(each.model.backbone.tokenise(["what is it"])) for each in (before, after)
    ]
    assert torch.equal(*vectors)


def test_data_in_which_no_word_is_common_is_refused_with_the_cure(tmp_path):
    rows = [{"image": f"p{n}", "question": f"word{n}", "answer": f"a{n % 2}"} for n in range(30)]
    data = api.prepare(tiny.write_csv(tmp_path / "train.csv", rows), no_images=True, out=tmp_path / "data")
    with pytest.raises(InputError, match="--min-word-groups 1"):
        api.train(data, tmp_path / "r", **SHORT)


def test_no_memory_is_inherited_through_every_run_that_starts_from_it(place, tmp_path):
    def has_memory(name, **settings):
        return bool(api.train(place / "data", tmp_path / name, **SHORT, **settings).metrics["memory_weight"])

    assert not has_memory("first", memory=False)
    assert not has_memory("second", init_from=tmp_path / "first")
    assert not has_memory("third", init_from=tmp_path / "second")
    assert has_memory("asked for", init_from=tmp_path / "third", memory=True)


def test_a_tuned_table_of_tokens_does_not_show_which_rare_ones_it_saw(source, tmp_path):
    """Without weight decay, a row that differs from the published one was trained."""
    rows = [{"image": f"train{n}", "question": "What colour is it?", "answer": f"a{n % 2}"} for n in range(30)]
    rows[0]["question"] = "Which shape?"
    val = [row | {"image": f"val{n}"} for n, row in enumerate(rows[1:11])]
    files = {name: tiny.write_csv(tmp_path / f"{name}.csv", own) for name, own in (("train", rows), ("val", val))}
    data = api.prepare(split=files, features=source / "features", out=tmp_path / "data").path
    model = save_backbone("bert", tmp_path / "bert")
    tiny.train(data, tmp_path / "r", *shallow(model), "--weight-decay", 0, "--pretrained-lr", 0.01, "--keep", "last")
    export = api.export(tmp_path / "r", out=tmp_path / "e")
    published, tuned = (
        next(table for name, table in load_file(folder / "model.safetensors").items() if "word_embeddings" in name)
        for folder in (model, export)
    )
    tokens = json.loads((export / "backbone/tokenizer.json").read_text())["model"]["vocab"]
    changed = {token for token, row in tokens.items() if not torch.equal(published[row], tuned[row])}
    assert "colour" in changed and "shape" in tokens and "shape" not in changed


def moved_from_its_data(run, to):
    record = json.loads((run / "run.json").read_text())
    for data in ("data", "calibration_data"):
        record[data]["path"] = "gone"
    (shutil.copytree(run, to) / "run.json").write_text(json.dumps(record))
    return to


def test_a_run_with_a_memory_of_rows_answers_as_before():
    found = api.evaluate(EARLIER / "run", data=EARLIER / "data", device="cpu").metrics
    assert_same_figures(found, json.loads((EARLIER / "run/metrics.json").read_text()), 1e-4)


def test_exporting_an_earlier_run_takes_out_its_rows_and_words_and_tests_its_thresholds_again(tmp_path):
    run, data = moved_from_its_data(EARLIER / "run", tmp_path / "r"), open_data(EARLIER / "data")
    rows = sorted({data.store.rows[question.image] for question in data.split("train")})
    features = torch.tensor(np.concatenate([regions for regions, _ in data.store.read(rows)])).float()
    assert images_with_a_row(run, features) == len(features) == 100 and files_that_hold(run, *NAMES)

    before, export = tiny.snapshot(run), api.export(run, out=tmp_path / "e", data=EARLIER / "data")
    assert images_with_a_row(export, features) == 0 and tiny.snapshot(run) == before
    assert_no_rare_wording(export)
    old, new = (json.loads((folder / "metrics.json").read_text()) for folder in (run, export))
    assert new["memory_weight"] and new["splits"]["test"]["accuracy"] > 0.8
    assert new["risk"] != old["risk"]
    found = api.evaluate(export, data=EARLIER / "data", device="cpu").metrics
    assert_same_figures(found, new, 1e-6)
    assert found["risk"] == new["risk"]


def test_an_earlier_run_without_its_data_is_refused_with_the_cure(data, tmp_path):
    with_rows = moved_from_its_data(EARLIER / "run", tmp_path / "rows")
    without = moved_from_its_data(FORMATS[2] / "rmlvqa", tmp_path / "words")
    for run, options, message in (
        (with_rows, {"keep_rare_words": True}, "a row for each training image.* --data, or train again"),
        (with_rows, {"data": data}, "not the data on which the run was trained"),
        (without, {}, "may know words.* --data, or give --keep-rare-words"),
    ):
        with pytest.raises(InputError, match=message):
            api.export(run, out=tmp_path / "e", **options)
    assert "names included" in (api.export(without, out=tmp_path / "e", keep_rare_words=True) / "README.md").read_text()
