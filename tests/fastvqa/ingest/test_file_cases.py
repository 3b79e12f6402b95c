"""Files that users bring, each with its right reading or with the refusal that leads to it."""

import json
import pickle
import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.ingest import reading
from fastvqa.ingest.migrations import upgrade_encoder
from fastvqa.ingest.names import FilenameIndex
from fastvqa.ingest.prepared import open_data
from fastvqa.ingest.splits import read_questions
from fastvqa.runs.preparing import prepare
from fastvqa.utils.errors import InputError
from fastvqa.vision import images
from fastvqa.vision.encoder import Encoder
from tests.support import RELEASED_FOLDERS, tiny
from tests.support.published import png, write, write_parquet, write_workbook
from tests.support.scoring import score_answer, soft_targets

TRIALS = 60
HEAD = "image,question,answer\n"
TWO = HEAD + "a,One?,red\nb,Two?,blue\n"


@pytest.fixture
def load(tmp_path, capsys):
    """Prepares a folder of these files, or the one file. Gives the splits, and leaves the output in `load.printed`."""

    def run(files, *flags):
        for name, content in (files if isinstance(files, dict) else {"all": files}).items():
            write(tmp_path / "in" / name, content)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        flags += () if {"--images", "--features", "--encoder"} & set(flags) else ("--no-images",)
        tiny.prepare(tmp_path / ("in" if isinstance(files, dict) else "in/all"), *flags, "--out", tmp_path / "out")
        run.data, run.printed = open_data(tmp_path / "out"), capsys.readouterr().out
        return {name: run.data.split(name) for name in run.data.sizes}

    (tmp_path / "in").mkdir()
    return run


def texts(splits):
    return {name: [q.text for q in questions] for name, questions in splits.items()}


@pytest.mark.parametrize("column", ["answers", "answer"])
@pytest.mark.parametrize(
    "cell",
    [
        "['yes' 'yes' 'no']",
        "['yes' 'yes'\n 'no']",
        '["yes", "yes", "no"]',
        "array(['yes', 'yes', 'no'], dtype=object)",
        "[np.str_('yes'), np.str_('yes'), np.str_('no')]",
        "[{'answer': 'yes', 'answer_id': 1}\n {'answer': 'yes', 'answer_id': 2}\n {'answer': 'no', 'answer_id': 3}]",
    ],
)
def test_a_list_in_one_cell(load, column, cell):
    quoted = cell.replace('"', '""')
    assert load(f'question,{column}\nWhy?,"{quoted}"\n')["train"][0].answers == ("yes", "yes", "no")


def test_brackets_that_are_no_list_stay_text(load):
    splits = load("question,answer\na,[unclear]\nb,[1 2]\nc,[left] lung\n")
    assert [q.answers for q in splits["train"]] == [("[unclear]",), ("1", "2"), ("[left] lung",)]


def test_answers_that_look_like_lists_get_a_notice(load):
    table = HEAD + 'a,1?,"lamp, desk"\nb,2?,"a, b, c, d"\nc,3?,lamp\nd,4?,"bed, sofa"\n'
    load(table)
    assert "--answer-separator ','" in load.printed
    _, four, *_ = load(table, "--answer-separator", ",")["train"]
    assert "--answer-separator" not in load.printed and score_answer("C", four) == (1, True)
    assert soft_targets(four.answers, False, four.alternatives, "abcd") == dict.fromkeys("abcd", 1)


def test_typography_makes_no_class_of_its_own(load):
    train = load(HEAD + "a,1?,Crohn’s\xa0disease\nb,2?,crohn's disease\u200b\nc,3?,none\n")["train"]
    assert len(Vocabulary.build(train, [], 1).answers) == 2


def test_the_rule_of_matching_is_printed(load):
    votes = [{"question": "Group?", "answers": ["B+"] * 3 + ["B-"] * 2}]
    question = load(json.dumps(votes))["train"][0]
    assert "matching: exact" in load.printed and score_answer("B-", question)[0] == pytest.approx(8 / 15)
    assert load(json.dumps([votes[0] | {"answers": ["a"] * 10}]))["train"][0].official
    assert "matching: vqa, since questions have ten answers" in load.printed


