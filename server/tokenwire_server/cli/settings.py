"""The settings of the commands that call a server."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tokenwire_server.app.settings import Flag, Positional, TargetSettings


@dataclass(kw_only=True)
class ClientSettings(TargetSettings):
    api_key: Annotated[str | None, Flag("The server's key.", metavar="KEY")] = None


Json = Annotated[bool, Flag("Print JSON.")]


@dataclass(kw_only=True)
class ChatSettings(ClientSettings):
    """Talk to the model. Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves."""

    system: Annotated[str | None, Flag("A system message.")] = None
    temperature: Annotated[float | None, Flag("Default: the server's.")] = None
    max_tokens: Annotated[int | None, Flag("The longest reply, in tokens.")] = None
    tools: Annotated[
        Path | None, Flag("A JSON array of tools. You type their results.", metavar="FILE")
    ] = None
    image: Annotated[
        list[Path] | None, Flag("An image for the first message. Repeatable.", metavar="FILE")
    ] = None


@dataclass(kw_only=True)
class TokenizeSettings(ClientSettings):
    """Show the tokens of a text, or of a chat as the model would get it."""

    text: Annotated[str | None, Positional("Default: --file, else standard input.")] = None
    file: Annotated[Path | None, Flag("Read the input from this file.", metavar="FILE")] = None
    chat: Annotated[
        bool, Flag("The input is a user's message, or JSON: messages, or a chat request.")
    ] = False
    mask: Annotated[
        bool, Flag("With --chat, colour only the tokens that the model would have sampled.")
    ] = False
    json: Json = False


@dataclass(kw_only=True)
class DetokenizeSettings(ClientSettings):
    """Show the text that token ids spell."""

    ids: Annotated[list[str] | None, Positional("Default: --file, else standard input.")] = None
    file: Annotated[Path | None, Flag("Read the ids from this file.", metavar="FILE")] = None
    skip_special_tokens: Annotated[bool, Flag("Leave special tokens out.")] = False
    json: Json = False


@dataclass(kw_only=True)
class InfoSettings(ClientSettings):
    """Describe the served model."""

    json: Json = False


@dataclass(kw_only=True)
class BatchSettings(ClientSettings):
    """Run a file in OpenAI's batch format. Run it again to do only what is missing."""

    input: Annotated[Path, Positional("A JSONL file with a request on each line.")]
    output: Annotated[Path, Flag("The JSONL file for the results.", metavar="FILE", short="-o")]
    concurrency: Annotated[int, Flag("How many requests to keep open.", min=1)] = 1024
    wait: Annotated[
        float, Flag("Seconds to wait for a server that has gone to come back.", min=0)
    ] = 1800


@dataclass(kw_only=True)
class TranscribeSettings(ClientSettings):
    """Write down what is said in an audio file."""

    file: Annotated[Path, Positional("A WAV, MP3, M4A, OGG, FLAC or WebM file.")]
    format: Annotated[Literal["text", "srt", "vtt", "json"], Flag("What to print.")] = "text"
    language: Annotated[str | None, Flag("Such as de. Default: detect it.", metavar="CODE")] = None
    translate: Annotated[bool, Flag("Write English, whichever language is spoken.")] = False
    prompt: Annotated[str | None, Flag("A text to take spellings and style from.")] = None
