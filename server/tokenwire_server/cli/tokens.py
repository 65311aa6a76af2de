"""`tokenwire tokenize` and `tokenwire detokenize`."""

import codecs
import re
import sys
from collections.abc import Collection
from itertools import cycle, pairwise
from typing import Any

from rich.console import Console
from rich.text import Text

from tokenwire import Client
from tokenwire.options import TokenizeChatOptions
from tokenwire.v1.tokenizer_pb2 import Tokenization
from tokenwire_server.checkpoint.files import parse_json
from tokenwire_server.cli.settings import DetokenizeSettings, TokenizeSettings
from tokenwire_server.cli.terminal import connected, print_json, printable, read_input
from tokenwire_server.startup import StartupError

_COLOURS = [
    f"#000000 on {colour}" for colour in ("#bcd7ff", "#c5efc0", "#ffe3a3", "#e2ccff", "#b5ecec")
]
_SPECIAL = "bold #ffffff on #b3365b"


def tokenize(settings: TokenizeSettings) -> None:
    if settings.mask and not settings.chat:
        raise StartupError("--mask needs --chat: only a conversation has an assistant's turns.")
    text = read_input(settings.text, settings.file)
    with connected(settings) as client:
        if settings.chat:
            tokens = _tokenize_chat(client, text, settings.mask)
        else:
            tokens = client.tokenize(text, return_pieces=True, return_spellings=True)
        special_ids = set(client.get_model().tokenizer.special_tokens.values())
    if settings.json:
        print_json(
            {
                "count": tokens.count,
                "token_ids": tokens.token_ids[:],
                "spellings": tokens.spellings[:],
                **(_mask_fields(tokens) if tokens.message_spans else {}),
            }
        )
        return
    console = Console()
    for part in token_view(tokens, special_ids):
        console.print(part, soft_wrap=not console.is_terminal)


def token_view(tokens: Tokenization, special_ids: Collection[int]) -> list[Text]:
    """The text with each token in a colour, the ids in the same colours, and the count."""
    text, ids = Text(), Text()
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    colours = cycle(_COLOURS)
    colour = next(colours)
    mask = tokens.assistant_mask[:] or [True] * tokens.count
    for token_id, piece, is_marked in zip(tokens.token_ids, tokens.pieces, mask, strict=True):
        style = (_SPECIAL if token_id in special_ids else colour) if is_marked else "dim"
        *lines, last = printable(decoder.decode(piece)).replace("\t", "⇥").split("\n")
        for line in lines:
            text.append(f"{line}↵", style).append("\n")
        text.append(last, style)
        ids.append(" " if ids else "").append(str(token_id), style)
        if not decoder.getstate()[0]:  # Tokens that share a character share its colour.
            colour = next(colours)
    text.append(decoder.decode(b"", final=True), colour)
    text.remove_suffix("\n")
    summary = f"{tokens.count} token{'s' * (tokens.count != 1)}"
    if tokens.assistant_mask:  # In words too, since a pipe gets no colours.
        edges = [n for n, pair in enumerate(pairwise([False, *mask, False])) if pair[0] != pair[1]]
        runs = ", ".join(
            f"{start}:{end}" for start, end in zip(edges[::2], edges[1::2], strict=True)
        )
        summary += f", {sum(mask)} sampled by the model" + (runs and f" at {runs}")
    return [text, Text(), ids, Text(summary, "bold")]


def _mask_fields(tokens: Tokenization) -> dict[str, Any]:
    return {
        "assistant_mask": list(map(int, tokens.assistant_mask)),
        "message_spans": [[span.start, span.end] for span in tokens.message_spans],
    }


def _tokenize_chat(client: Client, text: str, mask: bool) -> Tokenization:
    body: Any = [{"role": "user", "content": text}]
    if re.match(r'\s*(\{\s*"|\[\s*\{)', text):
        body = parse_json(text, "The chat")
    body = body if isinstance(body, dict) else {"messages": body}
    options: Any = {key: body[key] for key in TokenizeChatOptions.__optional_keys__ & body.keys()}
    options |= {"return_pieces": True, "return_spellings": True}
    if mask:
        options["return_assistant_mask"] = True
        match body.get("messages"):
            # A finished conversation is shown as it is trained on, with no header for a next turn.
            case [*_, {"role": "assistant"}] if options.get("add_generation_prompt") is None:
                options["add_generation_prompt"] = False
    options |= dict.fromkeys(("model", "timeout", "metadata"))  # These are not the file's to set.
    return client.tokenize_chat(body.get("messages"), **options)


def detokenize(settings: DetokenizeSettings) -> None:
    given = read_input(" ".join(settings.ids) if settings.ids else None, settings.file)
    with connected(settings) as client:
        text = client.detokenize(_read_ids(given), skip_special_tokens=settings.skip_special_tokens)
    if settings.json:
        print_json({"text": text})
    elif sys.stdout.isatty():
        print(printable(text))
    else:  # A pipe or a file gets the exact text.
        sys.stdout.buffer.write(text.encode())


def _read_ids(given: str) -> Any:
    """Takes ids between spaces or commas, a JSON array, or the output of `tokenize --json`."""
    if given.lstrip().startswith("{"):
        body = parse_json(given, "The input")
        return body.get("token_ids", body.get("tokens"))
    words = re.findall(r"[^\s,\[\]]+", given)
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,18}", word):
            raise StartupError(f"{word[:40]!r} is not a token id.")
    return list(map(int, words))
