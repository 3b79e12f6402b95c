"""What a program that imports fastvqa can expect of its messages, and of the state of other libraries."""

import logging

import transformers

from fastvqa import api
from fastvqa.utils import hub
from fastvqa.utils.console import log, warn
from tests.support import tiny


def test_messages_go_to_standard_error_until_the_program_raises_the_level(capsys):
    log("working")
    assert capsys.readouterr() == ("", "working\n")
    logger = logging.getLogger("fastvqa")
    logger.setLevel(logging.WARNING)
    try:
        log("working")
        warn("100% of val is too little")
    finally:
        logger.setLevel(logging.INFO)
    assert capsys.readouterr() == ("", "100% of val is too little\n")


def test_a_program_that_asks_for_warnings_alone_still_hears_of_leakage_and_truncation(tmp_path, caplog, capsys):
    rows = [{"image": f"{n}.png", "question": "what is it", "answer": f"class {n % 3}"} for n in range(120)]
    tiny.write_csv(tmp_path / "train.csv", rows[:60])
    tiny.write_csv(tmp_path / "val.csv", rows[50:])
    data = api.prepare(tmp_path, no_images=True, out=tmp_path / "data")
    caplog.set_level(logging.WARNING, logger="fastvqa")
    notes = api.train(data, tmp_path / "run", epochs=1, width=16, max_words=2, device="cpu").metrics[
        "calibration_notes"
    ]
    printed = capsys.readouterr().err
    assert notes[0].startswith("10 of val's questions") and notes[0] in printed and "are truncated" in printed
    assert "first batch" not in printed

    api.calibrate(tmp_path / "run", out=tmp_path / "again", device="cpu")
    assert notes[0] in capsys.readouterr().err


def test_loading_a_model_is_quiet_and_leaves_transformers_as_it_was(encoder, capfd):
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_info()
    try:
        capfd.readouterr()
        hub.load("AutoModel", encoder)
        assert capfd.readouterr() == ("", "")
        assert transformers.logging.get_verbosity() == logging.INFO
    finally:
        transformers.logging.set_verbosity(verbosity)
    transformers.AutoModel.from_pretrained(encoder)
    assert "Loading weights" in capfd.readouterr().err  # its progress bar is back
