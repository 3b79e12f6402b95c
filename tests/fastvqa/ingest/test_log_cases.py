"""Other models' logs, and layouts of their benchmarks. The files in tests/cases are synthetic."""

import csv
import datetime
import json
import math
import pickle
import random
import shutil
from decimal import Decimal

import numpy as np
import pytest

from fastvqa import api, calibrate, evaluate
from fastvqa.utils.errors import InputError
from tests.support import tiny
from tests.support.logs import CASES, lines, read_train, score_case
from tests.support.published import write, write_parquet
from tests.support.records import GOLD

# One column never takes both roles


@pytest.mark.parametrize(("name", "references"), [("answers.csv", "references"), ("log.jsonl", "ground_truth")])
def test_a_log_is_not_scored_against_itself(tmp_path, name, references):
    log = CASES / "log_against_itself" / name
    for annotations in (log, shutil.copy(log, tmp_path / "copy")):
        files = {"predictions": log, "annotations": annotations}
        with pytest.raises(InputError, match=f"--column answer={references}"):
            api.evaluate(**files)
        with pytest.raises(InputError, match=f"--column answer={references}"):
            api.calibrate(**files, out=tmp_path / "c.json")
        with pytest.raises(InputError, match="answer would be scored against itself"):
            api.evaluate(**files, column=["answer=answer", "prediction=answer"])
        assert api.evaluate(**files, column=f"answer={references}")["accuracy"] == 0


def test_another_model_is_not_scored_against_our_own_answers(score):
    ours = (CASES / "log_against_itself/answers.csv").read_text()
    with pytest.raises(InputError, match="--column answer=references"):
        score({0: "blue", 1: "yes"}, ours)
    assert score({0: "red", 1: "yes"}, ours, column="answer=references")["accuracy"] == 0.5


def save(path, records, draw):
    """Write records in any format and in any order."""
    records = draw.sample(records, len(records))
    kind = draw.choice(["json", "lines", "csv", "parquet"])
    if kind == "csv":
        return tiny.write_csv(path, records)
    if kind == "parquet":
        return write_parquet(path, records)
    return write(path, records if kind == "json" else lines(records))


def test_no_naming_of_files_and_columns_makes_one_column_both_prediction_and_reference(tmp_path):
    """No two columns of the log agree in any row, so any accuracy above 0 is that of a column against itself."""
    names = ["answer", "Answers", "label", "text", "output", "response", "prediction", "pred", "ground_truth", "guess"]
    draw = random.Random(0)
    outcomes = set()
    for _ in range(300):
        columns = draw.sample(names, draw.randint(1, 3))
        shared = draw.choice([{}, {"confidence": 0.5}, {"model": "m"}])
        key = draw.choice(["question_id", "id", "image"])
        log = [{key: i, "question": f"Q{i}?", **shared} | {name: f"{name}{i}" for name in columns} for i in range(4)]
        predictions = save(tmp_path / draw.choice(["p", "gold", "test"]), log, draw)
        annotations = draw.choice([predictions, save(tmp_path / draw.choice(["a", "predictions"]), log, draw)])
        flags = [f"{role}={draw.choice(columns)}" for role in ("answer", "prediction") if draw.random() < 0.5]
        try:
            accuracy = api.evaluate(predictions=predictions, annotations=annotations, column=flags)["accuracy"]
        except InputError as error:
            outcomes.add("itself" if "against itself" in str(error) else "refused")
            continue
        assert accuracy == 0, (log, flags)
        outcomes.add("scored")
    assert outcomes == {"itself", "refused", "scored"}


