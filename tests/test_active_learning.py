"""Active learning: information gain, greedy selection, and the features that they use."""

from itertools import combinations

import pytest
import torch
from helpers import FP32

from pipeline.annotation.active_learning import HeadPosterior, ResponseFeatures, select_most_informative
from pipeline.models.classifier import SequenceClassifier, build_scoring_encoder, load_trained_classifier


def test_information_gain_equals_change_in_log_determinant():
    torch.manual_seed(0)
    labeled = ResponseFeatures(torch.randn(3), torch.randn(3, 5))
    candidate = ResponseFeatures(torch.randn(3), torch.randn(3, 5))
    posterior = HeadPosterior([labeled])
    precision = posterior.covariance.inverse()

    def compute_fisher_information(responses, first, second):
        probability = (responses.scores[first] - responses.scores[second]).sigmoid()
        features = (responses.features - labeled.features.mean(0)) / labeled.features.std(0)
        difference = features[first] / features[first].norm() - features[second] / features[second].norm()
        return probability * (1 - probability) * torch.outer(difference, difference)

    posterior.add_pairs(labeled)
    precision += sum(compute_fisher_information(labeled, *pair) for pair in combinations(range(3), 2))
    expected = ((precision + compute_fisher_information(candidate, 0, 2)).logdet() - precision.logdet()) / 2
    assert posterior.compute_information_gains(candidate)[0, 2].item() == pytest.approx(expected.item(), rel=1e-4)


def test_selection_prefers_uncertain_and_novel_pairs():
    def build_pair(axis, margin):
        direction = torch.eye(4)[axis]
        return ResponseFeatures(torch.tensor([0.0, margin]), torch.stack([-direction, direction]))

    pairs = [build_pair(0, 0.0), build_pair(0, 0.1), build_pair(1, 0.5), build_pair(2, 6.0), build_pair(3, 0.0)]
    posterior = HeadPosterior(pairs)
    for _ in range(20):
        posterior.add_pairs(build_pair(3, 0.0))
    selected = select_most_informative(posterior, [(pair, [(0, 1)]) for pair in pairs], 2)
    assert [index for index, _ in selected] == [0, 2]


def assert_features_are_head_input(path, head_name):
    model = load_trained_classifier(path)
    encoder = build_scoring_encoder(path, "chat")
    classifier = SequenceClassifier(lambda: (model, ()), encoder, FP32)
    outputs = torch.stack(classifier.compute_features(encoder("how", ["good", "bad and dull"], 40)))
    torch.testing.assert_close(getattr(model, head_name)(outputs[:, 1:])[:, 0], outputs[:, 0])


def test_decoder_features_are_head_input(trained):
    assert_features_are_head_input(trained["reward"]["model"], "score")


def test_encoder_features_are_head_input(models):
    assert_features_are_head_input(models["scalar"], "classifier")
