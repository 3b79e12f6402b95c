"""`make gpu` on stages that fail, hang and are cut short, and the commands of its real ones."""

import json
import signal
import sys
from pathlib import Path

import pytest

from bench import gpu, gpu_report, tables

from .support import python

ROW = {"name": "rmlvqa step, shuffled", "size": "B=512", "dtype": "bfloat16", "limit": "products", "share_of_limit": 1}
ROW |= {"seconds": {"fastvqa": 0.002, "compiled in a graph": 0.005}, "peak_bytes": {"fastvqa": None}}


def program(text):
    """`timings` is the file for its results. `report()` is what a kill of the whole command would leave."""
    start = "import json, os, pathlib, signal, sys, time; timings, out = map(pathlib.Path, sys.argv[1:])\n"
    start += "report = lambda: ''.join(path.read_text() for path in out.glob('*.json'))\n"
    return lambda timings, out: [sys.executable, "-u", "-c", start + text, str(timings), str(out)]


def measuring(row, then=""):
    saving = f"draft = timings.with_suffix('.draft'); draft.write_text(json.dumps({{'results': [{row}]}}))"
    return program(f"{saving}; draft.rename(timings)\n{then}")


@pytest.fixture
def make_gpu(tmp_path, monkeypatch):
    def run(commands, *named, budget=60):
        def stages(_, timings):
            return {name: gpu.Stage(1, command(timings, tmp_path)) for name, command in commands.items()}

        for name, value in {"stages": stages, "BUDGET": budget, "GRACE": 0.5, "POLL": 0.05}.items():
            monkeypatch.setattr(gpu, name, value)
        monkeypatch.setattr("sys.argv", ["gpu", "--out", str(tmp_path), *named])
        with pytest.raises(SystemExit) as end:
            gpu.main()
        (file,) = tmp_path.glob("*.json")
        return end.value.code, json.loads(file.read_text())

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def outcomes(report):
    return {name: stage["outcome"] for name, stage in report["stages"].items()}


def test_a_stage_that_fails_does_not_stop_the_rest(make_gpu, capsys):
    commands = {"fails": program("sys.exit('broken')"), "passes": program("print('fine')")}
    code, report = make_gpu(commands | {gpu.APART: program("")})
    assert code == 1 and outcomes(report) == {"fails": "failed with exit code 1", "passes": "passed"}
    assert [stage["output"] for stage in report["stages"].values()] == [["broken"], ["fine"]]
    assert "broken\n== fails: failed" in capsys.readouterr().out


def test_a_stage_out_of_time_is_interrupted_and_then_killed_and_keeps_its_rows(make_gpu):
    stubborn = "signal.signal(signal.SIGINT, lambda *_: print('last words')); time.sleep(600)"
    code, report = make_gpu({"hangs": measuring(ROW, then=stubborn)}, budget=3)
    assert code == 1 and outcomes(report) == {"hangs": "out of time"}
    assert report["stages"]["hangs"]["output"] == ["last words"] and report["results"] == [ROW]


def test_output_and_rows_are_in_the_file_while_their_stage_runs(make_gpu):
    wait = "print('so far')\nwhile not ('so far' in report() and 'B=512' in report()): time.sleep(0.02)"
    assert make_gpu({"waits": measuring(ROW, then=wait)}, budget=20)[0] == 0


def test_a_signal_ends_the_stage_and_still_gives_the_summary(make_gpu, capsys):
    commands = {"first": measuring(ROW, then="time.sleep(0.2); os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)")}
    code, report = make_gpu(commands | {"second": program("")})
    assert code == 1 and outcomes(report) == {"first": "interrupted"}
    assert "| RMLVQA step | 1.0 ms | 2.00 ms |" in capsys.readouterr().out


def test_named_stages_add_to_the_file_of_the_same_machine(make_gpu, monkeypatch):
    other, again = ROW | {"size": "B=32"}, ROW | {"share_of_limit": 0.5}
    commands = {"step": measuring(ROW), gpu.APART: measuring(other)}
    make_gpu(commands)
    assert make_gpu(commands, gpu.APART)[1]["results"] == [ROW, other]
    assert make_gpu({"step": measuring(again)}, "step")[1]["results"] == [again, other]
    assert make_gpu(commands)[1]["results"] == [ROW]
    monkeypatch.setattr(gpu_report.platform, "python_version", lambda: "another")
    assert make_gpu(commands, gpu.APART)[1]["results"] == [other]


