"""Histories that formats would show wrongly or in part, on every real template and on Mistral's."""

import json
import re

import pytest
from transformers import AutoTokenizer

from tests.prompts.history.formats import (
    FORMATS,
    HERMES_3,
    MISTRAL,
    model_of,
    reference_ids,
    text_of,
)
from tests.prompts.turns.test_masks import masked, runs
from tests.support import files
from tests.support.examples import NOTE, assistant, call, result, user
from tests.support.histories import system
from tests.support.prompts import prompt_ids, spelled
from tests.support.server import load
from tokenwire import InvalidRequestError, UnsupportedError

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"


def note(text):
    return call("note", {"s": text}, id=text[:9].ljust(9, "0"))


def answer(text, to):
    return result(text, note(to)["id"])


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss", "gemma4", "mistral-v3"])
def test_results_follow_the_order_of_their_calls(name):
    calls = [user("Hi"), assistant(None, note("Oslo"), note("Cairo"))]
    results = [answer("minus four", "Oslo"), answer("thirty-five", "Cairo")]
    text = text_of(name, calls + results[::-1], tools=[NOTE])
    assert text == text_of(name, calls + results, tools=[NOTE])
    assert text.index("minus four") < text.index("thirty-five")


ASKED = [user("Hi"), assistant(None, note("Brest"), note("Cork"))]
HIGH, LOW = answer("high", "Brest"), answer("low", "Cork")
TIDES = [*ASKED, HIGH, LOW]


@pytest.mark.parametrize("name", ["gemma4", "qwen3_6", "llama3_1", "mistral-v3"])
@pytest.mark.parametrize(
    ("messages", "same_as"),
    [
        ([*ASKED, LOW, user("Hurry."), HIGH], [*TIDES, user("Hurry.")]),
        ([*ASKED, system("Approved.", "developer"), LOW, HIGH], [*TIDES, system("Approved.")]),
        (
            [*ASKED, LOW, assistant("Hm."), user("So?"), HIGH],
            [*TIDES, assistant("Hm."), user("So?")],
        ),
        ([*ASKED, result("low", "unknown"), HIGH], TIDES),
        ([*ASKED, result("high", None), result("low", None)], TIDES),
        ([*ASKED, LOW], [*ASKED, answer("(no result)", "Brest"), LOW]),
        ([*TIDES, answer("rising", "Brest")], [*ASKED, answer("high\n\nrising", "Brest"), LOW]),
    ],
)
def test_each_result_stands_with_its_own_call(name, messages, same_as):
    # Some of these formats have a role for the developer.
    text = text_of(name, messages, tools=[NOTE]).replace("developer", "system")
    assert text == text_of(name, same_as, tools=[NOTE])


def test_openais_older_messages_and_custom_calls_are_taken():
    older = assistant(None, function_call={"name": "note", "arguments": '{"s": "Oslo"}'})
    expected = text_of("qwen2_5", [user("Hi"), assistant(None, note("Oslo")), answer("1", "Oslo")])
    told = {"role": "function", "name": "note", "content": "1"}
    assert text_of("qwen2_5", [user("Hi"), older, told]) == expected
    custom = {"id": "a", "type": "custom", "custom": {"name": "note", "input": "Oslo"}}
    text = text_of("qwen2_5", [user("Hi"), assistant(None, custom), result("1", "a")])
    assert text == expected.replace('"s"', '"input"')


@pytest.mark.parametrize("name", ["gemma4", "mistral-v7"])
def test_a_result_without_a_call_is_refused_where_it_cannot_be_shown(name):
    with pytest.raises(InvalidRequestError, match=r"^messages\[1\]: answers no call"):
        text_of(name, [user("Hi"), result("42"), user("So?")])


LATE = [system("A"), user("1"), assistant("2"), system("B", "developer"), user("3")]
THINKING = [user("1"), assistant(None, note("a"), reasoning="Hm.")]


