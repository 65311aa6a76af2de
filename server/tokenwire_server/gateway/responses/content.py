"""The parts of a Responses item: texts, images and attached files."""

import codecs

from tokenwire.errors import UnsupportedError
from tokenwire.wire.fields import Fields, as_string
from tokenwire.wire.images import data_of, from_base64, image_at, is_data_url
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.translate.documents import NO_PDF, framed
from tokenwire_server.gateway.translate.request_builder import Content, ImageContent


class ContentReader:
    def __init__(self, ignored: Ignored) -> None:
        self._ignored = ignored

    def texts(self, item: Fields, key: str) -> list[str]:
        if isinstance(content := item.data.get(key), str):
            return [as_string(content, item.path(key))]
        return [self._text(Fields(part, path), path) for part, path in item.items(key)]

    def parts(self, item: Fields, key: str) -> list[Content]:
        if isinstance(item.data.get(key), str):
            return [*self.texts(item, key)]
        content: list[Content] = []
        for data, path in item.items(key):
            match (part := Fields(data, path)).string("type"):
                case "input_image":
                    content.append(self.image(part, path))
                case "input_file":
                    content += self._file(part)
                case _:
                    content.append(self._text(part, path))
        return content

    def image(self, part: Fields, path: str) -> ImageContent:
        if "file_id" in part:
            problem = "is not supported, as no files are stored here; send image_url"
            raise UnsupportedError(problem, field=part.path("file_id"))
        self._ignored.add_others(part, ("type", "image_url", "detail"))
        return ImageContent(image_at(part, "image_url", path), path)

    def _file(self, part: Fields) -> list[Content]:
        for key in ("file_id", "file_url"):
            if key in part:
                problem = "is not supported; send an input_file of plain text as file_data"
                raise UnsupportedError(problem, field=part.path(key))
        is_auto = part.data.get("detail") == "auto"
        self._ignored.add_others(part, ["type", "filename", "file_data", *["detail"] * is_auto])
        sent, field = part.required_string("file_data"), part.path("file_data")
        data = data_of(sent, field) if is_data_url(sent) else from_base64(sent.encode(), field)
        if data.startswith(b"%PDF-") or sent.startswith("data:application/pdf"):
            raise UnsupportedError(NO_PDF, field=field)
        return framed("document", {"Title": part.string("filename")}, [_file_text(data, field)])

    def _text(self, part: Fields, path: str) -> str:
        kind = part.required_string("type")
        if kind != "refusal" and not kind.endswith("text"):
            raise UnsupportedError(
                f"parts of type {kind[:40]!r} are not supported here", field=path
            )
        key = "refusal" if kind == "refusal" else "text"
        self._ignored.add_others(part, ("type", key))
        return part.required_string(key)


def _file_text(data: bytes, field: str) -> str:
    """Its bytes decide, since clients give source code and tables all kinds of media types."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        if "\0" not in (text := data.decode("utf-16" if is_wide else "utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    problem = "is not text in UTF-8 or UTF-16, and no other input_file is supported"
    raise UnsupportedError(problem, field=field)
