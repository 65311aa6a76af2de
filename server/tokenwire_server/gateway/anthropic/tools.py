"""The tools of a Messages request, of which only the caller's own reach the model."""

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ToolChoice
from tokenwire.v1.conversation_pb2 import Tool
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.translate.tool_list import ListedTool, ToolList

CHANGES = ("tool_addition", "tool_removal")
_MODES = {
    "auto": ToolChoice.MODE_AUTO,
    "any": ToolChoice.MODE_REQUIRED,
    "none": ToolChoice.MODE_NONE,
}


class Tools:
    def __init__(self, body: Fields, ignored: Ignored) -> None:
        self._ignored = ignored
        self._built_in: set[str | None] = set()
        self.list = ToolList()
        for data, path in body.items("tools"):
            self._add(Fields(data, path), path, replaces=False)

    def change(self, block: Fields) -> None:
        """Applies a block whose type is one of `CHANGES`."""
        self._ignored.add_others(block, ("type", "tool"))
        tool = block.require("tool").object("tool")
        is_addition = block.string("type") == "tool_addition"
        match tool.required_string("type"):
            case "tool_definition" if is_addition:
                definition = tool.require("definition").object("definition")
                self._add(definition, tool.path("definition"), replaces=True)
            case "tool_reference" if (name := tool.required_string("name")) in self.list:
                self.list.switch(name, is_addition)
            case _:
                self._ignored.add(block.path("tool"))

    def choice(self, choice: Fields) -> ToolChoice | None:
        if not choice.data:
            return None
        if (kind := choice.required_string("type")) in _MODES:
            return ToolChoice(mode=_MODES[kind])
        if kind != "tool":
            problem = f"must be 'auto', 'any', 'tool' or 'none', not {kind[:40]!r}"
            raise InvalidRequestError(problem, field=choice.path("type"))
        if (name := choice.required_string("name")) in self._built_in:
            problem = f"this server has no {name[:40]!r} tool to force; it calls only your own"
            raise UnsupportedError(problem, field="tool_choice")
        return ToolChoice(name=name)

    def _add(self, tool: Fields, path: str, *, replaces: bool) -> None:
        if (kind := tool.string("type")) not in (None, "custom"):
            self._ignored.add(f"tools:{kind}")
            self._built_in.add(tool.string("name"))
            return
        self._ignored.add_others(tool, ("type", "name", "description", "input_schema", "strict"))
        function = Tool(
            name=tool.required_string("name"),
            description=tool.string("description"),
            parameters=tool.json_text("input_schema"),
            strict=tool.boolean("strict"),
        )
        self.list.add(ListedTool(function, path), replaces=replaces)
