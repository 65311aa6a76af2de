"""OpenAI's Responses API."""

from tokenwire_server.gateway.responses.routes import ResponsesApi
from tokenwire_server.gateway.responses.store import ResponseStore, open_store

__all__ = ["ResponseStore", "ResponsesApi", "open_store"]
