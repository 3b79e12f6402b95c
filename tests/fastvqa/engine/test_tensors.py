"""The engine alone: training on the user's own tensors."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fastvqa_kernels as fk
from fastvqa import InputError
from fastvqa.engine import TensorData, build_model, fit, fitting, predict, step_choice
from fastvqa.engine.first_batch import UnusableStep
from fastvqa.engine.tensor_data import TensorCollator
from tests.support import stepping
from tests.support.pretend_device import real_or_pretend_gpu

EXAMPLE = Path(__file__).parents[3] / "examples/train_on_tensors.py"
SMALL = {"vocabulary_size": 7, "classes": 4, "width": 16, "word_width": 8, "epochs": 2, "device": "cpu"}


@pytest.fixture
def tensors():
    """Twelve questions about five images."""
    words = torch.randint(1, 7, (12, 3))
    words[::2, 2] = 0
    return TensorData(words, torch.randn(5, 3, 6), torch.arange(12) % 4, image=torch.arange(12) % 5)


def test_the_example_learns_its_task_and_knows_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLE))
    assert example["accuracy"] > 0.95  # a guess gets 1/6, and the image's commonest colour under a half
    assert abs(example["confidence"].mean() - example["accuracy"]) < 0.05
    assert (example["summary"]["backend"], example["summary"]["step"]) == ("cpu", "tuned")
    assert len(EXAMPLE.read_text().splitlines()) < 40 and not list(tmp_path.iterdir())


def test_tensors_give_the_batches_and_losses_of_the_same_questions_as_text():
    model, sampler = stepping.build(precision="fp32")
    collator = sampler.collator
    whole = collator.batch(np.arange(len(collator.words)))
    is_padding = torch.arange(whole.regions.shape[1]) >= whole.counts[:, None]
    data = TensorData(
        words=whole.words,
        regions=whole.regions.masked_fill(is_padding[..., None], torch.nan),
        answers=whole.target,
        scores=whole.score,
        question_types=whole.group,
        image=whole.image,
        region_counts=whole.counts,
        boxes=whole.boxes,
    )
    rows = np.array([7, 2, 20, -1])
    torch.testing.assert_close(TensorCollator(data, model.device).batch(rows), collator.batch(rows), rtol=0, atol=0)

    step, _ = step_choice.choose_step(*stepping.build(precision="fp32"), torch.float32, None)
    expected = stepping.train(step, 2).reshape(2, -1).mean(1)
    assert [epoch["loss"] for epoch in fit(model, data, data)["history"]] == pytest.approx(expected, rel=1e-5)


def test_answers_are_put_best_first_and_counted_by_type():
    answers = torch.tensor([[-100, 2, 1], [0, 3, -100]])
    scores = torch.tensor([[1.0, 0.25, 0.5], [0.0, 1.0, 0.0]])
    data = TensorData(torch.ones(2, 1).int(), answers=answers, scores=scores, question_types=torch.tensor([1, 0]))
    target, score = data.labels()
    assert target.tolist() == [[1, 2, -100], [3, -100, -100]] and score.tolist() == [[0.5, 0.25, 0], [1, 0, 0]]
    assert build_model(data, **SMALL).counts.tolist() == [[0, 0, 0, 1], [0, 0.5, 0.25, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    "settings",
    [{"method": "baseline"}, {"method": "glen", "member": "rmlvqa", "members": 2}, {"backbone": "mcan"}],
    ids=str,
)
def test_probabilities_come_in_the_order_of_the_questions(tensors, settings):
    model = build_model(tensors, **SMALL | settings, batch_size=4)
    fit(model, tensors, tensors)
    found = predict(model, tensors)
    one_by_one = [predict(model, TensorData(tensors.words[[i]], tensors.regions[[i % 5]])) for i in range(12)]
    torch.testing.assert_close(found, torch.cat(one_by_one), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(found.sum(1), torch.ones(12))

    reloaded = build_model(tensors, **SMALL | settings, batch_size=4, seed=1)
    reloaded.load_state_dict(model.state_dict())
    assert torch.equal(predict(reloaded, tensors), found)


def test_questions_without_images_train(tensors):
    data = TensorData(tensors.words, answers=tensors.answers)
    model = build_model(data, **SMALL)
    assert fit(model, data, data)["steps"] == 2 and predict(model, data).shape == (12, 4)


def test_the_best_epoch_is_kept(tensors, monkeypatch):
    steady = SMALL | {"method": "baseline", "schedule": "constant", "warmup": 0}
    short = build_model(tensors, **steady, keep="last")
    fit(short, tensors, tensors)
    accuracies = iter([0.1, 1.0, 0.1, 0.1])
    monkeypatch.setattr(fitting, "_accuracy", lambda *_: next(accuracies))
    long = build_model(tensors, **steady | {"epochs": 4})
    assert fit(long, tensors, tensors)["kept_epoch"] == 2
    torch.testing.assert_close(long.state_dict(), short.state_dict(), rtol=0, atol=0)


def test_a_step_that_fails_the_check_gives_way_to_plain_pytorch(tensors, monkeypatch):
    def reject(*_):
        raise UnusableStep("of a planted fault")

    monkeypatch.setattr(step_choice, "check_step", reject)
    summary = fit(build_model(tensors, **SMALL), tensors, tensors)
    assert (summary["backend"], summary["step"]) == ("reference", "plain")
    assert fk.backend_for(tensors.regions) == "cpu"


def test_predict_does_not_use_a_faulty_kernel(tensors, monkeypatch, capsys):
    model = build_model(tensors, **SMALL)
    expected = predict(model, tensors)
    right = fk.projected_attention  # which plain PyTorch does not call
    monkeypatch.setattr(fk, "projected_attention", lambda *args, **options: 2 * right(*args, **options))
    torch.testing.assert_close(predict(model, tensors), expected)
    assert "differ from plain PyTorch" in capsys.readouterr().err


def test_a_gpu_trains_on_the_cuda_graph_step_and_keeps_its_generator(tensors):
    with real_or_pretend_gpu():
        before = torch.cuda.get_rng_state()
        model = build_model(tensors, **SMALL | {"device": "cuda"})
        assert fit(model, tensors, tensors)["step"] == "captured"
        assert predict(model, tensors).device.type == "cpu"
        assert torch.equal(torch.cuda.get_rng_state(), before)


def test_the_global_generator_is_left_as_it_was(tensors):
    before = torch.get_rng_state()
    model = build_model(tensors, **SMALL)
    fit(model, tensors, tensors)
    predict(model, tensors)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"words": [[1]]}, "words must be a torch.Tensor, got list"),
        ({"words": torch.ones(12, 3)}, "words must hold integers"),
        ({"words": torch.ones(12).int()}, r"words must have the shape \[N, T\], got \[12\]"),
        ({"words": torch.ones(0, 3).int()}, "words is empty"),
        ({"words": torch.zeros(12, 3).int()}, "row 0 of words is all padding"),
        ({"words": torch.tensor([[0, 1]] * 12)}, "pad on the right"),
        ({"words": torch.full((12, 1), 7)}, "train.words must be from 0 to 6, got 7"),
        ({"words": torch.full((12, 1), -1)}, "train.words must be from 0 to 6, got -1"),
        ({"words": torch.ones(12, 513).int()}, "a question of 513 tokens"),
        ({"regions": torch.ones(5, 6)}, r"regions must have the shape \[U, K, D\]"),
        ({"regions": torch.ones(5, 3, 6).int()}, "regions must hold floating-point"),
        ({"regions": torch.full((5, 3, 6), 1e5)}, r"regions\[0\] holds NaN, or a value past"),
        ({"regions": torch.ones(5, 3, 7)}, "val has regions of width 6, and the model was built for width 7"),
        ({"regions": None}, "image was given without regions"),
        ({"image": None}, "12 questions and 5 images"),
        ({"image": torch.arange(12)}, "image must be from 0 to 4, got 5"),
        ({"region_counts": torch.zeros(5).int()}, "region_counts must be from 1 to 3, got 0"),
        ({"boxes": torch.full((5, 3, 4), 640.0)}, "boxes must be from 0 to 1, got 640"),
        ({"answers": None}, "train has no answers"),
        ({"answers": torch.arange(12)}, "train.answers must be from 0 to 3, got 4"),
        ({"answers": torch.full((12,), -1)}, "train.answers must be from 0 to 3, got -1"),
        ({"answers": torch.zeros(11).int()}, r"answers must have the shape \[12\], got \[11\]"),
        ({"answers": torch.zeros(12, 2).int()}, "holds a class twice"),
        ({"scores": torch.full((12,), torch.nan)}, "scores must be from 0 to 1, got nan"),
        ({"question_types": torch.full((12,), -1)}, "question_types must be from 0 to 999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors_are_named(tensors, changes, message):
    with pytest.raises(InputError, match=message):
        train = replace(tensors, **changes)
        fit(build_model(train, **SMALL), train, tensors)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 1}, "did you mean 'epochs'"),
        ({"calibration": "none"}, "applies only to a whole run"),
        ({"classes": 1}, "classes must be an int of at least 2"),
        ({"backbone": "beit3", "word_width": None}, "reads text or image files itself"),
    ],
)
def test_settings_that_cannot_apply_are_refused(tensors, settings, message):
    given = {name: value for name, value in (SMALL | settings).items() if value is not None}
    with pytest.raises(InputError, match=message):
        build_model(tensors, **given)


def test_bare_tensors_are_refused(tensors):
    model = build_model(tensors, **SMALL | {"classes": np.int64(4)})
    with pytest.raises(InputError, match="TensorData, got tuple"):
        predict(model, (tensors.words, tensors.regions))


def test_a_model_from_elsewhere_is_refused(tensors):
    with pytest.raises(InputError, match="build_model, got Linear"):
        fit(torch.nn.Linear(2, 2), tensors, tensors)


@pytest.mark.parametrize("classes", [2, 4])
def test_one_hot_answers_are_refused(tensors, classes):
    with pytest.raises(InputError, match="one-hot"):
        replace(tensors, answers=torch.nn.functional.one_hot(tensors.answers % classes))


def test_two_classes_may_be_listed_with_scores_or_in_a_column(tensors):
    both = replace(tensors, answers=torch.tensor([[0, 1]] * 12), scores=torch.tensor([[0.3, 0.9]] * 12))
    assert both.labels()[0].tolist() == [[1, 0]] * 12
    assert replace(tensors, answers=torch.ones(12, 1, dtype=torch.int64)).labels()[0].tolist() == [[1]] * 12


def test_a_model_that_diverged_gives_no_probabilities(tensors):
    model = build_model(tensors, **SMALL | {"lr": 1e30, "keep": "last"})
    with pytest.raises(InputError, match="training diverged"):
        fit(model, tensors, tensors)
    with pytest.raises(InputError, match="row 0 of data is not finite"):
        predict(model, tensors)


def test_a_torch_device_and_the_callers_autocast_change_nothing(tensors):
    expected = predict(build_model(tensors, **SMALL), tensors)
    model = build_model(tensors, **SMALL | {"device": torch.device("cpu")})
    with torch.autocast("cpu"):
        torch.testing.assert_close(predict(model, tensors), expected, rtol=0, atol=0)
