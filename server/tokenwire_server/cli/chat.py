"""`tokenwire chat`: a conversation in the terminal."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from tokenwire import ChatChunk, ChatReply, Client, InvalidRequestError
from tokenwire_server.checkpoint.files import parse_json, read_bytes, read_text
from tokenwire_server.cli.settings import ChatSettings
from tokenwire_server.cli.terminal import connected, printable
from tokenwire_server.startup import StartupError

_STYLES = {"reasoning": "dim italic", "text": "", "call": "cyan"}


def chat(settings: ChatSettings) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    tools = parse_json(read_text(settings.tools), settings.tools) if settings.tools else None
    images = list(map(read_bytes, settings.image or ()))
    with connected(settings) as client, suppress(EOFError, KeyboardInterrupt):
        _check_images(client, images, settings.image or [])
        _Session(client, settings, tools, images).run()
    if sys.stdin.isatty():
        print()


def _check_images(client: Client, images: list[bytes], paths: list[Path]) -> None:
    """An image that is refused would fail every message, so it ends the command at once."""
    for image, path in zip(images, paths, strict=True):
        try:
            client.tokenize_chat([{"role": "user", "content": [image]}])
        except InvalidRequestError as error:
            raise StartupError(f"--image {path}: {error.problem}.") from None


class _Session:
    def __init__(
        self, client: Client, settings: ChatSettings, tools: Any, images: list[bytes]
    ) -> None:
        self._client = client
        self._settings = settings
        self._tools = tools
        self._images = images
        self._console = Console(highlight=False)
        self._showing = ""

    def run(self) -> None:
        name = self._client.get_model().name
        self._note(f"{name}. Ctrl-C stops a reply, /clear starts again, Ctrl-D leaves.")
        system = self._settings.system
        opening: list[Any] = [{"role": "system", "content": system}] if system else []
        history = opening
        while True:
            line = self._ask("> ")
            if line.strip() == "/clear":
                history = opening
            elif line.strip():
                content = [*self._images, line] if self._images and history is opening else line
                # A turn that fails or is stopped leaves the history as it was.
                try:
                    history = self._turn([*history, {"role": "user", "content": content}])
                except InvalidRequestError as error:
                    self._note(str(error), "red")
                except KeyboardInterrupt:
                    self._note("stopped")

    def _turn(self, history: list[Any]) -> list[Any]:
        while True:
            history.append(reply := self._reply(history))
            if reply.finish_reason != "tool_calls":
                return history
            for call in reply.tool_calls:
                result = self._ask(f"result of {printable(call.name)}> ")
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})

    def _reply(self, history: list[Any]) -> ChatReply:
        settings, started, first = self._settings, time.monotonic(), 0.0
        with self._client.chat_stream(
            history,
            tools=self._tools,
            temperature=settings.temperature,
            max_tokens=settings.max_tokens,
        ) as stream:
            for chunk in stream:
                first = first or time.monotonic()
                self._show(chunk)
            reply = stream.reply()
        count = reply.usage.completion_tokens
        facts = [f"{count} token{'s' * (count != 1)}", f"first in {first - started:.2f} s"]
        if count > 1:
            facts.append(f"{(count - 1) / (time.monotonic() - first):.1f} tokens/s")
        self._note(
            ", ".join(facts + ["cut off at the token limit"] * (reply.finish_reason == "length"))
        )
        return reply

    def _show(self, chunk: ChatChunk) -> None:
        self._write("reasoning", chunk.reasoning)
        self._write("text", chunk.text)
        for call in chunk.tool_calls:
            if call.name:
                self._end_line()
            self._write("call", f"→ {call.name} {call.arguments}" if call.name else call.arguments)

    def _write(self, kind: str, text: str) -> None:
        if text:
            if kind != self._showing:
                self._end_line()
            self._showing = kind
            self._console.out(printable(text), style=_STYLES[kind], end="")

    def _end_line(self) -> None:
        if self._showing:
            self._console.out("")
        self._showing = ""

    def _note(self, text: str, style: str = "dim") -> None:
        self._end_line()
        Console(stderr=True, highlight=False).out(printable(text) + "\n", style=style)

    def _ask(self, prompt: str) -> str:
        return input(prompt if sys.stdin.isatty() else "")
