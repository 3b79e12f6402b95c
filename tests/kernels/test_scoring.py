"""row_max, log_odds, softmax_moments and mixed_log_softmax."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastvqa_kernels as fk

pytestmark = pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)

CLASSES = [1, 2, 15, 16, 131, 2931]
CALLS = {
    "row_max": lambda x: fk.row_max(x)[0],
    "log_odds": lambda x: fk.log_odds(x, torch.ones(len(x), dtype=torch.int64), 0.7),
    "softmax_moments": lambda x: torch.stack(fk.softmax_moments(x, 0.7), 1),
    "mixed_log_softmax": lambda x: fk.mixed_log_softmax(x, x.flip(1), 0.3, second_temperature=0.2, temperature=0.5),
}


@pytest.mark.parametrize("classes", CLASSES)
def test_row_max_takes_the_first_of_equals_and_any_nan(backend, classes):
    logits = torch.randint(-40, 0, (50, classes)).float()
    logits[0] = -torch.inf
    logits[1, -1] = torch.inf
    logits[2, classes // 2 :] = torch.nan
    assert_close(fk.row_max(logits), tuple(logits.max(1)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize("temperature", [0.01, 3.0])
def test_log_odds_and_moments_match_float64(backend, classes, temperature):
    logits = torch.randn(9, classes) * 4 - 20
    logits[0, 1::2] = -torch.inf
    logits[1, 1:] = -torch.inf
    chosen = torch.randint(classes, (9,))
    chosen[:2] = 0
    scaled = logits.double() / temperature
    is_chosen = F.one_hot(chosen, classes).bool()
    odds = scaled[is_chosen] - scaled.masked_fill(is_chosen, -torch.inf).logsumexp(1)
    assert_close(fk.log_odds(logits, chosen, temperature).double(), odds, rtol=1e-5, atol=1e-5 / temperature)

    p = scaled.softmax(1)
    gaps = (logits.double() - logits.amax(1, keepdim=True)).nan_to_num(neginf=0)
    mean = (p * gaps).sum(1)
    variance = (p * (gaps - mean[:, None]) ** 2).sum(1)
    found = fk.softmax_moments(logits, torch.tensor(temperature))
    assert_close(found, (mean, variance), rtol=2e-5, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize(("weight", "temperature"), [(0.5, 1.0), (0.0, 0.01), (1.0, 0.01), (0.9, 0.002)])
def test_the_mixture_matches_float64(backend, classes, weight, temperature):
    first, second = torch.randn(2, 7, classes) * 5
    first[0] = second[1] = 0
    mixture = weight * F.normalize(first.double()).softmax(1)
    mixture += (1 - weight) * (F.normalize(second.double()) / 0.2).softmax(1)
    found = fk.mixed_log_softmax(first, second, torch.tensor(weight), second_temperature=0.2, temperature=temperature)
    assert_close(found.double(), (mixture.log() / temperature).log_softmax(1), rtol=1e-6, atol=3e-6 / temperature)


def test_a_probability_that_underflows_stays_finite(backend):
    logits = torch.tensor([[1.0, -1.0]])
    found = fk.mixed_log_softmax(logits, logits, 0.0, second_temperature=1e-3)
    assert_close(found, torch.tensor([[1, torch.finfo().tiny]]).log())


@pytest.mark.parametrize("name", CALLS)
def test_a_row_is_the_same_in_any_batch_layout_or_dtype(backend, name):
    call = CALLS[name]
    logits = torch.randn(40, 1031).bfloat16().float()
    found = call(logits)
    exactly = {"rtol": 0, "atol": 0} if backend == "cpu" else {"rtol": 1e-5, "atol": 1e-5}
    assert_close(call(logits[17:18]), found[17:18], **exactly)
    assert_close(call(logits.T.contiguous().T), found, **exactly)
    assert_close(call(logits.bfloat16()), found, **exactly)
    assert call(logits[:0]).shape == found[:0].shape


@pytest.mark.parametrize("name", CALLS)
def test_nan_spoils_its_own_row_alone(backend, name):
    logits = torch.randn(3, 70)
    logits[1, 37] = torch.nan
    found = CALLS[name](logits)
    assert found[1].isnan().all()
    assert found[::2].isfinite().all()


@pytest.mark.parametrize("name", CALLS)
def test_gradients_and_tracing_take_the_reference(backend, name):
    call = CALLS[name]
    logits = torch.randn(3, 20, requires_grad=True)
    (gradient,) = torch.autograd.grad(call(logits).sum(), logits)
    assert_close(gradient, torch.func.grad(lambda x: call(x).sum())(logits))
    compiled = torch.compile(call, fullgraph=True, backend="eager")
    assert_close(compiled(logits.detach()), call(logits.detach()), rtol=1e-5, atol=1e-5)


def test_bad_arguments_are_refused(backend):
    logits = torch.randn(2, 5)
    calls = {
        "logits must have shape": lambda: fk.row_max(logits[0]),
        "at least one class": lambda: fk.row_max(logits[:, :0]),
        "classes must have shape": lambda: fk.log_odds(logits, torch.tensor([1])),
        "out of": lambda: fk.log_odds(logits, torch.tensor([1, 5])),
        "temperature must be positive": lambda: fk.softmax_moments(logits, 0),
        "temperature must have shape": lambda: fk.softmax_moments(logits, torch.ones(2)),
        "second must have shape": lambda: fk.mixed_log_softmax(logits, logits[:1], 0.5),
        "weight must be from 0 to 1": lambda: fk.mixed_log_softmax(logits, logits, 2),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
