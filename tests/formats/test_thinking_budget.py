"""A thought is cut at its budget, in every family's syntax. tests/engines has a real engine."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from tests.support import files
from tests.support.families import ANSWER, SYNTAXES, TIDE, Turn, as_turn, family
from tests.support.replies import plan_for
from tests.support.scripted import ScriptedEngine
from tests.support.server import load
from tokenwire.wire.fold import fold_chat
from tokenwire_server.chat.job import Step
from tokenwire_server.service.generation.chat import ChatEncoder
from tokenwire_server.service.reply_parts import chat_chunk
from tokenwire_server.tokenizers.guidance import guidance_tokenizer

LONG = "The tide decides it, 潮汐 🌊 so look first. " * 3
MARKUPS = ["as released", "renamed, and no tokens"]


def thinking_family(name, markup):
    subject = family(name, markup)
    if not (subject.model.format.syntax.thought and subject.text_of(Turn(LONG, ANSWER))):
        return None
    return subject


def reply_within(subject, turn, budget, step=1, **options):
    """Plays a model that writes the turn. After a cut, it writes what follows the thought."""
    model, whole = subject.model, subject.text_of(turn).rstrip()
    plan = plan_for(model, thinking_token_budget=budget, **{"tools": subject.tools, **options})
    (choice,), encoder = plan.choices, ChatEncoder(plan, repeats_usage=True)
    ids, jobs, chunks = subject.encode(whole), [], []
    while ids:
        delta, ids = choice.feed(Step(ids[:step])), ids[step:]
        chunks += map(chat_chunk, encoder.encode(delta, "initial"))
        if job := choice.next_job:
            jobs.append(job)
            choice.next_job, closer = None, model.format.syntax.thought.closer.strip()
            written = b"".join(model.tokenizer.pieces[i] for i in job.prompt.ids).decode()
            rest = whole.rpartition(LONG.strip())[2].partition(closer)[2]
            ids = subject.encode(rest.lstrip().removeprefix(written.rpartition(closer)[2].strip()))
    return fold_chat(chunks), jobs


def test_most_families_think():
    assert sum(bool(thinking_family(name, MARKUPS[0])) for name in SYNTAXES) >= 15


@pytest.mark.parametrize("markup", MARKUPS)
@pytest.mark.parametrize("name", SYNTAXES)
@settings(max_examples=15)
@given(budget=st.integers(0, 60), step=st.integers(1, 9), calls=st.booleans())
def test_the_thought_stops_at_its_budget_and_the_turn_goes_on(name, markup, budget, step, calls):
    if not (subject := thinking_family(name, markup)):
        return
    calls = calls and subject.tools and subject.text_of(Turn(LONG, "", (TIDE,)))
    turn = Turn(LONG, "", (TIDE,)) if calls else Turn(LONG, ANSWER)
    response, jobs = reply_within(subject, turn, budget, step, return_token_ids=True)
    (choice,), (job,) = response.choices, jobs
    thought, *rest = as_turn(choice)
    assert tuple(rest) == turn[1:]
    assert LONG.startswith(thought)
    assert budget - 3 <= response.usage.reasoning_tokens <= budget
    assert len(subject.model.tokenizer.encode_text(thought)) <= budget
    begun = [*response.prompt_token_ids, *choice.message.token_ids][: len(job.prompt.ids)]
    assert begun == job.prompt.ids


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_budget_near_the_thoughts_own_end_leaves_no_markup_in_the_reply(name):
    if not (subject := thinking_family(name, MARKUPS[1])):
        return
    turn = Turn(LONG, ANSWER)
    unlimited, _ = reply_within(subject, turn, -1)
    length = unlimited.usage.reasoning_tokens
    for budget in range(length - 8, length + 3):
        response, jobs = reply_within(subject, turn, budget)
        thought, text, _ = as_turn(response.choices[0])
        assert (text, LONG.startswith(thought)) == (ANSWER, True), budget
    assert (jobs, response.choices) == ([], unlimited.choices)


@pytest.mark.parametrize("name", SYNTAXES)
def test_the_second_jobs_grammar_is_of_what_follows_the_thought(name):
    if not (subject := thinking_family(name, MARKUPS[0])):
        return
    turn, model = Turn(LONG, json.dumps({"boots": True})), subject.model
    options = {"response_format": {"type": "json_object"}, "return_token_ids": True}
    response, (job,) = reply_within(subject, turn, 10, **options)
    whole = [*response.prompt_token_ids, *response.choices[0].message.token_ids]
    vocabulary = guidance_tokenizer(model.tokenizer, model.engine.vocab_size, model.eos_ids)
    matcher = LLMatcher(vocabulary, job.sampling.grammar, log_level=0)
    assert not matcher.validate_tokens(model.tokenizer.encode_text("Hm"))
    assert matcher.consume_tokens(whole[len(job.prompt.ids) : -1])
    assert matcher.is_accepting()


def test_the_answer_can_neither_open_nor_close_another_thought():
    subject = family("qwen3", MARKUPS[0])
    _, (job,) = reply_within(subject, Turn(LONG, ANSWER), 5)
    markers = "<think>", "</think>"
    assert job.sampling.suppressed_ids == {*map(subject.model.tokenizer.token_id, markers)}


@pytest.mark.parametrize("backend", ["mistral", "sentencepiece"])
def test_sentencepiece_adds_no_space_to_the_ids_that_close_a_thought(backend):
    template = "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
    options = {"chat_template": template, "reasoning_parser": "think", "tokenizer_backend": backend}
    model = load(files.MISTRAL_V3, **options)
    model = model.with_engine(ScriptedEngine(model.tokenizer))
    (choice,) = plan_for(model, thinking_token_budget=9, tools=None).choices
    choice.feed(Step(model.tokenizer.encode_text("<think>\n" + " so" * 30)))
    written = b"".join(model.tokenizer.pieces[i] for i in choice.next_job.prompt.ids)
    assert written.endswith(b" so</think>\n\n")
