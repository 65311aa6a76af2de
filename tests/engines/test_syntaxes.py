"""A small real model, held by a grammar, makes valid calls in syntaxes that it never learnt.

It also thinks within a budget in them. test_agents.py has the fourth, Hermes's JSON.
"""

import json
from pathlib import Path

import jsonschema
import pytest
from huggingface_hub import hf_hub_download

from harness.processes import SMOLLM2
from tests.support import files
from tests.support.commands import real_server
from tests.support.examples import tool, user
from tokenwire import Client

FORECAST = tool(
    "forecast",
    strict=True,
    city={"type": "string", "pattern": "^[A-Z][a-z]{2,8}$", "description": "Where."},
    days={"type": "integer", "minimum": 1, "maximum": 9, "description": "How long."},
    units={"type": "array", "items": {"enum": ["C", "F"]}, "minItems": 1, "maxItems": 2},
)
# SmolLM2 has special tokens to spare. They take the places of Gemma 4's.
SPARE = {
    "<|tool_call>": "<issue_start>",
    "<tool_call|>": "<issue_comment>",
    '<|"|>': "<file_sep>",
    "<|tool_response>": "<issue_closed>",
    "<turn|>": "<|im_end|>",
    "<|channel>": "<jupyter_start>",
}


def folder(name, spares=SPARE):
    template = files.trl_templates()[name]
    for marker, spare in spares.items():
        template = template.replace(marker, spare)
    content = {path.name: path for path in files.hub_files(SMOLLM2).iterdir()}
    content["model.safetensors"] = Path(hf_hub_download(SMOLLM2, "model.safetensors"))
    vocabulary = json.loads(content["tokenizer.json"].read_text())["model"]["vocab"]
    ends = {"eos_token_id": [vocabulary["<|im_end|>"], vocabulary["<issue_closed>"]]}
    return files.new_folder(
        content | {"chat_template.jinja": template, "generation_config.json": ends}
    )


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("qwen3_coder", "<tool_call>\n<function=forecast>\n<parameter=city>\n"),
        ("olmo3_instruct", '<function_calls>forecast(city="'),
        ("gemma4", "<issue_start>call:forecast{city:<file_sep>"),
    ],
    ids=["tags", "python", "own quote"],
)
def test_a_forced_call_ends_on_the_models_own_end_id(engine, name, start):
    with real_server(engine, folder(name)) as server, Client(server.target) as llm:
        end, thinking = llm.tokenize("<issue_closed><jupyter_start>").token_ids
        reply = llm.chat(
            [user("What is the weather in Lyon for 3 days, in C?")],
            tools=[FORECAST],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=120,
            logit_bias={end: 100, thinking: -100},  # It would never finish a thought.
            return_token_ids=True,
        )
        assert llm.detokenize(reply.token_ids).lstrip().startswith(start)
    (made,) = reply.tool_calls
    assert (made.name, reply.text, reply.finish_reason) == ("forecast", "", "tool_calls")
    jsonschema.validate(json.loads(made.arguments), FORECAST["function"]["parameters"])
    assert reply.token_ids[-1] == end


VERDICT = {
    "type": "object",
    "properties": {"prime": {"type": "boolean"}},
    "required": ["prime"],
    "additionalProperties": False,
}
HARMONY = {
    **{"<|start|>": "<|im_start|>", "<|end|>": "<issue_start>", "<|return|>": "<|im_end|>"},
    **{"<|channel|>": "<jupyter_start>", "<|message|>": "<jupyter_text>"},
    "<|call|>": "<issue_closed>",
}


@pytest.mark.parametrize(
    ("name", "spares", "urges"),
    [
        ("qwen3_6", {}, {"</": -100}),
        ("gemma4_v5", SPARE | {"<channel|>": "<filename>"}, {"<jupyter_start>": 100}),
        ("gptoss", HARMONY, {"analysis": 100}),
    ],
    ids=["tags as text", "special tokens", "channels"],
)
def test_a_thought_ends_at_its_budget_and_the_answer_follows_a_schema(engine, name, spares, urges):
    """The biases make a model think that never learnt to."""
    with real_server(engine, folder(name, spares)) as server, Client(server.target) as llm:
        urges = urges | {"<filename>": -100, "<issue_start>": -100}
        bias = {llm.tokenize(text).token_ids[0]: value for text, value in urges.items()}
        options = {"n": 2, "temperature": 0, "max_tokens": 80, "logit_bias": bias}
        for budget in (0, 16):
            reply = llm.parse(
                [user("Is 91 a prime?")], VERDICT, thinking_token_budget=budget, **options
            )
            assert reply.usage.reasoning_tokens == 2 * budget
            for choice in reply.choices:
                assert bool(choice.reasoning) == bool(budget)
                assert llm.count(choice.reasoning) <= budget
                jsonschema.validate(json.loads(choice.text), VERDICT)
