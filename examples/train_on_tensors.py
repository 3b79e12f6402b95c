"""Train RMLVQA on tensors of your own, with no prepared data and no run folder. The task here is synthetic."""

import torch

from fastvqa.engine import TensorData, build_model, fit, predict

OBJECTS, COLOURS, WIDTH = 4, 6, 32
FIRST_NOUN = 3  # token 0 pads, 1 stands for unknown words, and 2 is "colour"
torch.manual_seed(0)
object_vectors = torch.randn(OBJECTS, WIDTH)
colour_vectors = torch.randn(COLOURS, WIDTH)


def make_data(questions: int) -> TensorData:
    """Each image has one region for each object, in a random colour. Each question asks for one object's colour."""
    colours = torch.randint(COLOURS, (questions, OBJECTS))
    asked = torch.randint(OBJECTS, (questions,))
    return TensorData(
        words=torch.stack([torch.full_like(asked, 2), FIRST_NOUN + asked], 1),  # [questions, 2]
        regions=object_vectors + colour_vectors[colours] + 0.3 * torch.randn(questions, OBJECTS, WIDTH),
        answers=colours[torch.arange(questions), asked],
    )


train, val, test = (make_data(questions) for questions in (2000, 300, 500))
model = build_model(train, vocabulary_size=FIRST_NOUN + OBJECTS, classes=COLOURS, method="rmlvqa", epochs=8, width=64)
summary = fit(model, train, val)
confidence, answers = predict(model, test).max(1)

accuracy = (answers == test.answers).float().mean()
print(f"kept epoch {summary['kept_epoch']}: test accuracy {accuracy:.1%}, mean confidence {confidence.mean():.1%}")
