"""HTTP APIs, translated to and from proto messages. It knows nothing of models.

The modules here are what the APIs share. Each API is a folder with a table of routes.
"""

from tokenwire_server.gateway.app import Gateway
from tokenwire_server.gateway.remote import RemoteBackend
from tokenwire_server.gateway.responses import open_store

__all__ = ["Gateway", "RemoteBackend", "open_store"]
