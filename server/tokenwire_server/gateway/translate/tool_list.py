"""The tools that a request offers, which its history can add to and take from."""

from dataclasses import dataclass
from itertools import count

from tokenwire.v1.conversation_pb2 import Tool


@dataclass
class ListedTool:
    tool: Tool
    path: str
    group: str | None = None

    @property
    def selectors(self) -> list[tuple[str, str | None]]:
        return [("name", self.tool.name), ("group", self.group), _ALL]


_ALL = "all", None


class ToolList:
    """A format shows tools in one place, so the model gets the list as the history leaves it."""

    def __init__(self) -> None:
        self._tools: list[ListedTool] = []
        self._places: dict[str, int] = {}
        # When each selector was last switched, and how. A switch then costs the same for any group.
        self._switches: dict[tuple[str, str | None], tuple[int, bool]] = {}
        self._clock = count()

    def add(self, listed: ListedTool, *, replaces: bool) -> None:
        """With `replaces`, it takes the place of an earlier tool of its name."""
        name = listed.tool.name
        if replaces and name in self._places:
            self._tools[self._places[name]] = listed
        else:
            self._places[name] = len(self._tools)
            self._tools.append(listed)
        self.switch(name, True)

    def switch(self, name: str, is_on: bool) -> None:
        self._switches["name", name] = next(self._clock), is_on

    def switch_group(self, group: str, is_on: bool) -> None:
        self._switches["group", group] = next(self._clock), is_on

    def switch_all_off(self) -> None:
        self._switches[_ALL] = next(self._clock), False

    def __contains__(self, name: str) -> bool:
        """Whether the tool was ever added."""
        return name in self._places

    def offered(self) -> list[ListedTool]:
        return [listed for listed in self._tools if self._is_on(listed)]

    def _is_on(self, listed: ListedTool) -> bool:
        _, is_on = max(self._switches[key] for key in listed.selectors if key in self._switches)
        return is_on
