"""Reads a file in OpenAI's batch format. A line that is wrong says why, and stops nothing."""

import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenwire.errors import InvalidRequestError
from tokenwire.wire.constants import MAX_REQUEST_BYTES
from tokenwire.wire.fields import Fields

URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/score",
    "/classify",
)
# A later run knows a result by its id, so a change to how ids are made needs a new version here.
ID_PREFIX = "batch_req_v1_"


@dataclass(slots=True)
class Line:
    number: int
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: str = ""
    """If set, why the line cannot be sent."""

    @property
    def result_id(self) -> str:
        """It stays the same for as long as the request does, however the file is laid out."""
        name = json.dumps([self.number if self.custom_id is None else self.custom_id, self.url])
        return ID_PREFIX + hashlib.sha256(name.encode() + self.body).hexdigest()[:24]


def read_lines(path: Path) -> Iterator[Line]:
    """Blank lines are counted, and skipped."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        file, number = io.TextIOWrapper(raw, encoding, errors), 0
        while text := file.readline(MAX_REQUEST_BYTES):
            number += 1
            if len(text) == MAX_REQUEST_BYTES and not text.endswith("\n"):
                while (rest := file.readline(1 << 20)) and not rest.endswith("\n"):
                    pass
                yield Line(number, problem=f"is longer than {MAX_REQUEST_BYTES} characters")
            elif text := text.strip().removeprefix("\ufeff"):  # Joined files have several marks.
                yield _parsed(number, text)


def _parsed(number: int, text: str) -> Line:
    line = Line(number)
    try:
        # This parser reads all that Python writes, such as NaN. So the line keeps its custom_id,
        # and the gateway judges its body.
        fields = Fields(json.loads(text))
        line.custom_id = fields.required_string("custom_id")
        text.encode()  # Bytes that are not UTF-8 have been read as surrogates.
        if (method := fields.string("method") or "POST").upper() != "POST":
            raise InvalidRequestError(f"must be POST, not {method[:40]!r}", field="method")
        if (url := fields.required_string("url")) not in URLS:
            problem = f"must be one of {', '.join(URLS)}, not {url[:80]!r}"
            raise InvalidRequestError(problem, field="url")
        if (body := fields.require("body").object("body")).boolean("stream"):
            raise InvalidRequestError("must not be true in a batch", field="body.stream")
        line.url = url
        line.body = json.dumps(body.data, ensure_ascii=False).encode(errors="backslashreplace")
    except UnicodeError:
        line.problem = "is not UTF-8"
    except (ValueError, RecursionError) as error:
        line.problem = f"is not valid JSON: {error}"
    except InvalidRequestError as error:
        line.problem = str(error)
    return line
