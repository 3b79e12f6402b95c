"""Freezing a pretrained model, and training it through low-rank adapters (LoRA, Hu et al. 2022)."""

from collections.abc import Iterator

from torch import nn


def freeze_or_adapt(model: nn.Module, freeze: bool, rank: int) -> None:
    """Choose, in place, which of a pretrained model's parameters train.

    Args:
        model: The pretrained model.
        freeze: Whether its own parameters stay as they are.
        rank: If above 0, they stay as they are in any case, and each linear layer gets an adapter of this rank.
    """
    model.requires_grad_(not (freeze or rank))
    if rank:
        _add_adapters(model, rank)


def _add_adapters(model: nn.Module, rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer, whose weight is transposed

    # torch's attention reads the weight of its `out_proj` and never calls it, so an adapter there would do nothing.
    uncalled = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in uncalled
    }
    is_transposed = any(isinstance(module, Conv1D) for module in layers.values())
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layers), fan_in_fan_out=is_transposed)
    inject_adapter_in_model(config, model)


def parameters_without_adapters(model: nn.Module) -> Iterator[nn.Parameter]:
    """Return the model's own parameters, leaving out those that `freeze_or_adapt` added."""
    return (parameter for name, parameter in model.named_parameters() if "lora_" not in name)
