"""Every template's own turns are read back with no flags, whatever its markers are called."""

import json
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import family_table, files
from tests.support.examples import result, tool, user
from tests.support.families import (
    ANSWER,
    LOG,
    RENAMINGS,
    SYNTAXES,
    THOUGHT,
    TIDE,
    TOOLS,
    Family,
    Turn,
    as_turn,
    assert_read_back,
    family,
    strict,
)
from tests.support.prompts import prompt_ids, spelled
from tests.support.replies import gist, plan_for
from tests.support.server import load
from tokenwire.v1.generation_pb2 import FINISH_REASON_LENGTH as LENGTH
from tokenwire_server.chat import events
from tokenwire_server.chat.job import Step


@pytest.fixture(scope="module", params=SYNTAXES)
def subject(request):
    return family(request.param)


def test_every_template_is_read_back_and_the_manual_lists_it():
    text, count = family_table.table()
    page = family_table.PAGE.read_text()
    assert family_table.TABLE.search(page)[0] == text, "Run: make families"
    assert f"the {count} templates" in page


@pytest.mark.parametrize("renaming", list(RENAMINGS)[1:])
def test_neither_reader_nor_grammar_depends_on_the_spelling_of_a_marker(subject, renaming):
    renamed = Family(subject.template, renaming)
    assert renamed.template != subject.template
    assert renamed.turns == subject.turns
    assert_read_back(renamed)
    assert_grammar_accepts(renamed, renamed.turns[-2:])


@settings(max_examples=25)
@given(st.data())
def test_any_split_of_any_ids_gives_the_same_reply(subject, data):
    ids = subject.ids_of(subject.turns[-1])
    cut = data.draw(st.integers(0, len(ids) - 1))
    noise = data.draw(st.lists(st.sampled_from(ids[:-1]), max_size=12))
    ids = ids[:cut] + noise + ids[data.draw(st.integers(cut, len(ids) - 1)) :]
    cuts = sorted({0, len(ids), *data.draw(st.lists(st.integers(0, len(ids))))})
    steps = [ids[start:end] for start, end in pairwise(cuts)]
    assert gist(subject.read(*steps)) == gist(subject.read(ids))


def test_text_is_read_the_same_one_byte_at_a_time(subject):
    tokenizer, ids = subject.model.tokenizer, subject.ids_of(subject.turns[-1])
    single = {tokenizer.pieces[token_id]: token_id for token_id in range(256)}
    bytewise = []
    for token_id in ids:
        is_marker = token_id >= files.SMALL_VOCABULARY
        piece = tokenizer.pieces[token_id]
        bytewise += [token_id] if is_marker else [single[bytes([byte])] for byte in piece]
    assert gist(subject.read(bytewise)) == gist(subject.read(ids))


def events_of(subject, ids):
    plan = plan_for(subject.model, tools=subject.tools, max_tokens=len(ids))
    return [event for token_id in ids for event in plan.choices[0].feed(Step([token_id])).events]


def test_a_cut_at_any_id_loses_no_text_and_never_looks_complete(subject):
    turn = subject.turns[-1]
    ids = subject.ids_of(turn)
    words = ["tide decides", "look first", "Bring boots", "& all", "São Luís", "06500", "line two"]
    words += ["get_tide", "add_log", "b c", "-2.5"]
    for length in range(1, len(ids)):
        choice = subject.read(ids[:length])
        assert choice.finish_reason == LENGTH
        written = subject.model.tokenizer.decoder(skip_special=False)
        written = "".join(map(written.push, ids[:length]))
        reasoning, text, calls, _ = gist(choice)
        returned = " ".join([reasoning, text, *(" ".join(call) for call in calls)])
        assert [word for word in words if word in written and word not in returned] == []
        for (name, arguments), expected in zip(calls, turn.calls, strict=False):
            with suppress(ValueError):  # Arguments that parse are all there.
                assert (name, json.loads(arguments)) == expected


def test_events_keep_the_models_order(subject):
    turn = subject.turns[-1]
    text = subject.text_of(turn)
    places = {
        events.Reasoning: [text.find(THOUGHT)] * bool(turn.thought),
        events.Text: [text.find(ANSWER)] * bool(turn.text),
        events.CallStart: [text.find(name) for name, _ in turn.calls],
    }
    expected = []
    for _, kind in sorted((at, kind) for kind, found in places.items() for at in found):
        expected += [kind, events.Arguments, events.CallEnd] if kind is events.CallStart else [kind]
    kinds = [type(event) for event in events_of(subject, subject.ids_of(turn))]
    assert [kind for before, kind in pairwise([None, *kinds]) if kind is not before] == expected


