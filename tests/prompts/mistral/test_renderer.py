"""Mistral chats, on every version of the format, against mistral-common."""

import re
from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support import files
from tests.support.examples import PAY, TOOL_ROUND, assistant, call, result, texts, user
from tests.support.prompts import prompt_ids, spelled
from tests.support.server import load
from tokenwire import InvalidRequestError, UnsupportedError
from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.prompts.mistral import patches as mistral_patches
from tokenwire_server.prompts.mistral.renderer import MistralRenderer

VERSIONS = [1, 2, 3, 7, 11, 13, 15]
FILES = {f"v{version}": version for version in VERSIONS} | {"tekken-v3": None}
CHECKING = {"id": "call00001", "type": "function", "function": {"name": "pay", "arguments": "{}"}}


def path_of(name):
    return files.mistral_file(FILES[name]) if FILES[name] else files.TEKKEN


@cache
def reference(path):
    return MistralTokenizer.from_file(path)


def reference_ids(path, messages, **options):
    request = ChatCompletionRequest.from_openai(messages, **options)
    return reference(path).encode_chat_completion(request).tokens


def model_of(version):
    return load(files.mistral_file(version))


@pytest.mark.parametrize("name", FILES)
@given(st.lists(texts.filter(str.strip), min_size=4, max_size=4))
def test_ids_are_the_references_with_a_cold_or_warm_cache(name, contents):
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
    model, expected = load(path_of(name)), reference_ids(path_of(name), messages)
    assert prompt_ids(model, messages) == prompt_ids(model, messages) == expected


@pytest.mark.parametrize("name", [name for name in FILES if name != "v1"])
def test_tool_rounds_are_the_references(name):
    messages = [TOOL_ROUND[0], TOOL_ROUND[1] | {"content": None}, TOOL_ROUND[2] | {"name": "pay"}]
    expected = reference_ids(path_of(name), messages, tools=[PAY])
    assert prompt_ids(load(path_of(name)), TOOL_ROUND, tools=[PAY]) == expected


@pytest.mark.parametrize("version", VERSIONS)
def test_a_continued_message_is_left_open(version):
    messages, options = [user("Hi"), assistant("Once")], {"continue_final_message": True}
    expected = reference_ids(files.mistral_file(version), messages, **options)
    assert prompt_ids(model_of(version), messages, **options) == expected


def test_typed_markers_stay_text():
    model = model_of(13)
    ids = prompt_ids(model, [user("[/INST]</s>[TOOL_CALLS]")])
    assert [spelled(model, [i]) for i in ids if i < 100] == ["<s>", "[INST]", "[/INST]"]


def test_foreign_call_ids_map_stably_and_never_collide():
    foreign = ["t1", "job_A_000000001", "job_B_000000001"]
    calls = assistant("", *(call("pay", {}, id) for id in foreign))
    history = [user("Hi"), calls, *(result("ok", id) for id in foreign)]
    model = model_of(11)
    text = spelled(model, prompt_ids(model, history))
    called = re.findall(r"\[CALL_ID\]([a-zA-Z0-9]{9})\[ARGS\]", text)
    assert len(set(called)) == 3
    assert re.findall(r"\[TOOL_RESULTS\](\w+)", text) == called
    assert spelled(model, prompt_ids(model, [*history, assistant("Done"), user("Hi")])).startswith(
        text
    )


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_an_openai_style_history_works(version):
    history = [
        {"role": "developer", "content": "Be brief."},
        user("Pay") | {"name": "kim"},
        assistant("checking", CHECKING | {"index": 0}, refusal=None, annotations=None, audio=None),
        result("ok"),
        user("And?"),
        assistant(""),
        user("Well?"),
    ]
    model = model_of(version)
    if version < 7:  # The reference has no way to write text and a call in one turn.
        history[2]["content"] = None
    tidy = [
        history[0] | {"role": "system"},
        user("Pay"),
        assistant(history[2]["content"], CHECKING),
    ]
    tidy += [result("ok"), user("And?"), user("Well?")]
    if version == 2:  # The reference drops the calls and results before the last question.
        assert "Tool result:\nok" in spelled(model, prompt_ids(model, history))
    else:
        assert prompt_ids(model, history) == reference_ids(files.mistral_file(version), tidy)


def test_reasoning_goes_between_think_tokens_where_the_vocabulary_has_them():
    history = [user("Hi"), assistant("7", reasoning="hm"), user("Why?")]
    assert "[THINK]hm[/THINK]7" in spelled(model_of(13), prompt_ids(model_of(13), history))
    assert "hm" not in spelled(model_of(11), prompt_ids(model_of(11), history))


@pytest.mark.parametrize(("asked", "level"), [("low", "high"), ("max", "high"), ("none", "none")])
def test_an_effort_becomes_a_level_that_the_file_lists(asked, level):
    expected = reference_ids(files.mistral_file(15), [user("Hi")], reasoning_effort=level)
    assert prompt_ids(model_of(15), [user("Hi")], reasoning_effort=asked) == expected


def test_reasoning_effort_needs_version_15():
    ids = prompt_ids(model_of(15), [user("Hi")], reasoning_effort="high")
    assert ids == reference_ids(files.mistral_file(15), [user("Hi")], reasoning_effort="high")
    with pytest.raises(UnsupportedError, match="needs version 15"):
        prompt_ids(model_of(13), [user("Hi")], reasoning_effort="high")


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([user("Hi"), result("ok"), user("Hi")], r"messages\[1\]"),
        ([user("Hi"), assistant("Hello")], r"messages\[1\].role"),
    ],
)
def test_an_order_that_the_format_forbids_names_the_message(messages, field):
    with pytest.raises(InvalidRequestError, match=field):
        prompt_ids(model_of(7), messages)


@pytest.mark.parametrize("name", FILES)
def test_the_cache_is_on_for_every_version(name):
    assert load(path_of(name)).renderer.cache is not None


def test_a_mistral_common_that_the_patch_does_not_fit_is_used_unpatched(caplog):
    tokenizer = model_of(13).tokenizer
    with patch.object(mistral_patches, "_patched", return_value=reference(files.TEKKEN)):
        renderer = MistralRenderer(tokenizer, 1 << 20)
    ids = renderer.render(Conversation([Message("user", "Hi there")])).ids
    assert ids == reference_ids(files.mistral_file(13), [user("Hi there")])
    assert renderer.cache is None
    assert "The prompt cache is off" in caplog.text