def test_shuffled_predictions_of_a_varied_set_never_score_in_full(tmp_path):
    words = ["red", "two", "a kite", "left", "MRI", "yes"]
    draw = random.Random(0)
    scored = 0
    for _ in range(150):
        reference, reply = draw.sample(["answer", "output", "text", "response", "prediction", "label", "gt", "x"], 2)
        wrap = draw.choice(["{}", "Answer: {}", "<think>Hm.</think>{}</s>"]).format
        keys = draw.choice([("id",), ("image",), ("image", "question"), ("id", "question")])
        cells = [{"id": i, "image": f"{i}.jpg", "question": f"Q{i}?"} for i in range(len(words))]
        gold = [row | {"answer": word} for row, word in zip(cells, words, strict=True)]
        shift = draw.randrange(1, len(words))
        log = [{key: row[key] for key in keys} | {reference: row["answer"]} for row in gold]
        log = [row | {reply: wrap(words[i - shift])} for i, row in enumerate(log)]
        predictions = save(tmp_path / "p", log, draw)
        if reference == "prediction":  # a file that calls its references so is believed
            continue
        annotations = draw.choice([predictions, save(tmp_path / "a", gold, draw)])
        options = draw.choice([{}, {"matching": "vqa"}, {"matching": "contains"}, {"references": "set"}])
        try:
            accuracy = api.evaluate(predictions=predictions, annotations=annotations, **options)["accuracy"]
        except InputError:
            continue
        assert accuracy == 0, (log, options)
        scored += 1
    assert scored > 30


def test_a_doubtful_name_is_trusted_only_by_the_rule(score):
    log = [{"id": 1, "response": "red"}, {"id": 2, "response": "9"}]
    assert (
        score([row | {"model_id": "m", "latencyMs": 5, "usage": {"total_tokens": 3}} for row in log])["accuracy"] == 0.5
    )
    with pytest.raises(InputError, match="could be in response or in other"):
        score([row | {"other": "x"} for row in log])
    beside_references = [row | {"other": "x", "gt": gold["answer"]} for row, gold in zip(log, GOLD, strict=True)]
    assert score(beside_references)["accuracy"] == 0.5


# Layouts


@pytest.mark.parametrize("files", [("results.csv", "results.csv"), ("predictions.csv", "questions.csv")])
def test_results_without_ids(files):
    assert score_case("results_without_ids", *files)["accuracy"] == 0.75


def test_rows_without_ids_are_paired_by_what_they_ask(score):
    gold = "image,question,answer\na,Wet?,yes\nb,Wet?,no\nb,Red?,yes\nb,Red?,no\n"
    assert score("image,question,pred\nb,Red?,yes\nb,wet,no\nb,Red?,no\na,Wet?,no\n", gold)["accuracy"] == 0.75
    with pytest.raises(InputError, match="'Wet\\?' is asked of several images"):
        score("question,pred\nWet?,no\nWet?,yes\n", gold)
    with pytest.raises(InputError, match="'Red\\?' about a is not in the annotations"):
        score("image,question,pred\na,Red?,no\n", gold)


@pytest.mark.parametrize(
    ("name", "confidences"),
    [
        *[(name, np.exp([-0.1, -0.2, -0.3, -0.4])) for name in ("output", "token_records", "token_content")],
        ("minus_infinity", [math.exp(-0.1)] * 3 + [0]),
        ("pipeline_top", [0.9] * 4),
    ],
)
def test_batch_output(name, confidences):
    found = score_case("batch_output", f"{name}.jsonl", "questions.csv")
    assert (found["accuracy"], found["mean_confidence"]) == pytest.approx((0.75, np.mean(confidences)))


def test_a_batch_with_a_failed_request_and_no_log_probabilities(score):
    records = [json.loads(line) for line in (CASES / "batch_output/output.jsonl").read_text().splitlines()]
    for record in records:
        record["response"]["body"]["choices"][0]["logprobs"] = None
    records[0] |= {"response": None, "error": {"code": "expired", "message": "Too late."}}
    found = score(lines(records), (CASES / "batch_output/questions.csv").read_text())
    assert (found["accuracy"], found["missing"], "ece" in found) == (0.5, 1, False)


