"""Images through the client, the three REST APIs and the terminal, up to the engine."""

import base64
import threading
from unittest.mock import patch

import pytest

from harness.processes import wait_for
from tests.support import files
from tests.support.apis import ignored
from tests.support.commands import refusal, tokenwire
from tests.support.examples import assistant, call, result, user
from tests.support.pictures import data_url, noise, png, seeing_tokenizer, url_part
from tests.support.server import CHAT, MESSAGES, RESPONSES
from tokenwire import (
    ContextLengthError,
    DeadlineExceededError,
    InvalidRequestError,
    TooLargeError,
    UnsupportedError,
)
from tokenwire.v1.conversation_pb2 import ContentPart
from tokenwire_server.images import decoding
from tokenwire_server.intake.threads import Pool

PNG = png()
URL, BASE64 = data_url(PNG), base64.b64encode(PNG).decode()
SHAPES = {
    CHAT: url_part,
    RESPONSES: lambda url: {"type": "input_image", "image_url": url, "detail": "auto"},
    MESSAGES: lambda url: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]},
    },
}


@pytest.fixture
def server(start):
    server = start(seeing_tokenizer(), context_length=600)
    server.say("Yes.")
    return server


def seen(server):
    return [span.image.data for span in server.engine.jobs[-1].prompt.spans]


def post(server, path, messages):
    fields = {"input": messages} if path == RESPONSES else {"messages": messages, "max_tokens": 9}
    return server.post(path, **fields)


def test_the_client_takes_every_form_of_an_image(server):
    forms = [
        PNG,
        bytearray(PNG),
        files.new_folder({"a.png": PNG}) / "a.png",
        url_part(URL),
        url_part(data_url(PNG, "image/jpeg")),
        url_part(data_url(PNG, "application/octet-stream").replace("data:", "DATA:")),
        url_part("data:;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("=")),
        url_part("data:image/png;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n")),
        url_part("data:image/png," + "".join(f"%{byte:02x}" for byte in PNG)),
        {"type": "image_url", "image_url": URL},
        ContentPart(image=PNG),
        ContentPart(image_url=URL),
    ]
    reply = server.client.chat([user(forms)])
    assert seen(server) == [PNG] * len(forms)
    assert reply.usage.prompt_tokens == server.client.tokenize_chat([user(forms)]).count
    assert server.client.tokenize_chat([user([noise()])]) == server.client.tokenize_chat(
        [user([PNG])]
    )


def test_a_string_is_never_read_as_a_file(server):
    path = files.new_folder({"a.png": PNG}) / "a.png"
    for url in (str(path), path.as_uri(), ""):
        with pytest.raises(InvalidRequestError, match="reads no files"):
            server.client.chat([user([url_part(url)])])


@pytest.mark.parametrize("path", SHAPES)
def test_each_api_gives_the_same_prompt_for_a_users_and_a_tools_image(server, path):
    other = png(seed=1)
    first, second = SHAPES[path](URL), SHAPES[path](data_url(other))
    made = call("look", {})
    rest = {
        CHAT: [assistant("", made), result([second])],
        RESPONSES: [
            {"type": "function_call", "call_id": made["id"], "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": made["id"], "output": [second]},
        ],
        MESSAGES: [
            assistant([{"type": "tool_use", "id": made["id"], "name": "look", "input": {}}]),
            user([{"type": "tool_result", "tool_use_id": made["id"], "content": [second]}]),
        ],
    }[path]
    response = post(server, path, [user([first, {"type": "text", "text": "Hi"}]), *rest])
    assert (response.status_code, ignored(response), seen(server)) == (200, set(), [PNG, other])
    expected = server.client.tokenize_chat(
        [user([PNG, "Hi"]), assistant("", made), result([other])]
    )
    assert server.engine.jobs[-1].prompt.ids == expected.token_ids


def test_a_stored_response_keeps_its_image(server):
    first = post(server, RESPONSES, [user([SHAPES[RESPONSES](URL)])]).json()
    server.post(RESPONSES, input="And?", previous_response_id=first["id"]).raise_for_status()
    assert (len(server.engine.jobs), seen(server)) == (2, [PNG])


@pytest.mark.parametrize("path", SHAPES)
@pytest.mark.parametrize(
    ("url", "cause"),
    [(data_url(b"junk"), "is not a PNG"), (URL[:400], "damaged"), (URL + "*", "base64")],
    ids=["junk", "cut", "not base64"],
)
def test_a_bad_image_is_named_as_the_caller_sent_it(server, path, url, cause):
    response = post(server, path, [user([{"type": "text", "text": "Hi"}, SHAPES[path](url)])])
    message = response.json()["error"]["message"]
    assert response.status_code == 400
    assert message.startswith(f"{'input' if path == RESPONSES else 'messages'}[0].content[1]")
    assert cause in message
    assert not server.engine.jobs


