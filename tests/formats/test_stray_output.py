"""What models write, and no template does."""

import json
import sys

import pytest

from tests.support.examples import tool
from tests.support.families import Turn, as_turn, family
from tests.support.replies import gist, model_of, parsed_calls, plan_for, read
from tokenwire.v1.generation_pb2 import FINISH_REASON_LENGTH as LENGTH
from tokenwire.v1.generation_pb2 import FINISH_REASON_STOP as STOP
from tokenwire.v1.generation_pb2 import FINISH_REASON_TOOL_CALLS as TOOL_CALLS
from tokenwire_server.chat.job import Step

STRING = {"type": "string"}
SAVE = tool("save", path=STRING, body=STRING)
SAVED = ("save", {"path": "a.txt", "body": "hi"})
HERMES_CALL = (
    '<tool_call>\n{"name": "save", "arguments": {"path": "a.txt", "body": "hi"}}\n</tool_call>'
)


def said(name, text, tools=(SAVE,), end=True):
    subject = family(name)
    return subject.read(subject.encode(text)[: None if end else -1], tools=list(tools))


def xml(inside):
    return f"<tool_call>\n<function=save>\n{inside}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    "text",
    [
        xml("<parameter=path>\na.txt\n<parameter=body>\nhi\n</parameter>"),
        xml("<parameter=path>\na.txt\n</parameter>\n<parameter=body>\nhi"),
        xml("<parameter=path\na.txt\n</parameter>\n<parameter=body>\nhi\n</parameter>"),
        xml("<parameter=path>a.txt</parameter><parameter=body>hi</parameter>"),
        "<tool_call><function=save><parameter=path>a.txt</parameter><parameter=body>hi\n</tool_call>",
    ],
    ids=["closer", "last closer", "bracket", "line breaks", "all closers"],
)
def test_a_tag_that_is_missing_is_not_needed(text):
    choice = said("qwen3_coder", text)
    assert (as_turn(choice), choice.finish_reason) == (Turn(calls=(SAVED,)), TOOL_CALLS)


@pytest.mark.parametrize(
    "body",
    [
        "end with </parameter> here",
        "a\n</parameter>\nb",
        "a\n<parameter=other>\nb",
        "a\n<parameter=path>\nb",
        "a\n</tool_call>\nb",
        "see <parameter=body> and </function>",
        "\n\n a \n\n",
    ],
)
@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe"])
def test_markup_inside_a_value_stays_in_it(name, body):
    subject, turn = family(name), Turn(calls=(("save", {"path": "a", "body": body}),))
    assert as_turn(subject.read(subject.ids_of(turn), tools=[SAVE])) == turn


def value_read(text, schema, **root):
    save = tool("save", x=schema)
    save["function"]["parameters"] |= root
    ((_, arguments),) = parsed_calls(
        said("qwen3_coder", xml(f"<parameter=x>\n{text}\n</parameter>"), [save])
    )
    return arguments["x"]


DEFINITIONS = {"a": {"$ref": "#/$defs/b"}, "b": STRING, "loop": {"$ref": "#/$defs/loop"}}


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ("2024", {"anyOf": [STRING, {"type": "array"}]}, "2024"),
        ("[1]", {"anyOf": [STRING, {"type": "array"}]}, [1]),
        ("12", {"type": ["string", "boolean"]}, "12"),
        ("True", {"type": ["string", "boolean"]}, True),
        ("90210", {"$ref": "#/$defs/a"}, "90210"),
        ("90210", {"allOf": [{"minLength": 1}, STRING]}, "90210"),
        ("1", {"enum": ["1", "2"]}, "1"),
        ("1", {"enum": [1, "x"]}, 1),
        ("1.5", {"type": ["string", "integer"]}, "1.5"),
        ("None", {"type": ["string", "null"]}, None),
        ("none", {}, "none"),
        ("nullable", {"type": ["string", "null"]}, "nullable"),
        ('"a"', {}, '"a"'),
        ("7", {"$ref": "#/$defs/loop"}, 7),
        ("NaN", {"type": "number"}, "NaN"),
        ("['a', 'b']", {"type": "array"}, ["a", "b"]),
        ("[1, 2,]", {"type": "array"}, [1, 2]),
        ('["a\nb"]', {"type": "array"}, ["a\nb"]),
        ("{'a': True, 'b': None}", {"type": "object"}, {"a": True, "b": None}),
        ("[exit()]", {"type": "array"}, "[exit()]"),
        ("[" * 5000, {"type": "array"}, "[" * 5000),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bare_value_gets_a_type_that_its_schema_allows(text, schema, expected):
    value = value_read(text, schema, **{"$defs": DEFINITIONS})
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    "value", ["it's", 'a "b"', 'it\'s "b"', "\\n\n\t\x07é🦩\U000e0001", "', 'x"]
)
def test_python_literals_are_read_as_python_reads_them(value):
    assert value_read(repr([value, {value: 1}]), {"type": "array"}) == [value, {value: 1}]


