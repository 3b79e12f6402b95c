"""The Adamax update, and an optimiser that fuses Adamax or AdamW with everything else that a step does to weights.

```python
weights = [fk.Weight(direction, lr=2e-3, gain=gain), fk.Weight(bias, lr=2e-3)]
optimiser = fk.FusedOptimiser(weights, schedule=torch.ones(1000), dtype=torch.bfloat16, clip=0.25)

loss = F.linear(x, *optimiser.working).float().square().mean()
gradients = torch.autograd.grad(loss * optimiser.counters["scale"], optimiser.working)
optimiser.step(gradients, loss)
```
"""
