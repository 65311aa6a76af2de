"""Calls that Tokenwire writes for a template are ones that its reader reads."""

import json

import pytest

from tests.support.families import LOG, NOW, SYNTAXES, TIDE, as_turn, family
from tokenwire_server.chat.conversation import Call
from tokenwire_server.formats.writing import write_calls


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize("made", [TIDE, LOG, NOW], ids=lambda made: made[0])
def test_a_written_call_is_read_back(name, made):
    subject = family(name)
    syntax = subject.model.format.syntax
    text = write_calls(syntax, [Call("call00001", *made, json.dumps(made[1]))])
    if subject.read(subject.encode("Hm")).message.reasoning:  # The prompt opens a thought.
        text = syntax.thought.closer + text
    assert as_turn(subject.read(subject.encode(text))).calls == (made,), text
