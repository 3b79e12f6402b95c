import copy
import re
import runpy

import pytest
import torch

import fastvqa_kernels as fk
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


def test_the_manuals_trainer_is_trainers_own_under_accumulation(tmp_path):
    """The batches have different numbers of labels, so a mean of their means would be wrong too."""
    transformers = pytest.importorskip("transformers")
    (source,) = re.findall(
        r"```python\n(class FusedTrainer.*?)```", (ROOT / "docs/how-to/swap-a-loss.md").read_text(), re.S
    )
    names = {"fk": fk, "Trainer": transformers.Trainer}
    exec(source, names)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
    tokens = torch.randint(50, (8, 12))
    rows = [{"input_ids": row, "labels": row.masked_fill(torch.arange(12) <= i, -100)} for i, row in enumerate(tokens)]
    options = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, max_steps=1, optim="sgd",
        learning_rate=1.0, max_grad_norm=0, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
    )  # fmt: skip

    def trained(kind):
        trainer = kind(copy.deepcopy(model), options, train_dataset=rows)
        loss = trainer.train().training_loss
        return torch.tensor([loss, trainer.evaluate(rows)["eval_loss"]]), trainer.model.state_dict()

    found, expected = trained(names["FusedTrainer"]), trained(transformers.Trainer)
    assert not expected[1]["lm_head.weight"].allclose(model.lm_head.weight)
    torch.testing.assert_close(found, expected)


def test_num_items_in_batch_divides_the_sum():
    inputs = torch.randn(5, 4), torch.randn(7, 4), torch.tensor([0, 6, -100, 2, 2])
    total = fk.linear_cross_entropy(*inputs, reduction="sum")
    for count in (9, torch.tensor(9), torch.tensor([[9]])):
        torch.testing.assert_close(fk.LinearCrossEntropyLoss()(*inputs, num_items_in_batch=count), total / 9)
    assert fk.LinearCrossEntropyLoss()(*inputs[:2], torch.full((5,), -100), num_items_in_batch=0) == 0
    with pytest.raises(ValueError, match="num_items_in_batch"):
        fk.LinearCrossEntropyLoss(reduction="none")(*inputs, num_items_in_batch=9)