def test_a_name_never_crosses_folders(load, tmp_path, encoder):
    write(tmp_path / "photos/train/0.jpg", png(0))
    write(tmp_path / "photos/test/0.jpg", png(1))
    table = "image,question,answer,split\ntrain/0.jpg,One?,red,train\ntest/0.jpg,Two?,blue,test\n"
    with pytest.raises(InputError, match=r"split test, id 1: image test/0\.jpg is not in"):
        load(table, "--images", tmp_path / "photos/train", "--encoder", encoder)
    splits = load(table, "--images", tmp_path / "photos", "--encoder", encoder)
    assert [own[0].image for own in splits.values()] == ["train/0.jpg", "test/0.jpg"]


@pytest.mark.parametrize(
    ("names", "offers", "matches"),
    [
        (["007"], ["7.jpg"], []),
        (["7"], ["007.jpg"], []),
        (["7", "8.0"], ["000000000007.jpg", "8.png"], ["000000000007.jpg", "8.png"]),
        (["test/0.jpg"], ["0.jpg"], []),
        (["test/images/0.jpg"], ["0.jpg"], []),
        (["dogs/0.jpg"], ["0.jpg"], []),
        (["C:\\Users\\me\\train\\0.jpg"], ["0.jpg"], ["0.jpg"]),
        (["scans/0.jpg"], ["0.jpg"], ["0.jpg"]),
        (["x/0.jpg", "y/0.jpg"], ["0.jpg"], []),
        (["a.jpg", "a.png"], ["a.jpg"], ["a.jpg"]),
        (["a.jpg", "a.png"], ["a.jpg", "a.png"], ["a.jpg", "a.png"]),
        (["val2014/COCO_val2014_000000000007.jpg", "1"], ["7", "1"], ["7", "1"]),
    ],
)
def test_which_names_match(tmp_path, names, offers, matches):
    (tmp_path / "dogs").mkdir()
    assert list(FilenameIndex(offers, "", [tmp_path / "train"]).match(names)[0].values()) == matches


def test_a_table_of_images_is_followed(load):
    pictures = [{"id": 1, "file_name": "2.jpg"}, {"id": 2, "file_name": "1.jpg"}]
    notes = [{"image_id": number, "question": "Why?", "answer": "x"} for number in (1, 2)]
    assert [q.image for q in load(json.dumps({"images": pictures, "annotations": notes}))["train"]] == [
        "2.jpg",
        "1.jpg",
    ]
    with pytest.raises(InputError, match="image id '2' is not in the table of images"):
        load(json.dumps({"images": pictures[:1], "annotations": notes}))


@pytest.mark.parametrize("column", ["split", "subset", "Set", "partition"])
@pytest.mark.parametrize("name", ["train.csv", "everything.csv"])
def test_a_split_column_is_followed(load, column, name):
    table = f"question,answer,{column}\na,x,train.\nb,y,ｔｒａｉｎ\nc,z,Test set\n"
    assert texts(load({name: table})) == {"train": ["a", "b"], "test": ["c"]}


def test_a_split_column_against_the_files_is_refused(load):
    files = {"train.csv": "question,answer,split\na,x,train\nb,y,test\n", "test.csv": TWO}
    with pytest.raises(InputError, match=r"train\.csv, line 3 .*its split is 'test'.*--column split="):
        load(files)
    assert texts(load(files, "--column", "split="))["train"] == ["a", "b"]


def test_a_split_column_with_unknown_values_is_not_trained_on_in_silence(load):
    with pytest.raises(InputError, match=r"the values te, tr.*--column split="):
        load({"train.csv": "question,answer,split\na,x,tr\nb,y,te\n"})


def test_a_second_header_in_another_order_is_refused(load):
    with pytest.raises(InputError, match="line 4: a second header"):
        load(TWO + "image,answer,question\nc,red,Three?\n")


def test_a_column_that_only_sounds_like_a_split_is_not_one(load):
    assert texts(load("question,answer,mode,subset\na,x,CT,easy\nb,y,MR,hard\n")) == {"train": ["a", "b"]}
    assert "not used: mode, subset" in load.printed


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("validate.json", "val"),
        ("valdf.csv", "val"),
        ("data_eval.csv", "eval"),
        ("test_labelled.csv", "test"),
        ("test.xlsx", "test"),
    ],
)
def test_files_are_read_where_their_names_are_plain_and_the_rest_are_listed(load, tmp_path, name, split):
    files = {
        "train.csv": TWO,
        "train_images_list.txt": "a\nb\n",
        "test_images_list.txt": "c\n",
        "trainval.csv": TWO,
        "notes.md": "x",
    }
    if name.endswith("xlsx"):
        write_workbook(tmp_path / "in" / name, Sheet=[["question", "answer"], ["Three?", "red"]])
    else:
        files[name] = [{"question": "Three?", "answer": "red"}] if "json" in name else "question,answer\nThree?,red\n"
    assert texts(load(files)) == {"train": ["One?", "Two?"], split: ["Three?"]}
    (unused,) = re.findall("^not used: .*", load.printed, re.M)
    assert all((file in unused) == (file not in ("train.csv", name)) for file in files)


