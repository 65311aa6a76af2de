"""An image's size for each request. tests/engines compares the results with transformers'."""

from types import SimpleNamespace

import pytest

from tests.support.examples import user
from tests.support.pictures import data_url, png, seeing_tokenizer
from tests.support.server import CHAT, RESPONSES
from tokenwire import InvalidRequestError
from tokenwire_server.chat.conversation import Image
from tokenwire_server.images.sizes import options_for, settings_of

QWEN = {"size": {"shortest_edge": 3136, "longest_edge": 1_000_000}}
SMOLVLM = {"size": {"longest_edge": 2048}, "do_image_splitting": True}
GEMMA3 = {"size": {"height": 896, "width": 896}, "do_pan_and_scan": False}


def options(stated, asked=None, is_low=False, operators=None):
    processor = SimpleNamespace(image_processor=SimpleNamespace(to_dict=lambda: stated))
    image = Image(b"", is_low_detail=is_low, processor_options=asked)
    return options_for(image, settings_of(processor, operators))


def part(size, detail):
    return {"type": "image_url", "image_url": {"url": data_url(png(*size)), "detail": detail}}


def test_low_detail_is_the_image_within_512_pixels_under_a_key_of_its_own(start):
    server = start(seeing_tokenizer())
    server.say("Yes.")

    def ask(size, detail):
        count = server.post(CHAT, messages=[user([part(size, detail)])]).json()["usage"]
        return count["prompt_tokens"], server.engine.jobs[-1].prompt.spans[0].image.key

    high, low, auto = (ask((1024, 256), detail) for detail in ("high", "low", "auto"))
    assert high == auto
    assert low[0] == ask((512, 128), "high")[0] < high[0]
    assert low[1] != high[1]
    assert server.client.tokenize_chat([user([part((1024, 256), "low")])]).count == low[0]
    image = {"type": "input_image", "image_url": data_url(png(1024, 256)), "detail": "low"}
    assert server.post(RESPONSES, input=[user([image])]).json()["usage"]["input_tokens"] == low[0]


@pytest.mark.parametrize("detail", ["low", "high"])
def test_a_rendered_chat_keeps_its_images_size(start, detail):
    server, messages = start(seeing_tokenizer()), [user([part((1024, 256), detail)])]
    rendered = server.post(f"{CHAT}/render", messages=messages, max_tokens=1).json()
    server.post("/inference/v1/generate", **rendered).raise_for_status()
    server.post(messages=messages, max_tokens=1).raise_for_status()
    by_ids, by_chat = (job.prompt.spans[0] for job in server.engine.jobs)
    assert (by_ids.image.key, by_ids.end) == (by_chat.image.key, by_chat.end)
    rendered["features"]["kwargs_data"]["image"] = [data_url(png()).partition(",")[2]]
    error = server.post("/inference/v1/generate", **rendered).json()["error"]
    assert error["param"] == "features.kwargs_data.image[0]"


def test_errors_name_the_bodys_fields(start):
    server = start(seeing_tokenizer())
    refusal = server.post(CHAT, messages=[user([part((9, 9), "tiny")])])
    assert refusal.json()["error"]["param"] == "messages[0].content[0].image_url.detail"
    messages = [user([part((9, 9), "auto")])]
    refusal = server.post(CHAT, messages=messages, mm_processor_kwargs={"max_pixels": 9})
    assert refusal.json()["error"]["param"] == "mm_processor_kwargs.max_pixels"


def test_a_size_is_given_whole_and_in_every_spelling_that_the_server_has():
    lowered = {"size": {"shortest_edge": 2000, "longest_edge": 2000}}
    assert options(QWEN, {"max_pixels": 2000}) == lowered
    assert options(QWEN, {"size": {"longest_edge": 2000}}, operators={"max_pixels": 9000}) == {
        **lowered,
        "max_pixels": 2000,
    }
    assert options(SMOLVLM, is_low=True) == {"do_image_splitting": False}
    assert options(GEMMA3, is_low=True) == {}


@pytest.mark.parametrize(
    ("stated", "asked"),
    [
        (QWEN, {"min_pixels": 10**12}),
        (QWEN, {"max_pixels": "9"}),
        (QWEN, {"size": {"height": 5}}),
        (QWEN, {"patch_size": 1}),
        (SMOLVLM, {"size": {"longest_edge": 4096}}),
        (SMOLVLM, {"max_pixels": 1000}),
        (GEMMA3, {"size": {"height": 28, "width": 28}}),
        (GEMMA3, {"do_pan_and_scan": True}),
    ],
)
def test_nothing_can_be_raised_or_reach_a_tower_that_it_would_break(stated, asked):
    with pytest.raises(InvalidRequestError, match=f"processor_options.{min(asked)}"):
        options(stated, asked)
