"""Parses the command line. A command's code is imported only when it runs, to keep --help quick."""

import inspect
import sys
from importlib import import_module
from typing import Annotated, Any, get_type_hints

import typer

from tokenwire_server.cli import missing_extra, settings
from tokenwire_server.startup import StartupError

_COMMANDS: dict[str, tuple[type, str]] = {
    "serve": (settings.ServeSettings, "serve"),
    "gateway": (settings.GatewaySettings, "gateway"),
    "chat": (settings.ChatSettings, "chat"),
    "tokenize": (settings.TokenizeSettings, "tokens"),
    "detokenize": (settings.DetokenizeSettings, "tokens"),
    "info": (settings.InfoSettings, "info"),
}


def run(arguments: list[str]) -> None:
    engine_flags: list[str] = []
    if arguments[:1] == ["serve"] and "--" in arguments:
        split = arguments.index("--")
        arguments, engine_flags = arguments[:split], arguments[split + 1 :]
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in _COMMANDS:
        app.command(name)(_command(name, [engine_flags] if name == "serve" else []))
    app(arguments, prog_name="tokenwire")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tokenwire {version('tokenwire')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """A gRPC inference service on vLLM, with exact tokens and an OpenAI gateway."""


def _command(name: str, more: list[Any]) -> Any:
    """A function whose parameters are the fields of the command's settings."""
    kind, module = _COMMANDS[name]

    def invoke(**values: Any) -> None:
        from tokenwire.errors import TokenwireError
        from tokenwire_server.cli.terminal import printable

        try:
            getattr(import_module(f"{__package__}.{module}"), name)(kind(**values), *more)
        except (StartupError, TokenwireError) as error:
            sys.exit(f"tokenwire: {printable(str(error))}")
        except ModuleNotFoundError as error:
            sys.exit(missing_extra(error, "server"))

    invoke.__doc__ = kind.__doc__
    invoke.__signature__ = inspect.signature(kind)  # type: ignore[attr-defined]
    invoke.__annotations__ = get_type_hints(kind, include_extras=True)
    return invoke
