"""Fetching, from a loopback server of the test's own."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest

from tests.support.commands import parsed
from tests.support.examples import user
from tests.support.pictures import png, seeing_tokenizer, url_part
from tests.support.server import MESSAGES
from tokenwire import InvalidRequestError, TooLargeError, UnsupportedError
from tokenwire_server.service.requests import fetching
from tokenwire_server.startup import StartupError

PNG = png()


class _Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["cookie"]))
        name, _, target = self.path[1:].partition("?")
        redirects = {"to": target, "loop": "/loop"}
        self.send_response(302 if name in redirects else 404 if name == "gone" else 200)
        self.send_header("set-cookie", "seen=1")
        if name in redirects:
            self.send_header("location", redirects[name])
        if name == "declared":
            self.send_header("content-length", str(10**9))
        self.end_headers()
        with suppress(OSError):
            for piece in {"endless": [bytes(1 << 20)] * 30, "slow": [b"x"] * 40}.get(name, [PNG]):
                self.wfile.write(piece)
                time.sleep(0.05 * (name == "slow"))

    def log_message(self, *_):
        pass


def _host():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Files) as host:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()


listed = pytest.fixture(_host, name="listed")
unlisted = pytest.fixture(_host, name="unlisted")


@pytest.fixture
def server(start, listed):
    server = start(seeing_tokenizer(), media_domains=[listed.name])
    server.say("Yes.")
    return server


def ask(server, *urls):
    server.client.chat([user(["Hi", *map(url_part, urls)])])
    return [span.image.data for span in server.engine.jobs[-1].prompt.spans]


def test_a_listed_hosts_image_is_fetched_once_and_without_anothers_cookies(server, listed):
    url = f"http://{listed.name}/a"
    assert ask(server, url, url) == [PNG, PNG]
    block = {"type": "image", "source": {"type": "url", "url": url}}
    server.post(MESSAGES, messages=[user([block])], max_tokens=9).raise_for_status()
    assert listed.asked == [("/a", None)] * 2
    assert ask(server, f"http://{listed.name}/to?/a") == [PNG]


def test_a_host_without_a_port_is_allowed_on_any(start, listed):
    server = start(seeing_tokenizer(), media_domains=["127.0.0.1"])
    assert server.client.tokenize_chat([user([url_part(f"http://{listed.name}/a")])]).image_spans


@pytest.mark.parametrize(
    "url",
    [
        "http://{unlisted}/a",
        "http://{listed}/to?http://{unlisted}/a",
        "http://{listed}/to?//{unlisted}/a",
        "http://{listed}@{unlisted}/a",
        "http://{unlisted}/#@{listed}",
    ],
)
def test_no_other_host_is_asked(server, listed, unlisted, url):
    with pytest.raises(UnsupportedError, match=r"parts\[1\]: .*--allowed-media-domains"):
        ask(server, url.format(listed=listed.name, unlisted=unlisted.name))
    assert not unlisted.asked


def test_without_the_flag_nothing_is_fetched(start, listed):
    with pytest.raises(UnsupportedError, match="--allowed-media-domains"):
        ask(start(seeing_tokenizer()), f"http://{listed.name}/a")
    assert not listed.asked


@pytest.mark.parametrize(
    ("path", "error", "cause"),
    [
        ("gone", InvalidRequestError, "status 404"),
        ("loop", InvalidRequestError, "more than 5 times"),
        ("to?file:///a.png", InvalidRequestError, "reads no files"),
        ("to?http://127.0.0.1:x", InvalidRequestError, "could not be fetched"),
        ("declared", TooLargeError, "1000000000 bytes"),
        ("endless", TooLargeError, "24000000"),
    ],
)
def test_a_failed_download_names_its_part_and_cause(server, listed, path, error, cause):
    with pytest.raises(error, match=rf"parts\[2\]: .*{cause}"):
        ask(server, f"http://{listed.name}/a", f"http://{listed.name}/{path}")
    assert not server.engine.jobs


def test_a_requests_downloads_share_a_deadline_and_a_size(server, listed):
    with patch.object(fetching, "SECONDS", 0.3), pytest.raises(InvalidRequestError, match="within"):
        ask(server, f"http://{listed.name}/slow")
    with patch.object(fetching, "MAX_TOTAL_BYTES", 2 * len(PNG)), pytest.raises(TooLargeError):
        ask(server, *[f"http://{listed.name}/a"] * 3)


def test_the_flag_takes_hosts_as_vllms_does():
    settings, _ = parsed(
        "m", "--allowed-media-domains", "a.example", "::1", "--language-model-only"
    )
    assert (settings.allowed_media_domains, settings.text_only) == (["a.example", "::1"], True)
    fetching.Fetcher(settings.allowed_media_domains)
    for wrong in ("https://a.example", "*.example", "a.example,b.example", "a.example:x", ""):
        with pytest.raises(StartupError, match="takes hosts"):
            fetching.Fetcher([wrong])
