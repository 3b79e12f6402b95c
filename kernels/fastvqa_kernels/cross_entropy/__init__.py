"""Cross-entropy fused with the last layer: the linear losses, and the core of the margin and low-rank losses.

The linear and margin losses keep one [B, C] buffer, which holds the logits and then their gradient. If that would be
over 256 MB and larger than the weight, they work in chunks, and may repeat one product in the backward pass.

- On a CPU, a head whose logits fit takes one C++ call each way. From 16,384 classes on, and up to a width of 1,024,
  each thread may instead work on tiles in its cache. Each thread also holds a [B, M] gradient.
- On a GPU, a very large head goes through its classes in chunks. That takes four products and not three, but no float32
  copy of the weight's gradient. A margin loss in half precision with a width of up to 128 keeps no logits at all.
  cuBLAS is fastest if M and C are multiples of 16 bytes; for any other C, the weight is copied with padding.

Rows without a label are usually left out of the products. On a GPU, an eager call of 2³⁵ multiply-adds or more waits
once to count them. A smaller, compiled or captured call there multiplies all rows, and never waits. So does a sharded
head.

Implementation:

A head is a last layer, x @ weight.T. Shapes have B rows, M features, C classes and K labels to a row. Start with
op.py, which checks a call, and reference.py, which defines the losses. A call then takes one of these routes:

- shortcut.py: a small eager call on a CPU.
- cpu_whole.py: a head on a CPU whose logits fit in memory, in one C++ call each way.
- head.py: the library's matrix products, with a fused kernel on each row of logits. It is the usual route on a GPU.
- by_class.py: a very large head on a GPU, which keeps no logits.
- split.py: a very large head on a CPU, and through sharded.py a head on several processes.
- probabilities.py: a target of class probabilities.
"""
