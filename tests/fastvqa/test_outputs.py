"""What every command does to the place that it writes to: nothing of the user's is lost, and nothing is left behind."""

import os
import pickle
import shutil
import signal
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from fastvqa import InputError, api, predict
from fastvqa.engine.logs import tensorboard
from fastvqa.runs import more_epochs
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve import exporting
from tests.support import environment, python, tiny
from tests.support.published import write_parquet
from tests.support.vision_language import save_model

FILES = {"table": "a.csv", "json": "a.json", "attention": "a.png", "calibrator": "c.json", "report": "index.html"}
FOLDERS = {"prepare": "data.json", "calibrate": "run.json", "export": "run.json", "train": "run.json"}
SMALL = {"method": "baseline", "epochs": 1, "width": 16, "device": "cpu"}


@pytest.fixture
def write(source, data, run, picture_run, pictures, tmp_path_factory):
    """Returns a function that makes one of FILES or FOLDERS at a path."""
    folder = tmp_path_factory.mktemp("log")
    gold = [{"question_id": n, "question": "Is it?", "answer": "yes"} for n in range(60)]
    log = [{"question_id": n, "prediction": "yes" if n % 3 else "no", "confidence": n / 60} for n in range(60)]
    scored = {"annotations": tiny.write_csv(folder / "gold.csv", gold)}
    scored["predictions"] = tiny.write_csv(folder / "log.csv", log)
    question = [str(picture_run), "--question", "Which shape?", "--image", str(pictures / "val3.png")]
    writers = {
        "table": lambda out: api.predict(run, split="test", out=out),
        "json": lambda out: api.predict(run, questions=source / "test.csv", features=source / "features", out=out),
        "attention": lambda out: predict.main([*question, "--attention", str(out)]),
        "calibrator": lambda out: api.calibrate(**scored, out=out),
        "report": lambda out: api.evaluate(run, split="test", report=out),
        "prepare": lambda out: api.prepare(source, features=source / "features", out=out),
        "calibrate": lambda out: api.calibrate(run, out=out),
        "export": lambda out: api.export(picture_run, out=out),
        "train": lambda out: api.train(data, out, **SMALL),
    }
    return lambda kind, out: writers[kind](out)


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("kind", FILES)
def test_a_user_s_files_survive(write, kind, tmp_path):
    out = tmp_path / FILES[kind]
    for path in (out, Path(f"{out}.partial"), Path(f"{out}.lock")):
        path.write_text("<!doctype html> mine")
    before = tiny.snapshot(tmp_path)
    with pytest.raises(InputError, match="already exists"):
        write(kind, out)
    assert tiny.snapshot(tmp_path) == before
    out.unlink()
    write(kind, out)
    assert tiny.snapshot(tmp_path) == before | {out: out.read_bytes()} and len(names(tmp_path)) == 3


