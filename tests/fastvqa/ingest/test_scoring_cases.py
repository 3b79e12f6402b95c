"""Logs of other systems' answers, with synthetic content: each is scored rightly, or refused with the flag to give."""

import json
import random

import pytest

from fastvqa import api
from fastvqa.utils.errors import InputError
from tests.support.published import write
from tests.support.records import BIRDS, GOLD


@pytest.fixture
def score(tmp_path):
    def run(predictions, annotations=GOLD, **options):
        files = write(tmp_path / "p", predictions), write(tmp_path / "a", annotations)
        return api.evaluate(predictions=files[0], annotations=files[1], **options)

    return run


def lines(records):
    return "\n".join(map(json.dumps, records))


def test_a_harness_s_log_is_scored_on_its_replies(score, capsys):
    log = [{"doc_id": i, "doc": q, "target": q["answer"], "filtered_resps": ["red"]} for i, q in enumerate(GOLD)]
    assert score(lines(log))["accuracy"] == 0.5
    assert "prediction = filtered_resps; not used: doc_id, target, doc.answer" in capsys.readouterr().err


@pytest.mark.parametrize("references", ["answer", "Answer", "output", "text", "model_answer"])
@pytest.mark.parametrize("reply", ["purple", None, 7])
def test_replies_under_an_unknown_name_are_asked_for(score, references, reply):
    log = [{"question_id": q["question_id"], references: q["answer"], "guess": reply} for q in GOLD]
    with pytest.raises(InputError, match=f"could be in {references} or in guess.*--column prediction=NAME"):
        score(log)
    assert score(log, column="prediction=guess")["accuracy"] == 0


def test_a_log_with_other_references_is_not_scored_on_them(score):
    log = [GOLD[0] | {"guess": "purple"}, GOLD[1] | {"answer": "a pair", "guess": "nine"}]
    with pytest.raises(InputError, match="could be in answer or in guess"):
        score(log)
    assert score([{"id": 1, "answer": "red", "model": "m"}, {"id": 2, "answer": "9", "model": "m"}])["accuracy"] == 0.5


@pytest.mark.parametrize("name", ["answer", "output"])
@pytest.mark.parametrize(("right", "wrong"), [("ACB", "BAC"), ([1, 3, 2], [2, 1, 1]), (["heron"] * 3, ["wren"] * 3)])
def test_a_log_s_references_are_known_in_any_notation(score, name, right, wrong):
    gold = [{"id": i, "choices": birds, "answer": birds.index("heron")} for i, birds in enumerate(BIRDS)]
    with pytest.raises(InputError, match=f"could be in {name} or in guess"):
        score([{"id": i, name: right[i], "gold_text": "heron", "guess": wrong[i]} for i in range(3)], gold)


@pytest.mark.parametrize(
    "log",
    [
        [{"id": 1, "output": "red", "guess": "blue"}, {"id": 2, "output": None, "guess": "9"}],
        [{"id": 1, "output": "red", "guess": "red"}, {"id": 2, "output": "2"}],
    ],
    ids=["in the references", "in the replies"],
)
def test_gaps_do_not_hide_a_log_s_references(score, log):
    with pytest.raises(InputError, match="could be in output or in guess"):
        score(log)


def test_wrong_predictions_never_score_whatever_the_names_and_the_nesting(score):
    draw, scored = random.Random(0), 0
    either = ["answer", "answers", "text", "output", "response", "model_answer", "direct_answer", "label", "gt", "note"]
    gold = [{"question_id": i, "question": f"Thing {i}?", "answer": f"right {i}"} for i in range(3)]
    for _ in range(400):
        reference = draw.choice(either)
        reply = draw.choice([name for name in [*either, "prediction", "pred", "filtered_resps"] if name != reference])
        wrong = draw.choice([lambda i: "purple", lambda i: f"wrong {i}", lambda i: None, lambda i: [f"no {i}"]])
        key, outer, wrapper = draw.choice(["id", "question_id"]), *draw.sample(["doc", "data", "results", "m"], 2)
        rights = [{key: i, reference: f"right {i}"} for i in range(3)]
        wrongs = [{key: i, reply: wrong(i)} for i in range(3)]
        pairs = list(zip(rights, wrongs, strict=True))
        records = draw.choice(
            [
                [a | b for a, b in pairs],
                [b | a for a, b in pairs],
                [a | {outer: b} for a, b in pairs],
                [b | {outer: a} for a, b in pairs],
                [a | {outer: [b]} for a, b in pairs],
                [b | {outer: [a]} for a, b in pairs],
                [{outer: a, wrapper: b} for a, b in pairs],
                [{reply: b[reply], outer: {wrapper: [a]}} for a, b in pairs],
                [a | b if i else a for i, (a, b) in enumerate(pairs)],
            ]
        )
        files = [
            records,
            lines(records),
            {wrapper: records},
            dict(enumerate(records)),
            {wrapper: dict(enumerate(records))},
            {outer: rights, wrapper: wrongs},
            {outer: {i: f"right {i}" for i in range(3)}, wrapper: {i: wrong(i) for i in range(3)}},
            {key: [0, 1, 2], reference: [a[reference] for a in rights], reply: [b[reply] for b in wrongs]},
        ]
        file = draw.choice(files)
        try:
            accuracy = score(file, gold, partial=draw.random() < 0.5)["accuracy"]
        except InputError:
            continue
        assert accuracy == 0, file
        scored += 1
    assert scored > 40


