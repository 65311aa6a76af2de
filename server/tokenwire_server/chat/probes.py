"""Sample conversations, which start-up renders to find out what a chat template does."""

from tokenwire_server.chat.conversation import Call, Conversation, Function, Message, Part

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


def probe_content(role: str, content: str | list[Part]) -> Conversation:
    """The shortest usual conversation in which a message of this role has this content."""
    message, user = Message(role, content), Message("user", "Hi")
    if role == "tool":
        message.call_id = PROBE_CALL.id
        return Conversation([user, Message("assistant", "", calls=[PROBE_CALL]), message])
    return Conversation(
        {"user": [message], "assistant": [user, message, user]}.get(role, [message, user])
    )
