"""`--seeds`, the table that compares runs, its report, and `fastvqa.api`."""

import csv
import json
import re
import shutil
import statistics
from dataclasses import replace

import numpy as np
import pytest

from fastvqa import InputError, api, evaluate, train
from fastvqa.data.questions import Questions
from fastvqa.report.comparison import Spread, compare, paired_bootstrap
from fastvqa.report.styles import STYLES
from fastvqa.utils.files import read_tensors
from tests.support import TORCHRUN, python

SMALL = {"width": 16, "word_width": 8, "epochs": 2, "batch_size": 16, "device": "cpu", "method": "baseline"}


@pytest.fixture(scope="module")
def seeds(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "seeds"
    api.train(data, out, seeds=[2, 10], **SMALL)
    return out


@pytest.fixture(scope="module")
def results(seeds, run):
    return api.evaluate(seeds, run, split="test", device="cpu", report=seeds.parent / "new" / "page.html")


def accuracy(folder):
    return json.loads((folder / "metrics.json").read_text())["splits"]["test"]["accuracy"]


def test_a_seed_s_run_is_the_run_of_that_seed(data, seeds, tmp_path):
    assert api.train(data, tmp_path / "r", seed=10, **SMALL).folders == [tmp_path / "r"]
    weights = [read_tensors(folder / "model.safetensors")[0] for folder in (tmp_path / "r", seeds / "seed-10")]
    assert all(weights[0][name].equal(weights[1][name]) for name in weights[0])


def test_rows_give_the_mean_the_spread_and_the_difference(results, seeds, run):
    first, second = results.rows
    by_seed = [accuracy(seeds / name) for name in ("seed-2", "seed-10")]
    assert (first.seeds, second.seeds, first.difference) == ([2, 10], [0], None)
    assert first.metrics["accuracy"] == pytest.approx((statistics.mean(by_seed), statistics.stdev(by_seed)))
    assert second.metrics["accuracy"] == (accuracy(run), None)
    assert second.difference.mean == pytest.approx(accuracy(run) - statistics.mean(by_seed))
    assert second.difference.low <= second.difference.mean <= second.difference.high
    assert first.label.startswith("baseline, ") and "width 32" in second.label and "batch_size" not in second.label


def test_other_questions_get_no_difference(results):
    *same, last = results.runs
    outcomes = last.outcomes["test"]
    other = replace(outcomes, questions=Questions.of([q._replace(text="Other?") for q in outcomes.questions]))
    assert compare([*same, replace(last, outcomes={"test": other})])[1].difference is None
    backwards = replace(outcomes, questions=outcomes.questions[::-1], score=outcomes.score[::-1])
    assert compare([*same, replace(last, outcomes={"test": backwards})]) == results.rows


def test_questions_are_paired_by_their_content_and_their_ids(results):
    *same, last = results.runs
    outcomes = last.outcomes["test"]

    def difference(change):
        changed = replace(outcomes, questions=Questions.of([change(q) for q in outcomes.questions]))
        return compare([*same, replace(last, outcomes={"test": changed})])[1].difference

    assert difference(lambda q: q._replace(text=q.text.upper())) == results.rows[1].difference
    assert difference(lambda q: q._replace(answers=("other",))) is None
    assert difference(lambda q: q._replace(id=f"new {q.id}")) is None


def test_the_interval_is_that_of_pictures_and_not_of_questions():
    change = np.random.default_rng(1).normal(0.1, 1, 400)
    alone = paired_bootstrap(change, np.arange(400))
    assert (alone.high - alone.low) / 2 == pytest.approx(1.96 * change.std() / 20, rel=0.06)
    assert paired_bootstrap(change.repeat(9), np.arange(400).repeat(9)) == pytest.approx(alone)


def test_each_format_holds_the_figures_and_keeps_names_as_text(results):
    mean, std = 0.615, 0.025
    metrics = results.rows[0].metrics | {"accuracy": Spread(mean, std)}
    rows = [replace(results.rows[0], label="=a_b|50%", metrics=metrics), results.rows[1]]
    tables = {name: write(rows).splitlines() for name, write in STYLES.items()}
    assert f"{100 * mean:.2f} ± {100 * std:.2f}" in tables["text"][2]
    assert tables["markdown"][2].startswith(rf"| test | =a\_b\|50% | 2 | {100 * mean:.2f} ± ")
    assert tables["latex"][4].startswith(rf"test & =a\_b\textbar{{}}50\% & 2 & {100 * mean:.2f} $\pm$ ")
    first, second = csv.DictReader(tables["csv"])
    assert (first["run"], float(first["accuracy"]), float(first["accuracy_std"])) == ("'=a_b|50%", mean, std)
    assert float(second["difference_low"]) == rows[1].difference.low and second["accuracy_std"] == ""


def test_seeds_that_agree_show_the_interval_and_no_spread(results):
    first = results.runs[0]
    twin = replace(first, setup=replace(first.setup, settings=first.setup.settings.replace(seed=99)))
    low, high = first.metrics["splits"]["test"]["accuracy_interval"]
    (row,) = compare([first, twin])
    assert len(row.seeds) == 2 and high - low > 0.2
    assert "±" not in STYLES["text"]([row]) and f"[{100 * low:.2f}, {100 * high:.2f}]" in STYLES["text"]([row])
    (line,) = csv.DictReader(STYLES["csv"]([row]).splitlines())
    assert (float(line["accuracy_low"]), float(line["accuracy_high"])) == (low, high)


def test_the_report_compares_the_runs(results, seeds):
    page = (seeds.parent / "new" / "page.html").read_text()
    assert all(row.label in page for row in results.rows) and page.count("<img") == 4
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_the_command_prints_the_table_alone(seeds, capsys):
    evaluate.main([str(seeds), "--table", "csv"])
    assert [row["seeds"] for row in csv.DictReader(capsys.readouterr().out.splitlines())] == ["2", "2"]


def test_a_later_seed_takes_the_settings_and_the_data_of_the_others(data, seeds, tmp_path, capsys):
    out = shutil.copytree(seeds, tmp_path / "r")
    with pytest.raises(InputError, match="already holds"):
        api.train(data, out, seeds=[3], **SMALL)
    with pytest.raises(InputError, match=r"--width was 16 and is now 24"):
        api.train(data, out, seeds=[3], resume=True, width=24)
    with pytest.raises(InputError, match="--seeds 2 10"):
        api.train(data, out, resume=True)
    assert not (out / "seed-3").exists()
    train.main(["--out", str(out), "--resume", "--seeds", "2", "10", "3"])
    printed = capsys.readouterr().out
    assert re.search(r"test +baseline +3 +[\d.]+ +\[[\d.]+, [\d.]+\]", printed)
    assert re.search(r"test +baseline +[\d.]+ ± ", printed)


@pytest.mark.parametrize(
    "keywords", [{"seeds": [1, 1]}, {"seeds": [1], "seed": 2}, {"seeds": [-1]}, {"seeds": [1], "tau": 1}]
)
def test_bad_seeds_leave_nothing(data, tmp_path, keywords):
    with pytest.raises(InputError):
        api.train(data, tmp_path / "r", **SMALL, **keywords)
    assert not (tmp_path / "r").exists()


@pytest.mark.slow
def test_two_processes_share_the_seeds_of_a_warm_start(seeds, data, tmp_path):
    flags = "--data", data, "--out", tmp_path / "r", "--init-from", seeds, "--epochs", 1, "--lr", 0, "--device", "cpu"
    printed = python(*TORCHRUN, "fastvqa.train", *flags, "--seeds", 2, 10).stdout
    assert len(re.findall(r"test +baseline +2 ", printed)) == 1
    for name in ("seed-2", "seed-10"):
        assert accuracy(tmp_path / "r" / name) == accuracy(seeds / name)