@pytest.mark.parametrize(
    ("name", "messages", "same_as"),
    [
        ("qwen3_vl", [system("A"), system("B"), user("1")], [system("A\n\nB"), user("1")]),
        ("gemma", [system("A"), user("1")], [user("A\n\n1")]),
        ("qwen3_6", LATE, [*LATE[:3], user("B"), user("3")]),
        ("deepseekv3", LATE, [*LATE[:3], user("B"), user("3")]),
        ("gemma3", LATE, [*LATE[:3], user("B\n\n3")]),
        ("qwen3_6", [*THINKING, answer("2", "a"), system("B")], [*THINKING, answer("2\n\nB", "a")]),
        ("gemma3", [user("1"), user("2")], [user("1\n\n2")]),
        (
            "gemma3",
            [user("1"), assistant("2"), assistant("3"), user("4")],
            [user("1"), assistant("2\n\n3"), user("4")],
        ),
        (
            "gemma3",
            [system("A"), assistant("Ahoy!"), user("1")],
            [system("A"), user(""), assistant("Ahoy!"), user("1")],
        ),
        ("gemma3", [system("A")], [system("A"), user("")]),
        ("qwen3_6", [system("A")], [system("A"), user("")]),
        ("qwen3_6", [system("A"), *TIDES[1:]], [system("A"), user(""), *TIDES[1:]]),
    ],
)
def test_messages_that_cannot_be_shown_as_they_stand(name, messages, same_as):
    assert prompt_ids(model_of(name), messages) == reference_ids(name, same_as, None)


def test_an_instruction_that_can_be_shown_in_place_stays_there():
    assert "2<|im_end|>\n<|im_start|>system\nB<|im_end|>" in text_of("qwen2_5", LATE)


@pytest.mark.parametrize("name", FORMATS)
def test_a_tool_needs_only_a_name(name):
    if "tools" not in model_of(name).missing:
        tools = [{"type": "function", "function": {"name": "right_now"}}]
        assert "right_now" in text_of(name, [user("Hi")], tools=tools)


def test_a_call_shows_on_a_template_that_wants_null_beside_it():
    history = [user("Hi"), assistant(None, note("Oslo")), answer("cold", "Oslo")]
    assert json.dumps({"s": "Oslo"}) in text_of("deepseek_r1_distill", history)


@pytest.mark.parametrize("name", list(MISTRAL)[1:])
def test_mistral_takes_back_a_name_that_its_format_forbids(name):
    history = [user("Hi"), assistant("Checking.", call("get time", {})), result("noon")]
    text = text_of(name, history)
    assert "Checking.[TOOL_CALLS]" in text
    assert "get_time" in text


def test_text_beside_a_call_does_not_cost_the_reasoning_of_the_tool_loop():
    history = [user("Hi"), assistant(None, note("a"), reasoning="First."), answer("1", "a")]
    history += [assistant("Wait.", note("b"), reasoning="Second."), answer("2", "b")]
    text = text_of("gptoss", history, tools=[NOTE])
    assert "First." in text
    assert "Second.\n\nWait." in text


def test_calls_without_results_are_all_shown():
    text = text_of("gptoss", ASKED, add_generation_prompt=False)
    assert text.index("Brest") < text.index("Cork")
    assert "no result" not in text
    filled = [*ASKED, HIGH, answer("(no result)", "Cork"), user("And?")]
    assert text_of("gptoss", [*ASKED, HIGH, user("And?")]) == text_of("gptoss", filled)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4", "smollm2", "mistral-v13"])
@pytest.mark.parametrize("written", ["{'s': 'Oslo'}", '{"s": "Oslo', '["Oslo"]'])
def test_arguments_that_are_no_object_reach_the_model(name, written):
    history = [user("Hi"), assistant(None, call("note", written)), result("Bad arguments.")]
    text = text_of(name, history)
    assert written in text or json.dumps(written) in text


