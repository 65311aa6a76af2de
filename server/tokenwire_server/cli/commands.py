"""Parses the command line. A command's code is imported only when it runs, to keep --help quick."""

import inspect
import sys
from importlib import import_module
from typing import Annotated, Any, get_type_hints

import typer

from tokenwire_server.app.settings import Flag, GatewaySettings, Positional, ServeSettings, flag_of
from tokenwire_server.cli import missing_extra, settings
from tokenwire_server.startup import StartupError

_COMMANDS: dict[str, tuple[type, str]] = {
    "serve": (ServeSettings, "servers"),
    "gateway": (GatewaySettings, "servers"),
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


def _parameter(field: str, offer: Flag | Positional) -> Any:
    variable = f"TOKENWIRE_{field.upper()}"
    if isinstance(offer, Positional):
        envvar = variable if offer.reads_variable else None
        return typer.Argument(help=offer.help, envvar=envvar, show_envvar=False)
    return typer.Option(
        flag_of(field),
        help=offer.help,
        envvar=variable,
        show_envvar=False,
        rich_help_panel=offer.group,
        metavar=offer.metavar,
        min=offer.min,
        max=offer.max,
    )
