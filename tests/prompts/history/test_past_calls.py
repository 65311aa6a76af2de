"""A model copies its past calls, so the reader must read them as the prompt has them."""

from functools import lru_cache
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prompts.history.formats import FORMATS, MISTRAL, model_of
from tests.prompts.turns.test_masks import masked
from tests.support import files
from tests.support.examples import assistant, call, result, user
from tests.support.families import LOG, NOW, TIDE, TOOLS, Family
from tests.support.replies import parsed_calls, read
from tests.support.scripted import ScriptedEngine

turns = st.lists(st.sampled_from([TIDE, LOG, NOW]), min_size=1, max_size=3)


@lru_cache(1)
def served(name):
    if name not in MISTRAL:
        return Family(files.all_templates()[name]).model
    model = model_of(name)
    return model.with_engine(ScriptedEngine(model.tokenizer, context_length=10**7))


def calls_in_the_mask(model, messages):
    tokens, calls = masked(model, messages, tools=TOOLS), []
    pairs = zip(tokens.token_ids, tokens.assistant_mask, strict=True)
    for is_marked, run in groupby(pairs, lambda pair: pair[1]):
        if is_marked:
            ids = [token_id for token_id, _ in run]
            calls += parsed_calls(as_a_reply(model, [*ids, min(model.eos_ids)]))
    return calls


def as_a_reply(model, ids):
    """The prompt may open a thought that a past turn does not have."""
    if not (choice := read(model, [ids], tools=TOOLS)).message.reasoning:
        return choice
    closer = model.format.syntax.thought.closer
    closing = model.tokenizer.encode(closer, add_special=False, parse_special=True)
    return read(model, [closing + ids], tools=TOOLS)


@pytest.mark.parametrize("name", [name for name in FORMATS if "training" not in name])
@settings(max_examples=settings().max_examples // 20)
@given(turns, st.sampled_from([None, "Let me look."]))
def test_past_calls_are_read_back(name, calls, text):
    model = served(name)
    if "tools" in model.missing or not model.facts.tool_call_parser:
        return
    made = [call(*each, f"call0000{number}") for number, each in enumerate(calls)]
    results = [result("Done.", each["id"]) for each in made]
    assert calls_in_the_mask(model, [user("Hi"), assistant(text, *made), *results]) == calls
