"""Thoughts and calls that templates write in ways of their own, or not at all."""

import pytest

from harness.processes import GRANITE
from tests.support import files, stand_ins
from tests.support.examples import assistant, tool, user
from tests.support.families import TIDE, Family, Turn, as_turn, assert_read_back, family
from tests.support.prompts import prompt_ids, spelled
from tests.support.replies import read
from tests.support.scripted import ScriptedEngine
from tests.support.server import load


@pytest.mark.parametrize("name", ["apertus", "kimi_k2", "kimi_k2_thinking", "minimax_m3"])
def test_a_template_beyond_trls_is_read_back(name):
    assert any(turn.calls for turn in family(name).turns)
    assert_read_back(family(name))


@pytest.mark.parametrize("template", [stand_ins.XML, stand_ins.XML_ON_LINES], ids=["bare", "named"])
def test_nested_tags_of_other_spellings_are_read_back(template):
    subject = Family(template)
    assert any(turn.calls for turn in subject.turns)
    assert_read_back(subject)


def test_only_the_schema_tells_what_nested_tags_hold():
    number, text = {"type": "integer"}, {"type": "string"}
    row = {"type": "object", "properties": {"zip": text, "count": number}}
    tools = [tool("save", rows={"type": "array", "items": row}, none={"type": "array"})]
    turn = Turn(calls=(("save", {"rows": [{"zip": "12", "count": 12}], "none": []}),))
    subject = family("minimax_m3")
    assert as_turn(subject.read(subject.ids_of(turn), tools=tools)) == turn


def test_a_call_keeps_the_id_that_names_its_tool():
    subject = family("kimi_k2")
    (made,) = subject.read(subject.ids_of(Turn(calls=(TIDE,)))).message.tool_calls
    history = [user("Hi"), assistant("", {"id": made.id, "function": {"name": made.name}})]
    history[1]["tool_calls"][0]["function"]["arguments"] = made.arguments
    ids = prompt_ids(subject.model, history, add_generation_prompt=False)
    assert "functions.get_tide:0" in spelled(subject.model, ids)


@pytest.mark.parametrize(
    ("name", "opener", "closer"),
    [("apertus", "<|inner_prefix|>", "<|inner_suffix|>"), ("ministral_3", "[THINK]", "[/THINK]")],
)
def test_a_thought_that_is_a_block_of_the_content(name, opener, closer):
    subject, reply = family(name), f"{opener}2 and 2.{closer}4"
    assert as_turn(subject.read(subject.encode(reply))) == Turn("2 and 2.", "4")
    history = [user("Hi"), assistant("4", reasoning="2 and 2.")]
    ids = prompt_ids(subject.model, history, add_generation_prompt=False)
    assert reply in spelled(subject.model, ids)


@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [("<think>It is 4.", "", "<think>It is 4."), ("<think>Hm.</think>It is 4.", "Hm.", "It is 4.")],
)
def test_a_model_that_was_not_shown_to_think_must_close_a_thought(reply, reasoning, text):
    model = load(files.hub_files(GRANITE))
    model = model.with_engine(ScriptedEngine(model.tokenizer, context_length=10**7))
    ids = model.tokenizer.encode(reply, add_special=False, parse_special=True)
    message = read(model, [[each] for each in (*ids, model.tokenizer.eos_token_id)]).message
    assert message.reasoning == reasoning
    assert message.content.removeprefix("<think>") == text.removeprefix("<think>")
