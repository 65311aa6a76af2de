"""Renders conversations with vLLM's own renderer, for models that only it understands."""

import threading
from dataclasses import replace
from typing import Any

from vllm.config import DeviceConfig, VllmConfig
from vllm.renderers import ChatParams, renderer_from_config

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.chat.probes import PROBE_TOOL
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.cache import IdCache
from tokenwire_server.prompts.jinja import RESERVED_VARIABLES, check_variables
from tokenwire_server.prompts.template_input import openai_message, template_variables
from tokenwire_server.tokenizers.base import Tokenizer


class VllmRenderer:
    def __init__(self, model_config: Any, tokenizer: Tokenizer, template: str | None) -> None:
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
        self.missing = {
            Capability.MARKER_PROTECTION: "vLLM's renderer reads markers in message text"
        }
        self.cache: IdCache | None = None
        greeting = Conversation([Message("user", "Hi")])
        plain = self.render(greeting)
        try:
            shows_tools = self.render(replace(greeting, tools=[PROBE_TOOL])) != plain
        except InvalidRequestError:
            shows_tools = False
        if not shows_tools:
            self.missing[Capability.TOOLS] = "the model's chat template does not show tools"

    def render(self, conversation: Conversation) -> Prompt:
        check_variables(conversation, RESERVED_VARIABLES)
        options = {
            **template_variables(conversation),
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
        if "prompt_token_ids" in prompt:
            return Prompt(list(prompt["prompt_token_ids"]))
        return Prompt(
            self._tokenizer.encode(prompt["prompt"], add_special=False, parse_special=True)
        )

    def _message(self, message: Message) -> dict[str, Any]:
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
