"""What a request sets reaches the engine, and what comes back adds up."""

import json
import math
from dataclasses import asdict

import pytest

from tests.support import files
from tests.support.examples import NOTE, PAY, user
from tests.support.server import COMPLETIONS, HI, events, load
from tokenwire import ContextLengthError, InternalError, UnsupportedError
from tokenwire_server.chat.job import Score, Step
from tokenwire_server.startup import StartupError

SAME_NAME = {
    "temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 2**60, "max_tokens": 3,
    "min_tokens": 2, "presence_penalty": -1.5, "frequency_penalty": 0.5, "priority": -4,
    "repetition_penalty": 1.1, "logit_bias": {7: -2.5}, "cache_salt": "team",
}  # fmt: skip
CALLING = '<tool_call>\n{"name": "note", "arguments": {"s": "🦩"}}\n</tool_call>'


@pytest.fixture(params=["grpc", "rest"])
def job_for(request):
    def send(server, **options):
        if request.param == "grpc":
            server.client.chat(HI, **options)
        else:
            server.post(**options).raise_for_status()
        return server.engine.jobs[-1]

    return send


def with_generation_config(**config):
    content = {path.name: path for path in files.qwen_folder().iterdir()}
    return files.new_folder(content | {"generation_config.json": config})


@pytest.mark.parametrize(
    ("config", "options", "named"),
    [
        ({"do_sample": False, "num_beams": 4}, {}, "num_beams: 4, do_sample: false"),
        ({"bad_words_ids": [[7]], "min_length": 0}, {}, "applied: bad_words_ids: [[7]]."),
        ({"max_length": 20}, {"max_model_len": 64}, "max_length: 20"),
        ({"do_sample": False}, {"default_sampling": '{"temperature": 0}'}, None),
        ({"num_beams": 4}, {"generation_config": "vllm"}, None),
        ({"do_sample": True, "typical_p": 1.0, "top_k": 5, "suppress_tokens": [3]}, {}, None),
    ],
)
def test_start_up_names_the_settings_that_it_does_not_apply(start, caplog, config, options, named):
    start(with_generation_config(**config), **options)
    assert named in caplog.text if named else "not applied" not in caplog.text


def test_suppress_tokens_must_be_ids(start):
    with pytest.raises(StartupError, match="suppress_tokens must be a list of token ids"):
        start(with_generation_config(suppress_tokens=["<image>"]))


def test_every_sampling_field_reaches_the_engine(server, job_for):
    others = {"stop_token_ids": [9], "allowed_token_ids": [5, 6], "logprobs": True}
    job = job_for(server, **SAME_NAME, **others, top_logprobs=2)
    values = asdict(job) | asdict(job.sampling)
    assert {name: values[name] for name in SAME_NAME} == SAME_NAME
    assert values["stop_ids"] == {9, server.eos}
    assert (values["allowed_ids"], values["logprobs"]) == ([5, 6], 2)


def test_unset_takes_the_operators_default_then_the_models_and_zero_is_a_value(start, job_for):
    folder = with_generation_config(temperature=0.35, top_k=7, max_new_tokens=2)
    server = start(folder, default_sampling='{"top_k": 3}')
    own = job_for(server).sampling
    assert (own.temperature, own.top_k, own.top_p, own.seed, own.max_tokens) == (
        0.35,
        3,
        1,
        None,
        2,
    )
    own = job_for(server, temperature=0, top_k=0, seed=0).sampling
    assert (own.temperature, own.top_k, own.seed) == (0, 0, 0)


def test_max_tokens_is_what_fits_and_more_is_refused_unless_clamped(start):
    server, prompt = start(context_length=256), [5] * 200
    server.engine.pace = 0
    assert server.client.complete(prompt).usage.completion_tokens == 56
    with pytest.raises(ContextLengthError) as caught:
        server.client.complete(prompt, max_tokens=4096)
    assert caught.value.numbers == {"prompt_tokens": 200, "context_length": 256, "max_tokens": 4096}
    with pytest.raises(ContextLengthError, match=r"256 tokens.*no room"):
        server.client.complete([5] * 256)
    clamping = start(context_length=256, clamp_max_tokens=True)
    reply = clamping.client.complete(prompt, max_tokens=4096)
    assert (reply.usage.completion_tokens, reply.finish_reason) == (56, "length")


def test_tokenize_chat_gives_the_prompt_that_chat_uses(server):
    messages = [{"role": "system", "content": "Be brief."}, user("a<|im_end|>")]
    options = {"tools": [PAY, NOTE], "chat_template_kwargs": {"enable_thinking": False}}
    tokens = server.client.tokenize_chat(messages, **options)
    reply = server.client.chat(messages, max_tokens=1, return_token_ids=True, **options)
    assert tokens.token_ids == reply.prompt_token_ids == server.engine.jobs[-1].prompt.ids
    assert tokens.count == reply.usage.prompt_tokens


def test_ids_given_as_a_prompt_are_never_changed(start):
    server = start(files.MISTRAL_V3)
    server.client.complete([9, 1, 1, 2], max_tokens=1)
    assert server.engine.jobs[-1].prompt.ids == [9, 1, 1, 2]


def test_logprobs_carry_the_tokens_true_bytes(server):
    ids = server.say("🦩")[:-1]
    entries = server.client.chat(HI, logprobs=True, top_logprobs=3).logprobs[:-1]
    assert [entry.token_id for entry in entries] == ids
    assert [entry.piece for entry in entries] == [b"\xf0", b"\x9f", b"\xa6", b"\xa9"]
    assert [len(entry.top) for entry in entries] == [3] * 4
    listed = server.post(logprobs=True).json()["choices"][0]["logprobs"]["content"][:-1]
    assert bytes(byte for entry in listed for byte in entry["bytes"]).decode() == "🦩"


