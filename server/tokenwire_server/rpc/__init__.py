"""The service over gRPC, with standard health and reflection."""

from tokenwire_server.rpc.server import make_server

__all__ = ["make_server"]
