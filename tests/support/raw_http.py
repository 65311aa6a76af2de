"""HTTP on a bare socket, for what no client library would send."""

import json
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

from tests.support.server import CHAT, HI


def connect(server, buffer=4096):
    connection, address = socket.socket(), urlsplit(server.url)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    connection.settimeout(20)
    connection.connect((address.hostname, address.port))
    return connection


def head(length, *headers, path=CHAT, version="1.1"):
    lines = [f"POST {path} HTTP/{version}", "host: x", f"content-length: {length}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def chat_request(*headers, version="1.1", **fields):
    body = json.dumps({"messages": HI, **fields}).encode()
    return head(len(body), *headers, version=version) + body


def response_on(connection):
    (response := HTTPResponse(connection)).begin()
    return response


def until_closed(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))
