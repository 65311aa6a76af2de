"""The `tokenwire` command: flags in, terminal out."""

import sys


def main() -> None:
    try:
        from tokenwire_server.cli.commands import run
    except ModuleNotFoundError as error:
        sys.exit(missing_extra(error, "server"))
    run(sys.argv[1:])


def missing_extra(error: ModuleNotFoundError, extra: str) -> str:
    return (
        f"tokenwire: {error.name} is not installed. Install Tokenwire with its {extra} extra: "
        f"pip install '.[{extra}]' in its source folder."
    )
