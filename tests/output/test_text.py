"""Incremental text, stops and reasoning, through a server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import files
from tests.support.examples import user
from tests.support.replies import model_of, read, template
from tests.support.server import HI
from tokenwire_server.output.stops import StopMatcher


def bytewise(server, data):
    single = {server.tokenizer.pieces[i]: i for i in range(256)}
    return [single[bytes([byte])] for byte in data]


def streamed(server, **options):
    with server.client.chat_stream(HI, **options) as stream:
        return [chunk.text for chunk in stream if chunk.text], stream.reply()


def test_a_character_is_sent_whole_or_not_at_all(server):
    ids = server.say(bytewise(server, "𠮷🦩".encode()))
    assert streamed(server)[0] == ["𠮷", "🦩"]
    texts, reply = streamed(server, max_tokens=6, return_token_ids=True)
    assert (texts, reply.token_ids, reply.finish_reason) == (["𠮷"], ids[:6], "length")
    assert server.client.detokenize(ids[:6]) == "𠮷\ufffd"


@given(st.text(min_size=1), st.integers(1, 4))
def test_a_plain_reply_skips_the_stages_and_reads_the_same(text, size):
    model = model_of("qwen2.5")
    ids = model.tokenizer.encode_text(text)
    steps = [ids[start : start + size] for start in range(0, len(ids), size)]
    plain = read(model, steps, tools=[], return_token_ids=True)
    assert plain == read(model, steps, tools=[], return_token_ids=True, stop="never typed")
    assert (plain.message.content, plain.message.token_ids) == (text, ids)


@pytest.mark.parametrize("special", ["eos", "unknown"])
def test_a_plain_reply_still_notices_special_ids_in_its_middle(start, special):
    server = start(template("qwen2_5")())
    middle = server.eos if special == "eos" else server.tokenizer.vocab_size
    server.say([*server.ids("a"), middle, *server.ids("b")])
    assert server.client.chat(HI).text == ("a" if special == "eos" else "ab")
    assert server.metric("tokenwire_tokens_total", kind="unknown") == (special == "unknown")


def test_a_completion_gets_the_straddling_character_and_none_of_the_prompt(server):
    server.say(bytewise(server, b"\x9f\xa6\xa9"))
    assert server.client.complete(server.ids("PIN 4471 ") + bytewise(server, b"\xf0")).text == "🦩"


def test_a_completion_keeps_its_leading_space_and_a_chat_reply_does_not(start):
    server = start(files.MISTRAL_V3)
    server.say("x + y")
    assert server.client.complete("return").text == " x + y"
    assert server.client.chat(HI).text == "x + y"


def test_an_id_that_the_tokenizer_lacks_has_no_text_and_is_counted(server):
    ids = server.say([*server.ids("a"), server.tokenizer.vocab_size + 10, *server.ids("b")])
    reply = server.client.chat(HI, return_token_ids=True, logprobs=True)
    assert (reply.text, reply.token_ids, len(reply.logprobs)) == ("ab", ids, 4)
    assert server.metric("tokenwire_tokens_total", kind="unknown") == 1


def test_generated_special_tokens_are_hidden_unless_asked_for(server):
    server.say("a<|im_start|>b")
    assert server.client.chat(HI).text == "ab"
    assert server.client.chat(HI, skip_special_tokens=False).text == "a<|im_start|>b"


@pytest.mark.parametrize(
    ("chunks", "text", "stop"),
    [(["a@", "@E", "NDb"], "a", "@@END"), (["a@@E"], "a@@E", ""), (["a@@@END"], "a@", "@@END")],
)
def test_a_stop_string_is_found_across_chunks_and_never_leaks(server, chunks, text, stop):
    server.engine.script = [*map(server.ids, chunks), [server.eos]]
    texts, reply = streamed(server, stop="@@END")
    assert ("".join(texts), reply.response.choices[0].stop_string) == (text, stop)
    assert server.client.chat(HI, stop="@@END", include_stop_str_in_output=True).text == text + stop


@given(
    st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), min_size=1)
)
def test_stops_agree_with_a_search_of_the_whole_text(chunks, stops):
    whole, matcher = "".join(chunks), StopMatcher(stops, include=False)
    found = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    assert (
        "".join(map(matcher.feed, chunks)) + matcher.flush()
        == whole[: min(found)[1] if found else None]
    )


def test_a_stop_string_aborts_the_job_and_later_ids_of_its_step_are_not_counted(server):
    server.engine.script = [server.ids("one two three"), *[server.ids(" four")] * 50]
    reply = server.client.chat(HI, stop=" two", return_token_ids=True)
    assert (reply.token_ids, reply.usage.completion_tokens) == (server.ids("one two"), 2)
    assert (server.engine.steps_taken, server.engine.active_jobs) == (1, 0)


@pytest.mark.parametrize("eos", [4001, 7, 9])
def test_every_eos_id_ends_a_reply_unless_ignored(start, eos):
    content = {path.name: path for path in files.qwen_folder().iterdir()}
    content |= {
        "config.json": {"eos_token_id": 7},
        "generation_config.json": {"eos_token_id": [7, 9]},
    }
    server = start(files.new_folder(content))
    ids = server.say([*server.ids("a"), eos, *server.ids("b")], end=False)
    reply = server.client.chat(HI, return_token_ids=True)
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("a", ids[:2], "stop")
    assert server.engine.jobs[-1].sampling.stop_ids == {4001, 7, 9}
    assert server.client.chat(HI, ignore_eos=True, max_tokens=3).usage.completion_tokens == 3


@pytest.mark.parametrize(
    ("output", "reasoning", "text", "thinking_tokens"),
    [
        ("[THINK]hm[/THINK]7", "hm", "7", 4),
        ("7", "", "7", 0),
        ("[THINK]hm", "hm", "", 3),
        ("[THINK]a;b[/THINK]yes;no", "a;b", "yes", 5),
    ],
)
def test_think_tokens_split_a_reply_and_stops_spare_the_thinking(
    start, output, reasoning, text, thinking_tokens
):
    server = start(files.tekken_file(13))
    server.say(output)
    reply = server.client.chat(HI, stop=";")
    assert (reply.reasoning, reply.text) == (reasoning, text)
    assert reply.usage.reasoning_tokens == thinking_tokens


def test_a_block_that_the_template_opens_is_reasoning(start):
    server = start(template("qwen3_5_think")())
    server.say("hm\n</think>\n\n7")
    reply = server.client.chat(HI)
    assert (reply.reasoning, reply.text) == ("hm", "7")
    server.say("7")
    assert server.client.chat(HI, chat_template_kwargs={"enable_thinking": False}).text == "7"


def test_a_user_who_types_an_opening_tag_opens_nothing(server):
    server.say("7")
    assert server.client.chat([user("<think>")]).text == "7"
