"""Cross-entropy fused with the last layer: the linear losses, and the core of the margin and low-rank losses.

A head is a last layer, x @ weight.T. Shapes have B rows, M features, C classes and K labels to a row. Start with
op.py, which checks a call, and reference.py, which defines the losses. A call then takes one of these routes:

- shortcut.py: a small eager call on a CPU.
- cpu_whole.py: a head on a CPU whose logits fit in memory, in one C++ call each way.
- head.py: the library's matrix products, with a fused kernel on each row of logits. It is the usual route on a GPU.
- by_class.py: a very large head on a GPU, which keeps no logits.
- split.py: a very large head on a CPU, and through sharded.py a head on several processes.
- probabilities.py: a target of class probabilities.
"""