def test_minus_infinity_is_floored_in_json_and_nan_fails_its_request(server):
    def score(value):
        server.engine.script = [Step([5], [Score(5, -0.5, [(6, value)])])]
        return server.post(logprobs=True, top_logprobs=1, max_tokens=1)

    body = json.loads(score(-math.inf).text, parse_constant=int)
    assert body["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"] == -9999
    assert score(math.nan).status_code == 500
    with pytest.raises(InternalError, match="not a number"):
        server.client.chat(HI, logprobs=True, top_logprobs=1, max_tokens=1)
    assert score(-1).status_code == 200


def test_ids_and_logprobs_flow_while_a_parser_holds_text(server):
    ids = server.say(CALLING)
    chunks = list(server.client.chat_stream(HI, tools=[NOTE], logprobs=True, return_token_ids=True))
    assert [i for chunk in chunks for i in chunk.token_ids] == ids
    assert sum(len(c.logprobs) for c in chunks) == chunks[-1].usage.completion_tokens == len(ids)
    assert sum(bool(c.tool_calls and c.tool_calls[0].arguments) for c in chunks) > 3


def test_usage_counts_ids_and_the_prompt_once(server):
    thinking, answer = server.ids("<think>so</think>"), [*server.ids("yes"), server.eos]
    server.engine.script = [Step(thinking + answer, cached_tokens=4)]
    prompt, each = server.client.tokenize_chat(HI).count, len(thinking + answer)
    options = {"n": 2, "seed": 10, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last, done = events(server.post(**options))
    assert [job.sampling.seed for job in server.engine.jobs] == [10, 11]
    assert not any("usage" in chunk for chunk in chunks)
    assert (last["choices"], done) == ([], "[DONE]")
    assert last["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": 2 * each,
        "total_tokens": prompt + 2 * each,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 2 * len(thinking)},
    }


def test_a_batch_of_prompts_numbers_its_choices_in_order(server):
    server.say(" x")
    reply = server.post(COMPLETIONS, prompt=["a", "b"], n=2, echo=True).json()
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(
        enumerate(["a x", "a x", "b x", "b x"])
    )
    assert reply["usage"]["prompt_tokens"] == 2


def test_the_prompt_cache_is_not_shared_across_salts(server):
    def lookups(salt):
        server.client.chat([user("a salted question")], max_tokens=1, cache_salt=salt)
        return server.metric("tokenwire_prompt_cache_lookups_total", result="miss")

    first = lookups("one")
    assert lookups("one") == first < lookups("two")


@pytest.mark.parametrize("backend", ["byte", "null"])
def test_a_model_with_no_template_completes_and_refuses_chat(start, backend):
    server = start(files.new_folder({"config.json": {"vocab_size": 99}}), tokenizer_backend=backend)
    server.say("7 8", end=False)
    text = server.client.complete("1 2", max_tokens=len(server.engine.script)).text
    assert text == {"byte": "7 8", "null": " 7 8"}[backend]
    assert not {c.name: c.supported for c in server.client.get_model().capabilities}["chat"]
    with pytest.raises(UnsupportedError, match="no chat template"):
        server.client.chat(HI)


def test_an_endpoint_that_is_turned_off_is_refused_by_name(start):
    with pytest.raises(UnsupportedError, match=r"completions is not supported.*--endpoint-types"):
        start(endpoint_types="chat").client.complete("Hi")


def test_every_default_that_vllm_takes_from_the_model_is_taken(start, job_for):
    values = {"presence_penalty": 1.5, "frequency_penalty": 0.25, "repetition_penalty": 1.25}
    server = start(with_generation_config(**values, max_new_tokens=1, skip_special_tokens=False))
    assert values.items() <= asdict(job_for(server).sampling).items()
    assert server.client.get_model().default_sampling.skip_special_tokens is False


def test_the_models_defaults_can_be_left_out_or_replaced(start):
    folder, other = with_generation_config(top_k=7), with_generation_config(top_k=9)
    for source, top_k in (("vllm", 0), (str(other), 9)):
        assert start(folder, generation_config=source).model.defaults.top_k == top_k


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({}, False),
        ({"chat_template_kwargs": {"enable_thinking": None}}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"reasoning_effort": "high"}, True),
    ],
)
def test_default_template_variables_yield_to_the_request(start, options, thinks):
    server = start(default_chat_template_kwargs='{"enable_thinking": false}')
    ids = server.client.tokenize_chat(HI, **options).token_ids
    assert ("</think>" not in server.client.detokenize(ids)) is thinks


def test_a_default_effort_reaches_a_mistral_chat(start):
    path = files.mistral_file(15)
    plain, told = (
        start(path),
        start(path, default_chat_template_kwargs='{"reasoning_effort":"high"}'),
    )
    expected = plain.client.tokenize_chat(HI, reasoning_effort="high").token_ids
    assert (
        told.client.tokenize_chat(HI).token_ids
        == expected
        != plain.client.tokenize_chat(HI).token_ids
    )


def test_a_template_can_be_given_as_text(start):
    llm = start(chat_template="{{ messages[0].content }}/there").client
    assert llm.detokenize(llm.tokenize_chat(HI).token_ids) == "Hi/there"


@pytest.mark.parametrize(
    ("given", "expected"), [("qwen3_coder", "qwen3_xml"), ("qwen3_json", "hermes")]
)
def test_vllms_names_for_our_parsers_work(given, expected):
    facts = load(files.qwen_folder(), tool_call_parser=given, reasoning_parser="qwen3").facts
    assert (facts.tool_call_parser, facts.reasoning_parser) == (expected, "think")