def test_two_copies_of_a_split_and_missing_shards_are_refused(load, tmp_path):
    with pytest.raises(InputError, match=r"one of 3 shards, and the folder has 2"):
        load({"train-00000-of-00003.csv": TWO, "train-00002-of-00003.csv": TWO})
    with pytest.raises(InputError, match="choose with --split train"):
        load({"train-00001-of-00003.csv": TWO, "train.tsv": TWO})


@pytest.mark.parametrize("column", ["img_name", "img_id", "image_filename", "file_name"])
def test_other_names_for_the_columns(load, column):
    question = load(json.dumps([{column: "a.jpg", "question": "Why?", "direct_answers": ["x", "y"]}]))["train"][0]
    assert (question.image, question.answers) == ("a.jpg", ("x", "y"))


def test_a_refusal_lists_the_columns_and_names_the_flag(load, source):
    table, features = "scan,question,reply\ntrain0,Why?,red\n", ("--features", source / "features")
    with pytest.raises(InputError, match=r"no answers.*scan, question, reply.*--column answer=NAME"):
        load(table, *features)
    with pytest.raises(InputError, match=r"no image.*scan, question, reply.*--column image=NAME"):
        load(table, *features, "--column", "answer=reply")
    with pytest.raises(InputError, match="--column image=scna: no file has that column"):
        load(table, *features, "--column", "answer=reply", "--column", "image=scna")
    question = load(table, *features, "--column", "answer=reply", "--column", "image=Scan")["train"][0]
    assert (question.image, question.answers) == ("train0.npy", ("red",))


def test_parquet_shards_with_class_labels_and_lists(load, tmp_path):
    labels = {
        "huggingface": json.dumps({"info": {"features": {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}}})
    }
    for shard in (0, 1):
        write_parquet(
            tmp_path / f"in/train-0000{shard}-of-00002.parquet", [{"question": "a", "label": shard, "size": 1}], labels
        )
    write_parquet(
        tmp_path / "in/val.parquet", [{"question": "b", "answers": {"answer": ["x", "y"], "answer_id": [1, 2]}}]
    )
    table = pa.Table.from_pylist([{"question": "c", "answers": ["z"], "question_id": "5"}])
    with pa.ipc.new_stream(str(tmp_path / "in/test.arrow"), table.schema) as stream:
        stream.write_table(table)
    rows = [(q.id, q.answers) for questions in load({}).values() for q in questions]
    assert rows == [(0, ("no",)), (1, ("yes",)), (0, ("x", "y")), ("5", ("z",))]
    assert "answer = label; not used: size" in load.printed


def test_pictures_inside_parquet_work_as_a_folder_of_them_does(load, tmp_path, encoder, monkeypatch):
    for split, numbers in (("train", (0, 0, 1)), ("test", (2, 1))):
        records = [
            {"image": {"bytes": png(n), "path": f"{i}.png"}, "question": "Why?", "answer": n}
            for i, n in enumerate(numbers)
        ]
        write_parquet(tmp_path / f"in/{split}.parquet", records)
    splits = load({}, "--encoder", encoder)
    assert "test shares 1 of its 2 images" in load.printed
    store = open_data((tmp_path / "out").rename(tmp_path / "moved")).store
    direct = next(iter(Encoder(load.data.encoder, torch.device("cpu"))([write(tmp_path / "2.png", png(2))], [""])))
    np.testing.assert_allclose(next(store.read([store.rows[splits["test"][0].image]]))[0], direct.features, atol=0.05)
    assert load({}, "--features", tmp_path / "moved") == splits
    for where in (store, load.data.store):
        paths = [where.entries[where.rows[q.image]].path for q in splits["test"]]
        assert [Path(path).read_bytes() for path in paths] == [png(2), png(1)] and where.folder in Path(
            paths[0]
        ).parents


