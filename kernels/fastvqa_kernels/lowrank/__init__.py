"""Low-rank heads, whose logits are z @ u @ v + bias, and ensembles of them.

On a GPU from sm_80 on, the logits never reach memory up to rank 128 in half precision, or rank 16 in float32. Higher
ranks go to cuBLAS. A rank that is a multiple of 8 is the fastest. After `LowRankHead.align`, `v` is no longer
contiguous, so call `.contiguous()` before handing it to safetensors.
"""