@pytest.mark.parametrize("kind", ["prepare", "calibrate", "export"])
@pytest.mark.parametrize("name", ["out.partial", "out.partial/mine", "out/.partial/mine"])
def test_a_user_s_namesake_of_a_draft_survives(write, kind, name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="choose another --out"):
        write(kind, tmp_path / "out")
    assert tiny.snapshot(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize("embed", [False, True])
def test_only_our_own_report_is_replaced(run, tmp_path, embed):
    page = tmp_path / "index.html"
    page.write_text("<!doctype html><title>fastvqa</title>")
    with pytest.raises(InputError, match="already exists; choose another --report"):
        api.evaluate(run, report=page, embed_pictures=embed)
    shutil.copy(run / "report.html", page)
    for split in ("val", "test"):
        before = page.read_bytes()
        api.evaluate(run, split=split, report=page, embed_pictures=embed)
        assert page.read_bytes() != before


@contextmanager
def meanwhile(action):
    """Does `action` once, when a command is about to answer."""
    answer = TrainedModel.predict
    with pytest.MonkeyPatch.context() as patch:

        def interrupted(*arguments, **keywords):
            patch.undo()
            action()
            return answer(*arguments, **keywords)

        patch.setattr(TrainedModel, "predict", interrupted)
        yield


@pytest.mark.parametrize("kind", ["table", "json", "report"])
def test_the_second_of_two_commands_with_one_output_is_refused(write, kind, tmp_path):
    out = tmp_path / FILES[kind]
    refusals = []

    def second():
        with pytest.raises(InputError) as refusal:
            write(kind, out)
        refusals.append(str(refusal.value))

    with meanwhile(second):
        write(kind, out)
    assert refusals == [f"{out} is in use by another process"] and names(tmp_path) == {out.name}


@pytest.mark.parametrize("kind", ["table", "json", "report"])
def test_a_file_that_appears_during_the_work_survives(write, kind, tmp_path):
    out = tmp_path / FILES[kind]
    with meanwhile(lambda: out.write_text("mine")), pytest.raises(InputError, match="already exists"):
        write(kind, out)
    assert tiny.snapshot(tmp_path) == {out: b"mine"}


@pytest.mark.parametrize("kind", FOLDERS)
def test_an_empty_folder_is_filled_and_not_replaced(write, kind, tmp_path):
    """That is what a mount point needs. A new volume has a lost+found."""
    out = tmp_path / "out"
    out.mkdir(0o700)
    (out / "lost+found").mkdir()
    before = out.stat()
    write(kind, out)
    write(kind, tmp_path / "usual")
    assert names(out) == names(tmp_path / "usual") | {"lost+found"} and names(tmp_path) == {"out", "usual"}
    assert os.path.samestat(out.stat(), before) and stat.S_IMODE(out.stat().st_mode) == stat.S_IMODE(before.st_mode)
    assert not [path for path, content in tiny.snapshot(out).items() if b".partial" in content]


@pytest.mark.parametrize("kind", ["prepare", "calibrate", "export"])
def test_a_folder_that_was_half_filled_does_not_open_and_is_made_again(write, kind, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    rename = Path.rename

    def stop_at_the_manifest(path, target):
        if target == out / FOLDERS[kind]:
            raise KeyboardInterrupt
        return rename(path, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", stop_at_the_manifest)
        write(kind, out)
    moved = names(out) - {".partial", "origin.json"}
    (out / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        write(kind, out)
    (out / "notes.txt").unlink()
    write(kind, out)
    assert names(out) == moved | {FOLDERS[kind]} != moved


ON_MOUNT_POINTS = """
import subprocess, sys
from pathlib import Path
from fastvqa import InputError, api

source, folder = map(Path, sys.argv[1:])
for name, size in {"data": "9m", "run": "9m", "calibrated": "9m", "exported": "9m", "full": "16k"}.items():
    (folder / name).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder / name], check=True)
api.prepare(source, features=source / "features", out=folder / "data")
api.train(folder / "data", folder / "run", method="baseline", epochs=1, width=16, device="cpu")
api.calibrate(folder / "run", out=folder / "calibrated")
api.export(folder / "calibrated", out=folder / "exported")
print(len(api.predict(folder / "exported", split="test", data=folder / "data", out=folder / "a.csv")))
try:
    api.export(folder / "run", out=folder / "full")
except InputError as error:
    print(error, list((folder / "full").iterdir()))
"""


@pytest.mark.slow
def test_the_commands_write_to_real_mount_points(source, tmp_path):
    unshare = ["unshare", "--mount", "--map-root-user"]  # its mounts end with it
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    command = [*unshare, sys.executable, "-c", ON_MOUNT_POINTS, source, tmp_path]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    answers, refusal = done.stdout.splitlines()
    assert answers == "27" and "No space left on device" in refusal and refusal.endswith("[]")


@contextmanager
def full_disk(size):
    """The kernel fails every write past `size` bytes of a file."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def refusals_at_each_file(make, tmp_path):
    """Fills the disk near the end of each file that `make` writes, and yields after each refusal."""
    make(tmp_path / "whole")
    for size in sorted({len(content) for content in tiny.snapshot(tmp_path / "whole").values()}):
        with pytest.raises(InputError, match=r"full.*too large") as refusal, full_disk(size - size // 10 - 1):
            make(tmp_path / "full")
        assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)  # as it reaches other ranks
        yield


@pytest.mark.parametrize("kind", [*FILES, "calibrate", "export"])
def test_a_full_disk_is_an_input_error_and_leaves_nothing(write, kind, tmp_path, capsys):
    for _ in refusals_at_each_file(lambda folder: write(kind, folder / FILES.get(kind, "out")), tmp_path):
        assert not names(tmp_path / "full")


@pytest.mark.parametrize("kind", ["prepare", "train"])
def test_a_full_disk_is_an_input_error_where_work_is_kept(write, kind, tmp_path, capsys):
    for _ in refusals_at_each_file(lambda folder: write(kind, folder / "out"), tmp_path):
        shutil.rmtree(tmp_path / "full")


def test_a_full_disk_under_the_training_log_prints_no_traceback(tmp_path, monkeypatch):
    printed = []
    monkeypatch.setattr(threading, "excepthook", printed.append)
    earlier_threads = set(threading.enumerate())
    epochs = [{"epoch": number, "loss": 1.0, "val_accuracy": None} for number in range(9)]
    with pytest.raises(OSError, match="too large"), full_disk(100), tensorboard(tmp_path / "log", epochs):
        pass
    for thread in set(threading.enumerate()) - earlier_threads:
        thread.join(5)
    assert not printed


def test_a_full_disk_is_an_input_error_in_a_tokenizer_s_files(picture_data, tmp_path, capsys):
    backbone = save_model("siglip", tmp_path / "m")
    tiny.train(picture_data, tmp_path / "r", "--method", "baseline", "--epochs", 1, "--backbone", backbone, "--freeze")
    for _ in refusals_at_each_file(lambda folder: api.export(tmp_path / "r", out=folder / "out"), tmp_path):
        assert not names(tmp_path / "full")


@pytest.mark.parametrize("name", ["prepare", "train", "calibrate", "evaluate", "predict", "export"])
def test_an_unknown_keyword_is_an_input_error(name, run, tmp_path):
    out = {} if name == "evaluate" else {"out": tmp_path / "out"}
    with pytest.raises(InputError, match="'methdo'" if name == "prepare" else "'methdo'; did you mean 'method'"):
        getattr(api, name)(run, **out, methdo="glen")
    assert not names(tmp_path)


@pytest.mark.parametrize("name", ["prepare", "calibrate", "predict", "export"])
def test_a_missing_keyword_is_an_input_error(name, run):
    with pytest.raises(InputError, match="'out'"):
        getattr(api, name)(run)


KILLED = """
import os, signal, sys
from fastvqa import api
from fastvqa.runs.trained import TrainedModel

TrainedModel.predict = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)  # which nothing here handles
api.predict(sys.argv[1], questions=sys.argv[2], out=sys.argv[3])
"""


@pytest.mark.slow
def test_a_second_try_removes_the_images_that_a_killed_predict_left(picture_run, pictures, tmp_path):
    image = (pictures / "val3.png").read_bytes()
    questions = tmp_path / "q.parquet"
    write_parquet(questions, [{"image": {"bytes": image, "path": "x.png"}, "question": "Which shape?"}])
    out = tmp_path / "answers/a.csv"
    assert abs(python("-c", KILLED, picture_run, questions, out, check=False).returncode) == signal.SIGTERM
    assert image in tiny.snapshot(out.parent).values()
    api.predict(picture_run, questions=questions, out=out)
    assert names(out.parent) == {"a.csv"}


@pytest.mark.parametrize("path", [r"C:\Users\ann\words.txt", "C:/Users/ann", r"\\server\ann", r"..\ann"])
def test_an_export_leaves_out_windows_paths(path):
    settings = {"words": path, "pattern": r"a\d+", "model": "google/siglip"}
    assert exporting._without_paths(settings) == settings | {"words": exporting.PATH_PLACEHOLDER}


@pytest.mark.parametrize("seeds", [None, [1, 2]])
def test_a_failed_training_removes_only_a_folder_that_it_made(tmp_path, monkeypatch, seeds):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    for out in ("mine", "new", None):
        with pytest.raises(InputError, match="no such folder"):
            api.train(tmp_path / "absent", out, seeds=seeds, **SMALL)
    assert set(tmp_path.rglob("*")) == {tmp_path / "mine", tmp_path / "runs"}


@pytest.mark.parametrize("name", ["more-epochs", "epochs-1"])
@pytest.mark.parametrize("is_a_run", [False, True])
def test_more_epochs_lose_nothing_to_a_namesake_of_their_folders(data, tmp_path, name, is_a_run):
    run = tmp_path / "run"
    api.train(data, run, **SMALL)
    if is_a_run:
        api.train(data, run / name, init_from=run, epochs=2)
    (run / name).mkdir(exist_ok=True)
    (run / name / "notes.txt").write_text("mine")
    before = tiny.snapshot(run)
    with pytest.raises(InputError, match=f"{name}, which is taken"):
        api.train(out=run, resume=True, epochs=2)
    api.train(out=run, resume=True)
    assert tiny.snapshot(run) == before


@pytest.mark.parametrize("epochs", [1, 2, 3])
def test_a_namesake_with_the_same_settings_is_not_taken_for_more_epochs(data, tmp_path, epochs):
    run = tmp_path / "run"
    api.train(data, run, **SMALL | {"epochs": 2})
    api.train(data, run / "more-epochs", **SMALL | {"epochs": epochs})
    before = tiny.snapshot(run)
    api.train(out=run, resume=True)
    assert tiny.snapshot(run) == before


def test_the_earlier_model_is_kept_if_its_name_is_taken_during_more_epochs(data, tmp_path, monkeypatch):
    run = tmp_path / "run"
    api.train(data, run, **SMALL)
    earlier = (run / "model.safetensors").read_bytes()
    complete = more_epochs.complete_run

    def complete_and_take_the_name(*arguments):
        complete(*arguments)
        (run / "epochs-1").mkdir()

    with monkeypatch.context() as patch, pytest.raises(InputError, match="epochs-1, which is taken"):
        patch.setattr(more_epochs, "complete_run", complete_and_take_the_name)
        api.train(out=run, resume=True, epochs=2)
    (run / "epochs-1").rmdir()
    api.train(out=run, resume=True)
    assert (run / "epochs-1" / "model.safetensors").read_bytes() == earlier
    assert (run / "model.safetensors").read_bytes() != earlier


def test_prepare_does_not_list_its_own_lock_among_the_unused_files(source, tmp_path, capsys):
    shutil.copy(source / "train.csv", tmp_path)
    (tmp_path / "notes.md").write_text("mine")
    tiny.prepare(tmp_path, "--features", source / "features", "--out", tmp_path / "data")
    assert "not used: notes.md\n" in capsys.readouterr().out
