import gzip
import json
import pickle
from pathlib import Path

import pytest

from fastvqa.data.question import Question
from fastvqa.data.question_types import with_types
from fastvqa.data.questions import Questions
from fastvqa.ingest import reading
from fastvqa.ingest.names import FilenameIndex
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.splits import read_questions, read_splits
from fastvqa.utils.errors import InputError
from tests.support import shared

ANSWERS = ["NA", "None", "null", "007", "1.50", "красный"]
CLEAN = "question_id,image,question,answer\n" + "".join(f'{i},a.jpg,"What, {i}?",{a}\n' for i, a in enumerate(ANSWERS))
WANTED = [Question(i, "a.jpg", f"What, {i}?", (answer,)) for i, answer in enumerate(ANSWERS)]
RECORDS = [{"question_id": q.id, "image": q.image, "question": q.text, "answer": q.answers[0]} for q in WANTED]


def separated(separator):
    return CLEAN.replace(",", separator).replace(f"What{separator}", "What,")


def read(tmp_path, content, **options):
    (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    splits, _, _ = read_splits(None, {"questions": [tmp_path / "file"]}, ReadOptions(**options))
    return [question for questions in splits.values() for question in questions]


def discover(source):
    return read_splits(source, {}, ReadOptions())[0]


VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": separated("\t").encode("utf-16"),
    "ids as floats": CLEAN.replace(",a.jpg", ".0,a.jpg"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": separated(";").replace('"', ""),
    "Excel's sep line": "sep=;\n" + separated(";"),
    "header case": CLEAN.replace("question_id,image,question,answer", " Question ID, IMAGE ,Question,Answer "),
    "empty rows": "\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Questions, answers and images; 2026\n\n" + CLEAN,
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "no last newline": CLEAN.rstrip(),
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON": json.dumps(RECORDS, indent=1),
    "JSON numbers": json.dumps(RECORDS).replace('"1.50"', "1.50"),
    "JSON Lines": "\n\n".join(map(json.dumps, RECORDS)),
    "wrapped": json.dumps({"info": {}, "questions": RECORDS}),
    "columns": json.dumps({name: [record[name] for record in RECORDS] for name in RECORDS[0]}),
    "pandas' columns": json.dumps({name: {i: r[name] for i, r in enumerate(RECORDS)} for name in RECORDS[0]}),
    "pandas' split": json.dumps({"columns": list(RECORDS[0]), "data": [list(r.values()) for r in RECORDS]}),
    "under a picture": json.dumps({"a.jpg": [{k: v for k, v in r.items() if k != "image"} for r in RECORDS]}),
    "two lists": json.dumps(
        {
            "annotations": [{"question_id": r["question_id"], "answer": r["answer"]} for r in RECORDS[::-1]],
            "questions": [{k: v for k, v in r.items() if k != "answer"} for r in RECORDS],
        }
    ),
    **{f"pickle {protocol}": pickle.dumps(RECORDS, protocol) for protocol in (2, 5)},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_users_save_it(tmp_path, name):
    assert read(tmp_path, VARIANTS[name]) == WANTED


BROKEN = {
    "line 8: the id 2 was already used in line 4": CLEAN + "2,b.jpg,Again?,no\n",
    r"line 8 \(id 9\): there is no answer": CLEAN + "9,b.jpg,Why?,\n",
    r"line 8 \(id 9\): there is no question": CLEAN + "9,b.jpg,,no\n",
    "line 8: some records have an id": CLEAN + ",b.jpg,Why?,no\n",
    "line 8: 5 cells under 4 columns": CLEAN + "9,b.jpg,Red, or blue?,red\n",
    "line 8: 6 cells under 4 columns": CLEAN.replace("\n", ",\n") + "9,b.jpg,Red, or blue?,red,\n",
    "line 8: a quote is misplaced or never closed": CLEAN + '9,b.jpg,"Wh',
    "line 8: the file is cut off": CLEAN + "9,b.jpg",
    "line 7: the text is not UTF-8": CLEAN.encode("cp1251"),
    "two columns named 'answer'": "question,answer,Answer\na,b,c\n",
    "its first row has the cells 'q', 'a'.*--column.*--header": "q,a\nx,y\n",
    "line 3 .*: a split's name must be": "question,answer,split\na,x,train\nb,y,épreuve\n",
    "it is empty": "",
    "has no questions": "question,answer\n",
    "column .*: the file is cut off": json.dumps(RECORDS)[:-5],
    "cut off or damaged": gzip.compress(CLEAN.encode())[:-9],
    "record 2: expected an object": json.dumps([RECORDS[0], 4]),
    "the id or key '1' comes twice": '{"1": {"question": "a"}, "1": {"question": "b"}}',
    "record 1: the question must be text": '[{"question": {"a": [1]}}]',
    "past the limit of 2,000": json.dumps([{"question": "a" * 2001}]),
    "not valid Unicode": '[{"question": "\\ud800"}]',
    "nested too deeply": "[" * 100_000,
    "answers must be a list": "question,answers\nq,[exit()]\n",
    "not a whole .xlsx workbook": b"PK\x03\x04",
    "old .xls workbook": b"\xd0\xcf\x11\xe0",
    "is cut off or damaged: Parquet": b"PAR1" + bytes(20),
    "it has frage, antwort.*--column question=NAME": '{"info": 1, "rows": [{"frage": "a", "antwort": "b"}]}',
    "2 questions stand beside 1 answers": '{"question": ["a", "b"], "answer": ["c"]}',
    "scores other than 1": '[{"sent": "a", "label": {"b": 0.3}}]',
    "one image, and this has 2": '[{"question": "a", "images": ["b", "c"]}]',
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_named_with_the_place_and_the_cause(tmp_path, message):
    with pytest.raises(InputError, match=f"file.*{message}"):
        read(tmp_path, BROKEN[message])


def test_text_past_the_limit_is_refused_before_it_is_all_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match="past the limit"):
        read(tmp_path, gzip.compress(b" " * (40 << 20))[:-9])


@pytest.mark.parametrize("cell", ['"[""a b"", 1.50, ""\\ud83d\\ude00""]"', "\"['a b', '1.50', '😀']\""])
def test_several_answers_in_one_cell(tmp_path, cell):
    assert read(tmp_path, f"question,answers\nq,{cell}\n")[0].answers == ("a b", "1.50", "😀")


def test_vqa_s_two_files_join_by_id_and_its_val_is_a_test_split(tmp_path):
    asked = [{"question_id": i, "image_id": 7, "question": f"Is it {i}?"} for i in (1, 2)]
    crowd = [{"answer": "yes", "answer_confidence": "maybe", "answer_id": i} for i in range(10)]
    notes = [
        {
            "question_id": i,
            "image_id": 7,
            "answers": crowd,
            "multiple_choice_answer": "yes",
            "question_type": "is it",
            "answer_type": "yes/no",
        }
        for i in (2, 1)
    ]
    files = [tmp_path / f"v2_mscoco_val2014_{name}.json" for name in ("annotations", "questions")]
    files[0].write_text(json.dumps({"annotations": notes}))
    files[1].write_text(json.dumps({"questions": asked}))
    wanted = [Question(i, "7", f"Is it {i}?", ("yes",) * 10, "is it", "yes/no", "yes", True) for i in (1, 2)]
    assert discover(tmp_path) == {"test_val": wanted} and read_questions(files[::-1])[0] == wanted
    files[0].write_text(json.dumps(notes[:1]))
    with pytest.raises(InputError, match=r"questions.json, record 1: the id 1 is not in .*annotations.json"):
        read_questions(files)


def test_several_test_files_are_several_splits(tmp_path):
    for name in ("Train.csv", "test_id.csv", "test-ood.csv.gz"):
        (tmp_path / name).write_text(CLEAN)
    assert list(discover(tmp_path)) == ["train", "test-ood", "test_id"]


def test_a_split_column_divides_one_file(tmp_path):
    (tmp_path / "all.csv").write_text("question,answer,Split\na,x,Test\nb,y,training\nc,z,VALID\n")
    assert {name: own[0].text for name, own in discover(tmp_path).items()} == {"train": "b", "val": "c", "test": "a"}


def test_question_types_come_from_the_training_questions_alone():
    train = Questions.of([Question(i, "", f"How many w{i}?") for i in range(30)]) + Questions.of(
        [Question(30, "", "Why?")]
    )
    splits, openings = with_types(
        {"train": train, "test": Questions.of([Question(i, "", "Is it red?") for i in range(50)])}
    )
    assert openings == ["how many"]
    assert [q.type for q in (splits["train"][0], splits["train"][30], splits["test"][0])] == [
        "how many",
        *["none of the above"] * 2,
    ]


def test_images_are_found_by_any_of_their_usual_names():
    files = [
        "train2014/COCO_train2014_000000000009.jpg",
        "000000000025.jpg",
        "Scan.1.PNG",
        "a/1.jpg",
        "b/1.jpg",
        "7.jpg",
        "007.jpg",
    ]
    wanted = {"9": 0, "25": 1, "scan.1": 2, "Scan.1.png": 2, "a\\1.jpg": 3, "images/b/1.jpg": 4, "7": 5, "007": 6}
    index = FilenameIndex(files, "there", [Path("/nowhere/images")])
    assert index.match(wanted) == ({name: files[place] for name, place in wanted.items()}, {}, "")
    for name, message in (
        ("1", "could be a/1.jpg or b/1.jpg"),
        ("c/1.jpg", "is not in there"),
        ("../x.jpg", "is not in"),
        ("VizWiz_9", "is not in"),
        ("COCO_val2014_000000000009.jpg", "is not in"),
    ):
        assert message in index.match([name, "7"])[1][name]


@pytest.mark.parametrize(
    ("folder", "sizes"),
    [
        ("vqa-rad", {"train": 1797, "test": 451}),
        ("vqa-rad-cp", {"train": 2330, "test": 1185}),
        ("vizwiz-sample", {"val": 1500, "test": 200}),
        ("vqa-v2-sample", {"train": 48061, "val": 8977, "test": 2962}),
    ],
)
@pytest.mark.slow
def test_the_public_data_sets(folder, sizes):
    splits = discover(shared(f"data/{folder}"))
    assert {name: len(questions) for name, questions in splits.items()} == sizes
    first = next(iter(splits.values()))
    assert {q.official for q in first} == {"rad" not in folder}
    assert "rad" not in folder or {q.answer_type for q in first} == {"closed", "open"}