def test_lmms_eval_s_logs(score, tmp_path, capsys):
    docs = [{"question_id": number, "image_id": 7} for number in (1, 2)]
    log = [{"doc_id": i, "doc": doc, "target": "red", "filtered_resps": ["red"]} for i, doc in enumerate(docs)]
    assert score({"args": {"model": "m"}, "logs": log, "time": "0101"})["accuracy"] == 0.5
    bare = lines({key: row[key] for key in row if key != "doc"} for row in log)
    assert score(bare, bare, column=["id=doc_id", "answer=target"])["accuracy"] == 1
    score(lines(row | {"exact_match": 1} for row in log), None, column="score=exact_match")
    assert "image = doc.image_id" in capsys.readouterr().err


def test_an_empty_file_has_no_predictions(score):
    with pytest.raises(InputError, match="has no predictions: it is empty"):
        score("")


def test_a_dotted_name_goes_to_any_depth(score):
    def record(key, text):
        outputs = [{"text": "x"}, {"text": text, "lp": {"content": [{"logprob": -1}]}}]
        return {"a": {"b": {"uid": key}}, "result": {"outputs": outputs}}

    columns = ["id=a.b.uid", "prediction=result.outputs.1.text", "logprob=result.outputs.1.lp"]
    found = score(lines([record(2, "2"), record(1, "blue")]), column=columns)
    assert (found["accuracy"], found["mean_confidence"]) == pytest.approx((0.5, math.exp(-1)))


def test_a_pickle_that_contains_itself(score):
    loop = {}
    loop |= dict.fromkeys(["data", *"abcdefghij"], loop)
    with pytest.raises(InputError, match="nested too deeply"):
        score(pickle.dumps(loop))
    assert score(pickle.dumps([{"id": 1, "pred": "red", "doc": loop}]))["accuracy"] == 0.5


def test_the_best_of_a_top_k_list_counts_wherever_it_stands(score):
    found = score({1: [{"label": "blue", "score": 0.2}, {"label": "red", "score": 0.7}]}, partial=True)
    assert (found["accuracy"], found["mean_confidence"]) == (1, 0.7)


def test_lists_of_log_probabilities_in_a_table(score):
    found = score("id,pred,logprobs\n1,red,\"[-0.5, -inf]\"\n2,2,\"[{'token': '2', 'logprob': -1.0}]\"\n")
    assert found["mean_confidence"] == pytest.approx(math.exp(-1) / 2)


def test_confidences_from_0_to_100(score):
    gold = [{"id": i, "answer": "x"} for i in range(4)]
    found = score("id,pred,confidence\n0,x,95\n1,x,1\n2,x,80\n3,x,24\n", gold)
    assert found["mean_confidence"] == pytest.approx(0.5)
    with pytest.raises(InputError, match="from 0 to 1, or from 0 to 100 throughout"):  # marks out of five
        score("id,pred,confidence\n0,x,5\n1,x,4\n2,x,2\n3,x,5\n", gold)


def test_a_picture_named_by_another_row_s_index():
    questions = read_train(CASES / "picture_by_row_index/dev.tsv")
    first, second, *others = questions.image
    assert others == [first, second] and first != second
    assert list(questions.answers) == [("red",), ("blue",)] * 2


def test_a_column_for_each_reference(tmp_path):
    table = CASES / "answer_columns/train.csv"
    assert list(read_train(table).answers) == [("red", "crimson", "scarlet"), ("pink", "crimson", "scarlet")]
    may_be_choices = write(tmp_path / "q.csv", "question,answer1,answer2,right\nWhich?,red,,1\nWhich?,red,blue,2\n")
    with pytest.raises(InputError, match=r"--column answer=NAME \(NAME,NAME"):
        read_train(may_be_choices)
    assert list(read_train(may_be_choices, column="answer=answer1,answer2").answers) == [("red",), ("red", "blue")]
    with table.open() as file:
        assert read_train(write_parquet(tmp_path / "q", list(csv.DictReader(file)))) == read_train(table)


