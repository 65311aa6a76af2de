"""Parsers borrowed from vLLM, on replies that each family's real template wrote."""

import json

import pytest

from harness.processes import SMOLLM2
from tests.support import files
from tests.support.replies import gist, parsed_calls, plan_for, read, written
from tests.support.scripted import ScriptedEngine
from tests.support.server import load
from tokenwire_server.app.loading.vllm_setup import read_engine_flags
from tokenwire_server.startup import StartupError

CALLS = [("note", {"s": "it's é"}), ("pay", {"zone": "Graz", "amount": 5})]
# For each parser: a template, and the token that ends a turn with calls.
FAMILIES = {
    "glm45": ("glm4moe", "<|observation|>"),
    "gemma4": ("gemma4", "<|tool_response>"),
    "qwen3_coder": ("qwen3_coder", "<|im_end|>"),
}


def borrowing(template, eos, **settings):
    source = files.folder_for_template(files.trl_templates()[template], eos)
    config = json.loads((files.hub_files(SMOLLM2) / "config.json").read_text())
    config = {key: value for key, value in config.items() if not key.endswith("token_id")}
    folder = files.new_folder({**{p.name: p for p in source.iterdir()}, "config.json": config})
    model = load(folder, **settings)
    return model.with_engine(ScriptedEngine(model.tokenizer))


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_read_back_under_any_chunking(name):
    model = borrowing(*FAMILIES[name], tool_call_parser=f"vllm:{name}")
    ids = written(model, calls=CALLS)
    for steps in ([ids], [[i] for i in ids]):
        assert parsed_calls(read(model, steps)) == CALLS
    answer = [*model.tokenizer.encode_text("Plain <words>."), ids[-1]]
    assert gist(read(model, [answer]))[1:3] == ("Plain <words>.", [])
    assert "%json" in plan_for(model, tool_choice="required").choices[0].job.sampling.grammar


def test_reasoning_is_read_back():
    model = borrowing("qwen3", "<|im_end|>", reasoning_parser="vllm:qwen3")
    choice = read(model, [written(model, "See.", CALLS, reasoning="Hm.")])
    assert [text.strip() for text in gist(choice)[:2]] == ["Hm.", "See."]
    assert parsed_calls(choice) == CALLS


def test_a_name_that_vllm_lacks_stops_start_up():
    with pytest.raises(StartupError, match="vLLM cannot provide --tool-call-parser vllm:nope"):
        borrowing("qwen3", "<|im_end|>", tool_call_parser="vllm:nope")


PLUGIN = """
from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser

@ReasoningParserManager.register_module("plugged_in")
class Parser(DeepSeekR1ReasoningParser):
    pass
"""


def test_a_reasoning_parser_from_a_plugin_can_be_named():
    plugin = files.new_folder({"my_parser.py": PLUGIN}) / "my_parser.py"
    read_engine_flags(["--reasoning-parser-plugin", str(plugin)])
    model = borrowing("qwen3", "<|im_end|>", reasoning_parser="plugged_in")
    choice = read(model, [written(model, "See.", reasoning="Hm.")])
    assert [text.strip() for text in gist(choice)[:2]] == ["Hm.", "See."]
