"""The tools of a Responses request, of which only functions reach the model."""

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ToolChoice
from tokenwire.v1.conversation_pb2 import Tool
from tokenwire.wire.fields import Fields
from tokenwire.wire.requests import allowed_tools
from tokenwire_server.gateway.history import History
from tokenwire_server.gateway.ignored import Ignored

_MODES = {
    "auto": ToolChoice.MODE_AUTO,
    "none": ToolChoice.MODE_NONE,
    "required": ToolChoice.MODE_REQUIRED,
}


def model_name(fields: Fields, namespace: str | None = None) -> str:
    """Models know no namespaces, so a function's becomes part of its name."""
    name = fields.require("name").string("name") or ""
    namespace = namespace or fields.string("namespace")
    return f"{namespace}__{name}" if namespace else name


class Tools:
    def __init__(self, body: Fields, history: History, ignored: Ignored) -> None:
        self._history = history
        self._ignored = ignored
        self.offered: list[object] = []
        """The request's tools that the model is shown, as the request has them."""
        self.in_namespaces: dict[str, dict[str, str]] = {}
        """For the model's name of a function in a namespace, the caller's name and namespace."""
        for item in body.items("tools"):
            tool = Fields(*item)
            if tool.string("type") != "namespace":
                self.offered += [tool.data] * self._add(tool, item[1], None)
                continue
            ignored.add_others(tool, ("type", "name", "description", "tools"))
            inner = [own for own in tool.items("tools") if self._add(Fields(*own), own[1], tool)]
            self.offered.append({**tool.data, "tools": [own for own, _ in inner]})

    def choice(self, body: Fields) -> ToolChoice | None:
        if "tool_choice" not in body:
            return None
        if isinstance(mode := body.data["tool_choice"], str):
            if mode not in _MODES:
                problem = f"must be 'auto', 'none', 'required' or an object, not {mode[:40]!r}"
                raise InvalidRequestError(problem, field="tool_choice")
            return ToolChoice(mode=_MODES[mode])
        choice = body.object("tool_choice")
        kind = choice.require("type").string("type") or ""
        if kind == "function":
            return ToolChoice(name=model_name(choice))
        if kind != "allowed_tools":
            problem = f"this server has no {kind[:40]!r} tool to force; it calls only functions"
            raise UnsupportedError(problem, field="tool_choice")
        return allowed_tools(
            choice, [name for item in choice.items("tools") for name in self._named(Fields(*item))]
        )

    def _named(self, tool: Fields) -> list[str]:
        if tool.string("type") == "namespace":
            inside = self.in_namespaces.items()
            return [name for name, own in inside if own["namespace"] == tool.string("name")]
        return [model_name(tool)] if tool.string("type") == "function" else []

    def _add(self, tool: Fields, path: str, namespace: Fields | None) -> bool:
        if (kind := tool.require("type").string("type")) != "function":
            self._ignored.add(f"tools:{kind}")
            return False
        self._ignored.add_others(tool, ("type", "name", "description", "parameters", "strict"))
        group = namespace.require("name").string("name") if namespace else None
        name, description = model_name(tool, group), tool.string("description")
        if namespace and group:
            self.in_namespaces[name] = {"name": tool.data["name"], "namespace": group}
            descriptions = filter(None, (namespace.string("description"), description))
            description = "\n\n".join(descriptions) or None
        function = Tool(
            name=name,
            description=description,
            parameters=tool.json_text("parameters"),
            strict=tool.boolean("strict"),
        )
        self._history.add_tool(function, path)
        return True
