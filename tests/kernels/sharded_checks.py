"""What each process of test_sharded.py runs: `python -m tests.kernels.sharded_checks FOLDER RANK PROCESSES CHECK...`.

All processes draw the same cases. The expected values come from one process in float64, through `oracle` or torch.
"""

import copy
import datetime
import gc
import itertools
import json
import random
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # before there is a group, which it would hold
import torch.nn.functional as F
from torch.distributed._functional_collectives import wait_tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastvqa_kernels as fk
from fastvqa_kernels._core.dtensors import full_tensor
from fastvqa_kernels._core.gloo import avoid_all_gather_race
from fastvqa_kernels.cross_entropy import chunked, cpu_unlabelled

from . import oracle

OF_ROWS = ("x", "target", "score", "group", "target_margin")


def draw(number):
    """A loss, its tensors and its other options. There may be fewer rows or classes than processes."""
    pick = random.Random(number).choice
    torch.manual_seed(number)
    rows, classes, soft = pick([1, 2, 5, 7]), pick([1, 2, 4, 11, 37]), pick([False, True])
    target, score = oracle.labels(rows, classes)
    tensors = {"x": torch.randn(rows, 6), "weight": torch.randn(classes, 6)}
    tensors |= {"target": target, "score": score} if soft else {"target": target[:, 0]}
    options = {"reduction": pick(["none", "sum", "mean"])}
    if number % 5 < 3:
        tensors |= pick([{}, {"bias": torch.randn(classes)}])
    if number % 5 == 0:
        return fk.linear_binary_cross_entropy, tensors, options
    if number % 5 < 3:
        ignore = pick([-100, 0])
        tensors["target"] = tensors["target"].masked_fill(tensors["target"] < 0, ignore)
        options |= {"label_smoothing": pick([0.0, 0.2]), "softcap": pick([None, 2.0]), "z_loss": pick([0.0, 0.03])}
        options |= {"ignore_index": ignore, "class_weight": pick([None, torch.rand(classes) + 0.5])}
        return fk.linear_cross_entropy, tensors, options
    centers = pick([1, 2, 5])
    tensors["weight"] = torch.randn(classes * centers, 6)
    tensors |= pick([{}, {"target_margin": torch.rand(tensors["target"].shape) / 2}])
    tensors |= pick([{}, {"scale": torch.tensor(5.0)}])
    if pick([False, True]):
        tensors["group"], options["class_margin"] = torch.randint(2, (rows,)), torch.rand(2, classes) / 3
    options |= {"sub_centers": centers, "kind": pick(["arc", "cos"]), "blend": pick([1.0, 0.4])}
    return fk.angular_margin_cross_entropy, tensors, options | {"noise_std": pick([0.0, 0.1]), "seed": number}


def leaves(tensors, change=lambda name, tensor: tensor):
    return {name: change(name, t.clone()).requires_grad_(t.is_floating_point()) for name, t in tensors.items()}


def in_float64(tensors):
    return leaves(tensors, lambda _, tensor: tensor.double() if tensor.is_floating_point() else tensor)


def weighed(loss):
    """Under an upstream gradient that differs from row to row."""
    return (loss * (torch.arange(loss.numel()).view(loss.shape) - 1.5)).sum()


def assert_near(found, expected, what, tolerance=3e-5):
    found = full_tensor(found)
    assert found.shape == expected.shape, what
    assert (found - expected).norm() <= tolerance * (expected.norm() + 1), f"{what}: {found} for {expected}"


def one_batch(mesh, backend, numbers):
    """x is a DTensor. The reference is also asked in float64, where it must agree to the last digits."""
    for number in numbers:
        function, tensors, options = draw(number)
        pick, exact = random.Random(-number).choice, in_float64(tensors)
        expected = function(**exact, **options)
        weighed(expected).backward()
        of_x = [pick([Shard(0), Replicate()]) for _ in range(mesh.ndim)]
        of_head = [pick([Shard(0)] * 4 + [Replicate()]) for _ in range(mesh.ndim)]

        def spread(name, tensor):
            tensor = tensor.double() if backend == "reference" and tensor.is_floating_point() else tensor
            if name not in ("x", "weight") and (name == "scale" or pick([False, True])):  # noqa: B023
                return tensor
            return distribute_tensor(tensor, mesh, of_x if name in OF_ROWS else of_head)  # noqa: B023

        ours, tolerance = leaves(tensors, spread), 1e-11 if backend == "reference" else 3e-5
        with fk.backend(backend), pytest.MonkeyPatch.context() as patch:
            patch.setattr(cpu_unlabelled, "TILE", 4)
            patch.setattr(chunked, "CHUNK_BYTES", pick([1, 10**6]))
            loss = function(**ours, **options)
            weighed(loss.full_tensor()).backward()
        assert_near(loss, expected, f"case {number}", tolerance)
        for name, tensor in ours.items():
            if tensor.requires_grad:
                assert_near(tensor.grad, exact[name].grad, f"case {number}, {name}", tolerance)
        assert ours["weight"].grad.placements == ours["weight"].placements


