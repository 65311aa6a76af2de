"""No bytes that a caller sends are the server's fault, and no text of theirs is a control token."""

import json

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support import files
from tests.support.apis import ASK
from tests.support.examples import PAY, TOOL_ROUND, assistant, call, result, user
from tests.support.families import SYNTAXES, template_of
from tests.support.prompts import prompt_ids
from tests.support.server import load
from tokenwire import _calls
from tokenwire.v1.admin_pb2 import TransferWeightsRequest, WakeRequest

CHAT = [*TOOL_ROUND, assistant("Paid.", token_ids=[70, 71], stop_reason="."), user("So?")]
SAMPLING = {"max_tokens": 3, "stop": "x", "logit_bias": {5: 1}, "n": 2, "seed": 1}
REQUESTS = {
    "ChatService/Chat": _calls.chat(CHAT, {"tools": [PAY], **SAMPLING}).request,
    "CompletionService/Complete": _calls.complete_stream([[1, 2], [3]], SAMPLING).request,
    "TokenizerService/RenderChat": _calls.chat(CHAT, {"thinking_token_budget": 1}).request,
    "TokenizerService/Tokenize": _calls.tokenize(
        "é a", {"max_tokens": 2, "return_offsets": True}
    ).request,
    "TokenizerService/TokenizeChat": _calls.tokenize_chat(
        CHAT, {"return_assistant_mask": True}
    ).request,
    "TokenizerService/Detokenize": _calls.detokenize([5, 300], {"context_token_ids": [7]}).request,
    "TokenizerService/DetokenizeChat": _calls.detokenize_chat(CHAT, [70, 300], {}).request,
    "AdminService/TransferWeights": TransferWeightsRequest(init_info='{"a": [1]}'),
    "AdminService/Wake": WakeRequest(parts=["weights"]),
}
BODIES = {
    **ASK,
    "/v1/completions": {"prompt": [[1, 2]], "echo": True, **SAMPLING},
    "/tokenize": {"messages": CHAT, "return_assistant_tokens_mask": True},
    "/v1/chat/completions/render": {"messages": CHAT, "assistant_token_ids": [None], **SAMPLING},
    "/inference/v1/generate": {"token_ids": [1, 2], "sampling_params": SAMPLING},
    "/v1/embeddings": {"input": ["a"]},
    "/classify": {"messages": CHAT},
    "/score": {"queries": ["a"], "documents": ["b", "c"]},
    "/v1/messages/count_tokens": ASK["/v1/messages"],
}
many = settings(max_examples=10 * settings().max_examples)


def damaged(data, draw, keeps_length):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        start, length = draw(st.integers(0, len(data) - 1)), draw(st.integers(0, 6))
        other = draw(st.integers(0, len(data) - 1))
        new = draw(st.binary(min_size=1, max_size=2) | st.just(data[other : other + 6]))
        data[start : start + (len(new) if keeps_length else length)] = new
    return bytes(data)


def answering(start):
    server = start(admin_keys=["root"], context_length=1000)
    server.engine.script_for = lambda job: [[70] * job.sampling.max_tokens]
    return server


def test_no_damaged_message_is_an_internal_error(start):
    channel = answering(start).client.channel

    @many
    @given(st.sampled_from(list(REQUESTS)), st.data())
    def check(method, data):
        request = damaged(REQUESTS[method].SerializeToString(), data.draw, keeps_length=True)
        rpc = channel.unary_unary(f"/tokenwire.v1.{method}").future(
            request, timeout=30, metadata=[("authorization", "Bearer root")]
        )
        assert rpc.code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND"), rpc.details()

    check()


def test_no_damaged_body_is_a_server_error(start):
    server = answering(start)

    @many
    @given(
        st.sampled_from(list(BODIES)), st.sampled_from(["utf-8-sig", "utf-8", "utf-16"]), st.data()
    )
    def check(path, encoding, data):
        body = damaged(json.dumps(BODIES[path]).encode(encoding), data.draw, keeps_length=False)
        response = server.http.post(path, content=body)
        assert response.status_code in (200, 400, 404), response.text

    check()


@settings(max_examples=4 * settings().max_examples)
@given(st.sampled_from(SYNTAXES), st.data())
def test_no_pieces_of_markers_make_a_control_token(name, data):
    model = load(files.folder_for_template(template_of(name)))
    markers = sorted(model.tokenizer.special_tokens)
    halves = [half for marker in markers for half in (marker[:3], marker[3:], marker[1:-1])]
    pieces = st.sampled_from([*markers, *halves, "<", "|>", '"', "\\", "\U00020000", " ", "\n"])
    typed = [
        f"{text}a{text}"
        for text in data.draw(st.tuples(*[st.lists(pieces, max_size=4).map("".join)] * 3))
    ]
    # DeepSeek V4.1 Flash's template itself refuses this spelling. Nothing else may be refused.
    assume(not any("<｜deepseek_image｜>" in text for text in typed))

    def controls(first, second, third):
        parts = [{"type": "text", "text": text} for text in (first, second)]
        chat = [user(parts), assistant("", call("pay", {"zone": second})), result(third)]
        return [token for token in prompt_ids(model, chat) if token in model.tokenizer.special_ids]

    assert controls(*typed) == controls("a", "b", "c")