def test_pictures_beside_each_split_s_own_table(load):
    files = {f"{split}/metadata.csv": "file_name,question,answer\n0.png,Why?,red\n" for split in ("train", "test")}
    splits = load(files | {"train/0.png": png(0), "test/0.png": png(1)})
    assert [own[0].image for own in splits.values()] == ["train/0.png", "test/0.png"]


def test_a_workbook_is_read_as_it_is_shown(load, tmp_path):
    cells = [(7, "000"), (1.5, "0.00"), (0.07, "0%"), (2.0, "General"), (2.25, "0"), (True, "General")]
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["My questions"])
    workbook.active.append(["Question", None, "Answer"])
    for row, (value, form) in enumerate(cells, 4):
        workbook.active.cell(row, 1, "Why?")
        workbook.active.cell(row, 3, value).number_format = form
    workbook.create_sheet("Notes").append(["Made in May"])
    workbook.save(tmp_path / "in/a.xlsx")
    assert [q.answers[0] for q in load({})["train"]] == ["007", "1.50", "7%", "2", "2.25", "true"]
    assert "not used: sheet 'Notes'" in load.printed


def test_sheets_are_splits_only_if_they_are_named_so(load, tmp_path):
    first, second = [["question", "answer"], ["a", "x"]], [["question", "answer"], ["b", "y"]]
    write_workbook(tmp_path / "in/a.xlsx", Test=first, Training=second)
    assert texts(load({})) == {"train": ["b"], "test": ["a"]}
    write_workbook(tmp_path / "in/a.xlsx", May=first, Unseen=second)
    with pytest.raises(InputError, match="sheets 'May', 'Unseen'"):
        load({})


def test_lines_without_a_header(load):
    lines = 'a|is it red, or blue?|"goalkeeper\'s" fracture\nb|why?|text'
    with pytest.raises(InputError, match="--header image,question,answer"):
        load(lines)
    with pytest.raises(InputError, match="No --header has 3 names"):
        load(lines, "--header", "question,answer")
    splits = load(lines, "--header", "image,question,answer")
    assert [q.answers for q in splits["train"]] == [('"goalkeeper\'s" fracture',), ("text",)]


def test_a_windows_code_page(load):
    files = {"train.csv": (HEAD + "a,Où?,côté\n").encode("cp1252"), "test.csv": f"\ufeff{HEAD}a,Où?,côté\n"}
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        load(files)
    assert texts(load(files, "--encoding", "cp1252")) == {"train": ["Où?"], "test": ["Où?"]}


PAIRS = [{"question": "One?", "answer": "red"}, {"question": "Two?", "answer": "blue"}]
TURNS = [("human", "<image>\nOne?"), ("gpt", "red"), ("human", "Two?"), ("gpt", "blue")]
NESTED = {
    "under its name": {"a.jpg": PAIRS, "b.jpg": []},
    "under a record": [{"image": "b.jpg", "qa_pairs": []}, {"image": "a.jpg", "text": "A caption.", "qa_pairs": PAIRS}],
    "under a name and a list": {"a.jpg": {"caption": "x", "qa": PAIRS}},
    "under an id": [{"id": "a.jpg", "qas": PAIRS}],
    "under a split": {"train": [{"image": "a.jpg", "questions": PAIRS}]},
    "side by side": [{"Image_ID": "a.jpg", "Questions": ["One?", "Two?"], "Answers": ["red", "blue"]}],
    "LLaVA": [{"id": "1", "image": "a.jpg", "conversations": [{"from": who, "value": text} for who, text in TURNS]}],
    "messages": [
        {"images": ["a.jpg"], "messages": [{"role": w, "content": [{"type": "text", "text": t}]} for w, t in TURNS]}
    ],
}


@pytest.mark.parametrize("layout", NESTED)
def test_questions_nested_under_a_picture(load, layout):
    rows = [(q.image, q.text, q.answers) for q in load(json.dumps(NESTED[layout]))["train"]]
    assert rows == [("a.jpg", "One?", ("red",)), ("a.jpg", "Two?", ("blue",))]


def test_bad_rows_are_counted_and_can_be_skipped(load):
    table = TWO + "c,Three?,\nd,,red\ne,Red, or blue?,red\nf,Six?,\ng,Seven?,red\n"
    with pytest.raises(InputError, match=r"(?s)line 4 .*there is no answer.*4 rows in all.*--skip-bad-rows"):
        load(table)
    assert [q.id for q in load(table, "--skip-bad-rows")["train"]] == [0, 1, 6]
    assert "skipped: 4 bad rows" in load.printed