def test_a_list_of_the_wrong_choices(score):
    telling = CASES / "wrong_choices_only/telling.json"
    with pytest.raises(InputError, match="--column wrong_choices=NAME"):
        read_train(telling, column="choices=multiple_choices")
    question = read_train(telling, column="wrong_choices=multiple_choices")[0]
    assert (question.answers, question.choices) == (("A gull.",), ("A duck.", "A gull.", "A heron.", "An owl."))
    # The order in which a model saw the choices is not known, so the first one's letter does not name "A crow."
    found = score({0: "a gull", 1: "A crow.", 2: "A"}, telling.read_text(), column="wrong_choices=multiple_choices")
    assert found["accuracy"] == pytest.approx(2 / 3)


def test_decimals_and_dates_in_parquet(tmp_path):
    gold = write_parquet(tmp_path / "a", [{"id": Decimal(7), "question": "How much?", "answer": Decimal("1.50")}])
    assert [(question.id, question.answers) for question in read_train(gold)] == [(7, ("1.50",))]
    log = write_parquet(tmp_path / "p", [{"id": 7, "pred": Decimal("1.50"), "confidence": Decimal("0.25")}])
    found = api.evaluate(predictions=log, annotations=gold)
    assert (found["accuracy"], found["mean_confidence"]) == (1, 0.25)
    dated = write_parquet(tmp_path / "d", [{"question": "When?", "answer": datetime.date(2026, 3, 1)}])
    assert read_train(dated)[0].answers == ("2026-03-01",)


# The user's own grades


def graded_log(count, seed):
    """Two questions an image. The stated confidence is the square root of the true one."""
    random = np.random.default_rng(seed)
    chance = random.uniform(0.3, 1, count)
    verdicts = random.random(count) < chance
    return [
        {"image": f"{i // 2}.jpg", "confidence": chance[i] ** 0.5, "judge": bool(verdicts[i])} for i in range(count)
    ]


def test_a_judge_s_verdicts_are_calibrated_with_no_annotations(tmp_path, capsys):
    val = tiny.write_csv(tmp_path / "val.csv", graded_log(2000, seed=0))
    test_log = graded_log(2000, seed=1)
    test = write(tmp_path / "test.jsonl", lines(test_log))
    path = tmp_path / "c.json"
    fitted = tiny.printed_json(calibrate, capsys, "--predictions", val, "--column", "score=judge", "--out", path)
    assert fitted["fitted"] and json.loads(path.read_text())["risk"]["pictures"] == 1000
    found = api.evaluate(predictions=test, column="score=judge", calibrator=path, risk=0.2)
    assert found["accuracy"] == np.mean([row["judge"] for row in test_log]) and not found["fitted"]
    assert found["ece"] < 0.05 < 0.1 < found["uncalibrated"]["ece"]
    assert found["at_risk"]["0.2"]["risk"] <= 0.2 < found["at_risk"]["0.2"]["coverage"]


def test_grades_take_the_place_of_matching(score):
    log = [
        {"id": 1, "answer": "red", "anls": 0.25, "confidence": 1},
        {"id": 2, "answer": "x", "anls": 1, "confidence": 1},
    ]
    for annotations in (None, GOLD, [{"id": 1, "question": "Why?"}, {"id": 2, "question": "How?"}]):
        found = score(log, annotations, column="score=anls")
        assert (found["accuracy"], found["ece"]) == (0.625, 0.5)
    assert score(log[1:], column="score=anls")["accuracy"] == 0.5
    failed_call = {"id": 3, "answer": None, "anls": None, "confidence": None}
    assert score([*log, failed_call], None, column="score=anls")["missing"] == 1


@pytest.mark.parametrize(
    ("table", "columns", "message"),
    [
        ("id,g\n1,1\n2,4\n", ["score=g"], "line 3 .*from 0 to 1, or true or false, got '4'"),
        ("id,g\n1,1\n2,\n", ["score=g"], "line 3 .*from 0 to 1, or true or false, got ''"),
        ("id,g\n1,1\n1,0\n", ["score=g"], "the id 1 is answered twice"),
        ("id,g\n1,1\n", ["score=g", "confidence=g"], "cannot be both the score and the confidence"),
        ("id,answer\n1,1\n", ["score=g"], "no file has that column"),
        ("id,answer,score\n1,red,1\n", [], "needs --annotations"),
    ],
)
def test_grades_that_cannot_be_used(score, table, columns, message):
    with pytest.raises(InputError, match=message):
        score(table, None, column=columns)


