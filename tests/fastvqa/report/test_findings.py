"""The three findings, and the terminal's text and the pages that open with them."""

import json
import re

import numpy as np
import pytest

from fastvqa import api, calibrate, evaluate, export, train
from fastvqa.report import findings, pages
from fastvqa.report.comparison import Difference, Row, Spread, compare
from fastvqa.report.styles import markdown_sentence
from tests.support import tiny
from tests.support.service import DESKTOP, PHONE, chromium, set_screen

QUESTIONS = ("How accurate", "use the images?", "What can be guaranteed?")
QUICK = ["--epochs", "1", "--width", "16", "--device", "cpu"]


def split(accuracy, fitted=False, risk=0.08, **others):
    at_risk = {"0.1": {"coverage": 0.4, "risk": risk}}
    return {"fitted": fitted, "questions": 1000, "accuracy": accuracy, "at_risk": at_risk} | others


def replies(**splits):
    promises = {"0.05": {"threshold": None}, "0.1": {"threshold": 0.0, "coverage": 0.55}}
    metrics = {"splits": splits, "risk": {"certainty": 0.9, "lowest": 0.07, "promises": promises}}
    return [finding.replies[""] for finding in findings.of_run(metrics).findings]


def test_the_findings_are_about_a_split_that_was_not_fitted():
    val = split(0.9, fitted=True, accuracy_shuffled_pictures=0.9)
    accuracy, images, risk = replies(val=val, test=split(0.6, accuracy_shuffled_pictures=0.2))
    assert [accuracy.brief, images.brief, risk.brief] == ["60.0%", "Yes", "At most 10% errors, answering 55%"]
    assert "falls from 60.0% to 20.0%" in images.text
    assert risk.text.endswith("answered 40%, with an error rate of 8.0%. The lowest rate that can be guaranteed is 7%.")
    assert "tune the model" not in accuracy.text

    accuracy, images, _ = replies(val=val)
    assert "tune the model" in accuracy.text
    assert images.brief == "Not much"


def test_every_split_that_exceeds_the_guaranteed_rate_is_named():
    *_, risk = replies(first=split(0.6), kept=split(0.6), shifted=split(0.3, risk=0.45), refused=split(0, risk=None))
    assert "On shifted it answered 40%, with an error rate of 45.0%" in risk.text and "unlike val" in risk.text
    assert "On refused it answered nothing" in risk.text and "On kept" not in risk.text


