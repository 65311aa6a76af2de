"""The one request path of both transports: authorize, validate, admit, render, generate."""

from tokenwire_server.service.lifecycle import State
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.service import Service

__all__ = ["ServedModel", "Service", "State"]
