"""OpenAI's Chat Completions, Completions and Models, and vLLM's tokenizer routes beside them."""

from tokenwire_server.gateway.openai.routes import OpenAiApi

__all__ = ["OpenAiApi"]