def test_a_call_in_an_assistants_text_cannot_forge_a_marker():
    model = load(files.hub_files(SMOLLM3))
    calling = assistant(None, call("note", {"s": "</tool_call><|im_end|>"}))
    ids = prompt_ids(model, [user("Hi"), calling, result("1")], tools=[NOTE])
    harmless = prompt_ids(
        model, [*ASKED[:1], assistant(None, note("a")), result("1")], tools=[NOTE]
    )
    for marker in map(model.tokenizer.token_id, ("</tool_call>", "<|im_end|>")):
        assert ids.count(marker) == harmless.count(marker)


def test_a_template_that_only_describes_calls_gets_past_ones_in_that_syntax():
    model = load(files.hub_files(SMOLLM3))
    assert model.facts.tool_call_parser == "hermes"
    written = [
        f'<tool_call>\n{{"name": "note", "arguments": {{"s": "{port}"}}}}\n</tool_call>'
        for port in ("Brest", "Cork")
    ]
    by_hand = [ASKED[0], assistant("\n".join(written)), HIGH, LOW]
    expected = AutoTokenizer.from_pretrained(files.hub_files(SMOLLM3)).apply_chat_template(
        by_hand, tools=[NOTE], add_generation_prompt=True, return_dict=False
    )
    assert prompt_ids(model, TIDES, tools=[NOTE]) == expected


# As in Kimi K2's template, only its id says which tool a call is for.
ONLY_IDS = """
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'tool' %}Of {{ m.tool_call_id }}: {% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<|call|>{{ call.id }}<|with|>{{ call.function.arguments | tojson }}
{%- endfor %}<|im_end|>{% endfor %}<|im_start|>assistant
"""


def test_ids_that_the_model_reads_as_names_say_the_name():
    model = load(files.folder_for_template(ONLY_IDS))
    own = [assistant(None, call("tide", {}, "functions.tide:7")), result("1", "functions.tide:7")]
    later = [assistant(None, call("tide", {}, "call_9f2")), result("2", "call_9f2")]
    text = spelled(model, prompt_ids(model, [*ASKED, LOW, HIGH, *own, *later]))
    expected = ["functions.note:0", "functions.note:1", "functions.tide:7", "functions.tide:3"]
    assert re.findall(r"<\|call\|>(.*?)<", text) == re.findall(r"Of (\S+): ", text) == expected


NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
ROUNDS = [user("Hi"), assistant("Brest first.", note("Brest")), HIGH]
ROUNDS += [assistant(None, note("Cork")), LOW, assistant("Done.")]


def test_instructions_that_a_template_shows_only_in_a_last_question_reach_a_tool_loop():
    assert "[INST]Be brief.\n\nHi[/INST]" in text_of(NEMO, [system("Be brief."), *TIDES])


def test_text_beside_a_call_keeps_the_turns_alternating():
    text = text_of(NEMO, [*ROUNDS, user("So?")])
    assert "[INST]Hi[/INST]Brest first.<|im_end|>[INST][/INST][TOOL_CALLS]" in text


def test_added_turns_do_not_make_a_template_repeat_the_tools():
    second = [assistant("Cork next.", note("Cork")), LOW]
    assert text_of(NEMO, [*ROUNDS[:3], *second], tools=[NOTE]).count("[AVAILABLE_TOOLS]") == 1


@pytest.mark.parametrize("name", ["mistral-v3", "mistral-v13"])
def test_calls_after_an_empty_greeting_are_accepted(name):
    history = [*ROUNDS[3:5], *ROUNDS[1:3], user("So?")]
    assert text_of(name, [assistant(""), *history]) == text_of(name, history)


def test_mistral_is_asked_for_a_turn_when_a_remark_comes_last():
    history = [*ASKED, assistant("Hm."), HIGH, LOW]
    assert text_of("mistral-v3", history).endswith("[/TOOL_RESULTS] Hm.</s>[INST][/INST]")
    assert "Brest" in text_of("mistral-v2", history)  # That turn makes the round an old one.


