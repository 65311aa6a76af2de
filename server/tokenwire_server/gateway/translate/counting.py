"""Counts the tokens of the prompt that a chat would have."""

from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.tokenizer_pb2 import TokenizeChatRequest
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange


async def count_prompt(backend: Backend, exchange: Exchange, chat: ChatRequest) -> int:
    request = TokenizeChatRequest(
        model=chat.model,
        messages=chat.messages,
        tools=chat.tools,
        template_options=chat.template_options,
        cache_salt=chat.cache_salt,
        count_only=True,
    )
    response = await backend.tokenize_chat(request, exchange.caller)
    exchange.note_ignored(response.ignored)
    return response.result.count
