"""Parses the command line. A command's code is imported only when it runs, to keep --help quick."""

import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from tokenwire_server.app.settings import (
    Flag,
    GatewaySettings,
    ListenSettings,
    Positional,
    ServeSettings,
    flag_of,
    variable_of,
)
from tokenwire_server.cli import missing_extra, settings
from tokenwire_server.cli.serve_line import ServeLine, read_serve_line
from tokenwire_server.startup import StartupError

_COMMANDS: dict[str, tuple[type, str]] = {
    "serve": (ServeSettings, "servers"),
    "gateway": (GatewaySettings, "servers"),
    "chat": (settings.ChatSettings, "chat"),
    "batch": (settings.BatchSettings, "batch"),
    "transcribe": (settings.TranscribeSettings, "transcribe"),
    "tokenize": (settings.TokenizeSettings, "tokens"),
    "detokenize": (settings.DetokenizeSettings, "tokens"),
    "info": (settings.InfoSettings, "info"),
}


def run(arguments: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # It may lack characters, if it is not UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    line = ServeLine()
    if arguments[:1] == ["serve"]:
        with _reporting_errors():
            line = read_serve_line(arguments[1:])
        arguments = ["serve", *line.our_arguments]
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in _COMMANDS:
        app.command(name)(_command(name, [line] if name == "serve" else []))
    app(arguments, prog_name="tokenwire")


@contextmanager
def _reporting_errors() -> Iterator[None]:
    """Ends the command with one line for an error that the user can act on."""
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(missing_extra(error, "server"))
    except Exception as error:
        from tokenwire.errors import TokenwireError
        from tokenwire_server.cli.terminal import printable

        if not isinstance(error, StartupError | TokenwireError):
            raise
        sys.exit(f"tokenwire: {printable(str(error))}")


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
        with _reporting_errors():
            if issubclass(kind, ListenSettings):
                _refuse_blanks(kind, values)
            getattr(import_module(f"{__package__}.{module}"), name)(kind(**values), *more)

    invoke.__doc__ = kind.__doc__
    invoke.__annotations__ = {
        field: Annotated[hint.__origin__, _parameter(field, hint.__metadata__[0])]
        for field, hint in get_type_hints(kind, include_extras=True).items()
    }
    invoke.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            parameter.replace(annotation=invoke.__annotations__[field])
            for field, parameter in inspect.signature(kind).parameters.items()
        ]
    )
    return invoke


def _refuse_blanks(kind: type, values: dict[str, Any]) -> None:
    """A blank usually means a secret that failed to load, and typer would take it for unset."""
    for field, value in values.items():
        flag = flag_of(field)
        # An empty path has become Path("."), which names no file either.
        for item in value if isinstance(value, list) else [value]:
            if item == Path() or not str(item).strip():
                name = "The model's name" if field == "model" else flag
                raise StartupError(f"{name} is empty. Give it a value, or drop it.")
        is_default = not value or value == getattr(kind, field, None)
        if is_default and not os.environ.get(variable := variable_of(flag), "unset").strip():
            raise StartupError(f"{variable} is set but empty. Give it a value, or unset it.")


def _parameter(field: str, offer: Flag | Positional) -> Any:
    variable = variable_of(flag_of(field))
    if isinstance(offer, Positional):
        envvar = variable if offer.reads_variable else None
        return typer.Argument(help=offer.help, envvar=envvar, show_envvar=False)
    parse = offer.parse
    return typer.Option(
        *filter(None, (flag_of(field), offer.short)),
        help=offer.help,
        envvar=variable,
        show_envvar=False,
        rich_help_panel=offer.group,
        metavar=offer.metavar,
        min=offer.min,
        max=offer.max,
        parser=parse and (lambda text: _parse_value(parse, text)),
    )


def _parse_value(parse: Callable[[str], object], text: str) -> object:
    try:
        return parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