def calling(subject, *calls):
    """A turn with these calls, and with a thought if the template cannot write one without."""
    return next(turn for text in ("", THOUGHT) if subject.text_of(turn := Turn(text, "", calls)))


def test_a_long_string_streams_and_a_cut_call_has_no_end(subject):
    ids = subject.ids_of(calling(subject, ("add_log", {"text": "one more word " * 40})))
    seen = events_of(subject, ids[:-30])
    streamed = [event.text for event in seen if type(event) is events.Arguments]
    assert len(streamed) > 60
    assert "".join(streamed).count("one more word") > 25
    assert events.CallEnd not in map(type, seen)


_PIECES = [*'{}[]():,=\\<>/ \n"', "é", "🦩", "word", "1", "null"]
strings = st.lists(st.sampled_from(_PIECES), max_size=6).map("".join)


@settings(max_examples=25)
@given(strings, st.integers() | st.booleans(), st.lists(st.sampled_from(["a", "é b", "1"])))
def test_any_value_is_read_back(subject, text, scalar, tags):
    # A template that escapes nothing cannot show where a string with its own quote ends.
    if subject.text_of(calling(subject, ("add_log", {"text": '"'}))).count('"""'):
        text = text.replace('"', "")
    key = "metric" if isinstance(scalar, bool) else "days"
    for call in (("add_log", {"text": text, "tags": tags}), ("get_tide", {key: scalar})):
        turn = calling(subject, call)
        assert as_turn(subject.read(subject.ids_of(turn))) == turn


def test_a_marker_that_is_only_spelled_is_text(subject):
    tokenizer = subject.model.tokenizer
    quoted = " ".join(marker for marker in subject.model.format.markers.ids if marker[0] in "<[")
    turn = next(turn for turn in reversed(subject.turns) if turn.text and not turn.calls)
    text = subject.text_of(turn).rstrip()
    before, _, after = text.partition(ANSWER)
    added = frozenset(tokenizer.added_tokens.values())
    spelling = tokenizer.encode_segments([f"See {quoted}."], added)
    ids = subject.encode(before)[:-1] + spelling + subject.encode(after)
    assert as_turn(subject.read(ids)) == turn._replace(text=f"See {quoted}.")


def test_the_grammar_accepts_what_the_template_writes_to_its_own_end_id(subject):
    assert_grammar_accepts(subject, subject.turns)


def assert_grammar_accepts(subject, turns):
    for turn in turns:
        ids = subject.ids_of(turn)
        assert subject.accepts(ids, tools=strict(TOOLS)), subject.text_of(turn)
        assert subject.accepts(ids, tool_choice="required") or turn.text, subject.text_of(turn)
        assert turn.calls or not subject.accepts(ids, tool_choice="required")


@pytest.mark.parametrize(
    "call",
    [
        ("get_tides", TIDE[1]),
        ("get_tide", {**TIDE[1], "days": "three"}),
        ("get_tide", {**TIDE[1], "zone": 1}),
        ("get_tide", {"port": "Brest"}),
        ("add_log", {**LOG[1], "tags": [{"a": 1}]}),
        ("add_log", {**LOG[1], "spot": {"lat": "north"}}),
    ],
    ids=["name", "type", "extra", "missing", "item", "member"],
)
def test_the_grammar_refuses_a_wrong_call(subject, call):
    ids = subject.ids_of(calling(subject, call))
    assert not subject.accepts(ids, tool_choice="required")
    assert not subject.accepts(ids, tools=strict(TOOLS))


def test_the_grammar_keeps_to_the_named_tool_and_to_one_call(subject):
    named = {"type": "function", "function": {"name": "get_tide"}}
    assert subject.accepts(subject.ids_of(calling(subject, TIDE)), tool_choice=named)
    assert not subject.accepts(subject.ids_of(calling(subject, LOG)), tool_choice=named)
    for turn in [turn for turn in subject.turns if len(turn.calls) > 1]:
        assert not subject.accepts(
            subject.ids_of(turn), tools=strict(TOOLS), parallel_tool_calls=False
        )


