"""The one request path of both transports: authorize, validate, admit, render, generate."""

from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.service import Service
from tokenwire_server.service.state.lifecycle import State

__all__ = ["ServedModel", "Service", "State"]
