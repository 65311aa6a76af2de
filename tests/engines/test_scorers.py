"""Classifiers, reward models and prompted rerankers, with no flags, against transformers."""

import numpy as np
import pytest

from tests.support import scorers
from tests.support.commands import real_server
from tests.support.retrieval import QUERY
from tests.support.scorers import CHATS, SENTENCES, logits_of
from tokenwire import Client


def test_a_bert_classifiers_probabilities(engine):
    folder = scorers.bert_classifier()
    with real_server(engine, folder) as server, Client(server.target) as llm:
        results = llm.classify(SENTENCES)
    expected = logits_of(folder, SENTENCES).softmax(-1).numpy()
    assert np.array([each.probabilities for each in results]) == pytest.approx(expected, abs=1e-3)
    assert [each.label for each in results] == [results.labels[n] for n in expected.argmax(1)]


def test_a_reward_models_scores(engine):
    folder = scorers.reward_model()
    with real_server(engine, folder) as server, Client(server.target) as llm:
        results = llm.classify(CHATS)
    expected = logits_of(folder, CHATS).numpy()
    assert np.array([each.scores for each in results]) == pytest.approx(expected, abs=1e-3)


def test_a_language_model_reranks_by_its_answers(engine):
    folder = scorers.language_model()
    with real_server(engine, folder) as server, Client(server.target) as llm:
        ranking = llm.rerank(QUERY, SENTENCES)
    expected = scorers.chances_of_yes(folder, QUERY, SENTENCES)
    assert scorers.in_order(ranking) == pytest.approx(expected, abs=1e-3)
