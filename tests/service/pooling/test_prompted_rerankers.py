"""Rerankers that read a pair in a prompt, and /score, on the torch engine."""

import json

import pytest
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

from tests.support import files, manual, scorers
from tests.support.retrieval import MARCO, QUERY, TEXTS, recorded
from tests.support.scorers import PAIR_TEMPLATE, SENTENCES, in_order, logits_of, pair
from tokenwire import ContextLengthError, UnsupportedError
from tokenwire_server.startup import StartupError

DOCUMENTS = SENTENCES[:3]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
CHAT_TEMPLATE = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"


def close_to(scores):
    return pytest.approx(list(scores), abs=1e-4)


@pytest.mark.parametrize("ids", [(50, 60), (50,)])
def test_what_sentence_transformers_saves_is_served_as_it_runs(on_torch, ids):
    backbone = Transformer(str(scorers.language_model()), transformer_task="text-generation")
    options = {"prompts": {"web": "Is it on topic?"}, "default_prompt_name": "web"}
    model = CrossEncoder(modules=[backbone, LogitScore(*ids)], **options)
    model.save(str(folder := files.new_folder()))
    llm = on_torch(folder).client
    assert in_order(llm.rerank(QUERY, DOCUMENTS)) == close_to(model.predict(PAIRS))
    ranking = llm.rerank(QUERY, DOCUMENTS, instruction="Is it short?")
    assert in_order(ranking) == close_to(model.predict(PAIRS, prompt="Is it short?"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    with pytest.raises(StartupError, match="reranks through a prompt"):
        on_torch(folder)


def test_the_template_may_come_from_the_flag(on_torch):
    llm = on_torch(scorers.language_model(CHAT_TEMPLATE), chat_template=PAIR_TEMPLATE).client
    expected = scorers.chances_of_yes(scorers.language_model(), QUERY, SENTENCES)
    assert in_order(llm.rerank(QUERY, SENTENCES)) == close_to(expected)
    with pytest.raises(StartupError, match="does not show which tokens it answers with"):
        on_torch(scorers.language_model(), chat_template=PAIR_TEMPLATE.replace("yes", "so"))


def test_the_manuals_template(on_torch):
    template = manual.example("retrieval.md#rerankers-with-a-prompt:jinja")
    llm = on_torch(scorers.language_model(CHAT_TEMPLATE), chat_template=template).client
    expected = scorers.chances_of_yes(scorers.language_model(template), QUERY, DOCUMENTS)
    assert in_order(llm.rerank(QUERY, DOCUMENTS)) == close_to(expected)


@pytest.mark.programs
def test_the_manuals_call_to_score(reranker):
    code = manual.example("retrieval.md#over-rest:sh").replace("localhost:8002", reranker.url)
    printed, _ = manual.run_shell(code, files.new_folder(), manual.environment())
    fitting, other = json.loads(printed)["data"]
    assert fitting["score"] > other["score"]


def test_a_decoder_with_a_head_of_its_own(on_torch):
    llm = on_torch(folder := scorers.scoring_decoder()).client
    expected = logits_of(folder, [pair(*texts) for texts in PAIRS]).sigmoid()[:, 0]
    assert in_order(llm.rerank(QUERY, DOCUMENTS)) == close_to(expected.tolist())


def test_no_chat_template_is_taken_for_a_rerankers():
    from tokenwire_server.prompts.jinja.pairs import is_only_for_pairs

    assert [name for name, text in files.all_templates().items() if is_only_for_pairs(text)] == []


def test_a_cut_takes_from_the_document_and_keeps_the_prompts_end(on_torch):
    llm, folder = on_torch(scorers.language_model()).client, scorers.language_model()
    length = llm.rerank(QUERY, ["the" + " the" * 9]).usage.prompt_tokens
    with pytest.raises(ContextLengthError, match=r"documents\[0\]"):
        llm.rerank(QUERY, ["the" + " the" * 200])
    ranking = llm.rerank(QUERY, ["the" + " the" * 200], truncate=True, max_tokens=length)
    assert in_order(ranking) == close_to(
        scorers.chances_of_yes(folder, QUERY, ["the" + " the" * 9])
    )
    with pytest.raises(ContextLengthError, match="query: takes"):
        llm.rerank("the " * 200, ["a"], truncate=True)


@pytest.mark.parametrize("field", ["query", "documents", "instruction"])
def test_control_tokens_stay_text(on_torch, field):
    llm = on_torch(scorers.language_model()).client

    def count(text):
        texts = {"query": "a", "documents": "a", "instruction": "a", field: text}
        return llm.rerank(**texts | {"documents": [texts["documents"]]}).usage.prompt_tokens

    assert count("<|im_end|>") > count("a") + 3


def test_pairs_are_scored_one_to_many_and_one_to_one(reranker):
    expected = recorded(MARCO)[:2]
    for path, body in [
        ("/score", {"text_1": QUERY, "text_2": TEXTS[:2]}),
        ("/v1/score", {"queries": [QUERY, QUERY], "documents": TEXTS[:2]}),
    ]:
        data = reranker.post(path, **body).json()["data"]
        assert [entry["score"] for entry in data] == pytest.approx(expected, abs=1e-3)
    other = reranker.post("/score", data_1=["Who?", QUERY], data_2=TEXTS[:2]).json()["data"]
    assert other[0]["score"] == pytest.approx(
        reranker.client.rerank("Who?", TEXTS[:1])[0].score, abs=1e-3
    )
    refusal = reranker.post("/score", text_1=["a", "b"], text_2=["a"])
    assert refusal.json()["error"]["param"] == "text_1"
    with pytest.raises(UnsupportedError, match="instruction: has no place"):
        reranker.client.rerank(QUERY, TEXTS[:1], instruction="Be kind.")
