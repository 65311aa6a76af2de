"""The tools of a Responses request, of which only functions reach the model."""

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ToolChoice
from tokenwire.v1.conversation_pb2 import Tool
from tokenwire.wire.fields import Fields
from tokenwire.wire.requests import allowed_tools
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.translate.request_builder import RequestBuilder

_LONGEST_NAMESPACE = 128
_MODES = {
    "auto": ToolChoice.MODE_AUTO,
    "none": ToolChoice.MODE_NONE,
    "required": ToolChoice.MODE_REQUIRED,
}


def qualified_name(fields: Fields, namespace: str | None = None) -> str:
    """The name that the model sees. Templates have no namespaces, so it includes that."""
    name = fields.required_string("name")
    namespace = namespace or fields.string("namespace")
    return f"{namespace}__{name}" if namespace else name


class Tools:
    def __init__(self, body: Fields, builder: RequestBuilder, ignored: Ignored) -> None:
        self._builder = builder
        self._ignored = ignored
        self._described: set[str] = set()
        self.offered: list[object] = []
        """The request's tools that the model is shown, as the request has them."""
        self.in_namespaces: dict[str, dict[str, str]] = {}
        """The caller's `name` and `namespace` for each qualified name."""
        for data, path in body.items("tools"):
            tool = Fields(data, path)
            if tool.string("type") != "namespace":
                if self._add(tool, path, None):
                    self.offered.append(data)
                continue
            ignored.add_others(tool, ("type", "name", "description", "tools"))
            functions = [
                member
                for member, member_path in tool.items("tools")
                if self._add(Fields(member, member_path), member_path, tool)
            ]
            self.offered.append({**data, "tools": functions})

    def choice(self, body: Fields) -> ToolChoice | None:
        if "tool_choice" not in body:
            return None
        if isinstance(mode := body.data["tool_choice"], str):
            if mode not in _MODES:
                problem = f"must be 'auto', 'none', 'required' or an object, not {mode[:40]!r}"
                raise InvalidRequestError(problem, field="tool_choice")
            return ToolChoice(mode=_MODES[mode])
        choice = body.object("tool_choice")
        kind = choice.required_string("type")
        if kind == "function":
            return ToolChoice(name=qualified_name(choice))
        if kind != "allowed_tools":
            problem = f"this server has no {kind[:40]!r} tool to force; it calls only functions"
            raise UnsupportedError(problem, field="tool_choice")
        listed = [Fields(*item) for item in choice.items("tools")]
        names = [qualified_name(tool) for tool in listed if tool.string("type") == "function"]
        groups = {tool.string("name") for tool in listed if tool.string("type") == "namespace"}
        names += [
            name for name, parts in self.in_namespaces.items() if parts["namespace"] in groups
        ]
        return allowed_tools(choice, names)

    def _add(self, tool: Fields, path: str, namespace: Fields | None) -> bool:
        """Returns whether the tool was added, as only a function is."""
        if (kind := tool.required_string("type")) != "function":
            self._ignored.add(f"tools:{kind}")
            return False
        self._ignored.add_others(tool, ("type", "name", "description", "parameters", "strict"))
        group = namespace.required_string("name") if namespace else None
        name, description = qualified_name(tool, group), tool.string("description")
        if namespace and group:
            if len(group) > _LONGEST_NAMESPACE:
                problem = f"must have at most {_LONGEST_NAMESPACE} characters"
                raise InvalidRequestError(problem, field=namespace.path("name"))
            self.in_namespaces[name] = {"name": tool.data["name"], "namespace": group}
            if group not in self._described:  # Its description goes once, with its first function.
                self._described.add(group)
                descriptions = filter(None, (namespace.string("description"), description))
                description = "\n\n".join(descriptions) or None
        function = Tool(
            name=name,
            description=description,
            parameters=tool.json_text("parameters"),
            strict=tool.boolean("strict"),
        )
        self._builder.add_tool(function, path)
        return True