@pytest.mark.parametrize("failed", [[], [{"prediction": None}], [{"prediction": " "}], [{"prediction": []}], [{}]])
def test_a_failed_call_is_wrong_unless_partial(score, failed):
    records = [{"id": 1, "prediction": "red", "confidence": 0.5}, *({"id": 2, "answer": "2"} | f for f in failed)]
    whole, part = score(records), score(records, partial=True)
    assert (whole["accuracy"], whole["questions"], whole["missing"]) == (0.5, 2, 1)
    assert (part["accuracy"], part["questions"]) == (1, 1)


def test_an_abstention_is_counted_as_one(score):
    found = score("id,answer,abstained\n1,red,False\n2,2,True\n")
    assert (found["questions"], found["abstained"], "missing" in found) == (1, 1, False)


def test_a_missing_answer_never_passes_a_calibrator(score, tmp_path):
    gold = [{"id": i, "answer": "a"} for i in range(400)]
    records = [{"id": i, "answer": "a", "confidence": 0.5} for i in range(300)]
    files = {"predictions": write(tmp_path / "p", records), "annotations": write(tmp_path / "a", gold)}
    found = api.calibrate(**files, out=tmp_path / "c.json")
    assert found["accuracy"] == 0.75 and found["at_risk"]["0.1"] == {"coverage": 0.75, "risk": 0}


def test_rows_are_paired_by_their_index_and_their_wording(score):
    gold = "index\tquestion\tanswer\n2\tHow many oars?\t2\n1\tColour of the kite?\tred\n"
    assert score(lines(GOLD), gold)["accuracy"] == 1
    assert score([q | {"question": q["question"] + " Be brief."} for q in GOLD], gold)["accuracy"] == 1
    with pytest.raises(InputError, match=r"asks 'Colour of the kite\?' here, and 'How many oars\?'"):
        score(GOLD, gold.replace("\n2", "\n3").replace("\n1", "\n2").replace("\n3", "\n1"))
    with pytest.raises(InputError, match="--column id=uid"):
        score({0: "red", 1: "2"}, "uid,question,answer\n1,a,2\n0,b,red\n")
    assert score({0: "red", 1: "2"}, "uid,question,answer\n1,a,2\n0,b,red\n", column="id=")["accuracy"] == 0


@pytest.mark.parametrize(
    "predictions",
    [
        lines({"question_id": q["question_id"], "filtered_resps": [q["answer"]]} for q in GOLD),
        [{"id": q["question_id"], "prediction": [[q["answer"]]]} for q in GOLD],
        {"model": "m", "results": {"1": "red", "2": "2"}},
        {"predictions": {"1": ["red"], "2": 2}},
        {"1": {"answer": "red"}, "2": {"answer": "2"}},
        {"model": "m", "results": [{"id": 1, "answer": "red"}, {"id": 2, "answer": "2"}]},
    ],
)
def test_wrapped_predictions(score, predictions):
    assert score(predictions)["accuracy"] == 1


@pytest.mark.parametrize("column", ["label", "answer", "answers"])
def test_text_in_a_format_that_has_lists_stays_text(score, column):
    gold = [{"id": 1, "query": "Between which years?", column: "[1991, 1994]"}]
    assert [score({1: answer}, gold)["accuracy"] for answer in ("[1991, 1994]", "1991")] == [1, 0]


def test_no_one_row_decides_between_votes_and_alternatives(score, capsys):
    def gold(*lists):
        return [{"id": i, "answers": list(answers)} for i, answers in enumerate(lists)]

    for more in ((), ["abcde"], ["abac"], ["aaaab"]):
        assert score({0: "b"}, gold(*["abcd"] * 4, *more), partial=True)["accuracy"] == 1
    assert score({0: "a", 1: "b"}, gold("a", "abac"))["accuracy"] == 1
    assert "references: alternatives" in capsys.readouterr().err
    with pytest.raises(InputError, match="--references votes"):
        score({0: "b", 1: "b"}, gold("abcd", "aaaab"))
    assert score({0: "b"}, gold("abcd"), references="votes")["accuracy"] == 0.25
    assert score({0: "b"}, gold("aaaab"), references="alternatives")["accuracy"] == 1