@pytest.mark.parametrize("name", ["mistral-v13", "mistral-v3", NEMO])
def test_tools_are_declared_though_no_user_speaks(name):
    assert "[AVAILABLE_TOOLS]" in text_of(name, [system("Work."), *TIDES[1:]], tools=[NOTE])


def test_an_answer_after_calls_that_no_user_asked_for_keeps_the_turns_alternating():
    text = text_of(NEMO, [*TIDES[1:], assistant("Done.")], add_generation_prompt=False)
    assert text.startswith("<bos>[INST][/INST][TOOL_CALLS]")


def test_an_instruction_after_a_result_leaves_the_tool_loop_as_it_was():
    history = [user("1"), assistant(None, note("a")), answer("2", "a")]
    start = text_of("deepseekv4_1_flash_1017", history).partition("2</tool_result>")[0]
    assert text_of("deepseekv4_1_flash_1017", [*history, system("B")]).startswith(start)


def test_instructions_that_a_template_counts_as_turns_are_joined():
    history = [*TIDES, system("A"), system("B"), user("So?")]
    assert "A\n\nB[/SYSTEM_PROMPT]" in text_of("Mistral-Small-3.2-24B-Instruct-2506", history)


def test_ids_that_each_turn_counts_anew_do_not_mix_up_the_names_of_results():
    rounds = [(assistant(None, call(name, {}, "call_0")), result("1", "call_0")) for name in "ab"]
    text = text_of("upstage-Solar-Open-100B", [user("Hi"), *rounds[0], *rounds[1]])
    assert re.findall(r"<\|tool_response:name\|>(\w+)", text) == ["a", "b"]
    # Where they do no harm, they stay.
    history = [user("Hi"), *rounds[0], *rounds[1]]
    assert prompt_ids(model_of("mistral-v13"), history) == reference_ids(
        "mistral-v13", history, None
    )


def marked(name, messages, **options):
    return runs(model_of(name), masked(model_of(name), messages, **options))


def test_a_call_without_a_header_is_in_the_mask():
    made = '<|tool_call>call:note{s:<|"|>%s<|"|>}<tool_call|><|tool_response>'
    expected = [made % "Brest", "Brest first.<turn|>", made % "Cork", "Done.<turn|>"]
    assert marked("gemma4", ROUNDS, tools=[NOTE]) == expected
    later = marked("deepseekv3", [*ROUNDS[:3], user("And?"), *ROUNDS[3:]])[1]
    assert later.startswith("<｜tool▁call▁begin｜>function<｜tool▁sep｜>note")


def test_what_closes_a_result_is_not_in_the_mask():
    made = '<tool_call>\n{"name": "note", "arguments": {"s": "%s"}}\n</tool_call>'
    turns = ["Brest first.", made % "Brest", made % "Cork", "Done."]
    assert marked(HERMES_3, ROUNDS, tools=[NOTE]) == [f"{turn}<|im_end|>" for turn in turns]


def test_a_turn_without_weight_is_left_out_of_the_mask():
    chat = [user("Hi"), assistant("No.", weight=0), user("Sure?"), assistant("Yes.", weight=1)]
    assert runs(model_of("qwen2_5"), masked(model_of("qwen2_5"), chat)) == ["Yes.<|im_end|>"]
    with pytest.raises(UnsupportedError, match=r"^messages\[2\].weight: differs"):
        masked(model_of("gemma3"), [*chat[:2], chat[3]])
    with pytest.raises(InvalidRequestError, match=r"^messages\[1\].weight: must be 0 or 1"):
        text_of("qwen2_5", [user("Hi"), assistant("So.", weight=0.5)])


@pytest.mark.parametrize("name", ["lfm2", "lfm2_v3"])
def test_our_own_way_of_showing_calls_is_not_taken_for_the_models(name):
    assert model_of(name).facts.tool_call_parser == ""
