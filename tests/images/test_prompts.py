"""The ids of conversations with images, against mistral-common and transformers."""

import json
import re
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from harness import hub
from harness.processes import SMOLVLM
from tests.support import checkpoints, files, parity
from tests.support.examples import PAY, TOOL_ROUND, assistant, result, user
from tests.support.pictures import data_url, png, seeing_tokenizer, url_part
from tests.support.prompts import prompt_ids, spelled, tokenize_chat
from tests.support.server import load
from tokenwire import InvalidRequestError, UnsupportedError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Conversation, Image, Message, TextPart

MISTRAL_FILES = {
    "v3": lambda: checkpoints.TEKKEN_WITH_IMAGES,
    "v7 sentencepiece": lambda: next(files.MISTRAL_DATA.glob("*.model.v7m1")),
    **{f"v{n}": lambda n=n: files.tekken_file(n, with_images=True) for n in (7, 11, 13, 15)},
}
SIZES = [(1, 1), (16, 16), (17, 29), (640, 480), (1541, 3), (30, 2500)]


def text(words):
    return {"type": "text", "text": words}


def image(width=90, height=40):
    return url_part(data_url(png(width, height)))


@pytest.fixture(scope="module")
def smolvlm():
    return hub.snapshot(SMOLVLM, ["*.json", "*.txt"])


def mistrals_ids(reference, messages, **options):
    # Resizing needs OpenCV, and has no part in the ids.
    with patch("mistral_common.tokens.tokenizers.image.transform_image", return_value=np.empty(0)):
        request = ChatCompletionRequest.from_openai(messages, **options)
        return reference.encode_chat_completion(request).tokens


@pytest.mark.parametrize("name", MISTRAL_FILES)
def test_mistral_ids_are_the_librarys(name):
    path = MISTRAL_FILES[name]()
    model, reference = load(path), MistralTokenizer.from_file(path)
    system = {"role": "system", "content": "Be brief."}
    chats = [
        *([user([text("What is it?"), image(*size)])] for size in SIZES),
        [user([image()])],
        [system, user([text("a"), image(), text("b"), text("c"), image(20, 300), image()])],
        [user([image()]), user("And?"), user([text("This:"), image(50, 50)])],
        [system, user([image(), text("Hi")]), assistant("Yes."), user("Why?")],
    ]
    for messages in chats:
        assert prompt_ids(model, messages) == mistrals_ids(reference, messages)


def test_a_tools_image_is_shown_where_the_format_has_a_place_for_it():
    messages = [*TOOL_ROUND[:2], result([text("Here:"), image()])]
    reference = MistralTokenizer.from_file(seeing_tokenizer())
    expected = mistrals_ids(reference, messages, tools=[PAY])
    assert prompt_ids(load(seeing_tokenizer()), messages, tools=[PAY]) == expected
    with pytest.raises(
        UnsupportedError, match=r"messages\[2\].parts\[1\]: .* only in user messages"
    ):
        prompt_ids(load(files.tekken_file(13, with_images=True)), messages, tools=[PAY])


_parts = st.sampled_from(["[IMG]", "[IMG_END] a", "\n"]) | st.tuples(*[st.integers(1, 99)] * 2)


