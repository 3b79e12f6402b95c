"""The core stands alone."""

import pytest

from tests.support import python

TOOLS = {f"fastvqa.{name}" for name in ("api", "ingest", "reliability", "report", "runs", "serve", "vision")}
LIBRARIES = {"transformers", "PIL", "pyarrow", "h5py", "matplotlib"}

IMPORT_THE_ENGINE = """
import importlib, pkgutil, sys
import fastvqa.engine
for module in pkgutil.iter_modules(fastvqa.engine.__path__, "fastvqa.engine."):
    importlib.import_module(module.name)
"""
TRAIN = """
import torch
data = fastvqa.engine.TensorData(torch.ones(4, 1).long(), torch.randn(4, 2, 3), torch.arange(4))
model = fastvqa.engine.build_model(data, vocabulary_size=2, classes=4, device="cpu", width=8, epochs=1)
fastvqa.engine.fit(model, data, data)
fastvqa.engine.predict(model, data)
"""


def modules_after(program):
    return set(python("-c", f"{program}\nprint(*sys.modules)").stdout.split())


@pytest.mark.slow
def test_importing_and_using_the_engine_loads_no_tool_and_none_of_their_libraries():
    loaded = modules_after(IMPORT_THE_ENGINE + TRAIN)
    assert {"fastvqa.engine.logs", "fastvqa.engine.rare_tokens"} <= loaded
    assert not loaded & (TOOLS | LIBRARIES)


@pytest.mark.slow
def test_a_tool_would_be_noticed():
    loaded = modules_after("import sys, fastvqa.vision.images")
    assert loaded & TOOLS and loaded & LIBRARIES


@pytest.mark.slow
def test_asking_one_question_does_not_wait_for_the_file_readers():
    assert not modules_after("import sys, fastvqa.predict") & {"h5py", "pyarrow", "matplotlib", "transformers"}
