"""Scoring one answer at a time."""

from fastvqa.data.columns import Column
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.scoring import score_answers
from fastvqa.data.vocabulary import Vocabulary


def score_answer(prediction, question):
    accuracy, is_correct = score_answers(Column.of([prediction]), Questions.of([question]))
    return accuracy.item(), is_correct.item()


def vqa_accuracy(prediction, references, official):
    return score_answer(prediction, Question(0, "", "", tuple(references), official=official))


def soft_targets(references, official, alternatives, vocabulary):
    """The training target of each answer of `vocabulary` that is among the references."""
    questions = Questions.of([Question(0, "", "", tuple(references), alternatives=alternatives)])
    classes, scores = Vocabulary([], list(vocabulary), [], [], official).targets(questions)
    return {vocabulary[number]: round(score, 6) for number, score in zip(classes[0], scores[0].tolist(), strict=True)}
