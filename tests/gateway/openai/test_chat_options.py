"""The fields of Chat Completions and Completions that clients of vLLM and OpenAI send."""

import pytest

from tests.support import files
from tests.support.examples import NOTE, PAY, TOOL_ROUND, result
from tests.support.families import TIDE, Turn, family
from tests.support.server import COMPLETIONS, HI, events
from tokenwire import UnsupportedError


def test_reasoning_can_be_left_out(server):
    server.say("<think>Hm.</think>7")
    message = server.post(include_reasoning=False).json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "7"}
    assert "Hm" not in server.post(include_reasoning=False, stream=True).text


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_can_be_called(mode):
    own = family("qwen3")
    call, answer = own.ids_of(Turn(calls=(TIDE,))), own.ids_of(Turn(text="No."))
    assert own.accepts(call, tool_choice=allowed(mode, "get_tide", "now"))
    assert not own.accepts(call, tool_choice=allowed(mode, "now"))
    assert own.accepts(answer, tool_choice=allowed(mode, "now")) == (mode == "auto")


def test_the_prompt_shows_the_tools_that_are_not_allowed(server):
    server.say("No.")
    server.post(tools=[PAY, NOTE], tool_choice=allowed("auto", "note"))
    assert (
        server.engine.jobs[-1].prompt.ids
        == server.client.tokenize_chat(HI, tools=[PAY, NOTE]).token_ids
    )
    assert (
        server.post(tools=[PAY], tool_choice=allowed("auto", "note")).json()["error"]["param"]
        == "tool_choice"
    )


@pytest.mark.parametrize(
    ("path", "fields"), [("/v1/chat/completions", {}), (COMPLETIONS, {"prompt": "a"})]
)
def test_usage_can_come_with_every_event(server, path, fields):
    options = {"include_usage": True, "continuous_usage_stats": True}
    sent = events(server.post(path, max_tokens=3, stream=True, stream_options=options, **fields))
    counts = [own["usage"]["completion_tokens"] for own in sent[:-1]]
    assert sorted(set(counts)) == [1, 2, 3]
    assert counts == sorted(counts)


@pytest.mark.parametrize("asked", [-1, 20])
def test_a_clamped_limit_does_not_cut_the_prompt_further(start, asked):
    server = start(context_length=20, clamp_max_tokens=True)
    for words, kept in ((3, 3), (30, 19)):
        reply = server.client.complete([7] * words, truncate_prompt_tokens=asked, max_tokens=1000)
        assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (kept, 20)


def test_a_prompt_is_truncated_from_the_left_on_request(start):
    server = start(context_length=20)
    long = [{"role": "user", "content": "word " * 30}]
    whole = list(server.client.tokenize_chat(long).token_ids)
    for asked, kept in ((5, 5), (-1, 18)):
        reply = server.post(messages=long, truncate_prompt_tokens=asked, max_tokens=2).json()
        assert (list(server.engine.jobs[-1].prompt.ids), reply["usage"]["prompt_tokens"]) == (
            whole[-kept:],
            kept,
        )
    server.client.complete([1, 2, 3], truncate_prompt_tokens=2, max_tokens=1)
    assert list(server.engine.jobs[-1].prompt.ids) == [2, 3]
    echoed = server.post(
        COMPLETIONS, prompt="a b c", truncate_prompt_tokens=2, echo=True, max_tokens=0
    )
    assert echoed.json()["choices"][0]["text"] == " b c"
    assert server.post(truncation_side="right", max_tokens=1).status_code == 200
    assert server.post(truncation_side="right", truncate_prompt_tokens=5).status_code == 400
    for asked in (0, -2, 21):
        assert (
            server.post(truncate_prompt_tokens=asked).json()["error"]["param"]
            == "truncate_prompt_tokens"
        )


def test_a_tool_may_return_no_parts(server):
    empty, blank = (
        server.post("/tokenize", messages=[*TOOL_ROUND[:2], result(own)]) for own in ([], "")
    )
    assert empty.json()["tokens"] == blank.json()["tokens"]


@pytest.mark.parametrize("are_special", [True, False])
def test_a_suffix_fills_in_the_middle_and_cannot_forge_a_marker(start, are_special):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    tokenizer = files.small_tokenizer(*((markers, ()) if are_special else ((), markers)))
    server = start(files.new_folder({"tokenizer.json": tokenizer.to_str()}))
    server.post(COMPLETIONS, prompt="a<|fim_middle|>", suffix="b", max_tokens=1)
    assert server.last_prompt() == "<|fim_prefix|>a<|fim_middle|><|fim_suffix|>b<|fim_middle|>"
    added = [i for i in server.engine.jobs[-1].prompt.ids if i >= files.SMALL_VOCABULARY]
    assert added == list(map(tokenizer.token_to_id, markers))


def test_a_suffix_needs_the_markers(server):
    with pytest.raises(UnsupportedError, match="suffix: fill_in_the_middle is not supported"):
        server.client.complete("a", suffix="b")
    assert server.post(COMPLETIONS, prompt="a", suffix="", max_tokens=1).status_code == 200