def check_reference(mesh):
    one_batch(mesh, "reference", range(40))


def check_cpu(mesh):
    one_batch(mesh, "cpu", range(60))


def check_triton(mesh):
    one_batch(mesh, "triton", range(25))


def check_two_axes(_):
    for shape in ((1, dist.get_world_size()), (dist.get_world_size() // 2, 2))[: 2 - dist.get_world_size() % 2]:
        one_batch(init_device_mesh("cpu", shape), "cpu", range(20))


def check_own_batches(mesh):
    """x is a plain tensor, with other rows on each process, and on some none."""
    for number in range(30):
        function, tensors, options = draw(number)
        exact, rank, count = in_float64(tensors), mesh.get_rank(), mesh.size()

        def part(process, name, tensor):
            return tensor.tensor_split(mesh.size())[process] if name in OF_ROWS else tensor

        expected = [function(**{n: part(i, n, t) for n, t in exact.items()}, **options) for i in range(count)]
        sum(map(weighed, expected)).backward()
        ours = leaves(
            {name: part(rank, name, tensor) for name, tensor in tensors.items()},
            lambda name, tensor: distribute_tensor(tensor, mesh, [Shard(0)]) if name in ("weight", "bias") else tensor,
        )
        loss = function(**ours, **options)
        weighed(loss).backward()
        assert_near(loss, expected[rank], f"case {number}")
        for name, tensor in ours.items():
            if tensor.requires_grad:
                gradient = part(rank, name, exact[name].grad) if name in OF_ROWS else exact[name].grad / count
                assert_near(tensor.grad, gradient, f"case {number}, {name}")


def language_model(mesh, classes=23):
    torch.manual_seed(0)
    hidden, weight, tokens = torch.randn(5, 3, 4), torch.randn(classes, 4), torch.randint(classes, (5, 3))
    sharded = [distribute_tensor(tensor, mesh, [Shard(0)]) for tensor in (hidden, weight, tokens)]
    return (hidden, weight, tokens), (sharded[0].requires_grad_(), sharded[1].requires_grad_(), sharded[2])


@contextmanager
def no_coalesced_collective():
    """Those race in gloo (see _core/gloo.py). One call guards a whole process, so such a check must be its first."""
    with torch.autograd.profiler.profile() as profile:
        yield
    collectives = {event.name for event in profile.function_events if event.name.startswith("c10d::")}
    collectives.discard("c10d::reduce_scatter_tensor_coalesced_")  # gloo runs it as plain all-reduces
    assert any("allgather" in name for name in collectives), collectives
    assert not any("coalesced" in name for name in collectives), collectives


def check_one_batch_gathers_safely(mesh):
    _, sharded = language_model(mesh)
    with no_coalesced_collective():
        fk.linear_cross_entropy(*sharded).backward()


def check_own_batches_gather_safely(mesh):
    (hidden, _, tokens), (_, weight, _) = language_model(mesh)
    with no_coalesced_collective():
        fk.linear_cross_entropy(hidden.requires_grad_(), weight, tokens).backward()


def check_a_parameter_gathers_safely(mesh):
    head = fk.AngularMarginLoss(4, 23)
    head.weight = torch.nn.Parameter(distribute_tensor(head.weight, mesh, [Shard(0)]))
    with no_coalesced_collective():
        head.logits(torch.ones(2, 4)).sum().backward()


def check_any_tensor_gathers(mesh):
    """The program's own all-gathers take our kernel too."""
    avoid_all_gather_race()
    grid = torch.arange(6).view(2, 3)
    tensors = [grid, grid.T, grid[0, 1], grid[:0], grid[:, :0], grid.bfloat16(), grid * 1j]
    gather = torch.ops._c10d_functional.all_gather_into_tensor
    for tensor, inference in itertools.product(tensors, (False, True)):
        expected = torch.cat([torch.atleast_1d(tensor + rank) for rank in range(mesh.size())])
        with torch.inference_mode(inference):
            found = wait_tensor(gather(tensor + mesh.get_rank(), mesh.size(), mesh.get_group().group_name))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def check_sequences(mesh):
    (hidden, weight, tokens), (_, head, labels) = language_model(mesh)
    expected = F.cross_entropy((hidden @ weight.T).mT, tokens, reduction="none")
    for axis in range(3):
        x = distribute_tensor(hidden, mesh, [Shard(axis)])
        losses = fk.linear_cross_entropy(x, head, labels, reduction="none")
        assert losses.placements == (Shard(axis) if axis < 2 else Replicate(),)
        assert_near(losses, expected, "sharded head")
        assert_near(fk.linear_cross_entropy(x, weight, tokens), expected.mean(), "plain head")
    assert_near(
        fk.LinearCrossEntropyLoss()(x, head, tokens, num_items_in_batch=torch.tensor(30)), expected.sum() / 30, ""
    )
    with pytest.raises(RuntimeError, match=r"target.* out of range"):  # on every process, so that none waits
        fk.linear_cross_entropy(x, head, tokens + 23)
    own = weight.tensor_split([1, 3][: mesh.size() - 1])[mesh.get_rank()]
    with pytest.raises(ValueError, match=r"torch\.chunk"):
        fk.linear_cross_entropy(x, DTensor.from_local(own, mesh, [Shard(0)], shape=weight.shape, stride=(4, 1)), tokens)


def check_low_rank(mesh):
    """With one batch for all, and with one row for each."""
    torch.manual_seed(0)
    count, target = mesh.size(), torch.randint(11, (mesh.size(),))
    tensors = {"z": torch.randn(count, 6), "u": torch.randn(6, 3), "v": torch.randn(3, 11), "bias": torch.randn(11)}
    exact = in_float64(tensors)
    losses = F.cross_entropy(exact["z"] @ exact["u"] @ exact["v"] + exact["bias"], target, reduction="none")
    losses.mean().backward()
    for own in (False, True):
        ours = leaves(tensors, lambda name, tensor: distribute_tensor(tensor, mesh, [Shard(int(name == "v"))]))
        rows = slice(mesh.get_rank(), mesh.get_rank() + 1) if own else slice(None)
        loss = fk.lowrank_cross_entropy(**ours | ({"z": tensors["z"][rows]} if own else {}), target=target[rows])
        loss.backward()
        assert_near(loss, losses[rows].mean(), "loss")
        for name in list(tensors)[own:]:
            assert_near(ours[name].grad, exact[name].grad, name)
    with pytest.raises(TypeError, match="DTensor"):
        fk.lowrank_softmax(**ours)


def check_plain_parameters(mesh):
    """Beside a sharded head, each process has one row. The copies of a parameter must not drift apart."""
    torch.manual_seed(0)
    x, target, own = torch.randn(mesh.size(), 6), torch.randint(11, (mesh.size(),)), [mesh.get_rank()]
    margins = {"weight": torch.randn(11, 6), "target_margin": torch.tensor(0.3), "scale": torch.tensor(8.0)}
    factors = {"u": torch.randn(6, 3), "v": torch.randn(3, 11)}
    axes = {"weight": 0, "v": 1}
    for function, tensors in ((fk.angular_margin_cross_entropy, margins), (fk.lowrank_cross_entropy, factors)):
        exact = in_float64(tensors)
        function(x.double(), target=target, **exact).backward()
        ours = leaves(tensors, lambda name, t: distribute_tensor(t, mesh, [Shard(axes[name])]) if name in axes else t)
        function(x[own], target=target[own], **ours).backward()
        for name in tensors:
            assert_near(ours[name].grad, exact[name].grad, name)


def check_a_drawn_seed(mesh):
    (hidden, weight, tokens), sharded = language_model(mesh)
    expected = fk.angular_margin_cross_entropy(hidden, weight, tokens, noise_std=0.3) if torch.manual_seed(0) else None
    torch.manual_seed(mesh.get_rank())
    assert_near(fk.angular_margin_cross_entropy(*sharded, noise_std=0.3), expected, "the first process's seed")


def check_compiling(mesh):
    plain, sharded = language_model(mesh)
    expected = oracle.results(lambda x, w: fk.linear_cross_entropy(x, w, plain[2]), plain[:2])
    loss = torch.compile(fk.linear_cross_entropy, fullgraph=True, backend="aot_eager")(*sharded)
    (-1.25 * loss).backward()
    for found, wanted in zip((loss, sharded[0].grad, sharded[1].grad), expected, strict=True):
        assert_near(found, wanted, "compiled")


def check_a_second_derivative_is_refused(mesh):
    (hidden, _, tokens), (x, weight, _) = language_model(mesh)
    for batch in (x, hidden.requires_grad_()):
        with pytest.raises(NotImplementedError, match="twice"):
            torch.autograd.grad(full_tensor(fk.linear_cross_entropy(batch, weight, tokens)), batch, create_graph=True)


class Meter(TorchDispatchMode):
    """Counts the bytes that collectives return, and finds the largest tensor that anything else makes."""

    exchanged = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        out = func(*args, **(kwargs or {}))
        size = max([tensor.nbytes for tensor in tree_leaves(out) if type(tensor) is torch.Tensor], default=0)
        if "c10d" in func.namespace and "wait" not in func.__name__ and "wrap" not in func.__name__:
            self.exchanged += size
        self.largest = max(self.largest, size)
        return out


def check_bytes(mesh):
    for function in (fk.linear_cross_entropy, fk.angular_margin_cross_entropy):
        meters = []
        for classes in (600, 60_000):
            x, weight, target = language_model(mesh, classes)[1]
            with Meter() as meter:
                function(x, weight, target).backward()
            meters.append(meter)
        assert 0 < meters[0].exchanged == meters[1].exchanged < 15 * 4 * 32
        assert 60_000 * 4 * 4 / mesh.size() <= meters[1].largest <= 60_000 * 15 * 4 / mesh.size()


def check_fsdp(mesh):
    """Each module is a unit of its own, and takes two steps on this process's rows of a batch."""
    rank, count = mesh.get_rank(), mesh.size()
    torch.manual_seed(0)
    x, target = torch.randn(4 * count, 6), torch.randint(11, (4 * count,))
    scale, margin = torch.nn.Parameter(torch.tensor([8.0])), torch.nn.Parameter(torch.tensor([0.3]))
    arcface = fk.AngularMarginLoss(6, 11, margin=margin, scale=scale, sub_centers=2)
    uses = [
        (arcface, lambda head, z, y: head(z, y), lambda head, z: head.logits(z)),
        (fk.LowRankHead(6, 11, 3), lambda head, z, y: head.cross_entropy(z, y), lambda head, z: head.predict(z)[0]),
        (fk.LowRankHead(6, 11, 3), lambda head, z, y: F.nll_loss(head.softmax(z), y), lambda head, z: head(z)),
        (
            torch.nn.Linear(6, 11),
            lambda head, z, y: fk.LinearCrossEntropyLoss()(z, head.weight, y, bias=head.bias),
            lambda head, z: head(z),
        ),
    ]

    class Model(torch.nn.Module):
        def __init__(self, head, loss_of):
            super().__init__()
            self.body, self.head, self.loss_of = torch.nn.Linear(6, 6), head, loss_of

        def forward(self, x, target):
            return self.loss_of(self.head, self.body(x), target)

    for (head, loss_of, predict), nested in itertools.product(uses, (True, False)):
        alone = Model(copy.deepcopy(head), loss_of)
        shared = copy.deepcopy(alone)
        for unit in (shared.head, shared if nested else shared.body):
            fully_shard(unit, mesh=mesh)
        for model, rows in ((alone, slice(None)), (shared, slice(4 * rank, 4 * rank + 4))):
            optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
            for _ in range(2):
                optimiser.zero_grad()
                model(x[rows], target[rows]).backward()
                optimiser.step()
        for (name, found), expected in zip(shared.named_parameters(), alone.parameters(), strict=True):
            assert_near(found.grad, expected.grad, f"{type(head).__name__}: {name}")
        with torch.no_grad():
            assert_near(predict(shared.head, x), predict(alone.head, x), type(head).__name__)


if __name__ == "__main__":
    folder, rank, processes, names = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), patience, processes, rank)
    outcomes, mesh = {}, init_device_mesh("cpu", (processes,))
    try:
        for name in names:
            globals()[f"check_{name}"](mesh)
            outcomes[name] = "passed"
    except BaseException:  # the processes are now out of step, so the other checks cannot run
        outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    # As in examples/sharded_arcface.py. FSDP's units hold a group too, and so do the compiler's copies of a mesh.
    gc.collect()
    for mesh in [thing for thing in gc.get_objects() if type(thing) is DeviceMesh]:
        mesh._pg_registry.clear()
    dist.destroy_process_group()
