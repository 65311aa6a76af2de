"""Histories as agents make them. Each text is a word of its own, whose letter says whose it is."""

import json
import re

from hypothesis import strategies as st

from tests.support.examples import assistant, call, tool, user

TOOLS = [tool(name, s={"type": "string", "description": "A text."}) for name in ("note", "tide")]
WORD = re.compile(r"[suatcr]\d\dzq")
"""Of an instruction, a user, an answer, a thought, a call and its result, which has its number."""
_IDS = {
    "short": lambda number, _: f"call{number:05}",
    "foreign": lambda number, _: f"toolu_01-{number}",
    "counted in each turn": lambda _, position: f"call_{position}",
    "none": lambda *_: None,
}


def words(messages, letters="suacr"):
    return [word for word in WORD.findall(json.dumps(messages)) if word[0] in letters]


def system(text, role="system"):
    return {"role": role, "content": text}


@st.composite
def histories(draw, thoughts=True):
    """Ends where the model is asked. OpenAI's Responses API takes each, given ids."""
    numbers = iter(range(100))
    style, in_parts = draw(st.sampled_from(list(_IDS))), draw(st.integers(0, 3)) == 3

    def word(letter):
        return f"{letter}{next(numbers):02}zq"

    def content(letter):
        text = word(letter)
        return [{"type": "text", "text": text}] if in_parts else text

    def note():
        role = draw(st.sampled_from(["system", "developer", "user"]))
        return user(content("u")) if role == "user" else system(content("s"), role)

    def thought():
        return {"reasoning": word("t")} if thoughts and draw(st.booleans()) else {}

    def tool_round():
        said = word("a") if draw(st.booleans()) else None
        calls, results = [], []
        for position in range(draw(st.integers(1, 3))):
            asked = word("c")
            call_id = _IDS[style](int(asked[1:3]), position)
            calls.append(call(TOOLS[position % 2]["function"]["name"], {"s": asked}, call_id))
            results.append({"role": "tool", "tool_call_id": call_id, "content": f"r{asked[1:]}"})
        if style != "none":
            results = draw(st.permutations(results))
        if draw(st.integers(0, 3)) == 3:
            between = assistant(word("a")) if style == "short" and draw(st.booleans()) else note()
            results.insert(draw(st.integers(0, len(results) - 1)), between)
        return [assistant(said, *calls, **thought()), *results]

    steps = {
        "question": lambda: [user(content("u"))],
        "answer": lambda: [assistant(content("a"), **thought())],
        "round": tool_round,
        "note": lambda: [note()],
        "nothing said": lambda: [draw(st.sampled_from([user(""), assistant("")]))],
    }
    leading = draw(st.lists(st.sampled_from(["system", "developer"]), max_size=2))
    messages = [system(word("s"), role) for role in leading]
    if draw(st.integers(0, 3)) < 3:
        messages.append(user(word("u")))
    for step in draw(st.lists(st.sampled_from(list(steps)), max_size=5)):
        messages += steps[step]()
    if not messages or messages[-1]["role"] == "assistant":
        messages.append(note())
    return messages


def in_reading_order(messages):
    """Each turn's results straight after it, in the order of its calls."""
    results = {m["content"]: m for m in messages if m["role"] == "tool"}
    ordered = []
    for message in messages:
        if message["role"] != "tool":
            ordered += [message, *(results[f"r{word[1:]}"] for word in words(message, "c"))]
    return ordered
