"""Chooses what turns conversations into prompts."""

import json
import logging

from tokenwire_server.app.loading import checks
from tokenwire_server.app.loading.engines import EngineKind
from tokenwire_server.app.loading.sources import ModelSources, given_template
from tokenwire_server.app.loading.vllm_setup import VllmSetup
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint.rerankers import PairPrompt
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.prompts.jinja.incremental.renderer import IncrementalRenderer
from tokenwire_server.prompts.jinja.pairs import PairRenderer
from tokenwire_server.prompts.jinja.renderer import JinjaRenderer
from tokenwire_server.prompts.renderer import Renderer
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.config import named_tokens
from tokenwire_server.tokenizers.traits import ChatRendering

log = logging.getLogger(__name__)


def load_renderer(
    settings: ServeSettings,
    sources: ModelSources,
    tokenizer: Tokenizer,
    vllm: VllmSetup,
    engine: EngineKind,
) -> Renderer | None:
    """None if there is no way to render chats, and no flag asks for one."""
    if "chat" not in checks.endpoint_types(settings) and not settings.chat_template:
        return None
    if vllm.pair_prompt:  # Its template is not for chats.
        return None
    renderer = _make_renderer(settings, sources, tokenizer, vllm)
    may_borrow = engine.uses_vllm and sources.traits.rendering is ChatRendering.TEMPLATE
    if not renderer and may_borrow and sources.traits.reads_files and vllm.has_own_renderer:
        log.info("The model has no chat template, so vLLM's own code renders its chats")
        renderer = vllm.renderer(tokenizer, None)
    needs_chat = {
        "--endpoint-types": settings.endpoint_types,
        "--chat-template": settings.chat_template,
        "--default-chat-template-kwargs": settings.default_chat_template_kwargs,
        "--tool-call-parser": settings.tool_call_parser not in ("auto", "none"),
        "--reasoning-parser": settings.reasoning_parser not in ("auto", "none"),
    }
    if not renderer:
        for flag in filter(needs_chat.get, needs_chat):
            raise StartupError(
                f"{flag} asks for chat, but there is no chat template that the {sources.backend} "
                "backend can use. Give one with --chat-template, let vLLM render chats with "
                "--use-vllm-tokenizer, or use --endpoint-types completions."
            )
        log.info("There is no chat template, so chat is not served")
    return renderer


def _make_renderer(
    settings: ServeSettings, sources: ModelSources, tokenizer: Tokenizer, vllm: VllmSetup
) -> Renderer | None:
    template = given_template(settings)
    cache_bytes = settings.prompt_cache_mib << 20
    if sources.traits.rendering is ChatRendering.VLLM:
        return vllm.renderer(tokenizer, template)
    if sources.traits.rendering is ChatRendering.MISTRAL_COMMON and not template:
        from tokenwire_server.prompts.mistral.renderer import MistralRenderer

        if settings.no_marker_protection:
            raise StartupError("--no-marker-protection cannot apply: Mistral chats are never text.")
        return MistralRenderer(tokenizer, cache_bytes)  # type: ignore[arg-type]
    templates = {"default": template} if template else sources.chat_templates()
    if not templates:
        return None
    whole = JinjaRenderer(
        templates,
        tokenizer,
        _template_tokens(sources, tokenizer),
        protect_markers=not settings.no_marker_protection,
        max_length=LIMITS.max_request_bytes,
        cache_bytes=cache_bytes // 2,
        image_tokens=[
            tokenizer.spelling(token_id)
            for token_id in sources.checkpoint.image_token_ids
            if tokenizer.has(token_id)
        ],
    )
    return IncrementalRenderer(whole, max_bytes=cache_bytes // 2)


def load_pair_renderer(
    settings: ServeSettings, sources: ModelSources, tokenizer: Tokenizer, prompt: PairPrompt
) -> PairRenderer:
    tokens, protects = _template_tokens(sources, tokenizer), not settings.no_marker_protection
    return PairRenderer(prompt, tokenizer, tokens, protects, LIMITS.max_request_bytes)


def describe_tokenizer(
    sources: ModelSources, tokenizer: Tokenizer, renderer: Renderer | None
) -> str:
    """tokenizer_config.json as JSON text, with the tokens and the template that are in use."""
    config = {"tokenizer_class": type(tokenizer).__name__.lstrip("_"), **sources.tokenizer_config}
    config |= _template_tokens(sources, tokenizer)
    config.pop("chat_template", None)
    if renderer and renderer.source:
        config["chat_template"] = renderer.source
    return json.dumps(config)


def _template_tokens(sources: ModelSources, tokenizer: Tokenizer) -> dict[str, str]:
    """The spellings of bos_token and its like, from tokenizer_config.json where it has them."""
    config = sources.tokenizer_config
    tokens = named_tokens(config)
    for name in {"bos_token", "eos_token"} - config.keys():
        declared = getattr(tokenizer, f"{name}_id")
        token_id = sources.checkpoint.setting(f"{name}_id") if declared is None else declared
        if token_id in tokenizer.special_ids:
            tokens[name] = tokenizer.spelling(token_id)
    return tokens
