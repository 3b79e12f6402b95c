"""Every command of docs/how-to/reproduce.md, at toy size, on synthetic files with the published names and fields."""

import base64
import csv
import importlib
import io
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from fastvqa.engine.plugins import read_config, used_settings
from fastvqa.ingest.prepared import open_data
from fastvqa.runs import finishing
from fastvqa.settings import flag
from tests.support import ROOT, checkpoints, published
from tests.support.backbones import save_backbone

TOY = {"epochs": 1, "min_answer_count": 1, "width": 8, "joint_width": 8, "word_width": 4, "layers": 1, "grid_size": 3}
# The pictures of each cut of COCO, by number. LXMERT's minival and AdVQA are parts of val2014, as dev and test are.
TRAIN, DEV, TEST = range(100, 108), range(200, 208), range(208, 212)
VAL, MINIVAL, ADVQA = [*DEV, *TEST], range(202, 212), range(209, 212)


def blocks(language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/how-to/reproduce.md").read_text(), re.S))


def commands():
    """As bash expands them: each is a module and its arguments."""
    script = "set -eu; python() { printf '%s\\t' \"${@:2}\"; echo; }\n" + blocks("sh")
    lines = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    return [line.split("\t")[:-1] for line in lines.splitlines()]


def name(number):
    return f"COCO_{'train' if number in TRAIN else 'val'}2014_{number:012}"


def answer(number):
    return published.COLOURS[number % 2]


def write_official(questions, annotations, numbers, bare=False):
    asked = [{"question_id": n, "image_id": n, "question": "What colour is it?"} for n in numbers]
    notes = [
        {"question_id": n, "image_id": n, "answers": published.crowd(answer(n)), "multiple_choice_answer": answer(n)}
        for n in numbers
    ]
    published.write(Path(questions), asked if bare else {"questions": asked})
    published.write(Path(annotations), notes if bare else {"annotations": notes})


def write_imdb(path, numbers, name=name):
    records = [
        {"image_name": name(n), "image_id": n, "question_id": n, "feature_path": f"{name(n)}.npy"}
        | {"question_str": "What colour is it?", "answers": [answer(n)] * 10, "multiple_choice_answer": answer(n)}
        for n in numbers
    ]
    published.write_imdb(Path(path), records)


def write_lmdb(path, name):
    size = {"image_width": 8, "image_height": 8}
    published.write_lmdb(Path(path), {name(n): published.regions(n) | size for n in [*TRAIN, *VAL]})


def write_lxmert_tsv(path, numbers):
    def row(number):
        arrays = [np.zeros(3, "i8"), np.ones(3, "f4")] * 2 + [
            published.regions(number)[k] for k in ("bbox", "features")
        ]
        cells = [base64.b64encode(array.tobytes()).decode() for array in arrays]
        return "\t".join([name(number), "8", "8", *cells[:4], "3", *cells[4:]]) + "\n"

    published.write(Path(path), "".join(map(row, numbers)))


def write_downloads(encoder):
    for split, other, numbers in (("train", "train", TRAIN), ("val", "test", VAL)):
        v2, cp = f"mscoco_{split}2014", f"vqa-cp/vqacp_v2_{other}"
        write_official(f"vqa-v2/v2_OpenEnded_{v2}_questions.json", f"vqa-v2/v2_{v2}_annotations.json", numbers)
        write_official(f"{cp}_questions.json", f"{cp}_annotations.json", numbers, bare=True)
        write_lxmert_tsv(f"lxmert/{split}2014_obj36.tsv", numbers)
        write_imdb(f"mmf/imdb_vizwiz_{split}.npy", numbers, "VizWiz_{:08}".format)
        Path(f"clip/{split}2014").mkdir(parents=True)
        pictures = {n: f"VizWiz_{split}_{n:08}.jpg" for n in numbers}
        records = [{"image": pictures[n], "question": "What?", "answers": published.crowd(answer(n))} for n in numbers]
        published.write(Path(f"vizwiz/Annotations/{split}.json"), records)
        for n in numbers:
            published.write(Path(f"vizwiz/{split}/{pictures[n]}"), published.png(n))
            published.write(Path(f"coco/{split}2014/{name(n)}.jpg"), published.png(n))
            grid = np.random.RandomState(n).rand(1, 8, 2, 2 + n % 2).astype("f4")
            torch.save(torch.from_numpy(grid), f"clip/{split}2014/{n}.pth")
    advqa = "mscoco_val2017_advqa"
    write_official(f"advqa/v1_OpenEnded_{advqa}_questions.json", f"advqa/v1_{advqa}_annotations.json", ADVQA)
    write_imdb("mmf/imdb_train2014.npy", TRAIN)
    write_imdb("reliable_vqa/imdb_val2014-dev.npy", DEV)
    write_imdb("reliable_vqa/imdb_val2014-test.npy", TEST)
    write_lmdb("mmf/trainval2014.lmdb", name)
    write_lmdb("mmf/detectron.lmdb", "VizWiz_{:08}".format)
    minival = [{"img_id": name(n), "question_id": n, "sent": "What is it?", "label": {"red": 0.9}} for n in MINIVAL]
    published.write(Path("lxmert/minival.json"), minival)
    published.write_tsv(Path("trainval_36.tsv"), {n: n for n in [*TRAIN, *VAL]})
    published.write(Path("glove.6B.300d.txt"), "colour 0.1 0.2 0.3 0.4\n")
    published.pathvqa(Path())

    # transformers takes a folder in the place of the hub's model of that name.
    shutil.copytree(encoder, "microsoft/resnet-50")
    save_backbone("lxmert", "unc-nlp/lxmert-base-uncased")
    save_backbone("visualbert", "uclanlp/visualbert-vqa-coco-pre")
    checkpoints.write("beit3", Path("beit3"))
    checkpoints.write("vilbert", Path("vilbert"))
    shutil.copytree("vilbert", "google-bert/bert-base-uncased")
    shutil.copytree(ROOT / "configs", "configs")


def toy_flags(arguments):
    config = read_config(Path(arguments[arguments.index("--config") + 1]))
    sizes, used = TOY | checkpoints.SIZES.get(config.get("backbone"), {}), used_settings(config)
    return [word for setting, size in sizes.items() if setting in used for word in (flag(setting), str(size))]


def test_every_config_is_used_or_explained():
    used = {word for command in commands() for word in command if word.startswith("configs/")}
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("configs/*/*")} - used == {"configs/glen/vilt.toml"}


@pytest.mark.slow
def test_every_command_runs(encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(finishing, "write_report", lambda *arguments: None)  # its charts would take most of the time
    write_downloads(encoder)
    exec(blocks("python"), {})
    tables = []
    for module, *arguments in commands():
        extra = [*toy_flags(arguments), "--precision", "fp32"] if module == "fastvqa.train" else []
        capsys.readouterr()
        importlib.import_module(module).main([*arguments, *extra, "--device", "cpu"])
        if arguments[-2:] == ["--table", "csv"]:
            tables.append(list(csv.DictReader(io.StringIO(capsys.readouterr().out))))

    minival = open_data(Path("data/minival"))
    assert sorted(q.id for split in ("val", "test") for q in minival.split(split)) == list(MINIVAL)
    for table in tables[:6]:  # five rows for each backbone, in distribution and mixed
        for split in ("test", "90% test + 10% advqa"):
            rows = [row for row in table if row["split"] == split]
            assert len(rows) == 5 and all(row["ece_consensus"] and row["coverage/0.01"] for row in rows)
    assert [len(table) for table in tables[6:]] == [4, 4, 7, 3, 2, 2, 2, 2]
