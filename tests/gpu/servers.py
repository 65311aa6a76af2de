"""Starts servers side by side on one GPU, and asks them the same questions."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx

from harness.gpu import SMALL_SHARE
from harness.processes import Tokenwire, VllmServe
from tests.support.commands import vllm_environment
from tests.support.examples import assistant, call, result, tool, user
from tests.support.pictures import data_url, png, url_part
from tests.support.server import CHAT, begun
from tokenwire import Admin, Client

# CUDA graphs without torch.compile start in a fraction of the time.
QUICK = ("-cc.mode=0", "-cc.cudagraph_mode=FULL_DECODE_ONLY", "--max-num-seqs", 64)
QUESTIONS = ("What is the capital of Japan?", "Write a poem about rain.", "Grüße! 你好")
CHATS = [[user(text)] for text in QUESTIONS]
LIGHT = tool("set_light", strict=True, room={"enum": ["hall", "attic"]}, on={"type": "boolean"})
LIGHT["function"]["parameters"]["additionalProperties"] = False


def ours(model, *flags, env=None):
    options = ("--engine", "vllm", "--admin-key", "root", *SMALL_SHARE, *flags)
    return Tokenwire("serve", model, *options, env=vllm_environment() | (env or {}))


def theirs(model, *flags):
    return VllmServe(model, *SMALL_SHARE, *flags, env=vllm_environment())


@contextmanager
def together(*starters):
    """Starts them at once. If one fails, the others are stopped."""
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            started = [
                pool.submit(lambda each=each: stack.enter_context(each())) for each in starters
            ]
        yield [future.result() for future in started]


def pair(model, *flags):
    return together(partial(ours, model, *flags), partial(theirs, model, *flags))


def admin_of(server):
    return Admin(server.target, api_key="root")


def chat(server, messages, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 24} | fields
    response = httpx.post(server.url + CHAT, json=body, timeout=300)
    assert response.is_success, response.text
    return response.json()


def answers(server, chats=CHATS, **fields):
    """Each chat's prompt ids and reply ids. One at a time, as a batch changes the rounding."""
    fields |= {"ignore_eos": True, "return_token_ids": True}
    replies = [chat(server, messages, **fields) for messages in chats]
    return [(each["prompt_token_ids"], each["choices"][0]["token_ids"]) for each in replies]


def assert_same_answers(first, second, chats=CHATS, **fields):
    found = answers(first, chats, **fields)
    assert found == answers(second, chats, **fields)
    assert len({tuple(reply) for _, reply in found}) > 1, "every prompt got the same reply"


def picture_chats():
    """Each comes twice, so that the second finds its images cached."""
    wide, other, tall = (
        url_part(data_url(png(*picture))) for picture in ((170, 60, 0), (170, 60, 1), (60, 140, 2))
    )
    question = {"type": "text", "text": "What is it?"}
    return [[user([*images, question])] for images in ([wide], [other], [wide, tall]) * 2]


def assert_forced_calls_are_valid(server):
    """The history holds a call, so that a draft from n-grams proposes its markers."""
    earlier = call("set_light", {"room": "hall", "on": True})
    history = [*CHATS[0], assistant("", earlier), result("done")]
    fields = {"tools": [LIGHT], "tool_choice": "required", "parallel_tool_calls": False}
    fields |= {"temperature": 1, "seed": 1, "n": 16, "max_tokens": 300, "reasoning_effort": "none"}
    messages = [choice["message"] for choice in chat(server, history, **fields)["choices"]]
    # Where a model may think first, one with random weights does not stop.
    unthinking = [message for message in messages if not message.get("reasoning")]
    assert unthinking
    for message in unthinking:
        (made,) = message["tool_calls"]
        assert json.loads(made["function"]["arguments"]).keys() == {"room", "on"}


def update_under_streams(server, folder, chats, count=24, length=1000):
    with Client(server.target, connections="auto") as llm, admin_of(server) as admin:
        streams = [
            llm.chat_stream(chats[index % len(chats)], max_tokens=length, ignore_eos=True)
            for index in range(count)
        ]
        first = begun(streams[0])
        admin.update_weights(folder, "new")
        replies = [first.result(), *(stream.reply() for stream in streams[1:])]
        admin.reset_prefix_cache()
    assert [reply.usage.completion_tokens for reply in replies] == [length] * count
    assert any(reply.weights_changes for reply in replies), "no stream spanned the update"
