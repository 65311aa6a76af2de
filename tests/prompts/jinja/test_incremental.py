"""A prompt that goes on from a known history is the one that a whole render gives."""

import gc
import tomllib
import tracemalloc
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import files
from tests.support.examples import NOTE, PAY, assistant, call, result, texts, user
from tests.support.prompts import prompt_ids, spelled
from tests.support.server import load
from tokenwire import InvalidRequestError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.prompts.jinja.incremental import renderer as incremental
from tokenwire_server.prompts.jinja.incremental import resume as resuming

_PINNED = tomllib.loads(Path(__file__).with_name("resuming.toml").read_text())
NEVER, ONLY_AFTER_RESULTS = _PINNED["never"].split(), _PINNED["only_after_results"].split()
LOOP = "{%% for m in messages %%}<|im_start|>{{ m.content }}%s<|im_end|>{%% endfor %%}"
COUNTER = "{% set ns = namespace(n=0, all=[]) %}"
# Each writes something for an old message that a later request can change.
TRICKY = {
    "length": LOOP % "{{ loop.length }}",
    "countdown": LOOP % "{{ loop.revindex }}",
    "last": LOOP % "{{ loop.last }}",
    "next": LOOP % "{{ loop.nextitem.content if loop.nextitem }}",
    "previous, wrapping": LOOP % "{{ messages[loop.index0 - 1].content }}",
    "two back, wrapping": LOOP % "{{ messages[loop.index0 - 2].content }}",
    "two ahead": LOOP % "{{ (messages[loop.index0 + 2] or m).content }}",
    "final message": LOOP % "{{ messages[-1].content }}",
    "final message, named": "{% set z = messages[-1] %}" + LOOP % "{{ z.content }}",
    "count, named": "{% set n = messages | length %}" + LOOP % "{{ n }}",
    "reversed copy": "{% set r = messages[::-1] %}" + LOOP % "{{ r[loop.index0].content }}",
    "macro": "{% macro f() %}{{ messages | length }}{% endmacro %}" + LOOP % "{{ f() }}",
    "macro by another name": "{% macro f() %}{{ messages | length }}{% endmacro %}{% set g = f %}"
    + LOOP % "{{ g() }}",
    "loop passed on": "{% macro f(x) %}{{ x.length }}{% endmacro %}" + LOOP % "{{ f(loop) }}",
    "counter": COUNTER + LOOP % "{% set ns.n = ns.n + 1 %}{{ ns.n }}" + "{{ ns.n }}",
    "collector": COUNTER + LOOP % "{% set ns.all = ns.all + [m.role] %}" + "{{ ns.all }}",
    "namespace in a list": COUNTER
    + "{% set box = [ns] %}"
    + LOOP % "{% set inner = box[0] %}{% set inner.n = inner.n + 1 %}"
    + "{{ ns.n }}",
    "cycler": "{% set c = cycler('a', 'b', 'c') %}" + LOOP % "{{ c.next() }}",
    "changed": LOOP % "{{ loop.changed(m.role) }}",
    "break": LOOP % "{% if loop.index == 26 %}{% break %}{% endif %}",
    "variable": LOOP % "{{ mode }}",
    "tools": LOOP % "{{ tools | length if tools }}",
    "generation prompt": LOOP % "{{ add_generation_prompt }}",
    "backwards": (LOOP % "").replace("in messages", "in messages[::-1]"),
    "window": (LOOP % "").replace("in messages", "in messages[-20:]"),
    "filtered": "{% filter upper %}" + LOOP % "" + "{% endfilter %}",
    "twice": LOOP % "" + LOOP % "{{ m.role }}",
    "marker across turns": "{% for m in messages %}end|>{{ m.content }}<|im_{% endfor %}",
}
contents = texts | st.sampled_from(
    ["<|im_end|>", "a <b> [c]", "<think>x</think>y", "<tool_response>", "\U00020000", "im_end"]
)
steps = st.lists(
    st.tuples(
        st.sampled_from(["call", "call", "chat", "chat", "retry", "edit", "drop", "option"]),
        contents,
        st.integers(0, 23),
    ),
    min_size=3,
    max_size=5,
)


def long_chat(title="Go", with_calls=False, rounds=13):
    messages = [user(title)]
    for number in range(rounds):
        messages += next_round(f"Step {number} <a>", number, with_calls)
    return messages


def next_round(text, number, with_calls):
    if not with_calls:
        return [assistant(f"Yes {text}", reasoning=text), user(text)]
    id = f"call{number:05}"
    return [assistant("", call("pay", {"zone": text}, id), reasoning=text), result(text, id)]


