import copy
import runpy

import pytest
import torch

from tests.support import ROOT


def test_the_gpt2_example_follows_transformers_own_curve():
    """On a narrow GPT-2 with random weights, tied as distilgpt2's are, and all its 50,257 classes."""
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples/distilgpt2_loss.py"))
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, n_positions=12))
    ours, before = copy.deepcopy(theirs), theirs.lm_head.weight.detach().clone()
    assert ours.lm_head.weight is ours.transformer.wte.weight and len(before) == 50_257
    batches = torch.randint(50_257, (2, 12)).expand(5, 2, 12)

    expected = example["fine_tune"](theirs, batches, example["transformers_loss"])
    assert example["fine_tune"](ours, batches, example["fused_loss"]) == pytest.approx(expected, rel=1e-6)
    moved, expected_move = ours.lm_head.weight - before, theirs.lm_head.weight - before
    assert (moved - expected_move).norm() < 1e-3 * expected_move.norm()
