"""Sorts a `serve` command line into our own flags and those for vLLM's engine.

It accepts whatever `vllm serve` does, so an operator need only change the program's name.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenwire_server.app.settings import variable_of
from tokenwire_server.cli import vllm_flags
from tokenwire_server.cli.serve_words import OUR_FLAGS, SWITCHES, TAKES_SEVERAL, GivenFlag, group
from tokenwire_server.engines.vllm.launch import arguments as vllm_arguments
from tokenwire_server.startup import StartupError

_FORMATS = {"hf": "huggingface", "mistral": "mistral"}
_JSON_FLAGS = ("--default-sampling", "--default-chat-template-kwargs")


@dataclass
class ServeLine:
    our_arguments: list[str] = field(default_factory=list)
    """The arguments for our own parser."""
    engine_flags: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """For the log: why some flags change nothing."""


def read_serve_line(words: list[str]) -> ServeLine:
    """Also sets the environment variables that some flags stand for."""
    split = words.index("--") if "--" in words else len(words)
    models, flags = group(words[:split])
    loose, later = group(words[split + 1 :])
    for given in later:
        if given.flag == "--log-level":  # Both programs have one, and after `--` it is vLLM's.
            given.is_for_engine = True
    typed = flags + later
    configs = [_value(given) for given in typed if given.flag == "--config"]
    # The engine's parser lets the last of a flag win. Of ours, the typed one replaces the file's.
    replaced = {_subject(given) for given in typed if not (given.is_for_engine or given.key)}
    saved = [given for given in _read_configs(configs) if _subject(given) not in replaced]
    _set_variables(saved + typed)  # Before `_take_model`, which may import what reads them.
    models += loose
    models = models or [_value(given) for given in saved + typed if given.flag == "--model"][-1:]
    line = _Translation(saved + typed, models or _take_model(flags)).line
    # typer would split a list's variable at spaces, and a name may have some.
    name = os.environ.get("TOKENWIRE_SERVED_MODEL_NAME")
    if name and not any(given.flag == "--served-model-name" for given in saved + typed):
        line.our_arguments.append(f"--served-model-name={name}")
    return line


def _read_configs(paths: list[str]) -> list[GivenFlag]:
    if not paths:  # The reader takes long to import, and --help should be quick.
        return []
    from tokenwire_server.cli.config_file import read_config

    return [given for path in paths for given in read_config(Path(path))]


def _subject(given: GivenFlag) -> str:
    return vllm_flags.SAME_SUBJECT.get(given.flag, given.flag)


def _set_variables(flags: list[GivenFlag]) -> None:
    for given in flags:
        if given.flag in vllm_flags.VARIABLES:
            os.environ[vllm_flags.VARIABLES[given.flag]] = _value(given)
        elif (
            given.is_negated and given.flag in OUR_FLAGS
        ):  # Otherwise its variable would turn it on.
            os.environ.pop(variable_of(given.flag), None)


def _take_model(flags: list[GivenFlag]) -> list[str]:
    """Finds a model that follows a flag, where it looked like one more value."""
    engines = [given for given in flags if given.is_for_engine]
    has_values = any(given.values for given in engines)
    can_ask_vllm = has_values and vllm_arguments.is_installed() and vllm_arguments.has_device()
    if can_ask_vllm:
        words = [word for given in engines for word in given.words]
        if model := vllm_arguments.parse_flags(words).get("model_tag"):
            next(given for given in engines[::-1] if given.words[-1] == model).words.pop()
            return [model]
    for given in flags[::-1]:
        if given.flag in TAKES_SEVERAL and len(given.values) > 1 and _ends_with_model(given):
            return [given.values.pop()]
    if has_values and not can_ask_vllm:  # Start-up will then refuse the flag, and say why.
        return [word for given in engines for word in given.values][-1:]
    return []


def _ends_with_model(given: GivenFlag) -> bool:
    """Whether the last value is the model. With TOKENWIRE_MODEL set, it must look like one."""
    last = given.values[-1]
    if not os.environ.get("TOKENWIRE_MODEL") or "/" in last or Path(last).is_dir():
        return True
    if given.flag == "--api-key":  # A wrong guess would make a key public, or a public name a key.
        raise StartupError("With TOKENWIRE_MODEL set, give each key an --api-key of its own.")
    return False


class _Translation:
    def __init__(self, flags: list[GivenFlag], models: list[str]) -> None:
        self.line = ServeLine(our_arguments=list(models))
        self._implied: dict[str, tuple[str, str]] = {}  # Our flag: its value, and what implies it.
        self._json: dict[str, Any] = {}
        self._by_flag = {given.flag: given for given in flags}
        for given in flags:
            # A switch that is turned off needs no argument, as off is every switch's default.
            if not (given.is_negated or self._by_flag[given.flag].is_negated):
                self._translate(given)
        for flag, (value, source) in self._implied.items():
            if flag in self._by_flag and self._by_flag[flag].values not in ([value], ["auto"]):
                raise StartupError(f"{source} contradicts {' '.join(self._by_flag[flag].words)}.")
            self.line.our_arguments.append(f"{flag}={value}")
        self.line.our_arguments += [
            f"{flag}={json.dumps(value)}" for flag, value in self._json.items()
        ]

    def _translate(self, given: GivenFlag) -> None:
        flag, line = vllm_flags.RENAMED.get(given.flag, given.flag), self.line
        if given.is_for_engine:
            line.engine_flags += given.words
        elif given.key:
            self._set_json_entry(flag, given)
        elif (given.flag, given.values) == ("--api-server-count", ["0"]):
            line.our_arguments.append("--headless")
        elif flag in vllm_flags.REFUSED:
            if given.values != [vllm_flags.HARMLESS_VALUES.get(flag)]:
                raise StartupError(f"{flag} is not supported. {vllm_flags.REFUSED[flag]}")
        elif flag in vllm_flags.NOT_NEEDED:
            line.notes.append(f"{flag} is not needed: {vllm_flags.NOT_NEEDED[flag]}")
        elif flag in vllm_flags.VARIABLES:
            pass  # `_set_variables` has dealt with it.
        elif flag in vllm_flags.TRANSLATED:
            self._translate_by_value(given)
        elif flag == "--log-level":
            line.our_arguments.append(
                f"{flag}={_value(given).lower().replace('critical', 'error')}"
            )
        elif given.values:
            line.our_arguments += [f"{flag}={value}" for value in given.values]
        else:
            line.our_arguments.append(flag if flag in SWITCHES else f"{flag}={_value(given)}")

    def _translate_by_value(self, given: GivenFlag) -> None:
        flag = given.flag
        if flag == "--skip-tokenizer-init":
            self._imply("--tokenizer-backend", "null", given)
            return
        if flag == "--lora-modules":
            self.line.our_arguments += [
                f"--lora={_adapter(value)}" for value in given.values or [_value(given)] if value
            ]
            return
        value = _value(given)
        if flag in ("--config-format", "--load-format") and value in _FORMATS:
            self._imply("--checkpoint-format", _FORMATS[value], given)
        elif flag == "--config-format" and value != "auto":
            raise StartupError("--config-format must be auto, hf or mistral.")
        elif flag == "--load-format" and value != "auto":
            self.line.engine_flags += given.words
        elif flag == "--tokenizer-mode" and value in _FORMATS:
            self._imply("--tokenizer-backend", _FORMATS[value], given)
        elif flag == "--tokenizer-mode" and value != "auto":
            self._imply("--tokenizer-backend", "vllm", given)
            self.line.engine_flags += given.words
        elif flag == "--allowed-origins":
            self.line.our_arguments += [f"--cors-origin={origin}" for origin in _origins(value)]
        elif flag in ("--ssl-ca-certs", "--ssl-cert-reqs"):
            self._translate_client_certificates(given)

    def _translate_client_certificates(self, given: GivenFlag) -> None:
        """vLLM uses the CA only as --ssl-cert-reqs says: 0 not at all, 1 optionally, 2 always."""
        reqs, authority = map(self._by_flag.get, ("--ssl-cert-reqs", "--ssl-ca-certs"))
        level = _value(reqs) if reqs else "0"
        if level == "2" and authority:
            self._imply("--tls-client-ca", _value(authority), authority)
        elif level != "0":
            raise StartupError("--ssl-cert-reqs must be 0, or 2 together with --ssl-ca-certs.")
        elif given is authority:
            self.line.notes.append("--ssl-ca-certs has no effect without --ssl-cert-reqs 2")

    def _imply(self, flag: str, value: str, given: GivenFlag) -> None:
        source = " ".join(given.words)
        earlier, earlier_source = self._implied.setdefault(flag, (value, source))
        if earlier != value:
            raise StartupError(f"{source} contradicts {earlier_source}.")

    def _set_json_entry(self, flag: str, given: GivenFlag) -> None:
        if flag not in _JSON_FLAGS:
            raise StartupError(f"{given.flag} does not take JSON, so it has no .{given.key}.")
        if any(word.startswith(f"{flag}=") for word in self.line.our_arguments):
            raise StartupError(f"Give {given.flag} either as JSON or key by key, not both.")
        *path, last = given.key.split(".")
        entry = self._json.setdefault(flag, {})
        for key in path:
            if not isinstance(entry := entry.setdefault(key, {}), dict):
                raise StartupError(f"{given.flag} gives {key} both a value and keys of its own.")
        try:
            entry[last] = json.loads(_value(given))
        except ValueError:
            entry[last] = _value(given)


def _value(given: GivenFlag) -> str:
    if len(given.values) != 1:
        raise StartupError(f"{given.flag} needs a value.")
    if not given.values[0].strip():
        raise StartupError(f"{given.flag} is empty. Give it a value, or drop it.")
    return given.values[0]


def _adapter(text: str) -> str:
    """vLLM takes NAME=PATH, or the two as a JSON object."""
    if not text.lstrip().startswith("{"):
        return text
    with suppress(ValueError, KeyError):
        entry = json.loads(text)
        if "=" not in str(entry["name"]):
            return f"{entry['name']}={entry['path']}"
    raise StartupError('--lora-modules takes NAME=PATH, or JSON with a "name" and a "path".')


def _origins(text: str) -> list[str]:
    with suppress(ValueError):
        if isinstance(origins := json.loads(text), list):
            return list(map(str, origins))
    raise StartupError(
        """--allowed-origins must be a JSON list, as in '["https://app.example"]'."""
    )
