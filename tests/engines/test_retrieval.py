"""Real models that embed and rerank, with no flags, against sentence-transformers."""

import json

import numpy as np
import pytest

from harness.processes import MINILM, SMOLLM2, wait_for
from tests.support.commands import real_server, scripted_server
from tests.support.manual import run_example
from tests.support.programs import grpcurl
from tests.support.retrieval import E5, MARCO, QUERY, TEXTS, recorded
from tests.support.server import HI
from tokenwire import Client, ContextLengthError, DeadlineExceededError, UnsupportedError


@pytest.fixture(scope="module")
def served(engine):
    with real_server(engine, MINILM) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(engine):
    with real_server(engine, MARCO) as server:
        yield server


def distance(llm, name):
    return abs(np.array(llm.embed(TEXTS, truncate=True)) - recorded(name)).max()


def test_e5s_vectors_are_the_librarys(engine):
    with real_server(engine, E5) as server, Client(server.target) as llm:
        assert distance(llm, E5) < 1e-4


def test_minilms_vectors_are_the_librarys(llm):
    assert distance(llm, MINILM) < 1e-4


def test_the_checkpoints_settings_are_reported(served, llm):
    model = llm.get_model()
    pooling = model.pooling
    assert (model.task, model.context_length) == ("embed", 256)
    assert (pooling.mode, pooling.normalized, pooling.dimensions) == ("mean", True, 384)
    assert (
        "Task: embed (mean pooling, 384 dimensions, normalized, up to 256 tokens)" in served.output
    )
    with pytest.raises(UnsupportedError, match="task is to embed"):
        llm.chat(HI)


@pytest.mark.programs
def test_grpcurl_gets_a_vector(served):
    request = json.dumps({"inputs": [{"text": TEXTS[0]}]})
    (reply,) = grpcurl(served.target, "tokenwire.v1.EmbeddingService/Embed", request)
    assert reply["embeddings"][0]["values"] == pytest.approx(recorded(MINILM)[0], abs=1e-4)


def test_a_caller_that_leaves_frees_the_engine(served, llm):
    with pytest.raises(DeadlineExceededError):
        llm.embed([TEXTS[3]] * 1000, timeout=1.5)
    gauges = ("tokenwire_engine_jobs", "tokenwire_sequences")
    wait_for(lambda: not any(map(served.metric, gauges)), "the jobs to end", seconds=5)
    assert distance(llm, MINILM) < 1e-4


def test_scores_are_the_librarys(reranker):
    with Client(reranker.target) as llm:
        reply = llm.rerank(QUERY, TEXTS, truncate=True)
        with pytest.raises(ContextLengthError, match=r"documents\[4\]: .* 790 tokens, .* 512"):
            llm.rerank(QUERY, TEXTS)
    expected = recorded(MARCO)
    assert [result.index for result in reply] == np.argsort(expected)[::-1].tolist()
    assert [result.score for result in reply] == pytest.approx(sorted(expected)[::-1], abs=1e-3)
    assert reply.cut_tokens == {4: 790 - 512}


def test_the_manuals_example(engine, served, reranker):
    # A third vLLM would only take memory, so the answer is scripted there.
    chat = real_server(engine, SMOLLM2) if engine == "torch" else scripted_server(pace=0)
    with chat:
        targets = {
            f"localhost:5005{n}": server.target
            for n, server in enumerate((chat, served, reranker), 1)
        }
        printed = run_example("retrieval.md:python", {}, targets)
    source, _, answer = printed.partition("\n")
    assert source == "Source: The ferry to Skomer leaves at 10:00."
    assert ("10" if engine == "torch" else "1") in answer