def test_a_failed_test_is_printed_though_pytest_never_reaches_its_end(tmp_path):
    (tmp_path / "test_a.py").write_text("import absent_package")
    (tmp_path / "test_b.py").write_text("import os\ndef test_sum(): assert 1 + 1 == 3\ndef test_end(): os._exit(9)")
    done = python(*gpu.PYTEST.split(), check=False, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 9 and "absent_package" in done.stdout and "assert (1 + 1) == 3" in done.stdout


def test_the_stages_limits_add_up_to_the_budget():
    stages = gpu.stages(True, Path("timings.json"))
    assert gpu.deadlines({gpu.APART: stages.pop(gpu.APART)}, 0) == {gpu.APART: gpu.BUDGET}
    assert next(iter(stages)) == "check" and sum(stage.seconds for stage in stages.values()) == gpu.BUDGET < 600
    assert max(gpu.deadlines(stages, 100).values()) == pytest.approx(100 + gpu.BUDGET)


@pytest.mark.parametrize("has_gpu", [True, False])
def test_the_check_that_comes_before_the_build_needs_no_library(has_gpu):
    assert gpu.stages(has_gpu, Path("timings.json"))["check"].command[-2:] == ["--backend", "triton"]


def test_the_summary_gives_each_target_its_figure():
    loss = {"name": "loss", "size": "small", "seconds": {"fastvqa": 2, "Liger": 3, "cut-cross-entropy": 8, "quack": 5}}
    rows = [ROW, loss, loss | {"size": "large", "seconds": {"fastvqa": 2, "Liger": 1}}, {"name": "memory"}]
    rows.append({"name": "glen step, shuffled", "seconds": {"fastvqa": 0.004, "compiled": 0.02}})
    run = {"description": "synthetic", "train_seconds": 31, "train": {"wall": 36}}
    assert [figure for *_, figure in gpu_report.targets({"results": rows, "whole_run": run})] == [
        "2.00 ms",
        "4.00 ms",
        "2.50×",
        "not measured",
        "31.0 s, and 36.0 s from start to report (synthetic)",
        "0.50× (loss, large)",
        "4.00× (loss, small)",
        "2.50× (loss, small)",
    ]
    assert all(figure.startswith("not measured") for *_, figure in gpu_report.targets({"results": []}))


@pytest.mark.slow
def test_a_rival_that_fails_costs_only_its_own_figure(tmp_path):
    rivals = "{'eager': list, 'Liger': lambda: 1 / 0}"
    (tmp_path / "test_race.py").write_text(f"def test_it(race): race('job', 'small', list, {rivals}, traffic=64)")
    done = python(*gpu.PYTEST.split(), "-p", "bench.conftest", "--results=rows.json", check=False, cwd=tmp_path)
    (row,) = json.loads((tmp_path / "rows.json").read_text())["results"]
    assert list(row["seconds"]) == ["fastvqa", "eager"]
    assert done.returncode == 1 and "the row lacks Liger" in done.stdout and "ZeroDivisionError" in done.stdout


@pytest.mark.slow
def test_a_rival_that_ends_the_process_leaves_our_own_time_on_a_gpu(tmp_path):
    (tmp_path / "test_race.py").write_text(
        "import os, bench.measure as measure\n"
        "machine = measure.machine()\n"
        "measure.DEVICE, measure._wait, measure.machine = 'cuda', list, lambda: machine\n"
        "def test_it(race): race('job', 'small', list, {'eager': lambda: os._exit(7)}, traffic=64)"
    )
    done = python(*gpu.PYTEST.split(), "-p", "bench.conftest", "--results=rows.json", check=False, cwd=tmp_path)
    (row,) = json.loads((tmp_path / "rows.json").read_text())["results"]
    assert done.returncode == 7 and list(row["seconds"]) == ["fastvqa"]
    assert tables.summary_lines([row])[-1].startswith("| job | small | ")


@pytest.mark.slow
def test_the_whole_run_rehearses(tmp_path):
    printed = python("-m", "bench.gpu", "--out", tmp_path, gpu.APART, CUDA_VISIBLE_DEVICES="").stdout
    run = json.loads((tmp_path / "rehearsal.json").read_text())["whole_run"]
    assert f"| 30 epochs | 30 s | {run['train_seconds']:.1f} s" in printed
    assert "idle" not in run["description"]
    assert 0 < run["phases"]["steps"]["wall"] < run["train"]["wall"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("commands", ["test_images_are_prepared", "test_a_pretrained_backbone", "test_a_run_is_evaluated_asked"]),
        ("encoder", ["test_encoding[auto]"]),
    ],
)
def test_a_gpu_skips_none_of_the_commands_and_not_the_encoder(stage, expected, tmp_path):
    """pytest plans the stage as if torch had found a GPU. The plan names each test that it would not skip."""
    command = gpu.stages(True, tmp_path / "timings.json")[stage].command
    arguments = [*command[command.index("pytest") + 1 :], "--setup-plan", "-n0"]
    found_a_gpu = "import pytest, torch; torch.cuda.is_available = torch.cuda.is_bf16_supported = lambda **_: True"
    program = f"{found_a_gpu}; raise SystemExit(pytest.main({arguments}))"
    plan = python("-c", program, PYTEST_XDIST_WORKER=None).stdout  # which would turn the benchmarks off
    planned = "".join(line for line in plan.splitlines() if "fixtures used" in line)
    assert [name for name in expected if name not in planned] == []