def test_test_rows_without_answers_are_only_predicted(load):
    load("question,answer,split\na,x,train\nb,,test\n")
    assert load.data.sizes == {"train": 1, "test": 1} and load.data.answered == ["train"]


@pytest.mark.parametrize("separator", ["\t", ",", "|"])
@pytest.mark.parametrize("answers", [['"', "b", '"', "d"], ["a", '"', "c", "d"], ['"', '"', "c", '"']])
def test_a_lone_quote_swallows_no_rows(load, separator, answers):
    table = f"question{separator}answer\n" + "".join(f"Why?{separator}{answer}\n" for answer in answers)
    if separator == ",":  # a comma is often inside a quoted cell, so such a file has two readings
        with pytest.raises(InputError, match="a quote is misplaced"):
            load(table)
        table = table.replace('"', '""""')
    assert [q.answers[0] for q in load(table)["train"]] == answers


@pytest.mark.parametrize("separator", ["\t", ","])
def test_a_quoted_cell_may_hold_anything(load, separator):
    table = 'question,answer\n"a,b\nc,d",x\n"say ""e""","y\nz"\n'.replace(",", separator)
    rows = [(q.text, q.answers[0]) for q in load(table)["train"]]
    assert rows == [("a,b\nc,d".replace(",", separator), "x"), ('say "e"', "y\nz")]


def test_a_repeated_header_is_skipped_and_a_long_cell_is_read(load):
    table = f"question,answer,notes\na,x,{'n' * 140_000}\n\ufeffQuestion,Answer,Notes\nb,y,\n"
    assert texts(load(table)) == {"train": ["a", "b"]} and "skipped: 1 repeated header row" in load.printed


def test_ids_keep_their_type(load):
    assert [q.id for q in load(json.dumps({"201030415": PAIRS[0], "07": PAIRS[1]}))["train"]] == ["201030415", "07"]
    assert [q.id for q in load("id,question,answer\n20,a,x\n07,b,y\n")["train"]] == ["20", "07"]
    assert [q.id for q in load("id,question,answer\n20,a,x\n7.0,b,y\n")["train"]] == [20, 7]


def test_a_deep_scan_does_not_jump_unless_its_model_was_trained_so():
    def grey(brightest, record):
        return images.image_loader(record)(Image.fromarray(np.uint16([[1500, brightest]]))).getpixel((0, 0))[0]

    assert [grey(brightest, EncoderConfig("model", "new")) for brightest in (2047, 2048)] == [187, 187]
    of_format_1 = EncoderConfig.from_json(upgrade_encoder({"kind": "model", "name": "old"}))
    assert [grey(brightest, of_format_1) for brightest in (2047, 2048)] == [187, 93]


def test_what_val_and_test_share_with_train_is_counted(load, tmp_path):
    (tmp_path / "f").mkdir()
    for name, value in (("a", 1), ("b", 2), ("c", 3), ("copy", 2)):
        np.save(tmp_path / "f" / name, np.full((2, 4), value))
    files = {
        "train.csv": TWO,
        "val.csv": HEAD + "a,one ?,red\na,New?,red\nc,One?,red\n",
        "test.csv": HEAD + "copy,Two?,x\n",
    }
    load(files, "--features", tmp_path / "f")
    assert "val shares 1 of its 2 images and 1 of its 3 questions with train" in load.printed
    assert "test shares 1 of its 1 images and 1 of its 1 questions with train" in load.printed


def test_the_summary_says_what_was_read(load):
    rows = "".join(f"p{i},{'w ' * 300 * (i + 1)}?,a{i}\n" for i in range(3))
    load({"train.csv": "img_id,sent,answer,hospital\n" + rows})
    for line in (
        "train: train.csv",
        "image = img_id, question = sent, answer = answer; not used: hospital",
        "will truncate 2 questions",
    ):
        assert line in load.printed
    assert all(re.search(rf"train +{i} +p{i} .*'a{i}'", load.printed) for i in range(3))


