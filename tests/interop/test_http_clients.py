"""The REST gateway, from other languages' own HTTP clients and behind proxies. All use defaults."""

import json
import os
import subprocess

import httpx
import pytest

from harness.processes import Endpoint, Process, free_port
from tests.support import files, programs
from tests.support.server import CHAT, HI, assert_idle, events

pytestmark = pytest.mark.programs

# Each sends the files that it is given to a URL, one after another, and prints the replies.
JAVA = """
import java.net.URI;
import java.net.http.*;
import java.nio.file.Path;

class Post {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int i = 1; i < args.length; i++) {
            var body = HttpRequest.BodyPublishers.ofFile(Path.of(args[i]));
            var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
            System.out.print(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""
GO = """
package main

import ("io"; "net/http"; "os")

func main() {
    for _, name := range os.Args[2:] {
        body, _ := os.Open(name)
        response, err := http.Post(os.Args[1], "application/json", body)
        if err != nil { panic(err) }
        if _, err = io.Copy(os.Stdout, response.Body); err != nil { panic(err) }
    }
}
"""
NODE = """
import { readFileSync } from "node:fs";

const [url, ...names] = process.argv.slice(2);
for (const name of names) {
  const response = await fetch(url, { method: "POST", body: readFileSync(name) });
  process.stdout.write(await response.text());
}
"""
CURL = 'url=$1; shift; for name; do curl -sS $FLAGS --data-binary @"$name" "$url"; done'
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{}}
http {{
    access_log off;
    server {{ listen {front}; location / {{ proxy_pass http://{back}; }} }}
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
}}
"""
HAPROXY = "listen rest\n  mode http\n  bind {front}\n  server one {back}\n"


@pytest.mark.parametrize(
    ("command", "source", "env"),
    [
        (["java", "Post.java"], JAVA, {}),
        (["go", "run", "post.go"], GO, {"GO111MODULE": "off", "CGO_ENABLED": "0"}),
        (["node", "post.mjs"], NODE, {}),
        (["sh", "post.sh"], CURL, {}),
        (["sh", "post.sh"], CURL, {"FLAGS": "--http2"}),
        (["sh", "post.sh"], CURL, {"FLAGS": "--http1.0"}),
    ],
    ids=["Java", "Go", "Node", "curl", "curl --http2", "curl --http1.0"],
)
def test_a_client_gets_a_reply_a_stream_and_a_reply_to_a_large_body(server, command, source, env):
    bodies = {
        "whole": json.dumps({"messages": HI}),
        "stream": json.dumps({"messages": HI, "stream": True}),
        "large": json.dumps({"messages": HI}) + " " * (2 << 20),
    }
    folder = files.new_folder({command[-1]: source, **bodies})
    server.say("the end")
    printed = subprocess.check_output(
        [programs.find(command[0]), *command[1:], server.url + CHAT, *bodies],
        cwd=folder,
        env=os.environ | env,
        text=True,
    )
    assert printed.count('"content":"the end"') == 2
    assert printed.count("\n\ndata: [DONE]\n\n{") == 1


@pytest.fixture(params=["nginx", "haproxy"])
def proxy(request, server, tmp_path):
    proxy, front = Endpoint(), f"127.0.0.1:{free_port()}"
    proxy.url = f"http://{front}"
    text, flags = (NGINX, ["-c"]) if request.param == "nginx" else (HAPROXY, ["-db", "-f"])
    back = server.url.removeprefix("http://")
    (config := tmp_path / "config").write_text(text.format(folder=tmp_path, front=front, back=back))
    with Process(programs.find(request.param), *flags, config) as process:
        process.wait_until(lambda: proxy.status() == 200, "the proxy")
        yield proxy


def test_a_proxy_passes_on_replies_streams_and_the_leaving_of_a_client(server, proxy):
    url, streamed = proxy.url + CHAT, {"messages": HI, "stream": True}
    server.say("the end")
    reply = httpx.post(url, json={"messages": HI}).json()
    assert reply["choices"][0]["message"]["content"] == "the end"
    *chunks, done = events(httpx.post(url, json=streamed))
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert (text, done) == ("the end", "[DONE]")
    server.engine.script, server.engine.script_pace = [server.ids("the")] * 1000, 0.5
    with httpx.stream("POST", url, json=streamed) as response:
        assert any('"content":"the"' in line for line in response.iter_lines())
    assert_idle(server)
