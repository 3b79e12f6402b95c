"""Layouts of public sets and tools, with synthetic content: each is read rightly, or refused with the flag to give."""

import base64
import datetime
import gc
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastvqa import api
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import garbage_collector_paused
from fastvqa.ingest.splits import read_splits
from fastvqa.utils.errors import InputError
from tests.support.published import png, regions, write, write_lmdb, write_parquet
from tests.support.records import BIRDS, GOLD


@pytest.fixture
def read(tmp_path):
    def run(content=None, **options):
        source = tmp_path / "in" if content is None else write(tmp_path / "q", content)
        return read_splits(source, {}, ReadOptions(**options), tmp_path / "pictures")[0]["train"]

    return run


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("train_images.json", {"images": [{"id": 2, "file_name": "p7.png"}, {"id": 9, "active": False}]}),
        ("images.json", [{"image_id": 2, "filename": "p7.png"}]),
        ("train_images.csv", "id,file_name\n2,p7.png\n"),
    ],
)
def test_rsvqa_s_three_files(read, tmp_path, name, table):
    stub = {"id": 0, "active": False}
    asked = {"id": 1, "img_id": 2, "question": "Any road?", "answers_ids": [5], "active": True}
    write(tmp_path / "in/train_questions.json", {"questions": [stub, asked]})
    write(tmp_path / "in/train_answers.json", {"answers": [stub, {"id": 5, "question_id": 1, "answer": "yes"}]})
    write(tmp_path / "in" / name, table)
    assert [(q.id, q.image, q.answers) for q in read()] == [(1, "p7.png", ("yes",))]


def test_a_role_has_one_column(read):
    with pytest.raises(InputError, match=r"record 2.*there is no question"):
        read([{"question": "a", "answer": "x"}, {"text": "a caption", "answer": "y"}])
    with pytest.raises(InputError, match=r"record 2.*it has answer, and the answers are in answers"):
        read([{"question": "a", "answers": ["x"]}, {"question": "b", "answer": "y"}])


@pytest.mark.parametrize("answers", [[0, 2, 1], [1, 3, 2], "ACB", ["(a)", "C.", "B: heron"], ["Heron"] * 3])
@pytest.mark.parametrize("layout", ["list", "printed list", "letters", "labelled", "named"])
def test_an_answer_becomes_its_choice_s_text(read, layout, answers):
    shape = {
        "list": lambda birds: {"choices": birds},
        "printed list": lambda birds: {"options": str(birds)},
        "letters": lambda birds: dict(zip("ABCD", [*birds, None], strict=True)),
        "labelled": lambda birds: {f"Choice {c}": f" {c}:{bird} " for c, bird in zip("ABC", birds, strict=True)},
        "named": lambda birds: dict(zip("xyz", birds, strict=True)),
    }[layout]
    records = [{"question": "Which?", "answer": a} | shape(birds) for a, birds in zip(answers, BIRDS, strict=True)]
    questions = read(records, column="choices=x,y,z" if layout == "named" else ())
    assert [(q.answers, list(q.choices)) for q in questions] == [(("heron",), birds) for birds in BIRDS]


def test_an_answer_that_could_name_two_choices_or_none_is_refused(read):
    counting = [{"question": "How many?", "choices": ["2", "1"], "answer": "1"}, {"question": "Why?", "answer": "x"}]
    with pytest.raises(InputError, match="text or from-0 or from-1; say which with --choice-answers"):
        read(counting)
    assert [q.answers for q in read(counting, choice_answers="from-1")] == [("2",), ("x",)]
    with pytest.raises(InputError, match=r"line 3 .*'B' names no choice as letter"):
        read("question,A,B,C,answer\nq,x,,z,C\nq,x,,z,B\n")


def test_an_empty_choice_is_dropped(read):
    assert read("id,question,A,B,C,answer\n0,q,x,,z,C\n")[0].choices == ("x", "z")


def test_a_choice_that_pandas_wrote_with_a_point(read):
    assert read("question,A,B,answer\nq,7,9.0,9\n")[0].answers == ("9.0",)


