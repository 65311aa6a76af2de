"""Compressed bodies, as other libraries than the server's write them."""

import gzip
import json
import tracemalloc

import pytest
import zstandard

from harness.processes import wait_for
from tests.support.apis import ASK
from tests.support.raw_http import connect, head, response_on
from tests.support.server import MESSAGES, assert_idle
from tokenwire_server.intake.memory.budget import Budget

MIB = 1 << 20
COMPRESS = {"gzip": gzip.compress, "zstd": zstandard.compress}
HI = b'{"prompt":"hi"}'
both = pytest.mark.parametrize("encoding", COMPRESS)


def send(server, body, encoding, path="/tokenize"):
    return server.http.post(path, content=body, headers={"content-encoding": encoding})


@both
def test_every_api_takes_a_compressed_body(server, encoding):
    server.say("Yes.")
    for path, fields in ASK.items():
        server.post(path, **fields)
        response = send(server, COMPRESS[encoding](json.dumps(fields).encode()), encoding, path)
        assert response.status_code == 200, response.text
        assert server.engine.jobs[-1].prompt.ids == server.engine.jobs[-2].prompt.ids


@both
def test_a_body_may_come_in_any_pieces(server, encoding):
    compress = COMPRESS[encoding]
    frames = compress(HI[:7]) + compress(b"") + compress(HI[7:])
    padded = [compress(HI.rjust(size)) for size in (MIB - 1, MIB, MIB + 1)]
    for body in (compress(HI), frames, (bytes([byte]) for byte in frames), *padded):
        assert send(server, body, encoding).json()["tokens"] == server.ids("hi")


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("identity", HI),
        ("", HI),
        ("X-GZip", gzip.compress(HI)),
        ("identity , gzip", gzip.compress(HI)),
        ("zstd", b"\x50\x2a\x4d\x18\x02\0\0\0ab" + zstandard.compress(HI)),  # A skippable frame.
    ],
    ids=range(5),
)
def test_other_spellings(server, encoding, body):
    assert send(server, body, encoding).json()["tokens"] == server.ids("hi")


@pytest.mark.parametrize("encoding", ["br", "deflate", "gzip, br", "gzip, gzip"])
def test_another_encoding_is_refused_by_name(server, encoding):
    lines = [("content-encoding", name) for name in encoding.split(", ")]
    for path in ("/tokenize", MESSAGES):
        response = server.http.post(path, content=gzip.compress(HI), headers=lines)
        assert (response.status_code, response.headers["accept-encoding"]) == (415, "gzip, zstd")
        assert repr(encoding) in response.json()["error"]["message"]
        assert response.json()["error"]["type"] == "invalid_request_error"


@both
def test_a_damaged_body_is_refused(server, encoding):
    whole = COMPRESS[encoding](HI)
    for body, cause in [
        (HI, f"not valid {encoding}"),
        (whole[:-1], "cut off"),
        (whole + b"and more", f"not valid {encoding}"),
        (COMPRESS[encoding](b"") * 10_000 + whole, "more than 10000"),
    ]:
        response = send(server, body, encoding)
        assert response.status_code == 400
        assert cause in response.json()["error"]["message"]


@both
def test_the_size_limit_stops_the_decoding(server, encoding):
    gibibyte = COMPRESS[encoding](b" " * 64 * MIB) * 16
    tracemalloc.start()
    response = send(server, gibibyte, encoding)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert response.status_code == 413
    assert f"the limit is {32 * MIB}" in response.json()["error"]["message"]
    assert peak < 48 * MIB
    assert_idle(server)


@both
def test_decoded_bytes_take_from_the_budget_before_the_body_ends(start, encoding):
    server = start(budget=(budget := Budget(16 * MIB)))
    frame = COMPRESS[encoding](b" " * 4 * MIB)
    with connect(server) as connection:
        connection.sendall(head(9 * len(frame), f"content-encoding: {encoding}") + frame)
        wait_for(lambda: budget.used >= 4 * MIB, "the reservation")
        connection.sendall(frame * 3)
        response = response_on(connection)
        assert (response.status, b"--memory-budget-mib" in response.read()) == (413, True)
    assert_idle(server)
