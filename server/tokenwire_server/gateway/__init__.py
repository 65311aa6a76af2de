"""OpenAI's JSON and server-sent events, to and from proto messages. It knows nothing of models."""

from tokenwire_server.gateway.app import Gateway
from tokenwire_server.gateway.backend import RemoteBackend

__all__ = ["Gateway", "RemoteBackend"]
