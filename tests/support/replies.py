"""Replies as a model family's own template writes them, and their reading without a server."""

import json
from itertools import takewhile

from tests.support import files
from tests.support.examples import NOTE, PAY, PING, assistant, call, user
from tests.support.prompts import prompt_ids, spelled
from tests.support.scripted import ScriptedEngine
from tests.support.server import load
from tokenwire import _calls
from tokenwire.wire.fold import fold_chat
from tokenwire_server.chat.job import Step
from tokenwire_server.service.generation.chat import ChatEncoder, ChatPlan
from tokenwire_server.service.reply_parts import chat_chunk

TOOLS = [PAY, NOTE, PING]


def template(name, **options):
    return lambda: files.folder_for_template(files.trl_templates()[name], **options)


# For each family: its files, the parser that must be chosen, and whether a turn has several calls.
FAMILIES = {
    "qwen2.5": (template("qwen2_5"), "hermes", True),
    "qwen3": (template("qwen3"), "hermes", True),
    "qwen3-markers-as-text": (template("qwen3", plain_markers=False), "hermes", True),
    "qwen3-coder": (template("qwen3_coder"), "qwen3_xml", True),
    "qwen3.5": (template("qwen3_5_think"), "qwen3_xml", True),
    "llama3.1": (template("llama3_1", eos="<|eot_id|>"), "llama3_json", False),
    "mistral-tekken-v3": (lambda: files.TEKKEN, "mistral", True),
    **{
        f"mistral-v{version}": (
            lambda version=version: files.mistral_file(version),
            "mistral",
            True,
        )
        for version in (2, 3, 7, 11, 13, 15)
    },
}


def model_of(family):
    model = load(FAMILIES[family][0]())
    return model.with_engine(ScriptedEngine(model.tokenizer, context_length=10**7))


def written(model, text="", calls=(), reasoning=None):
    """The ids that follow the prompt when the template writes this assistant turn, to its EOS."""
    made = [call(name, arguments, f"call0000{n}") for n, (name, arguments) in enumerate(calls)]
    turn = assistant(text, *made, reasoning=reasoning)
    prompt = prompt_ids(model, [user("Hi")], tools=TOOLS)
    whole = prompt_ids(model, [user("Hi"), turn], tools=TOOLS, add_generation_prompt=False)
    ids = whole[len(prompt) :]
    if whole[: len(prompt)] != prompt:  # The turn's first token has merged with the prompt's last.
        rest = spelled(model, whole).removeprefix(spelled(model, prompt))
        ids = model.tokenizer.encode(rest, add_special=False, parse_special=True)
    eos = model.tokenizer.eos_token_id  # Some templates leave it for the next turn to write.
    return [*takewhile(eos.__ne__, ids), eos]


def plan_for(model, prefill=None, **options):
    messages = [user("Hi")]
    if prefill is not None:
        messages, options = (
            [*messages, assistant(prefill)],
            {"continue_final_message": True, **options},
        )
    plan = ChatPlan(model, _calls.chat(messages, {"tools": TOOLS, **options}).request, None)
    plan.prepare()
    return plan


def read(model, steps, **options):
    """The choice that these engine steps make, as a unary call would return it."""
    plan, chunks = plan_for(model, max_tokens=sum(map(len, steps)), **options), []
    encoder = ChatEncoder(plan, repeats_usage=True)
    for ids in steps:
        delta = plan.choices[0].feed(Step(ids))
        chunks += map(chat_chunk, encoder.encode(delta, "initial"))
        if delta.finish:
            break
    return fold_chat(chunks).choices[0]


def gist(choice):
    message = choice.message
    calls = [(made.name, made.arguments) for made in message.tool_calls]
    return message.reasoning, message.content, calls, choice.finish_reason


def parsed_calls(choice):
    return [(made.name, json.loads(made.arguments)) for made in choice.message.tool_calls]
