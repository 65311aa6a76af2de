"""Anthropic's Messages API."""

from tokenwire_server.gateway.anthropic.routes import AnthropicApi

__all__ = ["AnthropicApi"]
