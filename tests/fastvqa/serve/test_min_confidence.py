"""`--min-confidence`, which abstains with no guarantee."""

import json

import pytest

from fastvqa import InputError, Predictor, api, predict


@pytest.mark.parametrize("name", ["answers.csv", "answers.json"])
def test_a_file_abstains_just_below_the_minimum(run, tmp_path, capsys, name):
    free = api.predict(run, split="test", out=tmp_path / "all.csv", device="cpu")
    minimum = sorted(row["confidence"] for row in free)[10]
    rows = api.predict(run, split="test", out=tmp_path / name, min_confidence=minimum, device="cpu")
    assert [row["abstained"] for row in rows] == [row["confidence"] < minimum for row in free]
    for row, before in zip(rows, free, strict=True):
        assert row["answer"] == (None if row["abstained"] else before["answer"])
        assert ("below the minimum" in row["note"]) == row["abstained"]
    printed = capsys.readouterr().err
    assert "abstains on 10 of them" in printed and "guarantee" not in printed + (tmp_path / name).read_text()


def test_one_question_abstains_and_keeps_its_confidence(run, source, capsys):
    predictor, features = Predictor(run, "cpu"), source / "features/test0.npy"
    free = predictor.ask("Which shape?", features=features)
    assert predictor.ask("Which shape?", features=features, min_confidence=free.confidence) == free
    (withheld,) = predictor.ask_many(["Which shape?"], features=features, min_confidence=1)
    assert (withheld.answer, withheld.abstained, withheld.top) == (None, True, free.top)
    predict.main([str(run), "--question", "Zzz?", "--features", str(features), "--min-confidence", "0.9", "--json"])
    note = json.loads(capsys.readouterr().out)["note"]
    assert note == "The confidence is below the minimum of 0.9. The model knows no word of this question."


@pytest.mark.parametrize(
    "keywords", [{"min_confidence": 80}, {"min_confidence": float("nan")}, {"min_confidence": 0, "risk": 0.5}]
)
def test_a_bad_minimum_is_refused_before_any_work(run, tmp_path, keywords):
    with pytest.raises(InputError, match="--min-confidence"):
        api.predict(run, split="test", out=tmp_path / "answers.csv", **keywords)
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="--min-confidence"):
        Predictor(run, "cpu").ask("Which shape?", "missing.png", **keywords)