def test_the_work_grows_with_the_rows(tmp_path):
    """Counts calls and steps of Python, which no other process can disturb, and which a scan per row would square."""

    def steps(rows):
        path = write(tmp_path / f"{rows}.csv", HEAD + "".join(f"d{i}/p.jpg,Why {i}?,a{i % 7}\n" for i in range(rows)))
        count, tracer = [0], sys.gettrace()

        def trace(frame, event, argument):
            count[0] += 1
            return trace

        sys.settrace(trace)
        try:
            prepare(path, out=tmp_path / str(rows), no_images=True)
        finally:
            sys.settrace(tracer)
        return count[0]

    assert steps(1000) < 11 * steps(100)


def test_the_hold_out_is_the_same_with_and_without_images(load, source):
    files = {"train.csv": (source / "train.csv").read_text().replace("train1,", "train1.JPG,", 1)}
    cuts = []
    for flags in ((), ("--features", source / "features")):
        load(files, *flags)
        train, val = load.data.train_and_val(0.3)
        cuts.append(([q.id for q in val], Vocabulary.build(train, load.data.openings, 1)))
    assert cuts[0] == cuts[1]


def test_prepared_features_serve_another_split_without_encoding(load, picture_data, monkeypatch):
    monkeypatch.delattr(Encoder, "__init__")
    old = open_data(picture_data)
    load({"train.csv": HEAD + "test3,a?,x\n", "test.csv": HEAD + "train0.png,b?,y\n"}, "--features", picture_data)
    assert load.data.encoder == old.encoder and list(load.data.store.rows) == ["test3.png", "train0.png"]
    assert load.data.store.entries == [old.store.entries[old.store.rows[key]] for key in load.data.store.rows]
    assert len(list(load.data.store.read([0, 1]))) == 2  # which checks them against the entries


def test_a_folder_of_format_1_lends_its_features(load):
    folder = RELEASED_FOLDERS / "1/data"
    old = open_data(folder)
    assert load(HEAD + f"{old.store.entries[1].key},a?,x\n", "--features", folder)
    assert load.data.store.entries == [old.store.entry_with_hashes(1)] and load.data.encoder == old.encoder


@pytest.mark.parametrize("kind", ["parquet", "repeated parquet", "xlsx", "pickle", "repeated pickle", "lines"])
def test_packed_files_past_the_limits_are_refused(load, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(reading, "MAX_BYTES", 100_000)
    monkeypatch.setattr(reading, "MAX_RECORDS", 1000)
    path, long = tmp_path / "in/train.csv", [{"question": "a" * 1000 + str(i), "answer": "b"} for i in range(200)]
    if "parquet" in kind:
        write_parquet(path, long if kind == "parquet" else PAIRS * 1000)
    elif kind == "xlsx":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/sharedStrings.xml", " " * 200_000)
    elif kind == "lines":
        write(path, TWO * 1000)
    else:
        write(path, pickle.dumps(long if kind == "pickle" else [[[PAIRS * 100] * 100] * 100]))
    with pytest.raises(InputError, match="past the limit"):
        load({})


@pytest.mark.parametrize("kind", ["csv", "json", "pickle", "npy", "parquet", "xlsx"])
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path, kind):
    path, records = (
        tmp_path / "a.npy",
        [pair | {"id": i, "image": "a", "split": "train"} for i, pair in enumerate(PAIRS)],
    )
    {
        "csv": lambda: write(path, TWO + 'c,"Three, ""3""?","[\'a\' {\'answer\': 1}]"\n'),
        "json": lambda: write(path, {"train": list(NESTED.values())[1:]}),
        "pickle": lambda: write(path, pickle.dumps({"questions": records})),
        "npy": lambda: np.save(path, np.array([record | {"answers": np.array(["a", "b"])} for record in records])),
        "parquet": lambda: write_parquet(path, records),
        "xlsx": lambda: write_workbook(path, Sheet=[list(records[0]), list(records[0].values())]),
    }[kind]()
    whole, random, refused = path.read_bytes(), np.random.RandomState(0), 0
    for trial in range(TRIALS):
        # A changed bit in a Parquet file's footer can make pyarrow itself abort, so that is only cut off.
        footer = int.from_bytes(whole[-8:-4], "little") + 8 if kind == "parquet" and trial % 5 else 0
        at = random.randint(len(whole) - footer)
        rest = b"" if trial % 5 == 0 else bytes([whole[at] ^ 1 << random.randint(7)]) + whole[at + 1 :]
        try:
            read_questions([write(path, whole[:at] + rest)])
        except InputError:
            refused += 1
    assert refused > TRIALS // 10
