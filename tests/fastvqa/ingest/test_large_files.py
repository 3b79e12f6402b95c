"""A file that pyarrow reads by column gives what Python's own `json` gives, record by record."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastvqa.ingest import columnar, json_runs, question_columns
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.splits import read_splits
from fastvqa.utils.errors import InputError

COUNT = 40
ODD_ROW = 22


def record(number):
    answers = [{"answer": ["red", "", "Blue "][(number + vote) % 3], "answer_id": vote} for vote in range(3)]
    return {"question_id": number, "image_id": number // 3, "question": f"Why {number % 7}?", "answers": answers}


LINES = [json.dumps(record(number)) for number in range(COUNT)]
LAYOUTS = {
    "list": lambda lines: f"[{', '.join(lines)}]",
    "lines": "\n".join,
    "wrapper": lambda lines: '{"info": {"year": 1}, "data": [\n' + ",\n".join(lines) + '\n], "patient": "p"}',
    "splits": lambda lines: f'{{"train": [{",".join(lines[:15])}], "test": [{",".join(lines[15:])}]}}',
}
# Each is a change to the text of one record.
ODDITIES = {
    "none": ("", ""),
    "fraction": ('"red"', "1.50"),
    "number for a text": ('"red"', "2"),
    "text for a number": ('"question_id": 22', '"question_id": "22"'),
    "exponent": ('"image_id": 7', '"image_id": 7e0'),
    "zero fraction": ('"image_id": 7', '"image_id": 7.0'),
    "minus zero": ('"image_id": 7', '"image_id": -0'),
    "huge integer": ('"image_id": 7', f'"image_id": {2**64}'),
    "boolean": ('"image_id": 7', '"image_id": true'),
    "not a number": ('"image_id": 7', '"image_id": NaN'),
    "null": ('"red"', "null"),
    "missing answer": ('"answer": "red", ', ""),
    "missing question": ('"question": "Why 1?", ', ""),
    "new field": ('"image_id"', '"question_type": "why", "image_id"'),
    "repeated key": ('"image_id": 7', '"image_id": 7, "image_id": 8'),
    "repeated inner key": ('"answer": "red"', '"answer": "red", "answer": "green"'),
    "repeated id": ('"question_id": 22', '"question_id": 3'),
    "long answer": ("red", "x" * 1001),
    "first half of a character": ("red", "\\ud83d"),
    "second half of a character": ("red", "\\ude00"),
    "escapes": ("red", "e\\u0301 \\ud83d\\ude00 \\u0000 \\/"),
    "text like a record": ("Why", '}, {\\"question_id\\": '),
    "line break in a text": ("Why", "Why\n"),
    "NUL after it": ("]}", "]}\0"),
    "null after it": ("]}", "]} null"),
    "trailing comma": ("]}", "],}"),
    "deep nesting": ('"red"', "[" * 5000 + "]" * 5000),
}


def outcome(path, **options):
    try:
        splits, notes, columns = read_splits(path, {}, ReadOptions(skip_bad_rows=True, **options))
    except InputError as error:
        return str(error)
    return {name: list(questions) for name, questions in splits.items()}, notes, columns


@pytest.fixture
def in_pieces(monkeypatch):
    """Return a function that reads a small file as a large one is read, and counts the records that pyarrow gave."""

    def read(path, piece_length=1200, **options):
        counts = []
        convert = question_columns.BlockConverter.__init__

        def count(self, block, *arguments):
            counts.append(len(block) if hasattr(block, "table") else 0)
            convert(self, block, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(json_runs, "MIN_LENGTH", 0)
            patch.setattr(json_runs, "PIECE_LENGTH", piece_length)
            patch.setattr(question_columns.BlockConverter, "__init__", count)
            return outcome(path, **options), sum(counts)

    return read


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_odd_record_in_a_large_file_is_read_as_in_a_small_one(tmp_path, in_pieces, layout, oddity):
    old, new = ODDITIES[oddity]
    lines = list(LINES)
    assert old in lines[ODD_ROW]
    lines[ODD_ROW] = lines[ODD_ROW].replace(old, new)
    path = tmp_path / "all.json"
    path.write_text(LAYOUTS[layout](lines))
    expected = outcome(path)
    for piece_length in (500, 1200, 3000):
        assert in_pieces(path, piece_length)[0] == expected
    if not isinstance(expected, str):
        assert in_pieces(path)[1] >= COUNT / 2


def test_annotators_answers_are_divided_by_a_separator_in_a_large_file_too(tmp_path, in_pieces):
    path = tmp_path / "all.json"
    path.write_text(json.dumps([record(number) | {"answers": [{"answer": "a;b"}]} for number in range(COUNT)]))
    (splits, _, _), from_pyarrow = in_pieces(path, answer_separator=";")
    assert from_pyarrow and {question.answers for question in splits["train"]} == {("a", "b")}


def test_records_that_are_the_cells_of_a_column_are_not_taken_for_a_run(tmp_path, in_pieces):
    path = tmp_path / "all.json"
    cells = [[{"id": number, "answer": str(number)}] for number in range(100)]
    path.write_text(json.dumps({"question": ["Why?"] * 100, "answers": cells, "group_id": [c[0] for c in cells]}))
    (splits, _, _), _ = in_pieces(path)
    assert splits == outcome(path)[0]
    assert len({question.group for question in splits["train"]}) == 100


def test_parquet_in_several_blocks_is_read_as_json_is(tmp_path, monkeypatch):
    records = [record(number) for number in range(600)]
    records[300]["answers"][1]["answer"] = "x" * 1001
    records[400]["answers"] = None
    records[500]["question"] = None
    records[599]["question_id"] = 0
    path = tmp_path / "all"
    path.write_text(json.dumps(records))
    expected = outcome(path)
    assert "record 301 (id 300): an answer has 1,001" in "".join(expected[1])
    pq.write_table(pa.Table.from_pylist(records), path)
    assert outcome(path) == expected
    monkeypatch.setattr(columnar, "_BLOCK_BYTES", 1)
    assert outcome(path) == expected
