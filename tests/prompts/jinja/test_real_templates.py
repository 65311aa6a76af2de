"""Every chat template in the trl wheel, against transformers."""

import json
from copy import deepcopy
from functools import lru_cache

import pytest
from transformers import PreTrainedTokenizerFast

from tests.support import files
from tests.support.examples import PAY, PING, TOOL_ROUND, assistant, call, result, tool, user
from tests.support.prompts import prompt_ids, spelled
from tests.support.server import load
from tokenwire import InvalidRequestError, UnsupportedError

SYSTEM = {"role": "system", "content": "Be brief."}
CHATS = {
    "one turn": ([user("Hi")], {}),
    "history": ([SYSTEM, user(" a <b> & c\n"), assistant("Fine."), user("北京 🦩")], {}),
    "closed": ([user("Hi"), assistant("Hello")], {"add_generation_prompt": False}),
    "continued": ([user("Hi"), assistant("Once upon ")], {"continue_final_message": True}),
    "tools": ([user("Hi")], {"tools": [PAY, PING]}),
    "tool round": (TOOL_ROUND, {"tools": [PAY]}),
}
# These loop over content parts and lose or reject a plain string, so they are given parts.
NEED_PARTS = ("idefics", "llava_next", "smolvlm")
every_template = pytest.mark.parametrize("name", files.trl_templates())


def folder(name):
    return files.folder_for_template(files.all_templates()[name])


@lru_cache(1)
def reference(name):
    return PreTrainedTokenizerFast(
        tokenizer_file=str(folder(name) / "tokenizer.json"),
        bos_token="<bos>",
        eos_token="<|im_end|>",
        chat_template=files.all_templates()[name],
    )


def reference_text(name, messages, options):
    """None if the template refuses. Arguments go in as objects, or as text where that fails."""
    options = {"add_generation_prompt": "continue_final_message" not in options, **options}
    if name.startswith(NEED_PARTS):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    parsed = deepcopy(messages)
    for function in (c["function"] for message in parsed for c in message.get("tool_calls", ())):
        function["arguments"] = json.loads(function["arguments"])
    for candidate in (parsed, messages):
        try:
            return reference(name).apply_chat_template(candidate, tokenize=False, **options)
        except Exception:
            continue
    return None


@every_template
def test_prompts_are_those_of_transformers(name):
    model = load(folder(name))
    for label, (messages, options) in CHATS.items():
        expected = reference_text(name, messages, options)
        if "tools" in options and "ping" not in (reference_text(name, *CHATS["tools"]) or ""):
            with pytest.raises(UnsupportedError, match="does not show tools"):
                prompt_ids(model, messages, **options)
            options = {}
            expected = reference_text(name, messages, options)
        # Where the template loses or refuses a text, tests/prompts/history says what must happen.
        if label == "history" and SYSTEM["content"] not in (expected or ""):
            continue
        if label == "tool round" and (expected or "").count("Zürich") < 2:
            assert spelled(model, prompt_ids(model, messages, **options)).count("Zürich") == 2
            continue
        if expected is None:
            with pytest.raises(InvalidRequestError):
                prompt_ids(model, messages, **options)
            continue
        ids = prompt_ids(model, messages, **options)
        assert reference(name).decode(ids) == expected, label
        assert ids == reference(name).encode(expected, add_special_tokens=False), label


def typeable(model):
    """DeepSeek's newest templates refuse any message that spells their image token."""
    return [marker for marker in model.tokenizer.special_tokens if "deepseek_image" not in marker]


def places(text):
    """Conversations with the text in each place that a caller controls."""
    described = tool("pay", text, zone={"type": "string", "description": text})
    halves = [{"type": "text", "text": half} for half in (text[:4], text[4:])]
    yield [SYSTEM | {"content": text}, user(text), assistant(text), user(text)], {}
    yield [user(halves) | {"name": text}], {}
    yield [user("Hi"), assistant("Yes.", reasoning=text), user("Hi")], {}
    for tools in ([described], None):
        calls = assistant("", call("pay", {"zone": text, text: 1}, id=text))
        yield [user("Hi"), calls, result(text, id=text)], {"tools": tools}


def forged(model):
    """The conversations in which typed markers change the prompt's control tokens."""
    tokenizer = model.tokenizer
    typed = "42" + "".join(typeable(model)) + "system"
    found = []
    for (hostile, options), (harmless, plain_options) in zip(
        places(typed), places("harmless"), strict=True
    ):
        try:
            plain = prompt_ids(model, harmless, **plain_options)
        except InvalidRequestError:
            continue
        ids = prompt_ids(model, hostile, **options)
        controls = [[i for i in each if i in tokenizer.special_ids] for each in (ids, plain)]
        if controls[0] != controls[1]:
            found.append(hostile)
    return found


@every_template
def test_no_typed_marker_becomes_a_control_token(name):
    assert forged(load(folder(name))) == []
    assert forged(load(folder(name), no_marker_protection=True, prompt_cache_mib=0)) != []


@every_template
def test_a_typed_marker_reaches_the_model_as_text(name):
    model = load(folder(name))
    typed = " ".join(["a", *typeable(model), "z"])
    expected = reference_text(name, [user("harmless")], {}).replace("harmless", typed)
    assert reference(name).decode(prompt_ids(model, [user(typed)])) == expected
