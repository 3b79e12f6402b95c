"""The checks that tests/interpreter.py adds to every interpreted launch must each catch a planted fault."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU does not use the interpreter")


@triton.jit
def planted_kernel(x, out, FAULT: tl.constexpr):
    """Each of two programs doubles four numbers, and then reverses them."""
    lane, first = tl.arange(0, 4), 4 * tl.program_id(0)
    values = tl.load(x + first + lane + (1 if FAULT == "load past the end" else 0))
    tl.store(out + first + lane - (1 if FAULT == "store before the start" else 0), 2 * values)
    if FAULT != "load without a barrier":
        tl.debug_barrier()
    values = tl.load(out + first + 3 - lane)
    if FAULT == "load of another's output":
        values += 0 * tl.load(out + lane)
    tl.store(out + first + lane, values)
    if FAULT == "store without a barrier":
        tl.store(out + first + lane, values + 1)
    if FAULT == "store to one place":
        tl.store(out + 8, tl.program_id(0))


def test_the_sound_kernel_passes():
    out = torch.zeros(9)
    planted_kernel[(2,)](torch.arange(8.0), out, "")
    assert out.tolist() == [6, 4, 2, 0, 14, 12, 10, 8, 0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("load past the end", r"load at .*checks.py:\d+ is out of bounds"),
        ("store before the start", r"store at .* is out of bounds"),
        ("load without a barrier", "no barrier: the store .* then the load"),
        ("store without a barrier", "no barrier: the store .* then the store"),
        ("load of another's output", "race between programs"),
        ("store to one place", "race between programs: the store .* then the store"),
    ],
)
def test_a_faulty_access_is_caught(fault, message):
    with pytest.raises(Exception, match=message):
        planted_kernel[(2,)](torch.arange(8.0), torch.zeros(9), fault)


@triton.jit
def ticket_kernel(counter, tickets, x, out):
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))
    lane = tl.arange(0, 2)
    tl.store(out + lane, tl.load(x + lane, lane < 1))


def test_programs_are_shuffled_and_masked_lanes_poisoned():
    tickets, out = torch.zeros(8, dtype=torch.int32), torch.zeros(2)
    ticket_kernel[(8,)](torch.zeros(1, dtype=torch.int32), tickets, torch.ones(2), out)
    assert tickets.tolist() != sorted(tickets.tolist()) == list(range(8))
    assert out.isnan().tolist() == [False, True]


@triton.jit
def annotated_kernel(out: tl.tensor, size: int, factor: float):
    tl.store(out, 1.0)


@pytest.mark.parametrize(
    ("size", "factor", "options", "message"),
    [
        (2**31, 1.0, {}, "size is i32, which cannot carry 2147483648"),
        (0.5, 1.0, {}, "size is i32"),
        (1, None, {}, "factor is fp32, which cannot carry None"),
        (1, 1.0, {"num_wraps": 4}, "num_wraps"),
    ],
)
def test_a_launch_that_the_binder_cannot_type_is_caught(size, factor, options, message):
    annotated_kernel[(1,)](torch.zeros(1), 2**31 - 1, 1)
    with pytest.raises((TypeError, KeyError), match=message):
        annotated_kernel[(1,)](torch.zeros(1), size, factor, **options)


@triton.jit
def copy_kernel(x, out):
    tl.store(out + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)))


def test_a_cast_to_bfloat16_rounds_to_nearest():
    x, out = torch.randn(64), torch.zeros(64, dtype=torch.bfloat16)
    copy_kernel[(1,)](x, out)
    assert out.equal(x.bfloat16())
