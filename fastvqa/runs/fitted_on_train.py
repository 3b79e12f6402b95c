"""Fits the two parts of a model that come from its training questions once its weights are final.

- The out-of-distribution detector tells whether a new image, wording or premise is like those of training.
- The retrieval head recalls the answers of training questions that are like a new one, in both image and wording.

Both are fitted in this process alone. A group is a set of related images, whose questions are always kept together.
"""

import torch
from torch import Tensor

from fastvqa.data.groups import split_by_group
from fastvqa.data.questions import Questions
from fastvqa.data.sampling import sample_groups
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.device import reseed
from fastvqa.methods.model import VQAModel
from fastvqa.models.image_vectors import image_vectors
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector
from fastvqa.reliability.retrieval import RetrievalHead
from fastvqa.reliability.supported import SupportedQuestions
from fastvqa.runs.inference import EncodedBatch, collator_for, distances_from_training, map_batches

_MAX_SUMMARISED = 8192  # questions whose images make the detector's summary
_MAX_SUMMARISED_FROM_PIXELS = 1024  # the same for a backbone that reads pixels, which is far slower
_HELD_OUT_FRACTION = 0.2  # of the groups, which set the detector's limits
_MIN_HELD_OUT_FOR_PREMISE = 80  # questions; fewer cannot show how low the score of a true premise may be
_MAX_FOR_KEY_AXES = 16_384  # questions from which the retrieval head takes the axes of its keys


def build_ood_detector(
    model: VQAModel, vocabulary: Vocabulary, train: Questions, store: FeatureStore | None
) -> OutOfDistributionDetector:
    """Fit an out-of-distribution detector to the training questions.

    Most groups make its summary of the data. The rest show how far from that summary an in-distribution input may lie.
    """
    held_out, summarised = split_by_group(train, _HELD_OUT_FRACTION, "familiarity")  # the word seeds the split
    if not summarised:  # there are too few groups to divide
        summarised = held_out
    max_questions = _MAX_SUMMARISED_FROM_PIXELS if model.backbone.reads_pixels else _MAX_SUMMARISED
    min_groups = model.settings.min_word_groups
    sample = sample_groups(summarised, max_questions)
    held_out = sample_groups(held_out, max_questions // 4)

    collator = collator_for(model, vocabulary, sample, store)
    (vectors,) = map_batches(model, collator, lambda batch: [image_vectors(batch.inputs, batch.features)], shared=False)
    reseed(model.settings.seed, model.device)
    detector = OutOfDistributionDetector.of(vectors.unique(dim=0), summarised, min_groups)
    if store and len(held_out) >= _MIN_HELD_OUT_FOR_PREMISE and len(sample.text.distinct()) > 1:
        detector.fit_premise(vectors, sample)
    detector.supported = SupportedQuestions.of(train, min_groups, model.backbone.sentence_vectors)
    detector.to(model.device)

    collator = collator_for(model, vocabulary, held_out, store)
    measure = distances_from_training(detector, model, vocabulary, held_out)
    (distances,) = map_batches(model, collator, lambda batch: [measure(batch).distances], shared=False)
    group_count = len(held_out.group_names.distinct())
    detector.set_training_limits(distances.to(model.device), group_count, train, min_groups)
    return detector


def build_retrieval_head(
    model: VQAModel, vocabulary: Vocabulary, train: Questions, store: FeatureStore
) -> RetrievalHead | None:
    """Fit a retrieval head to all the training questions.

    A question's key is a short projection of its question vector and its image vector. A sample of the questions
    decides that projection, so that only the keys of the others need be held in memory.

    Returns:
        None if no question is usable, or if training diverged, which calibration goes on to report.
    """
    sample, rest = split_by_group(train, min(1, _MAX_FOR_KEY_AXES / len(train)), "sample")
    collator = collator_for(model, vocabulary, sample, store)
    question_inputs, image_inputs = map_batches(
        model, collator, lambda batch: batch.features, shared=False, encode=model.retrieval_inputs
    )
    if not (question_inputs.isfinite().all() and image_inputs.isfinite().all()):
        return None
    reseed(model.settings.seed, model.device)
    shuffled = torch.randperm(len(sample))
    head = RetrievalHead.unfitted(question_inputs[shuffled], image_inputs[shuffled])
    keys = head.key(question_inputs, image_inputs)
    best_answers = collator.target[:, 0]  # negative where the vocabulary has none of a question's answers
    question_types = vocabulary.type_indices(sample)
    head.to(model.device)

    def keys_of(batch: EncodedBatch) -> list[Tensor]:
        return [head.key(*batch.features)]

    if rest:
        collator = collator_for(model, vocabulary, rest, store)
        (other_keys,) = map_batches(model, collator, keys_of, shared=False, encode=model.retrieval_inputs)
        keys = torch.cat([keys, other_keys])
        best_answers = torch.cat([best_answers, collator.target[:, 0]])
        question_types = torch.cat([question_types, vocabulary.type_indices(rest)])

    is_usable = (best_answers >= 0) & keys.isfinite().all(1)
    if not is_usable.any():
        return None
    strength = _answer_strengths(model)[question_types[is_usable], best_answers[is_usable]]
    head.fit(keys[is_usable], best_answers[is_usable], strength)
    return head


def _answer_strengths(model: VQAModel) -> Tensor:
    """Return the score [question types, answers] that the retrieval head learns to give a right answer.

    It is 1, unless the method unlearns the answers' prior. Where the head recalls nothing, its scores are that prior,
    which it would so bring back. An answer then gets 1 − prior², which lowers only those that dominate their type.
    """
    counts = model.counts.cpu()
    if not model.members[0].method.removes_prior:
        return torch.ones_like(counts)
    prior = counts / counts.sum(1, keepdim=True).clamp_min(1)
    return 1 - prior.square()
