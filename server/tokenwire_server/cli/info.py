"""`tokenwire info`."""

from google.protobuf.json_format import MessageToDict
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenwire_server.cli.settings import InfoSettings
from tokenwire_server.cli.terminal import connected, print_json, printable


def info(settings: InfoSettings) -> None:
    with connected(settings) as client:
        model = client.get_model()
        adapters = [entry.name for entry in client.list_models() if entry.parent]
    if settings.json:
        print_json(MessageToDict(model, True, preserving_proto_field_name=True))
        return
    tokenizer = model.tokenizer
    defaults = (f"{field.name}={value}" for field, value in model.default_sampling.ListFields())
    rows = {
        "model": model.name,
        "other names": ", ".join(model.other_names),
        "adapters": ", ".join(adapters),
        "engine": model.engine,
        "task": model.task,
        "weights": model.weights_version,
        "paused": model.pause_reason,
        "pooling": " ".join(f"{field.name}={value}" for field, value in model.pooling.ListFields()),
        "context": f"{model.context_length} tokens" if model.context_length else "not stated",
        "format": f"{model.checkpoint_format} ({model.checkpoint_format_reason})",
        "tokenizer": f"{tokenizer.backend} ({tokenizer.backend_reason})",
        "vocabulary": f"{tokenizer.vocab_size} tokens ({len(tokenizer.special_tokens)} special)",
        "fingerprint": tokenizer.fingerprint,
        "ends at": " ".join(map(str, model.eos_token_ids)) or "no id",
        "tool calls": _parser(model.tool_call_parser, model.tool_call_parser_reason),
        "reasoning": _parser(model.reasoning_parser, model.reasoning_parser_reason),
        "syntax": model.reply_syntax,
        "defaults": " ".join(defaults),
        "can": " ".join(item.name for item in model.capabilities if item.supported),
        "cannot": "\n".join(
            f"{item.name}: {item.reason}" for item in model.capabilities if not item.supported
        ),
    }
    table = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        if value:
            table.add_row(Text(name, "bold"), Text(printable(value)))
    Console().print(table)


def _parser(name: str, reason: str) -> str:
    return f"{name or 'none'} ({reason})" if reason else name
