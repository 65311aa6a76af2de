"""Renders conversations with vLLM's own renderer, for models that only it understands."""

import threading
from typing import Any

from vllm.config import DeviceConfig, VllmConfig
from vllm.renderers import ChatParams, renderer_from_config

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.chat.probes import (
    PROBE_CALL,
    PROBE_TOOL,
    PROBE_USER,
    SampleRenderer,
    probe_question,
)
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.history.fitter import HistoryFitter
from tokenwire_server.prompts.id_cache import IdCache
from tokenwire_server.prompts.jinja.renderer import RESERVED_VARIABLES, check_variables
from tokenwire_server.prompts.overflow import check_fits
from tokenwire_server.prompts.renderer import NO_CONTEXT, RenderContext
from tokenwire_server.prompts.shaping.effort import USUAL_VARIABLES, usual_variables
from tokenwire_server.prompts.shaping.openai_dicts import openai_message
from tokenwire_server.prompts.text.prompts import TextPrompts
from tokenwire_server.tokenizers import slicing
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.decoding import decode

_TOOL_ROUND = [
    Message("system", "Be brief."),
    PROBE_USER,
    Message("assistant", "Wait.", calls=[PROBE_CALL], reasoning="Hm."),
    Message("tool", "Done", call_id=PROBE_CALL.id),
]
_SAMPLES = [
    Conversation(_TOOL_ROUND, [PROBE_TOOL], reasoning_effort=effort) for effort in (None, "high")
]


class VllmRenderer:
    effort_variables = USUAL_VARIABLES
    keeps_messages = False
    placeholder = None

    def __init__(
        self,
        model_config: Any,
        tokenizer: Tokenizer,
        template: str | None,
        *,
        protect_markers: bool,
    ) -> None:
        """Raises InvalidRequestError if vLLM has no way to render this model's chats."""
        # The model is set afterwards, as a config that is built around one needs its device.
        config = VllmConfig(device_config=DeviceConfig(device="cpu"))
        config.model_config = model_config
        self._renderer = renderer_from_config(config)
        self._tokenizer = tokenizer
        self._template = template
        self._is_mistral = hasattr(self._renderer.tokenizer, "mistral")
        self._lock = threading.Lock()  # transformers' tokenizers change state on every call.
        self.source = template or str(getattr(self._renderer.tokenizer, "chat_template", "") or "")
        self.missing: dict[Capability, str] = {}
        self.cache: IdCache | None = None
        self.write = SampleRenderer(self._text, "")
        self._history = HistoryFitter(self.write)
        plain = self._write(Conversation([PROBE_USER]))
        if SampleRenderer(self._write, plain)(probe_question()) == plain:
            self.missing[Capability.TOOLS] = "the model's chat template does not show tools"
        self._protected: TextPrompts | None = None
        if protect_markers and isinstance(plain, str):
            # There is no template to read the markers from, so samples of the output show them.
            literals = [plain, *map(self.write, _SAMPLES)]
            self._protected = TextPrompts(tokenizer, literals, True, cache_bytes=0)
        else:
            self.missing[Capability.MARKER_PROTECTION] = (
                "vLLM's renderer reads markers in message text"
            )

    def fit(self, conversation: Conversation, context: RenderContext) -> Conversation:
        return self._history.fit(conversation, context.write_calls)

    def render(self, conversation: Conversation, context: RenderContext = NO_CONTEXT) -> Prompt:
        check_variables(conversation, RESERVED_VARIABLES)
        conversation = self.fit(conversation, context)
        if self._protected:
            return self._protected.build(conversation, context, lambda chat: str(self._write(chat)))
        written = self._write(conversation)
        if isinstance(written, str):
            check_fits(self._tokenizer, written, context.context_length)
            parts = slicing.encode(self._tokenizer, written, add_special=False, parse_special=True)
            return Prompt(slicing.joined(ids for ids, _ in parts))
        return Prompt(written)

    def _text(self, conversation: Conversation) -> str:
        written = self._write(conversation)
        if isinstance(written, str):
            return written
        return decode(self._tokenizer.decoder(skip_special=False), written)

    def _write(self, conversation: Conversation) -> str | list[int]:
        effort = conversation.reasoning_effort
        options = {
            **(usual_variables(effort) if effort else {}),
            **conversation.variables,
            "add_generation_prompt": conversation.add_generation_prompt,
            "continue_final_message": conversation.continue_final,
            "tools": [tool.as_openai_tool() for tool in conversation.tools] or None,
            "tokenize": self._is_mistral,
        }
        params = ChatParams(chat_template=self._template, chat_template_kwargs=options)
        try:
            with self._lock:
                messages = [self._message(message) for message in conversation.messages]
                _, prompt = self._renderer.render_messages(messages, params)
        except Exception as error:  # It wraps whatever a template raises.
            problem = f"vLLM's renderer rejects this conversation: {error}"
            raise InvalidRequestError(problem, field="messages") from None
        return (
            list(prompt["prompt_token_ids"])
            if "prompt_token_ids" in prompt
            else str(prompt["prompt"])
        )

    def _message(self, message: Message) -> dict[str, Any]:
        message = message.with_calls_in_text()
        shaped = openai_message(
            message, parts=isinstance(message.content, list), parsed_arguments=False
        )
        shaped.pop("thinking", None)
        if message.calls and not message.content:
            shaped["content"] = None
        if self._is_mistral:  # vLLM's HTTP server cuts ids like this before it renders.
            for holder, key in [
                (shaped, "tool_call_id"),
                *((c, "id") for c in shaped.get("tool_calls", ())),
            ]:
                if key in holder:
                    holder[key] = holder[key][-9:]
        return shaped
