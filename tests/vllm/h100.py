"""Runs `vllm serve` and `tokenwire serve` as far as their VllmConfig, as if on eight H100s.

It is a program of its own, run in the stand-in's environment, because vLLM settles on a platform
once in a process. It reads command lines as JSON, and writes both configurations of each,
flattened, to the file that it is given.
"""

import dataclasses
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch


def flattened(value, path=""):
    if hasattr(value, "to_dict"):  # transformers' configs
        value = value.to_dict()
    elif dataclasses.is_dataclass(value):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    if not isinstance(value, dict) or not value:
        shown = sorted(map(str, value)) if isinstance(value, set | frozenset) else value
        return {path: re.sub(" at 0x[0-9a-f]+", "", str(shown))}
    inner = (flattened(item, f"{path}.{key}".lstrip(".")) for key, item in value.items())
    return {name: text for part in inner for name, text in part.items()}


def config_of(main, program, words):
    from vllm.engine.arg_utils import EngineArgs

    built, create = [], EngineArgs.create_engine_config

    def create_and_stop(*arguments, **named):
        built.append(flattened(create(*arguments, **named)))
        raise InterruptedError

    with (
        patch.object(EngineArgs, "create_engine_config", create_and_stop),
        patch.object(sys, "argv", [program, "serve", *words]),
    ):
        try:
            with suppress(InterruptedError):
                main()
        except SystemExit:
            if not built:
                raise
    return built[0]


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main as vllm_main

    from tokenwire_server.cli import main as tokenwire_main

    programs = {"tokenwire": tokenwire_main, "vllm": vllm_main}
    configs = {
        name: {program: config_of(main, program, words) for program, main in programs.items()}
        for name, words in json.load(sys.stdin).items()
    }
    Path(sys.argv[1]).write_text(json.dumps(configs))
