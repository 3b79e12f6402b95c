"""`--text-encoder`: the frozen sentence model, its read-out, and whole runs with both."""

import json
import os
import runpy
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tqdm
import transformers
from safetensors.torch import load_file

from fastvqa import InputError, Predictor, api
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.engine.plugins import resolve
from fastvqa.models import text_encoder
from fastvqa.models.bert import Bert
from fastvqa.models.readout import SentenceReadout
from fastvqa.models.text_encoder import DEFAULT_TEXT_ENCODER, open_text_encoder
from fastvqa.models.updn import UpDn
from fastvqa.runs import readout_fit
from fastvqa.utils import hub
from tests.support import ROOT, painted, python, tiny
from tests.support.pretend_device import PretendDevice
from tests.support.stored import files_that_hold

# The synthetic sentence model gives each of these the vector of a word that training has.
SYNONYMS = {"hue": "colour", "upper": "top", "dim": "dark"}
WORDS = ["what", "colour", "is", "it", "the", "top", "dark", "which", "picture", "now", "here", "?", *SYNONYMS]
TEXTS = ["what colour is it", "top", "is the top dark", "which picture is it", "zebra " * 200]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
FLAGS = "--epochs", 4, "--lr", 0.02, "--width", 32, "--batch-size", 32


class Subclass(UpDn):
    pass


def asked(texts):
    return Questions.of(Question(row, "", text) for row, text in enumerate(texts))


def save_sentence_model(folder, family="Bert", kind="Model"):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer(vocab={token: row for row, token in enumerate(tokens)}).save_pretrained(folder)
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(vocab_size=len(tokens), initializer_range=0.1, **SIZES)
    model = getattr(transformers, family + kind)(config)
    table = model.get_input_embeddings().weight.data.mul_(10)
    for synonym, word in SYNONYMS.items():
        table[tokens.index(synonym)] = table[tokens.index(word)]
    model.save_pretrained(folder)
    return str(folder)


