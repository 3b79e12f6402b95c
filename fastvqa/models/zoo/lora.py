"""Training a pretrained model in part: not at all, or through low-rank adapters."""

from torch import nn

from fastvqa.settings import Options, Setting

LORA_OPTIONS: Options = {
    "freeze": Setting(False, "leave the pretrained weights as they are"),
    "lora": Setting(0, "rank of LoRA adapters on the frozen pretrained model; 0 for none", high=1024),
}


def freeze_or_adapt(model: nn.Module, freeze: bool, rank: int) -> None:
    """With a rank, each linear layer gets an adapter, and only the adapters train."""
    model.requires_grad_(not (freeze or rank))
    if rank:
        from peft import LoraConfig, inject_adapter_in_model
        from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer, whose weight is transposed

        # torch's attention reads its last layer's weight and never calls it, so an adapter there would do nothing.
        uncalled = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
        layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module not in uncalled
        }
        transposed = any(isinstance(module, Conv1D) for module in layers.values())
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layers), fan_in_fan_out=transposed)
        inject_adapter_in_model(config, model)
