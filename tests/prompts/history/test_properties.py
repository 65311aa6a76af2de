"""What must be true of every history on every format."""

from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prompts.history.formats import FORMATS, model_of, reference_ids, text_of
from tests.prompts.turns.test_masks import masked, runs
from tests.support.examples import assistant, call, result, user
from tests.support.histories import TOOLS, WORD, histories, in_reading_order, system, words
from tests.support.prompts import prompt_ids, spelled
from tokenwire import UnsupportedError


def tools_for(name, offered=True):
    offered |= name.endswith("tool_use")  # Its checkpoint has another template for other requests.
    return TOOLS if offered and "tools" not in model_of(name).missing else None


def shown(text, letters="suacr"):
    return [word for word in WORD.findall(text) if word[0] in letters]


def is_whole(text, messages):
    """Each word once, and in the order of reading. Some formats move instructions and remarks."""
    ordered = in_reading_order(messages)
    leading = words(messages[: next((n for n, m in enumerate(messages) if not words(m, "s")), 99)])
    found = [word for word in shown(text, "sur") if word not in leading]
    return (
        sorted(shown(text)) == sorted(words(messages))
        and found == [word for word in words(ordered, "sur") if word not in leading]
        and shown(text, "c") == words(ordered, "c")
        and all(text.index(word) < text.index(f"r{word[1:]}") for word in words(messages, "c"))
    )


def has_tools(text, tools):
    return all(entry["function"]["description"] in text for entry in tools or ())


def check_all_reaches_the_model(name, messages, tools):
    text = text_of(name, messages, tools=tools)
    assert is_whole(text, messages), text
    assert has_tools(text, tools), text


def check_ids_are_the_references(name, messages, tools):
    calls = [made for message in messages for made in message.get("tool_calls", ())]
    # The libraries take parts, ids, developers and thoughts in ways of their own.
    if any(isinstance(message["content"], list) for message in messages):
        return
    # No word shows where an empty message went, and Mistral's formats refuse most of them.
    first = next((message for message in messages if not words(message, "s")), None)
    if user("") in messages or first == assistant(""):
        return
    if assistant("") in messages and "mistral" in name.lower():
        return
    if len({made["id"] for made in calls} - {None}) < len(calls):
        return
    if messages != in_reading_order(messages):
        return
    messages = [m | {"role": m["role"].replace("developer", "system")} for m in messages]
    if name.startswith(("mistral-", "Apertus", "mistralai-Ministral")):
        messages = [{k: v for k, v in m.items() if k != "reasoning"} for m in messages]
    model, expected = model_of(name), reference_ids(name, messages, tools)
    # A history also needs repair if it could not go on, or if a note changes its start.
    longer = [*messages, assistant("a98zq"), user("u99zq")]
    if not expected or not (going_on := reference_ids(name, longer, tools)):
        return
    if not is_whole(spelled(model, going_on), longer):
        return
    text = spelled(model, expected)
    spoken = [
        m
        for n, m in enumerate(messages)
        if m["role"] != "system" or not words(messages[:n], "uacr")
    ]
    if spoken != messages:
        word = words(messages, "uacr")[0]
        without = spelled(model, reference_ids(name, spoken, tools) or [])
        if text.partition(word)[0] != without.partition(word)[0]:
            return
    for end, (before, message) in enumerate(pairwise(messages), 1):
        if (before["role"], message["role"]) == ("tool", "system"):
            start, noted = (reference_ids(name, messages[:n], tools) for n in (end, end + 1))
            if start and not spelled(model, noted or []).startswith(
                start_of(spelled(model, start))
            ):
                return
    if is_whole(text, messages) and has_tools(text, tools):
        assert text_of(name, messages, tools=tools) == text
        assert prompt_ids(model, messages, tools=tools) == expected


def start_of(text):
    """Up to the last word, since what closes a turn may depend on what follows."""
    return text[: max((found.end() for found in WORD.finditer(text)), default=0)]


@cache
def rewrites_old_turns(name, with_tools):
    """Whether the library itself writes an ordinary chat's start anew as the chat grows."""
    chat = [system("s00zq"), user("u01zq"), assistant("a02zq"), user("u03zq")]
    chat += [assistant("a04zq", call("note", {"s": "c05zq"})), result("r05zq")]
    chat += [assistant(None, call("note", {"s": "c06zq"}, "call00002"))]
    chat += [result("r06zq", "call00002"), assistant("a07zq"), user("u08zq")]
    texts = [
        spelled(model_of(name), ids)
        for variant in (chat, chat[1:4], [m for m in chat if m is not chat[4] and m is not chat[5]])
        for ends in [[n + 1 for n, m in enumerate(variant) if m["role"] in ("user", "tool")]]
        for end in ends
        for ids in [reference_ids(name, variant[:end], tools_for(name, with_tools)) or []]
    ]
    groups = texts[:5], texts[5:7], texts[7:]
    return any(
        earlier and later and not later.startswith(start_of(earlier))
        for group in groups
        for earlier, later in pairwise(group)
    )


def check_the_start_stays(name, messages, tools):
    text = text_of(name, messages, tools=tools)
    if (last := in_reading_order(messages)[-1]["role"]) in ("user", "tool"):
        noted = text_of(name, [*messages, system("s99zq")], tools=tools)
        assert noted.startswith(start_of(text)) or last == "user" or not words(messages, "u")
        assert shown(noted, "t") == shown(text, "t")
    if rewrites_old_turns(name, bool(tools)) or words(messages, "t"):
        return
    for end in range(1, len(messages)):
        earlier = messages[:end]
        is_answered = len(words(earlier, "c")) == len(words(earlier, "r"))
        # Some formats need an empty user's turn at the start only until there is a real one.
        if messages[end]["role"] != "assistant" or not is_answered or not words(earlier, "u"):
            continue
        if in_reading_order(earlier)[-1]["role"] != "assistant":
            assert text.startswith(start_of(text_of(name, earlier, tools=tools))), end


def check_the_mask(name, messages, tools):
    model = model_of(name)
    try:
        tokens = masked(model, messages, tools=tools)
    except UnsupportedError:
        # Some formats give a turn no sign of its start unless a user's text is before it, and
        # some write an empty message in a way of its own.
        spoken = [message for message in messages if not words(message, "s")]
        assert spoken[0]["role"] != "user" or any(message["content"] == "" for message in spoken)
        return
    marked = "".join(runs(model, tokens))
    assert shown(marked, "suatcr") == shown(spelled(model, tokens.token_ids), "atc"), marked
    # A turn that has no weight takes its own words out of the mask, and no others.
    calling = next((message for message in messages if message.get("tool_calls")), None)
    if not calling or in_reading_order(messages) != messages:
        return
    if (at := messages.index(calling)) and messages[at - 1]["role"] != "assistant":
        weighted = [m | {"weight": 0} if m is calling else m for m in messages]
        rest = "".join(runs(model, masked(model, weighted, tools=tools)))
        assert set(shown(marked)) - set(shown(rest)) == set(words(calling))


CHECKS = [
    check_all_reaches_the_model,
    check_ids_are_the_references,
    check_the_start_stays,
    check_the_mask,
]


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=settings().max_examples // 6)
@given(st.booleans().flatmap(histories), st.booleans())
def test_every_history(name, messages, hides_tools):
    for check in CHECKS:
        check(name, messages, tools_for(name, not hides_tools))
