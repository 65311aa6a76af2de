"""The blocks of a Messages body that are texts or images to the model."""

from tokenwire.errors import UnsupportedError
from tokenwire.v1.conversation_pb2 import ContentPart
from tokenwire.wire.fields import Fields, as_string
from tokenwire.wire.images import from_base64, image_part
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.translate.documents import NO_PDF, framed, joined
from tokenwire_server.gateway.translate.records import record
from tokenwire_server.gateway.translate.request_builder import Content, ImageContent

_FAILED, _RUNNING = "[Error: the tool call failed]", "[The tool call is still running]"
_RECORDED = ("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "browser_state")


def blocks_in(holder: Fields, key: str) -> list[Fields]:
    if isinstance(content := holder.data.get(key), str):
        return [Fields({"type": "text", "text": as_string(content, holder.path(key))})]
    return [Fields(*item).require("type") for item in holder.items(key)]


def is_recorded(block: Fields) -> bool:
    """Whether it is the work of one of Anthropic's own tools. Each has its own type of result."""
    kind = block.required_string("type")
    return kind in _RECORDED or kind.endswith("_tool_result")


class ContentReader:
    def __init__(self, ignored: Ignored) -> None:
        self._ignored = ignored

    def read(self, block: Fields) -> list[Content]:
        match block.string("type"):
            case "image":
                return [self._image(block)]
            case "document":
                return self._document(block)
            case "search_result":
                self._note_others(block, "title", "source", "content")
                labels = {"Title": block.string("title"), "Source": block.string("source")}
                return framed("search_result", labels, self._plain_parts(block))
            case "tool_reference":  # Its name will do, as the model sees all tools from the start.
                self._note_others(block, "tool_name")
                return [block.required_string("tool_name")]
            case "compaction":  # One that failed has no summary.
                self._note_others(block, "content", "tool_changes")
                return [summary] if (summary := block.string("content")) else []
            case "container_upload":
                self._ignored.add("container_upload")
                return [record(block, self._ignored)]
            case "fallback":  # It says which model answered, and no model is ever shown it.
                self._ignored.add("fallback")
                return []
        return [record(block, self._ignored) if is_recorded(block) else self._text(block)]

    def texts(self, block: Fields) -> list[str]:
        """For the system prompt and the assistant's turns, where no format has images."""
        parts = self.read(block)
        for part in parts:
            if isinstance(part, ImageContent):
                raise UnsupportedError("images are not supported here", field=part.path)
        return [part for part in parts if isinstance(part, str)]

    def result(self, block: Fields) -> list[Content]:
        """No format has a flag for a result's state, so its text says that."""
        self._note_others(block, "tool_use_id", "content", "is_error", "status")
        parts = [part for inner in blocks_in(block, "content") for part in self.read(inner)]
        status = "failed" if block.boolean("is_error") else block.string("status")
        if mark := {"failed": _FAILED, "running": _RUNNING}.get(status or ""):
            return joined([mark, *filter(None, parts)])
        return parts

    def _document(self, block: Fields) -> list[Content]:
        self._note_others(block, "source", "title", "context")
        source = block.require("source").object("source")
        match source.required_string("type"):
            case "text":
                self._note_others(source, "media_type", "data")
                body: list[Content] = [source.required_string("data")]
            case "content":
                self._note_others(source, "content")
                body = self._plain_parts(source)
            case "base64" | "url":  # The API takes only PDFs in these ways.
                raise UnsupportedError(NO_PDF, field=block.path("source"))
            case other:
                problem = f"must be 'text' or 'content', not {other[:40]!r}; no files are kept here"
                raise UnsupportedError(problem, field=source.path("type"))
        labels = {"Title": block.string("title"), "Context": block.string("context")}
        return framed("document", labels, body)

    def _plain_parts(self, holder: Fields) -> list[Content]:
        return [
            self._image(block) if block.string("type") == "image" else self._text(block)
            for block in blocks_in(holder.require("content"), "content")
        ]

    def _image(self, block: Fields) -> ImageContent:
        self._note_others(block, "source")
        source, path = block.require("source").object("source"), block.path("source")
        self._note_others(source, "media_type", "data", "url")
        match source.required_string("type"):
            case "base64":
                text = source.required_string("data")
                return ImageContent(ContentPart(image=from_base64(text.encode(), path)), path)
            case "url":
                return ImageContent(image_part(source.required_string("url"), path), path)
            case other:
                problem = f"must be 'base64' or 'url', not {other[:40]!r}; no files are stored here"
                raise UnsupportedError(problem, field=source.path("type"))

    def _text(self, block: Fields) -> str:
        if (kind := block.required_string("type")) != "text":
            problem = f"blocks of type {kind[:40]!r} are not supported here"
            raise UnsupportedError(problem, field=block.path("type"))
        self._note_others(block, "text")
        return block.required_string("text")

    def _note_others(self, block: Fields, *read: str) -> None:
        self._ignored.add_others(block, ("type", *read))
