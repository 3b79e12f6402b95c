"""Choosing a backbone by name, without importing the others."""

import pytest

from fastvqa.engine.plugins import flag_settings, resolve
from fastvqa.models import BACKBONES, Backbone, Setting, backbone_class, built_in_backbone_options, built_in_backbones
from tests.support import python


def test_the_settings_known_without_importing_are_those_of_the_classes():
    declared = {}
    for backbone in built_in_backbones().values():
        declared |= backbone.all_options()
    assert list(built_in_backbone_options().items()) == list(declared.items())


def test_backbones_holds_classes_and_takes_a_new_one(monkeypatch):
    class Mine(Backbone):
        options = {"depth": Setting(3, "number of layers")}

    monkeypatch.setitem(BACKBONES, "mine", Mine)
    assert all(issubclass(backbone, Backbone) for backbone in BACKBONES.values())
    assert backbone_class("mine") is Mine and "depth" in flag_settings({})
    assert resolve({"backbone": "mine", "depth": 5}, 100).depth == 5


@pytest.mark.slow
def test_a_run_imports_only_the_backbone_that_it_names(tmp_path):
    script = f"""
import sys
from fastvqa import models, train

def show_zoo():
    print("zoo:", *sorted(name.split(".")[-1] for name in sys.modules if name.startswith("fastvqa.models.zoo.")))

train.main(["--out", {str(tmp_path / "r")!r}, "--epochs", "1", "--width", "16", "--device", "cpu"])
show_zoo()
models.BACKBONES["ban"]
show_zoo()
"""
    lines = python("-c", script).stdout.splitlines()
    assert [line for line in lines if line.startswith("zoo:")] == ["zoo:", "zoo: ban"]