@given(st.lists(st.lists(_parts, min_size=1, max_size=4), min_size=1, max_size=3))
def test_spans_hold_each_images_grid_and_text_forges_none(contents):
    model, messages, grids = load(seeing_tokenizer()), [], {}
    for content in contents:
        for position, part in enumerate(content):
            if isinstance(part, tuple):
                rows = ["[IMG]" * -(-part[0] // 28)] * -(-part[1] // 28)
                grids[len(messages), position] = "[IMG_BREAK]".join(rows) + "[IMG_END]"
        parts = [png(*item) if isinstance(item, tuple) else item for item in content]
        messages += [user(parts), assistant("[IMG]")]
    found = tokenize_chat(model, messages[:-1]).result
    ids, spans = found.token_ids[:], found.image_spans
    shown = {(s.message_index, s.part_index): spelled(model, ids[s.start : s.end]) for s in spans}
    assert shown == grids
    assert ids.count(model.tokenizer.token_id("[IMG]")) == "".join(grids.values()).count("[IMG]")


def test_a_mistral_tokenizer_needs_neither_torch_nor_opencv():
    code = """
import sys
from pathlib import Path
sys.modules.update(torch=None, cv2=None, transformers=None)
from tests.support import pictures, prompts, server
messages = [{"role": "user", "content": [pictures.png(56, 28)]}]
model = server.load(Path(sys.argv[1]))
print(prompts.spelled(model, prompts.prompt_ids(model, messages)))
"""
    shown = subprocess.check_output([sys.executable, "-c", code, seeing_tokenizer()], text=True)
    assert "[INST][IMG][IMG][IMG_END][/INST]" in shown


@pytest.mark.parametrize("name", parity.cases("smolvlm-256m"))
def test_without_an_engine_the_ids_are_vllms(smolvlm, name):
    case = parity.cases("smolvlm-256m")[name]
    assert prompt_ids(load(smolvlm), case["body"]["messages"]) == case["expect"]["prompt_token_ids"]


@pytest.mark.parametrize("is_special", [True, False])
def test_no_roles_text_can_spell_the_image_token(smolvlm, is_special):
    content = {path.name: path for path in smolvlm.glob("*.json") if "tokens" not in path.name}
    for name in ("tokenizer.json", "tokenizer_config.json") if not is_special else ():
        pattern = r'("content": "<image>",[^}]*"special": )true'
        content[name] = json.loads(re.sub(pattern, r"\1false", content[name].read_text()))
        content[name].pop("additional_special_tokens", None)
    model = load(files.new_folder(content))
    typed = [{"role": "system", "content": "<image>"}, user("<image>"), assistant("<image>")]
    alone = prompt_ids(model, [user([png(120, 30)])])
    beside = prompt_ids(model, [*typed, user([png(120, 30), "<image>"])])
    assert beside.count(49190) == alone.count(49190) == 5 * 64


def test_without_marker_protection_a_typed_placeholder_is_refused(smolvlm):
    with pytest.raises(InvalidRequestError, match=r"has 1 images, .* places for 2"):
        prompt_ids(load(smolvlm, no_marker_protection=True), [user([png(), "<image>"])])


def test_earlier_turns_keep_their_sampled_ids_beside_images():
    model = load(seeing_tokenizer())
    sampled = [
        *(token_id for letter in "the end" for token_id in model.tokenizer.encode_text(letter)),
        2,
    ]
    first = [user(["Look", png()])]
    found = tokenize_chat(
        model, [*first, assistant("the end", token_ids=sampled), user([png(9, 9)])]
    )
    opening = prompt_ids(model, first) + sampled
    assert (found.token_reuse.kept, found.result.token_ids[: len(opening)]) == ([1], opening)
    last = found.result.image_spans[1]
    assert spelled(model, found.result.token_ids[last.start : last.end]) == "[IMG][IMG_END]"


@pytest.mark.parametrize(
    ("name", "placeholder", "roles"),
    [
        ("gemma3", "<start_of_image>", {"user", "tool"}),  # A result becomes a user's turn.
        ("gemma4", "<|image|>", {"user"}),
        ("gemma4_v10", "<|image|>", {"user", "tool"}),
        ("inkling", "<|content_image|><|unused_200054|><|end_message|>", {"user"}),
        ("glm5_3_flash", "<|begin_of_image|><|image|><|end_of_image|>", {"user", "tool"}),
        ("qwen2_5_vl", "<|vision_start|><|image_pad|><|vision_end|>", {"user", "tool"}),
        ("qwen3_6", "<|vision_start|><|image_pad|><|vision_end|>", {"user", "tool"}),
    ],
)
def test_a_templates_placeholder_is_found(name, placeholder, roles):
    template = files.trl_templates()[name]
    model = load(files.folder_for_template(template))
    found = model.renderer.placeholder
    assert (spelled(model, found.ids), found.roles) == (placeholder, roles)
    parts = [text("a"), {"type": "image"}, text("b")]
    options = {"bos_token": "<bos>", "eos_token": "<|im_end|>", "add_generation_prompt": True}
    (expected,), _ = render_jinja_template([[user(parts)]], chat_template=template, **options)
    conversation = Conversation([Message("user", [TextPart("a"), Image(b""), TextPart("b")])])
    assert spelled(model, model.renderer.render(conversation).ids) == expected


@pytest.mark.parametrize(
    ("content", "settings", "reason"),
    [
        ({"params.json": {"dim": 8}}, {}, "reads only text"),
        (
            {"params.json": {"vision_encoder": {"patch_size": 14}}},
            {"text_only": True},
            "--text-only",
        ),
        ({"params.json": {"vision_encoder": {"patch_size": 14}}}, {}, None),
    ],
)
def test_the_checkpoint_decides_whether_images_are_served(content, settings, reason):
    model = load(files.new_folder({"tekken.json": seeing_tokenizer(), **content}), **settings)
    found = model.missing.get(Capability.IMAGES)
    assert reason in found if reason else found is None


def test_a_vision_model_whose_processor_is_missing_still_serves_text(smolvlm):
    content = {path.name: path for path in smolvlm.glob("*.json") if "processor" not in path.name}
    model = load(files.new_folder(content))
    assert "processor does not load" in model.missing[Capability.IMAGES]
    assert "User: Hi" in spelled(model, prompt_ids(model, [user("Hi")]))


def test_the_processors_template_serves_only_requests_with_images(smolvlm):
    content = {path.name: path for path in smolvlm.glob("*.json")}
    config = json.loads(content["tokenizer_config.json"].read_text())
    content["tokenizer_config.json"] = config | {"chat_template": files.trl_templates()["qwen2_5"]}
    model, pictured = load(files.new_folder(content)), [user([png(120, 30)])]
    assert "<tool_call>" in spelled(model, prompt_ids(model, TOOL_ROUND))
    assert prompt_ids(model, pictured) == prompt_ids(load(smolvlm), pictured)
    with pytest.raises(UnsupportedError, match=r"parts\[0\]: cannot be sent with tools"):
        prompt_ids(model, pictured, tools=[PAY])
