"""The manual's command line for each public data set, run as it is written there."""

import re
import shlex
from collections import Counter

import pytest

from fastvqa.ingest.prepared import open_data
from tests.support import ROOT, published, shared, tiny
from tests.support.scoring import score_answer

WHOLE = {"train": "train", "val": "val", "test": "test"}
# By the name of the data folder: what writes the stand-in, and which of its splits each prepared split must be.
SETS = {
    "vqa-v2": (published.vqa, {"train": "train", "test_val": "val"}),
    "ok-vqa": (published.vqa, {"train": "train", "test_val": "val"}),
    "vqa-cp": (published.vqa, {"train": "train", "test": "val"}),
    "advqa": (published.vqa, {"advqa": "val"}),
    "a-okvqa": (published.a_okvqa, WHOLE),
    "gqa": (published.gqa, {"train": "train", "val": "val", "test_dev": "test"}),
    "vizwiz": (published.vizwiz, WHOLE),
    "clevr": (published.clevr, WHOLE),
    "visual7w": (published.visual7w, WHOLE),
    "llava": (published.llava, {"train": "train"}),
    "vqa-rad": (published.vqa_rad, {"train": "train", "test": "test"}),
    "vqa-med": (published.vqa_med, WHOLE),
    "slake": (published.slake, WHOLE),
    "pathvqa": (published.pathvqa, WHOLE),
    "export": (published.hugging_face, WHOLE),
    "mmf": (published.mmf, {"train": "train", "test": "val"}),
}


def commands():
    section = (ROOT / "docs/how-to/public-data.md").read_text()
    lines = re.findall(r"^python -m fastvqa.prepare (.*)", section.replace("\\\n", " "), re.M)
    return {words[-1].removeprefix("data/"): words for words in map(shlex.split, lines)}


def test_every_command_is_tested():
    assert commands().keys() == SETS.keys()


@pytest.mark.parametrize("name", SETS)
def test_a_stand_in_loads(name, tmp_path, monkeypatch, encoder):
    write, splits = SETS[name]
    write(tmp_path)
    monkeypatch.chdir(tmp_path)
    words = commands()[name]
    tiny.prepare(*words, *([] if "--features" in words else ["--encoder", encoder]))
    data = open_data(tmp_path / "data" / name)
    assert list(data.sizes) == list(splits)
    for split, origin in splits.items():
        for question, (number, text, answer) in zip(data.split(split), published.rows(origin), strict=True):
            hidden = split == "test" and name in ("a-okvqa", "vizwiz", "clevr")
            assert (question.text, set(question.answers)) == (text, set() if hidden else {answer})
            if path := data.store.entries[data.store.rows[question.image]].path:
                assert (tmp_path / path).read_bytes() == published.png(number)
            else:
                ((features, _),) = data.store.read([data.store.rows[question.image]])
                assert (features == published.regions(number)["features"].astype("f2")).all()


def test_vqa_med_is_the_same_from_its_text_files_and_its_tables(tmp_path, capsys):
    source, flags = shared("data/vqa-med-2019"), ["--answer-separator", "#", "--no-images"]
    headers = ["--header", "image,question,answer", "--header", "image,_,question,answer"]
    tiny.prepare(source, *headers, *flags, "--out", tmp_path / "text")
    assert "train: All_QA_Pairs_train.txt\n" in capsys.readouterr().out
    tiny.prepare(source, *flags, "--out", tmp_path / "tables")
    assert "train: traindf.csv\n" in capsys.readouterr().out
    text, tables = open_data(tmp_path / "text"), open_data(tmp_path / "tables")
    assert text.sizes == tables.sizes == {"train": 12_792, "val": 2000, "test": 500}
    for split in text.sizes:  # the two copies list the questions in different orders, and have no ids
        ours, theirs = (Counter(q._replace(id=0) for q in data.split(split)) for data in (text, tables))
        # Whoever made the tables lost the quotation marks of one training answer.
        assert (ours - theirs).total() == (split == "train")
        assert [q._replace(answers=(q.answers[0].replace('"', ""),)) for q in ours - theirs] == list(theirs - ours)
    several = [q for q in text.split("test") if len(q.answers) > 1]
    assert len(several) == 12 and all(score_answer(a, q) == (1, True) for q in several for a in q.answers)
