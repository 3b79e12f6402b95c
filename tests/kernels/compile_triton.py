"""Compiles every Triton kernel, as the operators launch it, for the GPU named on the command line.

It needs no GPU, but a process of its own, in which Triton is not interpreting. Prints one JSON line per build.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import mangle_type

import fastvqa_kernels as fk
from fastvqa_kernels import check
from fastvqa_kernels._core import backends, products

launches = {}


def record(kernel, *args, grid, warmup, **options):
    values = dict(zip(kernel.fn.arg_names, args, strict=False)) | options
    constants = {name: value for name, value in values.items() if value is None or name.isupper()}
    signature = {name: "constexpr" if name in constants else mangle_type(value) for name, value in values.items()}
    launches[repr((kernel.fn.__name__, signature, constants))] = kernel, signature, constants
    for value in args:  # nothing runs, so leave valid indices behind
        if isinstance(value, torch.Tensor) and value.dtype == torch.int32:
            value.zero_()


def launch_everything(dtype):
    cases = list(check.cases("triton", "cpu").values())
    x, weight, target = torch.randn(4, 8), torch.randn(5, 8), torch.arange(4)
    cases.append((lambda *h: fk.lowrank_ensemble_softmax(*h), [x[None], torch.ones(1, 8, 200), torch.ones(1, 200, 5)]))
    if dtype == torch.float32:
        cases += [
            (lambda x, w: fk.angular_margin_cross_entropy(x, w, target, kind="cos"), [x, weight]),
            (lambda x: fk.angular_margin_logits(x, 0.5, target=target), [x]),
            (lambda x: fk.chi2_dro_loss(x, 1.0, mask=x > 0), [x]),
        ]
    for function, inputs in cases:
        out = function(*(tensor.to(dtype).detach().requires_grad_() for tensor in inputs))
        if out.requires_grad:
            out.sum().backward()


def build(kernel, signature, constants, config, capability):
    names = kernel.fn.arg_names
    signature = {name: signature.get(name, "constexpr") for name in names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(names) if signature[name].startswith("*")}
    compiled = triton.compile(
        ASTSource(kernel.fn, signature, constants | config.kwargs, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": config.num_warps, "num_stages": config.num_stages, "maxnreg": config.maxnreg},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = {name.lower(): int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    return found | {
        "config": str(config),
        "kernel": kernel.fn.__name__,
        "tf32": "tf32" in compiled.asm["ptx"],
        "precision": constants.get("PRECISION"),
    }


if __name__ == "__main__":
    Autotuner.run = record
    backends.why_unavailable = lambda *_: None
    products.fused_on_cpu = lambda _: False
    with fk.backend("triton"):
        launch_everything(torch.float32)
        launch_everything(torch.bfloat16)
        torch.set_float32_matmul_precision("high")
        launch_everything(torch.float32)
    for kernel, signature, constants in launches.values():
        for config in kernel.configs:
            print(json.dumps(build(kernel, signature, constants, config, int(sys.argv[1]))), flush=True)
