"""ChatMany: takes many calls from one stream, and gives each to the service by itself."""

from tokenwire_server.rpc.chat_many.stream import serve_many

__all__ = ["serve_many"]
