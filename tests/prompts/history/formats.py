"""Every real template and each version of Mistral's format, as a model and as its own library."""

import json
from copy import deepcopy
from functools import cache

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.prompts.jinja.test_real_templates import reference, reference_text
from tests.support import files
from tests.support.prompts import prompt_ids, spelled
from tests.support.server import load

MISTRAL = {f"mistral-v{version}": version for version in (1, 2, 3, 7, 11, 13, 15)}
# FireFunction's template reads its tools from a variable of its own.
FORMATS = [name for name in (*files.all_templates(), *MISTRAL) if "firefunction" not in name]
HERMES_3 = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
_mistral = cache(MistralTokenizer.from_file)


def model_of(name):
    if name in MISTRAL:
        return load(files.mistral_file(MISTRAL[name]))
    return load(files.folder_for_template(files.all_templates()[name]))


def text_of(name, messages, **options):
    return spelled(model_of(name), prompt_ids(model_of(name), messages, **options))


def reference_ids(name, messages, tools):
    """None if transformers or mistral-common refuses the history."""
    messages = deepcopy(messages)
    if name not in MISTRAL:
        for message in messages:
            message["content"] = message["content"] or ""
            if thought := message.get("reasoning"):
                message |= {"reasoning_content": thought, "thinking": thought}
        text = reference_text(name, messages, {"tools": tools})
        return text and reference(name).encode(text, add_special_tokens=False)
    names = {c["id"]: c["function"]["name"] for m in messages for c in m.get("tool_calls", ())}
    for message in messages:
        message |= {"name": names[message["tool_call_id"]]} if message["role"] == "tool" else {}
    try:
        request = ChatCompletionRequest.from_openai(messages, tools=json.loads(json.dumps(tools)))
        return _mistral(files.mistral_file(MISTRAL[name])).encode_chat_completion(request).tokens
    except Exception:
        return None