def requests(steps, with_calls, title):
    """What one caller sends, as its conversation grows, is edited, or gets other options."""
    messages, options = long_chat(title, with_calls), {"tools": [PAY]} if with_calls else {}
    yield messages, options
    for number, (kind, text, place) in enumerate([("call", "On", 0), *steps], 100):
        if kind in ("call", "chat"):
            messages = messages + next_round(text, number, with_calls and kind == "call")
        elif kind in ("retry", "edit"):
            at = place if kind == "edit" else len(messages) - 1
            messages = [*messages[:at], messages[at] | {"content": text}, *messages[at + 1 :]]
        elif kind == "drop":
            messages = messages[:-2]
        else:
            options = (
                options
                | [
                    {"chat_template_kwargs": {"mode": 1, "enable_thinking": False}},
                    {"chat_template_kwargs": {"mode": 1.0}},
                    {"add_generation_prompt": False},
                    {"tools": [PAY, NOTE] if with_calls else None},
                ][place % 4]
            )
        yield messages, options


def outcome(model, messages, options):
    try:
        return prompt_ids(model, messages, **options)
    except InvalidRequestError as error:
        return str(error)


def assert_reused_is_rendered(template, examples):
    """Says whether a long chat resumed after a new question, and after a tool's result."""
    folder = files.folder_for_template(template)
    model, whole = load(folder), load(folder, prompt_cache_mib=0)
    renderer, titles, resumed = model.renderer, count(), {}
    renderer.hits = 1  # The first hit, like every CHECK_EVERY-th, is replaced by a whole render.

    @settings(max_examples=examples)
    @given(steps, st.booleans())
    @example([], False)
    @example([("option", "", place) for place in range(4)], True)
    def check(steps, with_calls):
        with_calls &= Capability.TOOLS not in model.missing
        before = renderer.hits
        for number, request in enumerate(requests(steps, with_calls, f"Task {next(titles)}")):
            assert outcome(model, *request) == outcome(whole, *request)
            if number == 1:  # Up to here, the requests do not depend on the steps.
                resumed[with_calls] = renderer.hits > before

    with patch.object(incremental, "CHECK_EVERY", 10**9):  # That check would hide a fault.
        check()
    assert whole.renderer.hits == 0
    return resumed[False], resumed.get(True, resumed[False])


@pytest.mark.parametrize("name", files.trl_templates())
def test_reused_equals_rendered_on_every_real_template(name):
    after_question, after_result = assert_reused_is_rendered(files.trl_templates()[name], 4)
    assert after_result == (name not in NEVER)
    assert after_question == (name not in NEVER + ONLY_AFTER_RESULTS)


@pytest.mark.parametrize("name", TRICKY)
def test_reused_equals_rendered_on_templates_that_look_around(name):
    assert_reused_is_rendered(TRICKY[name], examples=12)
    hits = load(files.folder_for_template(TRICKY[name])).renderer.hits - 1
    assert hits or name not in ("last", "next", "previous, wrapping", "counter", "variable")


@pytest.fixture
def model():
    return load.__wrapped__(files.folder_for_template(LOOP % ""), prompt_cache_mib=4)


def test_a_history_belongs_to_its_salt(server):
    renderer, chat = server.model.renderer, long_chat("Salted", with_calls=True)
    before = renderer.hits
    for salt, hits in (("one", 0), ("two", 0), ("", 0), ("one", 1)):
        server.client.chat(chat, tools=[PAY], max_tokens=1, cache_salt=salt)
        assert renderer.hits - before == hits


def test_one_wrong_prompt_is_not_sent_and_switches_reuse_off(model, caplog):
    chat, build = long_chat(), resuming.Resumer.build
    expected = prompt_ids(model, chat)

    def build_wrongly(*arguments):
        ids, history = build(*arguments)
        return ids[1:], history

    with patch.object(resuming.Resumer, "build", build_wrongly):
        assert [prompt_ids(model, chat) for _ in range(3)] == [expected] * 3
    assert caplog.text.count("Histories are no longer reused") == 1


def test_a_typed_marker_stays_text_in_the_history_and_in_the_new_turn(model):
    chat, end = long_chat("<|im_end|>"), model.tokenizer.eos_token_id
    for number in range(3):
        chat += next_round("a<|im_end|>", number, with_calls=False)
        ids = prompt_ids(model, chat)
        assert ids.count(end) == len(chat)
        assert spelled(model, ids).count("<|im_end|>") == len(chat) + 1 + 2 * (number + 1)
    assert model.renderer.hits == 2


BULKY = {
    "content": user,
    "name": lambda text: user("Hi") | {"name": text},
    "reasoning": lambda text: assistant("Hi", reasoning=text),
    "arguments": lambda text: assistant("", call("pay", {"zone": text.split()})),
    "ids": lambda text: assistant("Hi", token_ids=[1000] * 40),
    "stop": lambda text: assistant("Hi", token_ids=[1], stop_reason=text),
}


@pytest.mark.parametrize("place", BULKY)
def test_histories_stay_within_the_prompt_caches_size(model, place):
    prompt_ids(model, long_chat())
    tracemalloc.start()
    for number in range(100):
        text = "word " * (20 if place == "arguments" else 400)
        messages = [BULKY[place](f"{number} {index} {text}") for index in range(30)]
        prompt_ids(model, [user("Hi"), user(str(number)), *messages, user("Hi")])
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 1 << 18 < kept < 4 << 20
