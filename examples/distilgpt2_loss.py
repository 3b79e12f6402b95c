"""Fine-tunes distilgpt2 on a text file with transformers' own loss and with the fused one, and prints both curves.

python distilgpt2_loss.py TEXT_FILE [--model NAME] [--steps N]
"""

import argparse
import copy
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import fastvqa_kernels as fk

os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or transformers asks the hub to convert .bin weights
BATCH = 4
LENGTH = 64
criterion = fk.LinearCrossEntropyLoss()


def transformers_loss(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Return the next-token loss as transformers computes it, from the full logits."""
    return model(tokens, labels=tokens).loss


def fused_loss(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Return the same loss from the hidden states, with the last layer fused into it.

    That layer's weight is the input embedding too, and gets the sum of both gradients.
    """
    hidden = model.base_model(tokens).last_hidden_state  # [B, T, H]
    return criterion(hidden[:, :-1], model.get_output_embeddings().weight, tokens[:, 1:])


def fine_tune(model: PreTrainedModel, batches: Tensor, loss_of: Callable[..., Tensor]) -> list[float]:
    """Take a step on each batch, and return the losses."""
    torch.manual_seed(0)  # both runs get the same dropout
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True)
    curve = []
    for tokens in batches:
        loss = loss_of(model, tokens)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        curve.append(loss.item())
    return curve


def main() -> None:
    """Fine-tune once with each loss on the same batches, and print the curves side by side."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(options.text_file.read_text(encoding="utf-8").split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    if len(tokens) < LENGTH:
        parser.error(f"{options.text_file} has {len(tokens)} tokens, and a sequence takes {LENGTH}")
    windows = tokens.unfold(0, LENGTH, 1)
    batches = windows[torch.randint(len(windows), (options.steps, BATCH), generator=torch.manual_seed(0))].to(device)

    model = AutoModelForCausalLM.from_pretrained(options.model).to(device)
    theirs = fine_tune(copy.deepcopy(model), batches, transformers_loss)
    ours = fine_tune(model, batches, fused_loss)
    print("step  transformers      fused")
    for step, (a, b) in enumerate(zip(theirs, ours, strict=True), 1):
        print(f"{step:4}{a:14.6f}{b:11.6f}")
    print(f"largest difference: {max(abs(a - b) for a, b in zip(theirs, ours, strict=True)):.1e}")


if __name__ == "__main__":
    main()
