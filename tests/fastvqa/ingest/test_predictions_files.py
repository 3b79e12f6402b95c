import json
import math

import pytest

from fastvqa import evaluate
from fastvqa.ingest.matched_predictions import read_predictions
from fastvqa.ingest.options import ReadOptions
from fastvqa.utils.errors import InputError
from tests.support import tiny
from tests.support.published import write

NOTES = "question_id,answer\n0,2\n1,yes\n2,2\n3,pillow\n"


@pytest.fixture
def read(tmp_path):
    def run(predictions, annotations=NOTES, **options):
        paths = [write(tmp_path / "p", predictions)]
        return read_predictions(paths, write(tmp_path / "a", annotations), ReadOptions(**options))[0]

    return run


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,a,0.5\n1,a,0.5\n7,a,0.5\n", "line 4: the id 7 is not in the annotations"),
        ("0,a,0.5\n0,a,0.5\n", "line 3: the id 0 is answered twice"),
        ("0,a,0.5\n1,a,80\n", r"line 3 \(id 1\): confidence must be"),
        ("0,a,nan\n1,a,0.5\n", "confidence must be"),
        ("0,a,-0.2\n", "--column logprob=NAME"),
        ("", "has no predictions"),
    ],
)
def test_predictions_must_match_the_annotations(read, rows, message):
    with pytest.raises(InputError, match=message):
        read("question_id,answer,confidence\n" + rows)


def test_predictions_for_a_part_are_scored_with_a_notice(read):
    questions, answers, _, _, notes, _ = read("question_id,answer\n3,x\n1,y\n", partial=True)
    assert ([q.id for q in questions], answers) == ([1, 3], ["y", "x"])
    assert any("no answer to 2 of the 4 questions, which are left out" in note for note in notes)


@pytest.mark.parametrize(
    "predictions",
    [
        [{"questionId": "201030415", "prediction": "red"}],
        [{"question_id": 201030415, "prompt": "Which?", "text": "red", "answer_id": "x", "metadata": {}}],
        [{"question_id": 201030415, "question": "Which?", "answer": "blue", "prediction": "red"}],
        {"201030415": "red"},
        "id;Prediction\n201030415;red\n",
    ],
)
def test_the_formats_of_gqa_llava_and_others(read, predictions):
    result = read(predictions, {"201030415": {"imageId": "n1", "question": "Which?", "answer": "blue"}})
    assert (result.questions[0].id, result.answers) == ("201030415", ["red"])


def test_log_probabilities_become_confidences(read):
    records = [{"id": 0, "answer": "2", "logprob": -0.5}, {"id": 1, "answer": "no", "logprob": [-0.25, -1]}]
    assert read(records).confidences == [math.exp(-0.5), math.exp(-1.25), 0, 0]
    assert read("id,answer,s\n0,2,-2\n", column="logprob=s", partial=True).confidences == [math.exp(-2)]
    with pytest.raises(InputError, match="at most 0"):
        read("id,answer,logprob\n0,2,0.4\n")
    with pytest.raises(InputError, match="no file has that column"):
        read(records, column="confidence=score")


def test_numbers_match_and_a_language_model_s_spelling_needs_the_vqa_rule(tmp_path, capsys):
    records = [{"question_id": i, "answer": a} for i, a in enumerate([2.0, "Yes.", "Two", "a pillow"])]
    files = ["--predictions", write(tmp_path / "p.json", records), "--annotations", write(tmp_path / "a.csv", NOTES)]
    evaluate.main([*map(str, files), "--json"])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["accuracy"] == 0.25
    assert "3 predictions would score higher under --matching vqa" in printed.err
    assert tiny.printed_json(evaluate, capsys, *files, "--matching", "vqa")["accuracy"] == 1


def test_ten_plain_references_score_as_in_vqa_s_own_layout(tmp_path, capsys):
    notes = write(tmp_path / "a", [{"question_id": 1, "answers": ["2"] * 6 + ["two"] * 2 + ["3"] * 2}])
    files = ["--predictions", write(tmp_path / "p", [{"question_id": 1, "answer": "two"}]), "--annotations", notes]
    assert tiny.printed_json(evaluate, capsys, *files)["accuracy"] == 1
    assert tiny.printed_json(evaluate, capsys, *files, "--matching", "exact")["accuracy"] == pytest.approx(0.6)