def test_two_preparations_at_once_leave_the_collector_running():
    first = garbage_collector_paused()
    first.__enter__()
    with garbage_collector_paused():
        first.__exit__(None, None, None)
    assert gc.isenabled()


def test_a_okvqa_has_choices_only_where_they_are_asked_for(read):
    record = {"question": "Which?", "choices": BIRDS[0], "correct_choice_idx": 0, "direct_answers": ["bird"]}
    assert [(q.answers, q.choices) for q in read([record])] == [(("bird",), ())]
    assert read([record], column="answer=correct_choice_idx")[0].answers == ("heron",)


def test_tabs_with_no_quoting_keep_every_quote(read):
    assert [q.answers[0] for q in read('question\tanswer\na\t"x" or "y"\nb\t"z"\n')] == ['"x" or "y"', '"z"']


def test_choices_outside_the_vocabulary_are_counted(tmp_path):
    records = [{"question": "Which?", "choices": birds, "answer": "heron"} for birds in BIRDS]
    summary = api.prepare(write(tmp_path / "q", records), out=tmp_path / "out", no_images=True)
    assert "train: 6 of its 9 choices lie outside the vocabulary." in summary.notes
    assert not any("two choices differ" in note for note in summary.notes)


def test_choices_that_a_model_cannot_tell_apart_are_counted(tmp_path):
    offered = [["Aa", "Bb"], ["Aa", "aa", "Bb"], ["Bb", "Bb", "Aa"]]
    records = [{"question": "Which?", "choices": choices, "answer": choices[0]} for choices in offered]
    summary = api.prepare(write(tmp_path / "q", records), out=tmp_path / "out", no_images=True)
    assert any(note.startswith("train: in 1 question, two choices differ") and "'aa'" in note for note in summary.notes)


def test_a_list_of_answer_types(read):
    records = [GOLD[0] | {"answer_type": ["span", "Number"]}, GOLD[1] | {"answer_type": []}]
    assert [q.answer_type for q in read({"data": records})] == ["number, span", ""]


@pytest.mark.parametrize("kind", ["text", "choices"])
def test_label_studio_s_export(read, kind):
    notes = [{"id": 9, "result": [{"from_name": "answer", "value": {kind: [a]}}]} for a in ("red", "pink", "no")]
    notes[2]["was_cancelled"] = True
    (question,) = read([{"id": 1, "data": {"image": "a.png", "question": "Colour?"}, "annotations": notes}])
    assert question[:4] == (1, "a.png", "Colour?", ("red", "pink"))


@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_a_picture_in_base64(read, tmp_path, prefix):
    (question,) = read(f"index\timage\tquestion\tanswer\n0\t{prefix}{base64.b64encode(png(1)).decode()}\tWet?\tyes\n")
    assert (tmp_path / "pictures" / question.image).read_bytes() == png(1)


@pytest.mark.parametrize("part", [{"image": "a.png"}, {"url": "a.png"}, {"image_url": {"url": "a.png"}}])
def test_a_chat_s_picture_is_kept(read, part):
    turns = [("user", [part, {"text": "Wet?"}]), ("assistant", "yes"), ("user", "Day?"), ("assistant", "no")]
    questions = read({"messages": [{"role": role, "content": content} for role, content in turns]})
    assert [q[1:4] for q in questions] == [("a.png", "Wet?", ("yes",)), ("a.png", "Day?", ("no",))]