@pytest.mark.parametrize(
    ("messages", "error", "text"),
    [
        ([user([b"x" * 24_000_001])], TooLargeError, r"parts\[0\]: .* 24000000"),
        ([user([b"x"] * 200)] * 2, InvalidRequestError, r"messages\[1\].parts\[56\]: .* 256"),
        ([user([b"x"] * 600)], InvalidRequestError, r"parts\[256\]: .* 256"),
        ([{"role": "system", "content": [PNG]}, user("Hi")], UnsupportedError, "user and tool"),
        ([user([{"type": "input_audio"}])], UnsupportedError, r"content\[0\]: .*'input_audio'"),
        ([user([{"type": "video_url"}])], UnsupportedError, "'video_url'"),
        ([user([url_part(data_url(PNG, "video/mp4"))])], UnsupportedError, "video is not"),
        ([user([png(900, 900)])], ContextLengthError, "600 tokens"),
    ],
    ids=["bytes", "count", "count in a thread", "role", "audio", "video", "video url", "context"],
)
def test_what_cannot_be_served_never_reaches_the_engine(server, messages, error, text):
    with pytest.raises(error, match=text):
        server.client.chat(messages)
    assert not server.engine.jobs


def test_a_text_model_says_that_it_is_one(start):
    with pytest.raises(UnsupportedError, match=r"parts\[1\]: images is not .* only text"):
        start().client.chat([user(["Hi", PNG])])


def test_the_limits_and_the_capability_are_reported(server):
    model = server.client.get_model()
    limits = model.limits
    assert (limits.max_image_bytes, limits.max_image_pixels, limits.max_images) == (
        24e6,
        2**27,
        256,
    )
    assert server.http.get("/v1/models").json()["data"][0]["capabilities"]["vision"]


def test_an_image_is_decoded_once_for_each_salt_and_never_on_the_loop(server):
    threads, real = [], decoding.decoded
    picture = png(seed=70)

    def spy(image):
        threads.append(threading.current_thread().name)
        return real(image)

    keys = []
    with patch.object(decoding, "decoded", spy):
        for data, salt in [(picture, ""), (picture, ""), (picture, "a"), (png(seed=71), "")]:
            server.client.chat([user([data]), assistant("Yes."), user("Why?")], cache_salt=salt)
            keys.append(server.engine.jobs[-1].prompt.spans[0].image.key)
    assert [name.partition("_")[0] for name in threads] == ["images"] * 3
    assert (keys[0], len(set(keys))) == (keys[1], 3)


def test_no_more_is_decoded_for_a_caller_that_has_left(server):
    decoded, real, lock = [], decoding._as_rgb, threading.Lock()

    def held(picture):
        with lock:
            decoded.append(picture)
            return real(picture)

    with patch.object(decoding, "_as_rgb", held):
        with lock:
            with pytest.raises(DeadlineExceededError):
                server.client.tokenize_chat([user([png(seed=n) for n in range(80, 90)])], timeout=1)
            wait_for(lambda: not server.service.lifecycle.calls, "the call to end")
        server.service._preparer.threads._pools[Pool.IMAGES].shutdown()
    assert len(decoded) == 1


def test_images_far_past_the_context_are_not_decoded(server):
    before = server.metric("tokenwire_image_cache_lookups_total")
    with pytest.raises(ContextLengthError, match="or more"):
        server.client.chat([user([png(600, 600)] * 20)])
    assert server.metric("tokenwire_image_cache_lookups_total") - before == 3


@pytest.mark.parametrize("kept", range(1, 30, 2))
def test_truncation_takes_an_image_whole_or_not_at_all(server, kept):
    messages = [user([PNG, "between", png(seed=1), "the end"])]
    whole = server.client.tokenize_chat(messages)
    server.client.chat(messages, truncate_prompt_tokens=kept)
    prompt = server.engine.jobs[-1].prompt
    cut = whole.count - len(prompt.ids)
    assert prompt.ids == [whole.token_ids[0], *whole.token_ids[cut + 1 :]]  # The BOS stays.
    assert cut in (max(whole.count - kept, 0), *(span.end - 1 for span in whole.image_spans))
    left = [(span.start - cut, span.end - cut) for span in whole.image_spans if span.start > cut]
    assert [(span.start, span.end) for span in prompt.spans] == left
    assert len(prompt.ids) <= kept


def test_the_terminal_sends_an_image_with_the_first_message(server):
    folder = files.new_folder({"a.png": PNG, "b.png": "junk"})
    command = ("chat", "--target", server.target, "--image")
    assert b"Yes." in tokenwire(*command, folder / "a.png", input="What?\nWhy?\n").stdout
    assert (len(server.engine.jobs), seen(server)) == (2, [PNG])
    assert "b.png: is not a PNG" in refusal(*command, folder / "b.png")
    assert "Cannot read" in refusal(*command, folder / "c.png")
