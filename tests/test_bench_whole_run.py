"""The benchmark of a whole run, and the synthetic files that it starts from."""

import json

import pytest

from bench import timed_train
from bench.source_files import Sizes, prepare_arguments, write_source
from fastvqa import prepare

from .support import python

TOY = ["--questions", "2000", "--test-questions", "500", "--images", "400", "--threads", "1", "--idle-step"]


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["json", "parquet", "csv"])
def test_prepare_reads_each_format_and_finds_the_planted_near_copy(tmp_path, capsys, file_format):
    write_source(tmp_path / "source", Sizes(questions=1600, test_questions=400, images=2000, regions=2), file_format)
    prepare.main([*prepare_arguments(tmp_path / "source"), "--out", str(tmp_path / "data")])
    printed = "".join(capsys.readouterr())
    assert "matching: vqa" in printed
    assert "of its 400 questions" in printed
    assert "exact copies (0), near-copies (1)" in printed
    assert "2,000 images, 2 regions of width 128" in printed


@pytest.mark.slow
def test_an_idle_run_does_everything_but_its_steps(tmp_path):
    printed = python("-m", "bench.whole_run", *TOY, "--keep", tmp_path / "kept", "--results", tmp_path / "times.json")
    figures = json.loads((tmp_path / "times.json").read_text())["whole_run"]
    assert list(figures["phases"]) == [*timed_train.PHASES, "exiting"]
    assert all(cost["wall"] > 0 and cost["cpu"] > 0 for cost in figures["phases"].values())
    assert f"| `train` beside its steps | {figures['beside_steps']['wall']:.1f} |" in printed.stdout

    metrics = json.loads((tmp_path / "kept/run/metrics.json").read_text())
    assert metrics["skipped_steps"] == metrics["steps"] >= 30
    assert (tmp_path / "kept/run/report.html").exists()


@pytest.mark.slow
def test_the_commands_come_from_the_given_tree(tmp_path):
    (tmp_path / "fastvqa").mkdir()
    (tmp_path / "fastvqa/__init__.py").write_text("raise SystemExit(7)")
    done = python("-m", "bench.whole_run", "--source", tmp_path, "--tree", tmp_path, check=False)
    assert "prepare ended with exit code 7" in done.stderr