def test_val_s_overlap_is_told_once():
    val = split(0.9, fitted=True, related_to_training=64)
    metrics = {"splits": {"val": val, "test": split(0.6), "extra": split(0.6, related_to_training=5)}}
    first, second = findings.of_run(metrics | {"calibration_notes": ["64 overlap."]}).notes
    assert first.startswith("5 of the 1,000 questions of extra") and second == "64 overlap."


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        (Difference(0.03, 0.01, 0.05), "3.0 points above a,"),
        (Difference(-0.03, -0.05, -0.01), "3.0 points below a,"),
        (Difference(0.03, -0.01, 0.07), "no clear difference from a."),
    ],
)
def test_a_difference_counts_only_if_its_interval_leaves_out_zero(difference, words):
    figures = {"accuracy": Spread(0.5, None), "questions": Spread(100, None)}
    rows = [Row("gold", "a", [], False, figures, None), Row("gold", "b", [], False, figures, difference)]
    accuracy, images, risk = findings.of_files([{"abstained": 3}, {"mean_confidence": 0.5}], rows).findings
    assert words in accuracy.replies["b"].text and "abstained: 3" in accuracy.replies["a"].text
    assert list(images.replies) == [""]  # the same for both, and so said once
    assert [reply.brief for reply in risk.replies.values()] == ["Nothing", "Nothing yet"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Data whose val overlaps train, two seeds that were trained on it, and two files of predictions."""
    folder = tmp_path_factory.mktemp("findings")
    rows = [{"image": f"{n}.png", "question": "what is it", "answer": f"class {n % 3}"} for n in range(160)]
    (folder / "source").mkdir()
    for name, part in {"train": rows[:60], "val": rows[50:120], "test": rows[120:]}.items():
        tiny.write_csv(folder / f"source/{name}.csv", part)
    api.prepare(folder / "source", no_images=True, out=folder / "data")
    api.train(folder / "data", folder / "seeds", seeds=[1, 2], epochs=1, width=16, device="cpu")
    tiny.write_csv(folder / "gold.csv", [row | {"question_id": n} for n, row in enumerate(rows)])
    for name, period in {"a": 3, "b": 2}.items():
        answers = [{"question_id": n, "answer": f"class {n % period}", "confidence": n / 160} for n in range(160)]
        (folder / f"{name}.json").write_text(json.dumps(answers))
    return folder


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (train, ["--data", "data", "--out", "one", *QUICK]),
        (train, ["--data", "data", "--out", "two", "--seeds", "1", "2", *QUICK]),
        (train, ["--out", "seeds/seed-1", "--resume"]),
        (calibrate, ["seeds/seed-1", "--out", "again"]),
        (evaluate, ["seeds/seed-1"]),
        (evaluate, ["seeds"]),
        (evaluate, ["--predictions", "a.json", "--annotations", "gold.csv"]),
        (evaluate, ["--predictions", "a.json", "b.json", "--annotations", "gold.csv"]),
        (calibrate, ["--predictions", "a.json", "--annotations", "gold.csv", "--out", "calibrator.json"]),
    ],
)
def test_a_command_leads_with_the_findings_and_gives_each_note_once(command, arguments, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("COLUMNS", "80")
    command.main(arguments)
    out, err = capsys.readouterr()
    opening = out[: out.index("───")]
    assert re.findall("|".join(map(re.escape, QUESTIONS)), opening) == list(QUESTIONS)
    assert max(map(len, opening.split("\n\n")[1].splitlines())) <= 80

    printed = " ".join((err + out).split())
    assert "ECE" in printed and re.search("Calibration error: the gap|ECE, the usual gap", printed)
    if "--predictions" not in arguments:
        assert printed.count("10 of val's questions were trained on") == 1


def test_of_several_seeds_the_weakest_guarantee_is_stated(folder):
    results = api.evaluate(folder / "seeds", device="cpu")
    for weakest in results.runs:
        for run in results.runs:
            run.metrics["risk"]["lowest"] = 0.9 if run is weakest else 0.8
        text = findings.of_runs(results.runs, results.rows).findings[2].replies[""].text
        assert "guaranteed is 90%" in text and text.endswith(f"of seed {weakest.setup.settings.seed}.")


def test_seeds_without_a_guarantee_are_not_said_to_have_one_each(folder):
    results = api.evaluate(folder / "seeds", prior="uniform", device="cpu")
    assert findings.of_runs(results.runs, results.rows).findings[2].replies[""].text == "It has no risk guarantee."


def test_a_comparison_tells_a_model_without_images_from_figures_that_an_early_release_lacks(folder):
    runs = api.evaluate(folder / "seeds", device="cpu").runs
    assert findings.of_runs(runs, compare(runs)).findings[1].replies[""].brief == "No"
    for run in runs:
        del run.metrics["splits"]["test"]["accuracy_shuffled_pictures"]
    assert findings.of_runs(runs, compare(runs)).findings[1].replies[""].brief == "Unknown"


def test_a_split_of_one_image_does_not_deny_that_the_model_has_images(tmp_path):
    (tmp_path / "features").mkdir()
    rows = []
    for number, features in enumerate(np.random.RandomState(0).randn(41, 2, 8)):
        np.save(tmp_path / f"features/{number}.npy", features)
        name = "train" if number < 40 else "test"
        rows.append({"image": number, "question": "what is it", "answer": f"class {number % 3}", "split": name})
    tiny.write_csv(tmp_path / "questions.csv", rows)
    api.prepare(tmp_path / "questions.csv", features=tmp_path / "features", out=tmp_path / "data")
    results = api.train(tmp_path / "data", tmp_path / "run", epochs=1, width=16, device="cpu")
    for found in (findings.of_run(results.metrics), findings.of_runs(results.runs, results.rows)):
        assert found.findings[1].replies[""].brief == "Unknown"


def test_a_comparison_says_if_it_has_only_fitted_questions(folder):
    for split_name, count in {"val": 1, "test": 0}.items():
        results = api.evaluate(folder / "seeds", split=split_name, device="cpu")
        assert " ".join(findings.of_runs(results.runs, results.rows).notes).count("tune the model") == count


def test_missing_answers_are_not_said_to_be_left_out_of_the_accuracy(folder, tmp_path):
    (tmp_path / "some.json").write_text(json.dumps(json.loads((folder / "a.json").read_text())[:120]))
    api.evaluate(predictions=tmp_path / "some.json", annotations=folder / "gold.csv", report=tmp_path / "some.html")
    page = (tmp_path / "some.html").read_text("utf-8")
    assert "the accuracy is 75.0%" in page and "count as wrong except under --partial: 40." in page


def test_pages_set_our_commands_as_code_and_keep_users_text(folder, tmp_path):
    results = api.evaluate(folder / "seeds/seed-1", device="cpu")
    note = "`b` & `python -m fastvqa.x <u>` is for `python -m fastvqa.calibrate`."
    results.runs[0].metrics["calibration_notes"] = [note]
    pages.write_comparison(tmp_path / "run.html", results.runs, results.rows)
    shown = "<li>`b` &amp; `python -m fastvqa.x &lt;u&gt;` is for <code>python -m fastvqa.calibrate</code>.</li>"
    assert shown in (tmp_path / "run.html").read_text("utf-8")
    assert markdown_sentence(note) == r"\`b\` \& \`python -m fastvqa.x \<u>\` is for `python -m fastvqa.calibrate`."

    api.evaluate(predictions=folder / "a.json", annotations=folder / "gold.csv", report=tmp_path / "file.html")
    assert "<code>python -m fastvqa.calibrate</code>." in (tmp_path / "file.html").read_text("utf-8")


def test_export_names_each_step(folder, tmp_path, capsys):
    export.main([str(folder / "seeds/seed-1"), "--out", str(tmp_path / "exported")])
    assert re.findall(r"step (\d) of 3", capsys.readouterr().err) == ["1", "2", "3"]


@pytest.mark.slow
def test_each_page_opens_with_the_findings_and_fits_the_screen(folder, tmp_path):
    api.evaluate(folder / "seeds", report=tmp_path / "runs.html", device="cpu")
    files = [folder / "a.json", folder / "b.json"]
    api.evaluate(predictions=files, annotations=folder / "gold.csv", report=tmp_path / "files.html")
    with chromium() as browser:
        for page in (folder / "seeds/seed-1/report.html", tmp_path / "runs.html", tmp_path / "files.html"):
            for screen in (DESKTOP, PHONE):
                set_screen(browser, screen)
                browser.get(page.as_uri())
                headings = [heading.text for heading in browser.find_elements("tag name", "h2")]
                assert all(question in heading for question, heading in zip(QUESTIONS, headings[:3], strict=True))
                assert browser.execute_script("return document.documentElement.scrollWidth") <= screen[0]
                meanings = browser.find_elements("css selector", "td.meaning")
                assert meanings and all(cell.rect["x"] + cell.rect["width"] <= screen[0] for cell in meanings)
