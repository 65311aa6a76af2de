"""/inference/v1/generate. tests/engines has TRL's own client call it."""

import base64

import pytest

from tests.support.server import events
from tokenwire import UnsupportedError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Ending, Score, Step

GENERATE = "/inference/v1/generate"


@pytest.mark.parametrize("streams", [False, True])
def test_a_server_that_records_masks_and_experts_returns_them(server, streams):
    del server.model.missing[Capability.SAMPLING_MASK]
    del server.model.missing[Capability.ROUTED_EXPERTS]
    server.engine.script = [
        Step([5], [Score(5, -1.0, [(9, -0.5)], 2, [5, 9])]),
        Step([6], [Score(6, -0.25, [(6, -0.25)], 1, [6])], ending=Ending(None, b"file")),
    ]
    params = {"max_tokens": 2, "logprobs": 1, "output_kind": 2}
    reply = server.post(GENERATE, token_ids=[1], sampling_params=params, stream=streams)
    choices = [each["choices"][0] for each in (events(reply)[:-1] if streams else [reply.json()])]
    assert [mask for choice in choices for mask in choice["sampling_mask"]] == [[5, 9], [6]]
    assert choices[0]["logprobs"]["content"][0] == {
        **{"token_id": 5, "logprob": -1.0, "rank": 2},
        "top_logprobs": [{"token_id": 9, "logprob": -0.5, "rank": 1}],
    }
    assert base64.b64decode(choices[-1]["routed_experts"]) == b"file"
    assert "x-tokenwire-ignored" not in reply.headers


def test_one_that_does_not_refuses_a_call_for_them(server):
    for name in ("return_sampling_mask", "return_routed_experts"):
        with pytest.raises(UnsupportedError, match=f"sampling.{name}"):
            server.client.complete([1], **{name: True})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [1, 10**9]}, "token_ids[1]"),
        ({"sampling_params": {"top_p": 2}}, "sampling_params.top_p"),
        ({"sampling_params": {"top_p": "high"}}, "sampling_params.top_p"),
        ({"sampling_params": {"bad_words": ["a"]}}, "sampling_params.bad_words"),
        ({"features": {"mm_hashes": {"image": ["a"]}}}, "features.kwargs_data"),
        ({"output_mode": "text"}, "output_mode"),
    ],
)
def test_an_error_names_the_field_of_the_body(server, fields, param):
    reply = server.post(GENERATE, **{"token_ids": [1]} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
