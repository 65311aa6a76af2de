"""The caller's side of ChatMany, for the clients and the gateway. It runs on one event loop."""

from tokenwire.wire.multiplex.call import SharedCall
from tokenwire.wire.multiplex.multiplexer import PER_CALL_METADATA, Multiplexer

__all__ = ["PER_CALL_METADATA", "Multiplexer", "SharedCall"]