@pytest.mark.parametrize(("reply", "reference"), [("Zorvo", "zorvo"), ("Two.", "2"), ("Al's", "al 's"), ("a,b", "ab")])
def test_textvqa_normalises_even_where_all_agree(score, reply, reference):
    gold = {"data": [{"question_id": 1, "answers": [reference] * 10}]}
    assert [score({1: reply}, gold, matching=rule)["accuracy"] for rule in ("vqa", "textvqa")] == [0, 1]


@pytest.mark.parametrize("matching", ["exact", "vqa", "textvqa"])
def test_nothing_is_not_the_option_a(score, matching):
    scores = [score({1: reply}, [{"id": 1, "answer": "A"}], matching=matching) for reply in ("", "?", "the", "a")]
    assert [found["accuracy"] for found in scores] == [0, 0, 0, 1]


@pytest.mark.parametrize("replies", [[0, 2, 0], "ACA", ["heron", "heron", "I see none"], ["A", "heron", "(A)"]])
def test_predictions_name_a_choice_in_their_own_way(score, replies):
    gold = [{"id": i, "choices": birds, "answer": birds.index("heron")} for i, birds in enumerate(BIRDS)]
    assert score(dict(enumerate(replies)), gold)["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("replies", [[1, 2, 1, 2, 1, 2], [1, 2, 1, 2, 1, 3, 0, 0]], ids=["no end", "failed calls"])
def test_numbers_that_could_count_from_either_end_are_refused(score, replies):
    gold = [{"id": i, "choices": BIRDS[0], "answer": i % 2} for i in range(len(replies))]
    with pytest.raises(InputError, match="from-0 or from-1; say which with --choice-predictions"):
        score(dict(enumerate(replies)), gold)
    assert score(dict(enumerate(replies)), gold, choice_predictions="from-1")["accuracy"] > 0.6


@pytest.mark.parametrize(
    ("replies", "failed", "notation"),
    [([1, 2, 3], 0, "from-1"), ([0, 1, 2], 3, "from-0"), ("ABC", 0, "letter"), (BIRDS[0], 0, "text")],
)
@pytest.mark.parametrize("failures", [4, 60])
def test_failed_calls_never_decide_the_notation(score, replies, failed, notation, failures):
    log = dict(enumerate([*replies, *[failed] * failures]))
    gold = [{"id": i, "choices": BIRDS[0], "answer": BIRDS[0][i % 3]} for i in log]
    with pytest.raises(InputError, match=f"{notation}.*; say which with --choice-predictions"):
        score(log, gold)
    assert score(log, gold, choice_predictions=notation)["accuracy"] == pytest.approx(3 / len(log))


def test_a_predicted_letter_counts_an_empty_choice(score):
    gold = "id,question,A,B,C,answer\n0,q,x,,z,C\n"
    assert [score({0: letter}, gold)["accuracy"] for letter in "BC"] == [0, 1]


def test_a_count_of_rows_does_not_overrule_the_pictures(score):
    gold = [{"image": f"{q['question_id']}.jpg", "question": "What?", "answer": q["answer"]} for q in GOLD]
    assert score("index,image,answer\n0,2.jpg,2\n1,1.jpg,red\n", gold)["accuracy"] == 1


@pytest.mark.parametrize("answer", ["café", "Ávila"])  # the second has a byte that cp1252 lacks
def test_a_code_page_never_garbles_a_utf8_file(tmp_path, answer):
    files = {"predictions": tmp_path / "p.csv", "annotations": tmp_path / "a.csv"}
    files["predictions"].write_text(f"id,prediction\n1,{answer}\n", "cp1252")
    files["annotations"].write_text(f"id,answer\n1,{answer}\n", "utf-8")
    with pytest.raises(InputError, match=r"a\.csv is UTF-8, which --encoding cp1252 would garble"):
        api.evaluate(**files, encoding="cp1252")
    files["annotations"].write_text(f"id,answer\n1,{answer}\n", "utf-8-sig")
    assert api.evaluate(**files, encoding="cp1252")["accuracy"] == 1


def test_a_prediction_in_another_column_is_not_passed_over(score):
    for other in ("Prediction", "pred", "response"):
        with pytest.raises(InputError, match=other):
            score([{"id": 1, "prediction": "red"}, {"id": 2, other: "2"}])


@pytest.mark.parametrize("options", [{"header": "id,answer,answer"}, {"header": "id,answer", "answer_separator": "|"}])
@pytest.mark.parametrize("gold", ["p1|cyst|simple cyst\np2|fracture", "p2|fracture\np1|cyst|a|b|simple cyst\n"])
def test_rows_that_end_in_any_number_of_references(score, gold, options):
    assert score({"p1": "simple cyst", "p2": "fracture"}, gold, **options)["accuracy"] == 1
