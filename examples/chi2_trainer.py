"""χ²-DRO in a transformers Trainer, on a small BERT and synthetic sequences. It needs `pip install accelerate`."""

import tempfile
from typing import Any

import torch
import torch.nn.functional as F
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import fastvqa_kernels as fk


def chi2_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> torch.Tensor:
    """Return the mean loss under the worst reweighting of the batch within the radius."""
    loss = fk.chi2_dro_loss(F.cross_entropy(outputs.logits, labels, reduction="none"), radius=0.1)
    # Trainer leaves it to this function to share the loss among the batches that one step accumulates.
    return loss if num_items_in_batch is None else loss * len(labels) / num_items_in_batch


torch.manual_seed(0)
tokens = torch.randint(1, 20, (2500, 6))
labels = (tokens == 7).any(1).long()  # the rarer class: sequences that hold a 7
rows = [{"input_ids": ids, "labels": label} for ids, label in zip(tokens, labels, strict=True)]

config = BertConfig(vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=64, learning_rate=3e-3, num_train_epochs=4, save_strategy="no", report_to=[]
    )
    trainer = Trainer(
        BertForSequenceClassification(config), arguments, train_dataset=rows[:2000], compute_loss_func=chi2_loss
    )
    trainer.train()
    predicted = trainer.predict(rows[2000:]).predictions.argmax(1)
print(f"accuracy on synthetic data: {(predicted == labels[2000:].numpy()).mean():.3f}")
