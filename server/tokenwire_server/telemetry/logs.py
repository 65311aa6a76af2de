"""Log lines for people or for machines. `extra={"fields": {...}}` adds named values."""

import json
import logging
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime

_Fields = Mapping[str, object]
_Layout = Callable[[str, str, _Fields, str], str]
_call_layout: _Layout | None = None


def configure_logs(level: str, as_json: bool) -> None:
    global _call_layout
    layout = _as_json if as_json else _as_text
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(layout))
    for name, threshold in (("tokenwire_server", level.upper()), ("uvicorn", "WARNING")):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(threshold)
    shows_calls = logging.getLogger("tokenwire_server").isEnabledFor(logging.INFO)
    _call_layout = layout if shows_calls else None


def log_call(fields: _Fields) -> None:
    """Writes a call's line directly: `logging` would add 5% to the CPU of a short call."""
    if _call_layout:
        with suppress(Exception):  # A full disk or a closed stderr must not fail the call.
            sys.stderr.write(_call_layout("INFO", "call", fields, "") + "\n")


class _Formatter(logging.Formatter):
    def __init__(self, layout: _Layout) -> None:
        super().__init__()
        self._layout = layout

    def format(self, record: logging.LogRecord) -> str:
        exception = self.formatException(record.exc_info) if record.exc_info else ""
        fields = getattr(record, "fields", {})
        return self._layout(record.levelname, record.getMessage(), fields, exception)


def _as_text(level: str, message: str, fields: _Fields, exception: str) -> str:
    values = "".join([f" {key}={value}" for key, value in fields.items()])
    line = f"{time.strftime('%H:%M:%S')} {level} {message}{values}"
    return f"{line}\n{exception}" if exception else line


def _as_json(level: str, message: str, fields: _Fields, exception: str) -> str:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    entry = {"time": now, "level": level.lower(), "message": message, **fields}
    return json.dumps(entry | {"exception": exception} if exception else entry)
