"""A tool and a call of it, which start-up renders to find out what a chat template does."""

from tokenwire_server.chat.conversation import Call, Function

PROBE_TOOL = Function(
    "probe_tool",
    "Probes.",
    {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
)
PROBE_CALL = Call("probe0001", PROBE_TOOL.name, {"key": "value"}, '{"key": "value"}')
