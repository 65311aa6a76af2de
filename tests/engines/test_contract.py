"""What every engine must do, on SmolLM2-135M in float32."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.processes import SMOLLM2, Tokenwire, wait_for
from tests.support import bad_input, parity
from tests.support.commands import real_server, tokenwire
from tests.support.examples import user
from tests.support.programs import grpcurl
from tests.support.server import HI
from tokenwire import InvalidRequestError

RECORDED = parity.cases("smollm2-135m")
SKY = [user("Why is the sky blue?")]
GREEDY = {"temperature": 0, "max_tokens": 12, "return_token_ids": True}


@pytest.fixture(scope="module")
def served(engine):
    with real_server(engine, SMOLLM2) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


@pytest.fixture(scope="module", params=["own gateway", "separate gateway"])
def answers(request, served):
    if request.param == "own gateway":
        return parity.replay(served.url, RECORDED)
    with Tokenwire("gateway", "--target", served.target) as gateway:
        return parity.replay(gateway.url, RECORDED)


@pytest.mark.parametrize("name", RECORDED)
def test_the_answer_is_vllms(answers, name):
    assert answers[name] == parity.expected(RECORDED[name]["expect"])


def test_a_batch_job_gives_the_answers_of_single_calls(served, llm, tmp_path):
    chats = [[user(f"What is {number} plus 1?")] for number in range(4)]
    with (source := tmp_path / "in").open("w") as file:
        for number, chat in enumerate(chats):
            body = {"messages": chat, **GREEDY}
            line = {"custom_id": str(number), "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)
    done = tokenwire("batch", source, "-o", output := tmp_path / "out", "--target", served.target)
    assert done.returncode == 0, done.stderr
    bodies = [json.loads(text)["response"]["body"] for text in output.read_text().splitlines()]
    expected = [llm.chat(chat, **GREEDY).token_ids for chat in chats]
    assert [body["choices"][0]["token_ids"] for body in bodies] == expected
    assert [reply.token_ids for reply in llm.chat_many(chats, **GREEDY)] == expected


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}])
def test_greedy_ids_are_those_of_transformers(llm, reference, options):
    reply = llm.chat(SKY, **GREEDY | {"max_tokens": 24}, **options)
    prompt = torch.tensor([reply.prompt_token_ids])
    whole = reference.generate(prompt, do_sample=False, max_new_tokens=24, **options)
    assert reply.token_ids == whole[0, prompt.shape[1] :].tolist()


def test_chosen_ids_are_scored_in_their_order(llm, reference):
    prompt, chosen = [504, 6376, 314], [9000, 28, 4461]
    reply = llm.complete(prompt, logprob_token_ids=chosen, **GREEDY | {"max_tokens": 2})
    with torch.no_grad():
        rows = reference(torch.tensor([prompt + reply.token_ids])).logits[0, 2:4].log_softmax(-1)
    for entry, row in zip(reply.logprobs, rows, strict=True):
        assert [other.token_id for other in entry.top] == chosen
        scores = [entry.logprob, *(other.logprob for other in entry.top)]
        assert scores == pytest.approx(row[[entry.token_id, *chosen]].tolist(), abs=0.01)


def test_logprobs_of_a_long_prompt_and_its_output_are_those_of_transformers(llm, reference):
    text = " ".join(f"Line {number} of the log." for number in range(40))
    options = {"logprobs": 2, "prompt_logprobs": 2, "max_tokens": 3, "temperature": 0.5, "seed": 1}
    (choice,) = llm.complete(text, **options).response.choices
    first, *entries = [*choice.prompt_logprobs, *choice.logprobs]
    ids = [first.token_id, *(entry.token_id for entry in entries)]
    with torch.no_grad():
        expected = reference(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    assert len(ids) > 256
    assert not first.HasField("logprob")
    for entry, row in zip(entries, expected, strict=True):
        assert (row > entry.logprob + 0.02).sum() < entry.rank <= (row > entry.logprob - 0.02).sum()
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=0.01)
        assert [top.logprob for top in entry.top] == pytest.approx(
            row.topk(2)[0].tolist(), abs=0.01
        )


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_at_its_narrowest_is_greedy(llm, narrowing):
    hot = GREEDY | {"temperature": 2, "seed": 3}
    assert llm.chat(SKY, **hot, **narrowing).token_ids == llm.chat(SKY, **GREEDY).token_ids


def test_a_seed_repeats_and_each_choice_has_its_own(llm):
    def texts(seed):
        reply = llm.chat(SKY, temperature=1.5, max_tokens=8, n=2, seed=seed)
        return [choice.message.content for choice in reply.response.choices]

    first, second = texts(0)
    assert first != second
    assert texts(0) == [first, second]
    assert texts(1)[0] == second


def test_biases_and_bounds_steer_the_sampler(llm):
    assert llm.chat(SKY, **GREEDY, logit_bias={900: 100}).token_ids == [900] * 12
    assert set(llm.chat(SKY, **GREEDY, allowed_token_ids=[900, 901]).token_ids) <= {900, 901}
    ending = {**GREEDY, "logit_bias": {2: 100}}
    assert llm.chat(SKY, **ending).token_ids == [2]
    assert llm.chat(SKY, **ending, min_tokens=4).token_ids.index(2) == 4
    assert llm.chat(SKY, **ending, ignore_eos=True).token_ids == [2] * 12


def test_requests_that_join_a_running_batch_get_their_own_answers(llm):
    prompts = [f"{'very ' * 7 * number}long story short," for number in range(4)]
    alone = [llm.complete(prompt, **GREEDY).token_ids for prompt in prompts]
    with llm.complete_stream("Once", max_tokens=500, ignore_eos=True) as running:
        next(chunks := iter(running))
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda p: llm.complete(p, **GREEDY).token_ids, prompts)) == alone
        chunks.close()


def test_a_cancelled_stream_frees_its_engine_slot(served, llm):
    for _ in llm.chat_stream(SKY, max_tokens=8000, ignore_eos=True):
        assert served.metric("tokenwire_engine_jobs") >= 1
        break
    wait_for(lambda: served.metric("tokenwire_engine_jobs") == 0, "the abort", seconds=20)
    assert served.metric("tokenwire_active_calls") == 0


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"regex": r"\d{3}-[A-C]/é"}, r"\d{3}-[A-C]/é"),
        ({"choice": ["mauve", "teal"]}, "mauve|teal"),
        ({"grammar": 'start: "x=" NUMBER\nNUMBER: /[0-9]{2}/'}, r"x=\d\d"),
        ({"grammar": 'root ::= "yes" | "no"'}, "yes|no"),
    ],
)
def test_an_answer_has_the_shape_that_was_asked_for(llm, shape, pattern):
    reply = llm.chat(SKY, structured_outputs=shape, seed=1, max_tokens=30)
    assert re.fullmatch(pattern, reply.text)
    assert reply.finish_reason == "stop"


def test_json_fits_its_schema(llm):
    colours = {"type": "array", "items": {"enum": ["red", "blue"]}, "minItems": 1, "maxItems": 3}
    schema = {"properties": {"colours": colours}, "required": ["colours"], "type": "object"}
    schema["additionalProperties"] = False
    jsonschema.validate(llm.parse(SKY, schema, seed=1, max_tokens=60).parsed, schema)
    asked = [user('Reply with the JSON {"ok": true}')]
    reply = llm.chat(asked, response_format={"type": "json_object"}, temperature=0, max_tokens=60)
    assert isinstance(json.loads(reply.text), dict)


def test_no_bad_request_harms_a_running_stream_or_the_next_call(served, llm):
    with llm.chat_stream(SKY, **GREEDY) as running, httpx.Client(base_url=served.url) as http:
        for path, options, *_ in bad_input.CASES.values():
            with pytest.raises(InvalidRequestError):
                bad_input.send(llm, path, options)
            assert http.post(path, json=options).status_code == 400
        assert running.reply().token_ids == llm.chat(SKY, **GREEDY).token_ids


def test_the_largest_values_that_are_allowed_do_not_harm_the_engine(llm):
    limits = llm.get_model().limits
    reply = llm.chat(
        HI,
        max_tokens=2,
        min_tokens=2,
        stop_token_ids=range(5000, 5000 + limits.max_stop_token_ids),
        logit_bias=dict.fromkeys(range(limits.max_token_rules), 100),
        allowed_token_ids=range(100, 100 + limits.max_token_rules),
        logprobs=True,
        top_logprobs=limits.max_logprobs,
        seed=2**63 - 1,
        top_k=2**31 - 1,
        temperature=1e-9,
        n=2,
    )
    assert reply.usage.completion_tokens == 4


def test_the_openai_sdk_streams_a_chat(served, llm):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as sdk:
        options = {"temperature": 0, "max_tokens": 12}
        chunks = sdk.chat.completions.create(model=SMOLLM2, messages=SKY, stream=True, **options)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == llm.chat(SKY, **options).text


@pytest.mark.programs
def test_grpcurl_tokenizes_detokenizes_and_chats(served, llm):
    def call(method, data):
        return grpcurl(served.target, f"tokenwire.v1.{method}", data=data)

    (tokens,) = call("TokenizerService/Tokenize", '{"texts":["Hello, world!"]}')
    assert tokens["results"][0]["tokenIds"] == [19556, 28, 905, 17]
    ids = '{"sequences":[{"token_ids":[19556,28,905,17]}]}'
    assert call("TokenizerService/Detokenize", ids) == [{"texts": ["Hello, world!"]}]
    chat = (
        '{"messages":[{"role":"user","content":"Hi"}],"sampling":{"temperature":0,"max_tokens":8}}'
    )
    text = "".join(chunk.get("text", "") for chunk in call("ChatService/ChatStream", chat))
    assert text == llm.chat(HI, temperature=0, max_tokens=8).text


@pytest.mark.vllm_cpu
def test_vllms_prefix_cache_and_metrics_show(served, llm):
    story = [user("Tell the story again. " * 80)]
    counts = [llm.chat(story, max_tokens=1, cache_salt=salt).usage.cached_tokens for salt in "aab"]
    assert counts[0] == counts[2] == 0 < counts[1]
    assert served.metric("vllm:generation_tokens_total") >= 3
