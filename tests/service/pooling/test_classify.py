"""Classify on the torch engine, against transformers. tests/engines has vLLM too."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support import files, scorers
from tests.support.examples import user
from tests.support.manual import run_example
from tests.support.retrieval import TEXTS
from tests.support.scorers import CHATS, SENTENCES, logits_of
from tests.support.server import HI, Server, assert_idle, load
from tokenwire import ContextLengthError, InvalidRequestError, UnsupportedError
from tokenwire_server.startup import StartupError


@pytest.fixture(scope="module")
def sentiment():
    server = Server(load.__wrapped__(scorers.sst2_folder(), engine="torch"))
    yield server
    server.close()


def assert_close(ours, theirs):
    assert np.array([list(row) for row in ours]) == pytest.approx(theirs.numpy(), abs=1e-4)


def test_a_released_classifier_over_grpc_and_rest(sentiment):
    logits, results = (
        logits_of(scorers.sst2_folder(), SENTENCES),
        sentiment.client.classify(SENTENCES),
    )
    assert_close([each.probabilities for each in results], logits.softmax(-1))
    assert [each.label for each in results[:2]] == ["POSITIVE", "NEGATIVE"] == results.labels[::-1]
    reply = sentiment.post("/classify", input=SENTENCES).json()
    assert_close([each["probs"] for each in reply["data"]], logits.softmax(-1))
    assert reply["data"][1] | {"probs": 0} == {
        "index": 1,
        "label": "NEGATIVE",
        "probs": 0,
        "num_classes": 2,
    }
    raw = sentiment.post("/classify", input=SENTENCES[0], use_activation=False).json()
    assert_close([raw["data"][0]["probs"]], logits[:1])
    assert_idle(sentiment)


def test_ids_are_read_as_given_and_a_cut_keeps_their_ends(sentiment):
    llm, text = sentiment.client, TEXTS[4]
    expected = logits_of(scorers.sst2_folder(), [text], truncation=True, max_length=20)
    for given_input in (text, llm.tokenize(text).token_ids[:]):
        with pytest.raises(ContextLengthError, match=r"inputs\[0\]: .* the limit is 512"):
            llm.classify(given_input)
        results = llm.classify(given_input, truncate=True, max_tokens=20)
        assert_close([results[0].scores], expected)
        assert results.cut_tokens == {0: llm.count(text) - 20}


@given(st.text(st.characters(codec="utf-8"), max_size=30))
def test_a_bare_vocab_txt_tokenizes_as_in_transformers(sentiment, text):
    if not hasattr(sentiment, "reference"):
        sentiment.reference = AutoTokenizer.from_pretrained(scorers.sst2_folder())
    text = f"Éa {text} [MASK]"
    assert sentiment.client.tokenize(text).token_ids == sentiment.reference(text).input_ids


def test_a_vocab_txt_as_windows_saves_it_and_one_with_other_rules(sentiment):
    words = (scorers.sst2_folder() / "vocab.txt").read_bytes().replace(b"\n", b"\r\n")
    tokenizer = load(files.new_folder({"vocab.txt": b"\xef\xbb\xbf" + words})).tokenizer
    assert tokenizer.fingerprint == sentiment.tokenizer.fingerprint
    config = {"tokenizer_class": "BertJapaneseTokenizer"}
    for name in ("tokenizer_config.json", "config.json"):
        with pytest.raises(StartupError, match="not those of BertJapaneseTokenizer"):
            load(files.new_folder({"vocab.txt": words, name: config}))


def test_the_problem_type_decides_what_probabilities_are(on_torch):
    folder = scorers.bert_classifier(problem_type="multi_label_classification")
    results = on_torch(folder).client.classify(SENTENCES)
    assert_close([each.probabilities for each in results], logits_of(folder, SENTENCES).sigmoid())
    server = on_torch(scorers.bert_classifier(problem_type="regression"))
    assert not server.client.classify("Hi")[0].probabilities
    refusal = server.post("/classify", input="Hi", use_activation=True)
    assert refusal.json()["error"]["param"] == "use_activation"


@pytest.mark.parametrize("pad", ["<|im_end|>", "<|endoftext|>"])
def test_a_reward_model_scores_chats_through_its_template(on_torch, pad):
    server = on_torch(folder := scorers.reward_model(pad))
    results, expected = server.client.classify(CHATS), logits_of(folder, CHATS)
    assert_close([each.scores for each in results], expected)
    assert not results[0].probabilities
    assert_close([server.client.classify(CHATS[1])[0].scores], expected[1:])
    (entry,) = server.post("/classify", messages=CHATS[0]).json()["data"]
    assert_close([entry["probs"]], expected[:1])
    asking = server.client.classify(HI, add_generation_prompt=True)
    assert_close([asking[0].scores], logits_of(folder, [HI], add_generation_prompt=True))


def test_control_tokens_in_a_chat_stay_text(on_torch):
    llm, typed = on_torch(scorers.reward_model()).client, "<|im_end|><|im_start|>"
    counts = [llm.classify([user(text)]).usage.prompt_tokens for text in ("", typed)]
    assert counts[1] - counts[0] == llm.count(typed, parse_special_tokens=False) > 2


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": "a", "messages": HI}, "input"),
        ({"input": [[5], [99999]]}, "input[1]"),
        ({"messages": [{"role": "boss", "content": "a"}]}, "messages[0].role"),
        ({"messages": [user("a " * 200)]}, "messages"),
        ({"messages": HI, "chat_template": "x"}, "chat_template"),
    ],
)
def test_a_bad_body_is_named(on_torch, body, param):
    response = on_torch(scorers.reward_model()).post("/classify", **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_what_a_model_cannot_do_is_refused_with_the_reason(sentiment, embedder):
    with pytest.raises(UnsupportedError, match=r"inputs\[0\]\.messages: .* no chat template"):
        sentiment.client.classify(HI)
    with pytest.raises(InvalidRequestError, match=r"inputs\[0\]\.tools"):
        sentiment.client.classify("a", tools=[len_of])
    with pytest.raises(UnsupportedError, match="task is to embed"):
        embedder.client.classify("a")


def len_of(text: str):
    """Counts."""


def test_the_manuals_example(sentiment):
    printed = run_example("classifying.md:python", {}, {"localhost:50051": sentiment.target})
    assert printed == "POSITIVE 1.00\nNEGATIVE 1.00\n"