@pytest.mark.parametrize("closer", ["", "\n</tool_call>"])
def test_a_call_needs_no_wrapper(closer):
    inside = "<parameter=path>\na.txt\n</parameter>\n<parameter=body>\nhi\n</parameter>"
    choice = said("qwen3_coder", f"Saving.\n\n<function=save>\n{inside}\n</function>{closer}")
    assert as_turn(choice) == Turn(text="Saving.", calls=(SAVED,))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "Write <function=save> to save."),
        ("qwen3_coder", "<function=other>\n</function>"),
        ("qwen3_coder", "<tool_call>\nnot one\n</tool_call>"),
        ("qwen2_5", '<tool_call>\n{"arguments": {}}\n</tool_call>'),
        ("llama3_1", '{"name": "Ada", "parameters": {}}'),
        ("olmo3_instruct", "<function_calls>none</function_calls>"),
    ],
)
def test_what_is_no_call_stays_text(name, text):
    assert gist(said(name, text)) == ("", text, [], STOP)


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "qwen3_6", "gemma4_v5"])
def test_whole_calls_that_end_an_unclosed_thought_are_calls(name):
    subject = family(name)
    text = subject.text_of(Turn("Need it.", "", (SAVED, SAVED)))
    text = text.replace(subject.model.format.syntax.thought.closer, "")
    choice = said(name, text)
    assert (as_turn(choice), choice.finish_reason) == (
        Turn("Need it.", "", (SAVED, SAVED)),
        TOOL_CALLS,
    )


@pytest.mark.parametrize(
    ("rest", "end", "answer", "finish"),
    [
        (HERMES_CALL + "</think>No.", True, "No.", STOP),
        (HERMES_CALL + "\nOr not.", True, "", STOP),
        (HERMES_CALL[:40] + "</think>No.", True, "No.", STOP),
        (HERMES_CALL[:40], True, "", STOP),
        (HERMES_CALL, False, "", LENGTH),
    ],
)
def test_any_other_call_in_a_thought_is_a_draft(rest, end, answer, finish):
    thought = f"Maybe\n{rest}".partition("</think>")[0]
    assert gist(said("qwen3", f"<think>\nMaybe\n{rest}", end=end)) == (thought, answer, [], finish)


def test_a_thought_streams_on_after_a_draft():
    subject = family("qwen3")
    choice = plan_for(subject.model, tools=[SAVE]).choices[0]
    events = choice.feed(Step(subject.encode(f"<think>\n{HERMES_CALL}\nOr not")[:-1])).events
    assert "".join(event.text for event in events) == f"{HERMES_CALL}\nOr not"