@pytest.mark.parametrize(
    ("text", "cause"), [("```json\n[]\n```\n", "code fence"), (f"{json.dumps(GOLD)}\nDone.", "not valid JSON.*Done")]
)
def test_json_among_other_text_is_not_called_cut_off(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_an_lmdb_that_is_open_elsewhere(tmp_path):
    path = write_lmdb(tmp_path / "f.lmdb", {"a": regions(0)})
    questions = write(tmp_path / "q", "image,question,answer\na,Why?,x\n")
    with pytest.importorskip("lmdb").open(str(path)):
        try:
            message = str(api.prepare(questions, features=path, out=tmp_path / "out").splits)
        except InputError as error:
            message = str(error)
    assert "cannot be opened: The environment" in message or "questions=1" in message  # older versions allow it
    assert "cut off" not in message


def test_cells_as_the_sheet_shows_them(read, tmp_path):
    cells = {
        "10:30": (0.4375, "h:mm"),
        "09:05:07": (datetime.time(9, 5, 7), "hh:mm:ss"),
        "1:30 PM": (datetime.time(13, 30), "h:mm AM/PM"),
        "26:00": (datetime.timedelta(hours=26), "[h]:mm"),
        "2026-03-01 10:30": (datetime.datetime(2026, 3, 1, 10, 30), "yyyy-mm-dd hh:mm"),
        "1,250.50": (1250.5, "#,##0.00"),
        "$4.50": (4.5, '"$"#,##0.00'),
        "4.50 €": (4.5, "#,##0.00\\ [$€-407]"),
        "(3)": (-3, "0_);\\(0\\)"),
        "-3": (-3, "0;[Red]0"),
        "3 cm": (3, '0" cm"'),
        "1.50E+03": (1500, "0.00E+00"),
        "0.5": (0.5, "# ?/?"),
        "yes": ("yes_x000D_\n", "General"),
    }
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["image", "question", "answer"])
    for row, (value, form) in enumerate(cells.values(), 2):
        workbook.active.append(["a.png" if row == 2 else None, "Why?", value])
        workbook.active.cell(row, 3).number_format = form
    workbook.active.merge_cells("A2:A4")
    workbook.save(tmp_path / "in")
    assert [q.answers[0] for q in read()] == list(cells)
    assert [q.image for q in read()[:4]] == ["a.png", "a.png", "a.png", ""]


def test_merged_cells_are_found_however_their_xml_is_spelt(read, tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    for row in (["image", "question", "answer"], ["a.png", "Why?", "x"], [None, "How?", "y"]):
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A3")
    workbook.save(tmp_path / "usual.xlsx")
    with zipfile.ZipFile(tmp_path / "usual.xlsx") as usual, zipfile.ZipFile(tmp_path / "in", "w") as respelt:
        assert b'mergeCell ref="A2:A3"' in usual.read("xl/worksheets/sheet1.xml")
        for name in usual.namelist():
            respelt.writestr(name, usual.read(name).replace(b'mergeCell ref="A2:A3"', b"mergeCell\n ref='A2:A3'"))
    assert [q.image for q in read()] == ["a.png", "a.png"]


def test_a_header_that_is_merged_over_two_rows(read, tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    for row in (["question", "answer", "Checked"], [None, None, "by"], ["Why?", "x", "me"]):
        workbook.active.append(row)
    for cells in ("A1:A2", "B1:B2"):
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "in")
    assert [(q.text, q.answers) for q in read()] == [("Why?", ("x",))]


LABEL = {"_type": "ClassLabel", "names": ["cat", "dog"]}


@pytest.mark.parametrize("feature", [{"_type": "List", "feature": LABEL}, [LABEL]])
def test_parquet_s_lists_of_classes(read, tmp_path, feature):
    features = {"huggingface": json.dumps({"info": {"features": {"answer": feature}}})}
    write_parquet(tmp_path / "in", [{"question": "Which?", "answer": [1]}], features)
    assert read()[0].answers == ("dog",)


@pytest.mark.parametrize(("value", "kind"), [(0.1, pa.float32()), ([0.1], pa.list_(pa.float32())), (0.1, pa.float64())])
def test_parquet_s_floats_have_their_own_digits(read, tmp_path, value, kind):
    pq.write_table(pa.table({"question": ["How far?"], "answer": pa.array([value], kind)}), tmp_path / "in")
    assert read()[0].answers == ("0.1",)


def test_conversations_in_parquet(read, tmp_path):
    turns = [{"from": "human", "value": "Wet?"}, {"from": "gpt", "value": "yes"}]
    write_parquet(tmp_path / "in", [{"image": {"bytes": png(1), "path": "a.png"}, "conversations": turns}])
    assert [(q.named_image, q.text, q.answers) for q in read()] == [("a.png", "Wet?", ("yes",))]
