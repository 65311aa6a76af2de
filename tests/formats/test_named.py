"""Each named format, on replies that its family's real template or mistral-common wrote."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from tests.support.examples import NOTE, tool
from tests.support.replies import FAMILIES, gist, model_of, parsed_calls, plan_for, read, written
from tokenwire.v1.generation_pb2 import FINISH_REASON_LENGTH as LENGTH
from tokenwire.v1.generation_pb2 import FINISH_REASON_STOP as STOP
from tokenwire.v1.generation_pb2 import FINISH_REASON_TOOL_CALLS as TOOL_CALLS
from tokenwire_server.tokenizers.guidance import guidance_tokenizer

AWKWARD = '}] it\'s "é" \\ 🦩'
CALLS = [("note", {"s": AWKWARD}), ("ping", {}), ("pay", {"zone": "12", "amount": 5})]
NAMED = {"type": "function", "function": {"name": "note"}}
_SYNTAX = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<function=", "</function>"),
    *("<parameter=", "</parameter>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *'{}[]":,>\\\n ',
    *('{"name": "note"', '"arguments": ', '"parameters": ', "note", "s", "\\ud83e", "🦩", "null"),
]
values = st.lists(st.sampled_from([*'{}[]",:\\<> \n', "é", "🦩", "word", "1"]), max_size=8)
calls = st.one_of(
    st.just(("ping", {})),
    values.map(lambda parts: ("note", {"s": "".join(parts)})),
    st.integers().map(lambda number: ("pay", {"zone": "true", "amount": number})),
)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family):
    return model_of(family)


def allowed(family, some):
    return some if FAMILIES[family][2] else some[:1]


def accepts(model, ids, **options):
    grammar = plan_for(model, **options).choices[0].job.sampling.grammar
    vocabulary = guidance_tokenizer(model.tokenizer, model.engine.vocab_size, model.eos_ids)
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    return matcher.consume_tokens(ids[:-1]) and matcher.is_accepting()


def test_the_parser_is_chosen_from_the_template(family, model):
    assert model.description.tool_call_parser == FAMILIES[family][1]


@given(st.lists(calls, min_size=1, max_size=3))
def test_what_the_template_writes_is_read_back(family, model, some):
    choice = read(model, [written(model, calls=allowed(family, some))])
    assert parsed_calls(choice) == allowed(family, some)
    assert (choice.message.content, choice.finish_reason) == ("", TOOL_CALLS)
    assert len({made.id for made in choice.message.tool_calls}) == len(choice.message.tool_calls)


@pytest.mark.parametrize("text", ["Plain words.", '{"answer": 1}', "[1, 2]", "a <b> c"])
def test_an_answer_is_left_alone(model, text):
    assert gist(read(model, [written(model, text)])) == ("", text, [], STOP)


@pytest.mark.parametrize("family", ["qwen3", "qwen3-markers-as-text", "qwen3.5", "mistral-v13"])
def test_reasoning_text_and_calls_come_apart_at_every_split(family):
    model = model_of(family)
    ids = written(model, "Let me see.", CALLS, reasoning="Two\nlines.")
    for steps in [[[i] for i in ids], *([ids[:cut], ids[cut:]] for cut in range(len(ids)))]:
        choice = read(model, steps)
        assert gist(choice)[:2] == ("Two\nlines.", "Let me see.")
        assert parsed_calls(choice) == CALLS


@given(st.data())
def test_any_output_reads_the_same_under_any_chunking(family, model, data):
    pieces = data.draw(st.lists(st.sampled_from(_SYNTAX), max_size=25))
    ids = written(model, calls=allowed(family, CALLS))
    noise = [
        i for p in pieces for i in model.tokenizer.encode(p, add_special=False, parse_special=True)
    ]
    cut = data.draw(st.integers(0, len(ids) - 1))
    ids = ids[:cut] + noise + ids[data.draw(st.integers(cut, len(ids) - 1)) :]
    cuts = sorted({0, len(ids), *data.draw(st.lists(st.integers(0, len(ids))))})
    steps = [ids[start:end] for start, end in pairwise(cuts)]
    assert gist(read(model, steps)) == gist(read(model, [ids]))


@pytest.mark.parametrize("family", ["qwen3-markers-as-text", "qwen3-coder", "llama3.1"])
def test_markers_that_are_text_are_found_however_they_are_tokenized(family):
    model = model_of(family)
    tokenizer, ids = model.tokenizer, written(model, calls=allowed(family, CALLS))
    single = {tokenizer.pieces[i]: i for i in range(256)}
    bytewise = [
        token_id
        for i in ids
        for token_id in ([i] if i >= 4000 else [single[bytes([b])] for b in tokenizer.pieces[i]])
    ]
    assert gist(read(model, [bytewise])) == gist(read(model, [ids]))


def test_a_cut_off_call_is_not_completed(model):
    ids = written(model, calls=[("note", {"s": "/srv/old and so on and so on and so on"})])
    choice = read(model, [ids[: ids.index(model.tokenizer.encode_text("so and")[-1])]])
    assert choice.finish_reason == LENGTH
    assert gist(choice)[2] == [("note", '{"s": "/srv/old')]


def test_without_parallel_calls_one_is_kept(family, model):
    ids = written(model, calls=allowed(family, CALLS))
    assert parsed_calls(read(model, [ids], parallel_tool_calls=False)) == CALLS[:1]


def test_each_tool_choice_has_its_finish_reason(model):
    ids = written(model, calls=CALLS[:1])
    for tool_choice, finish in (("auto", TOOL_CALLS), ("required", TOOL_CALLS), (NAMED, STOP)):
        choice = read(model, [ids], tool_choice=tool_choice)
        assert (parsed_calls(choice), choice.finish_reason) == (CALLS[:1], finish)
    choice = read(model, [ids], tool_choice="none")
    assert (parsed_calls(choice), choice.finish_reason) == ([], STOP)
    assert "note" in choice.message.content


@pytest.mark.parametrize(
    "family",
    # Until version 11 Mistral's history has an id in each call, which its models do not write.
    [name for name in FAMILIES if not name.endswith(("v3", "v7", "v11"))],
)
def test_grammars_admit_the_templates_own_calls_and_nothing_wrong(family):
    model = model_of(family)
    good, answer = written(model, calls=allowed(family, CALLS)), written(model, "No.")
    wrong_type = written(model, calls=[("pay", {"zone": "A", "amount": "five"})])
    assert accepts(model, good, tool_choice="required")
    assert accepts(model, written(model, calls=CALLS[:1]), tool_choice=NAMED)
    for ids in (answer, wrong_type, written(model, calls=[("other", {})])):
        assert not accepts(model, ids, tool_choice="required")
    assert not accepts(model, written(model, calls=CALLS[1:2]), tool_choice=NAMED)
    strict = [tool("pay", strict=True, zone={"type": "string"}, amount={"type": "integer"}), NOTE]
    assert accepts(model, answer, tools=strict)
    assert accepts(model, written(model, calls=CALLS[2:]), tools=strict)
    assert not accepts(model, wrong_type, tools=strict)


def test_a_quoted_marker_is_text_where_the_real_one_has_an_id():
    model = model_of("mistral-v13")
    text = "docs mention [TOOL_CALLS] and [/THINK]"
    assert gist(read(model, [written(model, text, reasoning=text)])) == (text, text, [], STOP)


def test_mistral_call_ids_are_nine_alphanumerics():
    model = model_of("mistral-v13")
    (made,) = read(model, [written(model, calls=CALLS[:1])]).message.tool_calls
    assert len(made.id) == 9
    assert made.id.isalnum()
