"""The `tokenwire` command: flags in, terminal out."""

import sys

from tokenwire_server.app.garbage import collect_rarely


def main() -> None:
    if sys.argv[1:2] == ["serve"]:  # Even reading its flags can import vLLM.
        collect_rarely()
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
