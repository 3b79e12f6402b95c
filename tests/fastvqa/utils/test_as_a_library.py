"""What a program that imports fastvqa can expect of its messages, and of the state of other libraries."""

import logging

import transformers

from fastvqa.utils import hub
from fastvqa.utils.console import log, warn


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
