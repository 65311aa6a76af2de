"""Refuses options that contradict each other, before anything is downloaded or loaded."""

import json
import sys
from difflib import get_close_matches
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server.app.loading.engines import ENGINES
from tokenwire_server.app.settings import SERVE_FLAGS, ServeSettings
from tokenwire_server.engines.vllm.launch import arguments as vllm_arguments
from tokenwire_server.formats.registry import BORROWED, thinking_name, tool_format_name
from tokenwire_server.intake.json_text import load_json_object
from tokenwire_server.service.admin.adapters import check_name
from tokenwire_server.service.requests.sampling import DEFAULTABLE, default_sampling
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.registry import VLLM_BACKEND, traits_of
from tokenwire_server.tokenizers.traits import Traits

_ENDPOINTS = ("chat", "completions")
_GET_VLLM = "Install Tokenwire with its vllm extra: pip install '.[vllm]' in its source folder."


def check_options(settings: ServeSettings, engine_flags: list[str]) -> None:
    if settings.worker_count > 1 and settings.headless:
        raise StartupError("--workers has no effect with --headless, which takes no calls.")
    if settings.worker_count > 1 and sys.platform != "linux":
        raise StartupError("--workers needs Linux, whose kernel spreads connections over them.")
    template_defaults(settings)
    operator_sampling(settings)
    tokenizer_options(settings)
    _check_adapter_names(settings)
    backend = named_backend(settings)
    traits = traits_of(backend) if backend else Traits()
    engine = ENGINES.get(settings.engine)  # None until `auto` has been decided.
    parsers = {
        f"{flag} {name}": resolve(name)
        for flag, name, resolve in (
            ("--tool-call-parser", settings.tool_call_parser, tool_format_name),
            ("--reasoning-parser", settings.reasoning_parser, thinking_name),
        )
        if name not in ("auto", "none")
    }
    if engine and not engine.load:
        for flag in (*generation_flags(settings), *["--dtype"] * (settings.dtype != "auto")):
            raise StartupError(
                f"{flag} has no effect with --engine {engine.name}. Drop one of them."
            )
    if "chat" not in endpoint_types(settings):
        defaults = (
            ["--default-chat-template-kwargs"] if settings.default_chat_template_kwargs else []
        )
        for flag in (*parsers, *defaults):
            raise StartupError(f"{flag} is for chat, which --endpoint-types leaves out.")
    if not traits.reads_files and settings.tokenizer:
        raise StartupError(f"--tokenizer-backend {backend} reads no file. Drop --tokenizer.")
    if not traits.encodes_text and settings.chat_template:
        raise StartupError(f"--tokenizer-backend {backend} cannot encode a --chat-template's text.")
    if engine and not engine.uses_vllm:
        if settings.headless:
            raise StartupError(f"--headless is for vLLM, and --engine is {engine.name}.")
        if settings.lora:
            raise StartupError(f"--lora is for vLLM, and --engine is {engine.name}.")
        if engine_flags and not traits.loads_through_vllm:
            raise StartupError(
                f"{_not_ours(engine_flags[0])} It may be vLLM's, but --engine is {engine.name}."
            )
    if vllm_arguments.is_installed():
        return
    if engine_flags:
        raise StartupError(
            f"{_not_ours(engine_flags[0])} If it is vLLM's it needs vLLM, which is not installed. "
            + _GET_VLLM
        )
    needing_vllm = {
        f"--engine {settings.engine}": engine and engine.uses_vllm,
        "--headless": settings.headless,
        "--lora": settings.lora,
        f"The {backend} tokenizer backend": traits.loads_through_vllm,
        **{
            f"{flag} is not one of Tokenwire's own parsers, so it": name.startswith(BORROWED)
            for flag, name in parsers.items()
        },
    }
    for what in filter(needing_vllm.get, needing_vllm):
        raise StartupError(f"{what} needs vLLM, which is not installed. {_GET_VLLM}")


def generation_flags(settings: ServeSettings) -> list[str]:
    """The flags that were given and that only a model which generates can use."""
    given = {
        "--endpoint-types": settings.endpoint_types,
        "--default-sampling": settings.default_sampling,
        "--generation-config": settings.generation_config != "auto",
        "--clamp-max-tokens": settings.clamp_max_tokens,
    }
    return list(filter(given.get, given))


def _check_adapter_names(settings: ServeSettings) -> None:
    taken = settings.names
    for name, path in settings.adapters:
        if not path:
            raise StartupError(f"--lora takes NAME=PATH, not {name!r}.")
        try:
            check_name(name, taken)
        except InvalidRequestError as error:
            raise StartupError(f"--lora {name}={path}: the name {error.problem}.") from None
        taken.append(name)


def _not_ours(word: str) -> str:
    flag = word.partition("=")[0]
    similar = "".join(
        f" (did you mean {near}?)" for near in get_close_matches(flag, SERVE_FLAGS, 1, 0.85)
    )
    return f"{flag} is not a flag of Tokenwire's{similar}."


def named_backend(settings: ServeSettings) -> str | None:
    """The tokenizer backend that the operator chose, if any."""
    named = None if settings.tokenizer_backend == "auto" else settings.tokenizer_backend
    if settings.use_vllm_tokenizer and named not in (None, VLLM_BACKEND):
        raise StartupError(f"--use-vllm-tokenizer contradicts --tokenizer-backend {named}.")
    return VLLM_BACKEND if settings.use_vllm_tokenizer else named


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


def template_defaults(settings: ServeSettings) -> dict[str, Any]:
    flag = "--default-chat-template-kwargs"
    try:
        return load_json_object(settings.default_chat_template_kwargs or "{}", flag)
    except InvalidRequestError as error:
        raise StartupError(f"{flag} {error.problem}.") from None
