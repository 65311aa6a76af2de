"""What the terminal commands share: a connection, their input, and output that stays text."""

import codecs
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenwire import AuthenticationError, Client, UnavailableError
from tokenwire_server.cli.settings import ClientSettings
from tokenwire_server.startup import StartupError

# Control characters, which start escape sequences, and the marks that reorder a line.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def print_json(data: object) -> None:
    text = json.dumps(data, ensure_ascii=codecs.lookup(sys.stdout.encoding).name != "utf-8")
    print(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


@contextmanager
def connected(settings: ClientSettings) -> Iterator[Client]:
    from tokenwire_server.app.serving.network import channel_credentials

    credentials = channel_credentials(settings)
    try:
        with Client(
            settings.target, api_key=settings.api_key, credentials=credentials, max_retries=0
        ) as client:
            yield client
    except UnavailableError:
        raise StartupError(
            f"No server is ready at {settings.target}. Start one with `tokenwire serve`, or name "
            "another with --target."
        ) from None
    except AuthenticationError:
        raise StartupError(
            f"{settings.target} needs its key: set --api-key or TOKENWIRE_API_KEY."
        ) from None


def read_input(argument: str | None, file: Path | None) -> str:
    """The text exactly as given, less a byte order mark."""
    from tokenwire_server.checkpoint.files import decode_text, read_text

    if argument is not None and file:
        raise StartupError("Give the input as an argument or with --file, not both.")
    if argument is not None and argument != "-":
        return argument
    if file:
        return read_text(file)
    if sys.stdin.isatty():
        print("Type the input, then Ctrl-D.", file=sys.stderr)
    return decode_text(sys.stdin.buffer.read(), "Standard input")
