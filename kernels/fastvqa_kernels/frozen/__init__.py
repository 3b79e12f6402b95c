"""The layers of a frozen transformer, for inference.

These make one transformer block, for x [N, T, M] in float32:

```python
qkv = fk.FrozenLinear(qkv_weight, qkv_bias, dtype=torch.int8, norm=block.norm1)
out = fk.FrozenLinear(out_weight, out_bias, dtype=torch.int8)
up = fk.FrozenLinear(up_weight, up_bias, dtype=torch.int8, norm=block.norm2, activation="gelu")
down = fk.FrozenLinear(down_weight, down_bias, dtype=torch.int8)

x = out(fk.self_attention(qkv(x), heads=12), residual=x)
x = down(up(x), residual=x)
```

int8 needs no calibration data: a Hadamard matrix spreads the outliers, and each row is rounded with a step of its own.
It takes at most 65,536 inputs. On the C++ kernels, a row's result is the same in any batch and on any number of
threads. A GPU emulates int8, no faster than float32.
"""
