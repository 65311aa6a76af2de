"""The tools of a Responses request. Those that the caller defines reach the model, as functions."""

from collections import defaultdict
from typing import NamedTuple

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ToolChoice
from tokenwire.v1.conversation_pb2 import Tool
from tokenwire.wire.fields import Fields
from tokenwire.wire.requests import allowed_tools
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.responses import custom_input
from tokenwire_server.gateway.translate.tool_list import ListedTool, ToolList

SEARCH = "tool_search"
"""The type of the tool with which a client lets the model find more tools, and also its name."""
_LONGEST_NAMESPACE = 128
_MODES = {
    "auto": ToolChoice.MODE_AUTO,
    "none": ToolChoice.MODE_NONE,
    "required": ToolChoice.MODE_REQUIRED,
}


class Definition(NamedTuple):
    """A tool as its caller knows it."""

    type: str
    name: str
    namespace: str | None = None


def qualified_name(fields: Fields, namespace: str | None = None) -> str:
    """The name that the model sees. Templates have no namespaces, so it includes that."""
    name = SEARCH if fields.string("type") == SEARCH else fields.required_string("name")
    namespace = namespace or fields.string("namespace")
    return f"{namespace}__{name}" if namespace else name


class Tools:
    def __init__(self, body: Fields, ignored: Ignored) -> None:
        self._ignored = ignored
        self._list = ToolList()
        self._definitions: dict[str, Definition] = {}
        self._namespace_texts: defaultdict[str, dict[str | None, None]] = defaultdict(dict)
        self.repeated: list[object] = []
        """The request's own tools that the model is shown, as the request has them."""
        for data, path in body.items("tools"):
            shown = list(self._add(Fields(data, path), path, replaces=False).values())
            self.repeated += [{**data, "tools": shown}] if data["type"] == "namespace" else shown

    def add_from(self, item: Fields) -> list[str]:
        """Adds the `tools` of an input item, and returns their names."""
        tools = item.require("tools").items("tools")
        return [name for data, path in tools for name in self._add(Fields(data, path), path)]

    def update(self, changes: Fields) -> None:
        """Applies the `tools` of a `configuration_update`."""
        self._ignored.add_others(changes, ("replace", "add", "remove"))
        if "replace" in changes:
            self._list.switch_all_off()
        for data, path in changes.items("remove"):
            self._switch(Fields(data, path), is_on=False)
        for data, path in (*changes.items("replace"), *changes.items("add")):
            if "definition" in (entry := Fields(data, path)):
                self._add(entry.object("definition"), entry.path("definition"))
            else:
                self._switch(entry.require("reference").object("reference"), is_on=True)

    def offered(self) -> list[ListedTool]:
        """Call it once. A namespace's description goes with its first tool, and with no other."""
        offered = self._list.offered()
        for listed in offered:
            if texts := self._namespace_texts.pop(listed.group or "", None):
                own = listed.tool.description
                if description := "\n\n".join(filter(None, (*texts, own))):
                    listed.tool.description = description
        return offered

    def definition(self, name: str) -> Definition:
        """Takes a name that the model wrote. One that it made up counts as a function's."""
        return self._definitions.get(name) or Definition("function", name)

    def choice(self, body: Fields) -> ToolChoice | None:
        if "tool_choice" not in body:
            return None
        if isinstance(mode := body.data["tool_choice"], str):
            if mode not in _MODES:
                problem = f"must be 'auto', 'none', 'required' or an object, not {mode[:40]!r}"
                raise InvalidRequestError(problem, field="tool_choice")
            return ToolChoice(mode=_MODES[mode])
        choice = body.object("tool_choice")
        if self._can_be_called(choice):
            return ToolChoice(name=self._forced_name(choice))
        if (kind := choice.required_string("type")) != "allowed_tools":
            problem = f"this server has no {kind[:40]!r} tool to force; it calls only your own"
            raise UnsupportedError(problem, field="tool_choice")
        listed = [Fields(*item) for item in choice.items("tools")]
        names = [qualified_name(tool) for tool in listed if self._can_be_called(tool)]
        groups = {tool.string("name") for tool in listed if tool.string("type") == "namespace"}
        names += [
            own.tool.name for own in self._list.offered() if own.group and own.group in groups
        ]
        return allowed_tools(choice, names)

    def _can_be_called(self, reference: Fields) -> bool:
        kind = reference.string("type")
        return kind in ("function", "custom") or (kind == SEARCH and SEARCH in self._list)

    def _forced_name(self, choice: Fields) -> str:
        """A choice need not give the namespace, if only one has a tool of that name."""
        name = qualified_name(choice)
        found = [full for full, own in self._definitions.items() if own.name == name]
        return found[0] if name not in self._list and len(found) == 1 else name

    def _switch(self, reference: Fields, is_on: bool) -> None:
        if (kind := reference.required_string("type")) == "namespace":
            self._list.switch_group(reference.required_string("name"), is_on)
        elif self._can_be_called(reference) and (name := qualified_name(reference)) in self._list:
            self._list.switch(name, is_on)
        else:
            self._ignored.add(f"tools:{kind}")

    def _add(self, tool: Fields, path: str, *, replaces: bool = True) -> dict[str, object]:
        """Returns the tools that the model can be shown, by the names that it sees."""
        namespace, members = None, [(tool, path)]
        if tool.string("type") == "namespace":
            namespace = self._add_namespace(tool)
            members = [(Fields(data, path), path) for data, path in tool.items("tools")]
        added: dict[str, object] = {}
        for member, member_path in members:
            if (function := self._as_function(member)) is None:
                continue
            function.name = name = qualified_name(member, namespace)
            self._list.add(ListedTool(function, member_path, namespace), replaces=replaces)
            own_name = member.required_string("name") if namespace else name
            self._definitions[name] = Definition(member.data["type"], own_name, namespace)
            added[name] = member.data
        return added

    def _add_namespace(self, namespace: Fields) -> str:
        self._ignored.add_others(namespace, ("type", "name", "description", "tools"))
        if len(name := namespace.required_string("name")) > _LONGEST_NAMESPACE:
            problem = f"must have at most {_LONGEST_NAMESPACE} characters"
            raise InvalidRequestError(problem, field=namespace.path("name"))
        if name:
            self._namespace_texts[name][namespace.string("description")] = None
        return name

    def _as_function(self, tool: Fields) -> Tool | None:
        """It has no name yet. None for a tool that OpenAI defines."""
        kind, read = tool.required_string("type"), ("type", "name", "description")
        if kind == "custom":
            self._ignored.add_others(tool, (*read, "format"))
            return Tool(description=self._with_grammar(tool), parameters=custom_input.PARAMETERS)
        if kind == SEARCH and tool.string("execution") == "client":
            self._ignored.add_others(tool, (*read, "parameters", "execution"))
        elif kind == "function":
            self._ignored.add_others(tool, (*read, "parameters", "strict"))
        else:
            self._ignored.add(f"tools:{kind}")
            return None
        return Tool(
            description=tool.string("description"),
            parameters=tool.json_text("parameters"),
            strict=tool.boolean("strict"),
        )

    def _with_grammar(self, tool: Fields) -> str | None:
        """The model is told a custom tool's grammar. Nothing holds it to that, so it is named."""
        description, shape = tool.string("description"), tool.object("format")
        if shape.string("type") in (None, "text"):
            return description
        self._ignored.add(tool.path("format"))
        syntax, grammar = (shape.required_string(key) for key in ("syntax", "definition"))
        rule = f"The input must match this {syntax} grammar:\n{grammar}"
        return "\n\n".join(filter(None, (description, rule)))
