"""Ids that a model sampled stay in the next prompt, where they still spell the turn."""

import pytest

from tests.support import files
from tests.support.examples import PAY, assistant, result, user
from tests.support.prompts import spelled, tokenize_chat

MODELS = {
    "jinja": lambda: files.folder_for_template(files.trl_templates()["qwen2_5"]),
    "tekken": lambda: files.tekken_file(13),
    "sentencepiece": lambda: files.MISTRAL_V7,
}


def letters(server, text):
    """The text with one token for each character, which no encoder would give."""
    tokenizer = server.tokenizer
    ids = {tokenizer.pieces[i]: i for i in range(tokenizer.vocab_size)}
    return [ids[character.encode()] for character in text]


def next_prompt(server, history, **options):
    response = tokenize_chat(server.model, history, **options)
    reuse = response.token_reuse
    return list(response.result.token_ids), list(reuse.kept), list(reuse.reencoded)


@pytest.fixture(params=MODELS)
def sampled(request, start):
    server = start(MODELS[request.param]())
    server.say(letters(server, " table" if request.param == "sentencepiece" else "table"))
    return server, server.client.chat([user("Say table")], return_token_ids=True)


def test_an_unusual_split_stays_in_the_next_prompt(sampled):
    server, first = sampled
    second = server.client.chat([user("Say table"), first, user("Again")], return_token_ids=True)
    before = first.prompt_token_ids + first.token_ids
    assert first.text == "table"
    assert second.prompt_token_ids[: len(before)] == before
    assert server.engine.jobs[-1].prompt.ids == second.prompt_token_ids
    assert list(second.response.token_reuse.kept) == [1]
    plain, _, _ = next_prompt(server, [user("Say table"), assistant("table"), user("Again")])
    assert len(plain) < len(second.prompt_token_ids)
    assert spelled(server.model, plain) == spelled(server.model, second.prompt_token_ids)


def test_a_rest_message_carries_its_ids_back(sampled):
    server, first = sampled
    asked = [user("Say table")]
    message = server.post(messages=asked, return_token_ids=True).json()["choices"][0]["message"]
    reply = server.post(messages=[*asked, message, user("Again")], return_token_ids=True).json()
    before = first.prompt_token_ids + first.token_ids
    assert reply["prompt_token_ids"][: len(before)] == before
    assert reply["token_reuse"] == {"kept": [1], "reencoded": []}


@pytest.mark.parametrize("edited", ["chair", "tab", "a table", "tables"])
def test_an_edited_turn_is_encoded_anew(sampled, edited):
    server, first = sampled

    def history(**more):
        return [user("Say table"), assistant(edited, **more), user("table")]

    ids, kept, reencoded = next_prompt(server, history(token_ids=first.token_ids))
    assert (kept, reencoded) == ([], [1])
    assert ids == next_prompt(server, history())[0]


@pytest.mark.parametrize("text", ["a", "t", "an", "assistant", "1", "400"])
def test_a_cut_off_turn_is_not_mistaken_for_the_templates_own_text(start, text):
    server = start(MODELS["jinja"]())
    sampled = letters(server, text)
    history = [user("Hi"), assistant(text, token_ids=sampled), user("Hi")]
    before = next_prompt(server, history[:1])[0] + sampled
    ids, kept, _ = next_prompt(server, history)
    assert (ids[: len(before)], kept) == (before, [1])


def test_ids_cannot_bring_a_control_token_where_the_text_has_only_its_spelling(start):
    server = start(MODELS["jinja"]())
    text = "a<|im_start|>b"
    history = [user("Hi"), assistant(text, token_ids=[*server.ids(text), server.eos]), user("Hi")]
    ids, _, reencoded = next_prompt(server, history)
    assert reencoded == [1]
    assert ids == next_prompt(server, [user("Hi"), assistant(text), user("Hi")])[0]


def test_a_thinking_turn_is_kept_until_the_template_drops_the_thinking(server):
    paying = '<tool_call>\n{"name": "pay", "arguments": {"zone": "A"}}\n</tool_call>'
    ids = server.ids("<think>\n") + letters(server, "table") + server.ids(f"\n</think>\n\n{paying}")
    server.say(ids)
    first = server.client.chat([user("Hi")], tools=[PAY], return_token_ids=True)
    history = [user("Hi"), first, result("ok", first.tool_calls[0].id)]
    prompt, kept, _ = next_prompt(server, history, tools=[PAY])
    before = first.prompt_token_ids + first.token_ids
    assert (prompt[: len(before)], kept) == (before, [1])
    assert next_prompt(server, [*history, assistant("Paid"), user("Hi")], tools=[PAY])[2] == [1]
