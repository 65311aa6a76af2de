"""Embed and Rerank through the client and the SDKs, on the torch engine."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import cohere
import numpy as np
import openai
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from langchain_openai import OpenAIEmbeddings

from harness.processes import MINILM, Tokenwire, wait_for
from tests.support import files
from tests.support.apis import ignored
from tests.support.commands import tokenwire
from tests.support.examples import texts
from tests.support.retrieval import MARCO, QUERY, TEXTS, folder_of, recorded
from tests.support.server import HI, run
from tokenwire import (
    AsyncClient,
    AuthenticationError,
    Client,
    ContextLengthError,
    OverloadedError,
    UnavailableError,
    UnsupportedError,
    _batches,
)
from tokenwire.v1.embedding_pb2 import RerankRequest
from tokenwire_server.service.pooling.rerank import RerankPlan

SHORT, VECTORS, SCORES = TEXTS[:4], np.array(recorded(MINILM)), recorded(MARCO)
RANKING = np.argsort(SCORES[:4])[::-1].tolist()


def assert_recorded(vectors):
    assert np.array(vectors) == pytest.approx(VECTORS[: len(vectors)], abs=1e-4)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_openais_sdk(embedder, encoding):
    sdk = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none")
    reply = sdk.embeddings.create(model="test", input=SHORT, encoding_format=encoding)
    assert_recorded([own.embedding for own in reply.data])
    assert reply.usage.prompt_tokens == sum(map(embedder.client.count, SHORT))


def test_base64_is_little_endian_float32(embedder):
    reply = embedder.post("/v1/embeddings", input=TEXTS[0], encoding_format="base64", user="me")
    assert_recorded([np.frombuffer(base64.b64decode(reply.json()["data"][0]["embedding"]), "<f4")])
    assert ignored(reply) == {"user"}


def test_langchain_is_told_what_to_set_and_then_works(embedder):
    options = {"model": "test", "base_url": f"{embedder.url}/v1", "api_key": "none"}
    # OpenAI's vocabulary would be a download. These ids are foreign too, and all within range.
    foreign = files.small_tokenizer()
    with patch("tiktoken.encoding_for_model") as encoding:
        encoding().encode_ordinary = encoding().encode = lambda text, **_: foreign.encode(text).ids
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(**options).embed_documents(SHORT[:1])
    assert_recorded(
        OpenAIEmbeddings(check_embedding_ctx_length=False, **options).embed_documents(SHORT)
    )


def test_the_models_own_ids_give_the_texts_vector(embedder):
    llm = embedder.client
    ids = [own.token_ids[:] for own in llm.tokenize_batch(TEXTS)]
    assert_recorded(llm.embed(ids, truncate=True))
    assert_recorded(llm.embed(ids[0][1:-1], add_special_tokens=True))
    assert llm.embed(ids[0][1:-1], add_special_tokens=False).usage.prompt_tokens == len(ids[0]) - 2


def test_coheres_sdk_and_vllms_route(reranker):
    options = {"model": "test", "query": QUERY, "top_n": 3}
    old, new = (kind("none", base_url=reranker.url) for kind in (cohere.Client, cohere.ClientV2))
    first = old.rerank(documents=[{"text": own} for own in SHORT], return_documents=True, **options)
    for reply in (first, new.rerank(documents=SHORT, **options)):
        assert [own.index for own in reply.results] == RANKING[:3]
        assert reply.results[0].relevance_score == pytest.approx(SCORES[0], abs=1e-3)
    assert first.results[0].document.text == TEXTS[0]
    reply = reranker.post("/rerank", query=QUERY, documents=SHORT, top_n=0, return_documents=False)
    assert [sorted(own) for own in reply.json()["results"]] == [["index", "relevance_score"]] * 4


def test_a_cut_is_reported_and_an_unasked_one_is_refused(embedder, reranker):
    with pytest.raises(ContextLengthError, match=r"inputs\[4\]: .* 782 tokens, .* 256") as error:
        embedder.client.embed(TEXTS)
    assert error.value.numbers == {"prompt_tokens": 782, "context_length": 256}
    assert embedder.client.embed(TEXTS, truncate=True).cut_tokens == {4: 782 - 256}
    data = embedder.post("/v1/embeddings", input=TEXTS, truncate_prompt_tokens=200).json()["data"]
    assert [own.get("cut_tokens") for own in data] == [None] * 4 + [782 - 200]
    reply = reranker.post(
        "/v2/rerank", query=QUERY, documents=TEXTS, max_tokens_per_doc=150, top_n=1
    )
    assert reply.json()["cut_tokens"] == {"3": 160 - 150, "4": 780 - 150}


@pytest.mark.parametrize("limit", ["_MAX_ITEMS", "_MAX_BYTES"])
def test_a_long_list_goes_in_batches_and_keeps_its_order(embedder, reranker, limit):
    async def asynchronously():
        async with AsyncClient(embedder.target) as one, AsyncClient(reranker.target) as other:
            return await one.embed(SHORT), await other.rerank(QUERY, SHORT[::-1], top_n=3)

    whole = embedder.client.embed(SHORT).usage
    before = embedder.metric("tokenwire_calls_total", method="Embed")
    with patch.object(_batches, limit, 2):
        vectors, ranking = run(asynchronously())
        assert embedder.metric("tokenwire_calls_total", method="Embed") - before > 1
        assert reranker.client.rerank(QUERY, TEXTS, truncate=True).cut_tokens.keys() == {4}
        with pytest.raises(ContextLengthError, match=r"inputs\[4\]"):
            embedder.client.embed(TEXTS)
    assert_recorded(vectors)
    assert (vectors.usage, [3 - own.index for own in ranking]) == (whole, RANKING[:3])
    assert embedder.client.embed([]) == reranker.client.rerank(QUERY, []) == []


@given(texts.filter(bool), texts, st.sampled_from(["", "[SEP]", "[CLS] [MASK]"]))
def test_a_pair_has_the_tokenizers_ids_and_no_typed_marker(reranker, query, document, typed):
    reference = tokenizers.Tokenizer.from_file(str(folder_of(MARCO) / "tokenizer.json"))
    reference.encode_special_tokens = True
    expected = reference.encode(query + typed, typed + document)
    plan = RerankPlan(
        reranker.model, RerankRequest(query=query + typed, documents=[typed + document])
    )
    plan.prepare()
    assert (plan.jobs[0].ids, plan.jobs[0].second_type_from) == (
        expected.ids,
        expected.type_ids.index(1),
    )


@pytest.mark.parametrize("limit", [5, 12, 13])
def test_the_longer_text_of_a_pair_is_cut_first(reranker, limit):
    reference = tokenizers.Tokenizer.from_file(str(folder_of(MARCO) / "tokenizer.json"))
    reference.enable_truncation(limit, strategy="longest_first")
    letters = " ".join("abcdefghijklmn")
    documents = [letters[: 2 * count].upper() for count in range(15)]
    for query in documents[1:]:
        request = RerankRequest(query=query, documents=documents, truncate=True, max_tokens=limit)
        (plan := RerankPlan(reranker.model, request)).prepare()
        cut = plan.response([np.zeros(1)] * len(documents)).cut_tokens
        for index, (job, document) in enumerate(zip(plan.jobs, documents, strict=True)):
            expected = reference.encode(query, document)
            assert (job.ids, job.second_type_from) == (expected.ids, expected.type_ids.index(1))
            assert cut.get(index, 0) == len(f"{query} {document}".split()) + 3 - len(job.ids)


def test_a_long_query_still_tells_documents_apart(reranker):
    from sentence_transformers import CrossEncoder

    query, opening = "What is the capital of Portugal? " * 80, "The tide is out today. " * 7
    documents = [f"{opening}Lisbon is the capital of Portugal.", f"{opening}Bread needs yeast."]
    expected = CrossEncoder(str(folder_of(MARCO))).predict([(query, text) for text in documents])
    ranking = reranker.client.rerank(query, documents, truncate=True)
    scores = [result.score for result in sorted(ranking, key=lambda result: result.index)]
    assert scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "empty"),
        ({"input": ["a", 7]}, "input[1]", "must be"),
        ({"input": [[101, 102], []]}, "input[1]", "at least one id"),
        ({"input": [101, 30522, 102]}, "input", "30522 is not a token id"),
        ({"input": ["a"] * 4097}, "input", "4096"),
        ({"dimensions": 100}, "dimensions", "must be 384"),
        ({"input_type": "query"}, "input_type", "names none"),
        ({"encoding_format": "int8"}, "encoding_format", "base64"),
        ({"truncate_prompt_tokens": 257}, "truncate_prompt_tokens", "256"),
        ({"truncate_prompt_tokens": 2}, "input", "limit is 2"),
        ({"use_activation": False}, "use_activation", "not supported"),
        ({"cache_salt": "a/b"}, "cache_salt", "slash"),
        ({"query": ""}, "query", "empty"),
        ({"query": "why " * 600}, "query", "603 tokens"),
        ({"query": "why not", "truncate_prompt_tokens": 4}, "query", "limit with a document is 4"),
        ({"query": "a", "documents": []}, "documents", "empty"),
        ({"query": "a", "documents": [{"title": "b"}]}, "documents[0].text", "required"),
        ({"query": "a", "top_n": -1}, "top_n", "from 1"),
        ({"query": "a", "max_tokens_per_doc": -1}, "max_tokens_per_doc", "from 1"),
        ({"query": "a", "rank_fields": ["title"]}, "rank_fields", "not supported"),
    ],
)
def test_a_bad_request_names_its_field(embedder, reranker, fields, field, cause):
    if "query" in fields:
        response = reranker.post("/v1/rerank", **{"documents": ["b"]} | fields)
    else:
        response = embedder.post("/v1/embeddings", **{"input": "a"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert cause in error["message"]


def test_each_task_refuses_the_others_by_name(server, embedder, reranker):
    for call, text in [
        (lambda: server.client.embed(["a"]), "embed is not .* task is to generate"),
        (lambda: embedder.client.rerank("a", ["b"]), "rerank is not .* task is to embed"),
        (lambda: reranker.client.chat(HI), "chat is not .* task is to rerank"),
        (lambda: reranker.client.complete("a"), "completions is not .* task is to rerank"),
    ]:
        with pytest.raises(UnsupportedError, match=text):
            call()


def test_keys_the_queue_and_a_drain_apply(guarded):
    with pytest.raises(AuthenticationError):
        guarded.client.embed(["a"])
    assert guarded.post("/v1/embeddings", input="a").status_code == 401
    service = guarded.service
    with Client(guarded.target, api_key="key", max_retries=0) as llm, ThreadPoolExecutor(1) as pool:
        assert_recorded(llm.embed(SHORT * 2)[:4])  # More inputs than the queue has places.
        assert service.metrics.tokens["prompt"] == 2 * sum(map(llm.count, SHORT))
        long = pool.submit(llm.embed, [TEXTS[3]] * 1000)
        wait_for(lambda: guarded.model.engine.active_jobs, "the engine to have jobs")
        with pytest.raises(OverloadedError):
            llm.embed(["a"])
        run(service.lifecycle.drain(0, 0))
        assert isinstance(long.exception(), UnavailableError)
    assert guarded.model.engine.active_jobs == 0


def test_a_batch_job_embeds(embedder, tmp_path):
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": TEXTS[0]}}
    (source := tmp_path / "in").write_text(json.dumps(line))
    tokenwire("batch", source, "-o", output := tmp_path / "out", "--target", embedder.target)
    assert_recorded([json.loads(output.read_text())["response"]["body"]["data"][0]["embedding"]])


def test_a_separate_gateway_forwards_both(embedder):
    with Tokenwire("gateway", "--target", embedder.target) as gateway:
        sdk = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none")
        model = sdk.models.list().data[0].id
        assert_recorded([sdk.embeddings.create(model=model, input=TEXTS[0]).data[0].embedding])
        with pytest.raises(cohere.BadRequestError, match="task is to embed"):
            cohere.ClientV2("none", base_url=gateway.url).rerank(
                model=model, query="a", documents=["b"]
            )
