"""Training a pretrained model in part: not at all, or through low-rank adapters."""

from torch import nn

from fastvqa.settings import Setting

LORA_OPTIONS = {
    "freeze": Setting(False, "leave the pretrained weights as they are"),
    "lora": Setting(0, "rank of LoRA adapters on the frozen pretrained model; 0 for none", high=1024),
}


def freeze_or_adapt(model: nn.Module, freeze: bool, rank: int) -> None:
    """With a rank, each linear layer gets an adapter, and only the adapters train."""
    model.requires_grad_(not (freeze or rank))
    if rank:
        from peft import LoraConfig, inject_adapter_in_model

        layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=layers), model)