def by_transformers(name, texts):
    tokens = hub.load_tokenizer(name)([text + "?" for text in texts], truncation=True, max_length=128)["input_ids"]
    model = hub.load("AutoModel", name).half().float()
    with torch.no_grad():
        return torch.cat([model(torch.tensor([ids])).last_hidden_state.mean(1) for ids in tokens])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_sentence_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def worded_data(painted_source, encoder, tmp_path_factory):
    """The painted images, with each question in eight wordings, and one patient's name in a question."""
    source = tmp_path_factory.mktemp("worded")
    for split in ("train", "val", "test"):
        header, *rows = (painted_source / f"{split}.csv").read_text().splitlines()
        endings = ["", " now", " here", " here now", " now here", " now now", " here here", " picture"]
        rows = [row.replace("?", endings[number // 2 % 8] + "?") for number, row in enumerate(rows[:160])]
        rows[0] = rows[0].replace("?", " ramirez?")
        (source / f"{split}.csv").write_text("\n".join([header, *rows]))
    out = source.with_name("worded-data")
    images = painted_source / "images"
    return api.prepare(source, images=images, encoder=encoder, precision="fp32", near_copies=False, out=out).path


@pytest.fixture(scope="module")
def worded_run(worded_data, bert, tmp_path_factory):
    """A finished run, whose text encoder's folder is gone."""
    folder = tmp_path_factory.mktemp("worded-run")
    tiny.train(worded_data, folder / "run", "--text-encoder", shutil.copytree(bert, folder / "gone"), *FLAGS)
    shutil.rmtree(folder / "gone")
    return folder / "run"


@pytest.fixture
def run_texts(monkeypatch):
    """The texts on which a sentence model is run, from an empty cache."""
    texts = []
    encode = text_encoder.TextEncoder._encode
    monkeypatch.setattr(text_encoder.TextEncoder, "_encode", lambda self, new: texts.extend(new) or encode(self, new))
    text_encoder._cached.clear()
    return texts


@pytest.mark.parametrize(("family", "kind"), [("Bert", "Model"), ("Bert", "ForMaskedLM"), ("Electra", "Model")])
def test_vectors_are_those_of_transformers_and_survive_saving(family, kind, tmp_path):
    name = save_sentence_model(tmp_path / "model", family, kind)
    encoder = open_text_encoder(name)
    expected = by_transformers(name, TEXTS)
    assert isinstance(encoder._model, Bert) == (family == "Bert")
    torch.testing.assert_close(encoder(asked(TEXTS)), expected)
    encoder.save(tmp_path / "saved")
    shutil.rmtree(name)
    saved = open_text_encoder(name, tmp_path / "saved")
    assert saved.digest == encoder.digest
    torch.testing.assert_close(saved.module()(saved.tokens(asked(TEXTS))), expected)


@pytest.mark.slow
def test_the_default_model_gives_the_vectors_of_transformers():
    try:
        encoder = open_text_encoder(DEFAULT_TEXT_ENCODER)
    except InputError as error:
        pytest.skip(str(error))
    expected = by_transformers(DEFAULT_TEXT_ENCODER, TEXTS)
    torch.testing.assert_close(encoder(asked(TEXTS)), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_bert_runs_without_transformers_and_the_engine_without_tokenizers(bert):
    check = "import sys, fastvqa.engine, fastvqa.models.text_encoder as module; assert 'tokenizers' not in sys.modules"
    python("-c", f"{check}; module.open_text_encoder({bert!r}); assert 'transformers' not in sys.modules")


def test_a_vector_depends_on_neither_form_nor_batch_and_the_cache_is_bounded(bert, run_texts, monkeypatch):
    encoder = open_text_encoder(bert)
    together = encoder(asked([*TEXTS, "WHAT colour, is it?!", TEXTS[1]]))
    assert torch.equal(together[-2:], together[:2]) and len(run_texts) == len(TEXTS)
    text_encoder._cached.clear()
    monkeypatch.setattr(text_encoder, "_MAX_CACHED", 2)
    with ThreadPoolExecutor(4) as threads:
        alone = torch.cat(list(threads.map(lambda text: encoder(asked([text])), TEXTS * 4)))
    torch.testing.assert_close(alone, together[: len(TEXTS)].repeat(4, 1))
    assert len(text_encoder._cached) == 2


def test_a_model_that_cannot_serve_is_refused_with_the_cure(bert, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    without_tokenizer = shutil.copytree(bert, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "vocab*"))
    causes = {"nobody/nothing": "cannot be had", encoder: "not an encoder of text", without_tokenizer: "no tokenizer"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"--text-encoder none.*{cause}"):
            open_text_encoder(str(name))


def test_it_is_the_default_only_for_small_updn_on_a_downloaded_encoder():
    def default(questions=1000, has_hub_encoder=True, **choices):
        return resolve(choices, questions, has_hub_encoder=has_hub_encoder).text_encoder

    assert default() == default(method="glen") == DEFAULT_TEXT_ENCODER
    others = default(has_hub_encoder=False), default(10**5), default(backbone=f"{__name__}:Subclass")
    assert set(others) == {"none"}


def test_prepare_fetches_it_and_training_then_needs_no_network(
    source, pictures, encoder, bert, tmp_path, monkeypatch, capsys, no_network
):
    def put_in_cache(name, folder):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    put_in_cache("some/vit", encoder)
    tiny.prepare(source, "--images", pictures, "--encoder", "some/vit", "--out", tmp_path / "data")
    assert "the data is ready, but the text encoder" in capsys.readouterr().err
    with pytest.raises(InputError, match="--text-encoder none"):
        api.train(tmp_path / "data", out=tmp_path / "run", epochs=1)
    put_in_cache(DEFAULT_TEXT_ENCODER, bert)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    tiny.train(tmp_path / "data", tmp_path / "run")
    assert text_encoder.has_saved_text_encoder(tmp_path / "run/backbone")


def test_the_share_follows_how_well_the_vectors_predict_the_encodings():
    kinds = torch.arange(60) % 3
    encoded = torch.randn(3, 8)[kinds]
    meaningful = torch.randn(3, 32)[kinds] + 0.1 * torch.randn(60, 32)
    shares = []
    for sentences in (meaningful, torch.randn(60, 32), torch.ones(60, 32), torch.ones(1, 32)):
        readout = SentenceReadout(["word"], 32, 8)
        readout.fit(sentences, encoded[: len(sentences)], seed=0)
        shares.append(float(readout.share))
    assert shares == [1, 0, 0, 0]


@pytest.mark.parametrize(("harmless_up_to", "share"), [(1, 0.8), (0.5, 0.4), (0.1, 0)])
def test_a_share_by_which_val_loses_is_cut(harmless_up_to, share):
    found = torch.tensor(0.8)
    readout_fit._cut_harmful_shares([found], lambda: np.arange(20) % 2 * float(found <= harmless_up_to))
    assert float(found) == pytest.approx(share)


def test_known_wordings_are_answered_as_without_it_and_paraphrases_as_they_are(
    worded_run, worded_data, painted_source, tmp_path
):
    tiny.train(worded_data, tmp_path / "plain", *FLAGS)
    plain_weights = load_file(tmp_path / "plain/checkpoint.safetensors")
    weights = load_file(worded_run / "checkpoint.safetensors")
    assert all(torch.equal(weights[name], tensor) for name, tensor in plain_weights.items() if "member" in name)

    def answers(run, *texts):
        predictor = Predictor(run, "cpu")
        images = sorted(painted_source.glob("images/test*"))
        return np.array([predictor.ask(text, image).answer for text in texts for image in images])

    original = answers(worded_run, *painted.QUESTIONS)
    paraphrases = "is hue", "what upper dim"
    assert (answers(tmp_path / "plain", *painted.QUESTIONS) == original).all()
    assert (answers(worded_run, *paraphrases) == original).mean() > 0.9
    assert (answers(tmp_path / "plain", *paraphrases) == original).mean() < 0.6


def test_an_ensemble_runs_one_model_once_on_each_wording_and_fits_no_rare_word(
    worded_data, bert, run_texts, tmp_path, monkeypatch
):
    fitted = []
    wordings = readout_fit._wordings
    monkeypatch.setattr(readout_fit, "_wordings", lambda *inputs: fitted.append(wordings(*inputs)) or fitted[-1])
    tiny.train(worded_data, tmp_path / "run", "--text-encoder", bert, "--method", "glen")
    assert len(run_texts) == len(set(run_texts)) > 16
    assert len(fitted[0]) == 16 and not any("ramirez" in text for text in fitted[0].text)
    backbones = [member.backbone for member in Predictor(tmp_path / "run", "cpu").trained.model.members]
    assert all(backbone.text_encoder is backbones[0].text_encoder for backbone in backbones)
    assert all(backbone.sentence_readout.is_fitted for backbone in backbones)


def test_an_inherited_rare_word_is_not_fitted_and_the_export_drops_it(worded_data, bert, tmp_path, monkeypatch):
    tiny.train(worded_data, tmp_path / "source", "--text-encoder", bert, "--min-word-groups", 1)
    fitted = []
    wordings = readout_fit._wordings
    monkeypatch.setattr(readout_fit, "_wordings", lambda *inputs: fitted.append(wordings(*inputs)) or fitted[-1])
    tiny.train(worded_data, tmp_path / "run", "--init-from", tmp_path / "source", "--min-word-groups", 3)
    assert "ramirez" in Predictor(tmp_path / "run", "cpu").trained.vocabulary.words
    assert not any("ramirez" in text for text in fitted[0].text)
    exported = api.export(tmp_path / "run", out=tmp_path / "export")
    assert not files_that_hold(exported, "ramirez")
    assert Predictor(exported, "cpu").trained.model.backbone.sentence_readout.is_fitted


def test_a_run_goes_on_and_is_exported_with_its_own_copy(worded_run, worded_data, bert, tmp_path):
    def readout_of(run):
        return Predictor(run, "cpu").trained.model.backbone.sentence_readout

    tiny.train(worded_data, tmp_path / "child", "--init-from", worded_run, "--width", 32, "--epochs", 1)
    assert readout_of(tmp_path / "child").is_fitted
    tiny.train(worded_data, tmp_path / "none", "--init-from", worded_run, "--width", 32, "--text-encoder", "none")
    assert readout_of(tmp_path / "none") is None
    tiny.train(worded_data, tmp_path / "again", "--init-from", tmp_path / "none", "--width", 32, "--text-encoder", bert)
    assert readout_of(tmp_path / "again").is_fitted
    api.train(out=shutil.copytree(worded_run, tmp_path / "longer"), resume=True, epochs=5)
    assert readout_of(tmp_path / "longer").share > 0

    exported = api.export(worded_run, out=tmp_path / "export")
    assert torch.equal(readout_of(exported).coefficients, readout_of(worded_run).coefficients)
    assert "backbone/text-encoder/" in (exported / "README.md").read_text()
    for file in filter(os.path.isfile, exported.rglob("*")):
        assert os.fsencode(tmp_path.parent) not in file.read_bytes()


def test_a_stopped_run_resumes_on_the_graph_step_of_a_gpu(worded_data, bert, tmp_path, monkeypatch):
    flags = "--text-encoder", bert, "--device", "cuda", "--epochs", 1, "--batch-size", 80, *tiny.STEADY
    with PretendDevice():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(tqdm.tqdm, "update", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
            tiny.train(worded_data, tmp_path / "run", *flags)
        assert tiny.train(worded_data, tmp_path / "run", *flags, "--resume")["step"] == "captured"
    assert Predictor(tmp_path / "run", "cpu").trained.model.backbone.sentence_readout.is_fitted


@pytest.mark.slow
def test_the_onnx_example_reads_paraphrases_as_the_run_does(worded_run, painted_source, tmp_path):
    pytest.importorskip("onnxruntime")
    exported = api.export(worded_run, out=tmp_path / "export", onnx=True)
    assert (exported / json.loads((exported / "onnx.json").read_text())["tokenizer"]).is_file()
    example = runpy.run_path(str(ROOT / "examples/onnx_answer.py"))["Model"](exported)
    outputs = []
    run_graph = example.session.run
    example.session.run = lambda *inputs: outputs.append(run_graph(*inputs)) or outputs[-1]
    predictor = Predictor(worded_run, "cpu")
    for image in sorted(painted_source.glob("images/test*"))[:5]:
        for text in (*painted.QUESTIONS, "is hue", "what upper dim", "is " * 200):
            wanted = predictor.ask(text, image)
            assert example.ask(text, image, 1.0)["confidence"] == pytest.approx(wanted.confidence, abs=1e-3)
            assert example.answers[outputs[-1][0][0, 0]] == wanted.answer
