"""With continue_final_message, prompt, reader and grammar go on from what is written."""

import pytest

from tests.support.examples import NOTE
from tests.support.families import Turn, as_turn, family
from tests.support.prompts import spelled
from tests.support.replies import gist, plan_for
from tokenwire.errors import UnsupportedError

NUMBER = {"structured_outputs": {"json": {"type": "object"}}, "tools": None}
CALL = ("note", {"s": "one two"})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "assistant\n<think>\nFirst,"),
        ("qwen3_6", "assistant\n<think>\nFirst,"),
        ("glm4moe", "<|assistant|>\n<think>\nFirst,"),
        ("deepseekv4_1_flash", "<｜Assistant｜><think>First,"),
        ("lfm2_2_5", "assistant\n<think>\nFirst,"),
    ],
)
def test_a_prompt_has_one_open_thought(name, expected):
    subject = family(name)
    ids = plan_for(subject.model, prefill="<think>\nFirst,").choices[0].job.prompt.ids
    assert spelled(subject.model, ids).endswith(expected)
    assert subject.model.tokenizer.token_id("<think>") in ids[-6:]
    rest = subject.encode(" this.</think>{}")
    assert gist(subject.read(rest, prefill="<think>\nFirst,"))[:2] == (" this.", "{}")
    assert subject.accepts(rest, prefill="<think>\nFirst,", **NUMBER)


@pytest.mark.parametrize(
    ("name", "header", "opener"),
    [
        ("gemma4_v5", "<|turn>model\n", "<|channel>thought\n"),
        ("gptoss", "<|start|>assistant", "<|channel|>analysis<|message|>"),
        ("muse_spark", "<|start|>assistant", " to=self<|message|>"),
        ("inkling", "<|message_model|>", "<|content_thinking|>"),
    ],
)
def test_a_thought_opens_with_the_familys_own_tokens(name, header, opener):
    subject = family(name)
    ids = plan_for(subject.model, prefill=f"{opener}First,").choices[0].job.prompt.ids
    assert spelled(subject.model, ids).endswith(f"{header}{opener}First,")
    assert set(subject.encode(opener)[:-1]) <= set(ids[-12:])


def test_a_space_that_the_template_trims_is_not_doubled():
    subject = family("qwen3_5_nothink")
    before, _, after = subject.text_of(Turn(calls=(CALL,))).partition(" two")
    choice = subject.read(subject.encode(f" two{after}"), prefill=f"{before} ", tools=[NOTE])
    assert as_turn(choice).calls == (CALL,)


def test_a_thought_cannot_be_opened_while_thinking_is_off():
    with pytest.raises(UnsupportedError, match="thinking turned off"):
        plan_for(family("qwen3").model, prefill="<think>\nFirst,", reasoning_effort="none")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1", "olmo3_instruct"])
def test_half_a_call_comes_back_whole(name):
    subject = family(name)
    text = subject.text_of(Turn(calls=(CALL,))).rstrip()
    start = "" if name == "llama3_1" else "Wait."
    for cut in (text.index("note"), text.index("note") + 2, text.index(" two")):
        choice = subject.read(subject.encode(text[cut:]), prefill=start + text[:cut], tools=[NOTE])
        assert as_turn(choice) == Turn(calls=(CALL,))
        with pytest.raises(UnsupportedError, match="has begun a tool call") as caught:
            plan_for(subject.model, prefill=text[:cut], tool_choice="required")
        assert caught.value.field == "template_options.continue_final_message"


@pytest.mark.parametrize(
    ("name", "prefill", "rest"),
    [
        ("llama3_1", '{"n":', " 4}"),
        ("llama3_1", "[", "1]"),
        ("qwen3_coder", "So 1 <", " 2."),
        ("gptoss", "The", " end."),
    ],
)
def test_what_is_written_is_not_returned_again(name, prefill, rest):
    subject = family(name)
    assert gist(subject.read(subject.encode(rest), prefill=prefill))[:3] == ("", rest, [])


def test_a_finished_call_is_not_returned_again():
    subject = family("qwen2_5")
    text = subject.text_of(Turn(calls=(CALL,))).partition("<|im_end|>")[0]
    assert as_turn(subject.read(subject.encode(f"\n{text}"), prefill=text)) == Turn(calls=(CALL,))
    assert subject.accepts(subject.encode(text), prefill=text, tools=[NOTE], tool_choice="required")


@pytest.mark.parametrize("prefill", ["{", '{"n":', '{"n":4,', '<think>\nHm.</think>\n\n{"n":'])
def test_a_grammar_that_would_start_again_is_refused(prefill):
    with pytest.raises(UnsupportedError, match="has begun what output_format describes"):
        plan_for(family("qwen3").model, prefill=prefill, **NUMBER)


@pytest.mark.parametrize("prefill", ["Here it is:\n", '{"a": 1}\nAnd another: ', "1 <"])
def test_a_grammar_starts_after_an_introduction(prefill):
    subject = family("qwen3_coder")
    assert subject.accepts(
        subject.encode('{"n": 4}'), prefill=prefill, **NUMBER | {"tools": [NOTE]}
    )
