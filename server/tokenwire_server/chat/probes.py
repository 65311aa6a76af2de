"""A tool and calls of it, which start-up renders to find out what a chat template does."""

from tokenwire_server.chat.conversation import Call, Conversation, Function, Message

PROBE_TOOL = Function(
    "probe_tool",
    "Probes.",
    {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
)


def probe_call(number: int) -> Call:
    """A call whose argument is a text that nothing else in a prompt spells."""
    value = f"probe-value-{number}"
    return Call(f"probe000{number}", PROBE_TOOL.name, {"key": value}, f'{{"key": "{value}"}}')


PROBE_CALL = probe_call(1)


def probe_question(tool: Function = PROBE_TOOL) -> Conversation:
    return Conversation([Message("user", "Hi")], [tool])


def probe_round(calling: Message) -> Conversation:
    """A question, the assistant's message, and a result for each of its calls."""
    results = [Message("tool", "Done", call_id=call.id) for call in calling.calls]
    return Conversation([*probe_question().messages, calling, *results], [PROBE_TOOL])