ARGUMENTS = json.dumps(SAVED[1])
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>commentary to=functions.save <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.save<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.save json<|message|>",
        "<|channel|>analysis to=functions.save code<|message|>",
        "<|channel|>commentary to=functions.save<|channel|>commentary<|message|>",
        " to=functions.save<|channel|>commentary <|constrain|>json<|message|>",
    ],
)
def test_harmony_as_its_models_write_it(head):
    text = f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Saving.{NEXT}"
    choice = said("gptoss", f"{text}{head}{ARGUMENTS}<|call|>")
    assert as_turn(choice) == Turn("Hm.", "Saving.", (SAVED,))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2.5", '<tool_call>{"arguments": %s, "id": 1, "name": "save"}</tool_call>'),
        ("qwen2.5", '<tool_call>[{"name": "save", "parameters": %s}]</tool_call>'),
        ("qwen2.5", '<tool_call>\n{"name": "save", "arguments": %s\n</tool_call>'),
        ("qwen2.5", '<tool_call>\n{"name": "save", "arguments": %s}}\n</tool_call>'),
        ("qwen2.5", '<tool_call>{"name": "save", "": 1, "it\'s": 2, "arguments": %s}</tool_call>'),
        ("llama3.1", '<|python_tag|>{"type": "function", "name": "save", "parameters": %s}'),
        ("llama3.1", ' [{"name": "save", "arguments": %s}]'),
        ("mistral-v13", '[TOOL_CALLS][{"name": "save", "arguments": %s}]'),
        ("mistral-v13", "[TOOL_CALLS]save%s"),
    ],
)
def test_variants_of_json_calls(name, text):
    model = model_of(name)
    ids = model.tokenizer.encode(text % ARGUMENTS, add_special=False, parse_special=True)
    choice = read(model, [[*ids, model.tokenizer.eos_token_id]], tools=[SAVE])
    assert gist(choice) == ("", "", [("save", ARGUMENTS)], TOOL_CALLS)


def test_a_call_needs_no_empty_text_before_it():
    call = f'save<|content_invoke_tool_json|>{{"name":"save","args":{ARGUMENTS}}}<|end_message|>'
    for lead, thought in (
        ("", ""),
        ("<|content_thinking|>Hm.<|end_message|><|message_model|>", "Hm."),
    ):
        assert as_turn(said("inkling", lead + call)) == Turn(thought, "", (SAVED,))


@pytest.mark.parametrize(
    ("name", "end"), [("gemma4", "}"), ("lfm2_2_5", ")"), ("olmo3_instruct", ")")]
)
def test_a_comma_may_follow_the_last_argument(name, end):
    before, _, after = family(name).text_of(Turn(calls=(SAVED,))).rpartition(end)
    assert as_turn(said(name, f"{before},{end}{after}")) == Turn(calls=(SAVED,))


def test_a_call_that_is_given_up_does_not_swallow_the_next():
    whole = xml("<parameter=path>\na\n</parameter>")
    calls = gist(said("qwen3_coder", whole.partition("</function>")[0] + whole))[2]
    assert calls == [("save", '{"path": "a"'), ("save", '{"path": "a"}')]


def test_an_answer_may_begin_by_quoting_the_opener_of_a_thought():
    assert gist(said("qwen3", "<think>a</think>\n\n<think> is a tag"))[:2] == (
        "a",
        "<think> is a tag",
    )


def test_python_calls_may_use_either_quote():
    text = """<|tool_call_start|>[save(path="a.txt", body='print('hi')')]<|tool_call_end|>"""
    assert parsed_calls(said("lfm2_2_5", text)) == [
        ("save", {"path": "a.txt", "body": "print('hi')"})
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gemma4_v5", "lfm2_2_5", "gptoss"])
@pytest.mark.parametrize("unit", ["a <b> {c} ", " ", "\n", "<function=", "['"])
def test_work_is_linear_in_the_output(name, unit):
    """Counts the characters in every string that the reader holds, since a clock would be flaky."""
    subject = family(name)

    def work(repeats):
        text, total = f"x{unit * repeats}x", 0
        ids = subject.ids_of(Turn(text, "", (("add_log", {"text": text, "tags": [text]}),)))
        choice = plan_for(subject.model, tools=subject.tools).choices[0]

        def count(frame, event, _):
            nonlocal total
            if "/formats/" in frame.f_code.co_filename:
                held = [*frame.f_locals.values()]
                held += getattr(frame.f_locals.get("self"), "__dict__", {}).values()
                total += 1 + sum(len(value) for value in held if isinstance(value, str))

        sys.setprofile(count)
        try:
            choice.feed(Step(ids))
        finally:
            sys.setprofile(None)
        return total

    assert 0 < work(400) < 4.5 * work(100)