def test_a_confident_error_counts_though_its_answer_is_empty(score):
    """`answer` is here the reference, which an unanswerable question lacks."""
    found = score("answer,judge,confidence\n,0,0.9\nred,1,0.7\n,0,\n", None, column="score=judge")
    assert (found["missing"], found["mean_confidence"]) == (1, pytest.approx(1.6 / 3))


def test_a_skipped_grade_leaves_its_question_out(score):
    found = score("g\ntrue\nunsure\n0\n", None, column="score=g", skip_bad_rows=True)
    assert (found["questions"], found["accuracy"]) == (2, 0.5)


# Several files


@pytest.fixture
def two_models(tmp_path):
    """The first is right on 100 of 200 questions, and the second on those and 40 more. An image has four."""
    gold = [{"id": i, "image": f"{i // 4}.jpg", "answer": "x", "question_type": "<b>"} for i in range(200)]
    first = [{"id": i, "pred": "x" if i < 100 else "y", "confidence": 1 - i / 200} for i in range(200)]
    second = [{"id": i, "pred": "x" if i < 140 else "y"} for i in reversed(range(200))]
    return write(tmp_path / "a.json", first), write(tmp_path / "b.json", second), write(tmp_path / "gold.json", gold)


def test_several_files_are_compared_as_runs_are(two_models, tmp_path):
    *files, gold = two_models
    results = api.evaluate(predictions=files, annotations=gold, report=tmp_path / "r.html")
    assert [entry["accuracy"] for entry in results.metrics.values()] == [0.5, 0.7]
    assert results.rows[0].difference is None
    # Ten of 50 images gain, so the interval is a binomial's of 50 draws, and twice as wide as one of 200 would be.
    assert results.rows[1].difference == pytest.approx((0.2, 0.1, 0.32), abs=0.021)
    page = (tmp_path / "r.html").read_text()
    assert "+20.00 [+" in page and page.count("<img") == 2 and "&lt;b&gt;" in page and "<b>" not in page


def test_several_files_on_the_command_line(two_models, capsys):
    first, second, gold = map(str, two_models)
    for flags in (["--predictions", first, second], ["--predictions", first, "--predictions", second]):
        evaluate.main([*flags, "--annotations", gold])
        table = capsys.readouterr().out
        assert "50.00" in table and "70.00" in table and "+20.00 [+" in table
    assert list(tiny.printed_json(evaluate, capsys, *flags, "--annotations", gold)) == [first, second]
    evaluate.main([*flags, "--annotations", gold, "--table", "csv"])
    assert [row["accuracy"] for row in csv.DictReader(capsys.readouterr().out.splitlines())] == ["0.5", "0.7"]
    with pytest.raises(InputError, match="--predictions takes one file here"):
        calibrate.main([*flags, "--annotations", gold, "--out", f"{gold}.out"])
    with pytest.raises(InputError, match="--annotations takes one file here"):
        evaluate.main([*flags, "--annotations", gold, "--annotations", gold])
    with pytest.raises(InputError, match="one file for each"):
        evaluate.main([*flags, "--annotations", gold, "--calibrator", gold])


def test_files_scored_on_other_questions_have_no_difference(two_models, tmp_path, capsys):
    first, _, gold = two_models
    results = api.evaluate(predictions=[first, write(tmp_path / "c", {0: "x"})], annotations=gold, partial=True)
    assert results.rows[1].difference is None and "so it has no difference" in capsys.readouterr().err


def test_graded_rows_in_another_order_are_not_paired_by_their_numbers(tmp_path):
    tables = ["image,g\na,1\nb,0\n", "image,g\na,1\nb,1\n", "image,g\nb,1\na,1\n"]
    files = [write(tmp_path / str(number), table) for number, table in enumerate(tables)]
    _, same_order, other_order = api.evaluate(predictions=files, column="score=g").rows
    assert same_order.difference.mean == 0.5 and other_order.difference is None
