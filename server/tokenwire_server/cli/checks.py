"""Refuses options that contradict each other, before anything is downloaded or loaded."""

import json
import os
from importlib.util import find_spec
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server import vllm_arguments
from tokenwire_server.checkpoint import read_text
from tokenwire_server.cli.settings import ServeSettings
from tokenwire_server.formats.registry import BORROWED, check_parser_names
from tokenwire_server.service.sampling import DEFAULTABLE, default_sampling
from tokenwire_server.startup import StartupError

_ENDPOINTS = ("chat", "completions")
_GET_VLLM = "Install Tokenwire with its vllm extra: pip install '.[vllm]' in its source folder."


def check_options(settings: ServeSettings, engine_flags: list[str]) -> None:
    check_parser_names(settings.tool_call_parser, settings.reasoning_parser)
    operator_sampling(settings)
    tokenizer_options(settings)
    backend = backend_name(settings)
    parsers = {
        f"{flag} {name}": name
        for flag, name in (
            ("--tool-call-parser", settings.tool_call_parser),
            ("--reasoning-parser", settings.reasoning_parser),
        )
        if name not in ("auto", "none")
    }
    if settings.engine == "none":
        generation_only = {
            "--endpoint-types": settings.endpoint_types,
            "--dtype": settings.dtype != "auto",
            "--default-sampling": settings.default_sampling,
            "--clamp-max-tokens": settings.clamp_max_tokens,
            **parsers,
        }
        for flag in filter(generation_only.get, generation_only):
            raise StartupError(f"{flag} has no effect with --engine none. Drop one of them.")
    if "chat" not in endpoint_types(settings):
        for flag in parsers:
            raise StartupError(f"{flag} is for chat, which --endpoint-types leaves out.")
    if backend in ("byte", "null") and settings.tokenizer:
        raise StartupError(f"--tokenizer-backend {backend} reads no file. Drop --tokenizer.")
    if backend == "null" and settings.chat_template:
        raise StartupError("--tokenizer-backend null cannot encode a --chat-template's text.")
    if engine_flags and settings.engine in ("torch", "none") and backend != "vllm":
        raise StartupError(f"The flags after `--` are vLLM's, and --engine is {settings.engine}.")
    needing_vllm = {
        "--engine vllm": settings.engine == "vllm",
        "The vllm tokenizer backend": backend == "vllm",
        "A flag after `--`": bool(engine_flags),
        **{flag: name.startswith(BORROWED) for flag, name in parsers.items()},
    }
    if not vllm_arguments.is_installed():
        for what in filter(needing_vllm.get, needing_vllm):
            raise StartupError(f"{what} needs vLLM, which is not installed. {_GET_VLLM}")


def choose_engine(settings: ServeSettings, engine_flags: list[str]) -> tuple[str, str]:
    """Returns the engine and the reason."""
    engine, reason = settings.engine, "--engine says so"
    if engine == "auto" and not vllm_arguments.is_installed():
        engine, reason = "torch", "vLLM is not installed"
    elif engine in ("auto", "vllm"):
        if vllm_arguments.has_device():
            return "vllm", "vLLM is installed and has a device"
        if engine == "vllm" or engine_flags:
            what = (
                "--engine vllm needs one"
                if engine == "vllm"
                else "the flags after `--` are its own"
            )
            raise StartupError(f"vLLM finds no device here, and {what}. Use --engine torch alone.")
        engine, reason = "torch", "vLLM finds no device"
    if engine == "torch" and not (find_spec("torch") and find_spec("transformers")):
        raise StartupError(
            "No engine is installed. In Tokenwire's source folder, run pip install '.[vllm]' on a "
            "GPU host or pip install '.[torch]' elsewhere; or only tokenize, with --engine none."
        )
    return engine, reason


def backend_name(settings: ServeSettings) -> str:
    if not settings.use_vllm_tokenizer:
        return settings.tokenizer_backend
    if settings.tokenizer_backend not in ("auto", "vllm"):
        raise StartupError(
            f"--use-vllm-tokenizer contradicts --tokenizer-backend {settings.tokenizer_backend}."
        )
    return "vllm"


def endpoint_types(settings: ServeSettings) -> set[str]:
    if settings.endpoint_types is None:
        return set(_ENDPOINTS)
    chosen = {name.strip() for name in settings.endpoint_types.split(",")}
    if not chosen <= set(_ENDPOINTS):
        raise StartupError("--endpoint-types must be chat, completions, or chat,completions.")
    return chosen


def tokenizer_options(settings: ServeSettings) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in settings.tokenizer_option or ()]
    for key, _, _ in filter(lambda pair: not pair[1], pairs):
        raise StartupError(f"--tokenizer-option takes KEY=VALUE, and {key!r} has no `=`.")
    return {key: value for key, _, value in pairs}


def operator_sampling(settings: ServeSettings) -> dict[str, Any]:
    try:
        values = json.loads(settings.default_sampling or "{}")
        if not isinstance(values, dict) or not values.keys() <= DEFAULTABLE:
            raise ValueError(f"it takes an object with {', '.join(sorted(DEFAULTABLE))}")
        default_sampling(values)
    except (ValueError, InvalidRequestError) as error:
        raise StartupError(f"--default-sampling is not valid: {error}.") from None
    return {key: value for key, value in values.items() if value is not None}


def api_keys(settings: ServeSettings) -> list[str]:
    keys = list(settings.api_key or ())
    if settings.api_key_file:
        lines = [line.strip() for line in read_text(settings.api_key_file).splitlines()]
        if not (listed := [line for line in lines if line and not line.startswith("#")]):
            raise StartupError(f"--api-key-file {settings.api_key_file} has no keys.")
        keys += listed
    # An empty variable usually means a secret that failed to load, not a wish for no key.
    if not keys and "TOKENWIRE_API_KEY" in os.environ:
        raise StartupError("TOKENWIRE_API_KEY is set but empty. Give it a key, or unset it.")
    if not all(key and key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise StartupError("An API key must be printable ASCII, not empty and without spaces.")
    return keys
