"""Histories that formats would show wrongly or in part, on every real template and on Mistral's."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import files
from tests.support.examples import NOTE, assistant, call, result, user
from tests.support.prompts import prompt_ids, spelled
from tests.support.server import load
from tokenwire import InvalidRequestError

MISTRAL = {f"mistral-v{version}": version for version in (3, 7, 11, 13, 15)}
FORMATS = [*files.trl_templates(), *MISTRAL]


def model_of(name):
    if name in MISTRAL:
        return load(files.mistral_file(MISTRAL[name]))
    return load(files.folder_for_template(files.trl_templates()[name]))


def text_of(name, messages, **options):
    return spelled(model_of(name), prompt_ids(model_of(name), messages, **options))


def system(text, role="system"):
    return {"role": role, "content": text}


def note(text):
    return call("note", {"s": text}, id=text[:9].ljust(9, "0"))


def answer(text, to):
    return result(text, note(to)["id"])


@st.composite
def histories(draw, with_calls):
    """Valid OpenAI conversations, and the texts in them. Each text is a word of its own."""
    words = []

    def word():
        words.append(f"w{len(words):02}zq")
        return words[-1]

    def instructions(most):
        roles = draw(st.lists(st.sampled_from(["system", "developer"]), max_size=most))
        return [system(word(), role) for role in roles]

    messages = [*instructions(2), user(word())]
    for _ in range(draw(st.integers(0, 2))):
        messages += [assistant(word()), *instructions(1), user(word())]
    for _ in range(draw(st.integers(0, 2)) if with_calls else 0):
        said = word() if draw(st.booleans()) else None
        asked = [word() for _ in range(draw(st.integers(1, 3)))]
        messages.append(
            assistant(said, *map(note, asked), reasoning=draw(st.sampled_from([None, "Hm."])))
        )
        messages += draw(st.permutations([answer(word(), to) for to in asked]))
        messages += instructions(1)
    return messages, words


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=15)
@given(st.data())
def test_every_text_of_a_history_reaches_the_model_once(name, data):
    has_tools = "tools" not in model_of(name).missing
    messages, words = data.draw(histories(with_calls=has_tools))
    text = text_of(name, messages, tools=[NOTE] if has_tools else None)
    contents = [message["content"] for message in messages if message["content"]]
    assert [word for word in words if word not in text] == []
    assert [word for word in contents if text.count(word) != 1] == []


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss", "gemma4", "mistral-v3"])
def test_results_follow_the_order_of_their_calls(name):
    calls = [user("Hi"), assistant(None, note("Oslo"), note("Cairo"))]
    results = [answer("minus four", "Oslo"), answer("thirty-five", "Cairo")]
    text = text_of(name, calls + results[::-1], tools=[NOTE])
    assert text == text_of(name, calls + results, tools=[NOTE])
    assert text.index("minus four") < text.index("thirty-five")


def test_results_stay_as_they_are_if_their_ids_say_nothing():
    history = [user("Hi"), assistant(None, note("a"), note("b"))]
    text = text_of("qwen2_5", [*history, result("first", "x"), answer("second", "a")])
    assert text.index("first") < text.index("second")


LATE = [system("A"), user("1"), assistant("2"), system("B", "developer"), user("3")]


@pytest.mark.parametrize(
    ("name", "messages", "same_as"),
    [
        ("qwen3_vl", [system("A"), system("B"), user("1")], [system("A\n\nB"), user("1")]),
        ("qwen3_5_think", LATE, [system("A\n\nB"), user("1"), assistant("2"), user("3")]),
        ("gemma", [system("A"), user("1")], [user("A\n\n1")]),
    ],
)
def test_instructions_that_cannot_be_shown_in_place_are_merged(name, messages, same_as):
    assert text_of(name, messages) == text_of(name, same_as)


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


@pytest.mark.parametrize("name", MISTRAL)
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


def test_calls_without_results_are_all_shown_in_the_last_turn_and_refused_before_it():
    history = [user("Hi"), assistant(None, note("Oslo"), note("Cairo"))]
    text = text_of("gptoss", history, add_generation_prompt=False)
    assert text.index("Oslo") < text.index("Cairo")
    with pytest.raises(InvalidRequestError, match="2 calls and 1 results"):
        text_of("gptoss", [*history, answer("cold", "Oslo"), user("And?")])


@pytest.mark.parametrize("name", ["lfm2", "lfm2_v3"])
def test_our_own_way_of_showing_calls_is_not_taken_for_the_models(name):
    assert model_of(name).facts.tool_call_parser == ""