def test_a_tool_that_is_not_strict_takes_any_arguments_beside_one_that_is(subject):
    tools = [*strict(TOOLS[:1]), tool("add_log")]
    assert subject.accepts(subject.ids_of(calling(subject, LOG)), tools=tools)


def test_structured_output_follows_the_familys_own_thinking(subject):
    shape = {"tools": None, "structured_outputs": {"regex": "[0-9]{3}"}}
    for thought in {turn.thought for turn in subject.turns if not turn.calls}:
        # A model may be told to leave out the line breaks that its template puts around an answer.
        good, bad = (subject.text_of(Turn(thought, text)) for text in ("739", "seven"))
        ids = subject.encode(good if thought else good.replace("\n739\n", "739"))
        assert subject.accepts(ids, **shape), good
        assert gist(subject.read(ids, **shape))[:2] == (thought, "739")
        assert not subject.accepts(subject.encode(bad), **shape)


def test_any_reply_cut_anywhere_is_accepted_as_history(subject):
    ids = subject.ids_of(subject.turns[-1])
    for length in [*range(1, len(ids), 7), len(ids)]:
        reasoning, text, calls, _ = gist(choice := subject.read(ids[:length]))
        made = [
            {"id": sent.id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for sent, (name, arguments) in zip(choice.message.tool_calls, calls, strict=True)
        ]
        reply = {"role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": made}
        after = [result(f"result {n}", call["id"]) for n, call in enumerate(made)] or [user("Go")]
        prompt = spelled(
            subject.model, prompt_ids(subject.model, [user("Hi"), reply, *after], tools=TOOLS)
        )
        assert all(message["content"] in prompt for message in after)


@pytest.mark.parametrize(
    ("name", "calls", "reasoning"),
    [
        ("qwen3", "hermes", "think"),
        ("qwen3_coder", "qwen3_xml", ""),
        ("mistral_large_4", "mistral", "mistral"),
        ("gptoss", "harmony", "harmony"),
        ("glm5_1", "derived", "think"),
        ("gemma4", "derived", "derived"),
        ("deepseek_r1_distill", "", "think"),
    ],
)
def test_a_known_syntax_is_reported_by_its_name(name, calls, reasoning):
    facts = family(name).model.description
    assert (facts.tool_call_parser, facts.reasoning_parser) == (calls, reasoning)


def test_the_syntax_is_described():
    assert family("gemma4").model.description.reply_syntax.splitlines() == [
        "thought: <|channel>thought‹text›<channel|>",
        "call: <|tool_call>call:‹name›{‹arguments›}<tool_call|>",
        'string argument: ‹key›:<|"|>‹value›<|"|>',
        "other argument: ‹key›:‹value›",
        'between arguments: ","',
        'values: strings in <|"|>, bare keys, no spaces, keys sorted without regard to case',
    ]


@pytest.mark.parametrize("name", ["gemma4_v2", "gemma4_v6", "laguna", "qwen3_5_nothink"])
def test_a_thought_is_found_where_the_template_writes_none_by_default(name):
    subject = family(name)
    # With thinking on, Gemma opens the thought itself. The others' prompts open it.
    opener, closer = ("<|channel>thought\n", "<channel|>") if "gemma" in name else ("", "</think>")
    choice = subject.read(
        subject.encode(f"{opener}Hm.{closer}Yes."), tools=None, reasoning_effort="high"
    )
    assert (choice.message.reasoning.split()[-1], choice.message.content) == ("Hm.", "Yes.")


@pytest.mark.parametrize(
    ("call", "why"),
    [
        ("{{ c.function.arguments | tojson }}", "does not write a call's name"),
        ("{{ c.function.arguments | tojson }}{{ c.function.name }}", "does not name a tool before"),
        (
            "{{ c.function.name }}{{ c.function.arguments | tojson | replace('42', '') }}",
            "misreads",
        ),
    ],
)
def test_a_syntax_that_cannot_be_read_back_is_refused_with_the_reason(call, why):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}\n{{ m.content }}"
        f"{{% for c in m.tool_calls %}}<call>{call}</call>{{% endfor %}}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    model = load(files.folder_for_template(template)).description
    (auto,) = [item for item in model.capabilities if item.name == "auto_tool_choice"]
    assert (model.tool_call_parser, auto.supported) == ("", False)
    assert why in model.tool_call_parser_reason
    assert why in auto.reason
